//! Policy overrides from the environment. For example, `SENTINEL__PAYMENTS__MAX_DAILY` sets `payments.max_daily`.
//!
//! Overrides are applied each time the file is read, so editing the file cannot undo them.

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, ffi::OsString, fmt};

use sentinel_core::policy::Policy;
use serde::{Deserialize, de::DeserializeOwned};
use toml::{Table, Value};

use crate::{
    ConfigError, DEFAULT_POLICY,
    parse::{TomlDocument, rewrite_serde_message},
};

const VARIABLE_PREFIX: &str = "SENTINEL_";
const OVERRIDE_PREFIX: &str = "SENTINEL__";
const KEY_SEPARATOR: &str = "__";
const MAX_KEY_DEPTH: usize = 8;
/// The suffixes of the alternative keys for a secret. Overriding one removes the others from the file.
const SECRET_KEY_SUFFIXES: [&str; 3] = ["_env", "_file", ""];

/// The `SENTINEL_` environment variables, by name. Their values may be secrets, so `Debug` prints only names.
#[derive(Clone, Default)]
pub struct PolicyOverrides(BTreeMap<String, OsString>);

/// The reason that the value of an override cannot be used.
#[derive(Debug, PartialEq, thiserror::Error)]
enum OverrideError {
    #[error("the value is not UTF-8")]
    NotUtf8,
    #[error("expected a name like {OVERRIDE_PREFIX}PAYMENTS{KEY_SEPARATOR}MAX_DAILY")]
    InvalidName,
    #[error("it is empty; unset it, or write [] for an empty list")]
    Empty,
    #[error("{}", rewrite_serde_message(.0.message()))]
    InvalidValue(toml::de::Error),
}

impl PolicyOverrides {
    /// Collects the `variables` whose names start with `SENTINEL_`.
    pub fn from_variables(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let variables = variables.into_iter().map(|(name, value)| (name.to_string_lossy().into_owned(), value));
        Self(variables.filter(|(name, _)| name.starts_with(VARIABLE_PREFIX)).collect())
    }

    /// Returns the names of the variables that override a policy key.
    pub fn variable_names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str).filter(|name| name.starts_with(OVERRIDE_PREFIX))
    }

    /// Returns the overrides of keys in the top-level `table`.
    pub(super) fn filter_by_table(&self, table: &str) -> Self {
        let names = self.variable_names().filter(|name| parse_key_path(name)[0] == table);
        Self(names.map(|name| (name.to_owned(), self.0[name].clone())).collect())
    }

    /// Deserializes `document` with the overrides applied. `T` is the policy or a subset of its tables.
    pub(super) fn apply_to<T: DeserializeOwned>(&self, document: TomlDocument) -> Result<T, ConfigError> {
        // Parse the file alone first, so that an error in it is reported with its line number.
        let file_value = document.parse()?;
        if self.variable_names().next().is_none() {
            return Ok(file_value);
        }

        let mut settings = Vec::new();
        for name in self.variable_names() {
            let value = parse_override_value(name, &self.0[name])
                .map_err(|error| ConfigError::InvalidVariable { name: name.to_owned(), message: error.to_string() })?;
            settings.push((parse_key_path(name), value));
        }

        // All removals precede all insertions, so that conflicting overrides of one secret are reported.
        let mut table = document.parse::<Table>()?;
        for (keys, _) in &settings {
            remove_alternative_secret_keys(&mut table, keys);
        }
        for (keys, value) in settings {
            insert_value(&mut table, &keys, value);
        }

        T::deserialize(table).map_err(|error| ConfigError::InvalidVariable {
            name: self.variable_names().collect::<Vec<_>>().join(", "),
            message: rewrite_serde_message(error.message()),
        })
    }

    /// Attributes `error` to the variable that overrides its key, instead of a line of the file.
    pub(super) fn attribute_error(&self, error: ConfigError) -> ConfigError {
        let ConfigError::Invalid { key, message, .. } = &error else { return error };
        let Some(name) = self.find_variable_for_key(key) else { return error };
        ConfigError::InvalidVariable { name: name.to_owned(), message: format!("{key}: {message}") }
    }

    /// Returns the variable that sets the dotted `key`, one of its ancestors, or one of its descendants.
    pub(super) fn find_variable_for_key(&self, key: &str) -> Option<&str> {
        let keys: Vec<_> = key.split('.').map(to_variable_segment).collect();
        self.variable_names().find(|name| {
            parse_key_path(name)
                .iter()
                .zip(&keys)
                .all(|(variable_key, expected_key)| to_variable_segment(variable_key) == *expected_key)
        })
    }

    /// Rejects a name such as `SENTINEL_PAYMENTS_MAX_DAILY`, which looks like a limit but has no effect.
    /// `referenced_variables` are exempt, because the policy reads secrets from them.
    pub(super) fn reject_misspelled_names(&self, referenced_variables: &[String]) -> Result<(), ConfigError> {
        let collapse_underscores =
            |name: &str| name.split('_').filter(|word| !word.is_empty()).collect::<Vec<_>>().join("_");
        let mut documented_names = None;
        for name in
            self.0.keys().filter(|name| !name.starts_with(OVERRIDE_PREFIX) && !referenced_variables.contains(name))
        {
            // Skip single-word names. `SENTINEL_HOME` should not cost a parse of the default policy, and
            // `SENTINEL_MODE` may belong to another program.
            let Some((_, rest)) = name.split_once('_') else { continue };
            if !rest.contains('_') {
                continue;
            }
            let documented_name = documented_names
                .get_or_insert_with(list_documented_variables)
                .iter()
                .find(|candidate| collapse_underscores(candidate) == collapse_underscores(name));
            let suggestion = documented_name
                .cloned()
                .or_else(|| rest.contains(KEY_SEPARATOR).then(|| format!("{OVERRIDE_PREFIX}{rest}")));
            if let Some(suggestion) = suggestion {
                let message = format!("this variable has no effect; did you mean {suggestion}?");
                return Err(ConfigError::InvalidVariable { name: name.clone(), message });
            }
        }
        Ok(())
    }
}

impl fmt::Debug for PolicyOverrides {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.variable_names()).finish()
    }
}

/// Parses the untyped `value` of the variable `name` as the first form that its key accepts: a string, a TOML value, or
/// a comma-separated list.
fn parse_override_value(name: &str, value: &OsString) -> Result<Value, OverrideError> {
    let keys = parse_key_path(name);
    let text = value.to_str().ok_or(OverrideError::NotUtf8)?.trim();
    if keys.len() > MAX_KEY_DEPTH || keys.contains(&String::new()) {
        return Err(OverrideError::InvalidName);
    }
    if text.is_empty() {
        return Err(OverrideError::Empty);
    }

    let mut candidates = vec![Value::from(text)];
    candidates.extend(text.parse::<Value>().ok());
    // A key that accepts a table is never given a list, because serde would assign its items to the fields in order.
    if !text.contains(['[', '{', '"', '\'']) && validate_value(&keys, Table::new().into()).is_err() {
        let items: Vec<_> = text.split(',').map(str::trim).filter(|item| !item.is_empty()).collect();
        candidates.push(items.into());
    }

    let mut errors = Vec::new();
    for candidate in candidates {
        match validate_value(&keys, candidate.clone()) {
            Ok(()) => return Ok(candidate),
            Err(error) => errors.push(error),
        }
    }
    // A type mismatch only rules out one form, so any other error is more informative.
    let error_index = errors.iter().position(|error| !error.message().starts_with("invalid type")).unwrap_or(0);
    Err(OverrideError::InvalidValue(errors.swap_remove(error_index)))
}

/// Checks that a policy containing only `value` at `keys` deserializes.
fn validate_value(keys: &[String], value: Value) -> Result<(), toml::de::Error> {
    let mut table = Table::new();
    insert_value(&mut table, keys, value);
    Policy::deserialize(table)?;
    Ok(())
}

fn insert_value(table: &mut Table, keys: &[String], value: Value) {
    let (parent, key) = get_or_create_parent_table(table, keys);
    parent.insert(key, value);
}

/// Removes the keys that differ from the one at `keys` only in one of the [`SECRET_KEY_SUFFIXES`].
fn remove_alternative_secret_keys(table: &mut Table, keys: &[String]) {
    let (parent, key) = get_or_create_parent_table(table, keys);
    let stem = SECRET_KEY_SUFFIXES.iter().find_map(|suffix| key.strip_suffix(suffix)).unwrap_or(&key);
    parent.retain(|sibling, _| {
        let has_same_stem = sibling.strip_prefix(stem).is_some_and(|suffix| SECRET_KEY_SUFFIXES.contains(&suffix));
        !has_same_stem || *sibling == key
    });
}

fn parse_key_path(name: &str) -> Vec<String> {
    name[OVERRIDE_PREFIX.len()..].split(KEY_SEPARATOR).map(str::to_lowercase).collect()
}

/// Converts a policy `key` to its spelling in a variable name.
fn to_variable_segment(key: &str) -> String {
    key.to_uppercase().replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

/// Returns the table that contains the last of `keys`, creating it if necessary, and that key as the file spells it.
fn get_or_create_parent_table<'t>(table: &'t mut Table, keys: &[String]) -> (&'t mut Table, String) {
    let (first, rest) = keys.split_first().expect("a key path is never empty");
    let existing_key = table
        .keys()
        .filter(|key| to_variable_segment(key) == to_variable_segment(first))
        .min_by_key(|key| *key != first);
    let key = existing_key.unwrap_or(first).clone();
    if rest.is_empty() {
        return (table, key);
    }
    let child = table.entry(key).or_insert_with(|| Table::new().into());
    if !child.is_table() {
        *child = Table::new().into();
    }
    get_or_create_parent_table(child.as_table_mut().expect("a non-table was replaced above"), rest)
}

/// Returns the variable name of each key in the commented default policy.
fn list_documented_variables() -> Vec<String> {
    fn list_nested_variables(name: &str, value: &Value) -> Vec<String> {
        let Value::Table(table) = value else { return vec![name.to_owned()] };
        table
            .iter()
            .flat_map(|(key, value)| {
                list_nested_variables(&format!("{name}{KEY_SEPARATOR}{}", to_variable_segment(key)), value)
            })
            .collect()
    }
    list_nested_variables(
        "SENTINEL",
        &uncomment_policy_examples().parse::<Table>().expect("the examples are valid TOML").into(),
    )
}

/// Returns the default policy with its commented-out examples enabled.
pub(super) fn uncomment_policy_examples() -> String {
    let lines = DEFAULT_POLICY.lines().skip_while(|line| !line.starts_with("mode"));
    lines.map(|line| line.trim_start_matches("# ")).collect::<Vec<_>>().join("\n")
}
