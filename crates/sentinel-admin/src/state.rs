//! The admin server's shared state. Handlers access the ledger, policy and project through it without delaying payments.

use std::{
    sync::{Arc, Mutex},
    thread,
};

use sentinel_config::{
    PolicyFile, ResolvedConfig,
    home::HomeDirectory,
    watch::{FileStamp, read_file_stamp},
};
use sentinel_core::policy::Policy;
use sentinel_ledger::{Durability, LedgerError, LedgerLocation, LedgerStore, LedgerTransaction, SqlResult};
use sentinel_project::Project;
use sentinel_proxy::server::ProxyServer;
use sentinel_util::sync::lock;
use tokio::sync::{Semaphore, oneshot};

use crate::{AdminHostName, error::AdminApiError, session::LoginTokenStore};

/// The limit on concurrent reads. Further reads wait, so that the dashboard cannot take all CPU time from the proxy.
const MAX_CONCURRENT_READS: usize = 3;

/// The state that all admin requests share.
pub struct AdminState {
    pub(super) home: HomeDirectory,
    pub(super) policy_file: PolicyFile,
    pub(super) project: Option<Project>,
    /// The proxy that this server administers, or `None` under `sentinel ui`.
    pub(super) proxy: Option<Arc<ProxyServer>>,
    pub(super) host_names: Vec<AdminHostName>,
    pub(super) login_tokens: LoginTokenStore,
    /// Whether the ledger holds generated demo data.
    pub is_demo: bool,
    cached_policy: Mutex<Option<CachedPolicyFile>>,
    /// The pool of open ledger connections that no request is using.
    idle_stores: Mutex<Vec<(StoreCacheKey, LedgerStore)>>,
    read_semaphore: Arc<Semaphore>,
    /// Writes have their own semaphore, so that a pause never waits behind an export.
    write_semaphore: Arc<Semaphore>,
}

/// The policy file's metadata and the proxy's ledger location when a store was opened. A store is reused only while
/// both are unchanged, because a policy edit may select another ledger.
type StoreCacheKey = (FileStamp, Option<Arc<LedgerLocation>>);

/// The most recent valid policy, and the error if the file has become invalid since.
#[derive(Clone)]
pub(super) struct CachedPolicyFile {
    /// The metadata of the policy file when it was last loaded. A different value triggers a reload.
    file_stamp: FileStamp,
    config: Arc<ResolvedConfig>,
    pub(super) load_error: Option<String>,
}

impl AdminState {
    /// Creates the state. Requests are accepted for loopback names, IP addresses and `host_names`.
    pub fn new(
        home: HomeDirectory,
        policy_file: PolicyFile,
        project: Option<Project>,
        proxy: Option<Arc<ProxyServer>>,
        host_names: Vec<AdminHostName>,
    ) -> Self {
        Self {
            home,
            policy_file,
            project,
            proxy,
            host_names,
            login_tokens: LoginTokenStore::default(),
            is_demo: false,
            cached_policy: Mutex::default(),
            idle_stores: Mutex::default(),
            read_semaphore: Arc::new(Semaphore::new(MAX_CONCURRENT_READS)),
            write_semaphore: Arc::new(Semaphore::new(1)),
        }
    }

    /// Opens the ledger at `proxy_location` or, without a proxy, the one that the policy selects.
    fn open_store(&self, proxy_location: Option<&LedgerLocation>) -> Result<LedgerStore, AdminApiError> {
        let location = match proxy_location {
            Some(location) => location.clone(),
            None => LedgerLocation::from_policy(&self.home, &self.policy_file)?,
        };
        Ok(LedgerStore::open(&location)?)
    }

    /// Runs `query` in a read transaction.
    pub(super) async fn read_ledger<T: Send + 'static>(
        self: &Arc<Self>,
        query: impl FnOnce(&LedgerTransaction, &Policy) -> SqlResult<T> + Send + 'static,
    ) -> Result<T, AdminApiError> {
        self.run_blocking_read(|admin, policy| {
            admin.with_store(|store| store.read(|transaction| query(transaction, policy)))
        })
        .await
    }

    /// Runs `update` in a durable write transaction.
    pub(super) async fn write_ledger<T: Send + 'static>(
        self: &Arc<Self>,
        update: impl FnOnce(&LedgerTransaction, &Policy) -> SqlResult<T> + Send + 'static,
    ) -> Result<T, AdminApiError> {
        self.run_blocking_write(|admin, policy| {
            admin.with_store(|store| store.write(Durability::Synced, |transaction| update(transaction, policy)))
        })
        .await
    }

    /// Runs the blocking, read-only `task`. At most [`MAX_CONCURRENT_READS`] run at a time.
    pub(super) async fn run_blocking_read<T: Send + 'static>(
        self: &Arc<Self>,
        task: impl FnOnce(&Self, &Policy) -> Result<T, AdminApiError> + Send + 'static,
    ) -> Result<T, AdminApiError> {
        self.run_blocking(&self.read_semaphore, task).await
    }

    /// Runs the blocking `task`. Only one runs at a time.
    pub(super) async fn run_blocking_write<T: Send + 'static>(
        self: &Arc<Self>,
        task: impl FnOnce(&Self, &Policy) -> Result<T, AdminApiError> + Send + 'static,
    ) -> Result<T, AdminApiError> {
        self.run_blocking(&self.write_semaphore, task).await
    }

    async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        semaphore: &Arc<Semaphore>,
        task: impl FnOnce(&Self, &Policy) -> Result<T, AdminApiError> + Send + 'static,
    ) -> Result<T, AdminApiError> {
        let admin = self.clone();
        let permit = semaphore.clone().acquire_owned().await;
        let proxy_config = match &self.proxy {
            Some(proxy) => Some(proxy.admission.policy.load_latest().await),
            None => None,
        };

        // On one of the runtime's blocking threads, each round trip to PostgreSQL would need yet another thread.
        let (sender, receiver) = oneshot::channel();
        thread::Builder::new()
            .spawn(move || {
                // The permit is held until the task ends, even if the client disconnects first.
                let _permit = permit;
                let config = proxy_config.unwrap_or_else(|| admin.cached_policy().config);
                let _ = sender.send(task(&admin, &config.policy));
            })
            .map_err(AdminApiError::internal)?;
        receiver.await.map_err(AdminApiError::internal)?
    }

    /// Runs `operation` on a pooled ledger connection, blocking the thread. A connection that fails is discarded.
    pub(super) fn with_store<T>(
        &self,
        operation: impl FnOnce(&mut LedgerStore) -> Result<T, LedgerError>,
    ) -> Result<T, AdminApiError> {
        let proxy_location = self.proxy.as_ref().map(|proxy| proxy.admission.ledger.location());
        let cache_key = (read_file_stamp(&self.policy_file.path), proxy_location.clone());
        let idle_store = lock(&self.idle_stores).pop();
        let mut store = match idle_store {
            Some((key, store)) if key == cache_key => store,
            _ => self.open_store(proxy_location.as_deref())?,
        };
        let value = operation(&mut store)?;
        lock(&self.idle_stores).push((cache_key, store));
        Ok(value)
    }

    /// Returns the policy, reloading it on this thread if the file has changed.
    ///
    /// Secrets are not resolved, so this works without the proxy's environment variables.
    pub(super) fn cached_policy(&self) -> CachedPolicyFile {
        let mut cache = lock(&self.cached_policy);
        let file_stamp = read_file_stamp(&self.policy_file.path);
        if let Some(cached) = cache.as_ref().filter(|cached| cached.file_stamp == file_stamp) {
            return cached.clone();
        }
        let reloaded = match self.policy_file.load_policy() {
            Ok(policy) => {
                let config = Arc::new(ResolvedConfig { policy, ..ResolvedConfig::default() });
                CachedPolicyFile { file_stamp, config, load_error: None }
            }
            Err(error) => {
                let config = cache.take().map(|previous| previous.config).unwrap_or_default();
                CachedPolicyFile { file_stamp, config, load_error: Some(error.to_string()) }
            }
        };
        cache.insert(reloaded).clone()
    }
}
