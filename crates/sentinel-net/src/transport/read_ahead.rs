//! A read buffer that is allocated only while it contains bytes, so that an idle connection uses no buffer memory.

use std::{
    future::poll_fn,
    io,
    ops::Range,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::buffer_pool;

/// A stream that supports peeking and restoring bytes. Writes pass through unchanged.
pub struct ReadAheadIo<T> {
    inner: T,
    buffer: Vec<u8>,
    unread_range: Range<usize>,
    /// Whether every read fills the buffer, and not only `peek`.
    is_eager: bool,
    has_reached_eof: bool,
}

impl<T: AsyncRead + Unpin> ReadAheadIo<T> {
    /// Wraps `inner`. It reads ahead only when [`peek`](Self::peek) is called.
    pub fn new(inner: T) -> Self {
        Self { inner, buffer: Vec::new(), unread_range: 0..0, is_eager: false, has_reached_eof: false }
    }

    /// Enables read-ahead for every read. Use it below TLS, which reads only a few kilobytes at a time.
    pub fn eager(self) -> Self {
        Self { is_eager: true, ..self }
    }

    /// Waits for bytes and returns them without consuming them. The slice is empty at the end of the stream.
    pub async fn peek(&mut self) -> io::Result<&[u8]> {
        poll_fn(|cx| self.poll_fill(cx)).await?;
        Ok(&self.buffer[self.unread_range.clone()])
    }

    /// Makes `bytes` the next bytes to be read.
    pub fn prepend_bytes(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.buffer = [bytes, &self.buffer[self.unread_range.clone()]].concat();
            self.unread_range = 0..self.buffer.len();
        }
    }

    /// Discards the unread bytes and releases the buffer.
    pub fn discard_buffer(&mut self) {
        self.unread_range = 0..0;
        buffer_pool::release_buffer(&mut self.buffer);
    }

    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.unread_range.is_empty() || self.has_reached_eof {
            return Poll::Ready(Ok(()));
        }
        self.buffer = buffer_pool::acquire_buffer();
        let mut read_buffer = ReadBuf::new(&mut self.buffer);
        let result = poll_read_allowing_eof(&mut self.inner, cx, &mut read_buffer);
        self.unread_range = 0..read_buffer.filled().len();
        if self.unread_range.is_empty() {
            self.has_reached_eof = matches!(result, Poll::Ready(Ok(())));
            self.discard_buffer();
        }
        result
    }
}

/// Reads from `io`, treating a missing TLS `close_notify` as a normal end of stream. Many peers omit it, and HTTP
/// framing already detects truncation.
fn poll_read_allowing_eof(
    io: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
    destination: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    Pin::new(io).poll_read(cx, destination).map(|result| match result {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(()),
        result => result,
    })
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadAheadIo<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, destination: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.unread_range.is_empty() && !this.is_eager {
            return poll_read_allowing_eof(&mut this.inner, cx, destination);
        }
        ready!(this.poll_fill(cx))?;
        let count = this.unread_range.len().min(destination.remaining());
        destination.put_slice(&this.buffer[this.unread_range.start..][..count]);
        this.unread_range.start += count;
        if this.unread_range.is_empty() {
            this.discard_buffer();
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadAheadIo<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write(cx, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.inner).poll_write_vectored(cx, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn yields_bytes_once_in_order_and_releases_buffer() {
        let mut reader = ReadAheadIo::new(&b"abcdef"[..]);
        assert_eq!(reader.peek().await.unwrap(), b"abcdef");
        reader.read_exact(&mut [0; 4]).await.unwrap();
        reader.prepend_bytes(b"cd");
        let mut rest = String::new();
        reader.read_to_string(&mut rest).await.unwrap();
        assert_eq!((rest.as_str(), reader.buffer.capacity()), ("cdef", 0));
    }
}
