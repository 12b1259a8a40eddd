//! Every form of payment is priced from its signed bytes, and every modification of those bytes is detected.

use alloy_primitives::hex;
use base64::prelude::*;
use sentinel_core::{
    asset::AssetRegistry,
    payment::{Payment, challenge::Challenge, mpp, rpc, x402},
    refusal::{Refusal, RefusalCode},
};
use sentinel_proxy::reports::spend::describe_payment;
use serde_json::{Value, json};

use crate::{
    captures::{Capture, load_captures},
    support::{SeededRng, x402::*},
};

/// Fragments of the JSON pointers of fields that no signature covers and that do not affect the price.
const IGNORED_FIELDS: [&str; 22] = [
    "/resource/",
    "/schema/",
    "/bazaar/",
    "/info/description",
    "/info/version",
    "/maxTimeoutSeconds",
    "/extra/name",
    "/extra/version",
    "/extra/paymentFlow",
    "/extra/captureMode",
    "/extra/minDeposit",
    "/extra/assetTransferMethod",
    "/payload/expiresAt",
    "/challenge/id",
    "/challenge/realm",
    "/challenge/expires",
    "/challenge/opaque",
    "/credentialTypes/",
    "/methodDetails/decimals",
    "/x402Version",
    "/accepted/description",
    "/accepted/mimeType",
];

/// Selects the function that decodes a [`Sample`].
#[derive(Clone)]
enum Decoder {
    X402,
    Mpp,
    /// A JSON-RPC call with this method name.
    Rpc(String),
}

/// A payment as JSON, with the decoder for its protocol.
#[derive(Clone)]
struct Sample {
    name: String,
    decoder: Decoder,
    json: Value,
}

impl Sample {
    fn decode_bytes(&self, json: &[u8]) -> Result<Payment, Refusal> {
        match &self.decoder {
            Decoder::X402 => x402::decode_payment(json, &AssetRegistry::default(), &[]),
            Decoder::Mpp => mpp::decode_credential(json, &AssetRegistry::default(), &[]),
            Decoder::Rpc(method) => rpc::decode_send_call(method, json, &AssetRegistry::default()),
        }
    }

    fn decode(&self) -> Result<Payment, Refusal> {
        self.decode_bytes(self.json.to_string().as_bytes())
    }

    /// Returns a copy with `value` at the JSON `pointer`.
    fn with_field(&self, pointer: &str, value: impl Into<Value>) -> Self {
        Self { json: set_json_pointer(self.json.clone(), pointer, value), ..self.clone() }
    }

    /// Asserts that `corrupted`, if it is still priced, has the same terms as `original`. Returns whether it is still
    /// priced. A modified raw transaction counts as unpriced, because its signature recovers to another sender, which
    /// has no funds.
    #[track_caller]
    fn assert_price_unchanged(&self, original: &Payment, corrupted: &[u8]) -> bool {
        let Ok(decoded) = self.decode_bytes(corrupted) else { return false };
        if decoded.scheme == "unpriced" || (decoded.protocol == "rpc" && decoded.payer != original.payer) {
            return false;
        }
        let get_priced_fields = |payment: &Payment| {
            (
                payment.terms.clone(),
                payment.channel_update.clone(),
                payment.valid_before,
                payment.is_signature_verified.then_some(payment.fingerprint),
            )
        };
        // A longer signature is treated as an unverified smart wallet signature. The proxy admits such a payment only
        // if it has seen the matching offer.
        let expected = Payment { is_signature_verified: decoded.is_signature_verified, ..original.clone() };
        assert_eq!(
            get_priced_fields(&decoded),
            get_priced_fields(&expected),
            "{}: {}",
            self.name,
            corrupted.escape_ascii()
        );
        true
    }
}

/// Returns each test vector with its expected fields.
fn load_vectors() -> Vec<(Sample, Value)> {
    let vectors: Vec<Value> = serde_json::from_str(include_str!("../vectors/vectors.json")).unwrap();
    let parse_vector = |vector: Value| {
        let (decoder, json) = match (vector.get("x402"), vector.get("mpp"), &vector["rpc"]) {
            (Some(json), ..) => (Decoder::X402, json),
            (_, Some(json), _) => (Decoder::Mpp, json),
            (.., call) => (Decoder::Rpc(call["method"].as_str().unwrap().into()), &call["params"]),
        };
        let sample = Sample { name: vector["name"].as_str().unwrap().into(), decoder, json: json.clone() };
        (sample, vector["expect"].clone())
    };
    vectors.into_iter().map(parse_vector).collect()
}

/// Converts `capture` to a sample. The challenge's request in an MPP credential is decoded too.
fn convert_capture(capture: Capture) -> Sample {
    let header = capture.payment();
    let Some(token) = header.strip_prefix("Payment ") else {
        return Sample { name: capture.name, decoder: Decoder::X402, json: decode_json_header(header) };
    };
    let decode_base64_json =
        |text: &str| serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(text).unwrap()).unwrap();
    let credential = decode_base64_json(token);
    let request = decode_base64_json(credential["challenge"]["request"].as_str().unwrap());
    let json = set_json_pointer(credential, "/challenge/request", request);
    Sample { name: capture.name, decoder: Decoder::Mpp, json }
}

/// Returns one priced capture or vector for each form of payment.
fn load_samples() -> Vec<Sample> {
    let captured = load_captures().into_iter().map(convert_capture);
    let vectors = load_vectors().into_iter().map(|(sample, _)| sample);

    let mut forms = std::collections::HashSet::new();
    let mut samples = Vec::new();
    for sample in captured.chain(vectors) {
        let Ok(payment) = sample.decode() else { continue };
        let extension = payment.allowance_extensions.first().map(|extension| extension.name);
        let form = (payment.protocol, payment.version, payment.scheme, payment.method, extension);
        if payment.scheme != "unpriced" && forms.insert(form) {
            samples.push(sample);
        }
    }
    assert_eq!(samples.len(), 20);
    samples
}

fn load_sample(name: &str) -> Sample {
    load_samples().into_iter().find(|sample| sample.name == name).unwrap()
}

/// Returns the JSON pointer, starting with `prefix`, of every string and number in `value`.
fn list_leaf_pointers(value: &Value, prefix: String) -> Vec<String> {
    match value {
        Value::Object(members) => {
            members.iter().flat_map(|(key, value)| list_leaf_pointers(value, format!("{prefix}/{key}"))).collect()
        }
        Value::Array(items) => items
            .iter()
            .zip(0..)
            .flat_map(|(value, index)| list_leaf_pointers(value, format!("{prefix}/{index}")))
            .collect(),
        Value::String(_) | Value::Number(_) => vec![prefix],
        _ => Vec::new(),
    }
}

/// Returns a different value of the same type and length.
fn mutate_value(value: &Value) -> Value {
    let Some(text) = value.as_str() else { return (value.as_f64().unwrap() as u64 + 1).into() };
    let mut characters: Vec<_> = text.chars().collect();
    let index = if text.len() > 20 { characters.len() * 3 / 4 } else { characters.len().saturating_sub(1) };
    if let Some(character) = characters.get_mut(index) {
        *character = if *character == '1' { '2' } else { '1' };
    }
    String::from_iter(characters).into()
}

#[test]
fn decodes_every_vector_as_expected() {
    for (sample, expected_fields) in load_vectors() {
        let name = &sample.name;
        match sample.decode() {
            Ok(payment) => {
                let description = describe_payment(&payment, jiff::Timestamp::UNIX_EPOCH);
                for (key, expected) in expected_fields.as_object().unwrap() {
                    assert_eq!(description.get(key), Some(expected), "{name}: {key}");
                }
            }
            Err(refusal) => {
                assert_eq!(refusal.code.as_str(), expected_fields["code"], "{name}: {refusal}");
                assert!(refusal.message.contains(expected_fields["cause"].as_str().unwrap()), "{name}: {refusal}");
            }
        }
    }
}

#[test]
fn rejects_change_to_any_signed_or_echoed_field() {
    let mut undetected_changes = Vec::new();
    for sample in load_samples().into_iter().filter(|sample| !matches!(sample.decoder, Decoder::Rpc(_))) {
        let original = sample.decode().unwrap();
        for pointer in list_leaf_pointers(&sample.json, String::new()) {
            let mut changed = sample.json.clone();
            let leaf = changed.pointer_mut(&pointer).unwrap();
            *leaf = mutate_value(leaf);
            let is_ignored = IGNORED_FIELDS.iter().any(|fragment| pointer.contains(fragment))
                || (original.channel_update.is_some() && pointer == "/accepted/amount")
                || (original.method == "channel-open" && pointer == "/payload/validAfter");
            if sample.assert_price_unchanged(&original, changed.to_string().as_bytes()) && !is_ignored {
                undetected_changes.push(format!("{} {pointer}", sample.name));
            }
        }
    }
    assert_eq!(undetected_changes, [""; 0]);
}

#[test]
fn rejects_change_to_any_signed_transaction_byte() {
    // The first 64-byte signature of a Solana transaction is a placeholder until the seller's fee payer signs.
    for (name, pointer, unsigned_range) in [
        ("v2-exact-solana", "/payload/transaction", 1..65),
        ("v2-upto-solana", "/payload/openTransaction", 1..65),
        ("mpp-tempo-charge", "/payload/signature", 0..0),
        ("v2-permit2-erc20-approval", "/extensions/erc20ApprovalGasSponsoring/info/signedTransaction", 0..0),
    ] {
        let sample = load_sample(name);
        let text = sample.json.pointer(pointer).unwrap().as_str().unwrap();
        let is_hex = text.starts_with("0x");
        let bytes = if is_hex { hex::decode(text).unwrap() } else { BASE64_STANDARD.decode(text).unwrap() };
        for index in (0..bytes.len()).filter(|index| !unsigned_range.contains(index)) {
            let mut bytes = bytes.clone();
            bytes[index] ^= 1;
            let text = if is_hex { hex::encode_prefixed(bytes) } else { BASE64_STANDARD.encode(bytes) };
            assert!(sample.with_field(pointer, text).decode().is_err(), "{name}: byte {index}");
        }
    }
}

#[test]
fn random_corruption_never_changes_price() {
    let mut rng = SeededRng(402);
    let mut accepted_count = 0;
    for sample in load_samples() {
        let original = sample.decode().unwrap();
        let json = sample.json.to_string();
        for _ in 0..500 {
            accepted_count += usize::from(sample.assert_price_unchanged(&original, &rng.mutate_bytes(json.as_bytes())));
        }
    }
    assert!((1..3000).contains(&accepted_count), "{accepted_count}");
}

#[test]
fn rejects_payment_labelled_as_another_form() {
    let ambiguous = RefusalCode::PaymentAmbiguous;
    let unsupported = RefusalCode::PaymentUnsupported;
    let extension = load_sample("v2-permit2-eip2612").json["extensions"].clone();
    let deposit = load_sample("v2-batch-deposit");

    for (changed, code, expected_message) in [
        (load_sample("v2-upto").with_field("/accepted/scheme", "exact"), unsupported, "spender"),
        (load_sample("v2-permit2").with_field("/accepted/scheme", "upto"), unsupported, "spender"),
        (
            load_sample("v2-auth-capture").with_field("/accepted/scheme", "exact"),
            RefusalCode::SignatureMismatch,
            "signature",
        ),
        (load_sample("v2-auth-capture").with_field("/extensions", extension), unsupported, "does not use Permit2"),
        (load_sample("v2-upto").with_field("/x402Version", 1), unsupported, "version 1"),
        (deposit.with_field("/payload/type", "voucher"), ambiguous, "payload.deposit"),
        (deposit.with_field("/payload/deposit", Value::Null), RefusalCode::PaymentMalformed, "deposit is missing"),
        (deposit.with_field("/payload/claims", json!([])), ambiguous, "payload.claims"),
        (deposit.with_field("/payload/deposit/authorization/permit2Authorization", json!({})), ambiguous, "both"),
        (load_sample("v2-upto-solana").with_field("/payload/transaction", ""), ambiguous, "payload.transaction"),
        (load_sample("v2-exact-solana").with_field("/accepted/network", "solana"), RefusalCode::UnknownAsset, "token"),
        (load_sample("v2-exact-solana").with_field("/accepted/scheme", "auth-capture"), unsupported, "on Solana"),
        (load_sample("mpp-evm-charge").with_field("/payload/type", "hash"), unsupported, "push"),
        (load_sample("mpp-evm-charge").with_field("/payload/hash", "0x"), ambiguous, "payload.hash"),
        (load_sample("mpp-evm-charge").with_field("/challenge/method", "stripe"), unsupported, "stripe"),
        (load_sample("mpp-tempo-charge").with_field("/challenge/intent", "session"), unsupported, "session"),
        (load_sample("mpp-tempo-charge").with_field("/challenge/intent", "subscription"), unsupported, "subscription"),
    ] {
        let refusal = changed.decode().unwrap_err();
        assert_eq!(refusal.code, code, "{}: {refusal:?}", changed.name);
        assert!(refusal.message.contains(expected_message), "{}: {refusal:?}", changed.name);
    }
}

#[test]
fn decodes_deposit_and_cumulative_voucher_of_channel_payment() {
    for (name, deposit, voucher) in
        [("v2-batch-deposit", 100_000, 10_000), ("v2-batch-deposit-then-voucher", 0, 20_000)]
    {
        let sample = load_sample(name);
        let channel = sample.decode().unwrap().channel_update.unwrap();
        assert_eq!(channel.deposit_amount.to::<u64>(), deposit);
        assert_eq!(channel.voucher_amount.to::<u64>(), voucher);
        assert_eq!(channel.id.to_string(), sample.json["payload"]["voucher"]["channelId"]);
    }
}

#[test]
fn unverifiable_permit_is_unpriced() {
    let pointer = "/extensions/eip2612GasSponsoring/info/signature";
    let smart_wallet_sample = load_sample("v2-permit2-eip2612").with_field(pointer, format!("0x{}", "ab".repeat(300)));
    assert!(smart_wallet_sample.decode().unwrap().unpriced_effects.unwrap().to_string().contains("smart wallet"));
}

#[test]
fn v1_solana_payment_takes_payee_from_offer() {
    let v2 = load_sample("v2-exact-solana").json;
    let assets = AssetRegistry::default();
    let v1 = json!({ "x402Version": 1, "scheme": "exact", "network": "solana-devnet", "payload": v2["payload"] });
    let offers = Challenge::from_header(encode_json_header(&build_challenge(&[v2["accepted"].clone()])).as_bytes())
        .unwrap()
        .list_offers(&assets);
    let decode = |seen_offers: &[_]| x402::decode_payment(v1.to_string().as_bytes(), &assets, seen_offers);
    assert_eq!(decode(&[]).unwrap_err().code, RefusalCode::ChallengeNotSeen);
    assert_eq!(decode(&[offers[0].clone().unwrap()]).unwrap().terms.pay_to, v2["accepted"]["payTo"]);
}

#[test]
fn different_calls_have_different_approval_bindings() {
    let get_binding_value = |params: &str| {
        rpc::decode_send_call("sendTransaction", params.as_bytes(), &AssetRegistry::default())
            .map(|payment| payment.unpriced_effects.unwrap().as_slice()[0].to_binding_value().to_string())
    };
    let calls = ["[]", "{}", "[1]", r#"["1"]"#, r#"["2"]"#, r#"["0"]"#, r#"["1",{"encoding":"hex"}]"#];
    let bindings = std::collections::HashSet::from(calls.map(|call| get_binding_value(call).unwrap()));
    assert_eq!(bindings.len(), calls.len());

    let refusal = get_binding_value(r#"["1",{"encoding":"base58","Encoding":"base64"}]"#).unwrap_err();
    assert_eq!(refusal.code, RefusalCode::PaymentAmbiguous);
}
