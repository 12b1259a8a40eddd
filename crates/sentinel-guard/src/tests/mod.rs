//! Tests of the guards. Each case is only analyzed: no test runs a command or opens a connection.

mod commands;
mod files;

use std::{fs, os::unix::fs::symlink};

use sentinel_core::testing::parse_policy;
use tempfile::TempDir;

use super::*;

/// A temporary user home that contains a project.
struct GuardFixture {
    _temp_dir: TempDir,
    context: ExecutionContext,
}

impl GuardFixture {
    fn new() -> Self {
        let temp_dir = tempfile::tempdir().unwrap();
        let user_home = temp_dir.path().canonicalize().unwrap().join("me");
        let project = user_home.join("work/app");
        let sentinel_home = user_home.join(".local/share/sentinel");
        let files = ".env .env.example server.key README.md src/main.rs target/app .git/config .claude/a ../other/a ../../.ssh/id_rsa";
        for file in files.split(' ').map(|name| context::normalize_path(&project.join(name))) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, "").unwrap();
        }

        for (link, target) in [
            ("settings", ".env"),
            ("outside", "../other"),
            ("dangling", "../new"),
            ("loop", "loop"),
            (".claude/settings.local.json", "../shared.json"),
        ] {
            symlink(target, project.join(link)).unwrap();
        }

        Self {
            context: ExecutionContext { user_home, ..ExecutionContext::new(&project, &project, &[&sentinel_home]) },
            _temp_dir: temp_dir,
        }
    }

    /// Checks the command `text`, in which `⏎` stands for a newline, against the policy `policy_toml`.
    fn check_command(&self, policy_toml: &str, text: &str) -> GuardVerdict {
        check_intent(&parse_policy(policy_toml), &self.context, &GuardIntent::Command(text.replace('⏎', "\n")))
    }
}

/// Formats `verdict` as its decision and code, such as `block destructive`. `ask` means approval is required.
fn format_verdict(verdict: &GuardVerdict) -> String {
    match verdict.decision {
        PolicyDecision::Allow => "allow".into(),
        PolicyDecision::ApprovalRequired => format!("ask {}", verdict.code),
        PolicyDecision::Block => format!("block {}", verdict.code),
    }
}
