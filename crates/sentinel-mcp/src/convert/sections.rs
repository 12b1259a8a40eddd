//! Maps each key of `mythos.policy.json` to its sentinel setting.

use std::path::Path;

use sentinel_core::policy::{
    guards::{FilesystemPolicy, PathPatternSet},
    mcp::{McpPolicy, McpUpstreamConfig},
};
use serde_json::{Value, json};
use toml_edit::{ArrayOfTables, InlineTable, Table, value};

use super::{ConversionError, PolicyConverter, build_note};

pub(crate) const TOP_LEVEL_KEYS: [&str; 8] =
    ["version", "mode", "payments", "network", "commands", "filesystem", "routeScore", "mcpProxy"];

/// The JSON key and the TOML key of each scalar that is copied unchanged.
const SCALAR_KEY_MAPPINGS: [(&str, &str); 18] = [
    ("mode", "mode"),
    ("network.blockUnknown", "network.block_unknown"),
    ("payments.x402.strategy", "payments.strategy"),
    ("payments.x402.maxPerRequestUSDC", "payments.max_per_request"),
    ("payments.x402.maxDailyUSDC", "payments.max_daily"),
    ("payments.x402.requireApprovalAboveUSDC", "payments.approval_above"),
    ("payments.x402.requireMandate", "payments.require_mandate"),
    ("payments.x402.unknown.allowTrial", "payments.unknown.allow_trial"),
    ("payments.x402.unknown.maxPerRequestUSDC", "payments.unknown.max_per_request"),
    ("payments.x402.unknown.maxDailyUSDC", "payments.unknown.max_daily"),
    ("payments.x402.unknown.requireApprovalAboveUSDC", "payments.unknown.approval_above"),
    ("payments.x402.routeScore.autoAllowMinScore", "payments.route_score.auto_allow_min"),
    ("payments.x402.routeScore.requireApprovalBelowScore", "payments.route_score.approval_below"),
    ("payments.x402.routeScore.blockBelowScore", "payments.route_score.block_below"),
    ("routeScore.telemetry.enabled", "telemetry.enabled"),
    ("mcpProxy.toolNameStrategy", "mcp.tool_names"),
    ("mcpProxy.exposeSentinelTools", "mcp.expose_sentinel_tools"),
    ("mcpProxy.defaultAction", "mcp.default_action"),
];

/// The JSON key and the TOML key of each list that is copied unchanged.
const LIST_KEY_MAPPINGS: [(&str, &str); 5] = [
    ("network.allowedDomains", "network.allowed_domains"),
    ("network.deniedDomains", "network.denied_domains"),
    ("payments.x402.deniedDomains", "payments.denied_domains"),
    ("commands.blockedPatterns", "commands.blocked_patterns"),
    ("commands.approvalPatterns", "commands.approval_patterns"),
];

/// The allowed domains of a mythos-sentinel policy that omits the list.
const DEFAULT_ALLOWED_DOMAINS: &str =
    "api.github.com api.openai.com api.anthropic.com api.coinbase.com api.developer.coinbase.com api.exa.ai";
/// The trusted domains of a mythos-sentinel policy that omits the list.
const DEFAULT_TRUSTED_DOMAINS: &str = "api.coinbase.com api.developer.coinbase.com api.exa.ai www.x402.org x402.org";

impl PolicyConverter {
    pub(super) fn convert_sections(&mut self, directory: &Path) -> Result<(), ConversionError> {
        let mode = self.source.get("mode").cloned().unwrap_or("enforce".into());
        if self.source["mcpProxy"]["mode"] == mode {
            self.take_value("mcpProxy.mode");
        }
        if self.source["payments"]["x402"]["requireMandate"] == true {
            let reason = "a mandate counts only once its signer is in payments.mandate_signers";
            self.changed_settings.push(build_note("payments.x402.requireMandate", reason));
        }

        if self.source["commands"]["approvalPatterns"].is_array() {
            self.set_list("commands.approval", &[]);
        }
        self.set_list("network.allowed_domains", &split_words(DEFAULT_ALLOWED_DOMAINS));
        for (source_key, target_key) in SCALAR_KEY_MAPPINGS {
            self.convert_scalar(source_key, target_key)?;
        }

        for (source_key, target_key) in LIST_KEY_MAPPINGS {
            if let Some(items) = self.convert_list(source_key, target_key, str::to_owned)? {
                self.set_list(target_key, &items);
            }
        }

        self.convert_payments()?;
        self.convert_filesystem()?;
        self.convert_mcp_servers(directory)
    }

    fn convert_payments(&mut self) -> Result<(), ConversionError> {
        const KEY: &str = "payments.trusted_domains";
        let trusted = self.convert_list("payments.x402.trustedDomains", KEY, str::to_owned)?;
        let allowed = self.convert_list("payments.x402.allowedDomains", KEY, str::to_owned)?;
        self.set_list(
            KEY,
            &[trusted.unwrap_or_else(|| split_words(DEFAULT_TRUSTED_DOMAINS)), allowed.unwrap_or_default()].concat(),
        );
        match self.take_value("payments.x402.enforceAllowlist") {
            Some(Value::Bool(true)) => self.set_value("payments.strategy", "strict".into()),
            Some(Value::Bool(false)) | None => {}
            Some(_) => {
                return Err(ConversionError::invalid_value("payments.x402.enforceAllowlist", "expected true or false"));
            }
        }
        Ok(())
    }

    fn convert_filesystem(&mut self) -> Result<(), ConversionError> {
        let defaults = FilesystemPolicy::default();
        self.convert_path_restrictions("filesystem.deny", "filesystem.deny", &defaults.deny)?;
        self.convert_path_restrictions(
            "filesystem.approvalWrite",
            "filesystem.approval_write",
            &defaults.approval_write,
        )?;
        if let Some(patterns) =
            self.convert_list("filesystem.allowRead", "filesystem.allow_read", anchor_to_project_root)?
        {
            self.set_list("filesystem.allow_read", &patterns);
        }

        let reason = match self.convert_list(
            "filesystem.allowWrite",
            "filesystem.allow_write",
            anchor_to_project_root,
        )? {
            Some(patterns) => {
                self.set_list("filesystem.allow_write", &patterns);
                "a write elsewhere needs approval, except in a temporary directory; \"./**\" would open the whole project"
            }
            None => "it is not set, so an agent may write anywhere in its project",
        };
        self.changed_settings.push(build_note("filesystem.allowWrite", reason));
        Ok(())
    }

    /// Converts a list of restricted paths and merges it with `defaults`. The owner's patterns come last, so that they
    /// override sentinel's exceptions.
    fn convert_path_restrictions(
        &mut self,
        source_key: &str,
        target_key: &str,
        defaults: &PathPatternSet,
    ) -> Result<(), ConversionError> {
        let Some(owner_patterns) = self.convert_list(source_key, target_key, str::to_owned)? else { return Ok(()) };
        let default_patterns: Vec<_> =
            defaults.iter_patterns().map(String::from).filter(|pattern| !owner_patterns.contains(pattern)).collect();
        self.set_list(target_key, &[default_patterns, owner_patterns].concat());
        self.changed_settings
            .push(build_note(source_key, format!("sentinel's own patterns are kept beside these, in {target_key}")));
        Ok(())
    }

    fn convert_mcp_servers(&mut self, directory: &Path) -> Result<(), ConversionError> {
        const KEY: &str = "mcpProxy.upstreams";
        let Some(upstreams) = self.take_value(KEY) else { return Ok(()) };
        let mut settings = McpPolicy::default();
        let warnings = crate::config::apply_config(&json!({ "upstreams": upstreams }).to_string(), &mut settings);
        let warnings = warnings.map_err(ConversionError::InvalidServers)?;
        self.dropped_settings.extend(warnings.into_iter().map(|warning| build_note(KEY, warning)));
        let servers: ArrayOfTables =
            settings.upstreams.iter().map(|upstream| build_server_table(upstream, directory)).collect();
        self.document["mcp"]["upstreams"] = servers.into();
        Ok(())
    }
}

fn build_server_table(upstream: &McpUpstreamConfig, directory: &Path) -> Table {
    let McpUpstreamConfig { id, command, args, cwd, env, start_timeout } = upstream;
    let env: InlineTable = env.iter().map(|(name, secret)| (name, secret.expose())).collect();
    let keys = [
        ("id", Some(value(id.as_str()))),
        ("command", Some(value(command))),
        ("args", Some(value(toml_edit::Array::from_iter(args)))),
        ("cwd", cwd.as_ref().map(|cwd| value(&*directory.join(cwd).to_string_lossy()))),
        ("env", (!env.is_empty()).then(|| value(env))),
        ("start_timeout", start_timeout.map(|timeout| value(timeout.to_string()))),
    ];
    keys.into_iter().filter_map(|(key, item)| Some((key, item?))).collect()
}

fn split_words(text: &str) -> Vec<String> {
    text.split(' ').map(String::from).collect()
}

/// Prefixes a bare name with `./`. Such a `pattern` matches only at the project root in mythos-sentinel, but at any
/// depth in sentinel.
fn anchor_to_project_root(pattern: &str) -> String {
    if pattern.contains('/') || pattern.is_empty() { pattern.into() } else { format!("./{pattern}") }
}

/// Returns whether `key` is only metadata, or whether `value` describes what sentinel always does.
pub(crate) fn is_redundant_setting(key: &str, value: &Value) -> bool {
    match key.trim_prefix("routeScore.telemetry.") {
        "version" | "$schema" => true,
        "payments.x402.enabled" | "routeScore.enabled" | "mcpProxy.enabled" | "anonymous" | "localOnly" => {
            value == true
        }
        "receipts.includeFileHashes" => value == true,
        "collectPrompts" | "collectResponses" | "collectWalletBalances" => value == false,
        "mcpProxy.approvalMode" => value == "return_error",
        _ => false,
    }
}

/// Returns the reason why the mythos-sentinel setting `key` has no equivalent, or `None` for an unknown key.
pub(crate) fn get_unsupported_reason(key: &str) -> Option<&'static str> {
    let reasons = [
        ("project", "one policy serves every project"),
        ("payments.x402.enabled", "payments are always checked; max_daily = 0 stops them all"),
        ("routeScore.telemetry.", "telemetry is counts only, kept in the ledger and sent nowhere"),
        ("routeScore.", "scores are always kept, and `sentinel routescore import` adds to the catalog"),
        ("findings.", "pass the severity to `sentinel scan --fail-on`"),
        ("scanner.", "`sentinel scan` reads its exclusions from ignore files"),
        ("receipts.", "`sentinel receipt` creates receipts on demand, always with hashes"),
        ("mcpProxy.enabled", "the proxy runs when `sentinel mcp proxy` is started"),
        ("mcpProxy.mode", "the policy has one mode, for everything"),
        ("mcpProxy.approvalMode", "a call that needs approval is always refused"),
    ];
    if key.contains("attestation.") {
        return Some("`sentinel attest` takes its settings as options");
    }
    reasons.iter().find(|(prefix, _)| key.starts_with(prefix)).map(|(_, reason)| *reason)
}
