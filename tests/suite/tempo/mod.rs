//! Tests of the Machine Payments Protocol (MPP) on the Tempo blockchain. They replay traffic between the client and the
//! server of the `mppx` SDK, which `tests/interop/sdk/mpp-record.mjs` recorded.

mod charges;
mod decoding;
mod sessions;

use std::{
    collections::BTreeMap,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU16, Ordering::SeqCst},
    },
};

use base64::prelude::*;
use http::Response;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::support::{
    binary::{ProxyProcess, TestHome},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::{TestResponse, has_payment_header, send_get},
};

/// The messages of one recorded scenario.
#[derive(Deserialize)]
struct Recording {
    /// The first `WWW-Authenticate` value.
    challenge: String,
    /// Each `Authorization` value, in order.
    credentials: Vec<String>,
    /// Each raw transaction that the client sent to its node, in order.
    transactions: Vec<String>,
}

static RECORDINGS: LazyLock<BTreeMap<String, Recording>> =
    LazyLock::new(|| serde_json::from_str(include_str!("../../vectors/mppx.json")).unwrap());

fn decode_base64_json(text: &str) -> Value {
    serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(text).unwrap()).unwrap()
}

/// Returns the JSON of the `Authorization` value `header`, with its challenge's request decoded too.
fn decode_credential(header: &str) -> Value {
    let mut credential = decode_base64_json(header.strip_prefix("Payment ").unwrap());
    credential["challenge"]["request"] = decode_base64_json(credential["challenge"]["request"].as_str().unwrap());
    credential
}

fn encode_credential(credential: &Value) -> String {
    format!("Payment {}", BASE64_URL_SAFE_NO_PAD.encode(credential.to_string()))
}

/// A proxy in front of `seller.test` and `node.test`.
struct Fixture {
    client: reqwest::Client,
    _proxy: ProxyProcess,
    home: TestHome,
    seller: MockOrigin,
    node: MockOrigin,
    /// The status with which the seller answers a credential.
    paid_status: Arc<AtomicU16>,
}

impl Fixture {
    /// Starts a proxy with the policy `rules`. The seller answers `/NAME` with the challenge of that recording.
    async fn start(rules: &str) -> Self {
        let paid_status = Arc::new(AtomicU16::new(200));
        let status = paid_status.clone();
        let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, move |request| {
            let response = if has_payment_header(request) {
                Response::builder().status(status.load(SeqCst))
            } else {
                let challenge = &RECORDINGS[&request.uri().path()[1..]].challenge;
                Response::builder().status(402).header("www-authenticate", challenge)
            };
            response.body(build_full_body("{}")).unwrap()
        })
        .await;
        let node = MockOrigin::start_with_handler(OriginProtocol::Http1, |_| {
            Response::new(build_full_body(r#"{"id":1,"result":"0x1"}"#))
        })
        .await;
        let home = TestHome::with_policy(rules);
        let proxy = home.start_proxy();
        Self { client: proxy.build_client(), _proxy: proxy, home, seller, node, paid_status }
    }

    async fn fetch_challenge(&self, name: &str) -> TestResponse {
        send_get(&self.client, &self.seller.url(&format!("seller.test/{name}"))).await
    }

    async fn send_credential(&self, name: &str, header: &str) -> TestResponse {
        let url = self.seller.url(&format!("seller.test/{name}"));
        TestResponse::fetch(self.client.get(url).header("authorization", header)).await
    }

    /// Sends the credential at `index` of the recording `name`, and returns the status or the refusal's code.
    async fn replay_credential(&self, name: &str, index: usize) -> String {
        self.send_credential(name, &RECORDINGS[name].credentials[index]).await.outcome_code()
    }

    /// Sends `transaction` to the node, and returns the status or the refusal's code.
    async fn send_transaction(&self, transaction: &str) -> String {
        let call =
            json!({ "jsonrpc": "2.0", "id": 1, "method": "eth_sendRawTransactionSync", "params": [transaction] });
        TestResponse::fetch(self.client.post(self.node.url("node.test/")).json(&call)).await.outcome_code()
    }

    /// Returns the credentials that reached the seller, in order.
    fn list_received_credentials(&self) -> Vec<String> {
        let requests = self.seller.received_requests();
        let headers = requests.iter().filter_map(|request| request.headers().get("authorization"));
        headers.map(|header| header.to_str().unwrap().to_owned()).collect()
    }
}

/// Returns the string at `key` in the payload of the credential at `index` of the recording `name`.
fn get_payload_field(name: &str, index: usize, key: &str) -> String {
    decode_credential(&RECORDINGS[name].credentials[index])["payload"][key].as_str().unwrap().to_owned()
}
