//! Generates temporary P-256 certificates and the TLS configurations of the client and the origins.

use std::sync::Arc;

use anyhow::Result;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        Resumption, WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{CryptoProvider, aws_lc_rs},
    pki_types::{CertificateDer, ServerName, UnixTime},
    version::TLS13,
};

/// A self-signed CA and its key.
pub(crate) struct CertificateAuthority(CertifiedIssuer<'static, KeyPair>);

impl CertificateAuthority {
    pub(crate) fn new(name: &str) -> Result<Self> {
        let mut params = build_params(name, Vec::new())?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        Ok(Self(CertifiedIssuer::self_signed(params, generate_key()?)?))
    }

    pub(crate) fn certificate_pem(&self) -> String {
        self.0.pem()
    }

    pub(crate) fn key_pem(&self) -> String {
        self.0.key().serialize_pem()
    }

    /// Returns a server certificate for `host` and its key.
    pub(crate) fn issue_leaf(&self, host: &str) -> Result<(Certificate, KeyPair)> {
        let mut params = build_params(host, vec![host.into()])?;
        let key = generate_key()?;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        Ok((params.signed_by(&key, &self.0)?, key))
    }

    /// Returns a TLS 1.3 server configuration for `host` that offers the ALPN `protocols`.
    pub(crate) fn build_server_config(&self, host: &str, protocols: &[&str]) -> Result<Arc<ServerConfig>> {
        let (leaf, key) = self.issue_leaf(host)?;
        let mut config = ServerConfig::builder_with_provider(build_provider())
            .with_protocol_versions(&[&TLS13])?
            .with_no_client_auth()
            .with_single_cert(vec![leaf.into()], key.into())?;
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().into()).collect();
        Ok(Arc::new(config))
    }

    /// Returns a client configuration that trusts only this CA, so that a proxy that relays bytes without intercepting
    /// fails the handshake. Session resumption is disabled.
    pub(crate) fn build_client_config(&self) -> Result<Arc<ClientConfig>> {
        let mut roots = RootCertStore::empty();
        roots.add(self.0.der().clone())?;
        let verifier = IpNameTolerantVerifier(
            WebPkiServerVerifier::builder_with_provider(roots.into(), build_provider()).build()?,
        );
        let mut config = ClientConfig::builder_with_provider(build_provider())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        Ok(Arc::new(config))
    }
}

fn generate_key() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?)
}

/// Returns the parameters of a certificate for `hosts` that is valid from yesterday until next week.
fn build_params(common_name: &str, hosts: Vec<String>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    let now = time::OffsetDateTime::now_utc();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.not_before = now - time::Duration::DAY;
    params.not_after = now + time::Duration::WEEK;
    Ok(params)
}

/// Returns a provider restricted to X25519, the only key exchange that every proxy supports, so that all handshakes
/// cost the same.
fn build_provider() -> Arc<CryptoProvider> {
    Arc::new(CryptoProvider { kx_groups: vec![aws_lc_rs::kx_group::X25519], ..aws_lc_rs::default_provider() })
}

/// A certificate verifier that ignores a name mismatch for an IP address, and no other error. hudsucker and Squid
/// encode an IP address in a certificate as a DNS name.
#[derive(Debug)]
struct IpNameTolerantVerifier(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for IpNameTolerantVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match (self.0.verify_server_cert(leaf, chain, name, ocsp, now), name) {
            (
                Err(Error::InvalidCertificate(CertificateError::NotValidForNameContext { .. })),
                ServerName::IpAddress(_),
            ) => Ok(ServerCertVerified::assertion()),
            (result, _) => result,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
