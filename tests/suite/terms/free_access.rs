//! A 402 whose offers are all refused still reaches the agent if it offers free access by sign-in or authentication.

use http::Response;
use serde_json::{Value, json};

use crate::support::{
    binary::TestHome,
    origin::{MockOrigin, OriginProtocol, build_full_body},
    x402::*,
};

fn create_extensions(name: &str, domain: &str) -> Value {
    let chains = json!([{ "chainId": "eip155:84532", "type": "eip191" }]);
    json!({ name: { "info": { "domain": domain, "nonce": "1" }, "supportedChains": chains } })
}

/// Starts a seller that charges `cents` with `extensions`, and serves a request whose sign-in header is `customer`.
async fn start_seller(cents: u64, extensions: Value) -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, move |request| {
        if request.headers().get("sign-in-with-x").is_some_and(|value| value == "customer") {
            return Response::new(build_full_body("goods"));
        }
        let challenge =
            set_json_pointer(build_challenge(&[build_offer_cents(cents)]), "/extensions", extensions.clone());
        let response = Response::builder().status(402).header("payment-required", encode_json_header(&challenge));
        response.body(build_full_body(challenge.to_string())).unwrap()
    })
    .await
}

fn create_routed_home(requested: &MockOrigin, fallback: &MockOrigin) -> TestHome {
    let endpoints = [requested.url("a.test/"), fallback.url("b.test/")];
    TestHome::with_policy(&format!("routes = [{{ name = 'api', endpoints = {endpoints:?} }}]"))
}

fn get_extensions(response: &TestResponse) -> Value {
    decode_json_header(&response.headers["payment-required"])["extensions"].take()
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_sign_in_extension_until_request_has_sign_in_header() {
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();
    let client = proxy.build_client();

    for name in ["sign-in-with-x", "agentkit"] {
        let extensions = create_extensions(name, "seller.test");
        let seller = start_seller(50, extensions.clone()).await;
        let url = seller.url("seller.test/");

        let response = send_get(&client, &url).await;
        assert_eq!(response.status, 402, "{name}");
        assert_eq!(response.outcome_code(), "per_request_exceeded", "{name}");
        assert!(response.offers().is_empty(), "{name}");
        assert_eq!(get_extensions(&response), extensions, "{name}");
        assert_eq!(response.parse_json()["accepts"], json!([]), "{name}");
        assert_eq!(response.parse_json()["extensions"], extensions, "{name}");

        let response = TestResponse::fetch(client.get(&url).header(name, "stranger")).await;
        assert_eq!(response.status, 403, "{name}");
        assert_eq!(response.outcome_code(), "per_request_exceeded", "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn other_extension_does_not_preserve_402() {
    let seller = start_seller(50, json!({ "bazaar": { "info": {} } })).await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();
    assert_eq!(send_get(&proxy.build_client(), &seller.url("seller.test/")).await.status, 403);
}

#[tokio::test(flavor = "multi_thread")]
async fn preserved_402_still_creates_approval_request() {
    let seller = start_seller(10, create_extensions("sign-in-with-x", "seller.test")).await;
    let home = TestHome::with_policy("");
    let proxy = home.start_proxy();
    let url = seller.url("seller.test/");

    let response = send_get(&proxy.build_client(), &url).await;
    assert_eq!(response.status, 402);

    home.run_as_admin(&["approve", &response.approval_id()]);
    assert_eq!(send_get(&proxy.build_client(), &url).await.offers(), [build_offer_cents(10)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_authentication_challenge_and_removes_payment_challenges() {
    let seller = MockOrigin::start_with_handler(OriginProtocol::Http2, |_| {
        let mut response = build_402_response(&[build_offer_cents(50)]);
        let challenges = r#"L402 invoice="lnbc1", Bearer realm="credit""#;
        response.headers_mut().insert("www-authenticate", challenges.parse().unwrap());
        response
    })
    .await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();
    let url = seller.url("seller.test/");

    let response = send_get(&proxy.build_client(), &url).await;
    let challenges: Vec<_> = response.headers.get_all("www-authenticate").iter().collect();
    assert_eq!(response.status, 402);
    assert_eq!(response.headers.get("payment-required"), None);
    assert_eq!(challenges, [r#"Bearer realm="credit""#]);
    assert_eq!(TestResponse::fetch(proxy.build_client().get(&url).bearer_auth("spent")).await.status, 403);
}

#[tokio::test(flavor = "multi_thread")]
async fn route_keeps_sign_in_of_requested_endpoint() {
    let extensions = create_extensions("sign-in-with-x", "a.test");
    let requested = start_seller(50, extensions.clone()).await;
    for (fallback_cents, expected_offers) in [(1, vec![build_offer_cents(1)]), (50, Vec::new())] {
        let fallback = start_seller(fallback_cents, json!({})).await;
        let home = create_routed_home(&requested, &fallback);
        let proxy = home.start_proxy();
        let url = requested.url("a.test/");

        let response = send_get(&proxy.build_client(), &url).await;
        assert_eq!(response.offers(), expected_offers);
        assert_eq!(get_extensions(&response), extensions);

        let response = TestResponse::fetch(proxy.build_client().get(&url).header("sign-in-with-x", "customer")).await;
        assert_eq!(response.body, "goods");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn fallback_sign_in_does_not_preserve_402() {
    let requested = start_seller(50, json!({})).await;
    let fallback = start_seller(10, create_extensions("sign-in-with-x", "b.test")).await;
    let home = create_routed_home(&requested, &fallback);
    let proxy = home.start_proxy();

    let response = send_get(&proxy.build_client(), &requested.url("a.test/")).await;
    assert_eq!(response.status, 403);
    assert_eq!(response.outcome_code(), "unknown_trial_exceeded");
}
