//! The catalog's listings from the Bazaar, the public x402 service index. They have their own table, so a listing can
//! never change a service that the owner imported.

use sentinel_core::catalog::{CatalogService, get_seed_services};

use crate::{LedgerTransaction, SqlResult, sql::params};

impl LedgerTransaction<'_> {
    /// Stores `services` as listings, replacing any with the same URLs. A built-in service's URL is skipped.
    pub fn add_listings(&self, services: &[CatalogService]) -> SqlResult<()> {
        for service in services {
            if get_seed_services().iter().all(|seed| seed.url != service.url) {
                self.upsert_service("bazaar", service)?;
            }
        }
        Ok(())
    }

    /// Deletes the listing at a URL, the listings of a host, or with `None` all listings, and returns their number.
    pub fn remove_listings(&self, url_or_host: Option<&str>) -> SqlResult<usize> {
        match url_or_host {
            Some(url_or_host) => {
                self.count_rows("DELETE FROM bazaar WHERE url = $1 OR host = $1 RETURNING 1", params![url_or_host])
            }
            None => self.count_rows("DELETE FROM bazaar RETURNING 1", &[]),
        }
    }

    /// Returns the number of listings.
    pub fn count_listings(&self) -> SqlResult<u32> {
        Ok(self.query_value("SELECT count(*) FROM bazaar", &[])?.unwrap_or_default())
    }
}
