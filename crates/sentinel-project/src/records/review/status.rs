//! Computes how well the current evidence supports a review.
//!
//! A review's *depth* rates the strength of its evidence, from 1 (only stated) to 5 (checked on the running program).

use serde::Serialize;

use super::{CodeReview, RecordedRisk, ReviewBody, ReviewRisk, ReviewVerdict, RiskDisposition};
use crate::{
    ProjectLog,
    records::{Result, iter_aggregates},
    verify::evidence::{CheckFailureReason, EvidenceRequirement, find_passing_run},
};

/// The depth of a review whose checks have passed.
const EXECUTED_DEPTH: u8 = 4;
/// The depth of a review whose passing check exercises the running program.
const RUNTIME_DEPTH: u8 = 5;
/// Only this many reviews are examined for staleness, because every old review is stale eventually.
const MAX_RECENT_REVIEWS: usize = 10;

/// A review and its current status.
#[derive(Debug, Serialize)]
pub struct ReviewStatus {
    /// The review.
    #[serde(flatten)]
    pub review: CodeReview,
    /// Whether files have changed since the review.
    pub stale: bool,
    /// The reviewer's verdict, but at best `warn` if the review is stale, a check has failed or a risk is not cleared.
    pub verdict: ReviewVerdict,
    /// The proof depth, from 1 to 5. An opinion has none.
    pub depth: Option<u8>,
    /// The command of the latest `review prove`.
    #[serde(rename = "proved_with")]
    pub verification_command: Option<String>,
    /// The first reason why that run does not increase the depth.
    #[serde(rename = "flaw")]
    pub failure_reason: Option<CheckFailureReason>,
    /// The status of each risk.
    pub risks: Vec<RiskStatus>,
}

/// A risk and its current status.
#[derive(Debug, Serialize)]
pub struct RiskStatus {
    /// The ID, such as `R1`.
    pub id: String,
    /// The risk, with its current disposition and evidence instead of those that its author stated.
    #[serde(flatten)]
    pub risk: ReviewRisk,
    /// Why the risk's check does not clear it.
    #[serde(rename = "flaw")]
    pub failure_reason: Option<CheckFailureReason>,
}

/// Returns the recent reviews that are stale for `current_digest`, newest first. A review is omitted if newer reviews
/// cover all of its paths.
pub fn find_stale_reviews(log: &ProjectLog, current_digest: &str) -> Result<Vec<CodeReview>> {
    let mut stale = Vec::new();
    let mut covered_paths = Vec::<String>::new();
    for review in iter_aggregates::<CodeReview>(log).take(MAX_RECENT_REVIEWS) {
        let review = review?;
        let is_covered = |path: &String| {
            covered_paths.iter().any(|prefix| prefix == "." || std::path::Path::new(path).starts_with(prefix))
        };
        let is_superseded = review.paths.iter().all(is_covered);
        covered_paths.extend(review.paths.iter().cloned());
        if review.is_stale(current_digest) && !is_superseded {
            stale.push(review);
        }
    }
    Ok(stale)
}

impl CodeReview {
    /// Computes the status of the review for the tree with `current_digest`. Fails if `log` is corrupt.
    pub fn compute_status(self, log: &ProjectLog, current_digest: &str) -> Result<ReviewStatus> {
        log.ensure_intact()?;
        let mut depth = None;
        let mut failure = None;
        let mut risks = Vec::new();
        if let ReviewBody::BlastRadius { claimed_depth, risks: recorded_risks, .. } = &self.body {
            depth = Some(*claimed_depth);
            if let Some(requested_command) = &self.verification_command {
                for command in self.list_check_commands(requested_command) {
                    failure =
                        failure.or(self.find_evidence(log, current_digest, command, &self.format_check_owner())?.err());
                }
                let verified_depth = if self.confirmed_runtime_commands.contains(requested_command) {
                    RUNTIME_DEPTH
                } else {
                    EXECUTED_DEPTH
                };
                if failure.is_none() {
                    depth = Some(verified_depth);
                }
            }
            for (number, recorded) in (1..).zip(recorded_risks) {
                risks.push(self.compute_risk_status(log, current_digest, format!("R{number}"), recorded)?);
            }
        }

        let stale = self.is_stale(current_digest);
        let has_open_risk = risks.iter().any(|status| status.risk.disposition != Some(RiskDisposition::Cleared));
        let verdict = self.status.max(if stale || has_open_risk || failure.is_some() {
            ReviewVerdict::Warn
        } else {
            ReviewVerdict::Pass
        });
        Ok(ReviewStatus {
            verification_command: self.verification_command.clone(),
            review: self,
            stale,
            verdict,
            depth,
            failure_reason: failure,
            risks,
        })
    }

    fn compute_risk_status(
        &self,
        log: &ProjectLog,
        current_digest: &str,
        id: String,
        recorded: &RecordedRisk,
    ) -> Result<RiskStatus> {
        let evidence = match &recorded.risk.check {
            Some(check) => match (
                self.find_evidence(log, current_digest, check, &self.format_check_owner())?,
                &recorded.evidence_owner,
            ) {
                (Err(_), Some(cited_owner)) => Some(self.find_evidence(log, current_digest, check, cited_owner)?),
                (evidence, _) => Some(evidence),
            },
            None => None,
        };
        let disposition = match (recorded.risk.disposition, &evidence) {
            (Some(RiskDisposition::Confirmed), _) => RiskDisposition::Confirmed,
            (_, Some(Ok(_))) => RiskDisposition::Cleared,
            _ => RiskDisposition::Unproven,
        };
        let evidence_id = evidence.clone().and_then(Result::ok);
        let failure = evidence.and_then(Result::err);
        Ok(RiskStatus {
            id,
            risk: ReviewRisk { disposition: Some(disposition), evidence_id, ..recorded.risk.clone() },
            failure_reason: failure,
        })
    }

    /// Returns the ID of a passing run of `command` on the reviewed tree. Another check's build output does not
    /// invalidate the run.
    fn find_evidence(
        &self,
        log: &ProjectLog,
        current_digest: &str,
        command: &str,
        owner: &str,
    ) -> Result<Result<String, CheckFailureReason>> {
        if self.is_stale(current_digest) {
            return Ok(Err(CheckFailureReason::Stale));
        }
        for tree_digest in self.iter_tree_digests() {
            let requirement = EvidenceRequirement { command: Some(command), owner, start_position: 0, tree_digest };
            match find_passing_run(log, requirement)? {
                Err(CheckFailureReason::Stale) => {}
                result => return Ok(result.map(|run| run.id)),
            }
        }
        Ok(Err(CheckFailureReason::Stale))
    }
}
