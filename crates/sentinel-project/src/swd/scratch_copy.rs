//! A temporary copy of a project in which checks run.

use std::{
    fs::{self, DirEntry, File, Permissions},
    io::{self, ErrorKind},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use sentinel_core::refusal::PolicyDecision;
use sentinel_guard::{FileAccessMode, GuardIntent, TreeOperation};
use tempfile::TempDir;

use super::{BatchEditor, plan::EditPlan};
use crate::workspace::is_tool_cache;

const MAX_COPY_BYTES: u64 = 8 << 30;
/// Directories of installed packages, which checks need but which are too large to copy.
const SYMLINKED_DIRECTORIES: [&str; 3] = ["node_modules", ".venv", "venv"];

/// A copy of a project, which is deleted on drop.
pub(crate) struct ScratchProject {
    pub(crate) root: PathBuf,
    temp_dir: TempDir,
}

struct ProjectCopier<'a> {
    editor: &'a BatchEditor<'a>,
    plan: &'a EditPlan,
    scratch: &'a ScratchProject,
    remaining_bytes: u64,
}

impl ScratchProject {
    /// Copies the editor's project, except for git's and sentinel's own files and the caches that `plan` does not
    /// write to.
    pub(crate) fn create(editor: &BatchEditor, plan: &EditPlan) -> io::Result<Self> {
        let temp_dir =
            tempfile::Builder::new().prefix("sentinel-check-").permissions(Permissions::from_mode(0o700)).tempdir()?;
        let root = temp_dir.path().canonicalize()?.join(editor.project.root.file_name().unwrap_or("project".as_ref()));
        let scratch = Self { root, temp_dir };

        let mut copier = ProjectCopier { editor, plan, scratch: &scratch, remaining_bytes: MAX_COPY_BYTES };
        let mut pending = vec![(PathBuf::new(), true)];
        while let Some((directory, may_contain_sentinel_files)) = pending.pop() {
            let source = editor.project.root.join(&directory);
            let may_contain_sentinel_files = may_contain_sentinel_files && copier.may_contain_sentinel_files(&source);
            fs::create_dir(scratch.root.join(&directory))?;
            for entry in ignore_inaccessible(fs::read_dir(&source))?.into_iter().flatten() {
                let entry = entry?;
                let path = directory.join(entry.file_name());
                if !(may_contain_sentinel_files && copier.is_sentinel_file(entry.path()))
                    && ignore_inaccessible(copier.copy_entry(&entry, &path))? == Some(true)
                {
                    pending.push((path, may_contain_sentinel_files));
                }
            }
        }
        Ok(scratch)
    }
}

impl ProjectCopier<'_> {
    /// Copies `entry` to the relative `path`. Returns whether it is a directory whose entries still have to be copied.
    /// Sockets and other special files are skipped.
    fn copy_entry(&mut self, entry: &DirEntry, path: &Path) -> io::Result<bool> {
        let root = &self.editor.project.root;
        let source = entry.path();
        let destination = self.scratch.root.join(path);
        let name = entry.file_name();
        let metadata = entry.metadata()?;
        if name == ".git"
            || name == crate::STATE_DIRECTORY_NAME
            || Some(&*name) == self.scratch.temp_dir.path().file_name()
        {
            return Ok(false);
        }
        if metadata.is_symlink() {
            // A link into the project is redirected into the copy. Any other link keeps its target.
            let target = source.canonicalize().or_else(|_| fs::read_link(&source))?;
            symlink(
                target.strip_prefix(root).map_or(target.clone(), |relative_path| self.scratch.root.join(relative_path)),
                destination,
            )?;
        } else if metadata.is_file() {
            let size_error = || io::Error::other(format!("the project is larger than {} GiB", MAX_COPY_BYTES >> 30));
            self.remaining_bytes = self.remaining_bytes.checked_sub(metadata.len()).ok_or_else(size_error)?;
            fs::copy(&source, &destination)?;
            File::open(&destination)?.set_modified(metadata.modified()?)?;
        } else if metadata.is_dir() {
            let is_written =
                || self.plan.changes.iter().any(|change| Path::new(change.path.as_str()).starts_with(path));
            if !is_tool_cache(root, path, true) || is_written() {
                return Ok(true);
            }
            if SYMLINKED_DIRECTORIES.iter().any(|linked| name == *linked) {
                symlink(source, destination)?;
            }
        }
        Ok(false)
    }

    /// Returns whether `directory` may contain sentinel's keys or policy, because the guard does not allow copying it.
    fn may_contain_sentinel_files(&self, directory: &Path) -> bool {
        let verdict =
            (self.editor.guard)(&GuardIntent::Tree { path: directory.to_owned(), operation: TreeOperation::Copy });
        !verdict.is_ok_and(|verdict| verdict.unenforced_decision.unwrap_or(verdict.decision) == PolicyDecision::Allow)
    }

    /// Returns whether `path` must not be copied. The sandbox hides sentinel's keys and policy from a check, but would
    /// not hide a copy of them.
    fn is_sentinel_file(&self, path: PathBuf) -> bool {
        let verdict = (self.editor.guard)(&GuardIntent::File { path, operation: FileAccessMode::Read });
        !verdict.is_ok_and(|verdict| verdict.code != "sentinel_file")
    }
}

/// Maps a missing or unreadable entry to `None`, because a check could not use it in the project either.
fn ignore_inaccessible<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(None),
        result => result.map(Some),
    }
}
