//! Finds the amount that an `upto` payment was actually charged.
//!
//! Permit2 does not log nonces, and a seller could report any cheap transaction. A transaction is therefore accepted
//! only if it is a successful call to the `upto` proxy with this payer's nonce, which can occur only once.

use alloy_primitives::{Address, B256, Bytes, U64, U256};
use alloy_sol_types::{SolCall, SolEvent, sol};
use sentinel_core::payment::evm::UPTO_PERMIT2_PROXY;
use sentinel_ledger::payments::PaymentRecord;
use sentinel_net::upstream::rpc::RpcError;
use serde::Deserialize;
use serde_json::json;

use super::{
    chain::{ChainError, ChainSnapshot, SignedAuthorization},
    log_search::LogSearch,
};

/// The maximum number of payer-to-payee transfers that are examined when the seller reported no valid transaction.
const MAX_CANDIDATES: usize = 64;
/// How far a settlement's timestamp may precede the payment's admission, because the clocks differ.
const CLOCK_SKEW_SECONDS: u64 = 60;

sol! {
    struct Permitted { address token; uint256 amount; }
    struct Permit { Permitted permitted; uint256 nonce; uint256 deadline; }
    struct Witness { address to; address facilitator; uint256 validAfter; }
    struct TokenPermit { uint256 value; uint256 deadline; bytes32 r; bytes32 s; uint8 v; }

    function settle(Permit permit, uint256 amount, address owner, Witness witness, bytes signature);
    function settleWithPermit(
        TokenPermit tokenPermit, Permit permit, uint256 amount, address owner, Witness witness, bytes signature
    );
    event Transfer(address indexed from, address indexed to, uint256 value);
}

/// The verified settlement of an `upto` payment.
pub(crate) struct SettledCharge {
    pub(crate) transaction_hash: B256,
    pub(crate) amount_atomic: U256,
}

#[derive(Deserialize)]
struct EthTransaction {
    to: Option<Address>,
    input: Bytes,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EthReceipt {
    status: U64,
    block_number: U64,
    logs: Vec<EthLog>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EthLog {
    address: Address,
    topics: Vec<B256>,
    data: Bytes,
    transaction_hash: B256,
}

/// Returns the settlement of `payment`, if it is found. It checks the transaction that the seller reported, and then
/// the payer's transfers to the payee during the validity period.
pub(crate) async fn find_charge(
    chain: &ChainSnapshot,
    payment: &PaymentRecord,
    authorization: &SignedAuthorization,
) -> Result<Option<SettledCharge>, ChainError> {
    if let Some(reported_hash) = payment.transaction.as_ref().and_then(|hash| hash.parse().ok())
        && let Some(charge) = verify_transaction_charge(chain, reported_hash, authorization).await?
    {
        return Ok(Some(charge));
    }
    let Ok(pay_to) = payment.pay_to.parse::<Address>() else { return Ok(None) };
    let first_block = chain
        .find_first_block_after(payment.timestamp.as_second().cast_unsigned().saturating_sub(CLOCK_SKEW_SECONDS))
        .await?;
    let last_block = chain.find_first_block_after(authorization.deadline).await?.max(first_block);
    let filter = json!({
        "address": authorization.token,
        "topics": [Transfer::SIGNATURE_HASH, authorization.payer.into_word(), pay_to.into_word()],
    });
    let mut search = LogSearch::new(chain, filter, first_block..=last_block);
    let mut remaining_candidates = MAX_CANDIDATES;
    while remaining_candidates > 0
        && let Some(logs) = search.fetch_next_page::<EthLog>().await?
    {
        for log in logs.iter().take(remaining_candidates) {
            if let Some(charge) = verify_transaction_charge(chain, log.transaction_hash, authorization).await? {
                return Ok(Some(charge));
            }
        }
        remaining_candidates = remaining_candidates.saturating_sub(logs.len());
    }
    Ok(None)
}

/// Returns the charge in `transaction_hash` if that is a successful, finalized settlement of `authorization` whose
/// token transfers sum to the settled amount.
async fn verify_transaction_charge(
    chain: &ChainSnapshot,
    transaction_hash: B256,
    authorization: &SignedAuthorization,
) -> Result<Option<SettledCharge>, RpcError> {
    let transaction: Option<EthTransaction> =
        chain.rpc_client.call_method("eth_getTransactionByHash", json!([transaction_hash])).await?;
    let Some(amount_atomic) = transaction.and_then(|transaction| decode_settled_amount(&transaction, authorization))
    else {
        return Ok(None);
    };
    let receipt: Option<EthReceipt> =
        chain.rpc_client.call_method("eth_getTransactionReceipt", json!([transaction_hash])).await?;
    let is_final =
        |receipt: &EthReceipt| receipt.status == U64::ONE && receipt.block_number <= chain.finalized_block.number;
    let Some(receipt) = receipt.filter(is_final) else { return Ok(None) };
    let transferred = receipt
        .logs
        .iter()
        .filter(|log| log.address == authorization.token)
        .filter_map(|log| Transfer::decode_raw_log(&log.topics, &log.data).ok())
        .filter(|transfer| transfer.from == authorization.payer)
        .fold(U256::ZERO, |sum, transfer| sum.saturating_add(transfer.value));
    Ok((transferred == amount_atomic).then_some(SettledCharge { transaction_hash, amount_atomic }))
}

/// Returns the amount that `transaction` settles, or `None` unless it calls the `upto` proxy with `authorization`.
fn decode_settled_amount(transaction: &EthTransaction, authorization: &SignedAuthorization) -> Option<U256> {
    if transaction.to != Some(UPTO_PERMIT2_PROXY) {
        return None;
    }
    let settleCall { permit, owner, amount, .. } = settleCall::abi_decode(&transaction.input).ok().or_else(|| {
        let settleWithPermitCall { permit, amount, owner, witness, signature, .. } =
            settleWithPermitCall::abi_decode(&transaction.input).ok()?;
        Some(settleCall { permit, amount, owner, witness, signature })
    })?;
    let is_same_authorization = owner == authorization.payer
        && permit.nonce == authorization.nonce
        && permit.permitted.token == authorization.token;
    is_same_authorization.then_some(amount)
}
