//! Evaluates [`Effects`] against the policy. The strictest violation determines the verdict.

use std::net::Ipv4Addr;

use sentinel_core::{
    host::{Host, address::classify_private_address},
    policy::{EnforcementMode, NetworkPolicy, Policy, guards::CommandPolicy},
    refusal::{PolicyDecision, RefusalCode},
};
use sentinel_util::{localhost::is_localhost_or_subdomain, text::quote_untrusted};

use crate::{
    Effects, GuardVerdict,
    file_rules::FileRules,
    rules::GUARD_RULES,
    violation::{Violation, ViolationCode},
};

/// The maximum number of violations described in a verdict's message.
const MAX_REPORTED_VIOLATIONS: usize = 3;

/// Returns the verdict of `policy` on `effects`. In monitor mode the verdict always allows.
pub fn evaluate_effects(policy: &Policy, effects: &Effects) -> GuardVerdict {
    let mut violations: Vec<_> = effects.violations.iter().rev().cloned().collect();
    if !effects.file_accesses.is_empty() {
        let rules = FileRules::new(policy, effects);
        violations.extend(effects.file_accesses.iter().filter_map(|access| rules.find_violation(access)));
    }
    violations.extend(check_hosts(&policy.network, effects));
    violations.extend(check_commands(&policy.commands, effects));

    let strictest = violations.iter().map(|violation| violation.decision).max().unwrap_or(PolicyDecision::Allow);
    violations.retain(|violation| violation.decision == strictest);
    violations.dedup();
    let Some(code) = violations.first().map(|first| first.code.clone()) else {
        return GuardVerdict {
            decision: strictest,
            code: "allowed".into(),
            message: "No rule is violated.".into(),
            unenforced_decision: None,
        };
    };

    let mut sentences: Vec<_> =
        violations.iter().take(MAX_REPORTED_VIOLATIONS).map(|violation| violation.message.clone()).collect();
    if violations.len() > MAX_REPORTED_VIOLATIONS {
        sentences.push(format!("And {} more.", violations.len() - MAX_REPORTED_VIOLATIONS));
    }

    let (decision, unenforced_decision) = match policy.mode {
        EnforcementMode::Enforce => (strictest, None),
        EnforcementMode::Monitor => (PolicyDecision::Allow, Some(strictest)),
    };
    if unenforced_decision.is_some() {
        sentences.push("Monitor mode allows it.".into());
    }
    GuardVerdict { decision, code, message: sentences.join(" "), unenforced_decision }
}

/// One program call, joined with spaces so that regular expressions can match it.
struct CallText {
    text: String,
    /// Whether the call matches a pattern in `commands.allowed`.
    is_allowed: bool,
}

/// Checks each call against the built-in rules and `commands`. The `allowed` list skips approval, but not a block.
fn check_commands(commands: &CommandPolicy, effects: &Effects) -> Vec<Violation> {
    let mut violations = Vec::new();
    if effects.calls.is_empty() && effects.command_text.is_empty() {
        return violations;
    }

    let mut call_texts = Vec::new();
    for call in &effects.calls {
        let is_allowed = commands.allowed.iter().any(|pattern| pattern.matches_exactly(call));
        let block_patterns = commands.blocked.iter().filter(|pattern| pattern.matches(call));
        let approval_patterns = commands.approval.iter().filter(|pattern| pattern.matches(call));
        let call_violations = GUARD_RULES
            .find_command_violations(call)
            .chain(block_patterns.map(|pattern| build_block_violation(pattern.as_str())))
            .chain(approval_patterns.map(|pattern| build_approval_violation(pattern.as_str())));
        violations
            .extend(call_violations.filter(|violation| !is_allowed || violation.decision == PolicyDecision::Block));
        call_texts.push(CallText { text: call.join(" "), is_allowed });
    }

    for regex in &commands.blocked_patterns {
        if regex.matches(&effects.command_text) || call_texts.iter().any(|call| regex.matches(&call.text)) {
            violations.push(build_block_violation(regex.as_str()));
        }
    }

    for regex in &commands.approval_patterns {
        let mut matching_calls = call_texts.iter().filter(|call| regex.matches(&call.text)).peekable();
        // The whole text matches whenever an allowed call does, so it is consulted only if no call matches.
        let needs_approval = if matching_calls.peek().is_some() {
            matching_calls.any(|call| !call.is_allowed)
        } else {
            regex.matches(&effects.command_text)
        };
        if needs_approval {
            violations.push(build_approval_violation(regex.as_str()));
        }
    }
    violations
}

fn build_block_violation(pattern: &str) -> Violation {
    ViolationCode::CommandBlocked.block(format!("The owner blocks commands like {}.", quote_untrusted(pattern)))
}

fn build_approval_violation(pattern: &str) -> Violation {
    ViolationCode::CommandApproval
        .require_approval(format!("The owner approves commands like {} first.", quote_untrusted(pattern)))
}

/// Checks every host in `effects`. An unknown host requires approval only if `network` restricts hosts.
fn check_hosts(network: &NetworkPolicy, effects: &Effects) -> impl Iterator<Item = Violation> {
    let is_restricted = network.block_unknown || network.denied_domains != Default::default();
    let unknown = (effects.has_unknown_host && is_restricted).then(|| {
        ViolationCode::HostUnknown.require_approval("The command reaches a host that is not known until it runs.")
    });
    let is_from_command = !effects.calls.is_empty();
    effects.hosts.iter().filter_map(move |host| check_host(network, host, is_from_command)).chain(unknown)
}

/// Applies the proxy's network rules to `host`, as far as that is possible without a DNS lookup.
fn check_host(network: &NetworkPolicy, host: &Host, is_from_command: bool) -> Option<Violation> {
    if let Err(refusal) = network.check_host(host) {
        return Some(refusal.into());
    }
    let address = match host {
        _ if network.hosts.get(host).is_some() => return None,
        Host::Ip(ip) => *ip,
        Host::Name(name) if is_localhost_or_subdomain(name) => Ipv4Addr::LOCALHOST.into(),
        Host::Name(name) => GUARD_RULES.get_known_address(name)?,
    };

    // A command may connect to loopback, where the servers that the agent started listen.
    let is_local_server = is_from_command && classify_private_address(address) == Some("loopback");
    let refusal = network.check_address(host, address).err()?;
    if is_local_server && refusal.code == RefusalCode::PrivateAddress {
        return None;
    }
    Some(refusal.into())
}
