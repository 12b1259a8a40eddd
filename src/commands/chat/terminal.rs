//! Displays a chat session. The model's text goes to standard output, and sentinel's messages to standard error.

use std::{
    io,
    io::{IsTerminal, Write},
};

use rustix::termios::{QueueSelector, tcflush};
use sentinel_agent::{
    chat::{ChatEvent, ChatFrontend, ChatSession, budget::ChatBudget},
    llm::LlmEvent,
};
use sentinel_core::model::TokenEstimate;
use sentinel_project::{swd::EditReport, verify::mask_secrets};
use sentinel_util::text::{escape_unprintable, truncate_chars};

use super::{messages, repl::create_line_editor, reply_renderer::ReplyRenderer, status_line::StatusLine};
use crate::{
    cli::{
        check_report::{CheckReport, MAX_COMMAND_CHARS},
        confirm::is_affirmative,
        output::{format_last_lines, print_stderr},
    },
    commands::swd::{format_diffs, format_edit_report},
};

pub(super) struct TerminalFrontend {
    /// The renderer of replies, or `None` with `--json`, where replies are not streamed.
    renderer: Option<ReplyRenderer>,
    is_verbose: bool,
    status_line: StatusLine,
    /// The budget before the current call.
    budget: ChatBudget,
    /// The model of the current call.
    model: String,
    /// The size of the current reply so far.
    received_bytes: u64,
}

impl TerminalFrontend {
    pub(super) fn new(is_json: bool, is_verbose: bool) -> Self {
        let renderer = (!is_json).then(|| ReplyRenderer::new(is_verbose, io::stdout().is_terminal()));
        Self {
            renderer,
            is_verbose,
            status_line: StatusLine::new(!is_json),
            budget: ChatBudget::default(),
            model: String::new(),
            received_bytes: 0,
        }
    }

    pub(super) fn print_greeting(&mut self, session: &ChatSession, is_conversation: bool) {
        for line in messages::format_greeting(session, is_conversation) {
            self.print_message(&line);
        }
        self.print_prompt("The system prompt", session.system_prompt());
    }

    /// Ends the model's line and erases the status line, so that other text can be printed.
    pub(super) fn finish_reply(&mut self) {
        self.status_line.hide();
        let remainder = self.renderer.as_mut().map(ReplyRenderer::finish).unwrap_or_default();
        self.print_reply_text(&remainder);
        self.status_line.clear();
    }

    fn print_message(&mut self, text: &str) {
        self.finish_reply();
        print_stderr(text);
    }

    /// Prints text that is sent to the model, in verbose mode only.
    fn print_prompt(&mut self, label: &str, text: &str) {
        if self.is_verbose {
            self.print_message(&format!("{label}:\n{}", format_last_lines(&mask_secrets(text), usize::MAX)));
        }
    }

    fn print_reply_text(&mut self, text: &str) {
        if !text.is_empty() {
            self.status_line.hide();
            // A closed pipe must not abort the request.
            let _ = io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush());
        }
    }

    /// Shows the budget, with the tokens of the current reply estimated from its size.
    fn show_progress(&mut self) {
        let mut budget = self.budget.clone();
        budget.tokens.used += TokenEstimate::from_byte_counts(0, self.received_bytes).output;
        self.status_line.show(&format!("{} {}", self.model, messages::format_budget(&budget)));
    }

    fn print_edit_report(&mut self, report: &EditReport) {
        let mut lines = if report.dry_run || self.is_verbose { format_diffs(report) } else { Vec::new() };
        // The errors explain a rejected batch, so its file table is omitted.
        lines.push(if report.ok {
            format_edit_report(report)
        } else {
            format_edit_report(&EditReport { files: Vec::new(), ..report.clone() })
        });
        self.print_message(&lines.join("\n"));
    }

    fn handle_model_event(&mut self, event: LlmEvent) {
        match event {
            LlmEvent::CallStarted { model, .. } => {
                self.model = model.to_string();
                self.received_bytes = 0;
                self.show_progress();
            }
            LlmEvent::TextDelta(chunk) => {
                self.received_bytes += chunk.len() as u64;
                let text = self.renderer.as_mut().map(|renderer| renderer.render_chunk(chunk)).unwrap_or_default();
                self.print_reply_text(&text);
                if text.is_empty() && !self.renderer.as_ref().is_some_and(ReplyRenderer::is_mid_line) {
                    self.show_progress();
                }
            }
            LlmEvent::Cost(call) if self.is_verbose => self.print_message(&messages::format_call_cost(call)),
            LlmEvent::Cost(_) => {}
            LlmEvent::CallFailed { provider, cause, next_provider } => {
                let retry_target =
                    if next_provider == provider { "again".into() } else { escape_unprintable(next_provider) };
                self.print_message(&format!("[WARN] {} {cause}. Trying {retry_target}.", escape_unprintable(provider)));
            }
        }
    }
}

impl ChatFrontend for TerminalFrontend {
    fn handle_event(&mut self, event: ChatEvent) {
        match event {
            ChatEvent::RequestStarted(message, budget) => {
                self.budget = budget.clone();
                self.print_prompt("The user message", message);
            }
            ChatEvent::Model(event) => self.handle_model_event(event),
            ChatEvent::CacheHit => self.print_message("This reply is from the cache; --no-cache asks again."),
            ChatEvent::ResponseFinished => self.finish_reply(),
            ChatEvent::FileRead(path, None) => self.print_message(&format!("Read {path}")),
            ChatEvent::FileRead(path, Some(reason)) => {
                self.print_message(&format!("[WARN] {path} was not shown: {}", escape_unprintable(reason)))
            }
            ChatEvent::BatchProcessed(report) => self.print_edit_report(report),
            ChatEvent::Committed(branch) => self.print_message(&format!("[OK] Committed on {branch}.")),
            ChatEvent::CorrectionStarted(attempt) => {
                self.print_message(&messages::format_attempt("Correction", attempt))
            }
            ChatEvent::TestsStarted(command) => {
                let command = escape_unprintable(truncate_chars(&mask_secrets(command), MAX_COMMAND_CHARS));
                self.status_line.show(&format!("Running {command}"));
            }
            ChatEvent::TestsFinished(entry) => self.print_message(&CheckReport::new(entry.clone()).format()),
            ChatEvent::RepairStarted(attempt) => self.print_message(&messages::format_attempt("Repair", attempt)),
            ChatEvent::BudgetLow(budget) => self.print_message(&format!(
                "[WARN] {}% of the budget is used.",
                budget.percent_used().unwrap_or_default()
            )),
        }
    }

    fn confirm_batch(&mut self, batch: &EditReport) -> Option<bool> {
        if !io::stdin().is_terminal() || !io::stderr().is_terminal() {
            return None;
        }
        let mut editor = create_line_editor().ok()?;
        for line in format_diffs(&batch.clone().into_unmasked()) {
            self.print_message(&line);
        }
        for error in &batch.errors {
            self.print_message(&format!("[WARN] {error}"));
        }
        // Input that was typed before the diff was shown must not count as the answer.
        let _ = tcflush(io::stdin(), QueueSelector::IFlush);
        Some(is_affirmative(&editor.readline("Apply this batch? [y/N] ").unwrap_or_default()))
    }
}
