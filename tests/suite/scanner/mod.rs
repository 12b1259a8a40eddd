//! Tests of the scanner, work receipts and the GitHub Action.

mod action;
mod receipts;
mod rules;
mod scan;

use serde_json::Value;

/// Builds a fake GitHub token at run time, so that scanning this repository finds none.
fn format_github_token(fragment: &str) -> String {
    format!("ghp_{}", fragment.repeat(12))
}

/// Formats each of `items` as its `fields`, separated by spaces.
fn format_rows(items: &Value, fields: &[&str]) -> Vec<String> {
    let format_cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    let format_row = |item: &Value| fields.iter().map(|field| format_cell(&item[field])).collect::<Vec<_>>().join(" ");
    items.as_array().unwrap().iter().map(format_row).collect()
}
