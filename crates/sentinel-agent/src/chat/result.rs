//! The result of a chat request, and its row in `MEMORY.md`.

use sentinel_core::model::ModelName;
use sentinel_project::{
    Project, ProjectLogEntry, memory,
    swd::{EditError, EditErrorCode, EditReport, FileEditResult},
    verify::{CheckRun, mask_secrets},
};
use sentinel_util::text::{abbreviate_id, truncate_chars};
use serde::Serialize;

use super::{ChatError, ChatSession, budget::ChatBudget};
use crate::llm::LlmResponse;

const MAX_PROMPT_SUMMARY_CHARS: usize = 100;

/// The reason why a chat request ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case", tag = "ending", content = "cause")]
pub enum ChatStopReason {
    /// The model finished, and the tests passed if there are any.
    #[default]
    Done,
    /// The last batch was rejected with this code.
    Refused(EditErrorCode),
    /// The user declined a batch that needed approval.
    Declined,
    /// The tests still fail.
    TestsFailed,
    /// A response without file action blocks was truncated for this reason.
    #[serde(rename = "cut_off")]
    Truncated(String),
    /// Every provider failed. Holds their errors.
    #[serde(rename = "unanswered")]
    NoResponse(String),
    /// A budget is used up. Holds the explanation.
    #[serde(rename = "budget_spent")]
    BudgetExhausted(String),
    /// The user cancelled the request.
    #[serde(rename = "stopped")]
    Cancelled,
}

impl ChatStopReason {
    /// Returns whether the last message still awaits a response from the model.
    pub fn is_unfinished(&self) -> bool {
        matches!(self, Self::NoResponse(_) | Self::BudgetExhausted(_) | Self::Cancelled)
    }
}

/// What a chat request did.
#[derive(Debug, Default, Serialize)]
pub struct ChatRequestResult {
    /// Whether `stop_reason` is [`ChatStopReason::Done`].
    pub ok: bool,
    /// The reason why the request ended.
    #[serde(flatten)]
    pub stop_reason: ChatStopReason,
    /// Whether files were changed and read back, and any configured tests passed on them.
    pub verified: bool,
    /// Whether this was a dry run.
    pub dry_run: bool,
    /// The text of the last response.
    #[serde(rename = "reply")]
    pub response: Option<String>,
    /// The provider of the last response.
    pub provider: Option<String>,
    /// The model of the last response.
    pub model: Option<ModelName>,
    /// The number of responses served from the cache.
    #[serde(rename = "cached_replies")]
    pub cached_response_count: u32,
    /// The IDs of the applied batches, in order.
    #[serde(rename = "batches")]
    pub batch_ids: Vec<String>,
    /// The result for each edited file. Diffs are included only in a dry run.
    pub files: Vec<FileEditResult>,
    /// The errors of the last batch, if it was rejected.
    pub problems: Vec<EditError>,
    /// The last test run, unless files have changed since.
    #[serde(rename = "test")]
    pub test_run: Option<ProjectLogEntry<CheckRun>>,
    /// The usage of the whole session so far.
    pub budget: ChatBudget,
}

impl ChatRequestResult {
    pub(super) fn record_response(&mut self, response: &LlmResponse) {
        let LlmResponse { text, provider, model, .. } = response.clone();
        self.response = Some(text);
        self.provider = Some(provider);
        self.model = Some(model);
    }

    pub(super) fn record_edits(&mut self, report: &EditReport) {
        for mut file in report.files.iter().cloned() {
            if !report.dry_run {
                file.diff = None;
            }
            self.files.push(file);
        }
        self.batch_ids.extend(report.batch_id.clone());
        self.problems.clear();
        self.test_run = None;
    }

    pub(super) fn finalize(self, stop_reason: ChatStopReason, session: &ChatSession) -> Self {
        let ok = stop_reason == ChatStopReason::Done;
        let verified = ok && !self.batch_ids.is_empty();
        Self { ok, stop_reason, verified, dry_run: session.settings.dry_run, budget: session.budget.clone(), ..self }
    }

    /// Appends a summary row for the request. Each batch already has its own row with hashes. A request that attempted
    /// no edit and ran no test gets no row, unless it exhausted the budget.
    pub(super) fn append_to_memory(
        &self,
        project: &Project,
        prompt: &str,
        branch: Option<&str>,
    ) -> Result<(), ChatError> {
        let is_conversation_only = self.batch_ids.is_empty() && self.problems.is_empty() && self.test_run.is_none();
        if is_conversation_only && !matches!(self.stop_reason, ChatStopReason::BudgetExhausted(_)) {
            return Ok(());
        }

        let verdict = match self.stop_reason {
            ChatStopReason::Done if self.verified => "✅ verified",
            ChatStopReason::Done => "no file changed",
            ChatStopReason::Refused(_) => "❌ edits refused",
            ChatStopReason::Declined => "❌ edits declined",
            ChatStopReason::TestsFailed => "❌ tests did not pass",
            ChatStopReason::Truncated(_) => "❌ reply cut off",
            ChatStopReason::NoResponse(_) => "⏸ unfinished: no provider answered",
            ChatStopReason::BudgetExhausted(_) => "⏸ unfinished: budget spent",
            ChatStopReason::Cancelled => "⏸ unfinished: stopped",
        };

        let evidence = self.test_run.as_ref().map(|test| match test.record.failure_reason() {
            None => format!("; tests passed in run {}", abbreviate_id(&test.id)),
            Some(_) => format!("; see run {}", abbreviate_id(&test.id)),
        });
        let prompt_summary =
            mask_secrets(prompt).split_whitespace().take(MAX_PROMPT_SUMMARY_CHARS).collect::<Vec<_>>().join(" ");
        let row = memory::MemoryAction {
            description: format!("chat: {}", truncate_chars(&prompt_summary, MAX_PROMPT_SUMMARY_CHARS)),
            result: format!("{verdict}{}", evidence.unwrap_or_default()),
            commit: if branch.is_some() { project.read_head_commit() } else { None },
            branch: branch.map(String::from),
            ..memory::MemoryAction::default()
        };
        Ok(memory::append_action(project, &row)?)
    }
}
