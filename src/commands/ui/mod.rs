//! `sentinel ui`: serves the dashboard.

pub(super) mod admin_port;

use std::{
    env, io,
    io::IsTerminal,
    net::{Ipv4Addr, SocketAddr},
    process::Stdio,
    sync::Arc,
};

use anyhow::Result;
use sentinel_admin::AdminState;
use sentinel_config::home::HomeDirectory;
use sentinel_proxy::runtime::run_with_proxy;
use sentinel_util::text::escape_unprintable;
use serde_json::json;
use tracing::Level;

use self::admin_port::{AdminHostArgs, start_admin_server};
use crate::{
    cli::{
        context::CommandContext,
        logging::start_logging,
        output::{escape_path, print_line, print_stderr},
        runtime::ShutdownSignals,
    },
    demo::dashboard::DashboardDemo,
};

#[derive(clap::Args)]
pub(crate) struct UiArgs {
    /// The address on which to serve the dashboard [default: 127.0.0.1:4317, or else a free port]
    #[arg(long, value_name = "IP:PORT")]
    listen: Option<SocketAddr>,
    /// Open it in the browser that BROWSER names, or else the desktop's
    #[arg(long)]
    open: bool,
    /// Show a month of sample spend and some live traffic, in a temporary home
    #[arg(long)]
    demo: bool,
    #[command(flatten)]
    admin_hosts: AdminHostArgs,
}

pub(crate) fn run(context: &CommandContext, args: UiArgs) -> Result<()> {
    if args.demo {
        return run_demo(context, &args);
    }
    let _log_guard = start_logging(Level::INFO, context.json, io::stderr());
    context.open_project()?;
    context.home.initialize()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(serve_dashboard(context, &args, args.admin_hosts.build_state(context, None)))
}

fn run_demo(context: &CommandContext, args: &UiArgs) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let home = HomeDirectory::locate(Some(directory.path().join("home")))?;
    let project_root = directory.path().join("storefront");
    let demo = DashboardDemo::set_up(&home, &project_root)?;
    let policy = home.resolve_policy_file(None);
    let demo_context =
        CommandContext { home, policy, project: Some(project_root), json: context.json, parent_run: None };

    let proxy = demo.proxy.clone();
    run_with_proxy(&proxy, async {
        demo.start().await?;
        let mut state = args.admin_hosts.build_state(&demo_context, Some(proxy.clone()));
        state.is_demo = true;
        serve_dashboard(&demo_context, args, state).await
    })
}

async fn serve_dashboard(context: &CommandContext, args: &UiArgs, state: AdminState) -> Result<()> {
    let mut signals = ShutdownSignals::register()?;
    let state = Arc::new(state);
    let address = start_admin_server(state.clone(), args.listen, "--listen")?;
    let local_address =
        if address.ip().is_unspecified() { (Ipv4Addr::LOCALHOST, address.port()).into() } else { address };
    // A login link can approve payments, so it requires a terminal, as `sentinel approve` does.
    let includes_login = args.demo || (io::stdin().is_terminal() && io::stdout().is_terminal());
    let create_link = || {
        let fragment = if includes_login { format!("#ticket={}", state.issue_login_token()) } else { String::new() };
        format!("http://{local_address}/{fragment}")
    };

    let url = create_link();
    let token_path = context.home.admin_token_path();
    print_line(&if context.json {
        json!({ "listen": address, "url": url, "token_file": token_path.to_string_lossy() }).to_string()
    } else {
        let prefix =
            if includes_login { "That link signs in once, within ten minutes. After that, sign" } else { "Sign" };
        format!(
            "The dashboard is at {url}\n{prefix} in with the token in {}\nCtrl-C stops it.",
            escape_path(&token_path)
        )
    })?;
    if args.open {
        tokio::spawn(open_browser(create_link()));
    }
    signals.wait().await;
    Ok(())
}

async fn open_browser(url: String) {
    let default_opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let program = env::var("BROWSER").ok().filter(|name| !name.is_empty()).unwrap_or_else(|| default_opener.into());
    // The browser gets its own process group, so that Ctrl-C here does not close it.
    let mut command = tokio::process::Command::new(&program);
    command.arg(url).process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    let failure = match command.status().await {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    print_stderr(&format!(
        "warning: {} did not open a browser ({failure}); open the link yourself",
        escape_unprintable(&program)
    ));
}
