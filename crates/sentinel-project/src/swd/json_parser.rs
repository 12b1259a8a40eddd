//! Parses the JSON form of a batch, and detects which form the input uses.

use serde::{Deserialize, de::DeserializeOwned};

use super::{EditBatch, EditErrorCode, MalformedBatch, RawEditAction, parse_blocks};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct BatchEnvelope {
    request: Option<String>,
    summary: Option<String>,
    agent: Option<BatchAuthor>,
    actions: Vec<RawEditAction>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct BatchAuthor {
    id: Option<String>,
    model: Option<String>,
}

/// Parses `text` as JSON or as `FILE_ACTION` blocks. Fails if it contains no action.
pub fn parse_input(text: &str) -> Result<EditBatch, MalformedBatch> {
    let text = text.trim_start_matches('\u{feff}');
    let start = text.trim_start();
    let is_array = start.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', ']']));
    let batch = if start.starts_with('{') {
        let BatchEnvelope { request, summary, agent, actions } = deserialize_batch_json(text)?;
        let BatchAuthor { id, model } = agent.unwrap_or_default();
        EditBatch { request, summary, agent: id, model, ..EditBatch::from_raw_actions(actions)? }
    } else if is_array {
        EditBatch::from_raw_actions(deserialize_batch_json(text)?)?
    } else {
        parse_blocks(text)?
    };
    if batch.actions.is_empty() {
        let message = "the input has no FILE_ACTION block and no JSON action; a tag starts a line, lines end in LF or \
                       CRLF, and JSON has no fence or other text around it";
        return Err(EditErrorCode::Malformed.with_message(message).into());
    }
    Ok(batch)
}

fn deserialize_batch_json<T: DeserializeOwned>(text: &str) -> Result<T, MalformedBatch> {
    serde_json::from_str(text)
        .map_err(|error| EditErrorCode::Malformed.with_message(format!("the JSON is not a batch: {error}")).into())
}
