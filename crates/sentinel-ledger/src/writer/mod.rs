//! Group commit. One thread owns the connection, and the jobs that arrive during a commit share the next one.

mod reader;
mod task;
#[cfg(test)]
mod tests;
mod thread;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use sentinel_core::policy::LedgerUrl;
use sentinel_util::random;
use tokio::sync::{Semaphore, oneshot};

use self::{
    reader::LedgerReader,
    task::{AwaitedClosureTask, BackgroundClosureTask, JobTask, Phase, QueuedTask, Task},
    thread::LedgerWriter,
};
use crate::{Clock, Durability, LedgerError, LedgerJob, LedgerLocation, LedgerTransaction, SqlResult};

/// The prefix of the id of every process that sends payments.
pub const INSTANCE_ID_PREFIX: &str = "proxy-";
/// The maximum number of queued tasks that have a waiting caller. Further callers wait for capacity.
const MAX_AWAITED_TASKS: usize = 4096;
/// The maximum number of queued background tasks, including those kept during an outage. Further tasks are dropped.
const MAX_BACKGROUND_TASKS: usize = 16_384;
/// An idempotent task that has been in this many failed transactions may be their cause, and is dropped.
const MAX_IDEMPOTENT_ATTEMPTS: u8 = 3;
/// How long a caller waits for a job, including the wait for queue capacity.
pub const JOB_TIMEOUT: Duration = Duration::from_secs(10);
/// How long closing waits for a writer that commits nothing. It exceeds the timeouts for the write lock, which are 10
/// seconds for SQLite and 8 for PostgreSQL.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(12);

/// A process's shared connection to its ledger.
///
/// Of the tasks that are queued together, background closures run first, each in its own transaction. The
/// [`LedgerJob`]s then share one, and awaited closures run last. So a job sees every background write that was queued
/// before it, and an awaited closure sees every task that was queued before it.
#[derive(Clone)]
pub struct LedgerHandle {
    shared: Arc<SharedHandle>,
    /// The id under which this process holds purchase locks.
    pub instance_id: Arc<str>,
}

struct SharedHandle {
    /// Each queued task holds a permit of one of the semaphores, which bounds the channel.
    sender: mpsc::Sender<WriterMessage>,
    /// Limits the queued tasks whose callers wait for a result.
    awaited_capacity: Arc<Semaphore>,
    background_capacity: Arc<Semaphore>,
    location: Arc<ArcSwap<LedgerLocation>>,
    /// The number of committed transactions, which shows whether the writer is making progress.
    commit_count: Arc<AtomicU64>,
    reader: OnceLock<LedgerReader>,
    clock: Clock,
}

enum WriterMessage {
    Task(QueuedTask),
    UpdateServerUrl(Option<Box<LedgerUrl>>),
    /// The writer drops the sender when it has closed the ledger.
    Close(mpsc::Sender<()>),
}

impl LedgerHandle {
    /// Starts the writer thread. If the ledger cannot be opened, that is logged, and it is retried for each batch.
    pub fn start(location: LedgerLocation) -> Self {
        Self::start_with_clock(location, Clock::system())
    }

    /// Like [`start`](Self::start), with `clock` as the source of time.
    pub fn start_with_clock(location: LedgerLocation, clock: Clock) -> Self {
        let (sender, receiver) = mpsc::channel();
        let instance_id: Arc<str> = format!("{INSTANCE_ID_PREFIX}{}", random::generate_hex::<8>()).into();
        let shared = SharedHandle {
            sender,
            awaited_capacity: Arc::new(Semaphore::new(MAX_AWAITED_TASKS)),
            background_capacity: Arc::new(Semaphore::new(MAX_BACKGROUND_TASKS)),
            location: Arc::new(ArcSwap::from_pointee(location)),
            commit_count: Arc::default(),
            reader: OnceLock::new(),
            clock,
        };
        let writer = LedgerWriter::new(&shared, instance_id.clone());
        std::thread::spawn(move || writer.run(&receiver));
        Self { shared: Arc::new(shared), instance_id }
    }

    /// Returns the location of the ledger, with the latest credentials.
    pub fn location(&self) -> Arc<LedgerLocation> {
        self.shared.location.load_full()
    }

    /// Returns the clock that gives each transaction its time.
    pub fn clock(&self) -> &Clock {
        &self.shared.clock
    }

    /// Applies the policy's current `server_url`. New credentials are used for the next connection. A different ledger
    /// stops payments, since in-flight payments belong to the old ledger and the owner's commands use the new one.
    pub fn update_server_url(&self, server_url: Option<&LedgerUrl>) {
        self.send_message(WriterMessage::UpdateServerUrl(server_url.cloned().map(Box::new)));
    }

    /// Runs `job` in a shared transaction, and returns its output once that has committed.
    ///
    /// Fails after [`JOB_TIMEOUT`]. The job may still commit after that, and its output is then dropped. See
    /// [`LedgerJob::IS_CANCELLABLE`].
    pub async fn run_job<J>(&self, durability: Durability, job: J) -> Result<J::Output, LedgerError>
    where
        J: LedgerJob<Decision: Send, Output: Send> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        let task = Box::new(JobTask::new(job, Some(sender)));
        match tokio::time::timeout(JOB_TIMEOUT, self.run_task(task, Phase::Shared, durability, receiver)).await {
            Ok(result) => result,
            Err(_) => {
                let cause = format!("it committed nothing within {} seconds", JOB_TIMEOUT.as_secs());
                Err(self.location().build_unavailable_error(cause))
            }
        }
    }

    /// Calls `change` in a transaction of its own, and returns its value once that has committed.
    ///
    /// It has no timeout of its own. A caller that needs one applies [`JOB_TIMEOUT`].
    pub async fn write<T: Send + 'static>(
        &self,
        durability: Durability,
        change: impl FnOnce(&LedgerTransaction) -> SqlResult<T> + Send + 'static,
    ) -> Result<T, LedgerError> {
        let (sender, receiver) = oneshot::channel();
        let task = Box::new(AwaitedClosureTask::new(change, sender));
        self.run_task(task, Phase::AfterShared, durability, receiver).await
    }

    /// Calls `query` on a snapshot, on a second connection, so that it delays no write.
    ///
    /// Returns `None` if it fails, if too many reads are queued, or after `timeout`.
    pub async fn try_read<T: Send + 'static>(
        &self,
        timeout: Duration,
        query: impl FnOnce(&LedgerTransaction) -> SqlResult<T> + Send + 'static,
    ) -> Option<T> {
        let reader = self.shared.reader.get_or_init(|| LedgerReader::start(self.shared.location.clone()));
        tokio::time::timeout(timeout, reader.read(query)).await.ok()?
    }

    /// Queues `job`, which is dropped if its transaction fails.
    pub fn enqueue_job<J>(&self, job: J)
    where
        J: LedgerJob<Decision: Send, Output: Send> + Send + 'static,
    {
        self.enqueue_task(Box::new(JobTask::new(job, None)), Phase::Shared, 0);
    }

    /// Queues `job`, which must be safe to apply twice. It is kept during an outage, and is repeated if its commit may
    /// have failed.
    pub fn enqueue_idempotent_job<J>(&self, job: J)
    where
        J: LedgerJob<Decision: Send, Output: Send> + Send + 'static,
    {
        self.enqueue_task(Box::new(JobTask::new(job, None)), Phase::Shared, MAX_IDEMPOTENT_ATTEMPTS);
    }

    /// Queues `change`, which is dropped if its transaction fails.
    pub fn enqueue_best_effort(&self, change: impl FnMut(&LedgerTransaction) -> SqlResult<()> + Send + 'static) {
        self.enqueue_task(Box::new(BackgroundClosureTask(change)), Phase::BeforeShared, 0);
    }

    /// Queues `change`, which is applied at most once. It is kept during an outage, and is repeated only after a full
    /// disk, which is certain to have rolled it back.
    pub fn enqueue_once(&self, change: impl FnMut(&LedgerTransaction) -> SqlResult<()> + Send + 'static) {
        self.enqueue_task(Box::new(BackgroundClosureTask(change)), Phase::BeforeShared, 1);
    }

    /// Like [`enqueue_idempotent_job`](Self::enqueue_idempotent_job), for a closure. Returns whether it was queued.
    pub fn enqueue_idempotent(&self, change: impl FnMut(&LedgerTransaction) -> SqlResult<()> + Send + 'static) -> bool {
        self.enqueue_task(Box::new(BackgroundClosureTask(change)), Phase::BeforeShared, MAX_IDEMPOTENT_ATTEMPTS)
    }

    /// Blocks until the queued tasks are written and the ledger is closed, or until the writer has committed nothing
    /// for twelve seconds. A payment whose outcome is not written stays counted.
    pub fn close(&self) {
        if let Some(reader) = self.shared.reader.get() {
            reader.close();
        }
        let (sender, receiver) = mpsc::channel();
        self.send_message(WriterMessage::Close(sender));
        loop {
            let previous_commit_count = self.shared.commit_count.load(Relaxed);
            let has_timed_out = receiver.recv_timeout(CLOSE_TIMEOUT) == Err(RecvTimeoutError::Timeout);
            if !has_timed_out || self.shared.commit_count.load(Relaxed) == previous_commit_count {
                return;
            }
        }
    }

    async fn run_task<T>(
        &self,
        task: Box<dyn Task>,
        phase: Phase,
        durability: Durability,
        receiver: oneshot::Receiver<Result<T, LedgerError>>,
    ) -> Result<T, LedgerError> {
        let permit = self.shared.awaited_capacity.clone().acquire_owned().await.expect("the semaphore is never closed");
        let task = QueuedTask { task, phase, durability, remaining_attempts: 0, _permit: permit };
        self.send_message(WriterMessage::Task(task));
        receiver.await.unwrap_or_else(|_| Err(self.location().build_unavailable_error("it has been closed")))
    }

    /// Queues `task` and returns true, or drops it if the queue is full.
    fn enqueue_task(&self, task: Box<dyn Task>, phase: Phase, remaining_attempts: u8) -> bool {
        let Ok(permit) = self.shared.background_capacity.clone().try_acquire_owned() else { return false };
        let task = QueuedTask { task, phase, durability: Durability::Unsynced, remaining_attempts, _permit: permit };
        self.send_message(WriterMessage::Task(task));
        true
    }

    /// After [`close`](Self::close) the message is dropped, which a waiting caller sees as an error.
    fn send_message(&self, message: WriterMessage) {
        let _ = self.shared.sender.send(message);
    }
}
