//! `sentinel hook`: handles Claude Code's hook events, or installs the hooks.

mod pre_tool_use;

use std::{io, io::IsTerminal, process::ExitCode};

use anyhow::{Result, ensure};
use sentinel_config::read_text_from;
use sentinel_project::{
    hook,
    hook::{HookEditEffect, HookFileEdit, settings},
};
use sentinel_util::text::escape_unprintable;
use serde_json::Value;

use crate::cli::{
    context::CommandContext,
    error::Failure,
    output::{print_line, print_stderr},
};

#[derive(clap::Args)]
pub(crate) struct HookArgs {
    #[command(subcommand)]
    command: Option<HookCommand>,
}

#[derive(clap::Subcommand)]
enum HookCommand {
    /// Add the Stop and PreToolUse hooks to .claude/settings.json, keeping its other settings
    Install(SettingsFileArgs),
    /// Remove the hooks from that file
    Uninstall(SettingsFileArgs),
}

#[derive(clap::Args)]
struct SettingsFileArgs {
    /// Use .claude/settings.local.json, which is not committed
    #[arg(long)]
    local: bool,
}

pub(crate) fn run(context: &CommandContext, args: HookArgs) -> Result<ExitCode> {
    let Some(command) = args.command else {
        ensure!(
            !io::stdin().is_terminal(),
            "this command reads a Claude Code hook event from standard input; install it with `sentinel hook install`"
        );
        return handle_event(context);
    };
    let project = context.open_project()?;
    let edit = match command {
        HookCommand::Install(settings_file) => settings::install_hooks(&project, settings_file.local)?,
        HookCommand::Uninstall(settings_file) => settings::uninstall_hooks(&project, settings_file.local)?,
    };
    context.print_report(&edit, format_file_edit)?;
    Ok(ExitCode::SUCCESS)
}

fn handle_event(context: &CommandContext) -> Result<ExitCode> {
    let (event, input) = match read_event() {
        Ok(parsed) => parsed,
        Err(error) => {
            print_stderr(&format!("error: standard input is not the JSON of a hook: {error}"));
            // The event may have been a tool call, which Claude Code blocks only on exit code 2.
            return Ok(Failure::CheckFailed.into());
        }
    };
    let response = if pre_tool_use::is_tool_event(&event) {
        pre_tool_use::build_response(context, &event)
    } else {
        hook::handle_hook_event(&input, context.project.as_deref(), &context.protected_paths())?
    };
    if let Some(response) = response {
        print_line(&response.to_string())?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Reads the event from standard input, and returns it both parsed and as text.
fn read_event() -> Result<(Value, String)> {
    let input = read_text_from(io::stdin())?;
    Ok((Value::Object(serde_json::from_str(&input)?), input))
}

pub(crate) fn format_file_edit(edit: &HookFileEdit) -> String {
    let path = escape_unprintable(&edit.path.to_string_lossy());
    match edit.effect {
        HookEditEffect::Created => format!("[OK] Created {path}."),
        HookEditEffect::Updated => format!("[OK] Updated {path}."),
        HookEditEffect::Removed => format!("[OK] Removed {path}, which held nothing else."),
        HookEditEffect::Unchanged => format!("[OK] {path} needed no change."),
        HookEditEffect::Kept => {
            format!("[WARN] {path} differs from sentinel's, and was kept; delete it to get a new one.")
        }
    }
}
