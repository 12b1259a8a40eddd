//! The memory, status and spend tools.

use schemars::JsonSchema;
use sentinel_agent::overview::ProjectOverview;
use sentinel_project::{
    memory::{FactCategory, load_memory, search_memory},
    records::facts,
};
use sentinel_run::query::ReportQuery;
use serde::Deserialize;
use serde_json::json;

use super::{EmptyParams, McpTool, McpToolResult, build_result_json, require_argument};
use crate::McpBackend;

const MAX_SEARCH_RESULTS: usize = 20;

pub(crate) fn build_tools() -> Vec<McpTool> {
    vec![
        McpTool::new_read_only(
            "memory",
            "Remember a value under a key, search what is remembered, or forget a key.",
            handle_memory_call,
        )
        .with_write_hint(),
        McpTool::new_read_only(
            "status",
            "Show what is proven, stale and unproven in the project, and what to do next.",
            |backend, EmptyParams {}| {
                let project = backend.open_project()?;
                let overview = ProjectOverview::build(&project, &project.read_log()?)?;
                Ok(build_result_json(overview.log_corruption.is_none(), overview))
            },
        ),
        McpTool::new_read_only("spend", "Show today's spend against each budget.", |backend, EmptyParams {}| {
            Ok(build_result_json(true, backend.run_query(ReportQuery::Spend)?))
        }),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum MemoryToolAction {
    Set,
    Get,
    Search,
    Clear,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MemoryToolParams {
    action: MemoryToolAction,
    /// For get, any part of a key or a value. For search, words to find anywhere in MEMORY.md.
    key: Option<String>,
    /// For set.
    value: Option<String>,
    /// fact, decision, discovery or state.
    #[schemars(with = "Option<String>")]
    category: Option<FactCategory>,
}

fn handle_memory_call(
    backend: &dyn McpBackend,
    MemoryToolParams { action, key, value, category }: MemoryToolParams,
) -> McpToolResult {
    let project = &backend.open_project()?;
    Ok(match action {
        MemoryToolAction::Set => {
            let key = require_argument(key, "key")?;
            let value = require_argument(value, "value")?;
            build_result_json(true, facts::set_fact(project, &key, &value, category.unwrap_or(FactCategory::Fact))?)
        }
        MemoryToolAction::Get => {
            let memories = facts::filter_facts(load_memory(project)?, &key.unwrap_or_default(), category);
            json!({ "ok": true, "memories": memories })
        }
        MemoryToolAction::Search => {
            json!({ "ok": true, "found": search_memory(project, &require_argument(key, "key")?, MAX_SEARCH_RESULTS)? })
        }
        MemoryToolAction::Clear => {
            json!({ "ok": true, "cleared": facts::clear_facts(project, Some(&require_argument(key, "key")?))? })
        }
    })
}
