//! Reconciliation against a real local chain and the official facilitator.

use sentinel_core::money::Usd;

use crate::{
    harness::{
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        server::ExternalServer,
    },
    support::{binary::TestHome, origin::OriginProtocol, wait_until, x402::TRUSTED_SELLER_POLICY},
};

#[tokio::test(flavor = "multi_thread")]
async fn reconciled_ledger_equals_the_payer_balance_decrease() {
    // Only the shell is killed after the test. The seller then sees its input close, and stops anvil.
    let script = format!("{SOURCE_DIRECTORY}/sdk/chain-seller.mjs");
    let mut seller = ExternalServer::start(OriginProtocol::Http1, &["sh", "-c", "node \"$0\"; exit", &script]).await;
    let node_url = seller.process.read_line();
    let address = seller.origin.address;
    // `sdk/chain-seller.mjs` defines the commands `settle` and `finalize`. `look` only reads the balance.
    let mut get_balance_decrease_after = |command| {
        seller.process.write_line(command);
        Usd::from_micros(seller.process.read_line().parse().unwrap()).to_string()
    };
    let home = TestHome::with_policy(&format!(
        "{TRUSTED_SELLER_POLICY}network.hosts.'seller.test' = '{address}'\nrpc.base-sepolia = '{node_url}'"
    ));

    // Buy twice from each route of `sdk/chain-seller.mjs`. Until reconciliation, every signed payment counts as spent.
    let proxy = home.start_proxy();
    let routes = ["failed", "claimed", "settled", "denied", "late"];
    let urls = routes.map(|route| [1, 2].map(|number| format!("https://seller.test/{route}?{number}"))).concat();
    let buyer_script = format!("{SOURCE_DIRECTORY}/sdk/chain-buyer.mjs");
    let argv: Vec<_> = ["node", &buyer_script].into_iter().chain(urls.iter().map(String::as_str)).collect();
    let output = InteropEnvironment::new().run_through_proxy(&proxy, &argv).assert_exit_code(0);
    println!("{}", output.stdout);

    let assert_states =
        |expected: [&str; 5]| assert_eq!(home.get_payment_column("state"), expected.map(|state| [state; 2]).concat());
    assert_states(["unknown", "settled", "settled", "unknown", "unknown"]);
    assert_eq!((home.get_daily_spend(), get_balance_decrease_after("look")), ("0.62".into(), "0.06".into()));
    drop(proxy);

    // The `late` authorizations have not expired, so they must not be released before the seller settles them.
    get_balance_decrease_after("finalize");
    home.run_json(&["reconcile"]);
    assert_eq!(home.get_payment_column("state")[8..], ["unknown"; 2], "unspent, but still spendable");
    assert_eq!(get_balance_decrease_after("settle"), "0.14");

    // The `failed` and `claimed` authorizations are released once they have expired.
    wait_until("every payment is reconciled", || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        get_balance_decrease_after("finalize");
        (home.run_json(&["reconcile"])["networks"][0]["open"] == 0).then_some(())
    });
    assert_states(["released", "released", "settled", "settled", "settled"]);
    let daily_spend = home.get_daily_spend();
    let balance_decrease = get_balance_decrease_after("look");
    println!("0.62 USD signed; the ledger has {daily_spend} USD, and the balance fell by {balance_decrease} USD");
    assert_eq!([daily_spend, balance_decrease], ["0.14"; 2]);
}
