//! Resolves the files and lines that a review may refer to: the current sources, and files that git knows were
//! deleted.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::Path,
};

use super::ReviewError;
use crate::{
    records::validation::normalize_relative_path,
    workspace::{FileManifest, WorkspaceSnapshot, git},
};

/// Validates paths and line numbers against a workspace snapshot.
pub(crate) struct SourceLocationResolver<'a> {
    root: &'a Path,
    /// The source files. Any other file could change without making the review stale.
    sources: FileManifest,
}

impl<'a> SourceLocationResolver<'a> {
    pub(crate) fn new(root: &'a Path, snapshot: &WorkspaceSnapshot) -> Self {
        Self { root, sources: snapshot.build_manifest(|_| true) }
    }

    /// Returns the file or directory `input` as a normalized path relative to the project root.
    pub(crate) fn resolve_path(&self, input: &str) -> Result<String, ReviewError> {
        let outside_error = || ReviewError::OutsideProject(input.into());
        let input_path = Path::new(input.trim());
        let path = normalize_relative_path(input_path.strip_prefix(self.root).unwrap_or(input_path))
            .ok_or_else(outside_error)?;
        if self.root.join(&path).canonicalize().is_ok_and(|canonical| !canonical.starts_with(self.root)) {
            return Err(outside_error());
        }

        let directory_prefix = format!("{path}/");
        let contains_sources = self
            .sources
            .0
            .range(directory_prefix.clone()..)
            .next()
            .is_some_and(|(file, _)| file.starts_with(&directory_prefix));
        let is_known = path == "."
            || self.sources.0.contains_key(&path)
            || contains_sources
            || self.find_commit_before_deletion(&path).is_some();
        if is_known && !input.trim().is_empty() { Ok(path) } else { Err(ReviewError::NoSuchPath(input.into())) }
    }

    /// Like [`resolve_path`](Self::resolve_path), but the path must be a file that has the 1-based `line`.
    pub(crate) fn resolve_line(&self, input: &str, line: u64) -> Result<String, ReviewError> {
        let path = self.resolve_path(input)?;
        let file = self.root.join(&path);
        let line_count = match self.find_commit_before_deletion(&path) {
            Some(commit) => self
                .run_git(&["cat-file", "blob", &format!("{commit}:./{path}")])
                .map(|content| count_lines(&content[..])),
            None if file.is_file() => File::open(file).ok().map(|file| count_lines(BufReader::new(file))),
            None => None,
        };
        match line_count {
            None => Err(ReviewError::NotAFile(path)),
            Some(line_count) if (1..=line_count).contains(&line) => Ok(path),
            Some(line_count) => Err(ReviewError::NoSuchLine { path, line, line_count }),
        }
    }

    /// Returns the last commit that contains `path`, if the path no longer exists.
    fn find_commit_before_deletion(&self, path: &str) -> Option<String> {
        if self.root.join(path).symlink_metadata().is_ok() {
            return None;
        }
        let last_commit = String::from_utf8(self.run_git(&["rev-list", "-1", "HEAD", "--", path])?).ok()?;
        let last_commit = Some(last_commit.trim()).filter(|last_commit| !last_commit.is_empty())?;
        let contains_path =
            |commit: &String| self.run_git(&["cat-file", "-e", &format!("{commit}:./{path}")]).is_some();
        [last_commit.to_owned(), format!("{last_commit}^")].into_iter().find(contains_path)
    }

    fn run_git(&self, args: &[&str]) -> Option<Vec<u8>> {
        let mut git = git::build_command(self.root, ["--literal-pathspecs"]);
        // Otherwise a partial clone would fetch an old file over the network.
        git.env("GIT_NO_LAZY_FETCH", "1");
        let output = git.args(args).output();
        output.ok().filter(|output| output.status.success()).map(|output| output.stdout)
    }
}

fn count_lines(mut text: impl BufRead) -> u64 {
    std::iter::from_fn(|| text.skip_until(b'\n').ok().filter(|bytes| *bytes > 0)).count() as u64
}
