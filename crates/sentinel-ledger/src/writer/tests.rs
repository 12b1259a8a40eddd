//! Tests of the writer's isolation, retries and bounds.

use std::{
    net::TcpListener,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Instant,
};

use jiff::{SignedDuration, Timestamp};
use rusqlite::ffi::{SQLITE_FULL, SQLITE_IOERR};
use sentinel_test_util::database::create_test_database;
use tempfile::TempDir;

use super::*;
use crate::{
    LedgerState, SqlError,
    sql::owned_params,
    totals::{SpendTotal, TotalScope, to_utc_date},
};

#[derive(Clone, Copy, PartialEq)]
enum FailureMode {
    None,
    ViolateConstraint,
    PanicInDecide,
    PanicInFinish,
}

/// Adds one payment to the day's total, and returns the new count.
struct IncrementJob(FailureMode);

impl LedgerJob for IncrementJob {
    type Decision = i64;
    type Output = i64;

    fn request_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        state.request_total(TotalScope::All, to_utc_date(now));
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> i64 {
        state.update_total(TotalScope::All, to_utc_date(now), |total| SpendTotal { count: total.count + 1, ..total });
        assert!(self.0 != FailureMode::PanicInDecide, "injected panic");
        if self.0 == FailureMode::ViolateConstraint {
            state.changes.new_day_index_rows.push(owned_params![1, None::<i64>]);
        }
        state.get_total(TotalScope::All, to_utc_date(now)).count
    }

    fn finish(self, count: i64) -> i64 {
        assert!(self.0 != FailureMode::PanicInFinish, "injected panic");
        count
    }
}

/// An [`IncrementJob`] that is dropped if its caller stops waiting.
struct CancellableJob(IncrementJob);

impl LedgerJob for CancellableJob {
    type Decision = i64;
    type Output = i64;

    const IS_CANCELLABLE: bool = true;

    fn request_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        self.0.request_rows(state, now);
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> i64 {
        self.0.decide(state, now)
    }

    fn finish(self, count: i64) -> i64 {
        count
    }
}

/// Simulates a wait for the write lock by advancing `clock` once, and returns the time of its decision.
struct DelayedJob {
    clock: Clock,
    lock_wait: SignedDuration,
}

impl LedgerJob for DelayedJob {
    type Decision = Timestamp;
    type Output = Timestamp;

    fn request_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        IncrementJob(FailureMode::None).request_rows(state, now);
        self.clock.advance(std::mem::take(&mut self.lock_wait));
    }

    fn decide(&mut self, state: &mut LedgerState, now: Timestamp) -> Timestamp {
        IncrementJob(FailureMode::None).decide(state, now);
        now
    }

    fn finish(self, decision_time: Timestamp) -> Timestamp {
        decision_time
    }
}

fn start_ledger(server_url: Option<String>) -> (LedgerHandle, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let server_url = server_url.map(|url| url.parse().unwrap());
    let location = LedgerLocation { file: directory.path().join("ledger.db"), server_url };
    (LedgerHandle::start_with_clock(location, Clock::manual(Timestamp::UNIX_EPOCH)), directory)
}

async fn run_increment(ledger: &LedgerHandle, failure_mode: FailureMode) -> Option<i64> {
    ledger.run_job(Durability::Unsynced, IncrementJob(failure_mode)).await.ok()
}

/// Blocks the writer until the returned sender is dropped, so that the tasks queued meanwhile form one batch.
fn block_writer(ledger: &LedgerHandle) -> mpsc::Sender<()> {
    let (started_sender, started_receiver) = mpsc::channel();
    let (release_sender, release_receiver) = mpsc::channel();
    ledger.enqueue_best_effort(move |_| {
        started_sender.send(()).unwrap();
        let _ = release_receiver.recv();
        Ok(())
    });
    started_receiver.recv().unwrap();
    release_sender
}

#[tokio::test]
async fn failing_job_does_not_fail_its_batch() {
    for failure_mode in [FailureMode::ViolateConstraint, FailureMode::PanicInDecide] {
        let (ledger, _directory) = start_ledger(create_test_database());
        let release_sender = block_writer(&ledger);
        ledger.enqueue_once(|transaction| transaction.execute("INSERT INTO day_starts VALUES (1, NULL)", &[]));
        let (first, failing, last, ()) = tokio::join!(
            run_increment(&ledger, FailureMode::None),
            run_increment(&ledger, failure_mode),
            run_increment(&ledger, FailureMode::None),
            async { drop(release_sender) },
        );
        assert_eq!([first, failing, last], [Some(1), None, Some(2)]);
    }
}

#[tokio::test]
async fn drops_only_cancellable_jobs_after_caller_stops_waiting() {
    let (ledger, _directory) = start_ledger(create_test_database());
    let release_sender = block_writer(&ledger);
    let cancellable = ledger.run_job(Durability::Unsynced, CancellableJob(IncrementJob(FailureMode::None)));
    let both_jobs = async { tokio::join!(cancellable, run_increment(&ledger, FailureMode::None)) };
    assert!(tokio::time::timeout(Duration::from_millis(10), both_jobs).await.is_err());
    drop(release_sender);

    let awaited = ledger.run_job(Durability::Unsynced, CancellableJob(IncrementJob(FailureMode::None)));
    assert_eq!(awaited.await.ok(), Some(2));
}

#[tokio::test]
async fn reloads_rows_after_long_lock_wait_or_change_of_day() {
    const DAY_MILLIS: i64 = 86_400_000;
    for (start_millis, wait_millis, expected_millis) in
        [(0, 500, 0), (0, 6000, 6000), (DAY_MILLIS - 100, 200, DAY_MILLIS + 100)]
    {
        let (ledger, _directory) = start_ledger(create_test_database());
        ledger.clock().advance(SignedDuration::from_millis(start_millis));
        let job = DelayedJob { clock: ledger.clock().clone(), lock_wait: SignedDuration::from_millis(wait_millis) };
        let decision_time = ledger.run_job(Durability::Unsynced, job).await.unwrap();
        assert_eq!(decision_time.as_millisecond(), expected_millis);
        assert_eq!(run_increment(&ledger, FailureMode::None).await, Some(2));
    }
}

#[tokio::test]
async fn writer_restarts_after_panic() {
    let (ledger, _directory) = start_ledger(create_test_database());
    assert_eq!(run_increment(&ledger, FailureMode::PanicInFinish).await, None);
    assert_eq!(run_increment(&ledger, FailureMode::None).await, Some(2));
}

#[tokio::test]
async fn drops_background_tasks_beyond_queue_capacity() {
    let (ledger, _directory) = start_ledger(None);
    let release_sender = block_writer(&ledger);
    for _ in 0..26_000 {
        ledger.enqueue_idempotent_job(IncrementJob(FailureMode::None));
    }
    drop(release_sender);
    // The blocking task took one slot of the queue, and this job adds one to the count.
    assert_eq!(run_increment(&ledger, FailureMode::None).await, Some(MAX_BACKGROUND_TASKS as i64));
}

#[tokio::test]
async fn times_out_job_and_close_when_server_is_silent() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("postgres://sentinel@{}/ledger?connect_timeout=60", listener.local_addr().unwrap());
    let (ledger, _directory) = start_ledger(Some(url));

    let job_start = Instant::now();
    assert_eq!(run_increment(&ledger, FailureMode::None).await, None);
    assert!((JOB_TIMEOUT..2 * JOB_TIMEOUT).contains(&job_start.elapsed()));

    let close_start = Instant::now();
    ledger.close();
    assert!(close_start.elapsed() < 2 * CLOSE_TIMEOUT);
}

#[tokio::test]
async fn reads_while_writer_holds_lock() {
    let (ledger, _directory) = start_ledger(create_test_database());
    let _release_sender = block_writer(&ledger);
    assert_eq!(ledger.try_read(JOB_TIMEOUT, |transaction| transaction.is_paused()).await, Some(false));
}

/// Returns how often a background closure runs if its first five runs fail with the SQLite error `code`.
async fn count_write_attempts(code: i32, is_idempotent: bool) -> u32 {
    let (ledger, _directory) = start_ledger(None);
    let run_count = Arc::new(AtomicU32::new(0));
    let shared_run_count = run_count.clone();
    let change = move |_: &LedgerTransaction| match shared_run_count.fetch_add(1, Relaxed) {
        0..5 => Err(SqlError::Sqlite(rusqlite::Error::SqliteFailure(rusqlite::ffi::Error::new(code), None))),
        _ => Ok(()),
    };
    if is_idempotent {
        ledger.enqueue_idempotent(change);
    } else {
        ledger.enqueue_once(change);
    }
    while ledger.write(Durability::Unsynced, |_| Ok(())).await.is_err() {}
    run_count.load(Relaxed)
}

#[tokio::test]
async fn retries_after_full_disk_but_repeats_only_idempotent_writes_after_other_errors() {
    for (code, is_idempotent, expected) in
        [(SQLITE_FULL, false, 6), (SQLITE_FULL, true, 6), (SQLITE_IOERR, false, 1), (SQLITE_IOERR, true, 3)]
    {
        assert_eq!(count_write_attempts(code, is_idempotent).await, expected, "{code} {is_idempotent}");
    }
}
