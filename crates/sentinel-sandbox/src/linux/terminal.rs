//! Shares the terminal between the caller's process group and the command's, as if they were one job.
//!
//! Only one process group can be in the foreground. An interactive command is moved there at once. A command in a
//! pipeline is moved there when it first uses the terminal, so that a pager in the same pipeline keeps working. The
//! terminal is never taken from another job. SIGTTOU must be blocked during every call in this module.

use std::{
    io::{self, IsTerminal},
    os::fd::OwnedFd,
};

use rustix::{
    fs::{FileType, Mode, OFlags, fstat, open},
    io::Errno,
    process::{Pid, getpgrp, test_kill_process_group},
    termios::{tcgetpgrp, tcsetpgrp},
};

/// The controlling terminal, and the foreground state of the command's process group.
pub(super) struct ControllingTerminal {
    device: OwnedFd,
    /// The process group in which the command started.
    initial_group: Pid,
    /// The process group in the sandbox to move to the foreground. A shell in the sandbox creates new groups.
    foreground_group: Pid,
    /// Whether the command should be in the foreground whenever the caller's job is.
    needs_foreground: bool,
    /// Whether the command has been moved to the foreground since the job was last continued.
    has_granted_foreground: bool,
}

impl ControllingTerminal {
    /// Opens the controlling terminal, if this process has one.
    pub(super) fn open_device() -> Option<OwnedFd> {
        open("/dev/tty", OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty()).ok()
    }

    /// Starts managing `device` for the command's process `group`, and grants it the foreground if it is interactive.
    pub(super) fn attach(device: OwnedFd, group: Pid) -> Self {
        let stdout_type = fstat(io::stdout()).map(|stat| FileType::from_raw_mode(stat.st_mode));
        let is_interactive = io::stdin().is_terminal() && !matches!(stdout_type, Ok(FileType::Fifo | FileType::Socket));
        let mut terminal = Self {
            device,
            initial_group: group,
            foreground_group: group,
            needs_foreground: is_interactive,
            has_granted_foreground: false,
        };
        terminal.grant_foreground();
        terminal
    }

    pub(super) fn needs_foreground(&self) -> bool {
        self.needs_foreground
    }

    /// Moves the command to the foreground if it needs the terminal and the caller's job has it. Returns whether it did.
    pub(super) fn grant_foreground(&mut self) -> bool {
        let set_foreground = |group| tcsetpgrp(&self.device, group).is_ok();
        let is_granted = self.needs_foreground
            && self.is_foreground_group(getpgrp())
            && (set_foreground(self.foreground_group) || set_foreground(self.initial_group));
        self.has_granted_foreground |= is_granted;
        is_granted
    }

    /// Handles the command's attempt to use the terminal. Returns whether it is now in the foreground.
    pub(super) fn request_foreground(&mut self) -> bool {
        self.needs_foreground = true;
        self.grant_foreground()
    }

    /// Returns the terminal to the caller's process group, one of whose processes tried to use it. Returns whether the
    /// command was in the foreground.
    pub(super) fn revoke_foreground(&mut self) -> bool {
        let is_revoked = self.is_foreground_group(self.foreground_group) && tcsetpgrp(&self.device, getpgrp()).is_ok();
        if is_revoked {
            self.needs_foreground = false;
        }
        is_revoked
    }

    /// Records the sandbox's foreground process group, before the job stops and the shell reclaims the terminal.
    pub(super) fn save_foreground_group(&mut self) {
        if self.has_granted_foreground
            && let Ok(group) = tcgetpgrp(&self.device)
            && group != getpgrp()
        {
            self.foreground_group = group;
        }
        self.has_granted_foreground = false;
    }

    /// Returns the terminal to the caller's process group if the foreground group no longer exists.
    pub(super) fn restore_foreground(&self) {
        if tcgetpgrp(&self.device).is_ok_and(|group| test_kill_process_group(group) == Err(Errno::SRCH)) {
            let _ = tcsetpgrp(&self.device, getpgrp());
        }
    }

    fn is_foreground_group(&self, group: Pid) -> bool {
        tcgetpgrp(&self.device) == Ok(group)
    }
}
