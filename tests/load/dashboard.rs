//! Times every admin endpoint on a ledger of a million payments.

use std::time::Instant;

use alloy_primitives::U256;
use jiff::SignedDuration;
use sentinel_core::{
    money::Usd,
    refusal::RefusalCode,
    score::{CallValue, DeliveryResult},
};
use serde_json::json;

use crate::support::{
    SeededRng,
    binary::TestHome,
    payment_fixture::{PaymentFixture, minutes_ago},
    x402::TestResponse,
};

const PAYMENT_COUNT: u64 = 1_000_000;
const BATCH_SIZE: u64 = 10_000;
const HISTORY_DAYS: u64 = 90;
const API_PATHS: &str = "status history history?days=90 decisions decisions?before_payment=5000&before_refusal=500 \
    payments payments?before=5000 payments?agent=agent-3 payments?host=host-7.test payments?host=none.test \
    payments?until=2020-01-01 payments/500000 undelivered undelivered?before=5000 approvals mandates scores \
    scores/host-7.test services routes policy plans";

/// Writes [`PAYMENT_COUNT`] payments by 20 agents to 200 hosts. One in 100 is undelivered, and there is one refusal for
/// every 10 payments.
fn populate_ledger(home: &TestHome) {
    let mut rng = SeededRng(1);
    let history_start = minutes_ago((HISTORY_DAYS * 24 * 60) as i64);
    let mut fixture = PaymentFixture::new("first.test", 1, history_start);
    for batch in 0..PAYMENT_COUNT / BATCH_SIZE {
        home.write_ledger(|transaction| {
            for number in batch * BATCH_SIZE..(batch + 1) * BATCH_SIZE {
                fixture.timestamp =
                    history_start + SignedDuration::from_secs((number * HISTORY_DAYS * 86_400 / PAYMENT_COUNT) as i64);
                fixture.payment.fingerprint = U256::from(number).into();
                fixture.payment.valid_before = Some(fixture.timestamp.as_second() as u64 + 60);
                fixture.receipt_transaction = (number % 100 != 0).then(|| fixture.payment.fingerprint.to_string());
                fixture.write_to_ledger(transaction)?;
                let host = format!("host-{}.test", rng.next_below(200));
                if number % 10 == 0 {
                    transaction.record_refusal(
                        &fixture.request,
                        None,
                        &RefusalCode::Paused.with_message("Payments are paused."),
                        fixture.timestamp,
                    )?;
                    let call_value = CallValue::Paid { usd: Usd::from_cents(1), is_testnet: false };
                    transaction.update_evidence(&host, |evidence| {
                        evidence.record_calls(call_value, DeliveryResult::Failed, 1, fixture.timestamp)
                    })?;
                }
                fixture.request.origin.endpoint.host = host.parse().unwrap();
                fixture.request.principal.agent = format!("agent-{}", rng.next_below(20)).parse().unwrap();
            }
            Ok(())
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn serves_every_admin_endpoint_with_a_million_payments() {
    let _test_lock = crate::acquire_test_lock().await;
    let home = TestHome::with_policy(
        "routes = [{ name = 'r', endpoints = ['https://host-1.test/', 'https://host-2.test/'] }]",
    );
    populate_ledger(&home);
    let (_proxy, admin) = home.start_proxy_with_admin(&["--project", home.file_path("").to_str().unwrap()]);
    let api_requests = API_PATHS.split_whitespace().map(|path| format!("GET /api/{path}"));
    for request_line in
        api_requests.chain(["GET /metrics", "POST /api/check", "POST /api/pause", "POST /api/resume"].map(String::from))
    {
        let mut durations = Vec::new();
        for _ in 0..5 {
            let request = admin
                .build_request(&request_line)
                .json(&json!({ "payment": { "domain": "host-7.test", "amount_usd": "0.01" } }));
            let start_time = Instant::now();
            assert_eq!(TestResponse::fetch(request).await.status, 200, "{request_line}");
            durations.push(start_time.elapsed());
        }
        durations.sort();
        println!("{request_line:<64} median {:>9.1?}  slowest {:>9.1?}", durations[2], durations[4]);
    }

    // The only payment to this host is the oldest, so the search scans every page.
    let start_time = Instant::now();
    let mut page = json!({ "payments": [], "next": i64::MAX });
    while page["payments"] == json!([]) {
        page = admin.get(&format!("payments?host=first.test&before={}", page["next"])).await;
    }
    assert_eq!((&page["payments"][0]["id"], &page["next"]), (&json!(1), &json!(null)));
    println!("a search of the whole history: {:.1?}", start_time.elapsed());

    let start_time = Instant::now();
    let mut line_count = 0;
    let mut export = admin.build_request("GET /api/payments.csv").send().await.unwrap();
    while let Some(chunk) = export.chunk().await.unwrap() {
        line_count += memchr::memchr_iter(b'\n', &chunk).count() as u64;
    }
    assert_eq!(line_count, PAYMENT_COUNT + 1);
    println!("an export of all payments: {:.1?}", start_time.elapsed());
}
