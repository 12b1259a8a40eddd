//! Reads the logs of a block range in pages, because nodes limit the range and the result size of `eth_getLogs`.

use std::{
    ops::RangeInclusive,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use alloy_primitives::U64;
use sentinel_net::upstream::rpc::RpcError;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::chain::{ChainError, ChainSnapshot};

/// The limit on `eth_getLogs` requests in one search.
pub(crate) const MAX_LOG_REQUESTS: u32 = 512;
/// A timeout is slow to observe, so it reduces the page size faster than a rejection does.
const TIMEOUT_DIVISOR: u64 = 16;
const REJECTION_DIVISOR: u64 = 2;

/// The number of blocks per request that a node accepted after it had rejected more. Later searches start from it.
pub(crate) struct LogPageSize(AtomicU64);

impl Default for LogPageSize {
    fn default() -> Self {
        Self(AtomicU64::new(u64::MAX))
    }
}

/// A search for logs, from the oldest block to the newest.
pub(crate) struct LogSearch<'a> {
    chain: &'a ChainSnapshot,
    filter: Value,
    remaining_blocks: RangeInclusive<u64>,
    request_count: u32,
}

impl<'a> LogSearch<'a> {
    /// Starts a search of `blocks`. `filter` is an `eth_getLogs` filter object without a block range.
    pub(crate) fn new(chain: &'a ChainSnapshot, filter: Value, blocks: RangeInclusive<u64>) -> Self {
        Self { chain, filter, remaining_blocks: blocks, request_count: 0 }
    }

    /// Returns the logs of the next blocks, or `None` after the last block. A request that fails is repeated with
    /// fewer blocks, down to one.
    pub(crate) async fn fetch_next_page<T: DeserializeOwned>(&mut self) -> Result<Option<Vec<T>>, ChainError> {
        if self.remaining_blocks.is_empty() {
            return Ok(None);
        }
        let first_block = *self.remaining_blocks.start();
        let last_block = *self.remaining_blocks.end();
        let LogPageSize(page_size) = &self.chain.log_page_size;
        let initial_block_count = (last_block - first_block).saturating_add(1).min(page_size.load(Relaxed));
        let mut block_count = initial_block_count;
        while self.request_count < MAX_LOG_REQUESTS {
            self.request_count += 1;
            self.filter["fromBlock"] = json!(U64::from(first_block));
            self.filter["toBlock"] = json!(U64::from(first_block + (block_count - 1)));
            let divisor = match self.chain.rpc_client.call_method("eth_getLogs", json!([self.filter])).await {
                Ok(logs) => {
                    if block_count < initial_block_count {
                        page_size.store(block_count, Relaxed);
                    }
                    self.remaining_blocks = first_block.saturating_add(block_count)..=last_block;
                    return Ok(Some(logs));
                }
                Err(error @ (RpcError::RateLimited(_) | RpcError::InvalidResponse(_))) => return Err(error.into()),
                Err(error) if block_count == 1 => return Err(error.into()),
                Err(RpcError::Timeout) => TIMEOUT_DIVISOR,
                Err(_) => REJECTION_DIVISOR,
            };
            block_count = block_count.div_ceil(divisor);
        }
        Err(ChainError::LogRequestLimit)
    }
}
