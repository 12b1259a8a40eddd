//! Payment protocols, policy and admission rules of sentinel, with no I/O.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod asset;
pub mod attest;
pub mod catalog;
pub mod decide;
pub mod detect;
pub mod directory;
pub mod eip712;
pub mod host;
pub mod mandate;
pub mod model;
pub mod money;
pub mod payment;
pub mod policy;
pub mod refusal;
pub mod route;
pub mod score;
pub mod secrets;
pub mod stream;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod timestamp_arg;
