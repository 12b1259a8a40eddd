//! Decides whether an agent may run a command, read or write a file, or connect to a host. Nothing is ever executed.
//!
//! A decision has two steps. [`analyze_intent`] computes the [`Effects`] of an intent in the agent's environment,
//! without the policy. [`evaluate_effects`] checks those effects against the policy. Under `sentinel run`, the effects
//! are sent over the control socket, and the supervising process performs the second step.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod check;
mod context;
mod effects;
mod evaluate;
mod file_rules;
mod rules;
mod shell;
pub mod tool_call;
mod violation;

use std::path::PathBuf;

use sentinel_core::{host::Host, policy::Policy, refusal::PolicyDecision};
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};

pub use self::{context::ExecutionContext, effects::Effects, evaluate::evaluate_effects};
use self::{
    effects::{FileAccessKind, UrlTarget, parse_url_target},
    violation::ViolationCode,
};

/// An action that an agent is about to perform.
#[derive(Clone, Debug)]
pub enum GuardIntent {
    /// Runs a shell command.
    Command(String),
    /// Reads or writes one file.
    File {
        /// The file. A relative path starts at the working directory.
        path: PathBuf,
        /// Whether the file is read or written.
        operation: FileAccessMode,
    },
    /// Operates on a path and everything below it.
    Tree {
        /// The root of the tree. A relative path starts at the working directory.
        path: PathBuf,
        /// What happens to the tree.
        operation: TreeOperation,
    },
    /// Connects to a host.
    Host(Host),
    /// Connects to a URL, or to a host with an optional port, given as the agent wrote it.
    Url(String),
}

/// Whether a file is read or written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would print variant docs and change the layout of --help")]
pub enum FileAccessMode {
    Read,
    Write,
}

/// An operation on a whole directory tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TreeOperation {
    /// The tree is read as the source of a copy.
    Copy,
    /// The tree is overwritten.
    Replace,
    /// The tree is deleted.
    Remove,
}

/// The result of checking an intent against the policy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuardVerdict {
    /// The decision to enforce.
    pub decision: PolicyDecision,
    /// The stable code of the deciding violation, or `allowed`.
    pub code: String,
    /// An explanation for the agent.
    pub message: String,
    /// In monitor mode, where `decision` always allows, the decision that enforce mode would have made.
    #[serde(rename = "would_be", default, skip_serializing_if = "Option::is_none")]
    pub unenforced_decision: Option<PolicyDecision>,
}

/// Analyzes `intent` in `context` and evaluates its effects against `policy`.
pub fn check_intent(policy: &Policy, context: &ExecutionContext, intent: &GuardIntent) -> GuardVerdict {
    evaluate_effects(policy, &analyze_intent(context, intent))
}

/// Returns the programs, files and hosts that `intent` would use in `context`.
pub fn analyze_intent(context: &ExecutionContext, intent: &GuardIntent) -> Effects {
    let mut effects = Effects::from_context(context);
    let to_absolute_path = |path| context.working_directory.join(context.expand_tilde(path));
    match intent {
        GuardIntent::Command(text) => shell::analyze_command(context, text, &mut effects),
        GuardIntent::File { path, operation } => {
            let kind = match operation {
                FileAccessMode::Read => FileAccessKind::Read,
                FileAccessMode::Write => FileAccessKind::Write,
            };
            effects.record_access(context, &to_absolute_path(path), kind);
        }
        GuardIntent::Tree { path, operation } => {
            let kind = match operation {
                TreeOperation::Copy => FileAccessKind::ReadTree,
                TreeOperation::Replace => FileAccessKind::WriteTree,
                TreeOperation::Remove => FileAccessKind::DeleteTree,
            };
            effects.record_access(context, &to_absolute_path(path), kind);
        }
        GuardIntent::Host(host) => effects.hosts.push(host.clone()),
        GuardIntent::Url(url) => match parse_url_target(url) {
            Some(UrlTarget::Host(host)) => effects.hosts.push(host),
            Some(UrlTarget::File(path)) => effects.record_access(context, &path, FileAccessKind::Read),
            None => {
                let message = format!("No host can be parsed from {}.", quote_untrusted(url));
                effects.add_violation(ViolationCode::HostUnknown.require_approval(message));
            }
        },
    }
    effects
}

#[cfg(test)]
mod tests;
