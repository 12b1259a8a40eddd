//! `sentinel mcp proxy`: relays stdio MCP servers, with metering and guard checks.

use std::{
    env, io,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use sentinel_agent::runner::AgentLaunchConfig;
use sentinel_core::{
    host::HostPort,
    policy::{
        AgentName,
        mcp::{McpPolicy, McpUpstreamConfig},
    },
    refusal::PolicyDecision,
};
use sentinel_ledger::Principal;
use sentinel_mcp::{
    config,
    launch::{
        ServerLauncher,
        exec::is_relayed_server,
        resolve_working_directory,
        settings::{build_command_upstream, validate_relay_settings},
    },
    relay,
    relay::{PaymentBackend, RelayConfig},
};
use sentinel_proxy::{gate::stdio::StdioServerHost, runtime::run_with_proxy, server::ProxyServer};
use sentinel_run::setup::find_listed_agent;
use sentinel_util::text::escape_unprintable;
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;

use super::backend::{CliBackend, load_mcp_settings};
use crate::cli::{
    context::CommandContext,
    input::read_file,
    logging::start_logging,
    output::{format_table, print_stderr},
    runtime::{ShutdownSignals, block_on},
};

#[derive(clap::Args)]
#[command(after_help = "With neither --config nor a command, the servers are the policy's [[mcp.upstreams]].")]
pub(crate) struct McpProxyArgs {
    /// JSON that lists servers under `mcpServers`, `upstreams` or `mcpProxy`
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Start nothing, and show the host that each server's payments are attributed to
    #[arg(long)]
    list: bool,
    /// The agent whose budget and name apply
    #[arg(long, value_name = "NAME")]
    agent: Option<AgentName>,
    /// Let the servers reach this port of the host's loopback
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    allow_local: Vec<u16>,
    /// Relay raw TCP, such as a database's, to this endpoint, with no payment control
    #[arg(long, value_name = "HOST:PORT")]
    allow_tcp: Vec<HostPort>,
    /// Do not sandbox the servers, such as one that runs in a container; they can then bypass the proxy
    #[arg(long)]
    no_isolate: bool,
    /// A server's program and its arguments
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

pub(super) fn run(context: &CommandContext, args: McpProxyArgs) -> Result<()> {
    ensure!(!is_relayed_server(), "this proxy was started by another MCP proxy; remove it from that proxy's servers");
    let settings = load_relay_settings(context, &args)?;
    let base_directory = env::current_dir()?;
    if args.list {
        return print_servers(context, &settings.upstreams, &base_directory);
    }

    let _log_guard = start_logging(Level::INFO, context.json, io::stderr());
    if !context.is_inside_run() {
        find_listed_agent(&context.policy.load_policy()?, args.agent.as_ref())?;
    }
    let launch_config = AgentLaunchConfig {
        agent_name: args.agent.clone(),
        allow_local: args.allow_local,
        allow_tcp: args.allow_tcp,
        no_isolate: args.no_isolate,
        ..context.build_launch_config()
    };
    let launcher = ServerLauncher::prepare(launch_config, &base_directory)?;
    let server_configs = launcher.build_server_configs(&settings, &context.open_project()?.root)?;
    let build_relay_config = |payment_backend| RelayConfig {
        server_configs,
        min_default_action: settings.default_action,
        settings,
        backend: CliBackend::new_shared(context),
        payment_backend,
    };

    if let Some(parent_run) = &context.parent_run {
        return block_on(relay_until_signal(build_relay_config(PaymentBackend::Remote(parent_run.clone()))));
    }
    let proxy = ProxyServer::open(&context.home, context.policy.clone())?;
    let principal = Principal { agent: args.agent.unwrap_or_default(), runs: Vec::new() };
    run_with_proxy(&proxy, relay_until_signal(build_relay_config(PaymentBackend::Local(proxy.clone(), principal))))
}

/// Returns the policy's `[mcp]` table, with its servers replaced by any that `args` names.
///
/// `default_action` holds only the value from `--config`, since the relay reads the policy's value for each call.
fn load_relay_settings(context: &CommandContext, args: &McpProxyArgs) -> Result<McpPolicy> {
    let (mut settings, _) = load_mcp_settings(context)?;
    settings.default_action = PolicyDecision::Allow;
    if args.config.is_some() || !args.command.is_empty() {
        settings.upstreams.clear();
    }
    if let Some(path) = &args.config {
        let warnings = config::apply_config(&read_file(path)?, &mut settings)
            .map_err(|error| anyhow!("{}: {error}", path.display()))?;
        for warning in warnings {
            print_stderr(&escape_unprintable(&format!("sentinel: {}: {warning}.", path.display())));
        }
    }
    if let [program, arguments @ ..] = args.command.as_slice() {
        settings.upstreams.push(build_command_upstream(program, arguments));
    }
    validate_relay_settings(&settings)?;
    Ok(settings)
}

fn print_servers(context: &CommandContext, upstreams: &[McpUpstreamConfig], base_directory: &Path) -> Result<()> {
    let mut servers = Vec::new();
    let mut rows = Vec::new();
    for upstream in upstreams {
        let host = StdioServerHost::from_upstream(upstream, &resolve_working_directory(upstream, base_directory));
        servers.push(json!({ "id": upstream.id, "host": host, "command": upstream.command }));
        rows.push(vec![upstream.id.to_string(), host.host().to_string(), upstream.command.clone()]);
    }
    context.print_report(&servers, |_| format_table(&["ID", "HOST", "COMMAND"], rows))
}

async fn relay_until_signal(config: RelayConfig) -> Result<()> {
    let mut shutdown_signals = ShutdownSignals::register()?;
    let mut hangup = signal(SignalKind::hangup())?;
    let shutdown = async {
        tokio::select! {
            () = shutdown_signals.wait() => {}
            _ = hangup.recv() => {}
        }
    };
    relay::run_relay(config, tokio::io::stdin(), tokio::io::stdout(), shutdown).await.context("cannot start a server")
}
