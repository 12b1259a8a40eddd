//! Requests that spend from an account without a signed payment: a crawler's price header, and a checkout.

use std::sync::{Arc, LazyLock};

use alloy_primitives::{U256, keccak256};
use http::HeaderName;

use super::{Payment, PaymentTerms, json::refuse_malformed, rpc, signed::SignedPayment, unpriced::UnpricedEffect};
use crate::{asset::Asset, money::Usd, refusal::Refusal};

const CLOUDFLARE: &str = "cloudflare";
const USD_DECIMALS: u8 = 6;

/// The asset of a crawler price. Cloudflare bills a crawler's account in dollars, and x402 calls that network
/// `cloudflare:402`.
static CLOUDFLARE_USD: LazyLock<Arc<Asset>> = LazyLock::new(|| {
    Arc::new(Asset {
        network: "cloudflare:402".into(),
        address: "USD".into(),
        symbol: "USD".into(),
        decimals: USD_DECIMALS,
        unit_price: Usd::ONE,
        is_testnet: false,
        eip712_name: None,
        eip712_version: None,
    })
});

/// Returns whether `name` is a header with which a crawler agrees to Cloudflare's pay per crawl.
pub(super) fn is_crawler_price_header(name: &HeaderName) -> bool {
    matches!(name.as_str(), "crawler-max-price" | "crawler-exact-price")
}

/// Prices a request at the `value` of its crawler price header, which is the maximum charge.
pub(super) fn decode_crawler_price(value: &[u8]) -> Result<Payment, Refusal> {
    let atomic_amount = parse_crawler_price(value)
        .ok_or_else(|| refuse_malformed("the crawler price is not of the form `USD 0.01`"))?;
    let terms = PaymentTerms::new(CLOUDFLARE_USD.clone(), CLOUDFLARE.into(), atomic_amount);
    let signed = SignedPayment::new("crawler-price", terms, "crawler".into(), String::new(), keccak256(value));
    Ok(signed.into_payment(CLOUDFLARE, None, "upto"))
}

/// Parses a value such as `USD 0.01` into millionths of a dollar.
pub(super) fn parse_crawler_price(value: &[u8]) -> Option<U256> {
    let amount = str::from_utf8(value).ok()?.trim().strip_prefix("USD")?.trim_start();
    let (whole, fraction) = amount.split_once('.').unwrap_or((amount, ""));
    let digits = format!("{whole}{fraction:0<width$}", width = USD_DECIMALS.into());
    let is_valid =
        !whole.is_empty() && fraction.len() <= USD_DECIMALS.into() && digits.bytes().all(|byte| byte.is_ascii_digit());
    if is_valid { U256::from_str_radix(&digits, 10).ok() } else { None }
}

/// Returns whether a POST to the normalized `path` places an order under the commerce protocol ACP or UCP.
pub fn is_checkout_path(path: &str) -> bool {
    let mut segments = path.rsplit('/');
    let matches_any = |segment: Option<&str>, names: &[&str]| {
        segment.is_some_and(|segment| names.iter().any(|name| segment.eq_ignore_ascii_case(name)))
    };
    matches_any(segments.next(), &["complete"])
        && matches_any(segments.nth(1), &["checkout_sessions", "checkout-sessions"])
}

/// Describes a checkout, whose total only the merchant knows, so that the owner can approve exactly that request.
pub(super) fn describe_checkout(content_digest: &[u8]) -> Payment {
    let hash = keccak256(content_digest);
    let effect = UnpricedEffect::Checkout { order_hash: hash };
    Payment { protocol: "checkout", ..rpc::build_unpriced_payment(effect, hash.to_string(), hash) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_crawler_price_with_at_most_six_decimals() {
        for (value, expected) in [
            ("USD 0.01", Some(10_000)),
            (" USD 12", Some(12_000_000)),
            ("USD 0.000001", Some(1)),
            ("USD 0.0000001", None),
            ("EUR 0.01", None),
            ("USD -1", None),
            ("USD 1e3", None),
            ("USD", None),
        ] {
            assert_eq!(parse_crawler_price(value.as_bytes()), expected.map(U256::from), "{value}");
        }
    }
}
