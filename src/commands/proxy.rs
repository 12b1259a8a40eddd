//! `sentinel proxy`: runs the proxy until it receives SIGTERM or SIGINT.

use std::{io, net::SocketAddr, sync::Arc};

use anyhow::{Context as _, Result, anyhow};
use clap::builder::BoolishValueParser;
use sentinel_config::{admin_token::install_token_from_environment, home::HomeDirectory};
use sentinel_core::policy::{EnforcementMode, Policy, PolicyDuration};
use sentinel_proxy::{
    runtime::run_with_proxy,
    server::{ClientAccessPolicy, ClientNetwork, ListenerConfig, ProxyServer, bind_listener},
};
use sentinel_run::{environment::ProxyEnvironment, setup::prepare_environment};
use sentinel_util::shell::quote_shell_word;
use serde_json::json;

use super::{
    env::{LIMITATIONS_NOTE, Shell, format_shell_comment, variables_to_json},
    ui::admin_port::AdminPortArgs,
};
use crate::cli::{
    args::DEFAULT_LISTEN_ADDRESS,
    context::CommandContext,
    logging::start_logging,
    output::{escape_path, print_line},
    runtime::ShutdownSignals,
};

#[derive(clap::Args)]
#[command(after_help = "SENTINEL__TABLE__KEY sets any key of the policy, as in SENTINEL__PAYMENTS__MAX_DAILY=2.\n\
                        SENTINEL_SET_ADMIN_TOKEN, or SENTINEL_SET_ADMIN_TOKEN_FILE, gives a new home its admin token.")]
pub(crate) struct ProxyArgs {
    /// The address on which to listen for agents; port 0 selects a free port
    #[arg(
        long,
        env = "SENTINEL_LISTEN",
        hide_env_values = true,
        default_value = DEFAULT_LISTEN_ADDRESS,
        value_name = "IP:PORT"
    )]
    listen: SocketAddr,
    /// Accept connections only from these networks; beyond loopback, this or agent tokens are required
    #[arg(long, env = "SENTINEL_ALLOW_CLIENTS", hide_env_values = true, value_delimiter = ',', value_name = "CIDR")]
    allow_clients: Vec<ClientNetwork>,
    #[command(flatten)]
    admin: AdminPortArgs,
    /// How long requests in flight may take to finish after SIGTERM or Ctrl-C
    #[arg(long, env = "SENTINEL_DRAIN", hide_env_values = true, default_value = "25s", value_name = "TIME")]
    drain: PolicyDuration,
    /// The minimum log level: info (every decision), warn or error
    #[arg(long, env = "SENTINEL_LOG_LEVEL", hide_env_values = true, default_value = "info", value_name = "LEVEL")]
    log_level: tracing::Level,
    /// Log JSON, as --json does
    #[arg(long, env = "SENTINEL_LOG_JSON", hide_env_values = true, value_parser = BoolishValueParser::new())]
    log_json: bool,
}

pub(crate) fn run(context: &CommandContext, args: ProxyArgs) -> Result<()> {
    let _log_guard = start_logging(args.log_level, context.json || args.log_json, io::stderr());
    install_token_from_environment(&context.home)?;
    let proxy = ProxyServer::open(&context.home, context.policy.clone())?;
    run_with_proxy(&proxy, serve_until_signal(context, &args, &proxy))
}

async fn serve_until_signal(context: &CommandContext, args: &ProxyArgs, proxy: &Arc<ProxyServer>) -> Result<()> {
    let config = Arc::clone(&proxy.admission.policy.current());
    let client_access = ClientAccessPolicy::for_listener(args.listen, args.allow_clients.clone(), &config.policy)
        .map_err(|error| {
            let path = context.policy.path.display();
            anyhow!("{error}; list an agent with a token in {path}, or name the clients' networks with --allow-clients")
        })?;
    let mut signals = ShutdownSignals::register()?;

    let listener =
        bind_listener(args.listen).with_context(|| format!("cannot listen on {} (see --listen)", args.listen))?;
    // The files must exist before the health check can pass, because an agent's container then starts and reads them.
    let environment = prepare_environment(&context.home, &proxy.ca.current(), &config, listener.local_addr()?)?;
    let admin_address = args.admin.start_server(context, proxy)?;
    // The proxy must keep serving agents even if standard output cannot be written.
    let _ = print_line(&format_banner(context, args, &config.policy, environment, admin_address));
    tokio::spawn(proxy.clone().serve(listener, ListenerConfig { client_access, ..ListenerConfig::default() }));

    signals.wait().await;
    tracing::info!(event = "draining", "Stopping. Requests in flight have {} to finish.", args.drain);
    tokio::select! {
        () = proxy.drain() => {}
        () = tokio::time::sleep(args.drain.duration()) => {
            tracing::warn!(event = "cut_off", "Aborted the requests that were still in flight.");
        }
        () = signals.wait() => {}
    }
    Ok(())
}

fn format_budget(policy: &Policy) -> String {
    let payments = &policy.payments;
    match policy.mode {
        EnforcementMode::Monitor => "Monitor mode: payments are recorded, and no budget is enforced.".into(),
        EnforcementMode::Enforce => format!(
            "Budget: {} USD a day, {} USD a payment, {} USD a day for unknown hosts.",
            payments.max_daily, payments.max_per_request, payments.unknown.max_daily
        ),
    }
}

/// Formats the startup message: a JSON object, or a shell script that sets the proxy variables.
fn format_banner(
    context: &CommandContext,
    args: &ProxyArgs,
    policy: &Policy,
    mut environment: ProxyEnvironment,
    admin: Option<SocketAddr>,
) -> String {
    let listen = environment.proxy_address;
    let home = context.home.path();
    if !policy.agents.is_empty() {
        environment.agent = "NAME".parse().expect("the placeholder is a valid name");
        environment.token = Some("TOKEN".into());
    }
    let variables = environment.build_variables();
    if context.json || args.log_json {
        let variables = variables_to_json(&variables);
        let ca = context.home.ca_certificate_path();
        let report = json!({
            "listen": listen,
            "admin": admin,
            "home": home,
            "ca": ca,
            "env": variables,
            "note": LIMITATIONS_NOTE,
        });
        return report.to_string();
    }
    let budget = format_budget(policy);
    let agent_flag = if environment.token.is_some() { " --agent NAME" } else { "" };
    let listen_flag =
        if listen.to_string() == DEFAULT_LISTEN_ADDRESS { String::new() } else { format!(" --listen {listen}") };
    // The hint must name a non-default home, because each home has its own CA.
    let is_default_home = HomeDirectory::locate(None).is_ok_and(|default_home| default_home.path() == home);
    let home = escape_path(home);
    let home_flag = if is_default_home { String::new() } else { format!(" --home {}", quote_shell_word(&home)) };
    let dashboard = admin.map(|admin| format!("The dashboard is at http://{admin}/\n")).unwrap_or_default();
    let introduction = format!(
        "sentinel is listening on {listen}, with its files in {home}\n{budget}\n{dashboard}\
         Set these in the agent's shell, or run in it: eval \"$(sentinel env{home_flag}{listen_flag}{agent_flag})\""
    );
    format!(
        "{}\n{}\n{}",
        format_shell_comment(&introduction),
        Shell::Sh.format_exports(&variables),
        format_shell_comment(LIMITATIONS_NOTE)
    )
}
