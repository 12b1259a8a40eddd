//! Confirms that a privileged action comes from the owner, and not from an agent with shell access.

use std::{
    env, io,
    io::{IsTerminal, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use sentinel_config::admin_token::ADMIN_TOKEN_VARIABLE;
use sentinel_project::records::confirmation::UserConfirmation;
use sentinel_util::error::BoxError;

use crate::cli::{context::CommandContext, input::read_file};

#[derive(clap::Args)]
pub(crate) struct OwnerArgs {
    /// A file with the admin token, to skip the confirmation prompt [or set SENTINEL_ADMIN_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
}

impl OwnerArgs {
    /// Succeeds if the caller presents the admin token, or else answers yes to `question` on a terminal.
    pub(crate) fn confirm(&self, context: &CommandContext, question: &str) -> Result<()> {
        let file_token = self.token_file.as_deref().map(read_file).transpose()?;
        if let Some(token) = file_token.or_else(|| env::var(ADMIN_TOKEN_VARIABLE).ok()) {
            ensure!(
                context.home.read_admin_token()?.matches(token.trim().as_bytes()),
                "the given token is not this home's admin token"
            );
            return Ok(());
        }

        ensure!(
            io::stdin().is_terminal(),
            "only the owner can do this: confirm it on a terminal, or give the admin token with --token-file or {ADMIN_TOKEN_VARIABLE}"
        );
        write!(io::stderr(), "{question} [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(is_affirmative(&answer), "not confirmed, so nothing was changed");
        Ok(())
    }
}

/// Returns whether `answer` is `y` or `yes`, ignoring case and surrounding whitespace.
pub(crate) fn is_affirmative(answer: &str) -> bool {
    matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}

/// Asks the owner for the confirmations that project records require.
pub(crate) struct OwnerConfirmation<'a> {
    context: &'a CommandContext,
    owner: &'a OwnerArgs,
}

impl<'a> OwnerConfirmation<'a> {
    pub(crate) fn new(context: &'a CommandContext, owner: &'a OwnerArgs) -> Self {
        Self { context, owner }
    }
}

impl UserConfirmation for OwnerConfirmation<'_> {
    fn confirm(&self, question: &str) -> Result<(), BoxError> {
        // Inside a run, the agent controls the terminal and the home must not be opened.
        if self.context.is_inside_run() {
            return Err("this needs a person's confirmation, which cannot be given inside `sentinel run`".into());
        }
        Ok(self.owner.confirm(self.context, question)?)
    }
}
