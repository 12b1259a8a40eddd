//! `sentinel chat`: runs one request, or an interactive conversation, with a model that edits the project.

mod interrupt;
mod messages;
mod repl;
mod reply_renderer;
mod status_line;
mod terminal;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, ensure};
use clap::value_parser;
use sentinel_agent::{
    chat::{ChatSession, ChatSettings, ChatStopReason, ChatTestConfig, budget::ChatBudget, skills::SkillSet},
    llm::ProviderPreference,
};
use sentinel_core::model::{EffortLevel, ModelName};
use sentinel_util::text::escape_unprintable;

use self::{interrupt::InterruptHandler, terminal::TerminalFrontend};
use super::swd::get_edit_exit_code;
use crate::cli::{
    args::TimeoutArgs,
    context::CommandContext,
    error::Failure,
    input::read_file_or_stdin,
    output::{escape_json_for_terminal, print_line, print_stderr},
};

const MODEL_HEADING: &str = "Model";
const BUDGET_HEADING: &str = "Budget";
const EDITS_HEADING: &str = "Edits and tests";

#[derive(clap::Args)]
#[command(
    after_help = "Keys come from ANTHROPIC_API_KEY, OPENAI_API_KEY and DEEPSEEK_API_KEY, tried in that order. For a \
                        local server, set OPENAI_BASE_URL and give --model.\n\n\
                        One request exits with 1 if it could not be done, 2 if the tests do not pass, 3 if its edits are \
                        blocked, and 5 if they need approval."
)]
pub(crate) struct ChatArgs {
    /// One request; without it, or --file or --stdin, a conversation starts
    #[arg(conflicts_with_all = ["file", "stdin"])]
    prompt: Vec<String>,
    /// Read one request from a file
    #[arg(long, conflicts_with = "stdin")]
    file: Option<PathBuf>,
    /// Read one request from standard input
    #[arg(long)]
    stdin: bool,
    /// Resume the project's last conversation, with a new budget
    #[arg(long)]
    resume: bool,
    /// A skill's name or path; may be repeated
    #[arg(short, long = "skill", value_name = "SKILL")]
    skills: Vec<String>,
    /// Show the full prompts and responses, with the cost of each call
    #[arg(short, long)]
    verbose: bool,

    /// Which of a provider's models to use
    #[arg(short, long, value_enum, ignore_case = true, default_value = "medium", help_heading = MODEL_HEADING)]
    effort: EffortLevel,
    /// Raise the effort by a level for each correction or repair
    #[arg(long, help_heading = MODEL_HEADING)]
    escalate: bool,
    /// The provider to try first
    #[arg(long, value_name = "ID", help_heading = MODEL_HEADING)]
    provider: Option<String>,
    /// The model to request from that provider, regardless of the effort
    #[arg(long, value_name = "NAME", help_heading = MODEL_HEADING)]
    model: Option<ModelName>,
    /// Never fall back to another provider
    #[arg(long, help_heading = MODEL_HEADING)]
    no_fallback: bool,
    /// Do not use a cached response
    #[arg(long, help_heading = MODEL_HEADING)]
    no_cache: bool,

    /// The limit on tokens sent and received, after which no more calls are made
    #[arg(
        long,
        value_name = "N",
        default_value_t = 500_000,
        value_parser = value_parser!(u64).range(1..),
        help_heading = BUDGET_HEADING
    )]
    max_tokens: u64,
    /// The maximum number of model calls
    #[arg(
        long,
        value_name = "N",
        default_value_t = 25,
        value_parser = value_parser!(u64).range(1..),
        help_heading = BUDGET_HEADING
    )]
    max_turns: u64,
    /// Remove both limits; the policy's model budgets still apply
    #[arg(long, conflicts_with_all = ["max_tokens", "max_turns"], help_heading = BUDGET_HEADING)]
    no_budget: bool,

    /// Show the diffs, but write nothing in the project and run no test
    #[arg(long, help_heading = EDITS_HEADING)]
    dry_run: bool,
    /// Apply deletes, and changes to scripts and build files, without asking
    #[arg(long, help_heading = EDITS_HEADING)]
    allow_risky: bool,
    /// Switch to the git branch sentinel/NAME, and commit each batch there
    #[arg(long, value_name = "NAME", help_heading = EDITS_HEADING)]
    branch: Option<String>,
    /// A command that must pass after each request; its failures go back to the model
    #[arg(long, alias = "verify", value_name = "CMD", help_heading = EDITS_HEADING)]
    test_cmd: Option<String>,
    /// The maximum number of attempts to repair a failure
    #[arg(long, value_name = "N", default_value_t = 3, help_heading = EDITS_HEADING)]
    max_test_retries: u32,
    #[command(flatten, next_help_heading = EDITS_HEADING)]
    timeout: TimeoutArgs,
}

pub(crate) fn run(context: &CommandContext, args: ChatArgs) -> Result<ExitCode> {
    let prompt = args.read_prompt()?;
    let mut frontend = TerminalFrontend::new(context.json, args.verbose);
    let mut session = args.open_session(context)?;
    let interrupts = InterruptHandler::install()?;
    frontend.print_greeting(&session, prompt.is_none());
    let Some(prompt) = prompt else { return repl::run(context, &mut session, &mut frontend, &interrupts) };

    let stop_reason = process_request(context, &mut session, &mut frontend, &interrupts, &prompt)?;
    if stop_reason.is_unfinished() {
        messages::print_resume_hint(&session);
    }
    Ok(get_exit_code(&stop_reason))
}

/// Processes `prompt` until it finishes or is interrupted, and prints the result and the budget.
fn process_request(
    context: &CommandContext,
    session: &mut ChatSession,
    frontend: &mut TerminalFrontend,
    interrupts: &InterruptHandler,
    prompt: &str,
) -> Result<ChatStopReason> {
    let result = interrupts.run_cancellable(|cancellation| session.process_prompt(prompt, cancellation, frontend));
    frontend.finish_reply();
    let result = result?;
    if let Some(message) = messages::format_result(&result) {
        print_stderr(&message);
    }
    print_stderr(&messages::format_budget(&result.budget));
    if context.json {
        print_line(&escape_json_for_terminal(&serde_json::to_string(&result)?))?;
    }
    Ok(result.stop_reason)
}

pub(crate) fn get_exit_code(stop_reason: &ChatStopReason) -> ExitCode {
    match stop_reason {
        ChatStopReason::Done => ExitCode::SUCCESS,
        ChatStopReason::Refused(code) => get_edit_exit_code(*code),
        ChatStopReason::TestsFailed => Failure::CheckFailed.into(),
        ChatStopReason::Cancelled => Failure::Interrupted.into(),
        ChatStopReason::Declined
        | ChatStopReason::Truncated(_)
        | ChatStopReason::NoResponse(_)
        | ChatStopReason::BudgetExhausted(_) => Failure::Error.into(),
    }
}

impl ChatArgs {
    /// Returns the single request, or `None` if a conversation should start.
    fn read_prompt(&self) -> Result<Option<String>> {
        let prompt = match &self.file {
            Some(path) => read_file_or_stdin(path)?,
            None if self.stdin => read_file_or_stdin(Path::new("-"))?,
            None if self.prompt.is_empty() => return Ok(None),
            None => self.prompt.join(" "),
        };
        ensure!(!prompt.trim().is_empty(), "the request is empty");
        Ok(Some(prompt))
    }

    fn open_session(self, context: &CommandContext) -> Result<ChatSession<'_>> {
        ensure!(self.test_cmd.as_ref().is_none_or(|command| !command.trim().is_empty()), "--test-cmd is empty");
        let skills = load_skills(context, &self.skills)?;
        let preference = ProviderPreference {
            provider: skills.resolve_provider(self.provider.as_deref())?,
            model: self.model.as_ref(),
            no_fallback: self.no_fallback || !skills.allows_fallback(),
        };
        let client = context.create_model_client("chat", preference)?;
        let budget = if self.no_budget {
            ChatBudget::new(None, None)
        } else {
            ChatBudget::new(Some(skills.scale_token_budget(self.max_tokens)), Some(self.max_turns))
        };

        let excluded_env_vars = context.list_secret_variables()?;
        let test_config = self.test_cmd.map(|command| ChatTestConfig {
            command,
            timeout: self.timeout.duration,
            max_retries: self.max_test_retries,
            excluded_env_vars,
        });
        let settings = ChatSettings {
            effort: self.effort,
            escalate_effort: self.escalate,
            dry_run: self.dry_run,
            allow_risky: self.allow_risky,
            test_config,
            skills,
            branch: self.branch,
            resume: self.resume,
            use_cache: !self.no_cache,
        };
        Ok(ChatSession::open(context.open_project()?, settings, budget, client, context.create_editor()?)?)
    }
}

/// Loads the skills with `names`, and prints their warnings.
fn load_skills(context: &CommandContext, names: &[String]) -> Result<SkillSet> {
    let search_path = super::skills::build_search_path(context)?;
    let skills = SkillSet::new(names.iter().map(|name| search_path.load_skill(name)).collect::<Result<_, _>>()?)?;
    for skill in skills.as_slice() {
        for warning in &skill.warnings {
            print_stderr(&escape_unprintable(&format!("[WARN] {}: {warning}", skill.name)));
        }
    }
    Ok(skills)
}
