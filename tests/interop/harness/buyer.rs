//! Runs buyers that are built on the official x402 SDKs.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::{environment::InteropEnvironment, seller::SELLER_URL};
use crate::support::binary::{CommandOutput, ProxyProcess, TestHome};

const SET_GLOBAL_PROXY: &str = "data:text/javascript,import http from 'node:http'; http.setGlobalProxyFromEnv()";

/// The HTTP client that a buyer uses.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SdkBuyer {
    /// Node's `fetch`.
    Fetch,
    /// Python's `requests`.
    Requests,
    /// The SDK's ready-made `x402HttpxClient`.
    Httpx,
    /// Node's `fetch`, in a program that calls `http.setGlobalProxyFromEnv` itself.
    FetchProxied,
    /// httpx, with the proxy set on its inner transport.
    HttpxProxied,
}

/// The JSON report that a buyer prints.
#[derive(Debug, Deserialize)]
pub(crate) struct PurchaseResults {
    /// The number of payments that the buyer signed, whether or not they were forwarded.
    #[serde(rename = "signed")]
    pub signed_count: u64,
    results: Vec<PurchaseResponse>,
}

#[derive(Debug, Deserialize)]
struct PurchaseResponse {
    /// `None` if the request failed without a response, in which case `body` is the error.
    status: Option<u16>,
    body: String,
}

/// A buyer's command line, and the environment that it runs in.
pub(crate) struct BuyerCommand<'a> {
    environment: &'a InteropEnvironment,
    argv: Vec<String>,
}

impl SdkBuyer {
    /// The buyers that contain no proxy configuration.
    pub(crate) const UNMODIFIED_CLIENTS: [Self; 3] = [Self::Fetch, Self::Requests, Self::Httpx];

    /// Buys `path` from the seller `count` times through `proxy`, with up to `concurrency` requests in flight.
    pub(crate) fn run_purchases(
        self,
        proxy: &ProxyProcess,
        path: &str,
        count: u64,
        concurrency: u64,
    ) -> PurchaseResults {
        let environment = InteropEnvironment::new();
        let command = self.build_command(&environment, &format!("{SELLER_URL}{path}"), count, concurrency);
        environment.run_through_proxy(proxy, &command.build_argv(&[])).into()
    }

    /// Builds the command that buys `url` `count` times, with up to `concurrency` requests in flight.
    pub(crate) fn build_command<'a>(
        self,
        environment: &'a InteropEnvironment,
        url: &str,
        count: u64,
        concurrency: u64,
    ) -> BuyerCommand<'a> {
        let get_script_path = |name| format!("{}/sdk/{name}", environment.source_directory);
        let build_python_argv = |library: &str| vec!["python".into(), get_script_path("buyer.py"), library.into()];
        let program = match self {
            Self::Fetch => vec!["node".into(), get_script_path("buyer.mjs")],
            Self::Requests => build_python_argv("requests"),
            Self::Httpx => build_python_argv("httpx"),
            Self::FetchProxied => {
                vec!["node".into(), "--import".into(), SET_GLOBAL_PROXY.into(), get_script_path("buyer.mjs")]
            }
            Self::HttpxProxied => build_python_argv("httpx-proxied"),
        };
        BuyerCommand {
            environment,
            argv: [program, vec![url.into(), count.to_string(), concurrency.to_string()]].concat(),
        }
    }
}

impl BuyerCommand<'_> {
    /// Runs the buyer under `launcher`, such as `sentinel run --`.
    #[track_caller]
    pub(crate) fn run_with_launcher(&self, home: &TestHome, launcher: &[&str]) -> PurchaseResults {
        self.environment.run_with_home(home, &self.build_argv(launcher)).into()
    }

    fn build_argv<'a>(&'a self, launcher: &[&'a str]) -> Vec<&'a str> {
        launcher.iter().copied().chain(self.argv.iter().map(String::as_str)).collect()
    }
}

impl From<CommandOutput> for PurchaseResults {
    #[track_caller]
    fn from(output: CommandOutput) -> Self {
        serde_json::from_value(output.assert_exit_code(0).parse_json()).unwrap()
    }
}

impl PurchaseResults {
    /// Parses the body of the first response as JSON.
    pub(crate) fn parse_first_body(&self) -> Value {
        serde_json::from_str(&self.results[0].body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Counts the purchases by outcome: `paid`, sentinel's refusal code, or else the status and body.
    pub(crate) fn count_outcomes(&self) -> BTreeMap<String, u64> {
        let mut outcomes = BTreeMap::new();
        for PurchaseResponse { status, body } in &self.results {
            let code =
                serde_json::from_str::<Value>(body).ok().and_then(|body| Some(body["code"].as_str()?.to_owned()));
            let outcome = match (status, code) {
                (Some(200), _) => "paid".into(),
                (_, Some(code)) => code,
                _ => format!("{status:?} {body}"),
            };
            *outcomes.entry(outcome).or_default() += 1;
        }
        outcomes
    }

    /// Asserts that the outcomes and their counts are exactly `expected`.
    #[track_caller]
    pub(crate) fn assert_outcomes(&self, expected: &[(&str, u64)]) {
        let outcomes = self.count_outcomes();
        println!("{outcomes:?}, and the buyer signed {}", self.signed_count);
        assert_eq!(outcomes, expected.iter().map(|(outcome, count)| (outcome.to_string(), *count)).collect());
    }

    pub(crate) fn merge(mut self, additional: Self) -> Self {
        self.signed_count += additional.signed_count;
        self.results.extend(additional.results);
        self
    }
}
