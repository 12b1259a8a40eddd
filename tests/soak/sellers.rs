//! Mock sellers that record the payments that they receive. They also serve free pages and model responses.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming};
use jiff::Timestamp;
use sentinel_core::money::Usd;
use sentinel_net::transport::{BoxBody, BoxError};
use serde_json::json;
use tokio::time::Interval;

use crate::support::{
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::{build_402_response, build_offer, build_receipt_response, decode_json_header},
};

/// The amount and first arrival time of each authorization that reached a seller, keyed by nonce.
pub(crate) type ReceivedPayments = HashMap<String, (Usd, Timestamp)>;

/// One HTTP/1.1 and one HTTP/2 seller, which share a record of received payments.
pub(crate) struct Sellers {
    pub origins: Vec<MockOrigin>,
    received_payments: Arc<Mutex<ReceivedPayments>>,
}

impl Sellers {
    pub(crate) async fn start() -> Self {
        let received_payments = Arc::new(Mutex::default());
        let mut origins = Vec::new();
        for protocol in [OriginProtocol::Http1, OriginProtocol::Http2] {
            let received_payments = received_payments.clone();
            origins.push(
                MockOrigin::start_streaming(protocol, move |request| {
                    handle_request(request, received_payments.clone())
                })
                .await,
            );
        }
        Self { origins, received_payments }
    }

    pub(crate) fn get_received_payments(&self) -> ReceivedPayments {
        self.received_payments.lock().unwrap().clone()
    }
}

/// Responds to `request`. The first path segment selects the behavior, and the query, if any, is the price in atomic
/// units.
async fn handle_request(
    request: Request<Incoming>,
    received_payments: Arc<Mutex<ReceivedPayments>>,
) -> Result<Response<BoxBody>, BoxError> {
    let (head, body) = request.into_parts();
    if let Some(payment) = head.headers.get("payment-signature") {
        let authorization = &decode_json_header(payment)["payload"]["authorization"];
        let nonce = authorization["nonce"].as_str().unwrap();
        let value = authorization["value"].as_str().unwrap();
        received_payments
            .lock()
            .unwrap()
            .entry(nonce.into())
            .or_insert((Usd::from_micros(value.parse()?), Timestamp::now()));
    } else if let Some(price) = head.uri.query() {
        return Ok(build_402_response(&[build_offer(price.parse()?)]));
    }
    let body = body.collect().await?.to_bytes();
    Ok(match head.uri.path().split('/').nth(1).unwrap_or_default() {
        "echo" => Response::new(build_full_body(body)),
        "stream" | "v1" => {
            let events = EventStream {
                remaining_events: build_completion_events().into_iter(),
                interval: tokio::time::interval(Duration::from_millis(20)),
            };
            Response::builder().header("content-type", "text/event-stream").body(BoxBody::new(events))?
        }
        "error" => build_receipt_response(500, false, "sorry"),
        "reset" => return Err("the seller resets the connection".into()),
        _ => build_receipt_response(200, true, "goods"),
    })
}

/// Returns the server-sent events of a streamed chat completion.
pub(crate) fn build_completion_events() -> Vec<String> {
    let build_chunk = |choices, usage| json!({ "object": "chat.completion.chunk", "model": "gpt-4o-mini", "choices": choices, "usage": usage });
    let words =
        ["It ", "is ", "done."].map(|word| build_chunk(json!([{ "index": 0, "delta": { "content": word } }]), None));
    let usage =
        build_chunk(json!([]), Some(json!({ "prompt_tokens": 20, "completion_tokens": 3, "total_tokens": 23 })));
    let events = words.iter().chain([&usage]).map(ToString::to_string).chain(["[DONE]".into()]);
    events.map(|data| format!("data: {data}\n\n")).collect()
}

/// A body that yields one event per tick of `interval`.
struct EventStream {
    remaining_events: std::vec::IntoIter<String>,
    interval: Interval,
}

impl Body for EventStream {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        ready!(self.interval.poll_tick(context));
        Poll::Ready(self.remaining_events.next().map(|event| Ok(Frame::data(event.into()))))
    }
}
