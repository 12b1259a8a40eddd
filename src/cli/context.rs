//! Gives commands access to the home, the policy, the ledger and the project, inside or outside a run.
//!
//! The home is sentinel's data directory. A process is inside a run if it is a descendant of `sentinel run`.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use sentinel_agent::runner::AgentLaunchConfig;
use sentinel_config::{PolicyFile, home::HomeDirectory};
use sentinel_core::{policy::Policy, refusal::PolicyDecision};
use sentinel_guard::{ExecutionContext, GuardIntent, GuardVerdict};
use sentinel_ledger::{Durability, LedgerError, LedgerLocation, LedgerStore, LedgerTransaction, SqlResult};
use sentinel_project::{Project, swd, swd::BatchEditor};
use sentinel_run::{
    control::{ControlRequest, client::ControlClient},
    query,
    query::ReportQuery,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::cli::{
    error::OWNER_ONLY_MESSAGE,
    output::{escape_json_for_terminal, print_line, print_stderr},
};

/// The global options and the execution environment of a command.
#[derive(Clone)]
pub(crate) struct CommandContext {
    pub home: HomeDirectory,
    pub policy: PolicyFile,
    /// The value of `--project`.
    pub project: Option<PathBuf>,
    /// Whether to print JSON instead of text.
    pub json: bool,
    /// The client for the run that this process is inside. If it is set, the home is never opened or created.
    pub parent_run: Option<ControlClient>,
}

impl CommandContext {
    pub(crate) fn is_inside_run(&self) -> bool {
        self.parent_run.is_some()
    }

    /// Fails if this process is inside a run, where the caller is an agent.
    pub(crate) fn require_owner(&self) -> Result<()> {
        ensure!(!self.is_inside_run(), OWNER_ONLY_MESSAGE);
        Ok(())
    }

    /// Prints `value` as JSON if `--json` is set, and otherwise as the text that `format_text` returns.
    pub(crate) fn print_report<T: Serialize>(&self, value: &T, format_text: impl FnOnce(&T) -> String) -> Result<()> {
        print_line(&if self.json {
            escape_json_for_terminal(&serde_json::to_string_pretty(value)?)
        } else {
            format_text(value)
        })
    }

    /// Prints a progress message. With `--json` it goes to standard error, so that standard output stays valid JSON.
    pub(crate) fn print_progress(&self, text: &str) -> Result<()> {
        if self.json {
            print_stderr(text);
            return Ok(());
        }
        print_line(text)
    }

    /// Opens the project, after recovering any batch of edits that was interrupted.
    pub(crate) fn open_project(&self) -> Result<Project> {
        self.open_project_at(None)
    }

    /// Like [`Self::open_project`], but `directory` takes precedence over `--project`.
    pub(crate) fn open_project_at(&self, directory: Option<&Path>) -> Result<Project> {
        let project = Project::find(directory.or(self.project.as_deref()))?;
        if let Some(recovery) = swd::recover_batch(&project, &self.protected_paths())? {
            print_stderr(&format!("[WARN] {recovery}"));
        }
        Ok(project)
    }

    /// Returns the paths of sentinel's own files, which agents must not access.
    pub(crate) fn protected_paths(&self) -> [&Path; 2] {
        [self.home.path(), &self.policy.path]
    }

    pub(crate) fn get_ledger_location(&self) -> Result<LedgerLocation> {
        Ok(LedgerLocation::from_policy(&self.home, &self.policy)?)
    }

    /// Returns the ledger's location, or `None` inside a run, where the ledger cannot be opened directly.
    pub(crate) fn get_local_ledger_location(&self) -> Result<Option<LedgerLocation>> {
        if self.is_inside_run() { Ok(None) } else { self.get_ledger_location().map(Some) }
    }

    /// Executes `query` through the enclosing run if there is one, and otherwise on the ledger.
    pub(crate) fn run_query<T: DeserializeOwned>(&self, query: ReportQuery) -> Result<T> {
        if let Some(parent_run) = &self.parent_run {
            return Ok(parent_run.connect_blocking()?.send_request(ControlRequest::Query(query))?);
        }
        let policy = match query {
            // These queries do not depend on the policy, so they work while it is invalid.
            ReportQuery::Payments { .. }
            | ReportQuery::Refusals { .. }
            | ReportQuery::Payment { .. }
            | ReportQuery::Approvals => Policy::default(),
            _ => self.policy.load_policy()?,
        };
        let result =
            self.read_ledger(|transaction| query::execute_query(transaction, &policy, None, query, Timestamp::now()))?;
        Ok(serde_json::from_value(result)?)
    }

    /// Runs `operation` in a read transaction.
    pub(crate) fn read_ledger<T>(&self, operation: impl FnOnce(&LedgerTransaction) -> SqlResult<T>) -> Result<T> {
        self.with_ledger_store(|store| store.read(operation))
    }

    /// Runs `operation` in a write transaction that is synced to disk.
    pub(crate) fn write_ledger<T>(&self, operation: impl FnOnce(&LedgerTransaction) -> SqlResult<T>) -> Result<T> {
        self.with_ledger_store(|store| store.write(Durability::Synced, operation))
    }

    fn with_ledger_store<T>(&self, operation: impl FnOnce(&mut LedgerStore) -> Result<T, LedgerError>) -> Result<T> {
        self.home.initialize()?;
        let mut store = LedgerStore::open(&self.get_ledger_location()?)?;
        let value = operation(&mut store)?;
        store.close();
        Ok(value)
    }

    /// Evaluates `intent` against the guard rules, as if issued from this process's working directory.
    pub(crate) fn check_intent(&self, intent: &GuardIntent) -> Result<GuardVerdict> {
        self.check_intent_at(&self.open_project()?.root, &env::current_dir()?, intent)
    }

    /// Evaluates `intent` as if issued from `working_directory`. It neither opens the ledger nor creates the home.
    pub(crate) fn check_intent_at(
        &self,
        project_root: &Path,
        working_directory: &Path,
        intent: &GuardIntent,
    ) -> Result<GuardVerdict> {
        self.evaluate_intent(&ExecutionContext::new(project_root, working_directory, &self.protected_paths()), intent)
    }

    fn evaluate_intent(&self, execution_context: &ExecutionContext, intent: &GuardIntent) -> Result<GuardVerdict> {
        let effects = sentinel_guard::analyze_intent(execution_context, intent);
        if self.is_inside_run() {
            return self.run_query(ReportQuery::Guard(effects.into_size_limited()));
        }
        Ok(sentinel_guard::evaluate_effects(&self.policy.load_policy()?, &effects))
    }

    /// Creates an editor for the project, which checks each edit against the current policy.
    pub(crate) fn create_editor(&self) -> Result<BatchEditor<'_>> {
        let project = self.open_project()?;
        let execution_context = ExecutionContext::new(&project.root, &project.root, &self.protected_paths());
        if !self.is_inside_run() {
            let policy = self.policy.load_policy()?;
            return Ok(BatchEditor::new(project, move |intent| {
                Ok(sentinel_guard::check_intent(&policy, &execution_context, intent))
            }));
        }
        Ok(BatchEditor::new(project, move |intent| {
            let mut verdict = self.evaluate_intent(&execution_context, intent)?;
            // Inside a run the agent chooses the flags, so `--allow-risky` cannot stand for the owner's approval.
            if verdict.decision != PolicyDecision::Allow {
                verdict.decision = PolicyDecision::Block;
            }
            Ok(verdict)
        }))
    }

    /// Returns the configuration that launches a sandboxed command under this context's home and policy.
    pub(crate) fn build_launch_config(&self) -> AgentLaunchConfig<'_> {
        AgentLaunchConfig {
            home: &self.home,
            policy_path: self.policy.is_required.then_some(self.policy.path.as_path()),
            ledger_location: None,
            control_client: self.parent_run.as_ref(),
            agent_name: None,
            allow_local: Vec::new(),
            allow_tcp: Vec::new(),
            no_isolate: false,
            read_only_paths: Vec::new(),
        }
    }
}
