//! Creates reviews, after validating every path, line and check run that they refer to.

use sentinel_config::parse_json;
use sentinel_util::text::quote_untrusted;

use super::{
    CodeReview, RecordedRisk, ReviewAspects, ReviewBody, ReviewError, ReviewEvent, ReviewFinding, ReviewRisk,
    ReviewVerdict, RiskDisposition, locations::SourceLocationResolver,
};
use crate::{
    Project, ProjectLog,
    lineage::LineageRef,
    records::{RecordError, Result, aggregate, validation},
    verify::{
        CheckRun,
        evidence::{CheckFailureReason, EvidenceRequirement, find_passing_run},
        hash_command,
    },
    workspace::SnapshotScope,
};

/// The minimum length of a run ID prefix that a risk may cite.
const MIN_ID_DIGITS: usize = 8;

/// The arguments that both kinds of review share.
#[derive(clap::Args)]
pub struct CommonReviewArgs {
    /// The reviewer's verdict
    #[arg(long, ignore_case = true)]
    pub status: ReviewVerdict,
    /// A file or directory that was reviewed, from the project's root
    #[arg(long = "path", value_name = "PATH", required = true, num_args = 1..)]
    pub paths: Vec<String>,
    /// The review's name, which must be unused
    #[arg(long)]
    pub name: Option<String>,
    /// The document under review, such as plan:export
    #[arg(long = "parent", value_name = "KIND:ID")]
    pub parents: Vec<LineageRef>,
}

/// The arguments of a blast radius review, which analyzes what a change could break.
#[derive(clap::Args)]
#[group(skip)]
pub struct BlastRadiusArgs {
    /// The one fact that makes the change safe
    #[arg(long, value_name = "TEXT")]
    pub(crate) safety_fact: String,
    /// A risk: failure_mode, path, line, likelihood and impact, and optionally disposition, check and evidence_id
    #[arg(long = "risk", value_name = "JSON")]
    pub(crate) risks: Vec<String>,
    /// A risk claimed to be cleared; the claim counts only with a passing check
    #[arg(long, value_name = "JSON")]
    pub(crate) cleared: Vec<String>,
    /// The check to pass before merging, which `review prove` runs
    #[arg(long, value_name = "COMMAND")]
    pub(crate) merge_command: Option<String>,
    /// 1 stated, 2 located in the code, 3 argued; only `review prove` gives more
    #[arg(long, value_name = "DEPTH", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=3))]
    pub(crate) proof_depth: u8,
}

/// Records a review of what a change could break, with its risks and the checks that clear them.
pub fn create_blast_radius_review(
    project: &Project,
    common_args: &CommonReviewArgs,
    input: &BlastRadiusArgs,
) -> Result<CodeReview> {
    let safety_fact = validation::sanitize_text("--safety-fact", &input.safety_fact)?;
    let merge_command = input
        .merge_command
        .as_deref()
        .map(|text| validation::validate_check_command("--merge-command", text))
        .transpose()?;
    create_review(project, common_args, &safety_fact.clone(), |resolver, tree_digest| {
        let log = project.read_log()?;
        let mut risks = Vec::new();
        for (flag, values, is_cleared) in [("--risk", &input.risks, false), ("--cleared", &input.cleared, true)] {
            for (number, json) in (1..).zip(validation::check_item_count(flag, values)?) {
                let recorded =
                    parse_risk(json, is_cleared, resolver).and_then(|risk| attach_evidence(&log, tree_digest, risk));
                risks.push(recorded.map_err(add_flag_context(flag, number))?);
            }
        }
        Ok(ReviewBody::BlastRadius { safety_fact, claimed_depth: input.proof_depth.clamp(1, 3), merge_command, risks })
    })
}

/// Records an opinion review, with `findings` in the form `path:line: text`.
pub fn create_opinion_review(
    project: &Project,
    common_args: &CommonReviewArgs,
    input: &ReviewAspects,
    findings: &[String],
) -> Result<CodeReview> {
    let aspects = ReviewAspects {
        interface_depth: validation::sanitize_text("--interface-depth", &input.interface_depth)?,
        locality: validation::sanitize_text("--locality", &input.locality)?,
        seam_count: validation::sanitize_text("--seam-count", &input.seam_count)?,
        deletion_cost: validation::sanitize_text("--deletion-cost", &input.deletion_cost)?,
        invalid_state_exclusion: validation::sanitize_text(
            "--invalid-state-exclusion",
            &input.invalid_state_exclusion,
        )?,
        test_validity: validation::sanitize_text("--test-validity", &input.test_validity)?,
    };
    create_review(project, common_args, "review", |resolver, _| {
        let resolve_finding = |text: &String| {
            let ReviewFinding { path, line, text } = parse_finding(text)?;
            Ok(ReviewFinding {
                path: resolver.resolve_line(&path, line)?,
                line,
                text: validation::sanitize_text("its text", &text)?,
            })
        };
        let findings = (1..).zip(validation::check_item_count("--finding", findings)?);
        let findings =
            findings.map(|(number, text)| resolve_finding(text).map_err(add_flag_context("--finding", number)));
        Ok(ReviewBody::Opinion { aspects, findings: findings.collect::<Result<_>>()? })
    })
}

/// Parses `path:line: text`. The path and the text may contain colons.
fn parse_finding(input: &str) -> Result<ReviewFinding> {
    let finding = input.match_indices(':').find_map(|(colon, _)| {
        let (line, text) = input[colon + 1..].split_once(':')?;
        Some(ReviewFinding {
            path: input[..colon].trim().into(),
            line: line.trim().parse().ok()?,
            text: text.trim().into(),
        })
    });
    finding
        .map_or_else(|| validation::reject_input(format!("{} is not \"path:line: text\"", quote_untrusted(input))), Ok)
}

/// Records a review of the current tree. `build_body` receives a location resolver and the tree's digest.
fn create_review(
    project: &Project,
    common_args: &CommonReviewArgs,
    title: &str,
    build_body: impl FnOnce(&SourceLocationResolver, &str) -> Result<ReviewBody>,
) -> Result<CodeReview> {
    let snapshot = project.take_snapshot(SnapshotScope::Sources)?;
    let resolver = SourceLocationResolver::new(&project.root, &snapshot);
    let tree_digest = snapshot.digest();
    let paths =
        validation::check_item_count("--path", &common_args.paths)?.iter().map(|path| resolver.resolve_path(path));
    let mut paths = paths.collect::<Result<Vec<_>, _>>()?;
    paths.sort_unstable();
    paths.dedup();

    let status = common_args.status;
    let body = build_body(&resolver, &tree_digest)?;
    let build_event = |parents| ReviewEvent::Created { status, paths, tree_digest, body, parents };
    aggregate::create_aggregate(project, common_args.name.as_deref(), title, &common_args.parents, build_event)
}

/// Parses and validates one risk. `is_cleared` means that it was given with `--cleared`.
fn parse_risk(json: &str, is_cleared: bool, resolver: &SourceLocationResolver) -> Result<ReviewRisk> {
    let input: ReviewRisk = parse_json(json).map_err(|error| RecordError::InvalidInput(error.to_string()))?;
    if is_cleared && input.disposition.is_some_and(|disposition| disposition != RiskDisposition::Cleared) {
        return validation::reject_input("its disposition is not cleared; give it with --risk");
    }
    let non_blank = |text: Option<String>| text.filter(|text| !text.trim().is_empty());
    Ok(ReviewRisk {
        failure_mode: validation::sanitize_text("failure_mode", &input.failure_mode)?,
        path: resolver.resolve_line(&input.path, input.line)?,
        disposition: if is_cleared { Some(RiskDisposition::Cleared) } else { input.disposition },
        check: non_blank(input.check)
            .map(|check| validation::validate_check_command("its check", &check))
            .transpose()?,
        evidence_id: non_blank(input.evidence_id),
        ..input
    })
}

/// Validates the run that `risk` cites, which must have passed on `tree_digest`. The run's command becomes the risk's
/// check, so that it can be run again.
fn attach_evidence(log: &ProjectLog, tree_digest: &str, mut risk: ReviewRisk) -> Result<RecordedRisk> {
    let Some(id) = risk.evidence_id.as_deref().map(|id| id.trim().to_lowercase()) else {
        return Ok(RecordedRisk { risk, evidence_owner: None });
    };
    if id.len() < MIN_ID_DIGITS {
        return Err(ReviewError::NoSuchEvidence(id).into());
    }
    let entry = log
        .iter_records::<CheckRun>()
        .rfind(|entry| entry.as_ref().map_or(true, |entry| entry.id.starts_with(&id)))
        .ok_or_else(|| ReviewError::NoSuchEvidence(id.clone()))??;
    let run = &entry.record;
    let command = risk.check.get_or_insert_with(|| run.command.trim().into());
    if hash_command(command) != run.command_sha256 {
        return Err(ReviewError::CommandMismatch(id).into());
    }

    let requirement = EvidenceRequirement {
        command: Some(command),
        owner: run.owner.as_deref().unwrap_or_default(),
        start_position: 0,
        tree_digest,
    };
    let latest_failure = find_passing_run(log, requirement)?.err();
    if let Some(failure) = run
        .failure_reason()
        .or((run.tree_digest != tree_digest).then_some(CheckFailureReason::Stale))
        .or(latest_failure)
    {
        return Err(ReviewError::InvalidEvidence { id, reason: failure }.into());
    }
    Ok(RecordedRisk { evidence_owner: run.owner.clone(), risk: ReviewRisk { evidence_id: Some(entry.id), ..risk } })
}

/// Returns a function that prefixes an input error with `flag` and the 1-based `number` of its occurrence.
fn add_flag_context(flag: &str, number: usize) -> impl Fn(RecordError) -> RecordError {
    move |error| match error {
        RecordError::Project(_) => error,
        error => RecordError::InvalidInput(format!("{flag} {number}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(256))]

        #[test]
        fn parses_finding_with_colons_in_path_and_text(
            path in "[a-zé/:]{0,9}[a-z]",
            line: u64,
            text in "[a-z0-9:]{1,9}",
        ) {
            prop_assert_eq!(
                parse_finding(&format!("{path}:{line}: {text}")).unwrap(),
                ReviewFinding { path, line, text }
            );
        }

        #[test]
        fn rejects_finding_without_line_number(text in "[^0-9]*") {
            prop_assert!(parse_finding(&text).is_err());
        }
    }
}
