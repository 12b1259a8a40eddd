//! Decodes signed Ethereum transactions that only call `transfer` or `approve` on a token.

use alloy_consensus::{Transaction, TxEnvelope};
use alloy_eips::eip2718::Decodable2718;
use alloy_primitives::{Address, B256, U256};
use alloy_sol_types::{SolCall, sol};

use super::{authorization::EvmSignature, evm};

/// The highest fee that needs no approval, 0.005 of the chain's native currency, for which sentinel has no price.
const MAX_FEE_WEI: u128 = 5_000_000_000_000_000;

sol! {
    function transfer(address to, uint256 amount);
    function approve(address spender, uint256 amount);
}

/// The ERC-20 function that a transaction calls.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TokenAction {
    Transfer,
    Approve,
}

/// A signed transaction that calls one ERC-20 function.
pub(crate) struct TokenCall {
    pub chain_id: u64,
    pub sender: Address,
    pub token: Address,
    pub action: TokenAction,
    /// The recipient or the spender.
    pub counterparty: Address,
    pub amount: U256,
    /// Whether the maximum network fee exceeds [`MAX_FEE_WEI`].
    pub has_high_fee: bool,
    /// Identifies the signed transaction. See `Payment::fingerprint`.
    pub fingerprint: B256,
}

impl TokenCall {
    /// Decodes the EIP-2718 transaction in `bytes`. Returns `None` if it is invalid or has any other effect.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let transaction = TxEnvelope::decode_2718_exact(bytes).ok()?;
        // A blob transaction has an additional fee, and an EIP-7702 delegation grants control of the whole account.
        let is_plain = transaction.is_legacy() || transaction.is_eip2930() || transaction.is_eip1559();
        if !is_plain || !transaction.value().is_zero() {
            return None;
        }

        let input = transaction.input();
        let (action, counterparty, amount) = if let Some(transferCall { to, amount }) = decode_call_arguments(input) {
            (TokenAction::Transfer, to, amount)
        } else {
            let approveCall { spender, amount } = decode_call_arguments(input)?;
            (TokenAction::Approve, spender, amount)
        };

        let digest = transaction.signature_hash();
        let signature = EvmSignature(transaction.signature().as_bytes().into());
        let sender = evm::recover_signer(digest, &signature.0)?;
        Some(Self {
            // A transaction without a chain id is valid on every chain, so its token cannot be identified.
            chain_id: transaction.chain_id()?,
            sender,
            token: transaction.to()?,
            action,
            counterparty,
            amount,
            has_high_fee: transaction.max_fee_per_gas().saturating_mul(transaction.gas_limit().into()) > MAX_FEE_WEI,
            fingerprint: signature.compute_fingerprint(sender, digest),
        })
    }
}

/// Returns the arguments of the call `C`, if `input` is its canonical ABI encoding.
pub(crate) fn decode_call_arguments<C: SolCall>(input: &[u8]) -> Option<C> {
    C::abi_decode(input).ok().filter(|call| call.abi_encode() == input)
}
