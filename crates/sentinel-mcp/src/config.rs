//! Parses the file given to `mcp proxy --config`: mythos-sentinel's `mcpProxy`, or an MCP client's `mcpServers`.
//!
//! mythos-sentinel is a separate tool whose configuration format sentinel accepts.
//!
//! An agent may have written the file, so it can add servers and tighten the policy but can never loosen it.

use std::{collections::BTreeMap, path::PathBuf};

use sentinel_config::parse_json;
use sentinel_core::{
    policy::{
        PolicyDuration, SecretString,
        mcp::{McpPolicy, McpServerId, McpUpstreamConfig, ToolNamingMode},
    },
    refusal::PolicyDecision,
};
use sentinel_util::text::{append_likely_cause, quote_untrusted};
use serde::Deserialize;
use serde_json::Value;

/// The reason why an MCP configuration file is invalid.
#[derive(Debug, thiserror::Error)]
pub enum McpConfigError {
    /// The text is not JSON of the expected shape. The message locates the problem.
    #[error("{0}")]
    Syntax(String),
    /// The file disables the proxy.
    #[error("`enabled` is false")]
    Disabled,
    /// The server with this name has neither a command nor a URL.
    #[error("the server {} has no `command`", quote_untrusted(.0))]
    MissingCommand(String),
    /// An argument or environment value is an array, an object or null.
    #[error("each value in `{key}` of the server {} must be text", quote_untrusted(server))]
    NonScalarValue {
        /// `args` or `env`.
        key: &'static str,
        /// The name of the server.
        server: String,
    },
}

/// The union of both file formats. Unknown keys are ignored, because both formats have keys that sentinel does not use.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct McpConfigFile {
    mcp_proxy: Option<Box<McpConfigFile>>,
    enabled: Option<bool>,
    mode: Option<String>,
    approval_mode: Option<String>,
    tool_name_strategy: Option<ToolNamingMode>,
    expose_sentinel_tools: Option<bool>,
    default_action: Option<PolicyDecision>,
    upstreams: Vec<McpServerEntry>,
    #[serde(alias = "servers")]
    mcp_servers: BTreeMap<String, McpServerEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct McpServerEntry {
    id: Option<String>,
    name: Option<String>,
    command: Option<String>,
    args: Vec<Value>,
    cwd: Option<PathBuf>,
    env: BTreeMap<String, Value>,
    init_timeout_ms: Option<u64>,
    disabled: bool,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
}

/// Adds the servers and options in the JSON `text` to `settings`. Returns a warning for each setting that it ignores.
pub fn apply_config(text: &str, settings: &mut McpPolicy) -> Result<Vec<String>, McpConfigError> {
    // serde would also deserialize a struct from an array.
    if !text.trim_start().starts_with('{') {
        let message = "expected a JSON object with `mcpServers` or `upstreams`";
        return Err(McpConfigError::Syntax(append_likely_cause(message, text.trim_start(), 1)));
    }

    let mut top_level: McpConfigFile = parse_json(text).map_err(|error| McpConfigError::Syntax(error.to_string()))?;
    let file = match top_level.mcp_proxy.take() {
        Some(mut inner) => {
            inner.mcp_servers.append(&mut top_level.mcp_servers);
            *inner
        }
        None => top_level,
    };

    if file.enabled == Some(false) {
        return Err(McpConfigError::Disabled);
    }
    let mut warnings = Vec::new();
    for (key, value, enforcing_value) in
        [("mode", file.mode, "enforce"), ("approvalMode", file.approval_mode, "return_error")]
    {
        if let Some(value) = value.filter(|value| value != enforcing_value) {
            warnings
                .push(format!("{key} {} is ignored, since only the policy can loosen a rule", quote_untrusted(&value)));
        }
    }

    settings.default_action = settings.default_action.max(file.default_action.unwrap_or(PolicyDecision::Allow));
    settings.tool_names = file.tool_name_strategy.unwrap_or(settings.tool_names);
    settings.expose_sentinel_tools = file.expose_sentinel_tools.unwrap_or(settings.expose_sentinel_tools);

    let named_upstreams = file.upstreams.into_iter().zip(1..).map(|(entry, number)| {
        (entry.id.clone().or(entry.name.clone()).unwrap_or_else(|| format!("upstream{number}")), entry)
    });
    for (name, entry) in named_upstreams.chain(file.mcp_servers).filter(|(_, entry)| !entry.disabled) {
        let has_command = entry.command.as_deref().is_some_and(|command| !command.trim().is_empty());
        if has_command {
            settings.upstreams.push(entry.into_upstream(&name)?);
        } else if entry.url.is_some() {
            warnings.push(format!(
                "{} is left out, since it is reached over HTTP; `sentinel run` and `sentinel proxy` meter such servers",
                quote_untrusted(&name)
            ));
        } else {
            return Err(McpConfigError::MissingCommand(name));
        }
    }
    Ok(warnings)
}

impl McpServerEntry {
    fn into_upstream(self, name: &str) -> Result<McpUpstreamConfig, McpConfigError> {
        let to_text = |value: Value, key: &'static str| match value {
            Value::String(text) => Ok(text),
            Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
            _ => Err(McpConfigError::NonScalarValue { key, server: name.into() }),
        };
        let env = self.env.into_iter().map(|(key, value)| Ok((key, SecretString::new(to_text(value, "env")?))));
        Ok(McpUpstreamConfig {
            id: McpServerId::from_name_lossy(name),
            command: self.command.unwrap_or_default(),
            args: self.args.into_iter().map(|arg| to_text(arg, "args")).collect::<Result<_, _>>()?,
            cwd: self.cwd,
            env: env.collect::<Result<_, McpConfigError>>()?,
            start_timeout: self
                .init_timeout_ms
                .filter(|ms| *ms > 0)
                .map(|ms| PolicyDuration::from_secs(ms.div_ceil(1000))),
        })
    }
}

/// Expands `${NAME}`, `${env:NAME}` and `${NAME:-default}` in `text`, using `get_variable`. A reference that has no
/// value is left unchanged.
pub fn expand_variables(text: &str, get_variable: impl Fn(&str) -> Option<String>) -> String {
    let mut segments = text.split("${");
    let mut expanded = segments.next().unwrap_or_default().to_owned();
    for segment in segments {
        let replacement = segment
            .split_once('}')
            .and_then(|(reference, rest)| Some(resolve_reference(reference, &get_variable)? + rest));
        expanded += &replacement.unwrap_or_else(|| format!("${{{segment}"));
    }
    expanded
}

/// Returns the value of `reference`, which is the text between `${` and `}`, or `None` if it has none.
fn resolve_reference(reference: &str, get_variable: impl Fn(&str) -> Option<String>) -> Option<String> {
    let (name, default) = match reference.split_once(":-") {
        Some((name, default)) => (name, Some(default)),
        None => (reference, None),
    };
    let is_upper_case = name.bytes().all(|byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9' | b'_'));
    let name = match name.strip_prefix("env:") {
        Some(name) => name,
        None if is_upper_case => name,
        // A name that is not upper case is more likely a variable of a script that is passed as an argument.
        None => return None,
    };
    get_variable(name).or(default.map(String::from))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MYTHOS_CONFIG_JSON: &str = r#"{"version":"0.10","mcpProxy":{"mode":"monitor","defaultAction":"allow","toolNameStrategy":"prefix",
        "upstreams":[{"id":"exa","command":"npx","args":["-y",1],"env":{"PORT":80},"initTimeoutMs":8000},{"command":"b"}]}}"#;

    #[test]
    fn adds_servers_without_loosening_policy() {
        let mut settings = McpPolicy { default_action: PolicyDecision::Block, ..McpPolicy::default() };
        let warnings = apply_config(MYTHOS_CONFIG_JSON, &mut settings).unwrap();
        assert!(warnings.len() == 1 && warnings[0].contains("monitor"));
        assert_eq!((settings.default_action, settings.tool_names), (PolicyDecision::Block, ToolNamingMode::Prefix));
        let [exa, second] = &settings.upstreams[..] else { panic!() };
        assert_eq!((&*exa.args[1], exa.env["PORT"].expose(), second.id.as_str()), ("1", "80", "upstream2"));

        let client_config = r#"{"defaultAction":"block","mcpServers":{"my files":{"command":"a"},"off":{"disabled":true},"far":{"url":"u"}}}"#;
        let mut settings = McpPolicy::default();
        assert_eq!(apply_config(client_config, &mut settings).unwrap().len(), 1);
        assert_eq!((settings.upstreams.len(), settings.upstreams[0].id.as_str()), (1, "my_files"));
        assert_eq!(settings.default_action, PolicyDecision::Block);
    }

    #[test]
    fn error_names_invalid_setting() {
        for (text, cause) in [
            ("[]", "expected a JSON object"),
            (r#"{"upstreams":[{"id":"a"}]}"#, "\"a\" has no `command`"),
            (r#"{"mcpServers":{"a":{"command":"x","args":"-y"}}}"#, "mcpServers.a.args"),
            (r#"{"mcpServers":{"a":{"command":"x","env":{"A":[]}}}}"#, "`env`"),
            (r#"{"defaultAction":"blok"}"#, "did you mean `block`"),
            (r#"{"mcpProxy":{"enabled":false}}"#, "`enabled` is false"),
        ] {
            let error = apply_config(text, &mut McpPolicy::default()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn expands_variables_without_recursion() {
        let get_variable = |name: &str| (name == "A").then(|| "${A}!".to_owned());
        assert_eq!(
            expand_variables("${A} ${env:A} ${B:-b} ${B} ${a:-1} $A ${", get_variable),
            "${A}! ${A}! b ${B} ${a:-1} $A ${"
        );
    }

    proptest::proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(512))]

        #[test]
        fn corrupt_config_never_loosens_policy(index in 0..MYTHOS_CONFIG_JSON.len(), byte in 0..128u8) {
            let mut text = MYTHOS_CONFIG_JSON.as_bytes().to_vec();
            let mut settings = McpPolicy { default_action: PolicyDecision::Block, ..McpPolicy::default() };
            text[index] = byte;
            let _ = apply_config(str::from_utf8(&text).unwrap(), &mut settings);
            proptest::prop_assert_eq!(settings.default_action, PolicyDecision::Block);
        }
    }
}
