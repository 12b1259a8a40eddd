//! Proxies with separate homes that share only a real PostgreSQL server.

mod certificates;
mod connections;
mod migration;
mod network_file_system;
mod outages;
mod pgbouncer;
mod shared_state;

use crate::support::{binary::TestHome, postgres::TestPostgresServer};

/// Creates `N` homes with the policy `rules`, whose ledger is on `server`.
fn create_homes<const N: usize>(server: &TestPostgresServer, rules: &str) -> [TestHome; N] {
    std::array::from_fn(|_| TestHome::with_database(Some(server.url()), rules))
}
