//! `sentinel routescore import` and `remove`.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use sentinel_core::{
    catalog::{ServiceUrl, import},
    host::Host,
};
use sentinel_ledger::catalog_update::{CatalogImportSummary, CatalogRemovalSummary, import_services, remove_entries};

use crate::cli::{context::CommandContext, input::read_file_or_stdin, output::format_count};

pub(super) fn import_file(context: &CommandContext, path: &Path) -> Result<()> {
    let text = read_file_or_stdin(path)?;
    let services = import::parse_services(&text, &context.policy.load_policy()?.assets)
        .map_err(|error| anyhow!("{}:{}: {} (nothing was imported)", path.display(), error.line, error.message))?;
    ensure!(!services.is_empty(), "{} lists no service", path.display());

    let summary = context.write_ledger(|transaction| import_services(transaction, &services))?;
    context.print_report(&summary, |CatalogImportSummary { added, updated, unchanged, unpriced }| {
        let note =
            if *unpriced > 0 { format!(" With no priceUSDC, {unpriced} cannot be routed to.") } else { String::new() };
        format!("{} added, {updated} updated, {unchanged} unchanged.{note}", format_count(added, "service"))
    })
}

pub(super) fn remove_services(context: &CommandContext, url_or_host: Option<&str>, is_bazaar_only: bool) -> Result<()> {
    let url_or_host = url_or_host.map(normalize_url_or_host).transpose()?;
    let summary =
        context.write_ledger(|transaction| remove_entries(transaction, url_or_host.as_deref(), is_bazaar_only))??;
    context.print_report(&summary, |CatalogRemovalSummary { imports, listings }| {
        format!("Removed {} and {}.", format_count(imports, "import"), format_count(listings, "Bazaar listing"))
    })
}

/// Returns the form in which the catalog stores the URL or host in `text`.
fn normalize_url_or_host(text: &str) -> Result<String> {
    if text.contains("://") {
        return Ok(text.parse::<ServiceUrl>()?.to_string());
    }
    Ok(text.parse::<Host>()?.to_string())
}
