//! The paths that an agent may and may not change.

use std::{
    collections::BTreeMap,
    fmt,
    path::{Component, Path},
};

use sentinel_project::{verify::mask_secrets, workspace::ManifestChange};
use sentinel_util::{
    path_glob::{PathGlob, PathGlobOptions},
    text::{escape_unprintable, quote_untrusted},
};
use serde::{Deserialize, Serialize};

const MAX_PATTERNS: usize = 200;
const MAX_PATTERN_BYTES: usize = 1000;

const MAX_FORMATTED_VIOLATIONS: usize = 5;

/// The reason why a list of allowed or frozen paths is invalid.
#[derive(Debug, thiserror::Error)]
pub enum ScopeError {
    /// The lists together exceed the limit.
    #[error("at most {MAX_PATTERNS} paths can be allowed or frozen")]
    TooManyPatterns,
    /// A path contains a secret. Holds the masked path.
    #[error("the path {} holds a secret, which would be stored", quote_untrusted(.0))]
    ContainsSecret(String),
    /// A list has only blank entries.
    #[error("a list of paths is empty")]
    BlankList,
    /// This path exceeds the length limit.
    #[error("{} is longer than {MAX_PATTERN_BYTES} bytes", quote_untrusted(.0))]
    TooLong(String),
    /// This path leaves the project.
    #[error("{} is outside the project; name paths from its root", quote_untrusted(.0))]
    OutsideProject(String),
}

/// The allowed and frozen paths of an outcome or a fanout.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EditScope {
    /// The only paths that may change. An empty list allows every path.
    pub(crate) allowed_paths: Vec<ScopePattern>,
    /// The paths that must not change, even if `allowed_paths` matches them.
    pub(crate) frozen_paths: Vec<ScopePattern>,
}

/// A file, a directory with all its contents, or a glob, relative to the project root.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct ScopePattern {
    text: String,
    glob: Option<PathGlob>,
}

/// The rule that forbids a change to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ScopeRestriction {
    /// The path is frozen.
    Frozen,
    /// The path is not among the allowed paths.
    NotAllowed,
    /// The path is a git hook or setting, which can run code outside the sandbox, and is not explicitly allowed.
    GitSettings,
    /// The path configures how frozen tests run, and is not explicitly allowed.
    TestSettings,
}

/// A change to a restricted path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScopeViolation {
    /// The path, relative to the project root.
    pub path: String,
    /// How it changed.
    pub change: ManifestChange,
    /// The rule that forbids the change.
    pub rule: ScopeRestriction,
}

impl EditScope {
    /// Parses the `allowed` and `frozen` patterns of the project at `root`.
    pub fn parse(root: &Path, allowed: &[String], frozen: &[String]) -> Result<Self, ScopeError> {
        if allowed.len() + frozen.len() > MAX_PATTERNS {
            return Err(ScopeError::TooManyPatterns);
        }
        Ok(Self { allowed_paths: parse_patterns(root, allowed)?, frozen_paths: parse_patterns(root, frozen)? })
    }

    pub(crate) fn is_unrestricted(&self) -> bool {
        self.allowed_paths.is_empty() && self.frozen_paths.is_empty()
    }

    /// Returns the rule that forbids changing `path`, if any.
    pub(crate) fn find_restriction(&self, path: &str) -> Option<ScopeRestriction> {
        let mut allowing_patterns = self.allowed_paths.iter().filter(|pattern| pattern.matches_path(path));
        if self.frozen_paths.iter().any(|pattern| pattern.matches_path(path)) {
            Some(ScopeRestriction::Frozen)
        } else if is_git_metadata_path(path) {
            // `git gc` rewrites `info/refs`, which is only a list of branches.
            let is_exempt = self.is_unrestricted() || path.ends_with(".git/info/refs");
            (!is_exempt && !allowing_patterns.any(|pattern| is_git_metadata_path(&pattern.text)))
                .then_some(ScopeRestriction::GitSettings)
        } else {
            (!self.allowed_paths.is_empty() && allowing_patterns.next().is_none())
                .then_some(ScopeRestriction::NotAllowed)
        }
    }

    pub(crate) fn find_violations(&self, changes: BTreeMap<String, ManifestChange>) -> Vec<ScopeViolation> {
        let to_violation = |(path, change): (String, ManifestChange)| {
            Some(ScopeViolation { rule: self.find_restriction(&path)?, path, change })
        };
        changes.into_iter().filter_map(to_violation).collect()
    }

    /// Returns one line of text for each non-empty list.
    pub fn format_lines(&self) -> Vec<String> {
        let lists = [("Only these may change", &self.allowed_paths), ("These may not change", &self.frozen_paths)];
        let format_line = |(label, list): (&str, &Vec<ScopePattern>)| {
            format!("{label}: {}", list.iter().map(ScopePattern::as_str).collect::<Vec<_>>().join(", "))
        };
        lists.into_iter().filter(|(_, list)| !list.is_empty()).map(format_line).collect()
    }
}

fn parse_patterns(root: &Path, texts: &[String]) -> Result<Vec<ScopePattern>, ScopeError> {
    let mut patterns = Vec::new();
    for text in texts.iter().map(|text| text.trim()).filter(|text| !text.is_empty()) {
        let masked = mask_secrets(text);
        if masked != text {
            return Err(ScopeError::ContainsSecret(masked));
        }
        let path = normalize_relative_path(root, text)?;
        patterns.push(ScopePattern::from(path.clone()));

        // A write through a symbolic link appears as a change to its target, so cover the target too.
        let target = root.join(&path).canonicalize().ok();
        let target = target.and_then(|target| normalize_relative_path(root, target.to_str()?).ok());
        if let Some(target) = target
            && target != path
        {
            patterns.push(ScopePattern::from(target));
        }
    }

    if patterns.is_empty() && !texts.is_empty() {
        return Err(ScopeError::BlankList);
    }
    Ok(patterns)
}

pub(crate) fn is_git_metadata_path(path: &str) -> bool {
    path.split('/').any(|part| part == ".git")
}

/// Returns `text` relative to `root`, without `.` or `..` components or a trailing slash.
fn normalize_relative_path(root: &Path, text: &str) -> Result<String, ScopeError> {
    if text.len() > MAX_PATTERN_BYTES {
        return Err(ScopeError::TooLong(text.into()));
    }
    let mut parts = Vec::new();
    for part in Path::new(text).strip_prefix(root).unwrap_or(Path::new(text)).components() {
        match part {
            Component::CurDir => {}
            Component::Normal(name) => parts.push(name.to_string_lossy()),
            Component::ParentDir if parts.pop().is_some() => {}
            _ => return Err(ScopeError::OutsideProject(text.into())),
        }
    }
    Ok(if parts.is_empty() { ".".into() } else { parts.join("/") })
}

impl ScopePattern {
    /// Returns whether the pattern matches `path` or an ancestor. It is also compared literally, because a directory
    /// may be named `[id]`.
    pub(crate) fn matches_path(&self, path: &str) -> bool {
        let is_match =
            |path: &Path| path == Path::new(&self.text) || self.glob.as_ref().is_some_and(|glob| glob.is_match(path));
        self.text == "." || Path::new(path).ancestors().filter(|path| !path.is_empty()).any(is_match)
    }

    /// Returns the normalized text of the pattern.
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl From<String> for ScopePattern {
    fn from(text: String) -> Self {
        // As in `.gitignore`, a pattern without a slash matches at any depth.
        let options = PathGlobOptions { is_anchored: text.contains('/'), ignores_case: false };
        let glob = if text.contains(['*', '?', '[']) { PathGlob::compile(&text, options).ok() } else { None };
        Self { glob, text }
    }
}

impl From<ScopePattern> for String {
    fn from(pattern: ScopePattern) -> Self {
        pattern.text
    }
}

impl fmt::Display for ScopeViolation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let rule = match self.rule {
            ScopeRestriction::Frozen => "is frozen",
            ScopeRestriction::NotAllowed => "is outside the allowed paths",
            ScopeRestriction::GitSettings => "controls git",
            ScopeRestriction::TestSettings => "controls the frozen tests",
        };
        let change = format!("{:?}", self.change).to_lowercase();
        write!(formatter, "{} {rule} and was {change}", escape_unprintable(&self.path))
    }
}

/// Joins the first few `violations` into one phrase.
pub(crate) fn format_violations(violations: &[ScopeViolation]) -> String {
    let mut phrases: Vec<_> = violations.iter().take(MAX_FORMATTED_VIOLATIONS).map(ToString::to_string).collect();
    if violations.len() > MAX_FORMATTED_VIOLATIONS {
        phrases.push("and more".into());
    }
    phrases.join("; ")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    fn parse_scope(allowed: &str, frozen: &str) -> Result<EditScope, ScopeError> {
        let split_list = |text: &str| text.split_terminator(',').map(String::from).collect::<Vec<_>>();
        EditScope::parse(Path::new("/no/such/root"), &split_list(allowed), &split_list(frozen))
    }

    #[test]
    fn normalizes_every_spelling_of_directory() {
        for text in ["tests", "./tests", "tests/", " tests/** ", "tests/*", ".//tests/.", "/no/such/root/tests"] {
            let scope = parse_scope("", text).unwrap();
            let is_restricted = ["tests/a", "tests/unit/.b", "tests2/a", "src/tests/a"]
                .map(|path| scope.find_restriction(path).is_some());
            assert_eq!(is_restricted, [true, true, false, false], "{text}");
        }
    }

    #[test]
    fn applies_strictest_restriction() {
        for (allowed, frozen, path, rule) in [
            ("src", "", "src/a.rs", None),
            ("src", "", "src.rs", Some(ScopeRestriction::NotAllowed)),
            ("src", "src/lock.rs", "src/lock.rs", Some(ScopeRestriction::Frozen)),
            ("*.md", "", "docs/a.md", None),
            ("docs/*.md", "", "docs/old/a.md", Some(ScopeRestriction::NotAllowed)),
            ("", "app/[id]", "app/[id]/page.ts", Some(ScopeRestriction::Frozen)),
            (".", "", ".git/hooks/pre-commit", Some(ScopeRestriction::GitSettings)),
            ("", "tests", "lib/.git/config", Some(ScopeRestriction::GitSettings)),
            ("src", "", ".git/info/refs", None),
            (".git/hooks", "", ".git/hooks/pre-commit", None),
            ("", "", ".git/config", None),
        ] {
            assert_eq!(parse_scope(allowed, frozen).unwrap().find_restriction(path), rule, "{path}");
        }
    }

    #[test]
    fn rejects_blank_lists_and_paths_outside_project() {
        for text in ["../tests", "/etc", "a/../..", " ,"] {
            assert!(parse_scope(text, "").is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(256))]

        #[test]
        fn accepted_pattern_matches_its_descendants(text in r"[a-b./*?\[\]{}\\ é]{0,12}") {
            if let Ok(Some(pattern)) = parse_scope("", &text).map(|scope| scope.frozen_paths.first().cloned()) {
                let descendant = format!("{}/x", pattern.as_str());
                prop_assert!(pattern.matches_path(&descendant));
            }
        }
    }
}
