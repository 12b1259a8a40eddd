//! Reconciliation against nodes that limit the block range of `eth_getLogs` or the request rate.

use std::time::Duration;

use alloy_primitives::{U64, U256};
use serde_json::{Value, json};

use super::{build_settlement, run_reconcile};
use crate::support::{
    binary::TestHome,
    node::{MockEvmNode, RpcFaultInjector},
    payment_fixture::{PaymentFixture, minutes_ago},
};

/// The block of every settlement. The payments are valid from about block 670 to block 730.
const SETTLEMENT_BLOCK: u64 = 695;
const MAX_BLOCK_RANGE: u64 = 10;

/// Records `upto_count` payments of 0.10 USD that were charged 0.01 USD in a transaction that the seller did not name,
/// and then one payment that expired unspent.
fn create_home(node: &MockEvmNode, upto_count: u64, age_minutes: i64) -> TestHome {
    let home = TestHome::with_policy(&node.format_rpc_policy());
    let create_payment = || PaymentFixture::new("seller.test", 10, minutes_ago(age_minutes));
    let mut payments = Vec::new();
    for nonce in 1..=upto_count {
        let payment = create_payment().with_permit2("upto", nonce);
        node.chain().used_nonces.push(U256::from(nonce));
        node.chain().transactions.extend([build_settlement(&payment, nonce, 1)]);
        payments.push(payment);
    }
    payments.push(create_payment());
    home.insert_payments(&payments);
    home
}

/// Replaces the reply to `eth_getLogs` with `rejection` if the range is too wide, and otherwise applies the range.
fn limit_block_range(request: &Value, reply: &mut Value, rejection: Value) {
    if request["method"] != "eth_getLogs" {
        return;
    }
    let get_block = |key: &str| request["params"][0][key].as_str().unwrap().parse::<U64>().unwrap().to::<u64>();
    let blocks = get_block("fromBlock")..=get_block("toBlock");
    if blocks.end() - blocks.start() >= MAX_BLOCK_RANGE {
        *reply = rejection;
    } else if !blocks.contains(&SETTLEMENT_BLOCK) {
        reply["result"] = json!([]);
    }
}

fn fail_log_requests<const STATUS: u16>(request: &Value, reply: &mut Value) {
    if request["method"] == "eth_getLogs" {
        *reply = json!(STATUS);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn splits_rejected_block_range() {
    let faults: [RpcFaultInjector; 5] = [
        |request, reply| limit_block_range(request, reply, json!(413)),
        |request, reply| limit_block_range(request, reply, json!(400)),
        |request, reply| limit_block_range(request, reply, json!(504)),
        |request, reply| limit_block_range(request, reply, json!({ "error": { "code": -32005 } })),
        |request, reply| limit_block_range(request, reply, json!("x".repeat(5 << 20))),
    ];
    for fault in faults {
        let node = MockEvmNode::start().await;
        let home = create_home(&node, 2, 10);
        node.chain().fault_injector = Some(fault);
        assert_eq!(run_reconcile(&home)["released"], 1);
        assert_eq!(home.get_payment_column("amount_usd")[..2], ["0.01"; 2]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn failed_log_searches_do_not_block_later_payments() {
    const UPTO_COUNT: usize = 25;
    let faults: [(RpcFaultInjector, &str); 4] = [
        (fail_log_requests::<400>, "eth_getLogs with HTTP 400"),
        (fail_log_requests::<413>, "eth_getLogs with HTTP 413"),
        (fail_log_requests::<500>, "eth_getLogs with HTTP 500"),
        (fail_log_requests::<429>, "rate limit for eth_getLogs"),
    ];
    for (fault, expected_message) in faults {
        let node = MockEvmNode::start().await;
        let home = create_home(&node, UPTO_COUNT as u64, 10);
        node.chain().fault_injector = Some(fault);
        node.chain().retry_after = 3600;
        let stdout = home.run(&["reconcile"]).assert_exit_code(1).stdout;
        assert!(stdout.contains(expected_message), "{stdout}");
        assert_eq!(home.get_payment_column("state"), [vec!["unknown"; UPTO_COUNT], vec!["released"]].concat());
        assert!(node.chain().rate_limited_count <= 1, "eth_getLogs was called again before its Retry-After");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_persistent_rate_limit_bounded_number_of_times() {
    let node = MockEvmNode::start().await;
    let home = create_home(&node, 2, 10);
    node.chain().fault_injector = Some(fail_log_requests::<429>);
    home.run(&["reconcile"]).assert_exit_code(1);
    assert_eq!(home.get_payment_column("state"), ["unknown", "unknown", "released"]);
    assert_eq!(node.chain().rate_limited_count, 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn throttles_requests_after_rate_limit() {
    let node = MockEvmNode::start().await;
    let home = create_home(&node, 1, 10);

    node.chain().min_request_interval = Duration::from_millis(120);
    node.chain().retry_after = 1;
    assert_eq!(run_reconcile(&home)["released"], 1);
    assert_eq!(home.get_payment_column("amount_usd")[0], "0.01");

    // Without throttling, every second request is rate-limited.
    let rate_limited_count = node.chain().rate_limited_count;
    let request_count = node.origin.received_requests().len();
    assert!((1..request_count / 4).contains(&rate_limited_count), "{rate_limited_count} of {request_count}");
}

#[tokio::test(flavor = "multi_thread")]
async fn settles_old_payment_at_signed_maximum_when_logs_are_unavailable() {
    let node = MockEvmNode::start().await;
    let home = create_home(&node, 1, 8 * 24 * 60);
    node.chain().fault_injector = Some(fail_log_requests::<400>);
    run_reconcile(&home);
    assert_eq!(home.get_payment_column("state"), ["settled", "released"]);
    assert_eq!(home.get_payment_column("amount_usd")[0], "0.10");
}
