//! `sentinel env`: prints the environment variables that direct an agent to the proxy.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use sentinel_core::policy::AgentName;
use sentinel_net::ca::CertificateAuthority;
use sentinel_run::{
    control::{ControlRequest, RunMembership},
    environment::{EnvironmentVariables, ProxyEnvironment},
    setup::{find_listed_agent, prepare_environment},
};
use sentinel_util::shell::quote_shell_word;
use serde_json::{Value, json};

use crate::cli::{args::DEFAULT_LISTEN_ADDRESS, context::CommandContext, output::print_stderr};

/// Explains what environment variables alone cannot enforce.
pub(crate) const LIMITATIONS_NOTE: &str = "Variables are only a request: a program can ignore them, and an agent that runs as your user can\n\
                          read and change sentinel's files. `sentinel run` prevents both. Requests to the names in\n\
                          NO_PROXY are not seen: to meter a seller on localhost, list it in network.allow_private.";

#[derive(clap::Args)]
pub(crate) struct EnvArgs {
    /// The address that the proxy listens on
    #[arg(
        long,
        env = "SENTINEL_LISTEN",
        hide_env_values = true,
        default_value = DEFAULT_LISTEN_ADDRESS,
        value_name = "IP:PORT"
    )]
    listen: SocketAddr,
    /// The agent to authenticate as, when the policy lists agents
    #[arg(long, value_name = "NAME")]
    agent: Option<AgentName>,
    /// The syntax to print
    #[arg(long, value_enum, default_value = "sh")]
    shell: Shell,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Shell {
    /// Also bash and zsh
    Sh,
    Fish,
}

pub(crate) fn run(context: &CommandContext, args: EnvArgs) -> Result<()> {
    let environment = match &context.parent_run {
        Some(parent_run) => {
            parent_run.connect_blocking()?.send_request::<RunMembership>(ControlRequest::JoinRun)?.environment
        }
        None => build_agent_environment(context, &args)?,
    };
    let variables = environment.build_variables();
    context.print_report(&variables_to_json(&variables), |_| args.shell.format_exports(&variables))
}

fn build_agent_environment(context: &CommandContext, args: &EnvArgs) -> Result<ProxyEnvironment> {
    let config = context.policy.load_config()?;
    let agent_policy = find_listed_agent(&config.policy, args.agent.as_ref())?;
    ensure!(agent_policy.is_some() || args.agent.is_none(), "the policy lists no agents, so --agent cannot be used");
    context.home.initialize()?;
    let environment =
        prepare_environment(&context.home, &CertificateAuthority::open(&context.home)?, &config, args.listen)?;
    // The note goes to standard error, because standard output is passed to `eval`.
    print_stderr(&format_shell_comment(LIMITATIONS_NOTE));
    let token = agent_policy.and_then(|agent| agent.token.as_ref()).map(|token| token.expose().to_owned());
    Ok(ProxyEnvironment { agent: args.agent.clone().unwrap_or_default(), token, ..environment })
}

pub(crate) fn variables_to_json(variables: &EnvironmentVariables) -> Value {
    variables.iter().map(|(name, value)| (*name, json!(value))).collect()
}

pub(crate) fn format_shell_comment(text: &str) -> String {
    text.lines().map(|line| format!("# {line}")).collect::<Vec<_>>().join("\n")
}

impl Shell {
    pub(crate) fn format_exports(self, variables: &EnvironmentVariables) -> String {
        let format_export = |(name, value): &(&str, String)| match self {
            Self::Sh => format!("export {name}={}", quote_shell_word(value)),
            Self::Fish => format!("set -gx {name} '{}';", value.replace('\\', r"\\").replace('\'', r"\'")),
        };
        variables.iter().map(format_export).collect::<Vec<_>>().join("\n")
    }
}
