//! Sentinel's model client, and the commands that supervise agents and report on their work.

#![cfg_attr(not(test), warn(clippy::unwrap_used))]

pub mod chat;
pub mod fanout;
pub mod llm;
pub mod outcome;
pub mod overview;
pub mod receipt;
pub mod runner;
