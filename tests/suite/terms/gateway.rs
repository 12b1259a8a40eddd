//! Payments through Circle Gateway.

use alloy_primitives::{Address, B256, U256, hex};
use sentinel_core::{payment::evm::TransferWithAuthorization, refusal::RefusalCode};
use serde_json::{Value, json};

use super::{decode_payment, load_gateway_payment, parse_offer};
use crate::support::{
    binary::TestHome,
    node::MockEvmNode,
    origin::{MockOrigin, OriginProtocol},
    x402::*,
};

/// Signs the captured Gateway offer in the domain of `verifying_contract`, with the deadline `valid_before`.
fn sign_gateway_offer(verifying_contract: Address, valid_before: i64) -> Value {
    let offer = &load_gateway_payment()["accepted"];
    let message = TransferWithAuthorization {
        from: BUYER_KEY.address(),
        to: offer["payTo"].as_str().unwrap().parse().unwrap(),
        value: U256::from(ATOMIC_UNITS_PER_CENT),
        validAfter: U256::ZERO,
        validBefore: U256::from(valid_before),
        nonce: B256::repeat_byte(1),
    };
    let signature =
        BUYER_KEY.sign_digest(message.compute_digest(84532, verifying_contract, "GatewayWalletBatched", "1"));
    let authorization = json!({
        "from": message.from,
        "to": message.to,
        "value": ATOMIC_UNITS_PER_CENT.to_string(),
        "validAfter": "0",
        "validBefore": valid_before.to_string(),
        "nonce": message.nonce,
    });
    let payload = json!({ "authorization": authorization, "signature": hex::encode_prefixed(signature) });
    json!({ "x402Version": 2, "accepted": offer, "payload": payload })
}

fn get_accepted_address(pointer: &str) -> Address {
    load_gateway_payment()["accepted"].pointer(pointer).unwrap().as_str().unwrap().parse().unwrap()
}

#[test]
fn verifies_payment_in_gateway_wallet_domain() {
    let payment = decode_payment(&load_gateway_payment()).unwrap();
    assert_eq!(payment.method, "gateway");
    assert!(payment.is_signature_verified);
    assert_eq!(payment.terms.to_usd().to_string(), "0.01");

    let token_domain_payment = sign_gateway_offer(get_accepted_address("/asset"), 0);
    assert_eq!(decode_payment(&token_domain_payment).unwrap_err().code, RefusalCode::SignatureMismatch);
}

#[test]
fn accepts_gateway_wallet_only_for_its_network_and_token() {
    let offer = load_gateway_payment()["accepted"].clone();
    let arbitrum_offer = set_json_pointer(offer.clone(), "/network", "eip155:42161");
    let usdc_offer = set_json_pointer(arbitrum_offer, "/asset", "0xaf88d065e77c8cC2239327C5EDb3A432268e5831");
    let payable_offer =
        set_json_pointer(usdc_offer.clone(), "/extra/verifyingContract", "0x77777777Dcc4d5A8B6E418Fd04D8997ef11000eE");
    assert!(parse_offer(&payable_offer, &json!(2)).is_ok());

    // The signature names no token, so an offer that names an 18-decimal token would underprice a USDC payment.
    let other_token_offer = set_json_pointer(payable_offer, "/asset", "0xD74f5255D557944cf7Dd0E45FF521520002D5748");
    for offer in [usdc_offer, other_token_offer] {
        assert!(parse_offer(&offer, &json!(2)).unwrap_err().message.contains("not a known Circle Gateway"));
    }
}

#[test]
fn offer_uses_seven_day_validity_of_circle_client() {
    let offer = set_json_pointer(load_gateway_payment()["accepted"].clone(), "/maxTimeoutSeconds", 60);
    assert_eq!(parse_offer(&offer, &json!(2)).unwrap().max_timeout_seconds, Some(604_900));
}

#[tokio::test(flavor = "multi_thread")]
async fn reconcile_releases_expired_token_authorization_but_not_gateway_one() {
    let seller =
        MockOrigin::start_with_handler(OriginProtocol::Http2, |_| build_receipt_response(500, false, "failed")).await;
    let node = MockEvmNode::start().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    let expired_time = jiff::Timestamp::now().as_second() - 5;
    let gateway_payment = sign_gateway_offer(get_accepted_address("/extra/verifyingContract"), expired_time);
    let token_payment = sign_offer(&set_json_pointer(build_offer_cents(2), "/maxTimeoutSeconds", -5));
    for (path, payment) in [("seller.test/gateway", gateway_payment), ("seller.test/token", token_payment)] {
        assert_eq!(send_payment(&proxy.build_client(), &seller.url(path), &payment).await.outcome_code(), "500");
    }
    assert_eq!(home.get_payment_column("state"), ["unknown", "unknown"]);
    drop(proxy);

    // The node reports every nonce as unused.
    home.write_policy(&node.format_rpc_policy());
    home.run(&["reconcile"]).assert_exit_code(0);
    assert_eq!(home.get_payment_column("state"), ["unknown", "released"]);
    assert_eq!(home.get_daily_spend(), "0.01");
}
