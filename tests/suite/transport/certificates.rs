//! The certificates that the proxy presents satisfy strict verifiers.

use std::{fs, net::IpAddr, os::unix::fs::PermissionsExt};

use sentinel_config::parse_certificates;
use x509_parser::{
    extensions::{GeneralName, ParsedExtension},
    parse_x509_certificate,
    prelude::X509Certificate,
};

use super::*;
use crate::support::origin::{MockOrigin, ORIGIN_CA};

/// Returns the subject key identifier and the authority key identifier of `certificate`.
fn get_key_identifiers<'a>(certificate: &X509Certificate<'a>) -> (Option<&'a [u8]>, Option<&'a [u8]>) {
    let mut subject = None;
    let mut authority = None;
    for extension in certificate.extensions() {
        match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => subject = Some(id.0),
            ParsedExtension::AuthorityKeyIdentifier(id) => authority = id.key_identifier.as_ref().map(|id| id.0),
            _ => {}
        }
    }
    (subject, authority)
}

#[tokio::test(flavor = "multi_thread")]
async fn ca_and_leaf_certificates_satisfy_strict_verifiers() {
    let (home, proxy) = start_proxy("");
    let fetch_chain = async |host: &str| {
        let tls = RawHttpConnection::open_tunnel(&proxy, &format!("{host}:1"))
            .await
            .handshake_tls(proxy.build_tls_config(&[]), host)
            .await
            .unwrap();
        tls.get_ref().1.peer_certificates().unwrap().to_vec()
    };
    let chain = fetch_chain("a.test").await;
    let repeated_chain = fetch_chain("a.test").await;
    let other_chain = fetch_chain("b.test").await;
    assert_eq!(chain.len(), 1);
    assert_eq!(chain, repeated_chain);

    let ca = parse_certificates(&fs::read_to_string(home.file_path("ca.pem")).unwrap()).unwrap();
    let [ca, leaf, other_leaf] = [&ca[0], &chain[0], &other_chain[0]].map(|der| parse_x509_certificate(der).unwrap().1);

    let constraints = ca.basic_constraints().unwrap().unwrap();
    let usage = ca.key_usage().unwrap().unwrap();
    assert!(constraints.critical);
    assert!(constraints.value.ca);
    assert!(usage.critical);
    assert!(usage.value.key_cert_sign());

    assert!(get_key_identifiers(&ca).0.is_some());
    assert!(get_key_identifiers(&leaf).0.is_some());
    assert_eq!(get_key_identifiers(&leaf).1, get_key_identifiers(&ca).0);

    assert!(!leaf.is_ca());
    assert!(leaf.key_usage().unwrap().unwrap().value.digital_signature());
    assert!(leaf.extended_key_usage().unwrap().unwrap().value.server_auth);
    assert_eq!(leaf.subject_alternative_name().unwrap().unwrap().value.general_names, [GeneralName::DNSName("a.test")]);
    assert!((leaf.validity().not_after - leaf.validity().not_before).unwrap().whole_days() <= 47);

    assert_ne!(leaf.raw_serial(), other_leaf.raw_serial());
    assert!(leaf.raw_serial().len() <= 20);
    assert!(leaf.raw_serial()[0] < 0x80);

    assert_ne!(leaf.public_key(), ca.public_key());
    assert_eq!(fs::metadata(home.file_path("ca.key")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[tokio::test(flavor = "multi_thread")]
async fn intercepts_ip_literal_with_ip_subject_alternative_name() {
    // The proxy connects to the IPv6 literal over IPv4, since not every machine has IPv6.
    let (_home, proxy) = start_proxy("network.allow_private = ['127.0.0.1']\nnetwork.hosts.'::1' = '127.0.0.1'");
    for (literal, host) in [("127.0.0.1", "127.0.0.1"), ("[::1]", "::1")] {
        let origin = MockOrigin::start_with_certificate(&ORIGIN_CA, host).await;
        let authority = origin.authority(literal);
        let tls = RawHttpConnection::open_tunnel(&proxy, &authority)
            .await
            .handshake_tls(proxy.build_tls_config(&[]), host)
            .await
            .unwrap();
        let leaf = parse_x509_certificate(&tls.get_ref().1.peer_certificates().unwrap()[0]).unwrap().1;
        let octets = match host.parse().unwrap() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let names = &leaf.subject_alternative_name().unwrap().unwrap().value.general_names;
        assert_eq!(*names, [GeneralName::IPAddress(&octets)]);

        let mut client = RawHttpConnection::new(tls);
        client.send(format!("GET / HTTP/1.1\r\nHost: {authority}\r\n\r\n")).await;
        assert_eq!(client.read_message().await.text(), "ok");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn logs_hint_when_client_does_not_trust_ca() {
    let (_home, proxy) = start_proxy("");
    let config_without_proxy_ca = crate::support::raw::build_tls_config_with_roots(ORIGIN_CA.certificates());
    let tunnel = RawHttpConnection::open_tunnel(&proxy, "a.test:1").await;
    assert!(tunnel.handshake_tls(config_without_proxy_ca, "a.test").await.is_err());

    let event = proxy.wait_for_log_event("event", "handshake_failed");
    assert!(event["message"].as_str().unwrap().contains("sentinel env"));
}
