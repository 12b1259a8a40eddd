//! The typed form of the policy file. `config/sentinel.toml` documents every key and its default.

mod address;
mod agents;
pub mod guards;
mod ledger;
pub mod mcp;
mod network;
mod routes;
mod rpc;
mod values;
mod warnings;

use std::path::PathBuf;

use serde::Deserialize;

pub use self::{
    address::AccountAddress,
    agents::{AgentName, AgentPolicies, AgentPolicy, RateLimits, UnknownAgentError},
    ledger::{LedgerConfig, LedgerUrl},
    network::{HostAddressOverride, NetworkPolicy, ParentProxy},
    routes::{FallbackRoute, RouteEndpoint, RouteEndpointError, RouteMatch, RouteTable},
    rpc::{RpcConfig, RpcNode, SecretUrl},
    values::{PolicyDuration, RouteScore, SecretString},
    warnings::collect_warnings,
};
use crate::{asset::AssetRegistry, host::HostSet, model::ModelRegistry, money::Usd};

/// The complete policy. Each field is a top-level key or table of the policy file.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Whether decisions on payments are enforced or only recorded.
    pub mode: EnforcementMode,
    /// The hosts and addresses that agents may connect to.
    pub network: NetworkPolicy,
    /// The budgets and approval thresholds for payments.
    pub payments: PaymentPolicy,
    /// The rate limits of each agent that does not set its own.
    pub rate_limits: RateLimits,
    /// The agents that may use the proxy.
    pub agents: AgentPolicies,
    /// The assets that sentinel can price.
    pub assets: AssetRegistry,
    /// The model providers, prices and daily model budget.
    pub models: ModelRegistry,
    /// The groups of interchangeable endpoints used for failover.
    pub routes: RouteTable,
    /// The RPC node of each network.
    pub rpc: RpcConfig,
    /// The location of the ledger.
    pub ledger: LedgerConfig,
    /// The keys with which sentinel signs payments, if it does.
    pub wallet: Option<WalletConfig>,
    /// The settings for local request telemetry.
    pub telemetry: TelemetryConfig,
    /// The rules for importing provider directories.
    pub directory: DirectoryPolicy,
    /// The webhook that receives alerts.
    pub alerts: AlertConfig,
    /// The settings of the MCP proxy.
    pub mcp: mcp::McpPolicy,
    /// The rules for shell commands.
    pub commands: guards::CommandPolicy,
    /// The rules for file access.
    pub filesystem: guards::FilesystemPolicy,
    /// The path of the file that the policy was loaded from.
    #[serde(skip)]
    pub source_path: Option<PathBuf>,
}

/// The `[telemetry]` table.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TelemetryConfig {
    /// Whether telemetry is recorded.
    pub enabled: bool,
    /// How long telemetry records are retained.
    pub retention: PolicyDuration,
}

impl Default for TelemetryConfig {
    fn default() -> Self {
        Self { enabled: false, retention: PolicyDuration::from_secs(30 * 86_400) }
    }
}

/// The `[directory]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DirectoryPolicy {
    /// The signers whose provider directories may be imported.
    pub signers: Vec<alloy_primitives::Address>,
}

/// The `[alerts]` table.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AlertConfig {
    /// The webhook URL. Secret resolution fills it from `webhook_env` or `webhook_file`.
    pub webhook: Option<SecretUrl>,
    /// The environment variable that contains the webhook URL.
    pub webhook_env: Option<String>,
    /// The file that contains the webhook URL.
    pub webhook_file: Option<PathBuf>,
}

/// The sources of the keys with which sentinel signs payments itself. The EVM key is in a variable, a file, or a
/// keystore with a password. The Solana key is in a variable or a file.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WalletConfig {
    /// The environment variable that contains the EVM private key in hex.
    pub key_env: Option<String>,
    /// The file that contains the EVM private key in hex.
    pub key_file: Option<PathBuf>,
    /// The encrypted keystore that contains the EVM private key.
    pub keystore: Option<PathBuf>,
    /// The environment variable that contains the keystore password.
    pub password_env: Option<String>,
    /// The file that contains the keystore password.
    pub password_file: Option<PathBuf>,
    /// The environment variable that contains the Solana secret key.
    pub solana_key_env: Option<String>,
    /// The file that contains the Solana secret key.
    pub solana_key_file: Option<PathBuf>,
}

/// Whether decisions on payments are enforced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum EnforcementMode {
    /// Rejects payments that the policy does not allow.
    #[default]
    Enforce,
    /// Records each decision and forwards the payment regardless.
    Monitor,
}

/// Which hosts may be paid without approval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum PaymentStrategy {
    /// Only trusted hosts are paid without approval.
    Strict,
    /// Known hosts have the general limits, and unknown hosts have the trial limits.
    #[default]
    Balanced,
    /// Unknown hosts have the same limits as known hosts.
    Explorer,
}

/// The `[payments]` table.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PaymentPolicy {
    /// Which hosts may be paid without approval.
    pub strategy: PaymentStrategy,
    /// The limit on a single payment.
    pub max_per_request: Usd,
    /// The limit on the payments of all agents in a UTC day.
    pub max_daily: Usd,
    /// The amount above which a payment requires approval.
    pub approval_above: Usd,
    /// The hosts that the owner trusts with payments.
    pub trusted_domains: HostSet,
    /// The hosts that are never paid.
    pub denied_domains: HostSet,
    /// The hosts whose payee address is expected to change.
    pub rotating_payees: HostSet,
    /// The longest time for which a signed authorization may remain valid.
    pub max_validity: PolicyDuration,
    /// How long a request waits for the owner's decision.
    pub approval_wait: PolicyDuration,
    /// How long an approval request, and then the decision on it, remains valid.
    pub approval_expiry: PolicyDuration,
    /// Whether a payment that no mandate covers requires approval.
    pub require_mandate: bool,
    /// The signers whose mandates are accepted.
    pub mandate_signers: Vec<alloy_primitives::Address>,
    /// The RPC hosts to which transactions are forwarded without limits.
    pub unmetered_rpc: HostSet,
    /// The owner's own accounts. A payment to one of them in a request body is incoming, not spending.
    pub receiving_addresses: Vec<AccountAddress>,
    /// The limits for unknown hosts.
    pub unknown: UnknownHostPolicy,
    /// The RouteScore thresholds.
    pub route_score: ScoreThresholds,
}

impl Default for PaymentPolicy {
    fn default() -> Self {
        let trusted_domains = ["api.coinbase.com", "api.developer.coinbase.com", "api.exa.ai"];
        Self {
            strategy: PaymentStrategy::default(),
            max_per_request: Usd::from_cents(25),
            max_daily: Usd::from_cents(500),
            approval_above: Usd::from_cents(25),
            trusted_domains: trusted_domains.map(|name| name.parse().expect("a plain host name")).to_vec().into(),
            denied_domains: HostSet::default(),
            rotating_payees: HostSet::default(),
            max_validity: PolicyDuration::from_secs(31 * 24 * 3600),
            approval_wait: PolicyDuration::from_secs(0),
            approval_expiry: PolicyDuration::from_secs(3600),
            require_mandate: false,
            mandate_signers: Vec::new(),
            unmetered_rpc: HostSet::default(),
            receiving_addresses: Vec::new(),
            unknown: UnknownHostPolicy::default(),
            route_score: ScoreThresholds::default(),
        }
    }
}

/// The `[payments.unknown]` table: what unknown hosts may be paid without approval.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UnknownHostPolicy {
    /// Whether unknown hosts may receive trial payments.
    pub allow_trial: bool,
    /// The limit on a single trial payment.
    pub max_per_request: Usd,
    /// The daily limit shared by all unknown hosts, so that registering new host names does not increase it.
    pub max_daily: Usd,
    /// The amount above which a trial payment requires approval.
    pub approval_above: Usd,
}

impl Default for UnknownHostPolicy {
    fn default() -> Self {
        Self {
            allow_trial: true,
            max_per_request: Usd::from_cents(2),
            max_daily: Usd::from_cents(25),
            approval_above: Usd::from_cents(2),
        }
    }
}

/// The `[payments.route_score]` table.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ScoreThresholds {
    /// The lowest score at which a host can count as known.
    pub auto_allow_min: RouteScore,
    /// The score below which a payment requires approval.
    pub approval_below: RouteScore,
    /// The score below which a payment is rejected.
    pub block_below: RouteScore,
}

impl Default for ScoreThresholds {
    fn default() -> Self {
        Self { auto_allow_min: RouteScore(80), approval_below: RouteScore(60), block_below: RouteScore(35) }
    }
}
