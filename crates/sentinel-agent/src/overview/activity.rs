//! Describes the log records that a reader has not yet seen, in one sentence each.

use std::collections::HashMap;

use jiff::Timestamp;
use sentinel_project::{
    Project, ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord,
    plan::{Plan, PlanKind, Slug},
    verify::CheckRun,
};
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{fanout, outcome, outcome::OutcomeTermination};

/// The last record that a named reader has seen. It stores an ID, because merging logs changes positions.
#[derive(Serialize, Deserialize)]
struct ActivityCursor {
    name: Slug,
    #[serde(rename = "through")]
    last_read_id: String,
}

impl ProjectRecord for ActivityCursor {
    const KIND: &'static str = "cursor";

    fn subject(&self) -> String {
        self.name.to_string()
    }
}

/// The description of one log record.
#[derive(Debug, Serialize)]
pub struct ActivityEntry {
    /// The record's ID.
    pub id: String,
    /// When the record was written.
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// The record's kind.
    pub kind: String,
    /// The severity of the event.
    pub level: ActivityLevel,
    /// The description.
    pub text: String,
}

/// The severity of an [`ActivityEntry`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivityLevel {
    /// A success that a check supports.
    Ok,
    /// A neutral event.
    Note,
    /// An event that needs attention.
    Warn,
    /// A failure.
    Fail,
}

/// Returns the entries after `cursor`, oldest first. Without a cursor, returns all of them.
pub fn list_unread_activity(log: &ProjectLog, cursor: Option<&Slug>) -> Result<Vec<ActivityEntry>, ProjectError> {
    let cursor_entry = cursor.and_then(|name| log.iter_by_subject::<ActivityCursor>(name).next_back()).transpose()?;
    let is_new = |entry: &ProjectLogEntry<Value>| {
        cursor_entry.as_ref().is_none_or(|position| position.record.last_read_id != entry.id)
    };
    let mut formatter = ActivityFormatter { log, plans: HashMap::new() };
    let mut entries = Vec::new();
    for entry in log.iter_from(0).rev().take_while(|entry| entry.as_ref().map_or(true, is_new)) {
        let entry = entry?;
        if let Some((level, text)) = formatter.format_entry(&entry) {
            entries.push(ActivityEntry { id: entry.id, timestamp: entry.timestamp, kind: entry.kind, level, text });
        }
    }
    entries.reverse();
    Ok(entries)
}

/// Records that the reader `cursor` has seen everything up to and including `last_read`.
pub fn advance_cursor(project: &Project, cursor: &Slug, last_read: &ActivityEntry) -> Result<(), ProjectError> {
    project.lock_log()?.append(ActivityCursor { name: cursor.clone(), last_read_id: last_read.id.clone() })?;
    Ok(())
}

struct ActivityFormatter<'a> {
    log: &'a ProjectLog,
    /// The plans loaded so far, by log subject.
    plans: HashMap<String, Option<Plan>>,
}

impl ActivityFormatter<'_> {
    /// Describes `entry`, or returns `None` for a bookkeeping record. An unknown kind gets a generic description.
    fn format_entry(&mut self, entry: &ProjectLogEntry<Value>) -> Option<(ActivityLevel, String)> {
        let record = &entry.record;
        let quote_field = |name: &str| quote_untrusted(record[name].as_str().unwrap_or_default());
        let description = match (&*entry.kind, record["event"].as_str().unwrap_or_default()) {
            // "reproved" is a reverification record, and "carried" is a memory migration record.
            ("cursor" | "reproved" | "carried", _) | ("outcome", "reserved") => return None,
            ("executed", _) => CheckRun::deserialize(record).ok().map(|run| format_check_run(&run)),
            ("attested", _) => Some((
                ActivityLevel::Warn,
                format!("The claim {} was recorded, which is not proof.", quote_field("claim")),
            )),
            ("resealed", _) => {
                Some((ActivityLevel::Warn, "Corruption of the log was accepted; no earlier check counts.".into()))
            }
            ("plan", "moved") => self.format_step_transition(PlanKind::Plan, entry),
            ("campaign", "moved") => self.format_step_transition(PlanKind::Campaign, entry),
            ("outcome", _) => outcome::OutcomeEvent::deserialize(record).ok().map(format_outcome_event),
            ("fanout", _) => fanout::FanoutEvent::deserialize(record).ok().map(format_fanout_event),
            ("memory", "set") => {
                Some((ActivityLevel::Note, format!("A value was stored in memory under {}.", quote_field("key"))))
            }
            ("memory", "cleared") => Some((ActivityLevel::Note, "An entry was cleared from memory.".into())),
            ("edited", _) => {
                let action = record["undoes"]
                    .as_str()
                    .map_or("was applied".into(), |batch_id| format!("undid {}", quote_untrusted(batch_id)));
                Some((ActivityLevel::Note, format!("The batch of edits {} {action}.", quote_field("batch"))))
            }
            ("lesson", _) => Some((ActivityLevel::Note, format!("A lesson was noted: {}.", quote_field("title")))),
            _ => None,
        };
        Some(description.unwrap_or_else(|| (ActivityLevel::Note, format_generic_entry(entry))))
    }

    fn format_step_transition(
        &mut self,
        kind: PlanKind,
        entry: &ProjectLogEntry<Value>,
    ) -> Option<(ActivityLevel, String)> {
        let record = &entry.record;
        let log = self.log;
        let name = Slug::deserialize(&record["name"]).ok()?;
        let plan = self.plans.entry(entry.subject.clone()).or_insert_with(|| Plan::find(log, kind, Some(&name)).ok());
        let plan = plan.as_ref()?;
        let step = plan.format_step_label(plan.get_step(record["step"]["id"].as_u64()? as usize).ok()?);
        let (level, action) = match record["to"].as_str()? {
            "completed" => (ActivityLevel::Ok, "was completed on a passing check"),
            "failed" => (ActivityLevel::Fail, "failed"),
            "skipped" => (ActivityLevel::Warn, "was skipped"),
            "in_progress" => (ActivityLevel::Note, "was started"),
            _ => (ActivityLevel::Note, "was reset to pending"),
        };

        let result =
            record["result"].as_str().map(|result| format!(": {}", quote_untrusted(result))).unwrap_or_default();
        Some((level, format!("In the {} {name}, {step} {action}{result}.", kind.name())))
    }
}

fn format_check_run(run: &CheckRun) -> (ActivityLevel, String) {
    let command = quote_untrusted(&run.command);
    let claim = run.claim.as_deref().map(quote_untrusted);
    let check = claim.map_or(format!("The check {command}"), |claim| format!("The check {command}, for {claim},"));
    match run.failure_reason() {
        None => (ActivityLevel::Ok, format!("{check} passed.")),
        Some(failure_reason) => (ActivityLevel::Fail, format!("{check} is no proof: {failure_reason}.")),
    }
}

fn format_outcome_event(outcome::OutcomeEvent { name, kind }: outcome::OutcomeEvent) -> (ActivityLevel, String) {
    use outcome::OutcomeEventKind::*;
    let format_evaluation = |label: &str, failure: Option<String>, suffix: String| match failure {
        None => (ActivityLevel::Ok, format!("{label} of the outcome {name} passed.{suffix}")),
        Some(failure) => {
            (ActivityLevel::Fail, format!("{label} of the outcome {name} did not pass: {failure}.{suffix}"))
        }
    };
    match kind {
        Started { spec, supersedes, .. } => {
            let superseded = supersedes.map(|superseded| {
                format!(" It supersedes {}: {}.", superseded.name, quote_untrusted(&superseded.reason))
            });
            (
                ActivityLevel::Note,
                format!(
                    "The outcome {name} was started: {}.{}",
                    quote_untrusted(&spec.goal),
                    superseded.unwrap_or_default()
                ),
            )
        }
        RoundReserved { .. } => (ActivityLevel::Note, format!("A round of the outcome {name} began.")),
        RoundFinished { evaluation, stop_reason, .. } => {
            let termination =
                stop_reason.map(|reason| format!(" The outcome {}.", OutcomeTermination { reason, detail: None }));
            format_evaluation("A round", evaluation.failure_reason, termination.unwrap_or_default())
        }
        Stopped { reason } => {
            (ActivityLevel::Warn, format!("The outcome {name} was stopped: {}.", quote_untrusted(&reason)))
        }
        Audited { evaluation } => format_evaluation("An audit", evaluation.failure_reason, String::new()),
    }
}

fn format_fanout_event(fanout::FanoutEvent { name, kind }: fanout::FanoutEvent) -> (ActivityLevel, String) {
    use fanout::FanoutEventKind::*;
    match kind {
        Started { tasks, .. } => {
            let tasks: Vec<_> = tasks.iter().map(|task| &*task.name).collect();
            (ActivityLevel::Note, format!("The fanout {name} was started, with {}.", tasks.join(", ")))
        }
        Finished { task, .. } => {
            (ActivityLevel::Note, format!("In the fanout {name}, {task} ended. Its work is not yet proven."))
        }
        Merged(fanout::FanoutMergeResult { refusal: Some(refusal), .. }) => {
            (ActivityLevel::Fail, format!("The fanout {name} was not merged: {refusal}."))
        }
        Merged(_) => (ActivityLevel::Ok, format!("Work of the fanout {name} was merged, after a check of the result.")),
        Cleaned => (ActivityLevel::Note, format!("The fanout {name} was cleaned up.")),
    }
}

fn format_generic_entry(ProjectLogEntry { kind, subject, record, .. }: &ProjectLogEntry<Value>) -> String {
    // A subject has the form `kind:name`. The event names below are the ones that are stored in the log.
    let noun_phrase = if subject.contains(':') { subject.replacen(':', " ", 1) } else { kind.clone() };
    let action = match record["event"].as_str() {
        Some("created") => "was created".into(),
        Some("added") => "has new steps".into(),
        // "red" is the failing phase of red-green testing.
        Some("red") => "saw a check fail before its fix".into(),
        Some("switched") => "was made the active one".into(),
        // "fogged" adds an open question to a decision map, and "wondered" adds one to a research document.
        Some("fogged" | "wondered") => "has a new open question".into(),
        Some("ticketed") => "has a new ticket".into(),
        Some("resolved") => "has a resolved ticket".into(),
        Some("proposed") => "has a new alternative".into(),
        Some("cited") => "has a new source".into(),
        Some(event @ ("archived" | "approved" | "concluded" | "checked")) => format!("was {event}"),
        Some(event) => format!("was updated ({})", event.replace('_', " ")),
        None => "was updated".into(),
    };

    let texts = ["goal", "destination", "title", "question", "note", "conclusion"].map(|key| &record[key]);
    let text =
        texts.into_iter().chain([&record["terms"]["title"], &record["resolution"]["answer"]]).find_map(Value::as_str);
    format!(
        "The {noun_phrase} {action}{}.",
        text.map(|text| format!(": {}", quote_untrusted(text))).unwrap_or_default()
    )
}
