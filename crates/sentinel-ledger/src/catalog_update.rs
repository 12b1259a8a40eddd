//! Applies the owner's changes to the service catalog: imports, removals and Bazaar syncs.

use sentinel_core::catalog::{CatalogService, bazaar::BazaarFetchStats, get_seed_services};
use serde::Serialize;

use crate::{LedgerTransaction, SqlResult};

/// The result of [`import_services`].
#[derive(Default, Serialize)]
pub struct CatalogImportSummary {
    /// The number of services that were not in the catalog.
    pub added: usize,
    /// The number of services that replaced a different entry.
    pub updated: usize,
    /// The number of services that were identical to their entry.
    pub unchanged: usize,
    /// The number of services, in any of those groups, that have no price.
    pub unpriced: usize,
}

/// The result of [`remove_entries`].
#[derive(Serialize)]
pub struct CatalogRemovalSummary {
    /// The number of imported services that were removed.
    pub imports: usize,
    /// The number of Bazaar listings that were removed.
    pub listings: usize,
}

/// The error for a removal whose URL or host matched no stored entry.
#[derive(Debug, thiserror::Error)]
pub enum CatalogRemovalError {
    /// The URL or host belongs to a built-in service, which cannot be removed.
    #[error("{0} is a seed, which is built in; to keep agents from it, add its host to denied_domains")]
    BuiltInService(String),
    /// The URL or host is not in the catalog.
    #[error("the catalog has no such entry for {0}")]
    NotFound(String),
}

/// The result of [`store_bazaar_listings`].
#[derive(Serialize)]
pub struct BazaarSyncSummary {
    /// The number of services that were stored.
    pub services: usize,
    /// The counts of pages and items that were received or skipped.
    #[serde(flatten)]
    pub stats: BazaarFetchStats,
    /// Whether the earlier listings were removed, which happens only when the whole Bazaar was read.
    pub replaced: bool,
    /// The number of listings that the catalog now holds.
    pub listings: u32,
}

/// Adds `services` to the catalog, replacing imported entries that have the same URL.
pub fn import_services(
    transaction: &LedgerTransaction,
    services: &[CatalogService],
) -> SqlResult<CatalogImportSummary> {
    let mut summary = CatalogImportSummary::default();
    for service in services {
        summary.unpriced += usize::from(service.price_usd.is_none());
        match transaction.find_imported_service(&service.url.to_string())? {
            Some(stored_service) if stored_service == *service => {
                summary.unchanged += 1;
                continue;
            }
            Some(_) => summary.updated += 1,
            None => summary.added += 1,
        }
        transaction.import_service(service)?;
    }
    Ok(summary)
}

/// Removes the entries that match the normalized `url_or_host`, or every Bazaar listing if it is `None`.
///
/// Imported services are kept if `is_bazaar_only` is set. The inner error means that `url_or_host` matched nothing.
pub fn remove_entries(
    transaction: &LedgerTransaction,
    url_or_host: Option<&str>,
    is_bazaar_only: bool,
) -> SqlResult<Result<CatalogRemovalSummary, CatalogRemovalError>> {
    let imports = match url_or_host {
        Some(target) if !is_bazaar_only => transaction.remove_imports(target)?,
        _ => 0,
    };
    let listings = transaction.remove_listings(url_or_host)?;
    Ok(match url_or_host {
        Some(target) if imports + listings == 0 && is_seed_service(target) => {
            Err(CatalogRemovalError::BuiltInService(target.to_owned()))
        }
        Some(target) if imports + listings == 0 => Err(CatalogRemovalError::NotFound(target.to_owned())),
        _ => Ok(CatalogRemovalSummary { imports, listings }),
    })
}

/// Stores the `services` that a Bazaar fetch returned.
///
/// The earlier listings are removed only if the fetch was complete and `is_filtered` is not set.
pub fn store_bazaar_listings(
    transaction: &LedgerTransaction,
    services: &[CatalogService],
    stats: BazaarFetchStats,
    is_filtered: bool,
) -> SqlResult<BazaarSyncSummary> {
    let replaced = stats.complete && !is_filtered;
    if replaced {
        transaction.remove_listings(None)?;
    }
    transaction.add_listings(services)?;
    Ok(BazaarSyncSummary { services: services.len(), stats, replaced, listings: transaction.count_listings()? })
}

fn is_seed_service(url_or_host: &str) -> bool {
    get_seed_services()
        .iter()
        .any(|seed| seed.url.to_string() == url_or_host || seed.url.host().to_string() == url_or_host)
}
