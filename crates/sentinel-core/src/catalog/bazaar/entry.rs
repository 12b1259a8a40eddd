//! Parses one item of a Bazaar (an x402 service index) in version 1 or 2. Offers are priced like those of a challenge,
//! and the item's text is used only for display.

use serde_json::Value;

use crate::{
    asset::AssetRegistry,
    catalog::{
        CatalogService, CatalogSource, MAX_DESCRIPTION_CHARS, MAX_NAME_CHARS, MAX_PRICE, ServiceCategory, ServiceUrl,
        parse_media_type, sanitize_line,
    },
    payment::challenge::Challenge,
    refusal::RefusalCode,
};

const MAX_TAGS: usize = 16;

/// Parses the item in `json`. Returns `None` if it has no valid URL or no well-formed offer.
pub(crate) fn parse_service(json: &str, assets: &AssetRegistry) -> Option<CatalogService> {
    let item: Value = serde_json::from_str(json).ok()?;
    let resource = &item["resource"];
    let first_offer = &item["accepts"][0];
    let url: ServiceUrl =
        [resource, &resource["url"], &item["url"]].into_iter().find_map(Value::as_str)?.parse().ok()?;

    let offers = Challenge::from_json(json.as_bytes())?.list_offers(assets);
    let is_malformed = |code| matches!(code, RefusalCode::PaymentMalformed | RefusalCode::PaymentAmbiguous);
    if offers.iter().all(|offer| offer.as_ref().is_err_and(|refusal| is_malformed(refusal.code))) {
        return None;
    }
    // Mainnet offers take precedence, because a testnet price does not indicate the real cost.
    let priced_terms = offers.iter().flatten().map(|offer| &offer.terms).filter(|terms| terms.to_usd() <= MAX_PRICE);
    let cheapest = priced_terms.min_by_key(|terms| (terms.asset.is_testnet, terms.to_usd()));

    // Version 1 describes the service inside each offer.
    let metadata_objects = [&item, resource, &item["metadata"], first_offer];
    let find_text = |key: &str| {
        metadata_objects.iter().find_map(|object| object[key].as_str().filter(|text| !text.trim().is_empty()))
    };
    let name = find_text("serviceName").and_then(|name| sanitize_line(name, MAX_NAME_CHARS));
    let description =
        find_text("description").and_then(|description| sanitize_line(description, MAX_DESCRIPTION_CHARS));
    let tags =
        metadata_objects.iter().filter_map(|object| object["tags"].as_array()).flatten().filter_map(Value::as_str);
    let words = [Some(url.path()), name.as_deref(), description.as_deref()].into_iter().flatten();
    let infer_category =
        || ServiceCategory::infer_from_text(&words.chain(tags.take(MAX_TAGS)).collect::<Vec<_>>().join(" "));
    Some(CatalogService {
        category: find_text("category")
            .and_then(|category| sanitize_line(category, MAX_NAME_CHARS)?.parse().ok())
            .unwrap_or_else(infer_category),
        name: name.unwrap_or_else(|| url.host().to_string()),
        source: CatalogSource::Bazaar,
        price_usd: cheapest.map(|terms| terms.to_usd()),
        network: cheapest.map(|terms| terms.asset.network.clone()),
        mime_type: find_text("mimeType").and_then(parse_media_type),
        description,
        url,
    })
}
