//! Runs one chat request: calls the model, serves its reads, applies its edits, runs the tests, and retries on failure.

use std::ops::ControlFlow::{self, Break, Continue};

use sentinel_core::model::EffortLevel;
use sentinel_project::{
    swd,
    swd::{EditBatch, EditError, EditErrorCode, EditReport},
};
use tokio_util::sync::CancellationToken;

use super::{
    ChatError, ChatEvent, ChatFrontend, ChatRequestResult, ChatRetryAttempt, ChatSession, ChatStopReason,
    cache::ResponseCacheEntry,
};
use crate::llm::{LlmError, LlmEvent, LlmRequest, LlmResponse};

/// The number of consecutive rejected batches that the model may correct.
const MAX_CORRECTIONS: u32 = 2;
/// The maximum number of model calls per request. It stops an endless series of reads if no budget is set.
const MAX_CALLS: u32 = 200;

/// The result of one step. `Break` ends the request.
pub(crate) type ChatStepResult<T = ()> = Result<ControlFlow<ChatStopReason, T>, ChatError>;

/// The state of one request.
pub(crate) struct ChatRequestRunner<'s, 'a> {
    pub session: &'s mut ChatSession<'a>,
    pub prompt: &'s str,
    pub cancellation: &'s CancellationToken,
    pub frontend: &'s mut dyn ChatFrontend,
    pub result: ChatRequestResult,
    /// The reasoning effort of the next model call. A retry may raise it.
    effort: EffortLevel,
    /// The number of corrections since the last applied batch.
    pub correction_count: u32,
    /// The number of times that the model was asked to fix failing tests.
    pub repair_count: u32,
    /// The reason why the last batch was rejected. Applying a batch clears it.
    pub rejection_code: Option<EditErrorCode>,
}

impl<'s, 'a> ChatRequestRunner<'s, 'a> {
    pub(crate) fn new(
        session: &'s mut ChatSession<'a>,
        prompt: &'s str,
        cancellation: &'s CancellationToken,
        frontend: &'s mut dyn ChatFrontend,
    ) -> Self {
        let effort = session.settings.effort;
        let result = ChatRequestResult::default();
        Self {
            session,
            prompt,
            cancellation,
            frontend,
            result,
            effort,
            correction_count: 0,
            repair_count: 0,
            rejection_code: None,
        }
    }

    pub(crate) fn run_to_completion(mut self) -> Result<ChatRequestResult, ChatError> {
        let mut stop_reason = ChatStopReason::BudgetExhausted(format!("The request took {MAX_CALLS} calls."));
        for _ in 0..MAX_CALLS {
            if let Break(reason) = self.run_step()? {
                stop_reason = reason;
                break;
            }
        }
        self.session.conversation.is_unfinished = stop_reason.is_unfinished();
        Ok(self.result.finalize(stop_reason, self.session))
    }

    fn run_step(&mut self) -> ChatStepResult {
        let response = match self.get_next_response()? {
            Continue(response) => response,
            Break(stop_reason) => return Ok(Break(stop_reason)),
        };
        let batch = match (swd::parse_blocks(&response.text), response.truncation_reason) {
            (Ok(batch), None) => batch,
            (Ok(batch), Some(reason)) if batch.actions.is_empty() => {
                return Ok(Break(ChatStopReason::Truncated(reason)));
            }
            // Even the complete blocks of a truncated response may be only part of the intended change.
            (_, Some(reason)) => {
                let message = format!("the reply was cut off, since {reason}; write less in one reply");
                let error = EditError { code: EditErrorCode::Malformed, path: None, message };
                return Ok(self.request_correction(&EditReport::from_malformed(error.into(), false)));
            }
            (Err(malformed), None) => {
                return Ok(self.request_correction(&EditReport::from_malformed(malformed, false)));
            }
        };
        self.process_batch(&batch)
    }

    fn process_batch(&mut self, batch: &EditBatch) -> ChatStepResult {
        let has_writes = batch.iter_write_actions().next().is_some();
        let has_reads = batch.iter_read_actions().next().is_some();
        if has_writes && let Break(stop_reason) = self.apply_edits(batch)? {
            return Ok(Break(stop_reason));
        }
        self.process_reads(batch);
        match self.rejection_code {
            _ if has_reads => Ok(Continue(())),
            Some(_) if has_writes => Ok(Continue(())),
            // The model answered a rejection with prose and no corrected batch.
            Some(code) => Ok(Break(ChatStopReason::Refused(code))),
            None => self.run_tests(),
        }
    }

    /// Tells the model why its batch was rejected. Continues unless [`MAX_CORRECTIONS`] is used up.
    pub(crate) fn request_correction(&mut self, report: &EditReport) -> ControlFlow<ChatStopReason> {
        let code = *self.rejection_code.insert(report.most_severe_code().unwrap_or(EditErrorCode::PreconditionFailed));
        self.frontend.handle_event(ChatEvent::BatchProcessed(report));
        self.result.problems.clone_from(&report.errors);
        self.session.conversation.add_notice(&report.build_correction_prompt().unwrap_or_default());
        if self.correction_count == MAX_CORRECTIONS {
            return Break(ChatStopReason::Refused(code));
        }
        self.correction_count += 1;
        let attempt = self.start_retry(self.correction_count, MAX_CORRECTIONS);
        self.frontend.handle_event(ChatEvent::CorrectionStarted(attempt));
        Continue(())
    }

    /// Describes attempt `number` of `max_attempts`, and raises the effort level if escalation is enabled.
    pub(crate) fn start_retry(&mut self, number: u32, max_attempts: u32) -> ChatRetryAttempt {
        let next_effort = if self.effort == EffortLevel::Low { EffortLevel::Medium } else { EffortLevel::High };
        let should_escalate = self.session.settings.escalate_effort && next_effort != self.effort;
        let escalated_effort = should_escalate.then_some(next_effort);
        self.effort = escalated_effort.unwrap_or(self.effort);
        ChatRetryAttempt { number, max_attempts, escalated_effort }
    }

    /// Calls the model and appends its response to the conversation.
    fn get_next_response(&mut self) -> ChatStepResult<LlmResponse> {
        if self.cancellation.is_cancelled() {
            return Ok(Break(ChatStopReason::Cancelled));
        }
        if self.session.budget.is_exhausted() {
            return Ok(Break(ChatStopReason::BudgetExhausted("The session's budget is spent.".into())));
        }

        self.session.conversation.check_size_limit("")?;
        let was_low = self.session.budget.is_low();
        let mut streamed_text = String::new();
        let response = self.call_model(&mut streamed_text);
        self.frontend.handle_event(ChatEvent::ResponseFinished);
        if !was_low && self.session.budget.is_low() && !self.session.budget.is_exhausted() {
            self.frontend.handle_event(ChatEvent::BudgetLow(&self.session.budget));
        }

        Ok(match response {
            Ok(response) => {
                self.session.conversation.add_assistant_message(&response.text);
                self.session.save()?;
                self.result.record_response(&response);
                Continue(response)
            }
            Err(LlmError::Cancelled) => {
                self.session.conversation.add_assistant_message(&streamed_text);
                self.session.conversation.add_notice("The user cancelled the reply. Nothing in it was applied.");
                Break(ChatStopReason::Cancelled)
            }
            Err(LlmError::BudgetExhausted(reason)) => Break(ChatStopReason::BudgetExhausted(reason)),
            Err(LlmError::AllProvidersFailed(causes)) => Break(ChatStopReason::NoResponse(causes)),
            Err(error) => return Err(error.into()),
        })
    }

    /// Returns a cached or new response. `streamed_text` collects the text received, for use after a cancellation.
    fn call_model(&mut self, streamed_text: &mut String) -> Result<LlmResponse, LlmError> {
        let ChatSession { project, settings, client, budget, conversation, system_prompt, .. } = &mut *self.session;
        let request = LlmRequest {
            system_prompt,
            messages: conversation.messages(),
            effort: self.effort,
            max_output_tokens: settings.skills.max_output_tokens(),
            timeout: settings.skills.timeout(),
            use_prompt_cache: true,
        };

        self.frontend
            .handle_event(ChatEvent::RequestStarted(request.messages.last().map_or("", |last| &last.content), budget));
        // After a rejection, or when tests must pass, a new attempt is needed and a cached response is useless.
        let may_use_cache = settings.use_cache && settings.test_config.is_none() && self.rejection_code.is_none();
        let cache_entry = if may_use_cache { ResponseCacheEntry::for_request(project, client, request) } else { None };
        if let Some(response) = cache_entry.as_ref().and_then(ResponseCacheEntry::load_response) {
            self.result.cached_response_count += 1;
            self.frontend.handle_event(ChatEvent::CacheHit);
            self.frontend.handle_event(ChatEvent::Model(LlmEvent::TextDelta(&response.text)));
            return Ok(response);
        }

        let response = client.stream_response(request, self.cancellation, &mut |event| {
            match event {
                LlmEvent::CallStarted { .. } | LlmEvent::CallFailed { .. } => streamed_text.clear(),
                LlmEvent::TextDelta(text) => streamed_text.push_str(text),
                LlmEvent::Cost(call) => budget.record_call(call),
            }
            self.frontend.handle_event(ChatEvent::Model(event));
        })?;
        if !settings.dry_run
            && let Some(cache_entry) = cache_entry
        {
            cache_entry.store_response(&response);
        }
        Ok(response)
    }
}
