//! Stored telemetry. One row aggregates the requests of one minute that had the same endpoint and outcome.

use jiff::Timestamp;
use serde::Serialize;

use crate::{
    LedgerTransaction, SqlResult,
    sql::{SqlRow, params},
};

/// The oldest rows beyond this number are deleted, whatever the retention period is.
const MAX_ROWS: i64 = 500_000;
const MINUTE_MS: i64 = 60_000;
const MICROSECONDS_PER_MILLISECOND: f64 = 1000.0;

/// The requests of one minute that had the same endpoint and outcome.
#[derive(Debug, Serialize)]
pub struct TelemetryEvent {
    /// The time, which is stored as the start of its minute.
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// The requests' host.
    pub host: String,
    /// Their method.
    pub method: String,
    /// Their redacted path, which is empty unless the endpoint requested or received a payment.
    pub path: String,
    /// Whether they carried a payment.
    pub paid: bool,
    /// An HTTP status, or the code of a failure.
    pub outcome: String,
    /// Their number.
    pub requests: i64,
    /// Their mean latency.
    pub mean_latency_ms: f64,
    /// Their highest latency.
    pub max_latency_ms: f64,
}

/// The requests to one host in a period.
#[derive(Debug, Serialize)]
pub struct HostTelemetrySummary {
    /// The host's name.
    pub host: String,
    /// The number of requests.
    pub requests: i64,
    /// The number that carried a payment.
    pub paid: i64,
    /// The number that received a 402 status.
    pub challenges: i64,
    /// The number that received a 5xx status or no response.
    pub failed: i64,
    /// Their mean latency.
    pub mean_latency_ms: f64,
    /// Their highest latency.
    pub max_latency_ms: f64,
}

impl LedgerTransaction<'_> {
    /// Adds `event` to the row of its minute.
    pub fn add_telemetry(&self, event: &TelemetryEvent) -> SqlResult<()> {
        let TelemetryEvent { timestamp, host, method, path, paid, outcome, requests, .. } = event;
        let minute_ms = timestamp.as_millisecond() / MINUTE_MS * MINUTE_MS;
        let total_latency_us = to_microseconds(event.mean_latency_ms * *requests as f64);
        let max_latency_us = to_microseconds(event.max_latency_ms);
        self.execute(
            "INSERT INTO telemetry
             VALUES ((SELECT coalesce(max(id), 0) + 1 FROM telemetry), $1, $2, $3, $4, $5, $6, $7, $8, $9)
             ON CONFLICT (at_ms, host, method, path, paid, outcome) DO UPDATE
             SET requests = telemetry.requests + $7, latency_us = telemetry.latency_us + $8,
                 max_latency_us = CASE WHEN telemetry.max_latency_us > $9 THEN telemetry.max_latency_us ELSE $9 END",
            params![minute_ms, host, method, path, paid, outcome, requests, total_latency_us, max_latency_us],
        )
    }

    /// Deletes the minutes that began before `cutoff`, and the oldest rows that exceed the limit on rows.
    pub fn prune_telemetry(&self, cutoff: Timestamp) -> SqlResult<()> {
        self.execute("DELETE FROM telemetry WHERE at_ms < $1", params![cutoff])?;
        self.execute("DELETE FROM telemetry WHERE id <= (SELECT max(id) FROM telemetry) - $1", params![MAX_ROWS])
    }

    /// Returns at most `limit` events from `since` on, of `host` or of every host, newest first.
    pub fn list_telemetry_events(
        &self,
        since: Timestamp,
        host: Option<&str>,
        limit: u32,
    ) -> SqlResult<Vec<TelemetryEvent>> {
        self.query_all(
            "SELECT *, latency_us / requests AS mean_us FROM telemetry
             WHERE at_ms >= $1 AND ($2 IS NULL OR host = $2) ORDER BY at_ms DESC, id DESC LIMIT $3",
            params![since, host, limit],
            read_event_row,
        )
    }

    /// Returns a summary of each host's requests from `since` on, busiest first.
    pub fn summarize_telemetry_by_host(&self, since: Timestamp) -> SqlResult<Vec<HostTelemetrySummary>> {
        self.query_all(
            "SELECT host, CAST(sum(requests) AS BIGINT), CAST(sum(requests * paid) AS BIGINT),
                    CAST(sum(CASE WHEN outcome = '402' THEN requests ELSE 0 END) AS BIGINT),
                    CAST(sum(CASE WHEN outcome >= '500' THEN requests ELSE 0 END) AS BIGINT),
                    CAST(sum(latency_us) AS BIGINT), max(max_latency_us)
             FROM telemetry WHERE at_ms >= $1 GROUP BY host ORDER BY 2 DESC, 1",
            params![since],
            read_summary_row,
        )
    }
}

fn read_event_row(row: &SqlRow) -> SqlResult<TelemetryEvent> {
    Ok(TelemetryEvent {
        timestamp: row.get("at_ms")?,
        host: row.get("host")?,
        method: row.get("method")?,
        path: row.get("path")?,
        paid: row.get("paid")?,
        outcome: row.get("outcome")?,
        requests: row.get("requests")?,
        mean_latency_ms: to_milliseconds(row.get("mean_us")?),
        max_latency_ms: to_milliseconds(row.get("max_latency_us")?),
    })
}

fn read_summary_row(row: &SqlRow) -> SqlResult<HostTelemetrySummary> {
    let requests: i64 = row.get(1)?;
    let total_latency_us: i64 = row.get(5)?;
    Ok(HostTelemetrySummary {
        host: row.get(0)?,
        requests,
        paid: row.get(2)?,
        challenges: row.get(3)?,
        failed: row.get(4)?,
        mean_latency_ms: to_milliseconds(total_latency_us / requests.max(1)),
        max_latency_ms: to_milliseconds(row.get(6)?),
    })
}

fn to_milliseconds(microseconds: i64) -> f64 {
    microseconds as f64 / MICROSECONDS_PER_MILLISECOND
}

fn to_microseconds(milliseconds: f64) -> i64 {
    (milliseconds * MICROSECONDS_PER_MILLISECOND) as i64
}
