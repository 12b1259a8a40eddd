//! A project's `.mythos/policy.json`, in the format of the mythos-router tool. It can only add restrictions.

use std::io::ErrorKind;

use sentinel_config::read_text;
use sentinel_util::{
    path_glob::{PathGlob, PathGlobError, PathGlobOptions},
    text::quote_untrusted,
};
use serde::{Deserialize, de::IgnoredAny};

use super::{EditAction, EditBatch, EditError, EditErrorCode, MemoryFileOperation, RelativePath};
use crate::{Project, memory::ParseOperationError};

const POLICY_PATH: &str = ".mythos/policy.json";

/// The contents of the policy file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ProjectPolicy {
    #[serde(rename = "$schema")]
    _schema: IgnoredAny,
    version: Option<u32>,
    /// The paths that may be neither read nor written.
    block: Vec<PolicyGlob>,
    /// The paths that need a person's approval to be written.
    confirm: Vec<PolicyGlob>,
    limits: EditLimits,
    pub checks: Vec<NamedCheck>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct EditLimits {
    allow_deletes: Option<bool>,
    max_actions: Option<usize>,
    max_action_content_bytes: Option<usize>,
    allowed_operations: Option<Vec<AllowedOperation>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NamedCheck {
    pub name: Option<String>,
    pub command: String,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct AllowedOperation(MemoryFileOperation);

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct PolicyGlob {
    /// The pattern as it is written in the policy.
    text: String,
    matcher: PathGlob,
}

#[derive(Debug, thiserror::Error)]
enum PolicyGlobError {
    #[error("the pattern {} matches nothing", quote_untrusted(.0))]
    Empty(String),
    #[error(transparent)]
    Syntax(#[from] PathGlobError),
}

impl ProjectPolicy {
    /// Loads the policy of `project`, or an empty one if there is no file. An invalid file blocks every edit.
    pub(crate) fn load(project: &Project) -> Result<Self, EditError> {
        let path = project.root.join(POLICY_PATH);
        let build_policy_error = |cause: String| {
            EditErrorCode::Blocked.with_path(POLICY_PATH, format!("nothing is written until it is fixed: {cause}"))
        };
        let policy: Self = match read_text(&path) {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) && !path.is_symlink() =>
            {
                return Ok(Self::default());
            }
            Err(cause) => return Err(build_policy_error(cause.to_string())),
            Ok(text) if !text.trim_start().starts_with('{') => {
                return Err(build_policy_error("it is not a JSON object".into()));
            }
            Ok(text) => serde_json::from_str(&text).map_err(|cause| build_policy_error(cause.to_string()))?,
        };
        match policy.version {
            None | Some(1) => Ok(policy),
            Some(version) => Err(build_policy_error(format!("its version is {version}, not 1"))),
        }
    }

    /// Returns the error if a pattern restricts `path` or one of its ancestors.
    pub(crate) fn find_path_violation(&self, path: &RelativePath, is_write: bool) -> Option<EditError> {
        let find_match = |patterns: &[PolicyGlob]| {
            let matches_path_or_ancestor = |glob: &PathGlob| {
                path.parent_directories().chain([path.clone()]).any(|part| glob.is_match(part.as_str()))
            };
            patterns
                .iter()
                .find(|pattern| matches_path_or_ancestor(&pattern.matcher))
                .map(|pattern| quote_untrusted(&pattern.text))
        };
        if let Some(pattern) = find_match(&self.block) {
            return Some(EditErrorCode::Blocked.with_path(path, format!("{POLICY_PATH} blocks {pattern}")));
        }
        if !is_write {
            return None;
        }
        let pattern = find_match(&self.confirm)?;
        Some(
            EditErrorCode::ApprovalRequired
                .with_path(path, format!("{POLICY_PATH} requires a person's approval for {pattern}")),
        )
    }

    pub(crate) fn find_limit_violations(&self, batch: &EditBatch) -> Vec<EditError> {
        let count = batch.actions.len();
        let mut violations = Vec::new();
        if let Some(limit) = self.limits.max_actions
            && count > limit
        {
            violations
                .push(EditErrorCode::Blocked.with_path(POLICY_PATH, format!("it allows {limit} actions, not {count}")));
        }
        violations.extend(batch.actions.iter().filter_map(|action| self.limits.find_violation(action)));
        violations
    }
}

impl EditLimits {
    fn find_violation(&self, action: &EditAction) -> Option<EditError> {
        let operation = action.operation;
        let size = action.content.as_ref().map_or(0, String::len);
        let is_listed = self
            .allowed_operations
            .as_ref()
            .is_none_or(|allowed_operations| allowed_operations.iter().any(|allowed| allowed.0 == operation));
        let reason = if !is_listed || operation == MemoryFileOperation::Delete && self.allow_deletes == Some(false) {
            format!("{POLICY_PATH} allows no {}", operation.as_str())
        } else {
            let limit = self.max_action_content_bytes.filter(|limit| size > *limit)?;
            format!("the content is {size} bytes, and {POLICY_PATH} allows {limit}")
        };
        Some(EditErrorCode::Blocked.with_path(&action.path, reason))
    }
}

impl TryFrom<String> for AllowedOperation {
    type Error = ParseOperationError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl TryFrom<String> for PolicyGlob {
    type Error = PolicyGlobError;

    /// Compiles a pattern. A pattern without a slash matches a name in any directory.
    fn try_from(text: String) -> Result<Self, Self::Error> {
        let normalized = text.trim().replace('\\', "/");
        let body = normalized.trim_start_matches("./").trim_matches('/');
        if body.is_empty() {
            return Err(PolicyGlobError::Empty(text));
        }
        let is_anchored = normalized.trim_end_matches('/').contains('/');
        let matcher = PathGlob::compile(body, PathGlobOptions { is_anchored, ignores_case: true })?;
        Ok(Self { text, matcher })
    }
}
