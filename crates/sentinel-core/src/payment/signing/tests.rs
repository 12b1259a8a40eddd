use base64::prelude::*;
use http::header::WWW_AUTHENTICATE;
use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;
use serde_json::{Value, json};

use super::*;
use crate::payment::{Payment, evm::EvmSigner};

const EVM_PAYEE: &str = "0x1111111111111111111111111111111111111111";
const OTHER_EVM_ADDRESS: &str = "0x2222222222222222222222222222222222222222";
const USDC: &str = "0x036CbD53842c5426634e7929541eC2318f3dCF7e";
const SOLANA_PAYEE: &str = "46vpAMqdbqJfmcnADMj6oX3RcDeUNV1zk9xZ8Ee4TNNz";
const OTHER_SOLANA_ADDRESS: &str = "9m6nmwHAufD1pz4r15AQsVgJcLyFxRAerY1tSHxPtgUB";
const NOW_SECONDS: u64 = 1_800_000_000;

#[derive(Clone, Debug)]
enum TestChallenge {
    X402(Value),
    /// A `WWW-Authenticate` value.
    Mpp(String),
}

fn create_keys() -> WalletKeys {
    WalletKeys { evm: EvmSigner::new([1; 32]), solana: Some(SolanaSigner::from_seed(&[2; 32])) }
}

fn merge_json(mut base: Value, overrides: Value) -> Value {
    base.as_object_mut().unwrap().extend(overrides.as_object().unwrap().clone());
    base
}

fn build_evm_offer(scheme: &str, extra: Value) -> Value {
    json!({
        "scheme": scheme, "network": "eip155:84532", "asset": USDC, "amount": "10000", "payTo": EVM_PAYEE,
        "maxTimeoutSeconds": 60, "extra": merge_json(json!({ "name": "USDC", "version": "2" }), extra),
    })
}

fn build_solana_offer(extra: Value) -> Value {
    json!({
        "scheme": "exact", "network": "solana:EtWTRABZaYq6iMfeYKouRu166VU2xqa1", "amount": "10000",
        "asset": "4zMMC9srt5Ri5X14GAgXhaHii3GnPAEERYPJgZJDncDU", "payTo": SOLANA_PAYEE,
        "extra": merge_json(json!({ "feePayer": OTHER_SOLANA_ADDRESS, "recentBlockhash": SOLANA_PAYEE }), extra),
    })
}

fn build_x402(offer: Value) -> TestChallenge {
    TestChallenge::X402(json!({ "x402Version": 2, "accepts": [offer] }))
}

fn build_x402_v1(offer: Value) -> TestChallenge {
    TestChallenge::X402(json!({ "x402Version": 1, "accepts": [offer] }))
}

fn build_mpp(method: &str, details: Value, other_parameters: &str) -> TestChallenge {
    let (currency, default_details) = match method {
        "evm" => (USDC, json!({ "chainId": 84532, "credentialTypes": ["authorization"] })),
        _ => ("0x20c0000000000000000000000000000000000000", json!({ "chainId": 42431 })),
    };
    let details = merge_json(default_details, details);
    let request = json!({ "amount": "10000", "currency": currency, "recipient": EVM_PAYEE, "methodDetails": details });
    let request = BASE64_URL_SAFE_NO_PAD.encode(request.to_string());
    TestChallenge::Mpp(format!(
        r#"Payment id="a", realm="b", method="{method}", intent="charge", request="{request}"{other_parameters}"#
    ))
}

/// Returns each kind of challenge that the wallet signs, with the method and validity that its payment must have.
fn list_signable_challenges() -> Vec<(TestChallenge, &'static str, Option<u64>)> {
    let gateway_wallet = "0x0077777d7EBA4688BDeF3E311b846F25870A19B9";
    let gateway = json!({ "name": "GatewayWalletBatched", "version": "1", "verifyingContract": gateway_wallet });
    let solana_splits = json!([{ "payTo": OTHER_SOLANA_ADDRESS, "amount": "1000", "ataCreationRequired": true }]);
    let token_2022 = json!({ "asset": "CXk2AMBfi3TwaEL2468s6zP8xq9NxTXjp9gjMgzeUynM" });
    let tempo_splits = json!([{ "recipient": OTHER_EVM_ADDRESS, "amount": "1000" }]);
    let solana_method = "spl-transfer-checked";
    vec![
        (build_x402(build_evm_offer("exact", json!({}))), "eip3009", Some(60)),
        (build_x402_v1(build_evm_offer("exact", json!({}))), "eip3009", Some(60)),
        (build_x402(build_evm_offer("exact", json!({ "assetTransferMethod": "permit2" }))), "permit2", Some(60)),
        (build_x402(build_evm_offer("upto", json!({ "facilitatorAddress": OTHER_EVM_ADDRESS }))), "permit2", Some(60)),
        (build_x402(build_evm_offer("exact", gateway)), "gateway", Some(604_900)),
        (build_x402(build_solana_offer(json!({}))), solana_method, None),
        (build_x402_v1(build_solana_offer(json!({}))), solana_method, None),
        (build_x402(merge_json(build_solana_offer(json!({})), token_2022)), solana_method, None),
        (build_x402(build_solana_offer(json!({ "memo": "invoice 7" }))), solana_method, None),
        (build_x402(build_solana_offer(json!({ "transactionVersions": [1] }))), solana_method, None),
        (build_x402(build_solana_offer(json!({ "splits": solana_splits }))), solana_method, None),
        (build_mpp("evm", json!({}), ""), "evm/authorization", Some(300)),
        (build_mpp("evm", json!({}), r#", expires="2027-01-15T08:01:00Z""#), "evm/authorization", Some(60)),
        (build_mpp("tempo", json!({}), ""), "tempo/transaction", Some(25)),
        (build_mpp("tempo", json!({ "feePayer": true }), ""), "tempo/transaction", Some(25)),
        (build_mpp("tempo", json!({ "memo": B256::repeat_byte(7) }), ""), "tempo/transaction", Some(25)),
        (
            build_mpp("tempo", json!({ "splits": tempo_splits }), ""),
            crate::payment::tempo::TempoOperation::SplitTransfer.as_str(),
            Some(25),
        ),
    ]
}

struct SignedOffer {
    offer: Offer,
    credential: PaymentCredential,
    funding: FundingStatus,
}

impl SignedOffer {
    fn decode_payment(&self) -> Payment {
        self.credential.decode(&AssetRegistry::default(), std::slice::from_ref(&self.offer)).unwrap()
    }

    fn parse_json(&self) -> Value {
        let bytes = match self.credential.as_bytes().strip_prefix(b"Payment ") {
            Some(token) => BASE64_URL_SAFE_NO_PAD.decode(token),
            None => BASE64_STANDARD.decode(self.credential.as_bytes()),
        };
        serde_json::from_slice(&bytes.unwrap()).unwrap()
    }
}

fn sign_with_keys(
    keys: &WalletKeys,
    challenge: &TestChallenge,
    chain_state: &ChainState,
    seed: u8,
) -> Result<SignedOffer, SigningError> {
    let mut headers = HeaderMap::new();
    let mut x402_challenge = None;
    match challenge {
        TestChallenge::X402(json) => x402_challenge = Challenge::from_json(json.to_string().as_bytes()),
        TestChallenge::Mpp(value) => {
            headers.insert(WWW_AUTHENTICATE, value.parse().unwrap());
        }
    }
    let candidate =
        list_signable_offers(keys, x402_challenge.as_ref(), &headers, &AssetRegistry::default()).remove(0)?;
    let funding = candidate.check_funding(chain_state)?;
    let now = Timestamp::from_second(NOW_SECONDS.cast_signed()).unwrap();
    let credential = candidate.sign_payment(&SigningContext { chain_state, seed: B256::repeat_byte(seed), now })?;
    Ok(SignedOffer { offer: candidate.offer, credential, funding })
}

fn sign_challenge(challenge: &TestChallenge, seed: u8) -> Result<SignedOffer, SigningError> {
    sign_with_keys(&create_keys(), challenge, &ChainState::default(), seed)
}

#[test]
fn each_signed_payment_decodes_to_the_terms_of_its_offer() {
    let keys = create_keys();
    for (challenge, expected_method, expected_validity) in list_signable_challenges() {
        let signed = sign_challenge(&challenge, 0).unwrap();
        let payment = signed.decode_payment();
        assert_eq!(payment.terms, signed.offer.terms, "{challenge:?}");
        assert_eq!(payment.terms.atomic_amount, U256::from(10_000));
        assert_eq!(payment.method, expected_method, "{challenge:?}");
        assert_eq!(payment.valid_before, expected_validity.map(|seconds| NOW_SECONDS + seconds), "{challenge:?}");
        assert!(payment.is_signature_verified && payment.unpriced_effects.is_none(), "{payment:?}");
        assert_eq!(keys.resolve_alias(&payment.payer).unwrap_or(payment.payer), keys.get_primary_address());
    }
}

#[test]
fn terms_have_splits_only_with_several_transfers() {
    let solana_splits = json!([{ "payTo": OTHER_SOLANA_ADDRESS, "amount": "1000" }]);
    let tempo_splits = json!([{ "recipient": OTHER_EVM_ADDRESS, "amount": "1000" }]);
    for (challenge, expected) in [
        (build_x402(build_evm_offer("exact", json!({}))), false),
        (build_x402(build_solana_offer(json!({}))), false),
        (build_x402(build_solana_offer(json!({ "splits": solana_splits }))), true),
        (build_x402_v1(build_solana_offer(json!({ "splits": solana_splits }))), true),
        (build_mpp("tempo", json!({}), ""), false),
        (build_mpp("tempo", json!({ "splits": tempo_splits }), ""), true),
    ] {
        let signed = sign_challenge(&challenge, 0).unwrap();
        let terms = signed.decode_payment().terms;
        assert_eq!(signed.offer.terms.has_splits(), expected, "{challenge:?}");
        assert_eq!(terms.has_splits(), expected, "{challenge:?}");
        assert_eq!(PaymentTerms { split_count: 0, ..terms }, signed.offer.terms, "{challenge:?}");
    }
}

#[test]
fn two_payments_for_one_offer_are_distinct() {
    // The nonce of an MPP evm charge is the hash of its challenge, so each challenge can be paid only once.
    for (challenge, ..) in list_signable_challenges().iter().filter(|(_, method, _)| *method != "evm/authorization") {
        let [first, second] = [0, 1].map(|seed| sign_challenge(challenge, seed).unwrap().decode_payment().fingerprint);
        assert_ne!(first, second, "{challenge:?}");
    }
}

#[test]
fn unsignable_offer_has_an_error_that_names_the_cause() {
    let wallet_address = create_keys().solana.unwrap().address().to_string();
    let unknown_gateway = json!({ "name": "GatewayWalletBatched", "version": "1", "verifyingContract": EVM_PAYEE });
    let upto_eip3009 = json!({ "facilitatorAddress": EVM_PAYEE, "assetTransferMethod": "eip3009" });
    for (challenge, expected) in [
        (build_x402(build_evm_offer("exact", unknown_gateway)), "not a known Circle Gateway Wallet"),
        (build_x402(build_evm_offer("upto", json!({}))), "facilitatorAddress"),
        (build_x402(build_evm_offer("upto", upto_eip3009)), "eip3009"),
        (build_x402(build_solana_offer(json!({ "feePayer": wallet_address }))), "feePayer"),
        (build_x402(build_solana_offer(json!({ "feePayer": null }))), "feePayer"),
        (build_x402(build_solana_offer(json!({ "memo": "m".repeat(257) }))), "memo"),
        (build_x402(build_solana_offer(json!({ "recentBlockhash": "0" }))), "no node under [rpc]"),
        (build_mpp("tempo", json!({ "supportedModes": ["push"] }), ""), "push mode"),
        (build_mpp("tempo", json!({ "memo": "0x01" }), ""), "memo"),
        (build_mpp("evm", json!({}), r#", expires="2020-01-01T00:00:00Z""#), "expired at 2020"),
        (build_mpp("evm", json!({}), r#", expires="soon""#), "expires"),
    ] {
        let message = sign_challenge(&challenge, 0).err().map(|error| error.to_string());
        assert!(message.as_ref().is_some_and(|message| message.contains(expected)), "{challenge:?}: {message:?}");
    }
    for (challenge, ..) in list_signable_challenges() {
        let result = sign_with_keys(&WalletKeys::default(), &challenge, &ChainState::default(), 0);
        assert!(matches!(result, Err(SigningError::MissingKey(_))), "{challenge:?}");
    }
}

#[test]
fn permit_is_signed_for_the_payment_amount_when_the_allowance_is_too_low() {
    let offer = build_evm_offer("upto", json!({ "facilitatorAddress": OTHER_EVM_ADDRESS }));
    let extensions = json!({ "eip2612GasSponsoring": { "info": { "version": "1" } } });
    let sponsored = TestChallenge::X402(json!({ "x402Version": 2, "accepts": [offer], "extensions": extensions }));
    let unsponsored = build_x402(offer);
    let unconfirmed = || FundingStatus::Unconfirmed("Permit2 allowance");
    for (challenge, allowance, permit_nonce, expected) in [
        (&sponsored, Some(9999), Some(3), Some((FundingStatus::Expected, vec![10_000]))),
        (&sponsored, None, Some(0), Some((FundingStatus::Expected, vec![10_000]))),
        (&sponsored, Some(10_000), Some(3), Some((FundingStatus::Expected, vec![]))),
        (&sponsored, None, None, Some((unconfirmed(), vec![]))),
        (&sponsored, Some(0), None, None),
        (&unsponsored, Some(10_000), None, Some((FundingStatus::Expected, vec![]))),
        (&unsponsored, None, None, Some((unconfirmed(), vec![]))),
        (&unsponsored, Some(9999), None, None),
    ] {
        let chain_state = ChainState {
            permit2_allowance: allowance.map(U256::from::<u64>),
            permit_nonce: permit_nonce.map(U256::from::<u64>),
            ..ChainState::default()
        };
        let actual = sign_with_keys(&create_keys(), challenge, &chain_state, 0).ok().map(|signed| {
            let allowances = signed
                .decode_payment()
                .allowance_extensions
                .into_iter()
                .map(|extension| extension.allowance_atomic.to::<u64>());
            (signed.funding, allowances.collect::<Vec<_>>())
        });
        assert_eq!(actual, expected, "{chain_state:?}");
    }
}

#[test]
fn extensions_are_echoed_with_a_payment_identifier() {
    let challenge = json!({
        "x402Version": 2,
        "resource": { "url": "https://seller.test/" },
        "accepts": [build_evm_offer("exact", json!({}))],
        "extensions": { "bazaar": { "info": { "input": 1 } }, "payment-identifier": { "info": { "required": true } } },
    });
    let mut payment = sign_challenge(&TestChallenge::X402(challenge.clone()), 0).unwrap().parse_json();
    let identifier = payment["extensions"]["payment-identifier"]["info"].as_object_mut().unwrap().remove("id").unwrap();
    assert_eq!(identifier.as_str().unwrap().strip_prefix("pay_").map(str::len), Some(32));
    assert_eq!(payment["extensions"], challenge["extensions"]);
    assert_eq!(payment["resource"], challenge["resource"]);
}

#[test]
fn mpp_credential_echoes_its_challenge_in_the_selected_header() {
    let challenge = build_mpp("evm", json!({}), r#", header="Payment-Authorization", description="a \"b\" \\""#);
    let signed = sign_challenge(&challenge, 0).unwrap();
    assert!(matches!(&signed.credential, PaymentCredential::Header(name, _) if name == "payment-authorization"));
    assert_eq!(signed.parse_json()["challenge"]["description"], r#"a "b" \"#);
}

proptest! {
    #![proptest_config(build_proptest_config(128))]

    #[test]
    fn tempo_fee_needs_no_approval_for_any_node_result(
        result in prop_oneof![
            any::<u128>().prop_map(|price| json!(format!("{price:#x}"))),
            "0x[0-9a-f]{0,70}".prop_map(Value::from),
            ".{0,8}".prop_map(|text| json!({ "value": { "blockhash": text, "data": [text] } })),
        ],
    ) {
        let mut chain_state = ChainState::default();
        let balance_query = NodeQuery::for_solana_balance(Default::default());
        for query in [NodeQuery::for_gas_price(), NodeQuery::for_blockhash(), balance_query] {
            chain_state.record_result(&query, &result);
        }
        chain_state.balance = None;
        let signed = sign_with_keys(&create_keys(), &build_mpp("tempo", json!({}), ""), &chain_state, 0).unwrap();
        prop_assert_eq!(signed.decode_payment().unpriced_effects, None);
    }
}
