//! The units of work in the writer's queue: jobs and closures behind one object-safe trait.

use jiff::Timestamp;
use tokio::sync::{OwnedSemaphorePermit, oneshot};

use crate::{Durability, LedgerError, LedgerJob, LedgerState, LedgerTransaction, SqlResult};

type ResultSender<T> = oneshot::Sender<Result<T, LedgerError>>;

/// When a task runs within its batch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Phase {
    /// In a transaction of its own, before the shared one.
    BeforeShared,
    /// In the transaction that the jobs of the batch share.
    Shared,
    /// In a transaction of its own, after the shared one.
    AfterShared,
}

pub(super) struct QueuedTask {
    pub task: Box<dyn Task>,
    pub phase: Phase,
    pub durability: Durability,
    /// The task is kept for the next batch after a failure while this is above zero. It is decremented each time the
    /// task has run in a transaction that failed for a reason other than a full disk.
    pub remaining_attempts: u8,
    pub _permit: OwnedSemaphorePermit,
}

pub(super) trait Task: Send {
    /// Returns whether the task can be dropped without running, because its caller has stopped waiting.
    fn is_cancelled(&self) -> bool {
        false
    }

    fn request_rows(&mut self, _state: &mut LedgerState, _now: Timestamp) {}

    /// Runs the task and stores its result.
    fn run(&mut self, transaction: &LedgerTransaction, state: &mut LedgerState, now: Timestamp) -> SqlResult<()>;

    /// Drops the stored result, because its transaction failed.
    fn discard_result(&mut self) {}

    /// Delivers the stored result, or the error, to the caller.
    fn finish(self: Box<Self>, _commit_result: Result<(), &LedgerError>) {}
}

pub(super) struct JobTask<J: LedgerJob> {
    job: J,
    decision: Option<J::Decision>,
    sender: Option<ResultSender<J::Output>>,
}

impl<J: LedgerJob> JobTask<J> {
    pub(super) fn new(job: J, sender: Option<ResultSender<J::Output>>) -> Self {
        Self { job, decision: None, sender }
    }
}

impl<J: LedgerJob<Decision: Send, Output: Send> + Send> Task for JobTask<J> {
    fn is_cancelled(&self) -> bool {
        J::IS_CANCELLABLE && self.sender.as_ref().is_some_and(ResultSender::is_closed)
    }

    fn request_rows(&mut self, state: &mut LedgerState, now: Timestamp) {
        self.job.request_rows(state, now);
    }

    fn run(&mut self, transaction: &LedgerTransaction, state: &mut LedgerState, now: Timestamp) -> SqlResult<()> {
        self.job.request_dependent_rows(state, now);
        transaction.load_state(state)?;
        self.decision = Some(self.job.decide(state, now));
        Ok(())
    }

    fn discard_result(&mut self) {
        self.decision = None;
    }

    fn finish(self: Box<Self>, commit_result: Result<(), &LedgerError>) {
        let Self { job, decision, sender } = *self;
        let result = match commit_result {
            Ok(()) => Ok(job.finish(decision.expect("a transaction commits only after all of its jobs have run"))),
            Err(error) => Err(error.clone()),
        };
        if let Some(sender) = sender {
            let _ = sender.send(result);
        }
    }
}

pub(super) struct AwaitedClosureTask<F, T> {
    closure: Option<F>,
    value: Option<T>,
    sender: ResultSender<T>,
}

impl<F, T> AwaitedClosureTask<F, T> {
    pub(super) fn new(closure: F, sender: ResultSender<T>) -> Self {
        Self { closure: Some(closure), value: None, sender }
    }
}

impl<F: FnOnce(&LedgerTransaction) -> SqlResult<T> + Send, T: Send> Task for AwaitedClosureTask<F, T> {
    fn run(&mut self, transaction: &LedgerTransaction, _state: &mut LedgerState, _now: Timestamp) -> SqlResult<()> {
        let closure = self.closure.take().expect("an awaited closure is never retried");
        self.value = Some(closure(transaction)?);
        Ok(())
    }

    fn finish(self: Box<Self>, commit_result: Result<(), &LedgerError>) {
        let result = match commit_result {
            Ok(()) => Ok(self.value.expect("a transaction commits only after its closure has run")),
            Err(error) => Err(error.clone()),
        };
        let _ = self.sender.send(result);
    }
}

pub(super) struct BackgroundClosureTask<F>(pub F);

impl<F: FnMut(&LedgerTransaction) -> SqlResult<()> + Send> Task for BackgroundClosureTask<F> {
    fn run(&mut self, transaction: &LedgerTransaction, _state: &mut LedgerState, _now: Timestamp) -> SqlResult<()> {
        self.0(transaction)
    }
}
