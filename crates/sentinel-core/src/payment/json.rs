//! A JSON parser that rejects ambiguous documents.
//!
//! Servers resolve a duplicate key differently, and some accept `pay_to` or `PAYTO` for `payTo`. A payment that two
//! servers could interpret differently is refused.

use std::{borrow::Cow, fmt};

use alloy_primitives::{Address, B256, U256};
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Deserializer, de};

use crate::{
    asset::parse_evm_address,
    money::parse_atomic_amount,
    refusal::{Refusal, RefusalCode},
};

/// JavaScript's `Number.MAX_SAFE_INTEGER`. A parser that uses 64-bit floats may round a larger integer.
const MAX_SAFE_INTEGER: u64 = (1 << 53) - 1;

/// A JSON value in which no object has a duplicate key.
#[derive(Debug)]
pub enum StrictJson<'a> {
    /// `null`.
    Null,
    /// A non-negative integer that fits in 64 bits.
    Integer(u64),
    /// An unescaped string.
    String(Cow<'a, str>),
    /// The members of an object, sorted by key.
    Object(Vec<(Cow<'a, str>, StrictJson<'a>)>),
    /// The items of an array.
    Array(Vec<StrictJson<'a>>),
    /// A boolean, or a number of any other kind. No field that sentinel reads has such a type.
    Other,
}

impl<'a> StrictJson<'a> {
    /// Parses `bytes`. A duplicate key is refused as ambiguous, and a syntax error as malformed.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        serde_json::from_slice(bytes).map_err(|error| match error.classify() {
            serde_json::error::Category::Data => refuse_ambiguous(error),
            _ => refuse_malformed(format_args!("it is not JSON ({error})")),
        })
    }

    /// Returns the text, if the value is a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }
}

/// Returns the refusal for a form of payment that sentinel cannot meter. `description` is a noun phrase.
pub fn refuse_unsupported(description: &str) -> Refusal {
    RefusalCode::PaymentUnsupported.with_message(format!("Sentinel cannot price {description}."))
}

/// Decodes `0x` followed by pairs of hex digits.
pub(crate) fn decode_prefixed_hex(text: &str) -> Option<Vec<u8>> {
    if text.starts_with("0x") { alloy_primitives::hex::decode(text).ok() } else { None }
}

/// Returns the refusal for a payment that cannot be parsed because of `cause`.
pub fn refuse_malformed(cause: impl fmt::Display) -> Refusal {
    RefusalCode::PaymentMalformed.with_message(format!("The payment cannot be read: {cause}."))
}

/// Returns the refusal for a payment that servers could interpret differently because of `cause`.
pub fn refuse_ambiguous(cause: impl fmt::Display) -> Refusal {
    RefusalCode::PaymentAmbiguous.with_message(format!("The payment is ambiguous: {cause}."))
}

/// Typed access to the members of a JSON object. Each getter fails with a refusal that names the object and the key.
#[derive(Clone, Copy)]
pub struct JsonFields<'a> {
    name: &'static str,
    entries: &'a [(Cow<'a, str>, StrictJson<'a>)],
}

impl<'a> JsonFields<'a> {
    /// Returns the members of `json`, which error messages call `name`. Fails if `json` is not an object.
    pub fn from_json(json: &'a StrictJson<'a>, name: &'static str) -> Result<Self, Refusal> {
        match json {
            StrictJson::Object(entries) => Ok(Self { name, entries }),
            _ => Err(refuse_malformed(format_args!("{name} is not an object"))),
        }
    }

    /// Returns the value of `key`. Fails if the object has another key that a lenient server would accept for `key`.
    pub fn get(self, key: &str) -> Result<Option<&'a StrictJson<'a>>, Refusal> {
        let mut matched_value = None;
        for (entry_key, value) in self.entries {
            if entry_key == key {
                matched_value = Some(value);
            } else if normalize_key(entry_key).eq(normalize_key(key)) {
                return Err(refuse_ambiguous(format_args!(
                    "some servers treat the key {} as {key}",
                    quote_untrusted(entry_key)
                )));
            }
        }
        Ok(matched_value)
    }

    /// Like [`get`](Self::get), but treats `null` as absent.
    fn get_non_null(self, key: &str) -> Result<Option<&'a StrictJson<'a>>, Refusal> {
        Ok(self.get(key)?.filter(|value| !matches!(value, StrictJson::Null)))
    }

    pub(crate) fn get_optional_object(self, key: &'static str) -> Result<Option<Self>, Refusal> {
        self.get_non_null(key)?.map(|value| Self::from_json(value, key)).transpose()
    }

    pub(crate) fn get_object(self, key: &'static str) -> Result<Self, Refusal> {
        self.get_optional_object(key)?.ok_or_else(|| self.build_field_error(key, "is missing"))
    }

    pub(crate) fn get_object_or_empty(self, key: &'static str) -> Result<Self, Refusal> {
        Ok(self.get_optional_object(key)?.unwrap_or(Self { name: key, entries: &[] }))
    }

    pub(crate) fn get_optional_string(self, key: &str) -> Result<Option<&'a str>, Refusal> {
        match self.get_non_null(key)? {
            None => Ok(None),
            Some(StrictJson::String(text)) => Ok(Some(text)),
            Some(_) => Err(self.build_field_error(key, "is not a string")),
        }
    }

    pub(crate) fn get_string(self, key: &str) -> Result<&'a str, Refusal> {
        self.get_optional_string(key)?.ok_or_else(|| self.build_field_error(key, "is missing"))
    }

    pub(crate) fn get_optional_integer(self, key: &str) -> Result<Option<u64>, Refusal> {
        match self.get_non_null(key)? {
            None => Ok(None),
            Some(StrictJson::Integer(number)) => Ok(Some(*number)),
            Some(_) => Err(self.build_field_error(key, "is not a whole number")),
        }
    }

    /// Returns the 256-bit integer in the decimal string under `key`, if there is one.
    pub(crate) fn get_optional_u256(self, key: &str) -> Result<Option<U256>, Refusal> {
        self.get_optional_string(key)?
            .map(|text| parse_atomic_amount(text).map_err(|error| self.build_field_error(key, error)))
            .transpose()
    }

    pub(crate) fn get_u256(self, key: &str) -> Result<U256, Refusal> {
        self.get_optional_u256(key)?.ok_or_else(|| self.build_field_error(key, "is missing"))
    }

    /// Returns the Unix time under `key`: a decimal string, or an integer that a 64-bit float represents exactly.
    pub(crate) fn get_timestamp(self, key: &str) -> Result<U256, Refusal> {
        match self.get_non_null(key)? {
            Some(StrictJson::Integer(seconds @ ..=MAX_SAFE_INTEGER)) => Ok(U256::from(*seconds)),
            _ => self.get_u256(key),
        }
    }

    pub(crate) fn get_address(self, key: &str) -> Result<Address, Refusal> {
        parse_evm_address(self.get_string(key)?)
            .ok_or_else(|| self.build_field_error(key, "is not 0x and forty hex digits"))
    }

    pub(crate) fn get_hex_bytes(self, key: &str) -> Result<Vec<u8>, Refusal> {
        decode_prefixed_hex(self.get_string(key)?)
            .ok_or_else(|| self.build_field_error(key, "is not 0x and pairs of hex digits"))
    }

    pub(crate) fn get_b256(self, key: &str) -> Result<B256, Refusal> {
        B256::try_from(&*self.get_hex_bytes(key)?).map_err(|_| self.build_field_error(key, "is not 32 bytes"))
    }

    /// Returns the JSON integer under `key`, which must fit `T`, the Solidity type that it is hashed as.
    pub(crate) fn get_integer<T: TryFrom<u64>>(self, key: &str) -> Result<T, Refusal> {
        let number = self.get_optional_integer(key)?.ok_or_else(|| self.build_field_error(key, "is missing"))?;
        number.try_into().map_err(|_| self.build_field_error(key, "is too large"))
    }

    /// Returns the array under `key`, or an empty slice if it is absent.
    pub(crate) fn get_array(self, key: &str) -> Result<&'a [StrictJson<'a>], Refusal> {
        match self.get_non_null(key)? {
            None => Ok(&[]),
            Some(StrictJson::Array(items)) => Ok(items),
            Some(_) => Err(self.build_field_error(key, "is not a list")),
        }
    }

    /// Checks that the unsigned member `key` is either absent or equal to `signed_value`.
    pub(crate) fn check_matches_signed(self, key: &str, signed_value: impl fmt::Display) -> Result<(), Refusal> {
        let Some(stated_value) = self.get_non_null(key)? else { return Ok(()) };
        let signed_value = signed_value.to_string();
        let is_equal = match stated_value {
            // Hex is case-insensitive. Solana's base58 is case-sensitive, and never contains `0`.
            StrictJson::String(text) if signed_value.starts_with("0x") => text.eq_ignore_ascii_case(&signed_value),
            StrictJson::String(text) => *text == signed_value,
            StrictJson::Integer(number) => number.to_string() == signed_value,
            _ => false,
        };
        if !is_equal {
            return Err(refuse_ambiguous(format_args!(
                "{signed_value} was signed, but {}.{key} says otherwise",
                self.name
            )));
        }
        Ok(())
    }

    /// Fails if the object has any of `keys`, from which a server would infer a different form of payment.
    pub(crate) fn reject_keys<'k>(self, keys: impl IntoIterator<Item = &'k str>) -> Result<(), Refusal> {
        for key in keys {
            if self.get(key)?.is_some() {
                return Err(refuse_ambiguous(format_args!("{}.{key} belongs to another form of payment", self.name)));
            }
        }
        Ok(())
    }

    /// Returns the refusal for a malformed member `key`. `problem` is a predicate, such as "is missing".
    pub(crate) fn build_field_error(self, key: &str, problem: impl fmt::Display) -> Refusal {
        refuse_malformed(format_args!("{}.{key} {problem}", self.name))
    }
}

/// Normalizes `key` as the most lenient parsers do: Python parsers ignore underscores, and Go parsers ignore case.
fn normalize_key(key: &str) -> impl Iterator<Item = char> {
    key.chars().filter(|character| *character != '_').map(|character| match character {
        // Unicode case folding maps the long s and the Kelvin sign to ASCII letters.
        '\u{17f}' => 's',
        '\u{212a}' => 'k',
        character => character.to_ascii_lowercase(),
    })
}

impl<'de> Deserialize<'de> for StrictJson<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(StrictJsonVisitor)
    }
}

struct StrictJsonVisitor;

impl<'de> de::Visitor<'de> for StrictJsonVisitor {
    type Value = StrictJson<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<StrictJson<'de>, E> {
        Ok(StrictJson::Null)
    }

    fn visit_bool<E>(self, _: bool) -> Result<StrictJson<'de>, E> {
        Ok(StrictJson::Other)
    }

    fn visit_u64<E>(self, number: u64) -> Result<StrictJson<'de>, E> {
        Ok(StrictJson::Integer(number))
    }

    fn visit_i64<E>(self, _: i64) -> Result<StrictJson<'de>, E> {
        Ok(StrictJson::Other)
    }

    fn visit_f64<E>(self, _: f64) -> Result<StrictJson<'de>, E> {
        Ok(StrictJson::Other)
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<StrictJson<'de>, E> {
        Ok(StrictJson::String(text.into()))
    }

    fn visit_str<E>(self, text: &str) -> Result<StrictJson<'de>, E> {
        Ok(StrictJson::String(text.to_owned().into()))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<StrictJson<'de>, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose()).collect::<Result<_, _>>().map(StrictJson::Array)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<StrictJson<'de>, A::Error> {
        let mut entries = Vec::with_capacity(8);
        while let Some((StrictJson::String(key), value)) = map.next_entry()? {
            entries.push((key, value));
        }
        entries.sort_unstable_by(|(left_key, _), (right_key, _)| left_key.cmp(right_key));
        match entries.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(pair) => Err(de::Error::custom(format_args!("the key {} appears twice", quote_untrusted(&pair[0].0)))),
            None => Ok(StrictJson::Object(entries)),
        }
    }
}
