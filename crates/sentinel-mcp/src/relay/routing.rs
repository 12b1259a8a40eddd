//! Chooses the server for each message, and translates names and IDs between the client and the servers.

use std::rc::Rc;

use sentinel_util::text::quote_untrusted;
use serde_json::Value;

use super::{
    McpRelay,
    catalog::{McpCatalog, McpListKind},
    request::has_payment,
    server::McpUpstreamServer,
};
use crate::message::JsonRpcMessage;

const PROGRESS_TOKEN_PATH: [&str; 3] = ["params", "_meta", "progressToken"];

/// The destination of a request.
pub(crate) enum RelayRoute<'a> {
    /// One server, with the request rewritten to use that server's names.
    Server(Rc<McpUpstreamServer>, JsonRpcMessage),
    Broadcast(&'a McpCatalog),
    /// The first server that can answer.
    AnyServer,
    NotFound(String),
}

impl McpRelay {
    pub(super) async fn route_request(&self, request: &JsonRpcMessage) -> RelayRoute<'_> {
        let Some(catalog) = &self.catalog else { return RelayRoute::Server(self.servers[0].clone(), request.clone()) };
        let (kind, path): (_, &[_]) = match request.method() {
            "tools/call" => (McpListKind::Tools, &["params", "name"]),
            "prompts/get" => (McpListKind::Prompts, &["params", "name"]),
            "resources/read" | "resources/subscribe" | "resources/unsubscribe" => {
                (McpListKind::Resources, &["params", "uri"])
            }
            "completion/complete" => match request.get_raw(&["params", "ref", "uri"]) {
                Some(_) => (McpListKind::Resources, &["params", "ref", "uri"]),
                None => (McpListKind::Prompts, &["params", "ref", "name"]),
            },
            "initialize" | "server/discover" | "ping" | "logging/setLevel" | "subscriptions/listen" => {
                return RelayRoute::Broadcast(catalog);
            }
            method if McpListKind::from_list_method(method).is_some() => return RelayRoute::Broadcast(catalog),
            _ => {
                let server = request.get_string(&["params", "taskId"]).and_then(|task| catalog.find_task_server(&task));
                return server.map_or(RelayRoute::AnyServer, |server| RelayRoute::Server(server, request.clone()));
            }
        };

        let name = request.get_string(path).unwrap_or_default();
        match catalog.resolve_name(kind, &name, request).await {
            Some((server, upstream_name)) if upstream_name == name => RelayRoute::Server(server, request.clone()),
            Some((server, upstream_name)) => {
                RelayRoute::Server(server, request.clone().with_value(path, upstream_name))
            }
            None if kind == McpListKind::Resources => RelayRoute::AnyServer,
            None => RelayRoute::NotFound(format!(
                "No server lists {} among its {}.",
                quote_untrusted(&name),
                kind.result_field()
            )),
        }
    }

    /// Rewrites a server's `message` for the client. Servers choose IDs and progress tokens independently, so each is
    /// prefixed with `server_index`.
    pub(super) fn rewrite_for_client(&self, server_index: usize, message: JsonRpcMessage) -> JsonRpcMessage {
        let Some(catalog) = &self.catalog else { return message };
        let add_prefix = |message: JsonRpcMessage, path: &[&str]| {
            let prefixed = format!("{server_index}:{}", message.get_value(path));
            message.with_value(path, prefixed)
        };
        match (message.method(), message.get_string(&["params", "uri"])) {
            _ if !message.id.is_null() => add_prefix(add_prefix(message, &["id"]), &PROGRESS_TOKEN_PATH),
            ("notifications/cancelled", _) => add_prefix(message, &["params", "requestId"]),
            ("notifications/resources/updated", Some(uri)) => {
                match catalog.get_prefixed_resource_uri(server_index, &uri) {
                    Some(visible_uri) => message.with_value(&["params", "uri"], visible_uri),
                    None => message,
                }
            }
            _ => message,
        }
    }

    /// Returns the server whose index prefixes the value at `path`, and `message` with that prefix removed.
    fn strip_server_prefix(
        &self,
        message: JsonRpcMessage,
        path: &[&str],
    ) -> Option<(&McpUpstreamServer, JsonRpcMessage)> {
        if self.catalog.is_none() {
            return Some((&self.servers[0], message));
        }
        let prefixed = message.get_string(path)?;
        let (server_index, original_value) = prefixed.split_once(':')?;
        let original_value: Value = serde_json::from_str(original_value).ok()?;
        Some((self.servers.get(server_index.parse::<usize>().ok()?)?, message.with_value(path, original_value)))
    }

    /// Forwards a notification from the client, or its response to a server's request.
    pub(super) fn forward_to_servers(&self, message: JsonRpcMessage) {
        // Some servers execute a call that has no ID, and no refusal could be sent for such a call.
        let is_call = message.method.as_ref().is_some_and(|method| !method.starts_with("notifications/"));
        if is_call || has_payment(&message) || message.ensure_unambiguous().is_err() {
            tracing::warn!(
                event = "dropped",
                "Dropped a call with no id, or a message that is ambiguous or has an unexpected payment."
            );
            return;
        }

        match message.method.as_deref() {
            None => {
                if let Some((server, response)) = self.strip_server_prefix(message, &["id"])
                    && server.complete_server_request(&response.id)
                {
                    let _ = server.send_message(&response);
                }
            }
            Some("notifications/progress") => {
                if let Some((server, progress)) = self.strip_server_prefix(message, &["params", "progressToken"]) {
                    let _ = server.send_message(&progress);
                }
            }
            Some("notifications/cancelled") => {
                let id = message.get_value(&["params", "requestId"]);
                for server in self.servers.iter().filter(|server| server.has_pending_request(&id)) {
                    let _ = server.send_message(&message);
                }
                if let Some(cancellation) = self.open_requests.borrow().get(&id.to_string()) {
                    cancellation.cancel();
                }
            }
            Some(_) => {
                for server in &self.servers {
                    let _ = server.send_message(&message);
                }
            }
        }
    }
}
