//! Sentinel's certificate authority, which issues the leaf certificates for TLS interception.

mod files;
mod issuer_name;
mod reload;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::Duration,
};

use base64::prelude::*;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer},
    server::NoServerSessionStorage,
    sign::{CertifiedKey, SigningKey, SingleCertAndKey},
};
use sentinel_config::ConfigError;
use sentinel_core::host::Host;
use sentinel_util::random;
use time::OffsetDateTime;

pub use self::reload::ReloadingCa;
use crate::transport::tls;

const DAY: Duration = Duration::from_secs(24 * 3600);
const CA_LIFETIME: Duration = DAY.saturating_mul(3650);
const LEAF_LIFETIME: Duration = DAY.saturating_mul(30);
/// How far the wall clock may move backward before a cached leaf is issued again.
const CLOCK_TOLERANCE: Duration = Duration::from_mins(1);
const MAX_CACHED_LEAVES: u64 = 10_000;
const PEM_LINE_BYTES: usize = 64;

/// The reason that the CA cannot be loaded or cannot issue a certificate.
#[derive(Debug, thiserror::Error)]
pub enum CaError {
    /// A file in the home directory cannot be locked or written.
    #[error(transparent)]
    File(#[from] ConfigError),
    /// The certificate or key file is unusable.
    #[error("{} {reason}; restore a valid key pair, or get a new CA with `sentinel ca rotate`", path.display())]
    InvalidFile {
        /// The file's path.
        path: PathBuf,
        /// What is wrong with the file, as a predicate that follows its path.
        reason: String,
    },
    /// Generating a key or signing a certificate failed.
    #[error("cannot issue a certificate: {0}")]
    Issuance(#[from] rcgen::Error),
    /// The TLS configuration cannot be built.
    #[error("cannot set up TLS: {0}")]
    Tls(#[from] rustls::Error),
}

/// A signing CA with a cache of TLS configurations for intercepted hosts.
pub struct CertificateAuthority {
    issuer: Issuer<'static, KeyPair>,
    /// The contents of `ca.pem`: the CA certificate, followed by any issuers above it.
    certificates: Vec<CertificateDer<'static>>,
    /// The certificates that are not self-issued, which are sent to clients.
    intermediates: Vec<CertificateDer<'static>>,
    /// The key of every leaf certificate of this process. It differs from the CA's key, and is never stored.
    leaf_key: KeyPair,
    /// `leaf_key` in the form that rustls signs handshakes with.
    leaf_signer: Arc<dyn SigningKey>,
    leaf_cache: OnceLock<moka::sync::Cache<Host, CachedLeaf>>,
}

/// A TLS configuration for one host, with the wall-clock time at which its leaf certificate was issued.
#[derive(Clone)]
struct CachedLeaf {
    config: Arc<ServerConfig>,
    issue_time: OffsetDateTime,
}

impl CachedLeaf {
    /// Returns whether the leaf may still be served at `now`.
    ///
    /// The cache expires entries by the monotonic clock, which ignores clock corrections and suspension. Clients check
    /// a certificate by the wall clock, so that is checked here.
    fn is_current(&self, now: OffsetDateTime) -> bool {
        (self.issue_time - CLOCK_TOLERANCE..self.issue_time + DAY).contains(&now)
    }
}

impl CertificateAuthority {
    /// Generates a CA that exists only in memory.
    pub fn new_ephemeral() -> Result<Self, CaError> {
        let key = generate_key()?;
        Self::new(
            sentinel_config::parse_certificates(&generate_self_signed_pem(&key)?)
                .expect("a generated certificate is valid"),
            key,
        )
    }

    fn new(certificates: Vec<CertificateDer<'static>>, key: KeyPair) -> Result<Self, CaError> {
        let leaf_key = generate_key()?;
        let leaf_signer = tls::get_crypto_provider()
            .key_provider
            .load_private_key(PrivatePkcs8KeyDer::from(leaf_key.serialize_der()).into())?;
        let is_root = |der: &CertificateDer| {
            x509_parser::parse_x509_certificate(der).is_ok_and(|(_, parsed)| parsed.subject() == parsed.issuer())
        };
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&certificates[0], key)?,
            intermediates: certificates.iter().filter(|der| !is_root(der)).cloned().collect(),
            certificates,
            leaf_key,
            leaf_signer,
            leaf_cache: OnceLock::new(),
        })
    }

    /// Returns the certificates that a client must trust, starting with the CA's own.
    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        &self.certificates
    }

    /// Returns the TLS server configuration for `host`, and issues a leaf certificate unless a current one is cached.
    pub fn get_server_config(&self, host: &Host) -> Result<Arc<ServerConfig>, Arc<CaError>> {
        let build_cache = || moka::sync::Cache::builder().max_capacity(MAX_CACHED_LEAVES).time_to_live(DAY).build();
        let leaf_cache = self.leaf_cache.get_or_init(build_cache);
        let now = OffsetDateTime::now_utc();
        match leaf_cache.get(host) {
            Some(leaf) if leaf.is_current(now) => return Ok(leaf.config),
            Some(_) => leaf_cache.invalidate(host),
            None => {}
        }
        let leaf = leaf_cache.try_get_with_by_ref(host, || self.build_cached_leaf(host, now))?;
        Ok(leaf.config)
    }

    fn build_cached_leaf(&self, host: &Host, now: OffsetDateTime) -> Result<CachedLeaf, CaError> {
        let chain = [&[self.issue_leaf(host, now)?], &*self.intermediates].concat();
        let resolver = SingleCertAndKey::from(CertifiedKey::new(chain, self.leaf_signer.clone()));
        let mut config = ServerConfig::builder_with_provider(tls::get_crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(resolver));
        config.alpn_protocols = vec![tls::ALPN_H2.into(), tls::ALPN_HTTP_11.into(), b"http/1.0".into()];
        config.ignore_client_order = true;
        // Session resumption saves little latency with a nearby client, and costs memory for each host.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(CachedLeaf { config: Arc::new(config), issue_time: now })
    }

    fn issue_leaf(&self, host: &Host, now: OffsetDateTime) -> Result<CertificateDer<'static>, CaError> {
        // Clients match the subject alternative name. The common name is fixed, because it is limited to 64 bytes.
        let mut params = build_certificate_params("Intercepted by sentinel", now, LEAF_LIFETIME);
        params.subject_alt_names = vec![match host {
            Host::Name(name) => SanType::DnsName((**name).try_into()?),
            Host::Ip(ip) => SanType::IpAddress(*ip),
        }];
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Strict verifiers, such as Python 3.13 and later, reject a leaf without this extension.
        params.use_authority_key_identifier_extension = true;
        let leaf = params.signed_by(&self.leaf_key, &self.issuer)?.into();
        Ok(issuer_name::copy_issuer_name(leaf, &self.certificates[0], self.issuer.key())?)
    }
}

/// Generates a P-256 key, the most common kind on the web. rcgen's default, P-384, is several times slower to sign and
/// verify.
fn generate_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

fn generate_self_signed_pem(key: &KeyPair) -> Result<String, CaError> {
    // Trust stores look up a CA by name, so each CA needs a unique one.
    let mut params = build_certificate_params(
        &format!("sentinel CA {}", random::generate_hex::<4>()),
        OffsetDateTime::now_utc(),
        CA_LIFETIME,
    );
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params.self_signed(key)?.pem())
}

fn build_certificate_params(common_name: &str, now: OffsetDateTime, lifetime: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.serial_number = Some(random::generate_bytes::<16>().to_vec().into());
    // Backdate by a day to tolerate a client whose clock is behind.
    params.not_before = now - DAY;
    params.not_after = now + lifetime;
    params
}

/// Returns `certificates` as concatenated PEM blocks.
pub fn encode_pem<'a>(certificates: impl IntoIterator<Item = &'a CertificateDer<'static>>) -> String {
    let mut pem = String::new();
    for certificate in certificates {
        pem.push_str("-----BEGIN CERTIFICATE-----\n");
        let text = BASE64_STANDARD.encode(certificate);
        for start in (0..text.len()).step_by(PEM_LINE_BYTES) {
            pem.push_str(&text[start..text.len().min(start + PEM_LINE_BYTES)]);
            pem.push('\n');
        }
        pem.push_str("-----END CERTIFICATE-----\n");
    }
    pem
}
