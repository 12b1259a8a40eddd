//! Validated model names. Names come from agents and servers, so arbitrary text is never stored as one.

use std::{fmt, str::FromStr};

use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Deserializer, Serialize};

const MAX_NAME_BYTES: usize = 128;

/// A name of letters, digits and `._-:/@+`, which needs no escaping in a terminal. Case is preserved, because some
/// servers are case-sensitive.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ModelName(String);

/// The text is not a valid model name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is not a model's name; use up to {MAX_NAME_BYTES} letters, digits and ._-:/@+", quote_untrusted(.0))]
pub struct InvalidModelName(String);

impl ModelName {
    /// Returns the placeholder for a name that is missing or invalid, or that exceeds the limit on distinct names. It
    /// cannot have a price.
    pub fn other() -> Self {
        Self("(other)".into())
    }

    /// Parses `text`, and returns [`other`](Self::other) if it is invalid.
    pub fn parse_or_other(text: &str) -> Self {
        text.parse().unwrap_or_else(|_| Self::other())
    }

    /// Deserializes a name that sentinel stored. Unlike a name in a policy, it may be [`other`](Self::other).
    pub(super) fn deserialize_or_other<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| Self::parse_or_other(&text))
    }

    /// Returns the name.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the name without a trailing date such as `-20251001`, `@20251001` or `-2025-10-01`, or `None` if it has
    /// none.
    pub(crate) fn strip_date_suffix(&self) -> Option<&str> {
        ["-2#######", "@2#######", "-2###-##-##"].into_iter().find_map(|template| {
            let (name, date) = self.0.split_at(self.0.len().checked_sub(template.len())?);
            let matches_template =
                |(byte, expected): (u8, u8)| if expected == b'#' { byte.is_ascii_digit() } else { byte == expected };
            date.bytes().zip(template.bytes()).all(matches_template).then_some(name)
        })
    }
}

impl FromStr for ModelName {
    type Err = InvalidModelName;

    fn from_str(text: &str) -> Result<Self, InvalidModelName> {
        let has_valid_characters = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-:/@+".contains(&byte));
        if !has_valid_characters || !(1..=MAX_NAME_BYTES).contains(&text.len()) {
            return Err(InvalidModelName(text.to_owned()));
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for ModelName {
    type Error = InvalidModelName;

    fn try_from(text: String) -> Result<Self, InvalidModelName> {
        text.parse()
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
