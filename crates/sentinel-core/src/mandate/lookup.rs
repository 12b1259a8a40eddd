//! Resolves the id, or the id prefix, that the owner typed to one of the stored mandates.

use sentinel_util::text::quote_untrusted;

use crate::mandate::Mandate;

/// A shorter prefix could select a mandate by accident.
const MIN_PREFIX_DIGITS: usize = 6;
/// An unknown id within this edit distance of a stored id is treated as a typing error.
const MAX_TYPO_DISTANCE: usize = 8;

/// An error from resolving a mandate id.
#[derive(Debug, thiserror::Error)]
pub enum MandateLookupError {
    /// The prefix has too few digits.
    #[error("give at least {MIN_PREFIX_DIGITS} digits of the id")]
    PrefixTooShort,
    /// The prefix matches several mandates.
    #[error("more than one mandate's id starts with {0}")]
    AmbiguousPrefix(String),
    /// The prefix matches no mandate.
    #[error("there is no mandate {}; `sentinel mandate list` lists them", quote_untrusted(.0))]
    NotFound(String),
    /// The id is not stored, but closely resembles one that is.
    #[error("there is no mandate {id}; did you mean {similar_id}?")]
    ProbableTypo {
        /// The id that was given.
        id: String,
        /// The stored id that it resembles.
        similar_id: String,
    },
}

/// The leading hex digits of a mandate id.
pub struct MandateIdPrefix<'a> {
    input: &'a str,
    digits: String,
}

impl<'a> MandateIdPrefix<'a> {
    /// Parses `input`, ignoring case, surrounding whitespace and `0x`. Returns `None` if it is not hexadecimal.
    pub fn parse(input: &'a str) -> Option<Self> {
        let digits = input.trim().to_lowercase().trim_start_matches("0x").to_owned();
        digits.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(Self { input, digits })
    }

    /// Fails if the prefix has too few digits to identify a mandate.
    pub fn check_length(&self) -> Result<(), MandateLookupError> {
        if self.digits.len() < MIN_PREFIX_DIGITS { Err(MandateLookupError::PrefixTooShort) } else { Ok(()) }
    }

    /// Returns the one mandate in `mandates` whose id starts with this prefix.
    pub fn find_mandate(self, mut mandates: Vec<Mandate>) -> Result<Mandate, MandateLookupError> {
        self.check_length()?;
        mandates.retain(|mandate| mandate.id.starts_with(&self.digits));
        let mandate = mandates.pop().ok_or_else(|| MandateLookupError::NotFound(self.input.to_owned()))?;
        if mandates.iter().any(|candidate| candidate.id != mandate.id) {
            return Err(MandateLookupError::AmbiguousPrefix(self.digits));
        }
        Ok(mandate)
    }
}

/// Fails if `id` is not the id of one of `mandates` but closely resembles one.
pub fn reject_mistyped_id(id: &str, mandates: &[Mandate]) -> Result<(), MandateLookupError> {
    if mandates.iter().any(|mandate| mandate.id == id) {
        return Ok(());
    }
    match mandates.iter().find(|mandate| strsim::levenshtein(&mandate.id, id) <= MAX_TYPO_DISTANCE) {
        Some(mandate) => Err(MandateLookupError::ProbableTypo { id: id.to_owned(), similar_id: mandate.id.clone() }),
        None => Ok(()),
    }
}
