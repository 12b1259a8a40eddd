//! A reserved payment is counted if the transport calls `send` on its permit, and voided if it drops the permit unused.
//!
//! A `Permit` is the value that the proxy's admission check returns to allow the transport to forward one payment.

use sentinel_config::home::HomeDirectory;
use sentinel_core::{host::Host, payment::embedded::EmbeddedPayment};
use sentinel_ledger::Principal;
use sentinel_proxy::{
    gate::{
        Permit,
        stdio::{McpCredential, McpPayment, McpToolTarget},
    },
    server::ProxyServer,
};
use serde_json::json;

use crate::support::{
    binary::TestHome,
    x402::{build_offer_cents, sign_offer},
};

/// Admits a payment of one cent in this process, passes its permit to `transport`, and returns the day's spend.
async fn measure_spend_after(transport: impl FnOnce(Permit<McpCredential>)) -> String {
    let home = TestHome::with_policy("");
    let directory = HomeDirectory::locate(Some(home.file_path(""))).unwrap();
    let proxy = ProxyServer::open(&directory, directory.resolve_policy_file(None)).unwrap();

    let params = json!({ "name": "weather", "_meta": { "x402/payment": sign_offer(&build_offer_cents(1)) } });
    let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    let embedded_payment = EmbeddedPayment::from_body(message.to_string().as_bytes(), false).unwrap();
    let server = "seller.mcp.invalid".parse::<Host>().unwrap().try_into().unwrap();
    let payment = McpPayment::new(McpToolTarget { server, tool: None }, &embedded_payment);

    transport(payment.admit(&proxy.admission, &Principal::default(), None).await.unwrap());
    proxy.admission.close();
    home.get_daily_spend()
}

#[tokio::test(flavor = "multi_thread")]
async fn counts_payment_whose_transport_reports_nothing() {
    assert_eq!(measure_spend_after(|permit| drop(permit.send())).await, "0.01");
}

#[tokio::test(flavor = "multi_thread")]
async fn voids_payment_whose_message_is_dropped_with_its_permit() {
    assert_eq!(measure_spend_after(drop).await, "0.00");
}
