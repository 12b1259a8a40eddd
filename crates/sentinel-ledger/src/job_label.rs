//! Attributes spend to a job, which is a command in a project. Payments are summed by job, as they are by agent.

use std::{ffi::OsStr, path::Path};

use jiff::civil::Date;
use sentinel_util::text::{escape_unprintable, truncate_chars};

use crate::{
    LedgerTransaction, Principal, SqlResult,
    sql::params,
    totals::{SpendTotal, TotalScope},
};

const MAX_PROJECT_CHARS: usize = 256;
const MAX_COMMAND_CHARS: usize = 64;

/// A command in a project. Both names are printable, and are empty if they are unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct JobLabel {
    /// The project's directory.
    pub project: String,
    /// The program's file name.
    pub command: String,
}

impl JobLabel {
    /// Returns the label of `program` in `project`. Unless `program` is a file, only its first word is used, since it
    /// may be a whole command line.
    pub fn new(project: &Path, program: impl AsRef<OsStr>) -> Self {
        let program = Path::new(program.as_ref());
        let text = program.to_string_lossy();
        let path = if program.is_file() { &text } else { text.split_whitespace().next().unwrap_or_default() };
        let file_name = path.split('=').next().and_then(|path| path.rsplit('/').next()).unwrap_or_default();
        Self {
            project: sanitize_name(&project.to_string_lossy(), MAX_PROJECT_CHARS),
            command: sanitize_name(file_name, MAX_COMMAND_CHARS),
        }
    }
}

fn sanitize_name(name: &str, max_chars: usize) -> String {
    truncate_chars(&escape_unprintable(name), max_chars).to_owned()
}

impl Principal {
    /// Returns the job of the outermost run, which the owner started. An inner run's job comes from the agent, and is
    /// not trusted.
    pub fn get_job(&self) -> JobLabel {
        self.runs.first().and_then(|run| run.job.clone()).unwrap_or_default()
    }

    /// Returns the key of the [`TotalScope::Job`] that this principal's payments count against, or an empty string.
    pub(crate) fn build_job_key(&self) -> String {
        match self.runs.first().and_then(|run| run.job.as_ref()) {
            Some(JobLabel { project, command }) => format!("{}\t{command}\t{project}", self.agent),
            None => String::new(),
        }
    }
}

/// One day's payments by one agent on one job.
#[derive(Clone, Debug)]
pub struct DailyPaymentTotal {
    /// The UTC date.
    pub day: Date,
    /// The agent's name, which is empty for payments that were imported from external receipts.
    pub agent: String,
    /// The project and the command.
    pub job: JobLabel,
    /// The total of the payments.
    pub total: SpendTotal,
}

impl LedgerTransaction<'_> {
    /// Returns everything that counts against the days from `first_day` on, oldest first. It runs four statements for
    /// each day that has totals.
    pub fn list_payment_totals_since(&self, first_day: Date) -> SqlResult<Vec<DailyPaymentTotal>> {
        let mut totals = Vec::new();
        let mut search_start = first_day;
        while let Some(day) = self.find_first_day_with_totals(search_start)? {
            totals.extend(self.list_payment_totals_on(day)?);
            let Ok(next_day) = day.tomorrow() else { break };
            search_start = next_day;
        }
        Ok(totals)
    }

    fn find_first_day_with_totals(&self, search_start: Date) -> SqlResult<Option<Date>> {
        let sql = "SELECT day FROM totals WHERE day >= $1 ORDER BY day LIMIT 1";
        Ok(self.query_value::<String>(sql, params![search_start])?.and_then(|day| day.parse().ok()))
    }

    /// Returns the totals on `day`. Spend that is not attributed to a job has an empty `job`, and spend that is not
    /// attributed to an agent has an empty `agent`. This includes payments from before jobs were recorded.
    fn list_payment_totals_on(&self, day: Date) -> SqlResult<Vec<DailyPaymentTotal>> {
        let subtract_row = |total: SpendTotal, row: &DailyPaymentTotal| total.saturating_sub(row.total);
        let mut rows = Vec::new();
        for (job_key, total) in self.list_totals_by(TotalScope::Job, day)? {
            let mut fields = job_key.splitn(3, '\t').map(String::from);
            let [agent, command, project] = std::array::from_fn(|_| fields.next().unwrap_or_default());
            rows.push(DailyPaymentTotal { day, agent, job: JobLabel { project, command }, total });
        }

        let job_row_count = rows.len();
        for (agent, agent_total) in self.list_totals_by(TotalScope::Agent, day)? {
            let total = rows[..job_row_count].iter().filter(|row| row.agent == agent).fold(agent_total, subtract_row);
            rows.push(DailyPaymentTotal { day, agent, job: JobLabel::default(), total });
        }

        let total = rows.iter().fold(self.get_total(TotalScope::All, day)?, subtract_row);
        rows.push(DailyPaymentTotal { day, agent: String::new(), job: JobLabel::default(), total });
        rows.retain(|row| row.total.count > 0);
        Ok(rows)
    }
}
