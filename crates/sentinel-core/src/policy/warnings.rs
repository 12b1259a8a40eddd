//! Detects policy settings that are valid but risky or ineffective.

use std::time::Duration;

use super::{EnforcementMode, Policy};

/// The longest validity that common sellers require, which is Circle Gateway's, rounded up to whole days.
const MIN_RECOMMENDED_VALIDITY: Duration = Duration::from_hours(8 * 24);

/// Returns a warning for each setting in `policy` that may not have the intended effect.
pub fn collect_warnings(policy: &Policy) -> Vec<String> {
    let network = &policy.network;
    let payments = &policy.payments;
    let checks = [
        (policy.mode == EnforcementMode::Monitor, "mode is \"monitor\", so no budget is enforced"),
        (!network.tunnel.is_empty(), "payments to the hosts in network.tunnel are neither seen nor limited"),
        (
            !payments.unmetered_rpc.is_empty(),
            "transactions sent to the nodes in payments.unmetered_rpc are not limited",
        ),
        (
            !network.allowed_domains.is_empty() && !network.block_unknown,
            "network.allowed_domains does nothing without block_unknown = true",
        ),
        (
            network.allowed_domains.is_empty() && network.block_unknown,
            "block_unknown with no allowed_domains blocks every host",
        ),
        (
            payments.unknown.max_per_request > payments.unknown.approval_above,
            "unknown hosts still require approval above payments.unknown.approval_above, the lower of their two limits",
        ),
        (
            payments.require_mandate && payments.mandate_signers.is_empty(),
            "require_mandate with no mandate_signers makes every payment require approval",
        ),
        (
            payments.max_validity.duration() < MIN_RECOMMENDED_VALIDITY,
            "payments.max_validity is below 8d, but thirdweb sellers need 1d and Circle Gateway needs over 7d; \
             remove the key to use the default",
        ),
    ];
    let mut warnings: Vec<_> =
        checks.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.to_owned()).collect();

    for (name, agent) in &policy.agents {
        if agent.max_daily > Some(payments.max_daily) || agent.max_per_request > Some(payments.max_per_request) {
            warnings.push(format!("agents.{name} has a limit above the one in [payments], which still applies"));
        }
    }
    warnings
}
