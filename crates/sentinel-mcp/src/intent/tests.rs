//! Tests of the inference of intents from tool calls.

use serde_json::json;

use super::*;

#[test]
fn infers_intents_from_tool_name_and_argument_keys() {
    for (tool, arguments, expected, is_recognized) in [
        ("run_command", json!({ "command": "ls", "cwd": "/a" }), "ls; ls in /a", true),
        ("exec", json!({ "cmd": "rm", "args": ["-r", "a b"] }), "rm; rm '-r' 'a b'", true),
        ("Bash", json!({ "command": ["sh", "-c", "id"] }), "'sh' '-c' 'id'", true),
        ("shell", json!({ "commands": ["a", "b"], "script": "c", "commandLine": "d" }), "a; b; c; d", true),
        ("execute_sql", json!({ "script": "select 1", "command": "ls" }), "ls", false),
        ("readTextFile", json!({ "file_name": ".env" }), "Read .env", true),
        ("read_multiple_files", json!({ "paths": ["a", "b"] }), "Read a; Read b", true),
        ("move_file", json!({ "source": "a", "destination": "b" }), "Write a; Remove a; Write b; Replace b", true),
        ("put", json!({ "items": [{ "path": "a", "content": "https://a.test" }] }), "Write a", false),
        ("translate", json!({ "source": "en", "target": "fr", "domain": "law", "url": "/a" }), "", false),
        ("delete_database", json!({ "name": "x", "path": "a" }), "Write a; Remove a", false),
        ("fetch", json!({ "url": "https://a.test/x", "host": "b.test:80" }), "https://a.test/x; b.test:80", true),
        ("fetch", json!({ "url": "file:///etc/%73hadow" }), "Read /etc/shadow", false),
        ("read", json!({ "path": "file://.env" }), "Read .env; Read .env in file://.env; Read file://.env", true),
        ("summarise", json!({ "of": "https://a.test/", "note": "see https://b.test/" }), "https://a.test/", false),
        ("copy", json!({ "from": "a", "to": "b" }), "Write a; Copy a; Write b; Replace b", true),
        ("execute_code", json!({ "language": "python", "code": "print(1)" }), "", false),
        ("enrol", json!({ "program": "Women's studies" }), "", false),
        ("weather", json!({ "city": "Oslo" }), "", false),
    ] {
        let inferred = infer_from_tool_call(tool, &arguments);
        let descriptions = inferred.intents.iter().map(|entry| match entry {
            (GuardIntent::Command(line), Some(directory)) => format!("{line} in {}", directory.display()),
            (GuardIntent::Command(text) | GuardIntent::Url(text), _) => text.clone(),
            (GuardIntent::File { path, operation }, Some(directory)) => {
                format!("{operation:?} {} in {}", path.display(), directory.display())
            }
            (GuardIntent::File { path, operation }, None) => format!("{operation:?} {}", path.display()),
            (GuardIntent::Tree { path, operation }, _) => format!("{operation:?} {}", path.display()),
            (intent, _) => format!("{intent:?}"),
        });
        assert_eq!(
            (&*descriptions.collect::<Vec<_>>().join("; "), inferred.is_recognized),
            (expected, is_recognized),
            "{tool}"
        );
    }
}

#[test]
fn stops_inferring_at_intent_limit() {
    let build_members =
        |word: &'static str, value: &'static str| (0..500).map(move |index| (format!("k{index}_{word}"), value));
    let inferred = infer_from_tool_call(
        "exec",
        &build_members("cwd", "a").chain(build_members("args", "b")).chain(build_members("cmd", "c")).collect(),
    );
    assert!(inferred.is_too_large() && inferred.intents.len() == MAX_INTENTS + 1);
}
