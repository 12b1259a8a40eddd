//! `sentinel verify`: records checks and claims, audits the log, or compares the files with a record.

mod ci;
mod drift;
mod receipt;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use sentinel_project::{
    Project,
    verify::{AttestedClaim, CheckRequest, mask_secrets},
};
use sentinel_util::text::{abbreviate_id, escape_unprintable};
use serde_json::json;

use crate::cli::{
    args::TimeoutArgs,
    check_report::CheckReport,
    context::CommandContext,
    output::{format_count, format_last_lines, print_line},
    records::get_log_exit_code,
};

#[derive(clap::Args)]
pub(crate) struct VerifyArgs {
    #[command(subcommand)]
    command: Option<VerifyCommand>,
    #[command(flatten)]
    drift_args: drift::DriftArgs,
    #[command(flatten)]
    ci_args: ci::CiArgs,
    #[command(flatten)]
    receipt_args: receipt::VerifyReceiptArgs,
}

#[derive(clap::Subcommand)]
enum VerifyCommand {
    /// Run a check from the project's root and record it; exits with 2 if it fails or proves nothing
    #[command(override_usage = "sentinel verify run [OPTIONS] \"COMMAND, in quotes\"")]
    Run {
        /// A shell command, in quotes
        command: String,
        /// The claim that the check is meant to prove
        #[arg(long, value_name = "TEXT")]
        claim: Option<String>,
        #[command(flatten)]
        timeout: TimeoutArgs,
        /// How much output to print: compact (the last lines, on failure) or full
        #[arg(long, default_value = "compact", value_parser = ["compact", "full"], ignore_case = true)]
        output: String,
    },
    /// Record an unverified claim, which is never proof
    Claim {
        /// The claim
        claim: String,
        /// The evidence for the claim
        evidence: String,
    },
    /// Check every record of the log against its hash; exits with 4 if the log is corrupt
    Log {
        /// Accept the corruption; every check then has to run again
        #[arg(long)]
        reseal: bool,
    },
}

pub(crate) fn run(context: &CommandContext, args: VerifyArgs) -> Result<ExitCode> {
    let Some(command) = args.command else {
        return match &args.receipt_args.receipt {
            Some(path) => receipt::run(context, path, &args.receipt_args),
            None if args.ci_args.ci => ci::run(context, args.ci_args),
            None => drift::run(context, &args.drift_args),
        };
    };
    ensure!(args.receipt_args.receipt.is_none(), "--receipt cannot be used with a subcommand");
    ensure!(
        !args.ci_args.ci && !args.drift_args.is_any_set(),
        "--ci, --dry-run and --accept cannot be used with a subcommand"
    );

    let project = context.open_project()?;
    match command {
        VerifyCommand::Run { command, claim, timeout, output } => {
            ensure!(!command.trim().is_empty(), "the command is empty");
            let request =
                CheckRequest { command: &command, claim: claim.as_deref(), timeout: timeout.duration, owner: None };
            run_check(context, &project, request, output.eq_ignore_ascii_case("full") && !context.json)
        }
        VerifyCommand::Claim { claim, evidence } => record_claim(context, &project, &claim, &evidence),
        VerifyCommand::Log { reseal } => audit_log(context, &project, reseal),
    }
}

fn run_check(
    context: &CommandContext,
    project: &Project,
    request: CheckRequest,
    prints_full_output: bool,
) -> Result<ExitCode> {
    let (entry, output) = request.run(project)?;
    for stream in [output.stdout, output.stderr] {
        if prints_full_output && !stream.is_empty() {
            print_line(&format_last_lines(&mask_secrets(&stream), usize::MAX))?;
        }
    }
    let report = CheckReport::new(entry);
    context
        .print_report(&report, if prints_full_output { CheckReport::format_headline } else { CheckReport::format })?;
    Ok(report.exit_code())
}

fn record_claim(context: &CommandContext, project: &Project, claim: &str, evidence: &str) -> Result<ExitCode> {
    ensure!(!claim.trim().is_empty() && !evidence.trim().is_empty(), "a claim and its evidence cannot be empty");
    let entry =
        project.lock_log()?.append(AttestedClaim { claim: mask_secrets(claim), evidence: mask_secrets(evidence) })?;
    context.print_report(&entry, |entry| {
        format!("[WARN] Recorded as {}. A claim is not proof, and completes nothing.", abbreviate_id(&entry.id))
    })?;
    Ok(ExitCode::SUCCESS)
}

fn audit_log(context: &CommandContext, project: &Project, should_reseal: bool) -> Result<ExitCode> {
    let accepted_corruption = if should_reseal { project.reseal_log()? } else { None };
    let log = project.audit_log()?;
    // In the JSON, `damage` describes the log's corruption, and `resealed` is whether `--reseal` accepted it.
    let report = json!({
        "ok": log.corruption().is_none(),
        "records": log.next_position(),
        "damage": log.corruption().map(ToString::to_string),
        "resealed": accepted_corruption.is_some(),
    });
    context.print_report(&report, |_| match (log.ensure_intact(), accepted_corruption) {
        (Err(error), _) => format!("[FAIL] {}", escape_unprintable(&error.to_string())),
        (_, Some(corruption)) => format!("[WARN] Accepted that {corruption}. No earlier check counts any more."),
        _ => format!("[OK] The log is intact, with {}.", format_count(log.next_position(), "record")),
    })?;
    Ok(get_log_exit_code(&log))
}
