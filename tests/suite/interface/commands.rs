//! Pins the `--json` output of the commands that need no running proxy, and the records that they store.

use std::{collections::BTreeSet, fs};

use base64::prelude::*;
use http::Response;
use serde_json::json;
use tokio::runtime::Runtime;

use super::{help::HELP_PAGES, read_list, recorder::Recorder, resolve_path, snapshot::is_updating};
use crate::support::{
    llm_provider::{MockLlmProvider, build_text_response, format_action_block},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::{ATOMIC_UNITS_PER_CENT, build_offer},
};

#[test]
fn every_command_has_a_json_snapshot() {
    if is_updating() {
        // Other tests are rewriting the files that this one reads.
        return;
    }
    let mut recorded_commands = BTreeSet::new();
    for entry in fs::read_dir(resolve_path("snapshots")).unwrap() {
        let text = fs::read_to_string(entry.unwrap().path()).unwrap();
        let commands = text.lines().filter_map(|line| line.strip_prefix("sentinel ")?.split_once(" | $"));
        recorded_commands.extend(commands.map(|(command, _)| command.to_owned()));
    }
    let missing_commands: BTreeSet<_> = HELP_PAGES
        .iter()
        .filter(|(_, page)| !requires_subcommand(page))
        .map(|(command, _)| command.clone())
        .filter(|command| !recorded_commands.contains(command))
        .collect();
    let exempt_commands = BTreeSet::from_iter(read_list("exempt_commands.txt"));
    assert_eq!(missing_commands, exempt_commands, "each command needs a `record` line in a file under scenarios/");
}

#[test]
fn setup_matches_snapshot() {
    assert_scenario("setup", &[]);
}

#[test]
fn guards_match_snapshot() {
    assert_scenario("guards", &[]);
}

#[test]
fn plans_match_snapshot() {
    assert_scenario("plans", &[]);
}

#[test]
fn records_match_snapshot() {
    assert_scenario("records", &[]);
}

#[test]
fn loops_match_snapshot() {
    assert_scenario("loops", &[]);
}

#[test]
fn migrated_records_match_snapshot() {
    assert_scenario("legacy", &[]);
}

#[test]
fn edits_match_snapshot() {
    let model = MockLlmProvider::start(OriginProtocol::Plaintext);
    model.enqueue_responses(
        [format_action_block("READ", "src/app.txt", ""), format_action_block("MODIFY", "src/app.txt", "new")]
            .map(build_text_response),
    );
    model.enqueue_responses(["A reply.", "A summary."].map(build_text_response));
    model.enqueue_responses(
        [format_action_block("CREATE", "untested.txt", "new"), format_action_block("READ", "src/app.txt", "")]
            .map(build_text_response),
    );
    assert_scenario("edits", &model.build_env_vars("openai", "127.0.0.1"));
}

#[test]
fn service_clients_match_snapshot() {
    let runtime = Runtime::new().unwrap();
    let service = runtime.block_on(start_service());
    assert_scenario("services", &[("SERVICE_URL".into(), format!("http://{}", service.address))]);
}

#[track_caller]
fn assert_scenario(name: &str, variables: &[(String, String)]) {
    let mut recorder = Recorder::new("");
    recorder.run_script(name, variables);
    recorder.record_evidence_log();
    recorder.record_memory_file();
    recorder.assert_snapshot(name);
}

fn requires_subcommand(help_page: &str) -> bool {
    help_page.lines().any(|line| line.starts_with("Usage:") && line.ends_with(" <COMMAND>"))
}

/// Starts a server that acts as both a Bazaar and an artifact service.
async fn start_service() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Plaintext, |request| {
        let listings = json!([{
            "resource": "https://listed.example/search", "type": "http", "x402Version": 2, "accepts": [build_offer(ATOMIC_UNITS_PER_CENT)],
            "description": "Web search", "mimeType": "application/json",
        }]);
        let body = match request.uri().path().rsplit('/').next().unwrap() {
            "resources" => json!({ "items": listings, "pagination": { "total": 1 } }),
            "search" => json!({ "resources": listings }),
            "health" => json!({ "ok": true, "version": "1.2" }),
            "capabilities" => json!({ "tools": {} }),
            "inspect" => json!({ "ok": true, "report": { "findings": ["zero width"] } }),
            "clean" => json!({ "cleaned": BASE64_STANDARD.encode("clean"), "report": {} }),
            other => panic!("unexpected request for {other}"),
        };
        Response::new(build_full_body(body.to_string()))
    })
    .await
}
