//! Sentinel's intercepting proxy and payment admission.
//!
//! [`server`] runs each request through its stages, and [`gate`] decides on the payments and model calls among them.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod alert;
pub mod gate;
mod keyed_cache;
pub mod metrics;
pub mod reconcile;
pub mod reports;
pub mod runtime;
pub mod server;
