//! A client's socket, and the one timer that closes it when it stalls.
//!
//! Reads and writes only set a flag. The timer checks the flags every few seconds, so a request never resets a timer.

use std::{
    io,
    pin::{Pin, pin},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use sentinel_net::transport::{descriptors, descriptors::DescriptorGuard};
use sentinel_util::sync::lock;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
};

/// The total timeout of a TLS handshake or a request head, even if its bytes keep arriving.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
/// The idle timeout after a half-close, when the client may still be reading or may have exited.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_TICK_INTERVAL: Duration = Duration::from_secs(5);
const MIN_TICK_INTERVAL: Duration = Duration::from_millis(20);

/// A shared handle to a client's TCP connection.
#[derive(Clone)]
pub(super) struct ClientSocket(Arc<ClientSocketState>);

struct ClientSocketState {
    _descriptor_guard: DescriptorGuard,
    tcp: Mutex<TcpStream>,
    /// Whether a read or a write has completed since the last tick.
    has_activity: AtomicBool,
    /// The number of timer ticks spent waiting for a request head, plus one. It is 0 when no head is awaited.
    head_wait_ticks: AtomicU32,
}

impl ClientSocket {
    pub(super) fn new(tcp: TcpStream) -> Self {
        let _ = tcp.set_nodelay(true);
        Self(Arc::new(ClientSocketState {
            _descriptor_guard: descriptors::register_socket(),
            tcp: Mutex::new(tcp),
            has_activity: AtomicBool::new(false),
            head_wait_ticks: AtomicU32::new(1),
        }))
    }

    /// Starts or stops the timeout for a request head. A timeout that has already started keeps its deadline.
    pub(super) fn set_awaiting_head(&self, is_awaiting: bool) {
        if is_awaiting {
            self.0.head_wait_ticks.fetch_max(1, Relaxed);
        } else {
            self.0.head_wait_ticks.store(0, Relaxed);
        }
    }

    /// Makes the close a TCP reset, for a truncated stream that an orderly close would present as complete.
    pub(super) fn reset_on_close(&self) {
        let _ = lock(&self.0.tcp).set_zero_linger();
    }

    /// Completes when the connection has exceeded a timeout or is dead. `get_idle_timeout` is called at each tick.
    pub(super) async fn wait_for_stall(&self, get_idle_timeout: impl Fn() -> Duration) {
        let mut idle_duration = Duration::ZERO;
        loop {
            let idle_timeout = get_idle_timeout();
            let tick = (idle_timeout / 4).clamp(MIN_TICK_INTERVAL, MAX_TICK_INTERVAL);
            tokio::time::sleep(tick).await;
            let had_activity = self.0.has_activity.swap(false, Relaxed);
            idle_duration = if had_activity { Duration::ZERO } else { idle_duration + tick };
            let head_ticks =
                self.0.head_wait_ticks.try_update(Relaxed, Relaxed, |ticks| (ticks > 0).then_some(ticks + 1));

            // The two extra ticks let a request that timed out upstream receive its 504 first.
            let is_idle_timeout = idle_duration > idle_timeout.saturating_add(2 * tick);
            let is_head_timeout = head_ticks.is_ok_and(|ticks| tick * ticks > HEAD_TIMEOUT.min(idle_timeout));
            if is_idle_timeout
                || is_head_timeout
                || (!had_activity && self.is_closed(Interest::WRITABLE))
                || (idle_duration >= HALF_CLOSED_TIMEOUT && self.is_closed(Interest::READABLE))
            {
                return;
            }
        }
    }

    /// Returns whether the client has closed its side. It may still be reading, but that cannot be detected.
    pub(super) fn is_disconnected(&self) -> bool {
        self.is_closed(Interest::READABLE)
    }

    /// Completes when the client closes its side. Only the task that reads the connection may poll it.
    pub(super) async fn wait_for_disconnect(&self) {
        std::future::poll_fn(|cx| {
            let is_readable = lock(&self.0.tcp).poll_read_ready(cx).is_ready();
            if is_readable && self.is_disconnected() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn is_closed(&self, direction: Interest) -> bool {
        let tcp = lock(&self.0.tcp);
        match pin!(tcp.ready(direction)).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(ready)) if direction.is_readable() => ready.is_read_closed(),
            Poll::Ready(Ok(ready)) => ready.is_write_closed(),
            Poll::Ready(Err(_)) => true,
            Poll::Pending => false,
        }
    }

    /// Polls `operation` on the socket, and records its completion as activity.
    fn poll_io<T>(&self, operation: impl FnOnce(Pin<&mut TcpStream>) -> Poll<T>) -> Poll<T> {
        let poll = operation(Pin::new(&mut lock(&self.0.tcp)));
        if poll.is_ready() {
            self.0.has_activity.store(true, Relaxed);
        }
        poll
    }
}

impl AsyncRead for ClientSocket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll_io(|tcp| tcp.poll_read(cx, buffer))
    }
}

impl AsyncWrite for ClientSocket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_io(|tcp| tcp.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_io(|tcp| tcp.poll_write_vectored(cx, slices))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_io(|tcp| tcp.poll_shutdown(cx))
    }
}
