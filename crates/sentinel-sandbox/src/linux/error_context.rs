//! Converts a failed system call into an error that names the setup step and the system setting that likely caused it.

use std::{fmt::Display, fs, io, path::Path};

use crate::{SandboxError, SandboxSetupStep};

const APPARMOR_HINT: &str = "AppArmor restricts user namespaces here. Install sentinel in /usr/local/bin, copy its \
    profile config/apparmor/sentinel to /etc/apparmor.d/, and run `sudo apparmor_parser -r /etc/apparmor.d/sentinel`. \
    Or disable the restriction system-wide with `sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`.";
const RESOURCE_LIMIT_HINT: &str =
    "Check that /proc is mounted, and that the limits on processes and open files are not exhausted.";
const MASKED_PROC_HINT: &str = "A container that masks parts of /proc forbids this. Run sentinel as a sidecar, or \
    start the container with `--security-opt systempaths=unconfined`.";
const REQUIREMENTS_HINT: &str = "The sandbox needs Linux 5.3 or later, with user namespaces and seccomp, outside any \
    chroot. In a container, run sentinel as a sidecar, or use seccomp and AppArmor profiles that allow unshare and \
    mount.";

/// Adds context to the errors of system calls.
pub(super) trait SandboxResultExt<T> {
    /// Converts the error into [`SandboxError::Unavailable`] for `step`, with a hint.
    fn with_step(self, step: SandboxSetupStep) -> Result<T, SandboxError>;
    /// Prefixes the error's message with `path`, and preserves its kind.
    fn with_path(self, path: &Path) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> SandboxResultExt<T> for Result<T, E> {
    fn with_step(self, step: SandboxSetupStep) -> Result<T, SandboxError> {
        self.map_err(Into::into).map_err(|error| SandboxError::Unavailable {
            step,
            reason: error.to_string(),
            hint: build_hint(step, error.kind(), read_sysctl),
        })
    }

    fn with_path(self, path: &Path) -> io::Result<T> {
        self.map_err(Into::into).map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
    }
}

pub(super) fn build_config_error(step: SandboxSetupStep, reason: impl Display, hint: &str) -> SandboxError {
    SandboxError::InvalidConfig { step, reason: reason.to_string(), hint: hint.into() }
}

fn read_sysctl(name: &str) -> Option<u64> {
    fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?.trim().parse().ok()
}

/// Returns instructions for fixing an error of `error_kind` in `step`, based on the settings from `read_sysctl`.
fn build_hint(step: SandboxSetupStep, error_kind: io::ErrorKind, read_sysctl: impl Fn(&str) -> Option<u64>) -> String {
    if step == SandboxSetupStep::Namespaces {
        for namespace in ["user", "mnt", "net", "pid", "ipc"] {
            let name = format!("user.max_{namespace}_namespaces");
            if read_sysctl(&name) == Some(0) {
                return format!("Unless this is already a sandbox, allow them with `sudo sysctl -w {name}=16384`.");
            }
        }
        if read_sysctl("kernel.unprivileged_userns_clone") == Some(0) {
            return "Allow them with `sudo sysctl -w kernel.unprivileged_userns_clone=1`.".into();
        }
    }

    // AppArmor permits creating the namespace but withholds its capabilities, so any later step may fail.
    let is_denied_by_apparmor = error_kind == io::ErrorKind::PermissionDenied
        && read_sysctl("kernel.apparmor_restrict_unprivileged_userns") == Some(1);
    let hint = match step {
        SandboxSetupStep::Start => RESOURCE_LIMIT_HINT,
        _ if is_denied_by_apparmor => APPARMOR_HINT,
        SandboxSetupStep::ProcMount => MASKED_PROC_HINT,
        _ => REQUIREMENTS_HINT,
    };
    hint.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hint_names_the_blocking_sysctl() {
        let apparmor = "kernel.apparmor_restrict_unprivileged_userns";
        for (step, name, value, expected) in [
            (SandboxSetupStep::Namespaces, "user.max_user_namespaces", 0, "user.max_user_namespaces=16384"),
            (SandboxSetupStep::Namespaces, "kernel.unprivileged_userns_clone", 0, "unprivileged_userns_clone=1"),
            (SandboxSetupStep::Namespaces, apparmor, 1, "apparmor_parser"),
            (SandboxSetupStep::Network, apparmor, 1, "apparmor_parser"),
            (SandboxSetupStep::Namespaces, apparmor, 0, "sidecar"),
            (SandboxSetupStep::ProcMount, apparmor, 0, "systempaths"),
        ] {
            let hint = build_hint(step, io::ErrorKind::PermissionDenied, |sysctl| (sysctl == name).then_some(value));
            assert!(hint.contains(expected), "{name}={value}: {hint}");
        }
    }
}
