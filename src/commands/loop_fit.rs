//! `sentinel loop-fit`: assesses whether a task suits an unattended loop. It does not open a project.

use anyhow::Result;

pub(crate) use super::classify::TaskArgs as LoopFitArgs;
use super::classify::build_recommendation_text;
use crate::cli::context::CommandContext;

pub(crate) fn run(context: &CommandContext, args: LoopFitArgs) -> Result<()> {
    context.print_report(&args.tokenize()?.assess_loop_suitability(), |assessment| {
        build_recommendation_text(
            &format!("Fit: {}. {}", assessment.fit, assessment.advice),
            &assessment.matched_keywords,
        )
        .build()
    })
}
