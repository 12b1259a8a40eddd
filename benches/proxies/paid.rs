//! The workloads with payments. Each request carries a distinct EIP-3009 authorization that is signed in advance.

use std::{
    cell::RefCell,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, ensure};
use http::HeaderValue;
use rusqlite::Connection;
use sentinel::demo::{build_offer, buyer, encode_json_header};

use crate::{
    client::{RequestSpec, SMALL_REQUEST},
    harness::Trial,
    load::{ClientPool, RequestSource, repeat_request},
    workloads::{CONNECTION_COUNT, Measurements, measure_sustained_load},
};

/// How many payments are signed per second of trial duration. A trial that sends them faster ends early.
const PAYMENTS_PER_SECOND: f64 = 12_000.0;
/// How many past payments the ledger of the `million` workload holds.
const HISTORY_PAYMENT_COUNT: i64 = 1_000_000;
const ATOMIC_UNITS_PER_CENT: u64 = 10_000;
/// The validity of each authorization: within the default `max_validity`, and longer than a round.
const VALIDITY_SECONDS: u64 = 3000;

/// Caches the signed payments of the current round. Each ledger serves one trial per round, so all trials of a round
/// can send the same payments.
#[derive(Default)]
pub(crate) struct PaymentCache(RefCell<Option<RoundPayments>>);

/// The signed payment headers of one round.
struct RoundPayments {
    round: u32,
    payments: Arc<[HeaderValue]>,
}

/// Returns `count` payment headers of one cent each, signed with a new key.
fn sign_payments(count: usize) -> Result<Arc<[HeaderValue]>> {
    let key = buyer::generate_ephemeral_key();
    let mut offer = build_offer(ATOMIC_UNITS_PER_CENT);
    offer["maxTimeoutSeconds"] = VALIDITY_SECONDS.into();
    (0..count)
        .map(|_| Ok(encode_json_header(&buyer::sign_offer(&key, &offer).context("cannot sign the offer")?).parse()?))
        .collect()
}

/// Supplies each signed payment of a trial at most once.
pub(crate) struct PaymentSupply {
    payments: Arc<[HeaderValue]>,
    next_index: AtomicUsize,
    /// The number of payments in the ledger before the measurement started.
    initial_payment_count: i64,
}

impl PaymentSupply {
    /// Takes the payments for the round of `trial` from the cache, or signs them.
    pub(crate) fn new(trial: &Trial<'_>) -> Result<Arc<Self>> {
        let mut payment_cache = trial.harness.payment_cache.0.borrow_mut();
        let payments = match payment_cache.take() {
            Some(RoundPayments { round, payments }) if round == trial.round => payments,
            _ => sign_payments((trial.harness.duration.as_secs_f64() * PAYMENTS_PER_SECOND).ceil() as usize)?,
        };
        *payment_cache = Some(RoundPayments { round: trial.round, payments: payments.clone() });
        Ok(Arc::new(Self {
            payments,
            next_index: AtomicUsize::new(0),
            initial_payment_count: count_recorded_payments(trial)?,
        }))
    }

    /// Returns a source of paid requests that ends when the payments are exhausted.
    pub(crate) fn create_request_source(self: &Arc<Self>) -> RequestSource {
        let supply = self.clone();
        Arc::new(move |connection_index| {
            Some(RequestSpec::Paid(
                connection_index,
                supply.payments.get(supply.next_index.fetch_add(1, Relaxed))?.clone(),
            ))
        })
    }

    /// Fails unless the ledger recorded every payment that was supplied.
    fn check_ledger(&self, trial: &Trial<'_>) -> Result<()> {
        let sent_count = self.next_index.load(Relaxed).min(self.payments.len());
        let recorded_count = count_recorded_payments(trial)? - self.initial_payment_count;
        ensure!(
            recorded_count == sent_count as i64,
            "{sent_count} payments succeeded, but the ledger recorded {recorded_count}"
        );
        Ok(())
    }
}

fn open_ledger(trial: &Trial<'_>) -> Result<Connection> {
    let flags = rusqlite::OpenFlags::SQLITE_OPEN_READ_WRITE;
    Ok(Connection::open_with_flags(trial.launcher.directory.join("ledger.db"), flags)?)
}

fn count_recorded_payments(trial: &Trial<'_>) -> Result<i64> {
    Ok(open_ledger(trial)?.query_row("SELECT coalesce(max(id), 0) FROM payments", (), |row| row.get(0))?)
}

/// Sends one payment, which creates the ledger and records the payee.
async fn send_first_payment(trial: &Trial<'_>) -> Result<()> {
    trial.route.connect().await?.fetch(RequestSpec::Paid(0, sign_payments(1)?[0].clone())).await
}

/// Measures sustained paid requests, and checks that the ledger recorded all of them.
pub(crate) async fn measure_new_ledger(trial: &Trial<'_>) -> Result<Measurements> {
    send_first_payment(trial).await?;
    let supply = PaymentSupply::new(trial)?;
    let measurements = measure_sustained_load(trial, CONNECTION_COUNT, supply.create_request_source()).await?;
    supply.check_ledger(trial)?;
    Ok(measurements)
}

/// Measures sustained paid requests on a ledger that holds [`HISTORY_PAYMENT_COUNT`] payments.
pub(crate) async fn measure_large_ledger(trial: &mut Trial<'_>) -> Result<Measurements> {
    send_first_payment(trial).await?;
    if count_recorded_payments(trial)? < HISTORY_PAYMENT_COUNT {
        trial.process.stop();
        add_history(&open_ledger(trial)?)?;
        trial.restart().await?;
    }
    measure_new_ledger(trial).await
}

/// Inserts copies of the only payment in `ledger`, with past timestamps one second apart.
fn add_history(ledger: &Connection) -> Result<()> {
    let varying_columns = "'id', 'at_ms', 'valid_before', 'fingerprint'";
    let sql =
        format!("SELECT group_concat(name) FROM pragma_table_info('payments') WHERE name NOT IN ({varying_columns})");
    let copied_columns: String = ledger.query_row(&sql, (), |row| row.get(0))?;
    let sql = format!(
        "WITH RECURSIVE counter (age_seconds) AS (SELECT {HISTORY_PAYMENT_COUNT} UNION ALL SELECT age_seconds - 1 FROM counter WHERE age_seconds > 1)
         INSERT INTO payments (at_ms, valid_before, fingerprint, {copied_columns})
         SELECT at_ms - (86400 + age_seconds) * 1000, valid_before - 86400 - age_seconds, randomblob(32), {copied_columns} FROM payments, counter"
    );
    ensure!(
        ledger.execute(&sql, ())? as i64 == HISTORY_PAYMENT_COUNT,
        "the ledger did not have exactly one payment to copy"
    );
    Ok(())
}

/// Measures the p99 latency of free requests twice: with free background traffic, then with paid background traffic.
pub(crate) async fn measure_mixed_traffic(trial: &Trial<'_>) -> Result<Measurements> {
    send_first_payment(trial).await?;
    let supply = PaymentSupply::new(trial)?;
    let phase_duration = trial.harness.duration / 2;
    let mut measured_pool = ClientPool::connect(&trial.route, 1, phase_duration / 5).await?;
    let mut background_pool = ClientPool::connect(&trial.route, 8, phase_duration / 5).await?;
    let mut measurements = Vec::new();
    for (unit, requests) in [
        ("p99 µs, beside unpaid traffic", repeat_request(SMALL_REQUEST)),
        ("p99 µs, beside paid traffic", supply.create_request_source()),
    ] {
        let (mut latencies, _) = tokio::try_join!(
            measured_pool.run(repeat_request(SMALL_REQUEST), phase_duration),
            background_pool.run(requests, phase_duration)
        )?;
        measurements.push((unit, latencies.compute_percentile_micros(99)));
    }
    supply.check_ledger(trial)?;
    Ok(measurements)
}
