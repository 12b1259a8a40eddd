//! Meters a call to a model as it streams, and enforces model budgets. No byte is changed, and no event is delayed.

mod request_body;

use std::{
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use http::{Method, Response};
use http_body_util::BodyExt;
use sentinel_core::{
    model::{
        TokenEstimate, budget, stream,
        stream::{ModelPathKind, ModelRequestParser, ModelResponseParser},
    },
    payment::receipt::SettlementReceipt,
    refusal::Refusal,
    stream::ChunkReader,
};
use sentinel_net::{
    transport::{
        BoxBody,
        encoding::{ContentDecoder, has_unknown_coding},
    },
    upstream::{UpstreamBody, UpstreamError, UpstreamRequestKind},
};
use sentinel_util::sync::lock;
use tokio::sync::OwnedSemaphorePermit;

use self::request_body::{MeteredRequestBody, RequestProgress};
use super::{
    ProxyServer,
    context::{OriginAccess, RequestContext},
};

/// Under a budget, how long a response is still read after its client has disconnected. The usage report directly
/// follows the last token, so it is counted even if the client disconnects just before it. A response that is still
/// being generated is cancelled after this timeout.
const DISCONNECT_DRAIN_TIMEOUT: Duration = Duration::from_millis(400);

/// Classifies a request by its head alone. Returns `None` if it needs neither metering nor a budget check.
pub(super) fn classify_request(context: &RequestContext<'_>) -> Option<ModelPathKind> {
    let RequestContext { head, access, .. } = context;
    let is_websocket = context.inspection.kind == UpstreamRequestKind::Upgrade;
    if !is_websocket && matches!(head.method, Method::GET | Method::HEAD | Method::OPTIONS | Method::DELETE) {
        return None;
    }
    let has_budget = access.has_model_budget();
    let is_budgeted_provider = has_budget && access.config.policy.models.is_provider_endpoint(&access.origin.endpoint);
    match stream::classify_path(head.uri.path(), is_websocket, is_budgeted_provider) {
        ModelPathKind::NotModelCall => None,
        ModelPathKind::Unmetered if !has_budget => None,
        ModelPathKind::PossibleModelCall if head.headers.contains_key("anthropic-version") => {
            Some(ModelPathKind::ModelCall)
        }
        path_kind => Some(path_kind),
    }
}

/// The meter of one call. Dropping it records the call, with an estimate if the response reported no usage.
pub(super) struct ModelCallMeter {
    proxy: Arc<ProxyServer>,
    access: Arc<OriginAccess>,
    request: RequestProgress,
    response_parser: Option<ContentDecoder<ModelResponseParser>>,
    /// Whether the request carries a payment.
    is_paid: bool,
    /// Whether the provider may bill for the call.
    is_billed: bool,
    /// The call's slot among the agent's concurrent calls under a budget.
    _concurrency_permit: Option<OwnedSemaphorePermit>,
}

impl ModelCallMeter {
    /// Checks a request of `path_kind` against the budgets, using as much of `body` as has arrived, and wraps `body` so
    /// that the rest is parsed as it is sent. Returns `None` if the request is not metered.
    pub(super) async fn start(
        context: &RequestContext<'_>,
        path_kind: ModelPathKind,
        body: &mut Option<BoxBody>,
        is_paid: bool,
    ) -> Result<Option<Box<Self>>, Refusal> {
        // A payment replaces token metering only at an origin that has sent a challenge. Otherwise an agent could evade
        // its model budget by attaching a payment that the origin ignores.
        if is_paid && context.gate().is_seller(&context.build_request_info()) {
            return Ok(None);
        }
        if path_kind == ModelPathKind::Unmetered {
            let refusal = budget::build_unmetered_refusal("is not one whose reply states what it cost");
            context.gate().refuse_model_call(&context.build_request_info(), refusal).await?;
            return Ok(None);
        }
        let Some(source) = body.take() else { return Ok(None) };

        let mut parser = ModelRequestParser::new(path_kind == ModelPathKind::ModelCall);
        // The provider may support the encoding, and would then read a different request from the one that is checked.
        if has_unknown_coding(&context.head.headers) {
            parser.handle_decode_error();
        }
        let mut metered_body =
            MeteredRequestBody::new(source, ContentDecoder::from_headers(&context.head.headers, parser));
        let concurrency_permit =
            if context.access.has_model_budget() { metered_body.enforce_budgets(context).await? } else { None };

        let request = metered_body.share_progress();
        *body = Some(BoxBody::new(metered_body));
        Ok(Some(Box::new(Self {
            proxy: context.session.proxy.clone(),
            access: context.access.clone(),
            request,
            response_parser: None,
            is_paid,
            is_billed: true,
            _concurrency_permit: concurrency_permit,
        })))
    }

    /// Takes the `result` of sending the request, and returns the meter if there is a billed response to parse. An
    /// error status is not billed, but a request that got no response may have been.
    pub(super) fn begin_response(
        mut self: Box<Self>,
        result: &Result<Response<UpstreamBody>, UpstreamError>,
    ) -> Option<Box<Self>> {
        let response = match result {
            Ok(response) => response,
            Err(error) => {
                self.is_billed = error.is_missing_response();
                return None;
            }
        };
        let is_settled_by_payment = self.is_paid && SettlementReceipt::from_headers(response.headers()).is_some();
        self.is_billed = response.status().is_success() && !is_settled_by_payment;
        if !self.is_billed {
            return None;
        }
        self.response_parser = Some(ContentDecoder::from_headers(response.headers(), ModelResponseParser::default()));
        Some(self)
    }

    /// Parses the next `chunk` of the response, and returns whether the response is complete.
    pub(super) fn observe_chunk(&mut self, chunk: &[u8]) -> bool {
        let Some(parser) = &mut self.response_parser else { return false };
        parser.feed(chunk);
        lock(parser.reader()).is_complete()
    }

    /// Under a budget, briefly reads the `remaining_body` of a response whose client has disconnected, for its usage.
    pub(super) fn drain_after_disconnect(mut self: Box<Self>, mut remaining_body: UpstreamBody) {
        if !self.access.has_model_budget() || !lock(&self.request.parser).is_model_call() {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let tasks = self.proxy.connections.clone();
        let drain = async move {
            while let Some(Ok(frame)) = remaining_body.frame().await {
                if frame.data_ref().is_some_and(|data| self.observe_chunk(data)) {
                    break;
                }
            }
        };
        tasks.spawn_on(async { tokio::time::timeout(DISCONNECT_DRAIN_TIMEOUT, drain).await }, &runtime);
    }
}

impl Drop for ModelCallMeter {
    fn drop(&mut self) {
        let request = lock(&self.request.parser);
        let empty_response = Mutex::default();
        let response = lock(self.response_parser.as_ref().map_or(&empty_response, |parser| parser.reader()));
        let accumulator = response.usage_accumulator();

        let names_model = accumulator.model().or(request.model()).is_some();
        let has_reported_usage = accumulator.usage().is_some() && (request.is_model_call() || names_model);
        let is_request_sent = self.response_parser.is_some() || self.request.is_sent.load(Relaxed);
        if self.is_billed && (has_reported_usage || (is_request_sent && request.is_model_call())) {
            let estimate = TokenEstimate { input: request.estimate_tokens(), output: response.estimate_tokens() };
            let call = self.access.config.policy.models.meter_call(accumulator, request.model(), estimate);
            self.proxy.admission.count_model_call(&self.access.principal, &call);
        }
    }
}
