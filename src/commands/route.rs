//! `sentinel route`: recommends a workflow for a task. It does not open a project.

use anyhow::Result;
use serde_json::json;

pub(crate) use super::classify::ClassifyArgs as RouteArgs;
use super::classify::build_recommendation_text;
use crate::cli::context::CommandContext;

pub(crate) fn run(context: &CommandContext, args: RouteArgs) -> Result<()> {
    let task = args.words.tokenize()?;
    let route = task.recommend_workflow();
    let classification = task.classify(args.model_profile, args.failure_count);
    let mut report = json!(route);
    report["task_type"] = json!(classification.task_type);
    report["model_profile"] = json!(classification.model_profile);
    context.print_report(&report, |_| {
        let mut text =
            build_recommendation_text(&format!("Route: {}. {}", route.route, route.advice), &route.matched_keywords);
        text.add_detail("model profile", Some(args.format_profile(&classification)))
            .add_detail("next", Some(route.next_command))
            .build()
    })
}
