//! Detection rules in an extension of the gitleaks format, and the filters that suppress false positives.

use std::{cell::LazyCell, collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{DetectionMatch, LazyRegex, RuleScope};

/// The severity of a finding, in ascending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleSeverity {
    /// The finding is informational.
    Low,
    /// The finding should be reviewed.
    Medium,
    /// The finding is likely to be harmful.
    High,
    /// The finding requires immediate action.
    Critical,
}

impl fmt::Display for RuleSeverity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The kind of problem that a rule detects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RuleCategory {
    /// A credential or private key.
    #[default]
    Secret,
    /// A dangerous shell command.
    Command,
    /// A prompt injection.
    Prompt,
    /// An unsafe MCP configuration.
    Mcp,
    /// An unsafe CI workflow.
    Workflow,
    /// An unsafe package lifecycle script.
    Lifecycle,
    /// A file that is sensitive because of its path.
    File,
    /// A pattern in natural-language text.
    Prose,
}

/// The contents of a rule file.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DetectionRuleFile {
    /// The rules that the file defines.
    pub rules: Vec<DetectionRule>,
    /// A shared allowlist, in the older single-table form.
    pub allowlist: Option<RuleAllowlist>,
    /// The allowlists shared by all rules.
    pub allowlists: Vec<RuleAllowlist>,
    /// The `[extend]` table.
    pub extend: RuleFileExtension,
    title: IgnoredAny,
    description: IgnoredAny,
    #[serde(rename = "minVersion")]
    min_version: IgnoredAny,
}

/// The `[extend]` table of a gitleaks configuration.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct RuleFileExtension {
    /// The IDs of rules to disable.
    pub disabled_rules: Vec<String>,
    /// The path of a base configuration.
    pub path: Option<String>,
    /// Ignored, because the built-in rules always apply.
    use_default: IgnoredAny,
}

/// A rule that matches file paths or contents.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DetectionRule {
    /// The unique identifier.
    pub id: String,
    /// The text shown for a finding.
    pub description: String,
    /// The kind of problem detected.
    pub category: RuleCategory,
    /// The default severity. A rule with neither this nor `severity_by_file_kind` is used only for masking.
    pub severity: Option<RuleSeverity>,
    /// Severities by file kind, which override `severity`.
    #[serde(rename = "severity_in")]
    pub severity_by_file_kind: BTreeMap<String, RuleSeverity>,
    /// The pattern that a file's path must match.
    pub path: Option<LazyRegex>,
    /// Case-insensitive strings, one of which must occur before `regex` is run.
    pub keywords: Vec<String>,
    /// A substring that a line must contain. This prefilter avoids compiling and running the pattern.
    #[serde(rename = "needs")]
    required_substring: String,
    /// The minimum length of the longest word in a line, as a second prefilter.
    #[serde(rename = "needs_word_of")]
    min_word_length: u16,
    /// The pattern that the contents must match.
    pub regex: Option<LazyRegex>,
    /// The capture group that contains the secret. 0 selects the first non-empty group, or otherwise the whole match.
    #[serde(rename = "secretGroup")]
    pub secret_group: usize,
    /// The parts of the text in which `regex` runs.
    pub scope: RuleScope,
    /// Whether the rule detects BIP-39 phrases, which a regular expression cannot validate.
    pub seed_phrase: bool,
    /// Whether masking skips this rule, because a broader rule covers its matches.
    pub scan_only: bool,
    /// Whether matches have too much entropy to be brute-forced from a hash.
    pub unguessable: bool,
    /// The Shannon entropy, in bits per byte, that a capture must exceed. This field and the following filters suppress
    /// only scan findings. Masking ignores them.
    pub entropy: f64,
    /// A second pattern that the capture must match.
    #[serde(rename = "confirm")]
    pub confirmation_regex: Option<LazyRegex>,
    /// An allowlist, in the older single-table form.
    pub allowlist: Option<RuleAllowlist>,
    /// The allowlists of this rule.
    pub allowlists: Vec<RuleAllowlist>,
    tags: IgnoredAny,
}

/// Criteria under which a match is not reported.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct RuleAllowlist {
    /// The IDs of the rules to which a shared allowlist applies. An empty list means all rules.
    pub(crate) target_rules: Vec<String>,
    condition: AllowlistCondition,
    regex_target: AllowlistRegexTarget,
    regexes: Vec<LazyRegex>,
    paths: Vec<LazyRegex>,
    #[serde(alias = "stopWords")]
    stopwords: Vec<String>,
    /// Never matches, because a scan does not read commit history.
    commits: Vec<String>,
    description: IgnoredAny,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
enum AllowlistCondition {
    #[default]
    #[serde(alias = "or", alias = "||")]
    Or,
    #[serde(alias = "and", alias = "&&")]
    And,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
enum AllowlistRegexTarget {
    #[default]
    Secret,
    Match,
    Line,
}

impl DetectionRule {
    /// Returns whether the rule searches file contents, rather than matching only paths.
    pub fn is_content_rule(&self) -> bool {
        self.regex.is_some() || self.seed_phrase
    }

    /// Returns whether `line` has a word of `min_word_length` bytes and contains `required_substring`.
    pub(super) fn passes_prefilter(&self, line: &[u8]) -> bool {
        let is_word_separator = |byte: &u8| matches!(byte, 0..=b' ' | b'"' | b'\'' | b'(' | b')' | b',' | b':');
        // Each window is searched from its end, so most bytes are skipped.
        let mut start = 0;
        while let Some(window) = line.get(start..start + usize::from(self.min_word_length)) {
            let Some(separator_index) = window.iter().rposition(is_word_separator) else {
                return self.required_substring.is_empty()
                    || memchr::memmem::find(line, self.required_substring.as_bytes()).is_some();
            };
            start += separator_index + 1;
        }
        false
    }

    /// Returns every pattern of the rule and its allowlists.
    pub fn patterns(&self) -> impl Iterator<Item = &LazyRegex> {
        let rule_patterns = [&self.path, &self.regex, &self.confirmation_regex].into_iter().flatten();
        rule_patterns.chain(self.allowlist.iter().chain(&self.allowlists).flat_map(RuleAllowlist::patterns))
    }
}

impl DetectionMatch<'_> {
    /// Returns whether this match in `text`, from the file at `path`, passes the rule's filters and is in neither the
    /// rule's allowlists nor `shared_allowlists`.
    pub fn is_reportable(&self, path: &[u8], text: &[u8], shared_allowlists: &[RuleAllowlist]) -> bool {
        let rule = self.rule;
        let capture = &text[self.capture_range.clone()];
        let shared_allowlists = shared_allowlists
            .iter()
            .filter(|allowlist| allowlist.target_rules.is_empty() || allowlist.target_rules.contains(&rule.id));
        (rule.entropy <= 0.0 || compute_shannon_entropy(capture) > rule.entropy)
            && rule.confirmation_regex.as_ref().is_none_or(|pattern| pattern.is_match(capture))
            && !rule
                .allowlist
                .iter()
                .chain(&rule.allowlists)
                .chain(shared_allowlists)
                .any(|allowlist| allowlist.allows_match(self, path, text))
    }
}

impl RuleAllowlist {
    /// Returns the content and path patterns.
    pub fn patterns(&self) -> impl Iterator<Item = &LazyRegex> {
        self.regexes.iter().chain(&self.paths)
    }

    /// Returns whether this allowlist suppresses `detection`.
    fn allows_match(&self, detection: &DetectionMatch, path: &[u8], text: &[u8]) -> bool {
        let target = match self.regex_target {
            AllowlistRegexTarget::Secret => detection.capture_range.clone(),
            AllowlistRegexTarget::Match => detection.match_range.clone(),
            AllowlistRegexTarget::Line => super::find_enclosing_lines(text, detection.match_range.clone()),
        };
        let lowercase_capture =
            LazyCell::new(|| String::from_utf8_lossy(&text[detection.capture_range.clone()]).to_lowercase());
        // Each criterion is `None` if the allowlist does not configure it.
        let criteria = [
            match_any(&self.regexes, |pattern| pattern.is_match(&text[target.clone()])),
            match_any(&self.paths, |pattern| pattern.is_match(path)),
            match_any(&self.stopwords, |word| lowercase_capture.contains(&word.to_lowercase())),
            match_any(&self.commits, |_| false),
        ];
        criteria.contains(&Some(true)) && (self.condition == AllowlistCondition::Or || !criteria.contains(&Some(false)))
    }
}

/// Returns whether any of `entries` satisfies `is_match`, or `None` if there are no entries.
fn match_any<T>(entries: &[T], is_match: impl Fn(&T) -> bool) -> Option<bool> {
    (!entries.is_empty()).then(|| entries.iter().any(is_match))
}

/// Returns the Shannon entropy of `bytes` in bits per byte.
fn compute_shannon_entropy(bytes: &[u8]) -> f64 {
    let mut counts = [0_u32; 256];
    for byte in bytes {
        counts[usize::from(*byte)] += 1;
    }
    let probabilities = counts.iter().filter(|count| **count > 0).map(|count| f64::from(*count) / bytes.len() as f64);
    probabilities.map(|probability| -probability * probability.log2()).sum()
}
