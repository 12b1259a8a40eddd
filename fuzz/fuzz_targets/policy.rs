//! Fuzzes the policy file parser, including its `[rpc]` table, durations and host patterns.

#![no_main]

use sentinel_core::{
    host::{HostPattern, HostSet},
    policy::{Policy, PolicyDuration, SecretUrl},
};

/// How many quoted strings of an input are also parsed as standalone values.
const MAX_QUOTED_VALUES: usize = 8;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // This reaches the value parsers even when the input as a whole is not valid TOML.
    for quoted in text.split(['"', '\'']).skip(1).step_by(2).take(MAX_QUOTED_VALUES) {
        check_value_parsers(quoted);
    }

    let Ok(policy) = toml::from_str::<Policy>(text) else { return };
    let payments = &policy.payments;
    for duration in
        [payments.max_validity, payments.approval_wait, payments.approval_expiry, policy.network.idle_timeout]
    {
        assert_duration_round_trips(duration);
    }

    for node in &policy.rpc.nodes {
        if let Some(chain_id) = node.chain_id {
            assert_eq!(node.network, format!("eip155:{chain_id}"), "a chain must have one canonical name");
        }
        assert_eq!(
            policy.rpc.find_node(&node.network).unwrap().config_key,
            node.config_key,
            "a chain must have only one node"
        );
        let url_sources = [node.url.is_some(), node.url_env.is_some(), node.url_file.is_some()];
        assert_eq!(url_sources.into_iter().filter(|is_set| *is_set).count(), 1);
    }
});

/// Parses `text` as a duration, a node URL and a host pattern, and asserts the invariants of each that succeeds.
fn check_value_parsers(text: &str) {
    if let Ok(duration) = text.parse() {
        assert_duration_round_trips(duration);
    }

    if let Ok(url) = text.parse::<SecretUrl>() {
        let path_and_query = url.path_and_query.expose();
        assert!(path_and_query.starts_with('/'));
        assert!(path_and_query.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#'));
    }

    let Ok(pattern) = text.parse::<HostPattern>() else { return };
    let hosts = HostSet::from(vec![pattern.clone()]);
    match pattern {
        HostPattern::HostAndSubdomains(host) => assert!(hosts.matches_host(&host)),
        HostPattern::SubdomainsOnly(domain) => {
            assert!(!hosts.matches_host(&domain.parse().unwrap()));
            if let Ok(subdomain) = format!("a.{domain}").parse() {
                assert!(hosts.matches_host(&subdomain));
            }
        }
    }
}

fn assert_duration_round_trips(duration: PolicyDuration) {
    assert_eq!(duration.to_string().parse(), Ok(duration), "a formatted duration must parse to the same value");
}
