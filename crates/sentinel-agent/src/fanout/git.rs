//! The git operations of a fanout. Hooks are disabled, because an agent may have written them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use sentinel_config::home;
use sentinel_project::{
    Project, ProjectError, STATE_DIRECTORY_NAME, io_error_at, memory,
    plan::Slug,
    verify,
    workspace::{ManifestChange, is_tool_cache},
};

use super::{FanoutError, FanoutTask, WORKTREES_DIRECTORY, get_worktree_path};

const CONFIG_OVERRIDES: [&str; 6] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "commit.gpgSign=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "rerere.enabled=false",
];
/// Variables that are set when sentinel runs from a git hook. They would redirect git to another repository.
const INHERITED_ENV_VARS: [&str; 4] = ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"];
const FALLBACK_IDENTITY: [&str; 2] = ["user.name=sentinel", "user.email=sentinel@localhost"];

/// The length of the `XY ` that precedes each path in `git status --porcelain`.
const STATUS_PREFIX_LENGTH: usize = 3;

/// A handle for running git in a checkout or a worktree.
#[derive(Clone)]
pub struct GitRepository {
    pub(crate) working_directory: PathBuf,
    /// The git directory that all worktrees share.
    pub(crate) common_directory: PathBuf,
    /// Whether git has an author and a committer configured.
    has_identity: bool,
    /// The environment of each command. For a worktree, the first entry is `GIT_DIR`.
    env_vars: Vec<(&'static str, PathBuf)>,
}

impl GitRepository {
    /// Opens the checkout at the root of `project`.
    pub(crate) fn open(project: &Project) -> Result<Self, FanoutError> {
        let mut git = Self {
            working_directory: project.root.clone(),
            common_directory: PathBuf::new(),
            has_identity: true,
            env_vars: Vec::new(),
        };
        if !project.root.join(".git").exists() || git.resolve_head().is_err() {
            return Err(FanoutError::NoCheckout);
        }
        let common_directory = project.root.join(git.run_single_line(&["rev-parse", "--git-common-dir"])?);
        git.common_directory = common_directory.canonicalize().map_err(io_error_at(&common_directory))?;
        git.has_identity =
            git.command_succeeds(&["var", "GIT_COMMITTER_IDENT"]) && git.command_succeeds(&["var", "GIT_AUTHOR_IDENT"]);
        Ok(git)
    }

    /// Creates a worktree in `directory` at `commit`, on the new `branch` or with a detached `HEAD`.
    pub(crate) fn add_worktree(
        &self,
        project: &Project,
        directory: &Path,
        branch: Option<&str>,
        commit: &str,
    ) -> Result<(), FanoutError> {
        let worktrees_root = project.state_path(WORKTREES_DIRECTORY);
        fs::create_dir_all(&worktrees_root).map_err(io_error_at(&worktrees_root))?;
        home::create_if_absent(&worktrees_root.join(".gitignore"), b"*\n", home::PUBLIC_FILE_MODE)
            .map_err(ProjectError::from)?;
        let branch_arguments = branch.map_or(vec!["--detach"], |branch| vec!["-b", branch]);
        self.run(
            &[&["worktree", "add", "--quiet"], &branch_arguments[..], &[&self.to_relative_path(directory), commit]]
                .concat(),
        )?;
        Ok(())
    }

    /// Deletes the worktree in `directory` with all its files, and its parent directory if that becomes empty.
    pub(crate) fn remove_worktree(&self, directory: &Path) -> Result<(), FanoutError> {
        let git_directory = self.open_worktree(directory).and_then(|git| Some(git.env_vars.first()?.1.clone()));
        for path in [directory.to_owned()].into_iter().chain(git_directory).filter(|path| path.exists()) {
            fs::remove_dir_all(&path).map_err(io_error_at(&path))?;
        }
        if let Some(parent) = directory.parent() {
            let _ = fs::remove_dir(parent);
        }
        Ok(())
    }

    /// Opens the worktree in `directory` through the repository's own records. An agent can change or delete the
    /// worktree's `.git` file, and git would then act on the enclosing checkout.
    pub(crate) fn open_worktree(&self, directory: &Path) -> Option<Self> {
        let gitdir_suffix = Path::new(STATE_DIRECTORY_NAME)
            .join(directory.strip_prefix(self.working_directory.join(STATE_DIRECTORY_NAME)).ok()?)
            .join(".git");
        let points_to_directory = |git_directory: &PathBuf| {
            fs::read_to_string(git_directory.join("gitdir"))
                .is_ok_and(|gitdir| Path::new(gitdir.trim_end()).ends_with(&gitdir_suffix))
        };
        let entries = fs::read_dir(self.common_directory.join("worktrees")).ok()?;
        let candidates = entries.flatten().map(|entry| entry.path()).filter(points_to_directory);

        // Matching by suffix still works after the project has moved. Prefer a match under the current root.
        let git_directory = candidates.max_by_key(|git_directory| {
            fs::read(git_directory.join("gitdir"))
                .is_ok_and(|gitdir| gitdir.starts_with(self.working_directory.as_os_str().as_encoded_bytes()))
        })?;
        let env_vars = vec![
            ("GIT_DIR", git_directory),
            ("GIT_WORK_TREE", directory.into()),
            ("GIT_COMMON_DIR", self.common_directory.clone()),
        ];
        Some(Self { working_directory: directory.into(), env_vars, ..self.clone() })
    }

    /// Commits everything in the worktree of `task` to its branch. Returns the branch's commit, if it has one.
    pub(crate) fn commit_task_changes(
        &self,
        project: &Project,
        fanout: &Slug,
        task: &FanoutTask,
    ) -> Result<Option<String>, FanoutError> {
        let reference = format!("refs/heads/{}", task.branch);
        let tip = self.run_single_line(&["rev-parse", "--verify", "--quiet", &reference]).ok();
        let Some(worktree) = self
            .open_worktree(&get_worktree_path(project, fanout, &task.name))
            .filter(|worktree| worktree.working_directory.is_dir())
        else {
            return Ok(tip);
        };

        // The agent may have switched to another branch, or left a merge in progress.
        let mut parents: Vec<_> = worktree.resolve_head().into_iter().collect();
        let merge_head = worktree.run_single_line(&["rev-parse", "--verify", "--quiet", "MERGE_HEAD"]).ok();
        for candidate in [tip, merge_head].into_iter().flatten() {
            if !parents.iter().any(|parent| self.has_ancestor(parent, &candidate)) {
                parents.push(candidate);
            }
        }
        let Some(first_parent) = parents.first() else { return Ok(None) };

        let tree_id = self.write_worktree_tree(&worktree, &parents)?;

        let message = format!("Work of {} in the fanout {fanout}", task.name);
        let commit = if parents.len() == 1
            && self.run_single_line(&["rev-parse", &format!("{first_parent}^{{tree}}")])? == tree_id
        {
            first_parent.clone()
        } else {
            let mut arguments = vec!["commit-tree", "-m", &message, &tree_id];
            arguments.extend(parents.iter().flat_map(|parent| ["-p", parent]));
            self.run_single_line(&arguments)?
        };

        self.run(&["update-ref", &reference, &commit])?;
        worktree.run(&["symbolic-ref", "HEAD", &reference])?;
        // A killed agent may have left the index locked. The commit does not depend on this reset.
        let _ = worktree.run(&["reset", "--quiet"]);
        Ok(Some(commit))
    }

    /// Writes the files of `worktree` as a git tree object and returns its ID. `parents` must not be empty.
    fn write_worktree_tree(&self, worktree: &Self, parents: &[String]) -> Result<String, FanoutError> {
        // Use a new index, because the agent may have marked files as unchanged in its own.
        let temp_directory = tempfile::tempdir().map_err(io_error_at(&std::env::temp_dir()))?;
        let mut staging = worktree.clone();
        staging.env_vars.push(("GIT_INDEX_FILE", temp_directory.path().join("index")));
        staging.run(&["read-tree", &parents[0]])?;
        staging.stage_all_except_caches(&temp_directory.path().join("paths"))?;

        // Revert sentinel's records: what an agent logged in its worktree is not evidence about the user's checkout.
        let mut arguments = vec!["merge-base", "HEAD"];
        arguments.extend(parents.iter().map(String::as_str));
        let merge_base = self.run_single_line(&arguments);
        let base = merge_base.as_ref().unwrap_or(&parents[0]);
        staging.run(&["reset", "--quiet", base, "--", STATE_DIRECTORY_NAME, memory::MEMORY_FILE_NAME])?;
        staging.run_single_line(&["write-tree"])
    }

    /// Stages every change except untracked tool caches. The pathspecs are written to `pathspec_file`.
    fn stage_all_except_caches(&self, pathspec_file: &Path) -> Result<(), FanoutError> {
        let untracked_paths = self.run_nul_separated(&["ls-files", "-z", "--others", "--exclude-standard"])?;
        let caches = untracked_paths.iter().filter_map(|name| {
            // `height` counts the levels above the file, so the path is a directory if `height > 0`.
            let ancestors = Path::new(name).ancestors().enumerate().filter(|(_, path)| !path.is_empty());
            let (_, outermost) =
                ancestors.filter(|(height, path)| is_tool_cache(&self.working_directory, path, *height > 0)).last()?;
            Some(format!(":(exclude,literal){}\0", outermost.display()))
        });
        let caches: String = caches.collect::<BTreeSet<_>>().into_iter().collect();
        fs::write(pathspec_file, format!(":/\0{caches}")).map_err(io_error_at(pathspec_file))?;
        self.run(&["add", "--update"])?;
        self.run(&[
            "add",
            "--all",
            "--pathspec-file-nul",
            &format!("--pathspec-from-file={}", pathspec_file.display()),
        ])?;
        Ok(())
    }

    /// Returns the paths that `commit` changed since its merge base with `base`.
    pub(crate) fn diff_from_merge_base(
        &self,
        base: &str,
        commit: &str,
    ) -> Result<BTreeMap<String, ManifestChange>, FanoutError> {
        let fields = self.run_nul_separated(&[
            "diff-tree",
            "-r",
            "-z",
            "--name-status",
            "--no-renames",
            "--merge-base",
            base,
            commit,
        ])?;
        let parse_status = |status: &str| match status {
            "A" => ManifestChange::Added,
            "D" => ManifestChange::Deleted,
            _ => ManifestChange::Modified,
        };
        Ok(fields.as_chunks().0.iter().map(|[status, path]| (path.clone(), parse_status(status))).collect())
    }

    /// Returns the first tracked file that differs from `HEAD`, ignoring sentinel's own state.
    pub(crate) fn find_uncommitted_file(&self) -> Result<Option<String>, FanoutError> {
        let args = ["status", "--porcelain", "-z", "--untracked-files=no", "--", ".", ":!.sentinel", ":!MEMORY.md"];
        Ok(self
            .run_nul_separated(&args)?
            .first()
            .and_then(|line| line.get(STATUS_PREFIX_LENGTH..))
            .map(verify::mask_secrets))
    }

    pub(crate) fn resolve_head(&self) -> Result<String, FanoutError> {
        self.run_single_line(&["rev-parse", "--verify", "--quiet", "HEAD^{commit}"])
    }

    /// Returns whether `ancestor` is in the history of `commit`.
    pub(crate) fn has_ancestor(&self, commit: &str, ancestor: &str) -> bool {
        self.command_succeeds(&["merge-base", "--is-ancestor", ancestor, commit])
    }

    pub(crate) fn command_succeeds(&self, args: &[&str]) -> bool {
        self.run(args).is_ok()
    }

    /// Runs git with `args`, which must include `-z`, and returns the fields of its output.
    pub(crate) fn run_nul_separated(&self, args: &[&str]) -> Result<Vec<String>, FanoutError> {
        Ok(self.run(args)?.split_terminator('\0').map(String::from).collect())
    }

    fn run_single_line(&self, args: &[&str]) -> Result<String, FanoutError> {
        Ok(self.run(args)?.trim_end_matches('\n').to_owned())
    }

    /// Runs git with `args` and returns its standard output. Fails if git exits with a non-zero status.
    pub fn run(&self, args: &[&str]) -> Result<String, FanoutError> {
        let mut git = Command::new("git");
        let identity = if self.has_identity { &[] } else { FALLBACK_IDENTITY.as_slice() };
        let settings = CONFIG_OVERRIDES.iter().chain(identity);
        git.args(settings.flat_map(|setting| ["-c", setting]))
            .args(args)
            .current_dir(&self.working_directory)
            .stdin(Stdio::null());
        for name in INHERITED_ENV_VARS {
            git.env_remove(name);
        }

        git.envs(self.env_vars.iter().cloned());
        let to_git_error =
            |cause: String| FanoutError::Git { command: args[0].into(), cause: verify::mask_output_tail(&cause) };
        let output = git.output().map_err(|error| to_git_error(error.to_string()))?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            return Err(to_git_error(stderr.split_whitespace().collect::<Vec<_>>().join(" ")));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Returns `directory` relative to the checkout, which is valid UTF-8 even if the checkout's own path is not.
    fn to_relative_path(&self, directory: &Path) -> String {
        directory.strip_prefix(&self.working_directory).unwrap_or(directory).to_string_lossy().into_owned()
    }
}
