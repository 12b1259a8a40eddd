//! The active policy, which is reloaded when its files change. An invalid edit leaves the previous policy active.
//!
//! A reload reads files and may decrypt a keystore with scrypt, so it runs on a thread of its own. It avoids tokio's
//! blocking pool, which an agent can fill with slow DNS lookups to delay an edit that revokes its access.

use std::{
    fs, iter,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use arc_swap::{ArcSwap, Guard};
use tokio::sync::{Mutex, oneshot};

use crate::{ConfigError, PolicyFile, ResolvedConfig};

/// How long the files must stay unchanged before an edit is applied. Many editors truncate a file and then write it,
/// and a partially written policy can be valid and far more permissive than the complete one.
const DEBOUNCE_DELAY: Duration = Duration::from_millis(40);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The metadata that changes when a file is written, replaced or removed: its inode, its length, and the seconds and
/// nanoseconds of its change time. It is `None` for a missing file.
pub type FileStamp = Option<(u64, u64, i64, i64)>;

/// Returns the current stamp of the file at `path`.
pub fn read_file_stamp(path: &Path) -> FileStamp {
    let metadata = fs::metadata(path).ok()?;
    Some((metadata.ino(), metadata.len(), metadata.ctime(), metadata.ctime_nsec()))
}

/// A policy that is reloaded when its file, or a secret or certificate file that it refers to, changes.
pub struct ReloadingPolicy {
    loader: Arc<PolicyLoader>,
    /// Locked for the duration of a reload, even if the caller that started the reload is cancelled.
    reload_state: Arc<Mutex<ReloadState>>,
}

/// The active policy and its source. The methods of this type block.
struct PolicyLoader {
    file: PolicyFile,
    current: ArcSwap<ResolvedConfig>,
    /// The stamps of the files when they were last read.
    loaded_stamps: ArcSwap<PolicyStamps>,
    protected_paths: OnceLock<SandboxProtectedPaths>,
}

struct ReloadState {
    /// The error of the last edit. That edit is retried, because it may refer to a file that does not exist yet.
    last_error: Option<String>,
    /// Whether the active policy came from a file. If not, environment variables may still refer to files.
    is_from_file: bool,
}

#[derive(PartialEq)]
struct PolicyStamps {
    policy_file: FileStamp,
    referenced_files: Vec<FileStamp>,
}

impl ReloadingPolicy {
    /// Loads the policy from `file`. This blocks, and fails if the policy or anything that it refers to is invalid.
    pub fn load(file: PolicyFile) -> Result<Self, ConfigError> {
        let policy_stamp = read_file_stamp(&file.path);
        let text = file.read_contents()?;
        let config = file.resolve_config(text.as_deref().unwrap_or_default())?;
        let loader = PolicyLoader {
            file,
            loaded_stamps: ArcSwap::from_pointee(PolicyStamps::read_referenced(policy_stamp, &config)),
            current: ArcSwap::from_pointee(config),
            protected_paths: OnceLock::new(),
        };
        let reload_state = ReloadState { last_error: None, is_from_file: text.is_some() };
        Ok(Self { loader: Arc::new(loader), reload_state: Arc::new(Mutex::new(reload_state)) })
    }

    /// Restricts later reloads to files that a sandboxed agent cannot have written: those in `directory`, and those
    /// that the policy uses now.
    pub fn restrict_to_protected_paths(&self, directory: &Path) {
        let config = self.current();
        let paths = iter::once(&self.loader.file.path).chain(iter_referenced_files(&config));
        self.loader.protected_paths.get_or_init(|| SandboxProtectedPaths {
            directory: directory.canonicalize().unwrap_or_else(|_| directory.to_owned()),
            files: paths.filter_map(|path| fs::File::open(path).ok()).collect(),
        });
    }

    /// Returns the active policy, which may lag an edit by the polling interval.
    pub fn current(&self) -> Guard<Arc<ResolvedConfig>> {
        self.loader.current.load()
    }

    /// Returns the policy with every edit that was saved to its file before this call. Payment decisions use it.
    ///
    /// Unless the file has changed, this costs one `stat`.
    pub async fn load_latest(&self) -> Arc<ResolvedConfig> {
        if read_file_stamp(&self.loader.file.path) != self.loader.loaded_stamps.load().policy_file {
            Box::pin(self.reload()).await;
        }
        self.loader.current.load_full()
    }

    /// Polls the files and applies their edits until the future is dropped.
    pub async fn watch_files(&self) {
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            self.reload().await;
        }
    }

    async fn reload(&self) {
        let mut state = self.reload_state.clone().lock_owned().await;
        if state.last_error.is_none() && self.loader.read_stamps() == **self.loader.loaded_stamps.load() {
            return;
        }
        let loader = self.loader.clone();
        let (sender, receiver) = oneshot::channel();
        std::thread::spawn(move || {
            loader.reload(&mut state);
            let _ = sender.send(());
        });
        receiver.await.expect("the reload thread does not panic");
    }
}

impl PolicyLoader {
    /// Applies the files if they have changed or the last edit was rejected.
    fn reload(&self, state: &mut ReloadState) {
        let stamps = self.read_stamps();
        let is_edited = stamps != **self.loaded_stamps.load();
        if is_edited {
            std::thread::sleep(DEBOUNCE_DELAY);
        } else if state.last_error.is_none() {
            return;
        }
        let text = self.file.read_contents();
        if self.read_stamps() != stamps {
            return;
        }

        let is_from_file = matches!(text, Ok(Some(_)));
        match text.and_then(|text| self.resolve_config(text, state)) {
            Ok(config) => {
                self.current.store(Arc::new(config));
                *state = ReloadState { last_error: None, is_from_file };
                tracing::info!(event = "policy_applied", "Applied the edit to {}.", self.file.path.display());
            }
            Err(error) => {
                let message = error.to_string();
                if is_edited || state.last_error.as_ref() != Some(&message) {
                    tracing::error!(event = "policy_refused", "The previous policy stays in force: {message}");
                }
                state.last_error = Some(message);
            }
        }
        self.loaded_stamps.store(Arc::new(PolicyStamps::read_referenced(stamps.policy_file, &self.current.load())));
    }

    /// Resolves `text`, which is `None` if the policy file does not exist.
    fn resolve_config(&self, text: Option<String>, state: &ReloadState) -> Result<ResolvedConfig, ConfigError> {
        // The defaults may allow more than the policy that was removed.
        if text.is_none() && state.is_from_file {
            return Err(ConfigError::MissingOrEmpty(self.file.path.clone()));
        }
        let config = self.file.resolve_config(&text.unwrap_or_default())?;
        if let Some(protected_paths) = self.protected_paths.get() {
            for path in iter::once(&self.file.path).chain(&config.root_certificate_files) {
                protected_paths.check_path(path)?;
            }
        }
        Ok(config)
    }

    fn read_stamps(&self) -> PolicyStamps {
        PolicyStamps::read_referenced(read_file_stamp(&self.file.path), &self.current.load())
    }
}

impl PolicyStamps {
    /// Combines the stamp of the policy file with the current stamps of the files that `config` refers to.
    fn read_referenced(policy_file: FileStamp, config: &ResolvedConfig) -> Self {
        Self {
            policy_file,
            referenced_files: iter_referenced_files(config).map(|path| read_file_stamp(path)).collect(),
        }
    }
}

fn iter_referenced_files(config: &ResolvedConfig) -> impl Iterator<Item = &PathBuf> {
    config.secret_files.iter().chain(&config.root_certificate_files)
}

/// What a sandboxed agent cannot modify: a directory, and the policy's files as they were when the agent started.
///
/// The sandbox protects an inode, not a path. After an editor has saved by renaming, the agent can write the new file.
struct SandboxProtectedPaths {
    directory: PathBuf,
    /// Kept open, so that no other file can reuse their inode numbers.
    files: Vec<fs::File>,
}

impl SandboxProtectedPaths {
    /// Fails unless `path` is one of the protected files or is inside the protected directory.
    fn check_path(&self, path: &Path) -> Result<(), ConfigError> {
        let get_identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        let identity = fs::metadata(path).map(get_identity).ok();
        let is_protected = self.files.iter().any(|file| file.metadata().map(get_identity).ok() == identity)
            || path.canonicalize().is_ok_and(|path| path.starts_with(&self.directory));
        if is_protected { Ok(()) } else { Err(ConfigError::UnprotectedFile(path.to_owned())) }
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, process::Command, sync::mpsc, thread};

    use super::*;

    /// A FIFO simulates a slow keystore: resolving the policy blocks until the test writes the secret.
    #[tokio::test(flavor = "current_thread")]
    async fn runtime_stays_responsive_while_a_reload_resolves_secrets() {
        let directory = tempfile::tempdir().unwrap();
        let policy_path = directory.path().join("policy.toml");
        let secret_path = directory.path().join("token");
        fs::write(&policy_path, "mode = 'enforce'").unwrap();
        assert!(Command::new("mkfifo").args(["-m", "600"]).arg(&secret_path).status().unwrap().success());
        let policy = ReloadingPolicy::load(PolicyFile::from_path(policy_path.clone())).unwrap();
        fs::write(&policy_path, format!("agents.coder.token_file = {secret_path:?}")).unwrap();

        let (ping_sender, ping_receiver) = tokio::sync::oneshot::channel();
        let (pong_sender, pong_receiver) = mpsc::channel();
        let secret_writer = thread::spawn(move || {
            // Opening a FIFO for writing returns once the reload has opened it for reading.
            let mut fifo = fs::File::options().write(true).open(secret_path).unwrap();
            ping_sender.send(()).unwrap();
            let is_runtime_responsive = pong_receiver.recv_timeout(Duration::from_secs(10)).is_ok();
            fifo.write_all(b"a-made-up-token-for-this-test").unwrap();
            is_runtime_responsive
        });
        tokio::spawn(async move {
            ping_receiver.await.unwrap();
            pong_sender.send(()).unwrap();
        });

        assert_eq!(policy.load_latest().await.policy.agents.len(), 1);
        assert!(secret_writer.join().unwrap(), "the reload blocked the runtime's only thread");
    }

    #[test]
    fn edit_applies_while_the_blocking_pool_is_full() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("sentinel.toml");
        fs::write(&path, "payments.max_daily = '1'").unwrap();
        let policy = ReloadingPolicy::load(PolicyFile::from_path(path.clone())).unwrap();
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().max_blocking_threads(1).build().unwrap();
        let (_release_sender, release_receiver) = std::sync::mpsc::channel::<()>();
        runtime.spawn_blocking(move || release_receiver.recv());

        fs::write(&path, "payments.max_daily = '22'").unwrap();
        let config =
            runtime.block_on(async { tokio::time::timeout(Duration::from_secs(30), policy.load_latest()).await });

        assert_eq!(config.unwrap().policy.payments.max_daily.to_string(), "22.00");
    }
}
