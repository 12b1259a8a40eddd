//! The official Anthropic and OpenAI SDKs call a loopback server under a confined `run`.

use crate::{
    harness::{
        agent::{INTERCEPTED_HOST, InteropAgent},
        environment::SOURCE_DIRECTORY,
        server::ExternalServer,
    },
    support::{binary::CommandOutput, origin::OriginProtocol},
};

/// Runs `model_caller.py` in `mode` under `sentinel run` with `options`, against a mock provider.
async fn run_model_caller(options: &[&str], mode: &str) -> (InteropAgent, CommandOutput) {
    let server_script = format!("{SOURCE_DIRECTORY}/tools/model_server.py");
    let server = ExternalServer::start(OriginProtocol::Http1, &["python", &server_script]).await;
    let agent = InteropAgent::new(&server.origin);

    let caller_script = format!("{SOURCE_DIRECTORY}/sdk/model_caller.py");
    let url = format!("https://{INTERCEPTED_HOST}");
    let argv = [&["sentinel", "run"], options, &["--", "python", &caller_script, mode, &url]].concat();
    let output = agent.environment.run_with_home(&agent.home, &argv).assert_exit_code(0);
    (agent, output)
}

#[tokio::test(flavor = "multi_thread")]
async fn stats_matches_the_usage_that_the_sdks_report() {
    let (agent, output) = run_model_caller(&[], "usage").await;
    let reported = output.parse_json();
    let stats = agent.home.run_json(&["stats"]);
    let find_model_row =
        |model: &str| stats["models"].as_array().unwrap().iter().find(|row| row["name"] == model).unwrap();

    assert_eq!(reported.as_object().unwrap().len(), 6);
    for (model, counts) in reported.as_object().unwrap() {
        for (field, count) in counts.as_object().unwrap() {
            assert_eq!(&find_model_row(model)[field], count, "{model} {field}");
        }
    }

    // 300 uncached, 3,000 cache-read, 150 cache-write and 21 output tokens, at 1, 0.10, 1.25 and 5 USD per million.
    assert_eq!(find_model_row("claude-haiku-4-5-20251001")["model_usd"], "0.000893");
    assert!(find_model_row("unheard-of")["model_usd"].is_null());
    assert_eq!([&find_model_row("gpt-4o")["estimated_calls"], &stats["total"]["estimated_calls"]], [1, 1]);
    assert_eq!(stats["commands"][0]["name"], "python");
    assert!(output.stderr.contains("USD in 12 model calls (2 unpriced, 1 estimated)"), "{}", output.stderr);
}

#[tokio::test(flavor = "multi_thread")]
async fn sdks_raise_a_refusal_without_retrying() {
    let (_, output) = run_model_caller(&["--model-budget", "0.0001"], "refusals").await;
    assert_eq!(output.stdout, "model_unpriced\nmodel_unmetered\nanswered\nrun_model_budget_exceeded\n");
    assert!(output.stderr.contains("in 1 model call; refused 3 requests"), "{}", output.stderr);
}
