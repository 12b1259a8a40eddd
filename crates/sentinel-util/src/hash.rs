//! Hashes data into hexadecimal identifiers.

use alloy_primitives::hex;
use sha2::{Digest, Sha256};

/// Returns the SHA-256 digest of `data` as 64 lowercase hexadecimal digits.
pub fn sha256_hex(data: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(data))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_published_test_vectors() {
        let cases = [
            ("", "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"),
            ("abc", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"),
        ];
        for (text, expected) in cases {
            assert_eq!(sha256_hex(text), expected);
        }
    }
}
