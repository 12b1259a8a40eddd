//! Restores the proxy variables for a program that was started without them.
//!
//! MCP clients start their servers with little more than `PATH` and `HOME`. A directory at the front of `PATH`
//! therefore holds a wrapper for each common runtime, which sets the variables and then executes the real runtime.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use sentinel_util::shell::quote_shell_word;
use tempfile::TempDir;

use super::{EnvironmentVariables, RUN_VARIABLE};

const RUNTIMES: [&str; 9] = ["node", "npx", "bun", "bunx", "deno", "python", "python3", "uv", "uvx"];
const DIRECTORY_PREFIX: &str = "sentinel-path-";
/// The script that the wrappers link to. Its presence also marks a directory as one to skip in the `PATH` search.
const SCRIPT_FILE_NAME: &str = ".sentinel-wrapper";
const EXEC_RUNTIME_SCRIPT: &str = r#"set -f; IFS=:
for directory in $PATH; do
  if [ ! -e "${directory:-.}/.sentinel-wrapper" ] && [ -f "${directory:-.}/${0##*/}" ] && [ -x "${directory:-.}/${0##*/}" ]; then
    exec "${directory:-.}/${0##*/}" "$@"
  fi
done
echo "${0##*/}: command not found" >&2
exit 127
"#;

/// A temporary directory of wrappers, which is removed when this value is dropped.
pub struct RuntimeWrappers {
    directory: TempDir,
    /// This lock tells other processes that the directory is in use.
    _lock: File,
}

impl RuntimeWrappers {
    /// Creates a directory under `parent` with a wrapper that exports `variables` for each installed runtime.
    pub fn create(parent: &Path, variables: &EnvironmentVariables) -> io::Result<Self> {
        let directory = tempfile::Builder::new().prefix(DIRECTORY_PREFIX).tempdir_in(parent)?;
        let lock = File::open(directory.path())?;
        lock.lock()?;

        // The script exports the variables only if `RUN_VARIABLE` is unset, so that it does not discard entries that
        // a process has added to a list variable.
        let exports: String =
            variables.iter().map(|(name, value)| format!("  export {name}={}\n", quote_shell_word(value))).collect();
        let script = directory.path().join(SCRIPT_FILE_NAME);
        fs::write(
            &script,
            format!("#!/bin/sh\nif [ -z \"${RUN_VARIABLE}\" ]; then\n{exports}fi\n{EXEC_RUNTIME_SCRIPT}"),
        )?;
        fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
        for name in RUNTIMES.into_iter().filter(|name| find_program(name).is_some()) {
            symlink(SCRIPT_FILE_NAME, directory.path().join(name))?;
        }
        Ok(Self { directory, _lock: lock })
    }

    /// Returns this process's `PATH` with the wrapper directory at the front, or `None` if `PATH` is unset or the
    /// directory's path contains the separator.
    pub fn build_path_variable(&self) -> Option<OsString> {
        env::join_paths([self.directory.path().to_owned()].into_iter().chain(env::split_paths(&env::var_os("PATH")?)))
            .ok()
    }
}

/// Removes the wrapper directories under `parent` that killed runs left behind.
pub fn remove_stale_directories(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        // The script is written after the lock is taken, so a directory that is still being created is skipped.
        let is_wrapper_directory = entry.file_name().to_string_lossy().starts_with(DIRECTORY_PREFIX)
            && entry.path().join(SCRIPT_FILE_NAME).exists();
        if is_wrapper_directory && File::open(entry.path()).is_ok_and(|directory| directory.try_lock().is_ok()) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Returns the first executable file called `name` in `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    let is_executable = |path: &PathBuf| {
        path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.permissions().mode() & 0o111 != 0)
    };
    env::split_paths(&env::var_os("PATH")?).map(|directory| directory.join(name)).find(is_executable)
}
