//! Formats the status messages of a chat session. Every returned string is safe to print to a terminal.

use sentinel_agent::chat::{
    ChatRequestResult, ChatRetryAttempt, ChatSession, ChatStopReason,
    budget::{ChatBudget, UsageCounter},
};
use sentinel_core::model::{EffortLevel, MeteredCall};
use sentinel_project::{swd::EditErrorCode, verify::mask_secrets};
use sentinel_util::text::escape_unprintable;

use crate::cli::output::{format_count, format_table, print_stderr};

/// The width of the budget's progress bar, in characters.
const BAR_WIDTH: u64 = 10;

/// Returns the lines that are printed when a session opens.
pub(super) fn format_greeting(session: &ChatSession, is_conversation: bool) -> Vec<String> {
    let mut lines = Vec::new();
    if is_conversation && let Some((provider, _, model)) = session.client.list_providers(session.settings.effort).next()
    {
        lines.push(format!("Talking to {model} at {provider}. /help lists the commands."));
    }
    if session.settings.resume {
        let messages = format_count(session.conversation.messages().len(), "message");
        let is_unfinished = is_conversation && session.conversation.is_unfinished;
        let hint = if is_unfinished { " Its last request is unfinished; say \"go on\" to continue." } else { "" };
        lines.push(format!("Resumed a conversation of {messages}.{hint}"));
    }
    if let Some(branch) = session.branch() {
        lines.push(format!("On the branch {branch}."));
    }
    if session.settings.dry_run {
        lines.push("This is a dry run: nothing in the project is written, and no test is run.".into());
    }
    lines.iter().map(|line| escape_unprintable(line)).collect()
}

/// Formats the session's providers, settings and skills, for `/status`.
pub(crate) fn format_status(session: &ChatSession) -> String {
    let settings = &session.settings;
    let providers =
        session.client.list_providers(settings.effort).enumerate().map(|(index, (provider, url, model))| {
            (if index == 0 { "model" } else { "fallback" }, format!("{model} at {provider} ({url})"))
        });
    let values = [
        ("effort", Some(get_effort_name(settings.effort).into())),
        ("project", Some(session.project.root.display().to_string())),
        ("branch", session.branch().map(String::from)),
        ("tests", settings.test_config.as_ref().map(|tests| mask_secrets(&tests.command))),
        ("dry run", settings.dry_run.then(|| "yes".into())),
        ("messages", Some(session.conversation.messages().len().to_string())),
    ];
    let values = values.into_iter().filter_map(|(name, value)| Some((name, value?)));
    let skills = settings.skills.as_slice().iter().map(|skill| ("skill", skill.name.clone()));
    format_table(&[], providers.chain(values).chain(skills).map(|(name, value)| vec![name.into(), value]))
}

/// Formats `budget` as in `[███░░░░░░░] 32%  8/25 turns  41,200/500,000 tokens  0.19 USD`.
pub(crate) fn format_budget(budget: &ChatBudget) -> String {
    let progress_bar = budget.percent_used().map(|percent| {
        let filled_count = (percent.min(100) * BAR_WIDTH / 100) as usize;
        format!("[{}{}] {percent}%  ", "█".repeat(filled_count), "░".repeat(BAR_WIDTH as usize - filled_count))
    });
    let format_counter = |counter: UsageCounter, unit: &str| match counter.limit {
        Some(limit) => format!("{}/{} {unit}s", format_thousands(counter.used), format_thousands(limit)),
        None => format_count(format_thousands(counter.used), unit),
    };
    let approximation = if budget.estimated_calls > 0 { "~" } else { "" };
    let cost = match budget.unpriced_calls {
        0 => format!("{approximation}{} USD", budget.usd),
        calls if calls == budget.turns.used => "unpriced".into(),
        calls => format!("{approximation}{} USD + {calls} unpriced", budget.usd),
    };
    format!(
        "{}{}  {approximation}{}  {cost}",
        progress_bar.unwrap_or_default(),
        format_counter(budget.turns, "turn"),
        format_counter(budget.tokens, "token")
    )
}

pub(crate) fn format_call_cost(call: &MeteredCall) -> String {
    let MeteredCall { model, usage, cost, is_estimated } = call;
    let input_tokens = format_thousands(usage.prompt_tokens());
    let cached_tokens = format_thousands(usage.cache_read);
    let output_tokens = format_thousands(usage.output);
    let cost = cost.map_or("unpriced".into(), |usd| format!("{usd} USD"));
    let estimated = if *is_estimated { ", estimated" } else { "" };
    format!("{model}: {input_tokens} tokens in ({cached_tokens} cached), {output_tokens} out, {cost}{estimated}")
}

pub(crate) fn format_attempt(
    label: &str,
    ChatRetryAttempt { number, max_attempts, escalated_effort: effort }: ChatRetryAttempt,
) -> String {
    let effort = effort.map(|effort| format!(", at {} effort", get_effort_name(effort))).unwrap_or_default();
    format!("{label} {number} of {max_attempts}{effort}:")
}

/// Formats the closing message of a request, or returns `None` if its events have already explained the result.
pub(crate) fn format_result(result: &ChatRequestResult) -> Option<String> {
    let message = match &result.stop_reason {
        ChatStopReason::Done if result.files.is_empty() => "No file was changed.".into(),
        ChatStopReason::Done | ChatStopReason::Refused(EditErrorCode::ApprovalRequired) => return None,
        ChatStopReason::Refused(_) => {
            "[FAIL] The model did not correct its batch. Correct it yourself, or send another request.".into()
        }
        ChatStopReason::Declined => "That batch was not applied.".into(),
        ChatStopReason::TestsFailed if result.batch_ids.is_empty() => {
            "[FAIL] The tests do not pass, and no file was changed.".into()
        }
        ChatStopReason::TestsFailed => "[FAIL] The tests do not pass.".into(),
        ChatStopReason::Truncated(reason) => format!("[FAIL] The reply was cut off, since {reason}."),
        ChatStopReason::NoResponse(causes) => format!("[FAIL] No provider answered: {causes}."),
        ChatStopReason::BudgetExhausted(reason) => format!("[WARN] {reason} The request is unfinished."),
        ChatStopReason::Cancelled => "[WARN] Stopped.".into(),
    };
    let undo_hint = match result.batch_ids.len() {
        _ if result.ok => String::new(),
        0 => String::new(),
        1 => " The batch that was applied stays; `sentinel swd undo` reverts it.".into(),
        batch_count => {
            format!(" The {batch_count} batches that were applied stay; `sentinel swd undo` reverts one at a time.")
        }
    };
    Some(escape_unprintable(&(message + &undo_hint)))
}

/// Prints how to resume the conversation, if it was saved.
pub(super) fn print_resume_hint(session: &ChatSession) {
    if !session.settings.dry_run && !session.conversation.messages().is_empty() {
        print_stderr("The conversation is saved; `sentinel chat --resume` continues it.");
    }
}

fn get_effort_name(effort: EffortLevel) -> &'static str {
    match effort {
        EffortLevel::Low => "low",
        EffortLevel::Medium => "medium",
        EffortLevel::High => "high",
    }
}

fn format_thousands(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}
