//! Decides which files a batch may read and write, from the built-in lists, the file guard and the project's
//! `.mythos/policy.json`. Each of them can only add restrictions.

use std::{path::Path, sync::LazyLock};

use sentinel_core::{
    policy::guards::{PathAnchors, PathPatternSet},
    refusal::PolicyDecision,
};
use sentinel_guard::GuardIntent;
use sentinel_util::{error::format_error_chain, text::quote_untrusted};
use serde::Deserialize;

use super::{BatchEditor, EditError, EditErrorCode, MemoryFileOperation, RelativePath, project_policy::ProjectPolicy};

/// The path lists in `config/edits.toml`.
#[derive(Deserialize)]
struct EditPathRules {
    /// The paths that may be neither read nor written.
    secret: PathPatternSet,
    /// The paths that may not be written.
    #[serde(rename = "own")]
    sentinel_files: PathPatternSet,
    /// The paths that need a person's approval to be written.
    risky: PathPatternSet,
}

static PATH_RULES: LazyLock<EditPathRules> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../config/edits.toml")).expect("config/edits.toml is valid")
});

impl BatchEditor<'_> {
    /// Returns the most severe violation by `operation` on `path`. Among equally severe ones, the first takes
    /// precedence.
    pub(super) fn find_violation(
        &self,
        policy: &ProjectPolicy,
        path: &RelativePath,
        operation: MemoryFileOperation,
    ) -> Option<EditError> {
        let is_write = operation != MemoryFileOperation::Read;
        let access =
            if is_write { sentinel_guard::FileAccessMode::Write } else { sentinel_guard::FileAccessMode::Read };
        let intent = GuardIntent::File { path: self.project.root.join(path.as_str()), operation: access };
        let guard_violation = self.check_guard(&intent).map(|(code, message)| code.with_path(path, message));
        let approval_violation =
            get_approval_reason(path, operation).map(|reason| EditErrorCode::ApprovalRequired.with_path(path, reason));
        let violations = [
            find_builtin_violation(&self.project.root, path, is_write),
            policy.find_path_violation(path, is_write),
            guard_violation,
            approval_violation,
        ];
        violations.into_iter().flatten().rev().max_by_key(|error| error.code)
    }

    /// Returns the guard's error code and message if it does not allow `intent`. A guard failure blocks the action.
    pub(super) fn check_guard(&self, intent: &GuardIntent) -> Option<(EditErrorCode, String)> {
        match (self.guard)(intent) {
            Ok(verdict) => match verdict.decision {
                PolicyDecision::Allow => None,
                PolicyDecision::ApprovalRequired => Some((EditErrorCode::ApprovalRequired, verdict.message)),
                PolicyDecision::Block => Some((EditErrorCode::Blocked, verdict.message)),
            },
            Err(error) => {
                Some((EditErrorCode::Blocked, format!("the guard cannot evaluate it: {}", format_error_chain(&*error))))
            }
        }
    }
}

/// Returns the violation of a built-in rule, which no policy or flag can override.
pub(crate) fn find_builtin_violation(root: &Path, path: &RelativePath, is_write: bool) -> Option<EditError> {
    let reason = if let Some(pattern) = find_matching_pattern(&PATH_RULES.secret, path) {
        format!("it is blocked, since it matches {pattern}")
    } else if is_write && find_matching_pattern(&PATH_RULES.sentinel_files, path).is_some() {
        "it is blocked, since it is sentinel's own or decides how an agent is guarded".into()
    } else {
        let directory = path.parent_directories().find(|directory| is_git_directory(&root.join(directory.as_str())))?;
        format!("it is blocked, since {directory} is git's own directory")
    };
    Some(EditErrorCode::Blocked.with_path(path, reason))
}

/// Recognizes a git directory by its contents. It can have any name, with `.git` as a link or a file that points to
/// it.
fn is_git_directory(directory: &Path) -> bool {
    directory.join("HEAD").is_file() && directory.join("objects").is_dir() && directory.join("refs").is_dir()
}

fn get_approval_reason(path: &RelativePath, operation: MemoryFileOperation) -> Option<String> {
    match operation {
        MemoryFileOperation::Read => None,
        MemoryFileOperation::Delete => Some("deleting a file needs a person's approval".into()),
        _ if path.file_name() == "HEAD" => {
            Some("it needs a person's approval, since git would treat its directory as a repository".into())
        }
        _ => find_matching_pattern(&PATH_RULES.risky, path)
            .map(|pattern| format!("it needs a person's approval, since tools run or load files matching {pattern}")),
    }
}

fn find_matching_pattern(patterns: &PathPatternSet, path: &RelativePath) -> Option<String> {
    // A case-insensitive file system treats `ſ` as `s` and `ß` as `ss`, so the path is case-folded first.
    let root = Path::new("/");
    let folded = path.as_str().to_lowercase().to_uppercase().to_lowercase();
    patterns
        .find_restricting_pattern(&root.join(folded), PathAnchors { project_root: root, user_home: Path::new("") })
        .map(quote_untrusted)
}
