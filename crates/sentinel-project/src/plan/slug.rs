//! The names of plans, maps, outcomes and other documents.

use std::{fmt, ops::Deref, str::FromStr};

use sentinel_util::text::{quote_untrusted, truncate_chars};
use serde::{Deserialize, Serialize};

use crate::verify::mask_secrets;

const MAX_SLUG_CHARS: usize = 40;

/// A name of at most 40 lower-case letters, digits and single dashes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Slug(String);

/// Why text cannot be converted to a [`Slug`].
#[derive(Debug, thiserror::Error)]
pub enum SlugError {
    /// The text has no ASCII letter or digit.
    #[error("{} is not a valid name, since it has no letter from a to z and no digit", quote_untrusted(.0))]
    Empty(String),
    /// The text contains a secret.
    #[error("the name holds a secret, which would be stored")]
    ContainsSecret,
}

impl Slug {
    /// Derives a name from `title`, or uses `fallback` if that is impossible. If `is_taken` rejects it, the lowest
    /// free number is appended.
    pub fn generate_unique(title: &str, fallback: &str, is_taken: impl Fn(&Self) -> bool) -> Self {
        let stem = Self::try_from(title.to_owned()).unwrap_or_else(|_| Self(fallback.to_owned()));
        let numbered = (2..).map(|number| {
            let suffix = format!("-{number}");
            Self(truncate_slug(&stem, MAX_SLUG_CHARS - suffix.len()).to_owned() + &suffix)
        });
        std::iter::once(stem.clone())
            .chain(numbered)
            .find(|name| !is_taken(name))
            .expect("the range of suffixes is unbounded")
    }
}

fn truncate_slug(name: &str, max_chars: usize) -> &str {
    truncate_chars(name, max_chars).trim_end_matches('-')
}

/// Parses a name from user input, rejecting one that contains a secret.
impl FromStr for Slug {
    type Err = SlugError;

    fn from_str(text: &str) -> Result<Self, SlugError> {
        if mask_secrets(text) == text { text.to_owned().try_into() } else { Err(SlugError::ContainsSecret) }
    }
}

/// Converts a stored name, or text that is already masked.
impl TryFrom<String> for Slug {
    type Error = SlugError;

    fn try_from(text: String) -> Result<Self, SlugError> {
        let words: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let name = truncate_slug(&words.join("-"), MAX_SLUG_CHARS).to_ascii_lowercase();
        if name.is_empty() { Err(SlugError::Empty(text)) } else { Ok(Self(name)) }
    }
}

impl Deref for Slug {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Slug {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalizes_text_to_slug() {
        let long = format!("{} b", "a".repeat(39));
        for (text, name) in [("Export the CSV!", "export-the-csv"), ("../a//B", "a-b"), (&long, &long[..39])] {
            assert_eq!(&*text.parse::<Slug>().unwrap(), name);
        }
        assert!("--".parse::<Slug>().is_err());
    }

    #[test]
    fn appends_number_to_duplicate_name_within_length_limit() {
        assert_eq!(&*Slug::generate_unique("导出", "plan", |name| &**name == "plan"), "plan-2");
        assert_eq!(
            &*Slug::generate_unique(&"a".repeat(50), "plan", |name| !name.ends_with('3')),
            "a".repeat(38) + "-3"
        );
    }
}
