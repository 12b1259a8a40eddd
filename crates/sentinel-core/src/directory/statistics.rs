//! Aggregates payments into the bucketed figures of a directory, and identifies hosts that must not be published.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::{DirectoryProvider, reputation::get_neutral_score};
use crate::{
    asset::AssetRegistry,
    catalog::is_testnet,
    host::{Host, HostPort, HttpOrigin},
    money::Usd,
    policy::NetworkPolicy,
    score::ScoreEvidence,
};

/// Top-level domains that are reserved for, or conventionally used on, private networks.
const PRIVATE_TLDS: [&str; 17] = [
    "alt",
    "arpa",
    "consul",
    "corp",
    "example",
    "home",
    "internal",
    "intranet",
    "invalid",
    "lan",
    "local",
    "localdomain",
    "localhost",
    "onion",
    "private",
    "svc",
    "test",
];
const PERCENT_STEP: f64 = 5.0;
const MIN_LATENCY_BUCKET_MS: u32 = 100;

/// The minimum length at which a word in a subdomain is treated as an access token.
const MIN_TOKEN_BYTES: usize = 20;
/// Replaces [`MIN_TOKEN_BYTES`] for a word that contains a digit.
const MIN_TOKEN_WITH_DIGIT_BYTES: usize = 12;

/// One payment that was sent, without its agent, payer or time.
pub struct PaymentSample<'a> {
    /// The host that was paid.
    pub host: Host,
    /// The CAIP-2 network of the payment.
    pub network: &'a str,
    /// The amount.
    pub usd: Usd,
    /// Whether the payment settled.
    pub is_settled: bool,
    /// Whether the host delivered a response.
    pub is_delivered: bool,
    /// The response latency, if it was measured.
    pub latency_ms: Option<u32>,
}

/// The exact statistics, keyed by host and by whether the network is a testnet. They are never published.
#[derive(Default)]
pub struct ProviderStatsCollector(pub HashMap<(Host, bool), ProviderStats>);

/// The exact statistics of one host.
#[derive(Default)]
pub struct ProviderStats {
    /// The number of payments.
    pub payment_count: u32,
    settled_count: u32,
    delivered_count: u32,
    settled_volume: Usd,
    /// The number of deliveries in each latency bucket, keyed by its upper bound in milliseconds.
    latency_histogram: BTreeMap<u32, u32>,
}

impl ProviderStatsCollector {
    /// Adds `sample` to its host's statistics. `assets` determines whether its network is a testnet.
    pub fn record_payment(&mut self, sample: PaymentSample, assets: &AssetRegistry) {
        let stats = self.0.entry((sample.host, is_testnet(sample.network, assets))).or_default();
        stats.payment_count += 1;
        stats.delivered_count += u32::from(sample.is_delivered);
        if sample.is_settled {
            stats.settled_count += 1;
            stats.settled_volume = stats.settled_volume + sample.usd;
        }
        if sample.is_delivered
            && let Some(latency_ms) = sample.latency_ms
        {
            let bound = generate_bucket_bounds(&[1, 2, 5])
                .find(|bound| *bound >= latency_ms.max(MIN_LATENCY_BUCKET_MS))
                .unwrap_or(u32::MAX);
            *stats.latency_histogram.entry(bound).or_default() += 1;
        }
    }
}

impl ProviderStats {
    /// Returns the bucketed entry for `domain`. Its score starts from the neutral score as its prior, so that
    /// imported reputation is never republished.
    pub fn to_provider(
        &self,
        domain: Host,
        testnet: bool,
        evidence: ScoreEvidence,
        now: Timestamp,
    ) -> DirectoryProvider {
        let breakdown = evidence.compute_score(get_neutral_score(), testnet, now);
        let to_percent = |count: u32| round_to_percent_step(f64::from(count) / f64::from(self.payment_count));
        let volume_bounds = (0..12).map(|power| Usd::from_cents(10_u64.pow(power)));

        DirectoryProvider {
            domain,
            testnet,
            score: breakdown.score,
            confidence_percent: round_to_percent_step(breakdown.confidence),
            settled_percent: to_percent(self.settled_count),
            delivered_percent: to_percent(self.delivered_count),
            payments_at_least: generate_bucket_bounds(&[1, 5])
                .take_while(|bound| *bound <= self.payment_count)
                .last()
                .unwrap_or_default(),
            volume_usd_at_least: volume_bounds
                .take_while(|bound| *bound <= self.settled_volume)
                .last()
                .unwrap_or_default(),
            median_latency_ms_at_most: self.find_median_latency_bucket(),
        }
    }

    fn find_median_latency_bucket(&self) -> Option<u32> {
        let median_rank = self.latency_histogram.values().sum::<u32>().div_ceil(2);
        let mut cumulative_count = 0;
        for (&upper_bound, count) in &self.latency_histogram {
            cumulative_count += count;
            if cumulative_count >= median_rank {
                return Some(upper_bound);
            }
        }
        None
    }
}

/// Returns each of `leading_digits` multiplied by 1, 10, 100 and so on, in ascending order.
fn generate_bucket_bounds(leading_digits: &[u32]) -> impl Iterator<Item = u32> {
    (0..9).flat_map(move |power| leading_digits.iter().map(move |digit| digit * 10_u32.pow(power)))
}

fn round_to_percent_step(fraction: f64) -> u8 {
    ((fraction * 100.0 / PERCENT_STEP).round() * PERCENT_STEP) as u8
}

/// Returns the reason that publishing `host` would reveal the owner's network or account, or `None` if it would not.
pub fn get_private_host_reason(host: &Host, network: &NetworkPolicy) -> Option<&'static str> {
    let Host::Name(name) = host else { return Some("an IP address") };
    let plain_http_origin = HttpOrigin { endpoint: HostPort { host: host.clone(), port: 80 }, is_tls: false };
    // Tunnel services and RPC providers embed a customer's token in the host name.
    let is_token = |word: &str| {
        word.len() >= MIN_TOKEN_BYTES
            || (word.len() >= MIN_TOKEN_WITH_DIGIT_BYTES && word.bytes().any(|byte| byte.is_ascii_digit()))
    };
    let mut subdomains = name.rsplit('.').skip(2).filter(|label| !label.starts_with("xn--"));
    if name.rsplit_once('.').is_none_or(|(_, tld)| PRIVATE_TLDS.contains(&tld)) {
        Some("a private name")
    } else if !network.is_spoofable(&plain_http_origin) {
        // Plain HTTP is unspoofable only for hosts that the policy declares to be on a private network.
        Some("in [network.hosts] or allow_private")
    } else if subdomains.any(|label| label.split(['-', '_']).any(is_token)) {
        Some("a name that may hold a token")
    } else {
        None
    }
}
