//! Violations of the guard rules. A message describes what would happen and never explains how to disable the rule.

use sentinel_core::refusal::{PolicyDecision, Refusal};
use serde::{Deserialize, Serialize};

/// The kind of a violation. The snake-case names are stable codes of the public interface.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ViolationCode {
    /// The command cannot be parsed, or exceeds a limit of the analysis.
    CommandUnparsed,
    /// The program or code that would run cannot be determined in advance.
    ProgramUnknown,
    /// The command executes downloaded code.
    DownloadRun,
    /// The command executes decoded code, or injects code into other programs.
    HiddenCode,
    /// The command could destroy data or exhaust system resources.
    Destructive,
    /// The command needs elevated privileges or widens permissions.
    Privileged,
    /// The command gives another machine access to this one.
    RemoteControl,
    /// The command could disclose a secret.
    SecretExposure,
    /// The command publishes something or spends money, which cannot be undone.
    Publishing,
    /// Only the owner of the policy may run the command.
    OwnerOnly,
    /// The policy blocks the command.
    CommandBlocked,
    /// The command requires approval.
    CommandApproval,
    /// A path cannot be determined or resolved in advance.
    PathUnknown,
    /// The path matches `filesystem.deny`.
    FileDenied,
    /// The access to the path requires approval.
    FileApproval,
    /// The path is outside `filesystem.allow_read` or `filesystem.allow_write`.
    FileNotAllowed,
    /// The path belongs to the operating system.
    SystemFile,
    /// The path holds sentinel's configuration, secrets or records.
    SentinelFile,
    /// The path configures the agent's hooks.
    HookSettings,
    /// The host cannot be determined in advance.
    HostUnknown,
}

/// A rule that an intent breaks. `decision` is the first field so that the strictest violation sorts last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Violation {
    pub decision: PolicyDecision,
    pub code: String,
    pub message: String,
}

impl ViolationCode {
    /// Builds a violation that needs the owner's approval.
    pub(crate) fn require_approval(self, message: impl Into<String>) -> Violation {
        self.to_violation(PolicyDecision::ApprovalRequired, message)
    }

    /// Builds a violation that blocks the intent.
    pub(crate) fn block(self, message: impl Into<String>) -> Violation {
        self.to_violation(PolicyDecision::Block, message)
    }

    /// Builds a violation with this code, `decision` and `message`.
    pub(crate) fn to_violation(self, decision: PolicyDecision, message: impl Into<String>) -> Violation {
        let code = serde_json::json!(self).as_str().unwrap_or_default().to_owned();
        Violation { decision, code, message: message.into() }
    }
}

impl From<Refusal> for Violation {
    fn from(refusal: Refusal) -> Self {
        Self { decision: refusal.decision(), code: refusal.code.as_str().into(), message: refusal.message }
    }
}
