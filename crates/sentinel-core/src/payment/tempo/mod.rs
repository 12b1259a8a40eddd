//! Payments on the Tempo blockchain: token transfers and TIP-1034 payment channels, in Tempo's own transaction type.

pub(super) mod channel;
pub(super) mod envelope;
pub(super) mod transfer;

use self::envelope::TempoTransaction;
use super::{Payment, chain::KnownChain, json::refuse_unsupported, signed::SignedPayment};
use crate::{
    asset::{AssetRegistry, parse_evm_chain_id},
    refusal::Refusal,
};

/// The chain id of Tempo's mainnet, which an MPP challenge without `chainId` refers to.
pub(super) const MAINNET_CHAIN_ID: u64 = 4217;
const TESTNET_CHAIN_ID: u64 = 42431;

/// What a payment on Tempo does. The ledger stores it as the payment's `method`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TempoOperation {
    /// A signed transaction with one transfer.
    Transfer,
    /// A signed transaction with several transfers of one token.
    SplitTransfer,
    /// The hash of a transfer that the client has already broadcast.
    Hash,
    /// A signature that identifies the account for a charge of zero.
    Proof,
    /// A signed transaction that opens a channel with a deposit.
    Open,
    /// A signed transaction that adds to a channel's deposit.
    TopUp,
    /// A signature over the cumulative amount that the payee may claim from a channel.
    Voucher,
    /// A final voucher, with the authorization to close its channel.
    Close,
    /// A signed transaction that requests or withdraws the unspent part of a deposit.
    Withdraw,
}

impl TempoOperation {
    const ALL: [Self; 9] = [
        Self::Transfer,
        Self::SplitTransfer,
        Self::Hash,
        Self::Proof,
        Self::Open,
        Self::TopUp,
        Self::Voucher,
        Self::Close,
        Self::Withdraw,
    ];

    /// Returns the operation of `payment`, or `None` if it is not a Tempo payment.
    pub fn from_payment(payment: &Payment) -> Option<Self> {
        Self::ALL.into_iter().find(|operation| operation.as_str() == payment.method)
    }

    /// Returns the value of [`Payment::method`] for this operation.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Transfer => "tempo/transaction",
            Self::SplitTransfer => "tempo/split",
            Self::Hash => "tempo/hash",
            Self::Proof => "tempo/proof",
            Self::Open => "tempo/open",
            Self::TopUp => "tempo/top-up",
            Self::Voucher => "tempo/voucher",
            Self::Close => "tempo/close",
            Self::Withdraw => "tempo/withdraw",
        }
    }

    /// Returns whether the operation is a transfer or its hash. The `nonce` of these payments is the transaction hash.
    pub fn is_transfer(self) -> bool {
        matches!(self, Self::Transfer | Self::SplitTransfer | Self::Hash)
    }
}

/// Returns whether the CAIP-2 identifier `network` is Tempo's mainnet or testnet.
pub fn is_tempo_network(network: &str) -> bool {
    matches!(parse_evm_chain_id(network), Some(MAINNET_CHAIN_ID | TESTNET_CHAIN_ID))
}

/// Returns the Tempo network with `chain_id`. Another chain may give the same transaction type another meaning.
pub(super) fn get_chain(chain_id: u64, assets: &AssetRegistry) -> Result<KnownChain<'_>, Refusal> {
    match chain_id {
        MAINNET_CHAIN_ID | TESTNET_CHAIN_ID => KnownChain::from_evm_chain_id(chain_id, assets),
        _ => Err(refuse_unsupported(&format!("a Tempo transaction on chain {chain_id}"))),
    }
}

/// Prices a signed transaction that is sent to a node: transfers of one token, or one call to the channel escrow.
pub(super) fn price_transaction(bytes: &[u8], assets: &AssetRegistry) -> Result<SignedPayment, Refusal> {
    let transaction = TempoTransaction::decode(bytes, assets)?;
    match channel::EscrowCall::decode(&transaction) {
        Some(call) => call.price_deposit(&transaction),
        None => transfer::price_transfers(&transaction).map(|(signed, _)| signed),
    }
}
