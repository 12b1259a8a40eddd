//! `sentinel health`: checks that a proxy is running, or ready to accept payments.

use anyhow::{Context as _, Result};
use sentinel_net::health_check::{HealthProbe, check_health};
use serde_json::json;

use crate::cli::{context::CommandContext, runtime::block_on};

#[derive(clap::Args)]
pub(crate) struct HealthArgs {
    /// The proxy's admin port
    #[arg(
        long,
        env = "SENTINEL_ADMIN",
        hide_env_values = true,
        default_value = "127.0.0.1:4317",
        value_name = "IP:PORT"
    )]
    admin: String,
    /// Check that it can accept payments, and not only that it is running
    #[arg(long)]
    ready: bool,
}

pub(crate) fn run(context: &CommandContext, args: HealthArgs) -> Result<()> {
    // The address is not parsed by clap, because clap would exit with 2, which Docker reserves in health checks.
    let address = args
        .admin
        .parse()
        .ok()
        .context("the health check needs the admin port, as IP:PORT in --admin or SENTINEL_ADMIN")?;
    let probe = if args.ready { HealthProbe::Readiness } else { HealthProbe::Liveness };
    let address = block_on(check_health(address, probe))?;
    let state = probe.state_name();
    context
        .print_report(&json!({ "admin": address, "state": state }), |_| format!("The proxy at {address} is {state}."))
}
