//! A host's payee stays pinned until every payment to that payee is voided (released without having been sent).
//!
//! While a payee is pinned, a payment to that host with another payee address is refused with `payee_changed`.

use std::net::TcpListener;

use tokio::task::JoinHandle;

use crate::support::{
    binary::{ProxyProcess, TestHome},
    origin::MockOrigin,
    wait_until,
    x402::*,
};

/// A payment that is reserved and waits for a TLS handshake that its server never answers.
struct StalledPayment {
    listener: TcpListener,
    request: JoinHandle<TestResponse>,
}

impl StalledPayment {
    /// Starts a payment through `proxy`, and waits until it is reserved in the ledger of `home`.
    fn start(home: &TestHome, proxy: &ProxyProcess) -> Self {
        let count_payments = || home.run_json(&["payments", "list"]).as_array().unwrap().len();
        let initial_count = count_payments();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://seller.test:{}/", listener.local_addr().unwrap().port());
        let client = proxy.build_client();
        let request = tokio::spawn(async move { send_payment(&client, &url, &sign_payment_cents(1)).await });
        wait_until("the payment is reserved", || (count_payments() > initial_count).then_some(()));
        Self { listener, request }
    }

    /// Resets the connection before any byte of the payment is sent.
    async fn void(self) {
        drop(self.listener);
        assert_eq!(self.request.await.unwrap().status, 502);
    }
}

async fn pay_another_payee(proxy: &ProxyProcess, seller: &MockOrigin) -> String {
    let payment = sign_offer(&set_json_pointer(build_offer_cents(1), "/payTo", format!("0x{}", "3".repeat(40))));
    send_payment(&proxy.build_client(), &seller.url("seller.test/other"), &payment).await.outcome_code()
}

#[tokio::test(flavor = "multi_thread")]
async fn keeps_pin_when_first_of_two_concurrent_payments_is_voided() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();

    let first = StalledPayment::start(&home, &proxy);
    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("seller.test/second"), 1).await, "200");

    first.void().await;
    assert_eq!(home.get_payment_column("state"), ["released", "settled"]);
    assert_eq!(pay_another_payee(&proxy, &seller).await, "payee_changed");
}

#[tokio::test(flavor = "multi_thread")]
async fn removes_pin_when_all_payments_are_voided_in_either_order() {
    let seller = MockOrigin::start_seller().await;
    for is_reversed in [false, true] {
        let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
        let proxy = home.start_proxy();

        let mut payments = [(); 2].map(|()| StalledPayment::start(&home, &proxy));
        if is_reversed {
            payments.reverse();
        }
        for payment in payments {
            payment.void().await;
        }
        assert_eq!(home.get_payment_column("state"), ["released"; 2]);
        assert_eq!(pay_another_payee(&proxy, &seller).await, "200");
    }
}
