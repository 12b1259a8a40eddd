//! `sentinel classify`: recommends a model profile for a task. It does not open a project.

use anyhow::{Context as _, Result};
use sentinel_project::triage::{ModelProfile, TaskClassification, TokenizedTask};

use crate::cli::{
    context::CommandContext,
    output::{TextBuilder, format_count, format_variant},
};

#[derive(clap::Args)]
pub(crate) struct TaskArgs {
    /// A description of the task
    #[arg(required = true)]
    task: Vec<String>,
}

#[derive(clap::Args)]
pub(crate) struct ClassifyArgs {
    #[command(flatten)]
    pub words: TaskArgs,
    /// The base profile (aliases: fast=utility, standard=balanced, frontier=strong) [default: derived from the task]
    #[arg(long, value_name = "PROFILE", ignore_case = true)]
    pub model_profile: Option<ModelProfile>,
    /// How many times the task has failed; each failure raises the profile one level, up to strong
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub failure_count: u32,
}

pub(crate) fn run(context: &CommandContext, args: ClassifyArgs) -> Result<()> {
    let classification = args.words.tokenize()?.classify(args.model_profile, args.failure_count);
    context.print_report(&classification, |classification| {
        let risk_note = if classification.risky { ", and risky" } else { "" };
        let headline = format!("Type: {}{risk_note}.", classification.task_type);
        build_recommendation_text(&headline, &classification.matched_keywords)
            .add_detail("model profile", Some(args.format_profile(classification)))
            .build()
    })
}

/// Starts the text of a recommendation with `headline` and the keywords on which it is based.
pub(super) fn build_recommendation_text(headline: &str, matched_keywords: &[&str]) -> TextBuilder {
    let mut text = TextBuilder::default();
    let keywords = if matched_keywords.is_empty() { "none".into() } else { matched_keywords.join(", ") };
    text.add_line(format!("[OK] {headline}")).add_detail("keywords", Some(keywords));
    text
}

impl TaskArgs {
    pub(super) fn tokenize(&self) -> Result<TokenizedTask> {
        TokenizedTask::new(&self.task.join(" ")).context("the task has no words")
    }
}

impl ClassifyArgs {
    pub(super) fn format_profile(&self, classification: &TaskClassification) -> String {
        let current_profile = format_variant(classification.model_profile);
        let base_profile = format_variant(classification.base_profile);
        if current_profile == base_profile {
            current_profile
        } else {
            format!("{current_profile}, up from {base_profile} after {}", format_count(self.failure_count, "failure"))
        }
    }
}
