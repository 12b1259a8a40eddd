//! Tests of designs, research records and lineage, which links a record to the records that it derives from.

use std::{io::Read, process::Stdio};

use serde_json::json;

use super::*;

const APPROVE_COMMAND: &str = "design approve --note fine";

fn format_alternative_command(interface: &str) -> String {
    let tradeoff_flags = "--call-sites a --locality b --migration-cost c --deletion-cost d --reversal-evidence e";
    format!("design alternative Way --interface '{interface}' {tradeoff_flags}")
}

#[test]
fn approval_requires_user_confirmation_and_selected_distinct_alternative() {
    let project = TestProject::with_files(&[]);

    run_ok(&project, "design create Export --problem 'too slow'");
    run_ok(&project, &format_alternative_command("write(rows)"));
    assert_rejected_with(&project, "single alternative", || run_with_token(&project, APPROVE_COMMAND, ADMIN_TOKEN));
    assert_rejected(&project, &format_alternative_command("Write( rows )."), "A1 has the same interface");
    run_ok(&project, &format_alternative_command("stream()"));
    assert_rejected(&project, APPROVE_COMMAND, "no alternative is selected");
    run_ok(&project, &(format_alternative_command("pages()") + " --select"));
    assert_rejected(&project, APPROVE_COMMAND, "confirm it on a terminal");
    assert_rejected_with(&project, "inside `sentinel run`", || run_inside_sentinel_run(&project, APPROVE_COMMAND));

    let prompt = run_on_terminal(&project, &format!("{APPROVE_COMMAND} --select A2"), "y\n").assert_exit_code(0).stderr;
    assert!(prompt.contains("Chosen: A2 Way (stream())"), "{prompt}");

    let output = run_ok(&project, "design show");
    assert!(output.contains("(approved)"), "{output}");
    assert!(output.contains("A2 (selected)"), "{output}");
    assert_rejected(&project, &(format_alternative_command("other()") + " --select"), "can no longer change");
    assert_eq!(run_json(&project, "design list")[0]["approval"], "fine");
}

#[test]
fn rejects_approval_if_design_changes_during_prompt() {
    let project = TestProject::with_files(&[]);
    let mut terminal = TestPseudoTerminal::open();

    run_ok(&project, "design create Export --problem 'too slow'");
    let mut child = project
        .build_command(&split_args(APPROVE_COMMAND))
        .stdin(terminal.slave())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stderr = child.stderr.take().unwrap();
    let mut output = String::new();
    // The first byte of the prompt shows that the command has loaded the design.
    stderr.read_exact(&mut [0]).unwrap();
    run_ok(&project, &(format_alternative_command("unseen()") + " --select"));

    terminal.master.write_all(b"y\n").unwrap();
    stderr.read_to_string(&mut output).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert!(output.contains("changed while you were being asked"), "{output}");
}

#[test]
fn git_merge_does_not_transfer_approval_to_design_with_same_name() {
    let project = TestProject::with_git_repository(&[]);

    run_ok(&project, "memory set started yes");
    project.run_shell("git add -A && git commit -qm log && git checkout -qb side");
    run_ok(&project, "design create Export --problem harmless");
    run_with_token(&project, APPROVE_COMMAND, ADMIN_TOKEN).assert_exit_code(0);

    project.run_shell("git commit -qam side && git checkout -q main");
    run_ok(&project, "design create Export --problem drastic");

    project.run_shell("git commit -qam main && git merge -q side -m merge");
    let design = run_json(&project, "design show");
    assert_eq!(json!([design["problem"], design["approval"]]), json!(["drastic", null]));
}

#[test]
fn research_claims_require_sources_and_are_not_proof() {
    let project = TestProject::with_files(&[]);

    run_ok(&project, "research start 'Which parser?'");
    assert_rejected(&project, "research conclude csv", "conclusion requires a claim");
    assert_rejected(&project, "research claim fast", "has to name its sources");
    assert_rejected(&project, "research claim fast --source S1", "no source \"S1\"");
    run_ok(&project, "research source Manual --url https://ann:hunter2@docs.test/csv --credibility high");
    run_ok(&project, "research source Figures");
    run_ok(&project, "research claim fast --source S2,S1 --evidence '9 MB/s'");
    run_ok(&project, "research question 'and on Windows?'");

    let research = run_json(&project, "research conclude csv");
    assert_eq!(research["claims"][0]["sources"], json!(["S1", "S2"]));
    assert_eq!(research["is_proof"], json!(false));
    assert_rejected(&project, "research source Late", "is concluded");
    assert!(
        run_ok(&project, "research show")
            .ends_with("Conclusion: csv\nResearch is informational, and never counts as proof.\n")
    );
    assert!(!project.read_file(".sentinel/log.jsonl").contains("hunter2"));
}

#[test]
fn parent_change_marks_lineage_stale_without_blocking() {
    let project = TestProject::with_files(&[]);

    let get_status = |child: &str| run_json(&project, &format!("lineage status {child}"))["status"].clone();
    run_ok(&project, "research start Parsers");
    assert_rejected(
        &project,
        "design create Export --problem slow --parent research:gone",
        "no research named \"gone\"",
    );
    run_ok(&project, "design create Export --problem slow --parent research:parsers");
    run_ok(&project, "map create Release");
    assert_eq!([get_status("design export"), get_status("map release")], ["current", "none"]);
    run_ok(&project, "lineage attach map release --parent design:export");
    assert_rejected(&project, "lineage attach research parsers --parent map:release", "derive from itself");
    assert_rejected(&project, "lineage attach plan gone --parent map:release", "no plan named");

    run_ok(&project, "research source Manual");
    assert!(run_ok(&project, "lineage status design export").starts_with("[WARN] design:export is stale"));
    run_ok(&project, "lineage attach design export --parent research:parsers");
    assert_eq!([get_status("design export"), get_status("map release")], ["current", "current"]);
    run_ok(&project, &format_alternative_command("stream()"));
    assert_eq!(get_status("map release"), "stale");
    run_ok(&project, "map promote");
}
