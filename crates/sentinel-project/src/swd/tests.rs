//! Tests for parsing and applying edit batches.

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;

use super::*;

fn format_block(path: &str, content: &str) -> String {
    format!("[FILE_ACTION: {path}]\nOPERATION: CREATE\nDESCRIPTION: d\nCONTENT:\n{content}\n[/FILE_ACTION]\n")
}

fn parse_contents(text: &str) -> Vec<(String, String)> {
    parse_blocks(text)
        .unwrap()
        .actions
        .into_iter()
        .map(|action| (action.path.to_string(), action.content.unwrap()))
        .collect()
}

#[test]
fn preserves_content_except_one_line_break_at_each_end() {
    let head = "  [file_action: ./app//[id].tsx]\r\ndescription: d\r\n\r\nOperation : create\r\n";
    for (body, content) in [
        ("CONTENT:\r\na\r\n\r\n", "a\r\n"),
        ("CONTENT: a\nb\n", " a\nb"),
        ("CONTENT:\n\n\ta \n", "\n\ta "),
        ("CONTENT:\n", ""),
        ("CONTENT:\nOPERATION: DELETE\nsay [/FILE_ACTION]\n", "OPERATION: DELETE\nsay [/FILE_ACTION]"),
        ("CONTENT:\na\n[/FILE_ACTION]\nb\n", "a\n[/FILE_ACTION]\nb"),
    ] {
        assert_eq!(
            parse_contents(&format!("\u{feff}{head}{body}  [/FILE_ACTION]")),
            [("app/[id].tsx".into(), content.into())]
        );
    }
}

#[test]
fn malformed_block_is_reported_and_rejects_whole_batch() {
    let valid_block = format_block("b", "x");
    for (invalid_text, cause) in [
        (valid_block.replace("[/FILE_ACTION]", ""), "cut off"),
        (valid_block.replace("[/FILE_ACTION]", "") + &format_block("c", "x"), "cut off"),
        ("[FILE_AC".into(), "cut off"),
        (format!("Next: {valid_block}"), "no start tag"),
        (format!("**{}**", valid_block.replace(": b]", ": b]**").replace("[/", "**[/").trim_end()), "no start tag"),
        (valid_block.replace('[', "<").replace(']', ">"), "no start tag"),
        (valid_block.replace(": b]", " b]"), "start tag is not"),
        (valid_block.replace("CONTENT:", "content:"), "upper case"),
        (valid_block.replace("CONTENT:\n", ""), "is not a field"),
        (valid_block.replace("CONTENT:", "CONTENT_HSH: 00\nCONTENT:"), "did you mean CONTENT_HASH"),
        (valid_block.replace("CONTENT:", "OPERATION: READ\nCONTENT:"), "given twice"),
        (valid_block.replace("CONTENT:", "INTENT: WRITE\nCONTENT:"), "INTENT is"),
        (valid_block.replace("CONTENT:\nx\n", ""), "needs CONTENT"),
        (valid_block.replace("CREATE", "DELETE"), "takes no CONTENT"),
        (valid_block.replace("CREATE", "APPEND"), "OPERATION is"),
        (format_block("./a", "x"), "written twice"),
        (format_block("a/b", "x"), "as a file"),
        (format_block("/b", "x"), "absolute"),
        (format_block("C:/b", "x"), "absolute"),
        (format_block("~/b", "x"), "home directory"),
        (format_block("b\\c", "x"), "backslash"),
        (format_block("b/", "x"), "directory"),
        (format_block("b\u{202e}c", "x"), "invisible"),
        (format_block(&"b".repeat(256), "x"), "255 bytes"),
        (valid_block.repeat(MAX_ACTIONS), "at most 500"),
    ] {
        let malformed = parse_blocks(&(format_block("a", "x") + &invalid_text)).unwrap_err();
        assert!(error::build_correction_prompt(&malformed.0).contains(cause), "{cause}: {malformed}");
    }
}

#[test]
fn parses_json_array_or_envelope_and_rejects_unknown_keys() {
    let action = r#"{"path":"a","operation":"CREATE","description":"d","content":"x"}"#;
    assert_eq!(
        parse_input(&format!("\u{feff} [\r\n{action}]")).unwrap(),
        parse_blocks(&format_block("a", "x")).unwrap()
    );
    let batch = parse_input(&format!(r#"{{"agent":{{"id":"i","model":"m"}},"actions":[{action}]}}"#)).unwrap();
    assert_eq!((batch.agent.as_deref(), batch.model.as_deref()), (Some("i"), Some("m")));
    for (invalid_text, cause) in [
        (format!("[{}]", action.replace("content", "contents")), "unknown field `contents`"),
        (format!("[{}]", action.replace('}', r#","path":"b"}"#)), "duplicate field `path`"),
        (format!("[{action}"), "EOF"),
        (format!("[{}]", vec![action; MAX_ACTIONS + 1].join(",")), "at most 500"),
        ("[]".into(), "no JSON action"),
        ("I changed it.".into(), "no FILE_ACTION"),
    ] {
        assert!(parse_input(&invalid_text).unwrap_err().to_string().contains(cause), "{cause}");
    }
}

#[test]
fn read_file_returns_only_text_that_guards_allow() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().canonicalize().unwrap();
    let large = vec![b'a'; MAX_CONTENT_BYTES + 1];
    for (name, bytes) in [("a", &b"text"[..]), (".env", b""), ("private", b""), ("binary", b"\xff"), ("large", &large)]
    {
        std::fs::write(root.join(name), bytes).unwrap();
    }
    std::os::unix::fs::symlink("a", root.join("link")).unwrap();
    let policy = sentinel_core::testing::parse_policy("filesystem.deny = ['private']");
    let context = sentinel_guard::ExecutionContext::new(&root, &root, &[]);
    let editor =
        BatchEditor::new(Project { root }, |intent| Ok(sentinel_guard::check_intent(&policy, &context, intent)));
    let read = |path: &str| editor.read_file(&path.to_owned().try_into().unwrap()).map_err(|error| error.code);
    assert_eq!(read("a"), Ok("text".into()));
    assert_eq!([".env", "private"].map(read), [const { Err(EditErrorCode::Blocked) }; 2]);
    assert_eq!(["binary", "large", "link", "absent"].map(read), [const { Err(EditErrorCode::PreconditionFailed) }; 4]);
}

#[test]
fn unmasked_report_shows_text_that_diff_masks() {
    let directory = tempfile::tempdir().unwrap();
    let root = directory.path().canonicalize().unwrap();
    let policy = sentinel_core::testing::parse_policy("");
    let context = sentinel_guard::ExecutionContext::new(&root, &root, &[]);
    let editor =
        BatchEditor::new(Project { root }, |intent| Ok(sentinel_guard::check_intent(&policy, &context, intent)));
    let pem_boundary = |word| format!("# -----{word} EC PRIVATE KEY-----");
    let batch = parse_blocks(&format_block(
        "run.sh",
        &format!("{}\necho hidden\n{}", pem_boundary("BEGIN"), pem_boundary("END")),
    ))
    .unwrap();
    let report = editor.apply_batch(&batch, &EditOptions::default()).unwrap();
    let shows_command = |report: &EditReport| report.files[0].diff.as_ref().unwrap().contains("echo hidden");
    assert_eq!((shows_command(&report), shows_command(&report.into_unmasked())), (false, true));
}

/// Generates file content that includes field-like lines and complete quoted blocks.
fn content_strategy() -> impl Strategy<Value = String> {
    let line = prop_oneof![
        "[a-zé:\\t\\r ]{0,8}",
        Just("CONTENT:".into()),
        Just("OPERATION: READ".into()),
        Just(format_block("q", "x"))
    ];
    prop::collection::vec(line, 0..6)
        .prop_map(|lines| lines.join("\n"))
        .prop_filter("a trailing CR would form a CRLF with the next LF", |text| !text.ends_with('\r'))
}

proptest! {
    #![proptest_config(build_proptest_config(256))]

    #[test]
    fn blocks_round_trip(files in prop::collection::vec(content_strategy(), 1..5), prose in "[a-z .]{0,12}") {
        let files: Vec<_> =
            files.into_iter().enumerate().map(|(index, content)| (format!("f{index}"), content)).collect();
        let text: String =
            files.iter().map(|(path, content)| format!("{prose}\n{}", format_block(path, content))).collect();
        prop_assert_eq!(parse_contents(&text), files);
    }

    #[test]
    fn rejects_reply_truncated_inside_block(
        first in content_strategy(),
        second in content_strategy(),
        cut_offset: prop::sample::Index,
    ) {
        let last = format_block("b", &second);
        let cut_offset = last.ceil_char_boundary(1 + cut_offset.index(last.trim_end().len() - 1));
        prop_assert!(parse_blocks(&(format_block("a", &first) + &last[..cut_offset])).is_err());
    }

    #[test]
    fn accepted_paths_stay_below_root(text in r"[a./\\~é ]{0,8}") {
        if let Ok(path) = RelativePath::try_from(text) {
            prop_assert!(path.as_str().split('/').all(|name| !["", ".", ".."].contains(&name)));
        }
    }
}
