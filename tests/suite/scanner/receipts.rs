//! Tests of `snapshot`, `receipt` and `verify --receipt`.
//!
//! In the JSON output, `seal` is the receipt's integrity status, `holds` is whether a check is still valid evidence,
//! and `flaw` is the reason that it is not.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::Stdio,
};

use alloy_primitives::hex;
use jiff::Timestamp;
use sentinel_core::attest::canonical::canonicalize_json;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::{format_github_token, format_rows};
use crate::support::{
    binary::TestHome,
    origin::MockOrigin,
    payment_fixture::{PaymentFixture, minutes_ago},
    project::TestProject,
    x402::{TRUSTED_SELLER_POLICY, send_payment_cents},
};

const VERIFY_ARGS: [&str; 4] = ["verify", "--receipt", "receipt.json", "--json"];

/// Returns a project with file changes and checks since its snapshot, and the receipt for that work.
fn create_project_with_receipt() -> (TestProject, Value) {
    let project = TestProject::with_git_repository(&[("kept", "a"), ("edited", "a"), ("removed", "a")]);
    project.run(&["verify", "run", "test -f kept"]).assert_exit_code(0);
    project.run(&["snapshot", ".", "--out", "before.json"]).assert_exit_code(0);
    project.run(&["verify", "run", "test -f removed"]).assert_exit_code(0);
    project.run(&["verify", "run", "test -f made"]).assert_exit_code(2);
    project.run_shell("echo b >edited && rm removed && touch made");
    project.run(&["verify", "run", "test -f made"]).assert_exit_code(0);
    let command_line =
        "receipt --before before.json --agent codex --provider openai --tool cli --out receipt.json --summary";
    let receipt = project.run_json(
        &[command_line.split(' ').collect(), vec![&*format!("with {}", format_github_token("aB3"))]].concat(),
    );
    (project, receipt)
}

/// Returns the added, modified and deleted paths in `diff`.
fn list_changed_paths(diff: &Value) -> [Vec<String>; 3] {
    let modified: Value = diff["modified"].as_array().unwrap().iter().map(|change| change["after"].clone()).collect();
    [&diff["added"], &modified, &diff["deleted"]].map(|files| format_rows(files, &["path"]))
}

#[test]
fn lists_changes_and_checks_and_reports_unknown_spend_without_ledger() {
    let (project, receipt) = create_project_with_receipt();

    assert_eq!(list_changed_paths(&receipt["diff"]), [["made"], ["edited"], ["removed"]]);
    assert_eq!(format_rows(&receipt["checks"], &["command", "holds"]), ["test -f removed false", "test -f made true"]);
    assert_eq!(receipt["summary"], json!("with [masked]"));
    assert_eq!(receipt["agent"]["name"], json!("codex"));
    assert_eq!(receipt["spend"]["source"], json!("none"));
    assert_eq!(receipt["spend"]["usd"], Value::Null);
    assert_eq!(project.run(&VERIFY_ARGS).assert_exit_code(0).parse_json()["seal"]["state"], "logged");
    assert!(project.run(&VERIFY_ARGS[..3]).stdout.contains("Spent: not known"));
    assert_eq!(fs::read_dir(project.home.file_path("")).unwrap().count(), 0);
}

#[test]
fn verification_fails_after_any_file_change() {
    let (project, _) = create_project_with_receipt();
    project.run_shell("touch new && echo c >edited && chmod +x made && rm kept");

    let report = project.run(&VERIFY_ARGS).assert_exit_code(4).parse_json();
    assert_eq!(list_changed_paths(&report["drift"]), [vec!["new"], vec!["edited", "made"], vec!["kept"]]);
    assert_eq!(format_rows(&report["checks"], &["holds"]), ["false", "false"]);

    project.run_shell("rm new && echo b >edited && chmod -x made && git checkout -q kept");
    project.run(&VERIFY_ARGS).assert_exit_code(0);
}

/// Replaces `receipt.json` with `text` and verifies it. Returns the exit code and any integrity error.
fn verify_receipt(project: &TestProject, text: String) -> (i32, String) {
    project.write_file("receipt.json", text);
    let output = project.run(&VERIFY_ARGS);
    (output.exit_code.unwrap(), output.parse_json()["seal"]["reason"].as_str().unwrap_or_default().to_owned())
}

#[test]
fn verification_detects_edited_receipt_but_allows_reformatting() {
    let (project, receipt) = create_project_with_receipt();

    assert_eq!(
        verify_receipt(&project, format!("\u{feff}{}\r\n", canonicalize_json(&receipt.to_string()).unwrap())),
        (0, String::new())
    );
    let mismatch = (4, "it does not match its digest".to_owned());
    for pointer in ["/summary", "/spend/usd", "/checks/0/command", "/snapshots/before/files/0/sha256", "/digest"] {
        let mut edited = receipt.clone();
        *edited.pointer_mut(pointer).unwrap() = json!("1");
        assert_eq!(verify_receipt(&project, edited.to_string()), mismatch, "{pointer}");
    }

    assert_eq!(verify_receipt(&project, receipt.to_string().replacen('{', r#"{"approved":true,"#, 1)), mismatch);
}

/// An edited receipt with a recomputed digest is detected only while the evidence log holds the original digest.
#[test]
fn verification_checks_recomputed_digest_against_log() {
    let (project, receipt) = create_project_with_receipt();

    let mut edited = receipt.clone();
    edited["summary"] = json!("more");
    edited.as_object_mut().unwrap().remove("digest");
    let without_digest = edited.to_string();
    edited["digest"] = json!(hex::encode(Sha256::digest(canonicalize_json(&without_digest).unwrap())));
    assert_eq!(verify_receipt(&project, edited.to_string()), (4, "it is not the one that the log recorded".into()));

    edited["createdAt"] = json!("2026-05-01T10:00:00Z");
    edited["checks"][0]["flaw"] = Value::Null;
    edited.as_object_mut().unwrap().remove("digest");
    edited["digest"] = json!(hex::encode(Sha256::digest(canonicalize_json(&edited.to_string()).unwrap())));
    assert_eq!(verify_receipt(&project, edited.to_string()), (4, "this project's log has no record of it".into()));

    project.run_shell("rm -r .sentinel");
    assert_eq!(verify_receipt(&project, edited.to_string()), (0, String::new()));
    assert_eq!(project.run(&VERIFY_ARGS[..3]).stdout.matches("does not hold: the log does not confirm it").count(), 2);
    assert_eq!(verify_receipt(&project, without_digest), (4, "its digest has been removed".into()));
    assert_eq!(verify_receipt(&project, receipt.to_string()), (0, String::new()));
    assert!(project.run(&VERIFY_ARGS[..3]).stdout.contains("[WARN] The receipt is not recorded in this project's log"));
    let stdout = project.run(&["verify", "--receipt", "before.json"]).assert_exit_code(4).stdout;
    assert!(stdout.contains("is not a work receipt"));
}

#[test]
fn records_failing_scan_and_fails_verification() {
    let project = TestProject::with_files(&[]);

    assert!(project.run(&["receipt"]).assert_exit_code(1).stderr.contains("run `sentinel snapshot`"));
    project.run(&["snapshot"]).assert_exit_code(0);

    project.write_file("a.sh", "chmod 777 a");
    let receipt = project.run_json(&["receipt", "--out", "receipt.json"]);
    assert_eq!(receipt["verification"]["ok"], json!(false));
    assert_eq!(receipt["verification"]["highestSeverity"], json!("high"));
    assert_eq!(
        format_rows(&project.run(&VERIFY_ARGS).assert_exit_code(4).parse_json()["failingFindings"], &["rule"]),
        ["world-writable"]
    );
    project.run(&[&VERIFY_ARGS[..], &["--fail-on", "critical"]].concat()).assert_exit_code(0);
}

#[test]
fn reports_ledger_spend_since_snapshot() {
    let project = TestProject::with_files(&[]);
    project.home.insert_payments(&[PaymentFixture::new("seller.test", 1, minutes_ago(5))]);

    project.run(&["snapshot"]).assert_exit_code(0);
    assert_eq!(project.run_json(&["receipt"])["spend"]["usd"], "0.00");

    project.home.insert_payments(&[2, 4].map(|cents| PaymentFixture::new("seller.test", cents, Timestamp::now())));
    assert_eq!(
        format_rows(&json!([project.run_json(&["receipt"])["spend"]]), &["source", "usd", "payments"]),
        ["ledger 0.06 2"]
    );
    assert_eq!(fs::read_dir(project.file_path(".sentinel/receipts")).unwrap().count(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_only_run_spend_inside_run() {
    let seller = MockOrigin::start_seller().await;
    let mut project = TestProject::with_files(&[]);
    project.home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let other_proxy = project.home.start_proxy();
    let url = seller.url("seller.test/a");
    let script = r#""$0" snapshot >&2 && echo "$HTTPS_PROXY" && ! read -r && "$0" receipt --json"#;

    // The script prints its proxy URL, then waits for its standard input to close before it writes the receipt.
    let mut command =
        project.build_command(&["run", "--no-isolate", "--", "bash", "-c", script, env!("CARGO_BIN_EXE_sentinel")]);
    let mut run_process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut output = BufReader::new(run_process.stdout.take().unwrap());
    let mut proxy_url = String::new();
    output.read_line(&mut proxy_url).unwrap();
    let run_client = reqwest::Client::builder().proxy(reqwest::Proxy::all(proxy_url.trim()).unwrap());
    let run_client = run_client.tls_backend_preconfigured(other_proxy.build_tls_config(&["http/1.1"])).build().unwrap();

    assert_eq!(
        [
            send_payment_cents(&run_client, &url, 2).await,
            send_payment_cents(&other_proxy.build_client(), &url, 1).await
        ],
        ["200", "200"]
    );
    assert!(run_process.wait().unwrap().success());

    let receipt: Value = serde_json::from_reader(output).unwrap();
    assert_eq!(format_rows(&json!([receipt["spend"]]), &["source", "usd", "payments"]), ["run 0.02 1"]);
}

#[test]
fn accepts_mythos_sentinel_snapshots_and_receipts() {
    let files = [(".gitignore", "notes\n"), ("notes", "a"), ("src/a.js", "b")];
    let project = TestProject::with_files(&[&files[..], &[("dist/a.js", ""), ("logo.png", "")]].concat());
    project.run_shell("chmod +x src/a.js && ln -s notes link");
    let file_entries = files
        .map(|(path, text)| json!({ "path": path, "size": text.len(), "sha256": hex::encode(Sha256::digest(text)) }));
    let format_schema_url = |name| format!("https://mythos.dev/schemas/{name}.v0.json");
    let created_at = "2026-05-01T10:00:00.000Z";
    let snapshot = json!({ "schema": format_schema_url("snapshot"), "createdAt": created_at, "root": "/elsewhere", "files": file_entries });
    let mut receipt = json!({
        "schema": format_schema_url("agent-receipt"), "createdAt": created_at, "workspace": "/elsewhere", "summary": "",
        "agent": { "name": "codex", "provider": "openai", "tool": "cli" },
        "diff": { "added": [], "modified": [], "deleted": [], "changedCount": 0 },
        "verification": { "scanner": "mythos-sentinel", "findingCount": 0, "highestSeverity": "none", "ok": true },
        "snapshots": { "before": snapshot, "after": snapshot },
    });
    project.write_file("receipt.json", receipt.to_string());

    assert_eq!(project.run(&VERIFY_ARGS).assert_exit_code(0).parse_json()["seal"]["state"], "absent");
    project.write_file("notes", "b");
    assert_eq!(
        list_changed_paths(&project.run(&VERIFY_ARGS).assert_exit_code(4).parse_json()["drift"]),
        [vec![], vec!["notes"], vec![]]
    );

    receipt["diff"]["added"] = json!([file_entries[0]]);
    project.write_file("receipt.json", receipt.to_string());
    assert_eq!(project.run(&VERIFY_ARGS).assert_exit_code(4).parse_json()["seal"]["state"], "broken");

    project.write_file(".mythos/snapshots/before.json", snapshot.to_string());
    let new_receipt =
        project.run_json(&["receipt", "--before", ".mythos/snapshots/before.json", "--out", "receipt.json"]);
    assert_eq!(list_changed_paths(&new_receipt["diff"]), [vec![], vec!["notes"], vec![]]);
    project.run(&VERIFY_ARGS).assert_exit_code(0);
}
