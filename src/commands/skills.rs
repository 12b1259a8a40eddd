//! `sentinel skills`: lists, shows, creates and checks chat skills.

use std::process::ExitCode;

use anyhow::Result;
use sentinel_agent::chat::{
    skill_check::{SkillCheck, check_skill_file},
    skills,
    skills::{ChatSkill, SkillSearchPath},
};
use sentinel_project::{STATE_DIRECTORY_NAME, plan::Slug};
use sentinel_util::text::truncate_chars;
use serde_json::json;

use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::{escape_path, format_fields, format_last_lines, format_table, join_escaped_lines},
};

const MAX_LISTED_CHARS: usize = 80;
const NO_SKILLS_MESSAGE: &str = "There are no skills; start one with `sentinel skills new NAME`.";

#[derive(clap::Subcommand)]
pub(crate) enum SkillsCommand {
    /// List the project's skills and your own
    List,
    /// Show a skill's settings and instructions
    Show {
        /// The skill's name or path
        skill: String,
    },
    /// Create a skill from a template
    New {
        /// The skill's name
        name: Slug,
        /// Store it in the home directory, for every project
        #[arg(long)]
        global: bool,
    },
    /// Check one skill, or all; exits with 2 if any cannot be used
    Check {
        /// The skill's name or path
        skill: Option<String>,
    },
}

pub(crate) fn run(context: &CommandContext, command: SkillsCommand) -> Result<ExitCode> {
    match command {
        SkillsCommand::List => context.print_report(&check_skills(context, None)?, |checks| format_list(checks))?,
        SkillsCommand::Show { skill } => {
            context.print_report(&build_search_path(context)?.load_skill(&skill)?, format_skill)?
        }
        SkillsCommand::New { name, global } => create_skill(context, &name, global)?,
        SkillsCommand::Check { skill } => {
            let checks = check_skills(context, skill.as_deref())?;
            context.print_report(&checks, |checks| format_checks(checks))?;
            return Ok(to_exit_code(checks.iter().all(|check| check.error.is_none()), Failure::CheckFailed));
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Returns the search path for skills: the project and, outside a run, the home.
pub(super) fn build_search_path(context: &CommandContext) -> Result<SkillSearchPath> {
    let home = if context.is_inside_run() { None } else { Some(&context.home) };
    Ok(SkillSearchPath::new(&context.open_project()?, home))
}

fn create_skill(context: &CommandContext, name: &Slug, is_global: bool) -> Result<()> {
    let directory = if is_global {
        context.require_owner()?;
        context.home.create_directory()?;
        context.home.path().to_owned()
    } else {
        context.open_project()?.root.join(STATE_DIRECTORY_NAME)
    };
    let path = skills::create_skill_template(&directory, name)?;
    context.print_report(&json!({ "name": name, "path": path }), |_| {
        format!("[OK] Wrote {}. Fill it in, then use `sentinel chat -s {name}`.", escape_path(&path))
    })
}

/// Checks the skill with `name`, or every skill if it is `None`.
fn check_skills(context: &CommandContext, name: Option<&str>) -> Result<Vec<SkillCheck>> {
    let search_path = build_search_path(context)?;
    let providers = context.list_model_providers()?;
    let files = match name {
        Some(name) => [(name.to_owned(), search_path.resolve_skill_path(name)?)].into(),
        None => search_path.list_skill_files(),
    };
    Ok(files.into_iter().map(|(name, path)| check_skill_file(name, path, &providers)).collect())
}

fn format_list(checks: &[SkillCheck]) -> String {
    let build_row = |skill: &SkillCheck| {
        let invalid_note = skill.error.as_ref().map(|_| "(broken; see `sentinel skills check`)");
        let description = invalid_note.or(skill.description.as_deref()).unwrap_or_default();
        vec![skill.name.clone(), truncate_chars(description, MAX_LISTED_CHARS).into(), skill.path.display().to_string()]
    };
    if checks.is_empty() {
        NO_SKILLS_MESSAGE.into()
    } else {
        format_table(&["NAME", "DESCRIPTION", "FILE"], checks.iter().map(build_row))
    }
}

fn format_skill(skill: &ChatSkill) -> String {
    let mut settings = json!(skill);
    // `format_fields` omits a null field, and the instructions are printed below the others.
    settings["instructions"] = serde_json::Value::Null;
    format!("{}\n\n{}", format_fields(&settings), format_last_lines(&skill.instructions, usize::MAX))
}

fn format_checks(checks: &[SkillCheck]) -> String {
    let lines = checks.iter().flat_map(|SkillCheck { name, error, warnings, .. }| {
        let verdict = error.as_ref().map_or(format!("[OK] {name} can be used."), |error| format!("[FAIL] {error}"));
        warnings.iter().map(move |warning| format!("[WARN] {name}: {warning}")).chain([verdict])
    });
    if checks.is_empty() { NO_SKILLS_MESSAGE.into() } else { join_escaped_lines(lines) }
}
