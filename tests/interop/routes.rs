//! The official client makes 1,000 purchases while its seller is killed, with a failover route and without sentinel.

use std::{collections::HashSet, thread};

use crate::{
    harness::{
        buyer::{PurchaseResults, SdkBuyer},
        environment::InteropEnvironment,
        server::ExternalServer,
    },
    support::{binary::TestHome, origin::OriginProtocol},
};

const PURCHASE_COUNT: u64 = 1000;
const PAYMENTS_BEFORE_KILL: usize = 300;

/// Starts `fallback-seller.mjs`. `arguments` are the digit that its payee address repeats and, optionally, an
/// interval N at which one in every N unpaid requests fails.
async fn start_seller(arguments: &[&str]) -> ExternalServer {
    let script = format!("{}/sdk/fallback-seller.mjs", InteropEnvironment::new().source_directory);
    ExternalServer::start(OriginProtocol::Http1, &[&["node", &script], arguments].concat()).await
}

/// Kills `seller` while `buy` runs. Returns the buyer's results, and the request target of each paid request.
fn kill_seller_during(
    mut seller: ExternalServer,
    buy: impl FnOnce() -> PurchaseResults + Send,
) -> (PurchaseResults, Vec<String>) {
    thread::scope(|scope| {
        let buyer = scope.spawn(buy);
        let mut paid_targets: Vec<_> = (0..PAYMENTS_BEFORE_KILL).map(|_| seller.process.read_line()).collect();
        paid_targets.extend(seller.process.kill());
        drop(seller);
        (buyer.join().unwrap(), paid_targets)
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn route_fails_over_without_paying_twice() {
    let first_seller = start_seller(&["1"]).await;
    let mut second_seller = start_seller(&["2", "3"]).await;
    let mut third_seller = start_seller(&["3"]).await;
    let urls = [(&first_seller, "a.test"), (&second_seller, "b.test"), (&third_seller, "c.test")]
        .map(|(seller, host)| seller.origin.url(host));
    let home = TestHome::with_policy(&format!(
        "payments.trusted_domains = ['a.test', 'b.test', 'c.test']\npayments.max_daily = 20\n\
         routes = [{{ name = 'rivals', endpoints = {urls:?} }}]"
    ));

    let environment = InteropEnvironment::new();
    // The buyer replaces `NUMBER` with the sequence number of each purchase.
    let url = format!("{}exact?n=NUMBER", urls[0]);
    let buyer_command = SdkBuyer::Fetch.build_command(&environment, &url, PURCHASE_COUNT, 4);
    let (purchases, first_targets) =
        kill_seller_during(first_seller, || buyer_command.run_with_launcher(&home, &["sentinel", "run", "--"]));

    let paid_targets = [first_targets, second_seller.process.kill(), third_seller.process.kill()];
    let all_targets = paid_targets.concat();
    let payments = home.run_json(&["payments", "list", "--limit", "2000"]);
    let count_payments = |field: &str, value: &str| {
        payments.as_array().unwrap().iter().filter(|payment| payment[field] == value).count()
    };
    let outcomes = purchases.count_outcomes();
    let unsent_count = count_payments("state", "released");
    println!(
        "with sentinel: {outcomes:?}; payments at each seller {:?}; failed after payment {}; \
         unsent {unsent_count}; spend {} USD",
        paid_targets.each_ref().map(Vec::len),
        count_payments("delivery", "undelivered") - unsent_count,
        home.get_daily_spend(),
    );
    assert!(outcomes["paid"] * 100 >= PURCHASE_COUNT * 99);
    assert_eq!(all_targets.iter().collect::<HashSet<_>>().len(), all_targets.len(), "a purchase was paid for twice");
    assert!(paid_targets.iter().all(|targets| !targets.is_empty()));
    assert_eq!(count_payments("delivery", "delivered") as u64, outcomes["paid"]);

    // Without sentinel, the purchases after the kill fail.
    let only_seller = start_seller(&["1"]).await;
    let direct_url = format!("http://127.0.0.1:{}/exact?n=NUMBER", only_seller.port);
    let buyer_command = SdkBuyer::Fetch.build_command(&environment, &direct_url, PURCHASE_COUNT, 4);
    let (purchases, paid_targets) = kill_seller_during(only_seller, || buyer_command.run_with_launcher(&home, &[]));
    let delivered_count = purchases.count_outcomes()["paid"];
    println!(
        "without sentinel: {delivered_count} completed; failed after payment {}",
        paid_targets.len() as u64 - delivered_count
    );
    assert!(delivered_count < PURCHASE_COUNT / 2);
}
