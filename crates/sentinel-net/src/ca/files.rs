//! Stores the CA in the home directory as `ca.pem` and `ca.key`, which always remain a recoverable pair.
//!
//! Two files cannot be replaced atomically. A rotation therefore stages both, and commits by renaming the key into
//! place. The next reader finds the staged certificate that matches the key, and completes the rotation.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use rcgen::KeyPair;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use sentinel_config::{ConfigError, home, home::HomeDirectory};

use super::{CaError, CertificateAuthority, encode_pem, generate_key, generate_self_signed_pem};

type CertificateChain = Vec<CertificateDer<'static>>;

impl CertificateAuthority {
    /// Loads the CA from `home`, and creates it if it does not exist.
    pub fn open(home: &HomeDirectory) -> Result<Self, CaError> {
        let files = LockedCaFiles::lock(home)?;
        // The key is written first, so that the next call can create the certificate after an interruption.
        if !files.certificate_path.exists() {
            if !files.key_path.exists() {
                home::create_if_absent(
                    &files.key_path,
                    generate_key()?.serialize_pem().as_bytes(),
                    home::PRIVATE_FILE_MODE,
                )?;
            }
            home::create_if_absent(
                &files.certificate_path,
                generate_self_signed_pem(&read_key(&files.key_path)?)?.as_bytes(),
                home::PUBLIC_FILE_MODE,
            )?;
        }
        files.load_ca()
    }

    /// Loads the CA from `home` without creating it. Missing files are an error, since the owner may be replacing them.
    pub(super) fn reopen(home: &HomeDirectory) -> Result<Self, CaError> {
        LockedCaFiles::lock(home)?.load_ca()
    }

    /// Replaces the CA in `home` with a new one, even if the existing files are invalid.
    pub fn rotate(home: &HomeDirectory) -> Result<Self, CaError> {
        let files = LockedCaFiles::lock(home)?;
        let key = generate_key()?;
        home::replace_atomically(
            &get_staged_path(&files.certificate_path),
            generate_self_signed_pem(&key)?.as_bytes(),
            home::PUBLIC_FILE_MODE,
        )?;
        home::replace_atomically(
            &get_staged_path(&files.key_path),
            key.serialize_pem().as_bytes(),
            home::PRIVATE_FILE_MODE,
        )?;
        files.commit_staged_file(&files.key_path)?;
        files.load_ca()
    }
}

/// The paths of the CA's files, with a directory lock that excludes other sentinel processes.
struct LockedCaFiles {
    directory: File,
    certificate_path: PathBuf,
    key_path: PathBuf,
    bundle_path: PathBuf,
}

impl LockedCaFiles {
    fn lock(home: &HomeDirectory) -> Result<Self, CaError> {
        let certificate_path = home.ca_certificate_path();
        let key_path = home.ca_key_path();
        let bundle_path = home.ca_bundle_path();
        let files = Self {
            directory: home::lock_parent_directory(&certificate_path)?,
            certificate_path,
            key_path,
            bundle_path,
        };
        files.finish_rotation()?;
        Ok(files)
    }

    fn load_ca(&self) -> Result<CertificateAuthority, CaError> {
        self.finish_rotation()?;
        let key = read_key(&self.key_path)?;
        let ca = CertificateAuthority::new(read_certificates(&self.certificate_path, &key)?, key).map_err(|error| {
            match error {
                CaError::Issuance(cause) => {
                    build_invalid_file_error(&self.certificate_path, format!("cannot sign certificates ({cause})"))
                }
                error => error,
            }
        })?;
        self.update_bundle(ca.certificates())?;
        Ok(ca)
    }

    /// Commits the staged certificate if it matches the current key.
    fn finish_rotation(&self) -> Result<(), CaError> {
        let staged_path = get_staged_path(&self.certificate_path);
        if staged_path.exists()
            && read_key(&self.key_path).and_then(|key| read_certificates(&staged_path, &key)).is_ok()
        {
            self.commit_staged_file(&self.certificate_path)?;
        }
        Ok(())
    }

    /// Renames the staged version of `path` into place. The directory is synced before and after, so that a power
    /// failure cannot reorder the steps.
    fn commit_staged_file(&self, path: &Path) -> Result<(), ConfigError> {
        let renamed = self.directory.sync_all().and_then(|()| fs::rename(get_staged_path(path), path));
        let synced = renamed.and_then(|()| self.directory.sync_all());
        synced.map_err(|cause| ConfigError::Write { path: path.to_owned(), cause })
    }

    /// Replaces the CA at the start of the bundle file with `ca_certificates`, and keeps the other roots. Does nothing
    /// if the bundle is missing or current.
    fn update_bundle(&self, ca_certificates: &[CertificateDer<'static>]) -> Result<(), ConfigError> {
        let mut bundled = CertificateDer::pem_file_iter(&self.bundle_path).into_iter().flatten().map_while(Result::ok);
        if bundled.next().is_none_or(|first| first == ca_certificates[0]) {
            return Ok(());
        }
        let other_roots: CertificateChain = bundled.filter(|root| !ca_certificates.contains(root)).collect();
        home::replace_atomically(
            &self.bundle_path,
            encode_pem(ca_certificates.iter().chain(&other_roots)).as_bytes(),
            home::PUBLIC_FILE_MODE,
        )
    }
}

fn get_staged_path(path: &Path) -> PathBuf {
    path.with_added_extension("next")
}

fn read_key(path: &Path) -> Result<KeyPair, CaError> {
    // `openssl ecparam -genkey` writes a parameters block before the key, and `from_pem_slice` skips it.
    let der = PrivateKeyDer::from_pem_slice(read_pem_file(path)?.as_bytes());
    let key = der.ok().and_then(|der| KeyPair::try_from(&der).ok());
    let supported_kinds = "RSA of 2048 bits or more, P-256, P-384, P-521 or Ed25519";
    key.ok_or_else(|| build_invalid_file_error(path, format!("is not an unencrypted PEM key ({supported_kinds})")))
}

/// Reads the chain at `path`, and checks that it starts with a usable CA certificate for `key`.
fn read_certificates(path: &Path, key: &KeyPair) -> Result<CertificateChain, CaError> {
    let certificates = sentinel_config::parse_certificates(&read_pem_file(path)?)
        .map_err(|error| build_invalid_file_error(path, error.to_string()))?;
    validate_chain(&certificates, key).map_err(|error| build_invalid_file_error(path, error.to_string()))?;
    Ok(certificates)
}

/// The reason that a certificate chain is unusable. Each message follows the file's path.
#[derive(Debug, thiserror::Error)]
enum ChainError {
    #[error("holds a damaged certificate")]
    Malformed,
    #[error("is not a CA certificate")]
    NotCa,
    #[error("may not sign certificates, as its key usage lacks keyCertSign")]
    MissingKeyUsage,
    #[error("does not start with the certificate of the key in ca.key")]
    KeyMismatch,
    #[error("holds a certificate that has expired, or is not valid yet")]
    OutsideValidityPeriod,
}

fn validate_chain(certificates: &[CertificateDer], key: &KeyPair) -> Result<(), ChainError> {
    let parsed = certificates.iter().map(|der| x509_parser::parse_x509_certificate(der).map(|(_, parsed)| parsed));
    let chain = parsed.collect::<Result<Vec<_>, _>>().map_err(|_| ChainError::Malformed)?;
    let ca = &chain[0];
    if !ca.is_ca() {
        Err(ChainError::NotCa)
    } else if ca.key_usage().ok().flatten().is_some_and(|usage| !usage.value.key_cert_sign()) {
        Err(ChainError::MissingKeyUsage)
    } else if *ca.public_key().subject_public_key.data != *key.public_key_raw() {
        Err(ChainError::KeyMismatch)
    } else if !chain.iter().all(|certificate| certificate.validity().is_valid()) {
        Err(ChainError::OutsideValidityPeriod)
    } else {
        Ok(())
    }
}

fn read_pem_file(path: &Path) -> Result<String, CaError> {
    sentinel_config::read_text(path).map_err(|cause| build_invalid_file_error(path, format!("cannot be read: {cause}")))
}

fn build_invalid_file_error(path: &Path, reason: String) -> CaError {
    CaError::InvalidFile { path: path.to_owned(), reason }
}
