//! The supervisor process, which creates the namespaces and then represents the command to the caller.
//!
//! It stays in the caller's process group and outside the new PID namespace, so the command cannot signal it. The
//! command gets its own process group, because `kill(0, …)` reaches a whole group across namespaces. The supervisor
//! therefore forwards signals to the command, and propagates the command's stops and exit status to the caller.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::ExitStatusExt,
    },
    process::{self, ExitStatus},
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    process::{
        Pid, PidfdFlags, Signal, WaitOptions, getpid, getppid, kill_current_process_group, kill_process, pidfd_open,
        setpgid, waitpid,
    },
    thread::{UnshareFlags, unshare_unsafe},
};

use super::{
    SandboxSetupMessage,
    channel::IpcChannel,
    descriptors,
    error_context::SandboxResultExt,
    mount_layout::MountLayout,
    reaper::{Reaper, ReaperEvent, SignalRequest},
    signals::{self, ReceivedSignal, SignalFd},
    terminal::ControllingTerminal,
};
use crate::{SandboxConfig, SandboxError, SandboxSetupStep, exit_with_status};

/// A signal to the caller's process group arrives twice: directly, and forwarded by the caller. Two such deliveries
/// within this window count as one.
const SIGNAL_DEDUP_WINDOW: Duration = Duration::from_millis(100);

struct SandboxSupervisor {
    caller_pid: Option<Pid>,
    reaper_pid: Pid,
    reaper_channel: IpcChannel,
    signals: SignalFd,
    terminal: Option<ControllingTerminal>,
    last_forwarded: Option<ForwardedSignal>,
}

/// A signal that the supervisor has forwarded to the command.
struct ForwardedSignal {
    signal: Signal,
    is_from_caller: bool,
    forwarded_at: Instant,
}

/// Sets up the sandbox whose configuration arrives on `caller_channel`, and exits with the command's status.
pub(super) fn run_supervisor(caller_channel: IpcChannel) -> ! {
    let _ = rustix::thread::set_name(c"sentinel");
    match start_supervisor(&caller_channel) {
        Ok(supervisor) => {
            drop(caller_channel);
            exit_with_status(supervisor.supervise_until_exit())
        }
        Err(error) => {
            let _ = caller_channel.send(&SandboxSetupMessage::Failed(error));
            process::exit(1)
        }
    }
}

/// Creates the namespaces and forks the reaper. Returns only in the supervisor process.
fn start_supervisor(caller_channel: &IpcChannel) -> Result<SandboxSupervisor, SandboxError> {
    let config: SandboxConfig = caller_channel.receive().with_step(SandboxSetupStep::Start)?;
    let signals = SignalFd::open().with_step(SandboxSetupStep::Start)?;
    let layout = MountLayout::from_config(&config)?;
    descriptors::restrict_inherited_descriptors(&layout)?;

    // The parent-death signal fires when the calling thread exits, so the caller is watched through a pidfd instead.
    // The caller's acknowledgement in `create_namespaces` proves that its PID had not been reused.
    let caller_pid = getppid();
    let caller_pidfd = open_pidfd(caller_pid).with_step(SandboxSetupStep::Namespaces)?;
    create_namespaces(caller_channel)?;

    // The terminal must be opened before the reaper replaces /dev. Without a command, it stays with the caller.
    let terminal_device = if config.argv.is_empty() { None } else { ControllingTerminal::open_device() };
    let (reaper_channel, supervisor_channel) = IpcChannel::pair().with_step(SandboxSetupStep::Start)?;
    // SAFETY: the kernel creates a user namespace only for a single-threaded process, so the child may run any code.
    let child_pid = match unsafe { libc::fork() } {
        -1 => return Err(io::Error::last_os_error()).with_step(SandboxSetupStep::Start),
        raw_pid => Pid::from_raw(raw_pid),
    };
    let Some(reaper_pid) = child_pid else {
        drop(reaper_channel);
        drop(terminal_device);
        Reaper { caller_channel, supervisor_channel, caller_pidfd, signals }.run(&config, &layout)
    };

    setpgid(Some(reaper_pid), Some(reaper_pid)).with_step(SandboxSetupStep::Start)?;
    let terminal = terminal_device.map(|device| ControllingTerminal::attach(device, reaper_pid));
    // This fails only if the reaper has exited, which `relay_events` detects.
    let _ = reaper_channel.send(&());
    Ok(SandboxSupervisor { caller_pid, reaper_pid, reaper_channel, signals, terminal, last_forwarded: None })
}

fn open_pidfd(pid: Option<Pid>) -> rustix::io::Result<OwnedFd> {
    pidfd_open(pid.ok_or(Errno::SRCH)?, PidfdFlags::empty())
}

/// Unshares the namespaces, and waits until the caller has written their id maps.
fn create_namespaces(caller_channel: &IpcChannel) -> Result<(), SandboxError> {
    let flags = UnshareFlags::NEWUSER
        | UnshareFlags::NEWNS
        | UnshareFlags::NEWNET
        | UnshareFlags::NEWPID
        | UnshareFlags::NEWIPC;
    // SAFETY: only unsharing the descriptor table is unsafe, and `flags` does not include it.
    unsafe { unshare_unsafe(flags) }.with_step(SandboxSetupStep::Namespaces)?;
    caller_channel.send(&SandboxSetupMessage::NamespacesCreated).with_step(SandboxSetupStep::Start)?;
    caller_channel.receive().with_step(SandboxSetupStep::Start)
}

impl SandboxSupervisor {
    /// Returns the command's exit status once no process is left in the sandbox.
    fn supervise_until_exit(mut self) -> ExitStatus {
        let raw_status = self.relay_events().unwrap_or(libc::SIGKILL);
        // When PID 1 exits, the kernel kills the rest of its namespace and reports PID 1's exit last.
        let _ = kill_process(self.reaper_pid, Signal::KILL);
        let _ = waitpid(Some(self.reaper_pid), WaitOptions::empty());
        if let Some(terminal) = &self.terminal {
            terminal.restore_foreground();
        }
        ExitStatus::from_raw(raw_status)
    }

    /// Relays signals and reaper events until the command exits, and returns its raw wait status.
    fn relay_events(&mut self) -> io::Result<i32> {
        loop {
            let [_, has_event] = signals::poll_readable([self.signals.as_fd(), self.reaper_channel.as_fd()])?;
            if let Some(received) = self.signals.read_pending() {
                self.handle_signal(received);
            }
            if !has_event {
                continue;
            }
            match self.reaper_channel.receive()? {
                ReaperEvent::Exited { status } => return Ok(status),
                ReaperEvent::Stopped { signal } => self.propagate_stop(signal),
                // Without the sandbox, a script or pipeline around the caller would have received this signal too.
                ReaperEvent::Interrupted { is_sigquit } => {
                    let _ = kill_current_process_group(if is_sigquit { Signal::QUIT } else { Signal::INT });
                }
            }
        }
    }

    fn handle_signal(&mut self, received: ReceivedSignal) {
        let ReceivedSignal { signal, sender_pid, is_from_terminal } = received;
        if signal == Signal::CONT {
            self.resume_command();
            return;
        }
        if signal == Signal::CHILD || sender_pid == Some(getpid()) {
            return;
        }

        // Another process of the caller's job, such as a pager, was stopped for using the terminal.
        let is_terminal_request = is_from_terminal && (signal == Signal::TTIN || signal == Signal::TTOU);
        if is_terminal_request && self.terminal.as_mut().is_some_and(ControllingTerminal::revoke_foreground) {
            let _ = kill_current_process_group(Signal::CONT);
            return;
        }
        self.forward_signal(signal, sender_pid == self.caller_pid);
    }

    /// Forwards `signal` to the command, unless it is the second delivery of the previous signal.
    fn forward_signal(&mut self, signal: Signal, is_from_caller: bool) {
        let is_duplicate = self.last_forwarded.take().is_some_and(|previous| {
            previous.signal == signal
                && previous.is_from_caller != is_from_caller
                && previous.forwarded_at.elapsed() < SIGNAL_DEDUP_WINDOW
        });
        if is_duplicate {
            return;
        }
        self.last_forwarded = Some(ForwardedSignal { signal, is_from_caller, forwarded_at: Instant::now() });
        let request = SignalRequest { signal: signal.as_raw(), targets_process_group: !is_from_caller };
        let _ = self.reaper_channel.send(&request);
    }

    /// Stops the caller's job after `raw_signal` stopped the command, so that the shell shows its prompt.
    ///
    /// Does nothing without a terminal, because no shell could continue the job.
    fn propagate_stop(&mut self, raw_signal: i32) {
        let Some(terminal) = &mut self.terminal else { return };
        match Signal::from_named_raw(raw_signal) {
            Some(signal @ (Signal::TTIN | Signal::TTOU)) => {
                if terminal.request_foreground() {
                    self.resume_command();
                } else {
                    stop_job(signal);
                }
            }
            Some(Signal::STOP) if !terminal.needs_foreground() => {}
            _ => {
                terminal.save_foreground_group();
                stop_job(Signal::TSTP);
                // The kernel does not stop an orphaned process group, and nothing else would continue the command.
                let _ = kill_process(getpid(), Signal::CONT);
            }
        }
    }

    fn resume_command(&mut self) {
        if let Some(terminal) = &mut self.terminal {
            terminal.grant_foreground();
        }
        let _ = self.reaper_channel.send(&SignalRequest { signal: libc::SIGCONT, targets_process_group: true });
    }
}

/// Stops the caller's process group with `signal`, and returns when the job is continued.
fn stop_job(signal: Signal) {
    let _ = kill_current_process_group(signal);
    signals::deliver_pending_signal(signal);
}
