//! Drops every privilege with which this process or its descendants could undo the sandbox.

use std::io;

use rustix::{
    io::Errno,
    process::{DumpableBehavior, geteuid, set_dumpable_behavior},
    thread::{CapabilitySet, CapabilitySets, remove_capability_from_bounding_set, set_capabilities, set_no_new_privs},
};

/// The capabilities that root needs to work with other users' files and processes. None of them bypasses a mount, and
/// none has any effect outside the user namespace.
const RETAINED_ROOT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETFCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SYS_CHROOT);

/// Drops capabilities, sets `no_new_privs` and installs the seccomp filter.
pub(super) fn drop_privileges() -> io::Result<()> {
    let retained = if geteuid().is_root() { RETAINED_ROOT_CAPABILITIES } else { CapabilitySet::empty() };
    // Iterating by bit index includes capabilities that are newer than this code. The first unknown one gives EINVAL.
    let capabilities = (0..u64::BITS).map(|bit_index| CapabilitySet::from_bits_retain(1 << bit_index));
    for capability in capabilities.filter(|&capability| !retained.contains(capability)) {
        match remove_capability_from_bounding_set(capability) {
            Err(Errno::INVAL) => break,
            result => result?,
        }
    }
    set_capabilities(
        None,
        CapabilitySets { effective: retained, permitted: retained, inheritable: CapabilitySet::empty() },
    )?;
    set_no_new_privs(true)?;
    // This denies the command access to the reaper's memory and descriptors, some of which refer to the host.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    super::seccomp::install_filter()
}
