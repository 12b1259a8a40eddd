//! Wallet mode, in which sentinel holds the key and signs payments.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::atomic::{AtomicUsize, Ordering},
};

use base64::prelude::*;
use http::Response;
use serde_json::{Value, json};

use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

const PRIVATE_KEY: &str = "0x0000000000000000000000000000000000000000000000000000000000000001";
/// The address of [`PRIVATE_KEY`].
const WALLET_ADDRESS: &str = "0x7E5F4552091A69125d5DfCb7b8C2659029395Bdf";
/// The address of Circle Gateway's wallet contract, which holds payers' deposits.
const GATEWAY_WALLET: &str = "0x0077777d7EBA4688BDeF3E311b846F25870A19B9";

fn create_wallet_home(rules: &str) -> TestHome {
    let home = TestHome::with_policy(&format!("{TRUSTED_SELLER_POLICY}wallet.key_file = 'key'\n{rules}"));
    fs::write(home.file_path("key"), PRIVATE_KEY).unwrap();
    home
}

/// Starts a seller whose 402 has the x402 `offers`, and an MPP charge of `mpp_amount` if there is one.
async fn start_seller(offers: Vec<Value>, mpp_amount: Option<u64>) -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http1, move |request| {
        let authorization = request.headers().get("authorization");
        if has_payment_header(request) || authorization.is_some_and(|value| value.as_bytes().starts_with(b"Payment ")) {
            return build_receipt_response(200, true, "goods");
        }
        let mut response = build_402_response(&offers);
        if let Some(amount) = mpp_amount {
            let request = json!({
                "amount": amount.to_string(),
                "currency": offers[0]["asset"],
                "recipient": offers[0]["payTo"],
                "methodDetails": { "chainId": 84532, "credentialTypes": ["authorization"] },
            });
            let request = BASE64_URL_SAFE_NO_PAD.encode(request.to_string());
            let challenge = format!(r#"Payment id="a", realm="b", method="evm", intent="charge", request="{request}""#);
            response.headers_mut().insert("www-authenticate", challenge.parse().unwrap());
        }
        response
    })
    .await
}

/// Starts a node that answers each request with the result of `get_result`.
async fn start_node(get_result: impl Fn(&Value) -> Value + Send + Sync + 'static) -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http1, move |request| {
        let request: Value = serde_json::from_slice(request.body()).unwrap();
        Response::new(build_full_body(
            json!({ "jsonrpc": "2.0", "id": request["id"], "result": get_result(&request) }).to_string(),
        ))
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn pays_cheapest_offer_across_protocols() {
    for (mpp_amount, expected_method, expected_authorization) in
        [(ATOMIC_UNITS_PER_CENT, "evm/authorization", "Payment "), (2 * ATOMIC_UNITS_PER_CENT, "eip3009", "Bearer ")]
    {
        let seller = start_seller(vec![build_offer_cents(2)], Some(mpp_amount)).await;
        let home = create_wallet_home("");
        let proxy = home.start_proxy();

        let request = proxy.build_client().get(seller.url("seller.test/")).bearer_auth("agent-token");
        assert_eq!(TestResponse::fetch(request).await.body, "goods");
        assert_eq!(home.wait_for_payments()[0]["method"], expected_method);

        let paid_request = seller.received_requests().pop().unwrap();
        let values: Vec<_> = paid_request.headers().get_all("authorization").iter().collect();
        assert!(matches!(values[..], [value] if value.to_str().unwrap().starts_with(expected_authorization)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn prefers_cheaper_gateway_offer_only_with_confirmed_deposit() {
    let extra = json!({ "name": "GatewayWalletBatched", "version": "1", "verifyingContract": GATEWAY_WALLET });
    let gateway_offer = set_json_pointer(build_offer_cents(1), "/extra", extra);
    let format_abi_word = |amount: u64| Value::from(format!("0x{amount:064x}"));
    // `deposit` is the node's result for the deposit query, or `None` if no node is configured.
    for (deposit, has_token_offer, expected_spend) in [
        (Some(format_abi_word(ATOMIC_UNITS_PER_CENT)), true, "0.01"),
        (Some(format_abi_word(ATOMIC_UNITS_PER_CENT - 1)), true, "0.02"),
        (Some(json!("not a number")), true, "0.02"),
        (None, true, "0.02"),
        (None, false, "0.01"),
    ] {
        let mut offers = vec![gateway_offer.clone()];
        if has_token_offer {
            offers.push(build_offer_cents(2));
        }
        let seller = start_seller(offers, None).await;
        let has_node = deposit.is_some();
        let node = start_node(move |request| match request["params"][0]["to"].as_str() {
            Some(contract) if contract.eq_ignore_ascii_case(GATEWAY_WALLET) => deposit.clone().unwrap(),
            _ => format_abi_word(100 * ATOMIC_UNITS_PER_CENT),
        })
        .await;
        let node_policy =
            if has_node { format!("rpc.base-sepolia = '{}'", node.url("node.test/")) } else { String::new() };
        let home = create_wallet_home(&node_policy);
        let proxy = home.start_proxy();

        assert_eq!(send_get(&proxy.build_client(), &seller.url("seller.test/")).await.body, "goods");
        assert_eq!(home.get_daily_spend(), expected_spend, "{}", proxy.log());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn retry_on_other_chain_resends_first_authorization() {
    let other_address = "46vpAMqdbqJfmcnADMj6oX3RcDeUNV1zk9xZ8Ee4TNNz";
    let solana_offer = json!({
        "scheme": "exact",
        "network": "solana:EtWTRABZaYq6iMfeYKouRu166VU2xqa1",
        "asset": "4zMMC9srt5Ri5X14GAgXhaHii3GnPAEERYPJgZJDncDU",
        "amount": "10000",
        "payTo": other_address,
        "extra": { "feePayer": other_address, "recentBlockhash": other_address },
    });
    let request_count = AtomicUsize::new(0);
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http1, move |_| {
        match request_count.fetch_add(1, Ordering::SeqCst) {
            0 => build_402_response(std::slice::from_ref(&solana_offer)),
            1 => build_receipt_response(503, false, ""),
            2 => build_402_response(&[build_offer_cents(1)]),
            _ => build_receipt_response(200, true, "goods"),
        }
    })
    .await;
    let home = create_wallet_home("wallet.solana_key_file = 'solana-keypair.json'");
    home.run(&["wallet", "new", "--solana"]).assert_exit_code(0);
    let proxy = home.start_proxy();

    for expected_status in [503, 200] {
        assert_eq!(send_get(&proxy.build_client(), &seller.url("seller.test/")).await.status, expected_status);
    }

    let requests = seller.received_requests();
    assert_eq!(requests[1].headers()["payment-signature"], requests[3].headers()["payment-signature"]);
    assert_eq!(home.get_daily_spend(), "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn pays_cheapest_allowed_offer_and_resends_body() {
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        let offers = [
            build_offer_cents(900),
            build_offer_cents(2),
            set_json_pointer(build_offer(1), "/scheme", "other"),
            build_offer_cents(1),
        ];
        match request.uri().path() {
            "/broken" if has_payment_header(request) => build_receipt_response(500, false, ""),
            _ if has_payment_header(request) => build_receipt_response(200, true, "goods"),
            "/v1" => Response::builder()
                .status(402)
                .body(build_full_body(set_json_pointer(build_challenge(&offers), "/x402Version", 1).to_string()))
                .unwrap(),
            "/dear" => build_402_response(&[build_offer_cents(10)]),
            _ => build_402_response(&offers),
        }
    })
    .await;
    let home = TestHome::with_policy("wallet.key_file = 'key'\npayments.max_daily = 0.13");
    fs::write(home.file_path("key"), format!("{PRIVATE_KEY}\r\n")).unwrap();
    let proxy = home.start_proxy_with_args(&["--listen", "127.0.0.1:0", "--log-level", "trace"]);
    let client = proxy.build_client();

    let post = async |path: &str| {
        TestResponse::fetch(client.post(seller.url(&format!("a.test/{path}"))).body("question")).await
    };

    for (path, header) in [("v2", "payment-signature"), ("v1", "x-payment")] {
        assert_eq!(post(path).await.body, "goods");
        let paid_request = seller.received_requests().pop().unwrap();
        let decoded = home.run_json(&["payments", "decode", paid_request.headers()[header].to_str().unwrap()]);
        assert_eq!([&decoded["payer"], &decoded["amount_usd"]], [WALLET_ADDRESS, "0.01"]);
        assert_eq!(paid_request.body(), "question");
    }
    assert_eq!([post("broken").await.status, post("broken").await.status], [500, 500]);

    home.run_as_admin(&["approve", &post("dear").await.approval_id()]);
    assert_eq!([post("dear").await.outcome_code(), post("v2").await.outcome_code()], ["200", "daily_budget_exceeded"]);
    assert_eq!(home.wait_for_payments().len(), 4);
    assert!(!proxy.log().contains(&PRIVATE_KEY[2..]));

    // Monitor mode enforces no budget, so the wallet must not pay at all.
    home.write_policy("wallet.key_file = 'key'\nmode = 'monitor'");
    assert_eq!(post("v2").await.status, 402);
}

#[test]
fn stores_key_encrypted_and_never_overwrites_prints_or_leaks_it() {
    let home = TestHome::with_policy("");
    fs::write(home.file_path("typed"), PRIVATE_KEY).unwrap();
    let run_with_password = |args: &[&str], password: &str| {
        let mut command = home.build_command(args);
        CommandOutput::capture(
            command.env("SENTINEL_WALLET_PASSWORD", password).stdin(fs::File::open(home.file_path("typed")).unwrap()),
        )
    };

    assert!(run_with_password(&["wallet", "import"], "").assert_exit_code(1).stderr.contains("--unencrypted"));
    let stored = run_with_password(&["--json", "wallet", "import"], "throwaway").assert_exit_code(0).parse_json();
    assert!(!fs::read_to_string(home.file_path("wallet.json")).unwrap().contains(&PRIVATE_KEY[2..]));
    assert!(run_with_password(&["wallet", "new"], "throwaway").assert_exit_code(1).stderr.contains("may hold funds"));

    assert!(home.run(&["wallet", "address"]).assert_exit_code(1).stderr.contains("has no [wallet]"));
    home.write_policy(stored["policy"].as_str().unwrap());
    let stdout = run_with_password(&["wallet", "address"], "throwaway").assert_exit_code(0).stdout;
    assert_eq!(stdout.trim(), WALLET_ADDRESS);
    let stderr = run_with_password(&["wallet", "address"], "wrong").assert_exit_code(1).stderr;
    assert!(stderr.contains("the password does not open"), "{stderr}");

    home.write_policy("wallet.key_env = 'MY_KEY'");
    let agent_output =
        CommandOutput::capture(home.build_command(&["run", "--no-isolate", "--", "env"]).env("MY_KEY", PRIVATE_KEY))
            .assert_exit_code(0);
    assert!(agent_output.stdout.contains("HTTPS_PROXY="));
    assert!(!agent_output.stdout.contains(&PRIVATE_KEY[2..]));

    let truncated_key_output =
        CommandOutput::capture(home.build_command(&["wallet", "address"]).env("MY_KEY", &PRIVATE_KEY[..60]))
            .assert_exit_code(1);
    assert!(truncated_key_output.stderr.contains("64 hex digits"));
    assert!(!truncated_key_output.stderr.contains("000000"));
}

#[test]
fn stores_solana_key_in_keygen_format_and_hides_it_from_agent() {
    let home = TestHome::with_policy("");
    let created = home.run_json(&["wallet", "new", "--solana"]);
    let key_path = home.file_path("solana-keypair.json");
    let secret_key: Vec<u8> = serde_json::from_slice(&fs::read(&key_path).unwrap()).unwrap();
    let address = bs58::encode(&secret_key[32..]).into_string();
    assert_eq!(created["address"], address);
    assert_eq!(fs::metadata(&key_path).unwrap().permissions().mode() & 0o777, 0o600);
    assert!(home.run(&["wallet", "new", "--solana"]).assert_exit_code(1).stderr.contains("may hold funds"));

    let solana_policy = created["policy"].as_str().unwrap();
    home.write_policy(solana_policy);
    assert_eq!(home.run(&["wallet", "address"]).assert_exit_code(0).stdout.trim(), address);

    fs::write(home.file_path("key"), PRIVATE_KEY).unwrap();
    home.write_policy(&format!("{solana_policy}\nkey_file = 'key'"));
    assert_eq!(home.run(&["wallet", "address"]).assert_exit_code(0).stdout.trim(), WALLET_ADDRESS);
    assert_eq!(home.run(&["wallet", "address", "--solana"]).assert_exit_code(0).stdout.trim(), address);

    home.write_policy("wallet.key_file = 'key'");
    assert!(home.run(&["wallet", "address", "--solana"]).assert_exit_code(1).stderr.contains("has no Solana key"));

    let base58_key = bs58::encode(&secret_key).into_string();
    home.write_policy("wallet.solana_key_env = 'MY_KEY'");
    let agent_output =
        CommandOutput::capture(home.build_command(&["run", "--no-isolate", "--", "env"]).env("MY_KEY", &base58_key))
            .assert_exit_code(0);
    assert!(agent_output.stdout.contains("HTTPS_PROXY="));
    assert!(!agent_output.stdout.contains(&base58_key));

    let import_home = TestHome::with_policy("");
    fs::write(home.file_path("exported"), format!("\u{feff}{base58_key}\r\n\r\n")).unwrap();
    let import_key = |args: &[&str]| {
        CommandOutput::capture(
            import_home.build_command(args).stdin(fs::File::open(home.file_path("exported")).unwrap()),
        )
    };

    assert!(import_key(&["wallet", "import", "--unencrypted"]).assert_exit_code(1).stderr.contains("add --solana"));
    assert!(import_key(&["wallet", "import", "--solana"]).assert_exit_code(0).stdout.contains(&address));
    assert_eq!(fs::read(import_home.file_path("solana-keypair.json")).unwrap(), fs::read(&key_path).unwrap());
}

#[test]
fn error_omits_key_given_as_variable_name_or_path() {
    let key_text = "ab".repeat(44);
    for setting in ["key_env", "key_file", "solana_key_env", "solana_key_file"] {
        let home = TestHome::with_policy(&format!("wallet.{setting} = '{key_text}'"));
        let stderr = home.run(&["wallet", "address"]).assert_exit_code(1).stderr;
        assert!(stderr.contains("not the secret itself"), "{stderr}");
        assert!(!stderr.contains("abab"), "{stderr}");
    }
}
