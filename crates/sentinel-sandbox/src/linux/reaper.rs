//! PID 1 of the sandbox, which completes the setup, starts the command and reaps orphans.
//!
//! The reaper exits when the command, the supervisor or the caller does, and the kernel then kills every process in
//! the PID namespace. No process in the namespace can kill or stop it.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::process::CommandExt,
    },
    process::{self, Command},
    time::Duration,
};

use rustix::process::{
    Pid, Signal, WaitOptions, getpgid, kill_current_process_group, kill_process, kill_process_group, wait,
};
use serde::{Deserialize, Serialize};

use super::{
    SandboxSetupMessage,
    channel::IpcChannel,
    dns::SandboxDnsServer,
    error_context::SandboxResultExt,
    mount_layout::MountLayout,
    network, privileges,
    signals::{self, ReceivedSignal, SignalFd},
};
use crate::{SandboxConfig, SandboxError, SandboxSetupStep};

/// A stopped supervisor reads no events. An event is dropped after this timeout, so that the reaper still detects the
/// caller's exit.
const EVENT_SEND_TIMEOUT: Duration = Duration::from_millis(100);

/// The supervisor's request to send a signal to the command.
#[derive(Serialize, Deserialize)]
pub(super) struct SignalRequest {
    pub(super) signal: i32,
    pub(super) targets_process_group: bool,
}

/// An event that the reaper reports to the supervisor.
#[derive(Serialize, Deserialize)]
pub(super) enum ReaperEvent {
    /// The terminal sent SIGINT or SIGQUIT to the command's process group.
    Interrupted { is_sigquit: bool },
    /// The command was stopped by `signal`.
    Stopped { signal: i32 },
    /// The command exited with the raw wait status `status`.
    Exited { status: i32 },
}

/// The descriptors that the reaper inherits from the supervisor.
pub(super) struct Reaper<'a> {
    pub(super) caller_channel: &'a IpcChannel,
    pub(super) supervisor_channel: IpcChannel,
    /// Becomes readable when the caller exits.
    pub(super) caller_pidfd: OwnedFd,
    pub(super) signals: SignalFd,
}

/// A sandbox whose setup is complete.
struct RunningSandbox {
    /// `None` if the configuration has no command.
    command_pid: Option<Pid>,
    dns_server: SandboxDnsServer,
    /// Keeps the terminal's entry in `/dev/pts` allocated.
    _reserved_terminal: Option<OwnedFd>,
}

impl Reaper<'_> {
    /// Completes the setup, reports the result to the caller, supervises the command, and then exits.
    pub(super) fn run(self, config: &SandboxConfig, layout: &MountLayout) -> ! {
        // A failed send means that the recipient has exited, and the reaper exits in either case.
        let _ = match self.initialize_sandbox(config, layout) {
            Ok(sandbox) => self.supervise_sandbox(&sandbox),
            Err(error) => self.caller_channel.send(&SandboxSetupMessage::Failed(error)),
        };
        process::exit(0)
    }

    fn initialize_sandbox(&self, config: &SandboxConfig, layout: &MountLayout) -> Result<RunningSandbox, SandboxError> {
        let (listeners, dns_server) = network::configure_network(config)?;
        let reserved_terminal = layout.apply_mounts(&dns_server)?;
        privileges::drop_privileges().with_step(SandboxSetupStep::Privileges)?;

        for (kind, listener) in listeners {
            self.caller_channel
                .send_with_descriptor(&SandboxSetupMessage::Listener(kind), Some(listener.as_fd()))
                .with_step(SandboxSetupStep::Start)?;
            self.caller_channel.receive::<()>().with_step(SandboxSetupStep::Start)?;
        }

        // The supervisor sends this once it has assigned this process its own group and, if needed, the terminal.
        self.supervisor_channel.receive::<()>().with_step(SandboxSetupStep::Start)?;
        self.supervisor_channel.set_send_timeout(EVENT_SEND_TIMEOUT).with_step(SandboxSetupStep::Start)?;
        let command_pid = spawn_command(config)?;
        Ok(RunningSandbox { command_pid, dns_server, _reserved_terminal: reserved_terminal })
    }

    fn supervise_sandbox(&self, sandbox: &RunningSandbox) -> io::Result<()> {
        self.caller_channel.send(&SandboxSetupMessage::Started)?;
        match sandbox.command_pid {
            Some(command_pid) => self.run_event_loop(command_pid, &sandbox.dns_server),
            None => self.supervisor_channel.send(&ReaperEvent::Exited { status: 0 }),
        }
    }

    /// Runs until the command or the caller exits.
    ///
    /// Each iteration does a bounded amount of work, so that a flood of queries or signals from the sandbox cannot
    /// delay the detection of the caller's exit.
    fn run_event_loop(&self, command_pid: Pid, dns_server: &SandboxDnsServer) -> io::Result<()> {
        loop {
            let [has_caller_exited, has_signal_request, has_dns_query, _] = signals::poll_readable([
                self.caller_pidfd.as_fd(),
                self.supervisor_channel.as_fd(),
                dns_server.as_fd(),
                self.signals.as_fd(),
            ])?;
            if has_caller_exited {
                return Ok(());
            }
            if has_signal_request {
                deliver_signal(self.supervisor_channel.receive()?, command_pid);
            }
            if has_dns_query {
                dns_server.handle_query();
            }

            // Signals are read in numeric order, so SIGINT is reported before the SIGCHLD for the exit that it caused.
            let Some(ReceivedSignal { signal, is_from_terminal, .. }) = self.signals.read_pending() else { continue };
            if is_from_terminal && (signal == Signal::INT || signal == Signal::QUIT) {
                let _ = self.supervisor_channel.send(&ReaperEvent::Interrupted { is_sigquit: signal == Signal::QUIT });
            }
            if signal == Signal::CHILD
                && let Some(status) = self.reap_child(command_pid)?
            {
                return self.supervisor_channel.send(&ReaperEvent::Exited { status });
            }
        }
    }

    /// Handles one child's state change, and returns the raw wait status if the command has exited.
    fn reap_child(&self, command_pid: Pid) -> io::Result<Option<i32>> {
        let Some((child_pid, status)) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)? else { return Ok(None) };
        // SIGCHLD does not queue, so raise it again in case other children have changed state too.
        kill_process(Pid::INIT, Signal::CHILD)?;
        if child_pid != command_pid {
            return Ok(None);
        }
        let Some(signal) = status.stopping_signal() else { return Ok(Some(status.as_raw())) };
        let _ = self.supervisor_channel.send(&ReaperEvent::Stopped { signal });
        Ok(None)
    }
}

/// Spawns the command in `config`, or returns `None` if it has none.
fn spawn_command(config: &SandboxConfig) -> Result<Option<Pid>, SandboxError> {
    let Some((program, args)) = config.argv.split_first() else { return Ok(None) };
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(config.env.iter().cloned());
    // SAFETY: the closure makes only async-signal-safe calls.
    unsafe {
        command.pre_exec(|| {
            signals::unblock_watched_signals();
            Ok(())
        })
    };
    command
        .spawn()
        .map(|child| Some(Pid::from_child(&child)))
        .map_err(|error| SandboxError::from_spawn_error(program, &error))
}

fn deliver_signal(request: SignalRequest, command_pid: Pid) {
    let Some(signal) = Signal::from_named_raw(request.signal) else { return };
    if !request.targets_process_group {
        let _ = kill_process(command_pid, signal);
        return;
    }
    let _ = match getpgid(Some(command_pid)) {
        Ok(group) if group != Pid::INIT => kill_process_group(group, signal),
        // `kill(-1, …)` would signal every process instead of process group 1.
        _ => kill_current_process_group(signal),
    };
}
