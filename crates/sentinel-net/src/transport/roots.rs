//! Verifies the certificates of upstream servers. No setting disables verification.

use std::sync::{Arc, OnceLock};

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
};

use super::tls::get_crypto_provider;

/// Builds a TLS client configuration that trusts `extra_roots` and the system's roots.
pub(crate) fn build_client_config(extra_roots: &[CertificateDer<'static>]) -> ClientConfig {
    build_config_with_verifier(build_verifier(extra_roots))
}

/// Builds a Web PKI verifier that trusts `extra_roots` and the system's roots.
pub fn build_verifier(extra_roots: &[CertificateDer<'static>]) -> Arc<dyn ServerCertVerifier> {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(extra_roots.iter().cloned());
    Arc::new(LayeredRootVerifier {
        extra_verifier: WebPkiServerVerifier::builder_with_provider(Arc::new(store), get_crypto_provider())
            .build()
            .ok(),
        algorithms: get_crypto_provider().signature_verification_algorithms,
    })
}

/// Builds a TLS client configuration that checks server certificates with `verifier`.
pub fn build_config_with_verifier(verifier: Arc<dyn ServerCertVerifier>) -> ClientConfig {
    ClientConfig::builder_with_provider(get_crypto_provider())
        .with_safe_default_protocol_versions()
        .expect("the provider has suites for the default versions")
        .dangerous()
        .with_custom_certificate_verifier(verifier)
        .with_no_client_auth()
}

/// Verifies against the policy's `extra_roots`, and then against the system's roots. Those are slow to load, so they
/// are loaded on first use.
#[derive(Debug)]
struct LayeredRootVerifier {
    extra_verifier: Option<Arc<WebPkiServerVerifier>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for LayeredRootVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        static SYSTEM_VERIFIER: OnceLock<Result<rustls_platform_verifier::Verifier, Error>> = OnceLock::new();
        let unknown_issuer = Error::from(CertificateError::UnknownIssuer);
        let extra_error = match &self.extra_verifier {
            Some(verifier) => match verifier.verify_server_cert(leaf, chain, name, ocsp, now) {
                Ok(verified) => return Ok(verified),
                Err(error) => error,
            },
            None => unknown_issuer.clone(),
        };

        // Initialization fails on a machine that has no root certificates.
        let Ok(system_verifier) =
            SYSTEM_VERIFIER.get_or_init(|| rustls_platform_verifier::Verifier::new(get_crypto_provider()))
        else {
            return Err(extra_error);
        };
        // If an extra root recognized the issuer, its error is the more specific one.
        system_verifier
            .verify_server_cert(leaf, chain, name, ocsp, now)
            .map_err(|system_error| if extra_error == unknown_issuer { system_error } else { extra_error })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, leaf, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, leaf, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
