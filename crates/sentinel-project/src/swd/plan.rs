//! Computes the changes that a batch would make to the current files. Dry runs and real runs share this code.

use std::{collections::BTreeSet, io::ErrorKind};

use sentinel_util::hash::sha256_hex;

use super::{
    BatchEditor, EditAction, EditBatch, EditError, EditErrorCode, EditIntent, EditOptions, EditReport, FileEditResult,
    FileEditStatus, MemoryFileOperation, RelativePath,
    file_tree::{EditFileContent, NoFollowTree},
    project_policy::ProjectPolicy,
};

/// The maximum total size of the files that one batch reads, replaces or deletes.
pub(crate) const MAX_BUFFERED_BYTES: u64 = 128 << 20;

/// The file system changes of one batch.
#[derive(Default)]
pub(crate) struct EditPlan {
    pub changes: Vec<PlannedChange>,
    /// The directories that the changes create.
    pub directories_to_create: BTreeSet<RelativePath>,
    /// The directories to remove afterwards, if they are empty.
    pub directories_to_remove: BTreeSet<RelativePath>,
}

/// The change to one file. In `before` and `after`, `None` means that the file does not exist.
pub(crate) struct PlannedChange {
    pub path: RelativePath,
    pub description: String,
    pub before: Option<EditFileContent>,
    pub after: Option<EditFileContent>,
}

impl BatchEditor<'_> {
    /// Returns the changes that `batch` would make, and a report with every error found.
    pub(super) fn plan_batch(
        &self,
        tree: &NoFollowTree,
        policy: &ProjectPolicy,
        batch: &EditBatch,
        options: &EditOptions,
    ) -> (EditPlan, EditReport) {
        let mut plan = EditPlan::default();
        let mut remaining_bytes = MAX_BUFFERED_BYTES;
        let mut report = EditReport::new(options.dry_run);
        report.errors.extend(batch.find_conflicts().into_iter().chain(policy.find_limit_violations(batch)));
        for action in &batch.actions {
            let violation = self
                .find_violation(policy, &action.path, action.operation)
                .filter(|error| !(options.allow_risky && error.code == EditErrorCode::ApprovalRequired));
            // A file that may not be read is not opened, so that not even its hash is disclosed.
            let is_unreadable = violation.as_ref().is_some_and(|error| {
                error.code == EditErrorCode::Blocked || action.operation == MemoryFileOperation::Read
            });
            report.errors.extend(violation);
            if is_unreadable {
                report.files.push(FileEditResult::from_failed_action(action));
                continue;
            }

            let result = match plan_change(tree, action, &mut remaining_bytes) {
                Ok(change) => {
                    let result = FileEditResult::from_change(&change, action.operation, self.can_show_diff(&change));
                    report.errors.extend(plan.add_change(tree, change).err());
                    result
                }
                Err(error) => {
                    report.errors.push(error);
                    FileEditResult::from_failed_action(action)
                }
            };
            report.files.push(result);
        }
        (plan, report)
    }

    /// Returns whether the report may include a diff. A policy may allow replacing a file but not reading it.
    pub(super) fn can_show_diff(&self, change: &PlannedChange) -> bool {
        change.before.is_none()
            || self.find_violation(&ProjectPolicy::default(), &change.path, MemoryFileOperation::Read).is_none()
    }
}

impl EditPlan {
    /// Adds `change` unless it is a no-op. Fails if the file or its directory is not writable.
    pub(crate) fn add_change(&mut self, tree: &NoFollowTree, change: PlannedChange) -> Result<(), EditError> {
        if change.status() != FileEditStatus::Noop {
            let build_precondition_error = |cause| EditErrorCode::PreconditionFailed.with_path(&change.path, cause);
            if change.operation() == MemoryFileOperation::Modify {
                tree.ensure_writable(&change.path).map_err(build_precondition_error)?;
            }
            self.directories_to_create
                .extend(tree.find_missing_directories(&change.path).map_err(build_precondition_error)?);
            self.changes.push(change);
        }
        Ok(())
    }
}

impl PlannedChange {
    pub(crate) fn status(&self) -> FileEditStatus {
        if content_bytes(&self.before) == content_bytes(&self.after) {
            FileEditStatus::Noop
        } else {
            FileEditStatus::Planned
        }
    }

    pub(crate) fn operation(&self) -> MemoryFileOperation {
        match (&self.before, &self.after) {
            (None, _) => MemoryFileOperation::Create,
            (_, None) => MemoryFileOperation::Delete,
            _ => MemoryFileOperation::Modify,
        }
    }
}

pub(crate) fn content_bytes(content: &Option<EditFileContent>) -> Option<&[u8]> {
    content.as_ref().map(|content| &content.bytes[..])
}

/// Reads `path`, and subtracts its size from the batch's `remaining_bytes`.
pub(crate) fn read_within_budget(
    tree: &NoFollowTree,
    path: &RelativePath,
    remaining_bytes: &mut u64,
) -> Result<Option<EditFileContent>, EditError> {
    let content = tree.read_file(path, *remaining_bytes).map_err(|cause| match cause.kind() {
        ErrorKind::FileTooLarge => EditErrorCode::PreconditionFailed
            .with_path(path, format!("the files of one batch may total at most {} MiB", MAX_BUFFERED_BYTES >> 20)),
        _ => EditErrorCode::PreconditionFailed.with_path(path, cause),
    })?;
    *remaining_bytes -= content_bytes(&content).map_or(0, <[u8]>::len) as u64;
    Ok(content)
}

/// Computes the change that `action` makes, and checks it against the action's hash and intent.
fn plan_change(
    tree: &NoFollowTree,
    action: &EditAction,
    remaining_bytes: &mut u64,
) -> Result<PlannedChange, EditError> {
    let fail_precondition = |reason: &str| Err(EditErrorCode::PreconditionFailed.with_path(&action.path, reason));
    let before = read_within_budget(tree, &action.path, remaining_bytes)?;
    let after = match (action.operation, &before, &action.content) {
        (MemoryFileOperation::Create, Some(_), _) => {
            return fail_precondition("it exists, so it cannot be created; READ it, then MODIFY it");
        }
        (MemoryFileOperation::Modify, None, _) => {
            return fail_precondition("it does not exist, so it cannot be modified; CREATE it");
        }
        (MemoryFileOperation::Delete, None, _) => {
            return fail_precondition("it does not exist, so it cannot be deleted");
        }
        (MemoryFileOperation::Delete, ..) => None,
        (MemoryFileOperation::Read, ..) | (_, _, None) => before.clone(),
        (_, _, Some(text)) => Some(EditFileContent {
            bytes: text.clone().into(),
            mode: before.as_ref().and_then(|original| original.mode),
        }),
    };
    if action.content.is_none()
        && action.content_hash.is_some()
        && action.content_hash != content_bytes(&before).map(sha256_hex)
    {
        return fail_precondition("CONTENT_HASH does not match the file's current content");
    }

    let change = PlannedChange { path: action.path.clone(), description: action.description.clone(), before, after };
    match (action.intent, change.status()) {
        (EditIntent::Mutate, FileEditStatus::Noop) => {
            fail_precondition("the intent is MUTATE, but the file would not change")
        }
        (EditIntent::Noop, FileEditStatus::Planned) => {
            fail_precondition("the intent is NOOP, but the file would change")
        }
        _ => Ok(change),
    }
}
