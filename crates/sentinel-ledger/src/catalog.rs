//! The service catalog: seeds (built-in services), imports (services that the owner added) and Bazaar listings.
//!
//! A decision takes a few index probes, and never reads the Bazaar's table.

use std::collections::HashMap;

use sentinel_core::{
    catalog::{CatalogService, CatalogSource, ServiceCategory, ServiceUrl, get_seed_services},
    host::{Host, HttpOrigin},
    money::Usd,
};

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::LookupKey,
};

/// Selects the cheapest import in category `$1` for each of the first `$2` hosts. It is an index skip scan, so a
/// host with thousands of entries costs no more than any other.
const SELECT_CHEAPEST_IMPORTS_SQL: &str = "
    WITH RECURSIVE hosts (current_host, host_count) AS (
        SELECT min(host), 1 FROM services WHERE category = $1 AND price_micros IS NOT NULL
        UNION ALL
        SELECT (SELECT min(host) FROM services WHERE category = $1 AND price_micros IS NOT NULL AND host > current_host),
               host_count + 1
        FROM hosts WHERE current_host IS NOT NULL AND host_count < $2
    )
    SELECT services.* FROM hosts JOIN services ON url = (
        SELECT url FROM services WHERE category = $1 AND price_micros IS NOT NULL AND host = current_host
        ORDER BY price_micros LIMIT 1
    ) ORDER BY host_count";

/// The catalog data for a request, from the seeds and imports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CatalogListing {
    /// Whether this exact host has an import or a trusted seed.
    pub is_catalogued: bool,
    /// The category of the entry with the longest path that is a prefix of the request's, or else the category that
    /// all of the host's entries share.
    pub category: Option<ServiceCategory>,
    /// The price of the entry for exactly this endpoint.
    pub price: Option<Usd>,
    /// The response type of the entry for exactly this endpoint.
    pub mime_type: Option<String>,
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct CatalogHostKey(Host);

impl LookupKey for CatalogHostKey {
    /// The first and the last category of the host's imports, which are equal if all of them are.
    type Value = Option<[ServiceCategory; 2]>;

    const SELECT: BatchStatement<'static> = BatchStatement::new(
        "SELECT (SELECT min(category) FROM services WHERE host = $1), (SELECT max(category) FROM services WHERE host = $1)",
    )
    .with_array_form(
        "SELECT (SELECT min(category) FROM services WHERE host = keys.host),
                (SELECT max(category) FROM services WHERE host = keys.host), ordinality
         FROM unnest($1) WITH ORDINALITY AS keys (host)",
    );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.0]
    }

    fn add_row(categories: &mut Self::Value, row: &SqlRow) -> SqlResult<()> {
        if row.get_ref(0)?.as_str_or_null()?.is_some() {
            *categories = Some([row.parse(0)?, row.parse(1)?]);
        }
        Ok(())
    }
}

/// A service's URL.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct ImportKey(String);

impl LookupKey for ImportKey {
    type Value = Option<CatalogService>;

    const SELECT: BatchStatement<'static> = BatchStatement::new("SELECT * FROM services WHERE url = $1")
        .with_array_form(
            "SELECT matched.*, ordinality FROM unnest($1) WITH ORDINALITY AS keys (url), LATERAL (
             SELECT * FROM services WHERE url = keys.url OFFSET 0
         ) AS matched",
        );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.0]
    }

    fn add_row(service: &mut Self::Value, row: &SqlRow) -> SqlResult<()> {
        *service = Some(read_import_row(row)?);
        Ok(())
    }
}

impl LedgerState {
    /// Requests the row that [`is_catalogued`](Self::is_catalogued) reads.
    pub fn request_catalog_host(&mut self, host: &Host) {
        self.catalog_hosts.request(CatalogHostKey(host.clone()));
    }

    /// Returns whether `host` has an import or a trusted seed.
    pub fn is_catalogued(&self, host: &Host) -> bool {
        self.catalog_hosts.get(&CatalogHostKey(host.clone())).is_some()
            || iter_host_seeds(host).any(|seed| seed.source.is_trusted())
    }

    /// Requests the rows that [`find_listing`](Self::find_listing) reads.
    pub fn request_listing(&mut self, origin: &HttpOrigin, path: &str) {
        self.request_catalog_host(origin.host());
        for seed in iter_host_seeds(origin.host()) {
            self.imports.request(ImportKey(seed.url.to_string()));
        }
        for prefix in ServiceUrl::list_path_prefixes(path) {
            self.imports.request(ImportKey(format!("{origin}{prefix}")));
        }
    }

    /// Returns the catalog data for a request for `path` at `origin`.
    pub fn find_listing(&self, origin: &HttpOrigin, path: &str) -> CatalogListing {
        let import_categories = self.catalog_hosts.get(&CatalogHostKey(origin.host().clone()));
        let seeds: Vec<_> = iter_host_seeds(origin.host()).filter(|seed| !self.is_seed_replaced(seed)).collect();
        let mut categories = import_categories.iter().flatten().copied().chain(seeds.iter().map(|seed| seed.category));
        let Some(first_category) = categories.next() else { return CatalogListing::default() };

        let mut listing = CatalogListing { is_catalogued: self.is_catalogued(origin.host()), ..Default::default() };
        for prefix in ServiceUrl::list_path_prefixes(path) {
            let import = self.imports.get(&ImportKey(format!("{origin}{prefix}"))).as_ref();
            let seed = seeds.iter().copied().find(|seed| seed.url.origin() == origin && seed.url.path() == prefix);
            let Some(service) = import.or(seed) else { continue };
            listing.category = Some(service.category);
            if prefix == path {
                listing.price = service.price_usd;
                listing.mime_type.clone_from(&service.mime_type);
            }
            return listing;
        }
        if categories.all(|category| category == first_category) {
            listing.category = Some(first_category);
        }
        listing
    }

    fn is_seed_replaced(&self, seed: &CatalogService) -> bool {
        self.imports.get(&ImportKey(seed.url.to_string())).is_some()
    }
}

fn iter_host_seeds(host: &Host) -> impl Iterator<Item = &'static CatalogService> {
    get_seed_services().iter().filter(move |seed| seed.url.host() == host)
}

impl LedgerTransaction<'_> {
    /// Returns the catalog data for a request for `path` at `origin`.
    pub fn find_listing(&self, origin: &HttpOrigin, path: &str) -> SqlResult<CatalogListing> {
        Ok(self.read_state(|state| state.request_listing(origin, path))?.find_listing(origin, path))
    }

    /// Returns whether `host` has an import or a trusted seed.
    pub fn is_catalogued(&self, host: &Host) -> SqlResult<bool> {
        Ok(self.read_state(|state| state.request_catalog_host(host))?.is_catalogued(host))
    }

    /// Returns the trusted seeds in `category` that have a price, and the cheapest import in it of each of at most
    /// `max_host_count` hosts.
    pub fn list_curated_services(
        &self,
        category: ServiceCategory,
        max_host_count: u32,
    ) -> SqlResult<Vec<CatalogService>> {
        let mut services = self.list_active_seeds(|seed| {
            seed.category == category && seed.source.is_trusted() && seed.price_usd.is_some()
        })?;
        services.extend(self.query_all(
            SELECT_CHEAPEST_IMPORTS_SQL,
            params![category.as_str(), max_host_count],
            read_import_row,
        )?);
        Ok(services)
    }

    /// Stores `service` as an import, replacing any import with the same URL.
    pub fn import_service(&self, service: &CatalogService) -> SqlResult<()> {
        self.upsert_service("services", service)
    }

    /// Returns the import at `url`.
    pub fn find_imported_service(&self, url: &str) -> SqlResult<Option<CatalogService>> {
        self.query_optional(ImportKey::SELECT.sql, params![url], read_import_row)
    }

    /// Deletes the import at a URL, or all imports of a host, and returns their number.
    pub fn remove_imports(&self, url_or_host: &str) -> SqlResult<usize> {
        self.count_rows("DELETE FROM services WHERE url = $1 OR host = $1 RETURNING 1", params![url_or_host])
    }

    /// Calls `visit` once for each endpoint in `category`, or in any, with the entry of its most trusted source.
    pub fn for_each_service(
        &self,
        category: Option<ServiceCategory>,
        mut visit: impl FnMut(CatalogService) -> SqlResult<()>,
    ) -> SqlResult<()> {
        for seed in self.list_active_seeds(|seed| category.is_none_or(|category| category == seed.category))? {
            visit(seed)?;
        }
        let category = category.map(ServiceCategory::as_str);
        let sql = "SELECT * FROM services WHERE $1 IS NULL OR category = $1";
        self.for_each_row(sql, params![category], |row| visit(read_import_row(row)?))?;
        let sql = "SELECT * FROM bazaar WHERE ($1 IS NULL OR category = $1) AND url NOT IN (SELECT url FROM services)";
        self.for_each_row(sql, params![category], |row| visit(read_bazaar_row(row)?))
    }

    /// Returns the number of endpoints in each category that has any.
    pub fn count_services_by_category(&self) -> SqlResult<HashMap<ServiceCategory, u64>> {
        let sql = "SELECT category, count(*) FROM (
                       SELECT category FROM services
                       UNION ALL SELECT category FROM bazaar WHERE url NOT IN (SELECT url FROM services)
                   ) AS entries GROUP BY category";
        let rows = self.query_all(sql, &[], |row| Ok((row.parse(0)?, u64::from(row.get::<_, u32>(1)?))))?;
        let mut counts: HashMap<_, _> = rows.into_iter().collect();
        for seed in self.list_active_seeds(|_| true)? {
            *counts.entry(seed.category).or_default() += 1;
        }
        Ok(counts)
    }

    /// Returns the entries of `host` from every source.
    pub fn list_host_services(&self, host: &Host) -> SqlResult<Vec<CatalogService>> {
        let mut services = self.query_all("SELECT * FROM services WHERE host = $1", params![host], read_import_row)?;
        services.extend(self.list_active_seeds(|seed| seed.url.host() == host)?);
        let sql = "SELECT * FROM bazaar WHERE host = $1 AND url NOT IN (SELECT url FROM services)";
        services.extend(self.query_all(sql, params![host], read_bazaar_row)?);
        Ok(services)
    }

    /// Returns the seeds that match `predicate` and that no import has replaced.
    fn list_active_seeds(&self, predicate: impl Fn(&CatalogService) -> bool) -> SqlResult<Vec<CatalogService>> {
        let seeds: Vec<_> = get_seed_services().iter().filter(|seed| predicate(seed)).collect();
        let mut state = LedgerState::default();
        for seed in &seeds {
            state.imports.request(ImportKey(seed.url.to_string()));
        }
        self.load_state(&mut state)?;
        Ok(seeds.into_iter().filter(|seed| !state.is_seed_replaced(seed)).cloned().collect())
    }

    pub(crate) fn upsert_service(&self, table: &str, service: &CatalogService) -> SqlResult<()> {
        let sql = format!(
            "INSERT INTO {table} VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (url) DO UPDATE
             SET name = $3, category = $4, price_micros = $5, network = $6, mime_type = $7, description = $8"
        );
        let CatalogService { url, name, category, price_usd, network, mime_type, description, .. } = service;
        let price_micros = price_usd.map(|price| price.micros().saturating_to::<i64>());
        self.execute(
            &sql,
            params![
                url.to_string(),
                url.host(),
                name,
                category.as_str(),
                price_micros,
                network,
                mime_type,
                description
            ],
        )
    }
}

fn read_import_row(row: &SqlRow) -> SqlResult<CatalogService> {
    read_service_row(row, CatalogSource::Import)
}

fn read_bazaar_row(row: &SqlRow) -> SqlResult<CatalogService> {
    read_service_row(row, CatalogSource::Bazaar)
}

fn read_service_row(row: &SqlRow, source: CatalogSource) -> SqlResult<CatalogService> {
    Ok(CatalogService {
        url: row.parse(0)?,
        name: row.get(2)?,
        category: row.parse(3)?,
        source,
        price_usd: row.get::<_, Option<i64>>(4)?.map(|micros| Usd::from_micros(micros.unsigned_abs())),
        network: row.get(5)?,
        mime_type: row.get(6)?,
        description: row.get(7)?,
    })
}
