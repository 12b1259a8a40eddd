//! The data behind `sentinel ui --demo`: a generated history, and three agents that keep buying through the real proxy.

use std::{fs, path::Path, sync::Arc, time::Duration};

use alloy_primitives::Address;
use anyhow::{Result, anyhow};
use jiff::Timestamp;
use sentinel_config::home::HomeDirectory;
use sentinel_ledger::Durability;
use sentinel_net::ca::{CertificateAuthority, encode_pem};
use sentinel_proxy::server::{ListenerConfig, ProxyServer, bind_listener};
use sentinel_util::random;

use super::{
    buyer::{DemoBuyer, generate_ephemeral_key},
    history::{DEMO_ENDPOINTS, DemoEndpoint, DemoHistory, generate_random_below},
    sample_project,
    seller::DemoSeller,
};

const POLICY_TEMPLATE: &str = include_str!("dashboard_policy.toml");
const PURCHASE_INTERVAL: Duration = Duration::from_secs(3);
/// One in this many live purchases is from [`REFUSED_PURCHASES`].
const PURCHASES_PER_REFUSAL: usize = 4;
/// Live traffic uses only cheap, reliable endpoints, so that the budgets last.
const MAX_LIVE_PRICE_MICROS: u64 = 20_000;
const LIVE_FAILURE_PERCENT_LIMIT: u64 = 10;

#[derive(Clone, Copy)]
struct Purchase {
    agent: &'static str,
    host: &'static str,
    path: &'static str,
    price_micros: u64,
}

impl From<&DemoEndpoint> for Purchase {
    fn from(endpoint: &DemoEndpoint) -> Self {
        Self { agent: endpoint.agent, host: endpoint.host, path: endpoint.path, price_micros: endpoint.price_micros }
    }
}

/// Purchases that the demo policy refuses.
const REFUSED_PURCHASES: [Purchase; 3] = [
    Purchase { agent: "researcher", host: "filings.example", path: "/reports/annual", price_micros: 400_000 },
    Purchase { agent: "support", host: "casino.example", path: "/spin", price_micros: 50_000 },
    Purchase { agent: "coder", host: "gpu.example", path: "/jobs/benchmark", price_micros: 750_000 },
];

/// A temporary home, project and proxy that supply the dashboard with sample data.
pub struct DashboardDemo {
    /// The proxy through which the demo's agents buy.
    pub proxy: Arc<ProxyServer>,
    home: HomeDirectory,
    policy_text: String,
    agent_token: String,
    mandate_signer: Address,
}

impl DashboardDemo {
    /// Creates `home`, and a sample project at `project_root`. Neither should exist yet.
    pub fn set_up(home: &HomeDirectory, project_root: &Path) -> Result<Self> {
        let mandate_signer = generate_ephemeral_key().address();
        let agent_token = random::generate_hex::<16>();
        let policy_text = POLICY_TEMPLATE.replace("SIGNER", &mandate_signer.to_string()).replace("TOKEN", &agent_token);
        sample_project::create_sample_project(project_root)?;
        let proxy = ProxyServer::open(home, home.resolve_policy_file(None))?;
        Ok(Self { proxy, home: home.clone(), policy_text, agent_token, mandate_signer })
    }

    /// Writes the history and starts the live traffic. Each refused purchase has been tried once when this returns.
    pub async fn start(self) -> Result<()> {
        let Self { proxy, home, policy_text, agent_token, mandate_signer } = self;
        let purchases = DEMO_ENDPOINTS.iter().map(Purchase::from).chain(REFUSED_PURCHASES);
        let prices: Vec<_> = purchases.map(|purchase| (purchase.path, purchase.price_micros)).collect();
        let seller = DemoSeller::start(CertificateAuthority::new_ephemeral()?, &prices).await?;

        fs::write(home.path().join("seller.pem"), encode_pem(seller.ca.certificates()))?;
        let network_settings =
            format!("[network]\nextra_roots = ['seller.pem']\nhosts = {{ example = '{}' }}", seller.address);
        fs::write(home.resolve_policy_file(None).path, format!("{policy_text}\n{network_settings}\n"))?;
        proxy.admission.policy.load_latest().await;

        let history = DemoHistory::generate(mandate_signer, Timestamp::now())?;
        proxy
            .admission
            .ledger
            .write(Durability::Unsynced, move |transaction| history.write_to_ledger(transaction))
            .await?;

        let listener = bind_listener(([127, 0, 0, 1], 0).into())?;
        let buyer = DemoBuyer::new(listener.local_addr()?, proxy.ca.current().certificates())
            .map_err(|error| anyhow!(error))?;
        let mut generator = DemoTrafficGenerator { buyer, agent_token };
        tokio::spawn(proxy.serve(listener, ListenerConfig::default()));
        for purchase in REFUSED_PURCHASES {
            generator.send_purchase(purchase).await?;
        }
        tokio::spawn(generator.run_forever());
        Ok(())
    }
}

struct DemoTrafficGenerator {
    buyer: DemoBuyer,
    agent_token: String,
}

impl DemoTrafficGenerator {
    async fn send_purchase(&mut self, purchase: Purchase) -> Result<()> {
        self.buyer.credentials = Some(format!("{}:{}", purchase.agent, self.agent_token));
        self.buyer.fetch_with_payment(purchase.host, purchase.path).await.map(drop).map_err(|error| anyhow!(error))
    }

    async fn run_forever(mut self) {
        let endpoints: Vec<_> = DEMO_ENDPOINTS
            .iter()
            .filter(|endpoint| {
                endpoint.price_micros <= MAX_LIVE_PRICE_MICROS && endpoint.failure_percent < LIVE_FAILURE_PERCENT_LIMIT
            })
            .collect();
        for refused_purchase in REFUSED_PURCHASES.into_iter().cycle() {
            for number in 1..=PURCHASES_PER_REFUSAL {
                let purchase = if number == PURCHASES_PER_REFUSAL {
                    refused_purchase
                } else {
                    endpoints[generate_random_below(endpoints.len() as u64) as usize].into()
                };
                // The dashboard shows the result, so an error needs no handling.
                let _ = self.send_purchase(purchase).await;
                tokio::time::sleep(PURCHASE_INTERVAL).await;
            }
        }
    }
}
