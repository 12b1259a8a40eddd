//! Reconciliation: a payment that was sent is released only on finalized chain evidence or by the owner.

mod node_limits;

use alloy_primitives::{Address, B256, Bytes, U64, U256, keccak256};
use alloy_sol_types::SolValue;
use sentinel_core::{decide::AllowReason, money::Usd};
use sentinel_ledger::{
    RunContext,
    totals::{SpendTotal, TotalScope, to_utc_date},
};
use serde_json::{Value, json};

use crate::{
    captures::load_capture,
    support::{
        binary::{CommandOutput, ProxyProcess, TestHome},
        node::{API_KEY, FINALIZED_BLOCK_NUMBER, MockEvmNode, RpcFaultInjector},
        origin::{MockOrigin, OriginProtocol, build_full_body},
        payment_fixture::{PaymentFixture, minutes_ago},
        x402::*,
    },
};

async fn start_failing_seller() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, |_| {
        build_receipt_response(402, false, r#"{"error":"Settlement failed"}"#)
    })
    .await
}

fn sign_expired_payment(cents: u64) -> Value {
    sign_offer(&set_json_pointer(build_offer_cents(cents), "/maxTimeoutSeconds", -5))
}

/// Runs `sentinel reconcile`, and returns the report for the first network.
fn run_reconcile(home: &TestHome) -> Value {
    home.run_json(&["reconcile"])["networks"][0].clone()
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_failed_settlement_until_chain_shows_it_expired_unspent() {
    let seller = start_failing_seller().await;
    let node = MockEvmNode::start().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    let payments = [sign_payment_cents(1), sign_payment_cents(2), sign_expired_payment(4)];
    for (number, payment) in payments.iter().enumerate() {
        let response =
            send_payment(&proxy.build_client(), &seller.url(&format!("seller.test/{number}")), payment).await;
        assert_eq!(response.status, 402);
    }
    assert_eq!(home.get_payment_column("state"), ["unknown"; 3]);
    assert_eq!(home.get_daily_spend(), "0.07");
    assert!(home.run(&["reconcile"]).assert_exit_code(1).stderr.contains("[rpc]"));
    drop(proxy);

    home.write_policy(&node.format_rpc_policy());
    node.chain().used_nonces.push(payments[0]["payload"]["authorization"]["nonce"].as_str().unwrap().parse().unwrap());
    let report = run_reconcile(&home);
    assert_eq!(report["settled"], 1);
    assert_eq!(report["released_usd"], "0.04");
    assert_eq!(report["open"], 1);
    assert_eq!(home.get_payment_column("state"), ["settled", "unknown", "released"]);
    assert!(home.get_payment_column("evidence")[2].starts_with("finalized block 1000 (0xf1f1"));
    assert_eq!(run_reconcile(&home)["released"], 0);
    assert_eq!(home.get_daily_spend(), "0.03");
}

fn replace_call_result(request: &Value, reply: &mut Value, result: Value) {
    if request["method"] == "eth_call" {
        reply["result"] = result;
    }
}

fn replace_finalized_block(request: &Value, reply: &mut Value, block: Value) {
    if request["params"][0] == "finalized" {
        reply["result"] = block;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn faulty_node_releases_nothing() {
    let faults: [(RpcFaultInjector, &str); 12] = [
        (|_, reply| *reply = json!(503), "HTTP 503"),
        (|_, reply| *reply = json!("<html>"), "is malformed"),
        (|_, reply| reply["id"] = json!("another"), "is malformed"),
        (|_, reply| reply["error"] = json!({ "code": -32005, "message": API_KEY }), "error -32005"),
        (|_, reply| reply["result"] = json!("0x2105"), "chain 8453, not 84532"),
        (|request, reply| replace_finalized_block(request, reply, Value::Null), "is malformed"),
        (
            |request, reply| {
                let block = json!({ "number": "0x1", "hash": B256::ZERO, "timestamp": "0xffffffffff" });
                replace_finalized_block(request, reply, block);
            },
            "future",
        ),
        (|request, reply| replace_call_result(request, reply, Value::Null), "is malformed"),
        (|request, reply| replace_call_result(request, reply, json!("0x")), "no working contract"),
        (|request, reply| replace_call_result(request, reply, json!("0x00")), "is malformed"),
        (|request, reply| replace_call_result(request, reply, json!(B256::ZERO)), "no working contract"),
        (|request, reply| replace_call_result(request, reply, json!(B256::with_last_byte(2))), "is malformed"),
    ];
    let node = MockEvmNode::start().await;
    let home = TestHome::with_policy(&node.format_rpc_policy());

    let start_time = std::time::Instant::now();
    home.insert_payments(&[PaymentFixture::new("seller.test", 1, minutes_ago(10))]);
    let assert_stays_counted = |exit_code, expected_message: &str| {
        let CommandOutput { stdout, stderr, .. } = home.run(&["reconcile"]).assert_exit_code(exit_code);
        assert!(stdout.contains(expected_message), "{expected_message}: {stdout}");
        assert!(!format!("{stdout}{stderr}").contains(API_KEY), "{expected_message}: {stdout}");
        assert_eq!(home.get_payment_column("state"), ["unknown"], "{expected_message}");
    };

    for (fault, expected_message) in faults {
        node.chain().fault_injector = Some(fault);
        assert_stays_counted(1, expected_message);
    }

    // The finalized block of a lagging node is older than the payment's deadline.
    node.chain().fault_injector = None;
    node.chain().lag_seconds = 9 * 60 + 30 + start_time.elapsed().as_secs().cast_signed();
    assert_stays_counted(0, "1 payment still open");

    let closing_node = MockOrigin::start_raw(OriginProtocol::Plaintext, |_| async {}).await;
    let silent_node = MockOrigin::start_streaming(OriginProtocol::Plaintext, |_| std::future::pending()).await;
    for (origin, expected_message) in [(closing_node, "cannot be reached"), (silent_node, "did not answer")] {
        home.write_policy(&format!("rpc.base-sepolia = '{}'", origin.url(&format!("node.test/{API_KEY}"))));
        assert_stays_counted(1, expected_message);
    }

    node.chain().lag_seconds = 0;
    home.write_policy(&node.format_rpc_policy());
    assert_eq!(run_reconcile(&home)["released"], 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn release_updates_every_total_and_skips_unverifiable_payments() {
    let node = MockEvmNode::start().await;
    let run = RunContext::new(None);
    let timestamp = minutes_ago(3 * 24 * 60);
    let home = TestHome::with_policy(&node.format_rpc_policy());

    // Payments 0 to 3 expired unspent and payment 4 was spent. The chain cannot resolve the last three.
    let mut payments: Vec<_> = (0..8).map(|_| PaymentFixture::new("seller.test", 1, timestamp)).collect();
    payments[0].allow_reason = AllowReason::Trial;
    payments[0].receipt_transaction = Some("0xabc".into());
    payments[0].request.principal.runs.push(run.clone());
    payments[1].payment.scheme = "charge";
    payments[1].payment.method = "evm/authorization";
    payments[2].payment.scheme = "auth-capture";
    payments[3] = PaymentFixture::new("seller.test", 1, timestamp).with_permit2("exact", 513);
    payments[4] = PaymentFixture::new("seller.test", 1, timestamp).with_permit2("exact", 514);
    payments[5].payment.is_signature_verified = false;
    payments[6].payment.scheme = "batch-settlement";
    payments[7].payment.valid_before = None;
    home.insert_payments(&payments);
    node.chain().used_nonces.push(payments[4].nonce());

    assert_eq!(run_reconcile(&home)["open"], 1);
    // `proof` is the payment's final result, from the chain or from the owner.
    assert_eq!(home.get_payment_column("proof"), ["expired", "expired", "expired", "expired", "used", "-", "-", "-"]);

    let get_total = |scope| home.write_ledger(|ledger| ledger.get_total(scope, to_utc_date(timestamp)));
    let remaining = SpendTotal { usd: "0.04".parse().unwrap(), count: 4 };
    assert_eq!(
        [TotalScope::All, TotalScope::Agent("default"), TotalScope::Host("seller.test")].map(get_total),
        [remaining; 3]
    );
    assert_eq!([TotalScope::Trial, TotalScope::Run(&run.id)].map(get_total), [SpendTotal::default(); 2]);

    // A second pass queries only the chain id, the finalized block and the one unresolved payment.
    let initial_request_count = node.origin.received_requests().len();
    run_reconcile(&home);
    assert_eq!(node.origin.received_requests().len() - initial_request_count, 3);
}

/// Returns the hash and the JSON, including receipt fields, of a successful transaction that calls the `upto` proxy
/// contract to charge `cents` for `fixture` with `nonce`.
fn build_settlement(fixture: &PaymentFixture, nonce: u64, cents: u64) -> (String, Value) {
    let terms = &fixture.payment.terms;
    let [token, payer, payee] =
        [&terms.asset.address, &fixture.payment.payer, &terms.pay_to].map(|text| text.parse::<Address>().unwrap());
    let hash = keccak256(nonce.to_string());
    let amount = U256::from(cents * ATOMIC_UNITS_PER_CENT);
    let permit = ((token, terms.atomic_amount), U256::from(nonce), U256::from(fixture.payment.valid_before.unwrap()));
    let arguments = (permit, amount, payer, (payee, payee, U256::ZERO), Bytes::new()).abi_encode_params();
    let selector =
        keccak256("settle(((address,uint256),uint256,uint256),uint256,address,(address,address,uint256),bytes)");
    let topics = [keccak256("Transfer(address,address,uint256)"), payer.into_word(), payee.into_word()];
    let transaction = json!({
        "to": "0x4020A4f3b7b90ccA423B9fabCc0CE57C6C240002",
        "input": Bytes::from([&selector[..4], &arguments].concat()),
        "status": "0x1",
        "blockNumber": U64::from(FINALIZED_BLOCK_NUMBER - 1),
        "logs": [{ "address": token, "topics": topics, "data": B256::from(amount), "transactionHash": hash }],
    });
    (hash.to_string(), transaction)
}

#[tokio::test(flavor = "multi_thread")]
async fn accepts_upto_charge_only_from_transaction_that_used_its_nonce() {
    let node = MockEvmNode::start().await;
    let timestamp = minutes_ago(10);
    let home = TestHome::with_policy(&node.format_rpc_policy());

    let create_upto_payment = |nonce| PaymentFixture::new("seller.test", 10, timestamp).with_permit2("upto", nonce);
    let mut transactions = [1, 2, 3, 4, 5, 6].map(|nonce| build_settlement(&create_upto_payment(nonce), nonce, nonce));
    transactions[3].1["to"] = json!(Address::repeat_byte(7));
    transactions[4].1["status"] = json!("0x0");
    let get_hash = |nonce: usize| transactions[nonce - 1].0.clone();
    home.insert_payments(&[
        create_upto_payment(1).with_receipt(get_hash(1)),
        // The receipt of payment 2 names a cheaper transaction, and payment 3 has no receipt.
        create_upto_payment(2).with_receipt(get_hash(1)),
        create_upto_payment(3),
        // Transaction 4 calls another contract, and transaction 5 reverted.
        create_upto_payment(4).with_receipt(get_hash(4)),
        create_upto_payment(5).with_receipt(get_hash(5)),
        // A trusted host understates its charge, and another reports no charge.
        create_upto_payment(6).with_receipt(get_hash(6)),
        create_upto_payment(7).with_receipt("0x0"),
    ]);
    home.write_ledger(|ledger| {
        for (payment_id, atomic_amount) in [(6, ATOMIC_UNITS_PER_CENT), (6, 9 * ATOMIC_UNITS_PER_CENT), (7, 0)] {
            ledger.lower_charge(payment_id, U256::from(atomic_amount))?;
        }
        Ok(())
    });
    assert_eq!(home.get_payment_column("amount_usd")[5..], ["0.01", "0.00"]);

    node.chain().used_nonces.extend((1..=6).map(U256::from));
    node.chain().transactions.extend(transactions.clone());

    assert_eq!(run_reconcile(&home)["lowered_usd"], "0.24");
    assert_eq!(home.get_payment_column("amount_usd"), ["0.01", "0.02", "0.03", "0.10", "0.10", "0.06", "0.00"]);
    assert_eq!(home.get_payment_column("transaction")[..3], [get_hash(1), get_hash(2), get_hash(3)]);

    let total = home.write_ledger(|ledger| ledger.get_total(TotalScope::All, to_utc_date(timestamp)));
    assert_eq!(total, SpendTotal { usd: "0.32".parse().unwrap(), count: 6 });
}

#[tokio::test(flavor = "multi_thread")]
async fn accepts_lower_charge_only_from_trusted_host() {
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        let receipt = json!({ "success": true, "amount": request.uri().path()[1..] });
        http::Response::builder()
            .header("payment-response", encode_json_header(&receipt))
            .body(build_full_body("goods"))
            .unwrap()
    })
    .await;
    let payment = decode_json_header(load_capture("v2-upto").payment());
    let signed_usd = Usd::from_micros(payment["accepted"]["amount"].as_str().unwrap().parse().unwrap()).to_string();

    for (host, charges, expected) in [
        ("stranger.test", &["1000"][..], &*signed_usd),
        ("seller.test", &["1000"], "0.001"),
        ("seller.test", &["0"], "0.00"),
        // A zero charge leaves the authorization spendable.
        ("seller.test", &["0", "2000"], "0.002"),
    ] {
        let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}payments.strategy = 'explorer'"));
        let proxy = home.start_proxy();
        for charge in charges {
            let response =
                send_payment(&proxy.build_client(), &seller.url(&format!("{host}/{charge}")), &payment).await;
            assert_eq!(response.outcome_code(), "200");
            home.wait_for_payments();
        }
        assert_eq!(home.get_daily_spend(), expected, "{host} {charges:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn proxy_reconciles_automatically_without_leaking_node_url() {
    let node = MockEvmNode::start().await;
    let home = TestHome::with_policy("rpc.'eip155:84532'.url_env = 'NODE_URL'");

    home.insert_payments(&[PaymentFixture::new("seller.test", 1, minutes_ago(10))]);
    let build_command_with_url = |args: &[&str]| {
        let mut command = home.build_command(args);
        command.env("NODE_URL", node.url());
        command
    };
    let proxy = ProxyProcess::start(build_command_with_url(&["--json", "proxy", "--listen", "127.0.0.1:0"]));
    assert_eq!(proxy.wait_for_log_event("event", "reconciled")["state"], "released");

    let environment = CommandOutput::capture(&mut build_command_with_url(&["run", "--no-isolate", "--", "env"]))
        .assert_exit_code(0)
        .stdout;
    assert!(environment.contains("HTTPS_PROXY"));
    assert!(!format!("{environment}{}", proxy.log()).contains(API_KEY));
}

#[tokio::test(flavor = "multi_thread")]
async fn manual_release_requires_owner_and_refills_allowance_but_not_approval() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let url = seller.url("seller.test/a");
    let client = proxy.build_client();

    let payment = sign_payment_cents(10);
    home.run_as_admin(&["approve", &send_payment(&client, &url, &payment).await.approval_id()]);
    assert_eq!(send_payment(&client, &url, &payment).await.status, 200);
    home.wait_for_payments();

    assert!(home.run(&["payments", "release", "1"]).assert_exit_code(1).stderr.contains("only the owner"));
    let output_in_run =
        home.run(&["run", "--no-isolate", "--", env!("CARGO_BIN_EXE_sentinel"), "payments", "release", "1"]);
    assert!(output_in_run.assert_exit_code(1).stderr.contains("outside `sentinel run`"));
    assert_eq!(home.get_daily_spend(), "0.10");

    home.run_as_admin(&["payments", "release", "1", "--reason", "refunded"]);
    assert_eq!(home.get_payment_column("proof"), ["owner"]);
    assert_eq!(home.get_payment_column("evidence"), ["refunded"]);
    assert_eq!(home.get_daily_spend(), "0.00");
    assert!(home.run(&["payments", "release", "1"]).assert_exit_code(1).stderr.contains("already"));

    home.run_as_admin(&["approve", &send_payment(&client, &url, &payment).await.approval_id(), "--up-to", "0.10"]);
    assert_eq!(send_payment(&client, &url, &payment).await.status, 200);
    assert_eq!(home.get_daily_spend(), "0.10");

    home.run_as_admin(&["payments", "release", "2"]);
    assert_eq!(home.run_json(&["approvals"])[0]["allowance_spent_usd"], "0.00");
}

#[test]
fn init_adds_public_base_node_only_if_none_is_configured() {
    let fresh_home = TestHome::empty();
    let configured_home = TestHome::with_policy("rpc.base = 'http://127.0.0.1:1'");
    let init_adds_node = |home: &TestHome| home.run_json(&["init", "--base"])["rpc_added"].clone();

    assert_eq!(init_adds_node(&fresh_home), true);
    assert_eq!(init_adds_node(&fresh_home), false);
    assert_eq!(init_adds_node(&configured_home), false);

    let policy = std::fs::read_to_string(fresh_home.file_path("sentinel.toml")).unwrap();
    assert!(policy.contains("[rpc]\n\"eip155:8453\" = \"https://mainnet.base.org\""), "{policy}");
}
