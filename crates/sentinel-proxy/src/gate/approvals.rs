//! Validates and records the owner's response to an approval request. The caller authenticates the owner first.

use jiff::Timestamp;
use sentinel_core::{money::Usd, policy::PolicyDuration, refusal::RefusalCode};
use sentinel_ledger::{
    LedgerTransaction, SqlResult,
    approvals::{ApprovalRequest, ApprovalResponse, ApprovalState},
};
use sentinel_util::text::quote_untrusted;

/// How long an allowance is valid unless the owner gives a period.
pub const DEFAULT_ALLOWANCE_PERIOD: PolicyDuration = PolicyDuration::from_secs(24 * 3600);
/// The refusals that are not about an amount, which an allowance cannot resolve.
const SINGLE_USE_CODES: [RefusalCode; 2] = [RefusalCode::PaymentUnresolved, RefusalCode::PaymentUnpriced];

/// The reason that a response cannot be recorded. Each string is the request's id.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ApprovalError {
    /// No request has the id.
    #[error("there is no request {0}; `sentinel approvals` lists them")]
    NotFound(String),
    /// The request has expired.
    #[error("request {0} has expired; the agent's next attempt creates a new request")]
    Expired(String),
    /// The request's payment has been made.
    #[error("request {0} was approved, and its payment has been made")]
    AlreadyUsed(String),
    /// The request is an allowance, which can only be denied.
    #[error("request {0} already has an allowance; `sentinel deny {0}` ends it")]
    AllowanceExists(String),
    /// The request can only be approved once.
    #[error("request {0} is not about an amount, so it can only be approved once, without --up-to")]
    AllowanceUnsupported(String),
    /// The allowance is less than the request's amount.
    #[error("an allowance of {limit} USD would not cover this request for {amount} USD")]
    AllowanceTooSmall {
        /// The allowance's limit.
        limit: Usd,
        /// The request's amount.
        amount: Usd,
    },
}

/// Returns the request with `id` if `response` can be recorded for it at `now`.
pub fn validate_approval_response(
    transaction: &LedgerTransaction,
    id: &str,
    response: ApprovalResponse,
    now: Timestamp,
) -> SqlResult<Result<ApprovalRequest, ApprovalError>> {
    let Some(request) = transaction.get_approval_request(&id.trim().to_lowercase())? else {
        return Ok(Err(ApprovalError::NotFound(quote_untrusted(id))));
    };
    let is_single_use = SINGLE_USE_CODES.iter().any(|code| code.as_str() == request.code);
    Ok(match (request.state, response) {
        (ApprovalState::Used, _) => Err(ApprovalError::AlreadyUsed(request.id)),
        _ if request.expires_at <= now => Err(ApprovalError::Expired(request.id)),
        (ApprovalState::Allowance, ApprovalResponse::ApproveOnce | ApprovalResponse::GrantAllowance(_)) => {
            Err(ApprovalError::AllowanceExists(request.id))
        }
        (_, ApprovalResponse::GrantAllowance(_)) if is_single_use => {
            Err(ApprovalError::AllowanceUnsupported(request.id))
        }
        (_, ApprovalResponse::GrantAllowance(limit)) if limit < request.amount_usd => {
            Err(ApprovalError::AllowanceTooSmall { limit, amount: request.amount_usd })
        }
        _ => Ok(request),
    })
}

/// Records `response`, valid until `expires_at`, for the request with `id`, and returns the updated request.
pub fn apply_approval_response(
    transaction: &LedgerTransaction,
    id: &str,
    response: ApprovalResponse,
    now: Timestamp,
    expires_at: Timestamp,
) -> SqlResult<Result<ApprovalRequest, ApprovalError>> {
    let request = match validate_approval_response(transaction, id, response, now)? {
        Ok(request) => request,
        Err(error) => return Ok(Err(error)),
    };
    // Anyone may deny, so a second denial must not shorten the first.
    let is_repeated_denial = request.state == ApprovalState::Denied && matches!(response, ApprovalResponse::Deny);
    let expires_at = if is_repeated_denial { expires_at.max(request.expires_at) } else { expires_at };
    transaction.record_approval_response(&request.id, response, expires_at)?;
    Ok(transaction.get_approval_request(&request.id)?.ok_or(ApprovalError::NotFound(request.id)))
}
