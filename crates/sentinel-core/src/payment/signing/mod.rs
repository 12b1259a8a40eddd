//! Signs payments in wallet mode, as the official x402 and MPP clients do.
//!
//! An [`Offer`] becomes a [`SignableOffer`] only after the validation that metering also applies, and its parsed terms
//! are what is signed. This module does no I/O: a signable offer lists its node queries, and the caller supplies the
//! results, the time and a random seed.

mod chain_state;
mod evm;
mod keys;
mod mpp;
mod solana;
mod tempo;
#[cfg(test)]
mod tests;
mod x402;

use alloy_primitives::{B256, U256, keccak256};
use http::HeaderMap;
use jiff::Timestamp;

use self::{chain_state::FundingSource, mpp::MppCharge, x402::X402Offer};
pub use self::{
    chain_state::{ChainState, NodeQuery},
    evm::{EvmTransfer, SignedMessage},
    keys::{SolanaSigner, WalletKeys},
};
use super::{
    PaymentTerms,
    challenge::{Challenge, Offer},
    credential::PaymentCredential,
    http_auth::AuthChallenges,
};
use crate::{asset::AssetRegistry, refusal::Refusal};

/// The validity of a signature whose offer states none. It is the SDKs' default.
pub const DEFAULT_VALIDITY_SECONDS: u64 = 300;

/// The reason that the wallet does not sign an offer.
#[derive(Debug, thiserror::Error)]
pub enum SigningError {
    /// Validation refused the offer, or a field that only a signer needs is malformed.
    #[error("{}", .0.message.trim_end_matches('.'))]
    Refused(Refusal),
    /// The offer can be metered, but the wallet has no signer for it.
    #[error("wallet mode does not sign {0}")]
    Unsupported(&'static str),
    /// `[wallet]` has no key for this family of chains.
    #[error("[wallet] has no {0} key")]
    MissingKey(&'static str),
    /// The MPP challenge's `expires` is in the past.
    #[error("the MPP challenge expired at {0}")]
    Expired(Timestamp),
    /// Neither the offer nor a node supplied a blockhash for this network.
    #[error("the offer has no recentBlockhash, and no node under [rpc] returned one for {0}")]
    MissingBlockhash(String),
    /// The node reports less than the offer's amount.
    #[error(
        "the wallet's {source_name} is {available} atomic units of {symbol} on {network}, \
         and the offer needs {required}"
    )]
    InsufficientFunds {
        /// The balance, allowance or deposit that is too low.
        source_name: &'static str,
        /// The token's symbol.
        symbol: Box<str>,
        /// The token's network.
        network: Box<str>,
        /// The amount that the node reports, in atomic units.
        available: U256,
        /// The offer's amount.
        required: U256,
    },
}

impl From<Refusal> for SigningError {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

/// Whether a payment can be expected to settle.
#[derive(Debug, PartialEq, Eq)]
pub enum FundingStatus {
    /// A node confirmed the funds, or the payment needs only a token balance.
    Expected,
    /// The payment needs this allowance or deposit, which no node confirmed.
    Unconfirmed(&'static str),
}

/// The order of preference between offers of equal price, most preferred first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OfferPreference {
    /// An MPP `evm` charge from a seller that uses the mppx SDK. Such a seller may reject an x402 payment that lacks
    /// the SDK's own binding to the route.
    MppxEvmCharge,
    /// A transfer from the token balance, in x402.
    X402Transfer,
    /// An MPP charge whose network fee the seller pays.
    MppCharge,
    /// A payment from a Permit2 allowance or a Gateway deposit.
    Prefunded,
    /// A Tempo charge whose network fee the wallet pays.
    UnsponsoredCharge,
}

/// A payable offer for which the wallet has a key and a signer.
pub struct SignableOffer<'a> {
    /// The validated offer.
    pub offer: Offer,
    /// The rank among offers of equal price.
    pub preference: OfferPreference,
    protocol: OfferProtocol<'a>,
}

enum OfferProtocol<'a> {
    X402(X402Offer<'a>),
    Mpp(MppCharge<'a>),
}

/// The inputs of a signature that do not come from the offer.
pub struct SigningContext<'a> {
    /// The results of the offer's node queries.
    pub chain_state: &'a ChainState,
    /// Secret randomness, used for one payment only.
    pub seed: B256,
    /// The current time.
    pub now: Timestamp,
}

/// Returns each offer of a 402 response as a signable offer, or the reason that the wallet cannot sign it.
/// `x402_challenge` is the response's x402 challenge, and `headers` holds its MPP challenges.
pub fn list_signable_offers<'a>(
    keys: &'a WalletKeys,
    x402_challenge: Option<&Challenge>,
    headers: &HeaderMap,
    assets: &AssetRegistry,
) -> Vec<Result<SignableOffer<'a>, SigningError>> {
    let x402_challenge = x402_challenge.and_then(|challenge| x402::ParsedX402Challenge::parse(challenge, assets));
    let is_mppx_seller = x402_challenge.as_ref().is_some_and(|challenge| challenge.has_extension("mppx"));
    let x402_offers = x402_challenge.into_iter().flat_map(|challenge| challenge.list_signable_offers(keys));
    let mpp_challenges = AuthChallenges::from_headers(headers).list_mpp_parameters();
    let mpp_offers =
        mpp_challenges.into_iter().map(|json| mpp::build_signable_offer(keys, &json?, is_mppx_seller, assets));
    x402_offers.chain(mpp_offers).collect()
}

impl SignableOffer<'_> {
    /// Returns the node queries to run before signing. The token balance is used only to choose between offers, so
    /// it is queried only if `has_alternatives`.
    pub fn list_queries(&self, has_alternatives: bool) -> Vec<NodeQuery> {
        let mut queries = match &self.protocol {
            OfferProtocol::X402(offer) => offer.list_queries(),
            OfferProtocol::Mpp(charge) => charge.list_queries(),
        };
        queries.retain(|query| has_alternatives || !query.is_balance());
        queries
    }

    /// Checks the offer's amount against the balance, allowance or deposit in `chain_state`.
    pub fn check_funding(&self, chain_state: &ChainState) -> Result<FundingStatus, SigningError> {
        let PaymentTerms { asset, atomic_amount, .. } = &self.offer.terms;
        let prerequisite = match &self.protocol {
            OfferProtocol::X402(offer) => offer.get_prerequisite(chain_state),
            OfferProtocol::Mpp(_) => None,
        };
        for source in [FundingSource::Balance].into_iter().chain(prerequisite) {
            match chain_state.get_available(source) {
                Some(available) if available < *atomic_amount => {
                    return Err(SigningError::InsufficientFunds {
                        source_name: source.as_str(),
                        symbol: asset.symbol.as_str().into(),
                        network: asset.network.as_str().into(),
                        available,
                        required: *atomic_amount,
                    });
                }
                None if source != FundingSource::Balance => return Ok(FundingStatus::Unconfirmed(source.as_str())),
                _ => {}
            }
        }
        Ok(FundingStatus::Expected)
    }

    /// Signs the offer, and returns the request header that carries the payment.
    pub fn sign_payment(&self, context: &SigningContext) -> Result<PaymentCredential, SigningError> {
        match &self.protocol {
            OfferProtocol::X402(offer) => offer.sign_payment(&self.offer, context),
            OfferProtocol::Mpp(charge) => charge.sign_payment(context),
        }
    }
}

impl SigningContext<'_> {
    /// Derives a random value for `purpose` from the seed. Publishing one value, such as a nonce, does not reveal the
    /// others.
    fn derive_random(&self, purpose: &str) -> B256 {
        keccak256([self.seed.as_slice(), purpose.as_bytes()].concat())
    }

    fn get_unix_seconds(&self) -> u64 {
        self.now.as_second().max(0).cast_unsigned()
    }
}
