//! A client of the admin port that authenticates with the admin token.

use std::fs;

use reqwest::{Client, Method, RequestBuilder};
use serde_json::Value;

use super::{
    binary::{ProxyProcess, TestHome},
    raw::build_tls_config_with_roots,
    x402::TestResponse,
};

/// An HTTP client for one admin port.
pub(crate) struct AdminTestClient {
    /// The admin port's `host:port`.
    pub address: String,
    /// The admin token.
    pub token: String,
    client: Client,
}

impl TestHome {
    /// Starts a proxy with an admin port and `extra_args`, and returns it with a client for that port.
    pub(crate) fn start_proxy_with_admin(&self, extra_args: &[&str]) -> (ProxyProcess, AdminTestClient) {
        let proxy =
            self.start_proxy_with_args(&[&["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"], extra_args].concat());
        let admin = AdminTestClient::new(proxy.startup_info["admin"].as_str().unwrap(), self.file_path("admin.token"));
        (proxy, admin)
    }

    /// Starts `sentinel ui` with `extra_args`, and returns it with a client for its port.
    pub(crate) fn start_ui(&self, extra_args: &[&str]) -> (ProxyProcess, AdminTestClient) {
        let ui = ProxyProcess::start(
            self.build_command(&[&["--json", "ui", "--listen", "127.0.0.1:0"], extra_args].concat()),
        );
        let admin = AdminTestClient::new(&ui.address.to_string(), ui.startup_info["token_file"].as_str().unwrap());
        (ui, admin)
    }
}

impl AdminTestClient {
    /// Creates a client for `address` with the token in `token_file`.
    pub(crate) fn new(address: &str, token_file: impl AsRef<std::path::Path>) -> Self {
        let tls_without_roots = build_tls_config_with_roots(&[]);
        let client = Client::builder().no_proxy().tls_backend_preconfigured(tls_without_roots).build().unwrap();
        Self { address: address.into(), token: fs::read_to_string(token_file).unwrap().trim().into(), client }
    }

    /// Builds a request without a token. `method_and_path` is, for example, `GET /api/status`.
    pub(crate) fn build_unauthenticated_request(&self, method_and_path: &str) -> RequestBuilder {
        let (method, path) = method_and_path.split_once(' ').unwrap();
        self.client.request(method.parse::<Method>().unwrap(), format!("http://{}{path}", self.address))
    }

    /// Builds a request with the admin token.
    pub(crate) fn build_request(&self, method_and_path: &str) -> RequestBuilder {
        self.build_unauthenticated_request(method_and_path).bearer_auth(&self.token)
    }

    /// Sends `GET /api/PATH`, asserts that it succeeds, and returns the JSON body.
    pub(crate) async fn get(&self, path: &str) -> Value {
        let response = TestResponse::fetch(self.build_request(&format!("GET /api/{path}"))).await;
        assert_eq!(response.status, 200, "{path}: {response:?}");
        response.parse_json()
    }

    /// Sends `POST /api/PATH` with the JSON `body`.
    pub(crate) async fn post(&self, path: &str, body: Value) -> TestResponse {
        TestResponse::fetch(self.build_request(&format!("POST /api/{path}")).json(&body)).await
    }
}
