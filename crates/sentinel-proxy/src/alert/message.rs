//! Formats alerts as text, in the JSON payload of a Slack incoming webhook.

use std::fmt;

use sentinel_util::text::{escape_unprintable, truncate_chars};
use serde_json::json;

use super::{Alert, ApprovalAlert, BudgetScope, BudgetWarning};

/// The length limit of a path or a reason in a message.
const MAX_UNTRUSTED_CHARS: usize = 240;

/// Formats `alerts` as one message. `dropped_count` is the number of alerts that did not fit in the queue.
pub(crate) fn format_alerts<'a>(alerts: impl Iterator<Item = &'a Alert>, dropped_count: usize) -> String {
    let mut paragraphs: Vec<String> = alerts
        .map(|alert| match alert {
            Alert::ApprovalRequest(request) => format_approval_request(request),
            Alert::BudgetWarning(warning) => format!("Budget warning: {}", escape_chat_text(&warning.to_string())),
        })
        .collect();
    if dropped_count > 0 {
        paragraphs.push(format!("Alerts dropped because the queue was full: {dropped_count}. See: sentinel approvals"));
    }
    paragraphs.join("\n\n")
}

/// Returns the webhook's JSON body. The whole message is in `text`, the only field that every Slack-compatible service
/// reads.
pub(crate) fn build_payload(text: &str) -> String {
    json!({ "text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false }).to_string()
}

fn format_approval_request(request: &ApprovalAlert) -> String {
    let ApprovalAlert { id, agent, target, amount, reason, expires_at } = request;
    format!(
        "Approval needed: {} asks to pay {amount} USD to {}\n{}\nUntil {} UTC: sentinel approve {id}",
        escape_chat_text(agent.as_str()),
        escape_chat_text(target),
        escape_chat_text(reason),
        expires_at.strftime("%Y-%m-%d %H:%M"),
    )
}

impl fmt::Display for BudgetWarning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let BudgetScope { kind, name: owner, .. } = &self.scope;
        let budget = self.budget;
        let (kind, qualifier) = kind.strip_prefix("model_").map_or((*kind, ""), |kind| (kind, "model "));
        let name = match (kind, owner) {
            ("agent", Some(agent)) => format!("the daily {qualifier}budget of agent {agent}"),
            (_, Some(run)) => format!("the {qualifier}budget of run {run}"),
            ("trial", None) => "the daily trial pool for unknown hosts".to_owned(),
            (_, None) => format!("the daily {qualifier}budget"),
        };
        write!(
            f,
            "{} of {} USD is spent from {name}; {} USD is left.",
            budget.spent,
            budget.limit,
            budget.remaining_amount()
        )
    }
}

/// Returns `text` as one short line that no chat service interprets as a mention, link or emoji.
///
/// Slack links a bare host name regardless of the payload's options, and other services interpret `@channel` and
/// Markdown in `text`.
pub(super) fn escape_chat_text(text: &str) -> String {
    let text = escape_unprintable(truncate_chars(text, MAX_UNTRUSTED_CHARS));
    let mut escaped = String::new();
    let mut chars = text.chars().peekable();
    while let Some(character) = chars.next() {
        match (character, chars.peek()) {
            ('&', _) => escaped.push_str("&amp;"),
            ('<', _) => escaped.push_str("&lt;"),
            ('>', _) => escaped.push_str("&gt;"),
            ('@', _) => escaped.push_str("(at)"),
            ('[', _) => escaped.push('('),
            (']', _) => escaped.push(')'),
            ('`', _) => escaped.push('\''),
            (':', Some(next)) if *next != ' ' => escaped.push_str("(:)"),
            ('.', Some(next)) if next.is_alphabetic() => escaped.push_str("[.]"),
            _ => escaped.push(character),
        }
    }
    escaped
}
