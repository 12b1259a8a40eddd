//! `sentinel init`: sets up the home directory or, with `--here`, the project.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use sentinel_config::{DEFAULT_POLICY, admin_token::install_token_from_environment, edit, home};
use sentinel_ledger::LedgerStore;
use sentinel_mcp::convert::{ConversionNote, ConvertedPolicy, convert_policy};
use sentinel_net::ca::CertificateAuthority;
use sentinel_project::{
    STATE_DIRECTORY_NAME,
    hook::{HookEditEffect, HookFileEdit, guidance, settings},
};
use serde_json::json;

use super::hook::format_file_edit;
use crate::cli::{context::CommandContext, input::read_file, output::format_table};

const BASE_NETWORK: &str = "eip155:8453";
const BASE_PUBLIC_NODE: &str = "https://mainnet.base.org";

#[derive(clap::Args)]
pub(crate) struct InitArgs {
    /// Also reconcile payments on Base, through its public node, unless the policy already names one
    #[arg(long, conflicts_with = "ProjectSetupArgs")]
    base: bool,
    /// Convert mythos-sentinel's mythos.policy.json into the policy, and list the unsupported settings
    #[arg(long, value_name = "FILE", conflicts_with = "ProjectSetupArgs")]
    from: Option<PathBuf>,
    /// Replace the existing policy
    #[arg(long, conflicts_with = "ProjectSetupArgs")]
    force: bool,
    #[command(flatten)]
    project_setup: Option<ProjectSetupArgs>,
}

/// Options that set up the project and leave the home unchanged.
#[derive(clap::Args)]
struct ProjectSetupArgs {
    /// Set up this project instead of the home: create its .sentinel directory; each flag below implies this
    #[arg(long)]
    here: bool,
    /// Add a block of rules for agents to a file [default: AGENTS.md and CLAUDE.md, whichever exist]
    #[arg(long, value_name = "FILE")]
    rules: Option<Option<PathBuf>>,
    /// Write the work, route and verify skills to .claude/skills
    #[arg(long)]
    skills: bool,
    /// Install the Stop and PreToolUse hooks for Claude Code
    #[arg(long)]
    hook: bool,
}

pub(crate) fn run(context: &CommandContext, args: InitArgs) -> Result<()> {
    if let Some(setup) = &args.project_setup {
        return set_up_project(context, setup);
    }
    let home = &context.home;
    let policy = &context.policy.path;
    install_token_from_environment(home)?;
    let (is_written, converted) = write_policy(context, args.from.as_deref(), args.force)?;
    let ledger = context.get_ledger_location()?;
    LedgerStore::clear_stale_markers(&ledger);
    // Opening the ledger and the CA creates them if they do not exist.
    context.read_ledger(|_| Ok(()))?;
    CertificateAuthority::open(home)?;
    let is_node_added = args.base && edit::add_rpc_node(&context.policy, BASE_NETWORK, BASE_PUBLIC_NODE)?;
    let files = [
        ("policy", policy.clone()),
        ("ca", home.ca_certificate_path()),
        ("ledger", ledger.to_string().into()),
        ("admin_token", home.admin_token_path()),
    ];
    let mut report: serde_json::Value = files.iter().map(|(name, path)| (*name, path.to_string_lossy())).collect();
    report["policy_written"] = json!(is_written);
    report["rpc_added"] = json!(is_node_added);
    let notes = converted.as_ref().map(|converted| report_conversion(converted, &mut report)).unwrap_or_default();
    context.print_report(&report, |_| {
        let next_step = match (is_written, is_node_added) {
            (true, _) if converted.is_some() => "The policy was converted; review it",
            (true, _) => "Edit the policy to set your budgets",
            (false, true) => "Base's public node was added to the existing policy",
            (false, false) => "The existing policy is unchanged",
        };
        let files = format_table(
            &[],
            files.iter().map(|(name, path)| vec![name.replace('_', " "), path.display().to_string()]),
        );
        format!("{files}\n\n{notes}{next_step}. `sentinel run -- COMMAND` runs an agent under it.")
    })
}

fn set_up_project(context: &CommandContext, setup: &ProjectSetupArgs) -> Result<()> {
    let project = context.open_project()?;
    let effect = if project.exists() { HookEditEffect::Unchanged } else { HookEditEffect::Created };
    project.initialize()?;
    let mut edits = vec![HookFileEdit { path: STATE_DIRECTORY_NAME.into(), effect }];
    if let Some(file) = &setup.rules {
        edits.extend(guidance::add_rules(&project, file.as_deref())?);
    }
    if setup.skills {
        edits.extend(guidance::add_skills(&project)?);
    }
    if setup.hook {
        edits.push(settings::install_hooks(&project, false)?);
    }
    context.print_report(&json!({ "root": project.root.to_string_lossy(), "files": edits }), |_| {
        let next_step = "`sentinel plan create GOAL --steps JSON` makes a plan.".to_owned();
        edits.iter().map(format_file_edit).chain([next_step]).collect::<Vec<_>>().join("\n")
    })
}

/// Writes the default policy, or the one converted from `source_path`. An existing policy is replaced only if `force`.
///
/// Returns whether the file was written, and the conversion's result.
fn write_policy(
    context: &CommandContext,
    source_path: Option<&Path>,
    force: bool,
) -> Result<(bool, Option<ConvertedPolicy>)> {
    let converted = source_path.map(convert_policy_file).transpose()?;
    let path = &context.policy.path;
    let text = converted.as_ref().map_or(DEFAULT_POLICY, |converted| &converted.policy);
    context.home.create_directory()?;
    if force {
        home::overwrite_in_place(path, text.as_bytes())?;
        return Ok((true, converted));
    }
    let is_written = home::create_if_absent(path, text.as_bytes(), home::PRIVATE_FILE_MODE)?;
    ensure!(is_written || source_path.is_none(), "{} already exists; --force replaces it", path.display());
    Ok((is_written, converted))
}

fn convert_policy_file(path: &Path) -> Result<ConvertedPolicy> {
    let json = read_file(path)?;
    let absolute = std::path::absolute(path)?;
    convert_policy(&json, absolute.parent().unwrap_or(&absolute))
        .map_err(|error| anyhow!("{}: {error}", path.display()))
}

/// Adds the settings that the conversion dropped or changed to `report`, and returns them as text.
fn report_conversion(converted: &ConvertedPolicy, report: &mut serde_json::Value) -> String {
    report["not_carried"] = json!(converted.dropped_settings);
    report["changed"] = json!(converted.changed_settings);
    let format_notes = |title: &str, notes: &[ConversionNote]| {
        let rows = notes.iter().map(|note| vec![format!("  {}", note.key), note.reason.clone()]);
        if notes.is_empty() { String::new() } else { format!("{title}:\n{}\n\n", format_table(&[], rows)) }
    };
    format_notes("Not carried over", &converted.dropped_settings)
        + &format_notes("Changed by the conversion", &converted.changed_settings)
}
