//! Tests that the files written by earlier releases still load. `tests/fixtures/README.md` describes each file.

use std::{fs, path::Path};

use rusqlite::{Connection, types::Value as SqlValue};
use serde_json::{Value, json};

use crate::support::{
    binary::{CommandOutput, TestHome},
    llm_provider::{MockLlmProvider, MockLlmResponse, remove_provider_env_vars},
    origin::OriginProtocol,
    project::TestProject,
};

const FIXTURE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/0.1.0");
/// The address of the private key whose 32 bytes are all 1.
const SIGNER: &str = "0x1a642f0E3c3aF545E7AcBD38b07251B3990914F1";

fn get_fixture_path(name: &str) -> String {
    format!("{FIXTURE_DIRECTORY}/{name}")
}

fn create_home() -> TestHome {
    let home = TestHome::with_policy(&format!("payments.mandate_signers = ['{SIGNER}']"));
    fs::copy(get_fixture_path("ledger.db"), home.file_path("ledger.db")).unwrap();
    home
}

fn create_project() -> TestProject {
    let project = TestProject::with_files(&[]);
    project
        .run_shell(&format!("cp -R '{FIXTURE_DIRECTORY}/project/.' . && cp -R '{FIXTURE_DIRECTORY}/state' .sentinel"));
    project
}

/// Asserts that `actual` has every field of `expected` with the same value. It may have more. `path` labels a failure.
#[track_caller]
pub(super) fn assert_json_contains(actual: &Value, expected: &Value, path: &str) {
    match (actual, expected) {
        (_, Value::Object(fields)) => {
            for (name, field) in fields {
                assert_json_contains(&actual[name], field, &format!("{path}.{name}"));
            }
        }
        (Value::Array(actual), Value::Array(expected)) if actual.len() == expected.len() => {
            for (actual, expected) in actual.iter().zip(expected) {
                assert_json_contains(actual, expected, path);
            }
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}

/// Asserts that `run_command` reproduces the output of each command recorded in the fixture `file_name`.
fn assert_matches_recorded_output(file_name: &str, run_command: impl Fn(&[&str]) -> Value) {
    // Fixtures are immutable, so a message that has been reworded since is translated here.
    let recorded_text = fs::read_to_string(get_fixture_path(file_name)).unwrap();
    let recorded_outputs: Value = serde_json::from_str(&recorded_text.replace("puts it away", "archives it")).unwrap();
    for (command, expected) in recorded_outputs.as_object().unwrap() {
        assert_json_contains(&run_command(&command.split(' ').collect::<Vec<_>>()), expected, command);
    }
}

fn query_rows(ledger: &Path, query: &str) -> Vec<Vec<SqlValue>> {
    let connection = Connection::open(ledger).unwrap();
    let mut statement = connection.prepare(query).unwrap();
    let rows = statement.query_map([], |row| (0..row.as_ref().column_count()).map(|index| row.get(index)).collect());
    rows.unwrap().map(Result::unwrap).collect()
}

#[test]
fn ledger_migration_keeps_every_row() {
    let migrated = create_home();
    let original = create_home();

    assert_eq!(migrated.run_json(&["spend"])["paused"], true);
    let [actual, expected] = [&migrated, &original].map(|home| home.file_path("ledger.db"));
    let tables_query =
        "SELECT t.name, group_concat('`' || c.name || '`') FROM sqlite_schema t, pragma_table_info(t.name) c
                  WHERE t.type = 'table' GROUP BY t.name";
    let tables = query_rows(&expected, tables_query);
    assert_eq!(tables.len(), 18);

    for table in tables {
        let [SqlValue::Text(table), SqlValue::Text(columns)] = &table[..] else { panic!("{table:?}") };
        let [actual, expected] =
            [&actual, &expected].map(|ledger| query_rows(ledger, &format!("SELECT {columns} FROM {table}")));
        assert!(!expected.is_empty(), "{table}");
        assert!(expected.iter().all(|row| actual.contains(row)), "{table}");
    }
}

#[test]
fn ledger_reproduces_recorded_output_and_accepts_new_payments() {
    let home = create_home();

    assert_matches_recorded_output("ledger.json", |command| home.run_json(command));
    assert_eq!(home.run_json(&["payments", "list", "--since", "2020-01-01"]), home.run_json(&["payments", "list"]));
    assert_eq!(home.run_json(&["mandate", "verify", &get_fixture_path("mandate.json")])["spent_usd"], "0.05");

    let listing = home.run(&["routescore", "list"]).assert_exit_code(0).stdout;
    assert!(listing.contains("Acme search"), "{listing}");
    assert!(listing.contains("weather.example.com"), "{listing}");

    home.run_as_admin(&["resume"]);
    home.insert_payments(&[crate::support::payment_fixture::PaymentFixture::new("a.test", 1, jiff::Timestamp::now())]);
    assert_eq!(home.run_json(&["payments", "show", "12"])["host"], "a.test");
}

#[test]
fn loads_generated_policy_with_its_limits() {
    let home = TestHome::empty();
    let policy = get_fixture_path("sentinel.toml");

    home.run(&["policy", "check", &policy]).assert_exit_code(0);
    let limits = json!({ "max_daily_usd": "5.00", "trial_max_daily_usd": "0.25", "mode": "enforce" });
    assert_json_contains(&home.run_json(&["--policy", &policy, "spend"]), &limits, "spend");
}

#[test]
fn signed_files_verify_only_for_their_signer() {
    let home = TestHome::empty();
    let signed_files = [("attest", "bundle.json"), ("attest", "proof.json"), ("directory", "directory.json")];
    for (command, file) in signed_files.into_iter().chain([("directory", "badge.svg")]) {
        for (signer, exit_code) in [(SIGNER, 0), ("0x1111111111111111111111111111111111111111", 4)] {
            home.run(&[command, "verify", &get_fixture_path(file), "--signer", signer]).assert_exit_code(exit_code);
        }
    }
}

#[test]
fn evidence_log_reproduces_recorded_output_and_accepts_new_records() {
    let project = create_project();

    project.run(&["verify", "log"]).assert_exit_code(0);
    assert_matches_recorded_output("project.json", |command| project.run_json(command));

    let report = project.run(&["report", "--since", "start", "--peek"]).assert_exit_code(0).stdout;
    assert!(report.contains("Quote commas"), "{report}");

    // The audit reads the outcome's stored manifest of frozen files. `breaches` lists the scope violations.
    project.write_file("tests/header.sh", "true");
    let audit = project.run_json(&["outcome", "check", "row", "--audit"]);
    assert_eq!(audit["audit"]["breaches"][0]["path"], "tests/header.sh");
}

#[test]
fn receipt_snapshot_and_baseline_remain_valid() {
    let project = create_project();

    project.run(&["verify", "--receipt", ".sentinel/receipts/export.json"]).assert_exit_code(0);
    project.run(&["scan"]).assert_exit_code(0);
    project.run(&["scan", "--no-suppress"]).assert_exit_code(2);

    let expected: Value = serde_json::from_str(&project.read_file(".sentinel/receipts/export.json")).unwrap();
    project.run(&["receipt", "--summary", "again", "--out", ".sentinel/again.json"]).assert_exit_code(0);

    let actual: Value = serde_json::from_str(&project.read_file(".sentinel/again.json")).unwrap();
    assert_json_contains(&actual["diff"], &expected["diff"], "diff");
}

#[test]
fn loads_model_spend_memory_batch_and_conversation_from_0_2_0() {
    let directory = FIXTURE_DIRECTORY.replace("0.1.0", "0.2.0");
    let model = MockLlmProvider::start(OriginProtocol::Plaintext);
    let mut project = TestProject::with_files(&[]);
    project.home = TestHome::with_database(None, &model.build_host_overrides());
    project.run_shell(&format!("cp -R '{directory}/project/.' . && cp -R '{directory}/state' .sentinel"));
    fs::copy(format!("{directory}/ledger.db"), project.home.file_path("ledger.db")).unwrap();

    let total = json!({ "x402_usd": "0.407345", "payments": 11, "model_usd": "0.0065", "input_tokens": 1800 });
    assert_json_contains(&project.run_json(&["stats"])["total"], &total, "stats");
    assert_eq!(project.run_json(&["memory", "get"])[0]["value"], "Prices are in euros");
    project.run(&["verify"]).assert_exit_code(0);
    project.run(&["swd", "undo", "--yes"]).assert_exit_code(0);
    assert_eq!(project.read_file("a.txt"), "old\n");

    model.enqueue_responses([MockLlmResponse::Complete("Right.".into())]);
    let mut chat = project.build_command(&["chat", "--resume", "go on"]);
    CommandOutput::capture(remove_provider_env_vars(&mut chat).envs(model.build_env_vars("openai", "127.0.0.1")))
        .assert_exit_code(0);
    assert!(model.received_requests()[0].to_string().contains("mend a.txt"));
}
