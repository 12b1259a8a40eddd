//! Constructors for tests. Each panics on invalid input.

#![allow(clippy::unwrap_used)]

use crate::{host::Host, money::Usd, policy::Policy};

/// Parses `text` as a dollar amount.
pub fn parse_usd(text: &str) -> Usd {
    text.parse().unwrap()
}

/// Parses `text` as a host.
pub fn parse_host(text: &str) -> Host {
    text.parse().unwrap()
}

/// Parses `text` as a policy in TOML.
pub fn parse_policy(text: &str) -> Policy {
    toml::from_str(text).unwrap()
}
