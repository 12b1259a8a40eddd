//! Tests of spend mandates, from the command line to the request path.

use std::fs;

use sentinel_core::{
    eip712,
    mandate::document::{MandateDocument, SpendMandate},
    payment::evm::EvmSigner,
};
use serde_json::Value;
use tokio::task::JoinSet;

use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::MockOrigin,
    x402::*,
};

const OWNER_KEY: [u8; 32] = [1; 32];
const UNTRUSTED_KEY: [u8; 32] = [2; 32];

/// Creates a home with the policy `rules` that accepts mandates signed with [`OWNER_KEY`].
fn create_home(rules: &str) -> TestHome {
    TestHome::with_policy(&format!(
        "payments.mandate_signers = ['{}']\n{rules}",
        EvmSigner::new(OWNER_KEY).unwrap().address()
    ))
}

/// Runs `mandate create` with the space-separated `flags` and the owner's key, and returns its JSON output.
fn create_mandate(home: &TestHome, flags: &str) -> Value {
    let mut command = home.build_command(&["--json", "mandate", "create"]);
    command.args(flags.split(' ')).env("SENTINEL_MANDATE_KEY", alloy_primitives::hex::encode(OWNER_KEY));
    CommandOutput::capture(&mut command).assert_exit_code(0).parse_json()
}

/// Returns a mandate for `s.test` that is in no ledger yet, edited by `modify` and then signed with `key`.
fn sign_mandate(key: [u8; 32], modify: impl FnOnce(&mut SpendMandate)) -> MandateDocument {
    let unsigned =
        TestHome::empty().run(&["mandate", "create", "--cap", "1", "--domains", "s.test"]).assert_exit_code(0);
    let mut message = MandateDocument::parse(unsigned.stdout.as_bytes()).unwrap().message;
    modify(&mut message);
    MandateDocument { signature: Some(eip712::sign_message(&EvmSigner::new(key).unwrap(), &message).into()), message }
}

/// Sends a five-cent payment with `mandate` in the `sentinel-mandate` header.
async fn pay_with_mandate(client: &reqwest::Client, url: &str, mandate: &str) -> TestResponse {
    let payment = encode_json_header(&sign_payment_cents(5));
    TestResponse::fetch(client.get(url).header("payment-signature", payment).header("sentinel-mandate", mandate)).await
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_payments_through_two_proxies_stop_exactly_at_cap() {
    let seller = MockOrigin::start_seller().await;
    let home = create_home(TRUSTED_SELLER_POLICY);
    create_mandate(&home, "--cap 0.75 --max-per-request 0.03 --domains seller.test --days 1");
    let proxies = [home.start_proxy(), home.start_proxy()];

    let outcome = send_payment_cents(&proxies[0].build_client(), &seller.url("seller.test/"), 4).await;
    assert_eq!(outcome, "mandate_per_request_exceeded");

    let mut payments = JoinSet::new();
    for number in 0..64 {
        let client = proxies[number % 2].build_client();
        let url = seller.url(&format!("seller.test/{number}"));
        payments.spawn(async move { send_payment_cents(&client, &url, 3).await });
    }

    let outcomes = payments.join_all().await;
    let count_outcomes = |outcome| outcomes.iter().filter(|actual| *actual == outcome).count();
    assert_eq!(count_outcomes("200"), 25);
    assert_eq!(count_outcomes("mandate_exhausted"), 39);
    assert_eq!(seller.paid_request_count(), 25);

    let mandate = &home.run_json(&["mandate", "list"])[0];
    assert_eq!(mandate["spent_usd"], "0.75");
    assert_eq!(mandate["status"], "exhausted");
    assert_eq!(home.get_daily_spend(), "0.75");
    assert_eq!(home.run_json(&["spend"])["trial_usd"], "0.00");

    create_mandate(&home, "--cap 0.03 --domains seller.test");
    assert_eq!(send_payment_cents(&proxies[0].build_client(), &seller.url("seller.test/renewed"), 3).await, "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn invalid_or_inapplicable_mandate_covers_no_payment() {
    let seller = MockOrigin::start_seller().await;
    let home = create_home("payments.require_mandate = true");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("s.test/a");

    let mut altered_mandate = sign_mandate(OWNER_KEY, |_| ());
    altered_mandate.message.capMicroUsd *= alloy_primitives::U256::from(2);
    let expired_mandate = sign_mandate(OWNER_KEY, |mandate| {
        mandate.notBefore = 1;
        mandate.expiry = 2;
    });
    let revoked_mandate = sign_mandate(OWNER_KEY, |_| ());
    fs::write(home.file_path("revoked.json"), revoked_mandate.to_typed_data().to_string()).unwrap();
    home.run(&["mandate", "revoke", home.file_path("revoked.json").to_str().unwrap()]).assert_exit_code(0);

    for (document, expected_message, verify_exit_code) in [
        (sign_mandate(UNTRUSTED_KEY, |_| ()), "its signer is not in payments.mandate_signers", 4),
        (altered_mandate, "it was altered", 4),
        (expired_mandate, "it has expired", 4),
        (sign_mandate(OWNER_KEY, |mandate| mandate.notBefore += 3600), "it is not valid yet", 4),
        (sign_mandate(OWNER_KEY, |mandate| mandate.capMicroUsd = Default::default()), "it is zero", 4),
        (revoked_mandate, "", 4),
        (sign_mandate(OWNER_KEY, |mandate| mandate.agent = "other".into()), "it is another agent's", 0),
        (sign_mandate(OWNER_KEY, |mandate| mandate.domains = vec!["other.test".into()]), "", 0),
        (sign_mandate(OWNER_KEY, |mandate| mandate.network = "base".into()), "", 0),
        (sign_mandate(OWNER_KEY, |mandate| mandate.categories = vec!["web_search".into()]), "", 0),
        (sign_mandate(OWNER_KEY, |mandate| mandate.payees = vec![format!("0x{}", "9".repeat(40))]), "", 0),
    ] {
        let path = home.file_path("mandate.json").to_str().unwrap().to_owned();
        fs::write(&path, document.to_typed_data().to_string()).unwrap();
        home.run(&["mandate", "verify", &path]).assert_exit_code(verify_exit_code);
        home.run(&["mandate", "add", &path]);
        let response = pay_with_mandate(&client, &url, &document.to_header_value()).await;
        assert_eq!(response.outcome_code(), "mandate_required", "{document:?}");
        assert!(response.parse_json()["message"].as_str().unwrap().contains(expected_message), "{response:?}");
    }

    assert_eq!(pay_with_mandate(&client, &url, "{").await.outcome_code(), "bad_request");
    assert!(seller.received_requests().is_empty());

    let valid_header = sign_mandate(OWNER_KEY, |_| ()).to_header_value();
    assert_eq!(pay_with_mandate(&client, &url, &valid_header).await.outcome_code(), "200");
}

#[tokio::test(flavor = "multi_thread")]
async fn strips_mandate_header_and_applies_mandate_to_later_payments() {
    let seller = MockOrigin::start_seller().await;
    let home = create_home("payments.trusted_domains = ['s.test']");
    let proxy = home.start_proxy();
    let client = proxy.build_client();
    let url = seller.url("s.test/a");

    let cap = alloy_primitives::U256::from(6 * ATOMIC_UNITS_PER_CENT);
    let header = sign_mandate(OWNER_KEY, |mandate| mandate.capMicroUsd = cap).to_header_value();
    assert_eq!(pay_with_mandate(&client, &url, &header).await.outcome_code(), "200");
    assert!(!seller.received_requests()[0].headers().contains_key("sentinel-mandate"));
    assert_eq!(send_payment_cents(&client, &url, 2).await, "mandate_exhausted");

    let id = home.run_json(&["mandate", "list"])[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(home.wait_for_payments()[0]["mandates"], serde_json::json!([id]));

    let mistyped_id = format!("{}{}", &id[..63], if id.ends_with('0') { '1' } else { '0' });
    let stderr = home.run(&["mandate", "revoke", &mistyped_id]).assert_exit_code(1).stderr;
    assert!(stderr.contains(&format!("did you mean {id}")), "{stderr}");

    home.run(&["mandate", "revoke", &id[..8]]).assert_exit_code(0);
    assert_eq!(pay_with_mandate(&client, &url, &header).await.outcome_code(), "200");
    assert_eq!(home.get_payment_column("basis"), ["mandate", "trusted"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn mandate_respects_limits_refunds_unsent_payment_and_requires_listed_signer() {
    let seller = MockOrigin::start_seller().await;
    let home = create_home("payments.denied_domains = ['bad.test']");
    let id = create_mandate(&home, "--cap 5 --domains *")["id"].as_str().unwrap().to_owned();
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    assert_eq!(send_payment_cents(&client, &seller.url("s.test/a"), 26).await, "per_request_exceeded");
    assert_eq!(send_payment_cents(&client, &seller.url("bad.test/a"), 1).await, "host_denied");
    assert_eq!(send_payment_cents(&client, "https://s.test:1/a", 20).await, "connect_failed");
    assert_eq!(send_payment_cents(&client, &seller.url("s.test/a"), 25).await, "200");
    assert_eq!(home.run_json(&["mandate", "verify", &id])["spent_usd"], "0.25");
    assert_eq!(home.run_json(&["check-payment", "--domain", "s.test", "--amount", "0.2"])["basis"], "mandate");

    // Removing the signer from the policy invalidates the mandate.
    home.write_policy("");
    assert_eq!(send_payment_cents(&client, &seller.url("s.test/a"), 25).await, "unknown_trial_exceeded");

    let stdout = home.run(&["mandate", "verify", &id]).assert_exit_code(4).stdout;
    assert!(stdout.contains("is not in payments.mandate_signers"), "{stdout}");
}

#[test]
fn signs_with_keystore_and_reads_file_with_bom_and_crlf() {
    let home = create_home("");
    let other_home = create_home("");

    let get_path = |name| home.file_path(name).to_str().unwrap().to_owned();
    fs::write(get_path("key.json"), sentinel_config::keys::encrypt_keystore(OWNER_KEY, "open").unwrap()).unwrap();
    fs::write(get_path("password"), "open\r\n").unwrap();
    let flags =
        ["--keystore", &get_path("key.json"), "--password-file", &get_path("password"), "--out", &get_path("m.json")];
    let created =
        home.run_json(&[&["mandate", "create", "--cap", "1", "--domains", "A.test, b.test"][..], &flags].concat());

    let text = fs::read_to_string(get_path("m.json")).unwrap();
    fs::write(get_path("m.json"), format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"))).unwrap();
    let added = other_home.run_json(&["mandate", "add", &get_path("m.json")]);
    assert_eq!(added["id"], created["id"]);
    assert_eq!(added["status"], "active");
}

#[tokio::test(flavor = "multi_thread")]
async fn matches_category_for_equivalent_path_spellings() {
    let seller = MockOrigin::start_seller().await;
    let home = create_home("payments.trusted_domains = ['s.test']");
    let build_service = |path: &str, category| {
        let endpoint = seller.url(&format!("s.test/{path}"));
        serde_json::json!({ "name": path, "category": category, "endpoint": endpoint })
    };
    let services = [build_service("search", "web_search"), build_service("draw", "image_generation")];
    let services = serde_json::json!({ "services": services });
    fs::write(home.file_path("services.json"), services.to_string()).unwrap();
    create_mandate(&home, "--cap 0.01 --domains s.test --categories web_search");
    home.run_as_admin(&["routescore", "import", home.file_path("services.json").to_str().unwrap()]);
    let proxy = home.start_proxy();

    let equivalent_paths = ["search", "%73earch", "Search", "/search/", "draw%2f..%2fsearch", "search;a"];
    let exhausted_cases = equivalent_paths.map(|path| (path, "mandate_exhausted"));
    for (path, expected) in [("search", "200"), ("draw", "200")].into_iter().chain(exhausted_cases) {
        let outcome = send_payment_cents(&proxy.build_client(), &seller.url(&format!("s.test/{path}")), 1).await;
        assert_eq!(outcome, expected, "{path}");
    }
}
