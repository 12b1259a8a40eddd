//! Creates a small project whose plan is half done. Its checks are executed, and one of them fails.

use std::{fs, path::Path};

use anyhow::Result;
use sentinel_project::{
    Project, plan,
    plan::{PlanDraft, PlanKind, PlanSelector, StepSpec, StepState},
    verify::DEFAULT_CHECK_TIMEOUT,
};

const SAMPLE_FILES: [(&str, &str); 4] = [
    ("prices.csv", "sku,usd\nmug,12.00\ncap,18.50\n"),
    ("rates.csv", "currency,per_usd\nEUR,0.92\nJPY,151\n"),
    ("expected.txt", "mug 11.04 EUR\nmug 1812 JPY\n"),
    ("receipt.txt", "mug 11.04 EUR\nmug 1812.00 JPY\n"),
];

struct SampleStep {
    title: &'static str,
    check: &'static str,
    /// The step's result, if it is completed.
    result: Option<&'static str>,
}

const SAMPLE_STEPS: [SampleStep; 4] = [
    SampleStep {
        title: "Give every product a price in dollars",
        check: "grep -c ',[0-9]' prices.csv",
        result: Some("Both products have one"),
    },
    SampleStep {
        title: "Fetch the day's exchange rates",
        check: "grep JPY rates.csv",
        result: Some("Bought from markets.example"),
    },
    SampleStep {
        title: "Round each currency to its own smallest unit",
        check: "diff expected.txt receipt.txt",
        result: None,
    },
    SampleStep {
        title: "Describe the new prices in the changelog",
        check: "grep -i currency CHANGELOG.md",
        result: None,
    },
];

/// Writes the sample files under `root`, creates the plan, and runs its steps up to the first that fails.
pub(crate) fn create_sample_project(root: &Path) -> Result<()> {
    fs::create_dir_all(root)?;
    for (name, contents) in SAMPLE_FILES {
        fs::write(root.join(name), contents)?;
    }

    let project = &Project::find(Some(root))?;
    // Step ids start at 1, so a step's index is the id of its predecessor.
    let steps = SAMPLE_STEPS.iter().enumerate().map(|(index, step)| StepSpec {
        title: step.title.into(),
        verify_command: Some(step.check.into()),
        depends_on: if index == 0 { Vec::new() } else { vec![index] },
        ..StepSpec::default()
    });
    let draft = PlanDraft {
        goal: "Show prices in the buyer's currency".into(),
        steps: steps.collect(),
        ..PlanDraft::default()
    };
    plan::create_plan(project, &mut project.lock_log()?, draft)?;

    let selector = PlanSelector { project, kind: PlanKind::Plan, name: None };
    for (id, step) in (1..).zip(SAMPLE_STEPS) {
        plan::verify_step(selector, id, DEFAULT_CHECK_TIMEOUT, &[])?;
        if step.result.is_none() {
            break;
        }
        plan::set_step_state(selector, id, StepState::Completed, step.result, None)?;
    }
    Ok(())
}
