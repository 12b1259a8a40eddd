//! The directories in which an agent runs, and path resolution relative to them.

use std::{
    collections::HashMap,
    env, fs,
    path::{Component, Path, PathBuf},
};

/// The number of symbolic links that Linux follows in one path.
const MAX_SYMLINK_HOPS: usize = 40;
/// Linux's `PATH_MAX`.
pub(crate) const MAX_PATH_BYTES: usize = 4096;
/// Links that are not followed: they would resolve to the file descriptors of this process, not those of the analyzed
/// command.
const PER_PROCESS_PATHS: [&str; 5] = ["/proc/self/fd", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr"];

/// The hook settings and the evidence log. If one of these is a symbolic link, its target is protected too.
const PROTECTED_PATHS: [&str; 4] =
    [".claude/settings.json", ".claude/settings.local.json", "~/.claude/settings.json", ".sentinel/log.jsonl"];

/// The directories against which the paths in a `GuardIntent` are resolved. None contains a symbolic link.
#[derive(Clone, Debug)]
pub struct ExecutionContext {
    pub(super) project_root: PathBuf,
    pub(super) working_directory: PathBuf,
    pub(super) user_home: PathBuf,
    /// Sentinel's home directory and policy file, in that order.
    pub(super) sentinel_paths: Vec<PathBuf>,
    pub(super) temp_directories: Vec<PathBuf>,
    /// The target of each symbolic link that the earlier parts of a command would create.
    pub(super) planned_symlinks: HashMap<PathBuf, PathBuf>,
}

impl ExecutionContext {
    /// Creates a context in which relative paths start at `working_directory`. `sentinel_paths` holds sentinel's home
    /// directory and its policy file.
    pub fn new(project_root: &Path, working_directory: &Path, sentinel_paths: &[&Path]) -> Self {
        Self {
            project_root: resolve_real_path(project_root),
            working_directory: resolve_real_path(working_directory),
            user_home: resolve_real_path(&env::home_dir().unwrap_or_else(|| "/nonexistent".into())),
            sentinel_paths: sentinel_paths.iter().map(|path| resolve_real_path(path)).collect(),
            temp_directories: [&env::temp_dir(), Path::new("/tmp"), Path::new("/var/tmp")]
                .map(resolve_real_path)
                .into(),
            planned_symlinks: HashMap::new(),
        }
    }

    /// Expands a leading `~` or `~name` in `path`. Another user's home is assumed to be a sibling of the current
    /// user's.
    pub fn expand_tilde(&self, path: &Path) -> PathBuf {
        let mut components = path.components();
        let home = match components.next().and_then(|first| first.as_os_str().to_str()?.strip_prefix('~')) {
            Some("") => self.user_home.clone(),
            Some("+") => ".".into(),
            Some("root") => "/root".into(),
            Some(user) if user.chars().all(|character| character.is_alphanumeric() || character == '-') => {
                self.user_home.with_file_name(user)
            }
            _ => return path.to_owned(),
        };
        home.join(components.as_path())
    }

    /// Resolves the symbolic links in the absolute `path`, which need not exist. Returns `None` for a link cycle.
    pub(super) fn resolve_path(&self, path: &Path) -> Option<PathBuf> {
        resolve_symlinks(path, &self.planned_symlinks)
    }

    /// Returns the entry of [`PROTECTED_PATHS`] that is a symbolic link to `resolved_path`, if any.
    pub(super) fn find_protected_symlink_to(&self, resolved_path: &Path) -> Option<PathBuf> {
        let protected_paths =
            PROTECTED_PATHS.iter().map(|name| self.project_root.join(self.expand_tilde(Path::new(name))));
        protected_paths
            .filter(|path| path != resolved_path)
            .find(|path| self.resolve_path(path).is_some_and(|target| target == resolved_path))
    }

    /// Returns whether `resolved_path` is inside a temporary directory. A `requested_path` that leaves the project
    /// through `..` or a link never counts as temporary, even if the project is in a temporary directory.
    pub(super) fn is_temporary(&self, requested_path: &Path, resolved_path: &Path) -> bool {
        if requested_path.starts_with(&self.project_root) {
            return false;
        }
        self.temp_directories.iter().any(|temp_directory| {
            let is_under = |root: &Path| root.starts_with(temp_directory) && resolved_path.starts_with(root);
            resolved_path.starts_with(temp_directory)
                && resolved_path != temp_directory
                && !is_under(&self.user_home)
                && !is_under(&self.project_root)
        })
    }
}

/// Makes `path` absolute and resolves its symbolic links. Returns the absolute path as it is if they form a cycle.
pub(crate) fn resolve_real_path(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    resolve_symlinks(&path, &HashMap::new()).unwrap_or(path)
}

/// Removes the `.` and `..` components of `path` without accessing the file system.
pub(crate) fn normalize_path(path: &Path) -> PathBuf {
    let mut normalized = PathBuf::new();
    for component in path.components() {
        apply_component(&mut normalized, component);
    }
    normalized
}

fn apply_component(path: &mut PathBuf, component: Component) {
    match component {
        Component::ParentDir => {
            path.pop();
        }
        Component::CurDir => {}
        component => path.push(component),
    }
}

/// Follows the links in `path`. An entry of `planned_symlinks` overrides the file system. Returns `None` after
/// [`MAX_SYMLINK_HOPS`] links.
fn resolve_symlinks(path: &Path, planned_symlinks: &HashMap<PathBuf, PathBuf>) -> Option<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..=MAX_SYMLINK_HOPS {
        let mut resolved = PathBuf::new();
        let mut components = path.components();
        let target = loop {
            let Some(component) = components.next() else { return Some(resolved) };
            apply_component(&mut resolved, component);
            if resolved == Path::new("/proc/self")
                || PER_PROCESS_PATHS.iter().any(|prefix| resolved.starts_with(prefix))
            {
                continue;
            }
            if let Some(target) = planned_symlinks.get(&resolved).cloned().or_else(|| fs::read_link(&resolved).ok()) {
                break target;
            }
        };
        resolved.pop();
        path = resolved.join(target).join(components.as_path());
    }
    None
}
