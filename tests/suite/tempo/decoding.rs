//! Pricing of each recorded challenge and credential.

use alloy_primitives::hex;
use http::{HeaderMap, header::WWW_AUTHENTICATE};
use sentinel_core::{
    asset::AssetRegistry,
    payment::{Payment, http_auth::AuthChallenges, mpp},
    refusal::{Refusal, RefusalCode},
};
use serde_json::{Value, json};

use super::{RECORDINGS, decode_credential};
use crate::support::{SeededRng, x402::set_json_pointer};

const OTHER_ADDRESS: &str = "0x3333333333333333333333333333333333333333";

fn load_credential(name: &str, index: usize) -> Value {
    decode_credential(&RECORDINGS[name].credentials[index])
}

fn price_credential(credential: &Value) -> Result<Payment, Refusal> {
    mpp::decode_credential(credential.to_string().as_bytes(), &AssetRegistry::default(), &[])
}

#[test]
fn recorded_challenges_are_payable_and_credentials_match_payee() {
    for (name, recording) in RECORDINGS.iter() {
        let headers = HeaderMap::from_iter([(WWW_AUTHENTICATE, recording.challenge.parse().unwrap())]);
        let offers = AuthChallenges::from_headers(&headers).list_offers(&AssetRegistry::default());
        let offers: Vec<_> = offers.into_iter().collect::<Result<_, _>>().unwrap();
        assert_eq!(offers.len(), 2, "{name}");
        for header in &recording.credentials {
            let payment = price_credential(&decode_credential(header)).unwrap();
            assert_eq!(payment.terms.pay_to, offers[0].terms.pay_to, "{name}");
            assert_eq!(payment.unpriced_effects, None, "{name}");
        }
    }
}

#[test]
fn prices_credential_by_maximum_transfer() {
    for (name, index, method, expected_amount, expected_update) in [
        ("pull", 0, "tempo/transaction", 10_000, None),
        ("sponsored", 0, "tempo/transaction", 10_000, None),
        ("p256", 0, "tempo/transaction", 10_000, None),
        ("passkey", 0, "tempo/transaction", 10_000, None),
        ("access-key", 0, "tempo/transaction", 10_000, None),
        ("split", 0, "tempo/split", 10_000, None),
        ("proof", 0, "tempo/proof", 0, None),
        ("push", 0, "tempo/hash", 50_000, None),
        ("session", 0, "tempo/open", 30_000, Some((30_000, 10_000))),
        ("session", 1, "tempo/voucher", 20_000, Some((0, 20_000))),
        ("session", 3, "tempo/top-up", 30_000, Some((30_000, 0))),
        ("session", 5, "tempo/close", 40_000, Some((0, 40_000))),
    ] {
        let payment = price_credential(&load_credential(name, index)).unwrap();
        let actual_update = payment
            .channel_update
            .map(|channel| (channel.deposit_amount.to::<u64>(), channel.voucher_amount.to::<u64>()));
        assert_eq!(payment.method, method);
        assert_eq!(payment.terms.atomic_amount.to::<u64>(), expected_amount);
        assert_eq!(actual_update, expected_update);
    }
}

#[test]
fn rejects_credential_that_contradicts_its_signatures() {
    let split = json!([{ "amount": "1000", "recipient": OTHER_ADDRESS }]);
    let other_open_transaction = load_credential("withdrawal", 0)["payload"]["transaction"].clone();
    let voucher_signature = load_credential("session", 1)["payload"]["signature"].clone();
    let transfer = load_credential("pull", 0)["payload"]["signature"].clone();

    for (name, index, pointer, value, expected_code) in [
        ("split", 0, "/challenge/request/methodDetails/splits", split, RefusalCode::PaymentAmbiguous),
        ("split", 0, "/challenge/request/methodDetails/splits", json!([]), RefusalCode::PaymentUnsupported),
        (
            "passkey",
            0,
            "/source",
            json!(format!("did:pkh:eip155:42431:{OTHER_ADDRESS}")),
            RefusalCode::PaymentAmbiguous,
        ),
        ("proof", 0, "/challenge/request/amount", json!("1"), RefusalCode::PaymentAmbiguous),
        ("proof", 0, "/challenge/realm", json!("other.test"), RefusalCode::SignatureMismatch),
        ("push", 0, "/payload/signature", transfer.clone(), RefusalCode::PaymentAmbiguous),
        ("push", 0, "/payload/type", json!("zone"), RefusalCode::PaymentUnsupported),
        ("session", 0, "/payload/transaction", other_open_transaction.clone(), RefusalCode::PaymentAmbiguous),
        ("session", 0, "/payload/transaction", transfer, RefusalCode::PaymentUnsupported),
        ("session", 1, "/payload/transaction", other_open_transaction, RefusalCode::PaymentAmbiguous),
        ("session", 1, "/payload/cumulativeAmount", json!("1"), RefusalCode::SignatureMismatch),
        ("session", 1, "/payload/cumulativeAmount", json!("9".repeat(30)), RefusalCode::PaymentMalformed),
        ("session", 1, "/payload/descriptor/payee", json!(OTHER_ADDRESS), RefusalCode::PaymentAmbiguous),
        ("session", 1, "/payload/action", json!("settle"), RefusalCode::PaymentUnsupported),
        ("session", 1, "/challenge/request/recipient", json!(OTHER_ADDRESS), RefusalCode::PaymentAmbiguous),
        ("session", 3, "/payload/additionalDeposit", json!("1"), RefusalCode::PaymentAmbiguous),
        ("session", 5, "/payload/closeSignature", voucher_signature, RefusalCode::SignatureMismatch),
    ] {
        let result = price_credential(&set_json_pointer(load_credential(name, index), pointer, value));
        assert_eq!(result.err().map(|refusal| refusal.code), Some(expected_code), "{name} {index} {pointer}");
    }
}

#[test]
fn rejects_offer_and_its_credential_for_same_reason() {
    for (name, pointer, value, expected_message) in [
        ("session", "/request/methodDetails/escrowContract", json!(OTHER_ADDRESS), "unknown escrow"),
        ("session", "/request/methodDetails/sessionProtocol", json!("v1"), "sessionProtocol"),
        ("session", "/request/currency", json!(OTHER_ADDRESS), "value of token"),
        ("session", "/method", json!("evm"), "MPP method"),
        ("pull", "/request/methodDetails/chainId", json!(8453), "chain 8453"),
        ("pull", "/request/methodDetails/supportedModes", json!(["zone"]), "neither pull nor push"),
        ("pull", "/intent", json!("subscription"), "subscription"),
        ("split", "/request/amount", json!("1"), "sum of its splits"),
    ] {
        let credential = set_json_pointer(load_credential(name, 0), &format!("/challenge{pointer}"), value);
        let refusal =
            mpp::parse_offer(credential["challenge"].to_string().as_bytes(), &AssetRegistry::default()).unwrap_err();
        assert!(refusal.message.contains(expected_message), "{name} {pointer}: {refusal}");
        assert_eq!(price_credential(&credential).unwrap_err(), refusal);
    }
}

#[test]
fn split_payee_is_majority_recipient() {
    let challenge = load_credential("split", 0)["challenge"].clone();
    let recipient = challenge["request"]["recipient"].as_str().unwrap();
    let get_payee = |amount: &str| {
        let splits = json!([{ "amount": amount, "recipient": OTHER_ADDRESS }]);
        let challenge = set_json_pointer(challenge.clone(), "/request/methodDetails/splits", splits).to_string();
        mpp::parse_offer(challenge.as_bytes(), &AssetRegistry::default()).unwrap().terms.pay_to
    };

    assert_eq!([get_payee("4999"), get_payee("5001")], [recipient, OTHER_ADDRESS]);

    let third_address = "0x4444444444444444444444444444444444444444";
    let splits = [("3500", OTHER_ADDRESS), ("3400", third_address)]
        .map(|(amount, recipient)| json!({ "amount": amount, "recipient": recipient }));
    let three_recipient_challenge =
        set_json_pointer(challenge.clone(), "/request/methodDetails/splits", splits.to_vec()).to_string();
    let pay_to =
        mpp::parse_offer(three_recipient_challenge.as_bytes(), &AssetRegistry::default()).unwrap().terms.pay_to;
    assert_eq!(pay_to, format!("{OTHER_ADDRESS}+{third_address}+{recipient}"));
}

#[test]
fn transaction_authorizing_access_key_requires_approval() {
    let credential = load_credential("access-key", 0);
    let transaction = hex::decode(credential["payload"]["signature"].as_str().unwrap()).unwrap();
    let alloy_rlp::PayloadView::List(mut fields) = alloy_rlp::Header::decode_raw(&mut &transaction[1..]).unwrap()
    else {
        panic!("the transaction is not an RLP list");
    };
    fields.insert(fields.len() - 1, &[0xc1, 0x01]);
    let mut changed = vec![transaction[0]];
    alloy_rlp::Header { list: true, payload_length: fields.concat().len() }.encode(&mut changed);
    changed.extend(fields.concat());
    let payment =
        price_credential(&set_json_pointer(credential, "/payload/signature", hex::encode_prefixed(changed))).unwrap();
    assert!(payment.unpriced_effects.unwrap().to_string().contains("grants an access key"));
}

#[test]
fn corruption_never_changes_channel_update() {
    let mut rng = SeededRng(1034);
    let mut accepted_count = 0;
    for header in &RECORDINGS["session"].credentials {
        let credential = decode_credential(header);
        let expected = price_credential(&credential).unwrap().channel_update;
        for _ in 0..300 {
            let corrupted = rng.mutate_bytes(credential.to_string().as_bytes());
            if let Ok(payment) = mpp::decode_credential(&corrupted, &AssetRegistry::default(), &[]) {
                assert_eq!(payment.channel_update, expected, "{}", corrupted.escape_ascii());
                accepted_count += 1;
            }
        }
    }
    assert!(accepted_count > 0);
}
