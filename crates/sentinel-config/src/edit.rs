//! Edits a policy file on the owner's behalf, preserving its comments and formatting.

use sentinel_core::{host::Host, policy::Policy};
use toml_edit::{DocumentMut, Item, Table};

use crate::{ConfigError, DEFAULT_POLICY, PolicyFile, home};

/// Adds `host` to `payments.trusted_domains` in `file`, unless it is already trusted.
pub fn add_trusted_domain(file: &PolicyFile, host: &Host) -> Result<(), ConfigError> {
    edit_policy(
        file,
        "payments.trusted_domains",
        |policy| policy.payments.trusted_domains.matches_host(host),
        |document| {
            let defaults: DocumentMut = DEFAULT_POLICY.parse().expect("the default policy is valid TOML");
            let payments = document.entry("payments").or_insert(Item::Table(Table::new()));
            // Setting the key replaces the default list, so a new list starts as a copy of it.
            let trusted_domains =
                payments["trusted_domains"].or_insert(defaults["payments"]["trusted_domains"].clone());
            trusted_domains.as_array_mut().expect("the policy was valid, so this is a list").push(host.to_string());
        },
    )?;
    Ok(())
}

/// Sets the `[rpc]` node of `network` to `url`, unless it has one. Returns whether `file` changed.
pub fn add_rpc_node(file: &PolicyFile, network: &str, url: &str) -> Result<bool, ConfigError> {
    edit_policy(
        file,
        "rpc",
        |policy| policy.rpc.find_node(network).is_some(),
        |document| {
            document.entry("rpc").or_insert(Item::Table(Table::new()))[network] = toml_edit::value(url);
        },
    )
}

/// Sets `telemetry.enabled` in `file` to `enabled`.
pub fn set_telemetry(file: &PolicyFile, enabled: bool) -> Result<(), ConfigError> {
    edit_policy(
        file,
        "telemetry.enabled",
        |policy| policy.telemetry.enabled == enabled,
        |document| {
            document.entry("telemetry").or_insert(Item::Table(Table::new()))["enabled"] = toml_edit::value(enabled);
        },
    )?;
    Ok(())
}

/// Applies `apply_edit` to `file` under a lock, unless the policy already satisfies `is_applied`. Returns whether the
/// file changed. Fails if an environment override of `key` would hide the edit.
fn edit_policy(
    file: &PolicyFile,
    key: &str,
    is_applied: impl Fn(&Policy) -> bool,
    apply_edit: impl FnOnce(&mut DocumentMut),
) -> Result<bool, ConfigError> {
    // If the path is a symbolic link, its target is edited.
    let path = file.path.canonicalize().unwrap_or_else(|_| file.path.clone());
    let _lock = home::lock_parent_directory(&path)?;
    let text = file.read_contents()?.unwrap_or_else(|| DEFAULT_POLICY.to_owned());
    if is_applied(&file.parse_policy(&text)?) {
        return Ok(false);
    }
    let mut document = text.parse().expect("the text was parsed above");
    apply_edit(&mut document);
    let edited_text = document.to_string();
    if let Some(name) = file.overrides.find_variable_for_key(key)
        && !is_applied(&file.parse_policy(&edited_text)?)
    {
        let message = format!("this variable sets {key}, so an edit to the policy would change nothing");
        return Err(ConfigError::InvalidVariable { name: name.to_owned(), message });
    }
    home::overwrite_in_place(&path, edited_text.as_bytes())?;
    Ok(true)
}
