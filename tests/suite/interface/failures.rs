//! Pins the proxy's failure responses, and the log events of its abnormal conditions.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use rustix::process::Signal;

use super::{
    recorder::Recorder,
    responses::record_proxy_error,
    seller::{build_response, start_seller},
};
use crate::support::{
    binary::ProxyProcess,
    node::MockEvmNode,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    payment_fixture::{PaymentFixture, minutes_ago},
    wait_until,
    x402::{
        ATOMIC_UNITS_PER_CENT, TestResponse, build_402_response, build_offer, fetch_with_payment, send_get,
        set_json_pointer,
    },
};

#[tokio::test(flavor = "multi_thread")]
async fn failures_and_log_events_match_snapshot() {
    let seller = start_seller().await;
    let closing_origin = MockOrigin::start_raw(OriginProtocol::Plaintext, |_| async {}).await;
    let silent_origin = MockOrigin::start_streaming(OriginProtocol::Plaintext, |_| std::future::pending()).await;
    let webhook =
        MockOrigin::start_with_handler(OriginProtocol::Http1, |_| build_response(404, "{}").map(build_full_body)).await;
    let node = MockEvmNode::start().await;
    let policy = format!("{}alerts.webhook = '{}'\n", node.format_rpc_policy(), webhook.url("chat.test/hook"));
    let mut recorder = Recorder::new(&policy);
    recorder.project.home.insert_payments(&[PaymentFixture::new("expired.test", 1, minutes_ago(10))]);
    let mut proxy = recorder.project.home.start_proxy_with_args(&["--listen", "127.0.0.1:0", "--drain", "1s"]);
    let client = proxy.build_client();
    proxy.wait_for_log_event("event", "reconciled");

    for request in [
        client.get(closing_origin.url("closing.test/")),
        client.get(format!("https://{}/", closing_origin.authority("closing.test"))),
        client.get(seller.url("seller.test/a")).header("host", "other.test"),
        client.get(seller.url("seller.test/a")).header("payment-signature", "malformed"),
        client.get(format!("http://{}/", closing_origin.address)),
    ] {
        record_proxy_error(&mut recorder, &TestResponse::fetch(request).await);
    }
    send_get(&client, &seller.url("seller.test/unreadable")).await;
    send_get(&client, &seller.url("seller.test/mismatch")).await;
    fetch_with_payment(&client, &seller.url("seller.test/a?price=100000")).await;
    // The bytes after the CONNECT are a TLS record that holds no valid ClientHello.
    let mut stream = TcpStream::connect(proxy.address).unwrap();
    let connect = format!("CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n\r\n", seller.authority("seller.test"));
    stream.write_all(format!("{connect}\x16\x03\x01\x00\x04\x01\x00\x00\x00").as_bytes()).unwrap();
    proxy.wait_for_log_event("event", "handshake_failed");
    proxy.wait_for_log_event("event", "alert_failed");

    let home = &recorder.project.home;
    home.write_policy(&format!("{policy}payments.max_daily = 4"));
    proxy.wait_for_log_event("event", "policy_applied");
    home.write_policy("no_such_key = 1");
    proxy.wait_for_log_event("event", "policy_refused");
    home.write_policy(&policy);
    home.run_as_admin(&["ca", "rotate"]);
    proxy.wait_for_log_event("event", "ca_applied");
    fs::write(home.file_path("ca.pem"), "not a certificate").unwrap();
    proxy.wait_for_log_event("event", "ca_refused");

    let pending_request = tokio::spawn(client.get(silent_origin.url("silent.test/")).send());
    wait_until("the request has reached the silent origin", || (silent_origin.connection_count() > 0).then_some(()));
    proxy.send_signal(Signal::TERM);
    proxy.wait_for_exit();
    assert!(pending_request.await.unwrap().is_err());
    // `challenge_unread` reports an unparsable challenge, and `cut_off` reports requests aborted at shutdown.
    let event_names = [
        "alert_failed",
        "ca_applied",
        "ca_refused",
        "challenge_mismatch",
        "challenge_unread",
        "cut_off",
        "handshake_failed",
        "policy_applied",
        "policy_refused",
        "reconciled",
        "upstream_failed",
    ];
    recorder.record_log_events(&proxy.log(), &event_names);
    recorder.assert_snapshot("failures");
}

#[tokio::test(flavor = "multi_thread")]
async fn wallet_and_node_events_match_snapshot() {
    let seller = start_seller().await;
    let failing_node =
        MockOrigin::start_with_handler(OriginProtocol::Http1, |_| build_response(404, "{}").map(build_full_body)).await;
    let permit_seller = MockOrigin::start_with_handler(OriginProtocol::Http1, |_| {
        build_402_response(&[set_json_pointer(
            build_offer(ATOMIC_UNITS_PER_CENT),
            "/extra/assetTransferMethod",
            "permit2",
        )])
    })
    .await;
    let unsignable_seller = MockOrigin::start_with_handler(OriginProtocol::Http1, |_| {
        build_402_response(&[set_json_pointer(build_offer(ATOMIC_UNITS_PER_CENT), "/scheme", "upto")])
    })
    .await;
    let mut recorder = Recorder::new(&format!(
        "wallet.key_file = 'wallet.key'\nrpc.base-sepolia = '{}'",
        failing_node.url("node.test/")
    ));
    let home = &recorder.project.home;
    fs::write(home.file_path("wallet.key"), format!("0x{:064x}", 1)).unwrap();
    home.insert_payments(&[PaymentFixture::new("expired.test", 1, minutes_ago(10))]);
    let proxy = home.start_proxy();
    for origin in [&seller, &permit_seller, &unsignable_seller] {
        send_get(&proxy.build_client(), &origin.url("seller.test/a")).await;
    }
    let event_names = ["reconcile_failed", "wallet_funding_unconfirmed", "wallet_node_failed", "wallet_unpaid"];
    record_events(&mut recorder, &proxy, &event_names);
    let report = recorder.project.run_json(&["reconcile"]);
    recorder.record_json("sentinel reconcile", &report);
    recorder.assert_snapshot("wallet_events");
}

#[tokio::test(flavor = "multi_thread")]
async fn admission_events_match_snapshot() {
    let seller = start_seller().await;
    let endpoints = [seller.url("primary.test/unavailable/"), seller.url("seller.test/fallback/")];
    let mut recorder = Recorder::new(&format!(
        "payments.approval_wait = '1s'\nnetwork.tunnel = ['tunnel.test']\n\
         routes = [{{ name = 'search', endpoints = {endpoints:?} }}]"
    ));
    let proxy = recorder.project.home.start_proxy();
    let client = proxy.build_client();
    send_get(&client, &seller.url("primary.test/unavailable/a?token=secret")).await;
    assert_eq!(
        fetch_with_payment(&client, &seller.url("held.test/a?price=100000")).await.outcome_code(),
        "unknown_trial_exceeded"
    );

    // After a policy edit denies a tunnel's host, the proxy closes the tunnel when the client next sends data.
    let mut tunnel = TcpStream::connect(proxy.address).unwrap();
    write!(tunnel, "CONNECT {0} HTTP/1.1\r\nHost: {0}\r\n\r\n", seller.authority("tunnel.test")).unwrap();
    tunnel.read_exact(&mut [0]).unwrap();
    recorder.project.home.write_policy("mode = 'monitor'\nnetwork.denied_domains = ['tunnel.test']");
    proxy.wait_for_log_event("event", "policy_applied");
    tunnel.write_all(b"data").unwrap();
    assert_eq!(fetch_with_payment(&client, &seller.url("waived.test/a?price=1000000")).await.outcome_code(), "200");
    let payments = recorder.project.home.wait_for_payments();
    recorder.record_json("sentinel payments list", &payments.into());
    proxy.wait_for_log_event("decision", "allow");
    record_events(&mut recorder, &proxy, &["decision", "held", "not_routed", "relay_ended"]);

    let restricted_proxy =
        recorder.project.home.start_proxy_with_args(&["--listen", "127.0.0.1:0", "--allow-clients", "10.0.0.0/8"]);
    let _connection = TcpStream::connect(restricted_proxy.address).unwrap();
    record_events(&mut recorder, &restricted_proxy, &["client_refused"]);
    recorder.assert_snapshot("admission_events");
}

#[tokio::test(flavor = "multi_thread")]
async fn ledger_outage_matches_snapshot() {
    let seller = start_seller().await;
    let mut recorder = Recorder::new("");
    let ledger_path = recorder.project.home.file_path("ledger.db");
    fs::write(&ledger_path, "not a database").unwrap();
    let proxy = recorder.project.home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("seller.test/a");
    record_proxy_error(&mut recorder, &fetch_with_payment(&client, &url).await);
    fs::remove_file(ledger_path).unwrap();
    recorder.project.run(&["spend"]).assert_exit_code(0);
    fetch_with_payment(&client, &url).await;
    record_events(&mut recorder, &proxy, &["ledger_failed", "ledger_recovered"]);
    recorder.assert_snapshot("ledger_outage");
}

/// Waits until `proxy` has logged each of `event_names`, then records them.
fn record_events(recorder: &mut Recorder, proxy: &ProxyProcess, event_names: &[&str]) {
    for name in event_names {
        proxy.wait_for_log_event("event", name);
    }
    recorder.record_log_events(&proxy.log(), event_names);
}
