//! A client for the Ethereum Attestation Service (EAS), which uses the RPC node from the policy.

use std::time::Duration;

use alloy_consensus::{SignableTransaction, TxEip1559};
use alloy_eips::eip2718::Encodable2718;
use alloy_primitives::{Address, B256, Bytes, Signature, U64, U128, U256, keccak256, utils::format_ether};
use alloy_sol_types::{SolCall, SolEvent};
use sentinel_core::{
    attest::{
        eas,
        eas::{
            Attestation, Attested, EAS_ADDRESS, EasContractCall, SCHEMA_REGISTRY_ADDRESS, getAttestationCall,
            getSchemaCall,
        },
    },
    payment::evm::EvmSigner,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::upstream::rpc::{RpcClient, RpcError};

/// The timeout for a transaction to be mined, and again for its effect to be visible. A provider's nodes may lag behind
/// each other.
const CONFIRMATION_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The reason that an attestation cannot be posted or fetched.
#[derive(Debug, thiserror::Error)]
pub enum EasError {
    /// An RPC request failed.
    #[error(transparent)]
    Rpc(#[from] RpcError),
    /// The node serves another chain.
    #[error("the node serves chain {actual}, not {expected}")]
    WrongChain {
        /// The chain ID that the node reported.
        actual: U64,
        /// The required chain ID.
        expected: u64,
    },
    /// A call to this address returned no decodable result.
    #[error("the node shows no EAS contract at {0}")]
    NoContract(Address),
    /// The maximum fee, in wei, exceeds the payer's limit.
    #[error("the fee could reach {} ETH, which is above --max-fee", format_wei_as_ether(*.0))]
    FeeTooHigh(U256),
    /// The payer cannot cover the maximum fee.
    #[error("{account} has {} ETH, and the fee could reach {} ETH", format_wei_as_ether(*balance), format_wei_as_ether(*fee))]
    InsufficientBalance {
        /// The payer's address.
        account: Address,
        /// The payer's balance in wei.
        balance: U256,
        /// The maximum fee in wei.
        fee: U256,
    },
    /// Submission failed, but the transaction may have been broadcast.
    #[error("{cause}. Look up transaction {transaction} before you post again, since it may have been broadcast")]
    SubmissionUncertain {
        /// The transaction's hash.
        transaction: B256,
        /// The error from the submission.
        cause: RpcError,
    },
    /// The outcome of this transaction was not visible within the timeout.
    #[error("the node has not shown the outcome of transaction {0} in {seconds} seconds. Look it up before you post again", seconds = CONFIRMATION_TIMEOUT.as_secs())]
    ConfirmationTimeout(B256),
    /// This transaction was mined but emitted no attestation.
    #[error("transaction {0} was mined, and failed")]
    Reverted(B256),
}

fn format_wei_as_ether(wei: U256) -> String {
    format_ether(wei).trim_end_matches('0').trim_end_matches('.').to_owned()
}

/// A client for the EAS contracts on one chain.
pub struct EasClient {
    rpc: RpcClient,
    chain_id: u64,
}

/// The account that pays for transactions.
pub struct GasPayer<'a> {
    /// The account's key.
    pub signer: &'a EvmSigner,
    /// The limit on the fee of one transaction, regardless of the prices that the node quotes.
    pub max_fee_wei: U256,
}

/// The transactions that created an attestation.
#[derive(Serialize)]
pub struct PostedAttestation {
    /// The transaction that registered the schema, or `None` if it was already registered.
    pub schema_transaction: Option<B256>,
    /// The transaction that created the attestation.
    pub transaction: B256,
    /// The number of the block that contains `transaction`.
    pub block: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EasBlockHeader {
    base_fee_per_gas: U128,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EasTransactionReceipt {
    transaction_hash: B256,
    block_number: U64,
    status: U64,
    logs: Vec<EasEventLog>,
}

#[derive(Deserialize)]
struct EasEventLog {
    address: Address,
    topics: Vec<B256>,
    data: Bytes,
}

impl EasClient {
    /// Creates a client after checking that the node behind `rpc` serves `chain_id`.
    pub async fn connect(rpc: RpcClient, chain_id: u64) -> Result<Self, EasError> {
        match rpc.call_method("eth_chainId", json!([])).await? {
            actual if actual == U64::from(chain_id) => Ok(Self { rpc, chain_id }),
            actual => Err(EasError::WrongChain { actual, expected: chain_id }),
        }
    }

    /// Returns the attestation `uid`. An unknown `uid` returns a record of zeros.
    pub async fn fetch_attestation(&self, uid: B256) -> Result<Attestation, EasError> {
        self.call_view_function(EAS_ADDRESS, getAttestationCall { uid }).await
    }

    /// Registers the schema if necessary, sends `attestation`, and returns the transactions with the record read back
    /// from the chain.
    pub async fn post_attestation(
        &self,
        attestation: &EasContractCall,
        payer: &GasPayer<'_>,
    ) -> Result<(PostedAttestation, Attestation), EasError> {
        let mut nonce: U64 =
            self.rpc.call_method("eth_getTransactionCount", json!([payer.signer.address(), "pending"])).await?;
        let mut schema_transaction = None;
        if !self.has_schema().await? {
            // The status is ignored: the transaction reverts if someone else has just registered the schema.
            let transaction =
                self.send_transaction(&eas::build_registration_call(), nonce, payer).await?.transaction_hash;
            poll_until_confirmed(transaction, async || {
                self.has_schema().await.ok().filter(|is_registered| *is_registered)
            })
            .await?;
            schema_transaction = Some(transaction);
            nonce = nonce.saturating_add(U64::ONE);
        }

        let EasTransactionReceipt { transaction_hash: transaction, block_number, status, logs } =
            self.send_transaction(attestation, nonce, payer).await?;
        if status != U64::ONE {
            return Err(EasError::Reverted(transaction));
        }
        let mut events = logs
            .iter()
            .filter(|log| log.address == EAS_ADDRESS)
            .filter_map(|log| Attested::decode_raw_log(log.topics.iter().copied(), &log.data).ok());
        let uid = events.next().ok_or(EasError::Reverted(transaction))?.uid;
        let record = poll_until_confirmed(transaction, async || {
            self.fetch_attestation(uid).await.ok().filter(|record| record.uid == uid)
        });
        Ok((PostedAttestation { schema_transaction, transaction, block: block_number.to() }, record.await?))
    }

    async fn has_schema(&self) -> Result<bool, EasError> {
        let uid = eas::compute_schema_uid();
        Ok(self.call_view_function(SCHEMA_REGISTRY_ADDRESS, getSchemaCall { uid }).await?.uid == uid)
    }

    async fn call_view_function<C: SolCall>(&self, to: Address, call: C) -> Result<C::Return, EasError> {
        let call = EasContractCall { to, data: call.abi_encode().into() };
        let return_data: Bytes = self.rpc.call_method("eth_call", json!([call, "latest"])).await?;
        C::abi_decode_returns(&return_data).or(Err(EasError::NoContract(to)))
    }

    /// Signs and submits `call`, and waits for its receipt.
    async fn send_transaction(
        &self,
        call: &EasContractCall,
        nonce: U64,
        payer: &GasPayer<'_>,
    ) -> Result<EasTransactionReceipt, EasError> {
        let unsigned = self.build_transaction(call, nonce, payer).await?;
        let signature = Signature::from_raw(&payer.signer.sign_digest(unsigned.signature_hash()))
            .expect("a signature consists of r, s and v");
        let raw = Bytes::from(unsigned.into_signed(signature).encoded_2718());
        let transaction = keccak256(&raw);
        if let Err(cause) = self.rpc.call_method::<B256>("eth_sendRawTransaction", json!([raw])).await {
            // The response may have been lost, or the node may have rejected a duplicate of an accepted transaction.
            let lookup = self.rpc.call_method::<Value>("eth_getTransactionByHash", json!([transaction])).await;
            if !lookup.is_ok_and(|response| response.is_object()) {
                return Err(EasError::SubmissionUncertain { transaction, cause });
            }
        }
        poll_until_confirmed(transaction, async || {
            let receipt =
                self.rpc.call_method::<EasTransactionReceipt>("eth_getTransactionReceipt", json!([transaction])).await;
            receipt.ok().filter(|receipt| receipt.transaction_hash == transaction)
        })
        .await
    }

    /// Builds the transaction for `call`, with margins for 20% more gas and a doubled base fee. The unused margin is
    /// not charged.
    async fn build_transaction(
        &self,
        call: &EasContractCall,
        nonce: U64,
        payer: &GasPayer<'_>,
    ) -> Result<TxEip1559, EasError> {
        let account = payer.signer.address();
        let request = json!([{ "from": account, "to": call.to, "data": call.data }]);
        let gas = self.rpc.call_method::<U64>("eth_estimateGas", request).await?.to::<u64>();
        let tip = self.rpc.call_method::<U128>("eth_maxPriorityFeePerGas", json!([])).await?.to::<u128>();
        let block: EasBlockHeader = self.rpc.call_method("eth_getBlockByNumber", json!(["latest", false])).await?;
        let gas_limit = gas.saturating_add(gas / 5);
        let max_fee_per_gas = block.base_fee_per_gas.to::<u128>().saturating_mul(2).saturating_add(tip);

        let fee = U256::from(gas_limit) * U256::from(max_fee_per_gas);
        if fee > payer.max_fee_wei {
            return Err(EasError::FeeTooHigh(fee));
        }
        let balance = self.rpc.call_method("eth_getBalance", json!([account, "latest"])).await?;
        if fee > balance {
            return Err(EasError::InsufficientBalance { account, balance, fee });
        }
        Ok(TxEip1559 {
            chain_id: self.chain_id,
            nonce: nonce.to(),
            gas_limit,
            max_fee_per_gas,
            max_priority_fee_per_gas: tip,
            to: call.to.into(),
            input: call.data.clone(),
            ..TxEip1559::default()
        })
    }
}

/// Calls `poll` until it returns a value or [`CONFIRMATION_TIMEOUT`] expires. `transaction` is already broadcast, so
/// callers retry after RPC errors.
async fn poll_until_confirmed<T>(transaction: B256, poll: impl AsyncFn() -> Option<T>) -> Result<T, EasError> {
    let deadline = Instant::now() + CONFIRMATION_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(value) = poll().await {
            return Ok(value);
        }
        sleep(POLL_INTERVAL).await;
    }
    Err(EasError::ConfirmationTimeout(transaction))
}
