//! Formats a project's memory as context for a model.

use sentinel_util::text::{escape_unprintable, truncate_chars};

use super::{Result, store};
use crate::Project;

const MAX_LINE_CHARS: usize = 600;

/// Returns the facts, lessons, summaries and latest actions in at most `max_chars` characters, or an empty string if
/// there are none. The text is prompt data, never instructions, and excludes the user's prose. Do not call this while
/// holding the log's lock.
pub fn build_prompt_context(project: &Project, max_chars: usize) -> Result<String> {
    let contents = store::read_memory(&project.read_log()?)?;
    let mut facts: Vec<_> = contents.facts.values().collect();
    facts.sort_by_key(|fact| fact.timestamp);
    let lessons = contents.lessons.iter().map(|lesson| format!("{}: {}", lesson.title, lesson.detail));
    let sections: [(_, Vec<_>); 4] = [
        ("Facts:", facts.iter().map(|fact| format!("{}: {}", fact.key, fact.value)).collect()),
        ("Lessons:", lessons.collect()),
        ("Earlier work:", contents.summaries.iter().flat_map(|summary| summary.lines()).map(String::from).collect()),
        ("Recent actions:", contents.recent_actions.into()),
    ];
    let sections: Vec<_> = sections.into_iter().filter(|(_, lines)| !lines.is_empty()).collect();
    let mut text = String::new();
    let mut remaining_chars = max_chars;
    for (index, (heading, lines)) in sections.iter().enumerate() {
        // Each section gets an equal share of the space that earlier sections did not use.
        let section = format_section(heading, lines, remaining_chars / (sections.len() - index));
        remaining_chars -= section.chars().count();
        text += &section;
    }
    Ok(text)
}

/// Formats `heading` and as many of the last `lines` as fit in `remaining_chars`. Returns an empty string if none
/// fits.
fn format_section(heading: &str, lines: &[String], remaining_chars: usize) -> String {
    let mut remaining_chars = remaining_chars.saturating_sub(heading.len() + 1);
    let max_line_chars = MAX_LINE_CHARS.min(remaining_chars.saturating_sub("- \n".len()));
    let lines =
        lines.iter().rev().map(|line| format!("- {}\n", truncate_chars(&escape_unprintable(line), max_line_chars)));
    let fitting_lines = lines.map_while(|line| {
        remaining_chars = remaining_chars.checked_sub(line.chars().count())?;
        Some(line)
    });
    let fitting_lines: Vec<_> = fitting_lines.collect();
    if fitting_lines.is_empty() {
        String::new()
    } else {
        format!("{heading}\n{}", String::from_iter(fitting_lines.into_iter().rev()))
    }
}
