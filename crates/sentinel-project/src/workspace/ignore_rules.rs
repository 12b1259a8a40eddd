//! Decides which files a snapshot includes.

use std::{
    collections::HashMap,
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::{LazyLock, OnceLock},
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::Deserialize;

use super::{SnapshotScope, git};

pub(crate) const GITIGNORE_FILE_NAME: &str = ".gitignore";
/// Sentinel's own state, which records the workspace's digest and so cannot be part of it.
const SENTINEL_STATE_PATHS: [&str; 2] = [".sentinel", "MEMORY.md"];
/// The entries of `.git` that change git's behavior.
const GIT_CONFIG_ENTRIES: [&str; 3] = ["config", "hooks", "info"];

/// The patterns in `config/workspace.toml`.
#[derive(Deserialize)]
pub(crate) struct WorkspacePatterns {
    /// Tool caches and installed packages.
    caches: Vec<String>,
    /// Paths that are always build output.
    pub(crate) outputs: Vec<String>,
    /// Directories whose files are build output unless git tracks them.
    pub(crate) untracked_outputs: Vec<String>,
    /// Directory names that are caches only if one of the listed manifests is next to them.
    #[serde(rename = "beside")]
    manifests_by_cache_directory: HashMap<String, Vec<String>>,
}

pub(crate) static WORKSPACE_PATTERNS: LazyLock<WorkspacePatterns> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../config/workspace.toml")).expect("config/workspace.toml is valid")
});
static CACHE_PATTERNS: LazyLock<Gitignore> = LazyLock::new(|| compile_patterns(&WORKSPACE_PATTERNS.caches));

/// Compiles built-in gitignore patterns.
///
/// # Panics
///
/// Panics if one of `lines` is not a valid pattern.
pub fn compile_patterns(lines: &[String]) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    for line in lines {
        builder.add_line(None, line).expect("the built-in patterns are valid");
    }
    builder.build().expect("the built-in patterns are valid")
}

/// The ignore rules in one directory: its own `.gitignore`, and then those of its ancestors.
///
/// Only ignore files in the workspace apply. `.git/info/exclude` or a global list could hide a file without changing
/// the digest.
pub(crate) struct IgnoreRules<'a> {
    pub(crate) root: &'a Path,
    pub(crate) scope: SnapshotScope,
    /// The directory, relative to `root`.
    pub(crate) directory: PathBuf,
    parent: Option<&'a IgnoreRules<'a>>,
    /// The directory's `.gitignore`, which is read only if a directory has to be listed.
    gitignore: OnceLock<Gitignore>,
}

impl<'a> IgnoreRules<'a> {
    pub(crate) fn for_root(root: &'a Path, scope: SnapshotScope) -> Self {
        Self { root, scope, directory: PathBuf::new(), parent: None, gitignore: OnceLock::new() }
    }

    pub(crate) fn for_subdirectory(&'a self, name: &[u8]) -> Self {
        Self {
            directory: self.directory.join(OsStr::from_bytes(name)),
            parent: Some(self),
            gitignore: OnceLock::new(),
            ..*self
        }
    }

    /// Returns whether the snapshot includes the entry `name` of this directory.
    pub(crate) fn includes_entry(&self, name: &OsStr, is_directory: bool) -> bool {
        let path = self.directory.join(name);
        if self.parent.is_none() && SENTINEL_STATE_PATHS.iter().any(|state_path| name == *state_path) {
            return false;
        }
        if self.directory.ends_with(".git") {
            return GIT_CONFIG_ENTRIES.iter().any(|entry| name == *entry);
        }
        if is_tool_cache(self.root, &path, is_directory) {
            return false;
        }
        if self.scope == SnapshotScope::AllFiles || name == GITIGNORE_FILE_NAME {
            return true;
        }
        let mut matches = std::iter::successors(Some(self), |rules| rules.parent)
            .map(|rules| rules.get_gitignore().matched(self.root.join(&path), is_directory));
        name != ".git" && !matches.find(|matched| !matched.is_none()).is_some_and(|matched| matched.is_ignore())
    }

    fn get_gitignore(&self) -> &Gitignore {
        self.gitignore.get_or_init(|| {
            // Git does not follow a symbolic link here either, and reading a pipe would block forever.
            let path = self.root.join(&self.directory).join(GITIGNORE_FILE_NAME);
            let is_regular_file = path.symlink_metadata().is_ok_and(|metadata| metadata.is_file());
            if is_regular_file { Gitignore::new(path).0 } else { Gitignore::empty() }
        })
    }
}

/// Returns whether `path`, which is relative to `root`, is a tool's cache or installed packages.
pub fn is_tool_cache(root: &Path, path: &Path, is_directory: bool) -> bool {
    if is_directory
        && let Some(name) = path.file_name().and_then(OsStr::to_str)
        && let Some(manifests) = WORKSPACE_PATTERNS.manifests_by_cache_directory.get(name)
        && manifests.iter().any(|manifest| root.join(path).with_file_name(manifest).exists())
    {
        return true;
    }
    CACHE_PATTERNS.matched(path, is_directory).is_ignore()
}

/// Lists the files that git tracks although an ignore rule matches them, so that a new rule cannot hide a source.
pub(crate) fn list_tracked_ignored_files(root: &Path) -> Vec<Vec<u8>> {
    let mut command = git::build_command(
        root,
        ["ls-files", "-z", "--cached", "--ignored", "--exclude-per-directory", GITIGNORE_FILE_NAME],
    );
    command.args(
        WORKSPACE_PATTERNS
            .caches
            .iter()
            .chain(WORKSPACE_PATTERNS.manifests_by_cache_directory.keys())
            .map(|pattern| format!("--exclude={pattern}")),
    );
    let is_sentinel_state = |path: &[u8]| {
        SENTINEL_STATE_PATHS.iter().any(|state_path| Path::new(OsStr::from_bytes(path)).starts_with(state_path))
    };
    git::read_output_fields(&mut command, 0).into_iter().filter(|path| !is_sentinel_state(path)).collect()
}
