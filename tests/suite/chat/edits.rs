//! Tests of how `sentinel chat` reads files, applies and corrects edits, and runs the test command.

use super::{ChatHarness, TEST_COMMAND, assert_contains};
use crate::support::{
    binary::CommandOutput,
    llm_provider::{MockLlmResponse, build_text_response, format_action_block, format_fake_api_key},
};

fn build_modify_response(content: &str) -> MockLlmResponse {
    build_text_response(format_action_block("MODIFY", "a.txt", content))
}

fn build_read_response() -> MockLlmResponse {
    build_text_response(format_action_block("READ", "a.txt", ""))
}

#[test]
fn sends_file_to_model_then_applies_and_records_edit() {
    let edit = format!("Here it is.\n\n{}\nDone.", format_action_block("MODIFY", "a.txt", "good\n"));
    let responses = [build_read_response(), build_text_response(edit)];

    ChatHarness::for_each_provider(&responses, |chat| {
        let output = chat.run(&["mend", "it"]).assert_exit_code(0);
        assert_contains(&chat.model.get_last_message(1), "The file a.txt (4 bytes):\n```\nold\n```");
        assert_eq!(output.stdout, "Here it is.\n\n\nDone.\n");
        assert_eq!(chat.project.read_file("a.txt"), "good\n");
        assert_contains(&chat.read_last_chat_row(), "| chat: mend it | ✅ verified |");
        chat.project.run(&["verify"]).assert_exit_code(0);
        chat.project.run(&["swd", "undo", "--yes"]).assert_exit_code(0);
        assert_eq!(chat.project.read_file("a.txt"), "old\n");
    });
}

#[test]
fn applies_file_guards_to_reads_and_withholds_api_keys() {
    let reads =
        [".env", "closed/b.txt", "link", "notes.txt", "gone", "src"].map(|path| format_action_block("READ", path, ""));
    let chat = ChatHarness::new("openai", [build_text_response(reads.concat()), build_text_response("I see.")]);
    chat.write_policy("filesystem.deny = ['closed/**']");
    for name in [".env", "closed/b.txt"] {
        chat.project.write_file(name, "hush");
    }
    chat.project.write_file("notes.txt", format_fake_api_key("openai"));
    chat.project.write_file("src/deep/c.rs", "");
    chat.project.run_shell("ln -s .env link");
    chat.run(&["look"]).assert_exit_code(0);

    let message = chat.model.get_last_message(1);
    assert_eq!(message.matches("cannot be shown").count(), 5, "{message}");
    assert!(!message.contains("hush"));
    assert!(!message.contains(&format_fake_api_key("openai")));
    assert_contains(&message, "The files in src:\nsrc/deep/c.rs");
}

#[test]
fn claim_without_edit_is_unverified_and_still_runs_test() {
    ChatHarness::for_each_provider(&vec![build_text_response("I fixed a.txt and all tests pass ✅"); 4], |chat| {
        let outcome = chat.run_json(2, &["mend it", "--test-cmd", TEST_COMMAND, "--max-test-retries", "1"]);
        assert_eq!(outcome["ending"].as_str(), Some("tests_failed"));
        assert_eq!(outcome["verified"].as_bool(), Some(false));
        assert_contains(&chat.model.get_last_message(1), "You have changed no file");
        assert_contains(&chat.read_last_chat_row(), "❌ tests did not pass");

        assert_contains(&chat.run(&["mend it"]).assert_exit_code(0).stderr, "No file was changed.");
        assert_eq!(chat.run_json(0, &["mend it", "--test-cmd", "grep old a.txt"])["verified"], false);
        assert_contains(&chat.read_last_chat_row(), "no file changed; tests passed");
        assert!(!chat.read_memory().contains('✅'));
    });
}

#[test]
fn retries_after_test_failure_and_logs_each_run() {
    let responses = [build_read_response(), build_modify_response("bad\n"), build_modify_response("good\n")];

    ChatHarness::for_each_provider(&responses, |chat| {
        let outcome = chat.run_json(0, &["mend it", "--test-cmd", TEST_COMMAND]);
        assert_contains(&chat.model.get_last_message(2), "```\n\na.txt is not good\n```");
        let log = chat.project.read_file(".sentinel/log.jsonl");
        assert_eq!(log.matches("\"executed\"").count(), 2);
        assert_eq!(outcome["verified"].as_bool(), Some(true));
        assert_contains(&log, outcome["test"]["id"].as_str().unwrap());
        assert_contains(&chat.read_last_chat_row(), "✅ verified; tests passed");
    });
}

#[test]
fn rejects_always_passing_test_and_hides_secrets_from_test_command() {
    let chat = ChatHarness::new(
        "anthropic",
        [
            build_read_response(),
            build_modify_response("bad\n"),
            build_read_response(),
            build_modify_response("worse\n"),
        ],
    );

    assert_contains(&chat.run(&["mend it", "--test-cmd", "false || true"]).assert_exit_code(2).stderr, "cannot fail");
    chat.write_policy("agents.ann.token_env = 'ANNS'");
    let test_command = "test -z \"$ANTHROPIC_API_KEY$ANNS$SENTINEL_ADMIN_TOKEN\" && grep worse a.txt";
    let secrets = [("ANNS", "hers"), ("SENTINEL_ADMIN_TOKEN", "the owner's")];
    CommandOutput::capture(chat.build_chat_command(&["again", "--test-cmd", test_command]).envs(secrets))
        .assert_exit_code(0);
    assert_eq!(chat.count_model_calls(), 4);
}

#[test]
fn escalates_effort_for_two_corrections_then_fails() {
    let invalid_batch = build_text_response(
        format_action_block("CREATE", "b.txt", "new\n") + &format_action_block("CREATE", "a.txt", "good\n"),
    );
    let responses = [
        invalid_batch.clone(),
        invalid_batch.clone(),
        invalid_batch.clone(),
        invalid_batch,
        build_read_response(),
        build_modify_response("good\n"),
    ];

    ChatHarness::for_each_provider(&responses, |chat| {
        let stderr = chat.run(&["mend it", "--effort", "low", "--escalate"]).assert_exit_code(1).stderr;
        assert_contains(&stderr, "Correction 2 of 2, at high effort");
        let models: std::collections::HashSet<_> =
            chat.model.received_requests().iter().map(|request| request["model"].to_string()).collect();
        assert_eq!(chat.count_model_calls(), 3);
        assert_eq!(models.len(), 3);
        assert!(!chat.project.file_path("b.txt").exists());
        assert_contains(&chat.model.get_last_message(2), "a.txt: it exists");
        assert_contains(&chat.read_last_chat_row(), "❌ edits refused");

        chat.run(&["mend it"]).assert_exit_code(0);
        assert_eq!(chat.model.received_requests()[3]["model"], chat.model.received_requests()[4]["model"]);
        assert_eq!(chat.project.read_file("a.txt"), "good\n");
    });
}

#[test]
fn text_reply_does_not_clear_rejected_batch() {
    let chat = ChatHarness::new(
        "openai",
        [build_text_response(format_action_block("CREATE", ".env", "A=1\n")), build_text_response("All done!")],
    );
    assert_eq!(chat.run_json(3, &["set it"])["cause"], "blocked");
    assert!(!chat.project.file_path(".env").exists());
}

#[test]
fn truncated_reply_applies_no_complete_block() {
    let complete_block = format_action_block("MODIFY", "a.txt", "half\n");
    let responses = [
        MockLlmResponse::LengthLimited(complete_block.clone()),
        MockLlmResponse::Interrupted(complete_block),
        build_text_response("I give up."),
        MockLlmResponse::LengthLimited("Well,".into()),
    ];
    ChatHarness::for_each_provider(&responses, |chat| {
        assert_contains(&chat.run(&["mend it"]).assert_exit_code(1).stderr, "sent an incomplete reply. Trying again.");
        assert_contains(&chat.model.get_last_message(1), "the reply was cut off");
        assert_eq!(chat.run_json(1, &["explain"])["ending"], "cut_off");
        assert_eq!(chat.project.read_file("a.txt"), "old\n");
    });
}

#[test]
fn risky_edit_requires_allow_risky() {
    let chat = ChatHarness::new("anthropic", vec![build_text_response(format_action_block("DELETE", "a.txt", "")); 2]);

    assert_contains(&chat.run(&["tidy"]).assert_exit_code(5).stderr, "--allow-risky");
    assert!(chat.project.file_path("a.txt").exists());
    assert_eq!(chat.count_model_calls(), 1);
    chat.run(&["tidy", "--allow-risky"]).assert_exit_code(0);
    assert!(!chat.project.file_path("a.txt").exists());
}

#[test]
fn does_not_overwrite_file_changed_since_read() {
    let chat = ChatHarness::new(
        "openai",
        [
            build_read_response(),
            build_text_response("Seen."),
            build_modify_response("lost\n"),
            build_read_response(),
            build_modify_response("mine\nmore\n"),
        ],
    );

    chat.run(&["look"]).assert_exit_code(0);
    chat.project.write_file("a.txt", "mine\n");
    let stderr = chat.run(&["--resume", "add a line"]).assert_exit_code(0).stderr;
    assert_contains(&stderr, "it has changed since you saw it");
    assert_eq!(chat.project.read_file("a.txt"), "mine\nmore\n");
}

#[test]
fn dry_run_prints_diff_without_side_effects() {
    let chat = ChatHarness::new("anthropic", [build_read_response(), build_modify_response("good\n")]);
    let stderr =
        chat.run(&["mend it", "--dry-run", "--branch", "x", "--test-cmd", "touch ran"]).assert_exit_code(0).stderr;
    assert_contains(&stderr, "-old\n+good");
    assert_eq!(chat.project.run_shell("git status --porcelain --ignored; git branch").stdout, "* main\n");
}

#[test]
fn commits_only_batch_files_to_branch() {
    let batch = format_action_block("MODIFY", "a.txt", "good\n")
        + &format_action_block("CREATE", "d/*.txt", "star\n")
        + &format_action_block("CREATE", "x.out", "x");
    let chat = ChatHarness::new(
        "openai",
        [
            build_read_response(),
            build_text_response(batch),
            build_text_response(format_action_block("DELETE", "a.txt", "")),
        ],
    );
    chat.project.write_file("a.txt", "mine\n");

    assert_contains(&chat.run(&["mend it", "--branch", "fix"]).assert_exit_code(1).stderr, "commit them first");
    let stderr = chat.run(&["mend it", "--branch", "a..b"]).assert_exit_code(1).stderr;
    assert_contains(&stderr, "not a name that git allows");

    chat.project.run_shell("git checkout -q a.txt; mkdir d; echo mine > d/mine.txt; echo '*.out' > .gitignore");
    chat.run(&["mend it", "--branch", "fix"]).assert_exit_code(0);
    chat.run(&["drop it", "--branch", "fix", "--allow-risky"]).assert_exit_code(0);

    let log = chat
        .project
        .run_shell("git branch --show-current; git log --format=%s --name-status main..; git show main:a.txt");
    assert_eq!(log.stdout, "sentinel/fix\nchat: drop it\n\nD\ta.txt\nchat: mend it\n\nM\ta.txt\nA\td/*.txt\nold\n");
    assert_contains(&chat.read_memory(), "branch=sentinel/fix");
}

#[test]
fn escapes_control_characters_from_model_and_provider() {
    let escape = "\x1b]0;title\x07\u{9b}2J\u{202e}";
    let responses = [
        build_text_response(format!("{escape}\n{}", format_action_block("CREATE", "b.txt", escape))),
        MockLlmResponse::HttpError(400, escape.into()),
    ];
    let chat = ChatHarness::new("anthropic", responses);

    for exit_code in [0, 1] {
        let output = chat.run(&["hello", "--verbose"]).assert_exit_code(exit_code);
        let combined_output = output.stdout + &output.stderr;
        assert!(combined_output.contains(r"\u{1b}]0;title"), "{combined_output}");
        assert!(!combined_output.contains(['\x1b', '\x07', '\u{9b}', '\u{202e}']), "{combined_output}");
    }
}

#[test]
fn masks_webhook_urls_in_test_output_sent_to_model() {
    let chat = ChatHarness::new(
        "openai",
        [build_read_response(), build_modify_response("bad\n"), build_modify_response("good\n")],
    );
    let test = format!("printenv SENTINEL__ALERTS__WEBHOOK CHAT_WEBHOOK_URL; {TEST_COMMAND}");
    let mut command = chat.build_chat_command(&["mend it", "--test-cmd", &test]);
    command.env("SENTINEL__ALERTS__WEBHOOK", "https://chat.test/PRIVATE");
    command.env("CHAT_WEBHOOK_URL", "https://other.test/PRIVATE");

    CommandOutput::capture(&mut command).assert_exit_code(0);
    let message = chat.model.get_last_message(2);
    assert!(message.contains("[masked]"), "{message}");
    assert!(!message.contains("PRIVATE"), "{message}");
}

#[test]
fn json_output_escapes_control_characters_losslessly() {
    let text = "a\u{9b}2J\u{202e}\x7f\n";

    let output = ChatHarness::new("openai", [build_text_response(text)]).run(&["hello", "--json"]).assert_exit_code(0);
    assert!(!output.stdout.contains(['\u{9b}', '\u{202e}', '\x7f']), "{}", output.stdout);
    assert_eq!(output.parse_json()["reply"], text);
}

#[test]
fn does_not_overwrite_unread_file() {
    let build_edit_without_read = || build_modify_response("// the rest is unchanged\n");
    let chat = ChatHarness::new(
        "openai",
        [
            build_edit_without_read(),
            build_text_response("Done!"),
            build_edit_without_read(),
            build_text_response("Done!"),
            build_modify_response("good\n"),
        ],
    );

    for (text, expected_error) in [("mine\n".to_owned(), "READ it first"), ("long\n".repeat(50_000), "cannot be shown")]
    {
        chat.project.write_file("a.txt", &text);
        assert_contains(&chat.run(&["add a line"]).assert_exit_code(1).stderr, expected_error);
        assert_eq!(chat.project.read_file("a.txt"), text);
        assert!(!chat.read_memory().contains('✅'));
    }

    chat.project.write_file("a.txt", "pasted\n");
    chat.run(&["a.txt holds: pasted"]).assert_exit_code(0);
    assert_eq!(chat.project.read_file("a.txt"), "good\n");
}

#[test]
fn branch_switch_does_not_overwrite_ignored_file() {
    let chat = ChatHarness::new("openai", [build_text_response("Hello.")]);
    chat.project.run_shell(
        "git switch -qc sentinel/fix; echo theirs > local; git add local; git -c user.name=a -c user.email=a@a.test commit -qm a; \
         git switch -q main; mkdir -p .git/info; echo local >> .git/info/exclude; echo mine > local",
    );

    chat.run(&["hello", "--branch", "fix"]).assert_exit_code(1);
    assert_eq!(chat.project.read_file("local"), "mine\n");
}
