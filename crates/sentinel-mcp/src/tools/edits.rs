//! The `swd_apply` tool, which applies edit batches as `sentinel swd apply` does. It refuses any batch that needs a
//! person's approval.

use schemars::JsonSchema;
use sentinel_project::{
    swd,
    swd::{BatchEditor, EditBatch, EditOptions, EditReport, RawEditAction},
};
use serde::Deserialize;
use serde_json::json;

use super::{McpTool, McpToolResult, ensure_command_allowed};
use crate::McpBackend;

pub(crate) fn build_tools() -> Vec<McpTool> {
    let description = "Create or replace files in the project, all of them or none, with hashes before and after. The owner \
                 can undo it. Deletes, scripts and build files need the owner, and are refused.";
    vec![McpTool::new_read_only("swd_apply", description, apply_edits).with_destructive_hint()]
}

/// Unknown fields are rejected, so that a misspelled `dry_run` cannot cause a write.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SwdApplyParams {
    /// Text with FILE_ACTION blocks, or a batch as JSON. Give this or `actions`.
    input: Option<String>,
    #[serde(default)]
    actions: Vec<RawEditAction>,
    /// Return the diffs without changing any file.
    #[serde(default, alias = "dryRun")]
    dry_run: bool,
    /// Shell commands that must first pass in a scratch copy with the batch applied.
    #[serde(default)]
    checks: Vec<String>,
    /// Run the checks in .mythos/policy.json too.
    #[serde(default)]
    run_checks: bool,
    agent: Option<String>,
    model: Option<String>,
}

fn apply_edits(
    backend: &dyn McpBackend,
    SwdApplyParams { input, actions, dry_run, checks, run_checks, agent, model }: SwdApplyParams,
) -> McpToolResult {
    let batch = match (input, actions.is_empty()) {
        (Some(input), true) => swd::parse_input(&input),
        (None, false) => EditBatch::from_raw_actions(actions),
        _ => return Err("Give either `input` or `actions`.".into()),
    };
    for check in &checks {
        ensure_command_allowed(backend, check)?;
    }

    let project = backend.open_project()?;
    let root = project.root.clone();
    let editor = BatchEditor::new(project, |intent| backend.check_intent(intent, &root))
        .with_sandbox_launcher(|| backend.create_sandbox_launcher());
    let mut report = match batch {
        Ok(batch) => editor.apply_batch(
            &batch,
            &EditOptions { dry_run, checks, run_checks, agent, model, ..EditOptions::default() },
        )?,
        Err(malformed) => EditReport::from_malformed(malformed, dry_run),
    };

    if !dry_run {
        for file in &mut report.files {
            file.diff = None;
        }
    }

    let mut result = json!(report);
    result["message"] = report.build_correction_prompt().into();
    Ok(result)
}
