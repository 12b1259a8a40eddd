//! Exact monetary amounts. Money is never stored in a float, and every inexact result is rounded up.

use std::{fmt, ops::Add, str::FromStr};

use alloy_primitives::{U256, U512};
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The number of decimal places in a [`Usd`].
const DECIMAL_PLACES: usize = 6;
/// The bound below which a float with six decimal places has at most 15 significant digits, and so is exact.
const MAX_EXACT_FLOAT: f64 = 1e9;

/// US dollars, as a 256-bit count of millionths.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Usd(U256);

/// An error in parsing an amount. Each variant holds the quoted input.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AmountError {
    /// The input is not a decimal number of dollars.
    #[error("{0} is not an amount of US dollars; write digits with an optional point, such as 0.25")]
    InvalidUsd(String),
    /// The input has more than six decimal places.
    #[error("{0} has more than six decimal places")]
    TooPrecise(String),
    /// The input is not a decimal integer in canonical form.
    #[error("{0} is not a plain decimal whole number")]
    InvalidAtomicAmount(String),
    /// The input exceeds 256 bits.
    #[error("{0} does not fit in 256 bits")]
    TooLarge(String),
}

impl Usd {
    /// Zero dollars.
    pub const ZERO: Self = Self(U256::ZERO);
    /// One dollar.
    pub const ONE: Self = Self::from_micros(1_000_000);

    /// Creates an amount of `micros` millionths of a dollar.
    pub const fn from_micros(micros: u64) -> Self {
        Self(U256::from_limbs([micros, 0, 0, 0]))
    }

    /// Creates an amount of `cents` hundredths of a dollar.
    pub const fn from_cents(cents: u64) -> Self {
        Self::from_micros(cents * 10_000)
    }

    /// Returns the value of `atomic_amount` units of a token, of which 10^`decimals` units cost `unit_price`. It is
    /// rounded up, so that no non-zero amount is free.
    pub(crate) fn from_token_amount(atomic_amount: U256, decimals: u8, unit_price: Self) -> Self {
        let units_per_token = U512::from(10).saturating_pow(U512::from(decimals));
        Self(U256::saturating_from((U512::from(atomic_amount) * U512::from(unit_price.0)).div_ceil(units_per_token)))
    }

    /// Returns `self * part / whole`, rounded up, or `None` if `whole` is zero or less than `part`.
    pub fn prorate(self, part: U256, whole: U256) -> Option<Self> {
        if whole.is_zero() || part > whole {
            return None;
        }
        let micros = (U512::from(self.0) * U512::from(part)).div_ceil(U512::from(whole));
        Some(Self(U256::saturating_from(micros)))
    }

    pub(crate) const fn from_micros_u256(micros: U256) -> Self {
        Self(micros)
    }

    /// Returns the amount in millionths of a dollar.
    pub const fn micros(self) -> U256 {
        self.0
    }

    /// Returns `self / divisor` as a float, for statistics only.
    pub fn ratio_to(self, divisor: Self) -> f64 {
        f64::from(self.0) / f64::from(divisor.0)
    }

    /// Returns `self - amount`, or zero if `amount` is greater.
    pub fn saturating_sub(self, amount: Self) -> Self {
        Self(self.0.saturating_sub(amount.0))
    }

    /// Returns whether adding this amount to `spent` would exceed `limit`. A total equal to `limit` does not exceed it.
    pub(crate) fn exceeds_limit(self, limit: Self, spent: Self) -> bool {
        self.0.checked_add(spent.0).is_none_or(|total| total > limit.0)
    }
}

/// Addition saturates, because a total that wrapped around would understate spending.
impl Add for Usd {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

/// The count and the sum of a set of amounts.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct AmountTotal {
    /// The number of amounts.
    pub count: u64,
    /// The sum of the amounts.
    pub usd: Usd,
}

impl AmountTotal {
    /// Adds `amount` to the sum and increments the count.
    pub fn add_amount(&mut self, amount: Usd) {
        self.count += 1;
        self.usd = self.usd + amount;
    }
}

/// Parses a decimal integer in canonical form. Forms such as `0x10`, `+16` and `016` are rejected, because servers
/// interpret them differently.
pub fn parse_atomic_amount(text: &str) -> Result<U256, AmountError> {
    if !is_digits(text) || (text.len() > 1 && text.starts_with('0')) {
        return Err(AmountError::InvalidAtomicAmount(quote_untrusted(text)));
    }
    U256::from_str_radix(text, 10).map_err(|_| AmountError::TooLarge(quote_untrusted(text)))
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

impl FromStr for Usd {
    type Err = AmountError;

    fn from_str(text: &str) -> Result<Self, AmountError> {
        let number = text.trim().trim_prefix('$');
        let (whole, fraction) = number.split_once('.').unwrap_or((number, "0"));
        if !(whole.is_empty() || is_digits(whole)) || !is_digits(fraction) || number.is_empty() {
            return Err(AmountError::InvalidUsd(quote_untrusted(text)));
        }
        let fraction = fraction.trim_end_matches('0');
        if fraction.len() > DECIMAL_PLACES {
            return Err(AmountError::TooPrecise(quote_untrusted(text)));
        }
        U256::from_str_radix(&format!("{whole}{fraction:0<DECIMAL_PLACES$}"), 10)
            .map(Self)
            .map_err(|_| AmountError::TooLarge(quote_untrusted(text)))
    }
}

/// Formats two to six decimal places, without further trailing zeros.
impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut digits = format!("{:0>1$}", self.0.to_string(), DECIMAL_PLACES + 1);
        let point_index = digits.len() - DECIMAL_PLACES;
        digits.truncate(digits.trim_end_matches('0').len().max(point_index + 2));
        digits.insert(point_index, '.');
        f.pad(&digits)
    }
}

impl fmt::Debug for Usd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} USD")
    }
}

impl Serialize for Usd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Usd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(UsdVisitor)
    }
}

struct UsdVisitor;

impl de::Visitor<'_> for UsdVisitor {
    type Value = Usd;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an amount of US dollars, such as \"0.25\"")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Usd, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<Usd, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Usd, E> {
        self.visit_str(&number.to_string())
    }

    /// Parses the shortest decimal form of `number`, which equals its source text if that had at most 15 digits.
    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Usd, E> {
        if number >= MAX_EXACT_FLOAT {
            return Err(E::custom("a number this large cannot be read exactly; put it in quotes"));
        }
        self.visit_str(&number.to_string())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;
    use crate::testing::parse_usd;

    #[test]
    fn parses_dollar_amounts() {
        for (input, expected) in
            [("5", "5.00"), ("$0.5", "0.50"), (" .25 ", "0.25"), ("0.000001", "0.000001"), ("1.2300000000", "1.23")]
        {
            assert_eq!(parse_usd(input).to_string(), expected);
        }
        for input in ["", "$", ".", "5.", "-1", "+1", "1e3", "1,50", "1_000", "0x10", "NaN", "1.2.3", "５"] {
            assert!(matches!(input.parse::<Usd>(), Err(AmountError::InvalidUsd(_))), "{input}");
        }
        assert!(matches!("0.0000001".parse::<Usd>(), Err(AmountError::TooPrecise(_))));
        assert!(matches!("9".repeat(72).parse::<Usd>(), Err(AmountError::TooLarge(_))));
    }

    #[test]
    fn rejects_non_canonical_atomic_amounts() {
        for text in ["", "0x2710", "0b1", "0010000", "+10000", " 1", "1 ", "1e3", "0.01", "-1", "10_000"] {
            assert!(matches!(parse_atomic_amount(text), Err(AmountError::InvalidAtomicAmount(_))), "{text}");
        }
        assert_eq!(parse_atomic_amount(&U256::MAX.to_string()), Ok(U256::MAX));
        let too_large = (U512::from(U256::MAX) + U512::from(1)).to_string();
        assert!(matches!(parse_atomic_amount(&too_large), Err(AmountError::TooLarge(_))));
    }

    #[test]
    fn rounds_up_and_saturates() {
        assert_eq!(Usd::from_token_amount(U256::from(1), 18, Usd::ONE), parse_usd("0.000001"));
        let max_amount = Usd::from_token_amount(U256::MAX, 0, parse_usd("3"));
        assert_eq!(max_amount + Usd::ONE, max_amount);
        assert!(Usd::ONE.exceeds_limit(max_amount, max_amount));
    }

    proptest! {
        #![proptest_config(build_proptest_config(512))]

        #[test]
        fn display_round_trips_through_parse(limbs: [u64; 4], shift in 0..256usize) {
            let amount = Usd(U256::from_limbs(limbs) >> shift);
            prop_assert_eq!(amount.to_string().parse(), Ok(amount));
        }

        #[test]
        fn deserializes_toml_floats_exactly(micros in 0..1_000_000_000_000_000u64) {
            let amount = Usd::from_micros(micros);
            let table: toml::Table = toml::from_str(&format!("a = {amount}")).unwrap();
            prop_assert_eq!(table["a"].clone().try_into(), Ok(amount));
        }

        #[test]
        fn token_value_is_rounded_up_by_less_than_one_micro(
            atomic: u64,
            decimals in 0..=18u8,
            price in 1..10_000_000_000u64,
        ) {
            let micros: u128 = Usd::from_token_amount(U256::from(atomic), decimals, Usd::from_micros(price)).0.to();
            let exact = u128::from(atomic) * u128::from(price);
            let unit = 10u128.pow(decimals.into());
            prop_assert!(micros * unit >= exact && micros * unit - exact < unit);
        }

        #[test]
        fn splitting_a_payment_never_lowers_its_value(first: u128, second: u128, decimals in 0..=36u8) {
            let to_usd = |atomic_amount| Usd::from_token_amount(atomic_amount, decimals, Usd::ONE);
            let [first, second] = [first, second].map(U256::from);
            prop_assert!(to_usd(first) + to_usd(second) >= to_usd(first + second));
        }
    }
}
