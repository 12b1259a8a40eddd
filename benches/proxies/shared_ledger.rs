//! Measures paid requests through proxies that share one budget in PostgreSQL, for comparison with one proxy on SQLite.

#[path = "../../tests/support/postgres.rs"]
#[allow(dead_code, reason = "only the tests use the other items")]
mod postgres;

use std::{fs::File, io::Write, time::Instant};

use anyhow::{Result, ensure};
use sentinel_test_util::database::run_psql;

use self::postgres::TestPostgresServer;
use crate::{
    client::Route,
    harness::Trial,
    load::ClientPool,
    paid::PaymentSupply,
    process,
    workloads::{CONNECTION_COUNT, Measurements, REQUESTS_PER_SECOND},
};

/// The database round trips of one ledger transaction. The interoperability tests assert this number.
const ROUND_TRIPS_PER_TRANSACTION: f64 = 2.0;

/// Measures the request rate and the database round trips per payment across `PROXY_COUNT` proxies.
pub(crate) async fn measure_paid_requests<const PROXY_COUNT: usize>(trial: &mut Trial<'_>) -> Result<Measurements> {
    let supply = PaymentSupply::new(trial)?;
    let server = process::run_with_affinity(trial.launcher.cores, TestPostgresServer::start)?;
    trial.process.stop();
    let mut policy = File::options().append(true).open(trial.launcher.directory.join("sentinel.toml"))?;
    writeln!(policy, "ledger.url = '{}'", server.url())?;

    let mut proxies = Vec::new();
    let mut pool = ClientPool::default();
    for _ in 0..PROXY_COUNT {
        let (proxy, first_hop) = trial.launcher.launch_additional()?;
        let route = Route { first_hop, ..trial.route.clone() };
        pool.merge(ClientPool::connect(&route, CONNECTION_COUNT / PROXY_COUNT, trial.harness.duration / 20).await?);
        proxies.push(proxy);
    }

    let query_number = |sql| run_psql(&server.url(), sql).parse::<f64>();
    // Each database connection prepares its statements during the first payments, so these are not measured.
    let warm_up_count = pool.run(supply.create_request_source(), trial.harness.duration / 10).await?.0.len() as f64;
    let first_transaction = query_number("SELECT txid_current()")?;
    let start_time = Instant::now();
    let paid_count = pool.run(supply.create_request_source(), trial.harness.duration).await?.0.len() as f64;
    let rate = paid_count / start_time.elapsed().as_secs_f64();

    drop(proxies);
    let transaction_count = query_number("SELECT txid_current()")? - first_transaction;
    let delivered_count = query_number("SELECT count(*) FROM payments WHERE delivery = 'delivered'")?;
    ensure!(
        delivered_count == warm_up_count + paid_count,
        "{} payments succeeded, but the ledger has {delivered_count}",
        warm_up_count + paid_count
    );
    Ok(vec![
        (REQUESTS_PER_SECOND, rate),
        ("round trips each", ROUND_TRIPS_PER_TRANSACTION * transaction_count / paid_count),
    ])
}
