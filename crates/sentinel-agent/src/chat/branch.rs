//! Implements `--branch`, which commits each edit batch of a session on a dedicated branch.

use sentinel_project::{
    Project,
    swd::{EditReport, FileEditStatus},
    verify::mask_secrets,
};
use sentinel_util::text::{escape_unprintable, truncate_chars};

use super::ChatError;
use crate::fanout::{FanoutError, GitRepository};

const BRANCH_PREFIX: &str = "sentinel/";
const MAX_SUBJECT_CHARS: usize = 66;

pub(crate) struct ChatBranch {
    pub name: String,
    git: GitRepository,
}

impl ChatBranch {
    /// Switches to `sentinel/<name>`, creating it if necessary. Fails if the checkout has uncommitted changes.
    pub(crate) fn check_out(project: &Project, name: &str) -> Result<Self, ChatError> {
        let git = match GitRepository::open(project) {
            Err(FanoutError::NoCheckout) => return Err(ChatError::BranchWithoutCheckout),
            result => result?,
        };
        let branch_name = format!("{BRANCH_PREFIX}{}", name.trim_prefix(BRANCH_PREFIX));
        let reference = format!("refs/heads/{branch_name}");
        if !git.command_succeeds(&["check-ref-format", &reference]) || escape_unprintable(name) != name {
            return Err(ChatError::InvalidBranchName(name.into()));
        }

        if let Some(path) = git.find_uncommitted_file()? {
            return Err(ChatError::UncommittedChanges(path));
        }

        let exists = git.command_succeeds(&["show-ref", "--verify", "--quiet", &reference]);
        let switch_option = if exists { "--no-overwrite-ignore" } else { "--create" };
        git.run(&["switch", "--quiet", switch_option, &branch_name])?;
        Ok(Self { name: branch_name, git })
    }

    pub(crate) fn ensure_checked_out(&self) -> Result<(), ChatError> {
        if self.git.run(&["branch", "--show-current"])?.trim() == self.name {
            return Ok(());
        }
        Err(ChatError::BranchSwitched(self.name.clone()))
    }

    /// Commits only the files in `batch`, with `prompt` as the subject. Returns `false` if none of them changed.
    pub(crate) fn commit_batch(&self, batch: &EditReport, prompt: &str) -> Result<bool, ChatError> {
        let run_git_on_paths = |arguments: &[&str], paths: &[String]| {
            let paths: Vec<_> = paths.iter().map(|path| format!(":(literal){path}")).collect();
            self.git.run_nul_separated(
                &[arguments, &["--"], &paths.iter().map(String::as_str).collect::<Vec<_>>()].concat(),
            )
        };
        let written_paths = batch.files.iter().filter(|file| file.status == FileEditStatus::Verified);
        let written_paths: Vec<_> = written_paths.map(|file| file.path.clone()).collect();
        let paths =
            run_git_on_paths(&["ls-files", "-z", "--modified", "--others", "--exclude-standard"], &written_paths)?;
        if paths.is_empty() {
            return Ok(false);
        }

        let first_line = escape_unprintable(mask_secrets(prompt).trim().lines().next().unwrap_or_default());
        let subject = format!("chat: {}", truncate_chars(&first_line, MAX_SUBJECT_CHARS));
        run_git_on_paths(&["add", "--all", "--force"], &paths)?;
        run_git_on_paths(&["commit", "--quiet", "--allow-empty", "--only", "--message", &subject], &paths)?;
        Ok(true)
    }
}
