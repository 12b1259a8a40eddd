//! `sentinel report`: lists the project's activity since the reader's last report.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_agent::overview::{
    activity,
    activity::{ActivityEntry, ActivityLevel},
};
use sentinel_project::plan::Slug;
use sentinel_util::text::escape_unprintable;
use serde_json::json;

use crate::cli::{
    context::CommandContext,
    output::{format_time, print_line},
    records::get_log_exit_code,
};

#[derive(clap::Args)]
pub(crate) struct ReportArgs {
    /// Start at the cursor, or at the first record
    #[arg(long, default_value = "last", value_parser = ["last", "start"], ignore_case = true)]
    since: String,
    /// The reader's name; each reader has a separate position
    #[arg(long, default_value = "default", value_name = "NAME")]
    cursor: Slug,
    /// Do not advance the cursor
    #[arg(long)]
    peek: bool,
    /// The output format: text or JSON
    #[arg(long, default_value = "chat", value_parser = ["chat", "json"], ignore_case = true)]
    format: String,
}

pub(crate) fn run(context: &CommandContext, args: ReportArgs) -> Result<ExitCode> {
    let project = &context.open_project()?;
    let log = project.read_log()?;
    let events = activity::list_unread_activity(&log, args.since.eq_ignore_ascii_case("last").then_some(&args.cursor))?;
    let corruption = log.ensure_intact().err().map(|corruption| corruption.to_string());
    let output = if context.json || args.format.eq_ignore_ascii_case("json") {
        // The JSON key `damage` describes the log's corruption, if any.
        serde_json::to_string_pretty(&json!({ "cursor": args.cursor, "events": events, "damage": corruption }))?
    } else {
        format_activity(&events, corruption.as_deref())
    };
    print_line(&output)?;

    // The cursor advances after printing, so that events that could not be printed are reported again.
    if let Some(last_event) = events.last()
        && !args.peek
        && log.corruption().is_none()
    {
        activity::advance_cursor(project, &args.cursor, last_event)?;
    }
    Ok(get_log_exit_code(&log))
}

fn format_activity(events: &[ActivityEntry], corruption: Option<&str>) -> String {
    let mut lines: Vec<_> = events.iter().map(format_entry).collect();
    if let Some(corruption) = corruption {
        lines.push(format!("[FAIL] This report may be wrong: {}.", escape_unprintable(corruption)));
    }
    if lines.is_empty() { "[OK] Nothing new has happened.".into() } else { lines.join("\n") }
}

fn format_entry(entry: &ActivityEntry) -> String {
    let marker = match entry.level {
        ActivityLevel::Ok => "[OK]",
        ActivityLevel::Note => "-",
        ActivityLevel::Warn => "[WARN]",
        ActivityLevel::Fail => "[FAIL]",
    };
    format!("{marker:<6} {}  {}", format_time(entry.timestamp), escape_unprintable(&entry.text))
}
