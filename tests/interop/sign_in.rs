//! The official `sign-in-with-x` client can access a resource that it already bought, even if every offer exceeds a
//! spending limit.

use serde_json::{Value, json};

use crate::{
    harness::{
        environment::{InteropEnvironment, SOURCE_DIRECTORY},
        seller::{SELLER_URL, SdkSeller},
        server::ExternalServer,
    },
    support::{binary::ProxyProcess, origin::OriginProtocol, x402::TRUSTED_SELLER_POLICY},
};

/// Requests the seller's resource as `user_name`. Returns the status, and the seller's name or the refusal's code.
fn request_as(proxy: &ProxyProcess, user_name: &str) -> Value {
    let command =
        ["node", &format!("{SOURCE_DIRECTORY}/sdk/sign-in-buyer.mjs"), &format!("{SELLER_URL}/exact"), user_name];
    let response = InteropEnvironment::new().run_through_proxy(proxy, &command).assert_exit_code(0).parse_json();
    json!([response["status"], response["body"].get("seller").unwrap_or(&response["body"]["code"])])
}

#[tokio::test(flavor = "multi_thread")]
async fn past_purchase_is_served_after_the_budget_is_exhausted() {
    let seller = SdkSeller::start_script("sign-in-seller.mjs").await;
    let home = seller.create_home(&format!("{TRUSTED_SELLER_POLICY}payments.max_daily = 0.02"));
    let proxy = home.start_proxy();
    for _ in 0..2 {
        assert_eq!(request_as(&proxy, "customer"), json!([200, "requested"]));
    }
    assert_eq!(request_as(&proxy, "stranger"), json!([403, "daily_budget_exceeded"]));
    seller.assert_paid(&home, 2).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn route_lets_a_customer_sign_in_and_a_new_user_pay_the_fallback() {
    let seller = SdkSeller::start_script("sign-in-seller.mjs").await;
    let first_home = seller.create_home(TRUSTED_SELLER_POLICY);
    assert_eq!(request_as(&first_home.start_proxy(), "customer"), json!([200, "requested"]));

    let fallback = ExternalServer::start(
        OriginProtocol::Http1,
        &["node", &format!("{SOURCE_DIRECTORY}/sdk/fallback-seller.mjs"), "2"],
    )
    .await;
    let home = seller.create_home(&format!(
        "payments.max_per_request = 0.01\nroutes = [{{ name = 'api', endpoints = ['{SELLER_URL}/', '{}'] }}]",
        fallback.origin.url("b.test")
    ));
    let proxy = home.start_proxy();
    assert_eq!((request_as(&proxy, "customer"), home.get_daily_spend()), (json!([200, "requested"]), "0.00".into()));
    assert_eq!((request_as(&proxy, "stranger"), home.get_daily_spend()), (json!([200, "2"]), "0.01".into()));
}
