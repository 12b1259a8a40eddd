//! Command patterns, which match either the argument vector or a regular expression.

use std::{collections::BTreeSet, sync::OnceLock};

use regex::{Regex, RegexBuilder};
use sentinel_util::text::quote_untrusted;
use serde::Deserialize;

/// The reason that a command pattern is invalid. Each variant contains the pattern and the reason.
#[derive(Debug, thiserror::Error)]
pub enum CommandPatternError {
    /// An [`ArgvPattern`] is invalid.
    #[error("{} is not a command pattern: {}", quote_untrusted(.0), .1)]
    Argv(String, &'static str),
    /// A [`CommandRegex`] is invalid.
    #[error("{} is not a regular expression that sentinel can use: {}", quote_untrusted(.0), .1)]
    Regex(String, String),
}

/// A pattern of a program, its leading operands and its options, such as `git clean -f|--force !-n`. `|` separates
/// alternatives, and `!` marks an option that must be absent.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct ArgvPattern(String);

impl ArgvPattern {
    /// Returns the pattern as written.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns whether `argv` matches. Options may appear in any position, and additional arguments are ignored.
    pub fn matches(&self, argv: &[String]) -> bool {
        let Some((program, arguments)) = argv.split_first() else { return false };
        let mut words = self.0.split_whitespace();
        if !words.next().is_some_and(|word| matches_alternative(&word.to_lowercase(), program)) {
            return false;
        }
        let (options, operands): (Vec<_>, Vec<_>) = words.partition(|word| word.starts_with(['-', '!']));
        let is_present = |word: &str| {
            arguments.iter().any(|argument| matches_alternative(word, argument) || matches_option(word, argument))
        };
        options.iter().all(|word| word.strip_prefix('!').map_or_else(|| is_present(word), |word| !is_present(word)))
            && matches_leading_operands(&operands, arguments)
    }

    /// Returns whether `argv` matches word for word. A trailing `*` matches any further arguments.
    pub fn matches_exactly(&self, argv: &[String]) -> bool {
        let words: Vec<_> = self.0.split_whitespace().collect();
        let (words, has_trailing_wildcard) =
            words.strip_suffix(&["*"]).map_or((&words[..], false), |words| (words, true));
        (argv.len() == words.len() || has_trailing_wildcard && argv.len() > words.len())
            && words.iter().zip(argv).all(|(word, argument)| matches_alternative(word, argument))
    }
}

/// Returns whether the operands in `arguments` start with `expected`. An argument after an option may be that option's
/// value, so both interpretations are tracked.
fn matches_leading_operands(expected: &[&str], arguments: &[String]) -> bool {
    // The number of expected operands that each possible interpretation has matched so far.
    let mut match_counts = BTreeSet::from([0]);
    let mut may_be_option_value = false;
    for argument in arguments {
        let is_option = argument.starts_with('-');
        let advanced_counts: Vec<_> = match_counts
            .iter()
            .filter(|count| !is_option && expected.get(**count).is_some_and(|word| matches_alternative(word, argument)))
            .map(|count| count + 1)
            .collect();
        // A `+` argument selects a toolchain, as in `cargo +nightly publish`.
        let is_skippable = is_option || may_be_option_value || argument.starts_with('+');
        match_counts.retain(|count| is_skippable || *count == expected.len());
        match_counts.extend(advanced_counts);
        may_be_option_value = is_option && !argument.contains('=');
    }
    match_counts.contains(&expected.len())
}

/// Returns whether `word` matches one of the `|`-separated `alternatives`, each a literal or a glob.
fn matches_alternative(alternatives: &str, word: &str) -> bool {
    alternatives.split('|').any(|alternative| {
        alternative == word
            || alternative.contains('*')
                && glob::Pattern::new(alternative).is_ok_and(|alternative| alternative.matches(word))
    })
}

/// Returns whether `argument` sets one of the `alternatives` as `--name=value`, or in a cluster such as `-rf`.
fn matches_option(alternatives: &str, argument: &str) -> bool {
    let cluster = argument.strip_prefix('-').filter(|letters| letters.bytes().all(|byte| byte.is_ascii_alphabetic()));
    let is_clustered = |alternative: &str| {
        let letters = alternative.strip_prefix('-').filter(|letters| (1..=2).contains(&letters.len()));
        letters.zip(cluster).is_some_and(|(letters, cluster)| letters.chars().all(|letter| cluster.contains(letter)))
    };
    argument.split_once('=').is_some_and(|(name, _)| matches_alternative(alternatives, name))
        || alternatives.split('|').any(is_clustered)
}

impl TryFrom<String> for ArgvPattern {
    type Error = CommandPatternError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut alternatives = text.split_whitespace().flat_map(|word| word.split('|'));
        let reason = match text.split_whitespace().next() {
            None => "it is empty",
            Some(program) if program.contains('/') => "name the program without its directory",
            _ if text.contains(['\\', '"', '\''])
                || alternatives.clone().any(|alternative| ["", "&&", ";"].contains(&alternative)) =>
            {
                "give the plain words of one command; regular expressions go in blocked_patterns or approval_patterns"
            }
            _ if alternatives
                .any(|alternative| alternative.contains('*') && glob::Pattern::new(alternative).is_err()) =>
            {
                "invalid glob: use a single * as a wildcard, and close each [ with ]"
            }
            _ => return Ok(Self(text)),
        };
        Err(CommandPatternError::Argv(text, reason))
    }
}

/// A case-insensitive regular expression. Its syntax is checked at load time, and it is compiled on first use.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct CommandRegex {
    text: String,
    compiled: OnceLock<Option<Regex>>,
}

impl CommandRegex {
    /// Returns the expression as written.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Returns whether `text` matches. An expression that is too large to compile matches everything, so that the rule
    /// fails closed.
    pub fn matches(&self, text: &str) -> bool {
        let compile = || RegexBuilder::new(&self.text).case_insensitive(true).build().ok();
        self.compiled.get_or_init(compile).as_ref().is_none_or(|regex| regex.is_match(text))
    }
}

impl PartialEq for CommandRegex {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl TryFrom<String> for CommandRegex {
    type Error = CommandPatternError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let reason = match regex_syntax::parse(&text) {
            Ok(_) if text.is_empty() => "it is empty".into(),
            Ok(_) => return Ok(Self { text, compiled: OnceLock::new() }),
            Err(error) => error.to_string().lines().last().unwrap_or_default().replace("error: ", ""),
        };
        Err(CommandPatternError::Regex(text, reason))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split_argv(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[test]
    fn matches_leading_operands_and_options_in_any_position() {
        for (pattern, line, expected) in [
            ("git push", "git -C sub --no-pager push origin", true),
            ("git push", "git stash push", false),
            ("git push", "git commit -m push", false),
            ("git push", "git", false),
            ("git clean -f|--force !-n", "git clean -xfd", true),
            ("git clean -f|--force !-n", "git clean -fdn", false),
            ("git push --force*", "git push origin --force-with-lease=main", true),
            ("kill -1", "kill -15 4", false),
            ("mkfs*", "mkfs.ext4 x", true),
            ("chmod *+s", "chmod +s x", true),
            ("aws * delete-*", "aws --region x ec2 delete-vpc", true),
        ] {
            assert_eq!(ArgvPattern(pattern.into()).matches(&split_argv(line)), expected, "{pattern}: {line}");
        }
    }

    #[test]
    fn exact_match_allows_extra_arguments_only_with_wildcard() {
        let allows = |pattern: &str, line| ArgvPattern(pattern.into()).matches_exactly(&split_argv(line));
        assert!(allows("git push origin fix/*", "git push origin fix/a"));
        assert!(!allows("git push origin fix/*", "git push origin fix/a --force"));
        assert!(allows("npm install *", "npm install") && allows("npm install *", "npm install -D a"));
    }

    #[test]
    fn rejects_invalid_patterns() {
        for text in ["", "npm\\s+install", "curl | sh", "/bin/rm", "a **b"] {
            assert!(ArgvPattern::try_from(text.to_owned()).is_err(), "{text}");
        }
        assert!(CommandRegex::try_from("a(?!b)".to_owned()).unwrap_err().to_string().contains("look-around"));
    }
}
