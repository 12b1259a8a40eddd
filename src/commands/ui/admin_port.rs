//! Starts the admin server, for `sentinel proxy` and `sentinel ui`.

use std::{
    net::{Ipv4Addr, SocketAddr},
    str::FromStr,
    sync::Arc,
};

use anyhow::{Context as _, Result};
use sentinel_admin::{AdminHostName, AdminState};
use sentinel_project::Project;
use sentinel_proxy::server::{ProxyServer, bind_listener};

use crate::cli::context::CommandContext;

const DEFAULT_PORT: u16 = 4317;

#[derive(clap::Args)]
pub(crate) struct AdminPortArgs {
    /// Where to serve the dashboard, /metrics, /healthz and /readyz [default: 127.0.0.1:4317, or else a free port]
    #[arg(long, env = "SENTINEL_ADMIN", value_name = "IP:PORT|off")]
    admin: Option<AdminAddress>,
    #[command(flatten)]
    admin_hosts: AdminHostArgs,
}

#[derive(clap::Args)]
pub(crate) struct AdminHostArgs {
    /// A name under which the admin port is reached, besides localhost and any address; may be repeated
    #[arg(long, env = "SENTINEL_ADMIN_HOSTS", value_name = "HOST[:PORT]", value_delimiter = ',')]
    admin_host: Vec<AdminHostName>,
}

/// The value of `--admin`.
#[derive(Clone, Copy)]
enum AdminAddress {
    Off,
    Listen(SocketAddr),
}

impl FromStr for AdminAddress {
    type Err = std::net::AddrParseError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "off" { Ok(Self::Off) } else { text.parse().map(Self::Listen) }
    }
}

impl AdminPortArgs {
    /// Starts the admin server for `proxy` on the current runtime. Returns its address, or `None` if it is off.
    pub(crate) fn start_server(
        &self,
        context: &CommandContext,
        proxy: &Arc<ProxyServer>,
    ) -> Result<Option<SocketAddr>> {
        let explicit_address = match self.admin {
            Some(AdminAddress::Off) => return Ok(None),
            Some(AdminAddress::Listen(address)) => Some(address),
            None => None,
        };
        let state = Arc::new(self.admin_hosts.build_state(context, Some(proxy.clone())));
        start_admin_server(state, explicit_address, "--admin").map(Some)
    }
}

impl AdminHostArgs {
    /// Builds the server's state. The project is optional, so that a proxy starts even without a working directory.
    pub(super) fn build_state(&self, context: &CommandContext, proxy: Option<Arc<ProxyServer>>) -> AdminState {
        let project = Project::find(context.project.as_deref()).ok();
        AdminState::new(context.home.clone(), context.policy.clone(), project, proxy, self.admin_host.clone())
    }
}

/// Serves `state` on `explicit_address`, and returns the bound address. `flag` is the option that an error refers to.
///
/// Without an explicit address it uses the default port, or any free port if another proxy has that one.
pub(super) fn start_admin_server(
    state: Arc<AdminState>,
    explicit_address: Option<SocketAddr>,
    flag: &str,
) -> Result<SocketAddr> {
    let address = explicit_address.unwrap_or((Ipv4Addr::LOCALHOST, DEFAULT_PORT).into());
    let listener = match bind_listener(address) {
        Err(_) if explicit_address.is_none() => bind_listener((Ipv4Addr::LOCALHOST, 0).into()),
        result => result,
    };
    let listener = listener.with_context(|| format!("cannot listen on {address} (see {flag})"))?;
    let bound_address = listener.local_addr()?;
    tokio::spawn(
        sentinel_admin::serve_admin(state, listener).context("cannot mark the admin port as closed to agents")?,
    );
    Ok(bound_address)
}
