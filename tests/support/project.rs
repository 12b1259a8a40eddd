//! A temporary project directory in which to run the companion's commands.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use tempfile::TempDir;

use super::binary::{CommandOutput, TestHome};

/// A project directory with its own home. Both are deleted when it is dropped.
pub(crate) struct TestProject {
    pub home: TestHome,
    directory: TempDir,
}

impl TestProject {
    /// Creates a project with `files`, each given as a path and its content.
    pub(crate) fn with_files(files: &[(&str, &str)]) -> Self {
        let project = Self { home: TestHome::empty(), directory: tempfile::tempdir().unwrap() };
        for (name, content) in files {
            project.write_file(name, content);
        }
        project
    }

    /// Creates a project that is a git repository with `files` committed.
    pub(crate) fn with_git_repository(files: &[(&str, &str)]) -> Self {
        let project = Self::with_files(files);
        project.run_shell("git init -q -b main && git config user.name test && git config user.email test@example.com");
        project.run_shell("git add -A && git commit -q --allow-empty -m start");
        project
    }

    pub(crate) fn root(&self) -> &Path {
        self.directory.path()
    }

    pub(crate) fn file_path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Writes `content` to the relative path `name`, creating its parent directories.
    pub(crate) fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.file_path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    #[track_caller]
    pub(crate) fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.file_path(name)).unwrap()
    }

    /// Runs `script` with bash in the project root, and asserts that it succeeds.
    #[track_caller]
    pub(crate) fn run_shell(&self, script: &str) -> CommandOutput {
        CommandOutput::capture(self.configure_command(Command::new("bash").args(["-c", script]))).assert_exit_code(0)
    }

    /// Builds a `sentinel` command that runs in the project root.
    pub(crate) fn build_command(&self, args: &[&str]) -> Command {
        let mut command = self.home.build_command(args);
        self.configure_command(&mut command);
        command
    }

    pub(crate) fn run(&self, args: &[&str]) -> CommandOutput {
        CommandOutput::capture(&mut self.build_command(args))
    }

    /// Runs `sentinel --json` with `args`, and returns its output whatever the exit code.
    #[track_caller]
    pub(crate) fn run_json(&self, args: &[&str]) -> Value {
        self.run(&[&["--json"], args].concat()).parse_json()
    }

    /// Makes `command` run in the project root, without the user's or the system's git configuration.
    fn configure_command<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.current_dir(self.root()).env("GIT_CONFIG_GLOBAL", "/dev/null").env("GIT_CONFIG_NOSYSTEM", "1")
    }
}
