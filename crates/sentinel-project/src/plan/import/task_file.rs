//! Parses the task grammar that the planning tools godplans, godaudits and spec-kit share.

use std::collections::{HashMap, HashSet};

use sentinel_util::text::{find_closest_match, quote_untrusted};
use serde_json::Value;

use super::{
    error::{TaskFileError, TaskFileErrorKind},
    markdown::{self, NumberedLine, parse_checkbox, parse_inline_command, strip_list_marker},
};
use crate::plan::{PlanArchetype, StepSpec, dependency_order};

/// The fields that become step notes. `Depends on`, `Acceptance` and `Verify` are handled separately.
const NOTE_FIELD_NAMES: [&str; 5] = ["Files", "Reuses", "Requirements", "Fixes", "Checks"];
/// Text before a colon is a field name only if it is shorter than this.
const FIELD_NAME_LIMIT_BYTES: usize = 24;

/// A parsed task file.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct TaskFile {
    /// The `name` in the frontmatter.
    pub name: Option<String>,
    /// The first top-level heading.
    pub title: Option<String>,
    pub steps: Vec<StepSpec>,
    /// The headings of audit findings.
    pub findings: Vec<String>,
    pub warnings: Vec<String>,
}

/// A task as it is written, before its dependencies are resolved.
struct ParsedTask<'a> {
    line_number: usize,
    id: &'a str,
    title: &'a str,
    is_checked: bool,
    /// The task's `## Phase` heading, its `### Wave` heading (a group of tasks within a phase), and its tags.
    labels: Vec<&'a str>,
    fields: Vec<TaskField>,
}

/// A `- Name: value` item under a task.
struct TaskField {
    line_number: usize,
    /// The name in lower case, without emphasis.
    name: String,
    value: String,
}

/// Parses `text` into validated steps. Fails on a duplicate ID, an invalid task or a dependency cycle.
pub(crate) fn parse_task_file(text: &str) -> Result<TaskFile, TaskFileError> {
    let (frontmatter, lines) = markdown::parse_document(text)?;
    let mut file = TaskFile { name: scalar_to_string(&frontmatter["name"]), ..TaskFile::default() };
    let (tasks, withdrawn) = file.collect_tasks(&lines);
    let step_ids = assign_step_ids(&tasks)?;

    for task in &tasks {
        let step =
            task.to_step_spec(&step_ids, &withdrawn, &mut file.warnings)?.validate(PlanArchetype::Direct).map_err(
                |reason| TaskFileErrorKind::InvalidTask { task_id: task.id.into(), reason }.at_line(task.line_number),
            )?;
        file.steps.push(step);
    }

    let dependencies: Vec<_> = file.steps.iter().map(|step| step.depends_on.as_slice()).collect();
    if let Err(cycle) = dependency_order::sort_topologically(&dependencies) {
        let task_ids = cycle.iter().map(|id| tasks[id - 1].id.to_owned()).collect();
        return Err(TaskFileErrorKind::DependencyCycle(task_ids).at_line(tasks[cycle[0] - 1].line_number));
    }

    file.check_declared_counts(&frontmatter, &tasks);
    Ok(file)
}

/// Maps each task ID, in upper case, to its 1-based step ID.
fn assign_step_ids(tasks: &[ParsedTask]) -> Result<HashMap<String, usize>, TaskFileError> {
    let mut step_ids = HashMap::new();
    for (index, task) in tasks.iter().enumerate() {
        if let Some(first_id) = step_ids.insert(task.id.to_uppercase(), index + 1) {
            let first_line = tasks[first_id - 1].line_number;
            return Err(
                TaskFileErrorKind::DuplicateId { task_id: task.id.into(), first_line }.at_line(task.line_number)
            );
        }
    }
    Ok(step_ids)
}

fn scalar_to_string(value: &Value) -> Option<String> {
    value.as_str().map(String::from).or(value.as_number().map(ToString::to_string))
}

impl TaskFile {
    /// Returns the tasks in `lines` and the IDs of struck-through tasks. Stores the title, findings and warnings in
    /// `self`.
    fn collect_tasks<'a>(&mut self, lines: &[NumberedLine<'a>]) -> (Vec<ParsedTask<'a>>, HashSet<String>) {
        let mut tasks = Vec::<ParsedTask>::new();
        let mut withdrawn = HashSet::new();
        let mut phase = None;
        let mut wave = None;
        let mut is_in_task = false;
        for &(line_number, line) in lines.iter().filter(|(_, line)| !line.is_empty()) {
            let text = line.trim_start();
            if text.len() < line.len() {
                if let Some(task) = ParsedTask::parse_first_line(line_number, text) {
                    self.warnings.push(format!("line {line_number}: {} is indented, so it is not a task", task.id));
                    is_in_task = false;
                }
                if is_in_task && let Some(task) = tasks.last_mut() {
                    task.parse_continuation_line(line_number, text);
                }
                continue;
            }

            is_in_task = false;
            let is_struck_through = [Some(text), strip_list_marker(text), parse_checkbox(text).map(|(_, rest)| rest)]
                .iter()
                .flatten()
                .any(|text| text.starts_with("~~"));
            match (text.split_once(' '), ParsedTask::parse_first_line(line_number, text)) {
                _ if is_struck_through => {
                    withdrawn.extend(text.split(['~', ' ']).find(|word| is_task_id(word)).map(str::to_uppercase))
                }
                (_, Some(mut task)) => {
                    task.labels.splice(..0, phase.into_iter().chain(wave));
                    tasks.push(task);
                    is_in_task = true;
                }
                (Some(("#", title)), _) => self.title = self.title.take().or(Some(title.trim().into())),
                (Some(("##", title)), _) => (phase, wave) = (title.starts_with("Phase").then_some(title), None),
                (Some(("###", title)), _) => wave = title.starts_with("Wave").then_some(title),
                (Some(("####", title)), _) if title.starts_with("F-") => self.findings.push(title.into()),
                _ if parse_checkbox(text).is_some() => {
                    self.warnings.push(format!("line {line_number}: a checkbox with no id is not a task"))
                }
                _ => {}
            }
        }
        (tasks, withdrawn)
    }

    /// Warns if the task counts in `frontmatter` disagree with `tasks`.
    fn check_declared_counts(&mut self, frontmatter: &Value, tasks: &[ParsedTask]) {
        let checked_count = tasks.iter().filter(|task| task.is_checked).count();
        for (key, actual) in [("tasks_total", tasks.len()), ("tasks_done", checked_count)] {
            let declared =
                scalar_to_string(&frontmatter["progress"][key]).or(scalar_to_string(&frontmatter["counts"][key]));
            if let Some(declared) = declared
                && declared != actual.to_string()
            {
                self.warnings
                    .push(format!("{key} says {}, but the checkboxes give {actual}", quote_untrusted(&declared)));
            }
        }
    }
}

/// Returns whether `word` is a task ID such as `T001`, `GP-101` or `GA-7`.
fn is_task_id(word: &str) -> bool {
    let word = word.to_ascii_uppercase();
    let is_numbered = word.strip_prefix('T').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    is_numbered || word.len() > "GP-".len() && (word.starts_with("GP-") || word.starts_with("GA-"))
}

impl<'a> ParsedTask<'a> {
    /// Parses a line such as `- [ ] T001 [P] Title`.
    fn parse_first_line(line_number: usize, text: &'a str) -> Option<Self> {
        let (is_checked, rest) = parse_checkbox(text)?;
        let (id, mut title) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        let id = id.trim_matches(['*', ':', '[', ']', '`']);
        if !is_task_id(id) {
            return None;
        }

        let mut labels = Vec::new();
        while let Some((tag, rest)) = title.trim_start().strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            let digits = tag.strip_prefix("US").or(tag.strip_prefix('W'));
            if tag != "P" && !digits.is_some_and(|digits| digits.starts_with(|c: char| c.is_ascii_digit())) {
                break;
            }
            labels.push(if tag == "P" { "may run in parallel" } else { tag });
            title = rest;
        }
        Some(Self { line_number, id, title: title.trim(), is_checked, labels, fields: Vec::new() })
    }

    /// Parses an indented line, which either starts a field or continues the previous one.
    fn parse_continuation_line(&mut self, line_number: usize, text: &str) {
        // A field name is a few plain words, possibly in bold, or a dated note.
        let is_field_name = |name: &str| {
            name.starts_with("Note")
                || name.len() < FIELD_NAME_LIMIT_BYTES
                    && name.chars().all(|c| c.is_alphabetic() || c.is_whitespace() || "*_-".contains(c))
        };
        if let Some((name, value)) = strip_list_marker(text).and_then(|rest| rest.split_once(':'))
            && is_field_name(name)
        {
            let name =
                name.replace(['*', '_', '-'], " ").split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
            self.fields.push(TaskField { line_number, name, value: value.trim_prefix("**").trim().into() });
        } else if let Some(TaskField { value, .. }) = self.fields.last_mut() {
            if let Some(continued) = value.strip_suffix('\\') {
                value.truncate(continued.trim_end().len());
            }
            if !value.is_empty() {
                value.push(' ');
            }
            value.push_str(text);
        }
    }

    /// Converts the task to a step, resolving its dependencies through `step_ids`.
    fn to_step_spec(
        &self,
        step_ids: &HashMap<String, usize>,
        withdrawn: &HashSet<String>,
        warnings: &mut Vec<String>,
    ) -> Result<StepSpec, TaskFileError> {
        let mut step = StepSpec {
            title: format!("{} {}", self.id, self.title),
            is_marked_done: self.is_checked,
            ..StepSpec::default()
        };
        if !self.labels.is_empty() {
            step.notes.push(self.labels.join(", "));
        }
        for field in self.iter_filled_fields() {
            self.apply_field(field, &mut step, warnings)?;
        }

        for (line_number, dependency) in self.list_dependencies() {
            let key = dependency.to_uppercase();
            if let Some(step_id) = step_ids.get(&key) {
                step.depends_on.push(*step_id);
            } else if withdrawn.contains(&key) {
                warnings.push(format!("line {line_number}: {} depends on {dependency}, which is withdrawn", self.id));
            } else {
                let kind =
                    TaskFileErrorKind::UnknownDependency { task_id: self.id.into(), dependency: dependency.into() };
                return Err(kind.at_line(line_number));
            }
        }
        Ok(step)
    }

    /// Iterates over the fields whose value is not a placeholder such as `none`.
    fn iter_filled_fields(&self) -> impl Iterator<Item = &TaskField> {
        let is_placeholder =
            |value: &str| ["", "none", "n/a", "-"].contains(&value.trim_matches(['`', '.']).to_lowercase().as_str());
        self.fields.iter().filter(move |field| !is_placeholder(&field.value))
    }

    /// Returns the IDs of the task's dependencies, each with the line that names it.
    fn list_dependencies(&self) -> Vec<(usize, &str)> {
        // spec-kit lists dependencies in the title, among other words.
        let in_title =
            self.title.split_once("(depends on ").and_then(|(_, rest)| rest.split(')').next()).unwrap_or_default();
        let mut dependencies: Vec<_> =
            in_title.split([',', ' ']).filter(|word| is_task_id(word)).map(|id| (self.line_number, id)).collect();
        for field in self.iter_filled_fields().filter(|field| field.name == "depends on") {
            let words = field.value.split([',', ';', ' ']).map(|word| word.trim_matches(['`', '.']));
            dependencies
                .extend(words.filter(|word| !["", "and", "-"].contains(word)).map(|id| (field.line_number, id)));
        }
        dependencies
    }

    /// Stores `field` in `step`. An unknown field is ignored, with a warning if it looks like a misspelling.
    fn apply_field(
        &self,
        field: &TaskField,
        step: &mut StepSpec,
        warnings: &mut Vec<String>,
    ) -> Result<(), TaskFileError> {
        let TaskField { line_number, name, value } = field;
        match name.as_str() {
            // `list_dependencies` reads this field.
            "depends on" => {}
            "acceptance" => step.success_criteria = Some(value.clone()),
            "verify" if step.verify_command.is_some() => {
                return Err(TaskFileErrorKind::DuplicateVerify(self.id.into()).at_line(*line_number));
            }
            "verify" => {
                let (command, prose) = parse_inline_command(value);
                if prose.contains(char::is_alphanumeric) {
                    let prose = quote_untrusted(prose.trim());
                    warnings.push(format!("line {line_number}: only the exit status counts, not {prose}"));
                }
                step.verify_command = Some(command);
            }
            _ => {
                if let Some(note_name) = NOTE_FIELD_NAMES.iter().find(|note_name| note_name.eq_ignore_ascii_case(name))
                {
                    step.notes.push(format!("{note_name}: {value}"));
                } else if let Some(suggestion) = find_closest_match(name, ["verify", "depends on"]) {
                    let name = quote_untrusted(name);
                    warnings
                        .push(format!("line {line_number}: the field {name} was ignored; did you mean {suggestion}?"));
                }
            }
        }
        Ok(())
    }
}
