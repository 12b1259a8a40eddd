//! Verifies a PostgreSQL server's certificate against `sslrootcert` as libpq does.
//!
//! The PostgreSQL manual's commands create certificates that the Web PKI rules reject: a self-signed one has
//! `CA:TRUE`, one signed by a private CA may be X.509 version 1, and neither has a subject alternative name. These are
//! accepted only under the certificates in `sslrootcert`, never under the system's roots.

use std::sync::Arc;

use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::verify_tls13_signature_with_raw_key,
    pki_types::{CertificateDer, ServerName, SignatureVerificationAlgorithm, UnixTime},
    server::ParsedCertificate,
};
use sentinel_net::transport::{roots, tls::get_crypto_provider};
use x509_parser::{
    certificate::X509Certificate,
    extensions::{GeneralName, ParsedExtension},
    x509::X509Version,
};

/// The maximum number of CA certificates between the server's certificate and a root.
const MAX_INTERMEDIATES: u32 = 4;

/// Builds a TLS configuration that trusts `root_certificates`, from `sslrootcert`, besides the system's roots.
/// Without `verify_pinned_host`, a server certificate that is itself one of them is accepted for any host.
pub(super) fn build_client_config(
    root_certificates: Vec<CertificateDer<'static>>,
    verify_pinned_host: bool,
) -> ClientConfig {
    let web_pki = roots::build_verifier(&root_certificates);
    roots::build_config_with_verifier(Arc::new(LibpqVerifier { web_pki, root_certificates, verify_pinned_host }))
}

#[derive(Debug)]
struct LibpqVerifier {
    web_pki: Arc<dyn ServerCertVerifier>,
    root_certificates: Vec<CertificateDer<'static>>,
    /// Whether the host name is checked even if the server's certificate is itself in `root_certificates`.
    verify_pinned_host: bool,
}

impl ServerCertVerifier for LibpqVerifier {
    fn verify_server_cert(
        &self,
        leaf_der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let web_pki_error = match self.web_pki.verify_server_cert(leaf_der, intermediates, name, ocsp, now) {
            Ok(verified) => return Ok(verified),
            Err(error) => error,
        };
        let leaf = parse_certificate(leaf_der)?;
        let is_pinned = self.root_certificates.contains(leaf_der);
        if !is_pinned && !self.has_path_to_root(&leaf, intermediates, now) {
            // The Web PKI verifier rejects these forms before it looks for an issuer, so its error would mislead.
            let has_unsupported_form = leaf.is_ca() || leaf.version() == X509Version::V1;
            return Err(if has_unsupported_form { CertificateError::UnknownIssuer.into() } else { web_pki_error });
        }
        check_validity(&leaf, now)?;
        if !allows_server_authentication(&leaf) {
            return Err(CertificateError::InvalidPurpose.into());
        }
        if !is_pinned || self.verify_pinned_host {
            check_host(&leaf, leaf_der, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf_der: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse_certificate(leaf_der)?;
        let mapping = get_crypto_provider().signature_verification_algorithms.mapping;
        let algorithms =
            mapping.iter().find(|(scheme, _)| *scheme == signature.scheme).map(|(_, algorithms)| *algorithms);
        if is_signature_valid(algorithms.unwrap_or_default(), &leaf, message, signature.signature()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf_der: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let leaf = parse_certificate(leaf_der)?;
        let algorithms = get_crypto_provider().signature_verification_algorithms;
        verify_tls13_signature_with_raw_key(message, &leaf.public_key().raw.into(), signature, &algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.web_pki.supported_verify_schemes()
    }
}

impl LibpqVerifier {
    /// Returns whether valid CA certificates from `intermediates` lead from `leaf` to one in `sslrootcert`.
    fn has_path_to_root(&self, leaf: &X509Certificate, intermediates: &[CertificateDer], now: UnixTime) -> bool {
        let roots = parse_certificates(&self.root_certificates);
        let intermediates = parse_certificates(intermediates);
        let mut subject = leaf;
        for depth in 0..=MAX_INTERMEDIATES {
            let is_issuer = |issuer: &X509Certificate| may_issue(issuer, depth, now) && is_signed_by(subject, issuer);
            if roots.iter().any(is_issuer) {
                return true;
            }
            match intermediates.iter().find(|candidate| is_issuer(candidate)) {
                Some(issuer) => subject = issuer,
                None => break,
            }
        }
        false
    }
}

fn parse_certificate<'a>(der: &'a CertificateDer) -> Result<X509Certificate<'a>, CertificateError> {
    x509_parser::parse_x509_certificate(der).map(|(_, certificate)| certificate).or(Err(CertificateError::BadEncoding))
}

fn parse_certificates<'a>(ders: &'a [CertificateDer]) -> Vec<X509Certificate<'a>> {
    ders.iter().filter_map(|der| parse_certificate(der).ok()).collect()
}

/// Returns whether `issuer` may sign a chain that has `depth` CA certificates below it.
fn may_issue(issuer: &X509Certificate, depth: u32, now: UnixTime) -> bool {
    let path_length =
        issuer.basic_constraints().ok().flatten().and_then(|extension| extension.value.path_len_constraint);
    issuer.is_ca()
        && path_length.is_none_or(|limit| depth <= limit)
        && issuer.key_usage().is_ok_and(|usage| usage.is_none_or(|usage| usage.value.key_cert_sign()))
        && allows_server_authentication(issuer)
        && check_validity(issuer, now).is_ok()
}

/// Returns whether the extensions permit a TLS server. Returns false for a restriction that this verifier does not
/// evaluate, such as a name constraint.
fn allows_server_authentication(certificate: &X509Certificate) -> bool {
    certificate.extensions().iter().all(|extension| match extension.parsed_extension() {
        ParsedExtension::ExtendedKeyUsage(usage) => usage.server_auth,
        ParsedExtension::NameConstraints(_) | ParsedExtension::ParseError { .. } => false,
        ParsedExtension::BasicConstraints(_)
        | ParsedExtension::KeyUsage(_)
        | ParsedExtension::SubjectAlternativeName(_) => true,
        _ => !extension.critical,
    })
}

fn is_signed_by(subject: &X509Certificate, issuer: &X509Certificate) -> bool {
    let algorithms = get_crypto_provider().signature_verification_algorithms.all;
    subject.issuer().as_raw() == issuer.subject().as_raw()
        && is_signature_valid(algorithms, issuer, subject.tbs_certificate.as_ref(), &subject.signature_value.data)
}

/// Returns whether `signature` over `message` verifies with the key of `signer` under one of `algorithms`.
fn is_signature_valid(
    algorithms: &[&dyn SignatureVerificationAlgorithm],
    signer: &X509Certificate,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let public_key = &signer.public_key().subject_public_key.data;
    algorithms.iter().any(|algorithm| algorithm.verify_signature(public_key, message, signature).is_ok())
}

fn check_validity(certificate: &X509Certificate, now: UnixTime) -> Result<(), CertificateError> {
    let now_seconds = now.as_secs().cast_signed();
    let validity = certificate.validity();
    if now_seconds < validity.not_before.timestamp() {
        Err(CertificateError::NotValidYet)
    } else if now_seconds > validity.not_after.timestamp() {
        Err(CertificateError::Expired)
    } else {
        Ok(())
    }
}

/// Matches `name` against the subject alternative names of its type, or against the common name if there are none.
fn check_host(leaf: &X509Certificate, leaf_der: &CertificateDer, name: &ServerName) -> Result<(), Error> {
    let has_same_type = |alternative: &GeneralName| {
        matches!(
            (alternative, name),
            (GeneralName::DNSName(_), ServerName::DnsName(_)) | (GeneralName::IPAddress(_), ServerName::IpAddress(_))
        )
    };
    let alternative_names = leaf.subject_alternative_name().or(Err(CertificateError::BadEncoding))?;
    if alternative_names.is_some_and(|names| names.value.general_names.iter().any(has_same_type)) {
        return verify_server_name(&ParsedCertificate::try_from(leaf_der)?, name);
    }
    let common_name = leaf.subject().iter_common_name().next().and_then(|name| name.as_str().ok()).unwrap_or_default();
    if matches_common_name(common_name, name) {
        return Ok(());
    }
    let presented = vec![format!("CN={}", sentinel_util::text::escape_unprintable(common_name))];
    Err(CertificateError::NotValidForNameContext { expected: name.to_owned(), presented }.into())
}

/// A leading `*` in `common_name` matches one label of a DNS name.
fn matches_common_name(common_name: &str, name: &ServerName) -> bool {
    match (common_name.strip_prefix("*."), name) {
        (Some(suffix), ServerName::DnsName(host)) => {
            host.as_ref().split_once('.').is_some_and(|(_, parent)| parent.eq_ignore_ascii_case(suffix))
        }
        _ => name.to_str().eq_ignore_ascii_case(common_name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn common_name_matches_case_insensitively_and_a_wildcard_matches_one_label() {
        for (common_name, host, expected) in [
            ("DB.test", "db.test", true),
            ("db.test", "other.test", false),
            ("", "db.test", false),
            ("*.db.test", "a.db.test", true),
            ("*.db.test", "db.test", false),
            ("*.db.test", "a.b.db.test", false),
            ("127.0.0.1", "127.0.0.1", true),
            ("*.0.0.1", "127.0.0.1", false),
        ] {
            assert_eq!(matches_common_name(common_name, &host.try_into().unwrap()), expected, "{common_name} {host}");
        }
    }
}
