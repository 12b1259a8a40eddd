//! Payments that are not counted at their signed amount: payment channels, the x402 `upto` scheme (which signs a
//! maximum), and unlimited token allowances.

use serde_json::{Value, json};

use crate::{
    captures::load_capture,
    support::{
        binary::TestHome,
        origin::{MockOrigin, OriginProtocol, build_full_body},
        raw::reserve_closed_port,
        x402::*,
    },
};

fn load_captured_payment(name: &str) -> Value {
    decode_json_header(load_capture(name).payment())
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_channel_as_maximum_of_deposits_and_highest_voucher() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/captures/v2-batch-deposit-then-voucher.json");
    let capture: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let is_payment = |pair: &&Value| pair[0].as_str().unwrap().eq_ignore_ascii_case("payment-signature");
    let header = capture["exchanges"][1]["request"]["headers"].as_array().unwrap().iter().find(is_payment).unwrap();
    // A deposit of ten cents with a one-cent voucher, followed by a voucher for a cumulative two cents.
    let deposit = decode_json_header(header[1].as_str().unwrap());
    let voucher = load_captured_payment("v2-batch-deposit-then-voucher");
    let seller = MockOrigin::start_seller().await;
    let (_socket, closed_port) = reserve_closed_port();
    let url = seller.url("seller.test/a");

    for (order, totals) in [([&deposit, &voucher], ["0.10", "0.10"]), ([&voucher, &deposit], ["0.02", "0.10"])] {
        let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
        let first_proxy = home.start_proxy();
        let unreachable_url = format!("https://seller.test:{closed_port}/");

        let response = send_payment(&first_proxy.build_client(), &unreachable_url, order[0]).await;
        assert_eq!(response.outcome_code(), "connect_failed");
        assert_eq!(home.wait_for_payments()[0]["state"], "released");

        for (payment, total) in order.into_iter().zip(totals).chain([(order[0], totals[1])]) {
            // Each payment goes through a new process, so the channel's totals must come from the ledger.
            let mut proxy = home.start_proxy();
            assert_eq!(send_payment(&proxy.build_client(), &url, payment).await.outcome_code(), "200");
            assert_eq!(home.get_daily_spend(), total);
            proxy.send_signal(rustix::process::Signal::TERM);
            proxy.wait_for_exit();
        }
    }

    // The quote is for one call, so it is compared with the voucher's increase and not with the deposit.
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();
    assert_eq!(send_get(&proxy.build_client(), &url).await.status, 402);

    for (payment, expected) in [(&voucher, "above_quote"), (&deposit, "200"), (&voucher, "200")] {
        assert_eq!(send_payment(&proxy.build_client(), &url, payment).await.outcome_code(), expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn accepts_lower_upto_charge_only_from_trusted_host() {
    let receipt = encode_json_header(&json!({ "success": true, "transaction": "0xabc", "amount": "3000" }));
    let handler =
        move |_: &_| http::Response::builder().header("payment-response", &receipt).body(build_full_body("")).unwrap();
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, handler).await;

    // The `explorer` strategy removes the trial limits for unknown hosts.
    for (host, payment, expected_usd) in [
        ("seller.test", load_captured_payment("v2-upto"), "0.003"),
        ("other.test", load_captured_payment("v2-upto"), "0.10"),
        ("seller.test", sign_payment_cents(1), "0.01"),
    ] {
        let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}payments.strategy = 'explorer'"));
        let proxy = home.start_proxy();
        assert_eq!(send_payment(&proxy.build_client(), &seller.url(host), &payment).await.status, 200);
        assert_eq!(home.wait_for_payments()[0]["amount_usd"], expected_usd, "{host}");
        assert_eq!(home.get_daily_spend(), expected_usd, "{host}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn unlimited_token_approval_requires_owner_approval() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    let payment = load_captured_payment("v2-permit2-erc20-approval");
    let send = async || send_payment(&proxy.build_client(), &seller.url("seller.test/"), &payment).await;
    let refusal = send().await;
    assert_eq!(refusal.outcome_code(), "payment_unpriced");
    assert_eq!(seller.connection_count(), 0);

    home.run_as_admin(&["approve", &refusal.approval_id()]);
    assert_eq!(send().await.status, 200);
    assert_eq!(home.get_daily_spend(), "0.01");
}
