//! Payments to a program that serves MCP on its standard streams, and so has no host of its own.
//!
//! The program is assigned a host under `.invalid`, which never resolves. The name includes a digest of how the program
//! is started, so the author of a configuration can claim neither a real host's trust tier nor another program's.

use std::{os::unix::ffi::OsStrExt, path::Path, sync::Arc};

use alloy_primitives::{B256, hex};
use http::Method;
use sentinel_core::{
    host::{Host, HostPort, HttpOrigin},
    payment::{
        challenge::Challenge,
        credential::{MPP_META_KEY, PaymentCredential, X402_META_KEY},
        embedded::EmbeddedPayment,
        purchase::PurchaseId,
    },
    policy::mcp::McpUpstreamConfig,
    refusal::Refusal,
};
use sentinel_ledger::{Principal, RequestInfo};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{AdmissionController, DisconnectProbe, PaymentCarrier, PaymentRequest, Permit, compute_sha256};

const HOST_SUFFIX: &str = ".mcp.invalid";
/// The number of bytes of the digest that a host name includes.
const HOST_DIGEST_BYTES: usize = 10;

/// The synthetic host of a stdio server.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Host")]
pub struct StdioServerHost(Host);

/// The error for a host that is not under the suffix of stdio servers.
#[derive(Debug, thiserror::Error)]
#[error("the host of a stdio server must end in {HOST_SUFFIX}")]
pub struct InvalidStdioHostError;

impl StdioServerHost {
    /// Derives the host of the server that `upstream` starts in the absolute path `working_directory`.
    pub fn from_upstream(upstream: &McpUpstreamConfig, working_directory: &Path) -> Self {
        let McpUpstreamConfig { id, command, args, env, .. } = upstream;
        let env: Vec<_> = env.iter().map(|(name, value)| (name, value.expose())).collect();
        let invocation = json!([command, args, env, working_directory.as_os_str().as_bytes()]);
        let digest = hex::encode(&compute_sha256(invocation.to_string().as_bytes())[..HOST_DIGEST_BYTES]);
        // The id and the digest form one label, so that no wildcard matches all the programs that claim an id.
        Self(Host::Name(format!("{}-{digest}{HOST_SUFFIX}", id.as_str().to_lowercase()).into()))
    }

    /// Returns the host as the policy and the ledger see it.
    pub fn host(&self) -> &Host {
        &self.0
    }
}

impl TryFrom<Host> for StdioServerHost {
    type Error = InvalidStdioHostError;

    fn try_from(host: Host) -> Result<Self, Self::Error> {
        if host.to_string().ends_with(HOST_SUFFIX) { Ok(Self(host)) } else { Err(InvalidStdioHostError) }
    }
}

/// One tool of one server, to which quotes and approvals are bound.
#[derive(Clone, Serialize, Deserialize)]
pub struct McpToolTarget {
    /// The server that has the tool.
    pub server: StdioServerHost,
    /// The name of the tool, or `None` for a request that names none.
    pub tool: Option<String>,
}

impl McpToolTarget {
    /// Records in `gate` that this tool responded to `principal` with `challenge`.
    pub fn record_challenge(&self, gate: &AdmissionController, principal: &Principal, challenge: &Challenge) {
        let offers = challenge.list_offers(&gate.policy.current().policy.assets);
        gate.record_offers(&self.build_request_info(principal), None, offers);
    }

    fn build_request_info(&self, principal: &Principal) -> RequestInfo {
        RequestInfo {
            principal: principal.clone(),
            // No HTTP request goes to port 0, so none can reuse an authorization that was admitted here.
            origin: HttpOrigin { endpoint: HostPort { host: self.server.0.clone(), port: 0 }, is_tls: true },
            http_method: Method::from_bytes(b"MCP").expect("MCP is a valid method token"),
            path: format!("/{}", self.tool.as_deref().unwrap_or_default()),
            route_hash: None,
        }
    }
}

/// A payment in a message to a stdio server. It contains a signature, so it does not implement `Debug`.
#[derive(Serialize, Deserialize)]
pub struct McpPayment {
    /// The tool that is paid. Its key in the control protocol is `stall`.
    #[serde(rename = "stall")]
    target: McpToolTarget,
    /// Whether the credential uses MPP (the Machine Payments Protocol) instead of x402.
    is_mpp: bool,
    /// Whether the message completes a checkout, which has no signed credential.
    #[serde(default)]
    is_checkout: bool,
    #[serde(rename = "payment")]
    payment_json: String,
    /// The hash that identifies what is bought, by which a retry is recognized.
    #[serde(rename = "purchase")]
    purchase_digest: B256,
}

/// The credential that an admitted message to a stdio server must be sent with.
pub enum McpCredential {
    /// The one that the message already has.
    Unchanged,
    /// The JSON of an earlier authorization for the same purchase, which replaces the one in the message.
    Replacement(String),
}

impl McpCredential {
    /// Returns the JSON of the replacement, if there is one.
    pub fn into_replacement(self) -> Option<String> {
        match self {
            Self::Unchanged => None,
            Self::Replacement(json) => Some(json),
        }
    }
}

impl McpPayment {
    /// Describes `payment`, which was found in a message to `target`.
    pub fn new(target: McpToolTarget, payment: &EmbeddedPayment) -> Self {
        Self {
            target,
            is_mpp: matches!(payment.credential, PaymentCredential::Meta(MPP_META_KEY, _)),
            is_checkout: matches!(payment.credential, PaymentCredential::Checkout(_)),
            payment_json: format_credential(&payment.credential),
            purchase_digest: payment.purchase_id.get_digest(),
        }
    }

    /// Submits the payment to `gate` for `principal`, and returns a permit once it is committed to the ledger.
    pub async fn admit(
        self,
        gate: &AdmissionController,
        principal: &Principal,
        disconnect_probe: Option<DisconnectProbe>,
    ) -> Result<Permit<McpCredential>, Refusal> {
        let purchase = PurchaseId::Certain(self.purchase_digest);
        let credential = if self.is_checkout {
            PaymentCredential::for_checkout(purchase)
        } else {
            PaymentCredential::Meta(if self.is_mpp { MPP_META_KEY } else { X402_META_KEY }, self.payment_json.into())
        };
        let request_info = Arc::new(self.target.build_request_info(principal));
        let payment = PaymentRequest::new(request_info.clone(), None, credential, purchase, disconnect_probe);
        gate.admit_message(&request_info, Ok(&payment), StdioCarrier).await
    }
}

/// A message to a stdio server. The relay that has its text may be another process, so only the credential is returned.
struct StdioCarrier;

impl PaymentCarrier for StdioCarrier {
    type Message = McpCredential;

    async fn into_message(self, replacement: Option<&PaymentCredential>) -> Result<McpCredential, Refusal> {
        Ok(replacement.map(format_credential).map_or(McpCredential::Unchanged, McpCredential::Replacement))
    }
}

/// Returns the JSON of a `credential` that is embedded in a message.
fn format_credential(credential: &PaymentCredential) -> String {
    String::from_utf8_lossy(credential.as_bytes()).into_owned()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn derives_a_different_host_for_any_change_to_the_invocation() {
        let derive_name = |settings: &str, working_directory: &str| {
            let upstream = toml::from_str(&format!("id = 'Exa'\n{settings}")).unwrap();
            StdioServerHost::from_upstream(&upstream, Path::new(working_directory)).0.to_string()
        };
        let is_valid = |name: &str| serde_json::from_value::<StdioServerHost>(json!(name)).is_ok();
        let names = [
            derive_name("command = 'node'\nargs = ['a', 'b']", "/p"),
            derive_name("command = 'node'\nargs = ['a b']", "/p"),
            derive_name("command = 'deno'\nargs = ['a', 'b']", "/p"),
            derive_name("command = 'node'\nargs = ['a', 'b']", "/q"),
            derive_name("command = 'node'\nargs = ['a', 'b']\nenv.NODE_OPTIONS = '-r x'", "/p"),
        ];
        assert_eq!(names.iter().collect::<HashSet<_>>().len(), names.len());
        assert_eq!(names[0], derive_name("command = 'node'\nargs = ['a', 'b']\nstart_timeout = '1s'", "/p"));
        assert!(names.iter().all(|name| name.starts_with("exa-") && is_valid(name)));
        assert!(!is_valid("api.exa.ai"));
    }
}
