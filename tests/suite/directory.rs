//! Tests of provider directories: what an export discloses, and how another installation verifies and imports it.

use std::{fs, path::Path};

use jiff::{Timestamp, ToSpan};
use sentinel_core::{asset::AssetRegistry, directory::ProviderDirectory, payment::evm::EvmSigner};
use sentinel_ledger::{payments::PaymentOutcome, totals::to_utc_date};
use serde_json::{Value, json};

use crate::{
    catalog::{Delivery, Network, record_paid_calls},
    support::{
        binary::{CommandOutput, TestHome},
        payment_fixture::{PaymentFixture, minutes_ago},
    },
};

const SECRET_KEY: [u8; 32] = [0x11; 32];
const GOOD_HOST: &str = "good.example.com";
const BAD_HOST: &str = "bad.example.com";

fn create_signer() -> EvmSigner {
    EvmSigner::new(SECRET_KEY).unwrap()
}

fn create_mainnet_payment(host: &str, cents: u64, age_minutes: i64) -> PaymentFixture {
    let mut fixture = PaymentFixture::new(host, cents, minutes_ago(age_minutes));
    fixture.payment.terms.asset = AssetRegistry::default().iter_by_network("eip155:8453").next().unwrap().clone();
    fixture
}

/// Creates a home whose payments to [`GOOD_HOST`] were all delivered, and whose payments to [`BAD_HOST`] all failed.
fn create_buyer_home(rules: &str) -> TestHome {
    let home = TestHome::with_policy(rules);
    let delivered_payments = (0..13).map(|_| create_mainnet_payment(GOOD_HOST, 7, 90).with_receipt("0xfeedface"));
    let failed_payments = (0..6).map(|_| create_mainnet_payment(BAD_HOST, 3, 90));
    home.insert_payments(&delivered_payments.chain(failed_payments).collect::<Vec<_>>());
    record_paid_calls(&home, GOOD_HOST, Network::Mainnet, Delivery::Delivered, 80);
    record_paid_calls(&home, BAD_HOST, Network::Mainnet, Delivery::Failed, 80);
    home
}

/// Creates a home that accepts provider directories signed with [`SECRET_KEY`].
fn create_importer_home() -> TestHome {
    TestHome::with_policy(&format!("directory.signers = ['{}']", create_signer().address()))
}

/// Builds a signed provider directory in the subdirectory `out` of `home`, and returns the JSON report.
fn build_signed_directory(home: &TestHome, extra_args: &[&str]) -> Value {
    let output_directory = home.file_path("out");
    let mut command = home.build_command(
        &[&["--json", "directory", "build", "--out", output_directory.to_str().unwrap()], extra_args].concat(),
    );
    CommandOutput::capture(command.env("SENTINEL_DIRECTORY_KEY", alloy_primitives::hex::encode(SECRET_KEY)))
        .assert_exit_code(0)
        .parse_json()
}

fn build_and_parse_directory(home: &TestHome) -> ProviderDirectory {
    serde_json::from_value(build_signed_directory(home, &[])["directory"].take()).unwrap()
}

/// Writes `text` to a file and runs `sentinel directory COMMAND` on it.
fn run_on_file(home: &TestHome, command: &str, text: impl ToString) -> CommandOutput {
    fs::write(home.file_path("offered"), text.to_string()).unwrap();
    home.run(&["directory", command, home.file_path("offered").to_str().unwrap()])
}

fn sign_directory(mut directory: ProviderDirectory) -> Value {
    directory.sign(&create_signer());
    json!(directory)
}

fn get_score(home: &TestHome, host: &str) -> u64 {
    home.run_json(&["routescore", "explain", host])["mainnet"]["score"].as_u64().unwrap()
}

/// Returns the name and contents of every file under `directory`, concatenated.
fn dump_directory(directory: &Path) -> String {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let read_contents =
        |path: &Path| if path.is_dir() { dump_directory(path) } else { fs::read_to_string(path).unwrap() };
    paths.map(|path| format!("{:?} {}", path.file_name().unwrap(), read_contents(&path))).collect()
}

#[test]
fn exports_only_bucketed_statistics_for_public_hosts() {
    let home = create_buyer_home("network.allow_private = ['corp.example.com']");
    let mut agent_payment = create_mainnet_payment(GOOD_HOST, 7, 5).with_receipt("0xfeedface");
    agent_payment.request.principal.agent = "secret-agent".parse().unwrap();
    agent_payment.request.path = "/secret-path".into();
    let payment = agent_payment.payment.clone();
    let private_payments =
        ["192.0.2.7", "seller.test", "pay.corp.example.com"].map(|host| create_mainnet_payment(host, 1, 5));
    home.insert_payments(&private_payments);
    home.insert_payments(&[
        agent_payment,
        PaymentFixture::new(GOOD_HOST, 900, minutes_ago(5)),
        create_mainnet_payment("old.example.com", 1, 31 * 24 * 60),
    ]);
    home.write_ledger(|ledger| {
        let reserve = |fixture: PaymentFixture| {
            ledger.reserve_payment(
                &fixture.request,
                &fixture.payment,
                &fixture.payment.terms,
                &Ok(fixture.allow_reason),
                None,
                fixture.timestamp,
            )
        };
        ledger.void_reservation(reserve(create_mainnet_payment("unsent.example.com", 1, 5))?)?;
        let client_error = PaymentOutcome { status: Some(400), is_delivered: true, ..PaymentOutcome::default() };
        for _ in 0..5 {
            ledger.settle_payment(reserve(create_mainnet_payment(GOOD_HOST, 1, 5))?, &client_error)?;
        }
        Ok(())
    });

    let report = build_signed_directory(&home, &[]);
    let providers = report["directory"]["providers"].as_array().unwrap();
    assert_eq!(
        providers[0],
        json!({
            "domain": GOOD_HOST, "testnet": false, "score": 89, "confidence_percent": 65, "settled_percent": 100,
            "delivered_percent": 100, "payments_at_least": 10, "volume_usd_at_least": "0.10",
            "median_latency_ms_at_most": null,
        })
    );

    let other_providers: Vec<_> =
        providers[1..].iter().map(|row| json!([row["domain"], row["testnet"], row["score"]])).collect();
    assert_eq!(other_providers, [json!([BAD_HOST, false, 25]), json!([GOOD_HOST, true, 70])]);
    // `left_out` lists the hosts that were excluded from the export.
    assert_eq!(report["left_out"].as_array().unwrap().len(), 3);

    let published = dump_directory(&home.file_path("out")).to_lowercase();
    let private_fragments =
        ["secret-", "feedface", "192.0.2.7", "seller.test", "corp.", "old.example", "unsent.", "0.98"];
    for secret in private_fragments.into_iter().chain([&*payment.payer, &payment.terms.pay_to, &payment.nonce]) {
        assert!(!published.contains(&secret.to_lowercase()), "{secret}");
    }

    let page = fs::read_to_string(home.file_path("out/index.html")).unwrap();
    assert!(page.contains(GOOD_HOST));
    assert!(!page.contains("://"));
    assert!(!page.contains("<script"));

    let report = build_signed_directory(&home, &["--include-private", "--days", "40"]);
    assert_eq!(report["directory"]["providers"].as_array().unwrap().len(), 7);
    assert!(home.file_path("out/badges/seller.test.svg").exists());

    // A rebuild removes stale badges and keeps unrelated files.
    fs::write(home.file_path("out/badges/notes.json"), "{}").unwrap();
    build_signed_directory(&home, &["--exclude", BAD_HOST, "--min-payments", "2"]);
    let mut badges: Vec<_> =
        fs::read_dir(home.file_path("out/badges")).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    badges.sort();
    assert_eq!(badges, ["good.example.com.json", "good.example.com.svg", "notes.json"]);
}

#[test]
fn build_without_key_is_unsigned_and_preserves_other_files() {
    let home = create_buyer_home("");
    let build_into =
        |directory: &str| home.run(&["directory", "build", "--out", home.file_path(directory).to_str().unwrap()]);
    assert!(build_into("").assert_exit_code(1).stderr.contains("something other than an earlier build"));
    assert!(build_into("out").assert_exit_code(0).stdout.contains("It is not signed"));
    assert!(home.file_path("out/index.html").exists());
    assert!(!home.file_path("out/badges").exists());

    let unsigned = fs::read_to_string(home.file_path("out/directory.json")).unwrap();
    for command in ["verify", "import"] {
        let stdout = run_on_file(&create_importer_home(), command, &unsigned).assert_exit_code(4).stdout;
        assert!(stdout.contains("not signed"), "{stdout}");
    }
}

#[test]
fn verification_fails_after_directory_or_badge_is_modified() {
    let home = create_buyer_home("");
    let verifier = TestHome::with_policy("");

    build_signed_directory(&home, &[]);
    let address = create_signer().address().to_string();
    for name in ["directory.json", "badges/bad.example.com.json", "badges/bad.example.com.svg"] {
        let path = home.file_path("out").join(name);
        let text = fs::read_to_string(&path).unwrap();
        let path = path.to_str().unwrap();
        let report = verifier.run_json(&["directory", "verify", path, "--signer", &address]);
        assert_eq!(report["signer"], json!(address));
        assert_eq!(report["signer_listed"], false);

        verifier.run(&["directory", "verify", path, "--signer", &format!("0x{}", "2".repeat(40))]).assert_exit_code(4);
        let modified = text.replace("\"score\": 25", "\"score\": 95").replace("Score 25", "Score 95");
        run_on_file(&verifier, "verify", modified).assert_exit_code(4);
        run_on_file(&verifier, "verify", &text[..text.len() / 2]).assert_exit_code(4);
    }
    verifier.run(&["directory", "verify", "no-such-file"]).assert_exit_code(1);
}

#[test]
fn import_adjusts_prior_score_only_while_signer_is_listed() {
    let publisher = create_buyer_home("");
    let home = create_importer_home();

    let directory = build_and_parse_directory(&publisher);
    let output = run_on_file(&TestHome::with_policy(""), "import", json!(directory));
    assert!(output.assert_exit_code(1).stderr.contains("not among the signers"));

    let badge = fs::read_to_string(publisher.file_path("out/badges/good.example.com.json")).unwrap();
    assert!(run_on_file(&home, "import", badge).assert_exit_code(1).stderr.contains("only a whole directory"));

    run_on_file(&home, "import", json!(ProviderDirectory { days: 9, ..directory.clone() })).assert_exit_code(4);
    assert_eq!([get_score(&home, GOOD_HOST), get_score(&home, BAD_HOST)], [70, 70]);

    assert!(run_on_file(&home, "import", json!(directory)).assert_exit_code(0).stdout.contains("2 hosts"));
    assert!(run_on_file(&home, "import", json!(directory)).assert_exit_code(0).stdout.contains("already"));
    assert_eq!(
        [get_score(&home, GOOD_HOST), get_score(&home, BAD_HOST), get_score(&home, "sub.good.example.com")],
        [75, 65, 70]
    );
    assert_eq!(home.run_json(&["routescore", "explain", GOOD_HOST])["mainnet"]["tier"], "unknown");

    // An export depends only on the home's own payments, not on imported directories.
    home.insert_payments(&[create_mainnet_payment(GOOD_HOST, 1, 5)]);
    let report = build_signed_directory(&home, &[]);
    let rows = report["directory"]["providers"].as_array().unwrap();
    assert_eq!(rows.len(), 1);
    assert_eq!(rows[0]["score"], 70);

    home.write_policy(&format!("directory.signers = ['0x{}']", "2".repeat(40)));
    assert_eq!([get_score(&home, GOOD_HOST), get_score(&home, BAD_HOST)], [70, 70]);
}

#[test]
fn only_newer_directory_replaces_imported_one() {
    let publisher = create_buyer_home("");
    let home = create_importer_home();

    let today = to_utc_date(Timestamp::now());
    let first_directory = build_and_parse_directory(&publisher);
    let reissue_with_day_offset =
        |days: i64| sign_directory(ProviderDirectory { issued: today + days.days(), ..first_directory.clone() });

    for (day_offset, expected_message) in [(2, "in the future"), (-61, "only 60 days")] {
        let stderr = run_on_file(&home, "import", reissue_with_day_offset(day_offset)).assert_exit_code(1).stderr;
        assert!(stderr.contains(expected_message), "{stderr}");
    }

    run_on_file(&home, "import", reissue_with_day_offset(-28)).assert_exit_code(0);
    assert_eq!([get_score(&home, GOOD_HOST), get_score(&home, BAD_HOST)], [71, 67]);

    let mut second_directory = build_and_parse_directory(&publisher);
    second_directory.providers[0].testnet = true;
    run_on_file(&home, "import", sign_directory(second_directory)).assert_exit_code(0);
    for older_directory in [json!(first_directory), reissue_with_day_offset(-1)] {
        assert!(run_on_file(&home, "import", older_directory).assert_exit_code(1).stderr.contains("no newer than"));
    }
    assert_eq!([get_score(&home, GOOD_HOST), get_score(&home, BAD_HOST)], [70, 65]);
}
