//! A thread with a second connection, for reads that must not hold the write lock or delay the writer.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use tokio::sync::oneshot;

use crate::{LedgerError, LedgerLocation, LedgerStore, LedgerTransaction, SqlResult};

/// The capacity of the read queue. When it is full, a read fails immediately.
const MAX_QUEUED_READS: usize = 64;
/// The connection is closed when it has been unused for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long closing waits for the reads that are queued.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);

type ReadCallback = Box<dyn FnOnce(&mut LedgerStore) -> Result<(), LedgerError> + Send>;

enum ReaderMessage {
    Read(ReadCallback),
    /// The thread drops the sender when it has closed its connection.
    Close(mpsc::Sender<()>),
}

pub(super) struct LedgerReader {
    sender: mpsc::SyncSender<ReaderMessage>,
}

impl LedgerReader {
    pub(super) fn start(location: Arc<ArcSwap<LedgerLocation>>) -> Self {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_READS);
        std::thread::spawn(move || serve_reads(&location, &receiver));
        Self { sender }
    }

    /// Returns the value of `query`, or `None` if it fails or the queue is full.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&LedgerTransaction) -> SqlResult<T> + Send + 'static,
    ) -> Option<T> {
        let (sender, receiver) = oneshot::channel();
        let callback = move |store: &mut LedgerStore| {
            if !sender.is_closed() {
                let _ = sender.send(store.read(query)?);
            }
            Ok(())
        };
        self.sender.try_send(ReaderMessage::Read(Box::new(callback))).ok()?;
        receiver.await.ok()
    }

    /// Closes the connection, which would otherwise prevent the writer from checkpointing a SQLite file.
    pub(super) fn close(&self) {
        let (sender, receiver) = mpsc::channel();
        if self.sender.try_send(ReaderMessage::Close(sender)).is_ok() {
            let _ = receiver.recv_timeout(CLOSE_TIMEOUT);
        }
    }
}

fn serve_reads(location: &ArcSwap<LedgerLocation>, receiver: &mpsc::Receiver<ReaderMessage>) {
    let mut idle_store = None;
    loop {
        match receiver.recv_timeout(IDLE_TIMEOUT) {
            Ok(ReaderMessage::Read(callback)) => {
                // The writer logs a ledger that fails, so errors are not logged here.
                let store = idle_store.take().or_else(|| LedgerStore::open_existing(&location.load_full()).ok());
                if let Some(mut store) = store
                    && let Ok(Ok(())) = catch_unwind(AssertUnwindSafe(|| callback(&mut store)))
                {
                    idle_store = Some(store);
                }
            }
            Ok(ReaderMessage::Close(_sender)) => return drop(idle_store),
            Err(RecvTimeoutError::Timeout) => idle_store = None,
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
