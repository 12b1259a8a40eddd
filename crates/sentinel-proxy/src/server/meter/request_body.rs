//! The body of a model call, which is parsed as it is sent. Under a budget, a frame that causes a refusal is not sent.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame};
use sentinel_core::{
    model::{budget::ModelBudget, stream::ModelRequestParser},
    refusal::Refusal,
};
use sentinel_ledger::RequestInfo;
use sentinel_net::transport::{
    BoxBody, BoxError,
    buffer_limit::{BufferKind, BufferReservation, FramePoll, SMALL_BUFFER_BYTES},
    encoding::ContentDecoder,
};
use sentinel_util::sync::lock;
use tokio::sync::OwnedSemaphorePermit;

use crate::server::{
    ProxyServer,
    context::{OriginAccess, RequestContext},
};

/// A frame, an error, or with `None` the end of the body.
type OptionalFrame = Option<Result<Frame<Bytes>, BoxError>>;
type PendingFrameDecision = Pin<Box<dyn Future<Output = Result<Frame<Bytes>, Refusal>> + Send>>;

pub(super) struct MeteredRequestBody {
    source: BoxBody,
    parser: ContentDecoder<ModelRequestParser>,
    /// The frames that have been parsed and checked, but not sent.
    buffered_frames: VecDeque<OptionalFrame>,
    /// The memory of `buffered_frames`.
    reservation: BufferReservation,
    is_sent: Arc<AtomicBool>,
    /// `None` without a budget, and after a refusal.
    budget_check: Option<ModelBudgetCheck>,
    /// Withholds a frame while the gate records its refusal.
    pending_decision: Option<PendingFrameDecision>,
}

/// The state of a [`MeteredRequestBody`] that its meter reads.
pub(super) struct RequestProgress {
    pub(super) parser: Arc<Mutex<ModelRequestParser>>,
    /// Whether all of the request's JSON has been passed to the upstream connection.
    pub(super) is_sent: Arc<AtomicBool>,
}

struct ModelBudgetCheck {
    /// An error if the ledger is unavailable.
    budgets: Result<Vec<ModelBudget>, Refusal>,
    proxy: Arc<ProxyServer>,
    access: Arc<OriginAccess>,
    request_info: Arc<RequestInfo>,
}

impl MeteredRequestBody {
    pub(super) fn new(source: BoxBody, parser: ContentDecoder<ModelRequestParser>) -> Self {
        Self {
            source,
            parser,
            buffered_frames: VecDeque::new(),
            reservation: BufferReservation::default(),
            is_sent: Arc::default(),
            budget_check: None,
            pending_decision: None,
        }
    }

    pub(super) fn share_progress(&self) -> RequestProgress {
        RequestProgress { parser: self.parser.reader().clone(), is_sent: self.is_sent.clone() }
    }

    /// Checks the part of the body that has arrived against the budgets. That is usually all of it, so a refused call
    /// sends nothing. Returns the call's slot among the agent's concurrent calls.
    pub(super) async fn enforce_budgets(
        &mut self,
        context: &RequestContext<'_>,
    ) -> Result<Option<OwnedSemaphorePermit>, Refusal> {
        let has_ended = self.buffer_ready_frames();
        if has_ended && !lock(self.parser.reader()).is_model_call() {
            return Ok(None);
        }
        let access = &context.access;
        let concurrency_permit = context.gate().acquire_model_call_slot(&access.principal.agent).await;
        let budgets = context.gate().load_model_budgets(&access.principal, &access.config).await;
        self.budget_check = Some(ModelBudgetCheck {
            budgets,
            proxy: context.session.proxy.clone(),
            access: access.clone(),
            request_info: context.build_request_info(),
        });
        if let Some(decision) = self.check_budgets() {
            decision.await?;
        }
        Ok(concurrency_permit)
    }

    /// Buffers the frames that are available without waiting, within the buffer limit. Returns whether the body ended.
    fn buffer_ready_frames(&mut self) -> bool {
        let mut buffered_bytes = 0;
        let mut has_ended = self.source.is_end_stream();
        while !has_ended
            && (buffered_bytes < SMALL_BUFFER_BYTES
                || self.reservation.try_grow_to(buffered_bytes, BufferKind::Optional).is_ok())
            && let Poll::Ready(frame) = self.poll_source(&mut Context::from_waker(Waker::noop()))
        {
            buffered_bytes += size_of::<OptionalFrame>() + get_data(&frame).map_or(0, Bytes::len);
            has_ended = !matches!(frame, Some(Ok(_))) || self.source.is_end_stream();
            self.buffered_frames.push_back(frame);
        }
        has_ended
    }

    fn poll_source(&mut self, cx: &mut Context<'_>) -> FramePoll {
        let frame = ready!(Pin::new(&mut self.source).poll_frame(cx));
        if let Some(data) = get_data(&frame) {
            self.parser.feed(data);
        }
        Poll::Ready(frame)
    }

    /// If what has been parsed violates a budget, returns the future that records the refusal. In monitor mode that
    /// future succeeds.
    fn check_budgets(&mut self) -> Option<impl Future<Output = Result<(), Refusal>> + use<>> {
        let ModelBudgetCheck { budgets, access, .. } = self.budget_check.as_ref()?;
        let refusal =
            lock(self.parser.reader()).check_budgets(budgets.as_deref(), &access.config.policy.models).err()?;
        let ModelBudgetCheck { proxy, request_info, .. } = self.budget_check.take()?;
        Some(async move { proxy.admission.refuse_model_call(&request_info, refusal).await })
    }

    fn poll_next_frame(&mut self, cx: &mut Context<'_>) -> FramePoll {
        if let Some(frame) = self.buffered_frames.pop_front() {
            if self.buffered_frames.is_empty() {
                self.reservation = BufferReservation::default();
            }
            return Poll::Ready(frame);
        }
        loop {
            if let Some(decision) = &mut self.pending_decision {
                let result = ready!(decision.as_mut().poll(cx));
                self.pending_decision = None;
                return Poll::Ready(Some(result.map_err(Into::into)));
            }
            let Some(frame) = ready!(self.poll_source(cx)).transpose()? else { return Poll::Ready(None) };
            let Some(decision) = self.check_budgets() else { return Poll::Ready(Some(Ok(frame))) };
            self.pending_decision = Some(Box::pin(async { decision.await.map(|()| frame) }));
        }
    }
}

fn get_data(frame: &OptionalFrame) -> Option<&Bytes> {
    frame.as_ref()?.as_ref().ok()?.data_ref()
}

impl Body for MeteredRequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> FramePoll {
        let frame = ready!(self.poll_next_frame(cx));
        if matches!(frame, Some(Ok(_)))
            && self.buffered_frames.iter().all(Option::is_none)
            && lock(self.parser.reader()).is_complete()
        {
            self.is_sent.store(true, Relaxed);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.buffered_frames.is_empty() && self.pending_decision.is_none() && self.source.is_end_stream()
    }
}
