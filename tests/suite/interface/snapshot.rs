//! Compares a set of lines with a checked-in snapshot file.

use std::{collections::BTreeSet, env, fs};

use similar::TextDiff;

use super::resolve_path;

/// Asserts that `snapshots/<name>.txt` holds exactly `lines`. With `UPDATE_SNAPSHOTS=1`, writes the file instead.
#[track_caller]
pub(crate) fn assert_snapshot(name: &str, lines: &BTreeSet<String>) {
    assert!(!lines.is_empty(), "nothing was recorded for snapshot {name}");
    let path = resolve_path(&format!("snapshots/{name}.txt"));
    let actual = lines.iter().fold(String::new(), |text, line| text + line + "\n");
    let expected = fs::read_to_string(&path).unwrap_or_default();
    if actual == expected {
        return;
    }
    if is_updating() {
        fs::write(&path, actual).unwrap();
        return;
    }
    panic!(
        "the public interface differs from {}:\n{}\nIf the change is intended, rerun with UPDATE_SNAPSHOTS=1.",
        path.display(),
        TextDiff::from_lines(&expected, &actual).unified_diff().context_radius(0).header("expected", "actual"),
    );
}

/// Returns whether this run rewrites the snapshot files.
pub(crate) fn is_updating() -> bool {
    env::var("UPDATE_SNAPSHOTS").is_ok_and(|value| value == "1")
}
