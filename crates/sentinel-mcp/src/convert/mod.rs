//! Converts mythos-sentinel's `mythos.policy.json` into a commented sentinel policy, and reports what it could not
//! convert.
//!
//! Each key is removed from the JSON as it is converted, so the keys that remain at the end are the unsupported ones.

mod sections;
#[cfg(test)]
mod tests;

use std::path::Path;

use sentinel_config::{DEFAULT_POLICY, parse_json};
use sentinel_core::policy::Policy;
use sentinel_util::text::quote_untrusted;
use serde::Serialize;
use serde_json::Value;
use toml_edit::DocumentMut;

use crate::config::McpConfigError;

/// A list longer than this is written with one item per line.
const MAX_INLINE_LIST_CHARS: usize = 60;

/// The reason why a mythos-sentinel policy cannot be converted.
#[derive(Debug, thiserror::Error)]
pub enum ConversionError {
    /// The text is not valid JSON. The message locates the problem.
    #[error("{0}")]
    Syntax(String),
    /// The JSON has none of the expected top-level keys.
    #[error("it is not a mythos policy, which has keys such as {}", sections::TOP_LEVEL_KEYS.join(", "))]
    NotMythosPolicy,
    /// A setting has an invalid value.
    #[error("{key}: {reason}")]
    InvalidValue {
        /// The dotted path of the setting in the JSON.
        key: String,
        /// What is wrong with the value.
        reason: String,
    },
    /// The list of MCP servers is invalid.
    #[error("mcpProxy: {0}")]
    InvalidServers(McpConfigError),
}

impl ConversionError {
    fn invalid_value(key: &str, reason: &str) -> Self {
        Self::InvalidValue { key: key.into(), reason: reason.into() }
    }
}

/// The result of a conversion.
pub struct ConvertedPolicy {
    /// The sentinel policy, as TOML.
    pub policy: String,
    /// The settings that were not converted.
    pub dropped_settings: Vec<ConversionNote>,
    /// The settings that were converted but behave differently in sentinel.
    pub changed_settings: Vec<ConversionNote>,
}

/// A remark about one setting.
#[derive(Debug, Serialize)]
pub struct ConversionNote {
    /// The dotted path of the setting in the JSON.
    pub key: String,
    /// Why it was dropped, or how its meaning changed.
    pub reason: String,
}

/// Moves settings from the JSON `source` into the TOML `document`.
struct PolicyConverter {
    source: Value,
    document: DocumentMut,
    dropped_settings: Vec<ConversionNote>,
    changed_settings: Vec<ConversionNote>,
}

/// Converts the policy `json`, whose relative paths start at `directory`. An invalid value is an error, because the
/// default that would replace it may be less strict.
pub fn convert_policy(json: &str, directory: &Path) -> Result<ConvertedPolicy, ConversionError> {
    let source: Value = parse_json(json).map_err(|error| ConversionError::Syntax(error.to_string()))?;
    if !sections::TOP_LEVEL_KEYS.iter().any(|key| source.get(key).is_some()) {
        return Err(ConversionError::NotMythosPolicy);
    }

    let document = DEFAULT_POLICY.parse().expect("the default policy is valid TOML");
    let mut converter =
        PolicyConverter { source, document, dropped_settings: Vec::new(), changed_settings: Vec::new() };
    converter.convert_sections(directory)?;

    let PolicyConverter { source, document, mut dropped_settings, changed_settings } = converter;
    collect_unconverted_keys(&source, "", &mut dropped_settings);
    Ok(ConvertedPolicy { policy: document.to_string(), dropped_settings, changed_settings })
}

impl PolicyConverter {
    /// Removes and returns the value at the dotted path `key`. A null counts as absent.
    fn take_value(&mut self, key: &str) -> Option<Value> {
        let (tables, last) = key.rsplit_once('.').unwrap_or(("", key));
        let table = tables.split_terminator('.').try_fold(&mut self.source, |table, name| table.get_mut(name))?;
        table.as_object_mut()?.shift_remove(last).filter(|value| !value.is_null())
    }

    /// Moves the scalar at `source_key` to `target_key`, if it is present.
    fn convert_scalar(&mut self, source_key: &str, target_key: &str) -> Result<(), ConversionError> {
        let value = match self.take_value(source_key) {
            None => return Ok(()),
            Some(Value::Bool(flag)) => flag.into(),
            Some(Value::String(text)) => text.into(),
            Some(Value::Number(number)) => match number.as_i64() {
                Some(integer) => integer.into(),
                None => number.as_f64().unwrap_or(f64::NAN).into(),
            },
            Some(_) => return Err(ConversionError::invalid_value(source_key, "expected one value")),
        };
        validate_value(target_key, &value)
            .map_err(|error| ConversionError::invalid_value(source_key, error.message()))?;
        self.set_value(target_key, value);
        Ok(())
    }

    /// Takes the list at `source_key` and returns its items, rewritten by `adapt`. Items that are invalid under
    /// `target_key` are dropped with a note.
    fn convert_list(
        &mut self,
        source_key: &str,
        target_key: &str,
        adapt: fn(&str) -> String,
    ) -> Result<Option<Vec<String>>, ConversionError> {
        let Some(list) = self.take_value(source_key) else { return Ok(None) };
        let items: Vec<String> = serde_json::from_value(list)
            .map_err(|_| ConversionError::invalid_value(source_key, "expected a list of strings"))?;
        let mut valid_items = Vec::new();
        for item in items.iter().map(|item| adapt(item)) {
            match validate_value(target_key, &toml_edit::Value::from_iter([&item])) {
                Ok(()) => valid_items.push(item),
                Err(error) => self.dropped_settings.push(build_note(source_key, error.message())),
            }
        }
        Ok(Some(valid_items))
    }

    fn set_list(&mut self, key: &str, items: &[String]) {
        let mut list = toml_edit::Array::from_iter(items);
        if items.iter().map(String::len).sum::<usize>() > MAX_INLINE_LIST_CHARS {
            for item in list.iter_mut() {
                item.decor_mut().set_prefix("\n  ");
            }
            list.set_trailing("\n");
            list.set_trailing_comma(true);
        }
        self.set_value(key, list.into());
    }

    /// Sets `key` to `value`, preserving the comment next to it.
    fn set_value(&mut self, key: &str, mut value: toml_edit::Value) {
        let slot = key.split('.').fold(self.document.as_item_mut(), |table, name| &mut table[name]);
        if let Some(old_value) = slot.as_value() {
            *value.decor_mut() = old_value.decor().clone();
        }
        *slot = value.into();
    }
}

/// Checks that a policy with `key` set to `value` can be loaded.
fn validate_value(key: &str, value: &toml_edit::Value) -> Result<(), toml::de::Error> {
    toml::from_str::<Policy>(&format!("{key} = {value}"))?;
    Ok(())
}

fn build_note(key: &str, reason: impl Into<String>) -> ConversionNote {
    ConversionNote { key: key.into(), reason: reason.into() }
}

/// Adds to `notes` each setting that remains in `value`, which is at the dotted path `key`.
fn collect_unconverted_keys(value: &Value, key: &str, notes: &mut Vec<ConversionNote>) {
    match value {
        Value::Object(table) => {
            for (name, value) in table {
                collect_unconverted_keys(value, format!("{key}.{name}").trim_start_matches('.'), notes);
            }
        }
        Value::Null => {}
        _ if sections::is_redundant_setting(key, value) => {}
        _ => {
            let format_unknown_key = || format!("{} is not a known setting", quote_untrusted(key));
            notes.push(build_note(
                key,
                sections::get_unsupported_reason(key).map_or_else(format_unknown_key, String::from),
            ));
        }
    }
}
