//! Runs a command with a proxy of its own, which records spend in the home's shared ledger.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use sentinel_config::{PolicyFile, home::HomeDirectory};
use sentinel_core::{host::HostPort, policy::Policy};
use sentinel_ledger::{Durability, JobLabel, RunContext};
use sentinel_net::transport::BoxError;
use sentinel_proxy::{
    gate::runs::RunRegistry,
    reports::spend,
    runtime::run_with_proxy,
    server::{IngressMode, ListenerConfig, ProxyServer, RunAccess},
};
use sentinel_sandbox::{SandboxConfig, SandboxListenerKind};

use super::{
    RunError, RunOptions, RunOutcome, build_child_environment, sandbox::build_sandbox_config, spawn_unsandboxed,
};
use crate::{
    control::server::ControlServer,
    environment::{LOOPBACK_HOSTS, ProxyEnvironment, wrappers, wrappers::RuntimeWrappers},
    setup::{find_listed_agent, prepare_environment},
};

/// How long in-flight requests may continue after the command exits. It is short because no client remains.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(500);

type Listeners = Vec<(SandboxListenerKind, TcpListener)>;

/// The operations that a top-level run delegates to its caller, because they involve the project or the terminal.
pub trait RunHooks {
    /// Returns the root of the project under which spend is recorded, if there is one.
    fn find_project_root(&self) -> Option<PathBuf>;

    /// Lists the existing paths that the `filesystem.deny` patterns of `policy` match.
    fn find_denied_paths(&self, policy: &Policy) -> Result<Vec<PathBuf>, BoxError>;

    /// Warns the user that the command is about to start without a sandbox.
    fn warn_unsandboxed(&self);
}

/// Starts a proxy for `home` and `policy_file`, runs the command in `options` through it, and waits for it to exit.
pub fn run_top_level(
    home: &HomeDirectory,
    policy_file: &PolicyFile,
    options: &RunOptions,
    hooks: &impl RunHooks,
) -> Result<RunOutcome, RunError> {
    let proxy = ProxyServer::open(home, policy_file.clone())?;
    run_with_proxy(&proxy, supervise_command(&proxy, home, &policy_file.path, options, hooks))
}

async fn supervise_command(
    proxy: &Arc<ProxyServer>,
    home: &HomeDirectory,
    policy_path: &Path,
    options: &RunOptions,
    hooks: &impl RunHooks,
) -> Result<RunOutcome, RunError> {
    let config = proxy.admission.policy.load_latest().await;
    find_listed_agent(&config.policy, options.agent.as_ref())?;
    let agent = options.agent.clone().unwrap_or_default();
    let (runs, run_token) = RunRegistry::start(agent.clone(), build_run_context(options, hooks), options.is_sandboxed);

    let mut environment =
        prepare_environment(home, &proxy.ca.current(), &config, sentinel_sandbox::PROXY_ADDRESS.into())?;
    environment.agent = agent;
    environment.token = Some(run_token.secret.expose().to_owned());
    let mut listeners = Listeners::new();
    if options.is_sandboxed {
        environment.no_proxy = LOOPBACK_HOSTS.into();
        environment.control_address = Some(sentinel_sandbox::CONTROL_ADDRESS.into());
    } else {
        hooks.warn_unsandboxed();
        listeners = bind_loopback_listeners(&mut environment, options)?;
    }

    let variables = environment.build_variables();
    wrappers::remove_stale_directories(&environment.public_directory);
    let wrappers =
        RuntimeWrappers::create(&environment.public_directory, &variables).map_err(RunError::WriteWrappers)?;
    let child_environment = build_child_environment(&variables, &config.secret_variables, &wrappers);
    let mut child = if options.is_sandboxed {
        proxy.admission.policy.restrict_to_protected_paths(home.path());
        let sandbox_config = build_sandbox_config(home, policy_path, &config, options, hooks)?;
        let process = sentinel_sandbox::spawn_sandboxed(SandboxConfig { env: child_environment, ..sandbox_config })?;
        listeners = process.listeners;
        process.child
    } else {
        spawn_unsandboxed(&options.argv, child_environment)?
    };
    let wait_task = tokio::task::spawn_blocking(move || sentinel_sandbox::wait_forwarding_signals(&mut child));

    let control_server = Arc::new(ControlServer { proxy: proxy.clone(), runs, environment });
    serve_listeners(listeners, &control_server, options)?;
    let status = wait_task.await.map_err(io::Error::from)??;

    let _ = tokio::time::timeout(DRAIN_TIMEOUT, proxy.drain()).await;
    let spend = proxy
        .admission
        .ledger
        .write(Durability::Unsynced, move |transaction| {
            spend::summarize_run(transaction, run_token.run(), Timestamp::now())
        })
        .await;
    Ok(RunOutcome { status, spend: spend.ok() })
}

fn build_run_context(options: &RunOptions, hooks: &impl RunHooks) -> RunContext {
    let program = options.program_name.as_ref().unwrap_or(&options.argv[0]);
    let mut run = RunContext::new(options.budget);
    run.model_budget = options.model_budget;
    run.job = Some(JobLabel::new(&hooks.find_project_root().unwrap_or_default(), program));
    if let Some(run_id) = &options.run_id {
        run.id = run_id.clone();
    }
    run
}

/// Binds the proxy and control listeners of an unsandboxed run, and stores their addresses in `environment`.
fn bind_loopback_listeners(environment: &mut ProxyEnvironment, options: &RunOptions) -> io::Result<Listeners> {
    let proxy_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let control_listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    environment.proxy_address = proxy_listener.local_addr()?;
    environment.control_address = Some(control_listener.local_addr()?);
    // HTTP requests to an allowed local port are metered only if they are sent to the proxy.
    if !options.allowed_local_ports.is_empty() {
        environment.no_proxy.clear();
    }
    Ok(vec![(SandboxListenerKind::Proxy, proxy_listener), (SandboxListenerKind::Control, control_listener)])
}

/// Spawns a task for each of `listeners`, which serves either the control protocol or the proxy.
fn serve_listeners(
    listeners: Listeners,
    control_server: &Arc<ControlServer>,
    options: &RunOptions,
) -> Result<(), RunError> {
    let run_access = Arc::new(RunAccess {
        runs: control_server.runs.clone(),
        local_ports: options.allowed_local_ports.clone(),
        raw_endpoints: options.allowed_tcp_endpoints.clone(),
    });
    for (kind, listener) in listeners {
        listener.set_nonblocking(true)?;
        let listener = tokio::net::TcpListener::from_std(listener)?;
        let ingress_mode = match kind {
            SandboxListenerKind::Control => {
                tokio::spawn(control_server.clone().serve(listener));
                continue;
            }
            SandboxListenerKind::Proxy => IngressMode::Proxy,
            SandboxListenerKind::Capture { port } => IngressMode::Transparent { port },
            SandboxListenerKind::Local { port } => IngressMode::LocalPort { port },
            SandboxListenerKind::Tcp { host, port } => IngressMode::RawTcp(HostPort { host: host.parse()?, port }),
        };
        let listener_config =
            ListenerConfig { ingress_mode, run_access: Some(run_access.clone()), ..ListenerConfig::default() };
        tokio::spawn(control_server.proxy.clone().serve(listener, listener_config));
    }
    Ok(())
}
