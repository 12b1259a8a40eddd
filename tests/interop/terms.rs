//! The default offers and payments of the official x402 SDKs are accepted, and the asset table matches theirs.

use std::collections::{BTreeMap, BTreeSet};

use sentinel_core::{
    asset::{AssetRegistry, find_gateway_wallet, to_caip2},
    payment::{challenge::Challenge, x402},
};
use serde_json::{Value, json};

use crate::{
    harness::{
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        seller::{SELLER_URL, SdkSeller},
    },
    support::{
        SeededRng,
        x402::{ATOMIC_UNITS_PER_CENT, TRUSTED_SELLER_POLICY, build_offer, set_json_pointer},
    },
};

const ADDRESS: &str = "0x00000000000000000000000000000000000000ee";

fn run_script(interpreter: &str, script: &str) -> Value {
    InteropEnvironment::new().run(&[interpreter, &format!("{SOURCE_DIRECTORY}/sdk/{script}")]).parse_json()
}

#[test]
fn every_default_asset_of_the_sdks_is_known() {
    let assets = AssetRegistry::default();
    let javascript = run_script("node", "default-assets.mjs");
    for table in [&javascript["assets"], &run_script("python", "default_assets.py")] {
        let table = table.as_object().unwrap();
        assert!(table.contains_key("eip155:8453") && table.contains_key(to_caip2("solana")));
        for (network, entries) in table {
            for entry in entries.as_array().unwrap() {
                let address = entry["asset"].as_str().unwrap();
                let asset = assets.iter_by_network(network).find(|asset| asset.address.eq_ignore_ascii_case(address));
                let asset = asset.unwrap_or_else(|| panic!("config/assets.json lacks {entry} on {network}"));
                assert_eq!(
                    json!([asset.decimals, asset.eip712_name, asset.eip712_version]),
                    json!([entry["decimals"], entry["name"], entry["version"]]),
                    "{address} on {network}"
                );
            }
        }
    }

    for (name, chain_id) in javascript["v1_chain_ids"].as_object().unwrap() {
        assert_eq!(to_caip2(name), format!("eip155:{chain_id}"));
    }

    for gateway in javascript["gateways"].as_array().unwrap() {
        let asset = assets.find_evm_token(gateway["network"].as_str().unwrap(), gateway["asset"].as_str().unwrap());
        let asset = asset.unwrap_or_else(|| panic!("config/assets.json lacks the token of {gateway}"));
        assert_eq!(find_gateway_wallet(&asset), gateway["wallet"].as_str().unwrap().parse().ok(), "{gateway}");
        assert_eq!(asset.is_testnet, gateway["testnet"], "{gateway}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn gateway_client_pays_gateway_middleware_until_the_budget_is_exhausted() {
    let seller = SdkSeller::start_script("gateway-seller.mjs").await;
    let home = seller.create_home(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.02"));
    let proxy = home.start_proxy();
    let command = ["node", &format!("{SOURCE_DIRECTORY}/sdk/gateway-buyer.mjs"), &format!("{SELLER_URL}/paid"), "3"];
    let output = InteropEnvironment::new().run_through_proxy(&proxy, &command).assert_exit_code(0);
    assert_eq!(output.stdout, "paid 0.01\npaid 0.01\nRequest failed with status 403\n");
    seller.assert_paid(&home, 2).await;
    assert_eq!(home.get_payment_column("method"), ["gateway", "gateway"]);
}

/// Returns a challenge for each scheme, transfer method and version that the official EVM clients sign.
fn create_default_challenges() -> Vec<Value> {
    let now = jiff::Timestamp::now().as_second();
    let capture_extra = json!({
        "captureAuthorizer": ADDRESS, "feeRecipient": ADDRESS, "minFeeBps": 0, "maxFeeBps": 100,
        "captureDeadline": now + 3600, "refundDeadline": now + 7200,
    });
    let create_offer = |scheme: &str, extra: &Value| {
        let members = extra.as_object().unwrap().iter();
        let base = set_json_pointer(build_offer(ATOMIC_UNITS_PER_CENT), "/scheme", scheme);
        members.fold(base, |offer, (key, value)| set_json_pointer(offer, &format!("/extra/{key}"), value.clone()))
    };

    let gateway_wallet = "0x0077777d7EBA4688BDeF3E311b846F25870A19B9";
    let mut offers = vec![
        create_offer("upto", &json!({ "facilitatorAddress": ADDRESS })),
        create_offer(
            "exact",
            &json!({ "name": "GatewayWalletBatched", "version": "1", "verifyingContract": gateway_wallet }),
        ),
    ];
    for offer in [
        create_offer("exact", &json!({})),
        create_offer("auth-capture", &capture_extra),
        create_offer("batch-settlement", &json!({ "receiverAuthorizer": ADDRESS, "withdrawDelay": 900 })),
    ] {
        offers.extend([set_json_pointer(offer.clone(), "/extra/assetTransferMethod", "permit2"), offer]);
    }

    let v1_offer = set_json_pointer(
        set_json_pointer(build_offer(ATOMIC_UNITS_PER_CENT), "/network", "base-sepolia"),
        "/maxAmountRequired",
        ATOMIC_UNITS_PER_CENT.to_string(),
    );
    let v2_challenges = offers.into_iter().map(|offer| json!({ "x402Version": 2, "accepts": [offer] }));
    v2_challenges.chain([json!({ "x402Version": 1, "accepts": [v1_offer] })]).collect()
}

/// Returns `challenge` with up to two fields of its offer set to other values, payable or not.
fn edit_challenge(mut challenge: Value, rng: &mut SeededRng) -> Value {
    let edits = json!({
        "/amount": ["1", "999999", format!("1{}", "0".repeat(37)), format!("1{}", "0".repeat(40))],
        "/asset": [ADDRESS, "0x036cbd53842c5426634e7929541ec2318f3dcf7e"],
        "/payTo": [ADDRESS],
        "/maxTimeoutSeconds": [1, 86_400],
        "/extra/assetTransferMethod": ["eip3009", "permit2", "erc7710"],
        "/extra/authCaptureEscrow": ["", "0xBdEA0D1bcC5966192B070Fdf62aB4EF5b4420cff", ADDRESS],
        "/extra/maxFeeBps": [0, 5000, 5001, 10_000],
        "/extra/minDeposit": ["50000", "soon", 7],
        "/extra/name": ["USD Coin", 7],
        "/extra/paymentFlow": ["upfront", "escrow"],
        "/extra/policy": ["", ADDRESS],
        "/extra/receiverAuthorizer": [ADDRESS, "0x1111111111111111111111111111111111111111"],
        "/extra/refundAuthorizer": [ADDRESS],
        "/extra/verifyingContract": [ADDRESS, "0x77777777Dcc4d5A8B6E418Fd04D8997ef11000eE"],
        "/extra/voucherManager": ["facilitator"],
        "/extra/withdrawDelay": [null, 86_400, "1800"],
    });

    let edits: Vec<_> = edits.as_object().unwrap().iter().collect();
    for _ in 0..=rng.next_below(2) {
        let (pointer, values) = edits[rng.next_below(edits.len() as u64) as usize];
        let value = &values[rng.next_below(values.as_array().unwrap().len() as u64) as usize];
        challenge["accepts"][0] = set_json_pointer(challenge["accepts"][0].take(), pointer, value.clone());
    }
    challenge
}

/// Signs each of `challenges` with the official clients. A payment is `null` where they refuse to sign.
fn sign_challenges(challenges: &[Value]) -> Vec<Value> {
    let environment = InteropEnvironment::new();
    environment.write_file("challenges.json", json!(challenges).to_string());
    let payments =
        environment.run(&["node", &format!("{SOURCE_DIRECTORY}/sdk/sign-offers.mjs"), "challenges.json"]).parse_json();
    serde_json::from_value(payments).unwrap()
}

#[test]
fn every_default_scheme_decodes() {
    let describe_payment = |payment: &Value| {
        let payment = x402::decode_payment(payment.to_string().as_bytes(), &AssetRegistry::default(), &[]).unwrap();
        assert!(payment.is_signature_verified && payment.unpriced_effects.is_none(), "{payment:?}");
        format!("v{} {} {} {}", payment.version.unwrap(), payment.scheme, payment.method, payment.terms.to_usd())
    };
    assert_eq!(
        sign_challenges(&create_default_challenges()).iter().map(describe_payment).collect::<Vec<_>>(),
        [
            "v2 upto permit2 0.01",
            "v2 exact gateway 0.01",
            "v2 exact permit2 0.01",
            "v2 exact eip3009 0.01",
            "v2 auth-capture permit2 0.01",
            "v2 auth-capture eip3009 0.01",
            "v2 batch-settlement deposit/permit2 0.05",
            "v2 batch-settlement deposit/eip3009 0.05",
            "v1 exact eip3009 0.01",
        ]
    );
}

#[test]
fn offer_is_supported_if_and_only_if_its_payment_decodes() {
    let assets = AssetRegistry::default();
    // A v1 payment does not repeat its offer, so an edit that the client ignores does not reach admission.
    let mut default_challenges = create_default_challenges();
    default_challenges.retain(|challenge| challenge["x402Version"] == 2);
    let mut rng = SeededRng(15);
    let challenges: Vec<_> =
        default_challenges.iter().cycle().take(800).map(|base| edit_challenge(base.clone(), &mut rng)).collect();

    let mut verdicts = BTreeMap::<_, BTreeSet<_>>::new();
    for (challenge, payment) in challenges.iter().zip(sign_challenges(&challenges)) {
        if payment.is_null() {
            continue;
        }
        let offer = Challenge::from_json(challenge.to_string().as_bytes()).unwrap().list_offers(&assets).remove(0);
        let decoded = x402::decode_payment(payment.to_string().as_bytes(), &assets, &[]);
        verdicts.entry(payment["accepted"]["scheme"].to_string()).or_default().insert(offer.is_ok());
        assert_eq!(
            offer.map(|offer| (offer.terms.asset, offer.terms.pay_to)).map_err(|refusal| refusal.code),
            decoded.map(|payment| (payment.terms.asset, payment.terms.pay_to)).map_err(|refusal| refusal.code),
            "{challenge}"
        );
    }

    let has_both_verdicts = verdicts.values().all(|verdicts| verdicts.len() == 2);
    assert!(verdicts.len() == 4 && has_both_verdicts, "{verdicts:?}");
}
