//! Tests that send SIGKILL during a batch, an undo and a recovery.

use std::{collections::HashSet, path::PathBuf, process::Stdio};

use super::*;

const FILE_COUNT: usize = 200;
const ALLOW_RISKY: &[&str] = &["--allow-risky"];
const PENDING_JOURNAL: &str = ".sentinel/undo/pending";

/// Returns the path of file `index`. The batch creates, modifies or deletes it if `index % 3` is 0, 1 or 2.
fn format_file_name(index: usize) -> String {
    if index.is_multiple_of(3) { format!("new/{}/{index}", index / 30) } else { format!("old/{index}") }
}

fn create_project_and_batch() -> (TestProject, String) {
    let project = TestProject::with_files(&[]);
    for index in (0..FILE_COUNT).filter(|index| !index.is_multiple_of(3)) {
        project.write_file(&format_file_name(index), "old");
    }
    let format_indexed_action = |index: usize| {
        let (operation, content) = [("CREATE", "new"), ("MODIFY", "new"), ("DELETE", "")][index % 3];
        format_action(operation, &format_file_name(index), content)
    };
    (project, (0..FILE_COUNT).map(format_indexed_action).collect())
}

/// Spawns `command` and kills it as soon as the content of `path` changes, unless it has already exited.
fn kill_on_change(mut command: Command, path: PathBuf) {
    let before = fs::read(&path).ok();
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while fs::read(&path).ok() == before && child.try_wait().unwrap().is_none() {}
    child.kill().unwrap();
    child.wait().unwrap();
}

/// Returns a project whose batch was killed between its second and last file, and its files before the batch.
fn create_crashed_project() -> (TestProject, BTreeMap<String, Option<Vec<u8>>>) {
    for _ in 0..20 {
        let (project, batch) = create_project_and_batch();
        let before = snapshot_files(&project);
        kill_on_change(build_apply_command(&project, batch, ALLOW_RISKY), project.file_path(&format_file_name(1)));
        if project.read_file(&format_file_name(FILE_COUNT - 1)) == "old" {
            return (project, before);
        }
    }
    panic!("the batch finished before the kill in every attempt");
}

/// The number of kills that left only some of the files changed, by the operation that was killed.
#[derive(Debug, Default)]
struct PartialStateCounts {
    apply: usize,
    recovery: usize,
    undo: usize,
}

/// Returns the number of distinct batches that have a complete row in `MEMORY.md`.
fn count_recorded_batches(project: &TestProject) -> usize {
    // A row truncated by the kill stays in the file, and recovery appends a complete copy.
    let memory = fs::read_to_string(project.file_path("MEMORY.md")).unwrap_or_default();
    let ids = memory.split("verified, batch ").skip(1).filter_map(|rest| Some(rest.split_once(" |")?.0));
    ids.collect::<HashSet<_>>().len()
}

#[test]
fn batch_is_atomic_at_every_kill_point() {
    let (reference_project, batch) = create_project_and_batch();
    let original_files = snapshot_files(&reference_project);
    apply_batch(&reference_project, &batch, ALLOW_RISKY).assert_exit_code(0);
    let edited_files = snapshot_files(&reference_project);

    let state_files = [PENDING_JOURNAL, "MEMORY.md", ".sentinel/log.jsonl"].map(String::from);
    let trigger_paths = (0..FILE_COUNT).step_by(23).chain([FILE_COUNT - 1]).map(format_file_name).chain(state_files);
    let recovery_commands = [&["status"][..], &["scan"], &["memory", "get"], &["verify", "log"]];
    let mut partial_counts = PartialStateCounts::default();

    for (round, trigger_path) in trigger_paths.enumerate() {
        let (project, _) = create_project_and_batch();
        let is_partial = || ![&original_files, &edited_files].contains(&&snapshot_files(&project));
        // Returns whether the batch is applied after recovery. An undo is listed as a second batch.
        let recover_and_assert_atomic = |recovery_args: &[&str]| {
            project.run(recovery_args);
            let current_files = snapshot_files(&project);
            let listing = project.run_json(&["swd", "list"]);
            let is_applied = listing["total"].as_u64().unwrap() % 2 == 1;
            let expected_files = if is_applied { &edited_files } else { &original_files };
            assert!(&current_files == expected_files, "killed at {trigger_path}, then {recovery_args:?}");
            assert_eq!(listing["total"], count_recorded_batches(&project), "killed at {trigger_path}");
            is_applied
        };

        kill_on_change(build_apply_command(&project, &batch, ALLOW_RISKY), project.file_path(&trigger_path));
        partial_counts.apply += usize::from(is_partial());
        if round % 2 == 1 {
            kill_on_change(project.build_command(&["status"]), project.file_path(&format_file_name(round * 10)));
            partial_counts.recovery += usize::from(is_partial());
        }
        if !recover_and_assert_atomic(recovery_commands[round % recovery_commands.len()]) {
            apply_batch(&project, &batch, ALLOW_RISKY).assert_exit_code(0);
        }

        kill_on_change(project.build_command(&["swd", "undo", "--yes"]), project.file_path(&trigger_path));
        partial_counts.undo += usize::from(is_partial());
        recover_and_assert_atomic(&["plan", "list"]);
    }

    // The test is meaningful only if it interrupted each operation at least once.
    println!("{partial_counts:?}");
    let PartialStateCounts { apply, recovery, undo } = partial_counts;
    assert!(![apply, recovery, undo].contains(&0), "{partial_counts:?}");
}

#[test]
fn recovers_crashed_batch_before_applying_next() {
    let (project, mut expected) = create_crashed_project();

    let message = apply_batch(&project, format_create_action("next"), &[]).assert_exit_code(0).stderr;
    expected.insert("next".into(), Some("new\n".into()));
    assert!(message.contains("rolled back"), "{message}");
    assert!(snapshot_files(&project) == expected, "{message}");
}

#[test]
fn recovery_keeps_later_edits_and_saves_original_content() {
    let (project, mut expected) = create_crashed_project();
    project.write_file(&format_file_name(1), "by hand");

    let message = project.run(&["swd", "list"]).assert_exit_code(0).stderr;
    expected.insert(format_file_name(1), Some("by hand".into()));
    assert!(snapshot_files(&project) == expected);
    assert_eq!(project.read_file(message.trim().rsplit(' ').next().unwrap()), "old");
}

#[test]
fn rejects_journal_tracked_by_git() {
    let (project, _) = create_crashed_project();
    project.run_shell(&format!("git init -q && git add -f {PENDING_JOURNAL}"));
    let before = snapshot_files(&project);

    let stderr = project.run(&["status"]).assert_exit_code(1).stderr;
    assert!(stderr.contains("not written by sentinel"));
    assert!(snapshot_files(&project) == before);
}

#[test]
fn crash_during_memory_append_causes_no_false_drift() {
    // `written_index` selects how much of the row was written before the crash: none, part or all.
    for (written_index, text) in [(0, "two"), (1, "three"), (2, "three")] {
        let project = TestProject::with_files(&[("a", "one"), ("b", "one")]);
        let modify_both = |text| format_action("MODIFY", "a", text) + &format_action("MODIFY", "b", text);

        apply_batch(&project, modify_both("two"), &[]).assert_exit_code(0);
        let log = project.read_file(".sentinel/log.jsonl");
        let previous_length = project.read_file("MEMORY.md").len();
        let id =
            apply_batch(&project, modify_both("three"), &["--json"]).assert_exit_code(0).parse_json()["id"].clone();
        let memory = project.read_file("MEMORY.md");
        let written_length = [previous_length, memory.rfind("sha256=").unwrap() + 20, memory.len()][written_index];
        project.write_file("MEMORY.md", &memory[..written_length]);
        project.write_file(".sentinel/log.jsonl", log);
        project.run_shell(&format!("rm -r .sentinel/cache; mv .sentinel/undo/{id} {PENDING_JOURNAL}"));
        project.run(&["verify"]).assert_exit_code(0);
        assert_eq!([project.read_file("a"), project.read_file("b")], [text; 2]);
        project.run(&["swd", "verify"]).assert_exit_code(0);
    }
}

#[test]
fn rejects_journal_extracted_from_archive() {
    let (project, _) = create_crashed_project();
    let extracted_project = TestProject::with_files(&[]);
    project.run_shell(&format!("tar cf - . | tar xf - -C {}", extracted_project.root().display()));
    let before = snapshot_files(&extracted_project);

    let stderr = extracted_project.run(&["status"]).assert_exit_code(1).stderr;
    assert!(stderr.contains("in this copy"));
    assert!(snapshot_files(&extracted_project) == before);
    fs::remove_file(extracted_project.file_path(PENDING_JOURNAL)).unwrap();
    extracted_project.run(&["status"]).assert_exit_code(0);
}
