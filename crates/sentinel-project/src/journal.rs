//! A git-ignored copy of the records appended since the last branch checkout.
//!
//! `git stash`, `git checkout .` and `git reset` roll back a committed log, which would erase a failed check or an
//! iteration of `sentinel outcome`. The lost records are restored from this journal. Each branch has its own log, so a
//! checkout resets the journal.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    time::SystemTime,
};

use serde::de::IgnoredAny;

use crate::{
    Project,
    hash_chain::{ProjectLogLine, verify_line_id},
    workspace::{StatFingerprint, find_git_directory},
};

pub(crate) const JOURNAL_PATH: &str = "cache/journal.jsonl";

/// Returns the journal's first line, which identifies the current checkout. Git rewrites `HEAD` on checkout, but not
/// on commit, stash or reset.
fn build_header(project: &Project) -> String {
    let head = find_git_directory(&project.root).and_then(|git| rustix::fs::stat(git.join("HEAD")).ok());
    format!("{:016x}\n", head.map_or(0, |head| StatFingerprint::from_stat(&head, SystemTime::now()).hash))
}

/// Appends `line` to the journal, truncating the journal first if it belongs to another checkout.
pub(crate) fn append_line(project: &Project, line: &str) -> io::Result<()> {
    let mut file = File::options().read(true).append(true).create(true).open(project.state_path(JOURNAL_PATH))?;
    let header = build_header(project);
    let mut stored_header = vec![0; header.len()];
    if file.read_exact_at(&mut stored_header, 0).is_err() || stored_header != header.as_bytes() {
        file.set_len(0)?;
        file.write_all(header.as_bytes())?;
    }
    file.write_all(line.as_bytes())
}

/// Returns the journal lines that are missing from a log with the record IDs `ids`, and whose parents are present.
pub(crate) fn find_missing_lines(project: &Project, mut ids: HashSet<String>) -> Vec<u8> {
    let journal = fs::read(project.state_path(JOURNAL_PATH)).unwrap_or_default();
    let mut missing_lines = Vec::new();
    let records = journal.strip_prefix(build_header(project).as_bytes()).unwrap_or_default();
    for text in records.split(|byte| *byte == b'\n') {
        let Some(id) = verify_line_id(text).filter(|id| !ids.contains(*id)) else { continue };
        let line = serde_json::from_slice::<ProjectLogLine<IgnoredAny>>(text);
        if line.is_ok_and(|line| line.parent_ids.iter().all(|parent_id| ids.contains(&**parent_id))) {
            ids.insert(id.to_owned());
            missing_lines.extend([text, b"\n"].concat());
        }
    }
    missing_lines
}
