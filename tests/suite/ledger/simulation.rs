//! `check-payment` evaluates a simulated payment against the same ledger state as a real payment.

use crate::support::{binary::TestHome, origin::MockOrigin, x402::*};

#[tokio::test(flavor = "multi_thread")]
async fn check_payment_reports_changed_payee() {
    let seller = MockOrigin::start_seller().await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();
    assert_eq!(send_payment_cents(&proxy.build_client(), &seller.url("seller.test/"), 1).await, "200");
    let pinned_payee = home.get_payment_column("pay_to")[0].to_lowercase();

    let check_payee = |pay_to: &str| {
        let arguments = ["--domain", "seller.test", "--amount", "0.01", "--network", "base", "--pay-to", pay_to];
        home.run(&[&["--json", "check-payment"][..], &arguments].concat()).stdout
    };
    assert!(check_payee(&pinned_payee).contains("would be paid without asking"));
    assert!(check_payee(&format!("0x{}", "3".repeat(40))).contains("payee_changed"));
}
