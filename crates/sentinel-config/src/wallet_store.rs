//! Stores wallet keys in the home directory, and builds the `[wallet]` settings that refer to them.

use std::{
    error::Error,
    iter,
    path::{Path, PathBuf},
};

use alloy_primitives::hex;
use sentinel_core::{
    payment::{evm::EvmSigner, signing::SolanaSigner},
    policy::SecretString,
};
use sentinel_util::random;

use crate::{
    ConfigError,
    home::{self, HomeDirectory},
    keys,
};

/// Where the policy will read a keystore's password from.
pub enum PasswordSource<'a> {
    /// A file, given by its absolute path.
    File(PathBuf),
    /// An environment variable, given by its name.
    Variable(&'a str),
}

/// The password that encrypts a keystore.
pub struct KeystorePassword<'a> {
    /// The password itself.
    pub value: SecretString,
    /// Where the password came from.
    pub source: PasswordSource<'a>,
}

/// A key that has been written to the home directory.
pub struct StoredKey {
    /// The key's public address.
    pub address: String,
    /// The file that holds the key.
    pub path: PathBuf,
    /// The lines to add to the policy's `[wallet]` table in order to use the key.
    pub policy_settings: Vec<String>,
}

/// An error from storing a wallet key.
#[derive(Debug, thiserror::Error)]
pub enum WalletStoreError {
    /// The key file already exists. It is never overwritten.
    #[error("{} exists, and may hold funds; move it away first", .0.display())]
    KeyFileExists(PathBuf),
    /// The secret is not a valid secp256k1 private key.
    #[error("the secret is not a valid secp256k1 private key")]
    InvalidSecret,
    /// The keystore cannot be encrypted.
    #[error(transparent)]
    Encryption(Box<dyn Error + Send + Sync>),
    /// The home directory or the key file cannot be written.
    #[error(transparent)]
    Config(#[from] ConfigError),
}

/// Generates a random, valid secp256k1 private key.
pub fn generate_evm_secret() -> [u8; 32] {
    iter::repeat_with(random::generate_bytes)
        .find(|secret| EvmSigner::new(*secret).is_some())
        .expect("the iterator is infinite")
}

/// Stores the EVM private key `secret` in `home`: as a keystore if `password` is given, and otherwise as plain hex.
pub fn store_evm_key(
    home: &HomeDirectory,
    secret: [u8; 32],
    password: Option<&KeystorePassword>,
) -> Result<StoredKey, WalletStoreError> {
    let address = EvmSigner::new(secret).ok_or(WalletStoreError::InvalidSecret)?.address().to_string();
    let Some(password) = password else {
        let path = create_key_file(home, "wallet.key", &hex::encode_prefixed(secret))?;
        return Ok(StoredKey { address, policy_settings: vec![format_path_setting("key_file", &path)], path });
    };

    let keystore = keys::encrypt_keystore(secret, password.value.expose())
        .map_err(|error| WalletStoreError::Encryption(Box::from(error.to_string())))?;
    let path = create_key_file(home, "wallet.json", &keystore)?;
    let password_setting = match &password.source {
        PasswordSource::File(password_path) => format_path_setting("password_file", password_path),
        PasswordSource::Variable(name) => format!("password_env = \"{name}\""),
    };
    Ok(StoredKey { address, policy_settings: vec![format_path_setting("keystore", &path), password_setting], path })
}

/// Stores the Solana key derived from `seed` in `home`, in the format of `solana-keygen`.
///
/// The file is not encrypted: Solana's tools have no encrypted format, and the owner withdraws funds with them.
pub fn store_solana_key(home: &HomeDirectory, seed: &[u8; 32]) -> Result<StoredKey, WalletStoreError> {
    let path = create_key_file(home, "solana-keypair.json", &keys::format_solana_keypair(seed))?;
    let address = SolanaSigner::from_seed(seed).address().to_string();
    Ok(StoredKey { address, policy_settings: vec![format_path_setting("solana_key_file", &path)], path })
}

/// Creates the private file `name` in `home`. An existing file is never overwritten.
fn create_key_file(home: &HomeDirectory, name: &str, contents: &str) -> Result<PathBuf, WalletStoreError> {
    home.initialize()?;
    let path = home.path().join(name);
    if !home::create_if_absent(&path, contents.as_bytes(), home::PRIVATE_FILE_MODE)? {
        return Err(WalletStoreError::KeyFileExists(path));
    }
    Ok(path)
}

fn format_path_setting(key: &str, path: &Path) -> String {
    format!("{key} = {}", toml::Value::from(&*path.to_string_lossy()))
}
