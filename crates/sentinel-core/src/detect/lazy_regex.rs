//! A regular expression that is compiled on first use. Compiling every rule would take longer than most commands.

use std::sync::OnceLock;

use regex::bytes::{Regex, RegexBuilder};
use serde::Deserialize;

/// The size limit of a compiled pattern. Gitleaks rules have repetition counts of up to a thousand.
const MAX_COMPILED_BYTES: usize = 64 << 20;

/// A pattern in Go syntax, with its cached compilation result.
#[derive(Clone, Deserialize)]
#[serde(from = "String")]
pub struct LazyRegex {
    source: String,
    compiled: OnceLock<Result<Regex, regex::Error>>,
}

impl From<String> for LazyRegex {
    fn from(source: String) -> Self {
        Self { source, compiled: OnceLock::new() }
    }
}

impl LazyRegex {
    /// Returns the compiled pattern or its error. `\w` and `\b` are ASCII, as in Go, unless a class requires Unicode.
    pub fn compiled(&self) -> Result<&Regex, &regex::Error> {
        let compile = || {
            let mut builder = RegexBuilder::new(&escape_literal_braces(&self.source));
            builder.size_limit(MAX_COMPILED_BYTES).unicode(false).build().or_else(|_| builder.unicode(true).build())
        };
        self.compiled.get_or_init(compile).as_ref()
    }

    /// Returns whether `text` matches. An invalid pattern matches nothing; external patterns are validated at load
    /// time.
    pub fn is_match(&self, text: &[u8]) -> bool {
        self.compiled().is_ok_and(|regex| regex.is_match(text))
    }
}

/// Escapes each `{` that does not start a repetition or a class name. Go treats these as literals, as in `\${NAME}`.
fn escape_literal_braces(source: &str) -> String {
    let mut escaped = String::with_capacity(source.len());
    let mut is_escaped = false;
    for (offset, character) in source.char_indices() {
        if character == '{' && !is_escaped {
            let rest = &source[offset + 1..];
            let is_repetition = rest.starts_with(|character: char| character.is_ascii_digit())
                && rest
                    .trim_start_matches(|character: char| character.is_ascii_digit() || character == ',')
                    .starts_with('}');
            if !is_repetition && ![r"\p", r"\P", r"\x"].iter().any(|prefix| escaped.ends_with(prefix)) {
                escaped.push('\\');
            }
        }
        is_escaped = character == '\\' && !is_escaped;
        escaped.push(character);
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn follows_go_regex_syntax() {
        for (pattern, text, expected) in [
            (r"^\${[A-Z]+}$", "${HOME}", true),
            (r"^{{[ \t]*\w{2,4}}}$", "{{ name}}", true),
            (r"^\{a{2}$", "{aa", true),
            (r"^\w$", "é", false),
            (r"^[\p{L}\x{200B}]$", "é", true),
            ("(", "(", false),
        ] {
            assert_eq!(LazyRegex::from(pattern.to_owned()).is_match(text.as_bytes()), expected, "{pattern}");
        }
    }
}
