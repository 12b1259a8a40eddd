//! Merges the tasks in a temporary worktree and checks the result there. The user's checkout is fast-forwarded once,
//! and only if the check passes.

use std::{fs, time::Duration};

use sentinel_project::{
    LOG_FILE_NAME, Project, ProjectRecord, io_error_at,
    plan::Slug,
    records::validation,
    verify::{
        CheckRequest,
        evidence::{EvidenceRequirement, find_passing_run},
        mask_secrets,
    },
    workspace::SnapshotScope,
};

use super::{
    FanoutError, FanoutEvent, FanoutEventKind, FanoutMergeResult, FanoutState, FanoutTask, MergeRefusal,
    acquire_fanout_lock, get_worktree_path, git::GitRepository, run::is_fanout_entry,
};
use crate::runner::log_integrity::LogIntegrityGuard;

/// The name of the temporary worktree. It is not a valid task name, so it cannot collide with one.
pub(super) const MERGE_WORKTREE_NAME: &str = "_merge";
const MAX_REPORTED_FILES: usize = 20;

/// What to merge and how to check it.
pub struct FanoutMergeOptions<'a> {
    /// The fanout, or `None` for the latest one.
    pub name: Option<&'a Slug>,
    /// The tasks to merge. An empty list selects all of them.
    pub tasks: &'a [Slug],
    /// An additional check. It runs after the fanout's own check and cannot replace it.
    pub verify_command: Option<&'a str>,
    /// The time limit of the check.
    pub timeout: Duration,
}

/// Merges the tasks that `options` selects and records the attempt. A conflict, scope violation or failed check is
/// reported in the result's `refusal`, and leaves the checkout unchanged.
pub fn merge_fanout(project: &Project, options: FanoutMergeOptions) -> Result<FanoutMergeResult, FanoutError> {
    let log = project.read_log()?;
    log.ensure_intact()?;
    let fanout = FanoutState::find(&log, options.name)?;
    let verify_command = build_verify_command(&fanout, options.verify_command)?;
    let selected_tasks = select_tasks(&fanout, options.tasks)?;
    let _lock = acquire_fanout_lock(project, &fanout.name)?;
    let git = GitRepository::open(project)?;
    if let Some(file) = git.find_uncommitted_file()? {
        return Err(FanoutError::UncommittedChanges(file));
    }

    let head = git.resolve_head()?;
    let task_commits = commit_unmerged_tasks(project, &git, &fanout.name, &selected_tasks, &head)?;
    if task_commits.is_empty() {
        return Err(FanoutError::NothingToMerge);
    }

    let directory = get_worktree_path(project, &fanout.name, MERGE_WORKTREE_NAME);
    git.remove_worktree(&directory)?;
    git.add_worktree(project, &directory, None, &head)?;
    let tasks = task_commits.iter().map(|(task, _)| task.clone()).collect();
    let mut merge = FanoutMergeResult { tasks, verify_command, verification_id: None, commit: None, refusal: None };
    let mut merge_and_verify = || {
        let merge_worktree = git.open_worktree(&directory).ok_or(FanoutError::NoCheckout)?;
        merge.refusal = merge_task_commits(&merge_worktree, &fanout, &head, &task_commits)?;
        // Resolve the commit before the check runs the agents' code, which could move `HEAD`.
        let commit = merge_worktree.resolve_head()?;
        if merge.refusal.is_none() {
            verify_merged_tree(project, &merge_worktree, &fanout.name, &mut merge, options.timeout)?;
        }
        Ok::<_, FanoutError>(commit)
    };

    let commit = merge_and_verify();
    git.remove_worktree(&directory)?;
    let commit = commit?;
    if merge.refusal.is_none() {
        if git.resolve_head()? != head {
            return Err(FanoutError::HeadMoved);
        }
        git.run(&["merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", &commit])?;
        merge.commit = Some(commit);
    }
    project.lock_log()?.append(FanoutEvent { name: fanout.name, kind: FanoutEventKind::Merged(merge.clone()) })?;
    Ok(merge)
}

/// Commits the work of each of `tasks`, and returns the name and commit of those that are not in the history of `head`.
fn commit_unmerged_tasks(
    project: &Project,
    git: &GitRepository,
    fanout_name: &Slug,
    tasks: &[&FanoutTask],
    head: &str,
) -> Result<Vec<(Slug, String)>, FanoutError> {
    let mut task_commits = Vec::new();
    for task in tasks {
        if let Some(commit) = git.commit_task_changes(project, fanout_name, task)?
            && !git.has_ancestor(head, &commit)
        {
            task_commits.push((task.name.clone(), commit));
        }
    }
    Ok(task_commits)
}

/// Combines the fanout's check with `extra_command`. Fails if there is neither.
fn build_verify_command(fanout: &FanoutState, extra_command: Option<&str>) -> Result<String, FanoutError> {
    let extra_command =
        extra_command.map(|command| validation::validate_check_command("--verify", command)).transpose()?;
    match (fanout.verify_command.clone(), extra_command) {
        (Some(fanout_command), Some(extra_command)) if fanout_command != extra_command => {
            Ok(format!("({fanout_command}\n) && ({extra_command}\n)"))
        }
        (Some(command), _) | (_, Some(command)) => Ok(command),
        (None, None) => Ok(validation::reject_input("nothing is merged without a check; give one with --verify")?),
    }
}

/// Returns the tasks in `names`, or every task if `names` is empty. Fails on an unknown name.
fn select_tasks<'a>(fanout: &'a FanoutState, names: &[Slug]) -> Result<Vec<&'a FanoutTask>, FanoutError> {
    let task_names: Vec<_> = fanout.tasks.iter().map(|task| &*task.name).collect();
    if let Some(name) = names.iter().find(|name| fanout.tasks.iter().all(|task| task.name != **name)) {
        let message = format!("the fanout {} has no task {name}; it has {}", fanout.name, task_names.join(", "));
        return Ok(validation::reject_input(message)?);
    }
    Ok(fanout.tasks.iter().filter(|task| names.is_empty() || names.contains(&task.name)).collect())
}

/// Merges each of `task_commits` into `merge_worktree`. Returns the first scope violation or conflict.
fn merge_task_commits(
    merge_worktree: &GitRepository,
    fanout: &FanoutState,
    head: &str,
    task_commits: &[(Slug, String)],
) -> Result<Option<MergeRefusal>, FanoutError> {
    for (task, commit) in task_commits {
        let mut violations = fanout.scope.find_violations(merge_worktree.diff_from_merge_base(head, commit)?);
        if !violations.is_empty() {
            violations.truncate(MAX_REPORTED_FILES);
            return Ok(Some(MergeRefusal::ScopeViolation { task: task.clone(), violations }));
        }

        let message = format!("Merge {task} of the fanout {}", fanout.name);
        if let Err(error) = merge_worktree.run(&["merge", "--quiet", "--no-ff", "--no-edit", "-m", &message, commit]) {
            let conflicts = merge_worktree.run_nul_separated(&["diff", "--name-only", "-z", "--diff-filter=U"])?;
            if conflicts.is_empty() {
                return Err(error);
            }
            let files = conflicts.iter().take(MAX_REPORTED_FILES).map(|path| mask_secrets(path)).collect();
            return Ok(Some(MergeRefusal::Conflict { task: task.clone(), files }));
        }
    }
    Ok(None)
}

/// Runs the check in `merge_worktree` and stores the result in `merge`. The evidence is bound to the digest of the
/// merged files, so it also holds for the user's checkout after the fast-forward.
fn verify_merged_tree(
    project: &Project,
    merge_worktree: &GitRepository,
    name: &Slug,
    merge: &mut FanoutMergeResult,
    timeout: Duration,
) -> Result<(), FanoutError> {
    let merged_project = Project { root: merge_worktree.working_directory.clone() };
    let owner = format!("{}/merge", FanoutEvent::format_subject(name));
    let log_guard = LogIntegrityGuard::capture(project, &project.lock_log()?)?;
    // The committed copy of the log is not authoritative and may be corrupt, so empty it.
    if merged_project.exists() {
        fs::write(merged_project.state_path(LOG_FILE_NAME), "")
            .map_err(io_error_at(&merged_project.state_path(LOG_FILE_NAME)))?;
    }

    let claim = format!("the merged work of the fanout {name} passes");
    let check_result =
        CheckRequest { command: &merge.verify_command, claim: Some(&claim), timeout, owner: Some(owner.clone()) }
            .run(&merged_project);
    if log_guard.restore_if_tampered(|entry| is_fanout_entry(entry, name))? {
        return Err(FanoutError::LogTampered);
    }

    let tree_digest = &merged_project.take_snapshot(SnapshotScope::Sources)?.digest();
    let mut log = project.lock_log()?;
    let entry = log.append(check_result?.0.record)?;
    let requirement = EvidenceRequirement {
        command: Some(&merge.verify_command),
        owner: &owner,
        start_position: entry.position,
        tree_digest,
    };
    let failure_reason = find_passing_run(&log, requirement)?.err();
    let output = [entry.record.stdout.trim_end(), entry.record.stderr.trim_end()].join("\n").trim().to_owned();
    merge.refusal = failure_reason
        .map(|failure_reason| MergeRefusal::CheckFailed { failure_reason: failure_reason.to_string(), output });
    merge.verification_id = Some(entry.id);
    Ok(())
}
