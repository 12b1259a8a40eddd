//! `sentinel routescore sync-bazaar` and `search-bazaar`. A Bazaar is an x402 facilitator's index of paid services.

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use sentinel_config::ResolvedConfig;
use sentinel_core::catalog::{CatalogSource, ServiceFilter, bazaar::BazaarFetchStats};
use sentinel_ledger::{
    Principal,
    catalog_update::{BazaarSyncSummary, store_bazaar_listings},
};
use sentinel_net::facilitator::{BazaarListings, BazaarRequest, fetch_bazaar_listings};
use sentinel_proxy::{
    gate::simulator::PolicySimulator,
    reports::service_ranking::{RankedServices, RankingPurpose, ServiceCandidate},
};
use sentinel_run::query::ReportQuery;
use serde::Serialize;

use super::list::format_services;
use crate::cli::{
    context::CommandContext,
    error::OWNER_ONLY_MESSAGE,
    output::format_count,
    runtime::{block_on, create_upstream_client},
};

const DEFAULT_SEARCH_LIMIT: u32 = 20;

#[derive(clap::Args)]
#[command(after_help = "A facilitator that requires a bearer token is sent SENTINEL_BAZAAR_TOKEN.")]
pub(crate) struct BazaarArgs {
    /// Only services that match these search terms
    #[arg(long, value_name = "WORDS")]
    query: Option<String>,
    /// Stop at this many services [default: all for a sync, 20 for a search]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    /// The facilitator [default: SENTINEL_BAZAAR_URL, or else https://api.cdp.coinbase.com/platform/v2/x402]
    #[arg(long)]
    url: Option<String>,
}

impl BazaarArgs {
    fn query(&self) -> Option<&str> {
        self.query.as_deref().map(str::trim).filter(|query| !query.is_empty())
    }
}

#[derive(Serialize)]
struct SearchResults {
    #[serde(flatten)]
    list: RankedServices,
    /// Whether the search is known to have returned every matching service.
    complete: bool,
    /// The number of listings that were skipped because they could not be parsed.
    malformed: u64,
}

pub(super) fn sync_listings(context: &CommandContext, args: &BazaarArgs) -> Result<()> {
    const UNCHANGED_NOTE: &str = "The catalog is unchanged.";
    let config = context.policy.load_config()?;
    let BazaarListings { services, stats } =
        fetch_listings(&config, args, args.limit).map_err(|error| anyhow!("{error:#}. {UNCHANGED_NOTE}"))?;
    // An outage or a format change looks like an empty Bazaar, and must not empty the catalog.
    ensure!(
        !services.is_empty(),
        "the Bazaar sent no usable service among {}. {UNCHANGED_NOTE}",
        format_count(stats.received, "item")
    );
    let is_filtered = args.query().is_some();
    let summary =
        context.write_ledger(|transaction| store_bazaar_listings(transaction, &services, stats, is_filtered))?;
    context.print_report(&summary, format_sync_summary)
}

fn format_sync_summary(BazaarSyncSummary { services, stats, replaced, listings }: &BazaarSyncSummary) -> String {
    let BazaarFetchStats { pages, received, total, duplicates, malformed, unpriced, .. } = *stats;
    let partial_note = match total.filter(|total| *total > received) {
        _ if *replaced => String::new(),
        Some(total) => format!("\nThis was a partial sync, {received} of {total} items, so earlier listings stay."),
        None => "\nThis was a partial sync, so earlier listings stay.".into(),
    };
    format!(
        "Read {} from {}, {unpriced} of them unpriced. Skipped {duplicates} repeated and {malformed} malformed.{partial_note}\n\
         The catalog holds {}. A listing confers no trust.",
        format_count(services, "service"),
        format_count(pages, "page"),
        format_count(listings, "Bazaar listing"),
    )
}

pub(super) fn search_listings(context: &CommandContext, args: BazaarArgs) -> Result<()> {
    let limit = args.limit.unwrap_or(DEFAULT_SEARCH_LIMIT);
    let results = if context.is_inside_run() {
        search_synced_listings(context, args, limit)?
    } else {
        search_facilitator(context, &args, limit)?
    };
    context.print_report(&results, |SearchResults { list, complete, .. }| {
        let has_more = !complete && list.services.len() as u64 == list.match_count;
        format!("{}{}", format_services(list), if has_more { "\nThe Bazaar may have more." } else { "" })
    })
}

/// Searches the catalog only, because the enclosing run must not fetch a URL that the agent itself could not.
fn search_synced_listings(context: &CommandContext, args: BazaarArgs, limit: u32) -> Result<SearchResults> {
    ensure!(args.url.is_none(), OWNER_ONLY_MESSAGE);
    let filter = ServiceFilter { query: args.query, source: Some(CatalogSource::Bazaar), ..ServiceFilter::default() };
    let list: RankedServices =
        context.run_query(ReportQuery::Shortlist { filter, limit, purpose: RankingPurpose::List })?;
    Ok(SearchResults { complete: list.services.len() as u64 == list.match_count, list, malformed: 0 })
}

fn search_facilitator(context: &CommandContext, args: &BazaarArgs, limit: u32) -> Result<SearchResults> {
    let config = context.policy.load_config()?;
    let BazaarListings { services, stats } = fetch_listings(&config, args, Some(limit))?;
    let principal = Principal::default();
    let services: Vec<_> = context.read_ledger(|transaction| {
        let simulator = PolicySimulator::new(transaction, &config.policy, &principal, Timestamp::now());
        services.into_iter().map(|service| ServiceCandidate::evaluate_service(&simulator, service)).collect()
    })?;
    let list = RankedServices { match_count: services.len() as u64, services };
    Ok(SearchResults { list, complete: stats.complete, malformed: stats.malformed })
}

fn fetch_listings(config: &ResolvedConfig, args: &BazaarArgs, limit: Option<u32>) -> Result<BazaarListings> {
    let request = BazaarRequest { url: args.url.as_deref(), query: args.query(), limit };
    block_on(async { fetch_bazaar_listings(&create_upstream_client(config), &config.policy, &request).await })
}
