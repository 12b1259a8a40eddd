//! Strict payment parsing: a payment that servers could interpret in different ways is never forwarded.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::support::{binary::TestHome, origin::MockOrigin, x402::*};

const VALUE_POINTER: &str = "/payload/authorization/value";

/// Returns a one-cent payment header in whose JSON text the first `from` is replaced with `to`.
fn build_header_replacing_text(from: &str, to: &str) -> String {
    let json = sign_payment_cents(1).to_string();
    assert!(json.contains(from), "{from}");
    BASE64_STANDARD.encode(json.replacen(from, to, 1))
}

/// Returns a one-cent payment header with `value` set at the JSON `pointer` after signing.
fn build_header_with_field(pointer: &str, value: impl Into<Value>) -> String {
    encode_json_header(&set_json_pointer(sign_payment_cents(1), pointer, value))
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_ambiguous_or_malformed_payment_with_specific_code() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    let valid_header = build_header_with_field("/note", "???>>>???");
    let malformed = "payment_malformed";
    let ambiguous = "payment_ambiguous";
    let mainnet = set_json_pointer(build_offer_cents(1), "/network", "eip155:8453");
    let mainnet = sign_offer(&set_json_pointer(mainnet, "/asset", "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913"));
    let mut cases = vec![
        (String::new(), malformed, "not JSON"),
        (valid_header.replace('+', "-").replace('/', "_"), malformed, "base64"),
        (sign_payment_cents(1).to_string(), malformed, "base64"),
        (format!("{} {}", &valid_header[..8], &valid_header[8..]), malformed, "base64"),
        (format!("{}*{}", &valid_header[..8], &valid_header[8..]), malformed, "base64"),
        (format!("{valid_header}, {valid_header}"), malformed, "base64"),
        ("A".repeat(70_000), malformed, "longer than"),
        (BASE64_STANDARD.encode("[".repeat(10_000)), malformed, "recursion limit"),
        (build_header_replacing_text("{", "\u{feff}{"), malformed, "not JSON"),
        (build_header_replacing_text("\"value\"", "\"value\":\"1\",\"value\""), ambiguous, "\"value\" appears twice"),
        (
            build_header_replacing_text("\"value\"", "\"v\\u0061lue\":\"1\",\"value\""),
            ambiguous,
            "\"value\" appears twice",
        ),
        (build_header_replacing_text("payTo", "pay_to"), ambiguous, "pay_to"),
        (build_header_with_field("/payload/authorization/Value", "9000000"), ambiguous, "Value"),
        (build_header_with_field("/payload/permit2Authorization", json!({})), ambiguous, "both"),
        (build_header_with_field("/payload/permit2_authorization", json!({})), ambiguous, "permit2_authorization"),
        (build_header_with_field("/payload/transaction", "AQ=="), ambiguous, "another form"),
        (build_header_with_field("/network", "base"), ambiguous, "network"),
        (build_header_with_field("/accepted/payTo", "0x2222222222222222222222222222222222222222"), ambiguous, "payTo"),
        (build_header_with_field(VALUE_POINTER, 10_000), malformed, "value is not a string"),
        (build_header_with_field("/payload/authorization/nonce", "0x01"), malformed, "nonce"),
        (build_header_with_field("/payload/signature", "0x"), malformed, "signature"),
        (build_header_with_field("/x402Version", 3), "payment_unsupported", "version 3"),
        (build_header_with_field("/accepted/scheme", "\u{1b}[2J"), "payment_unsupported", "\\u{1b}[2J"),
        (build_header_with_field("/accepted/network", "eip155:084532"), "unknown_network", "084532"),
        (build_header_with_field(VALUE_POINTER, "1"), "signature_mismatch", "signature"),
        // The payment is signed for mainnet but labelled as testnet.
        (
            encode_json_header(&set_json_pointer(mainnet, "/accepted", build_offer_cents(1))),
            "signature_mismatch",
            "signature",
        ),
    ];
    let spellings = ["0x2710", "0b10011100010000", "0010000", "+10000", " 10000", "1e4", "10000.0", "10_000"];
    cases.extend(
        spellings.map(|spelling| (build_header_with_field(VALUE_POINTER, spelling), malformed, "not a plain decimal")),
    );

    for (header, code, expected_message) in cases {
        let response =
            TestResponse::fetch(client.get(seller.url("seller.test/")).header("payment-signature", header)).await;
        assert_eq!(response.status, 403, "{response:?}");
        assert_eq!(response.outcome_code(), code, "{response:?}");
        assert!(
            response.parse_json()["message"].as_str().unwrap().contains(expected_message),
            "{expected_message}: {response:?}"
        );
    }

    assert_eq!(seller.connection_count(), 0);
    assert_eq!(home.get_daily_spend(), "0.00");
}

#[tokio::test(flavor = "multi_thread")]
async fn forwards_unambiguous_payment_unchanged() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    let payment = sign_payment_cents(1);
    let nonce = payment["payload"]["authorization"]["nonce"].as_str().unwrap()[2..].to_uppercase();
    let mut headers = vec![
        encode_json_header(&set_json_pointer(payment, "/payload/authorization/nonce", format!("0x{nonce}"))),
        build_header_with_field("/extensions/eip2612GasSponsoring/info/version", "1"),
        build_header_with_field("/extensions/bazaar", json!({ "userId": 1, "user_id": 2 })),
    ];
    headers.extend(
        ["a", "ab", "abc"]
            .map(|padding| build_header_with_field("/payload/unknown", padding).trim_end_matches('=').to_owned()),
    );

    for header in &headers {
        let request = proxy.build_client().get(seller.url("seller.test/")).header("payment-signature", header);
        assert_eq!(TestResponse::fetch(request).await.outcome_code(), "200");
        assert_eq!(seller.received_requests().last().unwrap().headers()["payment-signature"], header);
    }
    assert_eq!(home.get_daily_spend(), "0.06");
}

#[tokio::test(flavor = "multi_thread")]
async fn smart_wallet_pays_only_terms_offered_by_same_host() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("a.test/");

    let sign_with_smart_wallet = |terms: &Value, byte: &str| {
        set_json_pointer(sign_offer(terms), "/payload/signature", format!("0x{}", byte.repeat(300)))
    };
    let response = send_payment(&client, &url, &sign_with_smart_wallet(&build_offer_cents(1), "ab")).await;
    assert_eq!(response.outcome_code(), "challenge_not_seen");
    assert_eq!(send_get(&client, &url).await.status, 402);

    let other_payee = set_json_pointer(build_offer_cents(1), "/payTo", "0x2222222222222222222222222222222222222222");
    for (url, terms) in [
        (seller.url("b.test/"), build_offer_cents(1)),
        (url.clone(), build_offer(ATOMIC_UNITS_PER_CENT - 1)),
        (url.clone(), other_payee),
    ] {
        let response = send_payment(&client, &url, &sign_with_smart_wallet(&terms, "ab")).await;
        assert_eq!(response.outcome_code(), "challenge_not_seen");
    }

    let payment = sign_with_smart_wallet(&build_offer_cents(1), "ab");
    let v1_payment =
        json!({ "x402Version": 1, "scheme": "exact", "network": "base-sepolia", "payload": payment["payload"] });
    // Different signature bytes could sign anything, so they count as a new payment.
    let payment_with_new_signature =
        set_json_pointer(payment.clone(), "/payload/signature", format!("0x{}", "cd".repeat(300)));
    for (payment, total) in [(payment, "0.01"), (v1_payment, "0.01"), (payment_with_new_signature, "0.02")] {
        assert_eq!(send_payment(&client, &url, &payment).await.outcome_code(), "200");
        assert_eq!(home.get_daily_spend(), total);
    }
}
