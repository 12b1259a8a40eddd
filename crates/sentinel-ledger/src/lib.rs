//! The ledger: every payment that may have been sent, in SQLite for the processes of one home directory, or in
//! PostgreSQL when several home directories share it.
//!
//! This crate stores payments and totals. The rules are in [`sentinel_core::decide`], and the proxy applies them.
//!
//! A decision is a [`LedgerJob`], which runs in three steps:
//!
//! 1. **Load.** Each job of a batch requests its rows, and all are read into a [`LedgerState`] with the write lock.
//! 2. **Decide.** Each job reads and changes that state in memory.
//! 3. **Apply.** The changes are written with the commit.
//!
//! Reports and rare changes run SQL directly on a [`LedgerTransaction`]. Each table's module defines its row types and
//! its methods on the state and the transaction. [`LedgerStore`] is one connection, and [`LedgerHandle`] shares one
//! between a process's tasks.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod approval_binding;
mod approval_migration;
pub mod approvals;
mod backend;
pub mod bazaar;
pub mod bundle;
pub mod catalog;
pub mod catalog_update;
pub mod channels;
mod clock;
pub mod copy;
pub mod corrections;
pub mod counters;
pub mod dashboard;
mod day_index;
pub mod directory_export;
pub mod directory_import;
mod error;
mod export;
mod file_system;
mod job_label;
mod mandates;
pub mod manual_release;
pub mod model_usage;
mod pause;
pub mod payees;
mod payment_samples;
pub mod payments;
pub mod principal;
pub mod purchase_locks;
pub mod receipt_import;
pub mod receipts;
pub mod refusals;
pub mod relocation;
pub mod reputation;
pub mod reservations;
mod schema;
mod scores;
pub mod search;
mod sql;
mod state;
mod store;
pub mod telemetry;
pub mod timeline;
pub mod totals;
mod transaction;
mod unreconciled;
mod writer;

pub use self::{
    backend::Durability,
    clock::Clock,
    error::{LedgerError, SqlError, SqlResult},
    job_label::JobLabel,
    principal::{Principal, RequestInfo, RunContext},
    state::{LedgerJob, LedgerState},
    store::{LedgerLocation, LedgerStore},
    transaction::LedgerTransaction,
    writer::{INSTANCE_ID_PREFIX, JOB_TIMEOUT, LedgerHandle},
};
