//! Builds the EIP-712 message of a new mandate from the terms that the owner chose.

use jiff::Timestamp;
use sentinel_util::{random, text::quote_untrusted};

use crate::{
    asset::{AssetRegistry, to_caip2},
    mandate::{WILDCARD, document::SpendMandate},
    money::Usd,
    policy::AgentName,
};

const SECONDS_PER_DAY: u64 = 86_400;

/// The terms of a mandate that has not been signed yet.
pub struct MandateDraft<'a> {
    /// The agent that may spend under the mandate.
    pub agent: AgentName,
    /// The host patterns that the mandate covers.
    pub domains: &'a [String],
    /// The catalog categories that the mandate covers.
    pub categories: &'a [String],
    /// The payee addresses that the mandate covers.
    pub payees: &'a [String],
    /// A network name, a CAIP-2 identifier or the wildcard.
    pub network: &'a str,
    /// The limit on total spend.
    pub cap: Usd,
    /// The limit on one payment. Defaults to `cap`.
    pub max_per_request: Option<Usd>,
    /// The start of the validity period.
    pub not_before: Timestamp,
    /// The length of the validity period.
    pub validity_days: u64,
}

/// The error for a network on which no asset is registered.
#[derive(Debug, thiserror::Error)]
#[error("{} is not a network with a known asset, such as base or eip155:8453", quote_untrusted(.0))]
pub struct UnknownNetworkError(String);

impl MandateDraft<'_> {
    /// Builds the message to sign, with a random salt. Fails if `assets` has no asset on the draft's network.
    pub fn build_message(self, assets: &AssetRegistry) -> Result<SpendMandate, UnknownNetworkError> {
        let network = resolve_network(self.network, assets)?;
        let start_seconds = self.not_before.as_second().try_into().unwrap_or(0);
        Ok(SpendMandate {
            agent: self.agent.into(),
            domains: trim_entries(self.domains),
            categories: trim_entries(self.categories),
            payees: trim_entries(self.payees),
            network,
            maxPerRequestMicroUsd: self.max_per_request.unwrap_or(self.cap).micros(),
            capMicroUsd: self.cap.micros(),
            notBefore: start_seconds,
            expiry: start_seconds + self.validity_days * SECONDS_PER_DAY,
            salt: random::generate_bytes().into(),
        })
    }
}

/// Tries `network` as written before its lowercase form, because a CAIP-2 reference can be case-sensitive.
fn resolve_network(network: &str, assets: &AssetRegistry) -> Result<String, UnknownNetworkError> {
    [network.trim().to_owned(), network.trim().to_lowercase()]
        .into_iter()
        .find(|candidate| candidate == WILDCARD || assets.iter_by_network(to_caip2(candidate)).next().is_some())
        .ok_or_else(|| UnknownNetworkError(network.to_owned()))
}

fn trim_entries(entries: &[String]) -> Vec<String> {
    entries.iter().map(|entry| entry.trim().to_owned()).collect()
}
