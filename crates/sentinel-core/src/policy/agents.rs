//! The `[agents.NAME]` tables: the agents that may use the proxy, and their individual limits.

use std::{collections::BTreeMap, fmt, num::NonZeroU32, path::PathBuf, str::FromStr, sync::Arc};

use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};

use super::SecretString;
use crate::money::Usd;

const MAX_NAME_BYTES: usize = 64;

/// The policy of each agent, by name.
pub type AgentPolicies = BTreeMap<AgentName, AgentPolicy>;

/// An agent name of letters, digits, `.`, `_` and `-`, which needs no escaping in a URL or a terminal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct AgentName(Arc<str>);

/// The text is not a valid agent name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} is not an agent name; use up to {MAX_NAME_BYTES} letters, digits, '.', '_' or '-'", quote_untrusted(.0))]
pub struct InvalidAgentName(String);

impl AgentName {
    /// Returns the name.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// The default name is used for every client of a proxy whose policy lists no agents.
impl Default for AgentName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl FromStr for AgentName {
    type Err = InvalidAgentName;

    fn from_str(text: &str) -> Result<Self, InvalidAgentName> {
        let has_valid_characters = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !has_valid_characters || !(1..=MAX_NAME_BYTES).contains(&text.len()) {
            return Err(InvalidAgentName(text.to_owned()));
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for AgentName {
    type Error = InvalidAgentName;

    fn try_from(text: String) -> Result<Self, InvalidAgentName> {
        text.parse()
    }
}

impl From<AgentName> for String {
    fn from(name: AgentName) -> Self {
        name.to_string()
    }
}

impl fmt::Display for AgentName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The credentials and limits of one agent. The global limits also apply.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AgentPolicy {
    /// The proxy token. Secret resolution fills it from `token_env` or `token_file`.
    pub token: Option<SecretString>,
    /// The environment variable that contains the token.
    pub token_env: Option<String>,
    /// The file that contains the token.
    pub token_file: Option<PathBuf>,
    /// The limit on the agent's payments in a UTC day.
    pub max_daily: Option<Usd>,
    /// The limit on a single payment.
    pub max_per_request: Option<Usd>,
    /// The limit on the cost of the agent's model calls in a UTC day.
    pub model_max_daily: Option<Usd>,
    /// The request rate limit, which overrides the one in `[rate_limits]`.
    pub requests_per_minute: Option<NonZeroU32>,
    /// The payment rate limit, which overrides the one in `[rate_limits]`.
    pub payments_per_minute: Option<NonZeroU32>,
}

/// The rate limits of an agent. `None` means unlimited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RateLimits {
    /// The maximum number of requests per minute.
    pub requests_per_minute: Option<NonZeroU32>,
    /// The maximum number of payments per minute.
    pub payments_per_minute: Option<NonZeroU32>,
}

/// The error for an agent name that is missing or not in the policy. It displays as the comma-separated valid names,
/// for the caller to include in its own message.
#[derive(Debug, thiserror::Error)]
#[error("{}", valid_names.iter().map(AgentName::as_str).collect::<Vec<_>>().join(", "))]
pub struct UnknownAgentError {
    valid_names: Vec<AgentName>,
}

impl super::Policy {
    /// Returns the agent called `name`, or `None` if the policy lists no agents. Fails if it lists agents and `name`
    /// is not one of them.
    pub fn find_agent(
        &self,
        name: Option<&AgentName>,
    ) -> Result<Option<(&AgentName, &AgentPolicy)>, UnknownAgentError> {
        if self.agents.is_empty() {
            return Ok(None);
        }
        let build_error = || UnknownAgentError { valid_names: self.agents.keys().cloned().collect() };
        name.and_then(|name| self.agents.get_key_value(name)).map(Some).ok_or_else(build_error)
    }

    /// Returns the rate limits of `agent`, using the global value for each one that it does not set.
    pub fn resolve_rate_limits(&self, agent: &AgentName) -> RateLimits {
        let agent_policy = self.agents.get(agent);
        RateLimits {
            requests_per_minute: agent_policy
                .and_then(|policy| policy.requests_per_minute)
                .or(self.rate_limits.requests_per_minute),
            payments_per_minute: agent_policy
                .and_then(|policy| policy.payments_per_minute)
                .or(self.rate_limits.payments_per_minute),
        }
    }
}
