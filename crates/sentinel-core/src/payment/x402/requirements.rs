//! Decides whether x402 payment requirements are payable.
//!
//! [`PaymentRequirements::parse`] is the only function that decides this. It parses each offer of a challenge, which
//! offer filtering and the wallet then use, and the `accepted` object of each payment. A check that depends only on the
//! offer belongs there or in a function that it calls. The scheme modules check only the signed payload.

use std::sync::Arc;

use alloy_primitives::{Address, U256};
use sentinel_util::text::quote_untrusted;

use super::{X402Scheme, batch, capture::EscrowTerms, gateway, svm};
use crate::{
    asset::{Asset, AssetRegistry, parse_evm_address, to_caip2},
    payment::{
        chain::KnownChain,
        json::{JsonFields, refuse_ambiguous, refuse_unsupported},
        solana::{self, SolanaRecipient},
    },
    refusal::Refusal,
};

/// Payment requirements that sentinel can meter.
pub(in crate::payment) struct PaymentRequirements {
    pub mechanism: PaymentMechanism,
    pub asset: Arc<Asset>,
    /// The payee, as the ledger records it. An offer must state it; the `accepted` object of a payment may omit it.
    pub payee: Option<String>,
    /// The price in atomic units, which `accepted` may also omit.
    pub amount: Option<U256>,
    /// The validity period of a client's signature, or `None` if it has no deadline or the offer states no timeout.
    pub validity_seconds: Option<u64>,
}

/// What a client signs to pay an x402 offer: the scheme, with its transfer method and parameters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PaymentMechanism {
    /// `exact` on an EVM chain.
    Exact(TransferMethod),
    /// `exact` through Circle Gateway: a `TransferWithAuthorization` in the domain of a known Gateway Wallet.
    Gateway(SigningDomain),
    /// `upto` on an EVM chain, which always uses Permit2.
    Upto {
        /// `extra.facilitatorAddress`, which the Permit2 witness names.
        facilitator: Option<Address>,
    },
    /// `auth-capture` on an EVM chain.
    AuthCapture(TransferMethod, Box<EscrowTerms>),
    /// `batch-settlement` on an EVM chain. The transfer method is that of a deposit.
    BatchSettlement(TransferMethod),
    /// `exact` on Solana.
    SolanaExact {
        /// `extra.feePayer`.
        fee_payer: Option<solana_address::Address>,
        /// The lowest version in `extra.transactionVersions` that sentinel decodes: 0 or 1.
        transaction_version: u8,
        /// One entry for each `TransferChecked`, in order: `payTo` with the remainder, then `extra.splits`.
        recipients: Vec<SolanaRecipient>,
    },
    /// `upto` on Solana, which opens a payment channel.
    SolanaUpto,
}

/// How an EVM signature moves tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TransferMethod {
    /// An EIP-3009 authorization, signed in the token's domain.
    Eip3009(SigningDomain),
    /// A Permit2 signature, whose domain depends only on the chain.
    Permit2,
}

/// An EIP-712 domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SigningDomain {
    /// The domain's `name`.
    pub name: String,
    /// The domain's `version`.
    pub version: String,
    /// The domain's `chainId`.
    pub chain_id: u64,
    /// The token, or the Gateway Wallet.
    pub verifying_contract: Address,
}

impl PaymentRequirements {
    /// Parses `offer`, which belongs to a message of x402 `version`.
    ///
    /// # Errors
    ///
    /// Returns the refusal that every payment for `offer` would get.
    pub(crate) fn parse(offer: JsonFields, version: u8, assets: &AssetRegistry) -> Result<Self, Refusal> {
        let (scheme, chain) =
            X402Scheme::resolve(offer.get_string("scheme")?, to_caip2(offer.get_string("network")?), version, assets)?;
        let extra = offer.get_object_or_empty("extra")?;
        let method_name = parse_method_name(extra, scheme, chain)?;
        let asset = chain.find_token(offer.get_string("asset")?)?;
        let amount = parse_amount(offer, scheme, chain)?;
        // Clients handle a malformed timeout differently, and admission checks the signed deadline in any case.
        let timeout_seconds = offer.get_optional_integer("maxTimeoutSeconds").ok().flatten();
        let stated_domain = parse_stated_domain(offer)?;
        let parse_transfer_method = || match method_name {
            Some("permit2") => Ok(TransferMethod::Permit2),
            _ => parse_token_domain(offer, stated_domain, &asset, chain).map(TransferMethod::Eip3009),
        };

        let mechanism = match scheme {
            X402Scheme::Exact if chain.is_solana() => svm::parse_exact_offer(offer, amount)?,
            X402Scheme::Upto if chain.is_solana() => svm::parse_upto_offer(extra)?,
            X402Scheme::Exact if gateway::is_requested(extra)? => {
                PaymentMechanism::Gateway(gateway::parse_domain(extra, version, &asset, chain)?)
            }
            X402Scheme::Exact => PaymentMechanism::Exact(parse_transfer_method()?),
            X402Scheme::Upto => {
                PaymentMechanism::Upto { facilitator: parse_optional_address(extra, "facilitatorAddress")? }
            }
            X402Scheme::AuthCapture => {
                PaymentMechanism::AuthCapture(parse_transfer_method()?, Box::new(EscrowTerms::parse(offer)?))
            }
            X402Scheme::BatchSettlement => {
                batch::check_offer(extra)?;
                PaymentMechanism::BatchSettlement(parse_transfer_method()?)
            }
        };

        let payee = match &mechanism {
            PaymentMechanism::SolanaExact { recipients, .. } if !recipients.is_empty() => {
                Some(solana::format_payee(recipients))
            }
            _ if chain.is_solana() => solana::parse_optional_address(offer, "payTo")?.map(|payee| payee.to_string()),
            _ => parse_optional_address(offer, "payTo")?.map(|payee| payee.to_string()),
        };

        let validity_seconds = match mechanism {
            // A Solana transaction expires with its blockhash, whatever the offer states.
            PaymentMechanism::SolanaExact { .. } | PaymentMechanism::SolanaUpto => None,
            PaymentMechanism::Gateway(_) => timeout_seconds.max(Some(gateway::MIN_VALIDITY_SECONDS)),
            _ => timeout_seconds,
        };
        Ok(Self { mechanism, asset, payee, amount, validity_seconds })
    }
}

impl PaymentMechanism {
    /// Returns the number of recipients in addition to `payTo`.
    pub(crate) fn split_count(&self) -> usize {
        match self {
            Self::SolanaExact { recipients, .. } => recipients.len().saturating_sub(1),
            _ => 0,
        }
    }

    /// Returns the token's own EIP-712 domain, if a client signs in it.
    pub(crate) fn get_token_domain(&self) -> Option<&SigningDomain> {
        match self {
            Self::Exact(TransferMethod::Eip3009(domain))
            | Self::AuthCapture(TransferMethod::Eip3009(domain), _)
            | Self::BatchSettlement(TransferMethod::Eip3009(domain)) => Some(domain),
            _ => None,
        }
    }
}

/// Returns the `x402Version` of `message`, which is a challenge or a payment.
pub(in crate::payment) fn parse_version(message: JsonFields) -> Result<Option<u8>, Refusal> {
    match message.get_optional_integer("x402Version")? {
        None => Ok(None),
        Some(version @ 1..=2) => Ok(Some(version as u8)),
        Some(version) => Err(refuse_unsupported(&format!("x402 version {version}"))),
    }
}

/// Returns the EVM address under `key`, if there is one.
pub(super) fn parse_optional_address(fields: JsonFields, key: &str) -> Result<Option<Address>, Refusal> {
    fields.get_optional_string(key)?.map(|_| fields.get_address(key)).transpose()
}

/// Returns the name and version of the EIP-712 domain in `offer.extra`, if it has both.
pub(super) fn parse_stated_domain<'a>(offer: JsonFields<'a>) -> Result<Option<(&'a str, &'a str)>, Refusal> {
    let extra = offer.get_object_or_empty("extra")?;
    Ok(extra.get_optional_string("name")?.zip(extra.get_optional_string("version")?))
}

/// Returns `extra.assetTransferMethod`. With a method such as `transaction-proof`, the client pays on chain by itself.
fn parse_method_name<'a>(
    extra: JsonFields<'a>,
    scheme: X402Scheme,
    chain: KnownChain,
) -> Result<Option<&'a str>, Refusal> {
    let supported: &[&str] = match scheme {
        X402Scheme::Exact if chain.is_solana() => &["default"],
        X402Scheme::Upto if chain.is_solana() => &["channel"],
        _ => &["eip3009", "permit2"],
    };
    match extra.get_optional_string("assetTransferMethod")? {
        Some(name) if !supported.contains(&name) => {
            Err(refuse_unsupported(&format!("the transfer method {}", quote_untrusted(name))))
        }
        name => Ok(name),
    }
}

/// Returns the price, which x402 v1 calls `maxAmountRequired`. It must fit the integer type that the client signs.
fn parse_amount(offer: JsonFields, scheme: X402Scheme, chain: KnownChain) -> Result<Option<U256>, Refusal> {
    let amount = match (offer.get_optional_u256("amount")?, offer.get_optional_u256("maxAmountRequired")?) {
        (Some(amount), Some(v1_amount)) if amount != v1_amount => {
            return Err(refuse_ambiguous("amount and maxAmountRequired differ"));
        }
        (amount, v1_amount) => amount.or(v1_amount),
    };
    let max_bits = match scheme {
        _ if chain.is_solana() => 64,
        X402Scheme::AuthCapture => 120,
        X402Scheme::BatchSettlement => 128,
        X402Scheme::Exact | X402Scheme::Upto => 256,
    };
    if amount.is_some_and(|amount| amount.bit_len() > max_bits) {
        return Err(offer.build_field_error("amount", format_args!("does not fit in {max_bits} bits")));
    }
    Ok(amount)
}

/// Returns the EIP-712 domain of `asset`: `stated_domain`, which `offer` states, or else the one in the asset table.
fn parse_token_domain(
    offer: JsonFields,
    stated_domain: Option<(&str, &str)>,
    asset: &Asset,
    chain: KnownChain,
) -> Result<SigningDomain, Refusal> {
    let chain_id = chain.get_evm_chain_id()?;
    let token =
        parse_evm_address(&asset.address).ok_or_else(|| offer.build_field_error("asset", "is not an EVM address"))?;
    if let Some(contract) = parse_optional_address(offer.get_object_or_empty("extra")?, "verifyingContract")?
        && contract != token
    {
        return Err(refuse_unsupported(&format!("an authorization for the unknown verifying contract {contract}")));
    }
    let (name, version) = stated_domain.or_else(|| asset.list_domains().next()).ok_or_else(|| {
        refuse_unsupported(&format!("an EIP-3009 payment in {} without extra.name and extra.version", asset.symbol))
    })?;
    Ok(SigningDomain { name: name.into(), version: version.into(), chain_id, verifying_contract: token })
}
