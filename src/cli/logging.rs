//! Writes the proxy's log, with one line of text or one JSON object for each event.
//!
//! Lines pass through a bounded queue to a dedicated thread, so that a blocked terminal never blocks a request.

use std::{
    fmt, io,
    io::Write,
    iter,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use jiff::Timestamp;
use sentinel_util::text::escape_unprintable;
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

const MAX_QUEUED_LINES: usize = 16_384;
/// How long lines accumulate after a write. Waking the thread for each line would cost more than formatting it.
const BATCH_INTERVAL: Duration = Duration::from_millis(5);
/// How long an exit waits for the queued lines to be written.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Flushes the queued lines when it is dropped.
pub(crate) struct LogGuard(QueueWriter);

/// Installs the global subscriber, which writes events at `level` or above to `output`.
pub(crate) fn start_logging(level: Level, is_json: bool, output: impl Write + Send + 'static) -> LogGuard {
    let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_LINES);
    let queue = QueueWriter { sender, dropped_count: Arc::default() };
    let dropped_count = queue.dropped_count.clone();
    thread::spawn(move || write_batches(&receiver, &dropped_count, output));

    let writer = queue.clone();
    let layer = tracing_subscriber::fmt::layer().with_writer(move || writer.clone());
    let layer = if is_json {
        layer.json().flatten_event(true).with_target(false).boxed()
    } else {
        layer.event_format(TextFormat).boxed()
    };
    // Events from dependencies are excluded, because they log headers and frames that may contain credentials.
    tracing_subscriber::registry().with(layer).with(Targets::new().with_target("sentinel", level)).init();
    LogGuard(queue)
}

/// Writes the queued lines to `output` in batches, until every sender of `receiver` is dropped.
fn write_batches(receiver: &mpsc::Receiver<QueueMessage>, dropped_count: &AtomicUsize, mut output: impl Write) {
    while let Ok(first_message) = receiver.recv() {
        let mut batch = Vec::new();
        let mut flush_waiters = Vec::new();
        for message in iter::once(first_message).chain(receiver.try_iter()).take(MAX_QUEUED_LINES) {
            match message {
                QueueMessage::Line(line) => batch.extend(line),
                QueueMessage::Flush(waiter) => flush_waiters.push(waiter),
            }
        }
        let _ = output.write_all(&batch);
        if let count @ 1.. = dropped_count.swap(0, Relaxed) {
            tracing::warn!(event = "log_overflow", count, "{count} lines were dropped because the log queue was full.");
        }
        drop(flush_waiters);
        thread::sleep(BATCH_INTERVAL);
    }
}

impl Drop for LogGuard {
    fn drop(&mut self) {
        let (waiter, flushed) = mpsc::channel();
        if self.0.sender.try_send(QueueMessage::Flush(waiter)).is_ok() {
            let _ = flushed.recv_timeout(FLUSH_TIMEOUT);
        }
    }
}

enum QueueMessage {
    Line(Vec<u8>),
    /// A sender that is dropped once the preceding lines have been written.
    Flush(mpsc::Sender<()>),
}

/// Enqueues each line without blocking, and counts the lines that do not fit.
#[derive(Clone)]
struct QueueWriter {
    sender: mpsc::SyncSender<QueueMessage>,
    dropped_count: Arc<AtomicUsize>,
}

impl Write for QueueWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.sender.try_send(QueueMessage::Line(line.to_vec())).is_err() {
            self.dropped_count.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Formats an event as its time and message. The other fields repeat the message in machine-readable form.
struct TextFormat;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for TextFormat {
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            if field.name() == "message" {
                message = format!("{value:?}");
            }
        });
        let level = if *event.metadata().level() == Level::ERROR { "error: " } else { "" };
        writeln!(writer, "{} {level}{}", Timestamp::now().strftime("%H:%M:%SZ"), escape_unprintable(&message))
    }
}
