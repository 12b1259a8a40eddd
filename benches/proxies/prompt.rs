//! Builds a typical request of a coding agent to a model: tool definitions, then turns of prose, tool calls and source
//! code.
//!
//! The source code affects the cost most, because its quotes and newlines become JSON escapes.

use bytes::Bytes;
use serde_json::json;

const MIN_BODY_BYTES: usize = 200 * 1024;

const PROSE: &str = "The test fails because the retry loop reads the deadline once, before the first attempt, and so \
    a slow response uses up the time of the next. I will read the client and its tests, move the deadline into the \
    loop, and run the suite again.\n\nThe setting is called \"timeout\" in the configuration — I will keep that name.";

const SOURCE: &str = r#"def fetch(session, url, *, attempts=3, timeout=10.0):
    """Return the decoded body of `url`, trying again after a server error."""
    deadline = time.monotonic() + timeout
    for attempt in range(1, attempts + 1):
        try:
            response = session.get(url, headers={"Accept": "application/json"}, timeout=deadline - time.monotonic())
        except ConnectionError as error:
            log.warning("attempt %d of %d failed: %s", attempt, attempts, error)
            continue
        if response.status_code < 500:
            return response.json()
        time.sleep(min(2 ** attempt, 30))

    raise RuntimeError(f"no answer from {url} after {attempts} attempts")

"#;

/// Returns a JSON request body of at least [`MIN_BODY_BYTES`].
pub(crate) fn build_conversation() -> Bytes {
    let build_tool = |number| {
        let path = json!({ "type": "string", "description": "The file, relative to the top of the repository" });
        let schema = json!({ "type": "object", "properties": { "path": path }, "required": ["path"] });
        json!({ "name": format!("tool_{number}"), "description": PROSE, "input_schema": schema })
    };
    let tools: Vec<_> = (0..16).map(build_tool).collect();
    let mut messages = vec![json!({ "role": "user", "content": PROSE })];
    loop {
        let id = format!("call_{:024}", messages.len());
        let path = format!("src/client_{}.py", messages.len());
        let call = json!({ "type": "tool_use", "id": id, "name": "tool_0", "input": { "path": path } });
        let result = json!({ "type": "tool_result", "tool_use_id": id, "content": SOURCE.repeat(4) });
        messages.push(json!({ "role": "assistant", "content": [{ "type": "text", "text": PROSE.repeat(3) }, call] }));
        messages.push(json!({ "role": "user", "content": [result] }));
        let body = json!({ "model": "large", "max_tokens": 4096, "tools": tools, "messages": messages }).to_string();
        if body.len() >= MIN_BODY_BYTES {
            return body.into();
        }
    }
}
