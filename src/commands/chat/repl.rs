//! Reads the requests and slash commands of a conversation, one line at a time.

use std::{io, io::IsTerminal, process::ExitCode};

use anyhow::Result;
use rustyline::{Config, DefaultEditor, config::Behavior, error::ReadlineError};
use sentinel_agent::chat::{ChatSession, ChatStopReason};
use sentinel_project::memory;
use sentinel_util::text::{find_closest_match, quote_untrusted};

use super::{InterruptHandler, TerminalFrontend, get_exit_code, messages, process_request};
use crate::cli::{
    context::CommandContext,
    error::{format_error, print_error},
    output::{format_table, print_stderr},
};

const SLASH_COMMANDS: [(&str, &str); 6] = [
    ("/help", "list these commands"),
    ("/status", "show the providers, skills and settings"),
    ("/budget", "show what has been used"),
    ("/memory", "show the part of MEMORY.md that is sent to the model"),
    ("/clear", "start another conversation, on the same budget"),
    ("/exit", "exit; Ctrl-D does the same"),
];

/// Runs the conversation until the input ends, the user exits or the budget is exhausted.
///
/// If the input is not a terminal, the exit code is that of the first request that failed.
pub(super) fn run(
    context: &CommandContext,
    session: &mut ChatSession,
    frontend: &mut TerminalFrontend,
    interrupts: &InterruptHandler,
) -> Result<ExitCode> {
    let is_interactive = io::stdin().is_terminal();
    let mut editor = create_line_editor()?;
    let mut failure = None;
    while let Some(line) = read_nonblank_line(&mut editor, if is_interactive { "> " } else { "" })? {
        let input = line.trim().to_lowercase();
        // A request may start with an absolute path, so only a slash followed by letters is a command.
        let is_command = input.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic));
        let result = match input.as_str() {
            "/exit" | "/quit" => break,
            _ if is_command => run_slash_command(session, &input).map(|output| {
                print_stderr(&output);
                ChatStopReason::Done
            }),
            _ => process_request(context, session, frontend, interrupts, &line),
        };
        match result {
            Ok(stop_reason @ ChatStopReason::BudgetExhausted(_)) => {
                failure = Some(stop_reason);
                break;
            }
            Ok(ChatStopReason::Done) => {}
            Ok(stop_reason) if !is_interactive && failure.is_none() => failure = Some(stop_reason),
            Ok(_) => {}
            Err(error) if is_interactive => print_error(&format_error(error)),
            Err(error) => return Err(error),
        }
        if is_interactive {
            if session.budget.is_exhausted() {
                print_stderr("[WARN] The session's budget is spent.");
                break;
            }
            print_stderr("");
        }
    }
    messages::print_resume_hint(session);
    Ok(get_exit_code(&failure.unwrap_or_default()))
}

/// Reads the next line that is not blank, and adds it to the history. Returns `None` at the end of the input.
fn read_nonblank_line(editor: &mut DefaultEditor, prompt: &str) -> Result<Option<String>> {
    loop {
        match editor.readline(prompt) {
            Ok(line) if line.trim().is_empty() => {}
            Ok(line) => {
                editor.add_history_entry(&line)?;
                return Ok(Some(line));
            }
            Err(ReadlineError::Interrupted) => print_stderr("To leave, type /exit or Ctrl-D."),
            Err(ReadlineError::Eof) => return Ok(None),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Creates a line editor with in-memory history. On a terminal it avoids standard output, which may be redirected.
pub(crate) fn create_line_editor() -> rustyline::Result<DefaultEditor> {
    let behavior = if io::stdin().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
    DefaultEditor::with_config(Config::builder().behavior(behavior).build())
}

/// Runs the slash command `input`, and returns its output.
fn run_slash_command(session: &mut ChatSession, input: &str) -> Result<String> {
    Ok(match input {
        "/help" => {
            let table =
                format_table(&[], SLASH_COMMANDS.map(|(name, description)| vec![name.into(), description.into()]));
            table + "\nCtrl-C stops a reply or a test, and keeps the conversation."
        }
        "/status" => messages::format_status(session),
        "/budget" => messages::format_budget(&session.budget),
        "/memory" => {
            match memory::build_prompt_context(&session.project, sentinel_agent::chat::MAX_MEMORY_CHARS)?.trim_end() {
                "" => "MEMORY.md has no entries yet.".into(),
                memory_context => memory_context.into(),
            }
        }
        "/clear" => session.clear().map(|()| "[OK] This is a new conversation.".into())?,
        _ => {
            let suggestion = find_closest_match(input, SLASH_COMMANDS.map(|(name, _)| name));
            let hint = suggestion.map_or("/help lists them.".into(), |name| format!("did you mean {name}?"));
            format!("There is no command {}; {hint}", quote_untrusted(input))
        }
    })
}
