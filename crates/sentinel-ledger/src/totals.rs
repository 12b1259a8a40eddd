//! Running totals, which keep the cost of a decision independent of the length of the history.

use std::{cmp::Reverse, ops::Add};

use jiff::{Timestamp, civil::Date, tz::Offset};
use sentinel_core::money::Usd;
use serde::{Deserialize, Serialize};

use crate::{
    LedgerState, LedgerTransaction, SqlResult,
    backend::BatchStatement,
    sql::{OwnedParams, SqlRow, owned_params, params},
    state::LookupKey,
};

const UPSERT_TOTAL: BatchStatement = BatchStatement::new(
    "INSERT INTO totals VALUES ($1, $2, $3, $4)
     ON CONFLICT (day, scope) DO UPDATE SET usd = excluded.usd, payments = excluded.payments",
)
.with_array_form(
    "INSERT INTO totals SELECT * FROM unnest($1, $2, $3, $4)
     ON CONFLICT (day, scope) DO UPDATE SET usd = excluded.usd, payments = excluded.payments",
);

/// What a total sums. Those of a run or a mandate never reset, and the others are kept for each UTC day.
#[derive(Clone, Copy)]
pub enum TotalScope<'a> {
    /// All payments.
    All,
    /// The payments to unknown hosts that were allowed as trials.
    Trial,
    /// The payments of the agent with this name.
    Agent(&'a str),
    /// The payments to this host.
    Host(&'a str),
    /// The payments of the run with this id.
    Run(&'a str),
    /// The payments under the mandate with this id.
    Mandate(&'a str),
    /// An agent's payments for one command in one project.
    Job(&'a str),
    /// All model calls.
    Models,
    /// The model calls of the agent with this name.
    AgentModels(&'a str),
    /// The model calls of the run with this id.
    RunModels(&'a str),
    /// The run's model calls that have no price.
    RunUnpriced(&'a str),
    /// The run's model calls whose usage was estimated.
    RunEstimated(&'a str),
}

/// A running total.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpendTotal {
    /// The sum of the amounts.
    pub usd: Usd,
    /// The number of payments or model calls.
    #[serde(rename = "payments")]
    pub count: i64,
}

impl SpendTotal {
    /// Returns the total of one payment of `usd`.
    pub(crate) fn from_payment(usd: Usd) -> Self {
        Self { usd, count: 1 }
    }

    pub(crate) fn saturating_sub(self, subtrahend: Self) -> Self {
        Self { usd: self.usd.saturating_sub(subtrahend.usd), count: self.count - subtrahend.count }
    }

    /// Reads the columns `usd` and `payments`.
    pub(crate) fn from_row(row: &SqlRow) -> SqlResult<Self> {
        Ok(Self { usd: row.get("usd")?, count: row.get("payments")? })
    }
}

impl Add for SpendTotal {
    type Output = Self;

    fn add(self, addend: Self) -> Self {
        Self { usd: self.usd + addend.usd, count: self.count + addend.count }
    }
}

/// Returns the UTC date of `time`.
pub fn to_utc_date(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}

#[derive(PartialEq, Eq, Hash)]
pub(crate) struct TotalKey {
    /// `None` for a total that never resets.
    day: Option<Date>,
    pub scope: String,
}

impl TotalKey {
    pub(crate) fn for_mandate(mandate_id: &str) -> Self {
        Self { day: None, scope: ["mandate:", mandate_id].concat() }
    }

    fn format_day(&self) -> String {
        self.day.map(|day| day.to_string()).unwrap_or_default()
    }
}

impl TotalScope<'_> {
    pub(crate) fn to_key(self, day: Date) -> TotalKey {
        let daily_key = |prefix: &str, name: &str| TotalKey { day: Some(day), scope: [prefix, name].concat() };
        let lifetime_key = |prefix: &str, id: &str| TotalKey { day: None, scope: [prefix, id].concat() };
        match self {
            Self::All => daily_key("all", ""),
            Self::Trial => daily_key("trial", ""),
            Self::Agent(name) => daily_key("agent:", name),
            Self::Host(name) => daily_key("host:", name),
            Self::Mandate(id) => TotalKey::for_mandate(id),
            Self::Run(id) => lifetime_key("run:", id),
            Self::Job(key) => daily_key("job:", key),
            Self::Models => daily_key("models", ""),
            Self::AgentModels(name) => daily_key("models:", name),
            Self::RunModels(id) => lifetime_key("models:", id),
            Self::RunUnpriced(id) => lifetime_key("unpriced:", id),
            Self::RunEstimated(id) => lifetime_key("estimated:", id),
        }
    }
}

impl LookupKey for TotalKey {
    type Value = SpendTotal;

    const SELECT: BatchStatement<'static> =
        BatchStatement::new("SELECT usd, payments FROM totals WHERE day = $1 AND scope = $2").with_array_form(
            "SELECT matched.*, ordinality FROM unnest($1, $2) WITH ORDINALITY AS keys (day, scope), LATERAL (
                 SELECT usd, payments FROM totals WHERE day = keys.day AND scope = keys.scope OFFSET 0
             ) AS matched",
        );

    fn to_params(&self) -> OwnedParams {
        owned_params![self.format_day(), self.scope]
    }

    fn add_row(total: &mut SpendTotal, row: &SqlRow) -> SqlResult<()> {
        *total = SpendTotal::from_row(row)?;
        Ok(())
    }
}

impl LedgerState {
    /// Requests the total of `scope` on `day`.
    pub fn request_total(&mut self, scope: TotalScope, day: Date) {
        self.totals.request(scope.to_key(day));
    }

    /// Returns the total of `scope` on `day`.
    pub fn get_total(&self, scope: TotalScope, day: Date) -> SpendTotal {
        *self.totals.get(&scope.to_key(day))
    }

    pub(crate) fn update_total(&mut self, scope: TotalScope, day: Date, update: impl Fn(SpendTotal) -> SpendTotal) {
        let total = self.totals.get_mut(&scope.to_key(day));
        *total = update(*total);
    }
}

impl LedgerTransaction<'_> {
    /// Returns the total of `scope` on `day`.
    pub fn get_total(&self, scope: TotalScope, day: Date) -> SqlResult<SpendTotal> {
        Ok(self.read_state(|state| state.request_total(scope, day))?.get_total(scope, day))
    }

    /// Returns the name and total of each agent, host or job on `day`, largest first. `scope_variant` is a variant such
    /// as `TotalScope::Agent`.
    pub fn list_totals_by(
        &self,
        scope_variant: fn(&'static str) -> TotalScope<'static>,
        day: Date,
    ) -> SqlResult<Vec<(String, SpendTotal)>> {
        let prefix = scope_variant("").to_key(day);
        let mut totals = self.query_all(
            "SELECT substr(scope, length($2) + 1), usd, payments FROM totals
             WHERE day = $1 AND scope > $2 AND scope < $2 || '~' AND payments > 0",
            params![prefix.format_day(), prefix.scope],
            |row| Ok((row.get(0)?, SpendTotal::from_row(row)?)),
        )?;
        totals.sort_by_key(|(_, total)| Reverse(total.usd));
        Ok(totals)
    }

    /// Applies `update` to the total of each of `scopes` on `day`.
    pub(crate) fn update_totals<'a>(
        &self,
        scopes: impl IntoIterator<Item = TotalScope<'a>>,
        day: Date,
        update: impl Fn(SpendTotal) -> SpendTotal,
    ) -> SqlResult<()> {
        let scopes: Vec<_> = scopes.into_iter().collect();
        let mut state = LedgerState::default();
        for scope in &scopes {
            state.request_total(*scope, day);
        }
        self.load_state(&mut state)?;
        for scope in scopes {
            state.update_total(scope, day, &update);
        }
        self.apply_changes(state)
    }

    pub(crate) fn write_totals(&self, state: &LedgerState) -> SqlResult<()> {
        let changed_totals = state.totals.iter_changed();
        let rows =
            changed_totals.map(|(key, total)| owned_params![key.format_day(), key.scope, total.usd, total.count]);
        self.execute_batch(UPSERT_TOTAL, rows)
    }
}
