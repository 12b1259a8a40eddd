//! Offer filtering keeps an offer if and only if a payment for it decodes.

use sentinel_core::refusal::{Refusal, RefusalCode};
use serde_json::{Value, json};

use super::{decode_payment, load_gateway_payment, load_solana_payments, parse_offer};
use crate::{
    captures::load_captures,
    support::{
        SeededRng,
        binary::TestHome,
        origin::{MockOrigin, OriginProtocol},
        x402::*,
    },
};

const UNKNOWN_ADDRESS: &str = "0x00000000000000000000000000000000000000ee";

/// Returns the name and JSON of every captured x402 payment that includes its offer in `accepted`.
fn load_payments() -> Vec<(String, Value)> {
    let x402_captures = load_captures().into_iter().filter(|capture| !capture.payment().starts_with("Payment "));
    let mut payments: Vec<_> =
        x402_captures.map(|capture| (capture.name.clone(), decode_json_header(capture.payment()))).collect();
    payments.retain(|(_, payment)| payment["accepted"].is_object());
    payments.push(("circle-gateway".into(), load_gateway_payment()));
    payments.extend(load_solana_payments().as_object().unwrap().clone());
    payments
}

/// Asserts that `payment` is refused for the same cause as its offer was.
#[track_caller]
fn assert_same_refusal(payment: &Value, offer_refusal: &Refusal) {
    let refusal = decode_payment(payment).expect_err(&offer_refusal.message);
    assert_eq!(refusal.code, offer_refusal.code, "{payment}");
    assert_eq!(refusal.message.replace("accepted.", "offer."), offer_refusal.message, "{payment}");
}

#[test]
fn captured_payments_decode_to_terms_of_their_offers() {
    let payments = load_payments();
    assert!(payments.len() > 30, "{}", payments.len());

    for (name, json) in payments {
        let offer = parse_offer(&json["accepted"], &json["x402Version"]).expect(&name);
        let payment = decode_payment(&json).expect(&name);
        assert_eq!(payment.terms.asset, offer.terms.asset, "{name}");
        assert_eq!(payment.terms.pay_to, offer.terms.pay_to, "{name}");
        if payment.channel_update.is_none() {
            assert_eq!(payment.terms.atomic_amount, offer.terms.atomic_amount, "{name}");
        }
    }
}

#[test]
fn unpayable_offer_and_its_payment_get_same_refusal() {
    let payments = load_payments();
    let too_large = format!("1{}", "0".repeat(40));
    for (name, pointer, value, expected_cause) in [
        ("v2-auth-capture", "/accepted/extra/maxFeeBps", json!(5001), "fee may be more than half"),
        ("v2-auth-capture", "/accepted/extra/authCaptureEscrow", json!(UNKNOWN_ADDRESS), "unknown escrow"),
        ("v2-auth-capture", "/accepted/extra/feeRecipient", Value::Null, "feeRecipient is missing"),
        ("v2-auth-capture", "/accepted/extra/captureDeadline", json!(1u64 << 48), "too large"),
        ("v2-auth-capture", "/accepted/amount", json!(too_large), "120 bits"),
        ("v2-batch-deposit", "/accepted/extra/withdrawDelay", json!(1u64 << 40), "too large"),
        ("v2-batch-deposit", "/accepted/extra/receiverAuthorizer", json!("nobody"), "receiverAuthorizer"),
        ("v2-batch-deposit", "/accepted/amount", json!(too_large), "128 bits"),
        ("v2-upto", "/accepted/extra/facilitatorAddress", json!("0x12"), "facilitatorAddress"),
        ("v2-upto", "/x402Version", json!(1), "in x402 version 1"),
        ("v2-permit2", "/x402Version", json!(3), "x402 version 3"),
        ("v2-permit2", "/accepted/extra/assetTransferMethod", json!("erc7710"), "erc7710"),
        ("v2-exact-js-fetch", "/accepted/extra/verifyingContract", json!(UNKNOWN_ADDRESS), "verifying contract"),
        ("circle-gateway", "/accepted/extra/verifyingContract", json!(UNKNOWN_ADDRESS), "not a known Circle Gateway"),
        ("circle-gateway", "/accepted/extra/verifyingContract", Value::Null, "verifyingContract is missing"),
        ("circle-gateway", "/accepted/extra/version", json!("2"), "extra.version"),
        ("v1", "/accepted/extra/transactionVersions", json!([2]), "transactionVersions"),
        ("v1", "/accepted/extra/assetTransferMethod", json!("transaction-proof"), "transaction-proof"),
        ("v1", "/accepted/extra/feePayer", json!("0x12"), "feePayer"),
        ("v1", "/accepted/amount", json!(too_large), "64 bits"),
        ("splits", "/accepted/amount", json!("1000"), "leaves nothing"),
        ("v2-upto-solana", "/accepted/extra/tokenProgram", json!("1".repeat(32)), "unknown token program"),
    ] {
        let (_, payment) = payments.iter().find(|(payment_name, _)| payment_name == name).unwrap();
        let payment = set_json_pointer(payment.clone(), pointer, value);
        let refusal = parse_offer(&payment["accepted"], &payment["x402Version"]).expect_err(pointer);
        assert!(refusal.message.contains(expected_cause), "{name} {pointer}: {refusal}");
        assert_same_refusal(&payment, &refusal);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn removes_unpayable_offer_from_response_to_payment() {
    let transaction_proof_offer =
        set_json_pointer(build_offer_cents(1), "/extra/assetTransferMethod", "transaction-proof");
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http2, move |_| {
        build_402_response(std::slice::from_ref(&transaction_proof_offer))
    })
    .await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    let response = send_payment(&proxy.build_client(), &seller.url("seller.test/"), &sign_payment_cents(1)).await;
    assert_eq!(response.status, 402);
    assert!(response.offers().is_empty());
}

/// The offer is edited after signing, so a payment may be refused as a mismatch even if its offer passes filtering. In
/// the interop tests, the official clients sign each generated offer.
#[test]
fn offer_and_payment_verdicts_agree_on_randomly_edited_offers() {
    const EXTRA_KEYS: [&str; 20] = [
        "authCaptureEscrow",
        "captureAuthorizer",
        "captureDeadline",
        "facilitatorAddress",
        "feePayer",
        "feeRecipient",
        "maxFeeBps",
        "memo",
        "minDeposit",
        "minFeeBps",
        "name",
        "paymentFlow",
        "policy",
        "receiverAuthorizer",
        "splits",
        "tokenProgram",
        "transactionVersions",
        "verifyingContract",
        "version",
        "withdrawDelay",
    ];
    let values = json!([
        null, true, "", "1", "permit2", "eip3009", "transaction-proof", UNKNOWN_ADDRESS, "1".repeat(32), 0, 100, 5001,
        1u64 << 50, -1, [], [1], [7], {}, [{ "payTo": "1".repeat(32), "amount": "1" }],
    ]);
    let values = values.as_array().unwrap();
    let extra_pointers = EXTRA_KEYS.iter().chain(&["assetTransferMethod"]).map(|key| format!("/accepted/extra/{key}"));
    let pointers: Vec<_> = extra_pointers.chain(["/accepted/maxTimeoutSeconds".into()]).collect();
    let payments = load_payments();
    let mut rng = SeededRng(15);
    let mut filtered_count = 0;
    let mut admitted_count = 0;

    for _ in 0..4000 {
        let mut payment = payments[rng.next_below(payments.len() as u64) as usize].1.clone();
        for _ in 0..=rng.next_below(3) {
            let pointer = &pointers[rng.next_below(pointers.len() as u64) as usize];
            payment = set_json_pointer(payment, pointer, values[rng.next_below(values.len() as u64) as usize].clone());
        }

        let accepted = &payment["accepted"];
        match (parse_offer(accepted, &payment["x402Version"]), decode_payment(&payment)) {
            (Err(offer_refusal), _) => {
                assert_same_refusal(&payment, &offer_refusal);
                filtered_count += 1;
            }
            (Ok(offer), Ok(decoded)) => {
                assert_eq!(decoded.terms.asset, offer.terms.asset, "{accepted}");
                admitted_count += 1;
            }
            (Ok(_), Err(refusal)) => {
                let is_mismatch =
                    matches!(refusal.code, RefusalCode::PaymentAmbiguous | RefusalCode::SignatureMismatch);
                assert!(is_mismatch, "{refusal}: {accepted}");
            }
        }
    }

    assert!(filtered_count > 500, "{filtered_count} withheld, {admitted_count} admitted");
    assert!(admitted_count > 500, "{filtered_count} withheld, {admitted_count} admitted");
}
