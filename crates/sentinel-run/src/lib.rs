//! The runtime of `sentinel run`: agent environment and control socket.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod control;
pub mod doctor;
pub mod environment;
pub mod launch;
pub mod query;
pub mod setup;
