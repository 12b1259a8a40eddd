//! Finds every path to a file: the directories and symlinks that it is reached through, and its other mount locations.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use sentinel_util::mount_table::{MountEntry, read_mounts};

/// The kernel's limit on symlinks in one path lookup.
const MAX_SYMLINKS: usize = 40;

/// The result of resolving a path one component at a time.
#[derive(Clone)]
pub(super) struct PathResolution {
    /// The entries that the resolution traversed, in order.
    pub(super) visited_paths: Vec<VisitedPath>,
    /// The canonical path or, if `exists` is false, the path up to the first missing component.
    pub(super) resolved_path: PathBuf,
    pub(super) exists: bool,
}

/// A directory entry that a [`PathResolution`] traversed.
#[derive(Clone)]
pub(super) struct VisitedPath {
    pub(super) path: PathBuf,
    /// `None` unless the entry is a symlink.
    pub(super) symlink_target: Option<PathBuf>,
}

impl PathResolution {
    /// Resolves `path` against the working directory. A missing or inaccessible component is not an error.
    pub(super) fn resolve(path: &Path) -> io::Result<Self> {
        let mut resolution = Self { visited_paths: Vec::new(), resolved_path: PathBuf::new(), exists: true };
        resolution.resolve_components(&std::path::absolute(path)?)?;
        Ok(resolution)
    }

    fn resolve_components(&mut self, path: &Path) -> io::Result<()> {
        for component in path.components() {
            if !self.exists {
                break;
            }
            match component {
                Component::RootDir => self.resolved_path = "/".into(),
                Component::ParentDir => {
                    self.resolved_path.pop();
                }
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => self.resolve_entry(name)?,
            }
        }
        Ok(())
    }

    fn resolve_entry(&mut self, name: &OsStr) -> io::Result<()> {
        use io::ErrorKind::{NotADirectory, NotFound, PermissionDenied};

        self.resolved_path.push(name);
        match fs::symlink_metadata(&self.resolved_path) {
            Ok(metadata) if metadata.is_symlink() => self.follow_symlink()?,
            Ok(_) => self.visited_paths.push(VisitedPath { path: self.resolved_path.clone(), symlink_target: None }),
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | PermissionDenied) => self.exists = false,
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn follow_symlink(&mut self) -> io::Result<()> {
        let symlink_count = self.visited_paths.iter().filter(|visited| visited.symlink_target.is_some()).count();
        if symlink_count == MAX_SYMLINKS {
            return Err(rustix::io::Errno::LOOP.into());
        }
        let target = fs::read_link(&self.resolved_path)?;
        self.visited_paths.push(VisitedPath { path: self.resolved_path.clone(), symlink_target: Some(target.clone()) });
        self.resolved_path.pop();
        self.resolve_components(&target)
    }
}

/// The host's mount table, as it was before the sandbox changed any mount.
#[derive(Default)]
pub(super) struct HostMountTable {
    pub(super) mounts: Vec<MountEntry>,
}

impl HostMountTable {
    pub(super) fn read() -> io::Result<Self> {
        Ok(Self { mounts: read_mounts()? })
    }

    pub(super) fn list_mounts_under<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = &'a MountEntry> {
        self.mounts.iter().filter(move |mount| mount.mount_point.starts_with(directory))
    }

    /// Returns the canonical `path`, and every other location at which it or one of its descendants is mounted.
    pub(super) fn find_path_aliases(&self, path: &Path) -> Vec<PathBuf> {
        let mut aliases = vec![path.to_owned()];
        for mount in &self.mounts {
            // `subtree` is the part of `path` that is on this mount, and `source` is its path in the file system.
            let (subtree, source) = match path.strip_prefix(&mount.mount_point) {
                Ok(suffix) => (path, join_components(&mount.root, suffix)),
                Err(_) if mount.mount_point.starts_with(path) => (mount.mount_point.as_path(), mount.root.clone()),
                Err(_) => continue,
            };
            let sibling_mounts = self
                .mounts
                .iter()
                .filter(|sibling| sibling.device == mount.device && sibling.mount_point != mount.mount_point);
            aliases.extend(sibling_mounts.filter_map(|sibling| find_alias_on_mount(subtree, &source, sibling)));
        }
        aliases
    }
}

/// Returns the path at which `mount` exposes all or part of `subtree`, whose path in the file system is `source`.
fn find_alias_on_mount(subtree: &Path, source: &Path, mount: &MountEntry) -> Option<PathBuf> {
    let (original, alias) = match (source.strip_prefix(&mount.root), mount.root.strip_prefix(source)) {
        (Ok(suffix), _) => (subtree.to_owned(), join_components(&mount.mount_point, suffix)),
        (_, Ok(suffix)) => (join_components(subtree, suffix), mount.mount_point.clone()),
        _ => return None,
    };
    // A later mount may shadow either path, so check that both still refer to the same file.
    (get_file_id(&original)? == get_file_id(&alias)?).then_some(alias)
}

/// Returns whether `path` is one of `directories` or a descendant of one.
pub(super) fn is_under_any(path: &Path, directories: &[PathBuf]) -> bool {
    directories.iter().any(|directory| path.starts_with(directory))
}

/// Returns the distinct `paths`, with each directory before its descendants.
pub(super) fn sort_and_dedup_paths(paths: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
    paths.into_iter().collect::<BTreeSet<_>>().into_iter().collect()
}

/// Joins two paths. For an empty `suffix`, `Path::join` would add a trailing slash, which makes a file's lookup fail.
fn join_components(base: &Path, suffix: &Path) -> PathBuf {
    base.components().chain(suffix.components()).collect()
}

/// Returns the device and inode numbers of `path`.
fn get_file_id(path: &Path) -> Option<(u64, u64)> {
    fs::symlink_metadata(path).ok().map(|metadata| (metadata.dev(), metadata.ino()))
}
