//! Queries an EVM chain at one finalized block. The time and the state both come from that block, so they are
//! consistent.

use alloy_primitives::{Address, B256, Bytes, U64, U256};
use alloy_sol_types::{SolCall, sol};
use jiff::Timestamp;
use sentinel_core::payment::evm::PERMIT2_ADDRESS;
use sentinel_ledger::payments::PaymentRecord;
use sentinel_net::upstream::rpc::{RpcClient, RpcError};
use serde::Deserialize;
use serde_json::json;

use super::log_search::{LogPageSize, MAX_LOG_REQUESTS};

/// How far the finalized block's timestamp may be ahead of the local clock.
const MAX_SKEW_SECONDS: u64 = 300;

/// The initial stride of a backward search for a block by timestamp, and the factor by which each step increases it.
const INITIAL_STRIDE_BLOCKS: u64 = 256;
const STRIDE_GROWTH_FACTOR: u64 = 4;

sol! {
    function authorizationState(address authorizer, bytes32 nonce);
    function nonceBitmap(address owner, uint256 word);
    function totalSupply();
}

/// The reason that a payment's status cannot be determined.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ChainError {
    #[error(transparent)]
    Rpc(#[from] RpcError),
    #[error("the node serves chain {actual}, not {expected}")]
    WrongChain { actual: U64, expected: u64 },
    #[error("the node's finalized block is dated in the future; check this machine's clock")]
    FutureBlock,
    #[error("the node shows no working contract at {0}")]
    NoContract(Address),
    #[error("its record names no EVM authorization")]
    InvalidAuthorization,
    #[error("the node's block range limit would require more than {MAX_LOG_REQUESTS} eth_getLogs requests")]
    LogRequestLimit,
    /// The nonce is used, and the search for the `upto` charge failed.
    #[error("cannot look up its charge: {0}")]
    ChargeLookup(Box<ChainError>),
}

impl ChainError {
    /// Returns whether the error affects only one payment, so that the node can still be queried about others.
    pub(crate) fn is_payment_specific(&self) -> bool {
        match self {
            Self::Rpc(error) => error.is_request_rejected(),
            Self::NoContract(_) | Self::InvalidAuthorization | Self::LogRequestLimit | Self::ChargeLookup(_) => true,
            Self::WrongChain { .. } | Self::FutureBlock => false,
        }
    }

    /// Returns whether the node sent an invalid response, which makes its earlier responses untrustworthy too.
    pub(crate) fn is_invalid_response(&self) -> bool {
        matches!(self, Self::Rpc(RpcError::InvalidResponse(_)))
    }
}

/// The fields of a signed EIP-3009 or Permit2 authorization that identify it on chain.
pub(crate) struct SignedAuthorization {
    pub(crate) token: Address,
    pub(crate) payer: Address,
    pub(crate) nonce: U256,
    pub(crate) is_permit2: bool,
    pub(crate) deadline: u64,
}

impl SignedAuthorization {
    /// Parses the authorization from `payment`, or returns `None` if it is not an EVM payment.
    pub(crate) fn from_record(payment: &PaymentRecord) -> Option<Self> {
        Some(Self {
            token: payment.asset.parse().ok()?,
            payer: payment.payer.parse().ok()?,
            nonce: payment.nonce.parse().ok()?,
            is_permit2: payment.method == "permit2",
            deadline: payment.valid_before.try_into().ok()?,
        })
    }
}

#[derive(Deserialize)]
pub(crate) struct BlockHeader {
    pub number: U64,
    pub hash: B256,
    pub timestamp: U64,
}

/// An RPC client pinned to one finalized block.
pub(crate) struct ChainSnapshot {
    pub(crate) rpc_client: RpcClient,
    pub(crate) finalized_block: BlockHeader,
    /// The block's timestamp, or the local time if that is earlier.
    pub(crate) time: Timestamp,
    /// Shared by the log searches of one pass.
    pub(crate) log_page_size: LogPageSize,
}

impl ChainSnapshot {
    /// Fetches the finalized block, after checking that the node's chain ID is `expected`.
    pub(crate) async fn open(rpc_client: RpcClient, expected: u64) -> Result<Self, ChainError> {
        let chain_id: U64 = rpc_client.call_method("eth_chainId", json!([])).await?;
        if chain_id != U64::from(expected) {
            return Err(ChainError::WrongChain { actual: chain_id, expected });
        }
        let finalized_block: BlockHeader =
            rpc_client.call_method("eth_getBlockByNumber", json!(["finalized", false])).await?;
        let now = Timestamp::now();
        let block_seconds = finalized_block.timestamp.to::<u64>();
        if block_seconds > MAX_SKEW_SECONDS.saturating_add_signed(now.as_second()) {
            return Err(ChainError::FutureBlock);
        }
        let time = Timestamp::from_second(block_seconds.cast_signed()).or(Err(ChainError::FutureBlock))?.min(now);
        Ok(Self { rpc_client, finalized_block, time, log_page_size: LogPageSize::default() })
    }

    /// Returns whether the nonce of `authorization` has been consumed.
    pub(crate) async fn is_nonce_used(&self, authorization: &SignedAuthorization) -> Result<bool, ChainError> {
        if authorization.is_permit2 {
            // The high 248 bits of a Permit2 nonce select a bitmap word, and the low 8 bits select a bit in it.
            let word = self
                .call_contract(
                    PERMIT2_ADDRESS,
                    nonceBitmapCall { owner: authorization.payer, word: authorization.nonce >> 8 },
                )
                .await?;
            return Ok(word.bit(authorization.nonce.byte(0).into()));
        }
        let call = authorizationStateCall { authorizer: authorization.payer, nonce: authorization.nonce.into() };
        match self.call_contract(authorization.token, call).await?.try_into() {
            Ok(state @ 0..=1u8) => Ok(state == 1),
            _ => Err(RpcError::InvalidResponse("eth_call").into()),
        }
    }

    /// Returns whether `authorization` can no longer be spent. Permit2 accepts a signature during the second of its
    /// deadline, and later blocks may have that same timestamp.
    pub(crate) fn has_expired(&self, authorization: &SignedAuthorization) -> bool {
        self.time.as_second().cast_unsigned() > authorization.deadline
    }

    /// Checks that `token` has a nonzero supply. An unused nonce reads as zero, which a node without the state may also
    /// return for every call.
    pub(crate) async fn check_has_state(&self, token: Address) -> Result<(), ChainError> {
        if self.call_contract(token, totalSupplyCall {}).await?.is_zero() {
            Err(ChainError::NoContract(token))
        } else {
            Ok(())
        }
    }

    /// Calls a view function that returns one word. The block is identified by hash, so that a lagging node behind the
    /// same URL fails instead of returning stale state.
    async fn call_contract(&self, contract: Address, call: impl SolCall) -> Result<U256, ChainError> {
        let call = json!({ "to": contract, "data": Bytes::from(call.abi_encode()) });
        let word: Bytes =
            self.rpc_client.call_method("eth_call", json!([call, { "blockHash": self.finalized_block.hash }])).await?;
        match word.len() {
            0 => Err(ChainError::NoContract(contract)),
            32 => Ok(U256::from_be_slice(&word)),
            _ => Err(RpcError::InvalidResponse("eth_call").into()),
        }
    }

    /// Returns the number of the first block with a timestamp after `unix_seconds`, or of the finalized block if there
    /// is none.
    pub(crate) async fn find_first_block_after(&self, unix_seconds: u64) -> Result<u64, RpcError> {
        let mut low = 0;
        let mut high = self.finalized_block.number.to::<u64>();
        let mut stride = INITIAL_STRIDE_BLOCKS;
        while low < high {
            // Payments are recent and the node may have pruned old blocks, so the search expands back from the newest.
            let middle = (low + (high - low) / 2).max(high.saturating_sub(stride));
            let block: BlockHeader =
                self.rpc_client.call_method("eth_getBlockByNumber", json!([U64::from(middle), false])).await?;
            if block.timestamp > U64::from(unix_seconds) {
                high = middle;
                stride = stride.saturating_mul(STRIDE_GROWTH_FACTOR);
            } else {
                low = middle + 1;
            }
        }
        Ok(high)
    }
}
