//! Tests of listing, verifying and undoing batches.

use std::os::unix::fs::MetadataExt;

use super::*;

/// Applies `batch` with `--allow-risky`, asserts that it succeeds, and returns its ID.
fn apply_and_get_id(project: &TestProject, batch: String) -> String {
    apply_batch(project, batch, &["--json", "--allow-risky"]).assert_exit_code(0).parse_json()["id"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn undo_restores_content_and_permissions() {
    let project = TestProject::with_files(&[("run", "old")]);
    project.write_file("binary", b"\xff\0");
    project.run_shell("chmod 751 run; chmod 400 binary; mkdir empty");
    let before = snapshot_files(&project);
    let get_mode = |name| fs::metadata(project.file_path(name)).unwrap().mode() & 0o7777;
    apply_and_get_id(
        &project,
        format_action("MODIFY", "run", "new")
            + &format_action("DELETE", "binary", "")
            + &format_create_action("empty/a/b/c"),
    );
    let after = snapshot_files(&project);

    assert_eq!(get_mode("run"), 0o751);
    let stdout = project.run(&["swd", "undo"]).assert_exit_code(1).stdout;
    assert!(stdout.contains("+old"));
    assert!(snapshot_files(&project) == after);
    project.run(&["swd", "undo", "latest", "--yes"]).assert_exit_code(0);
    assert_eq!(snapshot_files(&project), before);
    assert_eq!(get_mode("run"), 0o751);
    assert_eq!(get_mode("binary"), 0o400);
    assert!(project.read_file("MEMORY.md").contains("undo of"));

    let listing = project.run_json(&["swd", "list"]);
    let [undo_id, first_id] = [0, 1].map(|index| listing["batches"][index]["batch"].as_str().unwrap());
    assert!(project.run(&["swd", "undo", first_id, "--yes"]).assert_exit_code(1).stdout.contains("already undone"));
    project.run(&["swd", "undo", &undo_id[..8], "--yes"]).assert_exit_code(0);
    assert_eq!(snapshot_files(&project), after);
    assert!(project.run_json(&["swd", "show", first_id])["undone_by"].is_null());
}

#[test]
fn undoes_any_batch_unless_its_files_changed() {
    let project = TestProject::with_files(&[]);
    let first_id = apply_and_get_id(&project, format_create_action("a") + &format_create_action("b"));
    let [second_id, _] = [format_action("MODIFY", "a", "newer"), format_create_action("c")]
        .map(|batch| apply_and_get_id(&project, batch));

    let assert_undo_rejected = |expected_error: &str| {
        let before = snapshot_files(&project);
        let message = project.run(&["swd", "undo", &first_id, "--yes"]).assert_exit_code(1).stdout;
        assert!(message.contains(expected_error), "{message}");
        assert!(snapshot_files(&project) == before, "{message}");
    };
    assert_undo_rejected(&format!("a: batch {second_id} has changed it since"));
    project.run(&["swd", "undo", &second_id, "--yes"]).assert_exit_code(0);
    project.run(&["swd", "verify", &first_id]).assert_exit_code(0);

    project.write_file("b", "by hand");
    assert_undo_rejected("b: it has been changed");
    assert_eq!(
        project.run(&["swd", "verify", &first_id, "--json"]).assert_exit_code(4).parse_json()["files"][1]["status"],
        "drifted"
    );

    project.write_file("b", "new\n");
    project.run(&["swd", "undo", &first_id, "--yes"]).assert_exit_code(0);
    assert!(snapshot_files(&project).keys().eq(["c"]));
}

#[test]
fn rejects_undo_with_corrupt_or_missing_records() {
    let project = TestProject::with_files(&[("a", "former")]);
    let id = apply_and_get_id(&project, format_action("MODIFY", "a", "new").replace("why", "a|b `<i>"));

    assert!(project.run(&["swd", "show", "--markdown"]).assert_exit_code(0).stdout.contains("| `a∣b '<i>` |"));
    project.run_shell(&format!("LC_ALL=C sed -i s/former/forged/ .sentinel/undo/{id}"));
    assert!(project.run(&["swd", "undo", "--yes"]).assert_exit_code(1).stderr.contains("damaged"));

    project.run_shell("rm -r .sentinel/undo");
    let stdout = project.run(&["swd", "undo", "--yes"]).assert_exit_code(1).stdout;
    assert!(stdout.contains("only where the batch was applied"));

    project.run_shell("sed -i s/MODIFY/CREATE/ .sentinel/log.jsonl");
    project.run(&["swd", "verify"]).assert_exit_code(4);
    assert_rejected(&project, format_create_action("b"), &[], 4, "has been changed");
    assert_eq!(project.read_file("a"), "new");
}

#[test]
fn prunes_only_oldest_journals() {
    let project = TestProject::with_files(&[]);
    let get_journal_path = |name: &str| project.file_path(&format!(".sentinel/undo/{name}"));
    let first_id = apply_and_get_id(&project, format_create_action("a"));
    // With these 199 journals and two real ones, the total is one over the limit. A `.old` backup is never pruned.
    let mut old_names: Vec<_> = (0..199).map(|number| format!("{number:012x}")).collect();
    old_names.insert(0, format!("{first_id}-0.old"));

    for (seconds, name) in (1..).zip(&old_names) {
        let modified_time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(seconds);
        fs::File::create(get_journal_path(name)).unwrap().set_modified(modified_time).unwrap();
    }

    apply_and_get_id(&project, format_create_action("b"));
    assert_eq!(old_names.iter().filter(|name| !get_journal_path(name).exists()).collect::<Vec<_>>(), ["000000000000"]);
    project.run(&["swd", "undo", &first_id, "--yes"]).assert_exit_code(0);
}
