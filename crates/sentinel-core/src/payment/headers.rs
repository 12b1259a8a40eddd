//! The names of the payment headers, and the search for the payment in a request's headers.

use http::{HeaderMap, HeaderName, HeaderValue, header::AUTHORIZATION};

use super::{
    http_auth::{extract_mpp_token, has_mpp_credential},
    json::{refuse_ambiguous, refuse_malformed, refuse_unsupported},
    unsigned::is_crawler_price_header,
};
use crate::refusal::Refusal;

/// The response header that carries an x402 v2 challenge.
pub const PAYMENT_REQUIRED: HeaderName = HeaderName::from_static("payment-required");
/// The request header that carries an x402 v2 payment.
pub const PAYMENT_SIGNATURE: HeaderName = HeaderName::from_static("payment-signature");
/// The response header that carries an x402 v2 receipt.
pub const PAYMENT_RESPONSE: HeaderName = HeaderName::from_static("payment-response");
/// The response header that carries an x402 v1 receipt.
pub(crate) const X_PAYMENT_RESPONSE: HeaderName = HeaderName::from_static("x-payment-response");
/// The response header that carries an MPP receipt.
pub(crate) const PAYMENT_RECEIPT: HeaderName = HeaderName::from_static("payment-receipt");

/// Returns the header value that holds an x402 payment, an MPP credential or a crawler price, if `headers` has one.
///
/// Fails if there is a second payment, or a payment in any other form.
pub fn find_payment_header(headers: &HeaderMap) -> Result<Option<&HeaderValue>, Refusal> {
    let mut payment_header: Option<(&HeaderName, &HeaderValue)> = None;
    for (name, value) in headers {
        let is_mpp_header = match name.as_str() {
            "payment-signature" | "x-payment" => false,
            _ if is_crawler_price_header(name) => false,
            "payment-authorization" => true,
            _ if name == AUTHORIZATION && has_mpp_credential(value.as_bytes())? => true,
            header_name if is_payment_header_alias(header_name) => {
                return Err(refuse_ambiguous(format_args!("only some servers treat {name} as a payment header")));
            }
            "x-cashu" => return Err(refuse_unsupported("a Cashu payment")),
            // An MPP challenge may name any header for its credential. In base64, its JSON begins with `eyJ`.
            _ if extract_mpp_token(value.as_bytes()).is_some_and(|token| token.starts_with(b"eyJ")) => true,
            _ => continue,
        };
        // Sentinel selects the protocol by the value and a server selects it by the name, so the two must agree.
        if is_mpp_header != extract_mpp_token(value.as_bytes()).is_some() {
            return Err(refuse_malformed(format_args!("{name} holds no payment of its own protocol")));
        }
        match payment_header {
            Some((previous_name, _)) if previous_name == name => {
                return Err(refuse_ambiguous(format_args!("{name} appears twice")));
            }
            Some((previous_name, previous_value)) if previous_value != value => {
                return Err(refuse_ambiguous(format_args!("{previous_name} and {name} hold different payments")));
            }
            _ => payment_header = Some((name, value)),
        }
    }
    Ok(payment_header.map(|(_, value)| value))
}

/// Returns whether some servers treat `name` as a payment header. CGI, WSGI and PHP servers do not distinguish a hyphen
/// from other punctuation in a header name.
fn is_payment_header_alias(name: &str) -> bool {
    let is_equivalent =
        |(expected, actual): (u8, u8)| expected == actual || (expected == b'-' && !actual.is_ascii_alphanumeric());
    ["payment-signature", "x-payment", "payment-authorization"]
        .iter()
        .any(|header| header.len() == name.len() && header.bytes().zip(name.bytes()).all(is_equivalent))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::refusal::RefusalCode;

    fn build_headers(pairs: &[(&str, &str)]) -> HeaderMap {
        pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn finds_at_most_one_payment_header() {
        let has_payment = |pairs| {
            find_payment_header(&build_headers(pairs)).map(|value| value.is_some()).map_err(|refusal| refusal.code)
        };
        assert_eq!(has_payment(&[("Authorization", "Bearer payment"), ("Accept-Payment", "evm/charge")]), Ok(false));
        assert_eq!(has_payment(&[("Authorization", "Digest realm=\"a, payment api\"")]), Ok(false));
        assert_eq!(has_payment(&[("X-PAYMENT", "a")]), Ok(true));
        assert_eq!(has_payment(&[("X-PAYMENT", "a"), ("PAYMENT-SIGNATURE", "a")]), Ok(true));
        assert_eq!(has_payment(&[("X-PAYMENT", "a"), ("PAYMENT-SIGNATURE", "b")]), Err(RefusalCode::PaymentAmbiguous));
        assert_eq!(has_payment(&[("X-PAYMENT", "a"), ("X-PAYMENT", "a")]), Err(RefusalCode::PaymentAmbiguous));
        assert_eq!(has_payment(&[("X.Payment", "a")]), Err(RefusalCode::PaymentAmbiguous));
        assert_eq!(has_payment(&[("X_Payment", "a")]), Err(RefusalCode::PaymentAmbiguous));
        assert_eq!(has_payment(&[("Authorization", "Bearer a"), ("Payment-Authorization", "Payment a")]), Ok(true));
        assert_eq!(
            has_payment(&[("Authorization", "Payment a"), ("X-PAYMENT", "a")]),
            Err(RefusalCode::PaymentAmbiguous)
        );
        assert_eq!(has_payment(&[("X-Pay", "Payment eyJ9")]), Ok(true));
        assert_eq!(has_payment(&[("X-Pay", "Payment eyJ9"), ("X-PAYMENT", "a")]), Err(RefusalCode::PaymentAmbiguous));
        assert_eq!(has_payment(&[("X-Subject", "Payment expected")]), Ok(false));
        assert_eq!(has_payment(&[("Payment-Authorization", "a")]), Err(RefusalCode::PaymentMalformed));
        assert_eq!(has_payment(&[("X-PAYMENT", "Payment a")]), Err(RefusalCode::PaymentMalformed));
        for (value, expected) in [
            ("Payment a", Ok(true)),
            ("pAyMeNt\ta", Ok(true)),
            ("Bearer x, Payment a", Err(RefusalCode::PaymentAmbiguous)),
            ("Digest realm=\"a, Payment eyJ9, b\"", Err(RefusalCode::PaymentAmbiguous)),
            ("L402 a:b", Err(RefusalCode::PaymentUnsupported)),
            ("LSAT a:b", Err(RefusalCode::PaymentUnsupported)),
        ] {
            let request = build_headers(&[("Authorization", "Basic a"), ("Authorization", value)]);
            assert_eq!(
                find_payment_header(&request).map(|value| value.is_some()).map_err(|refusal| refusal.code),
                expected,
                "{value}"
            );
        }
    }
}
