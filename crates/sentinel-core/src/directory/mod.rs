//! Provider directories: signed, publishable statistics of the payments that one sentinel made to sellers.
//!
//! A directory identifies only hosts. Payments are public on their chain, where an exact count or sum would reveal the
//! payer's address, so every figure is bucketed.

pub mod render;
pub mod reputation;
mod signing;
pub mod statistics;
#[cfg(test)]
mod tests;

use alloy_primitives::{Address, Bytes};
use jiff::{Timestamp, civil::Date, tz::Offset};
use serde::{Deserialize, Serialize};

pub use self::signing::{DirectoryDocument, DirectoryVerificationError};
use crate::{host::Host, money::Usd, policy::RouteScore};

/// The limit on providers in one directory.
pub const MAX_PROVIDERS: usize = 10_000;

/// A list of providers, optionally signed. Unknown fields are rejected, because the signature would not cover them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderDirectory {
    /// The document type and version.
    pub format: DirectoryFormat,
    /// The UTC date of issue.
    pub issued: Date,
    /// The sequence number among directories issued on the same day.
    pub serial: u32,
    /// The number of days of payments covered, including the day of issue.
    pub days: u16,
    /// The providers' statistics.
    pub providers: Vec<DirectoryProvider>,
    /// The declared signer.
    pub signer: Option<Address>,
    /// The EIP-712 signature.
    pub signature: Option<Bytes>,
}

/// One provider's entry with its own signature, so that it can be published separately.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderBadge {
    /// The document type and version.
    pub format: DirectoryFormat,
    /// The UTC date of issue.
    pub issued: Date,
    /// The number of days of payments covered, including the day of issue.
    pub days: u16,
    /// The provider's statistics.
    pub provider: DirectoryProvider,
    /// The declared signer.
    pub signer: Address,
    /// The EIP-712 signature.
    pub signature: Bytes,
}

/// The `format` field of a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DirectoryFormat {
    /// A [`ProviderDirectory`].
    #[serde(rename = "sentinel-directory/1")]
    Directory,
    /// A [`ProviderBadge`].
    #[serde(rename = "sentinel-badge/1")]
    Badge,
}

/// The bucketed statistics of one host, on either mainnets or testnets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DirectoryProvider {
    /// The host that was paid.
    pub domain: Host,
    /// Whether the statistics cover testnet payments.
    pub testnet: bool,
    /// The score from this sentinel's calls only, without imported reputation.
    pub score: RouteScore,
    /// The percentage of the score that is based on paid calls.
    pub confidence_percent: u8,
    /// The percentage of payments that settled.
    pub settled_percent: u8,
    /// The percentage of payments for which the provider delivered.
    pub delivered_percent: u8,
    /// A lower bound on the number of payments.
    pub payments_at_least: u32,
    /// A lower bound on the sum of settled payments.
    pub volume_usd_at_least: Usd,
    /// An upper bound on the median latency, or `None` if nothing was delivered.
    pub median_latency_ms_at_most: Option<u32>,
}

/// Returns midnight UTC at the start of `day`, saturating at the limits of [`Timestamp`].
pub fn get_day_start(day: Date) -> Timestamp {
    // Only the first and last days of the calendar are out of range.
    let saturated = if day.year() < 0 { Timestamp::MIN } else { Timestamp::MAX };
    Offset::UTC.to_timestamp(day.into()).unwrap_or(saturated)
}
