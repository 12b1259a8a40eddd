//! Tests of alert thresholds, queueing, retries and escaping.

use http::StatusCode;
use proptest::prelude::*;
use sentinel_core::testing::parse_usd;
use sentinel_test_util::build_proptest_config;

use super::{webhook::WebhookError, *};

fn build_daily_scope() -> BudgetScope {
    BudgetScope { kind: "daily", name: None, day: None }
}

fn check_threshold(limit: &str, spent: &str, added: &str) -> Option<Alert> {
    Alert::from_threshold_crossing(
        BudgetUsage { limit: parse_usd(limit), spent: parse_usd(spent) },
        parse_usd(added),
        build_daily_scope,
    )
}

fn build_approval_alert() -> Alert {
    let target = "api.seller.test/v1".into();
    let reason = "0.10 USD to api.seller.test is above the limit.".into();
    let agent = AgentName::default();
    let expires_at = Timestamp::UNIX_EPOCH;
    Alert::ApprovalRequest(ApprovalAlert {
        id: "7f3a9c".into(),
        agent,
        target,
        amount: parse_usd("0.1"),
        reason,
        expires_at,
    })
}

fn drain_queue(alerts: &AlertQueue) -> Vec<Alert> {
    let mut receiver = alerts.receiver.try_lock().unwrap();
    std::iter::from_fn(|| receiver.try_recv().ok()).map(|(alert, _)| alert).collect()
}

#[test]
fn warns_when_spending_reaches_threshold() {
    for (limit, spent, added, expected) in [
        ("1", "0.799999", "0.5", false),
        ("1", "0.8", "0.000001", true),
        ("1", "0.9", "0.1", false),
        ("1", "3", "3", true),
        ("1", "0.8", "0", false),
        ("0", "1", "1", false),
    ] {
        assert_eq!(check_threshold(limit, spent, added).is_some(), expected, "{spent} of {limit}, after {added}");
    }
}

#[test]
fn repeats_warning_only_after_limit_changes() {
    let alerts = AlertQueue::default();
    alerts.raise_alerts(
        [("1", "0.8"), ("1", "0.85"), ("2", "1.6")].map(|(limit, spent)| check_threshold(limit, spent, "0.1").unwrap()),
    );
    assert_eq!(
        message::format_alerts(drain_queue(&alerts).iter(), 0),
        "Budget warning: 0.80 of 1.00 USD is spent from the daily budget; 0.20 USD is left.\n\n\
         Budget warning: 1.60 of 2.00 USD is spent from the daily budget; 0.40 USD is left."
    );
}

#[test]
fn approval_flood_leaves_capacity_for_warnings() {
    let alerts = AlertQueue::default();
    alerts.raise_alerts(std::iter::repeat_n(build_approval_alert(), 1000).chain(check_threshold("1", "0.8", "0.1")));
    let queued = drain_queue(&alerts);
    assert_eq!((queued.len(), alerts.dropped_count.load(Relaxed)), (225, 776));
    assert!(matches!(queued.last(), Some(Alert::BudgetWarning(_))));
    assert_eq!(
        message::format_alerts(queued.iter().take(1), 776),
        "Approval needed: default asks to pay 0.10 USD to api[.]seller[.]test/v1\n\
         0.10 USD to api[.]seller[.]test is above the limit.\n\
         Until 1970-01-01 00:00 UTC: sentinel approve 7f3a9c\n\n\
         Alerts dropped because the queue was full: 776. See: sentinel approvals"
    );
}

#[test]
fn retries_only_transient_errors_a_bounded_number_of_times() {
    let list_retry_delays = |status, retry_after: Option<u64>| {
        let status = StatusCode::from_u16(status).unwrap();
        let retry_after = retry_after.map(Duration::from_secs);
        let error = WebhookError::Status { status, retry_after };
        (1..).map_while(|attempt| Some(error.get_retry_delay(attempt)?.as_secs())).collect::<Vec<_>>()
    };
    assert_eq!(list_retry_delays(503, None), [1, 2, 4, 8]);
    assert_eq!(list_retry_delays(429, Some(3)), [3, 3, 4, 8]);
    assert_eq!(list_retry_delays(429, Some(u64::MAX)), [60; 4]);
    assert!(list_retry_delays(404, None).is_empty() && list_retry_delays(302, Some(1)).is_empty());
}

proptest! {
    #![proptest_config(build_proptest_config(512))]

    #[test]
    fn threshold_is_crossed_exactly_once(
        limit in 1..2000u64,
        payments in proptest::collection::vec(0..300u64, 0..20),
    ) {
        let mut spent = 0;
        let mut crossings = 0;
        for amount in payments {
            spent += amount;
            let budget = BudgetUsage { limit: Usd::from_micros(limit), spent: Usd::from_micros(spent) };
            let alert = Alert::from_threshold_crossing(budget, Usd::from_micros(amount), build_daily_scope);
            crossings += usize::from(alert.is_some());
        }
        prop_assert_eq!(crossings, usize::from(spent * 5 >= limit * 4));
    }

    #[test]
    fn escaped_text_has_no_mention_link_or_newline(
        text in r"(<!channel>|<@U1>|@here|https://a\.test|www\.a\.co|\[a\]\(b\)|mailto:a|:tada:|&lt;|[\n`.:(]|\PC){0,60}",
    ) {
        let active_markup = regex::Regex::new(r"[<>@\n`]|\]\(|\.\p{Alphabetic}|:[^ )]").unwrap();
        let escaped = message::escape_chat_text(&text);
        prop_assert!(!active_markup.is_match(&escaped), "{escaped}");
    }
}
