//! Finds the end of a JSON string in chunked input, and unescapes it.

use std::borrow::Cow;

/// The number of bytes that [`has_only_escaped_quotes`] checks at once.
const BLOCK_BYTES: usize = 64;

/// Returns the text of a JSON string, given the bytes between its quotes. An invalid escape yields empty text.
pub(crate) fn unescape_string(raw: &[u8]) -> Cow<'_, [u8]> {
    if !raw.contains(&b'\\') {
        return Cow::Borrowed(raw);
    }
    let literal = [b"\"", raw, b"\""].concat();
    Cow::Owned(serde_json::from_slice::<String>(&literal).unwrap_or_default().into_bytes())
}

/// Returns the index of the first unescaped quote in `bytes`, which start inside a JSON string.
pub(crate) fn find_closing_quote(bytes: &[u8]) -> Option<usize> {
    let mut search_start = 0;
    loop {
        let quote_index = search_start + memchr::memchr(b'"', &bytes[search_start..])?;
        if !ends_in_escape(&bytes[..quote_index]) {
            return Some(quote_index);
        }
        // Source code in a prompt has many escaped quotes, and stopping at each would dominate the cost of a scan.
        search_start = quote_index + 1;
        while bytes[search_start - 2..].first_chunk().is_some_and(has_only_escaped_quotes) {
            search_start += BLOCK_BYTES;
        }
    }
}

/// Returns whether exactly one backslash precedes each quote after the first two bytes of `block`. The loop has no
/// branch, so that the compiler vectorizes it.
fn has_only_escaped_quotes(block: &[u8; BLOCK_BYTES + 2]) -> bool {
    let may_close = |index: usize| (block[index + 2] == b'"') & ((block[index + 1] != b'\\') | (block[index] == b'\\'));
    (0..BLOCK_BYTES).fold(0, |flags, index| flags | u8::from(may_close(index))) == 0
}

/// Returns whether `text` ends with a backslash that escapes the next byte. `text` must not begin inside an escape.
pub(crate) fn ends_in_escape(text: &[u8]) -> bool {
    text.iter().rev().take_while(|byte| **byte == b'\\').count() % 2 == 1
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    proptest! {
        #![proptest_config(build_proptest_config(500))]

        #[test]
        fn finds_closing_quote_of_serialized_string(
            text in r#"(a{0,40}["\\]{1,3}){0,20}"#,
            suffix in r#"[a"\\]{0,200}"#,
        ) {
            let serialized = serde_json::to_string(&text).unwrap();
            let input = format!("{}{suffix}", &serialized[1..]);
            let quote_index = serialized.len() - 2;
            prop_assert_eq!(find_closing_quote(input.as_bytes()), Some(quote_index));
            prop_assert_eq!(find_closing_quote(&input.as_bytes()[..quote_index]), None);
        }
    }
}
