//! Fuzzes the parsers of amounts, hosts and endpoints. Formatting a parsed value and parsing it again preserves it.

#![no_main]

use std::{fmt::Debug, str::FromStr};

use sentinel_core::{
    host::{Host, HostPort},
    money::{Usd, parse_atomic_amount},
};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(amount) = parse_atomic_amount(text) {
        assert_eq!(amount.to_string(), text, "an atomic amount must have only one accepted representation");
    }
    assert_round_trips::<Usd>(text);
    assert_round_trips::<Host>(text);
    assert_round_trips::<HostPort>(text);
});

/// If `text` parses as a `T`, asserts that the formatted value parses to an equal value.
fn assert_round_trips<T: FromStr + ToString + PartialEq + Debug>(text: &str) {
    if let Ok(value) = text.parse::<T>() {
        assert_eq!(value.to_string().parse().ok(), Some(value), "{text:?}");
    }
}
