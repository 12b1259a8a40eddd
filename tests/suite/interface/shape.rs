//! Reduces a JSON value to its shape: one line for each key path, with its type or its enum value.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;
use serde_json::{Value, json};

use super::read_list;

/// Path suffixes of the fields whose string values are part of the interface.
static ENUM_FIELDS: LazyLock<Vec<String>> = LazyLock::new(|| read_list("enum_fields.txt"));
/// Matches a field name or an enum value. Prose, absolute paths, addresses, dates and amounts do not match.
static IDENTIFIER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"^[A-Za-z_$][\w$./-]*$").unwrap());
static HEX_ID: LazyLock<Regex> = LazyLock::new(|| Regex::new("^[0-9a-f]{12,}$").unwrap());

/// Returns the shape of `value`, each line prefixed with `label`. The elements of an array share one path.
pub(crate) fn describe_shape(label: &str, value: &Value) -> BTreeSet<String> {
    let mut lines = BTreeSet::new();
    collect_lines(&format!("{label} | $"), value, &mut lines);
    lines
}

fn collect_lines(path: &str, value: &Value, lines: &mut BTreeSet<String>) {
    let description = match value {
        Value::Null => "null".to_owned(),
        Value::Bool(_) => "boolean".to_owned(),
        Value::Number(_) => "number".to_owned(),
        Value::String(text) if is_enum_field(path) && is_identifier(text) => value.to_string(),
        Value::String(_) => "string".to_owned(),
        Value::Array(elements) => {
            for element in elements {
                collect_lines(&format!("{path}[]"), element, lines);
            }
            "array".to_owned()
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                let key = if is_identifier(key) { key } else { "*" };
                collect_lines(&format!("{path}.{key}"), field, lines);
            }
            "object".to_owned()
        }
    };
    lines.insert(format!("{path}: {description}"));
}

fn is_enum_field(path: &str) -> bool {
    ENUM_FIELDS.iter().any(|suffix| path.ends_with(suffix))
}

fn is_identifier(text: &str) -> bool {
    IDENTIFIER.is_match(text) && !HEX_ID.is_match(text)
}

#[test]
fn shape_keeps_keys_types_and_enum_values_but_not_prose_or_ids() {
    let value =
        json!({ "rows": [{ "state": "settled", "message": "Paid" }, { "state": null }], "hosts": { "a.test:443": 1 } });
    let expected = [
        "x | $.hosts.*: number",
        "x | $.hosts: object",
        "x | $.rows: array",
        "x | $.rows[].message: string",
        "x | $.rows[].state: \"settled\"",
        "x | $.rows[].state: null",
        "x | $.rows[]: object",
        "x | $: object",
    ];
    assert_eq!(Vec::from_iter(describe_shape("x", &value)), expected);
}
