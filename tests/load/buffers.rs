//! Tests that all buffers together stay within 512 MiB, the memory limit of the proxy in the deployment files.

use std::{
    future::{pending, poll_fn},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use h2::{SendStream, client::ResponseFuture};
use http::Response;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::{sync::Barrier, task::JoinSet};

use crate::{
    acquire_test_lock,
    support::{
        binary::{ProxyProcess, TestHome},
        encodings::TestBodyEncoding,
        origin::{MockOrigin, OriginProtocol, build_full_body},
        raw::{self, RawHttpConnection},
        resources::{MIB, read_memory_bytes},
        wait_until,
        x402::*,
    },
};

const MEMORY_LIMIT_BYTES: usize = 512 * MIB;
/// How far the resident size may remain above its initial value after the load ends.
const MAX_RETAINED_BYTES: usize = 48 * MIB;
const POLICY: &str = "payments.trusted_domains = ['test']\nrate_limits.payments_per_minute = 100000";
const STREAMS_PER_CONNECTION: usize = 512;
/// How long the proxy must grant no flow-control window before an upload counts as stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);

/// The pending response and the request body stream of an unfinished upload.
type OpenUpload = (ResponseFuture, SendStream<Bytes>);

/// Returns a JSON array of about `length` bytes, with `item` repeated.
fn build_array(item: &str, length: usize) -> Bytes {
    format!("[{}0]", format!("{item},").repeat(length / (item.len() + 1))).into()
}

/// Starts a seller that waits for `concurrency` requests to arrive, and then reads and discards each request body.
async fn start_mcp_seller(concurrency: usize) -> MockOrigin {
    let barrier = Arc::new(Barrier::new(concurrency));
    MockOrigin::start_streaming(OriginProtocol::Http1, move |mut request| {
        let barrier = barrier.clone();
        async move {
            barrier.wait().await;
            while request.body_mut().frame().await.transpose()?.is_some() {}
            let result = json!({ "_meta": { "x402/payment-response": { "success": true } } });
            Ok(Response::new(build_full_body(json!({ "id": 1, "result": result }).to_string())))
        }
    })
    .await
}

/// Sends a paid tool call whose payment follows `arguments`, and returns the status.
async fn call_paid_tool(mut client: RawHttpConnection, tool_index: usize, arguments: Bytes) -> String {
    let head =
        format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"t{tool_index}","arguments":"#);
    let tail =
        format!(r#","_meta":{}}}}}"#, json!({ "x402/payment": sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT)) }));
    let length = head.len() + arguments.len() + tail.len();
    client
        .send_request_head("POST /mcp", &format!("content-type: application/json\r\ncontent-length: {length}\r\n"))
        .await;
    for chunk in [head.as_bytes()].into_iter().chain(arguments.chunks(64 << 10)).chain([tail.as_bytes()]) {
        client.send(chunk).await;
    }
    // The response waits for every other call, which can take longer than the timeout of one read.
    tokio::io::AsyncBufReadExt::fill_buf(&mut client.0).await.unwrap();
    client.read_message().await.outcome_code()
}

/// Opens [`STREAMS_PER_CONNECTION`] uploads on one HTTP/2 connection. Each sends `prefix` and then filler bytes, until
/// it has sent `max_bytes` or the proxy stops reading.
async fn stall_uploads(
    proxy: &ProxyProcess,
    origin: &MockOrigin,
    prefix: &'static str,
    max_bytes: usize,
) -> Vec<OpenUpload> {
    let mut connection = raw::connect_http2(proxy, origin).await;
    let filler = Bytes::from(vec![b'x'; 64 << 10]);
    let mut uploads = JoinSet::new();
    for _ in 0..STREAMS_PER_CONNECTION {
        let mut request = raw::build_http2_request("POST", origin, "/upload");
        request.headers_mut().insert("content-type", "application/json".parse().unwrap());
        poll_fn(|cx| connection.poll_ready(cx)).await.unwrap();
        let (response, mut stream) = connection.send_request(request, false).unwrap();
        let filler = filler.clone();
        uploads.spawn(async move {
            let mut chunk = Bytes::from(prefix);
            let mut sent_bytes = 0;
            while sent_bytes < max_bytes {
                sent_bytes += chunk.len();
                if stream.send_data(chunk, false).is_err() {
                    break;
                }
                stream.reserve_capacity(1);
                let granted = tokio::time::timeout(STALL_TIMEOUT, poll_fn(|cx| stream.poll_capacity(cx))).await;
                if !matches!(granted, Ok(Some(Ok(_)))) {
                    break;
                }
                chunk = filler.clone();
            }
            (response, stream)
        });
    }
    uploads.join_all().await
}

/// Starts an origin that accepts requests and never reads their bodies.
async fn start_unresponsive_origin() -> MockOrigin {
    MockOrigin::start_streaming(OriginProtocol::Http2, async |request| {
        let _unread = request;
        pending().await
    })
    .await
}

/// Asserts that peak RSS stayed within `limit_bytes`, and waits until the memory has been released to the OS.
fn assert_memory_bounded(proxy: &ProxyProcess, scenario: &str, initial_bytes: usize, limit_bytes: usize) {
    let peak_bytes = read_memory_bytes(proxy, "VmHWM");
    assert!(peak_bytes < limit_bytes, "{scenario}: the peak was {} MiB", peak_bytes / MIB);
    let read_size_if_released = || {
        let resident_bytes = read_memory_bytes(proxy, "VmRSS");
        (resident_bytes < initial_bytes + MAX_RETAINED_BYTES).then_some(resident_bytes)
    };
    let final_bytes = tokio::task::block_in_place(|| wait_until("the memory is returned", read_size_if_released));
    println!(
        "{scenario}: {} MiB before, {} at the peak, {} after",
        initial_bytes / MIB,
        peak_bytes / MIB,
        final_bytes / MIB
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn completes_large_paid_calls_during_stalled_uploads() {
    const CALL_COUNT: usize = 64;
    let _test_lock = acquire_test_lock().await;
    let seller = start_mcp_seller(CALL_COUNT).await;
    let unresponsive = start_unresponsive_origin().await;
    let home = TestHome::with_policy(POLICY);
    let proxy = home.start_proxy();
    let initial_bytes = read_memory_bytes(&proxy, "VmRSS");

    let stalled = stall_uploads(&proxy, &unresponsive, r#"{"file":""#, usize::MAX).await;
    let small_objects = build_array(r#"{"a":1}"#, 20_000_000);
    let long_strings = build_array(&format!("\"{}\"", "x".repeat(10_000)), 20_000_000);
    let mut calls = JoinSet::new();
    for index in 0..CALL_COUNT {
        // An unoptimized lexer would take minutes over 64 bodies of small objects.
        let arguments = if index == 0 || !cfg!(debug_assertions) { &small_objects } else { &long_strings };
        calls.spawn(call_paid_tool(RawHttpConnection::open(&proxy, &seller).await, index, arguments.clone()));
    }
    assert_eq!(calls.join_all().await, ["200"; CALL_COUNT]);
    assert_eq!(home.wait_for_payments().iter().filter(|payment| payment["state"] == "settled").count(), CALL_COUNT);

    let mut open_count = 0;
    for (response, _stream) in stalled {
        open_count += usize::from(futures_util::FutureExt::now_or_never(response).is_none());
    }
    assert_eq!(open_count, STREAMS_PER_CONNECTION);
    assert_memory_bounded(&proxy, "64 paid calls of 20 MB and 512 stalled uploads", initial_bytes, MEMORY_LIMIT_BYTES);
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_uploads_over_the_buffer_limit_and_serves_small_requests() {
    let _test_lock = acquire_test_lock().await;
    let unresponsive = start_unresponsive_origin().await;
    let echo = MockOrigin::start_echo(OriginProtocol::Http2).await;
    let home = TestHome::with_policy(POLICY);
    let proxy = home.start_proxy();
    let initial_bytes = read_memory_bytes(&proxy, "VmRSS");

    let mut stalled = Vec::new();
    // An upload with the JSON-RPC prefix is buffered, since a payment may follow. Its client stops after 1 MiB.
    for (prefix, max_bytes) in [(r#"{"file":""#, usize::MAX), (r#"{"method":"m","params":""#, MIB)].repeat(3) {
        stalled.extend(stall_uploads(&proxy, &unresponsive, prefix, max_bytes).await);
    }
    assert_eq!(TestResponse::fetch(proxy.build_client().post(echo.url("a.test/")).body("small")).await.body, "small");

    let responses =
        stalled.into_iter().filter_map(|(response, _)| futures_util::FutureExt::now_or_never(response)?.ok());
    let errors: Vec<_> =
        responses.map(|response| (response.status(), response.headers()["sentinel-error"].clone())).collect();
    assert!(!errors.is_empty());
    assert!(errors.iter().all(|(status, code)| *status == 503 && code == "buffer_limit_exceeded"));
    assert_memory_bounded(&proxy, "3,072 stalled uploads", initial_bytes, MEMORY_LIMIT_BYTES);
}

#[tokio::test(flavor = "multi_thread")]
async fn bounds_memory_with_unread_downloads() {
    let _test_lock = acquire_test_lock().await;
    let content = Bytes::from(vec![0; 4 * MIB]);
    let origin =
        MockOrigin::start_with_handler(OriginProtocol::Http2, move |_| Response::new(build_full_body(content.clone())))
            .await;
    let home = TestHome::with_policy(POLICY);
    let proxy = home.start_proxy();
    let initial_bytes = read_memory_bytes(&proxy, "VmRSS");

    let mut responses = Vec::new();
    for _ in 0..4 {
        let mut connection = raw::connect_http2(&proxy, &origin).await;
        for _ in 0..STREAMS_PER_CONNECTION {
            poll_fn(|cx| connection.poll_ready(cx)).await.unwrap();
            let (response, _) = connection.send_request(raw::build_http2_request("GET", &origin, "/"), true).unwrap();
            responses.push(raw::await_with_timeout(response).await);
        }
    }
    assert!(responses.iter().take(STREAMS_PER_CONNECTION).all(|response| response.as_ref().unwrap().status() == 200));
    drop(responses);
    assert_memory_bounded(&proxy, "2,048 stalled downloads", initial_bytes, MEMORY_LIMIT_BYTES);
}

#[tokio::test(flavor = "multi_thread")]
async fn streams_messages_with_many_small_objects() {
    let _test_lock = acquire_test_lock().await;
    let objects = build_array(r#"{"a":1}"#, 8_000_000);
    let reply = [br#"{"id":1,"result":{"structuredContent":"#, &objects[..], b"}}"].concat();
    let compressed = Bytes::from(TestBodyEncoding::Gzip(0).encode(&reply));
    let expected = compressed.clone();
    let free_server = MockOrigin::start_with_handler(OriginProtocol::Http2, move |_| {
        Response::builder().header("content-encoding", "gzip").body(build_full_body(compressed.clone())).unwrap()
    })
    .await;
    let seller = start_mcp_seller(1).await;
    let home = TestHome::with_policy(POLICY);
    let proxy = home.start_proxy();
    let initial_bytes = read_memory_bytes(&proxy, "VmRSS");

    let call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "list" } });
    let request =
        proxy.build_client().post(free_server.url("mcp.test/mcp")).json(&call).timeout(Duration::from_mins(3));
    assert!(TestResponse::fetch(request).await.body == expected);
    let arguments = build_array(r#"{"a":1}"#, 20_000_000);
    assert_eq!(call_paid_tool(RawHttpConnection::open(&proxy, &seller).await, 0, arguments).await, "200");
    // The limit is relative, since the code of a debug build alone takes about 50 MiB.
    assert_memory_bounded(&proxy, "a reply of 8 MB and a paid call of 20 MB", initial_bytes, initial_bytes + 64 * MIB);
}
