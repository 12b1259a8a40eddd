//! Snapshots of the public interface: every spelling that a script, a client or a stored record depends on.
//!
//! The tests use only the binary, its files and its ports. Prose, times, paths, ids and hashes are reduced to their
//! JSON type. `UPDATE_SNAPSHOTS=1 cargo test --test suite interface` rewrites the files in `snapshots/`.

mod commands;
mod failures;
mod help;
mod mcp;
mod payments;
mod policy;
mod recorder;
mod responses;
mod seller;
mod shape;
mod snapshot;
mod storage;

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Returns the absolute path of `name`, which is relative to this module's directory.
fn resolve_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/interface").join(name)
}

/// Reads the list file `name`, without its blank lines and `#` comments.
fn read_list(name: &str) -> Vec<String> {
    let text = fs::read_to_string(resolve_path(name)).unwrap();
    text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect()
}
