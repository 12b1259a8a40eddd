//! The CA can be rotated while a proxy runs, and a crash during rotation leaves a working CA.

use std::{fs, os::unix::fs::PermissionsExt};

use rcgen::KeyPair;
use sentinel_config::parse_certificates;

use super::{
    custom_ca::{build_ca_params, is_trusted_by},
    *,
};
use crate::support::origin::MockOrigin;

fn read_home_file(home: &TestHome, name: &str) -> String {
    fs::read_to_string(home.file_path(name)).unwrap()
}

/// Returns a new CA certificate and its key, as PEM.
fn generate_ca() -> (String, String) {
    let key = KeyPair::generate().unwrap();
    (build_ca_params("Own").self_signed(&key).unwrap().pem(), key.serialize_pem())
}

/// Asserts that the public bundle equals `previous_bundle` with its first certificate replaced by the current CA.
#[track_caller]
fn assert_bundle_has_current_ca(home: &TestHome, previous_bundle: &str) {
    let mut expected = parse_certificates(previous_bundle).unwrap();
    expected[0] = parse_certificates(&read_home_file(home, "ca.pem")).unwrap().remove(0);
    assert!(parse_certificates(&read_home_file(home, "public/ca-bundle.pem")).unwrap() == expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn rotation_applies_to_new_connections_and_keeps_open_ones() {
    let (home, proxy) = start_proxy("");
    let origin = MockOrigin::start_echo(OriginProtocol::Http2).await;

    let old_certificate = read_home_file(&home, "ca.pem");
    let bundle = read_home_file(&home, "public/ca-bundle.pem");
    let mut open_connection = RawHttpConnection::open(&proxy, &origin).await;
    assert!(home.run(&["ca", "rotate"]).assert_exit_code(1).stderr.contains("only the owner"));
    assert_eq!(read_home_file(&home, "ca.pem"), old_certificate);

    fs::set_permissions(home.file_path("ca.key"), fs::Permissions::from_mode(0o644)).unwrap();
    assert!(home.run_as_admin(&["ca", "rotate"]).stdout.contains("Restart the agents"));
    assert_bundle_has_current_ca(&home, &bundle);
    assert_eq!(fs::metadata(home.file_path("ca.key")).unwrap().permissions().mode() & 0o777, 0o600);

    proxy.wait_for_log_event("event", "ca_applied");
    assert!(is_trusted_by(&proxy, &read_home_file(&home, "public/ca-bundle.pem")).await);
    assert!(!is_trusted_by(&proxy, &old_certificate).await);
    assert_eq!(open_connection.get("/").await.text(), "ok");
    assert!(!proxy.log().contains("ca_refused"));
}

#[tokio::test(flavor = "multi_thread")]
async fn applies_user_supplied_ca_only_when_both_files_exist() {
    let (home, proxy) = start_proxy("");
    let (certificate, key) = generate_ca();
    let old_certificate = read_home_file(&home, "ca.pem");
    let bundle = read_home_file(&home, "public/ca-bundle.pem");

    fs::remove_file(home.file_path("ca.pem")).unwrap();
    fs::write(home.file_path("ca.key"), key).unwrap();
    let event = proxy.wait_for_log_event("event", "ca_refused");
    assert!(event["message"].as_str().unwrap().contains("The previous CA stays"));
    assert!(is_trusted_by(&proxy, &old_certificate).await);
    assert!(!home.file_path("ca.pem").exists());
    assert_eq!(read_home_file(&home, "public/ca-bundle.pem"), bundle);

    fs::write(home.file_path("ca.pem"), &certificate).unwrap();
    proxy.wait_for_log_event("event", "ca_applied");
    assert!(is_trusted_by(&proxy, &certificate).await);
    assert_bundle_has_current_ca(&home, &bundle);
}

#[test]
fn rotation_interrupted_at_any_step_leaves_working_ca() {
    let (certificate, key) = generate_ca();
    for (written_files, takes_effect) in [
        (&[("ca.pem.next", &certificate)][..], false),
        (&[("ca.pem.next", &certificate), ("ca.key.next", &key)], false),
        (&[("ca.pem.next", &certificate), ("ca.key", &key)], true),
        (&[("ca.pem", &certificate), ("ca.key", &key)], true),
    ] {
        let home = TestHome::with_policy("");
        home.run(&["env"]).assert_exit_code(0);
        let old_certificate = read_home_file(&home, "ca.pem");
        let bundle = read_home_file(&home, "public/ca-bundle.pem");
        for (name, content) in written_files {
            fs::write(home.file_path(name), content).unwrap();
        }

        home.run(&["init"]).assert_exit_code(0);
        assert_eq!(&read_home_file(&home, "ca.pem"), if takes_effect { &certificate } else { &old_certificate });
        assert_bundle_has_current_ca(&home, &bundle);

        fs::write(home.file_path("ca.key"), "damaged").unwrap();
        home.run_as_admin(&["ca", "rotate"]);
        assert!(!home.file_path("ca.pem.next").exists());
        assert!(!home.file_path("ca.key.next").exists());
        assert_bundle_has_current_ca(&home, &bundle);
    }
}
