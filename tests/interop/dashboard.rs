//! Tests the dashboard in headless Chromium, with the official buyer and seller.

use std::fs;

use serde_json::{Value, json};

use crate::{
    harness::{
        buyer::SdkBuyer,
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        seller::SdkSeller,
    },
    support::{
        admin::AdminTestClient,
        binary::{CommandOutput, TestHome},
        payment_fixture::{PaymentFixture, minutes_ago},
    },
};

const HOSTILE_MARKUP: &str = "<img src=x onerror=alert(1)><b>Best</b> prices";

/// Runs `scenario` of `dashboard.mjs`, which fails on any error or dialog in the page, and returns its report.
fn run_browser_scenario(admin: &AdminTestClient, scenario: &[&str]) -> Value {
    let environment = InteropEnvironment::new();
    let script = format!("{SOURCE_DIRECTORY}/sdk/dashboard.mjs");
    let mut command = environment.build_command(&[&["node", &script, &admin.address], scenario].concat());
    CommandOutput::capture(command.env("ADMIN_TOKEN", &admin.token)).assert_exit_code(0).parse_json()
}

#[tokio::test(flavor = "multi_thread")]
async fn payment_approved_in_the_browser_succeeds_on_retry() {
    let seller = SdkSeller::start().await;
    let home = seller.create_home("payments.strategy = 'strict'");
    let (proxy, admin) = home.start_proxy_with_admin(&[]);
    let assert_purchases =
        |count, outcomes: &[_]| SdkBuyer::Fetch.run_purchases(&proxy, "/exact", count, 1).assert_outcomes(outcomes);
    assert_purchases(1, &[("host_untrusted", 1)]);
    seller.assert_paid(&home, 0).await;

    let confirmation = run_browser_scenario(&admin, &["answer", "Approve once"]);
    assert_eq!(confirmation, "Approved one payment of $0.01 to seller.test. The agent can retry now.");
    assert_purchases(2, &[("paid", 1), ("host_untrusted", 1)]);

    run_browser_scenario(&admin, &["answer", "Allow for 24h", "0.02"]);
    assert_purchases(3, &[("paid", 2), ("host_untrusted", 1)]);

    run_browser_scenario(&admin, &["answer", "Approve and trust host"]);
    assert_purchases(2, &[("paid", 2)]);
    seller.assert_paid(&home, 5).await;
}

#[test]
fn seller_supplied_markup_is_rendered_as_text() {
    let home = TestHome::with_policy("");
    let listing = json!({ "services": [{ "name": HOSTILE_MARKUP, "category": "search", "domain": "shop.test", "description": HOSTILE_MARKUP }] });
    fs::write(home.file_path("services.yml"), listing.to_string()).unwrap();
    home.run(&["routescore", "import", home.file_path("services.yml").to_str().unwrap()]).assert_exit_code(0);
    home.insert_payments(&[
        PaymentFixture::new("shop.test", 1, minutes_ago(1)).with_receipt(format!("{HOSTILE_MARKUP}\u{202e}"))
    ]);
    let (_ui, admin) = home.start_ui(&[]);

    for (page, expected_count) in [("scores?view=catalog&q=shop.test", 2), ("scores/shop.test", 2), ("payments/1", 3)] {
        let report = run_browser_scenario(&admin, &["read", page]);
        let text = report["text"].as_str().unwrap();
        // `markup` is the number of DOM elements that the seller's text created.
        assert_eq!((text.matches(HOSTILE_MARKUP).count(), &report["markup"]), (expected_count, &json!(0)), "{text}");
        assert!(!text.contains('\u{202e}'));
    }
}

#[test]
fn every_page_renders_with_and_without_data_at_phone_width() {
    let home = TestHome::empty();
    for flags in [&["--demo"][..], &["--project", home.file_path("").to_str().unwrap()]] {
        let (mut ui, admin) = home.start_ui(flags);
        assert_eq!(run_browser_scenario(&admin, &["tour"]), json!({ "problems": [] }), "{flags:?}");
        ui.send_signal(rustix::process::Signal::TERM);
        ui.wait_for_exit();
    }
}

#[test]
fn pause_command_check_and_export_work_by_keyboard() {
    let home = TestHome::with_policy("");
    home.insert_payments(&[PaymentFixture::new("shop.test", 1, minutes_ago(1))]);
    let (_ui, admin) = home.start_ui(&[]);

    let report = run_browser_scenario(&admin, &["keyboard"]);

    assert_eq!(home.run_json(&["spend"])["paused"], true);
    assert_eq!(report["focused"], "Resume payments");
    assert!(report["verdict"].as_str().unwrap().starts_with("Approval required."), "{report}");
    assert_eq!(report["csv"], home.run(&["payments", "list", "--csv"]).stdout);
}
