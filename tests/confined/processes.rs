//! Process isolation: exit statuses, signals, and the lifetime of descendants.
//!
//! In the shell scripts, `$S` is the fixture's root directory, and `$RUN` runs a command under `sentinel run`.

use std::{
    ffi::OsStr,
    io::{BufRead, BufReader, Read},
    os::unix::{ffi::OsStrExt, process::ExitStatusExt},
    process::{ChildStdout, Stdio},
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::fixture::{ChildGuard, SandboxFixture, capture_failure, for_each_user, run_successfully, wait_until_true};

/// Starts `script` confined, and waits for its first line of output and for the launcher's signal handlers.
fn start_script(fixture: &SandboxFixture, options: &str, script: &str) -> (ChildGuard, Pid, BufReader<ChildStdout>) {
    let mut child = fixture.build_confined_command(options, script).stdout(Stdio::piped()).spawn().unwrap();
    let pid = Pid::from_child(&child);
    let mut output = BufReader::new(child.stdout.take().unwrap());
    output.read_line(&mut String::new()).unwrap();

    let has_sigterm_handler = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let caught_mask = status.lines().find_map(|line| line.strip_prefix("SigCgt:\t")).unwrap();
        u64::from_str_radix(caught_mask, 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 1
    };
    wait_until_true("the launcher installs its signal handlers", has_sigterm_handler);
    (ChildGuard(child), pid, output)
}

/// Reads the rest of `output`. Returns once every process that holds the pipe has exited.
fn read_to_end(mut output: impl Read) -> String {
    let mut text = String::new();
    output.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn exit_status_is_propagated() {
    for_each_user(|fixture| {
        assert_eq!(fixture.build_confined_command("", "exit 42").status().unwrap().code(), Some(42));
        for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGSEGV, libc::SIGPIPE] {
            let status =
                fixture.build_confined_command("", &format!("ulimit -c 0; kill -{signal} $$")).status().unwrap();
            assert_eq!(status.signal(), Some(signal));
        }

        assert_eq!(capture_failure(&mut fixture.build_shell_command("$RUN no-such-command")).0, Some(127));
        assert_eq!(capture_failure(&mut fixture.build_shell_command("touch plain; $RUN ./plain")).0, Some(126));
    });
}

#[test]
fn arguments_environment_and_signal_dispositions_are_preserved() {
    for_each_user(|fixture| {
        let non_utf8_value = OsStr::from_bytes(b"a\xffb");
        let mut command = fixture.build_shell_command("$RUN sh -c 'printf %s \"$ODD\" \"$0\" | od -An -tx1' \"$0\"");
        assert_eq!(
            run_successfully(command.arg(non_utf8_value).env("ODD", non_utf8_value)).trim(),
            "61 ff 62 61 ff 62"
        );

        let read_signal_masks = |launcher| {
            fixture.run_unconfined(&format!("trap '' HUP; {launcher} grep -E 'Sig(Blk|Ign)' /proc/self/status"))
        };
        // The last seven hexadecimal digits of a mask cover signals 1 to 28.
        let extract_standard_signals =
            |text: String| text.lines().map(|line| line[line.len() - 7..].to_owned()).collect::<Vec<_>>();
        assert_eq!(
            extract_standard_signals(read_signal_masks("$RUN")),
            extract_standard_signals(read_signal_masks(""))
        );
    });
}

#[test]
fn signals_to_the_launcher_reach_the_command() {
    for_each_user(|fixture| {
        for options in ["", "--no-isolate"] {
            for signal in [Signal::TERM, Signal::HUP, Signal::INT] {
                let script = format!("trap 'exit 7' {}; echo ready; while sleep 0.02; do :; done", signal.as_raw());
                let (mut launcher, pid, _output) = start_script(fixture, options, &script);
                kill_process(pid, signal).unwrap();
                assert_eq!(launcher.0.wait().unwrap().code(), Some(7));
            }
        }
    });
}

#[test]
fn signal_to_launcher_process_group_is_delivered_once() {
    let script = "exec python3 -uc 'import signal, time
signal.signal(signal.SIGTERM, lambda *_: print(\"term\")); print(\"ready\"); time.sleep(1)'";
    for_each_user(|fixture| {
        let (_launcher, pid, output) = start_script(fixture, "", script);
        kill_process_group(pid, Signal::TERM).unwrap();
        assert_eq!(read_to_end(output), "term\n");
    });
}

#[test]
fn no_process_outlives_the_command_or_the_launcher() {
    let detached_process = "setsid sh -c 'sleep 10; echo survived' &";
    for_each_user(|fixture| {
        assert_eq!(fixture.run_confined(detached_process), "");

        let (_launcher, pid, output) = start_script(fixture, "", &format!("{detached_process} echo ready; wait"));
        kill_process(pid, Signal::KILL).unwrap();
        assert_eq!(read_to_end(output), "");
    });
}

#[test]
fn command_cannot_signal_or_inspect_outside_processes() {
    for_each_user(|fixture| {
        let outside_process = fixture.start_server("exec 3> $S/held; exec env TOKEN=hunter2 sleep 60", "held");
        let pid = outside_process.0.id();
        fixture.assert_denied(&format!("kill -0 {pid}"));
        fixture.assert_denied(&format!("cat /proc/{pid}/environ /proc/{pid}/fd/3 /proc/{pid}/root$S/etc/token"));
        fixture.assert_denied(&format!("true < /proc/{pid}/mem"));

        // Process 1 is the sandbox's reaper.
        fixture.run_confined(
            "! cat /proc/1/environ && ! readlink /proc/1/root && ! readlink /proc/1/fd/0 && ! (true < /proc/1/mem)",
        );
        fixture.run_confined("kill -KILL 1; kill -STOP 1; kill -TERM 1; getent hosts still.test");

        // The shell around the launcher shares its process group.
        assert_eq!(fixture.run_unconfined("$RUN sh -c 'kill -KILL 0'; echo alive"), "alive");
        let unconfined_status = fixture.build_shell_command("sh -c 'kill -KILL 0'; echo alive").status().unwrap();
        assert_eq!(unconfined_status.signal(), Some(libc::SIGKILL));
    });
}

#[test]
fn orphans_are_reaped() {
    let script = "for n in 1 2 3 4 5 6 7 8; do (true &); done
        for n in $(seq 200); do sleep 0.05; grep -qs '^State:.Z' /proc/[0-9]*/status || exit 0; done; exit 1";
    for_each_user(|fixture| drop(fixture.run_confined(script)));
}
