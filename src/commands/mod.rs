//! Defines the command line and dispatches to one module for each command. A command only parses and prints.

mod approvals;
mod approve;
mod artifact;
mod attest;
mod ca;
mod campaign;
mod chat;
mod check_command;
mod check_file;
mod check_network;
mod check_payment;
mod classify;
mod completions;
mod demo;
mod deny;
mod design;
mod directory;
mod doctor;
mod dream;
mod env;
mod fanout;
mod harness;
mod health;
mod hook;
mod init;
mod ledger;
mod lesson;
mod lineage;
mod list_commands;
mod loop_fit;
mod mandate;
mod map;
mod mcp;
mod memory;
mod outcome;
mod pause;
mod payments;
mod plan;
mod policy;
mod prompt;
mod proxy;
mod receipt;
mod reconcile;
mod report;
mod research;
mod resume;
mod review;
mod route;
mod routescore;
mod run;
mod scan;
mod skills;
mod snapshot;
mod spend;
mod stats;
mod status;
mod step;
mod summary;
mod swd;
mod telemetry;
mod test_alert;
mod ui;
mod verify;
mod wallet;
mod workspace;
mod x402_receipt;

use std::{path::PathBuf, process::ExitCode};

use anyhow::{Result, ensure};
use clap::{Parser, Subcommand};
use sentinel_config::{PolicyFile, PolicyOverrides, home::HomeDirectory};
use sentinel_run::control::client::ControlClient;

use crate::cli::{
    context::CommandContext,
    error::{OWNER_ONLY_MESSAGE, report_error, report_plan_error, report_rejection},
    help::format_overview,
};

const GLOBAL_HEADING: &str = "Options for every command";

/// Holds AI agents to their payment budgets, and to proof of their work.
#[derive(Parser)]
#[command(name = "sentinel", version, max_term_width = 110)]
#[command(override_help = format_overview())]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// The directory for the policy, the CA and the ledger [default: sentinel in the platform's data directory]
    #[arg(
        long,
        global = true,
        env = "SENTINEL_HOME",
        hide_env_values = true,
        value_name = "DIR",
        help_heading = GLOBAL_HEADING
    )]
    home: Option<PathBuf>,
    /// A policy file to use instead of the home's sentinel.toml
    #[arg(
        long,
        global = true,
        env = "SENTINEL_POLICY",
        hide_env_values = true,
        value_name = "FILE",
        help_heading = GLOBAL_HEADING
    )]
    policy: Option<PathBuf>,
    /// The project to work in [default: the nearest enclosing directory with a .sentinel log or a .git]
    #[arg(
        long,
        global = true,
        env = "SENTINEL_PROJECT",
        hide_env_values = true,
        value_name = "DIR",
        help_heading = GLOBAL_HEADING
    )]
    project: Option<PathBuf>,
    /// Print JSON; for the proxy, logs too
    #[arg(long, global = true, help_heading = GLOBAL_HEADING)]
    json: bool,
}

#[derive(Subcommand)]
#[expect(clippy::enum_variant_names, reason = "each variant is named after its command, including `check-command`")]
enum Command {
    /// Run a built-in buyer and seller through the proxy, offline
    Demo,
    /// Create the home directory, with a commented policy to edit
    Init(init::InitArgs),
    /// Run an agent under a budget, with sentinel as its only route to the network
    Run(run::RunArgs),
    /// Run the proxy by itself
    Proxy(proxy::ProxyArgs),
    /// Print the environment variables that send an agent through the proxy
    Env(env::EnvArgs),
    /// Check the policy, CA, ledger, ports and sandbox, and that each runtime uses the proxy
    Doctor,
    /// Show today's spend against each budget
    Spend,
    /// List payments, show or release one, or decode a payment header
    Payments(payments::PaymentsArgs),
    /// Check payments on the chain: settle those that were used, and release those that expired
    Reconcile,
    /// Import the receipts of payments made outside sentinel, and count them as spend
    X402Receipt(x402_receipt::X402ReceiptArgs),
    /// List pending approval requests, and the decisions still in effect
    Approvals,
    /// Approve a request: once, up to an allowance, or by trusting its host
    Approve(approve::ApproveArgs),
    /// Deny a request, or revoke its approval or allowance
    Deny(deny::DenyArgs),
    /// Stop all payments; free traffic continues
    Pause,
    /// Allow payments again after a pause
    Resume(resume::ResumeArgs),
    /// Show the decision that a payment would get now
    CheckPayment(check_payment::CheckPaymentArgs),
    /// Create or import the key with which sentinel signs payments itself
    Wallet(wallet::WalletArgs),
    /// Create, add, list or revoke a mandate: a signed spending limit for an agent
    Mandate(mandate::MandateArgs),
    /// Enable, disable or read local telemetry
    Telemetry(telemetry::TelemetryArgs),
    /// Find paid services, and show how reliable each has been
    Routescore(routescore::RoutescoreArgs),
    /// Export your statistics on sellers, or import another sentinel's
    Directory(directory::DirectoryArgs),
    /// Commit to payments and work receipts in a bundle that others can verify
    Attest(attest::AttestArgs),
    /// Check whether an agent may run a shell command, without running it
    CheckCommand(check_command::CheckCommandArgs),
    /// Check whether an agent may read or write a file
    CheckFile(check_file::CheckFileArgs),
    /// Check whether an agent may reach a host
    CheckNetwork(check_network::CheckNetworkArgs),
    /// Scan for secrets, risky commands, prompt injection and unsafe workflows; exits with 2 on a finding
    Scan(scan::ScanArgs),
    /// Record the hashes of the project's files, before an agent works on them
    Snapshot(snapshot::SnapshotArgs),
    /// Record what changed since a snapshot, which checks ran, and what was spent
    Receipt(receipt::ReceiptArgs),
    /// Serve sentinel's checks as MCP tools on standard input and output, or relay other servers
    Mcp(mcp::McpArgs),
    /// Record a check as evidence; with no subcommand, compare the files with MEMORY.md and exit with 4 on drift
    Verify(verify::VerifyArgs),
    /// Create a plan whose steps are complete only when their checks pass, and verify them
    Plan(plan::PlanArgs),
    /// Start a step, complete it with evidence, or abandon it
    Step(step::StepArgs),
    /// Work through a long list of tasks, each verified like a step, carrying lessons forward
    Campaign(campaign::CampaignArgs),
    /// Handle or install the Claude Code hooks that guard tool calls and require steps to be verified
    Hook(hook::HookArgs),
    /// Run an agent in rounds until a check passes, within limits on rounds, cost and scope
    #[command(subcommand)]
    Outcome(outcome::OutcomeCommand),
    /// Run several agents in parallel, each in its own git worktree, and merge what passes
    #[command(subcommand)]
    Fanout(fanout::FanoutCommand),
    /// Show what is proven, stale or unproven, and the next action; exits with 4 if the log is corrupt
    Status,
    /// Count the project's records by kind
    Summary,
    /// List the activity since the last report
    Report(report::ReportArgs),
    /// List warnings that work may be incomplete; always exits with 0
    Harness,
    /// Print the state of the work and its rules, as a prompt for a new agent
    Prompt,
    /// Track the decisions that must be made before an idea becomes a plan
    Map(map::MapArgs),
    /// Record a review of the current files, and verify it with checks
    Review(review::ReviewArgs),
    /// Compare alternative solutions to a problem, and have a person approve one
    Design(design::DesignArgs),
    /// Record a question with its sources, claims and conclusion; it never counts as proof
    Research(research::ResearchArgs),
    /// Record what a record was derived from, and check whether that has changed
    #[command(subcommand)]
    Lineage(lineage::LineageCommand),
    /// Validate and show a workspace of several git checkouts
    #[command(subcommand)]
    Workspace(workspace::WorkspaceCommand),
    /// Store short notes under keys in MEMORY.md, and search it
    #[command(subcommand)]
    Memory(memory::MemoryCommand),
    /// Record lessons, for this project or for all
    #[command(subcommand)]
    Lesson(lesson::LessonCommand),
    /// Recommend a workflow for a task, from its description
    Route(route::RouteArgs),
    /// Recommend a model profile for a task, from its description
    Classify(classify::ClassifyArgs),
    /// Assess whether a task suits an unattended loop, from its description
    LoopFit(loop_fit::LoopFitArgs),
    /// Apply a model's file edits atomically, and list or undo them
    #[command(subcommand)]
    Swd(swd::SwdCommand),
    /// Find or remove the watermarks in a file, using a separate service
    Artifact(artifact::ArtifactArgs),
    /// Replace the old actions in MEMORY.md with a summary
    Dream(dream::DreamArgs),
    /// Work with a model that reads and edits the project, with every edit verified and every call metered
    Chat(Box<chat::ChatArgs>),
    /// List, show, create or check the skills that `chat -s` takes
    #[command(subcommand)]
    Skills(skills::SkillsCommand),
    /// Show model and x402 spend by agent, project, command and model
    Stats(stats::StatsArgs),
    /// Serve the dashboard, with or without a running proxy
    Ui(ui::UiArgs),
    /// Check the health of a running proxy, as a container's health check does; exits with 1 on failure
    Health(health::HealthArgs),
    /// Post a test message to the policy's webhook
    TestAlert,
    /// Back up or restore the ledger, or move it into PostgreSQL
    #[command(subcommand)]
    Ledger(ledger::LedgerCommand),
    /// Check a policy file, or replay history against one
    Policy(policy::PolicyArgs),
    /// Manage the certificate authority
    Ca(ca::CaArgs),
    /// List every command with a one-line description
    Commands,
    /// Print a completion script for a shell
    Completions(completions::CompletionsArgs),
}

impl Command {
    /// Returns whether an agent may use this command inside `sentinel run`. A new command is denied until listed here.
    fn is_allowed_inside_run(&self) -> bool {
        use Command::*;
        matches!(
            self,
            Demo | Run(_)
                | Env(_)
                | Spend
                | Payments(_)
                | Approvals
                | CheckPayment(_)
                | Routescore(_)
                | CheckCommand(_)
                | CheckFile(_)
                | CheckNetwork(_)
                | Scan(_)
                | Snapshot(_)
                | Receipt(_)
                | Mcp(_)
                | Verify(_)
                | Plan(_)
                | Step(_)
                | Campaign(_)
                | Hook(_)
                | Outcome(_)
                | Fanout(_)
                | Status
                | Summary
                | Report(_)
                | Harness
                | Prompt
                | Map(_)
                | Review(_)
                | Design(_)
                | Research(_)
                | Lineage(_)
                | Workspace(_)
                | Memory(_)
                | Lesson(_)
                | Route(_)
                | Classify(_)
                | LoopFit(_)
                | Swd(_)
                | Artifact(_)
                | Dream(_)
                | Chat(_)
                | Skills(_)
                | Stats(_)
                | Policy(_)
                | Commands
                | Completions(_)
        )
    }
}

/// Parses the process's arguments, runs the command, and returns its exit code.
pub fn main() -> ExitCode {
    sentinel_sandbox::run_supervisor_if_requested();
    sentinel_sandbox::process::run_subreaper_if_requested();
    let cli = Cli::parse();
    let is_json = cli.json;
    run_cli(cli).unwrap_or_else(|error| report_error(&error, is_json))
}

fn run_cli(cli: Cli) -> Result<ExitCode> {
    let parent_run = ControlClient::detect();
    let is_agent_command = cli.command.is_allowed_inside_run();
    ensure!(parent_run.is_none() || is_agent_command, OWNER_ONLY_MESSAGE);

    let home = HomeDirectory::locate(cli.home)?;
    let overrides = PolicyOverrides::from_variables(std::env::vars_os());
    let policy = PolicyFile { overrides, ..home.resolve_policy_file(cli.policy) };
    let context = CommandContext { home, policy, project: cli.project, json: cli.json, parent_run };
    if is_agent_command {
        // Opening the project recovers an interrupted batch of edits. A command that needs the project opens it again
        // and reports any failure.
        let _ = context.open_project();
    }
    dispatch_command(&context, cli.command)
}

fn dispatch_command(context: &CommandContext, command: Command) -> Result<ExitCode> {
    let success = |()| ExitCode::SUCCESS;
    match command {
        Command::Demo => demo::run(context).map(success),
        Command::Init(args) => init::run(context, args).map(success),
        Command::Run(args) => run::run(context, args),
        Command::Proxy(args) => proxy::run(context, args).map(success),
        Command::Env(args) => env::run(context, args).map(success),
        Command::Doctor => doctor::run(context),
        Command::Spend => spend::run(context).map(success),
        Command::Payments(args) => payments::run(context, args).map(success),
        Command::Reconcile => reconcile::run(context),
        Command::X402Receipt(args) => x402_receipt::run(context, args).map(success),
        Command::Approvals => approvals::run(context).map(success),
        Command::Approve(args) => approve::run(context, args).map(success),
        Command::Deny(args) => deny::run(context, args).map(success),
        Command::Pause => pause::run(context).map(success),
        Command::Resume(args) => resume::run(context, args).map(success),
        Command::CheckPayment(args) => check_payment::run(context, args),
        Command::Wallet(args) => wallet::run(context, args).map(success),
        Command::Mandate(args) => mandate::run(context, args),
        Command::Telemetry(args) => telemetry::run(context, args).map(success),
        Command::Routescore(args) => routescore::run(context, args),
        Command::Directory(args) => directory::run(context, args),
        Command::Attest(args) => attest::run(context, args),
        Command::CheckCommand(args) => check_command::run(context, args),
        Command::CheckFile(args) => check_file::run(context, args),
        Command::CheckNetwork(args) => check_network::run(context, args),
        Command::Scan(args) => scan::run(context, args),
        Command::Snapshot(args) => snapshot::run(context, args).map(success),
        Command::Receipt(args) => receipt::run(context, args).map(success),
        Command::Mcp(args) => mcp::run(context, args).map(success),
        Command::Verify(args) => verify::run(context, args),
        Command::Plan(args) => report_plan_error(context, plan::run(context, args)),
        Command::Step(args) => report_plan_error(context, step::run(context, args)),
        Command::Campaign(args) => report_plan_error(context, campaign::run(context, args)),
        Command::Hook(args) => report_plan_error(context, hook::run(context, args)),
        Command::Outcome(command) => outcome::run(context, command),
        Command::Fanout(command) => fanout::run(context, command),
        Command::Status => status::run(context),
        Command::Summary => summary::run(context),
        Command::Report(args) => report::run(context, args),
        Command::Harness => harness::run(context).map(success),
        Command::Prompt => prompt::run(context),
        Command::Map(args) => report_rejection(context, map::run(context, args)),
        Command::Review(args) => report_rejection(context, review::run(context, args)),
        Command::Design(args) => report_rejection(context, design::run(context, args).map(success)),
        Command::Research(args) => report_rejection(context, research::run(context, args).map(success)),
        Command::Lineage(command) => report_rejection(context, lineage::run(context, command).map(success)),
        Command::Workspace(command) => report_rejection(context, workspace::run(context, command).map(success)),
        Command::Memory(command) => report_rejection(context, memory::run(context, command).map(success)),
        Command::Lesson(command) => report_rejection(context, lesson::run(context, command).map(success)),
        Command::Route(args) => report_rejection(context, route::run(context, args).map(success)),
        Command::Classify(args) => report_rejection(context, classify::run(context, args).map(success)),
        Command::LoopFit(args) => report_rejection(context, loop_fit::run(context, args).map(success)),
        Command::Swd(command) => swd::run(context, command),
        Command::Artifact(args) => artifact::run(context, args),
        Command::Dream(args) => dream::run(context, args).map(success),
        Command::Chat(args) => chat::run(context, *args),
        Command::Skills(command) => skills::run(context, command),
        Command::Stats(args) => stats::run(context, args).map(success),
        Command::Ui(args) => ui::run(context, args).map(success),
        Command::Health(args) => health::run(context, args).map(success),
        Command::TestAlert => test_alert::run(context).map(success),
        Command::Ledger(command) => ledger::run(context, command).map(success),
        Command::Policy(args) => policy::run(context, args),
        Command::Ca(args) => ca::run(context, args).map(success),
        Command::Commands => list_commands::run(context).map(success),
        Command::Completions(args) => completions::run(context, args).map(success),
    }
}
