use proptest::prelude::*;
use sentinel_test_util::{any_json_value, build_proptest_config};
use serde_json::Value;

use super::*;

/// Returns a description of each token, with the value of every key named `c` captured.
fn describe_tokens(input: &[u8], chunk_bytes: usize) -> Vec<String> {
    let mut descriptions = Vec::new();
    let mut visit = |token: JsonToken| {
        descriptions.push(format!("{token:?}"));
        if token.kind == JsonTokenKind::Key(b"c") { LexerAction::Capture } else { LexerAction::Continue }
    };
    let mut lexer = JsonLexer::new(300).retain_strings(|prefix| prefix.starts_with(b"c"));
    input.chunks(chunk_bytes).for_each(|chunk| lexer.feed(chunk, &mut visit));
    lexer.finish(&mut visit);
    descriptions
}

/// Appends the depth and the text of each key and string in `value`, in document order.
fn collect_strings(value: &Value, depth: usize, strings: &mut Vec<(usize, Vec<u8>)>) {
    match value {
        Value::String(text) => strings.push((depth, text.clone().into_bytes())),
        Value::Array(items) => items.iter().for_each(|item| collect_strings(item, depth + 1, strings)),
        Value::Object(members) => {
            for (key, member) in members {
                strings.push((depth + 1, key.clone().into_bytes()));
                collect_strings(member, depth + 1, strings);
            }
        }
        _ => {}
    }
}

#[test]
fn reports_value_above_capture_limit_as_missing() {
    for (length, is_captured) in [(8, true), (9, false)] {
        let mut captured_values = Vec::new();
        JsonLexer::new(10).feed(format!(r#"{{"a":"{}"}}"#, "x".repeat(length)).as_bytes(), &mut |token| {
            if let JsonTokenKind::Captured(value) = token.kind {
                captured_values.push(value.is_some());
            }
            LexerAction::Capture
        });
        assert_eq!(captured_values, [is_captured]);
    }
}

#[test]
fn accepts_only_objects_and_arrays_at_top_level() {
    for (input, expected) in [("\u{feff} {}\n\x1e[]", false), ("text {}", true), ("{} 1", true), ("]", true)] {
        let mut lexer = JsonLexer::new(0);
        lexer.feed(input.as_bytes(), &mut |_| LexerAction::Continue);
        assert_eq!(lexer.is_not_json(), expected, "{input}");
    }
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn keys_strings_and_captures_match_serde_json(
        value in any_json_value(),
        chunk_bytes in 1..40usize,
        is_pretty: bool,
    ) {
        let document = serde_json::json!({ "outer": value });
        let source = if is_pretty { format!("{document:#}") } else { document.to_string() };
        let mut strings = Vec::new();
        let mut captured_values = Vec::new();
        let mut lexer = JsonLexer::new(usize::MAX - 1).retain_strings(|_| true);
        for chunk in source.as_bytes().chunks(chunk_bytes) {
            lexer.feed(chunk, &mut |token| {
                match token.kind {
                    JsonTokenKind::Key(key) => strings.push((token.depth, key.to_vec())),
                    JsonTokenKind::String(string) => {
                        let literal = &source[token.span.start as usize..token.span.end as usize];
                        let text = string.to_text().unwrap().into_owned();
                        assert_eq!(serde_json::from_str::<String>(literal).unwrap().as_bytes(), text);
                        strings.push((token.depth, text));
                    }
                    JsonTokenKind::Captured(json) => {
                        captured_values.push(serde_json::from_slice::<Value>(json.unwrap()).unwrap());
                    }
                    _ => {}
                }
                LexerAction::Capture
            });
        }
        let mut expected = Vec::new();
        collect_strings(&document, 0, &mut expected);
        prop_assert_eq!(strings, expected);
        prop_assert_eq!(captured_values, [value]);
    }

    #[test]
    fn tokens_do_not_depend_on_chunk_boundaries(
        input in r#"\{([{}\[\]",:\\ ]|"c"|"c{250,310}"|"x{250,310}"|12|null){0,40}"#,
        chunk_bytes in 1..300usize,
    ) {
        prop_assert_eq!(describe_tokens(input.as_bytes(), chunk_bytes), describe_tokens(input.as_bytes(), usize::MAX));
    }
}
