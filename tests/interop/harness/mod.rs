//! Starts and controls the third-party software.

pub(crate) mod agent;
pub(crate) mod buyer;
pub(crate) mod environment;
pub(crate) mod network;
pub(crate) mod seller;
pub(crate) mod server;
pub(crate) mod users;
