//! Runs third-party programs in an empty directory, with no inherited variable except `PATH`.

use std::{
    env, fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::support::binary::{CommandOutput, ProxyProcess, TestHome};

pub(crate) const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop");
pub(crate) const VENV_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/tools/interop");
pub(crate) const SENTINEL_BINARY: &str = env!("CARGO_BIN_EXE_sentinel");
/// Makes a test fail if its program hangs.
const TIMEOUT_PREFIX: [&str; 2] = ["timeout", "120"];

/// A temporary directory that serves as a program's working directory and `HOME`.
pub(crate) struct InteropEnvironment {
    directory: TempDir,
    /// The directory that contains `sdk`.
    pub source_directory: String,
    /// The directories that are prepended to `PATH`.
    pub path_directories: Vec<PathBuf>,
    /// The user that programs run as, or `None` for the current user.
    pub user_id: Option<u32>,
}

impl InteropEnvironment {
    pub(crate) fn new() -> Self {
        assert!(
            Path::new(VENV_DIRECTORY).exists(),
            "{VENV_DIRECTORY} is missing: run these tests with scripts/interop"
        );
        let get_parent_directory = |program| Path::new(program).parent().unwrap().to_owned();
        // Cargo is taken from the toolchain's directory, because rustup's proxies look for the toolchain under HOME.
        let path_directories = vec![
            Path::new(VENV_DIRECTORY).join("bin"),
            get_parent_directory(SENTINEL_BINARY),
            get_parent_directory(env!("CARGO")),
        ];
        Self {
            directory: tempfile::tempdir().unwrap(),
            source_directory: SOURCE_DIRECTORY.into(),
            path_directories,
            user_id: None,
        }
    }

    pub(crate) fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Writes `content` to the relative path `name`, and creates its parent directories.
    pub(crate) fn write_file(&self, name: &str, content: impl AsRef<[u8]>) {
        let path = self.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    pub(crate) fn build_command(&self, argv: &[&str]) -> Command {
        let inherited_path = env::var_os("PATH").unwrap();
        let path =
            env::join_paths(self.path_directories.iter().cloned().chain(env::split_paths(&inherited_path))).unwrap();
        let mut command = Command::new(argv[0]);
        command.args(&argv[1..]).current_dir(self.path()).env_clear().env("PATH", path).env("HOME", self.path());
        if let Some(user_id) = self.user_id {
            command.uid(user_id).gid(user_id);
        }
        command
    }

    /// Runs `argv` without a proxy, and asserts that it succeeds.
    #[track_caller]
    pub(crate) fn run(&self, argv: &[&str]) -> CommandOutput {
        CommandOutput::capture(&mut self.build_command(argv)).assert_exit_code(0)
    }

    /// Runs `argv` with the environment variables that `proxy` printed at startup.
    pub(crate) fn run_through_proxy(&self, proxy: &ProxyProcess, argv: &[&str]) -> CommandOutput {
        CommandOutput::capture(self.build_command(&[&TIMEOUT_PREFIX, argv].concat()).envs(proxy.env_vars()))
    }

    /// Runs `argv` with `SENTINEL_HOME` set to `home`.
    pub(crate) fn run_with_home(&self, home: &TestHome, argv: &[&str]) -> CommandOutput {
        CommandOutput::capture(
            self.build_command(&[&TIMEOUT_PREFIX, argv].concat()).env("SENTINEL_HOME", home.file_path("")),
        )
    }
}
