//! The stored formats of a wallet's keys: hex or an encrypted keystore for EVM, and a JSON array or base58 for Solana.
//! No error repeats any part of a key.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use alloy_primitives::B256;
use eth_keystore::KeystoreError;
use sentinel_core::payment::{evm::EvmSigner, signing::SolanaSigner};

/// The reason that a text is not a Solana secret key.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SolanaKeyError {
    /// The text is in neither supported format.
    #[error("the Solana key is neither a JSON array of 64 bytes, as solana-keygen writes it, nor base58")]
    InvalidEncoding,
    /// The text decodes to this number of bytes.
    #[error("the Solana key has {0} bytes; expected the 64 bytes of a secret key (an address has 32)")]
    InvalidLength(usize),
    /// The public key in the second half is not derived from the seed in the first.
    #[error("the Solana key is corrupt: its last 32 bytes are not the public key of its first 32")]
    PublicKeyMismatch,
}

/// The reason that an EVM private key cannot be loaded or stored.
#[derive(Debug, thiserror::Error)]
pub enum EvmKeyError {
    /// The text is not a valid secp256k1 private key in hex.
    #[error("the key is not a private key of 64 hex digits")]
    InvalidHex,
    /// The password does not decrypt the keystore at this path.
    #[error("the password does not open {}", .0.display())]
    WrongPassword(PathBuf),
    /// The file at this path is not a valid keystore.
    #[error("{} is not a keystore of version 3", .0.display())]
    InvalidKeystore(PathBuf),
    /// The key cannot be encrypted.
    #[error(transparent)]
    Encryption(#[from] KeystoreError),
    /// The temporary keystore file cannot be accessed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Parses `text` as a secp256k1 private key in hex, and returns its bytes.
pub fn parse_hex_secret(text: &str) -> Result<[u8; 32], EvmKeyError> {
    match text.trim().parse::<B256>() {
        Ok(secret) if EvmSigner::new(secret.0).is_some() => Ok(secret.0),
        _ => Err(EvmKeyError::InvalidHex),
    }
}

/// Parses `text` as a secp256k1 private key in hex, and returns its signer.
pub fn parse_hex_signer(text: &str) -> Result<EvmSigner, EvmKeyError> {
    EvmSigner::new(parse_hex_secret(text)?).ok_or(EvmKeyError::InvalidHex)
}

/// Decrypts the Web3 Secret Storage file at `path`, as written by geth and Foundry, with `password`.
pub fn decrypt_keystore(path: &Path, password: &str) -> Result<EvmSigner, EvmKeyError> {
    // The library slices by lengths taken from the file, so a malformed file can make it panic.
    let signer = match std::panic::catch_unwind(|| eth_keystore::decrypt_key(path, password)) {
        Ok(Ok(secret)) => secret.try_into().ok().and_then(EvmSigner::new),
        Ok(Err(KeystoreError::MacMismatch)) => return Err(EvmKeyError::WrongPassword(path.to_owned())),
        _ => None,
    };
    signer.ok_or_else(|| EvmKeyError::InvalidKeystore(path.to_owned()))
}

/// Returns the JSON of a keystore that contains `secret`, encrypted with `password`.
pub fn encrypt_keystore(secret: [u8; 32], password: &str) -> Result<String, EvmKeyError> {
    let directory = tempfile::tempdir()?;
    eth_keystore::encrypt_key(directory.path(), &mut rand_core::OsRng, secret, password, Some("key"))?;
    Ok(fs::read_to_string(directory.path().join("key"))?)
}

/// Returns the seed of the Solana secret key in `text`: a `solana-keygen` JSON array, or base58 as wallets export it.
pub fn parse_solana_seed(text: &str) -> Result<[u8; 32], SolanaKeyError> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let bytes: Option<Vec<u8>> =
        if text.starts_with('[') { serde_json::from_str(text).ok() } else { bs58::decode(text).into_vec().ok() };
    let bytes = bytes.ok_or(SolanaKeyError::InvalidEncoding)?;
    let ([seed, public_key], []) = bytes.as_chunks::<32>() else {
        return Err(SolanaKeyError::InvalidLength(bytes.len()));
    };
    if SolanaSigner::from_seed(seed).address().to_bytes() != *public_key {
        return Err(SolanaKeyError::PublicKeyMismatch);
    }
    Ok(*seed)
}

/// Returns the contents of a `solana-keygen` file for the key with this `seed`.
pub fn format_solana_keypair(seed: &[u8; 32]) -> String {
    let public_key = SolanaSigner::from_seed(seed).address().to_bytes();
    serde_json::Value::from([*seed, public_key].concat()).to_string()
}

/// Returns whether `text` has the shape of a private key, so that an error must not quote it as a path or a name.
pub(crate) fn is_key_text(text: &str) -> bool {
    const HEX_KEY_LENGTH: usize = 64;
    let text = text.trim();
    let is_key_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"[], ".contains(&byte);
    text.len() >= HEX_KEY_LENGTH && text.bytes().all(is_key_byte)
}

#[cfg(test)]
mod tests {
    use alloy_primitives::hex;
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    #[test]
    fn solana_key_formats_parse_to_the_same_seed() {
        // Test vector 1 of RFC 8032.
        let seed = hex!("9d61b19deffd5a60ba844af492ec2cc44449c5697b326919703bac031cae7f60");
        let public_key = hex!("d75a980182b10ab7d54bfed3c964073a0ee172f3daa62325af021a68f707511a");
        let secret_key = [seed, public_key].concat();
        let base58 = bs58::encode(&secret_key).into_string();
        for (text, expected) in [
            (format_solana_keypair(&seed), Ok(seed)),
            (format!("\u{feff}\r\n{}\r\n\r\n", format!("{secret_key:?}").replace(" ", "\r\n  ")), Ok(seed)),
            (format!("\u{feff}{base58}\r\n"), Ok(seed)),
            (String::new(), Err(SolanaKeyError::InvalidLength(0))),
            (bs58::encode(public_key).into_string(), Err(SolanaKeyError::InvalidLength(32))),
            (format!("{:?}", [public_key, seed].concat()), Err(SolanaKeyError::PublicKeyMismatch)),
            (hex::encode_prefixed(seed), Err(SolanaKeyError::InvalidEncoding)),
            ("[1, 256]".into(), Err(SolanaKeyError::InvalidEncoding)),
        ] {
            assert_eq!(parse_solana_seed(&text), expected, "{text}");
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(128))]

        #[test]
        fn solana_key_round_trips_and_a_truncated_key_is_rejected(seed: [u8; 32], removed_length in 1..60usize) {
            let public_key = SolanaSigner::from_seed(&seed).address().to_bytes();
            for text in [format_solana_keypair(&seed), bs58::encode([seed, public_key].concat()).into_string()] {
                prop_assert!(is_key_text(&text));
                prop_assert_eq!(parse_solana_seed(&text), Ok(seed));
                prop_assert!(parse_solana_seed(&text[..text.len() - removed_length]).is_err());
            }
        }
    }
}
