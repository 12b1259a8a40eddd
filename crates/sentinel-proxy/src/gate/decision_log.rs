//! Logs one event for each decision, as a readable line and as fields, and counts it.

use sentinel_core::{money::Usd, refusal::Refusal};
use sentinel_ledger::{RequestInfo, counters::COUNTERS};
use sentinel_util::text::escape_unprintable;

use super::admission::AdmissionGrant;

/// What the gate does with a refused request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum RefusalAction {
    Refuse,
    /// The request waits for the owner's response.
    Hold,
    /// Monitor mode forwards the request.
    Override,
}

/// Logs and counts an admitted payment. In the log, `basis` is the reason that it was allowed, and `waived` is the code
/// of a refusal that monitor mode overrode.
pub(super) fn log_admission(request: &RequestInfo, payment_id: i64, grant: &AdmissionGrant) {
    let (label, basis) = match grant {
        AdmissionGrant::AlreadyCounted => ("allow", "repeat"),
        AdmissionGrant::ResendOriginal(_) => ("retry", "presented again"),
        AdmissionGrant::New(_, Ok(reason)) => ("allow", reason.as_str()),
        AdmissionGrant::New(_, Err(_)) => ("waive", "monitor"),
    };
    let (amount, overridden_code) = match grant {
        AdmissionGrant::New(amount, verdict) => {
            let overridden_code = verdict.as_ref().err().map(|refusal| refusal.code.as_str());
            COUNTERS.record_payment(basis, *amount);
            match overridden_code {
                Some(code) => COUNTERS.record_decision("waived", code),
                None => COUNTERS.record_decision("allow", basis),
            }
            (*amount, overridden_code)
        }
        AdmissionGrant::AlreadyCounted | AdmissionGrant::ResendOriginal(_) => {
            COUNTERS.record_decision("allow", "repeat");
            (Usd::ZERO, None)
        }
    };

    let agent = &request.principal.agent;
    let host = request.origin.host();
    let path = escape_unprintable(&request.to_redacted_path());
    tracing::info!(
        event = "decision", decision = "allow", %agent, %host, path, amount_usd = %amount, basis,
        waived = overridden_code, payment_id,
        "{label:<6} {amount} USD  {agent} -> {host}{path}  {}, payment {payment_id}", overridden_code.unwrap_or(basis),
    );
}

pub(super) fn log_refusal(action: RefusalAction, request: &RequestInfo, amount: Option<Usd>, refusal: &Refusal) {
    let code = refusal.code.as_str();
    let (event, label) = match action {
        RefusalAction::Hold => ("held", "hold"),
        RefusalAction::Override => {
            COUNTERS.record_decision("waived", code);
            ("decision", "waive")
        }
        RefusalAction::Refuse => {
            COUNTERS.record_refusal(refusal.code);
            ("decision", if refusal.requires_approval() { "ask" } else { "block" })
        }
    };

    let agent = &request.principal.agent;
    let host = request.origin.host();
    let path = escape_unprintable(&request.to_redacted_path());
    let amount_usd = amount.map(|amount| amount.to_string());
    let approval_hint = refusal.approval_id.as_ref().map(|id| format!(" To allow it: sentinel approve {id}"));
    tracing::info!(
        event, decision = refusal.decision().as_str(), code, %agent, %host, path, amount_usd,
        approval_id = refusal.approval_id, forwarded = action == RefusalAction::Override,
        "{label:<6} {} USD  {agent} -> {host}{path}  {code}: {refusal}{}",
        amount_usd.as_deref().unwrap_or("?"), approval_hint.unwrap_or_default(),
    );
}
