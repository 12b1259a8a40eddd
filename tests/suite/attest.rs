//! Tests of `sentinel attest`: bundles, proofs, and posting an attestation through a faulty RPC node.

use std::{fs, sync::Mutex};

use alloy_primitives::{B256, Bytes, keccak256};
use alloy_sol_types::SolValue;
use http::Response;
use jiff::Timestamp;
use sentinel_config::keys::encrypt_keystore;
use sentinel_core::{attest::eas, payment::evm::EvmSigner};
use serde_json::{Value, json};

use crate::support::{
    binary::{CommandOutput, TestHome},
    node::API_KEY,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    payment_fixture::{PaymentFixture, minutes_ago},
};

const SIGNING_KEY: B256 = B256::repeat_byte(7);

fn derive_address(key: B256) -> String {
    EvmSigner::new(key.0).unwrap().address().to_string()
}

/// Runs `sentinel attest` with the space-separated `arguments` in the home directory, signing with `key` if given.
fn run_attest_with_key(home: &TestHome, key: Option<B256>, arguments: &str) -> CommandOutput {
    let mut command = home.build_command(&["attest"]);
    command.args(arguments.split_whitespace()).current_dir(home.file_path(""));
    CommandOutput::capture(command.envs(key.map(|key| ("SENTINEL_ATTEST_KEY", key.to_string()))))
}

fn run_attest(home: &TestHome, arguments: &str) -> CommandOutput {
    run_attest_with_key(home, None, arguments)
}

/// Asserts that verification fails with exit code 4 and a reason that contains `reason`.
#[track_caller]
fn assert_unverified(home: &TestHome, arguments: &str, reason: &str) {
    let report = run_attest(home, &format!("--json {arguments}")).assert_exit_code(4).parse_json();
    assert_eq!(report["verified"], false, "{report}");
    assert!(report["reason"].as_str().unwrap().contains(reason), "{report}");
}

/// Asserts that `output` has `exit_code`, and that its stderr contains `expected_message` but not the node's API key.
#[track_caller]
fn assert_fails(output: CommandOutput, exit_code: i32, expected_message: &str) {
    let output = output.assert_exit_code(exit_code);
    assert!(output.stderr.contains(expected_message), "{}", output.stderr);
    assert!(!output.stderr.contains(API_KEY), "{}", output.stderr);
}

fn write_file(home: &TestHome, name: &str, content: impl AsRef<[u8]>) {
    fs::write(home.file_path(name), content).unwrap();
}

fn read_json(home: &TestHome, name: &str) -> Value {
    serde_json::from_slice(&fs::read(home.file_path(name)).unwrap()).unwrap()
}

/// Creates a home whose signed `b.json` holds three payments, an x402 receipt, a work receipt and a file.
fn create_home_with_bundle() -> TestHome {
    let home = TestHome::with_policy("");
    let mut payments =
        ["a.test", "b.test", "c.test"].map(|host| PaymentFixture::new(host, 2, minutes_ago(9)).with_receipt("0x01"));
    payments[0].request.path = "/patients/private".into();
    home.insert_payments(&payments);

    let receipt = r#"{"transaction":"0xAB","amountUSDC":0.5,"endpoint":"https://d.test/private?private"}"#;
    write_file(&home, "r.json", receipt);
    home.run_json(&["x402-receipt", "ingest", "--file", home.file_path("r.json").to_str().unwrap()]);

    fs::create_dir(home.file_path("private")).unwrap();
    write_file(&home, "private/work.json", r#"{"summary":"private","changed":2}"#);
    write_file(&home, "private/log.txt", "private\n");

    let arguments = "--out b.json --work-receipt private/work.json --file private/log.txt";
    run_attest_with_key(&home, Some(SIGNING_KEY), arguments).assert_exit_code(0);
    home
}

#[test]
fn bundle_includes_every_item_type_without_private_data() {
    let home = create_home_with_bundle();
    let arguments = format!("verify b.json --json --signer {}", derive_address(SIGNING_KEY));
    let report = run_attest(&home, &arguments).assert_exit_code(0).parse_json();
    assert_eq!(report["payments"], json!({ "count": 3, "usd": "0.06" }));
    assert_eq!(report["x402_receipts"], json!({ "count": 1, "usd": "0.50" }));
    assert_eq!([&report["work_receipts"], &report["files"], &report["item_count"]], [1, 1, 6]);
    // `pinned` means that the signer was checked against an expected address.
    assert_eq!([&report["verified"], &report["pinned"]], [true, true]);

    let bundle = read_json(&home, "b.json");
    assert!(!bundle.to_string().contains("private"), "{bundle:#}");
    assert!(run_attest(&home, "verify b.json").assert_exit_code(0).stdout.contains("Anyone can sign a bundle"));
}

#[test]
fn creates_empty_unsigned_bundle_by_default() {
    let home = TestHome::empty();
    assert!(run_attest(&home, "").assert_exit_code(0).stdout.contains("It is not signed"));
    let path = home.run_json(&["attest"])["path"].as_str().unwrap().to_owned();
    assert_eq!(home.run_json(&["attest", "verify", &path])["item_count"], 0);
    assert_eq!(fs::read_dir(home.file_path("attestations")).unwrap().count(), 2);
}

#[test]
fn adjacent_periods_include_each_payment_once() {
    let home = TestHome::with_policy("");
    let parse_time = |time: &str| time.parse::<Timestamp>().unwrap();
    let mut payments: Vec<_> =
        (0..600).map(|_| PaymentFixture::new("a.test", 1, parse_time("2026-03-01T00:00:00Z"))).collect();
    payments.extend(
        ["2026-03-01T23:59:59.999Z", "2026-03-02T00:00:00Z"]
            .map(|time| PaymentFixture::new("a.test", 1, parse_time(time))),
    );
    home.insert_payments(&payments);
    home.run_json(&["init"]);
    home.run_as_admin(&["payments", "release", "602", "--reason", "private"]);

    for (period, count, usd) in [
        ("", 602, "6.01"),
        ("--since 2026-03-01 --until 2026-03-01", 601, "6.01"),
        ("--until 2026-03-02T00:00", 601, "6.01"),
        ("--since 2026-03-02T00:00", 1, "0.00"),
        ("--until 2026-02-28", 0, "0.00"),
    ] {
        let created = run_attest(&home, &format!("--json {period}")).assert_exit_code(0).parse_json();
        let path = created["path"].as_str().unwrap();
        let verified = home.run_json(&["attest", "verify", path]);
        let expected = json!({ "count": count, "usd": usd });
        assert_eq!(created["payments"], expected, "{period}");
        assert_eq!(verified["payments"], expected, "{period}");
        assert!(!fs::read_to_string(path).unwrap().contains("private"));
    }
}

#[test]
fn rejects_bundle_with_modified_or_missing_item() {
    let home = create_home_with_bundle();
    let bundle = read_json(&home, "b.json");
    for (index, item) in bundle["items"].as_array().unwrap().iter().enumerate() {
        for (field, value) in item.as_object().unwrap() {
            let mut changed = bundle.clone();
            changed["items"][index][field] = json!(format!("{}1", value.as_str().unwrap()));
            write_file(&home, "changed.json", changed.to_string());
            assert_unverified(&home, "verify changed.json", if field == "type" { "known type" } else { "Merkle root" });
        }
    }

    let mut truncated = bundle;
    truncated["items"].as_array_mut().unwrap().pop();
    write_file(&home, "changed.json", truncated.to_string());
    for arguments in ["verify changed.json", "prove changed.json --payment 1", "post changed.json"] {
        assert_unverified(&home, arguments, "holds 5 items, and its header states 6");
    }
}

#[test]
fn rejects_bundle_not_signed_by_required_signer() {
    let home = create_home_with_bundle();
    let other_key = B256::repeat_byte(8);
    write_file(&home, "store.json", encrypt_keystore(other_key.0, "sesame").unwrap());
    write_file(&home, "password", "sesame\r\n");
    run_attest(&home, "--out theirs.json --keystore store.json --password-file password").assert_exit_code(0);
    let mut unsigned_bundle = read_json(&home, "b.json");
    unsigned_bundle["header"].as_object_mut().unwrap().retain(|field, _| !field.starts_with("sign"));
    write_file(&home, "stripped.json", unsigned_bundle.to_string());

    for (file, reason) in
        [("theirs.json", &*format!("signed by {}", derive_address(other_key))), ("stripped.json", "not signed")]
    {
        let report = run_attest(&home, &format!("verify {file} --json")).assert_exit_code(0).parse_json();
        assert_eq!(report["pinned"], false);
        assert_unverified(&home, &format!("verify {file} --signer {}", derive_address(SIGNING_KEY)), reason);
    }
}

#[test]
fn proof_discloses_one_item_and_verifies_without_ledger() {
    let home = create_home_with_bundle();
    let auditor_home = TestHome::empty();

    let items = read_json(&home, "b.json")["items"].as_array().unwrap().clone();
    for (index, selector) in [
        (1, "--payment 2"),
        (3, "--x402-receipt 0xAB"),
        (4, "--work-receipt private/work.json"),
        (5, "--file private/log.txt"),
    ] {
        let proof = run_attest(&home, &format!("prove b.json {selector}")).assert_exit_code(0).stdout;
        assert_eq!(items.iter().filter(|item| proof.contains(item["salt"].as_str().unwrap())).count(), 1);

        write_file(&auditor_home, "p.json", proof);
        let arguments = format!("verify p.json --json --signer {}", derive_address(SIGNING_KEY));
        let report = run_attest(&auditor_home, &arguments).assert_exit_code(0).parse_json();
        assert_eq!(report["item"], items[index]);
        assert_eq!(report["payments"], Value::Null);
    }
    assert_eq!(fs::read_dir(auditor_home.file_path("")).unwrap().count(), 1);

    // Each bundle uses new salts.
    run_attest(&home, "--out again.json").assert_exit_code(0);
    assert_ne!(read_json(&home, "again.json")["items"][0]["salt"], items[0]["salt"]);
}

#[test]
fn verifies_files_against_bundle_or_proof() {
    let home = create_home_with_bundle();
    run_attest(&home, "prove b.json --work-receipt private/work.json --out p.json").assert_exit_code(0);
    write_file(&home, "saved.json", "\u{feff}{\r\n  \"changed\": 2,\r\n  \"summary\": \"private\"\r\n}\r\n");
    run_attest(&home, "verify b.json --work-receipt saved.json --file private/log.txt").assert_exit_code(0);
    run_attest(&home, "verify p.json --work-receipt saved.json").assert_exit_code(0);
    assert_unverified(&home, "verify p.json --file private/log.txt", "does not cover private/log.txt");

    write_file(&home, "saved.json", r#"{"summary":"private","changed":3}"#);
    assert_unverified(&home, "verify b.json --work-receipt saved.json", "does not cover saved.json");
}

#[test]
fn verifies_reformatted_bundle_and_reports_unreadable_one() {
    let home = create_home_with_bundle();
    let expected = run_attest(&home, "verify b.json").assert_exit_code(0).stdout;
    let mut bundle = read_json(&home, "b.json");
    bundle.sort_all_objects();
    let text = format!("\u{feff}{bundle:#}\n").replace('\n', "\r\n");
    write_file(&home, "saved.json", &text);
    assert_eq!(run_attest(&home, "verify saved.json").assert_exit_code(0).stdout, expected);

    for (content, reason) in [
        (text.encode_utf16().flat_map(u16::to_le_bytes).collect(), "UTF-16"),
        (text.as_bytes()[..900].to_vec(), "EOF while parsing"),
        (b"{}".to_vec(), "needs a format and a header"),
    ] {
        write_file(&home, "saved.json", content);
        assert_unverified(&home, "verify saved.json", reason);
    }
}

#[test]
fn reports_invalid_arguments_without_writing_files() {
    let home = create_home_with_bundle();
    run_attest(&home, "prove b.json --payment 1 --out p.json").assert_exit_code(0);
    let snapshot_home = || (fs::read_dir(home.file_path("")).unwrap().count(), read_json(&home, "b.json"));
    let before = snapshot_home();

    for (arguments, exit_code, expected_message) in [
        ("--out b.json", 1, "exists already"),
        ("--out nowhere/b.json", 1, "cannot write nowhere/b.json"),
        ("--file private", 1, "not a regular file"),
        ("--work-receipt private/log.txt", 1, "not a work receipt in JSON"),
        ("--since 1d --until 2d", 1, "--since must be before --until"),
        ("--broadcast", 1, "needs a key"),
        ("--network base", 2, "--broadcast"),
        ("--broadcast post b.json", 2, "after the subcommand"),
        ("verify absent.json", 1, "cannot read absent.json"),
        ("prove b.json --payment 9", 1, "holds no payment with the id \"9\""),
        ("prove p.json --payment 1", 1, "is a proof already"),
        ("post b.json --uri https://a.test/b?token=1", 2, "published permanently"),
        ("post b.json --max-fee=-1", 2, "an amount of ether"),
    ] {
        assert_fails(run_attest(&home, arguments), exit_code, expected_message);
    }

    let output = run_attest_with_key(&home, Some(SIGNING_KEY), "--broadcast");
    assert_fails(output, 1, "add \"eip155:84532\" = \"URL\" under [rpc]");
    assert_eq!(snapshot_home(), before);
}

/// Starts a node that has the schema registered and reverts every transaction, and adds it to the policy of `home`.
/// Calls to `method` receive `reply` instead of the normal result.
async fn start_node(home: &TestHome, method: &'static str, reply: Value) -> MockOrigin {
    let last_transaction_hash = Mutex::new(B256::ZERO);
    let node = MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
        let request = serde_json::from_slice::<Value>(request.body()).unwrap();
        let mut last_transaction_hash = last_transaction_hash.lock().unwrap();
        let result = match request["method"].as_str().unwrap() {
            "eth_chainId" => json!("0x14a34"),
            "eth_call" => json!(Bytes::from(
                (eas::compute_schema_uid(), eas::EAS_ADDRESS, true, eas::ATTESTATION_SCHEMA).abi_encode()
            )),
            "eth_getBlockByNumber" => json!({ "baseFeePerGas": "0x1" }),
            "eth_getBalance" => json!("0xffffffffffffffff"),
            "eth_sendRawTransaction" => {
                *last_transaction_hash = keccak256(request["params"][0].as_str().unwrap().parse::<Bytes>().unwrap());
                json!(*last_transaction_hash)
            }
            "eth_getTransactionByHash" => json!((reply["error"]["message"] == "already known").then_some(json!({}))),
            "eth_getTransactionReceipt" => {
                json!({ "transactionHash": *last_transaction_hash, "blockNumber": "0x1", "status": "0x0", "logs": [] })
            }
            _ => json!("0x1"),
        };
        let mut reply = if request["method"] == method { reply.clone() } else { json!({ "result": result }) };
        reply["id"] = request["id"].clone();
        Response::new(build_full_body(reply.to_string()))
    })
    .await;
    home.write_policy(&format!("rpc.base-sepolia = '{}'", node.url(&format!("node.test/{API_KEY}"))));
    node
}

#[tokio::test(flavor = "multi_thread")]
async fn sends_nothing_to_node_without_broadcast() {
    let home = create_home_with_bundle();
    let node = start_node(&home, "", Value::Null).await;

    run_attest_with_key(&home, Some(SIGNING_KEY), "").assert_exit_code(0);
    let plan = run_attest_with_key(&home, Some(SIGNING_KEY), "post b.json --json").assert_exit_code(0).parse_json();

    let root = &read_json(&home, "b.json")["header"]["merkle_root"];
    let data = plan["attest"]["data"].as_str().unwrap();
    assert!(data.contains(&root.as_str().unwrap()[2..]), "{plan:#}");
    assert_eq!(plan["network"], "eip155:84532", "{plan:#}");
    assert!(run_attest(&home, "post b.json").assert_exit_code(0).stdout.contains(data));
    assert_eq!(node.connection_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_faulty_node_as_error_instead_of_verdict() {
    let home = create_home_with_bundle();
    let build_rpc_error = |message| json!({ "error": { "code": -32000, "message": message } });
    for (method, reply, expected_message, expected_transaction_count) in [
        ("eth_chainId", json!({ "result": "0x2105" }), "serves chain 8453, not 84532", 0),
        ("eth_call", json!({ "result": "0x" }), "no EAS contract", 0),
        ("eth_estimateGas", build_rpc_error(API_KEY), "refused eth_estimateGas", 0),
        ("eth_maxPriorityFeePerGas", json!({ "result": format!("0x{:x}", u128::MAX) }), "above --max-fee", 0),
        ("eth_sendRawTransaction", build_rpc_error(API_KEY), "before you post again", 1),
        ("eth_sendRawTransaction", build_rpc_error("already known"), "was mined, and failed", 1),
    ] {
        let node = start_node(&home, method, reply).await;
        assert_fails(run_attest_with_key(&home, Some(SIGNING_KEY), "post b.json --broadcast"), 1, expected_message);
        let is_transaction = |body: &[u8]| String::from_utf8_lossy(body).contains("eth_sendRawTransaction");
        let transaction_count =
            node.received_requests().iter().filter(|request| is_transaction(request.body())).count();
        assert_eq!(transaction_count, expected_transaction_count, "{expected_message}");
    }

    let _node = start_node(&home, "eth_call", build_rpc_error(API_KEY)).await;
    assert_fails(run_attest(&home, &format!("verify b.json --attestation {SIGNING_KEY}")), 1, "refused eth_call");

    // The bundle is kept even though posting it fails.
    let output = run_attest_with_key(&home, Some(SIGNING_KEY), "--out kept.json --broadcast");
    assert_fails(output, 1, "the bundle is in kept.json");
    run_attest(&home, "verify kept.json").assert_exit_code(0);
}
