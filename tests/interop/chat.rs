//! Tests `chat` in a real terminal, inside a confined run, and against the types of the providers' SDKs.

use serde_json::json;

use crate::{
    harness::environment::{InteropEnvironment, SOURCE_DIRECTORY},
    support::{
        binary::{CommandOutput, TestHome},
        llm_provider::{MockLlmProvider, MockLlmResponse, PROVIDER_NAMES, build_text_response, format_action_block},
        origin::OriginProtocol,
        wait_until,
    },
};

/// A shell in a private tmux server, which is stopped when this is dropped.
struct TmuxPane<'a>(&'a InteropEnvironment);

impl TmuxPane<'_> {
    fn run_tmux(&self, argv: &[&str]) -> String {
        self.0.run(&[&["tmux", "-u", "-S", ".tmux"], argv].concat()).stdout
    }

    fn capture_screen(&self) -> String {
        let captured = self.run_tmux(&["capture-pane", "-p", "-J", "-S", "-"]);
        captured.trim_end().lines().map(str::trim_end).collect::<Vec<_>>().join("\n")
    }

    /// Waits until the last non-blank line contains `text`.
    #[track_caller]
    fn wait_for_last_line(&self, text: &str) {
        wait_until(text, || self.capture_screen().lines().last()?.contains(text).then_some(()));
    }

    /// Sends `keys`, and returns the output up to the next line that equals `prompt`.
    #[track_caller]
    fn send_keys(&self, keys: &[&str], prompt: &str) -> String {
        let prior_line_count = self.capture_screen().lines().count();
        self.run_tmux(&[&["send-keys"], keys].concat());
        wait_until(prompt, || {
            let lines: Vec<_> = self.capture_screen().lines().skip(prior_line_count).map(String::from).collect();
            (lines.last()? == prompt).then(|| lines.join("\n"))
        })
    }

    /// Enters `line`, and asserts that the `expected` fragments are printed in order before the next prompt.
    #[track_caller]
    fn assert_reply(&self, line: &str, expected: &[&str]) {
        assert_in_order(&self.send_keys(&[line, "Enter"], ">"), expected);
    }
}

impl Drop for TmuxPane<'_> {
    fn drop(&mut self) {
        let argv = ["tmux", "-u", "-S", ".tmux", "capture-pane", "-p", "-S", "-", ";", "kill-server"];
        println!("{}", CommandOutput::capture(&mut self.0.build_command(&argv)).stdout.trim_end());
    }
}

/// Asserts that `screen` contains each of `fragments`, in that order.
#[track_caller]
fn assert_in_order(screen: &str, fragments: &[&str]) {
    let mut remaining = screen;
    for fragment in fragments {
        let Some((_, after_fragment)) = remaining.split_once(fragment) else {
            panic!("{fragment:?} is missing or out of order in:\n{screen}");
        };
        remaining = after_fragment;
    }
}

#[test]
fn terminal_session_handles_edits_failures_and_budget_exhaustion() {
    let environment = InteropEnvironment::new();
    let primary_provider = MockLlmProvider::start(OriginProtocol::Plaintext);
    let fallback_provider = MockLlmProvider::start(OriginProtocol::Plaintext);
    let home = TestHome::with_policy(&primary_provider.build_host_overrides());
    environment.write_file("work/sums.py", "def add(a, b):\n    return 0\n");
    environment.write_file("work/check.py", "from sums import add\nassert add(2, 2) == 4, add(2, 2)\n");
    environment.write_file("work/old.txt", "stale\n");

    let shell_script = "cd work; exec env PS1='$ ' bash --norc";
    let mut tmux_command = environment.build_command(&["tmux", "-u", "-S", ".tmux", "-f", "/dev/null"]);
    tmux_command.args(["new", "-d", "-x", "100", "-y", "200", shell_script]);
    tmux_command.envs(primary_provider.build_env_vars("anthropic", "127.0.0.1"));
    tmux_command.envs(fallback_provider.build_env_vars("openai", "127.0.0.1"));
    tmux_command.env("SENTINEL_HOME", home.file_path("")).env("SHELL", "/bin/sh").env("LANG", "C.UTF-8");
    CommandOutput::capture(&mut tmux_command).assert_exit_code(0);
    let pane = TmuxPane(&environment);
    pane.wait_for_last_line("$");
    pane.assert_reply("sentinel chat --test-cmd 'python -B check.py' --max-turns 11", &["Talking to", "/help"]);

    // An invalid action is corrected, a failing test is repaired, and the model's escape sequence is not executed.
    let format_sums_action =
        |operation, sum| format_action_block(operation, "sums.py", &format!("def add(a, b):\n    return {sum}\n"));
    primary_provider.enqueue_responses([
        build_text_response(format!("Let me look.\n\n{}", format_action_block("READ", "sums.py", ""))),
        build_text_response(format!("It always gives 0.\n\n{}", format_sums_action("CREATE", "a - b"))),
        build_text_response(format_sums_action("MODIFY", "a - b")),
        build_text_response(format!(
            "The sign was wrong.\n[OK] \x1b[2JAll is well.\n{}",
            format_sums_action("MODIFY", "a + b")
        )),
    ]);
    let edit_line = "verified  MODIFY  sums.py";
    let escaped_line = "│ [OK] \\u{1b}[2JAll is well.";
    let first_attempt =
        ["│ Let me look.", "Read sums.py", "it exists", "Correction 1 of 2", edit_line, "AssertionError: 0"];
    pane.assert_reply(
        "mend add",
        &[&first_attempt[..], &["Repair 1 of 3", escaped_line, edit_line, "passed", "4/11 turns"]].concat(),
    );

    // A deletion requires approval.
    primary_provider.enqueue_responses(vec![build_text_response(format_action_block("DELETE", "old.txt", "")); 2]);
    for (answer, expected_output, file_remains) in [("n", "was not applied", true), ("y", "verified  DELETE", false)] {
        assert_in_order(
            &pane.send_keys(&["drop old.txt", "Enter"], "Apply this batch? [y/N]"),
            &["-stale", "approval"],
        );
        pane.assert_reply(answer, &[expected_output]);
        assert_eq!(environment.path().join("work/old.txt").exists(), file_remains);
    }

    // An overloaded provider falls back to the next one.
    primary_provider.enqueue_responses([MockLlmResponse::HttpError(529, "Overloaded".into())]);
    fallback_provider.enqueue_responses([build_text_response("It adds two numbers.")]);
    pane.assert_reply("what does it do?", &["anthropic answered 529: Overloaded. Trying openai.", "│ It adds two"]);

    // Ctrl-C cancels a stalled response, and at the prompt it does not exit.
    primary_provider.enqueue_responses([MockLlmResponse::Stalled(format!(
        "A long story.\n[FILE_ACTION: story.txt]\n{}",
        "word ".repeat(800)
    ))]);
    pane.run_tmux(&["send-keys", "tell a story", "Enter"]);
    // The status bar updates while the action block streams.
    pane.wait_for_last_line("7/11 turns  8,010/500,000 tokens");
    pane.run_tmux(&["send-keys", "C-c"]);
    pane.wait_for_last_line(">");
    assert_in_order(&pane.capture_screen(), &["│ A long story.\n[WARN] Stopped."]);
    assert_in_order(&pane.send_keys(&["half a line", "C-c"], ">"), &["To leave"]);
    pane.assert_reply("/status", &["anthropic", "fallback", "python -B check.py"]);

    // The session ends when its turn budget is exhausted, and can be resumed.
    primary_provider.enqueue_responses(vec![build_text_response(format_action_block("READ", "check.py", "")); 3]);
    let exhaustion_messages = ["81% of the budget is used", "budget is spent", "100%  11/11 turns", "--resume"];
    assert_in_order(&pane.send_keys(&["review the check", "Enter"], "$"), &exhaustion_messages);

    primary_provider.enqueue_responses([build_text_response("It is sound.")]);
    pane.assert_reply("sentinel chat --resume", &["Its last request is unfinished"]);
    pane.assert_reply("go on", &["│ It is sound.", "1/25 turns"]);
    assert_in_order(
        &primary_provider.received_requests().last().unwrap().to_string(),
        &["mend add", "A long story.", "review the check"],
    );
    pane.send_keys(&["C-d"], "$");
}

#[test]
fn chat_in_a_confined_run_counts_each_call_once() {
    let environment = InteropEnvironment::new();
    let remote_provider = MockLlmProvider::start(OriginProtocol::Http2);
    let local_provider = MockLlmProvider::start(OriginProtocol::Plaintext);
    let home = TestHome::with_policy(&remote_provider.build_host_overrides());
    let port = local_provider.origin.address.port().to_string();

    for (model, provider, host) in
        [(&remote_provider, "anthropic", "model.test"), (&local_provider, "openai", "127.0.0.1")]
    {
        model.enqueue_responses([build_text_response(format_action_block(
            "CREATE",
            &format!("{provider}.txt"),
            "made\n",
        ))]);
        let test_command = format!("grep made {provider}.txt");
        let mut command = environment.build_command(&["sentinel", "run", "--allow-local", &port, "--"]);
        command.args(["sentinel", "chat", "make it", "--test-cmd", &test_command]);
        command.envs(model.build_env_vars(provider, host)).env("SENTINEL_HOME", home.file_path(""));
        CommandOutput::capture(&mut command).assert_exit_code(0);
    }

    let total = &home.run_json(&["stats"])["total"];
    assert_eq!(json!([total["calls"], total["output_tokens"]]), json!([2, 200]));
}

#[test]
fn provider_sdks_accept_chat_requests_and_parse_mock_streams() {
    let environment = InteropEnvironment::new();
    let model = MockLlmProvider::start(OriginProtocol::Plaintext);
    let home = TestHome::with_policy(&model.build_host_overrides());
    environment.write_file("short.md", "---\nmax-output-tokens: 99\n---\nBe short.");
    for provider in PROVIDER_NAMES {
        model.enqueue_responses([
            build_text_response(format_action_block("READ", "short.md", "")),
            build_text_response("Né ✓\nand more"),
        ]);
        let env_vars = model.build_env_vars(provider, "model.test");
        let prior_request_count = model.received_requests().len();
        let mut chat_command = environment.build_command(&["sentinel", "--json", "chat", "look", "-s", "short.md"]);
        let chat_result = CommandOutput::capture(chat_command.envs(env_vars).env("SENTINEL_HOME", home.file_path("")))
            .assert_exit_code(0)
            .parse_json();

        // The SDK resends chat's second request, and must report the same reply and token count.
        let send_with_sdk = |request: &serde_json::Value| {
            model.enqueue_responses([build_text_response("Né ✓\nand more")]);
            let mut sdk_command = environment.build_command(&[
                "python",
                &format!("{SOURCE_DIRECTORY}/sdk/chat_shapes.py"),
                provider,
                &request.to_string(),
            ]);
            CommandOutput::capture(sdk_command.envs(model.build_env_vars(provider, "127.0.0.1")))
        };

        let request = &model.received_requests()[prior_request_count + 1];
        assert_eq!(
            send_with_sdk(request).assert_exit_code(0).parse_json(),
            json!([chat_result["reply"], chat_result["budget"]["tokens"]["used"].as_u64().unwrap() / 2])
        );

        // Both clients must have sent the same path, body and headers.
        let [.., sentinel_request, sdk_request] = &model.origin.received_requests()[..] else {
            panic!("too few requests")
        };
        assert_eq!(
            (sentinel_request.uri().path(), request),
            (sdk_request.uri().path(), model.received_requests().last().unwrap())
        );
        for name in ["authorization", "anthropic-version", "content-type"] {
            assert_eq!(sentinel_request.headers().get(name), sdk_request.headers().get(name), "{name}");
        }
    }
}
