//! Receives signals, with their senders, through a signalfd. The process must be single-threaded.

use std::{
    fs::File,
    io::{self, Read},
    mem::offset_of,
    os::fd::{AsFd, BorrowedFd, FromRawFd},
};

use libc::signalfd_siginfo;
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, Signal},
};

const WATCHED_SIGNALS: [Signal; 12] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::USR1,
    Signal::USR2,
    Signal::CHILD,
    Signal::CONT,
    Signal::TSTP,
    Signal::TTIN,
    Signal::TTOU,
    Signal::WINCH,
];

/// A non-blocking signalfd for [`WATCHED_SIGNALS`]. After a fork, each process reads its own signals from its copy.
pub(super) struct SignalFd(File);

/// A signal and its origin.
pub(super) struct ReceivedSignal {
    pub(super) signal: Signal,
    pub(super) sender_pid: Option<Pid>,
    pub(super) is_from_terminal: bool,
}

impl SignalFd {
    /// Blocks the watched signals and opens the descriptor.
    ///
    /// Signal dispositions are unchanged, so a signal that `nohup` ignores stays ignored in the command.
    pub(super) fn open() -> io::Result<Self> {
        update_signal_mask(libc::SIG_BLOCK, &WATCHED_SIGNALS);
        // SAFETY: the set outlives the call, and a result other than -1 is a new descriptor that nothing else owns.
        unsafe {
            match libc::signalfd(-1, &build_signal_set(&WATCHED_SIGNALS), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                descriptor => Ok(Self(File::from_raw_fd(descriptor))),
            }
        }
    }

    /// Returns the pending signal with the lowest number, if any.
    pub(super) fn read_pending(&self) -> Option<ReceivedSignal> {
        let mut info = [0; size_of::<signalfd_siginfo>()];
        (&self.0).read_exact(&mut info).ok()?;
        let read_field = |offset: usize| i32::from_ne_bytes(std::array::from_fn(|index| info[offset + index]));
        Some(ReceivedSignal {
            signal: Signal::from_named_raw(read_field(offset_of!(signalfd_siginfo, ssi_signo)))?,
            sender_pid: Pid::from_raw(read_field(offset_of!(signalfd_siginfo, ssi_pid)).max(0)),
            is_from_terminal: read_field(offset_of!(signalfd_siginfo, ssi_code)) == libc::SI_KERNEL,
        })
    }
}

impl AsFd for SignalFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Unblocks the signals that [`SignalFd::open`] blocked. This function is async-signal-safe.
pub(super) fn unblock_watched_signals() {
    update_signal_mask(libc::SIG_UNBLOCK, &WATCHED_SIGNALS);
}

/// Briefly unblocks `signal`, so that its default action runs if it is pending.
pub(super) fn deliver_pending_signal(signal: Signal) {
    update_signal_mask(libc::SIG_UNBLOCK, &[signal]);
    update_signal_mask(libc::SIG_BLOCK, &[signal]);
}

/// Waits until at least one of `descriptors` is readable or closed, and returns the readiness of each.
pub(super) fn poll_readable<const N: usize>(descriptors: [BorrowedFd; N]) -> io::Result<[bool; N]> {
    let mut polled = descriptors.map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
    Ok(polled.map(|descriptor| !descriptor.revents().is_empty()))
}

fn update_signal_mask(operation: i32, signals: &[Signal]) {
    // SAFETY: the set outlives the call, and the old mask may be null.
    unsafe { libc::sigprocmask(operation, &build_signal_set(signals), std::ptr::null_mut()) };
}

fn build_signal_set(signals: &[Signal]) -> libc::sigset_t {
    // SAFETY: on Linux a set is an array of integers, in which all zeroes means empty.
    let mut set = unsafe { std::mem::zeroed() };
    for signal in signals {
        // SAFETY: the set is initialized.
        unsafe { libc::sigaddset(&mut set, signal.as_raw()) };
    }
    set
}
