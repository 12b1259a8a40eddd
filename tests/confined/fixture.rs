//! A temporary installation: a home with a CA key, a policy, a copy of the binary, and a working directory.

use std::{
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Output, Stdio},
};

use sentinel_net::ca::encode_pem;

use crate::support::origin::ORIGIN_CA;

const SENTINEL_BINARY: &str = env!("CARGO_BIN_EXE_sentinel");
const NOBODY_UID: u32 = 65534;

/// The files of one test, and the user who owns them and runs its commands.
pub(crate) struct SandboxFixture {
    directory: tempfile::TempDir,
    pub uid: u32,
}

/// Runs `test` as the current user and, if that is root, as an ordinary user too.
pub(crate) fn for_each_user(test: impl Fn(&SandboxFixture)) {
    let run_as = |uid| {
        eprintln!("as user {uid}");
        test(&SandboxFixture::new(uid));
    };
    let current_uid = rustix::process::geteuid().as_raw();
    run_as(current_uid);
    if current_uid == 0 {
        run_as(NOBODY_UID);
    }
}

impl SandboxFixture {
    /// Returns the shell prefix that runs a command under `sentinel run` with `options`.
    pub(crate) fn format_launcher(&self, options: &str) -> String {
        format!("$S/bin/sentinel --policy $S/etc/policy.toml run --agent ann {options} --")
    }

    fn new(uid: u32) -> Self {
        let fixture = Self { directory: tempfile::tempdir().unwrap(), uid };
        std::fs::create_dir(fixture.path("work")).unwrap();
        // `cp` copies the binary, because executing it fails with ETXTBSY while this process has it open for writing.
        assert!(Command::new("cp").arg(SENTINEL_BINARY).arg(fixture.path("sentinel")).status().unwrap().success());
        for path in ["", "work", "sentinel"] {
            std::os::unix::fs::chown(fixture.path(path), Some(uid), (uid == NOBODY_UID).then_some(uid)).unwrap();
        }

        fixture.run_unconfined(
            "cd $S; mkdir -p bin etc data/home; mkdir -m 700 runtime; mv sentinel bin; ln -s data link",
        );
        fixture.run_unconfined("cd $S/etc; echo secret > token; touch policy.toml roots.pem");
        std::fs::write(fixture.path("etc/roots.pem"), encode_pem(ORIGIN_CA.certificates())).unwrap();
        fixture.set_rules("");

        // The first run initializes the home.
        fixture.run_unconfined("$RUN true");
        fixture
    }

    /// Rewrites the policy file without replacing its inode. `rules` must use dotted keys.
    pub(crate) fn set_rules(&self, rules: &str) {
        let base_rules = "network.extra_roots = ['roots.pem']\nagents.ann.token_file = 'token'";
        std::fs::write(self.path("etc/policy.toml"), format!("{base_rules}\n{rules}\n")).unwrap();
    }

    /// Resolves `name` against the fixture's root directory.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Builds an unconfined shell in the working directory. `$S` is the fixture's root, and `$RUN` confines a command.
    pub(crate) fn build_shell_command(&self, script: &str) -> Command {
        // A job in the background inherits SIGINT as ignored, and a shell cannot trap it then.
        let mut command = Command::new("env");
        command
            .args(["--default-signal", "sh", "-c"])
            .arg(format!("export RUN=\"{}\"\n{script}", self.format_launcher("")));
        command.current_dir(self.path("work")).stdin(Stdio::null()).process_group(0);
        command.env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin").env("S", self.directory.path());
        command.env("HOME", self.directory.path()).env("SENTINEL_HOME", self.path("link/home"));
        command.env("XDG_RUNTIME_DIR", self.path("runtime")).env("TMUX_TMPDIR", self.directory.path());
        if self.uid == NOBODY_UID {
            command.uid(NOBODY_UID).gid(NOBODY_UID);
        }
        command
    }

    /// Builds a command that runs `script` confined with `options`. Its process is the launcher itself.
    pub(crate) fn build_confined_command(&self, options: &str, script: &str) -> Command {
        let mut command = self.build_shell_command(&format!("exec {} sh -c \"$1\"", self.format_launcher(options)));
        command.args(["sh", script]);
        command
    }

    /// Runs `script` outside the sandbox, asserts that it succeeds, and returns its standard output.
    #[track_caller]
    pub(crate) fn run_unconfined(&self, script: &str) -> String {
        run_successfully(&mut self.build_shell_command(script))
    }

    /// Runs `script` in the sandbox, asserts that it succeeds, and returns its standard output.
    #[track_caller]
    pub(crate) fn run_confined(&self, script: &str) -> String {
        run_successfully(&mut self.build_confined_command("", script))
    }

    /// Asserts that `action` fails in the sandbox and succeeds outside it.
    #[track_caller]
    pub(crate) fn assert_denied(&self, action: &str) {
        let outcome = self.run_confined(&format!("if ({action}\n) >/dev/null; then echo worked; else echo failed; fi"));
        assert_eq!(outcome, "failed", "{action}");
        self.run_unconfined(action);
    }

    /// Starts `script` unconfined, and waits until it creates `marker_path`.
    pub(crate) fn start_server(&self, script: &str, marker_path: &str) -> ChildGuard {
        let server = ChildGuard(self.build_shell_command(script).spawn().unwrap());
        wait_until_true(marker_path, || self.path(marker_path).exists());
        server
    }
}

/// Kills its process when dropped.
pub(crate) struct ChildGuard(pub Child);

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Runs `command`, asserts that it succeeds, and returns its standard output without trailing whitespace.
#[track_caller]
pub(crate) fn run_successfully(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&stdout);
    let stderr = String::from_utf8_lossy(&stderr);
    assert!(status.success(), "{:?}: {status}\n{stdout}{stderr}", command.get_args().last());
    stdout.trim_end().into()
}

/// Runs `command`, and returns its exit code and standard error.
pub(crate) fn capture_failure(command: &mut Command) -> (Option<i32>, String) {
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8_lossy(&output.stderr).into())
}

/// Polls `condition` until it is true. Panics with `description` on timeout.
#[track_caller]
pub(crate) fn wait_until_true(description: &str, mut condition: impl FnMut() -> bool) {
    crate::support::wait_until(description, || condition().then_some(()));
}
