//! Tests of the Stop hook (which Claude Code runs when an agent ends its turn), its installation, and `sentinel init`
//! in a project.

use std::fs::File;

use super::*;

const SETTINGS_PATH: &str = ".claude/settings.json";

fn run_hook(project: &TestProject, input: &str) -> CommandOutput {
    std::fs::write(project.home.file_path("input"), input).unwrap();
    let mut command = project.build_command(&["hook"]);
    CommandOutput::capture(
        command.env_remove("CLAUDE_PROJECT_DIR").stdin(File::open(project.home.file_path("input")).unwrap()),
    )
}

/// Sends a Stop event, and returns the reason that the hook blocks it, or an empty string if it does not.
#[track_caller]
fn get_block_reason(project: &TestProject, stop_hook_active: bool) -> String {
    let input =
        json!({ "hook_event_name": "Stop", "cwd": project.root(), "stop_hook_active": stop_hook_active, "new": [1] });
    let output = run_hook(project, &input.to_string()).assert_exit_code(0);
    assert_eq!(output.stderr, "");
    if output.stdout.is_empty() {
        return output.stdout;
    }
    assert_eq!(output.parse_json()["decision"], "block");
    output.parse_json()["reason"].as_str().unwrap().to_owned()
}

#[test]
fn blocks_stop_until_step_is_verified_or_failed() {
    let project = create_project_with_passing_step();

    assert_eq!(get_block_reason(&project, false), "");
    assert_command(&project, "step 1 in_progress", 0, "[OK]");

    let reason = get_block_reason(&project, false);
    assert!(reason.contains("`sentinel plan verify 1`"), "{reason}");
    assert!(reason.contains("`sentinel step 1 failed"), "{reason}");
    assert_eq!(get_block_reason(&project, true), reason);
    assert_command(&project, "plan verify 1", 0, "[OK]");
    assert_eq!(get_block_reason(&project, false), "");

    project.write_file("app", "bad");
    assert_command(&project, "plan create Decoy", 0, "[OK]");
    assert!(get_block_reason(&project, false).contains("`sentinel plan verify 1 --plan ship`"));
    assert_command(&project, "step 1 failed stuck --plan ship", 0, "[WARN]");
    assert_eq!(get_block_reason(&project, true), "");

    assert_command(&project, "campaign start Port --task one", 0, "[OK]");
    assert_command(&project, "campaign next", 0, "[OK]");
    assert!(get_block_reason(&project, false).contains("`sentinel campaign task 1 failed"));

    project.write_file(
        ".sentinel/log.jsonl",
        project.read_file(".sentinel/log.jsonl").replace("in_progress", "completed"),
    );
    assert!(get_block_reason(&project, false).contains("Nothing is proven"));
}

#[test]
fn blocks_stop_when_started_step_is_abandoned_without_reason() {
    let project = create_project_with_passing_step();

    assert_command(&project, "step 1 in_progress", 0, "[OK]");
    for state in ["pending", "skipped"] {
        assert_command(&project, &format!("step 1 {state}"), 0, "step 1");
        assert!(get_block_reason(&project, true).contains(&format!("was started, and is now {state}")));
        assert_command(&project, "plan archive", 1, "was started");
    }

    assert_command(&project, "step 1 skipped needless", 0, "[WARN]");
    assert_eq!(get_block_reason(&project, false), "");
}

#[test]
fn blocks_stop_once_after_regression_or_unreadable_tree() {
    let project = create_project_with_passing_step();

    complete_step(&project, 1);
    assert_eq!(get_block_reason(&project, false), "");

    project.write_file("app", "bad");
    project.run(&["verify", "run", CHECK_COMMAND]).assert_exit_code(2);
    assert!(get_block_reason(&project, false).contains("is no longer verified"));
    assert_eq!(get_block_reason(&project, true), "");

    assert_command(&project, "step 1 in_progress", 0, "[OK]");
    // This path is nested too deeply for the tree to be hashed.
    project.write_file(&("d/".repeat(300) + "file"), "");
    assert!(get_block_reason(&project, false).contains("Nothing is proven; tell the user that cannot read"));

    let repeated_event = json!({ "cwd": project.root(), "stop_hook_active": true });
    assert_eq!(run_hook(&project, &repeated_event.to_string()).stdout, "");
}

#[test]
fn blocks_stop_from_outside_project_directory() {
    let project = create_project_with_passing_step();
    let other_project = TestProject::with_files(&[("input", r#"{"hook_event_name":"Stop","cwd":"/"}"#)]);

    assert_command(&project, "step 1 in_progress", 0, "[OK]");
    let mut command = other_project.build_command(&["hook"]);
    command.env("CLAUDE_PROJECT_DIR", project.root()).stdin(File::open(other_project.file_path("input")).unwrap());
    assert_eq!(CommandOutput::capture(&mut command).parse_json()["decision"], "block");
}

#[test]
fn ignores_other_events_and_uninitialized_projects() {
    let project = create_project_with_passing_step();
    let empty_project = TestProject::with_files(&[]);

    assert_command(&project, "step 1 in_progress", 0, "[OK]");
    for event in ["PostToolUse", "SubagentStop", "NotYetInvented"] {
        assert_eq!(run_hook(&project, &json!({ "hook_event_name": event }).to_string()).assert_exit_code(0).stdout, "");
    }

    assert_output_contains(run_hook(&project, "{").assert_exit_code(2), "not the JSON of a hook");
    assert_eq!(get_block_reason(&empty_project, false), "");
    assert!(!empty_project.file_path(".sentinel").exists());
}

#[test]
fn install_preserves_settings_and_uninstall_restores_them() {
    let original_settings =
        "\u{feff}{\r\n\t\"hooks\": {\"Stop\": [{\"hooks\": [{\"command\": \"say\"}]}]},\r\n\t\"cost\": 1.50\r\n}";
    let project = TestProject::with_files(&[("shared.json", original_settings)]);

    assert_command(&project, "hook install", 0, "Created");
    assert_command(&project, "hook uninstall", 0, "Removed");
    assert!(!project.file_path(".claude").exists());

    project.run_shell("mkdir .claude && ln -s ../shared.json .claude/settings.json");
    assert_command(&project, "hook install", 0, "Updated");
    assert_command(&project, "hook install", 0, "needed no change");

    let settings: Value =
        serde_json::from_str(project.read_file("shared.json").strip_prefix('\u{feff}').unwrap()).unwrap();
    let command = settings["hooks"]["Stop"][1]["hooks"][0]["command"].as_str().unwrap();
    assert!(command.ends_with("sentinel hook"), "{command}");
    assert_command(&project, "hook uninstall", 0, "Updated");
    assert_eq!(project.read_file("shared.json"), original_settings);

    for invalid_settings in ["{\"a\": 1,}", "[]", "{\"hooks\": {\"Stop\": {}}}"] {
        project.write_file(SETTINGS_PATH, invalid_settings);
        assert_command(&project, "hook install", 1, "was left as it is");
        assert_eq!(project.read_file(SETTINGS_PATH), invalid_settings);
    }
}

#[test]
fn init_sets_up_project_idempotently_and_only_on_request() {
    let project = TestProject::with_files(&[("CLAUDE.md", "Be kind.")]);

    assert_command(&project, "init --rules --skills --hook", 0, "Updated CLAUDE.md");
    let rules = project.read_file("CLAUDE.md");
    assert!(rules.starts_with("Be kind.\n\n<!-- sentinel:begin -->\n"));
    assert!(project.file_path(SETTINGS_PATH).exists());
    assert!(project.file_path(".sentinel/log.jsonl").exists());
    assert!(!project.home.file_path("sentinel.toml").exists());
    assert!(project.read_file(".claude/skills/sentinel-route/SKILL.md").starts_with("---\nname: sentinel-route\n"));

    project.write_file("CLAUDE.md", rules.replace("Proving work", "Old words") + "More.\n");
    project.write_file(".claude/skills/sentinel-work/SKILL.md", "Mine");
    assert_command(&project, "init --rules --skills", 0, "[WARN] .claude/skills/sentinel-work/SKILL.md differs");
    assert_eq!(project.read_file("CLAUDE.md"), rules + "More.\n");
    assert_command(&project, "init --rules AGENTS.md", 0, "Created AGENTS.md");

    project.write_file("AGENTS.md", "<!-- sentinel:begin -->\nMine");
    assert_command(&project, "init --rules", 1, "AGENTS.md was left as it is");

    let other_project = TestProject::with_files(&[]);
    assert_command(&other_project, "init", 0, "Edit the policy");
    assert!(!other_project.file_path(".sentinel").exists());
    assert_command(&other_project, "init --here", 0, "Created .sentinel");
}
