//! Verifies bundles with viem, and attestations with the real EAS contracts on a local chain.

use std::fs;

use alloy_primitives::B256;
use sentinel_core::payment::evm::EvmSigner;
use sentinel_util::random;
use serde_json::{Value, json};

use crate::{
    harness::{
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        server::BackgroundProcess,
    },
    support::{
        binary::{CommandOutput, TestHome},
        payment_fixture::{PaymentFixture, minutes_ago},
    },
};

const EAS_CONTRACTS_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/eas-contracts");

/// A home with five recorded payments, and a random signing key.
struct AttestFixture {
    home: TestHome,
    key: B256,
    address: String,
}

impl AttestFixture {
    fn new(rules: &str) -> Self {
        let home = TestHome::with_policy(rules);
        let key = B256::new(random::generate_bytes());
        home.insert_payments(&[1, 2, 3, 4, 5].map(|cents| PaymentFixture::new("seller.test", cents, minutes_ago(5))));
        Self { home, key, address: EvmSigner::new(key.0).unwrap().address().to_string() }
    }

    /// Runs `sentinel attest` with the space-separated `arguments` in the home directory.
    fn run_attest(&self, arguments: &str) -> CommandOutput {
        let mut command = self.home.build_command(&["--json", "attest"]);
        command.args(arguments.split(' ')).current_dir(self.home.file_path(""));
        CommandOutput::capture(command.env("SENTINEL_ATTEST_KEY", self.key.to_string()))
    }

    /// Asserts that verification with `arguments` fails, with a reason that contains `reason`.
    #[track_caller]
    fn assert_unverified(&self, arguments: &str, reason: &str) {
        let report = self.run_attest(arguments).assert_exit_code(4).parse_json();
        assert!(as_str(&report["reason"]).contains(reason), "{report}");
    }

    /// Copies the bundle `source_name` to `target_name`, with `apply_edit` applied to it.
    fn edit_bundle(&self, source_name: &str, target_name: &str, apply_edit: impl FnOnce(&mut Value)) {
        let mut bundle = serde_json::from_slice(&fs::read(self.home.file_path(source_name)).unwrap()).unwrap();
        apply_edit(&mut bundle);
        fs::write(self.home.file_path(target_name), bundle.to_string()).unwrap();
    }
}

fn as_str(value: &Value) -> &str {
    value.as_str().unwrap()
}

#[test]
fn bundle_signatures_interoperate_with_viem() {
    let fixture = AttestFixture::new("");
    // The file name needs escaping in canonical JSON.
    let file_name = "résumé\u{1}\"😀\".txt";
    fs::write(fixture.home.file_path(file_name), "done").unwrap();
    let created =
        fixture.run_attest(&format!("--since 1h --out b.json --file {file_name}")).assert_exit_code(0).parse_json();

    let script = format!("{SOURCE_DIRECTORY}/sdk/bundle.mjs");
    let viem_report = InteropEnvironment::new()
        .run(&["node", &script, fixture.home.file_path("b.json").to_str().unwrap()])
        .parse_json();
    assert_eq!([&viem_report["root"], &viem_report["hash"]], [&created["merkle_root"], &created["bundle_hash"]]);
    assert_eq!(viem_report["signer"], fixture.address);

    // Replace the signature with one that viem created.
    // The report's `own` holds the signer and signature of viem's throwaway key.
    fixture.edit_bundle("b.json", "theirs.json", |bundle| {
        bundle["header"].as_object_mut().unwrap().extend(viem_report["own"].as_object().unwrap().clone());
    });
    fixture
        .run_attest(&format!("verify theirs.json --signer {}", as_str(&viem_report["own"]["signer"])))
        .assert_exit_code(0);
    fixture.assert_unverified(&format!("verify theirs.json --signer {}", fixture.address), "not by");
}

#[test]
fn attestation_is_posted_to_eas_and_verified() {
    // Only the shell is killed after the test. The script then sees its input close, and stops anvil.
    let environment = InteropEnvironment::new();
    let script = format!("{SOURCE_DIRECTORY}/sdk/eas.mjs");
    let argv = ["sh", "-c", "node \"$0\" \"$1\"; exit", &script, EAS_CONTRACTS_DIRECTORY];
    let mut process = BackgroundProcess::start(&mut environment.build_command(&argv));
    let node_url = process.read_line();
    let mut call_chain = |command: Value| {
        process.write_line(&command.to_string());
        serde_json::from_str::<Value>(&process.read_line()).unwrap()
    };

    let fixture = AttestFixture::new(&format!("rpc.base-sepolia = '{node_url}'\nrpc.base = '{node_url}'"));
    let address = &fixture.address;
    let created = fixture.run_attest("--out b.json").assert_exit_code(0).parse_json();

    // Neither a rejected post nor a dry run sends a transaction.
    let get_error = |arguments| fixture.run_attest(arguments).assert_exit_code(1).stderr;
    assert!(get_error("post b.json --broadcast").contains("has 0 ETH"));
    call_chain(json!(["fund", address]));
    assert!(get_error("post b.json --broadcast --network base").contains("serves chain 84532, not 8453"));
    assert!(get_error("post b.json --broadcast --max-fee 0.000001").contains("above --max-fee"));
    let dry_run = fixture.run_attest("post b.json --uri ipfs://b").assert_exit_code(0).parse_json();
    // The `sent` command returns the number of transactions from `address`.
    assert_eq!(call_chain(json!(["sent", address])), 0);

    // The first post registers the schema, and sends exactly the calls of the dry run.
    call_chain(json!(["mineSlowly"]));
    let post_result = fixture.run_attest("post b.json --uri ipfs://b --broadcast").assert_exit_code(0).parse_json();
    for (hash_field, call_name) in [("schema_transaction", "register"), ("transaction", "attest")] {
        let transaction = call_chain(json!(["transaction", post_result[hash_field]]));
        assert_eq!(
            [&transaction["to"], &transaction["input"]],
            [&dry_run[call_name]["to"], &dry_run[call_name]["data"]]
        );
        assert_eq!([&transaction["type"], &transaction["value"]], ["eip1559", "0"]);
    }

    let uid = as_str(&post_result["uid"]);
    let attestation = call_chain(json!(["read", post_result["uid"]]));
    println!("{attestation:#}");
    assert_eq!(
        attestation["values"],
        json!(["sentinel", "1", created["bundle_hash"], created["merkle_root"], "5", "ipfs://b"])
    );
    assert_eq!([&attestation["attester"], &attestation["schema"]], [&json!(address), &dry_run["schema_uid"]]);

    // The attestation verifies the bundle and its proofs, and nothing else.
    let format_verify_args = |file: &str| format!("verify {file} --attestation {uid}");
    fixture.run_attest("prove b.json --payment 3 --out p.json").assert_exit_code(0);
    for file in ["b.json", "p.json"] {
        assert_eq!(
            fixture.run_attest(&format_verify_args(file)).assert_exit_code(0).parse_json()["attestation"]["uri"],
            "ipfs://b"
        );
    }

    for index in 0..5 {
        fixture.edit_bundle("b.json", "changed.json", |bundle| bundle["items"][index]["amount_usd"] = json!("0.00"));
        fixture.assert_unverified(&format_verify_args("changed.json"), "Merkle root");
    }
    fixture.edit_bundle("b.json", "bare.json", |bundle| {
        bundle["header"]["signer"] = Value::Null;
        bundle["header"]["signature"] = Value::Null;
    });
    fixture.assert_unverified(&format!("{} --attester {address}", format_verify_args("bare.json")), "another bundle");
    fixture.assert_unverified(
        &format!("{} --attester 0x{}", format_verify_args("b.json"), "11".repeat(20)),
        "was made by",
    );
    fixture.assert_unverified(&format!("verify b.json --attestation {}", B256::repeat_byte(1)), "no attestation");

    // Create and post in one command. The schema is already registered, so this takes one transaction.
    let second_result = fixture.run_attest("--out second.json --broadcast").assert_exit_code(0).parse_json();
    assert_eq!(second_result["post"]["schema_transaction"], Value::Null);
    assert_eq!(call_chain(json!(["sent", address])), 3);
    fixture
        .run_attest(&format!("verify second.json --attestation {}", as_str(&second_result["post"]["uid"])))
        .assert_exit_code(0);
    fixture.assert_unverified(&format_verify_args("second.json"), "another bundle");

    assert_eq!(call_chain(json!(["revoke", uid])), "success");
    fixture.assert_unverified(&format_verify_args("b.json"), "revoked");
}
