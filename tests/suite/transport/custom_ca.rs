//! A user-supplied CA works in the formats that common tools write, and an unusable one is reported with the reason.

use std::fs;

use base64::prelude::*;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, KeyUsagePurpose};
use x509_parser::asn1_rs::{Any, FromDer};

use super::*;
use crate::support::raw::build_tls_config_with_roots;

pub(crate) fn build_ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params
}

fn create_home_with_ca(certificate: &str, key: &str) -> TestHome {
    let home = TestHome::with_policy("");
    fs::write(home.file_path("ca.pem"), certificate).unwrap();
    fs::write(home.file_path("ca.key"), key).unwrap();
    home
}

/// Returns whether a new client that trusts only the certificates in `pem` completes a handshake with `proxy`.
pub(crate) async fn is_trusted_by(proxy: &ProxyProcess, pem: &str) -> bool {
    let roots = sentinel_config::parse_certificates(pem).unwrap();
    RawHttpConnection::open_tunnel(proxy, "a.test:1")
        .await
        .handshake_tls(build_tls_config_with_roots(&roots), "a.test")
        .await
        .is_ok()
}

/// Returns the PKCS#1 or SEC1 key inside the PKCS#8 `key`, as PEM of the type `label`.
fn encode_traditional_pem(key: &KeyPair, label: &str) -> String {
    let mut remaining = Any::from_der(key.serialized_der()).unwrap().1.data;
    // Skip the version and the algorithm identifier.
    for _ in 0..2 {
        remaining = Any::from_der(remaining).unwrap().0;
    }
    let encoded = BASE64_STANDARD.encode(Any::from_der(remaining).unwrap().1.data);
    format!("-----BEGIN {label} PRIVATE KEY-----\n{encoded}\n-----END {label} PRIVATE KEY-----\n")
}

#[tokio::test(flavor = "multi_thread")]
async fn accepts_rsa_and_ec_keys_in_each_encoding() {
    let [rsa, p256, p384, ed25519] =
        [&rcgen::PKCS_RSA_SHA256, &rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ED25519]
            .map(|algorithm| KeyPair::generate_for(algorithm).unwrap());
    let curve = "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n";

    for (key, pem) in [
        (&rsa, rsa.serialize_pem()),
        (&rsa, encode_traditional_pem(&rsa, "RSA")),
        (&p256, p256.serialize_pem()),
        (&p256, format!("{curve}{}", encode_traditional_pem(&p256, "EC"))),
        (&p384, encode_traditional_pem(&p384, "EC")),
        (&ed25519, ed25519.serialize_pem()),
    ] {
        let certificate = build_ca_params("Own").self_signed(key).unwrap().pem();
        let home = create_home_with_ca(&certificate, &pem);
        assert!(is_trusted_by(&home.start_proxy(), &certificate).await, "{:?}", key.algorithm());
        assert_eq!(fs::read_to_string(home.file_path("ca.key")).unwrap(), pem);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sends_intermediate_to_clients_that_trust_only_root() {
    let [root_key, key] = [(); 2].map(|()| KeyPair::generate().unwrap());
    let root = build_ca_params("Root").self_signed(&root_key).unwrap().pem();
    let mut params = build_ca_params("Intermediate");
    // The name has the same attribute twice, as corporate directories do with `DC`.
    params.distinguished_name.push(DnType::OrganizationalUnitName, "one");
    params.distinguished_name.push(DnType::CustomDnType(vec![2, 5, 4, 11]), "two");
    let intermediate = params.signed_by(&key, &Issuer::new(build_ca_params("Root"), root_key)).unwrap().pem();
    for chain in [format!("{intermediate}{root}"), intermediate] {
        let home = create_home_with_ca(&chain, &key.serialize_pem());
        assert!(is_trusted_by(&home.start_proxy(), &root).await);
    }
}

#[test]
fn reports_unusable_ca_without_modifying_it() {
    let [key, other_key] = [(); 2].map(|()| KeyPair::generate().unwrap());
    let create_certificate = |modify: fn(&mut CertificateParams)| {
        let mut params = build_ca_params("Own");
        modify(&mut params);
        params.self_signed(&key).unwrap().pem()
    };
    let valid_certificate = create_certificate(|_| {});
    let pem = key.serialize_pem();

    for (certificate, key, expected_message) in [
        (&*valid_certificate, &*other_key.serialize_pem(), "ca.pem does not start with the certificate of the key"),
        (&create_certificate(|ca| ca.not_after = rcgen::date_time_ymd(2001, 1, 1)), &pem, "has expired"),
        (&create_certificate(|ca| ca.is_ca = IsCa::ExplicitNoCa), &pem, "ca.pem is not a CA"),
        (&create_certificate(|ca| ca.key_usages = vec![KeyUsagePurpose::CrlSign]), &pem, "lacks keyCertSign"),
        (&valid_certificate[..200], &pem, "ca.pem holds a damaged certificate"),
        (&valid_certificate, &pem.replace("PRIVATE", "ENCRYPTED PRIVATE"), "ca.key is not an unencrypted PEM key"),
    ] {
        let home = create_home_with_ca(certificate, key);
        let stderr = home.run(&["init"]).assert_exit_code(1).stderr;
        assert!(stderr.contains(expected_message), "{stderr}");
        assert!(stderr.contains("sentinel ca rotate"), "{stderr}");
        assert_eq!(
            ["ca.pem", "ca.key"].map(|name| fs::read_to_string(home.file_path(name)).unwrap()),
            [certificate, key]
        );
    }
}
