//! Removes the worktrees and branches of a fanout, unless they hold the only copy of some work.

use std::{collections::HashSet, path::Path};

use sentinel_project::{
    Project, ProjectError,
    plan::Slug,
    workspace::{SnapshotScope, WorkspaceSnapshot},
};
use serde::Serialize;

use super::{
    FanoutError, FanoutEvent, FanoutEventKind, FanoutState, acquire_fanout_lock, get_worktree_path, git::GitRepository,
    merge::MERGE_WORKTREE_NAME,
};

const MAX_REPORTED_FILES: usize = 5;

/// A branch or worktree that was not removed.
#[derive(Debug, Serialize)]
#[serde(tag = "kept", rename_all = "snake_case")]
pub enum RetainedArtifact {
    /// A branch with commits that `HEAD` lacks.
    Branch {
        /// The name of the branch.
        branch: String,
    },
    /// A worktree with files that are in no commit.
    Worktree {
        /// The worktree's path, relative to the project root.
        #[serde(rename = "folder")]
        directory: String,
        /// The first few of those files.
        files: Vec<String>,
    },
}

/// Cleans the fanout `name`, or the latest one, and returns its name with what was retained. With `discard_ignored`,
/// ignored files do not prevent the removal of a worktree.
pub fn clean_fanout(
    project: &Project,
    name: Option<&Slug>,
    discard_ignored: bool,
) -> Result<(Slug, Vec<RetainedArtifact>), FanoutError> {
    let log = project.read_log()?;
    log.ensure_intact()?;
    let fanout = FanoutState::find(&log, name)?;
    let _lock = acquire_fanout_lock(project, &fanout.name)?;
    let git = GitRepository::open(project)?;
    let mut retained = Vec::new();
    git.remove_worktree(&get_worktree_path(project, &fanout.name, MERGE_WORKTREE_NAME))?;
    for task in &fanout.tasks {
        let commit = git.commit_task_changes(project, &fanout.name, task)?;
        let directory = get_worktree_path(project, &fanout.name, &task.name);
        // If git no longer tracks the worktree, none of its files were committed.
        let worktree_commit = if git.open_worktree(&directory).is_some() { commit.as_deref() } else { None };
        let files = if discard_ignored && worktree_commit.is_some() {
            Vec::new()
        } else {
            list_uncommitted_files(&git, &directory, worktree_commit)?
        };
        if !files.is_empty() {
            let directory = directory.strip_prefix(&project.root).unwrap_or(&directory).display().to_string();
            retained.push(RetainedArtifact::Worktree { directory, files });
            continue;
        }
        git.remove_worktree(&directory)?;
        match commit {
            Some(commit) if git.has_ancestor("HEAD", &commit) => {
                // The branch is fully merged, so failing to delete it is harmless.
                let _ = git.run(&["branch", "--quiet", "-D", &task.branch]);
            }
            Some(_) => retained.push(RetainedArtifact::Branch { branch: task.branch.clone() }),
            None => {}
        }
    }

    if !fanout.is_cleaned && !retained.iter().any(|artifact| matches!(artifact, RetainedArtifact::Worktree { .. })) {
        project.lock_log()?.append(FanoutEvent { name: fanout.name.clone(), kind: FanoutEventKind::Cleaned })?;
    }
    Ok((fanout.name, retained))
}

/// Returns the first files in `directory` that `commit` lacks, such as ignored files and those of a nested repository.
/// Tool caches are excluded.
fn list_uncommitted_files(
    git: &GitRepository,
    directory: &Path,
    commit: Option<&str>,
) -> Result<Vec<String>, FanoutError> {
    if !directory.is_dir() {
        return Ok(Vec::new());
    }
    let committed_paths =
        commit.map(|commit| git.run_nul_separated(&["ls-tree", "-r", "-z", "--name-only", commit])).transpose()?;
    let committed_paths: HashSet<_> = committed_paths.into_iter().flatten().collect();
    let snapshot = WorkspaceSnapshot::capture(directory, SnapshotScope::AllFiles, None).map_err(ProjectError::from)?;
    let manifest = snapshot.build_manifest(|path| path != ".git" && !committed_paths.contains(path));
    Ok(manifest.0.into_keys().take(MAX_REPORTED_FILES).collect())
}
