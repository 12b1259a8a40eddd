//! Defines where snapshots and work receipts are stored when no path is given.

use std::{fs, path::PathBuf};

use jiff::Timestamp;
use sentinel_project::Project;

const SNAPSHOT_FILE_NAME: &str = "snapshot.local.json";
const RECEIPT_DIRECTORY_NAME: &str = "receipts";

/// Returns the file in `project` that `sentinel snapshot` writes and `sentinel receipt` reads by default.
pub fn get_default_snapshot_path(project: &Project) -> PathBuf {
    project.state_path(SNAPSHOT_FILE_NAME)
}

/// Returns the default path in `project` for a receipt that is issued at `now`. The names sort chronologically.
pub fn build_default_receipt_path(project: &Project, now: Timestamp) -> PathBuf {
    project.state_path(&format!("{RECEIPT_DIRECTORY_NAME}/{}.json", now.strftime("%Y%m%dT%H%M%S%.3fZ")))
}

/// Returns the newest receipt in `project` that has a default path.
pub fn find_latest_receipt(project: &Project) -> Option<PathBuf> {
    let entries = fs::read_dir(project.state_path(RECEIPT_DIRECTORY_NAME)).ok()?;
    entries
        .flatten()
        .filter(|entry| entry.file_name().to_str().is_some_and(is_timestamp_name))
        .map(|entry| entry.path())
        .max()
}

fn is_timestamp_name(file_name: &str) -> bool {
    file_name.starts_with(|character: char| character.is_ascii_digit()) && file_name.ends_with("Z.json")
}
