//! The `[commands]` and `[filesystem]` tables: what an agent may run, read and write.

mod command_pattern;
mod path_pattern;

use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use self::{
    command_pattern::{ArgvPattern, CommandRegex},
    path_pattern::{PathAnchors, PathPatternSet},
};
use super::Policy;

/// The `[commands]` table.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CommandPolicy {
    /// The commands that are rejected.
    pub blocked: Vec<ArgvPattern>,
    /// The commands that require approval.
    pub approval: Vec<ArgvPattern>,
    /// Exact commands that are exempt from approval under the command rules. File and host rules still apply to them.
    pub allowed: Vec<ArgvPattern>,
    /// Regular expressions for commands that are rejected.
    pub blocked_patterns: Vec<CommandRegex>,
    /// Regular expressions for commands that require approval.
    pub approval_patterns: Vec<CommandRegex>,
}

impl Default for CommandPolicy {
    fn default() -> Self {
        let approval =
            ["npm install|i|add", "pnpm install|i|add", "yarn add", "pip install", "uv add", "docker run", "git push"];
        Self {
            blocked: Vec::new(),
            approval: approval.map(|text| text.to_owned().try_into().expect("the default patterns are valid")).into(),
            allowed: Vec::new(),
            blocked_patterns: Vec::new(),
            approval_patterns: Vec::new(),
        }
    }
}

/// The `[filesystem]` table.
#[derive(Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FilesystemPolicy {
    /// The paths that may be neither read nor written.
    pub deny: PathPatternSet,
    /// The paths that may be read.
    pub allow_read: PathPatternSet,
    /// The paths that may be written.
    pub allow_write: PathPatternSet,
    /// Whether the temporary directory may be written.
    pub allow_temp: bool,
    /// The paths that require approval to write.
    pub approval_write: PathPatternSet,
}

impl Default for FilesystemPolicy {
    fn default() -> Self {
        let parse_patterns = |texts: &str| {
            PathPatternSet::from_patterns(texts.split_whitespace()).expect("the default patterns are valid")
        };
        Self {
            deny: parse_patterns(
                ".env .env.* !.env.example !.env.sample !.env.template
                id_rsa id_ed25519 id_ecdsa *.pem *.key *.p12 *.pfx
                ~/.ssh ~/.gnupg ~/.aws ~/.config/gcloud ~/.config/gh ~/.config/solana ~/.foundry/keystores
                ~/.kube/config ~/.docker/config.json ~/.claude/.credentials.json ~/.cargo/credentials.toml
                ~/.netrc ~/.npmrc ~/.pypirc ~/.git-credentials /etc/shadow /proc/*/environ",
            ),
            allow_read: parse_patterns("/**"),
            allow_write: parse_patterns("./**"),
            allow_temp: true,
            approval_write: parse_patterns(".github/workflows/** .git .mcp.json .bashrc .zshrc .profile .bash_profile"),
        }
    }
}

impl Policy {
    /// Returns the secret files that the policy references, followed by the policy file itself.
    pub fn list_protected_files(&self) -> impl Iterator<Item = PathBuf> {
        let wallet = self
            .wallet
            .iter()
            .flat_map(|wallet| [&wallet.key_file, &wallet.keystore, &wallet.password_file, &wallet.solana_key_file]);
        let secret_files = wallet
            .chain(self.agents.values().map(|agent| &agent.token_file))
            .chain(self.rpc.nodes.iter().map(|node| &node.url_file))
            .chain(self.routes.groups.iter().flat_map(|route| &route.endpoints).map(|endpoint| &endpoint.secret_file))
            .chain([&self.network.parent_proxy_file, &self.alerts.webhook_file, &self.ledger.url_file]);
        let policy_directory = self.source_path.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
        secret_files.flatten().map(|path| policy_directory.join(path)).chain(self.source_path.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::parse_policy;

    #[test]
    fn protects_each_secret_file_that_the_policy_references() {
        for key in [
            "wallet.key_file",
            "wallet.solana_key_file",
            "agents.coder.token_file",
            "network.parent_proxy_file",
            "alerts.webhook_file",
            "ledger.url_file",
        ] {
            let policy = parse_policy(&format!("{key} = '/etc/secret'"));
            assert_eq!(policy.list_protected_files().collect::<Vec<_>>(), [Path::new("/etc/secret")], "{key}");
        }
    }
}
