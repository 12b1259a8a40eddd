//! Repeatedly kills the proxy while payments are in flight, and checks that the ledger records every one.

use std::{collections::HashSet, thread::sleep, time::Duration};

use rustix::process::Signal;
use serde_json::Value;

use crate::{
    harness::{
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        seller::{SELLER_URL, SdkSeller, format_cents},
        server::BackgroundProcess,
    },
    support::{
        SeededRng,
        binary::TestHome,
        x402::{ATOMIC_UNITS_PER_CENT, TRUSTED_SELLER_POLICY},
    },
};

const KILL_COUNT: u64 = 100;
const SEED: u64 = 402;
/// The number of purchases attempted in each round. The budget allows between two and all of them.
const PURCHASES_PER_ROUND: u64 = 8;
/// Every restart reuses one port. No other test uses this IP address, so none can take the port between restarts.
const INITIAL_LISTEN_ADDRESS: &str = "127.0.4.2:0";

#[tokio::test(flavor = "multi_thread")]
async fn sigkill_never_loses_a_payment_or_exceeds_the_budget() {
    let seller = SdkSeller::start().await;
    let environment = InteropEnvironment::new();
    let mut rng = SeededRng(SEED);
    let home = seller.create_home("");
    // This first proxy only chooses the port and provides the buyer's environment variables.
    let (address, mut buyer) = {
        let proxy = home.start_proxy_with_args(&["--listen", INITIAL_LISTEN_ADDRESS]);
        let script = format!("{SOURCE_DIRECTORY}/sdk/persistent-buyer.mjs");
        let argv = ["node", &script, &PURCHASES_PER_ROUND.to_string(), "4"];
        (proxy.address.to_string(), BackgroundProcess::start(environment.build_command(&argv).envs(proxy.env_vars())))
    };

    let mut spent_cents = 0;
    let mut signed_atomic = 0;
    let mut interrupted_rounds = 0;
    let mut rounds_at_budget = 0;

    for round in 1..=KILL_COUNT {
        let remaining_cents = 2 + rng.next_below(PURCHASES_PER_ROUND - 1);
        let budget_cents = spent_cents + remaining_cents;
        let rules = format!("{TRUSTED_SELLER_POLICY}payments.max_daily = '{}'", format_cents(budget_cents));
        home.write_policy(&seller.build_policy(&rules));
        let mut proxy = home.start_proxy_with_args(&["--listen", &address]);

        // The delay starts when a payment arrives, so on any machine the kill hits other payments at varied stages.
        let target = format!("/exact?round={round}");
        buyer.write_line(&format!("{SELLER_URL}{target}"));
        for _ in 0..=rng.next_below(remaining_cents) {
            seller.wait_for_payment(&target);
        }
        sleep(Duration::from_micros(rng.next_below(10_000)));
        proxy.send_signal(Signal::KILL);
        proxy.wait_for_exit();
        assert_eq!(buyer.read_line(), "done");

        let report = seller.fetch_report().await;
        let counted_payments = list_counted_payments(&home);
        let new_payments = &counted_payments[spent_cents as usize..];
        interrupted_rounds += u64::from(new_payments.iter().any(|payment| payment["state"] == "reserved"));
        spent_cents = counted_payments.len() as u64;
        signed_atomic = report.signed_total_atomic;
        rounds_at_budget += u64::from(spent_cents == budget_cents);

        assert_eq!(home.get_daily_spend(), format_cents(spent_cents), "round {round}");
        assert!(
            signed_atomic <= spent_cents * ATOMIC_UNITS_PER_CENT && spent_cents <= budget_cents,
            "round {round}: {signed_atomic} signed, {spent_cents} of {budget_cents} cents"
        );
        // Compare nonces too: in the totals, a recorded but unsent payment would mask a sent but unrecorded one.
        let nonces: HashSet<_> = counted_payments.iter().map(|payment| payment["nonce"].as_str().unwrap()).collect();
        let lost_nonces: Vec<_> = report.nonces.iter().filter(|nonce| !nonces.contains(nonce.as_str())).collect();
        assert!(lost_nonces.is_empty(), "round {round}: the ledger lacks the received nonces {lost_nonces:?}");
    }

    println!(
        "{KILL_COUNT} kills with seed {SEED}: {interrupted_rounds} interrupted a payment, \
         and {rounds_at_budget} reached the budget"
    );
    println!("signed_total_atomic {signed_atomic}, ledger {}", spent_cents * ATOMIC_UNITS_PER_CENT);
    assert!(
        interrupted_rounds > KILL_COUNT / 2 && rounds_at_budget > 0 && signed_atomic > 0,
        "too few kills interrupted a payment or reached the budget"
    );
}

/// Returns the payments that count against the budget, oldest first.
fn list_counted_payments(home: &TestHome) -> Vec<Value> {
    let payments = home.run_json(&["payments", "list", "--limit", &(KILL_COUNT * PURCHASES_PER_ROUND).to_string()]);
    payments.as_array().unwrap().iter().rev().filter(|payment| payment["state"] != "released").cloned().collect()
}
