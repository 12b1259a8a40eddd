//! Compiles lists of canned phrases and decorative symbols into detection rules.

use std::path::Path;

use regex::escape;
use sentinel_config::read_toml;
use sentinel_core::detect::{DetectionRule, RuleScope};
use sentinel_util::text::quote_untrusted;
use serde::Deserialize;

use super::{RuleCategory, RuleSeverity, ScanError};

/// A prose list file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ProseList {
    phrases: Vec<String>,
    symbols: Vec<String>,
    /// Phrases and symbols that are exempt from the rules.
    allow: Vec<String>,
    /// Whether to omit the built-in list.
    replace: bool,
}

/// Builds the prose rules from the built-in list and the file at `list_path`.
pub(crate) fn load_prose_rules(list_path: Option<&Path>) -> Result<Vec<DetectionRule>, ScanError> {
    let mut list: ProseList = list_path.map(read_toml).transpose()?.unwrap_or_default();
    if !list.replace {
        let built_in: ProseList =
            toml::from_str(include_str!("../../../../config/prose.toml")).expect("config/prose.toml is valid");
        list.phrases.extend(built_in.phrases);
        list.symbols.extend(built_in.symbols);
    }

    let allowed_alternatives: String =
        list.allow.iter().filter_map(|text| build_phrase_pattern(text)).map(|pattern| pattern + "|").collect();
    let phrase_patterns: Vec<_> = list.phrases.iter().filter_map(|text| build_phrase_pattern(text)).collect();
    let symbol_patterns: Vec<_> = list.symbols.iter().filter_map(|text| build_symbol_pattern(text)).collect();

    let mut rules = Vec::new();
    for (id, description, patterns) in [
        ("canned-phrase", "A canned phrase", phrase_patterns),
        ("decorative-symbol", "A decorative symbol", symbol_patterns),
    ] {
        if patterns.is_empty() {
            continue;
        }
        let mut rule = DetectionRule::default();
        rule.id = id.into();
        rule.description = description.into();
        rule.category = RuleCategory::Prose;
        rule.scope = RuleScope::Prose;
        rule.severity_by_file_kind = ["agent", "document"].map(|kind| (kind.into(), RuleSeverity::Low)).into();
        // Code spans and allowed phrases match first, outside the capture group, so they are not reported.
        rule.secret_group = 1;
        let regex = rule.regex.insert(format!("(?i)`[^`]*`|{allowed_alternatives}({})", patterns.join("|")).into());
        if regex.compiled().is_err() {
            return Err(ScanError::Invalid {
                path: list_path.map(Path::to_owned).unwrap_or_default(),
                reason: format!(
                    "the list for {} is too long, or has a range whose start exceeds its end",
                    quote_untrusted(id)
                ),
            });
        }
        rules.push(rule);
    }
    Ok(rules)
}

/// Returns a pattern that matches `text` as whole words, with any whitespace and either kind of apostrophe.
fn build_phrase_pattern(text: &str) -> Option<String> {
    let get_word_boundary = |c: char| if c.is_ascii_alphanumeric() { r"(?-u:\b)" } else { "" };
    let first = text.trim().chars().next()?;
    let last = text.trim().chars().next_back()?;
    let words: Vec<_> = text.split_whitespace().map(|word| escape(word).replace(['\'', '’'], "['’]")).collect();
    Some(format!("{}(?u:{}){}", get_word_boundary(first), words.join(r"\s+"), get_word_boundary(last)))
}

/// Returns a pattern for a symbol, or for a range of symbols written as `a..z`.
fn build_symbol_pattern(text: &str) -> Option<String> {
    match text.trim().chars().collect::<Vec<_>>()[..] {
        [] => None,
        [first, '.', '.', last] => Some(format!(r"(?u:[\x{{{:X}}}-\x{{{:X}}}])", u32::from(first), u32::from(last))),
        _ => Some(escape(text.trim())),
    }
}
