//! The payee of a payment that is split between recipients.

use std::fmt::Display;

use alloy_primitives::U256;

/// Returns the payee of a payment of `total` to `recipients`, each with its amount. It is compared with the
/// host's previous payees, and with the payees of mandates and approvals.
///
/// It is the first recipient if that one receives at least half. Otherwise it is all recipients joined by `+`, so that
/// a known payee with a small share cannot conceal payments to other addresses.
pub(crate) fn format_payee(recipients: &[(impl Display, U256)], total: U256) -> String {
    match recipients {
        [(first, amount), ..] if *amount >= total - *amount => first.to_string(),
        _ => recipients.iter().map(|(address, _)| address.to_string()).collect::<Vec<_>>().join("+"),
    }
}
