//! Tests that a retry is recognized by its full request content, for any encoding, timing and proxy process.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use serde_json::json;

use crate::support::{
    SeededRng,
    binary::{ProxyProcess, TestHome},
    encodings::{TestBodyEncoding, TimedUpload, split_at_offsets},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    raw::{self, ManualOrigin, RawHttpConnection, generate_test_bytes},
    wait_until,
    x402::*,
};

/// Allows many payments to the test origin, so that only the retry logic can stop one.
const POLICY: &str = "payments.trusted_domains = ['test']\n\
                      payments.route_score = { approval_below = 0, block_below = 0 }\n\
                      rate_limits.payments_per_minute = 100000";

async fn start_failing_seller() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, |_| build_receipt_response(503, false, "")).await
}

fn create_payment_header() -> String {
    format!("payment-signature: {}\r\n", encode_json_header(&sign_payment_cents(1)))
}

/// Returns the distinct authorizations that `seller` received at `path`.
fn list_authorizations(seller: &MockOrigin, path: &str) -> HashSet<Bytes> {
    let requests = seller.received_requests().into_iter().filter(|request| request.uri().path() == path);
    requests.map(|request| Bytes::copy_from_slice(request.headers()["payment-signature"].as_bytes())).collect()
}

/// Sends `upload` to `path` with a new one-cent payment, and returns the outcome code.
async fn send_paid(proxy: &ProxyProcess, seller: &MockOrigin, path: &str, mut upload: TimedUpload) -> String {
    upload.headers += &create_payment_header();
    upload.send(RawHttpConnection::open(proxy, seller).await, path).await.outcome_code()
}

/// Builds an upload from pairs of a delay in milliseconds and a chunk.
fn build_upload(chunks: &[(u64, &[u8])], declares_length: bool) -> TimedUpload {
    let chunks = chunks.iter().map(|(delay_ms, chunk)| (Duration::from_millis(*delay_ms), chunk.to_vec())).collect();
    TimedUpload { headers: String::new(), chunks, declares_length }
}

#[tokio::test(flavor = "multi_thread")]
async fn identifies_late_interrupted_or_large_body_by_full_content() {
    let seller = start_failing_seller().await;
    let home = TestHome::with_policy(POLICY);
    let proxy = home.start_proxy();

    let assert_retry_is_recognized = async |path: &str, start_delay_ms: u64, gap_ms: u64, first_chunk: &[u8]| {
        let build_attempt = |last_chunk: &[u8], declares_length| {
            build_upload(&[(start_delay_ms, first_chunk), (gap_ms, last_chunk)], declares_length)
        };
        let attempts = [
            (build_attempt(b"a", true), 1),
            (build_upload(&[(0, first_chunk), (0, b"a")], true), 1),
            (build_attempt(b"b", false), 2),
        ];
        for (upload, expected_count) in attempts {
            assert_eq!(send_paid(&proxy, &seller, path, upload).await, "503", "{path}");
            assert_eq!(list_authorizations(&seller, path).len(), expected_count, "{path}");
        }
    };
    let large_body = generate_test_bytes(40 << 20);
    tokio::join!(
        assert_retry_is_recognized("/late", 1200, 0, b"x"),
        assert_retry_is_recognized("/gap", 0, 5500, b"x"),
        assert_retry_is_recognized("/large", 0, 0, &large_body)
    );
    assert_eq!(home.get_daily_spend(), "0.06");
}

#[tokio::test(flavor = "multi_thread")]
async fn sends_100_continue_to_http2_client_before_identifying_purchase() {
    let seller = start_failing_seller().await;
    let home = TestHome::with_policy(POLICY);
    let proxy = home.start_proxy();

    let mut client = raw::connect_http2(&proxy, &seller).await;
    for (content, expected_count) in [("one", 1), ("one", 1), ("two", 2)] {
        let mut request = raw::build_http2_request("POST", &seller, "/a");
        request.headers_mut().insert("expect", "100-continue".parse().unwrap());
        request.headers_mut().insert("payment-signature", encode_json_header(&sign_payment_cents(1)).parse().unwrap());
        let (mut response, mut body) = client.send_request(request, false).unwrap();
        let interim = raw::await_with_timeout(std::future::poll_fn(|cx| response.poll_informational(cx))).await;
        assert_eq!(interim.unwrap().unwrap().status(), 100);
        body.send_data(Bytes::from(content), true).unwrap();
        assert_eq!(response.await.unwrap().status(), 503);
        assert_eq!(list_authorizations(&seller, "/a").len(), expected_count);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn treats_unidentified_body_as_possible_retry_without_resending_authorization() {
    let seller = start_failing_seller().await;
    let home = TestHome::with_policy(POLICY);
    let proxy = home.start_proxy();

    // The proxy waits only one second for a gRPC body, since the client may be waiting for the server.
    let build_attempt = |delay_ms, content: &[u8]| TimedUpload {
        headers: "content-type: application/grpc\r\n".into(),
        ..build_upload(&[(delay_ms, content)], false)
    };
    for (path, first_delay_ms, second_delay_ms) in [("/a", 2500, 0), ("/b", 0, 2500), ("/c", 2500, 2500)] {
        assert_eq!(send_paid(&proxy, &seller, path, build_attempt(first_delay_ms, b"one")).await, "503");
        let outcome = send_paid(&proxy, &seller, path, build_attempt(second_delay_ms, b"two")).await;
        assert_eq!(outcome, "payment_unresolved");
    }

    assert_eq!(seller.received_requests().len(), 3);
    assert_eq!(home.get_daily_spend(), "0.03");
}

#[tokio::test(flavor = "multi_thread")]
async fn immediate_retry_at_another_proxy_finds_failure_in_ledger() {
    let seller =
        MockOrigin::start_with_handler(OriginProtocol::Http2, |request: &Request<Bytes>| match request.uri().path() {
            "/mcp" => Response::new(build_full_body(r#"{"id":1,"result":{"isError":true}}"#)),
            _ => build_receipt_response(503, false, "unavailable"),
        })
        .await;
    let home = TestHome::with_policy(POLICY);
    let proxies = [home.start_proxy(), home.start_proxy()];
    let clients = proxies.each_ref().map(ProxyProcess::build_client);

    for index in 0..60 {
        let build_request = |client: &reqwest::Client| {
            let payment = sign_payment_cents(1);
            if index % 2 == 0 {
                return client
                    .get(seller.url(&format!("s.test/{index}")))
                    .header("payment-signature", encode_json_header(&payment));
            }
            let params = json!({ "name": format!("tool{index}"), "_meta": { "x402/payment": payment } });
            client.post(seller.url("s.test/mcp")).json(&json!({ "id": 1, "method": "tools/call", "params": params }))
        };
        let [first, retry] = clients.each_ref().map(build_request);
        // An HTTP client retries on the status alone, with the body unread.
        let failure = first.send().await.unwrap();
        let _unread_response = if index % 2 == 0 {
            Some(failure)
        } else {
            failure.bytes().await.unwrap();
            None
        };
        assert_eq!(TestResponse::fetch(retry).await.outcome_code(), "payment_unresolved", "purchase {index}");
    }
    assert_eq!(seller.received_requests().len(), 60);
}

#[tokio::test(flavor = "multi_thread")]
async fn records_client_disconnect_before_seller_responds() {
    let seller = ManualOrigin::start(OriginProtocol::Http1).await;
    let home = TestHome::with_policy(POLICY);
    let proxies = [home.start_proxy(), home.start_proxy()];

    let mut client = RawHttpConnection::open(&proxies[0], &seller.origin).await;
    client.send_request_head("GET /a", &create_payment_header()).await;
    let (mut silent_server, _) = seller.accept_request().await;
    drop(client);
    let get_delivery = || home.run_json(&["payments", "list"])[0]["delivery"].clone();
    wait_until("the payment is undelivered", || (get_delivery() == "undelivered").then_some(()));

    let mut retry = RawHttpConnection::open(&proxies[1], &seller.origin).await;
    retry.send_request_head("GET /a", &create_payment_header()).await;
    assert_eq!(retry.read_message().await.outcome_code(), "payment_unresolved");

    let is_still_open = tokio::time::timeout(Duration::from_millis(50), silent_server.is_at_eof()).await.is_err();
    assert!(is_still_open, "the failure was recorded only when the upstream request ended");
}

/// Returns one attempt to upload `content`, with a random boundary, encoding, framing and timing.
fn generate_attempt(rng: &mut SeededRng, content: &[u8], is_multipart: bool) -> TimedUpload {
    let boundary = format!("{}{:x}", "-".repeat(rng.next_below(25) as usize), rng.next_below(u64::MAX));
    let part_head = format!("--{boundary}\r\ncontent-disposition: form-data; name=\"file\"\r\n\r\n");
    let (content_type, body) = if is_multipart {
        let body = [part_head.as_bytes(), content, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
        (format!("multipart/form-data; boundary={boundary}"), body)
    } else {
        ("application/octet-stream".to_owned(), content.to_vec())
    };

    let encodings = [
        TestBodyEncoding::Identity,
        TestBodyEncoding::Gzip(rng.next_below(1 << 30) as u32),
        TestBodyEncoding::Zstd,
        TestBodyEncoding::Brotli,
    ];
    let encoding = encodings[rng.next_below(4) as usize];
    let bytes = encoding.encode(&body);

    let mut offsets: Vec<_> = (0..rng.next_below(4)).map(|_| rng.next_below(bytes.len() as u64) as usize).collect();
    offsets.sort_unstable();
    let mut chunks = split_at_offsets(&bytes, &offsets, Duration::from_millis(rng.next_below(30)));
    chunks[0].0 = Duration::from_millis(if rng.next_below(12) == 0 { 1200 } else { rng.next_below(10) });
    let headers = format!("content-type: {content_type}\r\ncontent-encoding: {}\r\n", encoding.get_label());
    TimedUpload { headers, chunks, declares_length: rng.next_below(2) == 0 }
}

#[tokio::test(flavor = "multi_thread")]
async fn sends_one_authorization_per_purchase_for_any_timing_size_boundary_and_proxy() {
    const PURCHASE_COUNT: u64 = 24;
    let seller = start_failing_seller().await;
    let home = TestHome::with_policy(POLICY);
    let proxies = [home.start_proxy(), home.start_proxy()];

    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(402, |seed| seed.parse().unwrap());
    // All purchases go to one URL at once, and differ only in their last bytes.
    let retry_purchase = async |index: u64| {
        let mut rng = SeededRng(seed + index * 1_000_003);
        let max_length = [100, 100_000, 1_000_000][rng.next_below(3) as usize];
        let content = [&generate_test_bytes(rng.next_below(max_length) as usize)[..], &index.to_be_bytes()].concat();
        let is_multipart = rng.next_below(2) == 0;
        let first_proxy = rng.next_below(2) as usize;
        for attempt in 0..4 {
            let proxy = if attempt == 0 { first_proxy } else { rng.next_below(2) as usize };
            let mut upload = generate_attempt(&mut rng, &content, is_multipart);
            upload.headers += &format!("x-purchase: {index}\r\n");
            // Only the proxy that forwarded an authorization can resend it.
            let expected = if proxy == first_proxy { "503" } else { "payment_unresolved" };
            assert_eq!(send_paid(&proxies[proxy], &seller, "/a", upload).await, expected, "purchase {index}");
        }
    };

    futures_util::future::join_all((0..PURCHASE_COUNT).map(retry_purchase)).await;

    let mut purchases_by_authorization = HashMap::<_, HashSet<_>>::new();
    for request in seller.received_requests() {
        let [authorization, purchase] = ["payment-signature", "x-purchase"].map(|name| request.headers()[name].clone());
        purchases_by_authorization.entry(authorization).or_default().insert(purchase);
    }
    assert!(purchases_by_authorization.values().all(|purchases| purchases.len() == 1));
    assert_eq!(purchases_by_authorization.len() as u64, PURCHASE_COUNT);
    assert_eq!(home.get_daily_spend(), "0.24");
}
