//! What a command under `sentinel run` cannot do, and what it still can, as root and as an ordinary user.
//! A confined command is one that runs in sentinel's sandbox.
//!
//! These tests need user namespaces and a few programs, which `scripts/interop` installs.

#![cfg(target_os = "linux")]

mod commands;
mod egress;
mod files;
mod fixture;
mod loops;
mod mcp;
mod processes;
mod sockets;
#[path = "../support/mod.rs"]
mod support;
mod terminal;
