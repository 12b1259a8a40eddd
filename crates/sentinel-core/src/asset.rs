//! The registry of tokens that sentinel can price. A token's decimals and price come from it, never from a seller.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use alloy_primitives::{Address, U256};
use sentinel_util::text::quote_untrusted;
use serde::Deserialize;

use crate::money::Usd;

/// The maximum value of `decimals`. No token has more, and a larger value would price every payment at almost zero.
const MAX_DECIMALS: u8 = 36;

/// A token with a known price.
#[derive(Debug, PartialEq, Eq)]
pub struct Asset {
    /// The chain, in CAIP-2 form.
    pub network: String,
    /// The token's address, checksummed on EVM chains.
    pub address: String,
    /// The ticker symbol, such as `USDC`.
    pub symbol: String,
    /// The number of decimal places: one whole token is 10^`decimals` atomic units.
    pub decimals: u8,
    /// The price of one whole token.
    pub unit_price: Usd,
    /// Whether `network` is a test network.
    pub is_testnet: bool,
    /// The `name` of the token's EIP-712 domain, if it is known.
    pub eip712_name: Option<String>,
    /// The `version` of the token's EIP-712 domain, if it is known.
    pub eip712_version: Option<String>,
}

impl Asset {
    /// Returns the value of `atomic_amount` units of this token, rounded up.
    pub fn convert_to_usd(&self, atomic_amount: U256) -> Usd {
        Usd::from_token_amount(atomic_amount, self.decimals, self.unit_price)
    }

    /// Returns the name and version of each EIP-712 domain that this token may use. If `eip712_version` is not set,
    /// the versions are the two that USDC has used, newest first.
    pub(crate) fn list_domains(&self) -> impl Iterator<Item = (&str, &str)> {
        let versions = match self.eip712_version.as_deref() {
            Some(version) => [Some(version), None],
            None => [Some("2"), Some("1")],
        };
        versions.into_iter().filter_map(|version| self.eip712_name.as_deref().zip(version))
    }
}

/// The built-in stablecoins and the owner's `[[assets]]`, which take precedence.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "Vec<CustomAsset>")]
pub struct AssetRegistry {
    custom_assets: Vec<Arc<Asset>>,
}

impl AssetRegistry {
    /// Iterates over all assets, custom assets first.
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Asset>> {
        self.custom_assets.iter().chain(&BUILT_IN_ASSETS.assets)
    }

    /// Iterates over the assets on `network`, which is in CAIP-2 form.
    pub fn iter_by_network<'a>(&'a self, network: &'a str) -> impl Iterator<Item = &'a Arc<Asset>> {
        self.iter().filter(move |asset| asset.network == network)
    }

    /// Returns the EVM token at `address` on `network`. The address is compared case-insensitively.
    pub fn find_evm_token(&self, network: &str, address: &str) -> Option<Arc<Asset>> {
        self.iter_by_network(network).find(|asset| asset.address.eq_ignore_ascii_case(address)).cloned()
    }

    /// Returns the number of `[[assets]]` entries.
    pub fn custom_asset_count(&self) -> usize {
        self.custom_assets.len()
    }
}

/// Converts an x402 v1 network name, such as `base-sepolia`, to CAIP-2 form. Any other `network` is returned unchanged.
pub fn to_caip2(network: &str) -> &str {
    BUILT_IN_ASSETS.v1_networks.get(network).map_or(network, String::as_str)
}

/// Returns the Circle Gateway Wallet that holds `asset`, if there is one.
pub fn find_gateway_wallet(asset: &Asset) -> Option<Address> {
    let is_match = |gateway: &&GatewayDeployment| gateway.network == asset.network && gateway.asset == asset.address;
    parse_evm_address(&BUILT_IN_ASSETS.gateways.iter().find(is_match)?.wallet)
}

/// Returns whether `asset` is a Solana mint of the Token-2022 program, and not of the original token program.
pub(crate) fn is_token_2022(asset: &Asset) -> bool {
    BUILT_IN_ASSETS.token_2022_mints.contains(&asset.address)
}

/// Returns the chain id in the CAIP-2 identifier `network`, or `None` if it is not an EVM network.
pub fn parse_evm_chain_id(network: &str) -> Option<u64> {
    crate::money::parse_atomic_amount(network.strip_prefix("eip155:")?).ok()?.try_into().ok()
}

/// Returns whether the CAIP-2 identifier `network` is a Solana cluster.
pub(crate) fn is_solana_network(network: &str) -> bool {
    network.starts_with("solana:")
}

/// Parses `0x` followed by 40 hex digits. The checksum in the letter case is not verified.
pub fn parse_evm_address(text: &str) -> Option<Address> {
    if text.starts_with("0x") { text.parse().ok() } else { None }
}

/// A Circle Gateway deployment. Its signatures name no token, so each `wallet` is listed with the token it debits.
#[derive(Deserialize)]
struct GatewayDeployment {
    network: String,
    /// The token's checksummed address.
    asset: String,
    wallet: String,
}

/// The contents of `config/assets.json`.
struct BuiltInAssets {
    assets: Vec<Arc<Asset>>,
    gateways: Vec<GatewayDeployment>,
    token_2022_mints: Vec<String>,
    /// The CAIP-2 identifier of each x402 v1 network name.
    v1_networks: HashMap<String, String>,
}

static BUILT_IN_ASSETS: LazyLock<BuiltInAssets> = LazyLock::new(|| {
    #[derive(Deserialize)]
    struct AssetTable {
        assets: Vec<AssetRow>,
        gateways: Vec<GatewayDeployment>,
        token_2022_mints: Vec<String>,
        v1_networks: HashMap<String, String>,
    }
    let table: AssetTable =
        serde_json::from_str(include_str!("../../../config/assets.json")).expect("the built-in asset table is valid");
    let build_asset = |row: AssetRow| Arc::new(row.into_asset().expect("the built-in asset table is valid"));
    BuiltInAssets {
        assets: table.assets.into_iter().map(build_asset).collect(),
        gateways: table.gateways,
        token_2022_mints: table.token_2022_mints,
        v1_networks: table.v1_networks,
    }
});

/// One row of the built-in table, or of `[[assets]]`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct AssetRow {
    network: String,
    asset: String,
    symbol: String,
    decimals: u8,
    price_usd: Option<Usd>,
    #[serde(default)]
    testnet: bool,
    eip712_name: Option<String>,
    eip712_version: Option<String>,
}

/// The reason that an [`AssetRow`] is invalid.
#[derive(Debug, thiserror::Error)]
enum AssetRowError {
    #[error("asset {} is not 0x and forty hex digits", quote_untrusted(.0))]
    InvalidAddress(String),
    #[error("network {} is not an EVM network, such as \"eip155:8453\"", quote_untrusted(.0))]
    NotEvmNetwork(String),
    #[error("price_usd is missing: set it to the price of one whole token, such as \"1\"")]
    MissingPrice,
    #[error("price_usd must be above zero, or no budget would limit payments in this token")]
    ZeroPrice,
    #[error("decimals must be at most {MAX_DECIMALS}")]
    TooManyDecimals,
}

impl AssetRow {
    /// Validates the row. An EVM address is converted to its checksummed form, and the default price is 1 USD.
    fn into_asset(self) -> Result<Asset, AssetRowError> {
        let address = match parse_evm_chain_id(&self.network) {
            Some(_) => parse_evm_address(&self.asset).ok_or(AssetRowError::InvalidAddress(self.asset))?.to_string(),
            None => self.asset,
        };
        let unit_price = self.price_usd.unwrap_or(Usd::ONE);
        if unit_price == Usd::ZERO {
            return Err(AssetRowError::ZeroPrice);
        }
        if self.decimals > MAX_DECIMALS {
            return Err(AssetRowError::TooManyDecimals);
        }

        let Self { network, symbol, decimals, testnet, eip712_name, eip712_version, .. } = self;
        Ok(Asset { network, address, symbol, decimals, unit_price, is_testnet: testnet, eip712_name, eip712_version })
    }
}

/// A validated `[[assets]]` entry, which must be an EVM token with an explicit price.
#[derive(Deserialize)]
#[serde(try_from = "AssetRow")]
struct CustomAsset(Asset);

impl TryFrom<AssetRow> for CustomAsset {
    type Error = AssetRowError;

    fn try_from(mut row: AssetRow) -> Result<Self, AssetRowError> {
        row.network = to_caip2(&row.network).to_owned();
        if parse_evm_chain_id(&row.network).is_none() {
            return Err(AssetRowError::NotEvmNetwork(row.network));
        }
        // A default of 1 USD would undercount a token that is worth more.
        if row.price_usd.is_none() {
            return Err(AssetRowError::MissingPrice);
        }
        row.into_asset().map(Self)
    }
}

impl From<Vec<CustomAsset>> for AssetRegistry {
    fn from(assets: Vec<CustomAsset>) -> Self {
        Self { custom_assets: assets.into_iter().map(|CustomAsset(asset)| Arc::new(asset)).collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{parse_policy, parse_usd};

    #[test]
    fn converts_amounts_with_registered_decimals() {
        let assets = AssetRegistry::default();
        let usdc = assets.find_evm_token(to_caip2("base"), "0x833589fcd6edb6e08f4c7c32d4f71b54bda02913").unwrap();
        assert_eq!(usdc.convert_to_usd(U256::from(10_000)), parse_usd("0.01"));
        let mega = assets.find_evm_token("eip155:4326", "0xFAfDdbb3FC7688494971a79cc65DCa3EF82079E7").unwrap();
        assert_eq!(mega.convert_to_usd(U256::from(10u64.pow(16))), parse_usd("0.01"));
        assert_eq!(assets.find_evm_token("eip155:1", &usdc.address), None);
    }

    #[test]
    fn custom_asset_requires_and_uses_its_price() {
        let address = "0x00000000000000000000000000000000000000ee";
        let row = format!("[[assets]]\nnetwork = 'base'\nasset = '{address}'\nsymbol = 'EURC'\ndecimals = 6\n");
        let euro =
            parse_policy(&format!("{row}price_usd = 1.17")).assets.find_evm_token("eip155:8453", address).unwrap();
        assert_eq!(euro.convert_to_usd(U256::from(10_001)), parse_usd("0.011702"));
        for price in ["", "price_usd = 0"] {
            let error = toml::from_str::<crate::policy::Policy>(&format!("{row}{price}")).unwrap_err();
            assert!(error.message().contains("price_usd"), "{error}");
        }
    }
}
