//! Simulated buyers, which choose scenarios with a seeded random number generator and count the outcomes.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use reqwest::{Client, RequestBuilder};
use serde_json::json;
use tokio::{net::TcpSocket, time::MissedTickBehavior};

use crate::{
    SoakConfig,
    sellers::{Sellers, build_completion_events},
    support::{
        SeededRng,
        binary::ProxyProcess,
        origin::MockOrigin,
        raw::reserve_closed_port,
        x402::{TestResponse, build_offer, encode_json_header, sign_offer},
    },
};

/// The host of the model API. The test's policy resolves it to loopback.
pub(crate) const MODEL_HOST: &str = "api.openai.com";
const REQUEST_INTERVAL: Duration = Duration::from_millis(200);
/// The normal price of a purchase, in millionths of a dollar.
const PRICE_MICROS: u64 = 1234;
/// The ranges of run progress (0 to 1) in which prices rise to exhaust the daily budget. The run spans two simulated
/// days, and each range is near the end of one.
const HIGH_PRICE_PHASES: [Range<f64>; 2] = [0.5..0.57, 0.93..1.0];

/// One action of a buyer. The free scenarios must precede `Buy`, because [`Scenario::is_free`] compares variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scenario {
    /// Posts a body and expects it back unchanged.
    Echo,
    /// Reads a free event stream.
    Stream,
    /// Requests a streamed chat completion.
    Model,
    /// Sends a request from a new client.
    NewConnection,
    /// Drops a stream after the response head.
    Disconnect,
    /// Buys from a trusted seller.
    Buy,
    /// Buys an event stream from a trusted seller.
    BuyStream,
    /// Buys from an unknown seller, within the trial budget.
    BuyOnTrial,
    /// Buys twice from a seller that responds with status 500.
    BuyError,
    /// Buys twice from a seller that resets the connection.
    BuyReset,
    /// Sends a payment to a closed port.
    PayClosedPort,
    /// Sends a payment to a denied domain.
    PayDenied,
    /// Sends a malformed payment.
    PayMalformed,
}

impl Scenario {
    fn choose_random(rng: &mut SeededRng) -> Self {
        use Scenario::*;
        let rare = [NewConnection, Disconnect, BuyOnTrial, BuyError, BuyReset, PayClosedPort, PayDenied, PayMalformed];
        let common = [Echo, Echo, Stream, Model, Buy, Buy, BuyStream];
        let candidates: &[Self] = if rng.next_below(5) == 0 { &rare } else { &common };
        candidates[rng.next_below(candidates.len() as u64) as usize]
    }

    pub(crate) fn is_free(self) -> bool {
        self < Self::Buy
    }
}

/// A UTC date, formatted as `2027-01-31`.
pub(crate) type Date = String;

/// The number of occurrences of each combination of date, scenario and outcome code.
pub(crate) type OutcomeCounts = BTreeMap<(Date, Scenario, String), u64>;

/// The proxy, the sellers and the outcome counts that all buyers share.
pub(crate) struct TrafficGenerator {
    config: Arc<SoakConfig>,
    pub proxy: ProxyProcess,
    pub sellers: Sellers,
    pub outcome_counts: Mutex<OutcomeCounts>,
    /// One closed port for the whole run. A client keeps a tunnel to each port, so new ports would resemble a leak.
    closed_port: (TcpSocket, u16),
}

pub(crate) fn format_utc_date(time: Timestamp) -> Date {
    time.strftime("%F").to_string()
}

impl TrafficGenerator {
    pub(crate) fn new(config: Arc<SoakConfig>, proxy: ProxyProcess, sellers: Sellers) -> Self {
        Self { config, proxy, sellers, outcome_counts: Mutex::default(), closed_port: reserve_closed_port() }
    }

    /// Runs random scenarios until the test ends. `seed` selects their sequence and the HTTP version.
    pub(crate) async fn run_buyer(self: Arc<Self>, seed: u64) {
        let mut rng = SeededRng(seed);
        let client = self.proxy.build_client_with("", ["http/1.1", "h2"][seed as usize % 2]);
        let mut interval = tokio::time::interval(REQUEST_INTERVAL);
        interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        while self.config.get_progress() < 1.0 {
            interval.tick().await;
            let scenario = Scenario::choose_random(&mut rng);
            let seller = &self.sellers.origins[rng.next_below(2) as usize];
            let outcome =
                self.run_scenario(scenario, &client, seller, &mut rng).await.unwrap_or_else(|_| "broken".into());
            *self
                .outcome_counts
                .lock()
                .unwrap()
                .entry((format_utc_date(Timestamp::now()), scenario, outcome))
                .or_default() += 1;
        }
    }

    /// Runs `scenario` against `seller`, and returns the outcome code of its last response.
    async fn run_scenario(
        &self,
        scenario: Scenario,
        client: &Client,
        seller: &MockOrigin,
        rng: &mut SeededRng,
    ) -> reqwest::Result<String> {
        let is_high_price = scenario == Scenario::Buy
            && HIGH_PRICE_PHASES.iter().any(|phase| phase.contains(&self.config.get_progress()));
        let price = if is_high_price { self.config.get_daily_budget_micros() / 10 } else { PRICE_MICROS };
        let item = rng.next_below(100);
        let expected_events = build_completion_events().concat();
        let build_priced_url = |resource: &str, item: u64| seller.url(&format!("{resource}/{item}?{price}"));
        let send_unsolicited_payment =
            |url: String, payment: String| send_request(client.get(url).header("payment-signature", payment));
        Ok(match scenario {
            Scenario::Echo => {
                let body = "x".repeat(1 << rng.next_below(17));
                fetch_and_compare(client.post(seller.url("free.test/echo")).body(body.clone()), &body).await?
            }
            Scenario::Stream => fetch_and_compare(client.get(seller.url("free.test/stream")), &expected_events).await?,
            Scenario::Model => {
                let messages = [json!({ "role": "user", "content": "Is it done? ".repeat(1 << rng.next_below(10)) })];
                let prompt = json!({ "model": "gpt-4o-mini", "max_tokens": 16, "stream": true,
                                     "stream_options": { "include_usage": true }, "messages": messages });
                fetch_and_compare(
                    client.post(seller.url(&format!("{MODEL_HOST}/v1/chat/completions"))).json(&prompt),
                    &expected_events,
                )
                .await?
            }
            Scenario::NewConnection => {
                fetch_and_compare(
                    self.proxy.build_client().get(seller.url(&format!("host{}.test/", item % 10))),
                    "goods",
                )
                .await?
            }
            Scenario::Disconnect => client.get(seller.url("free.test/stream")).send().await?.status().as_str().into(),
            Scenario::Buy => purchase_resource(client, &build_priced_url("seller.test/goods", item)).await?,
            Scenario::BuyStream => purchase_resource(client, &build_priced_url("seller.test/stream", item)).await?,
            Scenario::BuyOnTrial => purchase_resource(client, &build_priced_url("stranger.test/goods", item)).await?,
            Scenario::BuyError | Scenario::BuyReset => {
                let resource = if scenario == Scenario::BuyError { "flaky.test/error" } else { "flaky.test/reset" };
                let url = build_priced_url(resource, rng.next_below(1_000_000));
                // The second attempt models a client that signs a new authorization when it retries.
                purchase_resource(client, &url).await?;
                purchase_resource(client, &url).await?
            }
            Scenario::PayClosedPort => {
                let port = self.closed_port.1;
                send_unsolicited_payment(
                    format!("https://seller.test:{port}/"),
                    encode_json_header(&sign_offer(&build_offer(price))),
                )
                .await?
                .outcome_code()
            }
            Scenario::PayDenied => send_unsolicited_payment(
                seller.url("denied.test/"),
                encode_json_header(&sign_offer(&build_offer(price))),
            )
            .await?
            .outcome_code(),
            Scenario::PayMalformed => {
                send_unsolicited_payment(seller.url("seller.test/"), "e30=".into()).await?.outcome_code()
            }
        })
    }
}

async fn send_request(request: RequestBuilder) -> reqwest::Result<TestResponse> {
    let response = request.send().await?;
    Ok(TestResponse {
        status: response.status().as_u16(),
        headers: response.headers().clone(),
        body: response.bytes().await?,
    })
}

/// Sends `request` and returns its outcome code, or `altered` if a successful response's body is not `expected`.
async fn fetch_and_compare(request: RequestBuilder, expected: &str) -> reqwest::Result<String> {
    let response = send_request(request).await?;
    Ok(if response.status == 200 && response.body != expected { "altered".into() } else { response.outcome_code() })
}

/// Requests `url`, pays the first offer if the response is a 402, and returns the final outcome code.
async fn purchase_resource(client: &Client, url: &str) -> reqwest::Result<String> {
    let challenge = send_request(client.get(url)).await?;
    if challenge.status != 402 {
        return Ok(challenge.outcome_code());
    }
    let payment = encode_json_header(&sign_offer(&challenge.offers()[0]));
    Ok(send_request(client.get(url).header("payment-signature", payment)).await?.outcome_code())
}
