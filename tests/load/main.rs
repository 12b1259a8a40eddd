//! Tests that take minutes or need thousands of file descriptors. `cargo test --test load -- --nocapture` prints their
//! measurements.

#![cfg(target_os = "linux")]

mod buffers;
mod dashboard;
#[path = "../support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::{binary::TestHome, origin::OriginProtocol, raw::*, resources::*};
use tokio::{
    io::AsyncReadExt,
    sync::{Mutex, MutexGuard},
};

const REQUIRED_OPEN_FILES: u64 = 16_384;

/// Raises the open file limit and returns a guard that serializes the tests, which share this process's descriptors.
async fn acquire_test_lock() -> MutexGuard<'static, ()> {
    static TEST_LOCK: Mutex<()> = Mutex::const_new(());
    let maximum = getrlimit(Resource::Nofile).maximum;
    assert!(
        maximum.is_none_or(|limit| limit >= REQUIRED_OPEN_FILES),
        "these tests need `ulimit -Hn` to be at least {REQUIRED_OPEN_FILES}"
    );
    setrlimit(Resource::Nofile, Rlimit { current: Some(REQUIRED_OPEN_FILES), maximum }).unwrap();
    TEST_LOCK.lock().await
}

#[tokio::test(flavor = "multi_thread")]
async fn bounds_memory_with_ten_thousand_idle_connections() {
    let _test_lock = acquire_test_lock().await;
    assert_connection_churn_bounded(ClientBehavior::Idle, 10_000, 16 * 1024).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn bounds_memory_with_ten_thousand_partial_request_heads() {
    let _test_lock = acquire_test_lock().await;
    assert_connection_churn_bounded(ClientBehavior::PartialHead, 10_000, 40 * 1024).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn bounds_memory_with_slow_readers() {
    let _test_lock = acquire_test_lock().await;
    assert_connection_churn_bounded(ClientBehavior::SlowReader, 200, MIB).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn bounds_memory_with_slow_senders() {
    let _test_lock = acquire_test_lock().await;
    assert_connection_churn_bounded(ClientBehavior::SlowSender, 500, 96 * 1024).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn transfers_a_gigabyte_each_way_in_constant_memory() {
    let _test_lock = acquire_test_lock().await;
    assert_transfer_memory_bounded(1 << 30).await;
}

/// Awaits `operation`, and asserts that its duration is in the range `seconds`.
async fn assert_completes_within(seconds: std::ops::Range<u64>, operation: impl Future) {
    let start_time = Instant::now();
    tokio::time::timeout(Duration::from_secs(seconds.end), operation)
        .await
        .expect("the operation exceeded the upper bound");
    assert!(
        start_time.elapsed().as_secs() >= seconds.start,
        "the operation completed too early, after {:?}",
        start_time.elapsed()
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn enforces_each_fixed_timeout() {
    let home = TestHome::with_policy("");
    let plaintext_origin = ManualOrigin::start(OriginProtocol::Plaintext).await;
    let proxy = home.start_proxy();
    let protocol_detection_timeout = async {
        let mut client = RawHttpConnection::open(&proxy, &plaintext_origin).await;
        assert_completes_within(9..25, async { assert_eq!(client.read_message().await.outcome_code(), "not_http") })
            .await;
    };
    let first_request_timeout = async {
        let mut client = RawHttpConnection::connect_to_proxy(&proxy).await;
        assert_completes_within(50..80, client.0.read_u8()).await;
    };
    let upstream_handshake_timeout = async {
        let silent_origin = ManualOrigin::start(OriginProtocol::Plaintext).await;
        let mut client = RawHttpConnection::connect_to_proxy(&proxy).await;
        client.send_request_head(&format!("GET https://{}/", silent_origin.authority("a.test")), "").await;
        assert_completes_within(29..45, tokio::io::AsyncBufReadExt::fill_buf(&mut client.0)).await;
        let response = client.read_message().await;
        assert_eq!((response.status(), response.outcome_code().as_str()), (504, "connect_timeout"));
    };
    let disconnected_client_timeout = async {
        let mut client = RawHttpConnection::open(&proxy, &plaintext_origin).await;
        client.send_request_head("GET /", "").await;
        let mut server = plaintext_origin.accept_request().await.0;
        drop(client);
        assert_completes_within(25..55, server.0.read_u8()).await;
    };
    let upload_after_response_timeout = async {
        let origin = ManualOrigin::start(OriginProtocol::Http2).await;
        let (_response, _upload) =
            connect_http2(&proxy, &origin).await.send_request(build_http2_request("PUT", &origin, "/"), false).unwrap();
        let (mut request, mut responder) = origin.accept_http2().await.accept_stream().await;
        responder.send_response(build_status_response(202), true).unwrap();
        assert_completes_within(29..45, request.body_mut().data()).await;
    };
    tokio::join!(
        protocol_detection_timeout,
        first_request_timeout,
        upstream_handshake_timeout,
        disconnected_client_timeout,
        upload_after_response_timeout
    );
}
