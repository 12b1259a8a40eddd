//! `sentinel routescore`: queries and edits the catalog of paid services.

mod bazaar;
mod edit;
mod explain;
mod list;
mod route;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use sentinel_core::{
    catalog::{CatalogSource, ServiceCategory, ServiceFilter},
    host::Host,
    money::Usd,
};

use crate::cli::context::CommandContext;

#[derive(clap::Args)]
pub(crate) struct RoutescoreArgs {
    #[command(subcommand)]
    command: RoutescoreCommand,
}

#[derive(clap::Subcommand)]
enum RoutescoreCommand {
    /// List the service categories and their aliases
    Categories,
    /// List the catalog, best first, and the hosts that were paid but are not in it
    List {
        #[command(flatten)]
        filter: ServiceFilterArgs,
        /// The maximum number of services
        #[arg(long, default_value_t = 50, value_name = "N")]
        limit: u32,
    },
    /// List the best service of each host, ranked by policy decision, then score, then price
    Recommend {
        #[command(flatten)]
        filter: ServiceFilterArgs,
        /// The maximum number of services
        #[arg(long, default_value_t = 5, value_name = "N")]
        limit: u32,
    },
    /// Choose a service and up to three fallbacks on other hosts; nothing is called or paid
    Route(route::RoutePlanArgs),
    /// Simulate failures along a route, to see which service would respond; nothing is called or paid
    Fallback(route::RoutePlanArgs),
    /// Show the components of a host's score, its trust tier, and the policy's decision
    Explain {
        /// The host
        host: Host,
        /// The payment amount to assume [default: the host's lowest listed price, or else 0.01]
        #[arg(long, value_name = "USD")]
        amount: Option<Usd>,
    },
    /// Add services whose hosts can reach the `known` trust tier by score; one invalid entry rejects the file
    Import {
        /// YAML or JSON, with a list under `services`; - reads standard input
        file: PathBuf,
    },
    /// Remove imports and Bazaar listings from the catalog
    Remove {
        /// One endpoint's URL, or a host for all of its entries
        #[arg(value_name = "URL|HOST", required_unless_present = "bazaar")]
        url_or_host: Option<String>,
        /// Only Bazaar listings; with no URL or host, all of them
        #[arg(long)]
        bazaar: bool,
    },
    /// Copy a Bazaar's listings into the catalog, where they confer no trust
    SyncBazaar(bazaar::BazaarArgs),
    /// Search a Bazaar without storing the results; inside `run`, search what was last synced
    SearchBazaar(bazaar::BazaarArgs),
}

#[derive(clap::Args)]
struct ServiceFilterArgs {
    /// Only this kind of service
    #[arg(long)]
    category: Option<ServiceCategory>,
    /// Only services with a listed price of at most this
    #[arg(long, value_name = "USD")]
    max_price: Option<Usd>,
    /// Only services with all of these words in their URL, name, category or description
    #[arg(long, value_name = "WORDS")]
    query: Option<String>,
    /// Only services priced on this network, such as base or eip155:8453
    #[arg(long)]
    network: Option<String>,
    /// Only entries from import, seed, watchlist or bazaar
    #[arg(long)]
    source: Option<CatalogSource>,
}

pub(crate) fn run(context: &CommandContext, args: RoutescoreArgs) -> Result<ExitCode> {
    let modifies_catalog = matches!(
        args.command,
        RoutescoreCommand::Import { .. } | RoutescoreCommand::Remove { .. } | RoutescoreCommand::SyncBazaar(_)
    );
    if modifies_catalog {
        context.require_owner()?;
    }
    match args.command {
        RoutescoreCommand::Categories => list::list_categories(context)?,
        RoutescoreCommand::List { filter, limit } => list::list_services(context, filter.into(), limit)?,
        RoutescoreCommand::Recommend { filter, limit } => list::recommend_services(context, filter.into(), limit)?,
        RoutescoreCommand::Route(args) => return route::run(context, args, route::format_plan),
        RoutescoreCommand::Fallback(args) => return route::run(context, args, route::format_failover),
        RoutescoreCommand::Explain { host, amount } => explain::run(context, host, amount)?,
        RoutescoreCommand::Import { file } => edit::import_file(context, &file)?,
        RoutescoreCommand::Remove { url_or_host, bazaar } => {
            edit::remove_services(context, url_or_host.as_deref(), bazaar)?
        }
        RoutescoreCommand::SyncBazaar(args) => bazaar::sync_listings(context, &args)?,
        RoutescoreCommand::SearchBazaar(args) => bazaar::search_listings(context, args)?,
    }
    Ok(ExitCode::SUCCESS)
}

impl From<ServiceFilterArgs> for ServiceFilter {
    fn from(ServiceFilterArgs { category, max_price, query, network, source }: ServiceFilterArgs) -> Self {
        Self { category, max_price_usd: max_price, query, network, source }
    }
}
