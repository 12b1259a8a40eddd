//! The hashes that restrict an approval to one payment. They are stored, so changing one requires a migration.
//!
//! A row of `approvals` matches a payment if its `binding` is equal, and its `request_digest` is equal or NULL.
//!
//! The binding of an approval with an [`ApprovalReason`] omits the path. The ledger stores paths redacted, so a
//! migration could not recompute a hash that included it. The request digest covers the whole path instead. It is
//! salted with the message that is stored in the same row, and so does not depend on how messages are worded now.

use alloy_primitives::{B256, keccak256};
use sentinel_core::{decide::ApprovalReason, payment::PaymentTerms};
use serde_json::json;

use crate::RequestInfo;

/// The values of a payment that a row of `approvals` stores without redaction.
pub(crate) struct StoredTerms {
    pub agent: String,
    pub host: String,
    pub network: String,
    pub asset: String,
    pub pay_to: String,
    /// The amount in atomic units, as a decimal string.
    pub amount_atomic: String,
}

impl StoredTerms {
    /// Returns the binding of an approval of these terms for `reason`.
    pub(crate) fn compute_binding(&self, reason: &ApprovalReason) -> B256 {
        let Self { agent, host, network, asset, pay_to, amount_atomic } = self;
        keccak256(json!([agent, host, network, asset, pay_to, amount_atomic, reason.to_binding_value()]).to_string())
    }
}

/// Returns the key under which the approvals of a payment are stored.
pub fn compute_binding(request: &RequestInfo, terms: &PaymentTerms, reason: Option<&ApprovalReason>) -> B256 {
    let Some(reason) = reason else { return hash_request(request, terms, None) };
    let stored_terms = StoredTerms {
        agent: request.principal.agent.as_str().to_owned(),
        host: request.origin.host().to_string(),
        network: terms.asset.network.clone(),
        asset: terms.asset.address.clone(),
        pay_to: terms.pay_to.clone(),
        amount_atomic: terms.atomic_amount.to_string(),
    };
    stored_terms.compute_binding(reason)
}

/// Returns the `request_digest` of a payment for the row whose `message` column is `stored_message`.
pub(crate) fn compute_request_digest(request: &RequestInfo, terms: &PaymentTerms, stored_message: &str) -> B256 {
    hash_request(request, terms, Some(stored_message))
}

fn hash_request(request: &RequestInfo, terms: &PaymentTerms, salt: Option<&str>) -> B256 {
    let RequestInfo { principal, origin, path, .. } = request;
    let PaymentTerms { asset, pay_to, atomic_amount, .. } = terms;
    let fields =
        json!([principal.agent, origin.host(), path, asset.network, asset.address, pay_to, atomic_amount, salt]);
    keccak256(fields.to_string())
}
