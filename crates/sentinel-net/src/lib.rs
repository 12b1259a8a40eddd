//! Sentinel's transport layer, upstream connections and certificate authority.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod attestation;
pub mod ca;
pub mod clients;
pub mod facilitator;
pub mod health_check;
pub mod transport;
pub mod upstream;
