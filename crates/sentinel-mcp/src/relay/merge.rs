//! Broadcasts a request to every server and merges the responses.

use serde_json::{Value, json};

use super::{
    McpRelay,
    catalog::{McpCatalog, McpListKind},
    error::RelayError,
};
use crate::message::{INVALID_PARAMS, JsonRpcMessage};

impl McpRelay {
    /// Sends `request` to every server. Lists and handshakes are merged, and for any other method the first success
    /// wins.
    pub(super) async fn broadcast_request(
        &self,
        catalog: &McpCatalog,
        request: &JsonRpcMessage,
    ) -> Result<JsonRpcMessage, RelayError> {
        if let Some(kind) = McpListKind::from_list_method(request.method()) {
            return build_merged_list(catalog, kind, request).await;
        }
        if request.method() == "ping" {
            return Ok(JsonRpcMessage::result(&request.id, "{}"));
        }

        // Send to every server before waiting for any of them.
        let pending_responses: Vec<_> =
            self.servers.iter().map(|server| (server, server.send_request(request))).collect();
        let mut results = Vec::new();
        let mut first_failure = None;
        for (server, response_handle) in pending_responses {
            let response =
                async { response_handle?.wait_for_response(self.get_request_timeout(server, request)).await }.await;
            match response {
                Ok(response) if !response.is_error() => results.push((server, response)),
                failed => {
                    if request.method() == "initialize" {
                        let reason = if failed.is_ok() { "refused to start" } else { "did not start in time" };
                        server.terminate(reason.into());
                    }
                    // If one server rejects discovery, return its error, so that the client falls back to `initialize`,
                    // which all servers support.
                    if request.method() == "server/discover" && failed.is_ok() {
                        return Ok(failed?);
                    }
                    first_failure.get_or_insert(failed);
                }
            }
        }

        if !matches!(request.method(), "initialize" | "server/discover") || results.is_empty() {
            let first = results.into_iter().next().map(|(_, response)| Ok(response));
            return Ok(first.or(first_failure).expect("there is at least one server")?);
        }

        let handshakes = results.iter().map(|(server, response)| {
            let handshake = response.get_value(&["result"]);
            catalog.record_capabilities(server, &handshake["capabilities"]);
            (server.config.id.as_str(), handshake)
        });
        Ok(JsonRpcMessage::result(&request.id, merge_handshakes(handshakes.collect())))
    }
}

/// Responds to the list `request` with the items of `kind` from every server, as a single page.
async fn build_merged_list(
    catalog: &McpCatalog,
    kind: McpListKind,
    request: &JsonRpcMessage,
) -> Result<JsonRpcMessage, RelayError> {
    if !request.get_value(&["params", "cursor"]).is_null() {
        let message = "The list is not paginated, so the cursor is invalid.";
        return Err(RelayError::InvalidRequest(INVALID_PARAMS, message.into()));
    }
    let items = catalog.list_items(kind, request).await.join(",");
    let result_metadata = r#""resultType":"complete","ttlMs":0,"cacheScope":"private""#;
    let result = format!(r#"{{"{}":[{items}],{result_metadata}}}"#, kind.result_field());
    Ok(JsonRpcMessage::result(&request.id, result))
}

/// Merges the servers' `handshakes` into the union of their capabilities, under the oldest protocol version among them.
fn merge_handshakes(handshakes: Vec<(&str, Value)>) -> Value {
    let mut merged = json!({});
    for (_, handshake) in handshakes.iter().filter(|(_, handshake)| handshake.is_object()) {
        merge_json(&mut merged, handshake);
    }

    let get_field_values =
        |key: &'static str| handshakes.iter().filter_map(move |(id, handshake)| Some((id, handshake.get(key)?)));
    if let Some(oldest) = get_field_values("protocolVersion").filter_map(|(_, version)| version.as_str()).min() {
        merged["protocolVersion"] = oldest.into();
    }
    if let Some(versions) = merged.get_mut("supportedVersions").and_then(Value::as_array_mut) {
        versions.retain(|version| {
            get_field_values("supportedVersions")
                .all(|(_, supported)| supported.as_array().is_some_and(|supported| supported.contains(version)))
        });
    }

    let instructions: Vec<_> =
        get_field_values("instructions").filter_map(|(id, text)| Some(format!("{id}: {}", text.as_str()?))).collect();
    if !instructions.is_empty() {
        merged["instructions"] = instructions.join("\n\n").into();
    }

    merged["serverInfo"] = json!({ "name": "sentinel", "version": env!("CARGO_PKG_VERSION") });
    // The relay itself sends `list_changed` when a server exits.
    for kind in McpListKind::ALL {
        if kind != McpListKind::Tasks
            && let Some(Value::Object(capability)) = merged.pointer_mut(&format!("/capabilities/{}", kind.capability()))
        {
            capability.insert("listChanged".into(), true.into());
        }
    }
    merged
}

/// Merges `source` into `target` recursively. On a conflict `target` wins, unless it is `null` or `false`.
fn merge_json(target: &mut Value, source: &Value) {
    match (target, source) {
        (Value::Object(target), Value::Object(source)) => {
            for (key, value) in source {
                merge_json(target.entry(key).or_insert(Value::Null), value);
            }
        }
        (target @ (Value::Null | Value::Bool(false)), _) => *target = source.clone(),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merged_handshake_has_union_of_capabilities() {
        let merged = merge_handshakes(vec![
            (
                "a",
                json!({ "protocolVersion": "2025-11-25", "capabilities": { "resources": { "subscribe": false } }, "x": 1 }),
            ),
            (
                "b",
                json!({ "protocolVersion": "2025-03-26", "capabilities": { "resources": { "subscribe": true }, "logging": {} }, "instructions": "Hello" }),
            ),
            ("c", json!(7)),
        ]);
        assert_eq!(
            merged["capabilities"],
            json!({ "resources": { "subscribe": true, "listChanged": true }, "logging": {} })
        );
        assert_eq!(
            json!([merged["protocolVersion"], merged["instructions"], merged["x"]]),
            json!(["2025-03-26", "b: Hello", 1])
        );
    }
}
