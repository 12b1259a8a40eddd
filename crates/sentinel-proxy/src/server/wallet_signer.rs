//! Selects an offer from a 402 response, checks the wallet's funds through the configured RPC nodes, and signs it.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::join_all;
use http::Response;
use jiff::Timestamp;
use sentinel_config::ResolvedConfig;
use sentinel_core::{
    host::Host,
    payment::{
        challenge::Challenge,
        credential::PaymentCredential,
        headers::PAYMENT_REQUIRED,
        signing,
        signing::{ChainState, FundingStatus, NodeQuery, SignableOffer, SigningContext, SigningError},
    },
    policy::EnforcementMode,
};
use sentinel_net::{
    transport::encoding,
    upstream::rpc::{RpcClient, RpcError},
};
use sentinel_util::random;
use serde_json::Value;

use super::{ProxyServer, body::ResponseBody, offer_filter::MAX_BODY_BYTES};

/// The timeout for the queries to one RPC node.
const NODE_TIMEOUT: Duration = Duration::from_secs(3);
/// The maximum number of distinct reasons that are logged for an unpaid 402.
const MAX_LOGGED_REASONS: usize = 4;

/// Signs the cheapest offer that filtering left in `response`, which came from `host`. Returns `None`, and logs the
/// reasons, if the wallet can sign none.
pub(super) async fn sign_cheapest_offer(
    proxy: &ProxyServer,
    host: &Host,
    response: &mut Response<ResponseBody>,
) -> Option<PaymentCredential> {
    let config = Arc::clone(&proxy.admission.policy.current());
    // Monitor mode enforces no budget, so a wallet would pay any amount.
    if config.policy.mode != EnforcementMode::Enforce {
        return None;
    }
    let keys = config.wallet.as_ref()?;
    let challenge = find_x402_challenge(response);
    let mut errors = Vec::new();
    let mut candidates = Vec::new();
    for result in signing::list_signable_offers(keys, challenge.as_ref(), response.headers(), &config.policy.assets) {
        match result {
            Ok(candidate) => candidates.push(candidate),
            Err(error) => errors.push(error),
        }
    }
    // At equal prices, a network with a node comes first, since its funds can be checked.
    candidates.sort_by_key(|SignableOffer { offer, preference, .. }| {
        (offer.terms.to_usd(), config.policy.rpc.find_node(&offer.terms.asset.network).is_none(), *preference)
    });

    let mut nodes = NodeReader { proxy, config: &config, results: HashMap::new(), failed_networks: HashSet::new() };
    let mut unconfirmed_offers = Vec::new();
    for candidate in &candidates {
        let network = &candidate.offer.terms.asset.network;
        let chain_state = nodes.fetch_chain_state(network, candidate.list_queries(candidates.len() > 1)).await;
        match candidate.check_funding(&chain_state) {
            Ok(FundingStatus::Expected) => {
                match sign_candidate(candidate, &chain_state, proxy.admission.ledger.clock().now()) {
                    Ok(credential) => return Some(credential),
                    Err(error) => errors.push(error),
                }
            }
            // A payment that cannot settle still counts against the budget, so these offers are tried last.
            Ok(FundingStatus::Unconfirmed(prerequisite)) => {
                unconfirmed_offers.push(UnconfirmedOffer {
                    candidate,
                    chain_state,
                    prerequisite: prerequisite.to_string(),
                });
            }
            Err(error) => errors.push(error),
        }
    }

    for UnconfirmedOffer { candidate, chain_state, prerequisite } in unconfirmed_offers {
        let network = &candidate.offer.terms.asset.network;
        match sign_candidate(candidate, &chain_state, proxy.admission.ledger.clock().now()) {
            Ok(credential) => {
                tracing::info!(
                    event = "wallet_funding_unconfirmed", %host, network,
                    "The payment to {host} needs a {prerequisite}, which no node under [rpc] confirmed for {network}.",
                );
                return Some(credential);
            }
            Err(error) => errors.push(error),
        }
    }
    log_unpaid(host, &errors);
    None
}

/// An offer that cannot settle without a `prerequisite`, which no node has confirmed.
struct UnconfirmedOffer<C> {
    candidate: C,
    chain_state: ChainState,
    prerequisite: String,
}

/// Returns the x402 challenge of `response`. Clients prefer the header to the body.
fn find_x402_challenge(response: &Response<ResponseBody>) -> Option<Challenge> {
    let header = response.headers().get(PAYMENT_REQUIRED);
    header.and_then(|value| Challenge::from_header(value.as_bytes())).or_else(|| {
        Challenge::from_json(&encoding::decode_body(
            response.headers(),
            response.body().get_buffered_body()?,
            MAX_BODY_BYTES,
        )?)
    })
}

fn sign_candidate(
    candidate: &SignableOffer,
    chain_state: &ChainState,
    now: Timestamp,
) -> Result<PaymentCredential, SigningError> {
    candidate.sign_payment(&SigningContext { chain_state, seed: random::generate_bytes().into(), now })
}

fn log_unpaid(host: &Host, errors: &[SigningError]) {
    if errors.is_empty() {
        return;
    }
    let reasons: BTreeSet<_> = errors.iter().map(ToString::to_string).collect();
    let reason = reasons.into_iter().take(MAX_LOGGED_REASONS).collect::<Vec<_>>().join("; ");
    tracing::warn!(event = "wallet_unpaid", %host, reason, "The wallet did not pay {host}: {reason}.");
}

/// Queries the nodes under `[rpc]` for one 402. Each query is sent at most once, however many offers need it.
struct NodeReader<'a> {
    proxy: &'a ProxyServer,
    config: &'a Arc<ResolvedConfig>,
    /// The result of each query by network. It is `null` if the query failed.
    results: HashMap<(String, NodeQuery), Value>,
    failed_networks: HashSet<String>,
}

impl NodeReader<'_> {
    /// Returns what the results of `queries` show about `network`.
    async fn fetch_chain_state(&mut self, network: &str, queries: Vec<NodeQuery>) -> ChainState {
        let keys: Vec<_> = queries.into_iter().map(|query| (network.to_owned(), query)).collect();
        self.fetch_missing_results(network, &keys).await;
        let mut chain_state = ChainState::default();
        for key @ (_, query) in &keys {
            chain_state.record_result(query, self.results.get(key).unwrap_or(&Value::Null));
        }
        chain_state
    }

    /// Sends the queries in `keys` that have no result yet, unless `network` has no node or its node has failed.
    async fn fetch_missing_results(&mut self, network: &str, keys: &[(String, NodeQuery)]) {
        let Some(url) = self.config.policy.rpc.find_node(network).and_then(|node| node.url.as_ref()) else { return };
        if self.failed_networks.contains(network) {
            return;
        }
        let client = RpcClient::new(&self.proxy.get_upstream_client(self.config), url);
        let missing_keys: Vec<_> = keys.iter().filter(|key| !self.results.contains_key(*key)).cloned().collect();
        let calls: Vec<_> = missing_keys
            .iter()
            .map(|(_, query)| client.call_method::<Value>(query.method, query.params.clone()))
            .collect();
        let Ok(results) = tokio::time::timeout(NODE_TIMEOUT, join_all(calls)).await else {
            return self.mark_failed(network, &format!("no response within {} seconds", NODE_TIMEOUT.as_secs()));
        };
        for (key, result) in missing_keys.into_iter().zip(results) {
            if let Err(error) = &result {
                self.record_error(network, error);
            }
            self.results.insert(key, result.unwrap_or_default());
        }
    }

    fn record_error(&mut self, network: &str, error: &RpcError) {
        match error {
            // The node works. A token without `nonces`, for example, reverts the call.
            RpcError::Rejected { .. } => log_node_error(network, &error.to_string()),
            _ => self.mark_failed(network, &error.to_string()),
        }
    }

    fn mark_failed(&mut self, network: &str, reason: &str) {
        if self.failed_networks.insert(network.to_owned()) {
            log_node_error(network, reason);
        }
    }
}

fn log_node_error(network: &str, reason: &str) {
    tracing::warn!(event = "wallet_node_failed", network, reason, "The wallet's query on {network} failed: {reason}.");
}
