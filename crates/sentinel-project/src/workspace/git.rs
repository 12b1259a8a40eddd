//! Runs git in a project, without starting any file system monitor that the project configures.

use std::{
    path::Path,
    process::{Command, Stdio},
};

/// Builds a git command with `args` that runs in `root` and discards standard error.
pub(crate) fn build_command<'a>(root: &Path, args: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new("git");
    command.args(["-c", "core.fsmonitor=false"]).args(args).current_dir(root).stderr(Stdio::null());
    command
}

/// Runs `command` and splits its output at `separator`, even if it fails. Without git or a checkout, the result is
/// empty.
pub(crate) fn read_output_fields(command: &mut Command, separator: u8) -> Vec<Vec<u8>> {
    let stdout = command.output().map(|output| output.stdout).unwrap_or_default();
    stdout.split(|byte| *byte == separator).filter(|field| !field.is_empty()).map(Vec::from).collect()
}
