//! Builds a provider directory from the ledger's payments, and writes it as JSON, an HTML page and badges.

use std::{
    cmp::Reverse,
    fs, io,
    path::{Path, PathBuf},
};

use jiff::{SignedDuration, Timestamp};
use sentinel_config::{ConfigError, home::replace_atomically, read_text};
use sentinel_core::{
    directory::{
        DirectoryDocument, DirectoryProvider, MAX_PROVIDERS, ProviderBadge, ProviderDirectory, get_day_start, render,
        statistics::{ProviderStatsCollector, get_private_host_reason},
    },
    host::{Host, HostSet},
    policy::Policy,
};
use serde::Serialize;

use crate::{LedgerTransaction, SqlResult, totals::to_utc_date};

const JSON_FILE_NAME: &str = "directory.json";
const PAGE_FILE_NAME: &str = "index.html";
const BADGE_DIRECTORY_NAME: &str = "badges";
const PUBLIC_FILE_MODE: u32 = 0o644;

/// Selects the hosts that a directory publishes.
pub struct ProviderFilter {
    /// The number of whole UTC days of payments to cover, including today.
    pub days: u16,
    /// Hosts with fewer payments are omitted.
    pub min_payments: u32,
    /// Hosts that are always omitted.
    pub excluded_hosts: HostSet,
    /// Whether to publish IP addresses, private names and hosts that the policy treats as private.
    pub includes_private_hosts: bool,
}

/// The hosts that were paid, divided into those to publish and those to omit.
#[derive(Default)]
pub struct ProviderSelection {
    /// The providers to publish, in their published order.
    pub providers: Vec<DirectoryProvider>,
    /// The hosts to omit. They are reported to the owner and never written to a file.
    pub omitted_hosts: Vec<OmittedHost>,
}

/// A host that was paid but is not published.
#[derive(Serialize)]
pub struct OmittedHost {
    /// The host.
    pub domain: Host,
    /// Whether the payments were made on a testnet.
    pub testnet: bool,
    /// Why the host is omitted.
    #[serde(rename = "why")]
    pub reason: &'static str,
}

/// An error from writing a directory's files.
#[derive(Debug, thiserror::Error)]
pub enum DirectoryExportError {
    /// The output directory holds files that are not from an earlier build.
    #[error("{} holds something other than an earlier build; name a new directory with --out", .0.display())]
    OutputInUse(PathBuf),
    /// The given file or directory cannot be written.
    #[error("cannot write {}", .0.display())]
    Write(PathBuf, #[source] io::Error),
    /// A file cannot be replaced atomically.
    #[error(transparent)]
    Replace(#[from] ConfigError),
    /// A document cannot be serialized.
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}

/// Aggregates the payments in `transaction` by host, and selects the hosts that `filter` allows.
pub fn select_providers(
    transaction: &LedgerTransaction,
    policy: &Policy,
    filter: &ProviderFilter,
    now: Timestamp,
) -> SqlResult<ProviderSelection> {
    // The period starts at midnight, so that comparing two builds cannot reveal the time of a payment.
    let since = get_day_start(to_utc_date(now)) - SignedDuration::from_hours(24 * (i64::from(filter.days) - 1));
    let mut collector = ProviderStatsCollector::default();
    transaction.for_each_payment_sample(since, |sample| collector.record_payment(sample, &policy.assets))?;
    let mut hosts: Vec<_> = collector.0.into_iter().collect();
    hosts.sort_by_cached_key(|((host, testnet), stats)| (Reverse(stats.payment_count), host.to_string(), *testnet));

    let mut selection = ProviderSelection::default();
    for ((domain, testnet), stats) in hosts {
        let omission_reason = if filter.excluded_hosts.matches_host(&domain) {
            Some("excluded")
        } else if !filter.includes_private_hosts
            && let Some(reason) = get_private_host_reason(&domain, &policy.network)
        {
            Some(reason)
        } else if stats.payment_count < filter.min_payments {
            Some("too few payments")
        } else if selection.providers.len() == MAX_PROVIDERS {
            Some("the directory is full")
        } else {
            None
        };
        if let Some(reason) = omission_reason {
            selection.omitted_hosts.push(OmittedHost { domain, testnet, reason });
            continue;
        }
        let evidence = transaction.get_evidence(&domain.to_string())?;
        selection.providers.push(stats.to_provider(domain, testnet, evidence, now));
    }

    // Sorting by exact values would reveal more than the published ranges do, so only published values are used.
    selection
        .providers
        .sort_by_cached_key(|provider| (provider.testnet, Reverse(provider.score), provider.domain.to_string()));
    Ok(selection)
}

/// Checks that `output_directory` is missing, is empty, or holds an earlier build.
pub fn validate_output_directory(output_directory: &Path) -> Result<(), DirectoryExportError> {
    let is_unused = fs::read_dir(output_directory).map_or(true, |mut entries| entries.next().is_none());
    if is_unused
        || matches!(load_document(&output_directory.join(JSON_FILE_NAME)), Some(DirectoryDocument::Directory(_)))
    {
        return Ok(());
    }
    Err(DirectoryExportError::OutputInUse(output_directory.to_owned()))
}

/// Writes `directory` and `badges` to `output_directory`, replacing any earlier build.
pub fn write_directory_files(
    output_directory: &Path,
    directory: &ProviderDirectory,
    badges: &[ProviderBadge],
) -> Result<(), DirectoryExportError> {
    let badge_directory = output_directory.join(BADGE_DIRECTORY_NAME);
    fs::create_dir_all(if badges.is_empty() { output_directory } else { &badge_directory })
        .map_err(|error| DirectoryExportError::Write(output_directory.to_owned(), error))?;
    remove_old_badges(&badge_directory)?;

    let json = serde_json::to_string_pretty(directory)? + "\n";
    replace_atomically(&output_directory.join(JSON_FILE_NAME), json.as_bytes(), PUBLIC_FILE_MODE)?;
    let page = render::render_directory_page(directory, badges) + "\n";
    replace_atomically(&output_directory.join(PAGE_FILE_NAME), page.as_bytes(), PUBLIC_FILE_MODE)?;

    for badge in badges {
        for (extension, text) in
            [("json", serde_json::to_string_pretty(badge)?), ("svg", render::render_badge_svg(badge))]
        {
            let path = badge_directory.join(format!("{}.{extension}", badge.provider.file_stem()));
            fs::write(&path, text + "\n").map_err(|error| DirectoryExportError::Write(path, error))?;
        }
    }
    Ok(())
}

/// Removes the badges of an earlier build, which could publish a host that is now omitted.
fn remove_old_badges(badge_directory: &Path) -> Result<(), DirectoryExportError> {
    let Ok(entries) = fs::read_dir(badge_directory) else { return Ok(()) };
    for path in entries.flatten().map(|entry| entry.path()) {
        if path.is_file() && matches!(load_document(&path), Some(DirectoryDocument::Badge(_))) {
            fs::remove_file(&path).map_err(|error| DirectoryExportError::Write(path, error))?;
        }
    }
    Ok(())
}

fn load_document(path: &Path) -> Option<DirectoryDocument> {
    DirectoryDocument::parse(&read_text(path).ok()?).ok()
}
