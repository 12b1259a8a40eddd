//! Text, hashing, path and synchronization helpers that every sentinel crate shares.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod csv_export;
pub mod error;
pub mod hash;
pub mod localhost;
pub mod mount_table;
pub mod path_glob;
pub mod random;
pub mod shell;
pub mod sync;
pub mod text;
