//! Reviews: an assessment of a change, bound to the reviewed tree, and the checks that support it.
//!
//! A review's *depth* rates its evidence: 1 stated, 2 located in the code, 3 argued, 4 its checks passed, and 5 a check
//! exercised the running program.
//!
//! A review is immutable. Its depth and the status of its risks are recomputed from the evidence on every read.

mod creation;
mod locations;
mod status;
mod verification;

use jiff::Timestamp;
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};

pub use self::{
    creation::{BlastRadiusArgs, CommonReviewArgs, create_blast_radius_review, create_opinion_review},
    status::{ReviewStatus, RiskStatus, find_stale_reviews},
    verification::{ReviewVerificationMode, verify_review},
};
use super::Aggregate;
use crate::{
    lineage::{LineageKind, PinnedParent},
    verify::evidence::CheckFailureReason,
};

/// Why a review cannot be created or verified.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReviewError {
    /// The path is outside the project.
    #[error("{} is outside the project", quote_untrusted(.0))]
    OutsideProject(String),
    /// The path is neither a source nor a deleted file.
    #[error("{} is not among the project's sources, nor a file that git knows to have been deleted", quote_untrusted(.0))]
    NoSuchPath(String),
    /// A line was given for a path that is not a readable file.
    #[error("{} is not a text file", quote_untrusted(.0))]
    NotAFile(String),
    /// The line number is out of range.
    #[error("{} has no line {line}; it has {line_count}", quote_untrusted(path))]
    NoSuchLine {
        /// The file.
        path: String,
        /// The requested line.
        line: u64,
        /// The number of lines in the file.
        line_count: u64,
    },
    /// No check run has this ID prefix.
    #[error("no check was recorded with an id that starts with {}; give at least 8 of its digits", quote_untrusted(.0))]
    NoSuchEvidence(String),
    /// The cited run is not valid evidence.
    #[error("the evidence {id} does not count: {reason}")]
    InvalidEvidence {
        /// The cited ID.
        id: String,
        /// Why the run does not count.
        reason: CheckFailureReason,
    },
    /// The run with this ID has a different command than the risk's check.
    #[error("the evidence {0} is a run of another command than the risk's check")]
    CommandMismatch(String),
    /// The review with this name is an opinion.
    #[error("{0} is an opinion, which no check can prove; use `sentinel review blast-radius`")]
    NotVerifiable(String),
    /// Files have changed since the review with this name.
    #[error("the review {0} is stale, since files have changed; review them again under a new name")]
    Stale(String),
    /// There is no command to run.
    #[error("the review has no merge command; name a check with --command")]
    NoCommand,
}

/// A recorded review.
#[derive(Clone, Debug, Serialize)]
pub struct CodeReview {
    /// The unique name.
    pub name: String,
    /// When the review was created.
    pub created_at: Timestamp,
    /// The reviewer's own verdict.
    pub status: ReviewVerdict,
    /// The reviewed files and directories.
    pub paths: Vec<String>,
    /// The digest of the reviewed tree.
    #[serde(rename = "tree")]
    pub tree_digest: String,
    /// The content, which depends on the kind of review.
    #[serde(flatten)]
    pub body: ReviewBody,
    /// The digests of the workspace after its checks ran, which differ from `tree_digest` only in build output.
    #[serde(skip)]
    rebuilt_tree_digests: Vec<String>,
    /// The command of the latest `review prove`.
    #[serde(skip)]
    verification_command: Option<String>,
    /// The commands that the user confirmed to exercise the running program.
    #[serde(skip)]
    confirmed_runtime_commands: Vec<String>,
}

/// The verdict of a review, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum ReviewVerdict {
    Pass,
    Warn,
    Fail,
}

/// The content of a review.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ReviewBody {
    /// An analysis of what the change could break, which checks can verify.
    BlastRadius {
        /// The fact that makes the change safe.
        safety_fact: String,
        /// The depth that the reviewer claims, from 1 to 3. These depths require no check.
        claimed_depth: u8,
        /// The check that must pass before merging.
        merge_command: Option<String>,
        /// The risks as the reviewer stated them.
        #[serde(rename = "claimed_risks")]
        risks: Vec<RecordedRisk>,
    },
    /// A design assessment, which no check can verify.
    Opinion {
        /// The assessment of each aspect.
        aspects: ReviewAspects,
        /// Comments on specific lines.
        findings: Vec<ReviewFinding>,
    },
}

/// A risk as it is stored in a review.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordedRisk {
    pub(crate) risk: ReviewRisk,
    /// The work item, such as `plan:export/2`, for which the cited check was run.
    evidence_owner: Option<String>,
}

/// A way in which a change could fail.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReviewRisk {
    /// What would go wrong.
    pub failure_mode: String,
    /// The file where it would happen.
    pub path: String,
    /// The 1-based line in that file.
    pub line: u64,
    /// How likely the failure is.
    pub likelihood: RatingLevel,
    /// How severe the failure would be.
    pub impact: RatingLevel,
    /// Whether the risk is confirmed, cleared or unproven.
    pub disposition: Option<RiskDisposition>,
    /// A command that passes if the failure does not occur.
    pub check: Option<String>,
    /// The ID, or an ID prefix, of a passing run of the check.
    pub evidence_id: Option<String>,
}

/// A rating on a three-level scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum RatingLevel {
    Low,
    Medium,
    High,
}

/// What is known about a risk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RiskDisposition {
    /// The failure does occur.
    Confirmed,
    /// A passing check rules it out.
    Cleared,
    /// It is neither confirmed nor cleared.
    Unproven,
}

/// The aspects that an opinion review assesses.
#[derive(Clone, Debug, Serialize, Deserialize, clap::Args)]
pub struct ReviewAspects {
    /// How much the interface hides
    #[arg(long, value_name = "TEXT")]
    pub(crate) interface_depth: String,
    /// How well it keeps code that changes together in one module
    #[arg(long, value_name = "TEXT")]
    pub(crate) locality: String,
    /// How many seams it adds, and whether each is needed
    #[arg(long, value_name = "TEXT")]
    pub(crate) seam_count: String,
    /// The cost of removing it
    #[arg(long, value_name = "TEXT")]
    pub(crate) deletion_cost: String,
    /// Which invalid states it makes impossible
    #[arg(long, value_name = "TEXT")]
    pub(crate) invalid_state_exclusion: String,
    /// Whether its tests would catch a bug
    #[arg(long, value_name = "TEXT")]
    pub(crate) test_validity: String,
}

/// A comment on one line.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReviewFinding {
    /// The path relative to the project root.
    pub path: String,
    /// The 1-based line number.
    pub line: u64,
    /// The comment.
    pub text: String,
}

/// An event in the history of a review.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum ReviewEvent {
    /// The review was created.
    Created {
        /// The reviewer's own verdict.
        status: ReviewVerdict,
        /// The reviewed files and directories.
        paths: Vec<String>,
        /// The digest of the reviewed tree.
        #[serde(rename = "tree")]
        tree_digest: String,
        /// The content.
        body: ReviewBody,
        /// The documents under review.
        parents: Vec<PinnedParent>,
    },
    /// The review's checks were run. Their results are in their own records.
    Checked {
        /// The digest of the reviewed tree.
        #[serde(rename = "tree")]
        tree_digest: String,
        /// The command that was requested.
        command: String,
        /// What the command demonstrates.
        mode: ReviewVerificationMode,
        /// The digests of the workspace after each check ran, if only build output changed.
        #[serde(rename = "rebuilt")]
        rebuilt_tree_digests: Vec<String>,
    },
}

impl Aggregate for CodeReview {
    const KIND: LineageKind = LineageKind::Review;
    type Event = ReviewEvent;

    fn from_creation_event(name: &str, created_at: Timestamp, event: &ReviewEvent) -> Option<Self> {
        let ReviewEvent::Created { status, paths, tree_digest, body, .. } = event else { return None };
        Some(Self {
            name: name.into(),
            created_at,
            status: *status,
            paths: paths.clone(),
            tree_digest: tree_digest.clone(),
            body: body.clone(),
            rebuilt_tree_digests: Vec::new(),
            verification_command: None,
            confirmed_runtime_commands: Vec::new(),
        })
    }

    fn apply_event(&mut self, event: ReviewEvent, _: usize) {
        // Another branch may have used the same name for a review of a different tree.
        if let ReviewEvent::Checked { tree_digest, command, mode, rebuilt_tree_digests } = event
            && tree_digest == self.tree_digest
        {
            self.rebuilt_tree_digests.extend(rebuilt_tree_digests);
            if mode == ReviewVerificationMode::Runtime {
                self.confirmed_runtime_commands.push(command.clone());
            }
            self.verification_command = Some(command);
        }
    }

    fn name(&self) -> &str {
        &self.name
    }
}

impl CodeReview {
    /// Returns whether the tree with `current_digest` differs from the reviewed one, apart from its checks' build
    /// output.
    pub(crate) fn is_stale(&self, current_digest: &str) -> bool {
        self.iter_tree_digests().all(|tree_digest| tree_digest != current_digest)
    }

    fn iter_tree_digests(&self) -> impl Iterator<Item = &String> {
        [&self.tree_digest].into_iter().chain(&self.rebuilt_tree_digests)
    }

    fn format_check_owner(&self) -> String {
        format!("review:{}/proof", self.name)
    }
}
