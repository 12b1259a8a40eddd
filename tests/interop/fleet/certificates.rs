//! TLS with the certificates from "Creating Certificates" in the PostgreSQL manual, trusted through `sslrootcert`.

use std::{path::Path, process::Command};

use crate::support::{
    binary::{CommandOutput, TestHome},
    database::run_psql,
    postgres::TestPostgresServer,
    wait_until,
};

/// `create_root NAME SUBJECT` creates a self-signed certificate. `create_signed NAME SUBJECT ISSUER [OPTION...]`
/// creates a certificate signed by ISSUER, with only the extensions that the options add.
const SHELL_FUNCTIONS: &str = r#"
    create_root() { openssl req -new -x509 -days 365 -nodes -text -out "$1.pem" -keyout "$1.key" -subj "/CN=$2"; }
    create_signed() {
        openssl req -new -nodes -text -out "$1.csr" -keyout "$1.key" -subj "/CN=$2"
        openssl x509 -req -in "$1.csr" -text -days 365 -CA "$3.pem" -CAkey "$3.key" -CAcreateserial -out "$1.pem" "${@:4}"
    }
    echo 'basicConstraints = critical,CA:TRUE' >ca.cnf
"#;

fn start_server(script: &str) -> TestPostgresServer {
    TestPostgresServer::start_with(|directory| {
        let script = format!("{SHELL_FUNCTIONS}\n{script}");
        CommandOutput::capture(Command::new("bash").args(["-ec", &script]).current_dir(directory)).assert_exit_code(0);
    })
}

/// Connects to `server` as `host`, and asserts that sentinel fails with `expected_error`, or succeeds if that is
/// `None`. psql must fail or succeed in the same cases.
#[track_caller]
fn assert_connection(
    server: &TestPostgresServer,
    host: &str,
    mode: &str,
    root_name: &str,
    expected_error: Option<&str>,
) {
    let root_path = server.certificate_path().with_file_name(Path::new(root_name));
    let url = format!(
        "postgres://sentinel:sentinel@{host}:{}/sentinel?hostaddr={}&sslmode={mode}&sslrootcert={}",
        server.address.port(),
        server.address.ip(),
        root_path.display()
    );
    let psql_output = CommandOutput::capture(Command::new("psql").args(["-Xc", "SELECT 1", &url]));
    assert_eq!(psql_output.exit_code == Some(0), expected_error.is_none(), "{url}: {}", psql_output.stderr);
    let stderr =
        TestHome::with_database(Some(url), "").run(&["spend"]).assert_exit_code(expected_error.is_some().into()).stderr;
    assert!(stderr.contains(expected_error.unwrap_or_default()), "{stderr}");
}

#[test]
fn accepts_self_signed_certificate() {
    let server = start_server("create_root db db.test; create_root impostor db.test");
    for mode in ["require", "verify-ca", "verify-full"] {
        assert_connection(&server, "db.test", mode, "db.pem", None);
        assert_connection(&server, "db.test", mode, "impostor.pem", Some("UnknownIssuer"));
    }
    assert_connection(&server, "other.test", "require", "db.pem", None);
    assert_connection(&server, "other.test", "verify-ca", "db.pem", None);
    assert_connection(&server, "other.test", "verify-full", "db.pem", Some("not valid for name"));

    run_psql(&server.superuser_url(), "ALTER SYSTEM SET ssl_max_protocol_version = 'TLSv1.2'");
    run_psql(&server.superuser_url(), "SELECT pg_reload_conf()");
    let version_query = "SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    wait_until("the server uses TLS 1.2", || (run_psql(&server.url(), version_query) == "TLSv1.2").then_some(()));
    assert_connection(&server, "db.test", "verify-full", "db.pem", None);
}

#[test]
fn accepts_certificate_signed_by_a_private_root() {
    let server =
        start_server("create_root root root.test; create_root impostor root.test; create_signed db db.test root");
    assert_connection(&server, "db.test", "verify-full", "root.pem", None);
    assert_connection(&server, "other.test", "verify-full", "root.pem", Some("not valid for name"));
    assert_connection(&server, "db.test", "verify-full", "impostor.pem", Some("invalid peer certificate"));
}

#[test]
fn intermediate_must_be_a_ca_without_violated_constraints() {
    let name_constraint = "echo 'nameConstraints = permitted;DNS:other.test' >>ca.cnf";
    for (setup, expected_error) in [
        ("", None),
        ("echo 'basicConstraints = CA:FALSE' >ca.cnf", Some("invalid peer certificate")),
        (name_constraint, Some("invalid peer certificate")),
    ] {
        let server = start_server(&format!(
            "{setup}
             create_root root root.test
             create_signed intermediate intermediate.test root -extfile ca.cnf
             create_signed db db.test intermediate
             cat intermediate.pem >>db.pem"
        ));
        assert_connection(&server, "db.test", "verify-full", "root.pem", expected_error);
    }
}

#[test]
fn rejects_expired_certificate() {
    let server = start_server(
        "faketime -f -400d openssl req -new -x509 -days 365 -nodes -out db.pem -keyout db.key -subj /CN=db.test",
    );
    assert_connection(&server, "db.test", "verify-full", "db.pem", Some("Expired"));
}
