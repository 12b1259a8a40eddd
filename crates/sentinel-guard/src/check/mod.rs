//! Analyzes a *check*: a shell command, such as `cargo test`, whose exit status is recorded as evidence.
//!
//! A check that cannot fail or that ran no tests is not evidence. If the analysis is inconclusive, the check is accepted.

mod constant_commands;
mod control_flow;
pub(crate) mod program_spec;
pub mod shell;
mod test_runners;
mod test_summary;
#[cfg(test)]
mod tests;

pub use self::{
    control_flow::explain_always_passes,
    test_runners::{count_tests_run, get_no_tests_hint, has_test_summary},
};
