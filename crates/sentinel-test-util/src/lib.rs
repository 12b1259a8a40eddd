//! Helpers that the tests of several crates share.

pub mod database;

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::Value;

/// The seed of every property test unless `PROPTEST_RNG_SEED` is set.
const DEFAULT_SEED: u64 = 402;

/// Returns a configuration that generates the same `cases` test cases on every run. `PROPTEST_RNG_SEED` overrides the
/// seed.
pub fn build_proptest_config(cases: u32) -> Config {
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(DEFAULT_SEED), ..config },
        RngSeed::Fixed(_) => config,
    }
}

/// Generates JSON values whose keys and strings are rich in escapes and structural characters.
pub fn any_json_value() -> impl Strategy<Value = Value> {
    const TEXT_PATTERN: &str = r#"[a-c"\\{}\[\]:,é\n ]{0,12}"#;
    let scalars = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i32>().prop_map(Value::from),
        TEXT_PATTERN.prop_map(Value::from),
    ];
    scalars.prop_recursive(4, 32, 4, |values| {
        prop_oneof![
            prop::collection::vec(values.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((TEXT_PATTERN, values), 0..4).prop_map(Value::from_iter),
        ]
    })
}
