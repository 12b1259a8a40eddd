//! A mock EVM node with one finalized block. Tests set its state and inject faults into its replies.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use alloy_primitives::{B256, U64, U256, hex, keccak256};
use http::Response;
use serde_json::{Value, json};

use super::origin::{MockOrigin, OriginProtocol, build_full_body};

/// A secret in the node's URL, like a provider's API key.
pub(crate) const API_KEY: &str = "k3y-of-the-node";
pub(crate) const FINALIZED_BLOCK_NUMBER: u64 = 1000;
const BLOCK_HASH: B256 = B256::repeat_byte(0xf1);

/// Receives a request and modifies the correct reply to it. A reply that is a number is sent as an HTTP status.
pub(crate) type RpcFaultInjector = fn(&Value, &mut Value);

/// The chain state and fault settings of a [`MockEvmNode`].
#[derive(Default)]
pub(crate) struct MockChainState {
    /// How many seconds the finalized block is behind the current time.
    pub lag_seconds: i64,
    /// The EIP-3009 and Permit2 nonces that have been used.
    pub used_nonces: Vec<U256>,
    /// Transactions by hash. Each also has the fields of its receipt.
    pub transactions: HashMap<String, Value>,
    pub fault_injector: Option<RpcFaultInjector>,
    /// The `Retry-After` value, in seconds, of each 429 response.
    pub retry_after: u64,
    /// A request that arrives sooner than this after the last accepted one gets a 429.
    pub min_request_interval: Duration,
    /// How many 429 responses were sent.
    pub rate_limited_count: usize,
    /// When the last request that was not rate-limited arrived.
    last_accepted_time: Option<Instant>,
}

/// A JSON-RPC server that acts as a Base Sepolia node.
pub(crate) struct MockEvmNode {
    pub origin: MockOrigin,
    chain: Arc<Mutex<MockChainState>>,
}

impl MockEvmNode {
    pub(crate) async fn start() -> Self {
        let chain = Arc::new(Mutex::new(MockChainState::default()));
        let handler_chain = chain.clone();
        let origin = MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
            assert_eq!(request.uri().path(), format!("/v2/{API_KEY}"));
            let mut chain = handler_chain.lock().unwrap();
            let request = serde_json::from_slice::<Value>(request.body()).unwrap();
            let mut reply =
                json!({ "jsonrpc": "2.0", "id": request["id"], "result": chain.handle_rpc_request(&request) });
            if let Some(inject_fault) = chain.fault_injector {
                inject_fault(&request, &mut reply);
            }

            let is_too_soon = chain.last_accepted_time.is_some_and(|time| time.elapsed() < chain.min_request_interval);
            if is_too_soon || reply == 429 {
                chain.rate_limited_count += 1;
                return Response::builder()
                    .status(429)
                    .header("retry-after", chain.retry_after)
                    .body(build_full_body(""))
                    .unwrap();
            }
            chain.last_accepted_time = Some(Instant::now());
            Response::builder()
                .status(reply.as_u64().unwrap_or(200) as u16)
                .body(build_full_body(reply.to_string()))
                .unwrap()
        });
        Self { origin: origin.await, chain }
    }

    /// Returns the node's URL, which contains [`API_KEY`].
    pub(crate) fn url(&self) -> String {
        self.origin.url(&format!("node.test/v2/{API_KEY}"))
    }

    /// Returns the policy line that configures this node.
    pub(crate) fn format_rpc_policy(&self) -> String {
        format!("rpc.base-sepolia = '{}'\n", self.url())
    }

    /// Locks the chain state, so that a test can read or change it.
    pub(crate) fn chain(&self) -> MutexGuard<'_, MockChainState> {
        self.chain.lock().unwrap()
    }
}

impl MockChainState {
    fn handle_rpc_request(&self, request: &Value) -> Value {
        let first_parameter = &request["params"][0];
        match request["method"].as_str().unwrap() {
            "eth_chainId" => json!(U64::from(84532)),
            "eth_getBlockByNumber" => {
                let block_tag = first_parameter.as_str().unwrap();
                let number = block_tag.parse::<U64>().map_or(FINALIZED_BLOCK_NUMBER, |number| number.to());
                assert!(first_parameter == "finalized" || number < FINALIZED_BLOCK_NUMBER, "{request}");
                let time = jiff::Timestamp::now().as_second()
                    - self.lag_seconds
                    - 2 * (FINALIZED_BLOCK_NUMBER - number) as i64;
                json!({ "number": U64::from(number), "hash": BLOCK_HASH, "timestamp": U64::from(time) })
            }
            "eth_call" => {
                assert_eq!(request["params"][1], json!({ "blockHash": BLOCK_HASH }));
                let calldata = hex::decode(first_parameter["data"].as_str().unwrap()).unwrap();
                json!(B256::from(self.handle_eth_call(&calldata)))
            }
            "eth_getTransactionByHash" | "eth_getTransactionReceipt" => {
                json!(self.transactions.get(first_parameter.as_str().unwrap()))
            }
            "eth_getLogs" => self.transactions.values().map(|transaction| transaction["logs"][0].clone()).collect(),
            method => panic!("{method} was not expected"),
        }
    }

    /// Returns the result of the token or Permit2 call whose calldata is `data`.
    fn handle_eth_call(&self, data: &[u8]) -> U256 {
        let is_call_to = |signature: &str| data.starts_with(&keccak256(signature)[..4]);
        if is_call_to("totalSupply()") {
            return U256::from(1_000_000);
        }
        let last_argument = U256::from_be_slice(&data[36..]);
        if is_call_to("authorizationState(address,bytes32)") {
            return U256::from(self.used_nonces.contains(&last_argument));
        }
        assert!(is_call_to("nonceBitmap(address,uint256)"));
        let nonces_in_word = self.used_nonces.iter().filter(|nonce| **nonce / U256::from(256) == last_argument);
        nonces_in_word.fold(U256::ZERO, |word, nonce| word | (U256::ONE << (*nonce % U256::from(256))))
    }
}
