//! Paid uploads with curl, to a seller that responds with 503. Each retry is signed again, but only the first
//! authorization is forwarded.

use std::collections::HashSet;

use http::header::{CONTENT_TYPE, EXPECT};

use crate::{
    harness::environment::InteropEnvironment,
    support::{
        binary::TestHome,
        origin::{MockOrigin, OriginProtocol},
        raw::generate_test_bytes,
        x402::{
            ATOMIC_UNITS_PER_CENT, TRUSTED_SELLER_POLICY, build_offer, build_receipt_response, encode_json_header,
            sign_offer,
        },
    },
};

const ATTEMPT_COUNT: usize = 4;

fn count_distinct_headers(seller: &MockOrigin, header_name: &str) -> usize {
    seller
        .received_requests()
        .iter()
        .map(|request| request.headers()[header_name].clone())
        .collect::<HashSet<_>>()
        .len()
}

/// Uploads `a.wav` repeatedly with `curl_arguments`, then once with its last byte changed. Returns the seller.
async fn assert_one_authorization_per_file(
    curl_arguments: &[&str],
    http_version: &str,
    file_size: usize,
) -> MockOrigin {
    let seller =
        MockOrigin::start_with_handler(OriginProtocol::Http2, |_| build_receipt_response(503, false, "")).await;
    let home = TestHome::with_policy(TRUSTED_SELLER_POLICY);
    let proxy = home.start_proxy();
    let environment = InteropEnvironment::new();
    let url = seller.url("seller.test/transcribe");
    let upload_file = || {
        let header =
            format!("payment-signature: {}", encode_json_header(&sign_offer(&build_offer(ATOMIC_UNITS_PER_CENT))));
        let command = ["curl", "-sS", "--write-out", "%{http_version} %{http_code}", "--header", &header, &url];
        let stdout =
            environment.run_through_proxy(&proxy, &[&command, curl_arguments].concat()).assert_exit_code(0).stdout;
        assert_eq!(stdout, format!("{http_version} 503"), "{curl_arguments:?}, {file_size} bytes");
    };

    let mut content = generate_test_bytes(file_size).to_vec();
    environment.write_file("a.wav", &content);
    for _ in 0..ATTEMPT_COUNT {
        upload_file();
    }
    assert_eq!(seller.received_requests().len(), ATTEMPT_COUNT);
    assert!(seller.received_requests().iter().all(|request| memchr::memmem::find(request.body(), &content).is_some()));
    assert_eq!((count_distinct_headers(&seller, "payment-signature"), home.get_daily_spend().as_str()), (1, "0.01"));

    content[file_size - 1] ^= 1;
    environment.write_file("a.wav", &content);
    upload_file();
    assert_eq!((count_distinct_headers(&seller, "payment-signature"), home.get_daily_spend().as_str()), (2, "0.02"));
    seller
}

#[tokio::test(flavor = "multi_thread")]
async fn form_retried_with_a_new_boundary_is_paid_once() {
    for (version_option, http_version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        // Over HTTP/1.1, curl adds `Expect: 100-continue` to a body of more than 1 MiB.
        for file_size in [1000, 2 << 20] {
            let curl_arguments = [version_option, "--form", "file=@a.wav"];
            let seller = assert_one_authorization_per_file(&curl_arguments, http_version, file_size).await;
            assert_eq!(count_distinct_headers(&seller, CONTENT_TYPE.as_str()), ATTEMPT_COUNT + 1);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn http2_upload_with_100_continue_is_paid_once() {
    let expect_header = format!("{EXPECT}: 100-continue");
    for body_arguments in [["--data-binary", "@a.wav"], ["--form", "file=@a.wav"]] {
        let curl_arguments = [&["--http2", "--header", &expect_header], &body_arguments[..]].concat();
        assert_one_authorization_per_file(&curl_arguments, "2", 100_000).await;
    }
}
