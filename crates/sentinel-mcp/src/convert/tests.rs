//! Tests of the conversion of mythos-sentinel policies.

use proptest::prelude::*;
use sentinel_core::{
    policy::{EnforcementMode, mcp::ToolNamingMode},
    refusal::PolicyDecision,
    testing::{parse_host, parse_policy, parse_usd},
};
use sentinel_test_util::build_proptest_config;

use super::*;

const FULL_POLICY_JSON: &str = r#"{
  "version": "0.10", "mode": "monitor", "project": "shop",
  "filesystem": { "deny": ["secrets/**", "*.{a,b}"], "allowRead": ["**/*"], "allowWrite": ["src/**", "README.md"] },
  "commands": { "blockedPatterns": ["make\\s+deploy", "a(?!b)"], "approvalPatterns": ["just\\s+ship"] },
  "network": { "blockUnknown": true, "deniedDomains": ["bad.example", "https://worse.example/x"] },
  "payments": { "x402": {
    "enabled": true, "strategy": "explorer", "enforceAllowlist": true, "maxDailyUsdc": 1,
    "maxPerRequestUSDC": 0.1, "maxDailyUSDC": 7, "requireApprovalAboveUSDC": "0.05",
    "trustedDomains": ["a.example"], "allowedDomains": ["b.example"], "deniedDomains": ["c.example"],
    "unknown": { "allowTrial": false, "maxPerRequestUSDC": 1e-6, "maxDailyUSDC": 0.3, "requireApprovalAboveUSDC": 0 },
    "routeScore": { "autoAllowMinScore": 90, "requireApprovalBelowScore": 70, "blockBelowScore": 40 } } },
  "routeScore": { "telemetry": { "enabled": true, "localOnly": true, "collectPrompts": true } },
  "findings": { "failOn": ["high"] },
  "mcpProxy": { "mode": "enforce", "toolNameStrategy": "prefix", "defaultAction": "block", "upstreams": [
    { "id": "exa", "command": "node", "args": ["s.js"], "cwd": "tools", "env": { "A B": "1" }, "initTimeoutMs": 8000 } ] }
}"#;

fn convert_json(json: &str) -> Result<ConvertedPolicy, ConversionError> {
    convert_policy(json, Path::new("/shop"))
}

#[test]
fn converts_every_section() {
    let text = convert_json(FULL_POLICY_JSON).unwrap().policy;
    let Policy { mode, network, payments, commands, filesystem, telemetry, mcp, .. } = parse_policy(&text);
    let expected = "[payments]\nstrategy = 'strict'\nmax_per_request = '0.1'\nmax_daily = 7\napproval_above = '0.05'
        trusted_domains = ['a.example', 'b.example']\ndenied_domains = ['c.example']
        unknown = { allow_trial = false, max_per_request = '0.000001', max_daily = '0.3', approval_above = 0 }
        route_score = { auto_allow_min = 90, approval_below = 70, block_below = 40 }";
    assert_eq!(payments, parse_policy(expected).payments);
    assert_eq!((mode, telemetry.enabled), (EnforcementMode::Monitor, true));
    let is_allowed = |name| network.check_host(&parse_host(name)).is_ok();
    assert_eq!(["api.github.com", "bad.example", "other.example"].map(is_allowed), [true, false, false]);
    assert!(commands.blocked_patterns[0].matches("Make  deploy") && commands.approval.is_empty());
    assert_eq!(filesystem.allow_write.iter_patterns().collect::<Vec<_>>(), ["src/**", "./README.md"]);
    assert!(
        ["~/.ssh", "secrets/**"].iter().all(|pattern| filesystem.deny.iter_patterns().any(|text| text == *pattern))
    );
    assert_eq!((mcp.default_action, mcp.tool_names), (PolicyDecision::Block, ToolNamingMode::Prefix));
    let server = &mcp.upstreams[0];
    assert_eq!((server.cwd.as_deref(), server.env["A B"].expose()), (Some(Path::new("/shop/tools")), "1"));
    assert!(text.contains("# for all agents together"), "the comments stay");
}

#[test]
fn lists_unsupported_settings() {
    let keys: Vec<_> =
        convert_json(FULL_POLICY_JSON).unwrap().dropped_settings.into_iter().map(|note| note.key).collect();
    let expected = "network.deniedDomains commands.blockedPatterns filesystem.deny project payments.x402.maxDailyUsdc \
        routeScore.telemetry.collectPrompts findings.failOn mcpProxy.mode";
    assert_eq!(keys.join(" "), expected);
}

#[test]
fn omitted_key_keeps_default() {
    let minimal = convert_json(r#"{"version": "0.10", "mode": "enforce"}"#).unwrap();
    assert!(minimal.dropped_settings.is_empty());
    assert_eq!(parse_policy(&minimal.policy).payments.max_daily, parse_usd("5"));
}

#[test]
fn error_names_key_of_invalid_value() {
    for (json, cause) in [
        ("[]", "not a mythos policy"),
        (r#"{"name": "a package"}"#, "not a mythos policy"),
        ("{\n\"mode\": }", "line 2"),
        (r#"{"mode": "off"}"#, "mode: "),
        (r#"{"payments": {"x402": {"maxDailyUSDC": -1}}}"#, "payments.x402.maxDailyUSDC: "),
        (r#"{"network": {"deniedDomains": "a.example"}}"#, "network.deniedDomains: expected a list"),
        (r#"{"mcpProxy": {"upstreams": [{"id": "a"}]}}"#, "has no `command`"),
    ] {
        let error = convert_json(json).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

proptest! {
    #![proptest_config(build_proptest_config(128))]

    #[test]
    fn converted_policy_always_loads(index in 0..FULL_POLICY_JSON.len(), byte in 32..127u8) {
        let mut json = FULL_POLICY_JSON.as_bytes().to_vec();
        json[index] = byte;
        if let Ok(converted) = convert_json(str::from_utf8(&json).unwrap()) {
            prop_assert!(toml::from_str::<Policy>(&converted.policy).is_ok());
        }
    }
}
