//! Quotes text for a POSIX shell.

/// Returns `text` in single quotes, so that a shell reads it as one literal word.
pub fn quote_shell_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// Like [`quote_shell_word`], but returns `text` unquoted if it has only ASCII letters, digits, `/`, `.`, `_` and `-`.
pub fn quote_shell_word_if_needed(text: &str) -> String {
    let is_plain = !text.is_empty()
        && text.chars().all(|character| character.is_ascii_alphanumeric() || "/._-".contains(character));
    if is_plain { text.to_owned() } else { quote_shell_word(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_text_with_special_characters() {
        let cases = [
            ("", "''"),
            ("a b", "'a b'"),
            ("it's", r"'it'\''s'"),
            ("$HOME", "'$HOME'"),
            ("~/*", "'~/*'"),
            ("a=b", "'a=b'"),
            ("a\nb", "'a\nb'"),
            ("é", "'é'"),
        ];
        for (text, expected) in cases {
            assert_eq!(quote_shell_word(text), expected);
            assert_eq!(quote_shell_word_if_needed(text), expected);
        }
    }

    #[test]
    fn quotes_plain_word_only_when_unconditional() {
        assert_eq!(quote_shell_word("/bin/a_b-1.sh"), "'/bin/a_b-1.sh'");
        assert_eq!(quote_shell_word_if_needed("/bin/a_b-1.sh"), "/bin/a_b-1.sh");
    }
}
