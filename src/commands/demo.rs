//! `sentinel demo`: runs the real proxy and ledger in a temporary home, between a built-in buyer and seller.

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context as _, Result, anyhow, ensure};
use jiff::Timestamp;
use sentinel_config::home::HomeDirectory;
use sentinel_core::money::Usd;
use sentinel_ledger::{Durability, approvals::ApprovalResponse};
use sentinel_net::ca::{CertificateAuthority, encode_pem};
use sentinel_proxy::{
    gate::approvals,
    reports::spend,
    runtime::run_with_proxy,
    server::{ListenerConfig, ProxyServer, bind_listener},
};
use serde::Serialize;
use serde_json::{Value, json};

use crate::{
    cli::{context::CommandContext, output::print_line},
    demo::{buyer::DemoBuyer, seller::DemoSeller},
};

/// The seller's price for each path, in millionths of a dollar.
const PRICES: [(&str, u64); 3] = [("/today", 10_000), ("/annual", 100_000), ("/query", 50_000)];
const DEMO_POLICY: &str = r#"[payments]
max_daily = "0.26"
trusted_domains = ["search.test"]
denied_domains = ["casino.test"]
"#;

pub(crate) fn run(context: &CommandContext) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let home = HomeDirectory::locate(Some(directory.path().to_owned()))?;
    let policy_file = home.resolve_policy_file(None);
    let proxy = ProxyServer::open(&home, policy_file.clone())?;
    run_with_proxy(&proxy, run_demo(context, &proxy, &policy_file.path))
}

async fn run_demo(context: &CommandContext, proxy: &Arc<ProxyServer>, policy_path: &Path) -> Result<()> {
    let mut session = start_session(context, proxy, policy_path).await?;
    run_purchases(&mut session, proxy).await?;
    report_totals(&session, proxy).await
}

/// Starts the seller, writes the demo policy to `policy_path`, and serves `proxy` on a free loopback port.
async fn start_session<'a>(
    context: &'a CommandContext,
    proxy: &Arc<ProxyServer>,
    policy_path: &Path,
) -> Result<DemoSession<'a>> {
    let seller = DemoSeller::start(CertificateAuthority::new_ephemeral()?, &PRICES).await?;
    fs::write(policy_path.with_file_name("seller.pem"), encode_pem(seller.ca.certificates()))?;
    let network_settings =
        format!("[network]\nextra_roots = ['seller.pem']\nhosts = {{ test = '{}' }}", seller.address);
    fs::write(policy_path, format!("{DEMO_POLICY}{network_settings}"))?;
    let listener = bind_listener(([127, 0, 0, 1], 0).into())?;
    let buyer =
        DemoBuyer::new(listener.local_addr()?, proxy.ca.current().certificates()).map_err(|error| anyhow!(error))?;
    tokio::spawn(proxy.clone().serve(listener, ListenerConfig::default()));
    Ok(DemoSession { context, buyer, seller, steps: Vec::new() })
}

/// Makes and narrates the purchases that demonstrate each rule of the policy.
async fn run_purchases(session: &mut DemoSession<'_>, proxy: &ProxyServer) -> Result<()> {
    let rules: String = DEMO_POLICY.lines().map(|line| format!("\n    {line}")).collect();
    session.print_narration(&format!(
        "A buyer that signs anything, with a throwaway key, buys through the proxy under this policy:\n{rules}"
    ))?;

    session.print_narration("\n1. An unknown host gets a small trial.")?;
    session.make_purchase("weather.test", "/today", "paid").await?;

    session.print_narration("\n2. A more expensive purchase from an unknown host is held for the owner.")?;
    let id = session
        .make_purchase("reports.test", "/annual", "unknown_trial_exceeded")
        .await?
        .context("the refusal has no approval id")?;

    session.print_narration(&format!("\n3. The owner runs `sentinel approve {id}`, and the retry goes through."))?;
    let now = Timestamp::now();
    let expires_at = proxy.admission.policy.current().policy.payments.approval_expiry.add_to(now);
    proxy
        .admission
        .ledger
        .write(Durability::Synced, move |transaction| {
            approvals::apply_approval_response(transaction, &id, ApprovalResponse::ApproveOnce, now, expires_at)
        })
        .await??;
    session.make_purchase("reports.test", "/annual", "paid").await?;

    session.print_narration("\n4. A denied host is never paid.")?;
    session.make_purchase("casino.test", "/today", "host_denied").await?;

    session.print_narration("\n5. A trusted host is paid without asking, until the day's budget is spent.")?;
    for expected in ["paid", "paid", "paid", "daily_budget_exceeded"] {
        session.make_purchase("search.test", "/query", expected).await?;
    }
    Ok(())
}

/// Prints the ledger's total and the seller's. Fails if they differ.
async fn report_totals(session: &DemoSession<'_>, proxy: &ProxyServer) -> Result<()> {
    let now = Timestamp::now();
    let config = proxy.admission.policy.load_latest().await;
    let spend = proxy
        .admission
        .ledger
        .write(Durability::Unsynced, move |transaction| spend::build_spend_report(transaction, &config.policy, now))
        .await?;
    let ledger_total = spend.today_usd;
    let seller_total = session.seller.signed_total();
    ensure!(
        ledger_total == seller_total,
        "the ledger counts {ledger_total} USD, but the seller holds {seller_total} USD"
    );
    let report = json!({ "steps": session.steps, "ledger_usd": ledger_total, "seller_usd": seller_total });
    session.context.print_report(&report, |_| {
        format!(
            "\nThe ledger counts {ledger_total} of {} USD, and the seller holds signatures for {seller_total} USD.\n\
             To do this for your own agent, start with `sentinel run --budget 1 -- COMMAND`.",
            spend.max_daily_usd
        )
    })
}

/// The parties of the demo, and the purchases made so far.
struct DemoSession<'a> {
    context: &'a CommandContext,
    buyer: DemoBuyer,
    seller: Arc<DemoSeller>,
    steps: Vec<PurchaseRecord>,
}

#[derive(Serialize)]
struct PurchaseRecord {
    url: String,
    status: u16,
    outcome: String,
    paid_usd: Usd,
}

impl DemoSession<'_> {
    fn print_narration(&self, text: &str) -> Result<()> {
        if self.context.json { Ok(()) } else { print_line(text) }
    }

    /// Buys `path` from `host`, and fails unless the outcome is `expected`. Returns any approval request's id.
    async fn make_purchase(&mut self, host: &str, path: &str, expected: &str) -> Result<Option<String>> {
        let previous_total = self.seller.signed_total();
        let response = self.buyer.fetch_with_payment(host, path).await.map_err(|error| anyhow!(error))?;
        let body: Value = serde_json::from_slice(response.body())?;
        let url = format!("https://{host}{path}");
        let status = response.status().as_u16();
        let paid_usd = self.seller.signed_total().saturating_sub(previous_total);
        let outcome = body["code"].as_str().unwrap_or(if paid_usd > Usd::ZERO { "paid" } else { "unpaid" });
        self.print_narration(&match (body["message"].as_str(), body["hint"].as_str()) {
            (Some(message), Some(hint)) => format!("   {url:<28} {status} {outcome}\n      {message}\n      {hint}"),
            _ => format!("   {url:<28} {status} {outcome} {paid_usd} USD"),
        })?;
        ensure!(outcome == expected, "{url} had the outcome {outcome}, but {expected} was expected");
        self.steps.push(PurchaseRecord { url, status, outcome: outcome.into(), paid_usd });
        Ok(body["approval_id"].as_str().map(String::from))
    }
}
