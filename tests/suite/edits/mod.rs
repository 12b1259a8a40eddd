//! Tests of `sentinel swd`, which applies batches of file edits, and `sentinel artifact`.

mod apply;
mod artifacts;
mod checks;
mod crashes;
mod restrictions;
mod undo;

use std::{collections::BTreeMap, fs, path::Path, process::Command};

use crate::support::{binary::CommandOutput, project::TestProject};

fn format_action(operation: &str, path: &str, content: &str) -> String {
    format!("[FILE_ACTION: {path}]\nOPERATION: {operation}\nDESCRIPTION: why\nCONTENT:\n{content}\n[/FILE_ACTION]\n")
}

fn format_create_action(path: &str) -> String {
    format_action("CREATE", path, "new\n")
}

/// Builds a `swd apply` command that reads `batch` from `batch.txt` in sentinel's home directory, outside the project.
fn build_apply_command(project: &TestProject, batch: impl AsRef<[u8]>, flags: &[&str]) -> Command {
    let batch_path = project.home.file_path("batch.txt");
    fs::write(&batch_path, batch).unwrap();
    let mut command = project.build_command(&[&["swd", "apply", "--stdin"], flags].concat());
    command.stdin(fs::File::open(batch_path).unwrap());
    command
}

fn apply_batch(project: &TestProject, batch: impl AsRef<[u8]>, flags: &[&str]) -> CommandOutput {
    CommandOutput::capture(&mut build_apply_command(project, batch, flags))
}

/// Asserts that a dry run and a real run both exit with `exit_code`, print `expected_error` and change no file.
#[track_caller]
fn assert_rejected(
    project: &TestProject,
    batch: impl AsRef<[u8]>,
    flags: &[&str],
    exit_code: i32,
    expected_error: &str,
) {
    let before = snapshot_files(project);
    for mode in [&["--dry-run"][..], &[]] {
        let CommandOutput { stdout, stderr, .. } =
            apply_batch(project, &batch, &[flags, mode].concat()).assert_exit_code(exit_code);
        assert!(
            stdout.contains(expected_error) || stderr.contains(expected_error),
            "{expected_error}: {stdout}{stderr}"
        );
        assert_eq!(snapshot_files(project), before);
    }
}

/// Maps each path in `project`, except git's and sentinel's state, to its content (`None` unless a regular file).
fn snapshot_files(project: &TestProject) -> BTreeMap<String, Option<Vec<u8>>> {
    let mut contents = BTreeMap::new();
    let mut pending_directories = vec![project.root().to_owned()];
    while let Some(directory) = pending_directories.pop() {
        for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
            let path = entry.path();
            let file_type = entry.file_type().unwrap();
            let name = path.strip_prefix(project.root()).unwrap();
            if ![".git", ".sentinel", "MEMORY.md"].map(Path::new).contains(&name) {
                contents
                    .insert(name.to_str().unwrap().to_owned(), file_type.is_file().then(|| fs::read(&path).unwrap()));
                if file_type.is_dir() {
                    pending_directories.push(path);
                }
            }
        }
    }
    contents
}
