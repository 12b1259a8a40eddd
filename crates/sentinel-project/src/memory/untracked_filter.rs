//! Filters the files that a drift report lists as untracked. Recorded files and evidence hashes are not affected.

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sentinel_config::read_text;

use super::Result;
use crate::{Project, io_error_at};

const IGNORE_FILE_NAME: &str = ".mythosignore";
/// The names that mythos-router, an earlier tool, ignores in addition to `*.lock`. Comparing names is faster than
/// matching patterns.
const BUILT_IN_IGNORED_NAMES: [&str; 7] =
    ["node_modules", "dist", "build", ".next", "coverage", "package-lock.json", super::MEMORY_FILE_NAME];

/// Matches paths against the built-in names and `.mythosignore`.
pub(crate) struct UntrackedFileFilter {
    patterns: Gitignore,
    /// The last directory queried, and whether it is ignored entirely. Files arrive grouped by directory.
    cached_directory: (String, bool),
}

impl UntrackedFileFilter {
    pub(crate) fn load(project: &Project) -> Result<Self> {
        let path = project.root.join(IGNORE_FILE_NAME);
        let mut builder = GitignoreBuilder::new(".");
        let text = if path.is_file() { read_text(&path).map_err(io_error_at(&path))? } else { String::new() };
        for line in text.split(['\n', '\r']).map(str::trim) {
            let line = line.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(line);
            // mythos-router treats `[id].tsx` as a literal name.
            if builder.add_line(None, line).is_err() || line.contains(['[', '{']) {
                let _ = builder.add_line(None, &globset::escape(line));
            }
        }
        let patterns = builder.build().map_err(|error| io_error_at(&path)(std::io::Error::other(error)))?;
        Ok(Self { patterns, cached_directory: Default::default() })
    }

    pub(crate) fn is_ignored(&mut self, path: &str) -> bool {
        let (directory, name) = path.rsplit_once('/').unwrap_or(("", path));
        if directory != self.cached_directory.0 {
            let matches_pattern =
                !directory.is_empty() && self.patterns.matched_path_or_any_parents(directory, true).is_ignore();
            self.cached_directory =
                (directory.into(), matches_pattern || directory.split('/').any(is_ignored_by_default));
        }
        self.cached_directory.1 || is_ignored_by_default(name) || self.patterns.matched(path, false).is_ignore()
    }
}

fn is_ignored_by_default(name: &str) -> bool {
    BUILT_IN_IGNORED_NAMES.contains(&name) || name.ends_with(".lock")
}
