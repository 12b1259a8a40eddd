//! Forwards signals to a child process, sandboxed or not, and exits with the child's status.

use std::{
    io,
    process::{Child, ExitStatus},
};

/// Blocks until `child` exits, forwarding SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1 and SIGUSR2 to it.
///
/// `child` must be in this process's group, as it is by default, so that it receives Ctrl-C directly from the terminal.
/// These signals no longer terminate this process, even after the call returns, so that it can finish writing to the
/// ledger. Other handlers for them still run.
pub fn wait_forwarding_signals(child: &mut Child) -> io::Result<ExitStatus> {
    #[cfg(unix)]
    if child.try_wait()?.is_none() {
        unix::forward_until_exit(rustix::process::Pid::from_child(child))?;
    }
    child.wait()
}

/// Terminates this process with the exit code or the signal in `status`, without running destructors.
///
/// Shells distinguish the two: after Ctrl-C, a script stops only if SIGINT terminated its command.
pub fn exit_with_status(status: ExitStatus) -> ! {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        unix::terminate_with_signal(signal);
        std::process::exit(128 + signal);
    }
    std::process::exit(status.code().unwrap_or(1))
}

#[cfg(unix)]
mod unix {
    use std::io;

    use rustix::process::{Pid, Resource, Rlimit, Signal, WaitId, WaitIdOptions, kill_process, setrlimit, waitid};

    const FORWARDED_SIGNALS: [Signal; 6] =
        [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM, Signal::USR1, Signal::USR2];

    pub(super) fn forward_until_exit(child: Pid) -> io::Result<()> {
        let mut handlers = Vec::new();
        let result = register_handlers_and_wait(child, &mut handlers);
        for handler in handlers {
            signal_hook_registry::unregister(handler);
        }
        result
    }

    fn register_handlers_and_wait(child: Pid, handlers: &mut Vec<signal_hook_registry::SigId>) -> io::Result<()> {
        for signal in FORWARDED_SIGNALS {
            handlers.push(register_forwarding_handler(signal, child)?);
        }
        // NOWAIT leaves the child unreaped until the handlers are removed, so its PID cannot be reused before then.
        rustix::io::retry_on_intr(|| waitid(WaitId::Pid(child), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT))?;
        Ok(())
    }

    fn register_forwarding_handler(signal: Signal, child: Pid) -> io::Result<signal_hook_registry::SigId> {
        let handler = move |info: &libc::siginfo_t| {
            // SAFETY: the field is a plain integer, which the kernel fills in or zeroes.
            let is_from_child = unsafe { info.si_pid() } == child.as_raw_pid();
            let is_keystroke = (signal == Signal::INT || signal == Signal::QUIT) && is_from_terminal(info);
            if !is_from_child && !is_keystroke {
                let _ = kill_process(child, signal);
            }
        };
        // SAFETY: the handler makes only async-signal-safe system calls, and neither allocates nor panics.
        unsafe { signal_hook_registry::register_sigaction(signal.as_raw(), handler) }
    }

    #[cfg(target_os = "linux")]
    fn is_from_terminal(info: &libc::siginfo_t) -> bool {
        info.si_code == libc::SI_KERNEL
    }

    /// Other systems do not identify signals from the terminal, so any signal to the foreground group is treated as one.
    #[cfg(not(target_os = "linux"))]
    fn is_from_terminal(_: &libc::siginfo_t) -> bool {
        use rustix::fs::{Mode, OFlags, open};
        let terminal = open(c"/dev/tty", OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
        terminal.and_then(rustix::termios::tcgetpgrp) == Ok(rustix::process::getpgrp())
    }

    pub(super) fn terminate_with_signal(signal: i32) {
        // A core dump would contain sentinel's keys and none of the child's state. A core dump handler may ignore
        // the size limit, so Linux also gets the dumpable flag cleared.
        let _ = setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
        #[cfg(target_os = "linux")]
        let _ = rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable);
        // SAFETY: the set is initialized before it is read, and the default action runs no code in this process.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, signal);
            libc::signal(signal, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
            libc::raise(signal);
        }
    }
}
