//! Tests of provider selection, API key handling, retries and fallback.

use super::{ChatHarness, assert_contains, sessions::run_with_stdin};
use crate::support::{
    binary::CommandOutput,
    llm_provider::{
        MockLlmProvider, MockLlmResponse, build_text_response, format_fake_api_key, remove_provider_env_vars,
    },
    origin::OriginProtocol,
};

fn build_overloaded_response() -> MockLlmResponse {
    MockLlmResponse::HttpError(529, "Overloaded".into())
}

#[test]
fn sends_each_api_key_only_to_its_provider_over_tls() {
    let build_unauthorized_response =
        |provider| MockLlmResponse::HttpError(401, format!("{} is not a key", format_fake_api_key(provider)));
    let chat = ChatHarness::with_protocol(
        OriginProtocol::Http2,
        "anthropic",
        [
            build_unauthorized_response("anthropic"),
            MockLlmResponse::HttpError(307, "Moved".into()),
            build_text_response("Hi"),
        ],
    );
    let mut command = chat.project.build_command(&["chat", "hello"]);
    let providers = ["anthropic", "openai", "deepseek"];
    remove_provider_env_vars(&mut command)
        .envs(providers.map(|name| (name.to_uppercase() + "_API_KEY", format_fake_api_key(name))));

    let output = CommandOutput::capture(&mut command).assert_exit_code(0);
    assert_contains(&output.stderr, "anthropic answered 401: [masked] is not a key. Trying openai.");

    let requests = chat.model.origin.received_requests();
    let urls: Vec<_> = requests.iter().map(|request| request.uri().to_string()).collect();
    let paths = ["anthropic.com/v1/messages", "openai.com/v1/chat/completions", "deepseek.com/chat/completions"];
    assert_eq!(urls, paths.map(|path| format!("https://api.{path}")));

    for (request, provider) in requests.iter().zip(providers) {
        assert_eq!(
            providers.map(|name| format!("{request:?}").contains(&format_fake_api_key(name))),
            providers.map(|name| name == provider)
        );
    }
}

#[test]
fn falls_back_on_outage_and_opens_circuit_breaker() {
    let chat = ChatHarness::new("anthropic", vec![build_overloaded_response(); 20]);
    let fallback = MockLlmProvider::start(OriginProtocol::Plaintext);
    fallback.enqueue_responses(vec![build_text_response("Here"); 20]);

    let output = run_with_stdin(
        chat.build_chat_command(&[]).envs(fallback.build_env_vars("openai", "127.0.0.1")),
        &"hello\n".repeat(20),
    )
    .assert_exit_code(0);
    assert_contains(&output.stderr, "anthropic answered 529: Overloaded. Trying openai.");
    assert_eq!(output.stdout, "Here\n".repeat(20));
    // Three failures open the circuit breaker. It then allows one probe per backoff interval, and the interval doubles.
    assert!((3..12).contains(&chat.count_model_calls()), "{}", chat.count_model_calls());
}

#[test]
fn tries_named_provider_first_and_honors_no_fallback() {
    let chat = ChatHarness::new("anthropic", [build_text_response("Hi")]);
    let named_provider = MockLlmProvider::start(OriginProtocol::Plaintext);
    named_provider.enqueue_responses([
        MockLlmResponse::HttpError(404, "No such model".into()),
        MockLlmResponse::HttpError(404, "No such model".into()),
    ]);
    let run_chat = |extra_args: &[&str]| {
        let args = [&["hello", "--provider", "DeepSeek", "--model", "mine"], extra_args].concat();
        CommandOutput::capture(
            chat.build_chat_command(&args).envs(named_provider.build_env_vars("deepseek", "127.0.0.1")),
        )
    };

    let stderr = run_chat(&["--no-fallback"]).assert_exit_code(1).stderr;
    assert_contains(&stderr, "No provider answered: deepseek answered 404: No such model.");
    assert_eq!(chat.count_model_calls(), 0);

    run_chat(&[]).assert_exit_code(0);
    assert_eq!(named_provider.received_requests()[1]["model"], "mine");
    assert_ne!(chat.model.received_requests()[0]["model"], "mine");
}

#[test]
fn tries_single_provider_three_times_and_saves_request() {
    let chat = ChatHarness::new(
        "openai",
        [
            build_overloaded_response(),
            build_overloaded_response(),
            build_overloaded_response(),
            build_text_response("Back"),
        ],
    );

    assert_eq!(chat.run_json(1, &["the first words"])["ending"].as_str(), Some("unanswered"));
    assert_eq!(chat.count_model_calls(), 3);
    chat.run(&["--resume", "go on"]).assert_exit_code(0);
    assert_eq!(chat.model.get_last_message(3), "the first words\n\ngo on");
}

#[test]
fn local_server_requires_no_api_key() {
    let chat = ChatHarness::new("openai", [build_text_response("Hi")]);
    let stderr =
        CommandOutput::capture(chat.build_chat_command(&["hello", "--model", "tiny"]).env_remove("OPENAI_API_KEY"))
            .assert_exit_code(0)
            .stderr;
    assert_contains(&stderr, "unpriced");
    assert!(!chat.model.origin.received_requests()[0].headers().contains_key("authorization"));
}

#[test]
fn reports_invalid_configuration_before_calling_provider() {
    let chat = ChatHarness::new("openai", []);

    for (variables, args, expected_error) in [
        (
            &[("OPENAI_API_KEY", " "), ("OPENAI_BASE_URL", "")][..],
            &[][..],
            "no model provider is set up; set one of ANTHROPIC_API_KEY",
        ),
        (&[("OPENAI_API_KEY", "two\nlines")], &[], "OPENAI_API_KEY contains a space"),
        (&[("OPENAI_BASE_URL", "localhost:8080")], &[], "OPENAI_BASE_URL must start with http"),
        (&[], &["--provider", "anthropic"], "anthropic is not set up; set ANTHROPIC_API_KEY"),
        (&[], &["--provider", "opnai"], "did you mean openai?"),
        (&[], &["--resume"], "no saved conversation"),
    ] {
        let mut command = chat.build_chat_command(&[&["hello"], args].concat());
        let stderr = CommandOutput::capture(command.envs(variables.iter().copied())).assert_exit_code(1).stderr;
        assert_contains(&stderr, expected_error);
    }

    assert_contains(&chat.run(&[" "]).assert_exit_code(1).stderr, "the request is empty");
    assert_eq!(chat.count_model_calls(), 0);
}
