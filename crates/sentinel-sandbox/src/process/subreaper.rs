//! The subreaper: this binary, executed again as the parent of a command.
//!
//! It kills all of the command's descendants when the command exits or when its own standard input closes, which
//! happens when sentinel cancels the command or exits.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::{self, Read},
    os::unix::process::CommandExt,
    process::{Command, exit},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, getpid, kill_process, kill_process_group, wait};

/// The first argument of a subreaper. The path of the command's standard input and the command's `argv` follow it.
pub(super) const SUBREAPER_FLAG: &str = "--as-subreaper";
/// The exit code of a shell that cannot find a command.
const COMMAND_NOT_FOUND_EXIT_CODE: i32 = 127;
const REAP_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Runs the subreaper and never returns if this process was started as one; otherwise does nothing.
///
/// Call this first in `main`.
pub fn run_subreaper_if_requested() {
    let mut args = env::args_os().skip(1);
    if args.next().is_none_or(|flag| flag != SUBREAPER_FLAG) {
        return;
    }
    let args: Vec<_> = args.collect();
    match supervise_command(&args) {
        Ok(exit_code) => exit(exit_code),
        Err(error) => {
            let program = args.get(1).map_or("the command".into(), |name| name.to_string_lossy());
            eprintln!("sentinel: cannot run {program}: {error}");
            exit(COMMAND_NOT_FOUND_EXIT_CODE)
        }
    }
}

/// Runs the command in `args`, kills its descendants, and returns its exit code as a shell would report it.
fn supervise_command(args: &[OsString]) -> io::Result<i32> {
    let [stdin_path, program, program_args @ ..] = args else { return Err(io::ErrorKind::InvalidInput.into()) };
    // A descendant that leaves the process group, as a daemon does, is reparented to this process when orphaned.
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(getpid()))?;
    let command_pid = Pid::from_child(
        &Command::new(program).args(program_args).stdin(File::open(stdin_path)?).process_group(0).spawn()?,
    );

    thread::spawn(move || {
        // Nothing is written to standard input, so the read returns when sentinel closes it.
        let _ = io::stdin().read(&mut [0]);
        let _ = kill_process_group(command_pid, Signal::KILL);
        let _ = kill_process(command_pid, Signal::KILL);
    });

    let status = reap_until_exit(command_pid)?;
    let _ = kill_process_group(command_pid, Signal::KILL);
    kill_remaining_children();
    Ok(status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1))
}

/// Reaps children until `command_pid` exits, and returns its status.
fn reap_until_exit(command_pid: Pid) -> io::Result<WaitStatus> {
    loop {
        if let Some((child_pid, status)) = rustix::io::retry_on_intr(|| wait(WaitOptions::empty()))?
            && child_pid == command_pid
        {
            return Ok(status);
        }
    }
}

/// Kills and reaps every child, including those that are reparented to this process in the meantime.
fn kill_remaining_children() {
    while let Ok(reaped_child) = wait(WaitOptions::NOHANG) {
        if reaped_child.is_some() {
            continue;
        }
        // A child that has switched to another user cannot be killed, and is not waited for.
        let killed_count = list_child_pids().filter(|&pid| kill_process(pid, Signal::KILL).is_ok()).count();
        if killed_count == 0 {
            break;
        }
        thread::sleep(REAP_POLL_INTERVAL);
    }
}

fn list_child_pids() -> impl Iterator<Item = Pid> {
    fs::read_dir("/proc").into_iter().flatten().filter_map(|entry| {
        let pid = Pid::from_raw(entry.ok()?.file_name().to_str()?.parse().ok()?)?;
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The program name, in parentheses, may contain any character. The state and the parent PID follow it.
        let parent_pid = stat.rsplit(|byte| *byte == b')').next()?.split(|byte| *byte == b' ').nth(2)?;
        (parent_pid == getpid().to_string().as_bytes()).then_some(pid)
    })
}
