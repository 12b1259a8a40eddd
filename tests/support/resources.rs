//! Resource checks with many clients or large transfers. The suite runs them at a small scale, and `tests/load` at full
//! scale.

use std::{fs, time::Duration};

use bytes::Bytes;
use tokio::{io::AsyncReadExt, task::JoinSet};

use super::{
    binary::{ProxyProcess, TestHome},
    origin::{MockOrigin, OriginProtocol},
    raw::*,
    wait_until,
};

pub(crate) const MIB: usize = 1 << 20;

/// Returns `field` of `/proc/PID/status` in bytes. `VmRSS` is the current resident memory, and `VmHWM` its peak.
pub(crate) fn read_memory_bytes(proxy: &ProxyProcess, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", proxy.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
}

/// Returns the number of sockets that `proxy` has open.
pub(crate) fn count_sockets(proxy: &ProxyProcess) -> usize {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", proxy.pid())).unwrap();
    let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

/// Waits until `proxy` has at most `max_count` sockets open.
#[track_caller]
pub(crate) fn wait_for_socket_count(proxy: &ProxyProcess, max_count: usize) {
    wait_until("the sockets are closed", || (count_sockets(proxy) <= max_count).then_some(()));
}

/// The behavior of a simulated client.
#[derive(Clone, Copy, Debug)]
pub(crate) enum ClientBehavior {
    /// Sends one request over TLS and keeps the connection open.
    Idle,
    /// Requests an endless response and reads none of its body.
    SlowReader,
    /// Sends a body a byte at a time, and never ends it.
    SlowSender,
    /// Stops in the middle of a request head.
    PartialHead,
}

impl ClientBehavior {
    /// Starts an origin that suits this behavior.
    async fn start_origin(self) -> MockOrigin {
        if let Self::Idle = self {
            return MockOrigin::start_streaming(OriginProtocol::Http2, async |_| {
                Ok(http::Response::new(super::origin::build_full_body("ok")))
            })
            .await;
        }
        MockOrigin::start_raw(OriginProtocol::Plaintext, async move |io| {
            let mut server = RawHttpConnection::new(io);
            if server.read_head().await.head.starts_with("GET") {
                server.send("HTTP/1.1 200 OK\r\n\r\n").await;
                let block = generate_test_bytes(64 * 1024);
                while tokio::io::AsyncWriteExt::write_all(&mut server.0, &block).await.is_ok() {}
            } else {
                // An informational response acknowledges each byte and leaves the request open.
                while server.0.read_u8().await.is_ok() {
                    drop(server.try_send("HTTP/1.1 102 Processing\r\n\r\n").await);
                }
            }
        })
        .await
    }

    /// Sends the request that this behavior describes on `client`, and leaves the connection open.
    async fn start_request(self, client: &mut RawHttpConnection) {
        match self {
            Self::Idle => assert_eq!(client.get("/").await.text(), "ok"),
            Self::SlowReader => {
                client.send_request_head("GET /", "").await;
                assert_eq!(client.read_head().await.status(), 200);
            }
            Self::SlowSender => {
                client.send_request_head("POST /", "Content-Length: 1000000\r\n").await;
                for _ in 0..30 {
                    client.send("x").await;
                    assert_eq!(client.read_head().await.status(), 102);
                }
            }
            Self::PartialHead => client.send("GET / HTTP/1.1\r\nHost: a.te").await,
        }
    }
}

/// Connects and disconnects `client_count` clients three times. Asserts that each client costs at most
/// `max_bytes_per_client` of memory, and that no memory or socket leaks.
pub(crate) async fn assert_connection_churn_bounded(
    behavior: ClientBehavior,
    client_count: usize,
    max_bytes_per_client: usize,
) {
    let home = TestHome::with_policy("");
    let origin = behavior.start_origin().await;
    let proxy = home.start_proxy();
    // The shared upstream HTTP/2 connection stays in the pool.
    let idle_socket_count = count_sockets(&proxy) + usize::from(origin.protocol == OriginProtocol::Http2);
    behavior.start_request(&mut RawHttpConnection::open(&proxy, &origin).await).await;
    let initial_bytes = read_memory_bytes(&proxy, "VmRSS");
    let mut connected_bytes = Vec::new();
    let mut disconnected_bytes = Vec::new();

    for _ in 0..3 {
        let clients = connect_clients(&proxy, &origin, behavior, client_count).await;
        if let ClientBehavior::SlowReader = behavior {
            // In this time, a proxy without backpressure would buffer hundreds of megabytes.
            tokio::time::sleep(Duration::from_millis(300)).await;
        }
        connected_bytes.push(read_memory_bytes(&proxy, "VmRSS"));
        assert!((client_count..=idle_socket_count + 2 * client_count + 2).contains(&count_sockets(&proxy)));
        drop(clients);
        tokio::task::block_in_place(|| wait_for_socket_count(&proxy, idle_socket_count));
        disconnected_bytes.push(read_memory_bytes(&proxy, "VmRSS"));
    }

    let to_mib = |samples: &[usize]| samples.iter().map(|bytes| bytes / MIB).collect::<Vec<_>>();
    println!(
        "{client_count} {behavior:?}: {} MiB before, {:?} while connected, {:?} after",
        initial_bytes / MIB,
        to_mib(&connected_bytes),
        to_mib(&disconnected_bytes)
    );
    let max_bytes = initial_bytes + client_count * max_bytes_per_client + 8 * MIB;
    assert!(connected_bytes.iter().all(|bytes| *bytes < max_bytes), "{behavior:?}");
    if cfg!(target_env = "gnu") && connected_bytes[2] > initial_bytes + 64 * MIB {
        let threshold = initial_bytes + (connected_bytes[2] - initial_bytes) / 2;
        let read_if_below_threshold = || {
            let resident_bytes = read_memory_bytes(&proxy, "VmRSS");
            (resident_bytes < threshold).then_some(resident_bytes)
        };
        let final_bytes = tokio::task::block_in_place(|| wait_until("the memory is released", read_if_below_threshold));
        println!("{client_count} {behavior:?}: {} MiB after memory was released to the OS", final_bytes / MIB);
    }
    assert!(
        connected_bytes[2] < connected_bytes[1] + connected_bytes[0].saturating_sub(initial_bytes) / 2 + 4 * MIB,
        "{behavior:?} leaks"
    );
}

/// Connects `client_count` clients to `origin` through `proxy`, and starts a request with `behavior` on each.
async fn connect_clients(
    proxy: &ProxyProcess,
    origin: &MockOrigin,
    behavior: ClientBehavior,
    client_count: usize,
) -> Vec<RawHttpConnection> {
    const BATCH_SIZE: usize = 32;
    let mut clients = Vec::new();
    while clients.len() < client_count {
        let mut batch = JoinSet::new();
        for _ in 0..(client_count - clients.len()).min(BATCH_SIZE) {
            let mut client = RawHttpConnection::open(proxy, origin).await;
            batch.spawn(async move {
                behavior.start_request(&mut client).await;
                client
            });
        }
        clients.extend(batch.join_all().await);
    }
    clients
}

/// Uploads and downloads `length` bytes with each pairing of client and origin protocols, and asserts that the proxy's
/// peak memory stays bounded.
pub(crate) async fn assert_transfer_memory_bounded(length: usize) {
    for (protocol, alpn) in [
        (OriginProtocol::Plaintext, "http/1.1"),
        (OriginProtocol::Http2, "h2"),
        (OriginProtocol::Http1, "h2"),
        (OriginProtocol::Http2, "http/1.1"),
    ] {
        let home = TestHome::with_policy("");
        let proxy = home.start_proxy();
        let origin = MockOrigin::start_streaming(protocol, async move |request| {
            let mut body = request.into_body();
            let received = count_body_bytes(&mut body).await;
            Ok(http::Response::new(sentinel_net::transport::BoxBody::new(RepeatingBody::new(received))))
        })
        .await;
        let client = proxy.build_long_timeout_client(alpn);
        let echo = async |length| {
            let post = client.post(origin.url("a.test/")).body(reqwest::Body::wrap(RepeatingBody::new(length)));
            assert_eq!(count_body_bytes(&mut reqwest::Body::from(post.send().await.unwrap())).await, length);
        };
        echo(1).await;
        let initial_bytes = read_memory_bytes(&proxy, "VmHWM");
        let start_time = std::time::Instant::now();
        echo(length).await;
        let growth_bytes = read_memory_bytes(&proxy, "VmHWM") - initial_bytes;
        let size_mib = length / MIB;
        let elapsed = start_time.elapsed();
        println!(
            "{size_mib} MiB each way, {alpn} to {protocol:?}: {} KiB more at the peak, {elapsed:.1?}",
            growth_bytes / 1024
        );
        assert!(growth_bytes < 12 * MIB);
    }
}

impl ProxyProcess {
    fn build_long_timeout_client(&self, alpn: &str) -> reqwest::Client {
        let proxy = reqwest::Proxy::all(format!("http://{}", self.address)).unwrap();
        let builder = reqwest::Client::builder().proxy(proxy).tls_backend_preconfigured(self.build_tls_config(&[alpn]));
        builder.timeout(20 * super::TEST_TIMEOUT).build().unwrap()
    }
}

async fn count_body_bytes<B: hyper::body::Body<Data = Bytes, Error: std::fmt::Debug> + Unpin>(body: &mut B) -> usize {
    let mut total = 0;
    while let Some(frame) = await_with_timeout(http_body_util::BodyExt::frame(body)).await {
        total += frame.unwrap().data_ref().map_or(0, Bytes::len);
    }
    total
}

/// A body of any length that repeats one block, so that it uses constant memory.
struct RepeatingBody {
    block: Bytes,
    remaining_bytes: usize,
}

impl RepeatingBody {
    fn new(remaining_bytes: usize) -> Self {
        Self { block: generate_test_bytes(64 * 1024), remaining_bytes }
    }
}

impl hyper::body::Body for RepeatingBody {
    type Data = Bytes;
    type Error = sentinel_net::transport::BoxError;

    fn poll_frame(
        mut self: std::pin::Pin<&mut Self>,
        _: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<hyper::body::Frame<Bytes>, Self::Error>>> {
        let block = self.block.slice(..self.remaining_bytes.min(self.block.len()));
        self.remaining_bytes -= block.len();
        (!block.is_empty()).then(|| Ok(hyper::body::Frame::data(block))).into()
    }
}
