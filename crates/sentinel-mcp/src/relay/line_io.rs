//! Reads lines with a bounded length and rate, and writes lines to the client through a bounded queue.

use std::time::Duration;

use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    sync::{mpsc, oneshot},
    time::Instant,
};

pub(crate) const MAX_LINE_BYTES: usize = 32 << 20;
/// The rate above which a source is throttled, so that it cannot starve the others.
const MAX_LINES_PER_SECOND: u32 = 5_000;
/// The number of lines that may await writing to the client before senders block.
const MAX_QUEUED_LINES: usize = 16;
const READ_BUFFER_BYTES: usize = 64 << 10;

pub(crate) enum BoundedLine {
    Complete(Vec<u8>),
    /// The start of a line that exceeds the limit. The rest of it is discarded.
    TooLong(Vec<u8>),
}

pub(crate) struct BoundedLineReader<R> {
    reader: BufReader<R>,
    max_bytes: usize,
    /// Whether the reader is discarding the rest of an overlong line.
    is_skipping: bool,
    /// The start of the current rate-limit window.
    window_start: Instant,
    window_line_count: u32,
}

impl<R: AsyncRead + Unpin> BoundedLineReader<R> {
    pub(crate) fn new(source: R, max_bytes: usize) -> Self {
        let source = BufReader::with_capacity(READ_BUFFER_BYTES, source);
        Self { reader: source, max_bytes, is_skipping: false, window_start: Instant::now(), window_line_count: 0 }
    }

    /// Returns the next non-blank line, or `None` at the end of the input or after a read error.
    pub(crate) async fn next_line(&mut self) -> Option<BoundedLine> {
        loop {
            self.window_line_count += 1;
            if self.window_line_count > MAX_LINES_PER_SECOND {
                tokio::time::sleep_until(self.window_start + Duration::from_secs(1)).await;
                self.window_start = Instant::now();
                self.window_line_count = 0;
            }
            // Buffered lines never make the task wait, so yield to other tasks explicitly.
            tokio::task::coop::consume_budget().await;
            let mut line = Vec::new();
            let mut limited_reader = (&mut self.reader).take(self.max_bytes as u64 + 1);
            if limited_reader.read_until(b'\n', &mut line).await.ok()? == 0 {
                return None;
            }
            let is_truncated = line.len() > self.max_bytes && !line.ends_with(b"\n");
            let was_skipping = std::mem::replace(&mut self.is_skipping, is_truncated);
            if !was_skipping && !line.trim_ascii().is_empty() {
                return Some(if is_truncated { BoundedLine::TooLong(line) } else { BoundedLine::Complete(line) });
            }
        }
    }
}

/// A handle for writing lines to the client, in the order of the calls.
#[derive(Clone)]
pub(crate) struct ClientLineSender(mpsc::Sender<(String, oneshot::Sender<()>)>);

impl ClientLineSender {
    /// Returns the sender and the future that writes to `client`. The future completes when a write fails.
    pub(crate) fn new(mut client: impl AsyncWrite + Unpin) -> (Self, impl Future<Output = ()>) {
        let (sender, mut queue) = mpsc::channel::<(String, oneshot::Sender<()>)>(MAX_QUEUED_LINES);
        (Self(sender), async move {
            while let Some((line, ack_sender)) = queue.recv().await {
                if client.write_all((line + "\n").as_bytes()).await.is_err() || client.flush().await.is_err() {
                    break;
                }
                let _ = ack_sender.send(());
            }
        })
    }

    /// Waits until `line` is written, and returns whether it was.
    pub(crate) async fn send(&self, line: String) -> bool {
        let (ack_sender, ack_receiver) = oneshot::channel();
        self.0.send((line, ack_sender)).await.is_ok() && ack_receiver.await.is_ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn truncates_long_line_and_reads_next_line() {
        let mut lines = BoundedLineReader::new(&b"abcd\n\r\nabcdefghijkl\nxy"[..], 4);
        let mut actual = Vec::new();
        while let Some(line) = lines.next_line().await {
            actual.push(match line {
                BoundedLine::Complete(bytes) => String::from_utf8(bytes).unwrap(),
                BoundedLine::TooLong(_) => "cut".into(),
            });
        }
        assert_eq!(actual, ["abcd\n", "cut", "xy"]);
    }
}
