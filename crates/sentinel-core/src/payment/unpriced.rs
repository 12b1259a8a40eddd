//! The effects of a payment that have no price, and therefore require the owner's approval.

use std::fmt;

use alloy_primitives::{Address, B256, U256};
use serde_json::{Value, json};

/// One effect that no budget can account for.
///
/// An approval is bound to the parameters, so each must have the same value when the agent signs the payment again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum UnpricedEffect {
    /// Submits a transaction that is not a plain stablecoin transfer.
    Transaction {
        /// The identifier under which a block explorer lists the transaction.
        transaction_id: String,
    },
    /// Makes a JSON-RPC call that does not carry exactly one decodable transaction.
    RpcCall {
        /// The JSON-RPC method.
        method: String,
        /// The hash of the method and its parameters.
        call_hash: B256,
    },
    /// Completes a checkout whose total only the merchant knows.
    Checkout {
        /// The hash of the request's contents.
        order_hash: B256,
    },
    /// Grants Permit2 an allowance that exceeds the payment.
    Permit2Allowance {
        /// The allowance in atomic units. `U256::MAX` is unlimited.
        amount: U256,
        /// The address that owns the tokens.
        payer: String,
        /// The token's symbol.
        symbol: String,
        /// The token's network.
        network: String,
    },
    /// Carries an EIP-2612 permit whose signature only a contract can verify.
    SmartWalletPermit {
        /// The address of the smart wallet.
        owner: Address,
    },
    /// Carries an ERC-20 approval transaction with a high network fee.
    HighApprovalFee,
    /// Pays a Tempo network fee that may exceed 0.01 USD.
    HighTempoFee,
    /// Authorizes a Tempo access key.
    AccessKeyAuthorization {
        /// The hash of the encoded key authorization.
        authorization_hash: B256,
    },
    /// Pays a high Solana priority fee.
    PriorityFee {
        /// The maximum fee.
        lamports: u128,
    },
    /// Pays the rent of new Solana token accounts.
    TokenAccountRent {
        /// The number of accounts that the payer funds.
        account_count: usize,
    },
    /// Pays the rent of a Solana payment channel.
    ChannelRent,
}

impl UnpricedEffect {
    /// Returns the effect's key followed by its parameters.
    ///
    /// Stored approvals hold a hash of this value, so changing a key or a parameter requires a ledger migration.
    pub fn to_binding_value(&self) -> Value {
        match self {
            Self::Transaction { transaction_id } => json!(["transaction", transaction_id]),
            Self::RpcCall { method, call_hash } => json!(["rpc_call", method, call_hash.to_string()]),
            Self::Checkout { order_hash } => json!(["checkout", order_hash.to_string()]),
            Self::Permit2Allowance { amount, payer, symbol, network } => {
                json!(["permit2_allowance", amount.to_string(), payer, symbol, network])
            }
            Self::SmartWalletPermit { owner } => json!(["smart_wallet_permit", owner.to_string()]),
            Self::HighApprovalFee => json!(["high_approval_fee"]),
            Self::HighTempoFee => json!(["high_tempo_fee"]),
            Self::AccessKeyAuthorization { authorization_hash } => {
                json!(["access_key_authorization", authorization_hash.to_string()])
            }
            Self::PriorityFee { lamports } => json!(["priority_fee", lamports.to_string()]),
            Self::TokenAccountRent { account_count } => json!(["token_account_rent", account_count.to_string()]),
            Self::ChannelRent => json!(["channel_rent"]),
        }
    }

    /// Returns whether the effect accompanies a transfer that does have a price.
    fn is_side_effect(&self) -> bool {
        !matches!(self, Self::Transaction { .. } | Self::RpcCall { .. } | Self::Checkout { .. })
    }
}

impl fmt::Display for UnpricedEffect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const NO_PRICE: &str = "which sentinel cannot price";
        match self {
            Self::Transaction { transaction_id } => write!(f, "sends transaction {transaction_id}, {NO_PRICE}"),
            Self::RpcCall { method, call_hash } => write!(f, "sends the {method} call {call_hash}, {NO_PRICE}"),
            Self::Checkout { order_hash } => write!(f, "sends the order {order_hash}, {NO_PRICE}"),
            Self::Permit2Allowance { amount, payer, symbol, network } => {
                let amount = if *amount == U256::MAX { "any amount".into() } else { format!("{amount} atomic units") };
                write!(f, "lets Permit2 spend {amount} of {payer}'s {symbol} on {network}")
            }
            Self::SmartWalletPermit { owner } => {
                write!(f, "carries a token permit from the smart wallet {owner}, which sentinel cannot check")
            }
            Self::HighApprovalFee => f.write_str("carries an approval with an unusually high network fee"),
            Self::HighTempoFee => f.write_str("pays a network fee that may be above 0.01 USD"),
            Self::AccessKeyAuthorization { authorization_hash } => {
                write!(f, "grants an access key the authorization {authorization_hash}")
            }
            Self::PriorityFee { lamports } => write!(f, "pays a priority fee of up to {lamports} lamports"),
            Self::TokenAccountRent { account_count } => {
                write!(f, "pays the rent of {account_count} token account(s) in SOL")
            }
            Self::ChannelRent => f.write_str("pays the rent of a channel in SOL"),
        }
    }
}

/// All unpriced effects of one payment, in the order in which they were decoded. It is never empty.
///
/// It displays as a predicate whose subject is "This payment".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnpricedEffects(Vec<UnpricedEffect>);

impl UnpricedEffects {
    /// Returns `None` if `effects` is empty.
    pub fn new(effects: Vec<UnpricedEffect>) -> Option<Self> {
        if effects.is_empty() { None } else { Some(Self(effects)) }
    }

    /// Returns the effects in order.
    pub fn as_slice(&self) -> &[UnpricedEffect] {
        &self.0
    }

    /// Appends `effect`.
    pub fn push(&mut self, effect: UnpricedEffect) {
        self.0.push(effect);
    }
}

impl From<UnpricedEffect> for UnpricedEffects {
    fn from(effect: UnpricedEffect) -> Self {
        Self(vec![effect])
    }
}

impl fmt::Display for UnpricedEffects {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefix = if self.0.iter().all(UnpricedEffect::is_side_effect) { "also " } else { "" };
        let descriptions: Vec<_> = self.0.iter().map(UnpricedEffect::to_string).collect();
        write!(f, "{prefix}{}", descriptions.join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::{UnpricedEffect::*, *};

    #[test]
    fn binding_values_keep_their_stored_format() {
        let hash = B256::repeat_byte(0xab);
        let hash_text = format!("0x{}", "ab".repeat(32));
        let allowance =
            Permit2Allowance { amount: U256::from(17), payer: "P".into(), symbol: "S".into(), network: "N".into() };
        for (effect, expected) in [
            (Transaction { transaction_id: "T".into() }, json!(["transaction", "T"])),
            (RpcCall { method: "sendBundle".into(), call_hash: hash }, json!(["rpc_call", "sendBundle", hash_text])),
            (Checkout { order_hash: hash }, json!(["checkout", hash_text])),
            (allowance, json!(["permit2_allowance", "17", "P", "S", "N"])),
            (
                SmartWalletPermit { owner: Address::repeat_byte(0x11) },
                json!(["smart_wallet_permit", format!("0x{}", "11".repeat(20))]),
            ),
            (HighApprovalFee, json!(["high_approval_fee"])),
            (HighTempoFee, json!(["high_tempo_fee"])),
            (AccessKeyAuthorization { authorization_hash: hash }, json!(["access_key_authorization", hash_text])),
            (PriorityFee { lamports: 100_001 }, json!(["priority_fee", "100001"])),
            (TokenAccountRent { account_count: 2 }, json!(["token_account_rent", "2"])),
            (ChannelRent, json!(["channel_rent"])),
        ] {
            assert_eq!(effect.to_binding_value(), expected);
        }
    }
}
