//! Loads the rules for a scan: the built-in rules, the user's rule files and the prose rules.

use std::{collections::HashSet, path::Path};

use rayon::prelude::*;
use regex::bytes::{RegexSet, RegexSetBuilder};
use sentinel_config::read_toml;
use sentinel_core::{
    detect::{DetectionRule, DetectionRuleFile, LazyRegex, RuleAllowlist, RuleDetector, RuleScope},
    secrets,
};
use sentinel_util::text::{find_closest_match, quote_untrusted};
use serde::Deserialize;

use super::{RuleCategory, RuleSeverity, ScanError, ScanOptions, prose};

pub(crate) const TEST_FILE_KIND: &str = "test";
/// The maximum length of a chain of rule files that extend each other.
const MAX_EXTEND_DEPTH: usize = 4;

/// The compiled rules of one scan.
pub(crate) struct ScanRules {
    pub(crate) detector: RuleDetector,
    pub(crate) allowlists: Vec<RuleAllowlist>,
    kinds: Vec<FileKindPattern>,
    /// The path patterns of `kinds` as one set, so that each path is matched in a single pass.
    kind_paths: RegexSet,
}

#[derive(Deserialize)]
struct BuiltInScanConfig {
    kinds: Vec<FileKindPattern>,
    rules: Vec<DetectionRule>,
}

/// A kind of file, such as `test` or `script`, and the regular expression that matches its paths.
#[derive(Deserialize)]
struct FileKindPattern {
    name: String,
    path: String,
}

/// The kinds that a file belongs to, in order of precedence for its severity.
pub(crate) struct MatchedFileKinds<'a>(Vec<&'a str>);

impl ScanRules {
    pub(crate) fn load(options: &ScanOptions) -> Result<Self, ScanError> {
        let BuiltInScanConfig { kinds, rules } =
            toml::from_str(include_str!("../../../../config/scan.toml")).expect("config/scan.toml is valid");
        let mut merged = secrets::load_secret_rules();
        merged.rules.retain(|rule| rule.severity.is_some());
        merged.rules.extend(rules);
        if options.check_prose {
            merged.rules.extend(prose::load_prose_rules(options.prose_list_path.as_deref())?);
        }
        for path in &options.rule_files {
            merge_rule_file(&mut merged, path, &kinds, 0)?;
        }

        let kind_paths = RegexSetBuilder::new(kinds.iter().map(|kind| &kind.path)).unicode(false).build();
        let kind_paths = kind_paths.expect("the built-in path patterns are valid");
        Ok(Self { detector: RuleDetector::new(merged.rules), allowlists: merged.allowlists, kinds, kind_paths })
    }

    pub(crate) fn classify_file(&self, path: &[u8], text: &[u8]) -> MatchedFileKinds<'_> {
        let is_script = text.starts_with(b"#!") && !text.starts_with(b"#![");
        let path_matches = self.kind_paths.matches(path);
        let names = self.kinds.iter().map(|kind| &*kind.name).enumerate();
        let kinds = names.filter(|(index, name)| path_matches.matched(*index) || (is_script && *name == "script"));
        MatchedFileKinds(kinds.map(|(_, name)| name).collect())
    }
}

impl MatchedFileKinds<'_> {
    /// Returns the severity of `rule` in this file, or `None` if the rule does not apply. Being a test file changes
    /// the severity, but does not by itself make a rule for other kinds apply.
    pub(crate) fn get_severity(&self, rule: &DetectionRule) -> Option<RuleSeverity> {
        let mut matching_kinds = self.0.iter().filter(|kind| rule.severity_by_file_kind.contains_key(**kind));
        let applies = rule.severity.is_some()
            || rule.severity_by_file_kind.len() == 1
            || matching_kinds.clone().any(|kind| *kind != TEST_FILE_KIND);
        if !applies {
            return None;
        }
        matching_kinds.next().map(|kind| rule.severity_by_file_kind[*kind]).or(rule.severity)
    }

    /// Returns whether an agent or a shell would follow the file's instructions.
    pub(crate) fn is_script_or_agent_config(&self) -> bool {
        self.0.iter().any(|kind| ["agent", "mcp", "script"].contains(kind))
    }
}

/// Merges the rule file at `path`, and the file that it extends, into `merged`. `depth` is the number of files that
/// extend this one.
fn merge_rule_file(
    merged: &mut DetectionRuleFile,
    path: &Path,
    kinds: &[FileKindPattern],
    depth: usize,
) -> Result<(), ScanError> {
    let build_invalid_error = |reason| ScanError::Invalid { path: path.to_owned(), reason };
    let mut file: DetectionRuleFile = read_toml(path)?;
    if let Some(extended) = &file.extend.path {
        if depth == MAX_EXTEND_DEPTH {
            return Err(build_invalid_error(format!("more than {MAX_EXTEND_DEPTH} files extend one another")));
        }
        merge_rule_file(merged, &path.with_file_name("").join(extended), kinds, depth + 1)?;
    }
    file.allowlists.extend(file.allowlist.take());
    if let Some(reason) = find_rule_file_error(&file, kinds) {
        return Err(build_invalid_error(reason));
    }

    merged.allowlists.extend(file.allowlists);
    for mut rule in file.rules {
        let existing_index = merged.rules.iter().position(|existing| existing.id == rule.id);
        if rule.is_content_rule() || rule.path.is_some() {
            // A rule with a pattern replaces the existing rule with its ID.
            apply_rule_defaults(&mut rule);
            if let Some(index) = existing_index {
                merged.rules.remove(index);
            }
            merged.rules.push(rule);
        } else if let Some(index) = existing_index {
            // A rule without a pattern amends the existing rule.
            let existing = &mut merged.rules[index];
            existing.allowlists.extend(rule.allowlist.into_iter().chain(rule.allowlists));
            existing.severity = rule.severity.or(existing.severity);
            existing.severity_by_file_kind.extend(rule.severity_by_file_kind);
        } else if rule.allowlist.is_none() && rule.allowlists.is_empty() {
            // An unknown rule with an allowlist is not an error, because it may amend a built-in rule of gitleaks.
            return Err(build_invalid_error(format!(
                "rule {} has neither a regex nor a path",
                quote_untrusted(&rule.id)
            )));
        }
    }
    merged.rules.retain(|rule| !file.extend.disabled_rules.contains(&rule.id));
    Ok(())
}

/// Fills in the scope, severity and category of a user's `rule`.
fn apply_rule_defaults(rule: &mut DetectionRule) {
    // As in gitleaks, a keyword may appear anywhere in the file.
    if rule.scope == RuleScope::Line {
        rule.scope = RuleScope::File;
    }
    if rule.severity.is_none() && rule.severity_by_file_kind.is_empty() {
        rule.severity = Some(RuleSeverity::High);
    }
    if !rule.is_content_rule() {
        rule.category = RuleCategory::File;
    }
}

/// Describes the first invalid allowlist or rule in `file`.
fn find_rule_file_error(file: &DetectionRuleFile, kinds: &[FileKindPattern]) -> Option<String> {
    if let Some(error) = file.allowlists.iter().flat_map(RuleAllowlist::patterns).find_map(find_pattern_error) {
        return Some(format!("an allowlist: {error}"));
    }
    let mut ids = HashSet::new();
    if let Some(duplicate) = file.rules.iter().find(|rule| !ids.insert(&rule.id)) {
        return Some(format!("two rules have the id {}", quote_untrusted(&duplicate.id)));
    }
    file.rules.par_iter().find_map_first(|rule| {
        let error = find_rule_error(rule, kinds)?;
        Some(format!("rule {}: {error}", quote_untrusted(&rule.id)))
    })
}

fn find_rule_error(rule: &DetectionRule, kinds: &[FileKindPattern]) -> Option<String> {
    let iter_kind_names = || kinds.iter().map(|kind| &*kind.name);
    let group_count =
        rule.regex.as_ref().and_then(|pattern| pattern.compiled().ok()).map(|regex| regex.captures_len() - 1);
    if rule.id.trim().is_empty() {
        Some("it needs an id".into())
    } else if let Some(unknown) =
        rule.severity_by_file_kind.keys().find(|name| !iter_kind_names().any(|known| known == *name))
    {
        let hint = find_closest_match(unknown, iter_kind_names())
            .map(|name| format!("; did you mean {name}?"))
            .unwrap_or_default();
        Some(format!("{} is not a known file kind{hint}", quote_untrusted(unknown)))
    } else if group_count.is_some_and(|group_count| group_count < rule.secret_group) {
        Some(format!("its regex has no group {}", rule.secret_group))
    } else {
        rule.patterns().find_map(find_pattern_error)
    }
}

/// Describes why `pattern` does not compile. Only the error's last line is used, because the others repeat the
/// pattern.
fn find_pattern_error(pattern: &LazyRegex) -> Option<String> {
    let error = pattern.compiled().err()?.to_string();
    Some(format!("a pattern is not valid: {}", error.lines().last()?.trim_start_matches("error: ")))
}
