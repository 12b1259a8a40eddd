//! In wallet mode, plain curl buys from the official sellers.

use serde_json::{Value, json};

use crate::{
    harness::{
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        seller::{SELLER_URL, SdkSeller},
        server::ExternalServer,
    },
    support::{binary::TestHome, origin::OriginProtocol, x402::TRUSTED_SELLER_POLICY},
};

/// A seller on a local chain, and a sentinel home directory whose new wallet is funded on that chain.
struct WalletFixture {
    home: TestHome,
    seller: ExternalServer,
    /// The policy lines, printed by `wallet new`, that enable the wallet.
    wallet_policy: String,
    /// The policy line that sets the RPC URL of the local chain's node.
    node_policy: String,
}

impl WalletFixture {
    /// Starts `sdk/wallet/CHAIN-seller.mjs`. `network` is the chain's key in the policy's `[rpc]` table, and
    /// `key_flag` is the flag of `wallet new` that selects the key format.
    async fn start(chain: &str, network: &str, key_flag: &str) -> Self {
        let home = TestHome::with_policy("");
        let wallet = home.run_json(&["wallet", "new", key_flag]);
        let script = format!("{SOURCE_DIRECTORY}/sdk/wallet/{chain}-seller.mjs");
        // Only the shell is killed after the test. The seller then reads EOF on stdin, and stops its chain node.
        let command = ["sh", "-c", "node \"$0\" \"$1\"; exit", &script, wallet["address"].as_str().unwrap()];
        let seller = ExternalServer::start(OriginProtocol::Http1, &command).await;
        let node_policy = format!("rpc.'{network}' = '{}'", seller.process.read_line());
        let fixture = Self { home, seller, wallet_policy: wallet["policy"].as_str().unwrap().into(), node_policy };
        fixture.write_policy(true);
        fixture
    }

    fn write_policy(&self, has_node: bool) {
        let node_policy = if has_node { &self.node_policy } else { "" };
        let host_policy = format!("network.hosts.'seller.test' = '{}'", self.seller.origin.address);
        self.home.write_policy(&format!("{TRUSTED_SELLER_POLICY}{host_policy}\n{node_policy}\n{}", self.wallet_policy));
    }

    /// Requests each path with curl through a new proxy, checks the statuses, and returns the proxy's log.
    #[track_caller]
    fn assert_statuses(&self, expected: &[(&str, u16)]) -> String {
        let proxy = self.home.start_proxy();
        for (path, status) in expected {
            let output = InteropEnvironment::new()
                .run_through_proxy(&proxy, &["curl", "-sSi", "-w", "\n%{http_code}", &format!("{SELLER_URL}/{path}")]);
            assert!(output.stdout.ends_with(&format!("\n{status}")), "{path}: {}\n{}", output.stdout, proxy.log());
        }
        if expected.iter().any(|(_, status)| *status == 402) {
            proxy.wait_for_log_event("event", "wallet_unpaid");
        }
        // This waits until the proxy has recorded every outcome, because dropping `proxy` kills the process.
        self.home.wait_for_payments();
        proxy.log()
    }

    /// Sends `command` to the seller's standard input, and returns its JSON reply.
    fn send_seller_command(&mut self, command: &str) -> Value {
        self.seller.process.write_line(command);
        serde_json::from_str(&self.seller.process.read_line()).unwrap()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn curl_buys_without_a_key_and_stops_at_the_budget() {
    let seller = SdkSeller::start().await;
    let environment = InteropEnvironment::new();
    let home = seller.create_home("wallet = { keystore = 'wallet.json', password_file = 'password' }");
    std::fs::write(home.file_path("password"), "throwaway\n").unwrap();
    home.run(&["wallet", "new", "--password-file", home.file_path("password").to_str().unwrap()]).assert_exit_code(0);
    let script = format!(
        "for path in exact permit2 multi exact exact exact; do curl -sS -d '{{}}' {SELLER_URL}/$path | grep -o 'ok\\|run_budget_exceeded'; done
         cat {} 2>/dev/null || echo hidden",
        home.file_path("wallet.json").display()
    );

    let output = environment
        .run_with_home(&home, &["sentinel", "run", "--budget", "0.04", "--", "sh", "-c", &script])
        .assert_exit_code(0);

    assert_eq!(output.stdout, "ok\nok\nok\nok\nrun_budget_exceeded\nrun_budget_exceeded\nhidden\n");
    seller.assert_paid(&home, 4).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn wallet_pays_permit2_offers_with_a_bounded_permit() {
    let mut fixture = WalletFixture::start("evm", "base-sepolia", "--unencrypted").await;
    let log = fixture.assert_statuses(&[("upto-unsponsored", 402), ("upto", 200), ("upto", 200)]);
    assert!(log.contains("Permit2 allowance is 0 atomic units"), "{log}");
    // Each request was charged 4000 of its maximum of 10000.
    let report = fixture.send_seller_command("report");
    assert_eq!([&report["received"], &report["allowance"]], [8000, 6000]);

    fixture.assert_statuses(&[("permit2", 200)]);
    let report = fixture.send_seller_command("report");
    assert_eq!([&report["received"], &report["allowance"]], [18_000, 0]);
    assert_eq!(fixture.home.get_daily_spend(), "0.018");
}

#[tokio::test(flavor = "multi_thread")]
async fn wallet_pays_offers_with_payment_identifier_mpp_and_gateway() {
    let mut fixture = WalletFixture::start("evm", "base-sepolia", "--unencrypted").await;
    let log = fixture.assert_statuses(&[
        ("identified", 503),
        ("identified", 200),
        ("identified", 200),
        ("mpp", 200),
        ("gateway", 402),
    ]);
    assert!(log.contains("Circle Gateway deposit is 0 atomic units"), "{log}");
    fixture.send_seller_command("deposit");
    fixture.assert_statuses(&[("gateway", 200)]);

    let report = fixture.send_seller_command("report");
    assert_eq!([&report["received"], &report["gateway_total"]], [30_000, 10_000]);
    let identifiers = report["identifiers"].as_array().unwrap();
    assert!(matches!(&identifiers[..], [first, retry, second] if first == retry && first != second), "{identifiers:?}");
    assert_eq!(fixture.home.get_payment_column("method"), ["eip3009", "eip3009", "evm/authorization", "gateway"]);
    assert_eq!(fixture.home.get_daily_spend(), "0.04");
}

#[tokio::test(flavor = "multi_thread")]
async fn wallet_pays_tempo_charges_in_the_token_that_it_holds() {
    let mut fixture = WalletFixture::start("tempo", "eip155:42431", "--unencrypted").await;
    fixture.assert_statuses(&[("sponsored", 200)]);
    assert_eq!(
        fixture.send_seller_command("report"),
        json!({ "received": 10_000, "split_received": 0, "spent": 10_000 })
    );

    fixture.assert_statuses(&[("default", 200), ("split", 200)]);
    let report = fixture.send_seller_command("report");
    assert_eq!([&report["received"], &report["split_received"]], [29_000, 1000]);
    let network_fees = report["spent"].as_u64().unwrap() - 30_000;
    assert!((1..=20_000).contains(&network_fees), "{network_fees}");
    assert_eq!(fixture.home.get_daily_spend(), "0.03");
}

#[tokio::test(flavor = "multi_thread")]
async fn wallet_pays_solana_offers() {
    let mut fixture = WalletFixture::start("solana", "solana-devnet", "--solana").await;
    fixture.assert_statuses(&["exact", "memo", "memo", "token-2022", "split/0", "split/1"].map(|path| (path, 200)));

    fixture.write_policy(false);
    let log = fixture.assert_statuses(&[("with-blockhash", 200), ("exact", 402)]);
    assert!(log.contains("no recentBlockhash, and no node under [rpc]"), "{log}");

    let expected = json!({ "received": 58_000, "split_received": 2000, "token_2022_received": 10_000 });
    assert_eq!(fixture.send_seller_command("report"), expected);
    assert_eq!(fixture.home.get_daily_spend(), "0.07");
}
