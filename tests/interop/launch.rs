//! Buyers without proxy configuration stop at the budget, however sentinel launches them.

use crate::{
    harness::{
        buyer::SdkBuyer,
        environment::InteropEnvironment,
        seller::{HALF_DOLLAR_BUDGET_POLICY, SELLER_URL, SdkSeller},
    },
    support::binary::TestHome,
};

const CONFINED: &[&str] = &["sentinel", "run", "--"];
const UNCONFINED: &[&str] = &["sentinel", "run", "--no-isolate", "--"];
/// The buyers that ignore the proxy variables unless sentinel's shim for Node.js or Python is preloaded.
const PROXY_UNAWARE_BUYERS: [SdkBuyer; 2] = [SdkBuyer::Fetch, SdkBuyer::Httpx];

/// Passes on only the variables that an MCP client gives its server.
const WITH_MCP_ENVIRONMENT: &[&str] = &build_shell_prefix(
    r#"exec env -i HOME="$HOME" LOGNAME=agent PATH="$PATH" SHELL=/bin/sh TERM=dumb USER=agent "$@""#,
);
/// Bypasses the wrappers that restore the variables, as running a program by its absolute path does.
const WITHOUT_WRAPPERS: &[&str] = &build_shell_prefix(r#"PATH=${PATH#*:} && exec "$@""#);

/// Returns a command prefix that runs `script` with the rest of the command line as its arguments.
const fn build_shell_prefix(script: &str) -> [&str; 4] {
    ["sh", "-c", script, "sh"]
}

/// Attempts 80 purchases of one cent at `url`, and asserts that the budget of 50 cents is spent exactly.
async fn assert_stops_at_budget(
    buyer: SdkBuyer,
    environment: &InteropEnvironment,
    launcher: &[&str],
    seller: &SdkSeller,
    home: &TestHome,
    url: &str,
) {
    let purchases = buyer.build_command(environment, &format!("{url}/exact"), 80, 64).run_with_launcher(home, launcher);
    purchases.assert_outcomes(&[("paid", 50), ("daily_budget_exceeded", 30)]);
    seller.assert_paid(home, 50).await;
}

/// Runs each of `buyers` under the concatenated `launchers`, with a new seller and home.
async fn assert_all_stop_at_budget(buyers: &[SdkBuyer], environment: &InteropEnvironment, launchers: &[&[&str]]) {
    for buyer in buyers {
        let seller = SdkSeller::start().await;
        let home = seller.create_home(HALF_DOLLAR_BUDGET_POLICY);
        environment.chown_home(&home);
        assert_stops_at_budget(*buyer, environment, &launchers.concat(), &seller, &home, SELLER_URL).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn confined_root_stops_at_budget_needs_root() {
    assert_all_stop_at_budget(&SdkBuyer::UNMODIFIED_CLIENTS, &InteropEnvironment::for_root(), &[CONFINED]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn confined_unprivileged_user_stops_at_budget_needs_root() {
    let require_nobody = build_shell_prefix(r#"test "$(id -u)" = 65534 && exec "$@""#);
    assert_all_stop_at_budget(
        &SdkBuyer::UNMODIFIED_CLIENTS,
        &InteropEnvironment::for_nobody(),
        &[CONFINED, &require_nobody],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unconfined_run_stops_at_budget() {
    assert_all_stop_at_budget(&SdkBuyer::UNMODIFIED_CLIENTS, &InteropEnvironment::new(), &[UNCONFINED]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn official_buyers_stop_at_exactly_the_run_budget() {
    let environment = InteropEnvironment::new();
    for buyer in SdkBuyer::UNMODIFIED_CLIENTS {
        let seller = SdkSeller::start().await;
        let home = seller.create_home(HALF_DOLLAR_BUDGET_POLICY);
        let launcher = ["sentinel", "run", "--budget", "0.30", "--"];
        let purchases = buyer
            .build_command(&environment, &format!("{SELLER_URL}/exact"), 80, 64)
            .run_with_launcher(&home, &launcher);
        purchases.assert_outcomes(&[("paid", 30), ("run_budget_exceeded", 50)]);
        seller.assert_paid(&home, 30).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn shell_configured_by_sentinel_env_stops_at_budget() {
    for buyer in SdkBuyer::UNMODIFIED_CLIENTS {
        let seller = SdkSeller::start().await;
        let home = seller.create_home(HALF_DOLLAR_BUDGET_POLICY);
        let proxy = home.start_proxy();
        let script = format!(r#"eval "$(sentinel env --listen {})" && exec "$@""#, proxy.address);
        assert_stops_at_budget(
            buyer,
            &InteropEnvironment::new(),
            &build_shell_prefix(&script),
            &seller,
            &home,
            SELLER_URL,
        )
        .await;
    }
}

/// The shims must not break a program that configures its own proxy.
#[tokio::test(flavor = "multi_thread")]
async fn buyers_with_their_own_proxy_configuration_stop_at_budget() {
    assert_all_stop_at_budget(
        &[SdkBuyer::FetchProxied, SdkBuyer::HttpxProxied],
        &InteropEnvironment::new(),
        &[CONFINED],
    )
    .await;
}

/// Without proxy variables or shims, only the interception of port 443 brings these buyers to the proxy.
#[tokio::test(flavor = "multi_thread")]
async fn confined_buyers_with_only_ca_variables_stop_at_budget() {
    let with_only_ca_variables = build_shell_prefix(
        r#"exec env -i PATH="$PATH" SSL_CERT_FILE="$SSL_CERT_FILE" NODE_EXTRA_CA_CERTS="$SSL_CERT_FILE" "$@""#,
    );
    assert_all_stop_at_budget(
        &PROXY_UNAWARE_BUYERS,
        &InteropEnvironment::new(),
        &[CONFINED, WITHOUT_WRAPPERS, &with_only_ca_variables],
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn buyers_launched_as_mcp_servers_stop_at_budget() {
    for launcher in [CONFINED, UNCONFINED] {
        assert_all_stop_at_budget(&PROXY_UNAWARE_BUYERS, &InteropEnvironment::new(), &[launcher, WITH_MCP_ENVIRONMENT])
            .await;
    }
}

/// These buyers bundle their root certificates, so without the variables they reject sentinel's CA. Their plaintext
/// requests are still intercepted and metered.
#[tokio::test(flavor = "multi_thread")]
async fn mcp_server_that_bypasses_the_wrappers_fails_closed() {
    let environment = InteropEnvironment::new();
    let launcher = [CONFINED, WITHOUT_WRAPPERS, WITH_MCP_ENVIRONMENT].concat();
    for buyer in PROXY_UNAWARE_BUYERS {
        let seller = SdkSeller::start().await;
        let home = seller.create_home(HALF_DOLLAR_BUDGET_POLICY);
        let outcomes = buyer
            .build_command(&environment, &format!("{SELLER_URL}/exact"), 1, 1)
            .run_with_launcher(&home, &launcher)
            .count_outcomes();
        assert!(outcomes.keys().any(|outcome| outcome.contains("certificate")), "{outcomes:?}");
        seller.assert_paid(&home, 0).await;

        let plaintext_home = seller.create_plaintext_home(HALF_DOLLAR_BUDGET_POLICY);
        assert_stops_at_budget(buyer, &environment, &launcher, &seller, &plaintext_home, "http://seller.test").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nested_run_restores_the_variables_of_an_mcp_server() {
    assert_all_stop_at_budget(
        &PROXY_UNAWARE_BUYERS,
        &InteropEnvironment::new(),
        &[CONFINED, WITHOUT_WRAPPERS, WITH_MCP_ENVIRONMENT, CONFINED],
    )
    .await;
}
