//! An HTTP request whose response can contain a challenge in its body: an MCP tool call or an A2A message.

use sentinel_core::payment::{purchase::PurchaseId, scanner::MessageEnvelope};

use super::{body::InspectedBody, context::RequestContext};

/// The single tool call or A2A message in a request body.
pub(super) struct RpcRequest {
    pub(super) envelope: MessageEnvelope,
    /// For an A2A message without a payment, what a payment for the resulting task will buy.
    pub(super) task_purchase: Option<PurchaseId>,
}

impl RpcRequest {
    /// Returns the request in `body`, or `None` for a batch or a body that is not fully buffered.
    ///
    /// `body` is borrowed mutably because it is not `Sync`, and this future must be `Send`.
    pub(super) async fn from_body(context: &RequestContext<'_>, body: &mut InspectedBody) -> Option<Self> {
        let has_payment = body.needs_decision();
        let whole_body = body.whole_body()?;
        let envelope = whole_body.envelope();
        if envelope.is_in_batch || !(envelope.is_tool_call() || envelope.is_a2a()) {
            return None;
        }
        let may_start_task = envelope.is_a2a() && !has_payment;
        let task_purchase = if may_start_task { Some(context.identify_purchase(whole_body).await) } else { None };
        Some(Self { envelope: envelope.clone(), task_purchase })
    }
}
