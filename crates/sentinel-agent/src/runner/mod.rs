//! Runs an agent's command under `sentinel run`, passes it a prompt, and measures what it spent.
//!
//! The spend comes from the ledger or the outer proxy, never from the agent, so it is known even if the agent is
//! killed.

mod cost;
pub(crate) mod log_integrity;
pub mod prompt;

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use jiff::Timestamp;
use sentinel_config::home::HomeDirectory;
use sentinel_core::{host::HostPort, money::Usd, policy::AgentName};
use sentinel_ledger::{
    LedgerLocation, LedgerStore,
    totals::{TotalScope, to_utc_date},
};
use sentinel_project::{Project, verify};
use sentinel_proxy::reports::spend::RunSpendSummary;
use sentinel_run::control::{
    ControlRequest, RunMembership,
    client::{ControlClient, ControlError},
};
use sentinel_sandbox::process::{ProcessJob, TerminationReason, build_shell_argv};
use sentinel_util::random;
use serde::{Deserialize, Serialize};

pub use self::cost::AgentCost;
pub(crate) use self::cost::MeasuredSpend;

/// The variable that holds the path of the prompt file. `sentinel run` removes variables that start with `SENTINEL_`.
pub(crate) const PROMPT_FILE_ENV_VAR: &str = "AGENT_BRIEF";
const PREFLIGHT_TIMEOUT: Duration = Duration::from_secs(60);

/// The reason why a command could not be started under `sentinel run`.
#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    /// The process could not be spawned.
    #[error("{}", self.format_message("the agent", "--as"))]
    Io(io::Error),
    /// The preflight `sentinel run` failed with this message.
    #[error("{}", self.format_message("the agent", "--as"))]
    StartFailed(String),
    /// The outer proxy could not be reached, or rejected the request.
    #[error(transparent)]
    Control(#[from] ControlError),
}

// The message already includes the cause, so it is not also a `source`, which would be printed a second time.
impl From<io::Error> for AgentError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl AgentError {
    /// Formats the error for a caller's own interface. `subject` names the command, such as "a server". `agent_option`
    /// names the caller's equivalent of `sentinel run --agent`.
    pub fn format_message(&self, subject: &str, agent_option: &str) -> String {
        match self {
            Self::Io(cause) => format!("cannot start {subject}: {cause}"),
            Self::StartFailed(cause) => {
                format!("`sentinel run` cannot start {subject}: {}", cause.replace("--agent", agent_option))
            }
            Self::Control(cause) => cause.to_string(),
        }
    }
}

/// The options that are passed to `sentinel run`.
pub struct AgentLaunchConfig<'a> {
    /// Sentinel's home directory.
    pub home: &'a HomeDirectory,
    /// The policy file, if it is not the default one.
    pub policy_path: Option<&'a Path>,
    /// The ledger, or `None` if this process cannot access it.
    pub ledger_location: Option<LedgerLocation>,
    /// The control connection of the enclosing run, if this process is inside one.
    pub control_client: Option<&'a ControlClient>,
    /// The agent whose budget is charged.
    pub agent_name: Option<AgentName>,
    /// The loopback ports that the command may connect to.
    pub allow_local: Vec<u16>,
    /// The TCP endpoints that the command may connect to.
    pub allow_tcp: Vec<HostPort>,
    /// Whether to run without a sandbox.
    pub no_isolate: bool,
    /// The paths that are read-only in a dedicated sandbox.
    pub read_only_paths: Vec<PathBuf>,
}

/// How an agent is isolated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", tag = "kind", content = "reason")]
pub enum AgentSandboxMode {
    /// The agent has its own sandbox.
    #[serde(rename = "own")]
    Dedicated,
    /// The agent shares the sandbox of the enclosing run with this process.
    #[serde(rename = "shared")]
    Inherited,
    /// The agent has no sandbox, for this reason.
    #[serde(rename = "none")]
    Disabled(String),
}

/// Builds and runs `sentinel run` commands.
pub struct AgentLauncher<'a> {
    config: AgentLaunchConfig<'a>,
    /// The project to which spend is attributed, even if the agent works in a copy of it.
    project_root: PathBuf,
    /// The isolation that launched commands get.
    pub sandbox_mode: AgentSandboxMode,
    /// Whether a dedicated sandbox hides the files in `filesystem.deny`.
    pub hides_denied_paths: bool,
    /// Whether the checks of an agent's work also run in a dedicated sandbox.
    pub sandboxes_checks: bool,
}

/// One execution of an agent.
pub struct AgentInvocation<'a> {
    /// The shell command that starts the agent.
    pub command: &'a str,
    /// The directory in which it runs.
    pub working_directory: &'a Path,
    /// The text passed on standard input and in the prompt file.
    pub prompt: &'a str,
    /// The spending limit.
    pub budget: Option<Usd>,
    /// The time after which the agent is killed.
    pub timeout: Duration,
    /// The ID from [`AgentLauncher::generate_run_id`].
    pub run_id: Option<&'a str>,
}

/// How an agent's process ended. This is never evidence that its work is correct.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AgentRunResult {
    /// The exit status.
    pub exit_code: i32,
    /// The reason why sentinel killed the process, if it did.
    #[serde(rename = "cut_off")]
    pub termination_reason: Option<TerminationReason>,
    /// The wall-clock duration.
    pub duration_ms: u64,
    /// The isolation that it had.
    #[serde(rename = "confinement")]
    pub sandbox_mode: AgentSandboxMode,
    /// What it spent.
    pub cost: AgentCost,
    /// The end of its standard output, with secrets masked.
    pub stdout: String,
    /// The end of its standard error, with secrets masked.
    pub stderr: String,
}

impl<'a> AgentLauncher<'a> {
    /// Determines the available sandbox mode and performs a preflight run in `directory`, so that an invalid policy
    /// fails before any round or budget is used.
    pub fn prepare(config: AgentLaunchConfig<'a>, directory: &Path) -> Result<Self, AgentError> {
        let sandbox_mode = detect_sandbox_mode(&config)?;
        let project_root = Project::find_enclosing(&std::path::absolute(directory)?).root;
        let launcher = Self { config, project_root, sandbox_mode, hides_denied_paths: false, sandboxes_checks: true };
        let argv = launcher.build_argv(launcher.generate_run_id().as_deref(), None, "true")?;
        let preflight = ProcessJob::new(argv, directory, PREFLIGHT_TIMEOUT).run()?;
        if preflight.exit_code != 0 {
            let cause = verify::mask_output_tail(preflight.stderr.trim().trim_start_matches("error: "));
            return Err(AgentError::StartFailed(cause.replace('\n', " ")));
        }
        Ok(launcher)
    }

    /// Generates a run ID that can be logged before the run starts. Returns `None` inside a run, where the outer proxy
    /// assigns the ID.
    pub fn generate_run_id(&self) -> Option<String> {
        self.config.control_client.is_none().then(random::generate_hex::<8>)
    }

    /// Runs the agent until it exits or times out, and returns its output and cost.
    pub(crate) fn launch(&self, invocation: AgentInvocation) -> Result<AgentRunResult, AgentError> {
        let AgentInvocation { command, working_directory: directory, prompt, budget, timeout, run_id } = invocation;
        let mut prompt_file = tempfile::Builder::new().prefix("sentinel-brief-").suffix(".md").tempfile()?;
        prompt_file.write_all(prompt.as_bytes())?;
        let mut job = ProcessJob::new(self.build_argv(run_id, budget, command)?, directory, timeout);
        job.stdin_path = Some(prompt_file.path());
        job.env_vars.push((PROMPT_FILE_ENV_VAR.into(), prompt_file.path().into()));

        // The nested run lasts as long as this connection, which is also the only one that may query its spend.
        let mut nested_run = self.config.control_client.map(ControlClient::connect_blocking).transpose()?;
        if let Some(nested_run) = &mut nested_run {
            let RunMembership { environment, .. } =
                nested_run.send_request(ControlRequest::OpenNestedRun { budget, model_budget: None })?;
            job.env_vars
                .extend(environment.build_variables().into_iter().map(|(name, value)| (name.into(), value.into())));
        }

        let output = job.run()?;
        let measured = match &mut nested_run {
            Some(nested_run) => nested_run
                .send_request::<RunSpendSummary>(ControlRequest::GetRunSummary)
                .ok()
                .map(|summary| MeasuredSpend { payments_usd: summary.spent_usd, model_totals: summary.models }),
            None => run_id.and_then(|run_id| read_run_spend(self.config.ledger_location.as_ref()?, run_id)),
        };

        let is_sandboxed = self.sandbox_mode.is_sandboxed();
        Ok(AgentRunResult {
            exit_code: output.exit_code,
            termination_reason: output.termination_reason,
            duration_ms: output.duration.as_millis() as u64,
            sandbox_mode: self.sandbox_mode.clone(),
            cost: AgentCost::calculate(
                measured,
                cost::parse_reported_cost(&[&output.stdout, &output.stderr]),
                budget,
                is_sandboxed,
            ),
            stdout: verify::mask_output_tail(&output.stdout),
            stderr: verify::mask_output_tail(&output.stderr),
        })
    }

    /// Returns the argument prefix that runs a check inside the agent's run, since the check executes the agent's code.
    /// It is empty without a dedicated sandbox. An enclosing run already contains the check.
    pub(crate) fn build_check_prefix(&self, run_id: Option<&str>, budget: Option<Usd>) -> io::Result<Vec<OsString>> {
        if self.sandboxes_checks && self.sandbox_mode == AgentSandboxMode::Dedicated {
            self.build_command_prefix(run_id, budget)
        } else {
            Ok(Vec::new())
        }
    }

    /// Returns the cost of `agent_run`, including what the run `run_id` has spent since the agent exited.
    pub(crate) fn recalculate_cost(
        &self,
        agent_run: &AgentRunResult,
        run_id: Option<&str>,
        budget: Option<Usd>,
    ) -> AgentCost {
        let Some(run_id) = run_id else { return agent_run.cost };
        let measured = self.config.ledger_location.as_ref().and_then(|ledger| read_run_spend(ledger, run_id));
        AgentCost::calculate(measured, agent_run.cost.reported_usd, budget, self.sandbox_mode.is_sandboxed())
    }

    /// Returns the arguments that run the shell `command` under `sentinel run`, with `run_id` and `budget`.
    pub fn build_argv(&self, run_id: Option<&str>, budget: Option<Usd>, command: &str) -> io::Result<Vec<OsString>> {
        let mut prefix = self.build_command_prefix(run_id, budget)?;
        // Label the run with the program name. A leading assignment may hold spaces and secrets, so such a command
        // keeps the shell's name.
        if let Some(program) = command.split_whitespace().next().filter(|word| !word.contains('=')) {
            // Insert the option after the executable and `run`.
            prefix.splice(2..2, ["--named".into(), program.into()]);
        }
        Ok([prefix, build_shell_argv(command)].concat())
    }

    /// Returns the arguments that run whatever program follows them under `sentinel run`, with `run_id` and `budget`.
    pub fn build_command_prefix(&self, run_id: Option<&str>, budget: Option<Usd>) -> io::Result<Vec<OsString>> {
        let config = &self.config;
        let has_dedicated_sandbox = self.sandbox_mode == AgentSandboxMode::Dedicated;
        let mut argv = vec![env::current_exe()?.into(), "run".into()];
        let mut add_option = |name: &str, value: OsString| argv.extend([name.into(), value]);
        if let Some(name) = &config.agent_name {
            add_option("--agent", name.as_str().into());
        }

        for port in &config.allow_local {
            add_option("--allow-local", port.to_string().into());
        }
        for endpoint in &config.allow_tcp {
            add_option("--allow-tcp", endpoint.to_string().into());
        }

        if config.control_client.is_none() {
            // The command runs in another directory, so every path must be absolute.
            add_option("--home", config.home.path().into());
            add_option("--project", self.project_root.clone().into());
            if let Some(path) = config.policy_path {
                add_option("--policy", std::path::absolute(path)?.into());
            }
            if let Some(run_id) = run_id {
                add_option("--id", run_id.into());
            }
            if let Some(budget) = budget {
                add_option("--budget", budget.to_string().into());
            }
            if has_dedicated_sandbox {
                for path in &config.read_only_paths {
                    add_option("--read-only", path.into());
                }
            } else {
                argv.push("--no-isolate".into());
            }
        }

        if self.hides_denied_paths && has_dedicated_sandbox {
            argv.push("--hide-denied".into());
        }
        argv.push("--".into());
        Ok(argv)
    }
}

/// Returns the strongest isolation that `config`, the enclosing run and the operating system allow.
fn detect_sandbox_mode(config: &AgentLaunchConfig) -> Result<AgentSandboxMode, AgentError> {
    if let Some(control_client) = config.control_client {
        let membership: RunMembership = control_client.connect_blocking()?.send_request(ControlRequest::JoinRun)?;
        if membership.is_sandboxed {
            return Ok(AgentSandboxMode::Inherited);
        }
        return Ok(AgentSandboxMode::Disabled("the enclosing run is not sandboxed".into()));
    }
    if config.no_isolate {
        return Ok(AgentSandboxMode::Disabled("--no-isolate was given".into()));
    }
    match sentinel_sandbox::probe_sandbox_support() {
        Ok(()) => Ok(AgentSandboxMode::Dedicated),
        Err(error) => Ok(AgentSandboxMode::Disabled(error.to_string())),
    }
}

/// Returns what the proxy measured for `run_id`, or `None` if `ledger` cannot be read.
pub(crate) fn read_run_spend(ledger: &LedgerLocation, run_id: &str) -> Option<MeasuredSpend> {
    let mut store = LedgerStore::open_existing(ledger).ok()?;
    let now = Timestamp::now();
    let totals = store.read(|transaction| {
        Ok((
            transaction.get_total(TotalScope::Run(run_id), to_utc_date(now))?,
            transaction.summarize_run_model_calls(run_id, now)?,
        ))
    });
    totals.ok().map(|(payments, model_totals)| MeasuredSpend { payments_usd: payments.usd, model_totals })
}

impl AgentSandboxMode {
    /// Returns whether the proxy is the agent's only route to the network.
    pub fn is_sandboxed(&self) -> bool {
        !matches!(self, Self::Disabled(_))
    }

    /// Returns a warning for the owner unless the agent has a dedicated sandbox.
    pub fn format_warning(&self) -> Option<String> {
        match self {
            Self::Dedicated => None,
            Self::Inherited => Some(
                "The agent shares the sandbox of the outer run. An agent that uses that run's token is limited by the \
                 outer budget alone."
                    .into(),
            ),
            Self::Disabled(reason) => Some(format!(
                "The agent is not confined ({reason}). It can bypass the proxy, so its spend may go unmeasured, and \
                 it can change sentinel's own files."
            )),
        }
    }
}
