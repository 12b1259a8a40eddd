//! Matches detection rules against text, for the scanner and for secret masking.
//!
//! One pass searches for the keywords of all rules. A rule's pattern is compiled only after one of its keywords is
//! found, and runs only within the rule's scope. No rule searches a byte twice, so the time is linear.

mod keywords;
mod lazy_regex;
mod rule;
mod scope;
mod seed_phrase;

use std::ops::Range;

use self::keywords::KeywordSearcher;
pub use self::{
    lazy_regex::LazyRegex,
    rule::{DetectionRule, DetectionRuleFile, RuleAllowlist, RuleCategory, RuleSeverity},
    scope::{RuleScope, find_enclosing_lines},
};

/// A set of rules with an index of their keywords.
pub struct RuleDetector {
    rules: Vec<DetectionRule>,
    keywords: KeywordSearcher,
    /// The content rules that have no keywords, or a keyword too short to index.
    unindexed_rule_indices: Vec<usize>,
}

/// One match of a rule.
pub struct DetectionMatch<'a> {
    /// The rule that matched.
    pub rule: &'a DetectionRule,
    /// The byte range of the whole match.
    pub match_range: Range<usize>,
    /// The byte range of the relevant part, such as the secret in an assignment.
    pub capture_range: Range<usize>,
}

impl RuleDetector {
    /// Indexes the keywords of `rules`.
    pub fn new(rules: Vec<DetectionRule>) -> Self {
        let is_indexable =
            |rule: &DetectionRule| rule.keywords.iter().map(String::len).min() >= Some(keywords::MIN_KEYWORD_BYTES);
        let content_rule_indices = (0..rules.len()).filter(|index| rules[*index].is_content_rule());
        let (indexed_rule_indices, unindexed_rule_indices): (Vec<_>, _) =
            content_rule_indices.partition(|index| is_indexable(&rules[*index]));
        let keywords = indexed_rule_indices
            .into_iter()
            .flat_map(|index| rules[index].keywords.iter().map(move |keyword| (&**keyword, index)));
        Self { keywords: KeywordSearcher::new(keywords), unindexed_rule_indices, rules }
    }

    /// Returns all rules in their original order.
    pub fn rules(&self) -> &[DetectionRule] {
        &self.rules
    }

    /// Returns the matches in `text` of each rule that satisfies `is_enabled`, unordered and before allowlists are
    /// applied.
    pub fn find_matches(&self, text: &[u8], is_enabled: impl Fn(&DetectionRule) -> bool) -> Vec<DetectionMatch<'_>> {
        let mut matches = Vec::new();
        // For each rule, the offset up to which the text needs no further search.
        let mut searched_until = vec![0; self.rules.len()];

        self.keywords.for_each_match(text, |index, offset| {
            let rule = &self.rules[index];
            if offset < searched_until[index] {
                return;
            }
            // A disabled rule is marked as finished at its first keyword, so `is_enabled` runs once per rule.
            let should_search = searched_until[index] > 0 || is_enabled(rule);
            searched_until[index] = text.len();
            if !should_search {
                return;
            }
            if rule.scope == RuleScope::Line {
                let statement = scope::find_enclosing_statement(text, offset);
                searched_until[index] = statement.end;
                rule.search_range(text, statement, &mut matches);
            } else {
                rule.search_text(text, &mut matches);
            }
        });

        for rule in self.unindexed_rule_indices.iter().map(|index| &self.rules[*index]) {
            let contains_keyword = |keyword: &String| {
                keyword.is_empty()
                    || text.windows(keyword.len()).any(|window| window.eq_ignore_ascii_case(keyword.as_bytes()))
            };
            if is_enabled(rule) && (rule.keywords.is_empty() || rule.keywords.iter().any(contains_keyword)) {
                rule.search_text(text, &mut matches);
            }
        }
        matches
    }
}

impl DetectionRule {
    /// Appends the matches in all parts of `text` that are in the rule's scope.
    fn search_text<'a>(&'a self, text: &[u8], matches: &mut Vec<DetectionMatch<'a>>) {
        if self.seed_phrase {
            matches.extend(seed_phrase::find_seed_phrases(text).into_iter().map(|phrase_range| DetectionMatch {
                rule: self,
                match_range: phrase_range.clone(),
                capture_range: phrase_range,
            }));
        } else {
            for range in self.scope.select_ranges(text) {
                self.search_range(text, range, matches);
            }
        }
    }

    /// Appends the matches in `text[range]`, with offsets relative to `text`.
    fn search_range<'a>(&'a self, text: &[u8], range: Range<usize>, matches: &mut Vec<DetectionMatch<'a>>) {
        if !self.passes_prefilter(&text[range.clone()]) {
            return;
        }
        let regex = self.regex.as_ref().and_then(|pattern| pattern.compiled().ok());
        // Most ranges have no match, and `is_match` is faster than extracting captures.
        let Some(regex) = regex.filter(|regex| regex.is_match(&text[range.clone()])) else { return };
        let to_text_range = |group: regex::bytes::Match| range.start + group.start()..range.start + group.end();
        for groups in regex.captures_iter(&text[range.clone()]).filter(|groups| !groups.get_match().is_empty()) {
            let capture = match self.secret_group {
                0 => groups.iter().skip(1).flatten().find(|group| !group.is_empty()),
                // If the selected group did not participate, the pattern matched only to skip this text.
                number if groups.get(number).is_none() => continue,
                number => groups.get(number),
            };
            let whole_match = groups.get_match();
            matches.push(DetectionMatch {
                rule: self,
                match_range: to_text_range(whole_match),
                capture_range: to_text_range(capture.unwrap_or(whole_match)),
            });
        }
    }
}

/// Returns the first `N` of `bytes`, padded with zeros if there are fewer.
fn pad_with_zeros<const N: usize>(bytes: &[u8]) -> [u8; N] {
    bytes.first_chunk().copied().unwrap_or_else(|| {
        let mut padded = [0; N];
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    })
}

/// Returns the indices of the set bits in ascending order.
fn iter_set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = std::num::NonZero::new(bits)?.trailing_zeros();
        bits &= bits - 1;
        Some(lowest as usize)
    })
}
