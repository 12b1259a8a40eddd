//! Admits the payments in a client's WebSocket messages, and matches them with the server's responses.

use std::{path::Path, sync::Arc};

use http::HeaderMap;
use sentinel_core::{
    payment::{
        credential::PaymentCredential,
        embedded::EmbeddedPayment,
        responses::RpcResponse,
        scanner::{MessageEnvelope, PaymentKind},
    },
    refusal::Refusal,
};
use sentinel_net::transport::{spool::BodySpool, websocket_frames};
use sentinel_util::sync::lock;
use serde_json::{Value, json};

use super::WebSocketRelay;
use crate::{
    gate::{FailureRecordFuture, PaymentCarrier, SentPayment},
    server::{
        body::{BodyInspector, BufferedBody},
        error_response::build_refusal_json,
        payment_request::{build_embedded_payment_request, scope_to_tool},
        settlement::{ChallengeRecorder, apply_rpc_response},
    },
};

/// A code in the range that JSON-RPC reserves for servers.
const JSON_RPC_REFUSAL_CODE: i64 = -32003;
/// The close code for a policy violation (RFC 6455, section 7.4.1).
const POLICY_VIOLATION_CLOSE_CODE: u16 = 1008;
/// The maximum number of requests that await a response. At this limit the oldest unpaid request is evicted, or else
/// the oldest paid request, whose payment then counts as undelivered.
const MAX_PENDING_REQUESTS: usize = 256;

/// A tool call, an A2A message or a paid message whose final response has not arrived.
pub(super) struct PendingSocketRequest {
    /// `None` for a payment in a protocol whose responses sentinel cannot parse.
    id: Option<Value>,
    recorder: ChallengeRecorder,
    payment: Option<SentPayment>,
}

/// The decision on a buffered message.
pub(super) enum MessageVerdict {
    /// The server is sent this message.
    Send(OutgoingMessage),
    /// The client is sent these frames.
    Refuse(Vec<u8>),
}

pub(super) enum OutgoingMessage {
    /// The frames as they were received.
    Original(BodySpool),
    /// A payload whose payment was replaced with an earlier authorization. It must be encoded into new frames.
    Rewritten(Box<BufferedBody>),
}

impl WebSocketRelay {
    /// Decides whether to send or refuse the complete message in `frames`. `inspector` has already scanned `payload`.
    pub(super) async fn evaluate_message(
        &self,
        inspector: BodyInspector,
        frames: BodySpool,
        payload: &BufferedBody,
    ) -> MessageVerdict {
        let envelope = payload.envelope();
        if inspector.check_decoding().is_ok() && !inspector.has_payment() {
            self.track_unpaid_message(payload).await;
            return MessageVerdict::Send(OutgoingMessage::Original(frames));
        }
        let is_mpp_session = !envelope.is_json_rpc()
            && inspector.has_view(|scanner| scanner.findings().iter().any(|finding| finding.kind == PaymentKind::Mpp));
        match self.admit_paid_message(inspector, frames, payload, is_mpp_session).await {
            Ok(message) => MessageVerdict::Send(message),
            Err(refusal) if is_mpp_session => MessageVerdict::Refuse(encode_mpp_refusal(&refusal)),
            Err(refusal) => MessageVerdict::Refuse(encode_json_rpc_refusal(&refusal, envelope.get_id())),
        }
    }

    /// Tracks `payload` if it is a tool call or an A2A message, since its response may be a challenge.
    async fn track_unpaid_message(&self, payload: &BufferedBody) {
        let envelope = payload.envelope();
        if !envelope.is_tool_call() && !envelope.is_a2a() {
            return;
        }
        let mut request = self.create_request(envelope);
        if envelope.is_a2a() {
            request.recorder.task_purchase = Some(payload.identify_purchase(&HeaderMap::new()).await);
        }
        self.track_request(request);
    }

    /// Returns the message to send. Its payment counts as sent, because a failed write may still have arrived.
    async fn admit_paid_message(
        &self,
        inspector: BodyInspector,
        frames: BodySpool,
        payload: &BufferedBody,
        is_mpp_session: bool,
    ) -> Result<OutgoingMessage, Refusal> {
        let gate = &self.proxy.admission;
        let request_info = self.build_request_info();
        let embedded = payload.extract_payment(inspector).await;
        let payment = embedded
            .as_ref()
            .map(|embedded| build_embedded_payment_request(gate, &request_info, self.uri.query(), embedded, None));
        let carrier = WebSocketCarrier {
            frames,
            payload,
            payment: embedded.as_ref().ok(),
            spool_directory: &self.proxy.spool_directory,
        };
        let mut permit =
            gate.admit_message(&request_info, payment.as_ref().map_err(|refusal| *refusal), carrier).await?;
        let Ok(EmbeddedPayment { envelope, .. }) = &embedded else {
            // Monitor mode has admitted a payment that cannot be parsed, so there is no outcome to record.
            let (message, _unpriced_payment) = permit.send();
            return Ok(message);
        };

        let mut request = self.create_request(envelope);
        let has_parsable_response = is_mpp_session || envelope.is_json_rpc() || envelope.is_a2a();
        if !has_parsable_response {
            request.id = None;
            permit.disable_scoring();
        }
        let (message, sent_payment) = permit.send();
        request.payment = Some(sent_payment);
        self.track_request(request);
        Ok(message)
    }

    fn create_request(&self, envelope: &MessageEnvelope) -> PendingSocketRequest {
        let request_info = scope_to_tool(&self.build_request_info(), envelope.get_tool_name());
        let recorder = ChallengeRecorder { proxy: self.proxy.clone(), request_info, task_purchase: None };
        PendingSocketRequest { id: Some(envelope.get_id()), recorder, payment: None }
    }

    fn track_request(&self, request: PendingSocketRequest) {
        let mut pending_requests = lock(&self.pending_requests);
        if pending_requests.len() == MAX_PENDING_REQUESTS {
            let unpaid_index = pending_requests.iter().position(|request| request.payment.is_none());
            pending_requests.remove(unpaid_index.unwrap_or(0));
        }
        pending_requests.push_back(request);
    }

    /// Applies `response` to its pending request, and returns the write that records a failed payment.
    pub(super) fn settle_response(&self, response: RpcResponse) -> Option<FailureRecordFuture> {
        let mut pending_requests = lock(&self.pending_requests);
        let index = pending_requests.iter().position(|request| request.id.as_ref() == Some(&response.id))?;
        let is_final = !response.is_progress;
        pending_requests[index].recorder.record_challenge(&response);
        let failure_record = apply_rpc_response(&mut pending_requests[index].payment, response);
        if is_final {
            pending_requests.remove(index);
        }
        failure_record
    }

    /// Treats the end of a server's message as the delivery of the oldest payment whose responses cannot be parsed.
    pub(super) fn complete_untracked_payment(&self) {
        let mut pending_requests = lock(&self.pending_requests);
        let index = pending_requests.iter().position(|request| request.id.is_none());
        if let Some(payment) = index.and_then(|index| pending_requests.remove(index)?.payment) {
            payment.complete();
        }
    }
}

/// A WebSocket message that contains a payment.
struct WebSocketCarrier<'a> {
    frames: BodySpool,
    payload: &'a BufferedBody,
    /// `None` if the payment could not be parsed.
    payment: Option<&'a EmbeddedPayment>,
    spool_directory: &'a Arc<Path>,
}

impl PaymentCarrier for WebSocketCarrier<'_> {
    type Message = OutgoingMessage;

    async fn into_message(self, replacement: Option<&PaymentCredential>) -> Result<OutgoingMessage, Refusal> {
        let Some((replacement, payment)) = replacement.zip(self.payment) else {
            return Ok(OutgoingMessage::Original(self.frames));
        };
        let payload = self.payload.replace_payment(payment, replacement, self.spool_directory).await?;
        Ok(OutgoingMessage::Rewritten(Box::new(payload)))
    }
}

/// Returns the frame of a JSON-RPC error with `refusal`, in response to the request with `id`.
fn encode_json_rpc_refusal(refusal: &Refusal, id: Value) -> Vec<u8> {
    let message = format!("{refusal} {}", refusal.format_hint());
    let error = json!({ "code": JSON_RPC_REFUSAL_CODE, "message": message, "data": build_refusal_json(refusal) });
    websocket_frames::encode_text(json!({ "jsonrpc": "2.0", "id": id, "error": error }).to_string().as_bytes(), false)
}

/// Returns the frames with which a seller that uses the mppx SDK rejects a credential: an error frame, then a close
/// frame. Without the close frame, a client whose voucher is refused mid-stream would wait forever.
fn encode_mpp_refusal(refusal: &Refusal) -> Vec<u8> {
    let message = format!("{refusal} {}", refusal.format_hint());
    let error =
        json!({ "mpp": "payment-error", "status": 403, "message": message, "data": build_refusal_json(refusal) });
    let error_frame = websocket_frames::encode_text(error.to_string().as_bytes(), false);
    [error_frame, websocket_frames::encode_close(POLICY_VIOLATION_CLOSE_CODE, refusal.code.as_str())].concat()
}
