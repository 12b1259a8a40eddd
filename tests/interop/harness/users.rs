//! Environments for root and for an unprivileged user. Both require the tests to run as root.

use std::os::unix::fs::chown;

use super::environment::{InteropEnvironment, SENTINEL_BINARY, SOURCE_DIRECTORY, VENV_DIRECTORY};
use crate::support::binary::TestHome;

const NOBODY_UID: u32 = 65534;

/// Copies the checkout's scripts and the interpreters, which may be in a directory that only root can enter.
const COPY_SOFTWARE_SCRIPT: &str = r#"
    copy() { cp -RLl "$1" "$2" 2>/dev/null || { rm -rf "$2" && cp -RL "$1" "$2"; }; }
    umask 022
    mkdir bin
    copy "$1" bin/sentinel
    copy "$(node --print process.execPath)" bin/node
    copy "$2/sdk" sdk
    python=$(python -c 'import os, sys; print(os.path.realpath(sys.executable))')
    case $python in /usr/*) ;; *) copy "${python%/bin/*}" python && python=python/bin/${python##*/} ;; esac
    "$python" -m venv --without-pip venv
    rm -r venv/lib
    copy "$3/lib" venv/lib
"#;

impl InteropEnvironment {
    pub(crate) fn for_root() -> Self {
        assert!(rustix::process::geteuid().is_root(), "run this test as root, or leave it out with --skip needs_root");
        Self::new()
    }

    /// Creates an environment that runs programs as the unprivileged user `nobody`.
    pub(crate) fn for_nobody() -> Self {
        let mut environment = Self::for_root();
        environment.run(&["sh", "-euc", COPY_SOFTWARE_SCRIPT, "sh", SENTINEL_BINARY, SOURCE_DIRECTORY, VENV_DIRECTORY]);
        chown(environment.path(), Some(NOBODY_UID), Some(NOBODY_UID)).unwrap();
        environment.source_directory = environment.path().to_str().unwrap().into();
        environment.path_directories = vec![environment.path().join("venv/bin"), environment.path().join("bin")];
        environment.user_id = Some(NOBODY_UID);
        environment
    }

    /// Transfers ownership of `home` and its files to this environment's user.
    pub(crate) fn chown_home(&self, home: &TestHome) {
        let home_directory = home.file_path("");
        chown(&home_directory, self.user_id, self.user_id).unwrap();
        for entry in home_directory.read_dir().unwrap() {
            chown(entry.unwrap().path(), self.user_id, self.user_id).unwrap();
        }
    }
}
