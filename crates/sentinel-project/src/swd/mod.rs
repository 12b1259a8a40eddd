//! Strict Write Discipline (SWD): a model's file edits are applied atomically, verified by reading them back, and
//! recorded.
//!
//! [`parse_input`] converts a reply to an [`EditBatch`], and a [`BatchEditor`] applies it.

mod batch;
mod block_parser;
mod checks;
mod commit;
mod error;
mod file_tree;
mod journal;
mod json_parser;
mod memory_row;
mod plan;
mod project_policy;
mod receipt;
mod recovery;
mod relative_path;
mod report;
mod rules;
mod scratch_copy;
#[cfg(test)]
mod tests;
mod undo;

use std::{ffi::OsString, io, time::Duration};

use sentinel_guard::GuardVerdict;
use sentinel_util::error::BoxError;

pub use self::{
    batch::{EditAction, EditBatch, EditIntent, MAX_ACTIONS, MAX_CONTENT_BYTES, RawEditAction},
    block_parser::parse_blocks,
    checks::EditCheckResult,
    error::{EditError, EditErrorCode, MalformedBatch},
    json_parser::parse_input,
    receipt::{
        AppliedBatch, BatchReceipt, BatchVerification, EditFileVerification, EditVerificationStatus, FileReceipt,
        LATEST_BATCH,
    },
    recovery::{RecoveredBatch, recover_batch},
    relative_path::{InvalidPathError, RelativePath},
    report::{EditReport, FileEditResult, FileEditStatus},
};
use self::{file_tree::NoFollowTree, project_policy::ProjectPolicy};
pub use crate::memory::MemoryFileOperation;
use crate::{Project, ProjectError, io_error_at};

/// The description of the block format, for a system prompt.
pub const EDIT_FORMAT_PROMPT: &str = include_str!("format.md");

/// The caller's policy check for a file access or a command. It receives absolute paths.
type EditGuardFn<'a> = Box<dyn Fn(&sentinel_guard::GuardIntent) -> Result<GuardVerdict, BoxError> + 'a>;

/// Applies, verifies and undoes edit batches in a project.
pub struct BatchEditor<'a> {
    project: Project,
    guard: EditGuardFn<'a>,
    /// Returns the arguments that precede each check command, such as `sentinel run --`.
    launcher: Box<dyn Fn() -> Result<Vec<OsString>, BoxError> + 'a>,
}

/// The options for applying a batch.
#[derive(Clone, Debug, Default)]
pub struct EditOptions {
    /// Whether to validate and check the batch without modifying the project.
    pub dry_run: bool,
    /// Whether a person approves the actions that need approval. Blocked actions stay blocked.
    pub allow_risky: bool,
    /// The agent that wrote the batch, overriding the batch's own value.
    pub agent: Option<String>,
    /// The model that wrote the batch, overriding the batch's own value.
    pub model: Option<String>,
    /// Shell commands that must pass in a scratch copy of the project, with the batch applied.
    pub checks: Vec<String>,
    /// Whether the checks in `.mythos/policy.json` must also pass.
    pub run_checks: bool,
    /// The timeout of each check.
    pub timeout: Option<Duration>,
}

/// A storage or lookup error. A rejected batch is reported in an [`EditReport`] instead.
#[derive(Debug, thiserror::Error)]
pub enum SwdError {
    /// The project could not be accessed.
    #[error(transparent)]
    Project(#[from] ProjectError),
    /// An interrupted batch can be neither completed nor rolled back.
    #[error(
        "a batch of edits was interrupted and cannot be recovered: {0}. Fix that, or remove .sentinel/undo/pending \
         to keep the files as they are"
    )]
    RecoveryFailed(io::Error),
    /// The batch is committed, but its receipt is not in the log yet.
    #[error("batch {batch} was applied, but its record is left for the next command to finish: {cause}")]
    LogAppendFailed {
        /// The batch's ID.
        batch: String,
        /// Why the receipt could not be appended.
        cause: Box<SwdError>,
    },
    /// The latest batch was requested, but there is no eligible batch.
    #[error("there is no such batch; `sentinel swd list` shows those that have been applied")]
    NoBatch,
    /// No batch ID starts with this quoted prefix.
    #[error("no batch has the id {0}; `sentinel swd list` shows them")]
    BatchNotFound(String),
    /// Several batch IDs start with this quoted prefix.
    #[error("the ids of several batches start with {0}")]
    AmbiguousBatchId(String),
}

impl<'a> BatchEditor<'a> {
    /// Creates an editor for `project` that consults `guard` about every file access and policy check.
    pub fn new(
        project: Project,
        guard: impl Fn(&sentinel_guard::GuardIntent) -> Result<GuardVerdict, BoxError> + 'a,
    ) -> Self {
        Self { project, guard: Box::new(guard), launcher: Box::new(|| Ok(Vec::new())) }
    }

    /// Prefixes each check with the arguments that `launcher` returns, such as `sentinel run --`.
    pub fn with_sandbox_launcher(self, launcher: impl Fn() -> Result<Vec<OsString>, BoxError> + 'a) -> Self {
        Self { launcher: Box::new(launcher), ..self }
    }

    /// Applies all of `batch` or none of it. `READ` actions are only authorized and hashed, and
    /// [`read_file`](Self::read_file) returns their text.
    pub fn apply_batch(&self, batch: &EditBatch, options: &EditOptions) -> Result<EditReport, SwdError> {
        recover_batch(&self.project, &[])?;
        let tree = self.open_tree()?;
        let policy = match ProjectPolicy::load(&self.project) {
            Ok(policy) => policy,
            Err(error) => return Ok(EditReport::from_malformed(error.into(), options.dry_run)),
        };

        let (plan, mut report) = self.plan_batch(&tree, &policy, batch, options);
        if report.errors.is_empty() {
            let check_result = self.run_checks(&plan, &policy, options, &mut report);
            report.errors.extend(check_result.err());
        }

        let EditBatch { request, summary, agent, model, .. } = batch;
        let agent = options.agent.clone().or(agent.clone());
        let model = options.model.clone().or(model.clone());
        let draft = BatchReceipt {
            agent,
            model,
            request: request.clone(),
            summary: summary.clone(),
            ..BatchReceipt::default()
        };
        self.commit_plan(&tree, &plan, draft, report)
    }

    /// Reads `path` for a model. Fails unless the rules allow reading it and it is UTF-8 text that fits in a block.
    pub fn read_file(&self, path: &RelativePath) -> Result<String, EditError> {
        let policy = ProjectPolicy::load(&self.project)?;
        if let Some(violation) = self.find_violation(&policy, path, MemoryFileOperation::Read) {
            return Err(violation);
        }
        let content =
            NoFollowTree::open(&self.project.root).and_then(|tree| tree.read_file(path, MAX_CONTENT_BYTES as u64));
        let content = content.map_err(|cause| EditErrorCode::PreconditionFailed.with_path(path, cause))?;
        let content = content.ok_or_else(|| EditErrorCode::PreconditionFailed.with_path(path, "it does not exist"))?;
        String::from_utf8(content.bytes)
            .map_err(|_| EditErrorCode::PreconditionFailed.with_path(path, "it is not UTF-8 text"))
    }

    fn open_tree(&self) -> Result<NoFollowTree, ProjectError> {
        NoFollowTree::open(&self.project.root).map_err(io_error_at(&self.project.root))
    }
}
