//! The stages of a request: validate, route, check against the guards, admit any payment, forward, and record the
//! response.

use std::{rc::Rc, time::Duration};

use sentinel_core::payment::{
    credential::PaymentCredential, embedded::EmbeddedPayment, json::refuse_unsupported, responses::RpcResponse,
    scanner::PaymentScanner,
};
use sentinel_proxy::gate::stdio::{McpPayment, McpToolTarget};
use serde::Deserialize;

use super::{
    McpRelay, error::RelayError, payment_backend::PaymentHandle, routing::RelayRoute, server::McpUpstreamServer,
};
use crate::message::{INVALID_PARAMS, INVALID_REQUEST, JsonRpcMessage, METHOD_NOT_FOUND};

/// A response for the client, with the payment to settle once it has been written.
pub(crate) struct RelayResponse {
    pub(crate) response: JsonRpcMessage,
    pub(crate) sent_payment: Option<PaymentHandle>,
}

impl From<JsonRpcMessage> for RelayResponse {
    fn from(response: JsonRpcMessage) -> Self {
        Self { response, sent_payment: None }
    }
}

impl McpRelay {
    /// Runs `request` through every stage, and converts an error into a response.
    pub(super) async fn process_request(&self, request: &JsonRpcMessage) -> RelayResponse {
        let mut sent_payment = None;
        let response = self.dispatch_request(request, &mut sent_payment).await.unwrap_or_else(|error| {
            let tool = request.get_string(&["params", "name"]).unwrap_or_default();
            error.into_response(request, self.tools_with_output_schema.borrow().contains(&tool))
        });
        if request.method() == "tools/list" {
            self.record_output_schemas(&response);
        }
        RelayResponse { response, sent_payment }
    }

    async fn dispatch_request(
        &self,
        request: &JsonRpcMessage,
        sent_payment: &mut Option<PaymentHandle>,
    ) -> Result<JsonRpcMessage, RelayError> {
        // Parse any payment first, so that an ambiguous one is refused with the payment's own error code.
        let is_paid = has_payment(request);
        if is_paid {
            EmbeddedPayment::from_body(request.text.as_bytes(), false)?;
        }
        request.ensure_unambiguous().map_err(|error| RelayError::InvalidRequest(INVALID_REQUEST, error.to_string()))?;
        match self.route_request(request).await {
            RelayRoute::Server(server, request) => self.forward_request(&server, request, sent_payment).await,
            RelayRoute::NotFound(cause) => Err(RelayError::InvalidRequest(INVALID_PARAMS, cause)),
            _ if is_paid => {
                Err(refuse_unsupported("a payment in a request that is not addressed to a single server").into())
            }
            RelayRoute::Broadcast(catalog) => self.broadcast_request(catalog, request).await,
            RelayRoute::AnyServer => self.try_each_server(request).await,
        }
    }

    /// Tries the available servers in order until one implements the method or, for a resource, has it.
    async fn try_each_server(&self, request: &JsonRpcMessage) -> Result<JsonRpcMessage, RelayError> {
        let mut last_result = Err(RelayError::InvalidRequest(METHOD_NOT_FOUND, "No server is available.".into()));
        for server in self.servers.iter().filter(|server| server.ensure_available().is_ok()) {
            match self.forward_request(server, request.clone(), &mut None).await {
                Ok(response) if response.get_value(&["error", "code"]) == METHOD_NOT_FOUND => {
                    last_result = last_result.or(Ok(response))
                }
                Ok(response) if response.is_error() && request.method().starts_with("resources/") => {
                    last_result = Ok(response)
                }
                Err(RelayError::Failed(failure)) => last_result = last_result.or(Err(failure.into())),
                result => return result,
            }
        }
        last_result
    }

    /// Checks `request`, admits its payment into `sent_payment`, sends it to `server` and waits for the response.
    async fn forward_request(
        &self,
        server: &Rc<McpUpstreamServer>,
        mut request: JsonRpcMessage,
        sent_payment: &mut Option<PaymentHandle>,
    ) -> Result<JsonRpcMessage, RelayError> {
        server.ensure_available()?;
        let target =
            McpToolTarget { server: server.config.host.clone(), tool: request.get_string(&["params", "name"]) };
        if !server.config.is_sentinel {
            self.check_request(&server.config, &request)?;
        }

        let mut _payment_slot = None;
        if has_payment(&request) {
            _payment_slot = Some(server.payment_semaphore.acquire().await);
            server.ensure_available()?;
            let embedded_payment = EmbeddedPayment::from_body(request.text.as_bytes(), false)?;
            let admitted =
                self.payment_backend.admit_payment(McpPayment::new(target.clone(), &embedded_payment)).await?;
            // If the server has exited during the admission, the permit is dropped unsent, which voids it.
            server.ensure_available()?;
            let (handle, replacement) = admitted.send();
            if let Some(earlier_credential) = replacement
                && let PaymentCredential::Meta(key, _) = &embedded_payment.credential
            {
                let text = embedded_payment.replace_credential(
                    request.text.as_bytes(),
                    &PaymentCredential::Meta(key, earlier_credential.into()),
                );
                request.text = String::from_utf8_lossy(&text).into_owned();
            }
            *sent_payment = Some(handle);
        }

        let response_handle = server.send_request(&request)?;
        let response = response_handle.wait_for_response(self.get_request_timeout(server, &request)).await;

        let may_concern_payment =
            |response: &&JsonRpcMessage| sent_payment.is_some() || response.text.contains("accepts");
        let parsed_response = response
            .as_ref()
            .ok()
            .filter(may_concern_payment)
            .and_then(|response| RpcResponse::parse_all(response.text.as_bytes()).pop());
        if let Some(challenge) = parsed_response.as_ref().and_then(|parsed_response| parsed_response.challenge.as_ref())
        {
            self.payment_backend.record_challenge(target, challenge).await;
        }

        if let Some(sent_payment) = sent_payment {
            sent_payment.record_response(parsed_response).await;
        }
        let response = response.inspect_err(|_| {
            if request.method() == "initialize" {
                server.terminate("did not start in time".into());
            }
        })?;
        if let Some(catalog) = &self.catalog {
            catalog.record_task(server, &response);
        }
        Ok(response)
    }

    /// Returns how long to wait for `server` to respond to `request`.
    pub(super) fn get_request_timeout(&self, server: &McpUpstreamServer, request: &JsonRpcMessage) -> Duration {
        match request.method() {
            "initialize" | "server/discover" => server.config.start_timeout,
            // These long-poll methods are answered only when a subscription or task ends.
            "subscriptions/listen" | "tasks/result" => Duration::MAX,
            _ => self.call_timeout,
        }
    }

    fn record_output_schemas(&self, list: &JsonRpcMessage) {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct ListedTool {
            name: String,
            output_schema: Option<serde::de::IgnoredAny>,
        }
        let tools: Vec<ListedTool> =
            list.get_raw(&["result", "tools"]).and_then(|raw| serde_json::from_str(raw).ok()).unwrap_or_default();
        self.tools_with_output_schema
            .borrow_mut()
            .extend(tools.into_iter().filter_map(|tool| tool.output_schema.and(Some(tool.name))));
    }
}

pub(crate) fn has_payment(message: &JsonRpcMessage) -> bool {
    PaymentScanner::scan_body(message.text.as_bytes(), false).has_payment()
}
