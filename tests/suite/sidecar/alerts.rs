//! Alerts from the proxy to a webhook on loopback.

use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    net::TcpStream,
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use base64::prelude::*;
use futures_util::future::join_all;
use http::Response;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    binary::{CommandOutput, ProxyProcess, TestHome},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    wait_until,
    x402::*,
};

/// The part of the webhook's URL that must never be logged.
const WEBHOOK_PATH: &str = "/hooks/sesame";

/// Starts a webhook that answers with each of `statuses` in turn, and then with 200.
async fn start_webhook(statuses: &'static [u16]) -> MockOrigin {
    let request_count = AtomicUsize::new(0);
    MockOrigin::start_with_handler(OriginProtocol::Http1, move |_| {
        let status = statuses.get(request_count.fetch_add(1, SeqCst)).unwrap_or(&200);
        Response::builder().status(*status).body(build_full_body("ok")).unwrap()
    })
    .await
}

fn create_home(webhook: &MockOrigin, rules: &str) -> TestHome {
    TestHome::with_policy(&format!("alerts.webhook = '{}'\n{rules}", webhook.url("chat.test/hooks/sesame")))
}

/// Returns every alert that `webhook` received. One post may hold several, separated by blank lines.
fn list_alerts(webhook: &MockOrigin) -> Vec<String> {
    let get_text = |body: &[u8]| serde_json::from_slice::<Value>(body).unwrap()["text"].as_str().unwrap().to_owned();
    let texts: Vec<_> = webhook.received_requests().iter().map(|request| get_text(request.body())).collect();
    texts.iter().flat_map(|text| text.split("\n\n")).map(String::from).collect()
}

/// Stops `proxy`, which first posts its queued alerts, and returns its log.
fn stop_proxy(mut proxy: ProxyProcess) -> String {
    proxy.send_signal(Signal::TERM);
    assert!(proxy.wait_for_exit().success());
    proxy.log()
}

#[tokio::test(flavor = "multi_thread")]
async fn two_proxies_post_one_redacted_approval_alert() {
    let webhook = start_webhook(&[]).await;
    let seller = MockOrigin::start_seller().await;
    let home = create_home(&webhook, "");
    let proxies = [home.start_proxy(), home.start_proxy()];
    let clients = proxies.each_ref().map(ProxyProcess::build_client);

    let target = seller.url("seller.test/a/sk-A1b2C3d4E5f6G7h8");
    let target = format!("{target}/www.evil.test?price=100000");
    let refusals = join_all((0..8).map(|number| fetch_with_payment(&clients[number % 2], &target))).await;
    let id = refusals[0].approval_id();
    assert_eq!(send_payment(&clients[1], &target, &sign_payment_cents(10)).await.approval_id(), id);

    wait_until("the alert is posted", || list_alerts(&webhook).pop());

    let logs = proxies.map(stop_proxy).concat();
    let [alert] = &list_alerts(&webhook)[..] else { panic!("{:?}", list_alerts(&webhook)) };
    let expected_prefix =
        "Approval needed: default asks to pay 0.10 USD to seller[.]test/a/*/www[.]evil[.]test\n0.10 USD to";
    assert!(alert.starts_with(expected_prefix), "{alert}");
    assert!(alert.ends_with(&format!("sentinel approve {id}")), "{alert}");
    assert!(!alert.contains("price"), "{alert}\n{logs}");
    assert!(!logs.contains("sesame"), "{alert}\n{logs}");
    assert_eq!(webhook.received_requests()[0].uri().path(), WEBHOOK_PATH);
    assert_eq!(seller.paid_request_count(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_proxies_post_one_warning_per_budget() {
    let webhook = start_webhook(&[]).await;
    let seller = MockOrigin::start_seller().await;
    let rules =
        "payments.max_daily = 0.3\npayments.unknown.max_daily = 0.25\nagents.bot = { token = 't', max_daily = 0.28 }";
    let home = create_home(&webhook, rules);
    let proxies = [home.start_proxy(), home.start_proxy()];
    let clients = proxies.each_ref().map(|proxy| proxy.build_client_with("bot:t@", "http/1.1"));

    let targets: Vec<_> = (0..25).map(|number| seller.url(&format!("seller.test/{number}"))).collect();
    let payments =
        targets.iter().zip(clients.iter().cycle()).map(|(target, client)| send_payment_cents(client, target, 1));
    assert_eq!(join_all(payments).await, ["200"; 25]);

    wait_until("the alerts are posted", || (list_alerts(&webhook).len() >= 3).then_some(()));

    assert_eq!(proxies.map(stop_proxy).concat().matches("budget_warning").count(), 3);
    let mut posted_alerts = list_alerts(&webhook);
    posted_alerts.sort();
    let expected = [
        "0.20 of 0.25 USD is spent from the daily trial pool for unknown hosts; 0.05 USD is left.",
        "0.23 of 0.28 USD is spent from the daily budget of agent bot; 0.05 USD is left.",
        "0.24 of 0.30 USD is spent from the daily budget; 0.06 USD is left.",
    ];
    assert_eq!(posted_alerts, expected.map(|text| format!("Budget warning: {text}")));
}

#[tokio::test(flavor = "multi_thread")]
async fn posts_model_budget_warnings() {
    let webhook = start_webhook(&[]).await;
    let usage = json!({ "prompt_tokens": 1000, "completion_tokens": 0 });
    let reply = json!({ "model": "m", "choices": [], "usage": usage }).to_string();
    let provider =
        MockOrigin::start_with_handler(OriginProtocol::Http1, move |_| Response::new(build_full_body(reply.clone())))
            .await;
    let rules = "models = { max_daily = 0.5, prices.m = { input = 100, output = 0 } }\n\
                 agents.bot = { token = 't', model_max_daily = 0.6 }";
    let home = create_home(&webhook, rules);
    let proxies = [home.start_proxy(), home.start_proxy()];

    for proxy in proxies.iter().cycle().take(5) {
        let request = proxy.build_client_with("bot:t@", "http/1.1").post(provider.url("a.test/v1/chat/completions"));
        assert_eq!(TestResponse::fetch(request.json(&json!({ "model": "m", "messages": [] }))).await.status, 200);
    }

    wait_until("the alerts are posted", || (list_alerts(&webhook).len() >= 2).then_some(()));
    assert_eq!(proxies.map(stop_proxy).concat().matches("budget_warning").count(), 2);

    let mut posted_alerts = list_alerts(&webhook);
    posted_alerts.sort();
    let expected = [
        "0.40 of 0.50 USD is spent from the daily model budget; 0.10 USD is left.",
        "0.50 of 0.60 USD is spent from the daily model budget of agent bot; 0.10 USD is left.",
    ];
    assert_eq!(posted_alerts, expected.map(|text| format!("Budget warning: {text}")));
}

#[tokio::test(flavor = "multi_thread")]
async fn logs_budget_warning_without_webhook() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.1"));
    let proxy = home.start_proxy();
    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("seller.test/"), 8).await, "200");
    let event = proxy.wait_for_log_event("event", "budget_warning");
    assert_eq!([&event["budget"], &event["spent_usd"], &event["limit_usd"]], ["daily", "0.08", "0.10"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn run_posts_pending_warning_before_exit() {
    let webhook = start_webhook(&[503]).await;
    let seller = MockOrigin::start_echo(OriginProtocol::Plaintext).await;
    let home = create_home(&webhook, TRUSTED_SELLER_POLICY);

    let payment = encode_json_header(&sign_payment_cents(9));
    // The test pays on the agent's behalf, and then lets the agent exit while the alert still awaits its retry.
    let mut command =
        home.build_command(&["run", "--no-isolate", "--budget", "0.1", "--", "sh", "-c", "echo $HTTP_PROXY; cat"]);
    let mut agent = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let proxy_url = BufReader::new(agent.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (credentials, address) = proxy_url.trim_start_matches("http://").split_once('@').unwrap();
    let url = seller.url("seller.test");
    let credentials = BASE64_STANDARD.encode(credentials);
    let head = format!("proxy-authorization: Basic {credentials}\r\npayment-signature: {payment}");
    let mut tcp = TcpStream::connect(address).unwrap();
    write!(tcp, "GET {url} HTTP/1.0\r\n{head}\r\n\r\n").unwrap();
    assert!(io::read_to_string(tcp).unwrap().ends_with("ok"));
    assert!(agent.wait().unwrap().success());

    let run = home.wait_for_payments()[0]["runs"][0].as_str().unwrap().to_owned();
    let warning = format!("Budget warning: 0.09 of 0.10 USD is spent from the budget of run {run}; 0.01 USD is left.");
    assert_eq!(list_alerts(&webhook), [warning.as_str(); 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn retries_rate_limited_webhook_and_logs_missing_one() {
    let webhook = start_webhook(&[429, 404]).await;
    let seller = MockOrigin::start_seller().await;
    let home = create_home(&webhook, "");
    let proxy = home.start_proxy();

    fetch_with_payment(&proxy.build_client(), &seller.url("seller.test/?price=100000")).await.approval_id();
    assert!(proxy.wait_for_log_event("event", "alert_failed")["message"].as_str().unwrap().contains("answered 404"));
    assert!(!stop_proxy(proxy).contains("sesame"));

    let [first, retry] = &list_alerts(&webhook)[..] else { panic!("{:?}", list_alerts(&webhook)) };
    assert_eq!(first, retry);
}

#[tokio::test(flavor = "multi_thread")]
async fn unresponsive_webhook_does_not_block_payments() {
    let webhook = MockOrigin::start_streaming(OriginProtocol::Http1, |_| std::future::pending()).await;
    let seller = MockOrigin::start_seller().await;
    let home = create_home(&webhook, &format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.1"));
    let proxy = home.start_proxy();
    let target = seller.url("seller.test/");

    assert_eq!(send_payment_cents(&proxy.build_client(), &target, 8).await, "200");

    wait_until("the proxy connects to the webhook", || (webhook.connection_count() > 0).then_some(()));
    assert_eq!(send_payment_cents(&proxy.build_client(), &target, 1).await, "200");
    assert!(!proxy.log().contains("alert_failed"));
    assert!(stop_proxy(proxy).contains("Stopped before the webhook had accepted every alert"));
}

#[tokio::test(flavor = "multi_thread")]
async fn reads_webhook_url_from_file_or_variable_and_hides_it_from_agent() {
    let webhook = start_webhook(&[403]).await;
    let home = TestHome::with_policy("");

    assert!(home.run(&["test-alert"]).assert_exit_code(1).stderr.contains("no webhook"));
    let webhook_url = webhook.url("chat.test/hooks/sesame");
    fs::write(home.file_path("hook"), format!("\u{feff}{webhook_url}\r\n")).unwrap();
    home.write_policy("alerts.webhook_file = 'hook'");
    assert_eq!(home.run(&["test-alert"]).assert_exit_code(1).stderr, "error: the webhook answered 403 Forbidden\n");

    home.write_policy("alerts.webhook_env = 'CHAT_HOOK'");
    let run = |args: &[&str]| {
        CommandOutput::capture(home.build_command(args).env("CHAT_HOOK", &webhook_url)).assert_exit_code(0).stdout
    };
    run(&["test-alert"]);
    assert_eq!(
        webhook.received_requests().iter().map(|request| request.uri().path()).collect::<Vec<_>>(),
        [WEBHOOK_PATH; 2]
    );

    let environment = run(&["run", "--no-isolate", "--", "env"]);
    assert!(environment.contains("HTTPS_PROXY="));
    assert!(!environment.contains("sesame"));
}
