//! The client connection as hyper sees it.

use std::{
    io,
    pin::Pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll, ready},
};

use sentinel_net::transport::{AsyncIo, ReadAheadIo};
use sentinel_util::sync::lock;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::ExchangeState;

/// Writes the queued 1xx responses before hyper's own output, and reports flushes to the [`ExchangeState`].
pub(super) struct Http1ClientIo<T> {
    pub(super) io: ReadAheadIo<T>,
    pub(super) state: Arc<ExchangeState>,
}

impl<T: AsyncIo> Http1ClientIo<T> {
    fn poll_write_informational(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut queue = lock(&self.state.informational_queue);
        while !queue.is_empty() {
            let byte_count = ready!(Pin::new(&mut self.io).poll_write(cx, &queue))?;
            if byte_count == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            queue.drain(..byte_count);
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncIo> AsyncRead for Http1ClientIo<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl<T: AsyncIo> AsyncWrite for Http1ClientIo<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_write_informational(cx))?;
        Pin::new(&mut self.io).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper calls this only once its own buffer is empty.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_write_informational(cx))?;
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        let had_unflushed_bytes = self.state.has_unflushed_bytes.swap(false, SeqCst);
        if had_unflushed_bytes && self.state.is_aborting.load(SeqCst) {
            cx.waker().wake_by_ref();
        }
        Poll::Ready(Ok(()))
    }

    /// Does nothing, because the connection outlives hyper, to be upgraded or closed gracefully.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
