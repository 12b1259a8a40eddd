//! Resolves the network and the token of a payment in the asset registry.

use std::{fmt::Display, sync::Arc};

use sentinel_util::text::quote_untrusted;

use super::json::refuse_unsupported;
use crate::{
    asset::{Asset, AssetRegistry, is_solana_network, parse_evm_chain_id},
    refusal::{Refusal, RefusalCode},
};

/// A network on which the registry has at least one token.
#[derive(Clone, Copy)]
pub(crate) struct KnownChain<'a> {
    /// The network's CAIP-2 identifier.
    pub network: &'a str,
    assets: &'a AssetRegistry,
}

impl<'a> KnownChain<'a> {
    /// Returns the chain with the CAIP-2 identifier `network`, or an `unknown_network` refusal.
    pub(crate) fn from_network(network: &str, assets: &'a AssetRegistry) -> Result<Self, Refusal> {
        let asset = assets.iter().find(|asset| asset.network == network);
        asset.map(|asset| Self { network: &asset.network, assets }).ok_or_else(|| {
            RefusalCode::UnknownNetwork
                .with_message(format!("Sentinel knows no token on network {}.", quote_untrusted(network)))
        })
    }

    pub(crate) fn from_evm_chain_id(chain_id: u64, assets: &'a AssetRegistry) -> Result<Self, Refusal> {
        Self::from_network(&format!("eip155:{chain_id}"), assets)
    }

    pub(crate) fn is_solana(self) -> bool {
        is_solana_network(self.network)
    }

    /// Returns the EIP-155 chain id, or a refusal if this is not an EVM chain.
    pub(crate) fn get_evm_chain_id(self) -> Result<u64, Refusal> {
        parse_evm_chain_id(self.network)
            .ok_or_else(|| refuse_unsupported(&format!("this form of payment on {}", self.network)))
    }

    pub(crate) fn iter_tokens(self) -> impl Iterator<Item = &'a Arc<Asset>> {
        self.assets.iter_by_network(self.network)
    }

    /// Returns the token at `address`, or an `unknown_asset` refusal. Only Solana addresses are case-sensitive.
    pub(crate) fn find_token(self, address: &str) -> Result<Arc<Asset>, Refusal> {
        let token = if self.is_solana() {
            self.iter_tokens().find(|asset| asset.address == address).cloned()
        } else {
            self.assets.find_evm_token(self.network, address)
        };
        token.ok_or_else(|| {
            let address = quote_untrusted(address);
            let network = self.network;
            RefusalCode::UnknownAsset
                .with_message(format!("Sentinel does not know the value of token {address} on {network}."))
        })
    }

    /// Returns the refusal for a signature that `signer` did not make over the stated terms.
    pub(crate) fn build_signature_mismatch(self, signer: impl Display) -> Refusal {
        RefusalCode::SignatureMismatch.with_message(format!(
            "The signature was not made by {signer} over these terms in a known token on {}, so it cannot be priced.",
            self.network
        ))
    }
}
