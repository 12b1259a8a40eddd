//! Imports a task file from the planning tools godplans, godaudits or spec-kit as a plan. The file is never modified,
//! and a task that is marked as done still has to pass its check.

mod error;
mod markdown;
mod task_file;
mod task_list;
#[cfg(test)]
mod tests;

use std::{
    fs,
    path::{Path, PathBuf},
};

use sentinel_config::read_text;

pub use self::{
    error::TaskFileError,
    markdown::parse_frontmatter,
    task_list::{apply_default_check, parse_task_list},
};
use super::{Plan, PlanDraft, PlanError, PlanKind, Slug, build_refusal, create_plan};
use crate::{Project, verify::mask_secrets};

/// The tool that wrote a task file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum TaskFileFormat {
    Godplans,
    Godaudits,
    #[value(alias = "speckit")]
    SpecKit,
}

/// Creates a plan from the task file at `path`, or from the one discovered for `format`. Returns the plan and warnings
/// about the file. Importing the same file again requires a `name`.
pub fn import_plan(
    project: &Project,
    path: Option<&Path>,
    format: Option<TaskFileFormat>,
    name: Option<Slug>,
) -> Result<(Plan, Vec<String>), PlanError> {
    let path = path.map_or_else(|| discover_task_file(&project.root, format), |path| Ok(path.to_owned()))?;
    let text = read_task_file(&path)?;
    let canonical_path = path.canonicalize().unwrap_or(path);
    let display_path =
        mask_secrets(&canonical_path.strip_prefix(&project.root).unwrap_or(&canonical_path).to_string_lossy());
    let file =
        task_file::parse_task_file(&text).map_err(|error| PlanError::Invalid(format!("{display_path}:{error}")))?;
    if file.steps.is_empty() {
        return Err(PlanError::Invalid(format!(
            "{display_path} has no task; one looks like `- [ ] GP-101 Title` or `- [ ] T001 Title`"
        )));
    }

    let mut log = project.lock_log()?;
    let plans = Plan::load_all(&log, PlanKind::Plan)?;
    if let Some(existing) = plans.iter().find(|plan| name.is_none() && plan.source.as_ref() == Some(&display_path)) {
        let message = format!("{display_path} was imported as plan {}; give --name to import it again", existing.name);
        return Err(build_refusal("already_imported", message));
    }
    let goal = file.title.or(file.name.clone()).unwrap_or_else(|| display_path.clone());

    let is_taken = |name: &Slug| plans.iter().any(|plan| plan.name == *name);
    let name = name.or_else(|| Some(Slug::generate_unique(&mask_secrets(&file.name?), "plan", is_taken)));
    let draft = PlanDraft {
        goal,
        name,
        steps: file.steps,
        notes: file.findings,
        source: Some(display_path),
        ..PlanDraft::default()
    };
    Ok((create_plan(project, &mut log, draft)?, file.warnings))
}

/// Reads the task file at `path`. The error names the path.
pub fn read_task_file(path: &Path) -> Result<String, PlanError> {
    read_text(path).map_err(|cause| PlanError::Invalid(format!("cannot read {}: {cause}", path.display())))
}

/// Finds the only task file in the standard locations of `format`, or of all formats.
fn discover_task_file(root: &Path, format: Option<TaskFileFormat>) -> Result<PathBuf, PlanError> {
    let is_requested = |candidate| format.is_none_or(|format| format == candidate);
    let fixed_locations =
        [(TaskFileFormat::Godplans, ".godplans/PLAN"), (TaskFileFormat::Godaudits, ".godaudits/AUDIT")];
    let find_with_extension = |stem| {
        ["mdx", "md"].map(|extension| root.join(stem).with_extension(extension)).into_iter().find(|path| path.exists())
    };
    let mut paths: Vec<_> = fixed_locations
        .into_iter()
        .filter(|(candidate, _)| is_requested(*candidate))
        .filter_map(|(_, stem)| find_with_extension(stem))
        .collect();
    if paths.is_empty() && is_requested(TaskFileFormat::SpecKit) {
        let features = fs::read_dir(root.join("specs")).into_iter().flatten().flatten().map(|feature| feature.path());
        paths.extend(
            features.chain([root.to_owned()]).map(|directory| directory.join("tasks.md")).filter(|path| path.exists()),
        );
        paths.sort();
    }
    match paths.as_slice() {
        [path] => Ok(path.clone()),
        [] => {
            let locations = ".godplans/PLAN.mdx, .godaudits/AUDIT.mdx or specs/*/tasks.md";
            Err(build_refusal("no_task_file", format!("found no task file at {locations}; give its path")))
        }
        _ => {
            let names: Vec<_> =
                paths.iter().map(|path| path.strip_prefix(root).unwrap_or(path).to_string_lossy()).collect();
            Err(build_refusal(
                "many_task_files",
                format!("found {}; choose one by its path or with --source", names.join(" and ")),
            ))
        }
    }
}
