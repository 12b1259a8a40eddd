//! Errors from parsing a task file.

use sentinel_util::text::quote_untrusted;

use crate::plan::SpecError;

/// An error in a task file. It displays as `LINE: MESSAGE`, to follow a file name and a colon.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{line_number}: {kind}")]
pub struct TaskFileError {
    line_number: usize,
    kind: TaskFileErrorKind,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum TaskFileErrorKind {
    #[error("the frontmatter is never closed with ---")]
    UnclosedFrontmatter,
    #[error("the frontmatter is not YAML: {0}")]
    InvalidFrontmatter(String),
    #[error("{0} is never closed, and would hide the tasks below it")]
    UnclosedBlock(String),
    #[error("{task_id} is already the id of the task on line {first_line}")]
    DuplicateId { task_id: String, first_line: usize },
    #[error("{0} has a second Verify; join the commands with &&")]
    DuplicateVerify(String),
    #[error("{task_id} depends on {}, which is not a task in this file", quote_untrusted(dependency))]
    UnknownDependency { task_id: String, dependency: String },
    #[error("a dependency cycle: {}", .0.join(" -> "))]
    DependencyCycle(Vec<String>),
    #[error("{task_id}: {reason}")]
    InvalidTask { task_id: String, reason: SpecError },
}

impl TaskFileErrorKind {
    pub(super) fn at_line(self, line_number: usize) -> TaskFileError {
        TaskFileError { line_number, kind: self }
    }
}
