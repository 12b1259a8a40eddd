//! A Tempo transfer counts once, whether it arrives at a node, as a credential or as a hash.
//!
//! In `pull` mode, the credential contains a signed transaction for the seller to broadcast. In `push` mode, the client
//! sends the transaction to a node, and the credential contains its hash. A `proof` credential transfers nothing.

use std::sync::atomic::Ordering::SeqCst;

use super::{Fixture, RECORDINGS, decode_credential, encode_credential, get_payload_field};
use crate::support::x402::{TRUSTED_SELLER_POLICY, set_json_pointer};

#[tokio::test(flavor = "multi_thread")]
async fn counts_push_at_node_under_seller_policy() {
    let fixture = Fixture::start(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.05")).await;
    let transactions = &RECORDINGS["push"].transactions;
    // With no challenge, five cents to the unknown node exceed the trial limit.
    assert_eq!(fixture.send_transaction(&transactions[0]).await, "unknown_trial_exceeded");

    assert_eq!(fixture.fetch_challenge("push").await.status, 402);
    assert_eq!(fixture.send_transaction(&transactions[0]).await, "200");
    assert_eq!(fixture.home.get_daily_spend(), "0.05");
    assert_eq!(fixture.replay_credential("push", 0).await, "200");
    assert_eq!(fixture.send_transaction(&transactions[1]).await, "daily_budget_exceeded");

    let payments = fixture.home.wait_for_payments();
    assert_eq!(payments.len(), 1);
    assert_eq!([&payments[0]["host"], &payments[0]["basis"]], ["node.test", "trusted"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn challenge_approval_covers_one_push() {
    let fixture = Fixture::start("").await;
    fixture.home.run_as_admin(&["approve", &fixture.fetch_challenge("push").await.approval_id()]);
    let transactions = &RECORDINGS["push"].transactions;
    assert_eq!(fixture.send_transaction(&transactions[0]).await, "200");
    assert_eq!(fixture.replay_credential("push", 0).await, "200");
    assert_eq!(fixture.send_transaction(&transactions[1]).await, "unknown_trial_exceeded");
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_push_to_denied_node_for_trusted_seller() {
    let fixture = Fixture::start(&format!("{TRUSTED_SELLER_POLICY}payments.denied_domains = ['node.test']")).await;
    assert_eq!(fixture.fetch_challenge("push").await.status, 402);
    assert_eq!(fixture.send_transaction(&RECORDINGS["push"].transactions[0]).await, "host_denied");
}

#[tokio::test(flavor = "multi_thread")]
async fn second_push_for_undelivered_purchase_requires_approval() {
    let fixture = Fixture::start(TRUSTED_SELLER_POLICY).await;
    let transactions = &RECORDINGS["push"].transactions;
    fixture.paid_status.store(503, SeqCst);
    fixture.fetch_challenge("push").await;
    assert_eq!(fixture.send_transaction(&transactions[0]).await, "200");
    assert_eq!(fixture.replay_credential("push", 0).await, "503");
    assert_eq!(fixture.send_transaction(&transactions[1]).await, "payment_unresolved");

    fixture.paid_status.store(200, SeqCst);
    assert_eq!(fixture.replay_credential("push", 0).await, "200");
    assert_eq!(fixture.send_transaction(&transactions[1]).await, "200");
    assert_eq!(fixture.home.get_daily_spend(), "0.10");
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_unseen_hash_once_at_offered_price() {
    let fixture = Fixture::start(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.05")).await;
    assert_eq!(fixture.replay_credential("push", 0).await, "challenge_not_seen");

    fixture.fetch_challenge("push").await;
    let understated =
        set_json_pointer(decode_credential(&RECORDINGS["push"].credentials[0]), "/challenge/request/amount", "1");
    assert_eq!(
        fixture.send_credential("push", &encode_credential(&understated)).await.outcome_code(),
        "challenge_not_seen"
    );

    assert_eq!(fixture.replay_credential("push", 0).await, "200");
    assert_eq!(fixture.send_transaction(&RECORDINGS["push"].transactions[0]).await, "200");
    assert_eq!(fixture.replay_credential("push", 1).await, "daily_budget_exceeded");
    assert_eq!(fixture.home.get_daily_spend(), "0.05");
    assert_eq!(fixture.home.wait_for_payments().len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_transaction_whose_hash_was_counted_at_lower_amount() {
    let fixture = Fixture::start(TRUSTED_SELLER_POLICY).await;
    fixture.fetch_challenge("pull").await;
    fixture.fetch_challenge("push").await;
    let one_cent =
        set_json_pointer(decode_credential(&RECORDINGS["push"].credentials[0]), "/challenge/request/amount", "10000");
    assert_eq!(fixture.send_credential("pull", &encode_credential(&one_cent)).await.status, 200);
    assert_eq!(fixture.send_transaction(&RECORDINGS["push"].transactions[0]).await, "200");
    assert_eq!(fixture.home.get_daily_spend(), "0.06");
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_transaction_once_at_node_and_in_credential_in_either_order() {
    for (name, is_node_first) in [("pull", true), ("pull", false), ("split", true), ("access-key", false)] {
        let fixture = Fixture::start("payments.max_daily = 0.01").await;
        let transaction = get_payload_field(name, 0, "signature");
        if is_node_first {
            assert_eq!(fixture.send_transaction(&transaction).await, "200", "{name}");
        }
        assert_eq!(fixture.replay_credential(name, 0).await, "200", "{name}");
        assert_eq!(fixture.send_transaction(&transaction).await, "200", "{name}");
        assert_eq!(fixture.home.get_daily_spend(), "0.01", "{name}");
        assert_eq!(fixture.home.wait_for_payments().len(), 1, "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rejects_credential_reuse_at_second_seller() {
    let fixture = Fixture::start("").await;
    assert_eq!(fixture.replay_credential("pull", 0).await, "200");
    let request = fixture.client.get(fixture.seller.url("other.test/pull"));
    let response =
        super::TestResponse::fetch(request.header("authorization", &RECORDINGS["pull"].credentials[0])).await;
    assert_eq!(response.outcome_code(), "authorization_reused");
}

#[tokio::test(flavor = "multi_thread")]
async fn proof_needs_no_approval_but_respects_pause() {
    let fixture = Fixture::start("payments.strategy = 'strict'").await;
    assert_eq!(fixture.fetch_challenge("proof").await.status, 402);
    assert_eq!(fixture.replay_credential("proof", 0).await, "200");
    assert_eq!(fixture.home.wait_for_payments()[0]["basis"], "no_charge");
    fixture.home.run_as_admin(&["pause"]);
    assert_eq!(fixture.replay_credential("proof", 0).await, "paused");
}
