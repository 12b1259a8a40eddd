//! Mandate signatures interoperate with viem, and a mandate's cap limits the official client.

use serde_json::Value;

use crate::{
    harness::{
        buyer::SdkBuyer,
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        seller::SdkSeller,
    },
    support::binary::{CommandOutput, TestHome},
};

const CREATE_ARGUMENTS: [&str; 8] =
    ["mandate", "create", "--cap", "0.4", "--max-per-request", "0.01", "--domains", "seller.test,*.b.test"];

/// Runs `mandate.mjs` on `mandate.json`. `action` is `sign` or `verify`.
fn run_viem(environment: &InteropEnvironment, action: &str) -> Value {
    environment.run(&["node", &format!("{SOURCE_DIRECTORY}/sdk/mandate.mjs"), action, "mandate.json"]).parse_json()
}

#[test]
fn viem_verifies_a_mandate_signed_by_sentinel() {
    let environment = InteropEnvironment::new();
    let home = TestHome::empty();
    let mut command = home.build_command(&CREATE_ARGUMENTS);
    command
        .args(["--json", "--out"])
        .arg(environment.path().join("mandate.json"))
        .env("SENTINEL_MANDATE_KEY", "07".repeat(32));

    let created = CommandOutput::capture(&mut command).assert_exit_code(0).parse_json();
    let recovered = run_viem(&environment, "verify");

    assert_eq!(recovered["signer"], created["signer"]);
    assert_eq!(recovered["digest"], format!("0x{}", created["id"].as_str().unwrap()));
}

#[tokio::test(flavor = "multi_thread")]
async fn mandate_signed_by_viem_stops_concurrent_buyers_at_its_cap() {
    let environment = InteropEnvironment::new();
    let seller = SdkSeller::start().await;
    environment.write_file("mandate.json", TestHome::empty().run(&CREATE_ARGUMENTS).assert_exit_code(0).stdout);
    let signed = run_viem(&environment, "sign");
    let home = seller
        .create_home(&format!("payments.require_mandate = true\npayments.mandate_signers = [{}]", signed["signer"]));
    let mandate_path = environment.path().join("mandate.json");
    home.run_json(&[
        "mandate",
        "add",
        mandate_path.to_str().unwrap(),
        "--signature",
        signed["signature"].as_str().unwrap(),
    ]);

    let purchases = SdkBuyer::Fetch.run_purchases(&home.start_proxy(), "/exact", 200, 64);

    seller.assert_paid(&home, 40).await;
    purchases.assert_outcomes(&[("paid", 40), ("mandate_exhausted", 160)]);
}
