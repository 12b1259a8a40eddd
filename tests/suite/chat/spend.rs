//! Tests that the ledger records each model call exactly once, and that model budgets are enforced.

use serde_json::{Value, json};

use super::{ChatHarness, assert_contains};
use crate::support::{
    binary::CommandOutput,
    llm_provider::{PROVIDER_NAMES, build_text_response, format_action_block},
    origin::OriginProtocol,
};

const SENTINEL: &str = env!("CARGO_BIN_EXE_sentinel");
/// Prices the test model named `dear` so that each call to the mock provider costs exactly 1 USD.
const PRICE_POLICY: &str = "models.prices.dear = { input = 1000, output = 1000 }\n";

/// Creates a harness with `PRICE_POLICY` whose model requests `a.txt` in its first call and replies in its second.
fn create_two_call_chat(protocol: OriginProtocol, provider: &'static str) -> ChatHarness {
    let chat = ChatHarness::with_protocol(
        protocol,
        provider,
        [build_text_response(format_action_block("READ", "a.txt", "")), build_text_response("Seen.")],
    );
    chat.write_policy(PRICE_POLICY);
    chat
}

/// Returns the call count, the input, cache-read and output token counts, and the cost from `sentinel stats`.
fn get_usage_totals(chat: &ChatHarness) -> Value {
    let total = &chat.project.run_json(&["stats"])["total"];
    json!([
        total["calls"],
        total["input_tokens"],
        total["cache_read_tokens"],
        total["output_tokens"],
        total["model_usd"]
    ])
}

#[test]
fn records_calls_by_command_and_project() {
    for provider in PROVIDER_NAMES {
        let chat = create_two_call_chat(OriginProtocol::Plaintext, provider);

        assert_eq!(chat.run_json(0, &["look", "--model", "dear"])["budget"]["usd"], "2.00");
        assert_eq!(get_usage_totals(&chat), json!([2, 1200, 600, 200, "2.00"]));

        let stats = chat.project.run_json(&["stats"]);
        assert_eq!(stats["commands"][0]["name"], "chat");
        assert_eq!(stats["projects"][0]["name"].as_str(), chat.project.root().canonicalize().unwrap().to_str());
    }
}

#[test]
fn counts_proxied_call_once() {
    for provider in PROVIDER_NAMES {
        let chat = create_two_call_chat(OriginProtocol::Http2, provider);
        let mut proxy = chat.project.home.start_proxy();

        CommandOutput::capture(chat.build_chat_command(&["look", "--model", "dear"]).envs(proxy.env_vars()))
            .assert_exit_code(0);
        proxy.send_signal(rustix::process::Signal::TERM);
        proxy.wait_for_exit();
        assert_eq!(get_usage_totals(&chat), json!([2, 1200, 600, 200, "2.00"]));
        // Calls that chat recorded itself, bypassing the proxy, would have a command name.
        assert!(chat.project.run_json(&["stats"])["commands"][0]["name"].is_null());
    }
}

#[test]
fn counts_call_once_and_enforces_budget_inside_sentinel_run() {
    // The plaintext provider is on loopback, so calls to it bypass the proxy.
    for protocol in [OriginProtocol::Http1, OriginProtocol::Plaintext] {
        let chat = create_two_call_chat(protocol, "openai");
        let args = ["run", "--no-isolate", "--model-budget", "0.5", "--", SENTINEL, "chat", "look", "--model", "dear"];

        let stderr = CommandOutput::capture(&mut chat.build_command(&args)).assert_exit_code(1).stderr;
        assert_contains(&stderr, "This run's model budget of 0.50 USD is spent");
        assert_eq!(get_usage_totals(&chat), json!([1, 600, 300, 100, "1.00"]));
        assert_eq!(chat.count_model_calls(), 1);
    }
}

#[test]
fn enforces_policy_budget_despite_no_budget_flag_and_rejects_unpriced_model() {
    let chat = create_two_call_chat(OriginProtocol::Plaintext, "anthropic");
    chat.write_policy(&format!("{PRICE_POLICY}models.max_daily = 1"));

    assert_contains(&chat.run(&["look", "--model", "tiny"]).assert_exit_code(1).stderr, "The model tiny has no price");
    assert_eq!(chat.run_json(1, &["look", "--model", "dear", "--no-budget"])["ending"], "budget_spent");
    assert_eq!(chat.count_model_calls(), 1);
}
