//! `sentinel review`: records reviews of the current files, and verifies them with checks.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_project::{
    records::{
        find_aggregate, iter_aggregates, review,
        review::{
            BlastRadiusArgs, CodeReview, CommonReviewArgs, ReviewAspects, ReviewBody, ReviewStatus, ReviewVerdict,
            ReviewVerificationMode, RiskStatus,
        },
    },
    workspace::SnapshotScope,
};
use sentinel_util::text::abbreviate_id;
use serde_json::json;

use crate::cli::{
    args::TimeoutArgs,
    check_report::CheckReport,
    confirm::{OwnerArgs, OwnerConfirmation},
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{TextBuilder, format_table_or, format_variant},
};

#[derive(clap::Args)]
pub(crate) struct ReviewArgs {
    #[command(subcommand)]
    command: ReviewCommand,
}

#[derive(clap::Subcommand)]
enum ReviewCommand {
    /// Record what a change could break, and why it will not
    BlastRadius {
        #[command(flatten)]
        common: CommonReviewArgs,
        #[command(flatten)]
        body: BlastRadiusArgs,
    },
    /// Run a review's merge command and each risk's check; exits with 2 unless all of them pass
    Prove {
        /// The review [default: the newest]
        name: Option<String>,
        /// A check to run as well as the merge command
        #[arg(long)]
        command: Option<String>,
        /// The verification mode; runtime, the strongest, needs a person to confirm that it tests the running program
        #[arg(long, default_value = "executed", ignore_case = true)]
        mode: ReviewVerificationMode,
        #[command(flatten)]
        timeout: TimeoutArgs,
        #[command(flatten)]
        owner: OwnerArgs,
    },
    /// Record an opinion of how maintainable the code is, which is never proof
    Create {
        #[command(flatten)]
        common: CommonReviewArgs,
        #[command(flatten)]
        aspects: ReviewAspects,
        /// A finding, as "path:line: text"
        #[arg(long = "finding", value_name = "FINDING")]
        findings: Vec<String>,
    },
    /// Show a review, and how much of it the current evidence supports
    Show {
        /// The review [default: the newest]
        name: Option<String>,
    },
    /// List the reviews, newest first
    List,
}

pub(crate) fn run(context: &CommandContext, args: ReviewArgs) -> Result<ExitCode> {
    let project = &context.open_project()?;
    let review = match args.command {
        ReviewCommand::BlastRadius { common, body } => review::create_blast_radius_review(project, &common, &body)?,
        ReviewCommand::Create { common, aspects, findings } => {
            review::create_opinion_review(project, &common, &aspects, &findings)?
        }
        ReviewCommand::Show { name } => find_aggregate(&project.read_log()?, name.as_deref())?,
        ReviewCommand::Prove { name, command, mode, timeout, owner } => {
            let name = name.as_deref();
            let command = command.as_deref();
            let confirmation = &OwnerConfirmation::new(context, &owner);
            let (status, runs) = review::verify_review(project, name, command, mode, timeout.duration, confirmation)?;
            let runs: Vec<_> = runs.into_iter().map(CheckReport::new).collect();
            let mut report = json!(status);
            report["runs"] = json!(runs);
            context.print_report(&report, |_| {
                runs.iter().map(CheckReport::format).chain([format_review(&status)]).collect::<Vec<_>>().join("\n")
            })?;
            return Ok(to_exit_code(status.failure_reason.is_none(), Failure::CheckFailed));
        }
        ReviewCommand::List => return list_reviews(context).map(|()| ExitCode::SUCCESS),
    };
    let status =
        review.compute_status(&project.read_log()?, &project.take_snapshot(SnapshotScope::Sources)?.digest())?;
    context.print_report(&status, format_review).map(|()| ExitCode::SUCCESS)
}

fn list_reviews(context: &CommandContext) -> Result<()> {
    let project = context.open_project()?;
    let log = project.read_log()?;
    let current_digest = project.take_snapshot(SnapshotScope::Sources)?.digest();
    let statuses = iter_aggregates::<CodeReview>(&log)
        .map(|review| review?.compute_status(&log, &current_digest))
        .collect::<Result<Vec<_>, _>>()?;
    let build_row = |ReviewStatus { review, verdict, depth, stale, .. }: &ReviewStatus| {
        let depth = depth.map_or("opinion".into(), |depth| depth.to_string());
        let files = if *stale { "stale" } else { "current" };
        vec![review.name.clone(), format_variant(verdict), depth, files.into(), review.paths.join(", ")]
    };
    let header = ["REVIEW", "VERDICT", "DEPTH", "FILES", "PATHS"];
    context.print_report(&statuses, |statuses| {
        format_table_or("There is no review yet.", &header, statuses.iter().map(build_row))
    })
}

fn format_review(status: &ReviewStatus) -> String {
    let review = &status.review;
    let mut text = TextBuilder::default();
    text.add_line(format_headline(status));
    text.add_detail("paths", Some(review.paths.join(", ")));
    match &review.body {
        ReviewBody::BlastRadius { safety_fact, merge_command, .. } => {
            text.add_detail("safety fact", Some(safety_fact)).add_detail("merge command", merge_command.as_ref());
            if status.verification_command != *merge_command {
                text.add_detail("also run", status.verification_command.as_ref());
            }
            text.add_detail("not proven", status.failure_reason.as_ref().map(ToString::to_string));
        }
        ReviewBody::Opinion { aspects, findings } => {
            text.add_details(aspects);
            for finding in findings {
                text.add_line(format!("  {}:{}: {}", finding.path, finding.line, finding.text));
            }
        }
    }
    for RiskStatus { id, risk, failure_reason } in &status.risks {
        let levels = format!("likelihood {}, impact {}", format_variant(risk.likelihood), format_variant(risk.impact));
        let state = format_variant(risk.disposition);
        text.add_line(format!("  {id} {}:{}: {} ({levels}): {state}", risk.path, risk.line, risk.failure_mode));
        text.add_detail("check", risk.check.as_deref().or(Some("none, so nothing can clear it")));
        text.add_detail("evidence", risk.evidence_id.as_deref().map(abbreviate_id));
        text.add_detail("not proven", failure_reason.as_ref().map(ToString::to_string));
    }
    text.build()
}

/// Formats the verdict of a review, and its depth: how strong its evidence is, on a scale of 1 to 5.
fn format_headline(status: &ReviewStatus) -> String {
    let marker = match status.verdict {
        ReviewVerdict::Pass => "[OK]",
        ReviewVerdict::Warn => "[WARN]",
        ReviewVerdict::Fail => "[FAIL]",
    };
    let assurance = match status.depth {
        None => "it is an opinion, never proof".into(),
        Some(depth @ ..4) => format!("depth {depth} of 5, claimed by the reviewer and not verified"),
        Some(4) => "depth 4 of 5: its checks passed".into(),
        Some(depth) => format!("depth {depth} of 5: its checks passed on the running program, as a person confirmed"),
    };
    let stale_note = if status.stale { " It is stale: files have changed since." } else { "" };
    let review = &status.review;
    format!("{marker} The review {} says {}; {assurance}.{stale_note}", review.name, format_variant(review.status))
}
