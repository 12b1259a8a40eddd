//! The location of a ledger, and a connection to it in either database.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use sentinel_config::{ConfigError, PolicyFile, home, home::HomeDirectory};
use sentinel_core::policy::LedgerUrl;

use crate::{
    Durability, LedgerError, LedgerState, LedgerTransaction, SqlResult,
    backend::{
        Backend, TransactionMode,
        postgres::PostgresBackend,
        sqlite::{self, SqliteBackend},
    },
    error::{LedgerErrorKind, MISSING_LEDGER_HINT},
    file_system::check_local_file_system,
};

/// The suffix of a file that names the server which a home directory has used, so that no empty ledger replaces it.
const SERVER_MARKER_SUFFIX: &str = ".server";

/// Where a ledger is stored.
#[derive(Clone, Debug, PartialEq)]
pub struct LedgerLocation {
    /// The home directory's SQLite file, which is not used if there is a `server_url`.
    pub file: PathBuf,
    /// The PostgreSQL database, if the policy names one.
    pub server_url: Option<LedgerUrl>,
}

impl LedgerLocation {
    /// Returns the location of `server_url`, or else of the file in `home`.
    pub fn new(home: &HomeDirectory, server_url: Option<LedgerUrl>) -> Self {
        Self { file: home.ledger_path(), server_url }
    }

    /// Returns the location that `policy` names.
    ///
    /// An invalid policy must not prevent a `pause` of the file in `home`, so its error is ignored unless it may name a
    /// server. In that case, a pause written to the file would be reported as successful but seen by no proxy.
    pub fn from_policy(home: &HomeDirectory, policy: &PolicyFile) -> Result<Self, ConfigError> {
        match policy.load_ledger_url() {
            Ok(server_url) => Ok(Self::new(home, server_url)),
            Err(_) if home.ledger_path().exists() && !policy.has_ledger_setting() => Ok(Self::new(home, None)),
            Err(error) => Err(error),
        }
    }

    /// Returns the location of the SQLite file at `path`.
    pub fn file(path: &Path) -> Self {
        Self { file: path.to_owned(), server_url: None }
    }

    /// Returns whether anything can have been recorded at this location.
    pub fn may_exist(&self) -> bool {
        self.server_url.is_some() || self.file.exists()
    }

    pub(crate) fn directory(&self) -> &Path {
        self.file.parent().unwrap_or(Path::new("."))
    }

    pub(crate) fn build_error(&self, kind: LedgerErrorKind) -> LedgerError {
        LedgerError { location: self.to_string(), is_file: self.server_url.is_none(), kind }
    }

    pub(crate) fn build_unavailable_error(&self, cause: impl ToString) -> LedgerError {
        self.build_error(LedgerErrorKind::unavailable(cause))
    }

    fn server_marker_path(&self) -> PathBuf {
        sqlite::append_path_suffix(&self.file, SERVER_MARKER_SUFFIX)
    }
}

impl fmt::Display for LedgerLocation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.server_url {
            Some(url) => url.fmt(formatter),
            None => self.file.display().fmt(formatter),
        }
    }
}

/// A blocking connection to a ledger.
pub struct LedgerStore {
    location: LedgerLocation,
    backend: Box<dyn Backend>,
}

impl LedgerStore {
    /// Opens the ledger at `location`, and creates it if the home directory has never used one there.
    pub fn open(location: &LedgerLocation) -> Result<Self, LedgerError> {
        let previous_server = fs::read_to_string(location.server_marker_path()).ok();
        match location.server_url {
            Some(_) => Self::open_server(location, previous_server),
            None => Self::open_file(location, previous_server),
        }
    }

    /// Opens the ledger at `location`. Fails if it does not exist.
    pub fn open_existing(location: &LedgerLocation) -> Result<Self, LedgerError> {
        Self::connect(location, false)
    }

    fn open_file(location: &LedgerLocation, previous_server: Option<String>) -> Result<Self, LedgerError> {
        check_local_file_system(&location.file).map_err(|kind| location.build_error(kind))?;
        if let Some(server) = previous_server
            && !location.file.exists()
        {
            return Err(location.build_unavailable_error(format!(
                "this home's ledger is {server}, and [ledger] does not name it here; {MISSING_LEDGER_HINT}"
            )));
        }
        Self::connect(location, true)
    }

    fn open_server(location: &LedgerLocation, previous_server: Option<String>) -> Result<Self, LedgerError> {
        if location.file.exists() {
            crate::copy::archive_file_if_empty(location)?;
        }
        let server = location.to_string();
        let is_first_use = previous_server.as_ref() != Some(&server);
        let store = Self::connect(location, is_first_use)?;
        if is_first_use {
            home::replace_atomically(&location.server_marker_path(), server.as_bytes(), home::PRIVATE_FILE_MODE)
                .map_err(|error| location.build_unavailable_error(error))?;
        }
        Ok(store)
    }

    pub(crate) fn connect(location: &LedgerLocation, may_create: bool) -> Result<Self, LedgerError> {
        let build_error = |kind| location.build_error(kind);
        let backend: Box<dyn Backend> = match &location.server_url {
            Some(url) => Box::new(PostgresBackend::open(url, may_create).map_err(build_error)?),
            None => Box::new(SqliteBackend::open(&location.file, may_create).map_err(build_error)?),
        };
        Ok(Self { location: location.clone(), backend })
    }

    /// Allows a new ledger to be created at `location` although an earlier one is missing. It is an owner-only action.
    pub fn clear_stale_markers(location: &LedgerLocation) {
        let _ = fs::remove_file(location.server_marker_path());
        if location.server_url.is_none() {
            sqlite::clear_stale_marker(&location.file);
        }
    }

    /// Adds `instance_id` to the [`connected_instances`](LedgerState::connected_instances) of other connections.
    pub(crate) fn register_instance(&mut self, instance_id: &str) -> Result<(), LedgerError> {
        self.backend.register_instance(instance_id).map_err(|kind| self.location.build_error(kind))
    }

    /// Closes the connection. A SQLite file is checkpointed if no other connection has it open.
    pub fn close(self) {
        self.backend.close();
    }

    /// Calls `query` on one consistent snapshot, without blocking writers.
    pub fn read<T>(&mut self, query: impl FnOnce(&LedgerTransaction) -> SqlResult<T>) -> Result<T, LedgerError> {
        self.run_transaction(TransactionMode::Read, LedgerState::default(), |transaction, _| query(transaction))
    }

    /// Calls `change` with the write lock held, and commits if it succeeds.
    pub fn write<T>(
        &mut self,
        durability: Durability,
        change: impl FnOnce(&LedgerTransaction) -> SqlResult<T>,
    ) -> Result<T, LedgerError> {
        let mode = TransactionMode::Write(durability);
        self.run_transaction(mode, LedgerState::default(), |transaction, _| change(transaction))
    }

    /// Takes the write lock and loads the rows that are requested in `state`, calls `decide`, and applies its changes
    /// with the commit. That takes two round trips, unless `decide` queries the transaction.
    pub fn write_state<T>(
        &mut self,
        durability: Durability,
        state: LedgerState,
        decide: impl FnOnce(&LedgerTransaction, &mut LedgerState) -> SqlResult<T>,
    ) -> Result<T, LedgerError> {
        self.run_transaction(TransactionMode::Write(durability), state, |transaction, mut state| {
            let output = decide(transaction, &mut state)?;
            transaction.apply_changes(state)?;
            Ok(output)
        })
    }

    fn run_transaction<T>(
        &mut self,
        mode: TransactionMode,
        mut state: LedgerState,
        body: impl FnOnce(&LedgerTransaction, LedgerState) -> SqlResult<T>,
    ) -> Result<T, LedgerError> {
        let location = &self.location;
        let mut guard = RollbackGuard { backend: &mut *self.backend, is_committed: false };
        let connected_instances =
            state.load_with(|queries| guard.backend.begin(mode, queries)).map_err(|kind| location.build_error(kind))?;
        state.connected_instances.clone_from(&connected_instances);

        let executor = guard.backend.executor();
        let transaction = LedgerTransaction { executor, home_directory: location.directory(), connected_instances };
        let output = body(&transaction, state).map_err(|error| location.build_error(error.into()))?;

        guard.backend.commit().map_err(|error| location.build_error(error.into()))?;
        guard.is_committed = true;
        Ok(output)
    }
}

/// Rolls back a transaction that ends with an error or a panic.
struct RollbackGuard<'a> {
    backend: &'a mut dyn Backend,
    is_committed: bool,
}

impl Drop for RollbackGuard<'_> {
    fn drop(&mut self) {
        if !self.is_committed {
            self.backend.roll_back();
        }
    }
}
