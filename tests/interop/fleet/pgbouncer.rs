//! The ledger behind a real PgBouncer.

use std::{
    fs,
    net::{SocketAddr, TcpStream},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    process::Command,
};

use tempfile::NamedTempFile;

use crate::{
    harness::server::BackgroundProcess,
    support::{
        binary::TestHome,
        database::run_psql,
        origin::MockOrigin,
        postgres::{TestPostgresServer, format_postgres_url},
        wait_until,
        x402::send_payment_cents,
    },
};

const NOBODY_UID: u32 = 65534;

struct PgBouncer {
    url: String,
    _process: BackgroundProcess,
    _config_file: NamedTempFile,
}

impl PgBouncer {
    /// Listens on the address of `server`, at the next port. `settings` are lines of the `[pgbouncer]` section.
    fn start(server: &TestPostgresServer, settings: &str) -> Self {
        let ip = server.address.ip();
        let server_port = server.address.port();
        let address = SocketAddr::new(ip, server_port + 1);
        let config_file = NamedTempFile::new().unwrap();
        let config = format!(
            "[databases]\nsentinel = host={ip} port={server_port} user=sentinel password=sentinel\n\
             [pgbouncer]\nlisten_addr = {ip}\nlisten_port = {}\nunix_socket_dir =\nauth_type = any\n{settings}\n",
            address.port()
        );
        fs::write(&config_file, config).unwrap();
        fs::set_permissions(&config_file, fs::Permissions::from_mode(0o644)).unwrap();

        let mut command = Command::new("pgbouncer");
        command.arg("--quiet").arg(config_file.path());
        // PgBouncer refuses to run as root.
        if rustix::process::geteuid().is_root() {
            command.uid(NOBODY_UID).gid(NOBODY_UID);
        }
        let process = BackgroundProcess::start(&mut command);
        wait_until("PgBouncer listens", || TcpStream::connect(address).ok());
        Self { url: format_postgres_url(address), _process: process, _config_file: config_file }
    }
}

#[test]
fn shared_session_pooling_is_rejected_and_leaks_no_setting() {
    let server = TestPostgresServer::start();
    for settings in [
        "pool_mode = transaction",
        "pool_mode = transaction\ndefault_pool_size = 1",
        "pool_mode = transaction\nserver_round_robin = 1\nmin_pool_size = 2",
        "pool_mode = statement",
    ] {
        let pooler = PgBouncer::start(&server, settings);
        let home = TestHome::with_database(Some(pooler.url.clone()), "");
        // The second run uses a pool that already has server connections.
        for _ in 0..2 {
            let stderr = home.run(&["spend"]).assert_exit_code(1).stderr;
            assert!(stderr.contains("set pool_mode = session"), "{settings}: {stderr}");
        }
        assert_eq!(run_psql(&pooler.url, "SHOW enable_seqscan"), "on", "{settings}");
        assert_eq!(run_psql(&pooler.url, "SELECT count(*) FROM pg_prepared_statements"), "0", "{settings}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn session_pooling_records_payments() {
    let server = TestPostgresServer::start();
    let seller = MockOrigin::start_seller().await;
    let pooler = PgBouncer::start(&server, "pool_mode = session");
    let home = TestHome::with_database(Some(pooler.url.clone()), "");
    let proxy = home.start_proxy();
    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("a.test/"), 1).await, "200");
    assert_eq!(home.get_daily_spend(), "0.01");
}

#[test]
fn session_pooling_works_with_one_backend() {
    let server = TestPostgresServer::start();
    let pooler = PgBouncer::start(&server, "pool_mode = session\ndefault_pool_size = 1");
    assert_eq!(TestHome::with_database(Some(pooler.url.clone()), "").get_daily_spend(), "0.00");
}
