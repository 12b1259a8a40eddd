//! Generates a month of sample purchases, and records them with the ledger's own code. Nothing is sent.

use std::time::Duration;

use alloy_primitives::{Address, B256, U256, keccak256};
use anyhow::{Context as _, Result, anyhow};
use jiff::{SignedDuration, Timestamp};
use sentinel_core::{
    asset::AssetRegistry,
    catalog::{CatalogService, CatalogSource},
    decide::AllowReason,
    host::HttpOrigin,
    mandate::{Mandate, document::SpendMandate},
    model::{ModelName, ModelUsageTotals},
    money::Usd,
    payment::{Payment, receipt::SettlementReceipt, x402},
    policy::AgentName,
    score::{CallValue, DeliveryResult},
};
use sentinel_ledger::{
    LedgerTransaction, Principal, RequestInfo, SqlResult, corrections::PaymentResolution, payments::PaymentOutcome,
    totals::to_utc_date,
};
use sentinel_util::random;
use serde_json::json;

use super::{build_offer, buyer, encode_json_header};

const SECONDS_PER_DAY: i64 = 86_400;
const HISTORY_DAYS: i64 = 30;
const NETWORK: &str = "eip155:8453";
const USDC_ADDRESS: &str = "0x833589fCD6eDb6E08f4c7C32D4f71b54bdA02913";

/// A paid endpoint, and how an agent uses it.
pub(crate) struct DemoEndpoint {
    pub agent: &'static str,
    pub host: &'static str,
    pub path: &'static str,
    /// The price, in millionths of a dollar.
    pub price_micros: u64,
    calls_per_day: u64,
    /// The percentage of calls that fail.
    pub failure_percent: u64,
    allow_reason: AllowReason,
    /// The endpoint's category and description, if it is in the service catalog.
    catalog_entry: Option<(&'static str, &'static str)>,
}

/// Builds a table of [`DemoEndpoint`] from rows that list its fields in order.
macro_rules! demo_endpoints {
    ($(
        $agent:literal $host:literal $path:literal $price:literal $calls:literal $failures:literal
        $reason:ident $entry:expr,
    )*) => {
        &[$(DemoEndpoint {
            agent: $agent,
            host: $host,
            path: $path,
            price_micros: $price,
            calls_per_day: $calls,
            failure_percent: $failures,
            allow_reason: AllowReason::$reason,
            catalog_entry: $entry,
        },)*]
    };
}

pub(crate) const DEMO_ENDPOINTS: &[DemoEndpoint] = demo_endpoints![
    "researcher" "search.example" "/v1/search" 10_000 40 0 Trusted Some(("web_search", "Ranked results, with excerpts")),
    "researcher" "search.example" "/v1/deep-research" 250_000 16 1 Trusted None,
    "researcher" "scrape.example" "/v2/extract" 20_000 30 2 Trusted Some(("scraping", "Any page as Markdown")),
    "researcher" "markets.example" "/quotes/history" 120_000 18 1 Known Some(("market_data", "Ten years of daily prices")),
    "researcher" "crawl.example" "/v2/render" 15_000 4 45 Trial None,
    "coder" "sandbox.example" "/run" 150_000 22 1 Mandate Some(("code_execution", "Runs a program in a fresh container")),
    "coder" "chain-data.example" "/v1/logs" 5_000 20 0 Trusted Some(("web3_data", "Decoded event logs")),
    "support" "translate.example" "/v3/documents" 80_000 20 2 Known Some(("general", "Translates a whole document")),
    "support" "find.example" "/v1/answers" 8_000 8 6 Trial None,
];

/// A language model that one of the agents calls.
#[derive(Clone, Copy)]
struct DemoModel {
    name: &'static str,
    /// The index in [`DEMO_ENDPOINTS`] of an endpoint whose agent calls this model.
    endpoint_index: usize,
    /// The cost of one call, in millionths of a dollar.
    cost_micros: u64,
}

const DEMO_MODELS: [DemoModel; 3] = [
    DemoModel { name: "large-model", endpoint_index: 5, cost_micros: 48_000 },
    DemoModel { name: "medium-model", endpoint_index: 0, cost_micros: 21_000 },
    DemoModel { name: "small-model", endpoint_index: 7, cost_micros: 4_000 },
];

/// Returns the relative traffic of a day. It grows over time, and drops on two days in seven.
fn get_traffic_percent(days_ago: i64) -> u64 {
    let trend_percent = 125 - 2 * days_ago as u64;
    let weekday_percent = if days_ago % 7 >= 5 { 45 } else { 100 };
    trend_percent * weekday_percent / 100
}

/// Returns a random number in `0..bound`.
pub(crate) fn generate_random_below(bound: u64) -> u64 {
    u64::from_le_bytes(random::generate_bytes()) % bound
}

/// The inputs from which the sample history is written.
pub(crate) struct DemoHistory {
    /// A request and a validly signed payment for each of [`DEMO_ENDPOINTS`].
    samples: Vec<(RequestInfo, Payment)>,
    services: Vec<CatalogService>,
    /// The first mandate is in force, and the second has expired.
    mandates: Vec<Mandate>,
    now: Timestamp,
}

impl DemoHistory {
    pub(crate) fn generate(mandate_signer: Address, now: Timestamp) -> Result<Self> {
        // Each tuple is the agent, the host, the cap in US dollars, and the number of days until expiry.
        let mandates = [("coder", "sandbox.example", 150, 14), ("support", "voice.example", 20, -3)];
        let mandates = mandates.into_iter().map(|(agent, host, cap, remaining_days): (_, _, u64, i64)| {
            let message = SpendMandate {
                agent: agent.into(),
                domains: vec![host.into()],
                categories: vec!["*".into()],
                payees: vec!["*".into()],
                network: "*".into(),
                maxPerRequestMicroUsd: U256::from(500_000),
                capMicroUsd: U256::from(cap * 1_000_000),
                notBefore: (now.as_second() - (HISTORY_DAYS + 1) * SECONDS_PER_DAY) as u64,
                expiry: (now.as_second() + remaining_days * SECONDS_PER_DAY) as u64,
                salt: random::generate_bytes().into(),
            };
            Mandate::new(message, mandate_signer)
        });
        Ok(Self {
            samples: DEMO_ENDPOINTS.iter().map(DemoEndpoint::build_sample_payment).collect::<Result<_>>()?,
            services: DEMO_ENDPOINTS
                .iter()
                .filter_map(|endpoint| Some(endpoint.build_catalog_service(endpoint.catalog_entry?)))
                .collect::<Result<_>>()?,
            mandates: mandates.collect::<Result<_, _>>()?,
            now,
        })
    }

    pub(crate) fn write_to_ledger(&self, transaction: &LedgerTransaction) -> SqlResult<()> {
        for service in &self.services {
            transaction.import_service(service)?;
        }
        for mandate in self.mandates.iter().rev() {
            transaction.add_mandate(mandate)?;
        }

        let mut purchases = Vec::new();
        for days_ago in 0..HISTORY_DAYS {
            for (endpoint_index, endpoint) in DEMO_ENDPOINTS.iter().enumerate() {
                let jitter_percent = 70 + generate_random_below(60);
                let call_count = endpoint.calls_per_day * get_traffic_percent(days_ago) * jitter_percent / (100 * 100);
                for _ in 0..call_count {
                    let age = SignedDuration::from_secs(
                        days_ago * SECONDS_PER_DAY + 5 + generate_random_below(SECONDS_PER_DAY as u64) as i64,
                    );
                    purchases.push((self.now - age, endpoint_index));
                }
            }
        }
        self.record_model_calls(transaction)?;
        purchases.sort();
        for (timestamp, endpoint_index) in purchases {
            self.record_purchase(transaction, endpoint_index, timestamp)?;
        }
        Ok(())
    }

    fn record_model_calls(&self, transaction: &LedgerTransaction) -> SqlResult<()> {
        for (days_ago, model) in (0..HISTORY_DAYS).flat_map(|days_ago| DEMO_MODELS.map(|model| (days_ago, model))) {
            let calls = get_traffic_percent(days_ago) * (140 + generate_random_below(120)) / 100;
            let day = to_utc_date(self.now - SignedDuration::from_hours(24 * days_ago));
            let usd = Usd::from_micros(calls * model.cost_micros);
            let calls = calls as i64;
            let totals = ModelUsageTotals {
                usd,
                calls,
                input_tokens: calls * 9000,
                output_tokens: calls * 700,
                ..ModelUsageTotals::default()
            };
            let principal = &self.samples[model.endpoint_index].0.principal;
            transaction.record_model_calls(
                principal,
                &Default::default(),
                &ModelName::parse_or_other(model.name),
                totals,
                day,
            )?;
        }
        Ok(())
    }

    fn record_purchase(
        &self,
        transaction: &LedgerTransaction,
        endpoint_index: usize,
        timestamp: Timestamp,
    ) -> SqlResult<()> {
        let endpoint = &DEMO_ENDPOINTS[endpoint_index];
        let (request, sample) = &self.samples[endpoint_index];
        let nonce = B256::from(random::generate_bytes());
        let usd = sample.terms.to_usd();
        let valid_before = Some(timestamp.as_second() as u64 + 300);
        let payment = Payment { fingerprint: nonce, nonce: nonce.to_string(), valid_before, ..sample.clone() };
        let id = transaction.reserve_payment(
            request,
            &payment,
            &payment.terms,
            &Ok(endpoint.allow_reason),
            None,
            timestamp,
        )?;
        if endpoint.allow_reason == AllowReason::Mandate {
            transaction.add_to_mandate_totals(std::slice::from_ref(&self.mandates[0].id), id, usd, timestamp)?;
        }

        let is_delivered = generate_random_below(100) >= endpoint.failure_percent;
        let latency = Duration::from_millis(150 + generate_random_below(900));
        let is_settled = is_delivered || generate_random_below(2) == 0;
        let transaction_id = Some(keccak256(nonce).to_string());
        let receipt = is_settled.then_some(SettlementReceipt { is_success: true, transaction_id, amount: None });
        let status = Some(if is_delivered { 200 } else { 502 });
        let latency_ms = Some(latency.as_millis() as u32);
        transaction.settle_payment(id, &PaymentOutcome { status, latency_ms, receipt, is_delivered })?;
        if !is_settled && self.now.duration_since(timestamp) > SignedDuration::from_hours(24) {
            // This approximates the block height of Base, which produces a block every two seconds.
            let block = format!("block {}", timestamp.as_second() / 2 - 843_000_000);
            transaction.release_payment(
                id,
                PaymentResolution::Expired,
                &block,
                timestamp + SignedDuration::from_mins(20),
            )?;
        }
        let delivery = if is_delivered {
            DeliveryResult::Delivered { latency, has_wrong_content_type: false, is_overpriced: false }
        } else {
            DeliveryResult::Failed
        };
        transaction.update_evidence(endpoint.host, |evidence| {
            evidence.record_calls(CallValue::Paid { usd, is_testnet: false }, delivery, 1, timestamp)
        })
    }
}

impl DemoEndpoint {
    fn build_sample_payment(&self) -> Result<(RequestInfo, Payment)> {
        let mut offer = build_offer(self.price_micros);
        offer["network"] = json!(NETWORK);
        offer["asset"] = json!(USDC_ADDRESS);
        offer["extra"]["name"] = json!("USD Coin");
        offer["payTo"] = json!(Address::from_word(keccak256(self.host)));
        let signed =
            buyer::sign_offer(&buyer::generate_ephemeral_key(), &offer).context("the offer cannot be signed")?;
        let payment = x402::decode_header(encode_json_header(&signed).as_bytes(), &AssetRegistry::default(), &[])?;
        let request = RequestInfo {
            principal: Principal {
                agent: self.agent.parse::<AgentName>().map_err(|error| anyhow!(error))?,
                runs: Vec::new(),
            },
            origin: HttpOrigin { endpoint: format!("{}:443", self.host).parse()?, is_tls: true },
            http_method: http::Method::GET,
            path: self.path.into(),
            route_hash: None,
        };
        Ok((request, payment))
    }

    fn build_catalog_service(&self, (category, description): (&str, &str)) -> Result<CatalogService> {
        Ok(serde_json::from_value(json!({
            "url": format!("https://{}{}", self.host, self.path),
            "name": self.host,
            "category": category,
            "source": CatalogSource::Import,
            "price_usd": Usd::from_micros(self.price_micros),
            "network": NETWORK,
            "description": description,
        }))?)
    }
}
