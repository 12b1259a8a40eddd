//! The control socket, through which sentinel's own commands inside `run` reach the outer proxy.
//!
//! It can read reports, check and admit payments to stdio servers, count model calls and open nested runs. It has no
//! request that approves, releases, resumes or changes the policy. Each message is one line of JSON.

pub mod client;
mod payment;
pub mod server;

use sentinel_core::{
    model::ModelCallUsage, money::Usd, payment::x402::MAX_PAYMENT_BYTES, policy::AgentName, refusal::Refusal,
};
use sentinel_proxy::gate::stdio::{McpPayment, McpToolTarget};
use serde::{Deserialize, Serialize};

use crate::{environment::ProxyEnvironment, query::ReportQuery};

/// The maximum length of a request line. It allows for the JSON escaping of the largest payment.
const MAX_LINE_BYTES: u64 = 4 * MAX_PAYMENT_BYTES as u64;

/// A request line.
#[derive(Serialize, Deserialize)]
struct ControlEnvelope {
    /// Identifies the run that the caller belongs to.
    token: Option<String>,
    request: ControlRequest,
}

/// A response line: the result of the request, or an error message.
type ControlResponse = Result<serde_json::Value, String>;

/// An operation of the control socket.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControlRequest {
    /// Returns a report from the ledger, as the caller's run may see it.
    Query(ReportQuery),
    /// Describes a payment header, using the owner's asset table.
    #[serde(rename = "decode")]
    DecodeHeader(String),
    /// Returns the [`RunMembership`] of the caller's own run.
    #[serde(rename = "join")]
    JoinRun,
    /// Opens a run inside the caller's, which lasts as long as this connection, and returns its [`RunMembership`].
    #[serde(rename = "nest")]
    OpenNestedRun {
        /// The limit on the nested run's payments.
        budget: Option<Usd>,
        /// The limit on the nested run's model calls.
        model_budget: Option<Usd>,
    },
    /// Returns the summary of the run that this connection opened.
    #[serde(rename = "account")]
    GetRunSummary,
    /// Returns the policy's `[mcp]` table, without the servers' variables, and the policy's mode.
    #[serde(rename = "mcp")]
    GetMcpPolicy,
    /// Parses a receipt, using the owner's asset table. Nothing is stored.
    #[serde(rename = "receipt")]
    ParseReceipt(String),
    /// Records a challenge from a stdio server, so that a payment for it can be checked against its price.
    #[serde(rename = "offered")]
    RecordChallenge {
        /// The tool that responded with the challenge. Its key in the control protocol is `stall`.
        #[serde(rename = "stall")]
        target: McpToolTarget,
        /// The JSON of the challenge.
        challenge: String,
    },
    /// Returns a [`ControlAdmissionResult`]. An admitted payment counts in full, whatever is reported about it later.
    #[serde(rename = "admit")]
    AdmitPayment(McpPayment),
    /// Records the server's response to the payment that was last admitted on this connection.
    #[serde(rename = "replied")]
    RecordResponse {
        /// Whether the response is an error.
        #[serde(rename = "failed")]
        has_failed: bool,
        /// Whether the response is another challenge.
        #[serde(rename = "wants_payment")]
        is_payment_required: bool,
    },
    /// Records that the response has reached the client. If the connection closes first, the payment is undelivered.
    #[serde(rename = "settle")]
    CompletePayment,
    /// Prices and counts a call that sentinel itself made to a model. It can only increase the spend.
    #[serde(rename = "model_called")]
    RecordModelCall(Box<ModelCallUsage>),
}

/// The decision on a payment. `Ok(Some(json))` is an earlier authorization to send instead of the new one.
pub type ControlAdmissionResult = Result<Option<String>, Refusal>;

/// What a process needs in order to spend within a run.
#[derive(Serialize, Deserialize)]
pub struct RunMembership {
    /// The agent that the run spends as.
    pub agent: AgentName,
    /// Whether the outermost run is in a sandbox.
    #[serde(rename = "confined")]
    pub is_sandboxed: bool,
    /// The proxy settings, including the run's token.
    #[serde(rename = "setup")]
    pub environment: ProxyEnvironment,
}
