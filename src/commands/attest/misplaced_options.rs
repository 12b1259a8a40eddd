//! Rejects a bundle creation option that precedes a subcommand, where it would be ignored.
//!
//! clap's `args_conflicts_with_subcommands` is unsuitable because it would also reject `--json` and `--home` there.

use anyhow::Result;
use clap::{ArgMatches, Args, Command, Error, FromArgMatches, error::ErrorKind, parser::ValueSource};

use super::create::CreateArgs;

/// A flattened clap argument that performs the check.
///
/// It must be the first field of its parent, because the other fields remove their values from the matches.
pub(crate) struct MisplacedOptionCheck;

impl FromArgMatches for MisplacedOptionCheck {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let create_command = CreateArgs::augment_args(Command::new("attest"));
        let given_option = create_command
            .get_arguments()
            .filter(|arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine))
            .find_map(|arg| arg.get_long());
        let Some((option, subcommand)) = given_option.zip(matches.subcommand_name()) else { return Ok(Self) };
        let message =
            format!("--{option} is for making a bundle; put the options of `{subcommand}` after the subcommand");
        Err(Error::raw(ErrorKind::ArgumentConflict, message))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(drop)
    }
}

impl Args for MisplacedOptionCheck {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
