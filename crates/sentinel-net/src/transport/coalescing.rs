//! Coalesces the writes that h2 makes during one poll, and sends them when the poll ends.
//!
//! h2 flushes after each DATA frame, which costs a system call per 16 KiB and per small body. Coalescing never waits
//! for further bytes, so it adds no latency.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    ops::Range,
    pin::{Pin, pin},
    sync::{Arc, Mutex},
    task::{Context, Poll, ready},
};

use sentinel_util::sync::lock;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::buffer_pool;

/// The connection that is passed to h2. Flushing it is a no-op, so it must be used inside [`Flusher::run_with_flush`].
pub struct CoalescingWriter<T>(Arc<Mutex<CoalescingState<T>>>);

/// Sends the bytes that the paired [`CoalescingWriter`] has buffered.
pub struct Flusher<T>(Arc<Mutex<CoalescingState<T>>>);

struct CoalescingState<T> {
    io: T,
    buffer: Vec<u8>,
    unsent_range: Range<usize>,
    needs_flush: bool,
}

/// Wraps `io`, and returns the buffering writer with its flusher.
pub fn coalesce_writes<T>(io: T) -> (CoalescingWriter<T>, Flusher<T>) {
    let state =
        Arc::new(Mutex::new(CoalescingState { io, buffer: Vec::new(), unsent_range: 0..0, needs_flush: false }));
    (CoalescingWriter(state.clone()), Flusher(state))
}

impl<T: AsyncWrite + Unpin> Flusher<T> {
    /// Runs `future`, and flushes the buffered bytes each time it is pending. Returns early if a flush fails.
    pub async fn run_with_flush(self, future: impl Future) {
        let mut future = pin!(future);
        poll_fn(|cx| {
            if future.as_mut().poll(cx).is_ready() {
                return Poll::Ready(());
            }
            match lock(&self.0).poll_flush(cx) {
                Poll::Ready(Err(_)) => Poll::Ready(()),
                _ => Poll::Pending,
            }
        })
        .await;
    }
}

impl<T: AsyncWrite + Unpin> CoalescingState<T> {
    /// Writes all buffered bytes to `io`, and returns the buffer to the pool.
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent_range.is_empty() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.buffer[self.unsent_range.clone()]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written_bytes => self.unsent_range.start += written_bytes,
            }
        }
        self.unsent_range = 0..0;
        buffer_pool::release_buffer(&mut self.buffer);
        Poll::Ready(Ok(()))
    }

    fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.needs_flush {
            ready!(self.poll_send(cx))?;
            ready!(Pin::new(&mut self.io).poll_flush(cx))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for CoalescingWriter<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut lock(&self.0).io).poll_read(cx, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for CoalescingWriter<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let state = &mut *lock(&self.0);
        if state.unsent_range.end == buffer_pool::BUFFER_BYTES {
            ready!(state.poll_send(cx))?;
        }
        if state.buffer.is_empty() {
            state.buffer = buffer_pool::acquire_buffer();
        }
        let copied_bytes = io::Write::write_vectored(&mut &mut state.buffer[state.unsent_range.end..], slices)?;
        state.unsent_range.end += copied_bytes;
        state.needs_flush = true;
        Poll::Ready(Ok(copied_bytes))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = lock(&self.0);
        ready!(state.poll_flush(cx))?;
        Pin::new(&mut state.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

    use super::*;

    #[tokio::test]
    async fn flushes_in_order_when_pending_or_shut_down() {
        let bytes: Vec<u8> = (0..3 * buffer_pool::BUFFER_BYTES).map(|index| (index % 251) as u8).collect();
        let (client, mut server) = duplex(1000);
        let (mut client, flusher) = coalesce_writes(client);
        let client_task = async {
            client.write_all(b"?").await.unwrap();
            assert_eq!(client.read_u8().await.unwrap(), b'!');
            for chunk in bytes.chunks(7001) {
                client.write_all(chunk).await.unwrap();
            }
            client.shutdown().await.unwrap();
        };
        let mut received = Vec::new();
        let server_task = async {
            assert_eq!(server.read_u8().await.unwrap(), b'?');
            server.write_all(b"!").await.unwrap();
            server.read_to_end(&mut received).await.unwrap();
        };
        tokio::join!(flusher.run_with_flush(client_task), server_task);
        assert!(received == bytes);
    }

    #[tokio::test]
    async fn write_error_ends_the_future() {
        let (mut client, flusher) = coalesce_writes(duplex(1).0);
        let future = async {
            client.write_all(b"?").await.unwrap();
            std::future::pending::<()>().await;
        };
        flusher.run_with_flush(future).await;
    }
}
