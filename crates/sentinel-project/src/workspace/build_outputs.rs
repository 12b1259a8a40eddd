//! Recognizes build output, which a check may write without invalidating its own run.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs::File,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{LazyLock, OnceLock},
};

use ignore::gitignore::Gitignore;

use super::{
    format_path, git,
    ignore_rules::{WORKSPACE_PATTERNS, compile_patterns},
};

static OUTPUT_PATTERNS: LazyLock<Gitignore> = LazyLock::new(|| compile_patterns(&WORKSPACE_PATTERNS.outputs));
static UNTRACKED_OUTPUT_PATTERNS: LazyLock<Gitignore> =
    LazyLock::new(|| compile_patterns(&WORKSPACE_PATTERNS.untracked_outputs));
const EXCLUDE_GENERATED_PATHSPECS: [&str; 2] =
    [":(exclude,attr:linguist-generated)", ":(exclude,attr:linguist-generated=true)"];

/// Classifies paths in one project as build output or sources.
pub struct BuildOutputMatcher<'a> {
    root: &'a Path,
    /// The tracked files in directories such as `build`. Git is queried at most once, and only for a path in such a
    /// directory.
    tracked_paths: OnceLock<BTreeSet<String>>,
}

impl<'a> BuildOutputMatcher<'a> {
    /// Creates a matcher for the project at `root`.
    pub fn new(root: &'a Path) -> Self {
        Self { root, tracked_paths: OnceLock::new() }
    }

    /// Returns whether `path`, which is relative to the root, is build output.
    pub fn is_build_output(&self, path: &str) -> bool {
        let matches = |patterns: &Gitignore| patterns.matched_path_or_any_parents(path, false).is_ignore();
        matches(&OUTPUT_PATTERNS)
            || is_native_binary(&self.root.join(path))
            || (matches(&UNTRACKED_OUTPUT_PATTERNS) && !self.is_tracked(path))
    }

    fn is_tracked(&self, path: &str) -> bool {
        let tracked = self.tracked_paths.get_or_init(|| list_tracked_output_files(self.root));
        // A moved directory is reported as `DIRECTORY/*`.
        match path.strip_suffix('*').filter(|directory| directory.ends_with('/')) {
            Some(directory) => {
                tracked.range(directory.to_owned()..).next().is_some_and(|file| file.starts_with(directory))
            }
            None => tracked.contains(path),
        }
    }
}

/// Lists the tracked files in output directories, except those that git attributes mark as generated.
fn list_tracked_output_files(root: &Path) -> BTreeSet<String> {
    let pathspecs = WORKSPACE_PATTERNS.untracked_outputs.iter().map(|pattern| format!(":(glob){}**", &pattern[1..]));
    let list_files = |options: &[&str]| {
        let mut command = git::build_command(root, ["ls-files", "-z"]);
        command.args(options).arg("--").args(pathspecs.clone()).args(EXCLUDE_GENERATED_PATHSPECS);
        git::read_output_fields(&mut command, 0)
    };
    // Files in `HEAD` count too, or a check could first remove a file from the index. This fails without a commit.
    let mut names = list_files(&["--with-tree=HEAD"]);
    if names.is_empty() {
        names = list_files(&[]);
    }
    names.iter().map(|name| format_path(Path::new(OsStr::from_bytes(name)))).collect()
}

/// Returns whether `path` is a regular file with an ELF or Mach-O header.
fn is_native_binary(path: &Path) -> bool {
    let mut magic = [0; 4];
    if path.symlink_metadata().is_ok_and(|metadata| metadata.is_file())
        && let Ok(mut file) = File::open(path)
    {
        let _ = file.read_exact(&mut magic);
    }
    matches!(&magic, b"\x7fELF" | b"\xcf\xfa\xed\xfe")
}
