//! Runs git to list the files that differ from a base commit.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::Stdio,
};

use sentinel_util::text::quote_untrusted;

use super::ScanError;
use crate::workspace::git;

/// The prefix of a `git diff --raw` record whose old mode is that of a regular file.
const REGULAR_FILE_PREFIX: &str = ":100";

/// The differences between the working tree and a base commit.
pub(crate) struct GitDiff<'a> {
    root: &'a Path,
    /// The merge base of `HEAD` and the requested base, or `None` if there is no earlier commit.
    pub base: Option<String>,
    /// The files that are committed since the base, staged, modified, or untracked and not ignored.
    pub files: Vec<GitDiffEntry>,
}

pub(crate) struct GitDiffEntry {
    pub path: PathBuf,
    pub is_deleted: bool,
    /// The ID of the file's blob at the base.
    base_blob_id: Option<String>,
}

impl<'a> GitDiff<'a> {
    /// Compares the checkout at `root` with `base`, which defaults to the parent of `HEAD`.
    pub(crate) fn compute(root: &'a Path, base: Option<&str>) -> Result<Self, ScanError> {
        let mut diff = Self { root, base: None, files: Vec::new() };
        diff.base = diff.find_merge_base(base)?;
        let base_object = match &diff.base {
            Some(commit) => commit.clone(),
            // Without a base, compare with the empty tree.
            None => diff.run_git_line(&["hash-object", "-t", "tree", "--stdin"])?,
        };
        diff.files = diff.list_changed_files(&base_object)?;
        Ok(diff)
    }

    /// Returns the merge base of `HEAD` and `base`. Having none is an error, unless `base` is the default and the
    /// checkout has its full history.
    fn find_merge_base(&self, base: Option<&str>) -> Result<Option<String>, ScanError> {
        let is_shallow = self.run_git_line(&["rev-parse", "--is-shallow-repository"])? == "true";
        let revision = base.unwrap_or("HEAD~1");
        let commit = [revision.to_owned(), format!("origin/{revision}")].into_iter().find_map(|name| {
            self.run_git_line(&["rev-parse", "--verify", "--quiet", "--end-of-options", &format!("{name}^{{commit}}")])
                .ok()
        });
        let merge_base = commit.and_then(|commit| self.run_git_line(&["merge-base", &commit, "HEAD"]).ok());
        if merge_base.is_none() && (base.is_some() || is_shallow) {
            let hint = if is_shallow { "; this checkout is shallow, so fetch more of its history" } else { "" };
            return Err(ScanError::Git(format!(
                "{} is not a commit that shares history with HEAD{hint}",
                quote_untrusted(revision)
            )));
        }
        Ok(merge_base)
    }

    /// Returns the files that differ from `base_object` or are untracked, sorted by path.
    fn list_changed_files(&self, base_object: &str) -> Result<Vec<GitDiffEntry>, ScanError> {
        let raw_diff =
            self.run_git(&["diff", "--raw", "-z", "--no-abbrev", "--no-renames", "--relative", base_object, "--"])?;
        let untracked = self.run_git(&["ls-files", "-z", "--others", "--exclude-standard"])?;
        let to_path = |name| PathBuf::from(OsStr::from_bytes(name));

        let mut files = Vec::new();
        let mut fields = raw_diff.split(|byte| *byte == 0);
        while let Some((record, name)) = fields.next().zip(fields.next()) {
            // A record has the form `:OLD_MODE NEW_MODE OLD_BLOB NEW_BLOB STATUS`.
            let record = String::from_utf8_lossy(record);
            let base_blob_id =
                if record.starts_with(REGULAR_FILE_PREFIX) { record.split(' ').nth(2).map(String::from) } else { None };
            let path = to_path(name);
            let is_deleted = self.root.join(&path).symlink_metadata().is_err();
            files.push(GitDiffEntry { path, is_deleted, base_blob_id });
        }
        for name in untracked.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
            files.push(GitDiffEntry { path: to_path(name), is_deleted: false, base_blob_id: None });
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        files.dedup_by(|a, b| a.path == b.path);
        Ok(files)
    }

    /// Returns the content of `file` at the base, which is empty if it did not exist.
    pub(crate) fn read_base_content(&self, file: &GitDiffEntry) -> Result<Vec<u8>, ScanError> {
        file.base_blob_id.as_ref().map_or(Ok(Vec::new()), |blob| self.run_git(&["cat-file", "blob", blob]))
    }

    fn run_git_line(&self, args: &[&str]) -> Result<String, ScanError> {
        Ok(String::from_utf8_lossy(&self.run_git(args)?).trim().to_owned())
    }

    fn run_git(&self, args: &[&str]) -> Result<Vec<u8>, ScanError> {
        let output = git::build_command(self.root, args.iter().copied()).stderr(Stdio::piped()).output();
        match output.map_err(|error| ScanError::Git(format!("git did not start: {error}")))? {
            output if output.status.success() => Ok(output.stdout),
            output => Err(ScanError::Git(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
        }
    }
}
