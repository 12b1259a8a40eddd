//! Builds a prompt that explains the state of the work, and its rules, to an agent with no prior context.

use sentinel_project::{
    ProjectLog, memory,
    memory::MemoryContents,
    plan::{Plan, PlanStep},
    records::{Result, map::DecisionMap},
};
use sentinel_util::text::truncate_chars;

use super::{OverviewItem, ProjectOverview};
use crate::runner::prompt::AgentPromptBuilder;

/// The maximum length of each list. The rules name the commands that show the rest.
const MAX_LIST_ENTRIES: usize = 30;
const MAX_LINE_CHARS: usize = 2000;

const AGENT_RULES: [&str; 7] = [
    "Work is done only when its check has passed under sentinel, on the files as they are. Your word is not proof.",
    "For each step: `sentinel step ID in_progress`, do the work, `sentinel plan verify ID`, and then \
     `sentinel step ID completed \"RESULT\"`. Where a step has no check of its own, use `sentinel verify run \"COMMAND\"`.",
    "Any edit after a pass makes it stale, so check last. A check that cannot fail, or runs no test, proves nothing.",
    "Do not weaken, skip or delete tests in order to pass. Changes to them are shown to the owner.",
    "Never edit anything in .sentinel. If sentinel refuses, do as its message says, or tell the owner.",
    "If you cannot finish, say so: `sentinel step ID failed \"WHY\"`. Leave to a person what needs a person.",
    "`sentinel status`, `plan show`, `memory get` and `lesson list` show the present state in full.",
];

/// Builds the prompt from `overview`, and from the facts and lessons in `log`.
pub fn build_overview_prompt(log: &ProjectLog, overview: &ProjectOverview) -> Result<String> {
    let mut prompt = AgentPromptBuilder::new("Brief");
    prompt.add_rules("Rules", AGENT_RULES);
    let mut add_list = |heading: &str, lines: Vec<String>| {
        prompt.add_untrusted_data(heading, &format_truncated_list(lines));
    };
    add_list("Damage", overview.log_corruption.iter().cloned().collect());
    add_list("State", overview.format_summary_lines());
    add_list("Next", vec![overview.next_action.clone()]);
    let plans = overview.plan.iter().map(|status| &status.plan);
    for plan in plans.chain(overview.campaign.iter().map(|campaign| &campaign.plan)) {
        let kind = plan.kind.name();
        let item = plan.kind.item_name();
        let open_steps = plan.steps.iter().filter(|step| step.completion.is_none());
        add_list(
            &format!("The next {item} of the {kind}"),
            plan.find_next_step().map(|step| format_step_details(plan, step)).unwrap_or_default(),
        );
        add_list(
            &format!("Open {item}s"),
            open_steps.map(|step| format!("{} ({})", plan.format_step_label(step), step.state)).collect(),
        );
        add_list(&format!("Notes of the {kind}"), plan.notes.iter().rev().cloned().collect());
    }

    if let Some(outcome) = overview.outcome.as_ref().filter(|outcome| outcome.termination.is_none()) {
        let spec = &outcome.spec;
        let lines = [("Goal", &spec.goal), ("Success", &spec.success_criteria), ("Check", &spec.verify_command)];
        let lines = lines.map(|(label, text)| format!("{label}: {text}"));
        add_list("The outcome", lines.into_iter().chain(spec.scope.format_lines()).collect());
    }
    if let Some(map) = &overview.map {
        add_list("The map", format_map_lines(map));
    }

    add_list("Evidence", overview.items.iter().rev().map(OverviewItem::format_summary).collect());
    let MemoryContents { facts, lessons, .. } = memory::read_memory(log)?;
    add_list("Memory", facts.values().map(|fact| format!("{}: {}", fact.key, fact.value)).collect());
    add_list("Lessons", lessons.iter().rev().map(|lesson| format!("{}: {}", lesson.title, lesson.detail)).collect());
    if let Some(run) =
        overview.last_check.as_ref().map(|entry| &entry.record).filter(|run| run.failure_reason().is_some())
    {
        prompt.add_untrusted_data(
            "What the last check printed",
            [run.stdout.trim_end(), &run.stderr].join("\n").trim_start_matches('\n'),
        );
    }
    Ok(prompt.build())
}

fn format_step_details(plan: &Plan, step: &PlanStep) -> Vec<String> {
    let spec = &step.spec;
    let slice = step.spec.vertical_slice.as_ref();
    let facts = [
        Some(format!("{} {}: {}", plan.kind.item_name(), step.id, spec.title)),
        spec.success_criteria.as_ref().map(|criteria| format!("Success: {criteria}")),
        spec.verify_command.as_ref().map(|command| format!("Check: {command}")),
        slice.map(|slice| format!("Result: {}", slice.result)),
        slice.filter(|slice| !slice.files.is_empty()).map(|slice| format!("Files: {}", slice.files.join(", "))),
        spec.freeze_tests.then(|| "Its tests are frozen.".into()),
        spec.fail_first.then(|| "Its check must be seen to fail before the fix.".into()),
    ];
    facts.into_iter().flatten().chain(spec.notes.iter().cloned()).collect()
}

/// Joins `lines`, truncating each to [`MAX_LINE_CHARS`] and the list to [`MAX_LIST_ENTRIES`].
fn format_truncated_list(lines: Vec<String>) -> String {
    let truncate_line = |line: &String| match truncate_chars(line, MAX_LINE_CHARS) {
        prefix if prefix.len() < line.len() => format!("{prefix}..."),
        _ => line.clone(),
    };
    let mut listed_lines: Vec<_> = lines.iter().take(MAX_LIST_ENTRIES).map(truncate_line).collect();
    if lines.len() > MAX_LIST_ENTRIES {
        listed_lines.push(format!("(and {} more)", lines.len() - MAX_LIST_ENTRIES));
    }
    listed_lines.join("\n")
}

/// Returns one line for each ticket, open question and exclusion of `map`.
fn format_map_lines(map: &DecisionMap) -> Vec<String> {
    let tickets = map.tickets.iter().map(|ticket| match &ticket.resolution {
        Some(resolution) => format!("{} {}: decided: {}", ticket.id, ticket.spec.title, resolution.answer),
        None => format!("{} {}: open", ticket.id, ticket.spec.title),
    });
    // `iter_open_fog` yields the open questions that are not yet specific enough to be tickets.
    let questions = map.iter_open_fog().map(|question| format!("{} {}: still vague", question.id, question.note));
    let exclusions = map.exclusions.iter().map(|exclusion| format!("Out of scope: {}", exclusion.note));
    tickets.chain(questions).chain(exclusions).collect()
}
