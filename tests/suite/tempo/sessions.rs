//! An MPP session counts as the greater of its deposits and its highest voucher.

use std::sync::atomic::Ordering::SeqCst;

use super::{Fixture, RECORDINGS, get_payload_field};
use crate::support::{
    binary::TestHome,
    origin::OriginProtocol,
    raw::{CHUNKED_RESPONSE_HEAD, ManualOrigin, RawHttpConnection},
    x402::TRUSTED_SELLER_POLICY,
};

/// The indexes of the credentials in the recording `session`. Each deposit is three cents.
const OPEN: usize = 0;
const TWO_CENT_VOUCHER: usize = 1;
const THREE_CENT_VOUCHER: usize = 2;
const TOP_UP: usize = 3;
const FOUR_CENT_VOUCHER: usize = 4;

#[tokio::test(flavor = "multi_thread")]
async fn only_session_deposits_add_to_spend() {
    let fixture = Fixture::start(TRUSTED_SELLER_POLICY).await;
    fixture.fetch_challenge("session").await;
    let mut totals = Vec::new();
    for index in 0..RECORDINGS["session"].credentials.len() {
        assert_eq!(fixture.replay_credential("session", index).await, "200");
        totals.push(fixture.home.get_daily_spend());
    }
    assert_eq!(totals, ["0.03", "0.03", "0.03", "0.06", "0.06", "0.06"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn counted_deposit_stays_spendable_after_budget_is_exhausted() {
    let fixture = Fixture::start(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.03")).await;
    assert_eq!(fixture.replay_credential("session", OPEN).await, "200");

    for index in [TWO_CENT_VOUCHER, THREE_CENT_VOUCHER] {
        assert_eq!(fixture.fetch_challenge("session").await.status, 402);
        assert_eq!(fixture.replay_credential("session", index).await, "200");
    }
    assert_eq!(fixture.fetch_challenge("session").await.outcome_code(), "daily_budget_exceeded");

    for index in [TOP_UP, FOUR_CENT_VOUCHER] {
        assert_eq!(fixture.replay_credential("session", index).await, "daily_budget_exceeded");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn approved_deposit_covers_vouchers_until_pause() {
    let fixture = Fixture::start("payments.strategy = 'strict'").await;
    let refusal = fixture.send_credential("session", &RECORDINGS["session"].credentials[OPEN]).await;
    fixture.home.run_as_admin(&["approve", &refusal.approval_id()]);
    assert_eq!(fixture.replay_credential("session", OPEN).await, "200");
    assert_eq!(fixture.replay_credential("session", TWO_CENT_VOUCHER).await, "200");
    assert_eq!(fixture.replay_credential("session", TOP_UP).await, "host_untrusted");

    fixture.home.run_as_admin(&["pause"]);
    assert_eq!(fixture.replay_credential("session", THREE_CENT_VOUCHER).await, "paused");
}

#[tokio::test(flavor = "multi_thread")]
async fn voucher_on_unseen_channel_counts_cumulative_amount() {
    let fixture = Fixture::start(TRUSTED_SELLER_POLICY).await;
    // The voucher is for four cents, which is more than the challenge quotes.
    fixture.fetch_challenge("session").await;
    for index in [FOUR_CENT_VOUCHER, TWO_CENT_VOUCHER] {
        assert_eq!(fixture.replay_credential("session", index).await, "200");
        assert_eq!(fixture.home.get_daily_spend(), "0.04");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn accepts_access_key_voucher_only_within_counted_deposit() {
    let fixture = Fixture::start(TRUSTED_SELLER_POLICY).await;
    let name = "access-key-session";
    assert_eq!(fixture.replay_credential(name, TWO_CENT_VOUCHER).await, "challenge_not_seen");
    assert_eq!(fixture.replay_credential(name, OPEN).await, "200");
    assert_eq!(fixture.replay_credential(name, TWO_CENT_VOUCHER).await, "200");
    assert_eq!(fixture.home.get_daily_spend(), "0.03");
}

#[tokio::test(flavor = "multi_thread")]
async fn never_substitutes_failed_session_credential_for_later_one() {
    let fixture = Fixture::start(TRUSTED_SELLER_POLICY).await;
    fixture.paid_status.store(503, SeqCst);
    let credentials = &RECORDINGS["session"].credentials;
    for index in 0..credentials.len() {
        assert_eq!(fixture.replay_credential("session", index).await, "503");
    }
    assert_eq!(&fixture.list_received_credentials(), credentials);
}

#[tokio::test(flavor = "multi_thread")]
async fn second_open_for_undelivered_purchase_requires_approval() {
    let fixture = Fixture::start(TRUSTED_SELLER_POLICY).await;
    fixture.paid_status.store(503, SeqCst);
    assert_eq!(fixture.replay_credential("reopened", 0).await, "503");
    assert_eq!(fixture.replay_credential("reopened", 1).await, "payment_unresolved");
    assert_eq!(fixture.home.get_daily_spend(), "0.03");
    assert_eq!(fixture.list_received_credentials().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_deposit_once_at_node_and_in_credential_in_either_order() {
    for is_node_first in [true, false] {
        let fixture = Fixture::start("payments.strategy = 'explorer'").await;
        for (index, expected_total) in [(OPEN, "0.03"), (TOP_UP, "0.06")] {
            let transaction = get_payload_field("session", index, "transaction");
            if is_node_first {
                assert_eq!(fixture.send_transaction(&transaction).await, "200");
                assert_eq!(fixture.home.get_daily_spend(), expected_total);
            }
            assert_eq!(fixture.replay_credential("session", index).await, "200");
            assert_eq!(fixture.send_transaction(&transaction).await, "200");
            assert_eq!(fixture.home.get_daily_spend(), expected_total);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn payer_withdraws_deposit_without_approval() {
    let fixture = Fixture::start(&format!("{TRUSTED_SELLER_POLICY}payments.strategy = 'strict'")).await;
    assert_eq!(fixture.replay_credential("withdrawal", OPEN).await, "200");
    let [request_close, withdraw] = &RECORDINGS["withdrawal"].transactions[..] else {
        panic!("expected 2 transactions")
    };
    assert_eq!([fixture.send_transaction(request_close).await, fixture.send_transaction(withdraw).await], ["200"; 2]);
    assert_eq!(fixture.home.get_daily_spend(), "0.03");
}

#[tokio::test(flavor = "multi_thread")]
async fn abandoned_stream_does_not_block_next_session() {
    let seller = ManualOrigin::start(OriginProtocol::Http1).await;
    let home = TestHome::with_policy("payments.strategy = 'explorer'");
    let proxy = home.start_proxy();

    let mut open_streams = Vec::new();
    for open_credential in &RECORDINGS["reopened"].credentials {
        let mut client = RawHttpConnection::open(&proxy, &seller.origin).await;
        client.send_request_head("GET /stream", &format!("Authorization: {open_credential}\r\n")).await;
        let (mut stream, request) = seller.accept_request().await;
        assert_eq!(request.header("authorization"), Some(open_credential.as_str()));
        stream.send(CHUNKED_RESPONSE_HEAD).await;
        stream.send_chunk("data: token\n\n").await;
        assert_eq!(client.read_head().await.status(), 200);
        open_streams.push(stream);
    }
    assert_eq!(home.get_daily_spend(), "0.06");
}
