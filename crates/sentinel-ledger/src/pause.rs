//! The owner's pause, which stops all payments.

use jiff::Timestamp;

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, params},
    state::LookupKey,
};

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct PauseKey;

impl LookupKey for PauseKey {
    type Value = bool;

    const SELECT: BatchStatement<'static> = BatchStatement::new("SELECT 1 FROM pause");

    fn to_params(&self) -> OwnedParams {
        Vec::new()
    }

    fn add_row(is_paused: &mut bool, _row: &SqlRow) -> SqlResult<()> {
        *is_paused = true;
        Ok(())
    }
}

impl LedgerState {
    /// Requests the row that [`is_paused`](Self::is_paused) reads.
    pub fn request_pause(&mut self) {
        self.pause.request(PauseKey);
    }

    /// Returns whether the owner has paused payments.
    pub fn is_paused(&self) -> bool {
        *self.pause.get(&PauseKey)
    }
}

impl LedgerTransaction<'_> {
    /// Returns whether the owner has paused payments.
    pub fn is_paused(&self) -> SqlResult<bool> {
        Ok(self.read_state(LedgerState::request_pause)?.is_paused())
    }

    /// Pauses or resumes payments.
    pub fn set_paused(&self, is_paused: bool, now: Timestamp) -> SqlResult<()> {
        if is_paused {
            self.execute("INSERT INTO pause VALUES (1, $1) ON CONFLICT DO NOTHING", params![now])
        } else {
            self.execute("DELETE FROM pause", &[])
        }
    }
}
