//! Ordinary HTTP clients work through sentinel without any configuration.

use http::{Response, Version};

use crate::{
    harness::{
        agent::{HOSTS, INTERCEPTED_HOST, InteropAgent},
        environment::SOURCE_DIRECTORY,
    },
    support::origin::{MockOrigin, OriginProtocol, build_full_body},
};

async fn start_greeting_origin() -> MockOrigin {
    MockOrigin::start_with_handler(OriginProtocol::Http2, |request| {
        Response::new(build_full_body(format!("hello {}", request.uri().path())))
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn curl_works_over_http1_and_http2() {
    let origin = start_greeting_origin().await;
    let agent = InteropAgent::new(&origin);
    for host in HOSTS {
        for (flag, version) in [("--http1.1", "1.1"), ("--http2", "2")] {
            let output = agent.run(&["curl", "-sS", flag, "-w", " %{http_version}", &format!("https://{host}/curl")]);
            assert_eq!(output.stdout, format!("hello /curl {version}"), "{host}");
        }
    }
    assert_eq!(origin.received_requests().last().unwrap().version(), Version::HTTP_2);
}

/// Like git, curl first sends CONNECT without credentials, and authenticates only after the 407 response.
#[tokio::test(flavor = "multi_thread")]
async fn curl_authenticates_on_the_same_connection_after_407() {
    let origin = start_greeting_origin().await;
    let agent = InteropAgent::with_policy(&origin, "agents.ann.token = 'right'");
    let proxy = agent.home.start_proxy();
    let authenticate_with = |token| {
        let proxy_url = format!("http://ann:{token}@{}", proxy.address);
        let url = format!("https://{INTERCEPTED_HOST}/ann");
        let write_out_format = " %{http_connect} %{num_connects}";
        agent.environment.run_through_proxy(
            &proxy,
            &["curl", "-sSv", "--proxy-anyauth", "--proxy", &proxy_url, "-w", write_out_format, &url],
        )
    };

    assert!(authenticate_with("wrong").stdout.starts_with(" 407 "));
    assert_eq!(origin.connection_count(), 0);

    let output = authenticate_with("right").assert_exit_code(0);
    assert!(output.stderr.contains("< HTTP/1.1 407"), "{}", output.stderr);
    assert_eq!(output.stdout, "hello /ann 200 1");
    assert!(!origin.received_requests()[0].headers().contains_key("proxy-authorization"));
}

/// httpx parses `NO_PROXY` when a client is constructed, and fails on some notations of an IPv6 address.
#[tokio::test(flavor = "multi_thread")]
async fn python_clients_trust_intercepted_and_tunnelled_hosts() {
    let origin = start_greeting_origin().await;
    let agent = InteropAgent::new(&origin);
    for host in HOSTS {
        for library in ["requests", "httpx", "urlopen"] {
            let script = format!("{SOURCE_DIRECTORY}/tools/get.py");
            let url = format!("https://{host}/{library}");
            assert_eq!(agent.run(&["python", &script, library, &url]).stdout, format!("hello /{library}\n"), "{host}");
        }
    }
}
