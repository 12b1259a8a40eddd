//! `sentinel mcp`, which exposes as MCP tools the commands that an agent may use.
//!
//! No tool approves a request, changes the policy, signs a payment or confirms on behalf of a person. No tool accepts a
//! policy from its caller.

mod checks;
mod edits;
mod maps;
mod plans;
mod records;
mod services;

use std::{
    error::Error,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        self, CallToolRequestParams, CallToolResponse, CallToolResult, Implementation, ListToolsResult,
        PaginatedRequestParams, ServerCapabilities, ServerConfig, ToolAnnotations,
    },
    service::{RequestContext, ServerInitializeError},
};
use schemars::{JsonSchema, generate::SchemaSettings};
use sentinel_core::refusal::PolicyDecision;
use sentinel_guard::{FileAccessMode, GuardIntent, GuardVerdict};
use sentinel_project::{ProjectLogEntry, verify::CheckRun};
use sentinel_util::text::quote_untrusted;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use crate::{McpBackend, build_refusal_json, format_error_chain};

const SERVER_INSTRUCTIONS: &str = "Ask before you pay, run a command, or touch a file or a host. A step of a plan is complete \
                            only once its check has passed on the files as they are. `approval_required` is for the \
                            owner to answer, and no tool here can.";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

/// The result of a tool. A value whose `ok` field is false is reported to the client as an error.
type McpToolResult<T = Value> = Result<T, Box<dyn Error + Send + Sync>>;
type McpToolHandler = dyn Fn(&dyn McpBackend, Value) -> McpToolResult + Send + Sync;

/// The reason why the MCP server stopped abnormally.
#[derive(Debug, thiserror::Error)]
pub enum ServeError {
    /// The client's first message was not `initialize`.
    #[error("the client did not begin with `initialize`")]
    NotInitialized,
    /// The handshake failed for another reason.
    #[error(transparent)]
    Handshake(Box<ServerInitializeError>),
    /// The server task panicked or was aborted.
    #[error(transparent)]
    Task(#[from] tokio::task::JoinError),
}

/// Serves the tools on standard input and output, using `backend`, until the client disconnects.
pub async fn serve_tools(backend: Arc<dyn McpBackend>) -> Result<(), ServeError> {
    let tool_groups = [
        checks::build_tools(),
        services::build_tools(),
        plans::build_tools(),
        maps::build_tools(),
        records::build_tools(),
        edits::build_tools(),
    ];
    let server = McpToolServer { backend, tools: tool_groups.into_iter().flatten().collect() };
    match server.serve(rmcp::transport::stdio()).await {
        Ok(service) => {
            service.waiting().await?;
            Ok(())
        }
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(ServerInitializeError::ExpectedInitializeRequest(_)) => Err(ServeError::NotInitialized),
        Err(error) => Err(ServeError::Handshake(Box::new(error))),
    }
}

struct McpToolServer {
    backend: Arc<dyn McpBackend>,
    tools: Vec<McpTool>,
}

impl ServerHandler for McpToolServer {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sentinel", env!("CARGO_PKG_VERSION")))
            .with_instructions(SERVER_INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(self.tools.iter().map(|tool| tool.definition.clone()).collect()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = self.tools.iter().find(|tool| tool.definition.name == call.name);
        let tool = tool.ok_or_else(|| {
            ErrorData::invalid_params(format!("There is no tool {}.", quote_untrusted(&call.name)), None)
        })?;
        let handler = tool.handler.clone();
        let backend = self.backend.clone();
        let arguments = call.arguments.unwrap_or_default();
        let result = tokio::task::spawn_blocking(move || handler(&*backend, arguments.into())).await;
        let value = match result {
            Ok(Ok(value)) => value,
            Ok(Err(error)) => build_error_json(error),
            Err(join_error) => build_error_json(join_error.into()),
        };

        let result = if value["ok"] == false {
            CallToolResult::structured_error(value)
        } else {
            CallToolResult::structured(value)
        };
        Ok(result.into())
    }
}

/// Converts the `error` of a tool into its result: a refusal if a guard denied the call, and otherwise a failure.
fn build_error_json(error: Box<dyn Error + Send + Sync>) -> Value {
    match error.downcast::<GuardDeniedError>() {
        Ok(denial) => build_result_json(false, build_refusal_json(&denial.0)),
        Err(error) => json!({ "ok": false, "error": "sentinel_failed", "message": format_error_chain(error) }),
    }
}

/// A tool's definition, as it is listed to the client, and the function that handles its calls.
struct McpTool {
    definition: model::Tool,
    handler: Arc<McpToolHandler>,
}

impl McpTool {
    /// Creates the tool `sentinel_<name>`, annotated as read-only. Its input schema is derived from `A`.
    fn new_read_only<A: JsonSchema + DeserializeOwned + 'static>(
        name: &str,
        description: &'static str,
        handler: fn(&dyn McpBackend, A) -> McpToolResult,
    ) -> Self {
        let generator = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator();
        let mut schema = generator.into_root_schema_for::<A>().as_object().cloned().unwrap_or_default();
        schema.retain(|key, _| !matches!(key.as_str(), "$schema" | "title" | "description"));
        schema.entry("properties").or_insert(Map::new().into());
        let definition = model::Tool::new(format!("sentinel_{name}"), description, schema);
        let handler = move |backend: &dyn McpBackend, arguments| {
            let params =
                serde_path_to_error::deserialize(arguments).map_err(|error| format!("Bad arguments: {error}"))?;
            handler(backend, params)
        };
        Self {
            definition: definition.annotate(ToolAnnotations::new().read_only(true).open_world(false)),
            handler: Arc::new(handler),
        }
    }

    /// Annotates the tool as one that appends to the project log.
    fn with_write_hint(self) -> Self {
        Self {
            definition: self
                .definition
                .annotate(ToolAnnotations::new().read_only(false).destructive(false).open_world(false)),
            ..self
        }
    }

    /// Annotates the tool as one that runs a command, which may do anything that the guards allow.
    fn with_destructive_hint(self) -> Self {
        Self { definition: self.definition.annotate(ToolAnnotations::new().read_only(false)), ..self }
    }
}

/// A guard did not allow what the tool was about to do.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.message)]
struct GuardDeniedError(GuardVerdict);

#[derive(serde::Deserialize, JsonSchema)]
struct EmptyParams {}

/// Fails with [`GuardDeniedError`] unless the guards allow `intent` in `directory`.
fn ensure_allowed(backend: &dyn McpBackend, intent: &GuardIntent, directory: &Path) -> McpToolResult<()> {
    let verdict = backend.check_intent(intent, directory)?;
    if verdict.decision == PolicyDecision::Allow { Ok(()) } else { Err(GuardDeniedError(verdict).into()) }
}

/// Fails unless the guards allow `command` in the project root, where checks run.
fn ensure_command_allowed(backend: &dyn McpBackend, command: &str) -> McpToolResult<()> {
    ensure_allowed(backend, &GuardIntent::Command(command.into()), &backend.open_project()?.root)
}

/// Returns the base of relative paths: the current directory if it is inside the project, and otherwise the project
/// root.
fn get_working_directory(backend: &dyn McpBackend) -> McpToolResult<PathBuf> {
    let root = backend.open_project()?.root;
    let current_directory = std::env::current_dir()?;
    Ok(if current_directory.starts_with(&root) { current_directory } else { root })
}

/// Resolves `path`, which defaults to the working directory. Fails unless an agent may read it.
fn resolve_readable_path(backend: &dyn McpBackend, path: Option<PathBuf>) -> McpToolResult<PathBuf> {
    let directory = get_working_directory(backend)?;
    let path = path.unwrap_or_else(|| ".".into());
    ensure_allowed(backend, &GuardIntent::File { path: path.clone(), operation: FileAccessMode::Read }, &directory)?;
    Ok(directory.join(path))
}

fn resolve_timeout(seconds: Option<std::num::NonZeroU32>) -> Duration {
    seconds.map_or(DEFAULT_TIMEOUT, |seconds| Duration::from_secs(seconds.get().into()))
}

/// Returns the fields of `value`, which must serialize as an object, preceded by `ok`.
fn build_result_json(ok: bool, value: impl Serialize) -> Value {
    let mut fields = Map::from_iter([("ok".to_owned(), ok.into())]);
    if let Value::Object(value_fields) = json!(value) {
        fields.extend(value_fields);
    }
    fields.into()
}

/// Formats the check run `entry` as the CLI's JSON output does.
fn build_check_report(entry: ProjectLogEntry<CheckRun>) -> Value {
    let failure_reason = entry.record.failure_reason();
    let mut report = build_result_json(failure_reason.is_none(), entry);
    report["passed"] = failure_reason.is_none().into();
    // `flaw` holds the reason that the check failed, or null if it passed.
    report["flaw"] = json!(failure_reason);
    report
}

/// Returns `value`, or an error saying that the action needs the argument `name`.
fn require_argument<T>(value: Option<T>, name: &str) -> McpToolResult<T> {
    value.ok_or_else(|| format!("This action needs `{name}`.").into())
}
