//! A chat session in which a model reads and edits a project. The model's prose has no effect and is not evidence:
//! files change only through the file editor (`swd`), and test runs are recorded in the project log.

pub mod block_filter;
mod branch;
pub mod budget;
mod cache;
mod conversation;
mod file_edits;
mod file_reads;
mod prompt;
mod request;
mod result;
pub mod skill_check;
pub mod skills;
mod storage;
mod test_runner;

use std::time::Duration;

use sentinel_config::ConfigError;
use sentinel_core::model::EffortLevel;
use sentinel_project::{
    Project, ProjectError, ProjectLogEntry,
    memory::MemoryError,
    swd::{BatchEditor, EditReport, SwdError},
    verify::CheckRun,
};
use sentinel_util::text::quote_untrusted;
use tokio_util::sync::CancellationToken;

use self::{branch::ChatBranch, budget::ChatBudget, skills::SkillSet};
pub use self::{
    conversation::ChatConversation,
    prompt::MAX_MEMORY_CHARS,
    result::{ChatRequestResult, ChatStopReason},
};
use crate::{
    fanout::FanoutError,
    llm::{LlmClient, LlmError, LlmEvent},
};

/// An error that prevents a chat request from being processed.
#[derive(Debug, thiserror::Error)]
pub enum ChatError {
    /// `--resume` was given, but no conversation is saved.
    #[error("this project has no saved conversation to resume")]
    NoSavedConversation,
    /// The conversation would exceed its size limit.
    #[error(
        "the conversation would be larger than {} MiB; start another, with /clear or without --resume",
        conversation::MAX_CONVERSATION_BYTES >> 20
    )]
    ConversationTooLarge,
    /// `--branch` was given outside the root of a git checkout.
    #[error("--branch needs the project to be the top of a git checkout that has a commit")]
    BranchWithoutCheckout,
    /// The value of `--branch` is not a valid branch name.
    #[error("{} is not a name that git allows for a branch", quote_untrusted(.0))]
    InvalidBranchName(String),
    /// This file has uncommitted changes, which would end up in the session's commits.
    #[error("{} has changes that would mix with the model's; commit them first", quote_untrusted(.0))]
    UncommittedChanges(String),
    /// The session's branch, named here, is no longer checked out.
    #[error("the checkout has left {0}, so nothing was applied; switch back")]
    BranchSwitched(String),
    /// A git command failed.
    #[error(transparent)]
    Git(#[from] FanoutError),
    /// The model client failed.
    #[error(transparent)]
    Llm(#[from] LlmError),
    /// An edit batch could not be processed.
    #[error(transparent)]
    Swd(#[from] SwdError),
    /// The project's memory could not be read or written.
    #[error(transparent)]
    Memory(#[from] MemoryError),
    /// The project's state could not be read or written.
    #[error(transparent)]
    Project(#[from] ProjectError),
    /// A chat file could not be read or written.
    #[error(transparent)]
    File(#[from] ConfigError),
}

/// The options of a chat session.
pub struct ChatSettings {
    /// The effort level at which each request starts.
    pub effort: EffortLevel,
    /// Whether each retry, after a rejected batch or a failed test run, raises the effort by one level.
    pub escalate_effort: bool,
    /// Whether to skip all writes to the project and all test runs.
    pub dry_run: bool,
    /// Whether to apply edits that would otherwise need confirmation.
    pub allow_risky: bool,
    /// The tests to run when the model finishes.
    pub test_config: Option<ChatTestConfig>,
    /// The skills added to the system prompt.
    pub skills: SkillSet,
    /// The branch on which edits are committed.
    pub branch: Option<String>,
    /// Whether to continue the latest saved conversation.
    pub resume: bool,
    /// Whether to reuse cached read-only responses.
    pub use_cache: bool,
}

/// How a session runs the user's tests.
pub struct ChatTestConfig {
    /// The shell command that runs the tests.
    pub command: String,
    /// The time limit of one test run.
    pub timeout: Duration,
    /// The maximum number of repair attempts per request.
    pub max_retries: u32,
    /// The variables to remove from the command's environment, in addition to the providers' API keys.
    pub excluded_env_vars: Vec<String>,
}

/// The user interface of a session.
pub trait ChatFrontend {
    /// Reports `event` to the user.
    fn handle_event(&mut self, event: ChatEvent);

    /// Asks whether to apply `batch`, which needs approval. Returns `None` if there is no user to ask.
    fn confirm_batch(&mut self, batch: &EditReport) -> Option<bool>;
}

/// Progress during a chat request.
pub enum ChatEvent<'a> {
    /// A model call is starting. Holds the last message and the budget used so far.
    RequestStarted(&'a str, &'a ChatBudget),
    /// An event from the model client.
    Model(LlmEvent<'a>),
    /// The text that follows comes from the response cache.
    CacheHit,
    /// The current response has no more text.
    ResponseFinished,
    /// The model requested this path. The second field is the reason if the read was rejected.
    FileRead(&'a str, Option<&'a str>),
    /// An edit batch was applied or rejected.
    BatchProcessed(&'a EditReport),
    /// A batch was committed on this branch.
    Committed(&'a str),
    /// The model is asked to correct a rejected batch.
    CorrectionStarted(ChatRetryAttempt),
    /// This test command is starting.
    TestsStarted(&'a str),
    /// The test run was recorded in the log.
    TestsFinished(&'a ProjectLogEntry<CheckRun>),
    /// The model is asked to fix failing tests.
    RepairStarted(ChatRetryAttempt),
    /// The budget crossed its warning threshold.
    BudgetLow(&'a ChatBudget),
}

/// One attempt to correct a rejected edit batch or to repair failing tests.
#[derive(Clone, Copy)]
pub struct ChatRetryAttempt {
    /// The attempt's number, starting at 1.
    pub number: u32,
    /// The number of attempts allowed.
    pub max_attempts: u32,
    /// The new effort level, if this attempt raised it.
    pub escalated_effort: Option<EffortLevel>,
}

/// A conversation with its project, model client and budget.
pub struct ChatSession<'a> {
    /// The project that the model reads and edits.
    pub project: Project,
    /// The session's options.
    pub settings: ChatSettings,
    /// The model client.
    pub client: LlmClient<'a>,
    /// The usage so far, with its limits.
    pub budget: ChatBudget,
    /// The messages so far.
    pub conversation: ChatConversation,
    editor: BatchEditor<'a>,
    branch: Option<ChatBranch>,
    /// The system prompt. It is constant for a whole conversation, so that providers can cache it.
    system_prompt: String,
}

impl<'a> ChatSession<'a> {
    /// Opens a session. Fails before any model call if the log is corrupt or the branch cannot be checked out.
    pub fn open(
        project: Project,
        settings: ChatSettings,
        budget: ChatBudget,
        client: LlmClient<'a>,
        editor: BatchEditor<'a>,
    ) -> Result<Self, ChatError> {
        project.read_log()?.ensure_intact()?;
        let conversation =
            if settings.resume { ChatConversation::load_latest(&project)? } else { ChatConversation::new() };
        let branch = match &settings.branch {
            Some(name) if !settings.dry_run => Some(ChatBranch::check_out(&project, name)?),
            _ => None,
        };
        let system_prompt = prompt::build_system_prompt(&project, &settings.skills)?;
        Ok(Self { project, settings, client, budget, conversation, editor, branch, system_prompt })
    }

    /// Handles `prompt` until the request finishes or `cancellation` fires. The conversation is saved even if it fails.
    pub fn process_prompt(
        &mut self,
        prompt: &str,
        cancellation: &CancellationToken,
        frontend: &mut dyn ChatFrontend,
    ) -> Result<ChatRequestResult, ChatError> {
        self.conversation.add_user_prompt(prompt)?;
        self.save()?;
        let result = request::ChatRequestRunner::new(self, prompt, cancellation, frontend).run_to_completion();
        self.save()?;
        let result = result?;
        if !self.settings.dry_run {
            result.append_to_memory(&self.project, prompt, self.branch())?;
        }
        Ok(result)
    }

    /// Starts a new conversation under the same budget. The previous conversation remains saved.
    pub fn clear(&mut self) -> Result<(), ChatError> {
        self.system_prompt = prompt::build_system_prompt(&self.project, &self.settings.skills)?;
        self.conversation = ChatConversation::new();
        Ok(())
    }

    /// Returns the name of the branch on which edits are committed.
    pub fn branch(&self) -> Option<&str> {
        self.branch.as_ref().map(|branch| branch.name.as_str())
    }

    /// Returns the system prompt of the current conversation.
    pub fn system_prompt(&self) -> &str {
        &self.system_prompt
    }

    fn save(&self) -> Result<(), ChatError> {
        if self.settings.dry_run { Ok(()) } else { self.conversation.save(&self.project) }
    }
}
