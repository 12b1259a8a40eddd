//! Tests of `sentinel map`: tickets, their resolution, and promotion to a plan.
//!
//! A map tracks open questions as tickets. `fog` is a question that is too vague for a ticket. A `grilling` ticket is a
//! question that only the user may resolve, and `--mode afk` marks a ticket that needs no user.

use serde_json::json;

use super::*;

fn create_project() -> TestProject {
    let project = TestProject::with_git_repository(&[("state.txt", "good\n")]);
    run_ok(&project, "map create 'CSV export'");
    project
}

fn create_project_with_ticket() -> TestProject {
    let project = create_project();
    run_ok(&project, &format!("map ticket 'Is it fast?' --type task --verify '{CHECK_COMMAND}'"));
    project
}

#[test]
fn promotes_resolved_map_to_plan_with_decisions() {
    let project = TestProject::with_files(&[("state.txt", "good\n")]);

    assert_rejected(&project, "map fog early", "there is no map yet");
    run_ok(&project, "map create 'CSV export' --fog encodings --fog Excel");
    run_ok(&project, "map ticket Encoding --type research --from-fog F1");
    run_ok(&project, &format!("map ticket Speed --type task --blocked-by T1 --verify '{CHECK_COMMAND}'"));
    assert_rejected(&project, "map ticket Again --type task --from-fog F1", "F1 has already become T1");
    assert_rejected(&project, "map ticket Later --type task --blocked-by T9", "no ticket \"T9\"");
    assert_rejected(&project, "map claim T2", "T2 waits for T1");
    assert_rejected(&project, "map resolve T1 --answer UTF-8", "T1 is not claimed");
    assert_rejected(&project, "map promote", "still open: T1, T2, F2");

    run_ok(&project, "map claim T1");
    run_ok(&project, "map resolve T1 --answer 'UTF-8, as all readers take it' --gist UTF-8 --scope-out Latin-1");
    run_ok(&project, "map claim t2");

    let check_run = run_json(&project, "map verify T2");
    assert_eq!(
        run_json(&project, "map resolve T2 --answer enough")["tickets"][1]["resolution"]["evidence_id"],
        check_run["id"]
    );
    assert_rejected(&project, "map promote", "still open: F2");
    run_ok(&project, "map scope-out Excel --reason 'no demand' --from-fog F2");
    assert_rejected(&project, r#"map promote --steps '[{"title":"a","verify":"b"}]'"#, "did you mean `verify_command`");

    let plan = run_json(&project, r#"map promote --steps '[{"title":"Write it"}]'"#);
    let notes = [
        "Decided: Encoding: UTF-8",
        "Decided: Speed: enough",
        "Out of scope: Latin-1: ruled out by \"Encoding\"",
        "Out of scope: Excel: no demand",
    ];
    assert_eq!(plan, json!({ "plan": "csv-export", "steps": 1, "notes": notes }));
    assert_rejected(&project, "map promote", "became the plan csv-export");
    assert_eq!(run_json(&project, "lineage status plan csv-export")["status"], "current");
    run_ok(&project, "map fog 'and JSON?'");
    assert_eq!(run_json(&project, "lineage status plan csv-export")["status"], "stale");
}

#[test]
fn human_input_requires_terminal_or_admin_token() {
    let project = create_project();

    for title in ["Name", "Colour"] {
        run_ok(&project, &format!("map ticket {title} --type grilling"));
    }

    assert_rejected(&project, "map ticket Dodge --type prototype --mode afk", "only a task may choose");
    run_ok(&project, "map claim T1");

    let resolve_command = "map resolve T1 --answer export --human-input 'call it export'";
    assert_rejected(&project, "map resolve T1 --answer export", "for a person to decide");
    assert_rejected(&project, "map resolve T1 --answer skip --out-of-scope", "for a person to decide");
    assert_rejected(&project, resolve_command, "confirm it on a terminal");
    assert_rejected_with(&project, "not this home's admin token", || {
        run_with_token(&project, resolve_command, "guess")
    });
    assert_rejected_with(&project, "not confirmed", || run_on_terminal(&project, resolve_command, "n\n"));
    assert_rejected_with(&project, "cannot be given inside `sentinel run`", || {
        run_inside_sentinel_run(&project, resolve_command)
    });

    let prompt = run_on_terminal(&project, resolve_command, "y\n").assert_exit_code(0).stderr;
    assert!(prompt.contains("Answer: export\nYour words: call it export"), "{prompt}");
    run_ok(&project, "map claim T2");
    run_with_token(&project, "map resolve T2 --answer blue --human-input blue", ADMIN_TOKEN).assert_exit_code(0);
    assert!(run_ok(&project, "map show").contains("a person confirmed: call it export"));
}

#[test]
fn resolution_requires_pass_on_current_files_since_claim() {
    let project = create_project_with_ticket();
    let resolve_command = "map resolve T1 --answer yes";

    assert_rejected(&project, "map ticket Easy --type task --verify true", "cannot fail");
    assert_rejected(&project, "map ticket Leaky --type task --verify 'DB_PASSWORD=hunter2 make'", "holds a secret");
    assert_rejected(&project, "map verify T1", "T1 is not claimed");
    project.run(&["verify", "run", CHECK_COMMAND]).assert_exit_code(0);
    run_ok(&project, "map claim T1");
    assert_rejected(&project, resolve_command, "has not been run");

    run_ok(&project, "map verify T1");
    project.write_file("state.txt", "bad\n");
    assert_rejected(&project, resolve_command, "files have changed since the check passed");
    project.run(&split_args("map verify T1")).assert_exit_code(2);

    project.write_file("state.txt", "good\n");
    assert_rejected(&project, resolve_command, "the check failed");

    run_ok(&project, "map verify T1");
    run_ok(&project, "map claim T1");
    run_ok(&project, resolve_command);
    assert_rejected(&project, resolve_command, "already resolved");
}

#[test]
fn only_user_may_mark_unverified_ticket_out_of_scope() {
    let project = create_project_with_ticket();

    run_ok(&project, "map claim T1");
    assert_rejected(&project, "map resolve T1 --answer no --out-of-scope", "for a person to decide");
    assert_rejected_with(&project, "not proven", || {
        run_with_token(&project, "map resolve T1 --answer yes --human-input yes", ADMIN_TOKEN)
    });
    run_with_token(&project, "map resolve T1 --answer no --out-of-scope --human-input 'drop it'", ADMIN_TOKEN)
        .assert_exit_code(0);
    assert_eq!(run_json(&project, "map promote")["notes"], json!(["Out of scope: Is it fast?: no"]));
}

#[test]
fn tampered_log_blocks_resolution() {
    let project = create_project_with_ticket();
    project.write_file("state.txt", "bad\n");

    run_ok(&project, "map claim T1");
    project.run(&split_args("map verify T1")).assert_exit_code(2);

    let log = project.read_file(".sentinel/log.jsonl");
    project.write_file(".sentinel/log.jsonl", log.replace("\"exit_code\":1", "\"exit_code\":0"));
    project.run(&split_args("map resolve T1 --answer yes")).assert_exit_code(4);
}

#[test]
fn exactly_one_concurrent_claim_succeeds() {
    let project = &create_project_with_ticket();
    let successful_claimants: Vec<_> = std::thread::scope(|scope| {
        let spawn_claim = |claimant| {
            scope.spawn(move || {
                let output = project.run(&["map", "claim", "T1", "--by", claimant]);
                (output.exit_code == Some(0)).then_some(claimant)
            })
        };
        ["a", "b", "c", "d", "e", "f"]
            .map(spawn_claim)
            .into_iter()
            .filter_map(|thread| thread.join().unwrap())
            .collect()
    });

    assert_eq!(json!(successful_claimants), json!([run_json(project, "map show")["tickets"][0]["claimed_by"]]));
    run_ok(project, "map release T1");
    run_ok(project, "map claim T1 --by g");
}

#[test]
fn git_merge_keeps_resolution_with_its_ticket() {
    let project = create_project();
    project.run_shell("git add -A && git commit -qm map && git checkout -qb side");

    for command_line in ["map ticket Theirs --type task", "map claim T1", "map resolve T1 --answer done"] {
        run_ok(&project, command_line);
    }

    project.run_shell("git commit -qam side && git checkout -q main");
    run_ok(&project, "map ticket Ours --type grilling");

    project.run_shell("git commit -qam main && git merge -q side -m merge");
    let map = run_json(&project, "map show");
    let tickets =
        map["tickets"].as_array().unwrap().iter().map(|ticket| json!([ticket["id"], ticket["title"], ticket["state"]]));
    assert_eq!(tickets.collect::<Vec<_>>(), [json!(["T1", "Ours", "ready"]), json!(["T2", "Theirs", "resolved"])]);
}

#[test]
fn newest_map_is_active_unless_another_is_named() {
    let project = create_project();

    assert_eq!(run_json(&project, "map create 'CSV export'")["name"], "csv-export-2");
    assert_rejected(&project, "map create Other --name 'CSV Export'", "already a map named csv-export");
    assert_eq!(run_json(&project, "map fog old --map csv-export")["name"], "csv-export");
    assert_eq!(run_json(&project, "map fog 'new\n[OK] \x1b[2J'")["name"], "csv-export-2");
    assert!(run_ok(&project, "map show").contains(r"F1 new\n[OK] \u{1b}[2J: fog"));
    assert_eq!(run_json(&project, "map list").as_array().unwrap().len(), 2);

    let log = sentinel_project::Project { root: project.root().into() }.read_log().unwrap();
    assert_eq!(sentinel_project::records::map::find_active_map(&log).unwrap().unwrap().name, "csv-export-2");
}
