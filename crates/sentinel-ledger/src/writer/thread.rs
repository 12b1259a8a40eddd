//! The writer thread: it collects a batch, commits it, isolates a task that fails, and reconnects after an outage.

use std::{
    collections::VecDeque,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};

use arc_swap::ArcSwap;
use jiff::{SignedDuration, Timestamp};
use sentinel_config::watch::{FileStamp, read_file_stamp};
use sentinel_core::policy::LedgerUrl;

use super::{
    SharedHandle, WriterMessage,
    task::{Phase, QueuedTask},
};
use crate::{
    Clock, Durability, LedgerError, LedgerLocation, LedgerState, LedgerStore, counters::COUNTERS,
    error::LedgerErrorKind, totals::to_utc_date,
};

/// The maximum number of jobs in one transaction. It limits how long other processes wait for the write lock.
const MAX_GROUP_SIZE: usize = 512;
/// A transaction of this many jobs indicates a busy proxy, which then delays its next batch.
const BUSY_GROUP_SIZE: usize = 4;
const MAX_BATCH_DELAY: Duration = Duration::from_millis(4);
/// A transaction that has waited longer than this for the write lock loads its rows again with the current time.
const MAX_TIMESTAMP_AGE: SignedDuration = SignedDuration::from_secs(1);

pub(super) struct LedgerWriter {
    location: Arc<ArcSwap<LedgerLocation>>,
    /// The id under which this process holds purchase locks.
    instance_id: Arc<str>,
    clock: Clock,
    commit_count: Arc<AtomicU64>,
    store: Option<LedgerStore>,
    /// Cleared once the ledger has been opened. Recreating a missing ledger would grant the day's budget again.
    may_create: bool,
    /// Whether the policy now names a different ledger.
    is_replaced: bool,
    /// The corruption that was detected in a file, and the file's stamp then. Nothing is written until that changes.
    corruption: Option<(LedgerError, FileStamp)>,
    /// The background tasks that failed, and are retried with the next batch.
    retry_queue: Vec<QueuedTask>,
    /// About half of the time that recent transactions waited for other proxies. Waiting for that long before the next
    /// batch lets more payments share the lock.
    batch_delay: Duration,
    last_logged_error: Option<String>,
}

impl LedgerWriter {
    pub(super) fn new(shared: &SharedHandle, instance_id: Arc<str>) -> Self {
        let mut writer = Self {
            location: shared.location.clone(),
            instance_id,
            clock: shared.clock.clone(),
            commit_count: shared.commit_count.clone(),
            store: None,
            may_create: true,
            is_replaced: false,
            corruption: None,
            retry_queue: Vec::new(),
            batch_delay: Duration::ZERO,
            last_logged_error: None,
        };
        // A SQLite file is opened eagerly, so that it exists before any reader needs it. PostgreSQL is opened lazily,
        // so that a slow server does not delay unpaid requests.
        if writer.location.load().server_url.is_none() {
            let result = writer.take_or_open_store();
            writer.log_status_change(result.as_ref().err());
            writer.store = result.ok();
            writer.may_create = false;
        }
        writer
    }

    /// Processes messages until the ledger is closed or every handle is dropped.
    pub(super) fn run(mut self, receiver: &mpsc::Receiver<WriterMessage>) {
        let mut close_sender = None;
        // A panic drops the tasks of the current batch, which their callers see as an error.
        while catch_unwind(AssertUnwindSafe(|| self.process_messages(receiver, &mut close_sender))).is_err() {
            tracing::error!(event = "ledger_failed", "The ledger's writer panicked, and was restarted.");
            self.store = None;
        }
        if let Some(store) = self.store {
            store.close();
        }
        drop(close_sender);
    }

    fn process_messages(
        &mut self,
        receiver: &mpsc::Receiver<WriterMessage>,
        close_sender: &mut Option<mpsc::Sender<()>>,
    ) {
        let mut last_batch_end = Instant::now();
        while close_sender.is_none()
            && let Ok(first_message) = receiver.recv()
        {
            // On a busy core this thread wakes in the middle of a burst, whose other payments can share the commit.
            thread::yield_now();
            thread::sleep(self.batch_delay.saturating_sub(last_batch_end.elapsed()));

            let mut batch = mem::take(&mut self.retry_queue);
            for message in std::iter::once(first_message).chain(receiver.try_iter()) {
                match message {
                    WriterMessage::Task(task) => batch.push(task),
                    WriterMessage::UpdateServerUrl(server_url) => self.update_server_url(server_url.map(|url| *url)),
                    WriterMessage::Close(sender) => *close_sender = Some(sender),
                }
            }
            if !batch.is_empty() {
                self.process_batch(batch);
                last_batch_end = Instant::now();
            }
        }
    }

    fn update_server_url(&mut self, server_url: Option<LedgerUrl>) {
        let location = self.location.load_full();
        self.is_replaced = match (&location.server_url, &server_url) {
            (Some(old_url), Some(new_url)) => !old_url.is_same_ledger(new_url),
            (old_url, new_url) => old_url != new_url,
        };
        if !self.is_replaced && location.server_url != server_url {
            self.location.store(Arc::new(LedgerLocation { server_url, file: location.file.clone() }));
        }
    }

    /// Runs every task of `batch`. After an error that no single task can have caused, the rest fail without running,
    /// so an outage costs one timeout however many tasks are queued.
    fn process_batch(&mut self, batch: Vec<QueuedTask>) {
        let mut groups = split_into_groups(batch);
        let mut last_error = None;
        let mut has_run_group = false;
        while let Some(mut group) = groups.pop_front() {
            group.retain(|queued| !queued.task.is_cancelled());
            if group.is_empty() {
                continue;
            }
            has_run_group = true;

            let mut run_count = 0;
            let Err(error) = self.commit_group(&mut group, &mut run_count) else {
                for queued in group {
                    queued.task.finish(Ok(()));
                }
                continue;
            };
            for queued in &mut group {
                queued.task.discard_result();
            }

            let may_be_job_specific = error.kind.may_be_job_specific();
            if may_be_job_specific && group.len() > 1 {
                // The transaction was rolled back, so each task can run again alone.
                for queued in group.into_iter().rev() {
                    groups.push_front(vec![queued]);
                }
                continue;
            }

            self.log_status_change(Some(&error));
            if !matches!(error.kind, LedgerErrorKind::DiskFull(_)) {
                for queued in &mut group[..run_count] {
                    queued.remaining_attempts = queued.remaining_attempts.saturating_sub(1);
                }
            }
            if !may_be_job_specific {
                group.extend(groups.drain(..).flatten());
            }
            self.retry_or_fail(group, &error);
            last_error = Some(error);
        }
        // A batch of only cancelled jobs is no evidence that the ledger has recovered.
        if has_run_group {
            self.log_status_change(last_error.as_ref());
        }
    }

    fn retry_or_fail(&mut self, tasks: Vec<QueuedTask>, error: &LedgerError) {
        for queued in tasks {
            if queued.remaining_attempts > 0 {
                self.retry_queue.push(queued);
            } else {
                queued.task.finish(Err(error));
            }
        }
    }

    /// Runs `group` in one transaction, and sets `run_count` to the number of its tasks that were started.
    fn commit_group(&mut self, group: &mut [QueuedTask], run_count: &mut usize) -> Result<(), LedgerError> {
        let start_time = Instant::now();
        let result = self.take_or_open_store().and_then(|mut store| {
            let result = catch_unwind(AssertUnwindSafe(|| self.run_transaction(&mut store, group, run_count)))
                .unwrap_or_else(|_| {
                    *run_count = group.len();
                    Err(self.location.load().build_error(LedgerErrorKind::Rejected("a job panicked".into())))
                });
            match result.as_ref().map_err(|error| &error.kind) {
                Ok(()) | Err(LedgerErrorKind::Rejected(_)) => self.store = Some(store),
                Err(_) => drop(store),
            }
            result
        });

        COUNTERS.record_commit(start_time.elapsed(), result.is_ok());
        match &result {
            Ok(()) => {
                self.commit_count.fetch_add(1, Relaxed);
            }
            Err(error) if error.is_file && matches!(error.kind, LedgerErrorKind::Corrupt(_)) => {
                self.corruption = Some((error.clone(), read_file_stamp(&self.location.load().file)));
            }
            Err(_) => {}
        }
        result
    }

    fn run_transaction(
        &mut self,
        store: &mut LedgerStore,
        group: &mut [QueuedTask],
        run_count: &mut usize,
    ) -> Result<(), LedgerError> {
        let durability = group.iter().map(|queued| queued.durability).max().unwrap_or(Durability::Unsynced);
        let is_busy = group.len() >= BUSY_GROUP_SIZE && durability == Durability::Synced;
        let mut now = self.clock.now();
        let state = request_group_rows(group, now);

        let previous_delay = mem::take(&mut self.batch_delay);
        let start_time = Instant::now();
        store.write_state(durability, state, |transaction, state| {
            if is_busy && !state.connected_instances().is_empty() {
                self.batch_delay = ((previous_delay + start_time.elapsed()) / 2).min(MAX_BATCH_DELAY);
            }

            // The write lock is held by now, so the second load cannot wait for it, and no third is needed.
            let lock_time = self.clock.now();
            if is_timestamp_stale(now, lock_time) {
                now = lock_time;
                let connected_instances = mem::take(&mut state.connected_instances);
                *state = request_group_rows(group, now);
                state.connected_instances = connected_instances;
                transaction.load_state(state)?;
            }

            for queued in group {
                *run_count += 1;
                queued.task.run(transaction, state, now)?;
            }
            Ok(())
        })
    }

    fn take_or_open_store(&mut self) -> Result<LedgerStore, LedgerError> {
        let location = self.location.load_full();
        let open_store = self.store.take();
        if self.is_replaced {
            let cause = "the policy now names another ledger; start sentinel again to use that one";
            return Err(location.build_unavailable_error(cause));
        }
        if let Some(store) = open_store {
            return Ok(store);
        }
        if let Some((error, stamp)) = self.corruption.take()
            && stamp == read_file_stamp(&location.file)
        {
            return Err(error);
        }

        let mut store =
            if self.may_create { LedgerStore::open(&location)? } else { LedgerStore::open_existing(&location)? };
        self.may_create = false;
        store.register_instance(&self.instance_id)?;
        Ok(store)
    }

    /// Logs `error`, or the recovery from the previous one, unless nothing has changed.
    fn log_status_change(&mut self, error: Option<&LedgerError>) {
        let message = error.map(LedgerError::to_string);
        if message == self.last_logged_error {
            return;
        }
        match error {
            Some(error) if matches!(error.kind, LedgerErrorKind::Rejected(_)) => {
                tracing::error!(event = "ledger_failed", "A write failed: {error}.");
            }
            Some(error) => tracing::error!(event = "ledger_failed", "Payments are stopped: {error}."),
            None => tracing::info!(event = "ledger_recovered", "The ledger is available again."),
        }
        self.last_logged_error = message;
    }
}

/// Returns a state that requests the rows which the tasks of `group` read at `now`.
fn request_group_rows(group: &mut [QueuedTask], now: Timestamp) -> LedgerState {
    let mut state = LedgerState::default();
    for queued in group {
        queued.task.request_rows(&mut state, now);
    }
    state
}

/// Returns whether `timestamp` is more than [`MAX_TIMESTAMP_AGE`] before `now`, or on a different UTC day.
fn is_timestamp_stale(timestamp: Timestamp, now: Timestamp) -> bool {
    now.duration_since(timestamp) > MAX_TIMESTAMP_AGE || to_utc_date(timestamp) != to_utc_date(now)
}

/// Orders `batch` by phase, and splits it into the tasks of each transaction.
fn split_into_groups(mut batch: Vec<QueuedTask>) -> VecDeque<Vec<QueuedTask>> {
    batch.sort_by_key(|queued| queued.phase);
    let mut groups: VecDeque<Vec<QueuedTask>> = VecDeque::new();
    for queued in batch {
        match groups.back_mut() {
            Some(group)
                if queued.phase == Phase::Shared && group[0].phase == Phase::Shared && group.len() < MAX_GROUP_SIZE =>
            {
                group.push(queued);
            }
            _ => groups.push_back(vec![queued]),
        }
    }
    groups
}
