//! Tests of `sentinel hook` on the `PreToolUse` event.

use std::fs::{self, File};

use super::*;

fn run_hook(project: &TestProject, input: impl AsRef<[u8]>) -> CommandOutput {
    fs::write(project.home.file_path("input"), input).unwrap();
    let mut command = project.build_command(&["hook"]);
    CommandOutput::capture(
        command.env("CLAUDE_PROJECT_DIR", project.root()).stdin(File::open(project.home.file_path("input")).unwrap()),
    )
}

/// Returns the hook's permission decision for `tool` run in `directory`, or an empty string if it prints none.
#[track_caller]
fn get_decision(project: &TestProject, directory: &str, tool: &str, input: Value) -> String {
    let event = json!({ "hook_event_name": "PreToolUse", "cwd": project.file_path(directory), "tool_name": tool, "tool_input": input });
    let output = run_hook(project, event.to_string()).assert_exit_code(0);
    if output.stdout.is_empty() {
        return output.stdout;
    }
    let hook_output = &output.parse_json()["hookSpecificOutput"];
    assert_eq!(hook_output["hookEventName"], "PreToolUse");
    assert!(hook_output["permissionDecisionReason"].as_str().unwrap().starts_with("sentinel: "));
    hook_output["permissionDecision"].as_str().unwrap().to_owned()
}

#[test]
fn returns_expected_decision_for_each_tool() {
    let project = TestProject::with_files(&[("src/a.rs", "")]);
    project.home.write_policy("network.denied_domains = ['bad.test']");

    for (tool, key, text, expected) in [
        ("Bash", "command", "cargo test", ""),
        ("Bash", "command", "git push", "ask"),
        ("Bash", "command", "sentinel approve 1", "deny"),
        ("Write", "file_path", "src/b.rs", ""),
        ("Edit", "file_path", ".claude/settings.json", "ask"),
        ("MultiEdit", "file_path", ".sentinel/log.jsonl", "deny"),
        ("NotebookEdit", "notebook_path", "../a.ipynb", "ask"),
        ("Read", "file_path", ".env", "deny"),
        ("WebFetch", "url", "https://good.test/a", ""),
        ("WebFetch", "url", "https://bad.test/a", "deny"),
        ("Monitor", "command", "tail -f log", ""),
        ("Monitor", "command", "sentinel approve 1", "deny"),
        ("PowerShell", "command", "Get-Date", "deny"),
        ("Grep", "pattern", "a", ""),
        ("Grep", "path", "src", ""),
        ("Grep", "path", ".env", "deny"),
        ("TodoWrite", "todos", "", ""),
    ] {
        assert_eq!(get_decision(&project, "", tool, json!({ key: text })), expected, "{tool} {text}");
    }

    let check_websocket = |url| get_decision(&project, "", "Monitor", json!({ "ws": { "url": url } }));
    assert_eq!(["wss://good.test/a", "wss://bad.test/a"].map(check_websocket), ["", "deny"]);

    let delete_all = json!({ "command": "rm -rf *" });
    assert_eq!(
        ["src", "", ".."].map(|directory| get_decision(&project, directory, "Bash", delete_all.clone())),
        ["", "ask", "deny"]
    );

    project.home.write_policy("mode = 'monitor'");
    assert_eq!(get_decision(&project, "", "Read", json!({ "file_path": ".env" })), "");
}

#[test]
fn denies_malformed_input_and_invalid_policy() {
    let project = TestProject::with_files(&[]);

    for input in [json!({}), json!({ "command": ["ls"] }), json!(null)] {
        assert_eq!(get_decision(&project, "", "Bash", input), "deny");
    }

    for input in [&b""[..], b"[]", b"{\"tool_name\":", b"\xff"] {
        run_hook(&project, input).assert_exit_code(2);
    }

    project.home.write_policy("filesystem.denny = []");
    assert_eq!(get_decision(&project, "", "Bash", json!({ "command": "ls" })), "deny");
}

#[test]
fn installed_hook_matches_all_guarded_tools_and_fails_closed() {
    let project = TestProject::with_files(&[]);

    project.run(&["hook", "install"]).assert_exit_code(0);
    let settings: Value = serde_json::from_str(&project.read_file(".claude/settings.json")).unwrap();
    let hook_group = &settings["hooks"]["PreToolUse"][0];
    assert_eq!(hook_group["matcher"], "Bash|Monitor|PowerShell|Write|Edit|MultiEdit|NotebookEdit|Read|Grep|WebFetch");
    assert_eq!(hook_group["hooks"][0]["onFailure"], "block");

    let installed_settings = project.read_file(".claude/settings.json");
    let matcher = hook_group["matcher"].as_str().unwrap();
    for (existing_matcher, expected_matcher) in
        [("Bash|Write|Edit|MultiEdit|NotebookEdit|Read|WebFetch", matcher), ("Bash", "Bash")]
    {
        fs::write(project.file_path(".claude/settings.json"), installed_settings.replace(matcher, existing_matcher))
            .unwrap();
        project.run(&["hook", "install"]).assert_exit_code(0);
        assert_eq!(project.read_file(".claude/settings.json"), installed_settings.replace(matcher, expected_matcher));
    }
}
