//! x402 test helpers: a seller that accepts any payment, and a buyer that signs any offer.

use std::sync::LazyLock;

use base64::prelude::*;
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use sentinel::demo::buyer;
pub(crate) use sentinel::demo::{build_offer, encode_json_header};
use sentinel_core::payment::evm::EvmSigner;
use sentinel_net::transport::BoxBody;
use serde_json::{Value, json};

use super::origin::{MockOrigin, OriginProtocol, build_full_body};

/// One cent in the atomic units of USDC, which has six decimals.
pub(crate) const ATOMIC_UNITS_PER_CENT: u64 = 10_000;
pub(crate) const TRUSTED_SELLER_POLICY: &str = "payments.trusted_domains = ['seller.test']\n";

/// The key that signs every test payment.
pub(crate) static BUYER_KEY: LazyLock<EvmSigner> = LazyLock::new(buyer::generate_ephemeral_key);

/// Returns an offer with a price of `cents`.
pub(crate) fn build_offer_cents(cents: u64) -> Value {
    build_offer(cents * ATOMIC_UNITS_PER_CENT)
}

/// Returns a new signed payment of `cents`.
pub(crate) fn sign_payment_cents(cents: u64) -> Value {
    sign_offer(&build_offer_cents(cents))
}

/// Returns a payment for `offer` with a new nonce, signed with [`BUYER_KEY`].
pub(crate) fn sign_offer(offer: &Value) -> Value {
    buyer::sign_offer(&BUYER_KEY, offer).unwrap()
}

/// Returns `value` with `new_value` at the JSON `pointer`, creating any missing members.
pub(crate) fn set_json_pointer(mut value: Value, pointer: &str, new_value: impl Into<Value>) -> Value {
    *pointer.split('/').skip(1).fold(&mut value, |value, key| &mut value[key]) = new_value.into();
    value
}

/// Decodes a header `value` that holds base64-encoded JSON.
pub(crate) fn decode_json_header(value: impl AsRef<[u8]>) -> Value {
    serde_json::from_slice(&BASE64_STANDARD.decode(value).unwrap()).unwrap()
}

/// Returns an x402 version 2 challenge with `offers`.
pub(crate) fn build_challenge(offers: &[Value]) -> Value {
    json!({ "x402Version": 2, "resource": { "url": "https://seller.test/a" }, "accepts": offers })
}

/// Returns a 402 response with `offers` in its `payment-required` header.
pub(crate) fn build_402_response(offers: &[Value]) -> Response<BoxBody> {
    Response::builder()
        .status(402)
        .header("payment-required", encode_json_header(&build_challenge(offers)))
        .body(build_full_body("{}"))
        .unwrap()
}

/// Returns a response with `status`, `body` and a settlement receipt that reports `is_success`.
pub(crate) fn build_receipt_response(status: u16, is_success: bool, body: &'static str) -> Response<BoxBody> {
    let receipt = json!({ "success": is_success, "transaction": if is_success { "0xabc" } else { "" } });
    Response::builder()
        .status(status)
        .header("payment-response", encode_json_header(&receipt))
        .body(build_full_body(body))
        .unwrap()
}

/// Returns whether `request` has an x402 or MPP payment header.
pub(crate) fn has_payment_header<B>(request: &Request<B>) -> bool {
    let is_mpp = request.headers().values().any(|value| value.as_bytes().starts_with(b"Payment "));
    is_mpp || ["payment-signature", "x-payment"].iter().any(|name| request.headers().contains_key(*name))
}

impl MockOrigin {
    /// Starts a seller that accepts any payment. It charges the atomic amount in `?price=`, or one cent by default, and
    /// serves `/free` without payment.
    pub(crate) async fn start_seller() -> Self {
        Self::start_with_handler(OriginProtocol::Http2, |request| {
            if has_payment_header(request) {
                return build_receipt_response(200, true, "goods");
            }
            if request.uri().path() == "/free" {
                return Response::new(build_full_body("gratis"));
            }
            let price = request.uri().query().and_then(|query| query.strip_prefix("price="));
            let atomic_amount = price.map_or(ATOMIC_UNITS_PER_CENT, |price| price.parse().unwrap());
            build_402_response(&[build_offer(atomic_amount)])
        })
        .await
    }

    /// Returns the number of received requests that had a payment header.
    pub(crate) fn paid_request_count(&self) -> usize {
        self.received_requests().iter().filter(|request| has_payment_header(request)).count()
    }
}

/// A response with its body fully read.
#[derive(Debug)]
pub(crate) struct TestResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl TestResponse {
    /// Sends `request`, and reads the whole response.
    pub(crate) async fn fetch(request: reqwest::RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        Self {
            status: response.status().as_u16(),
            headers: response.headers().clone(),
            body: response.bytes().await.unwrap(),
        }
    }

    #[track_caller]
    pub(crate) fn parse_json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Returns the refusal or error code if sentinel generated the response, and otherwise the status.
    pub(crate) fn outcome_code(&self) -> String {
        let is_from_sentinel =
            ["sentinel-decision", "sentinel-error"].iter().any(|name| self.headers.contains_key(*name));
        if is_from_sentinel { self.parse_json()["code"].as_str().unwrap().to_owned() } else { self.status.to_string() }
    }

    /// Returns the id of the approval request in a refusal. Panics if there is none.
    #[track_caller]
    pub(crate) fn approval_id(&self) -> String {
        self.parse_json()["approval_id"].as_str().unwrap_or_else(|| panic!("no approval_id: {self:?}")).to_owned()
    }

    /// Returns the offers in the `payment-required` header.
    pub(crate) fn offers(&self) -> Vec<Value> {
        decode_json_header(&self.headers["payment-required"])["accepts"].as_array().unwrap().clone()
    }
}

pub(crate) async fn send_get(client: &reqwest::Client, url: &str) -> TestResponse {
    TestResponse::fetch(client.get(url)).await
}

/// Sends a GET request with `payment`, without first fetching a challenge.
pub(crate) async fn send_payment(client: &reqwest::Client, url: &str, payment: &Value) -> TestResponse {
    TestResponse::fetch(client.get(url).header("payment-signature", encode_json_header(payment))).await
}

/// Sends a new payment of `cents`, and returns the outcome code.
pub(crate) async fn send_payment_cents(client: &reqwest::Client, url: &str, cents: u64) -> String {
    send_payment(client, url, &sign_payment_cents(cents)).await.outcome_code()
}

/// Requests `url` and, like an SDK, retries with a payment for the first offer if the response is a 402.
pub(crate) async fn fetch_with_payment(client: &reqwest::Client, url: &str) -> TestResponse {
    let response = send_get(client, url).await;
    if response.status != 402 {
        return response;
    }
    send_payment(client, url, &sign_offer(&response.offers()[0])).await
}
