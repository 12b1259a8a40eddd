//! Defines the top-level `--help` text, which must fit on one screen, and the groups in which commands are listed.

/// The heading of each group, and the space-separated names of its commands. Every command is in exactly one group.
pub(crate) const COMMAND_GROUPS: [(&str, &str); 11] = [
    ("Set up", "demo init doctor policy ca wallet completions commands"),
    ("Run an agent", "run proxy env mcp hook health test-alert"),
    ("Control spending", "ui approvals approve deny pause resume mandate check-payment"),
    ("Track spending", "spend stats payments reconcile x402-receipt attest ledger"),
    ("Choose sellers", "routescore telemetry directory"),
    ("Guard and scan", "check-command check-file check-network scan"),
    ("Prove work", "verify plan step campaign snapshot receipt"),
    ("Edit with a model", "chat swd skills dream artifact"),
    ("Delegate work", "outcome fanout prompt route classify loop-fit"),
    ("Show progress", "status report summary harness"),
    ("Keep records", "map design research review lineage workspace memory lesson"),
];

const HELP_HEADER: &str = "\
Holds AI agents to their payment budgets, and to proof of their work

Usage: sentinel [OPTIONS] <COMMAND>

Start here:
  sentinel demo                       Watch it stop an agent that overspends, offline
  sentinel run --budget 1 -- COMMAND  Run your agent with at most 1 USD; it needs no setup
  sentinel spend                      See what has been spent today
  sentinel verify run \"make test\"     Record a check as evidence about your project's files

Commands:
";

const HELP_FOOTER: &str = "
Options for every command:
  --json              Print JSON; for the proxy, logs too
  --home <DIR>        The directory for the policy, the CA and the ledger [env: SENTINEL_HOME]
  --policy <FILE>     A policy to use instead of the home's sentinel.toml [env: SENTINEL_POLICY]
  --project <DIR>     The project, if it is not the enclosing one [env: SENTINEL_PROJECT]

`sentinel commands` describes each, and `sentinel help COMMAND` has details. -V prints the version.";

/// Returns the text of `sentinel --help`.
pub(crate) fn format_overview() -> String {
    let rows = COMMAND_GROUPS.map(|(group, names)| format!("  {group:20}{}\n", names.replace(' ', ", ")));
    [HELP_HEADER, &rows.concat(), HELP_FOOTER].concat()
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;
    use crate::commands::Cli;

    #[test]
    fn overview_lists_every_command_and_global_option() {
        let cli = Cli::command();
        let mut grouped: Vec<_> = COMMAND_GROUPS.iter().flat_map(|(_, names)| names.split(' ')).collect();
        let commands = cli.get_subcommands().filter(|command| !command.is_hide_set());
        let mut commands: Vec<_> = commands.map(clap::Command::get_name).collect();
        grouped.sort_unstable();
        commands.sort_unstable();
        assert_eq!(grouped, commands, "add a new command's name to COMMAND_GROUPS");
        for option in cli.get_arguments().filter_map(clap::Arg::get_long) {
            assert!(HELP_FOOTER.contains(&format!("  --{option} ")), "{option}");
        }
    }
}
