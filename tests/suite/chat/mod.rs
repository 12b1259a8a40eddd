//! Tests of `sentinel chat` and `sentinel skills` against a mock model provider on loopback.

mod edits;
mod providers;
mod sessions;
mod skills;
mod spend;

use std::process::Command;

use serde_json::Value;

use crate::support::{
    binary::{CommandOutput, TestHome},
    llm_provider::{MockLlmProvider, MockLlmResponse, PROVIDER_NAMES, remove_provider_env_vars},
    origin::OriginProtocol,
    project::TestProject,
};

/// A test command that passes if `a.txt` contains the line `good`.
const TEST_COMMAND: &str = "grep -x good a.txt || { echo 'a.txt is not good' >&2; exit 1; }";

/// A git project that contains `a.txt`, and the mock provider that `sentinel chat` calls in it.
struct ChatHarness {
    project: TestProject,
    model: MockLlmProvider,
    /// The name of the provider whose API format the mock uses, such as `openai`.
    provider: &'static str,
    /// The host in the provider's base URL.
    host: &'static str,
}

impl ChatHarness {
    /// Creates a harness whose `provider` returns `responses` in order, over plain HTTP.
    fn new(provider: &'static str, responses: impl IntoIterator<Item = MockLlmResponse>) -> Self {
        Self::with_protocol(OriginProtocol::Plaintext, provider, responses)
    }

    fn with_protocol(
        protocol: OriginProtocol,
        provider: &'static str,
        responses: impl IntoIterator<Item = MockLlmResponse>,
    ) -> Self {
        let mut project = TestProject::with_git_repository(&[("a.txt", "old\n")]);
        let model = MockLlmProvider::start(protocol);
        project.home = TestHome::with_policy(&model.build_host_overrides());
        model.enqueue_responses(responses);
        Self {
            project,
            model,
            provider,
            host: if protocol == OriginProtocol::Plaintext { "127.0.0.1" } else { "model.test" },
        }
    }

    /// Runs `test` once for each provider API format, with a new harness that returns `responses`.
    fn for_each_provider(responses: &[MockLlmResponse], test: impl Fn(Self)) {
        for provider in PROVIDER_NAMES {
            test(Self::new(provider, responses.to_vec()));
        }
    }

    fn write_policy(&self, rules: &str) {
        self.project.home.write_policy(&(self.model.build_host_overrides() + rules));
    }

    /// Builds a `sentinel` command whose only configured provider is the mock.
    fn build_command(&self, args: &[&str]) -> Command {
        let mut command = self.project.build_command(args);
        remove_provider_env_vars(&mut command).envs(self.model.build_env_vars(self.provider, self.host));
        command.env("HOME", self.project.home.file_path("user"));
        command
    }

    fn build_chat_command(&self, args: &[&str]) -> Command {
        self.build_command(&[&["chat"], args].concat())
    }

    fn run(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(&mut self.build_chat_command(args))
    }

    #[track_caller]
    fn run_json(&self, exit_code: i32, args: &[&str]) -> Value {
        self.run(&[&["--json"], args].concat()).assert_exit_code(exit_code).parse_json()
    }

    fn count_model_calls(&self) -> usize {
        self.model.received_requests().len()
    }

    fn read_memory(&self) -> String {
        std::fs::read_to_string(self.project.file_path("MEMORY.md")).unwrap_or_default()
    }

    /// Returns the last row that `sentinel chat` appended to `MEMORY.md`.
    #[track_caller]
    fn read_last_chat_row(&self) -> String {
        self.read_memory().lines().rfind(|line| line.contains("| chat: ")).expect("MEMORY.md has a chat row").into()
    }
}

#[track_caller]
fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} is not in:\n{text}");
}
