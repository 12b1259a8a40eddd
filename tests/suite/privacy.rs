//! Places secrets in every part of every kind of request and response, and checks that none is stored or printed.

use std::{fs, path::Path};

use http::Response;
use rustix::process::Signal;
use serde_json::json;

use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

const SECRET: &str = "planted";

/// Starts a seller that takes its status from the last path segment and puts [`SECRET`] in every part of its response.
async fn start_seller() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        let status: u16 = request.uri().path().rsplit('/').next().unwrap().parse().unwrap();
        let mut response = match (has_payment_header(request), request.uri().path().contains("free")) {
            (false, false) => {
                let resource =
                    json!({ "url": request.uri().to_string(), "description": SECRET, "mimeType": "text/planted" });
                let challenge = set_json_pointer(build_challenge(&[build_offer_cents(1)]), "/resource", resource);
                Response::builder()
                    .status(402)
                    .header("payment-required", encode_json_header(&challenge))
                    .body(build_full_body(SECRET))
                    .unwrap()
            }
            _ => build_receipt_response(status, status == 200, SECRET),
        };
        for name in ["set-cookie", "content-type", "location"] {
            response.headers_mut().insert(name, "text/planted".parse().unwrap());
        }
        response
    })
    .await
}

/// Returns the path and contents of every file under `directory`.
fn read_files_recursively(directory: &Path) -> Vec<(String, Vec<u8>)> {
    let read_entry = |path: &Path| {
        if path.is_dir() {
            read_files_recursively(path)
        } else {
            vec![(path.display().to_string(), fs::read(path).unwrap())]
        }
    };
    fs::read_dir(directory).unwrap().flat_map(|entry| read_entry(&entry.unwrap().path())).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn no_secret_reaches_ledger_telemetry_logs_or_exports() {
    let seller = start_seller().await;
    let key = "07".repeat(32);
    let home = TestHome::with_policy(&format!(
        "telemetry.enabled = true\nagents.ann.token_env = 'TOKEN'\npayments.denied_domains = ['denied.test']\n\
         payments.mandate_signers = ['{}']\n\
         routes = [{{ name = 'r', endpoints = ['https://dead.test:1/', {{ url = '{}', secret_env = 'TOKEN' }}] }}]",
        sentinel_config::keys::parse_hex_signer(&key).unwrap().address(),
        seller.url("standin.test/"),
    ));
    let run_command = |line: &str| {
        let mut command = home.build_command(&line.split(' ').collect::<Vec<_>>());
        let keys = ["MANDATE", "ATTEST", "DIRECTORY"].map(|kind| (format!("SENTINEL_{kind}_KEY"), &key));
        CommandOutput::capture(command.envs(keys).current_dir(home.file_path(""))).assert_exit_code(0)
    };
    let created = run_command("--json mandate create --agent ann --cap 1 --domains s.test").parse_json();
    let mandate = created["header"].as_str().unwrap().to_owned();

    let mut command = home.build_command(&["--json", "proxy", "--listen", "127.0.0.1:0"]);
    command.env("TOKEN", "planted-token");
    let mut proxy = crate::support::binary::ProxyProcess::start(command);
    let client = proxy.build_client_with("ann:planted-token@", "http/1.1");

    // Send unpaid, malformed and paid requests that together produce every kind of outcome.
    let targets = [
        "s.test/free/200",
        "s.test/free/500",
        "s.test/200",
        "s.test/500",
        "s.test/402",
        "denied.test/200",
        "s.test/planted0123456789ABCDEF/200",
    ];
    let urls = targets
        .map(|target| seller.url(target))
        .into_iter()
        .chain(["https://dead.test:1/200".into(), "https://gone.test:1/200".into()]);
    let mut secrets = vec![
        SECRET.to_owned(),
        key.clone(),
        decode_json_header(&mandate)["signature"].as_str().unwrap()[2..].to_owned(),
    ];
    let mut outcomes = std::collections::BTreeSet::new();
    for url in urls {
        let payments = [1, 5, 99]
            .map(|cents| set_json_pointer(sign_payment_cents(cents), "/resource/url", format!("{url}?q=planted")));
        secrets
            .extend(payments.iter().map(|payment| payment["payload"]["signature"].as_str().unwrap()[2..].to_owned()));
        let signed_headers = payments.iter().map(|payment| Some(encode_json_header(payment)));
        for payment in [None, Some(SECRET.into())].into_iter().chain(signed_headers) {
            let mut request =
                client.post(format!("{url}?q=planted&planted")).json(&json!({ "prompt": SECRET, "planted": 1 }));
            for name in ["authorization", "cookie", "x-api-key", "user-agent", "referer"] {
                request = request.header(name, SECRET);
            }
            if let Some(payment) = payment {
                request = request.header("payment-signature", payment);
            }
            outcomes.insert(TestResponse::fetch(request.header("sentinel-mandate", &mandate)).await.outcome_code());
        }
    }

    TestResponse::fetch(client.request("PLANTED".parse().unwrap(), seller.url("s.test/free/200"))).await;
    let expected = "200 402 500 above_quote connect_failed host_denied payment_malformed per_request_exceeded unknown_trial_exceeded";
    assert_eq!(outcomes, expected.split(' ').map(String::from).collect());

    proxy.send_signal(Signal::TERM);
    proxy.wait_for_exit();

    let receipt =
        json!({ "endpoint": "https://s.test/planted0123456789ABCDEF?q=planted", "amountUSDC": 1, "metadata": SECRET });
    fs::write(home.file_path("receipt.json"), receipt.to_string()).unwrap();
    run_command("x402-receipt ingest --file receipt.json");
    fs::remove_file(home.file_path("receipt.json")).unwrap();

    // Collect every report, every file in the home and the log.
    let reports = [
        "--json x402-receipt list",
        "--json payments list",
        "payments list --csv",
        "--json payments list --refused",
        "--json approvals",
        "--json spend",
        "--json mandate list",
        "--json telemetry events --limit 1000",
        "--json telemetry summary",
        "--json routescore list",
        "--json routescore explain s.test",
        "--json attest --out bundle.json",
        "--json directory build --include-private --out site",
    ];
    let mut artifacts: Vec<_> = reports.map(|line| (line.to_owned(), run_command(line).stdout.into_bytes())).into();
    artifacts.extend(read_files_recursively(&home.file_path("")));
    artifacts.push(("the log".into(), proxy.log().into_bytes()));
    let contains_text =
        |content: &[u8], text: &str| memchr::memmem::find(&content.to_ascii_lowercase(), text.as_bytes()).is_some();
    // The artifacts must contain the traffic, or the absence of secrets would prove nothing.
    for name in ["ledger.db", "bundle.json", "directory.json", "index.html", "--limit 1000", "the log"] {
        let has_traffic = artifacts
            .iter()
            .any(|(location, content)| location.ends_with(name) && contains_text(content, "standin.test"));
        assert!(has_traffic, "{name} does not contain the traffic");
    }

    for (location, content) in &artifacts {
        assert_eq!(secrets.iter().find(|secret| contains_text(content, secret)), None, "in {location}");
    }
}
