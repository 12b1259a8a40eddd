//! Tests of saved conversations, budgets, SIGINT handling and the reply cache.

use std::{
    fs,
    io::{Seek, Write},
    process::{Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};

use super::{ChatHarness, TEST_COMMAND, assert_contains};
use crate::support::{
    binary::CommandOutput,
    llm_provider::{MockLlmResponse, build_text_response, format_action_block, format_fake_api_key},
    wait_until,
};

/// Runs `command` with `text` as its standard input.
pub(crate) fn run_with_stdin(command: &mut Command, text: &str) -> CommandOutput {
    let mut input = tempfile::tempfile().unwrap();
    input.write_all(text.as_bytes()).unwrap();
    input.rewind().unwrap();
    CommandOutput::capture(command.stdin(input))
}

/// Runs `sentinel chat`, sends SIGINT once `is_ready` accepts its standard output, and asserts exit code 130.
fn run_and_interrupt(chat: &ChatHarness, args: &[&str], is_ready: impl Fn(&str) -> bool) {
    let stdout_file = tempfile::NamedTempFile::new().unwrap();
    let mut child =
        chat.build_chat_command(args).stdout(stdout_file.reopen().unwrap()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("chat is ready to be interrupted", || {
        is_ready(&fs::read_to_string(stdout_file.path()).unwrap()).then_some(())
    });
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn keeps_history_until_cleared() {
    let chat = ChatHarness::new("anthropic", ["One", "Two", "Three"].map(build_text_response));

    chat.project.run(&["memory", "set", "colour", "teal"]).assert_exit_code(0);
    let input = "/help\nfirst\n\n/usr/bin is a path\n/STATUS\n/budget\n/memory\n/stats\n/clear\nthird\n/exit\nnever\n";
    let output = run_with_stdin(&mut chat.build_chat_command(&[]), input).assert_exit_code(0);
    assert_eq!(output.stdout, "One\nTwo\nThree\n");

    for expected in
        ["/clear", "at anthropic", "2/25 turns  2,000/500,000 tokens", "colour: teal", "did you mean /status?"]
    {
        assert_contains(&output.stderr, expected);
    }

    let message_counts: Vec<_> =
        chat.model.received_requests().iter().map(|request| request["messages"].as_array().unwrap().len()).collect();
    assert_eq!(message_counts, [1, 3, 1]);
    assert_contains(chat.model.received_requests()[0]["system"].as_str().unwrap(), "colour: teal");
}

#[test]
fn reads_request_from_file_or_stdin() {
    let chat = ChatHarness::new("openai", ["One", "Two"].map(build_text_response));
    chat.project.write_file("task.md", "\u{feff}from\na file");

    chat.run(&["--file", "task.md"]).assert_exit_code(0);
    run_with_stdin(&mut chat.build_chat_command(&["--stdin"]), "from\na pipe").assert_exit_code(0);
    assert_eq!([chat.model.get_last_message(0), chat.model.get_last_message(1)], ["from\na file", "from\na pipe"]);
}

#[test]
fn warns_once_then_saves_and_resumes_when_budget_is_exhausted() {
    for limit in [["--max-tokens", "4500"], ["--max-turns", "5"]] {
        let mut responses = vec![build_text_response(format_action_block("READ", "a.txt", "")); 5];
        responses.push(build_text_response(format_action_block("MODIFY", "a.txt", "good\n")));
        let chat = ChatHarness::new("anthropic", responses);

        let output = chat.run(&[&["mend it"], &limit[..]].concat()).assert_exit_code(1);
        assert_eq!(output.stderr.matches("% of the budget is used").count(), 1, "{}", output.stderr);
        assert_eq!(chat.count_model_calls(), 5, "{}", output.stderr);
        assert_contains(&output.stderr, "`sentinel chat --resume`");
        assert_contains(&chat.read_last_chat_row(), "unfinished: budget spent");

        let output = run_with_stdin(
            &mut chat.build_chat_command(&["--resume", "--no-budget", "--test-cmd", TEST_COMMAND]),
            "go on\n",
        )
        .assert_exit_code(0);
        assert_contains(&output.stderr, "Resumed a conversation of 11 messages. Its last request is unfinished");
        assert_contains(&output.stderr, "\n1 turn  1,000 tokens");
    }
}

#[test]
fn sigint_stops_streaming_reply_and_saves_conversation() {
    let stalled_response = MockLlmResponse::Stalled(format_action_block("MODIFY", "a.txt", "half\n") + "So far");
    ChatHarness::for_each_provider(&[stalled_response, build_text_response("Right.")], |chat| {
        run_and_interrupt(&chat, &["mend it"], |stdout| stdout.contains("So far"));
        chat.run(&["--resume", "never mind"]).assert_exit_code(0);
        assert_contains(&chat.model.received_requests()[1].to_string(), "So far");
        assert_eq!(
            chat.model.get_last_message(1),
            "[sentinel] The user cancelled the reply. Nothing in it was applied.\n\nnever mind"
        );
        assert_eq!(chat.project.read_file("a.txt"), "old\n");
        let total = &chat.project.run_json(&["stats"])["total"];
        assert_eq!(total["calls"].as_u64(), Some(2));
        assert_eq!(total["estimated_calls"].as_u64(), Some(1));
    });
}

#[test]
fn sigint_kills_test_command_without_logging_run() {
    let chat = ChatHarness::new("openai", [build_text_response("Done.")]);
    let read_pid =
        || fs::read_to_string(chat.project.file_path("pid")).ok()?.trim().parse().ok().and_then(Pid::from_raw);
    run_and_interrupt(&chat, &["mend it", "--test-cmd", "echo $$ > pid; exec sleep 600"], |_| read_pid().is_some());
    wait_until("the test has ended", || rustix::process::test_kill_process(read_pid().unwrap()).err());

    assert!(!chat.project.read_file(".sentinel/log.jsonl").contains("executed"));
}

#[test]
fn caches_reply_until_files_or_options_change() {
    let responses = [
        build_text_response(format_action_block("READ", "a.txt", "")),
        build_text_response("It is old."),
        build_text_response("It is new."),
        build_text_response("Other."),
    ];
    ChatHarness::for_each_provider(&responses, |chat| {
        let send_question = |extra_args: &[&str]| chat.run_json(0, &[&["what is in it?"], extra_args].concat());
        assert_eq!(send_question(&[])["cached_replies"], 0);
        let cached_outcome = send_question(&[]);
        assert_eq!(cached_outcome["reply"].as_str(), Some("It is old."));
        assert_eq!(cached_outcome["budget"]["tokens"]["used"].as_u64(), Some(0));
        chat.project.write_file("a.txt", "new\n");
        assert_eq!(send_question(&[])["reply"], "It is new.");
        assert_eq!(send_question(&["--no-cache"])["reply"], "Other.");
        let stderr = chat.run(&["what is in it?", "--effort", "high"]).assert_exit_code(1).stderr;
        assert_contains(&stderr, "The script has ended");
        assert_eq!(chat.project.run_json(&["stats"])["total"]["calls"], 4);
    });
}

#[test]
fn does_not_cache_edits() {
    let chat = ChatHarness::new(
        "openai",
        [build_text_response(format_action_block("DELETE", "a.txt", "")), build_text_response("No.")],
    );
    chat.run(&["tidy"]).assert_exit_code(5);
    assert!(!chat.project.file_path(".sentinel/chat/replies").exists());
}

#[test]
fn saved_state_is_private_git_ignored_and_masked() {
    let token = format!("ghp_{}", "aB3".repeat(12));
    let masked_edit = build_text_response(format_action_block("MODIFY", "a.txt", "token = [masked]\nmore\n"));
    let chat = ChatHarness::new(
        "openai",
        [
            build_text_response(format_action_block("READ", "a.txt", "")),
            build_text_response(format!("It is {token}.")),
            masked_edit,
            build_text_response("Oh."),
        ],
    );
    chat.project.write_file("a.txt", format!("token = {token}\n"));
    chat.project.run_shell("mkdir -p .sentinel; mkdir -m 700 .sentinel/chat; umask 077; : > .sentinel/chat/.gitignore");

    chat.run(&[&format!("look, with {}", format_fake_api_key("openai"))]).assert_exit_code(0);
    let saved_state = chat.project.run_shell("cat .sentinel/chat/*/*").stdout;
    assert!(saved_state.contains("It is [masked]."));
    assert!(!saved_state.contains(&token));
    assert!(!saved_state.contains(&format_fake_api_key("openai")));
    assert_eq!(
        chat.project.run_shell("find .sentinel/chat -perm /077; git status --porcelain -- .sentinel/chat").stdout,
        ""
    );

    let stderr = chat.run(&["--resume", "add a line"]).assert_exit_code(1).stderr;
    assert_contains(&stderr, "would lose a value that was masked");
    assert_contains(&chat.project.read_file("a.txt"), &token);
}

#[test]
fn rejects_symlinked_state_and_reports_corrupt_conversation() {
    let chat = ChatHarness::new("openai", []);
    chat.project.write_file("elsewhere/conversations/1.json", "{");
    chat.project.run_shell("mkdir -p .sentinel/chat; ln -s ../../elsewhere/conversations .sentinel/chat");

    assert_contains(&chat.run(&["hello"]).assert_exit_code(1).stderr, "symbolic link");
    assert_contains(&chat.run(&["hello", "--resume"]).assert_exit_code(1).stderr, "1.json: line 1");
    assert_eq!(chat.count_model_calls(), 0);
    assert_eq!(chat.project.run_shell("find elsewhere -type f").stdout.lines().count(), 1);
}
