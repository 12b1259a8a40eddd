//! Locates sentinel's files, and loads a policy file into a [`Policy`] with its overrides and secrets.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod admin_token;
pub mod edit;
pub mod home;
pub mod keys;
pub mod liveness;
mod overrides;
mod parse;
mod secret_resolver;
pub mod wallet_store;
pub mod watch;

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use rustls::pki_types::{CertificateDer, pem::PemObject};
use sentinel_core::{
    payment::signing::WalletKeys,
    policy::{LedgerConfig, LedgerUrl, Policy},
};
use sentinel_util::text::escape_unprintable;

pub use self::{
    overrides::PolicyOverrides,
    parse::{JsonParseError, parse_json},
};
use self::{parse::TomlDocument, secret_resolver::SecretResolver};

/// The commented policy that `sentinel init` writes.
pub const DEFAULT_POLICY: &str = include_str!("../../../config/sentinel.toml");
/// The size limit of a text file, which is enough for several hundred thousand host rules.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// The reason that a configuration file cannot be loaded or written. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// A file cannot be read.
    #[error("cannot read {}: {cause}", path.display())]
    Read {
        /// The file's path.
        path: PathBuf,
        /// The I/O error.
        cause: io::Error,
    },
    /// A file or directory cannot be written.
    #[error("cannot write {}: {cause}", path.display())]
    Write {
        /// The path that was being written.
        path: PathBuf,
        /// The I/O error.
        cause: io::Error,
    },
    /// A TOML file has a syntax error or an invalid value.
    #[error("{}:{line}: {}: {}", path.display(), escape_unprintable(key), escape_unprintable(message))]
    Invalid {
        /// The file's path.
        path: PathBuf,
        /// The one-based line number.
        line: usize,
        /// The dotted path of the key.
        key: String,
        /// The description of the error.
        message: String,
    },
    /// An override from the environment is invalid.
    #[error("{}: {}", escape_unprintable(name), escape_unprintable(message))]
    InvalidVariable {
        /// The variable's name, or several separated by commas.
        name: String,
        /// The description of the error.
        message: String,
    },
    /// This required file has no contents.
    #[error("{} is missing or empty", .0.display())]
    MissingOrEmpty(PathBuf),
    /// The policy file contains only whitespace and byte order marks.
    #[error("{} is empty; restore its contents, or write the default policy with `sentinel init --force`", .0.display())]
    BlankPolicy(PathBuf),
    /// The file at this path is no longer the one that the sandbox protects.
    #[error("{} is not the file that this run guards, so the agent may have written it; check it, and start the run again", .0.display())]
    UnprotectedFile(PathBuf),
    /// No home directory was specified, and the platform has no default.
    #[error("cannot determine sentinel's home directory; specify one with --home or SENTINEL_HOME")]
    NoHomeDirectory,
}

/// The location of a policy, with the overrides to apply to it.
#[derive(Clone, Debug)]
pub struct PolicyFile {
    /// The path of the TOML file.
    pub path: PathBuf,
    /// Whether a missing file is an error. Otherwise the defaults apply, as for the file in the home directory.
    pub is_required: bool,
    /// The overrides from environment variables.
    pub overrides: PolicyOverrides,
}

/// A policy together with the secrets and certificates that it references.
#[derive(Debug, Default)]
pub struct ResolvedConfig {
    /// The policy, with its secret fields filled in.
    pub policy: Policy,
    /// The certificates from `network.extra_roots`.
    pub extra_roots: Vec<CertificateDer<'static>>,
    /// The signing keys, if the policy has a `[wallet]` table.
    pub wallet: Option<WalletKeys>,
    /// The files from which secrets were read.
    pub secret_files: Vec<PathBuf>,
    /// The files that contain root certificates.
    pub root_certificate_files: Vec<PathBuf>,
    /// The environment variables from which secrets were read.
    pub secret_variables: Vec<String>,
}

impl PolicyFile {
    /// Creates a required policy file at `path`, without overrides.
    pub fn from_path(path: PathBuf) -> Self {
        Self { path, is_required: true, overrides: PolicyOverrides::default() }
    }

    /// Loads the policy without resolving secrets, for commands that may run where the secrets are unavailable.
    pub fn load_policy(&self) -> Result<Policy, ConfigError> {
        self.parse_policy(&self.read_contents()?.unwrap_or_default())
    }

    /// Returns the URL of the PostgreSQL ledger, if one is configured. Invalid values in other tables are ignored.
    pub fn load_ledger_url(&self) -> Result<Option<LedgerUrl>, ConfigError> {
        #[derive(serde::Deserialize)]
        struct LedgerOnlyPolicy {
            #[serde(default)]
            ledger: LedgerConfig,
        }
        let document = TomlDocument { path: &self.path, text: &self.read_contents()?.unwrap_or_default() };
        let partial_policy: LedgerOnlyPolicy = self.overrides.filter_by_table("ledger").apply_to(document)?;
        SecretResolver::new(document)
            .resolve_ledger_url(&partial_policy.ledger)
            .map_err(|error| self.overrides.attribute_error(error))
    }

    /// Returns whether an override or a line of the file sets a `[ledger]` key. It scans the text, so it also works on
    /// invalid TOML.
    pub fn has_ledger_setting(&self) -> bool {
        let starts_with_ledger_key = |line: &str| {
            line.split(['[', ']', '.', '=']).map(str::trim).find(|word| !word.is_empty()) == Some("ledger")
        };
        self.overrides.filter_by_table("ledger").variable_names().next().is_some()
            || self.read_contents().ok().flatten().is_some_and(|text| text.lines().any(starts_with_ledger_key))
    }

    /// Loads the policy and resolves its secrets and certificates.
    pub fn load_config(&self) -> Result<ResolvedConfig, ConfigError> {
        self.resolve_config(&self.read_contents()?.unwrap_or_default())
    }

    /// Returns the file's text, or `None` if it is optional and does not exist.
    fn read_contents(&self) -> Result<Option<String>, ConfigError> {
        match read_text(&self.path) {
            // A dangling symbolic link is a read error, and must not select the defaults.
            Err(cause) if cause.kind() == io::ErrorKind::NotFound && !self.is_required && !self.path.is_symlink() => {
                Ok(None)
            }
            // A truncated file must not select the defaults, which may allow more than the policy did.
            Ok(text) if text.chars().all(|character| character.is_whitespace() || character == '\u{feff}') => {
                Err(ConfigError::BlankPolicy(self.path.clone()))
            }
            text => text.map(Some).map_err(|cause| ConfigError::Read { path: self.path.clone(), cause }),
        }
    }

    fn parse_policy(&self, text: &str) -> Result<Policy, ConfigError> {
        Ok(Policy {
            source_path: Some(self.path.clone()),
            ..self.overrides.apply_to(TomlDocument { path: &self.path, text })?
        })
    }

    fn resolve_config(&self, text: &str) -> Result<ResolvedConfig, ConfigError> {
        let document = TomlDocument { path: &self.path, text };
        let config = secret_resolver::resolve_secrets(self.parse_policy(text)?, document)
            .map_err(|error| self.overrides.attribute_error(error))?;
        self.overrides.reject_misspelled_names(&config.secret_variables)?;
        Ok(config)
    }
}

/// Parses the TOML file at `path`. An error names the line and the key.
pub fn read_toml<T: serde::de::DeserializeOwned>(path: &Path) -> Result<T, ConfigError> {
    let text = read_text(path).map_err(|cause| ConfigError::Read { path: path.to_owned(), cause })?;
    TomlDocument { path, text: &text }.parse()
}

/// Reads the UTF-8 file at `path`, of at most 16 MiB, and strips any byte order mark.
pub fn read_text(path: &Path) -> io::Result<String> {
    read_text_from(fs::File::open(path)?)
}

/// Like [`read_text`], but reads from `source`.
pub fn read_text_from(source: impl Read) -> io::Result<String> {
    read_text_with_limit(source, MAX_FILE_BYTES)
}

/// Like [`read_text_from`], but with a limit of `max_bytes`.
pub fn read_text_with_limit(source: impl Read, max_bytes: u64) -> io::Result<String> {
    let mut text = String::new();
    if source.take(max_bytes + 1).read_to_string(&mut text)? as u64 > max_bytes {
        return Err(io::Error::other(format!("it is larger than {} MiB", max_bytes >> 20)));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Parses the certificates in `pem`. Fails if there are none, or if any is invalid.
pub fn parse_certificates(pem: &str) -> Result<Vec<CertificateDer<'static>>, CertificateParseError> {
    let is_valid = |der: &CertificateDer| rustls::RootCertStore::empty().add(der.clone()).is_ok();
    match CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if certificates.is_empty() => Err(CertificateParseError::Missing),
        Ok(certificates) if certificates.iter().all(is_valid) => Ok(certificates),
        _ => Err(CertificateParseError::Malformed),
    }
}

/// The reason that PEM text is not a list of certificates. The message is a predicate that follows a file name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CertificateParseError {
    /// The text has no certificate block.
    #[error("holds no PEM certificate")]
    Missing,
    /// A certificate block cannot be decoded.
    #[error("holds a damaged certificate")]
    Malformed,
}

#[cfg(test)]
mod tests;
