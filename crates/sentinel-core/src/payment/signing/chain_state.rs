//! The JSON-RPC queries that the wallet makes before it signs, and their results.

use alloy_primitives::{Address, Bytes, U128, U256};
use alloy_sol_types::{SolCall, sol};
use serde::Deserialize;
use serde_json::{Value, json};
use solana_transaction::Hash;

use super::solana::parse_blockhash;
use crate::payment::{evm::PERMIT2_ADDRESS, x402::decode_standard_base64};

/// The offset of the little-endian `u64` amount in an SPL token account.
const TOKEN_ACCOUNT_AMOUNT_OFFSET: usize = 64;

sol! {
    function balanceOf(address owner);
    function allowance(address owner, address spender);
    function nonces(address owner);
    function availableBalance(address token, address depositor);
}

/// The values that a node reported. A field is `None` if it was not queried or the query failed.
#[derive(Debug, Default)]
pub struct ChainState {
    pub(super) balance: Option<U256>,
    pub(super) permit2_allowance: Option<U256>,
    pub(super) gateway_deposit: Option<U256>,
    pub(super) permit_nonce: Option<U256>,
    pub(super) blockhash: Option<Hash>,
    pub(super) gas_price: Option<u128>,
}

/// The on-chain balance, allowance or deposit that must cover a payment.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FundingSource {
    Balance,
    Permit2Allowance,
    GatewayDeposit,
}

/// One read-only JSON-RPC request.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeQuery {
    /// The request's `method`.
    pub method: &'static str,
    /// The request's `params`.
    pub params: Value,
    kind: NodeQueryKind,
}

/// The field of [`ChainState`] that a query fills, and the format of its result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum NodeQueryKind {
    EvmBalance,
    SolanaBalance,
    Permit2Allowance,
    GatewayDeposit,
    PermitNonce,
    Blockhash,
    GasPrice,
}

impl ChainState {
    /// Stores the `result` of `query`. A malformed result leaves the value unknown.
    pub fn record_result(&mut self, query: &NodeQuery, result: &Value) {
        match query.kind {
            NodeQueryKind::EvmBalance => self.balance = parse_word(result),
            NodeQueryKind::SolanaBalance => self.balance = parse_token_amount(result).map(U256::from),
            NodeQueryKind::Permit2Allowance => self.permit2_allowance = parse_word(result),
            NodeQueryKind::GatewayDeposit => self.gateway_deposit = parse_word(result),
            NodeQueryKind::PermitNonce => self.permit_nonce = parse_word(result),
            NodeQueryKind::Blockhash => self.blockhash = parse_blockhash(&result["value"]["blockhash"]),
            NodeQueryKind::GasPrice => self.gas_price = U128::deserialize(result).ok().map(|price| price.to()),
        }
    }

    pub(super) fn get_available(&self, source: FundingSource) -> Option<U256> {
        match source {
            FundingSource::Balance => self.balance,
            FundingSource::Permit2Allowance => self.permit2_allowance,
            FundingSource::GatewayDeposit => self.gateway_deposit,
        }
    }
}

impl FundingSource {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Balance => "balance",
            Self::Permit2Allowance => "Permit2 allowance",
            Self::GatewayDeposit => "Circle Gateway deposit",
        }
    }
}

impl NodeQuery {
    pub(super) fn for_evm_balance(token: Address, owner: Address) -> Self {
        Self::for_call(NodeQueryKind::EvmBalance, token, &balanceOfCall { owner })
    }

    pub(super) fn for_permit2_allowance(token: Address, owner: Address) -> Self {
        Self::for_call(NodeQueryKind::Permit2Allowance, token, &allowanceCall { owner, spender: PERMIT2_ADDRESS })
    }

    pub(super) fn for_permit_nonce(token: Address, owner: Address) -> Self {
        Self::for_call(NodeQueryKind::PermitNonce, token, &noncesCall { owner })
    }

    pub(super) fn for_gateway_deposit(gateway: Address, token: Address, depositor: Address) -> Self {
        Self::for_call(NodeQueryKind::GatewayDeposit, gateway, &availableBalanceCall { token, depositor })
    }

    pub(super) fn for_gas_price() -> Self {
        Self { method: "eth_gasPrice", params: json!([]), kind: NodeQueryKind::GasPrice }
    }

    pub(super) fn for_solana_balance(token_account: solana_address::Address) -> Self {
        let slice = json!({ "offset": TOKEN_ACCOUNT_AMOUNT_OFFSET, "length": size_of::<u64>() });
        let options = json!({ "commitment": "confirmed", "encoding": "base64", "dataSlice": slice });
        let params = json!([token_account.to_string(), options]);
        Self { method: "getAccountInfo", params, kind: NodeQueryKind::SolanaBalance }
    }

    pub(super) fn for_blockhash() -> Self {
        let params = json!([{ "commitment": "confirmed" }]);
        Self { method: "getLatestBlockhash", params, kind: NodeQueryKind::Blockhash }
    }

    pub(super) fn is_balance(&self) -> bool {
        matches!(self.kind, NodeQueryKind::EvmBalance | NodeQueryKind::SolanaBalance)
    }

    /// Returns an `eth_call` of `call` on `contract` at the latest block.
    fn for_call(kind: NodeQueryKind, contract: Address, call: &impl SolCall) -> Self {
        let params = json!([{ "to": contract, "data": Bytes::from(call.abi_encode()) }, "latest"]);
        Self { method: "eth_call", params, kind }
    }
}

/// Parses the `result` of an `eth_call` that returns one 256-bit integer.
fn parse_word(result: &Value) -> Option<U256> {
    let bytes = Bytes::deserialize(result).ok()?;
    Some(U256::from_be_bytes::<32>(bytes.as_ref().try_into().ok()?))
}

/// Parses the balance in a `getAccountInfo` `result`. An account that does not exist has a balance of zero.
fn parse_token_amount(result: &Value) -> Option<u64> {
    let account = result.get("value")?;
    if account.is_null() {
        return Some(0);
    }
    let bytes = decode_standard_base64(account["data"][0].as_str()?.as_bytes())?;
    Some(u64::from_le_bytes(bytes.try_into().ok()?))
}
