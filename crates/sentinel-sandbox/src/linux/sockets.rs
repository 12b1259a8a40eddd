//! Hides the host's Unix sockets. They are reachable across network namespaces, and many can start a host process.
//!
//! Each socket that is bound at startup is masked. The socket directories of session and container services are
//! replaced with empty, writable ones, which also hides sockets bound later and lets the command run its own tmux or X.

use std::{
    env,
    ffi::OsStr,
    fs::{self, DirBuilder},
    io,
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use rustix::process::geteuid;

use super::{
    error_context::SandboxResultExt,
    mounts,
    paths::{HostMountTable, PathResolution, is_under_any, sort_and_dedup_paths},
};
use crate::SandboxConfig;

/// The caller's environment variables that determine socket locations.
pub(super) const SOCKET_PATH_ENV_VARS: [&str; 4] = ["HOME", "XDG_RUNTIME_DIR", "TMUX_TMPDIR", "SCREENDIR"];

const SOCKET_DIRECTORIES: [&str; 21] = [
    "/run/user",
    "/run/dbus",
    "/run/systemd",
    "/run/screen",
    "/run/tmux",
    "/run/docker",
    "/run/containerd",
    "/run/podman",
    "/run/crio",
    "/run/k3s",
    "/run/buildkit",
    "/run/libvirt",
    "/run/WSL",
    "/run/nscd",
    "/run/avahi-daemon",
    "/var/run/nscd",
    "/nix/var/nix/daemon-socket",
    "/tmp/.X11-unix",
    "/tmp/.ICE-unix",
    "/tmp/screens",
    "/tmp/uscreens",
];
const HOME_SOCKET_DIRECTORIES: [&str; 3] = [".screen", ".docker/run", ".docker/desktop"];
/// These sockets only look up users and groups. Without them, an LDAP or systemd user has no name and ssh fails.
const USER_DATABASE_SOCKETS: [&str; 2] = ["/run/systemd/userdb", "/var/lib/sss/pipes/nss"];

/// The host's sockets and socket directories that the sandbox hides.
pub(super) struct HostSockets {
    socket_paths: Vec<PathBuf>,
    /// The directories to replace, each with its permission bits.
    directories: Vec<(PathBuf, u32)>,
    /// The paths that stay accessible even under a replaced directory.
    preserved_paths: Vec<PathResolution>,
}

impl HostSockets {
    /// Finds the sockets to hide. `required_paths` stay accessible even under a replaced directory.
    ///
    /// This must run in the host's network namespace.
    pub(super) fn discover(
        config: &SandboxConfig,
        mount_table: &HostMountTable,
        required_paths: Vec<PathResolution>,
    ) -> io::Result<Self> {
        let get_variable = |name: &str| config.env.iter().rfind(|(key, _)| key == name).map(|(_, value)| value);
        let resolve_existing = |path: PathBuf| PathResolution::resolve(&path).ok().filter(|resolved| resolved.exists);

        let ssh_agent_socket = get_variable("SSH_AUTH_SOCK").map(PathBuf::from);
        let allowed_sockets = USER_DATABASE_SOCKETS.map(PathBuf::from).into_iter().chain(ssh_agent_socket);
        let mut preserved_paths: Vec<_> = allowed_sockets.filter_map(resolve_existing).collect();
        let allowed_paths: Vec<_> = preserved_paths.iter().map(|resolved| resolved.resolved_path.clone()).collect();
        let bound_sockets = sort_and_dedup_paths(list_bound_socket_paths(mount_table)?)
            .into_iter()
            .filter_map(|path| path.canonicalize().ok())
            .filter(|path| is_socket(path) && !is_under_any(path, &allowed_paths))
            .flat_map(|path| mount_table.find_path_aliases(&path));

        // The aliases of a directory include files in it that are bind-mounted elsewhere.
        let (directories, mounted_files): (Vec<_>, Vec<_>) =
            find_directories_to_replace(mount_table, &required_paths).into_iter().partition(|path| path.is_dir());
        let mounted_sockets = mounted_files.into_iter().filter(|path| is_socket(path));
        let with_mode = |path: PathBuf| Some((path.clone(), path.metadata().ok()?.mode() & 0o7777));

        // Version managers such as fnm add a subdirectory of the runtime directory to PATH.
        preserved_paths
            .extend(get_variable("PATH").into_iter().flat_map(env::split_paths).filter_map(resolve_existing));
        preserved_paths.extend(required_paths);
        Ok(Self {
            socket_paths: sort_and_dedup_paths(bound_sockets.chain(mounted_sockets)),
            directories: directories.into_iter().filter_map(with_mode).collect(),
            preserved_paths,
        })
    }

    /// Masks the sockets and replaces the directories.
    pub(super) fn hide(&self) -> io::Result<()> {
        mounts::for_each_existing_path(&self.socket_paths, mounts::mask_file)?;
        let directories: Vec<_> = self.directories.iter().map(|(path, _)| path.clone()).collect();
        mounts::mask_directories_except(&directories, &self.preserved_paths, || {
            for (path, mode) in &self.directories {
                // The parent may already have been replaced, as /run/user is before the runtime directory in it.
                fs::create_dir_all(path).with_path(path)?;
                mounts::mount_empty_tmpfs(path, *mode)?;
            }
            Ok(())
        })
    }
}

/// Returns the existing socket directories and their aliases.
fn find_directories_to_replace(mount_table: &HostMountTable, required_paths: &[PathResolution]) -> Vec<PathBuf> {
    // An environment variable may name a general-purpose directory, such as /tmp, which must not be replaced.
    let home = env::var_os("HOME").and_then(|home| fs::canonicalize(home).ok());
    let is_general_purpose = |directory: &Path| {
        directory == Path::new("/tmp")
            || home.as_ref().is_some_and(|home| home.starts_with(directory))
            || required_paths.iter().any(|required| required.resolved_path == directory)
    };
    let directories = list_socket_directories()
        .into_iter()
        .filter_map(|path| path.canonicalize().ok())
        .filter(|path| path.is_dir() && !is_general_purpose(path));
    sort_and_dedup_paths(directories.flat_map(|directory| mount_table.find_path_aliases(&directory)))
}

fn list_socket_directories() -> Vec<PathBuf> {
    let get_path_variable = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let tmux_name = format!("tmux-{}", geteuid().as_raw());
    let tmux_directory = get_path_variable("TMUX_TMPDIR").unwrap_or("/tmp".into()).join(&tmux_name);
    // The directory is created now, with the mode that tmux uses, so that a server started later is hidden too.
    let _ = DirBuilder::new().mode(0o700).create(&tmux_directory);

    let mut directories = Vec::from(SOCKET_DIRECTORIES.map(PathBuf::from));
    directories.extend([tmux_directory, Path::new("/tmp").join(tmux_name)]);
    if let Some(home) = get_path_variable("HOME") {
        directories.extend(HOME_SOCKET_DIRECTORIES.map(|directory| home.join(directory)));
    }
    directories.extend(["XDG_RUNTIME_DIR", "SCREENDIR"].into_iter().filter_map(get_path_variable));
    directories
}

/// Returns the paths that may be bound sockets. The caller checks each one's file type.
fn list_bound_socket_paths(mount_table: &HostMountTable) -> io::Result<Vec<PathBuf>> {
    let socket_table = fs::read("/proc/self/net/unix")?;
    let mut paths = sort_and_dedup_paths(socket_table.split(|&byte| byte == b'\n').filter_map(parse_socket_path));

    // ssh binds its control socket to a name with a temporary extension, and then renames it.
    let missing_paths = paths.iter().filter(|path| !path.exists());
    let renamed_paths: Vec<_> = missing_paths.filter_map(|path| Some(path.with_file_name(path.file_stem()?))).collect();
    paths.extend(renamed_paths);

    // The table omits sockets from other network namespaces, such as a container engine's socket that is bind-mounted
    // into a container.
    let bind_mounts = mount_table.mounts.iter().filter(|mount| mount.root != Path::new("/"));
    paths.extend(bind_mounts.map(|mount| mount.mount_point.clone()));
    for entry in fs::read_dir("/run").into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|file_type| !file_type.is_dir()) {
            paths.push(entry.path());
        }
    }
    Ok(paths)
}

/// Returns the path in a line of `/proc/net/unix`, or `None` for an unnamed or abstract socket.
fn parse_socket_path(line: &[u8]) -> Option<PathBuf> {
    // The path is the last column, and no earlier column contains a slash. An abstract name starts with `@`.
    let (columns, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
    columns.ends_with(b" ").then(|| PathBuf::from(OsStr::from_bytes(path)))
}

fn is_socket(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.file_type().is_socket())
}
