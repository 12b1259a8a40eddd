//! The `sentinel` command line. The logic lives in the crates under `crates/`; see `docs/architecture.md`.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

mod cli;
#[allow(rustdoc::bare_urls, rustdoc::broken_intra_doc_links, reason = "clap prints these comments as help text")]
pub mod commands;
pub mod demo;
