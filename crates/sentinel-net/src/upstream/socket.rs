//! A socket to a server, whose response can still be read after the server has stopped reading.
//!
//! A server that rejects an upload responds and closes. The next write then fails, and a caller that stopped at that
//! error would lose the unread response. Write errors are therefore suppressed until reading reaches the end of file.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::transport::descriptors::DescriptorGuard;

/// A TCP connection to an origin or a parent proxy, which counts against the descriptor limit.
pub struct UpstreamSocket {
    _descriptor_guard: DescriptorGuard,
    tcp: TcpStream,
    has_reached_eof: bool,
}

impl UpstreamSocket {
    pub(super) fn new(tcp: TcpStream, descriptor_guard: DescriptorGuard) -> Self {
        Self { _descriptor_guard: descriptor_guard, tcp, has_reached_eof: false }
    }

    /// Replaces an error in `result` with a write of all `get_length()` bytes, unless reading has ended.
    fn suppress_write_error(
        &self,
        result: io::Result<usize>,
        get_length: impl FnOnce() -> usize,
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(match result {
            Err(_) if !self.has_reached_eof => Ok(get_length()),
            result => result,
        })
    }
}

impl AsyncRead for UpstreamSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let capacity = buffer.remaining();
        let result = ready!(Pin::new(&mut self.tcp).poll_read(cx, buffer));
        self.has_reached_eof |= capacity > 0 && buffer.remaining() == capacity;
        Poll::Ready(result)
    }
}

impl AsyncWrite for UpstreamSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let result = ready!(Pin::new(&mut self.tcp).poll_write(cx, bytes));
        self.suppress_write_error(result, || bytes.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let result = ready!(Pin::new(&mut self.tcp).poll_write_vectored(cx, slices));
        self.suppress_write_error(result, || slices.iter().map(|slice| slice.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    /// Ignores errors, which occur only if the server has already closed. Reading reports that.
    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(cx).map(|_| Ok(()))
    }
}
