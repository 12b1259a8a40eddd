//! The catalog of paid services: built-in entries (seeds), the owner's imports, and Bazaar listings.
//!
//! A Bazaar is the public service index of an x402 facilitator. Anyone can publish to it, so payment decisions never
//! use Bazaar entries.

pub mod bazaar;
mod category;
mod filter;
pub mod import;
mod service_url;

use std::{str::FromStr, sync::LazyLock};

use sentinel_util::text::{escape_unprintable, truncate_chars};
use serde::{Deserialize, Serialize};

pub use self::{category::ServiceCategory, filter::ServiceFilter, service_url::ServiceUrl};
use crate::{asset::AssetRegistry, money::Usd};

const MAX_NAME_CHARS: usize = 80;
const MAX_DESCRIPTION_CHARS: usize = 300;
/// The highest accepted price. No real call costs more, and the ledger stores a listed price in 63 bits.
const MAX_PRICE: Usd = Usd::from_cents(100_000_000);

/// The length limit of a media type or subtype (RFC 6838, section 4.2).
const MAX_MEDIA_TOKEN_BYTES: usize = 127;

/// The origin of a catalog entry, ordered from most to least trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CatalogSource {
    /// The owner imported the entry.
    Import,
    /// A trusted built-in entry.
    Seed,
    /// A built-in entry that is listed but not trusted.
    Watchlist,
    /// A facilitator's Bazaar lists the entry.
    Bazaar,
}

impl CatalogSource {
    /// Returns the serialized name.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Import => "import",
            Self::Seed => "seed",
            Self::Watchlist => "watchlist",
            Self::Bazaar => "bazaar",
        }
    }

    /// Returns whether an entry from this source makes its host eligible for the `Known` trust tier.
    pub fn is_trusted(self) -> bool {
        matches!(self, Self::Import | Self::Seed)
    }
}

/// The text is not the name of a [`CatalogSource`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected import, seed, watchlist or bazaar")]
pub struct UnknownCatalogSource;

impl FromStr for CatalogSource {
    type Err = UnknownCatalogSource;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut sources = [Self::Import, Self::Seed, Self::Watchlist, Self::Bazaar].into_iter();
        sources.find(|source| source.as_str().eq_ignore_ascii_case(text)).ok_or(UnknownCatalogSource)
    }
}

/// One paid endpoint in the catalog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CatalogService {
    /// The endpoint's URL, which identifies the entry.
    pub url: ServiceUrl,
    /// The display name.
    pub name: String,
    /// The kind of service.
    pub category: ServiceCategory,
    /// The origin of the entry.
    pub source: CatalogSource,
    /// The price of a call, or `None` if none is listed or its asset cannot be priced.
    pub price_usd: Option<Usd>,
    /// The CAIP-2 network on which the price is payable.
    pub network: Option<String>,
    /// The advertised media type of responses.
    pub mime_type: Option<String>,
    /// A single-line description.
    pub description: Option<String>,
}

impl CatalogService {
    /// Returns whether the service's network is a testnet according to `assets`.
    pub fn is_on_testnet(&self, assets: &AssetRegistry) -> bool {
        self.network.as_deref().is_some_and(|network| is_testnet(network, assets))
    }
}

/// Returns whether `assets` has a testnet asset on the CAIP-2 `network`.
pub fn is_testnet(network: &str, assets: &AssetRegistry) -> bool {
    assets.iter_by_network(network).any(|asset| asset.is_testnet)
}

/// Returns the built-in entries from `config/seeds.toml`.
pub fn get_seed_services() -> &'static [CatalogService] {
    #[derive(Deserialize)]
    struct SeedServiceTable {
        services: Vec<CatalogService>,
    }
    static SEED_SERVICES: LazyLock<SeedServiceTable> = LazyLock::new(|| {
        toml::from_str(include_str!("../../../../config/seeds.toml")).expect("the built-in seed table is valid")
    });
    &SEED_SERVICES.services
}

/// Converts untrusted `text` to one printable line of at most `max_chars`, or `None` if nothing remains.
fn sanitize_line(text: &str, max_chars: usize) -> Option<String> {
    // Joiners would be printed as escapes. Tag characters are invisible, but a model interprets them as letters.
    let mut truncated = truncate_chars(text.trim(), max_chars).to_owned();
    truncated.retain(|character| !matches!(character, '\u{200c}' | '\u{200d}' | '\u{e0000}'..='\u{e007f}'));
    let line = escape_unprintable(&truncated.split_whitespace().collect::<Vec<_>>().join(" "));
    (!line.is_empty()).then(|| truncate_chars(&line, max_chars).to_owned())
}

/// Returns the lowercase media type in `text` without its parameters, or `None` if it is invalid.
fn parse_media_type(text: &str) -> Option<String> {
    let essence = text.split(';').next()?.trim();
    let is_token = |part: &str| {
        (1..=MAX_MEDIA_TOKEN_BYTES).contains(&part.len())
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-+._".contains(&byte))
    };
    let (main_type, subtype) = essence.split_once('/')?;
    (is_token(main_type) && is_token(subtype)).then(|| essence.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeds_are_priced_on_known_networks() {
        let assets = AssetRegistry::default();
        assert_eq!(get_seed_services().iter().filter(|seed| seed.source.is_trusted()).count(), 2);
        for seed in get_seed_services() {
            assert!(matches!(seed.source, CatalogSource::Seed | CatalogSource::Watchlist) && seed.price_usd.is_some());
            assert!(
                assets.iter_by_network(seed.network.as_deref().unwrap()).next().is_some()
                    && !seed.is_on_testnet(&assets)
            );
        }
    }

    #[test]
    fn sanitizes_untrusted_text_and_media_types() {
        assert_eq!(sanitize_line(" a\r\n\tb\u{200d}\x1b[2J\u{e0041}\u{202e} ", 80).unwrap(), r"a b\u{1b}[2J\u{202e}");
        assert_eq!(sanitize_line(&"\x07".repeat(99), 10).unwrap().len(), 10);
        assert_eq!(sanitize_line(" \n", 80), None);
        assert_eq!(parse_media_type("Application/JSON; charset=utf-8").unwrap(), "application/json");
        assert_eq!(["json", "a/<b>", "/"].map(parse_media_type), [None, None, None]);
    }
}
