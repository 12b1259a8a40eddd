//! `sentinel mcp`: serves sentinel's MCP tools, or relays other MCP servers.

mod backend;
mod proxy;

use anyhow::{Result, anyhow};
use sentinel_mcp::{launch::exec::exec_server, tools};

use self::backend::CliBackend;
use crate::cli::{context::CommandContext, runtime::block_on};

#[derive(clap::Args)]
pub(crate) struct McpArgs {
    #[command(subcommand)]
    command: Option<McpCommand>,
}

#[derive(clap::Subcommand)]
enum McpCommand {
    /// Relay stdio MCP servers, metering their payments and checking their commands, files and hosts
    Proxy(proxy::McpProxyArgs),
    // Internal: `mcp proxy` runs this in the sandbox, to set a server's variables and execute it.
    #[command(hide = true)]
    Launch,
}

pub(crate) fn run(context: &CommandContext, args: McpArgs) -> Result<()> {
    match args.command {
        Some(McpCommand::Proxy(args)) => proxy::run(context, args),
        Some(McpCommand::Launch) => match exec_server()? {},
        None => block_on(async {
            tools::serve_tools(CliBackend::new_shared(context)).await.map_err(|error| anyhow!(error))
        }),
    }
}
