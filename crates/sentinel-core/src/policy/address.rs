//! An account address in the policy.

use sentinel_util::text::quote_untrusted;
use serde::Deserialize;

use crate::asset::parse_evm_address;

/// An EVM or Solana address, spelled as in the terms of a payment.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct AccountAddress(String);

/// The text is not an address.
#[derive(Debug, thiserror::Error)]
#[error("{} is neither an EVM address (0x and 40 hex digits) nor a Solana address", quote_untrusted(.0))]
pub struct InvalidAccountAddress(String);

impl AccountAddress {
    /// Returns the address, checksummed if it is an EVM address.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for AccountAddress {
    type Error = InvalidAccountAddress;

    fn try_from(text: String) -> Result<Self, InvalidAccountAddress> {
        let address = text.trim();
        if let Some(address) = parse_evm_address(address) {
            return Ok(Self(address.to_string()));
        }
        match address.parse::<solana_address::Address>() {
            Ok(address) => Ok(Self(address.to_string())),
            Err(_) => Err(InvalidAccountAddress(text)),
        }
    }
}
