//! Starts the agents of a fanout, and records the result of each as it exits.

use std::{path::PathBuf, sync::mpsc, thread, time::Duration};

use sentinel_core::money::Usd;
use sentinel_project::{
    LOG_FILE_NAME, Project, ProjectLogEntry, ProjectRecord,
    plan::Slug,
    records::{RecordError, validation},
    verify::mask_secrets,
};
use serde_json::Value;

use super::{
    FanoutError, FanoutEvent, FanoutEventKind, FanoutState, FanoutTask, FanoutTaskResult, FanoutTaskSpec, MAX_TASKS,
    acquire_fanout_lock, get_worktree_path, git::GitRepository,
};
use crate::{
    outcome::scope::EditScope,
    runner::{
        AgentError, AgentInvocation, AgentLauncher, AgentRunResult, log_integrity::LogIntegrityGuard,
        prompt::AgentPromptBuilder,
    },
};

const MAX_RECORDED_FILES: usize = 50;

/// The definition of a new fanout.
pub struct FanoutSpec {
    /// The name, or `None` to derive one from `goal`.
    pub name: Option<Slug>,
    /// The goal that all tasks share.
    pub goal: Option<String>,
    /// The check that the merged tree must pass.
    pub verify_command: Option<String>,
    /// The budget of each task that does not set its own.
    pub default_budget: Option<Usd>,
    /// The paths that the agents may change.
    pub scope: EditScope,
    /// One entry for each agent.
    pub tasks: Vec<FanoutTaskSpec>,
}

/// Returns the paths that must be read-only for a sandboxed agent: git's configuration and hooks, which could run its
/// code outside the sandbox, and the project log. An agent's own checks go to the log in its worktree.
pub fn list_protected_paths(project: &Project) -> Result<Vec<PathBuf>, FanoutError> {
    let git = GitRepository::open(project)?;
    project.initialize()?;
    let paths = ["config", "hooks"]
        .map(|name| git.common_directory.join(name))
        .into_iter()
        .chain([project.state_path(LOG_FILE_NAME)]);
    Ok(paths.filter(|path| path.exists()).collect())
}

/// Runs every task of `spec`, each for at most `timeout`, and waits for all of them. Also returns a file with
/// uncommitted changes, if there is one, because the agents did not see those changes.
pub fn run_fanout(
    project: &Project,
    spec: FanoutSpec,
    launcher: &AgentLauncher,
    timeout: Duration,
) -> Result<(FanoutState, Option<String>), FanoutError> {
    let git = GitRepository::open(project)?;
    let base_commit = git.resolve_head()?;
    let uncommitted_file = git.find_uncommitted_file()?;
    let goal = validation::sanitize_optional_text("the goal", spec.goal.as_deref())?;
    let verify_command = spec
        .verify_command
        .as_deref()
        .map(|command| validation::validate_check_command("--verify", command))
        .transpose()?;
    let branches = git.run(&["for-each-ref", "--format=%(refname)", "refs/heads/fanout"])?;

    let mut log = project.lock_log()?;
    let is_taken = |name: &Slug| {
        log.iter_by_subject::<FanoutEvent>(&FanoutEvent::format_subject(name)).next().is_some()
            || branches.contains(&format!("refs/heads/fanout/{name}/"))
    };
    let name = match spec.name {
        Some(name) if is_taken(&name) => return Err(FanoutError::AlreadyExists(name)),
        name => name.unwrap_or_else(|| Slug::generate_unique(goal.as_deref().unwrap_or_default(), "fanout", is_taken)),
    };

    let tasks = build_tasks(&name, spec.tasks, spec.default_budget, launcher)?;
    let _lock = acquire_fanout_lock(project, &name)?;
    log.append(FanoutEvent {
        name: name.clone(),
        kind: FanoutEventKind::Started { goal, base_commit, verify_command, scope: spec.scope, tasks },
    })?;
    let fanout = FanoutState::find(&log, Some(&name))?;
    let log_guard = LogIntegrityGuard::capture(project, &log)?;
    drop(log);

    for task in &fanout.tasks {
        git.add_worktree(
            project,
            &get_worktree_path(project, &name, &task.name),
            Some(&task.branch),
            &fanout.base_commit,
        )?;
    }
    run_agents(project, &git, &fanout, launcher, timeout, log_guard)?;
    Ok((FanoutState::find(&project.read_log()?, Some(&name))?, uncommitted_file))
}

/// Runs each task's agent on its own thread, and appends each result to the log as it arrives.
fn run_agents<'a>(
    project: &'a Project,
    git: &GitRepository,
    fanout: &FanoutState,
    launcher: &AgentLauncher,
    timeout: Duration,
    mut log_guard: LogIntegrityGuard<'a>,
) -> Result<(), FanoutError> {
    thread::scope(|scope| {
        let (sender, receiver) = mpsc::channel();
        for task in &fanout.tasks {
            let sender = sender.clone();
            let prompt = build_task_prompt(fanout, task);
            let worktree = get_worktree_path(project, &fanout.name, &task.name);
            scope.spawn(move || {
                let agent_run = launcher.launch(AgentInvocation {
                    command: &task.agent_command,
                    working_directory: &worktree,
                    prompt: &prompt,
                    budget: task.budget_usd,
                    timeout,
                    run_id: task.run_id.as_deref(),
                });
                let _ = sender.send((task, agent_run));
            });
        }
        drop(sender);

        for (task, agent_run) in receiver {
            let mut result = collect_task_result(project, git, fanout, task, agent_run);
            if log_guard.restore_if_tampered(|entry| is_fanout_entry(entry, &fanout.name))? {
                result.error = Some("the log was tampered with while it ran, and has been restored".into());
            }
            let mut log = project.lock_log()?;
            let kind = FanoutEventKind::Finished { task: task.name.clone(), result };
            log.append(FanoutEvent { name: fanout.name.clone(), kind })?;
            log_guard = LogIntegrityGuard::capture(project, &log)?;
        }
        Ok(())
    })
}

/// Returns whether `entry` is about the fanout `name`. While its lock is held, such an entry from another process is
/// forged.
pub(super) fn is_fanout_entry(entry: &ProjectLogEntry<Value>, name: &Slug) -> bool {
    entry.subject == FanoutEvent::format_subject(name)
}

/// Validates `specs` and assigns each task a name, a branch and a run ID.
fn build_tasks(
    fanout: &Slug,
    specs: Vec<FanoutTaskSpec>,
    budget: Option<Usd>,
    launcher: &AgentLauncher,
) -> Result<Vec<FanoutTask>, RecordError> {
    if !(1..=MAX_TASKS).contains(&specs.len()) {
        return validation::reject_input(format!(
            "a fanout takes from 1 to {MAX_TASKS} tasks, from --agent or --tasks"
        ));
    }

    let mut tasks: Vec<FanoutTask> = Vec::new();
    for (spec, number) in specs.iter().zip(1..) {
        let is_named = |name: &Slug| specs.iter().any(|spec| spec.name.as_ref() == Some(name));
        let name =
            spec.name.clone().unwrap_or_else(|| Slug::generate_unique(&format!("task-{number}"), "task", is_named));
        if tasks.iter().any(|task| task.name == name) {
            return validation::reject_input(format!("task {number} is named {name}, as an earlier one is"));
        }
        tasks.push(FanoutTask {
            agent_command: validation::validate_command(&format!("the agent of task {number}"), &spec.agent)?,
            goal: validation::sanitize_optional_text(&format!("the goal of task {number}"), spec.goal.as_deref())?,
            budget_usd: spec.budget.or(budget),
            branch: format!("fanout/{fanout}/{name}"),
            run_id: launcher.generate_run_id(),
            result: None,
            is_merged: false,
            name,
        });
    }
    Ok(tasks)
}

/// Commits the work of `task` and lists its changes. An error is stored in the result, so that other tasks continue.
fn collect_task_result(
    project: &Project,
    git: &GitRepository,
    fanout: &FanoutState,
    task: &FanoutTask,
    agent_run: Result<AgentRunResult, AgentError>,
) -> FanoutTaskResult {
    let mut result = FanoutTaskResult::default();
    let collect = || {
        result.agent_run = Some(agent_run?);
        result.commit = git.commit_task_changes(project, &fanout.name, task)?;
        let changes =
            git.diff_from_merge_base(&fanout.base_commit, result.commit.as_ref().unwrap_or(&fanout.base_commit))?;
        result.changed_file_count = changes.len();
        result.files = changes.keys().take(MAX_RECORDED_FILES).map(|path| mask_secrets(path)).collect();
        Ok::<_, FanoutError>(())
    };
    let error = collect().err().map(|error| error.to_string());
    FanoutTaskResult { error, ..result }
}

fn build_task_prompt(fanout: &FanoutState, task: &FanoutTask) -> String {
    let budget = task.budget_usd.map(|budget| format!("You may spend at most {budget} USD."));
    let rules = [
        "Work in this directory, which is a git worktree of your own, and then exit. You need not commit.",
        "Other agents work beside you, so change only what your task needs.",
        "Your work counts only once it is merged with theirs and the check passes on the result.",
    ];
    let mut prompt = AgentPromptBuilder::new(&format!("Task {} of the fanout {}", task.name, fanout.name));
    prompt.add_rules("Rules", rules.into_iter().chain(budget.as_deref()));
    for (heading, text) in [("Goal", &fanout.goal), ("Your task", &task.goal), ("Check", &fanout.verify_command)] {
        prompt.add_untrusted_data(heading, text.as_deref().unwrap_or_default());
    }
    prompt.add_untrusted_data("Scope", &fanout.scope.format_lines().join("\n")).build()
}
