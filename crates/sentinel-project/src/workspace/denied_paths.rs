//! Finds the files that `filesystem.deny` covers, so that the sandbox can hide them from a command.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use rayon::prelude::*;
use sentinel_core::policy::guards::{PathAnchors, PathPatternSet};

use super::{git, is_tool_cache, tree::MAX_DIRECTORY_DEPTH};

/// The maximum number of hidden paths. Each one requires a mount.
const MAX_DENIED_PATHS: usize = 1000;
/// The number of paths passed on one command line.
const PATH_BATCH_SIZE: usize = 200;

/// The deny patterns match more paths than the sandbox can hide.
#[derive(Debug, thiserror::Error)]
#[error(
    "filesystem.deny covers {0} separate files, and at most {MAX_DENIED_PATHS} can be hidden; narrow it, or deny \
     their directory"
)]
pub struct TooManyDeniedPaths(usize);

/// Returns the denied paths in the project and at the absolute locations that `deny` names. A returned directory
/// covers all of its contents.
pub fn find_denied_paths(deny: &PathPatternSet, anchors: PathAnchors) -> Result<Vec<PathBuf>, TooManyDeniedPaths> {
    let mut denied_paths =
        exclude_committed_files(anchors.project_root, collect_denied_paths(anchors.project_root, deny, anchors, 0));
    // A sandboxed command has its own `/proc`.
    for pattern in deny.list_absolute_globs(anchors).iter().filter(|pattern| !pattern.starts_with("/proc/")) {
        let paths = glob::glob(pattern).into_iter().flatten().flatten();
        denied_paths.extend(paths.flat_map(|path| collect_denied_paths(&path, deny, anchors, 0)));
    }
    if denied_paths.len() > MAX_DENIED_PATHS { Err(TooManyDeniedPaths(denied_paths.len())) } else { Ok(denied_paths) }
}

/// Returns the denied paths at or below `path`, collapsing a fully denied directory to one entry.
fn collect_denied_paths(path: &Path, deny: &PathPatternSet, anchors: PathAnchors, depth: usize) -> Vec<PathBuf> {
    let match_path_itself = || Vec::from_iter(deny.find_restricting_pattern(path, anchors).map(|_| path.to_owned()));
    // The starting path may be a symbolic link. Deeper links are not followed, because they could form a cycle.
    let metadata = if depth == 0 { path.metadata() } else { path.symlink_metadata() };
    if !metadata.is_ok_and(|metadata| metadata.is_dir()) || depth == MAX_DIRECTORY_DEPTH {
        return match_path_itself();
    }
    // Installed packages contain their own certificates, which are not secret.
    let is_package_directory = path
        .strip_prefix(anchors.project_root)
        .is_ok_and(|relative_path| is_tool_cache(anchors.project_root, relative_path, true));
    if is_package_directory || path.ends_with("site-packages") || path.ends_with(".git") {
        return match_path_itself();
    }
    let Ok(entries) = fs::read_dir(path) else { return match_path_itself() };
    let entries: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    let denied_paths: Vec<_> =
        entries.par_iter().flat_map_iter(|entry| collect_denied_paths(entry, deny, anchors, depth + 1)).collect();
    // A negated pattern may exempt part of a denied directory.
    if denied_paths == entries && deny.find_restricting_pattern(path, anchors).is_some() {
        match_path_itself()
    } else {
        denied_paths
    }
}

/// Removes from `paths` the files whose exact content git has, such as a test key, because `git show` would reveal it
/// anyway. An index entry alone is not enough, because a command can add an entry for a file that it cannot read.
fn exclude_committed_files(root: &Path, paths: Vec<PathBuf>) -> Vec<PathBuf> {
    let (files, mut remaining_paths): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| path.is_file());
    for files in files.chunks(PATH_BATCH_SIZE) {
        let index_entries = git::read_output_fields(
            git::build_command(root, ["--literal-pathspecs", "ls-files", "-sz", "--"]).args(files),
            0,
        );
        let indexed_hashes: HashSet<_> =
            index_entries.iter().filter_map(|entry| entry.split(|byte| *byte == b' ').nth(1)).collect();
        let hashes =
            git::read_output_fields(git::build_command(root, ["hash-object", "--no-filters", "--"]).args(files), b'\n');
        let is_in_git = |index: usize| hashes.get(index).is_some_and(|hash| indexed_hashes.contains(&hash[..]));
        remaining_paths
            .extend(files.iter().enumerate().filter(|(index, _)| !is_in_git(*index)).map(|(_, file)| file.clone()));
    }
    remaining_paths
}
