//! A pseudo-terminal, for commands that behave differently when run interactively.

use std::{ffi::OsStr, fs::File, os::unix::ffi::OsStrExt};

use rustix::{
    fs::{Mode, OFlags},
    pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt},
};

/// Both ends of a pseudo-terminal.
pub(crate) struct TestPseudoTerminal {
    /// The test's end. Writes become the program's input, and reads return its output.
    pub master: File,
    slave: File,
}

impl TestPseudoTerminal {
    pub(crate) fn open() -> Self {
        let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        rustix::io::fcntl_setfd(&master, rustix::io::FdFlags::CLOEXEC).unwrap();
        grantpt(&master).unwrap();
        unlockpt(&master).unwrap();
        let name = ptsname(&master, Vec::new()).unwrap();
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let slave = rustix::fs::open(OsStr::from_bytes(name.as_bytes()), flags, Mode::empty()).unwrap();
        Self { master: master.into(), slave: slave.into() }
    }

    /// Returns a handle to the program's end, for use as its stdin or stdout.
    pub(crate) fn slave(&self) -> File {
        self.slave.try_clone().unwrap()
    }
}
