//! The private keys of wallet mode.

use std::fmt;

use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use solana_address::Address;

use crate::payment::evm::EvmSigner;

/// The keys that `[wallet]` configures. At least one is present.
#[derive(Debug, Default)]
pub struct WalletKeys {
    /// Signs on every EVM chain, Tempo included.
    pub evm: Option<EvmSigner>,
    /// Signs on every Solana cluster.
    pub solana: Option<SolanaSigner>,
}

impl WalletKeys {
    /// Returns the address that identifies the wallet: the EVM address, or the Solana address if there is no EVM key.
    pub fn get_primary_address(&self) -> String {
        match (&self.evm, &self.solana) {
            (Some(key), _) => key.address().to_string(),
            (None, Some(key)) => key.address().to_string(),
            (None, None) => String::new(),
        }
    }

    /// Returns the primary address if `payer` is the wallet's Solana address. A purchase is keyed by its payer, so
    /// without this a retry that is signed with the wallet's other key would be paid again.
    pub fn resolve_alias(&self, payer: &str) -> Option<String> {
        let is_solana_address = self.solana.as_ref()?.address().to_string() == payer;
        is_solana_address.then(|| self.get_primary_address())
    }
}

/// An Ed25519 private key. `Debug` prints only its address.
pub struct SolanaSigner(Ed25519KeyPair);

impl SolanaSigner {
    /// Derives the key pair from `seed`, which is the first half of a Solana secret key.
    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("every 32-byte value is an Ed25519 seed"))
    }

    /// Returns the public key.
    pub fn address(&self) -> Address {
        Address::try_from(self.0.public_key().as_ref()).expect("an Ed25519 public key has 32 bytes")
    }

    /// Returns the signature of `message`.
    pub(crate) fn sign_message(&self, message: &[u8]) -> [u8; 64] {
        self.0.sign(message).as_ref().try_into().expect("an Ed25519 signature has 64 bytes")
    }
}

impl fmt::Debug for SolanaSigner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the key of {}", self.address())
    }
}
