//! Plans and applies the sandbox's mounts.
//!
//! The command sees the host's files, except that it cannot modify, rename or replace a protected path, or read a
//! hidden one.

use std::{
    env,
    fmt::Display,
    fs::{self, Permissions},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{MetadataExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Access, access},
    mount::{MountFlags, MountPropagationFlags, mount_change},
    process::geteuid,
};

use super::{
    dns::SandboxDnsServer,
    error_context::{SandboxResultExt, build_config_error},
    kernel_filesystems, mounts,
    paths::{HostMountTable, PathResolution, is_under_any, sort_and_dedup_paths},
    sockets::HostSockets,
};
use crate::{STAGING_DIRECTORY, SandboxConfig, SandboxError, SandboxSetupStep};

/// The locations of the system trust store on common distributions.
const TRUST_STORE_PATHS: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/cert.pem",
    "/etc/ssl/ca-bundle.pem",
];

/// The mounts of a sandbox. Its path lists are sorted and contain no symlinks.
pub(super) struct MountLayout {
    mount_table: HostMountTable,
    sockets: HostSockets,
    hidden_paths: Vec<PathBuf>,
    read_only_paths: Vec<PathBuf>,
    /// The read-only paths that stay visible even under one of `hidden_paths`.
    public_paths: Vec<PathResolution>,
    /// Every directory and symlink that resolving a protected path traverses. None may be renamed or removed.
    pinned_paths: Vec<PathBuf>,
    working_directory: PathBuf,
    trust_store: Option<PathBuf>,
}

impl MountLayout {
    /// Resolves the paths in `config`.
    ///
    /// This must run before the namespaces are created, while file owners and permissions are still the host's.
    pub(super) fn from_config(config: &SandboxConfig) -> Result<Self, SandboxError> {
        let mount_table = HostMountTable::read().with_step(SandboxSetupStep::Start)?;
        let hidden = resolve_paths(&config.hidden_paths)?;
        let public = resolve_paths(&config.public_paths)?;
        let mut read_only = resolve_paths(&config.read_only_paths)?;
        // A binary that has been replaced since it started no longer has a path to protect.
        read_only.extend(resolve_paths(env::current_exe().ok().filter(|path| path.exists()).as_slice())?);
        read_only.extend(public.iter().cloned());

        let hidden_paths = expand_aliases(&hidden, &mount_table);
        let read_only_paths = expand_aliases(&read_only, &mount_table);
        let protected: Vec<_> = hidden.iter().chain(&read_only).collect();
        reject_creatable_paths(&protected, &[&hidden_paths[..], &read_only_paths].concat())?;
        let visited = protected.iter().flat_map(|resolution| &resolution.visited_paths);
        let pinned_paths = sort_and_dedup_paths(visited.map(|component| component.path.clone()));

        let working_directory =
            resolve_working_directory(config, &hidden_paths, &expand_aliases(&public, &mount_table))?;
        let mut required_paths = read_only;
        required_paths.push(working_directory.clone());
        let sockets = HostSockets::discover(config, &mount_table, required_paths).with_step(SandboxSetupStep::Start)?;

        Ok(Self {
            mount_table,
            sockets,
            hidden_paths,
            read_only_paths,
            public_paths: public,
            pinned_paths,
            working_directory: working_directory.resolved_path,
            trust_store: config.trust_store.clone().map(PathBuf::from),
        })
    }

    /// Returns whether `path` is hidden or read-only in the sandbox.
    pub(super) fn is_protected(&self, path: &Path) -> bool {
        is_under_any(path, &self.hidden_paths) || is_under_any(path, &self.read_only_paths)
    }

    /// Creates the mounts, and returns a terminal descriptor that must stay open while the command runs.
    pub(super) fn apply_mounts(&self, dns_server: &SandboxDnsServer) -> Result<Option<OwnedFd>, SandboxError> {
        // A later mount on the host could expose a protected path at a new location, so none may propagate in.
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
            .with_step(SandboxSetupStep::Mounts)?;
        kernel_filesystems::replace_proc().with_step(SandboxSetupStep::ProcMount)?;
        let reserved_terminal =
            kernel_filesystems::restrict_kernel_filesystems(&self.mount_table).with_step(SandboxSetupStep::Mounts)?;
        self.protect_paths(dns_server).with_step(SandboxSetupStep::Mounts)?;

        // The inherited working directory still refers to the directory beneath the new mounts.
        env::set_current_dir(&self.working_directory)
            .with_path(&self.working_directory)
            .map_err(build_working_directory_error)?;
        Ok(reserved_terminal)
    }

    fn protect_paths(&self, dns_server: &SandboxDnsServer) -> io::Result<()> {
        let staging_directory = Path::new(STAGING_DIRECTORY);
        fs::create_dir(staging_directory)?;
        replace_resolver_files(dns_server, staging_directory)?;
        if let Some(bundle) = &self.trust_store {
            let targets = sort_and_dedup_paths(TRUST_STORE_PATHS.iter().filter_map(|path| fs::canonicalize(path).ok()));
            overlay_files(&targets, &staging_directory.join("roots"), &fs::read(bundle)?)?;
        }

        self.sockets.hide()?;
        mounts::for_each_existing_path(&self.read_only_paths, |path| mounts::mount_read_only(path, &self.mount_table))?;
        self.hide_paths()?;
        self.pin_paths(staging_directory)?;

        mounts::mount_empty_tmpfs(staging_directory, 0o555)?;
        mounts::add_mount_flags(staging_directory, MountFlags::RDONLY)
    }

    fn hide_paths(&self) -> io::Result<()> {
        // The deepest paths are masked first, so that a hidden path under a public directory is already masked when
        // that directory is mounted again.
        mounts::mask_directories_except(&self.hidden_paths, &self.public_paths, || {
            mounts::for_each_existing_path(self.hidden_paths.iter().rev(), |path| mounts::mask_path(path, 0o111))
        })?;
        self.hidden_paths.iter().try_for_each(|path| mounts::add_mount_flags_if_visible(path, MountFlags::RDONLY))
    }

    /// Prevents the pinned paths from being renamed or removed.
    ///
    /// The kernel refuses both for a directory entry that is a mount point anywhere in the namespace. The mounts are
    /// made on a hidden copy of the tree, because in the visible tree each would be a file system boundary, across
    /// which `rename` and `link` fail.
    fn pin_paths(&self, staging_directory: &Path) -> io::Result<()> {
        let root_copy = staging_directory.join("root");
        let empty_directory = staging_directory.join("empty");
        fs::create_dir(&empty_directory)?;
        mounts::create_and_bind_mount(Path::new("/"), &root_copy)?;

        let relative_paths = self.pinned_paths.iter().rev().filter_map(|path| path.strip_prefix("/").ok());
        let targets: Vec<_> = relative_paths.map(|path| root_copy.join(path)).collect();
        mounts::for_each_existing_path(&targets, |target| {
            let source = if target.symlink_metadata()?.is_dir() { &empty_directory } else { Path::new("/dev/null") };
            mounts::bind_mount(source, target)
        })
    }
}

fn resolve_paths(paths: &[PathBuf]) -> Result<Vec<PathResolution>, SandboxError> {
    let mut resolutions = paths
        .iter()
        .map(|path| PathResolution::resolve(path).with_path(path))
        .collect::<io::Result<Vec<_>>>()
        .map_err(|error| build_config_error(SandboxSetupStep::Paths, error, "Correct the path."))?;
    // A pipe from process substitution, `<(…)`, resolves into /proc, which the sandbox replaces.
    resolutions.retain(|resolution| !resolution.resolved_path.starts_with("/proc"));
    Ok(resolutions)
}

/// Returns every location at which the existing paths among `resolutions` are mounted.
fn expand_aliases(resolutions: &[PathResolution], mount_table: &HostMountTable) -> Vec<PathBuf> {
    let existing = resolutions.iter().filter(|resolution| resolution.exists);
    sort_and_dedup_paths(existing.flat_map(|resolution| mount_table.find_path_aliases(&resolution.resolved_path)))
}

/// Fails if a path in `resolutions` is missing and the command could create it, since only an existing path can be
/// protected. A missing path under one of `protected_paths` cannot be created.
fn reject_creatable_paths(resolutions: &[&PathResolution], protected_paths: &[PathBuf]) -> Result<(), SandboxError> {
    for PathResolution { resolved_path, exists, .. } in resolutions {
        if !exists && !is_under_any(resolved_path, protected_paths) && can_create(resolved_path) {
            let reason =
                format!("{} is missing or inaccessible, and the command could create it", resolved_path.display());
            let hint = "Create it first, or remove it from the configuration.";
            return Err(build_config_error(SandboxSetupStep::Paths, reason, hint));
        }
    }
    Ok(())
}

/// Returns whether this user could create `path`. The owner of a directory can always make it writable.
fn can_create(path: &Path) -> bool {
    let is_owned = |directory: &Path| directory.metadata().is_ok_and(|metadata| metadata.uid() == geteuid().as_raw());
    path.parent().is_some_and(|directory| is_owned(directory) || access(directory, Access::WRITE_OK).is_ok())
}

/// Resolves the command's working directory, which must exist and must not be hidden.
fn resolve_working_directory(
    config: &SandboxConfig,
    hidden_paths: &[PathBuf],
    public_paths: &[PathBuf],
) -> Result<PathResolution, SandboxError> {
    // A probe has no command, and its result must not depend on the caller's working directory.
    let directory = if config.argv.is_empty() { Ok("/".into()) } else { env::current_dir() };
    let resolution =
        directory.and_then(|path| PathResolution::resolve(&path)).map_err(build_working_directory_error)?;

    let path = &resolution.resolved_path;
    if is_under_any(path, hidden_paths) && !is_under_any(path, public_paths) {
        return Err(build_working_directory_error(format!("{} is hidden from the command", path.display())));
    }
    if !resolution.exists {
        return Err(build_working_directory_error(format!("{} is inaccessible", path.display())));
    }
    Ok(resolution)
}

/// Overlays the resolver files in `/etc`. If one is missing, the resolvers' defaults already use `dns_server`.
fn replace_resolver_files(dns_server: &SandboxDnsServer, staging_directory: &Path) -> io::Result<()> {
    let etc = Path::new("/etc");
    let read_host_file = |name: &str| String::from_utf8_lossy_owned(fs::read(etc.join(name)).unwrap_or_default());
    for (name, text) in dns_server.render_config_files(read_host_file) {
        overlay_files(&[etc.join(name)], &staging_directory.join(name), text.as_bytes())?;
    }
    Ok(())
}

/// Writes `content` to `source`, and bind-mounts it over each of `targets` that exists.
fn overlay_files(targets: &[PathBuf], source: &Path, content: &[u8]) -> io::Result<()> {
    fs::write(source, content)?;
    // A command started as root may switch to another user, who must be able to read the file whatever the umask.
    fs::set_permissions(source, Permissions::from_mode(0o644))?;
    mounts::for_each_existing_path(targets, |target| mounts::bind_mount(source, target))
}

fn build_working_directory_error(reason: impl Display) -> SandboxError {
    build_config_error(SandboxSetupStep::WorkingDirectory, reason, "Start from another directory.")
}
