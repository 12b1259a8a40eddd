//! Runs sellers that are built on the official SDKs.

use serde::Deserialize;

use super::{environment::SOURCE_DIRECTORY, server::ExternalServer};
use crate::support::{binary::TestHome, origin::OriginProtocol, x402::ATOMIC_UNITS_PER_CENT};

pub(crate) const SELLER_URL: &str = "https://seller.test";
pub(crate) const HALF_DOLLAR_BUDGET_POLICY: &str =
    "payments.trusted_domains = ['seller.test']\npayments.max_daily = 0.5";

/// A seller script from `sdk`, reachable at [`SELLER_URL`].
pub(crate) struct SdkSeller(ExternalServer);

/// The payments that a seller has received, from its `/report` endpoint.
#[derive(Debug, Deserialize)]
pub(crate) struct SellerReport {
    pub signed_total_atomic: u64,
    pub settled_total_atomic: u64,
    pub nonces: Vec<String>,
    /// The number of distinct authorizations received. Only `flaky-seller.mjs` reports this field.
    #[serde(rename = "authorizations", default)]
    pub authorization_count: u64,
}

impl SdkSeller {
    /// Starts the default seller, which uses the Express middleware.
    pub(crate) async fn start() -> Self {
        Self::start_script("seller.mjs").await
    }

    pub(crate) async fn start_script(script: &str) -> Self {
        Self(ExternalServer::start(OriginProtocol::Http1, &["node", &format!("{SOURCE_DIRECTORY}/sdk/{script}")]).await)
    }

    /// Returns a policy that resolves `seller.test` to this seller, followed by `rules`.
    pub(crate) fn build_policy(&self, rules: &str) -> String {
        build_policy_for_port(self.0.origin.address.port(), rules)
    }

    /// Returns the seller's plaintext port.
    pub(crate) fn port(&self) -> u16 {
        self.0.port
    }

    pub(crate) fn create_home(&self, rules: &str) -> TestHome {
        TestHome::with_policy(&self.build_policy(rules))
    }

    /// Creates a home in which `seller.test` resolves to the seller's plaintext port.
    pub(crate) fn create_plaintext_home(&self, rules: &str) -> TestHome {
        TestHome::with_policy(&build_policy_for_port(self.0.port, rules))
    }

    /// Waits until the seller receives a paid request for `target`. Returns before the seller responds.
    pub(crate) fn wait_for_payment(&self, target: &str) {
        while self.0.process.read_line() != target {}
    }

    pub(crate) async fn fetch_report(&self) -> SellerReport {
        let tls_without_roots =
            rustls::ClientConfig::builder_with_provider(sentinel_net::transport::tls::get_crypto_provider())
                .with_safe_default_protocol_versions()
                .unwrap()
                .with_root_certificates(rustls::RootCertStore::empty())
                .with_no_client_auth();
        let client =
            reqwest::Client::builder().no_proxy().tls_backend_preconfigured(tls_without_roots).build().unwrap();
        client.get(format!("http://127.0.0.1:{}/report", self.0.port)).send().await.unwrap().json().await.unwrap()
    }

    /// Asserts that the seller's totals and `sentinel spend` all equal `cents`.
    pub(crate) async fn assert_paid(&self, home: &TestHome, cents: u64) {
        let SellerReport { signed_total_atomic, settled_total_atomic, .. } = self.fetch_report().await;
        let daily_spend = home.get_daily_spend();
        println!("signed_total_atomic {signed_total_atomic}, settled {settled_total_atomic}, spend {daily_spend} USD");
        assert_eq!(
            (signed_total_atomic, settled_total_atomic, daily_spend),
            (cents * ATOMIC_UNITS_PER_CENT, cents * ATOMIC_UNITS_PER_CENT, format_cents(cents))
        );
    }
}

fn build_policy_for_port(port: u16, rules: &str) -> String {
    format!("network.hosts.'seller.test' = '127.0.0.1:{port}'\n{rules}")
}

/// Formats `cents` as a decimal amount of US dollars.
pub(crate) fn format_cents(cents: u64) -> String {
    format!("{}.{:02}", cents / 100, cents % 100)
}
