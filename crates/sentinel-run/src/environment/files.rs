//! Writes the files that the environment variables refer to: the CA bundle, and shims for clients that ignore proxy
//! variables.

use std::{
    collections::HashSet,
    env, fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::{Path, PathBuf},
};

use rustls::pki_types::{CertificateDer, pem::PemObject};
use sentinel_config::{ConfigError, home, watch::read_file_stamp};
use sentinel_net::ca::encode_pem;

use super::CA_VARIABLES;

pub(super) const NODE_SHIM_PATH: &str = "node/proxy.cjs";
pub(super) const PYTHON_SHIM_DIRECTORY: &str = "python";
/// Holds a hash of the inputs from which the bundle was last built.
const BUNDLE_FINGERPRINT_FILE: &str = ".bundle-made-from";

const SHIMS: [(&str, &str); 2] = [
    (NODE_SHIM_PATH, include_str!("../shims/proxy.cjs")),
    ("python/sitecustomize.py", include_str!("../shims/sitecustomize.py")),
];

/// Writes the CA bundle and the shims to `public_directory`, which contains no secrets.
///
/// The bundle lists `ca_certificates`, then the policy's `extra_roots`, then the roots that this process trusts.
pub fn write_public_files(
    public_directory: &Path,
    ca_certificates: &[CertificateDer<'static>],
    extra_roots: &[CertificateDer<'static>],
) -> Result<(), ConfigError> {
    write_ca_bundle(public_directory, &[ca_certificates, extra_roots].concat())?;
    SHIMS.iter().try_for_each(|(name, text)| write_if_changed(&public_directory.join(name), text))
}

/// Writes a bundle of `leading_certificates` and the currently trusted roots, which tunnelled hosts still need.
fn write_ca_bundle(
    public_directory: &Path,
    leading_certificates: &[CertificateDer<'static>],
) -> Result<(), ConfigError> {
    let bundle_path = public_directory.join(home::CA_BUNDLE_FILE_NAME);
    let system_roots_path = openssl_probe::probe().cert_file;
    let mut root_files: Vec<_> = CA_VARIABLES.iter().filter_map(env::var_os).map(PathBuf::from).collect();
    root_files.extend(system_roots_path.clone());
    root_files.sort();
    root_files.dedup();

    // Decoding the system roots takes a fifth of the startup time, so it is skipped if no input has changed.
    let compute_fingerprint = || {
        let stamps: Vec<_> =
            root_files.iter().chain([&bundle_path]).map(|path| (path, read_file_stamp(path))).collect();
        format!("{}\n", BuildHasherDefault::<DefaultHasher>::new().hash_one((leading_certificates, stamps)))
    };
    let fingerprint_path = public_directory.join(BUNDLE_FINGERPRINT_FILE);
    if system_roots_path.is_some() && fs::read_to_string(&fingerprint_path).ok() == Some(compute_fingerprint()) {
        return Ok(());
    }

    let mut certificates = leading_certificates.to_vec();
    for path in &root_files {
        // A previous bundle starts with the CA of that time, which may have been replaced since.
        let skip_count = usize::from(*path == bundle_path);
        certificates.extend(CertificateDer::pem_file_iter(path).into_iter().flatten().flatten().skip(skip_count));
    }
    if system_roots_path.is_none() {
        certificates.extend(rustls_native_certs::load_native_certs().certs);
    }
    let mut seen = HashSet::new();
    write_if_changed(&bundle_path, &encode_pem(certificates.iter().filter(|certificate| seen.insert(*certificate))))?;
    let _ = home::write_cache_file(&fingerprint_path, compute_fingerprint().as_bytes());
    Ok(())
}

fn write_if_changed(path: &Path, text: &str) -> Result<(), ConfigError> {
    if fs::read(path).is_ok_and(|content| content == text.as_bytes()) {
        return Ok(());
    }
    let directory = path.parent().unwrap_or(path);
    fs::create_dir_all(directory).map_err(|cause| ConfigError::Write { path: directory.to_owned(), cause })?;
    home::replace_atomically(path, text.as_bytes(), home::PUBLIC_FILE_MODE)
}
