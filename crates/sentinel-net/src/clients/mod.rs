//! Clients for the external services that sentinel's own commands use.

pub mod artifact;
pub mod bazaar;
pub mod eas;
