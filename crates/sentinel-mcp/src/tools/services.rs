//! The tools for payments and paid services. Their names and arguments are compatible with mythos-sentinel, an
//! earlier tool.

use schemars::JsonSchema;
use sentinel_core::{
    catalog::{ServiceCategory, ServiceFilter},
    host::Host,
    money::Usd,
    policy::RouteScore,
    refusal::PolicyDecision,
};
use sentinel_proxy::reports::{
    service_ranking,
    service_ranking::{RankedServices, RankingPurpose},
    spend::{PaymentCheckRequest, PaymentCheckResult},
};
use sentinel_run::query::ReportQuery;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{EmptyParams, McpTool, McpToolResult, build_result_json};
use crate::McpBackend;

const MAX_RECOMMENDATIONS: u32 = 5;
/// The number of top-ranked services that are fetched before filtering by `minScore`.
const MAX_SCORED_CANDIDATES: u32 = 1_000;

pub(crate) fn build_tools() -> Vec<McpTool> {
    vec![
        McpTool::new_read_only(
            "check_x402_payment",
            "Say whether a payment would be allowed now. Nothing is paid or reserved.",
            check_payment,
        ),
        McpTool::new_read_only(
            "recommend_x402_service",
            "Name the best paid services, by what policy allows, then score, then price.",
            |backend, search| {
                let ranked = find_best_services(
                    backend,
                    &search,
                    search.to_filter(),
                    MAX_RECOMMENDATIONS,
                    RankingPurpose::Recommend,
                )?;
                Ok(build_result_json(!ranked.services.is_empty(), ranked))
            },
        ),
        McpTool::new_read_only(
            "route_x402_service",
            "Choose a paid service and up to three fallbacks on other hosts. Nothing is called.",
            route_service,
        ),
        McpTool::new_read_only(
            "list_service_categories",
            "List the kinds of paid service, and their other names.",
            |backend, EmptyParams {}| {
                Ok(json!({ "ok": true, "categories": backend.run_query(ReportQuery::Categories)? }))
            },
        ),
        McpTool::new_read_only(
            "parse_x402_receipt",
            "Read a payment receipt. Nothing is stored, and a receipt is no proof.",
            parse_receipt,
        ),
        McpTool::new_read_only(
            "score_x402_domain",
            "Show a host's RouteScore, its terms and its tier.",
            |backend, ScoreDomainParams { domain }| {
                Ok(build_result_json(
                    true,
                    backend.run_query(ReportQuery::Explain { host: parse_host(&domain)?, amount_usd: None })?,
                ))
            },
        ),
    ]
}

#[derive(Deserialize, JsonSchema)]
struct ScoreDomainParams {
    domain: String,
}

/// Any other field, such as `knownService`, is ignored.
#[derive(Deserialize, JsonSchema)]
struct CheckPaymentParams {
    domain: String,
    #[serde(rename = "amountUSDC")]
    #[schemars(with = "f64")]
    amount: Usd,
    /// Used only if it exceeds the amount in the ledger.
    #[serde(rename = "dailySpentUSDC")]
    #[schemars(with = "Option<f64>")]
    daily_spent: Option<Usd>,
    /// Used only if it is less than the host's recorded RouteScore.
    #[serde(rename = "routeScore")]
    route_score: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
struct ServiceSearchParams {
    /// Such as web_search, content_extraction or inference.
    #[schemars(with = "Option<String>")]
    category: Option<ServiceCategory>,
    #[serde(rename = "maxPriceUSDC")]
    #[schemars(with = "Option<f64>")]
    max_price: Option<Usd>,
    /// Words that must all be in a service's URL, name or description.
    query: Option<String>,
    /// The minimum RouteScore, from 0 to 100.
    #[serde(rename = "minScore")]
    min_score: Option<f64>,
}

impl ServiceSearchParams {
    fn to_filter(&self) -> ServiceFilter {
        ServiceFilter {
            category: self.category,
            max_price_usd: self.max_price,
            query: self.query.clone(),
            ..ServiceFilter::default()
        }
    }
}

#[derive(Deserialize, JsonSchema)]
struct ParseReceiptParams {
    /// A receipt as JSON.
    receipt: Option<Map<String, Value>>,
    /// The value of a PAYMENT-RESPONSE header, instead of `receipt`.
    raw: Option<String>,
    #[serde(flatten)]
    #[schemars(skip)]
    inline_fields: Map<String, Value>,
}

/// Parses `text` as a host or a URL, since models pass either.
fn parse_host(text: &str) -> McpToolResult<Host> {
    let url = url::Url::parse(text).ok();
    Ok(url.as_ref().and_then(url::Url::host_str).unwrap_or(text).parse()?)
}

fn check_payment(backend: &dyn McpBackend, payment: CheckPaymentParams) -> McpToolResult {
    let check: PaymentCheckResult = backend.run_typed_query(ReportQuery::Check(PaymentCheckRequest {
        agent: None,
        domain: parse_host(&payment.domain)?,
        amount_usd: payment.amount,
        daily_spent_usd: payment.daily_spent,
        route_score: payment.route_score.map(RouteScore::from_points),
        network: None,
        pay_to: None,
    }))?;
    Ok(build_result_json(check.decision == PolicyDecision::Allow, check))
}

/// Returns at most `limit` services that match `filter` and reach the minimum score in `search`.
fn find_best_services(
    backend: &dyn McpBackend,
    search: &ServiceSearchParams,
    filter: ServiceFilter,
    limit: u32,
    purpose: RankingPurpose,
) -> McpToolResult<RankedServices> {
    let candidate_limit = if search.min_score.is_some() { MAX_SCORED_CANDIDATES } else { limit };
    let mut ranked: RankedServices =
        backend.run_typed_query(ReportQuery::Shortlist { filter, limit: candidate_limit, purpose })?;
    ranked
        .services
        .retain(|candidate| search.min_score.is_none_or(|min_score| f64::from(candidate.score) >= min_score));
    ranked.services.truncate(limit as usize);
    Ok(ranked)
}

fn route_service(backend: &dyn McpBackend, search: ServiceSearchParams) -> McpToolResult {
    let RankedServices { match_count, services } =
        service_ranking::select_route_services(search.to_filter(), |filter, limit| {
            find_best_services(backend, &search, filter, limit, RankingPurpose::Route)
        })?;
    let fallbacks = services.get(1..).unwrap_or_default();
    let selected = services.first();
    Ok(json!({ "ok": selected.is_some(), "matching": match_count, "selected": selected, "fallbacks": fallbacks }))
}

fn parse_receipt(
    backend: &dyn McpBackend,
    ParseReceiptParams { receipt, raw, inline_fields }: ParseReceiptParams,
) -> McpToolResult {
    let text = receipt.map(|json| json!(json).to_string()).or(raw).unwrap_or_else(|| json!(inline_fields).to_string());
    match backend.parse_receipts(&text)?.as_array().map(Vec::as_slice) {
        Some([receipt]) => Ok(build_result_json(true, receipt)),
        _ => Err("Give exactly one receipt, as `receipt` or `raw`.".into()),
    }
}
