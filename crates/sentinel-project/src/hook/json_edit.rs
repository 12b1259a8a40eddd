//! Inserts and removes members in JSON text, preserving every other byte.
//!
//! A container that is inserted has whitespace after its opening bracket, while a member inserted into an existing
//! empty container has none before it. Removal uses this to tell which containers to delete with the member, and needs
//! no record of the original text.

use std::{collections::BTreeMap, ops::Range};

use serde_json::{Value, json, value::RawValue};

use super::file_edit::detect_line_ending;

/// One step of a path into a JSON document.
#[derive(Clone, Copy)]
pub(crate) enum JsonPathSegment<'a> {
    Name(&'a str),
    Index(usize),
}

/// Appends `item` to the array at the path `names`, creating missing containers. Returns `None` unless `text` is JSON
/// of that shape.
pub(crate) fn append_array_item(text: &str, names: &[&str], item: Value) -> Option<String> {
    let keys: Vec<_> = names.iter().copied().map(JsonPathSegment::Name).collect();
    let (depth, container) =
        (0..=keys.len()).rev().find_map(|depth| Some((depth, find_value_span(text, &keys[..depth])?)))?;
    let member = match &names[depth..] {
        [] => format!("{item:#}"),
        [name, nested_names @ ..] => {
            let value = nested_names.iter().rev().fold(json!([item]), |inner, name| json!({ *name: inner }));
            format!("{}: {value:#}", json!(name))
        }
    };

    let body = &text[container.start + 1..container.end - 1];
    let leading_whitespace = &body[..body.len() - body.trim_start().len()];
    let indent = leading_whitespace.rsplit_once('\n').map_or("  ".repeat(depth), |(_, indent)| indent.to_owned());
    let member = member.replace('\n', &format!("{}{indent}", detect_line_ending(text)));
    let (before, after) = text.split_at(container.start + 1 + body.trim_end().len());
    Some(if body.trim().is_empty() {
        [before, &member, after].concat()
    } else {
        [before, ",", leading_whitespace, &member, after].concat()
    })
}

/// Replaces the value at `keys` with `value`. Returns `None` if there is no such value.
pub(crate) fn replace_value(text: &str, keys: &[JsonPathSegment], value: &Value) -> Option<String> {
    let span = find_value_span(text, keys)?;
    Some(format!("{}{value}{}", &text[..span.start], &text[span.end..]))
}

/// Removes the member at `keys`, and the containers that were inserted for it. Returns `None` if that removes the
/// whole document.
pub(crate) fn remove_member(text: &str, keys: &[JsonPathSegment]) -> Option<String> {
    let (key, parent_keys) = keys.split_last()?;
    let Some(member) = find_member_span(text, keys, *key) else { return Some(text.to_owned()) };
    let before = &text[..member.start];
    let after = &text[member.end..];
    match (before.trim_end().strip_suffix(','), after.trim_start().strip_prefix(',')) {
        (Some(before), _) => Some([before, after].concat()),
        (None, Some(after)) => Some([before, after.trim_start()].concat()),
        (None, None) if before.ends_with(char::is_whitespace) => remove_member(text, parent_keys),
        (None, None) => Some([before, after].concat()),
    }
}

/// Returns the byte range of the value at `keys`, including its name if `key` is an object member.
fn find_member_span(text: &str, keys: &[JsonPathSegment], key: JsonPathSegment) -> Option<Range<usize>> {
    let value = find_value_span(text, keys)?;
    let JsonPathSegment::Name(_) = key else { return Some(value) };
    // No member name that is ever removed contains a quote.
    Some(text[..value.start].rmatch_indices('"').nth(1)?.0..value.end)
}

/// Returns the byte range of the value at `keys`.
fn find_value_span(text: &str, keys: &[JsonPathSegment]) -> Option<Range<usize>> {
    let value = keys.iter().try_fold(text.trim(), |outer, key| {
        let inner = match key {
            JsonPathSegment::Name(name) => {
                serde_json::from_str::<BTreeMap<String, &RawValue>>(outer).ok()?.remove(*name)
            }
            JsonPathSegment::Index(index) => serde_json::from_str::<Vec<&RawValue>>(outer).ok()?.get(*index).copied(),
        };
        inner.map(RawValue::get)
    })?;
    let start = value.as_ptr().addr() - text.as_ptr().addr();
    Some(start..start + value.len())
}
