//! `sentinel run`: runs a command under a budget, and prints what it spent.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context as _, Result};
use sentinel_core::{
    money::Usd,
    policy::{AgentName, Policy, guards::PathAnchors},
};
use sentinel_net::transport::BoxError;
use sentinel_project::workspace::denied_paths;
use sentinel_proxy::reports::spend::RunSpendSummary;
use sentinel_run::launch::{RunHooks, RunOptions, run_nested, run_top_level};
use serde_json::json;
use tracing::Level;

use crate::cli::{
    args::NetworkAccessArgs,
    context::CommandContext,
    logging::{LogGuard, start_logging},
    output::{format_count, print_stderr},
    spend_format::format_run_spend,
};

const UNSANDBOXED_WARNING: &str = "sentinel: not confined, so the command can ignore the proxy, and read and change sentinel's files. \
                                   Requests to localhost are metered only with --allow-local or network.allow_private.";

#[derive(clap::Args)]
#[command(after_help = "Exits as the command did, or with 127 if it is not found and 126 if it cannot be executed.")]
pub(crate) struct RunArgs {
    /// The agent whose budget and name apply
    #[arg(long, value_name = "NAME")]
    agent: Option<AgentName>,
    /// The payment budget of this run, within the policy's budgets
    #[arg(long, value_name = "USD", allow_hyphen_values = true)]
    budget: Option<Usd>,
    /// Refuse further calls to models once this run's calls have cost this much
    #[arg(long, value_name = "USD", allow_hyphen_values = true)]
    model_budget: Option<Usd>,
    #[command(flatten)]
    network_access: NetworkAccessArgs,
    /// Set variables only, where the sandbox is unavailable; a program can then bypass the proxy
    #[arg(long)]
    no_isolate: bool,
    /// Append a line for each decision to this file
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    /// Keep the command from changing this file or directory
    #[arg(long, value_name = "PATH", conflicts_with = "no_isolate")]
    read_only: Vec<PathBuf>,
    /// Hide the files that the policy's filesystem.deny covers, such as .env and ~/.ssh
    #[arg(long, conflicts_with = "no_isolate")]
    hide_denied: bool,
    /// The run's id in the ledger, for a caller that reads and reports the spend itself
    #[arg(long, hide = true)]
    id: Option<String>,
    /// The program's name in `stats`, for a caller that runs it through a shell
    #[arg(long, hide = true, allow_hyphen_values = true)]
    named: Option<OsString>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
}

pub(crate) fn run(context: &CommandContext, args: RunArgs) -> Result<ExitCode> {
    let options = RunOptions {
        argv: args.command,
        agent: args.agent,
        budget: args.budget,
        model_budget: args.model_budget,
        allowed_local_ports: args.network_access.local_ports,
        allowed_tcp_endpoints: args.network_access.tcp_endpoints,
        is_sandboxed: !args.no_isolate,
        log_path: args.log,
        read_only_paths: args.read_only,
        hides_denied_paths: args.hide_denied,
        run_id: args.id,
        program_name: args.named,
    };
    let is_quiet = options.run_id.is_some();
    let outcome = match &context.parent_run {
        Some(parent_run) => run_nested(parent_run, &options)?,
        None => {
            let _log_guard = start_run_log(context, options.log_path.as_deref())?;
            run_top_level(&context.home, &context.policy, &options, &CliRunHooks { context, is_quiet })?
        }
    };

    // A nested run without a budget only restores the environment, as for an MCP server, so it has no summary.
    if !is_quiet && (!context.is_inside_run() || options.has_budget()) {
        // Standard output belongs to the command.
        print_stderr(&match outcome.spend {
            spend if context.json => json!(spend).to_string(),
            Some(spend) => format_summary(&spend),
            None => "sentinel: the ledger cannot be read, so there is no summary of this run.".into(),
        });
    }
    sentinel_sandbox::exit_with_status(outcome.status)
}

/// Logs every decision to `path` if it is given. Otherwise logs only errors, because the command owns the terminal.
fn start_run_log(context: &CommandContext, path: Option<&Path>) -> Result<LogGuard> {
    let Some(path) = path else { return Ok(start_logging(Level::ERROR, context.json, io::stderr())) };
    let file = File::options()
        .create(true)
        .append(true)
        .open(path)
        .with_context(|| format!("cannot write {}", path.display()))?;
    Ok(start_logging(Level::INFO, context.json, file))
}

struct CliRunHooks<'a> {
    context: &'a CommandContext,
    /// Set for a caller that passed `--id`, which reports to the user itself.
    is_quiet: bool,
}

impl RunHooks for CliRunHooks<'_> {
    fn find_project_root(&self) -> Option<PathBuf> {
        self.context.open_project().ok().map(|project| project.root)
    }

    fn find_denied_paths(&self, policy: &Policy) -> Result<Vec<PathBuf>, BoxError> {
        let project_root = &self.context.open_project()?.root;
        let user_home = &env::home_dir().unwrap_or_default();
        Ok(denied_paths::find_denied_paths(&policy.filesystem.deny, PathAnchors { project_root, user_home })?)
    }

    fn warn_unsandboxed(&self) {
        if !self.is_quiet {
            print_stderr(UNSANDBOXED_WARNING);
        }
    }
}

fn format_summary(spend: &RunSpendSummary) -> String {
    let refused_count: u64 = spend.refusal_counts.iter().map(|refusals| refusals.count).sum();
    let mut lines = vec![format!(
        "sentinel: spent {}; refused {}.",
        format_run_spend(spend),
        format_count(refused_count, "request")
    )];
    for refusals in &spend.refusal_counts {
        let host = refusals.host.as_ref().map_or("other hosts".into(), ToString::to_string);
        let approval_note = refusals.approval_id.as_ref().map(|id| format!(", request {id}")).unwrap_or_default();
        lines.push(format!("{:>8}  {}  {host}{approval_note}", refusals.count, refusals.code.as_str()));
    }
    if let Some(id) = spend.refusal_counts.iter().find_map(|refusals| refusals.approval_id.as_ref()) {
        lines.push(format!(
            "The owner can answer with `sentinel approve {id}`; `sentinel approvals` lists all pending requests."
        ));
    }
    lines.join("\n")
}
