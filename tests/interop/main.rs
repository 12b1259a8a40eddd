//! Tests against third-party software. `scripts/interop` installs it and runs them.

mod attest;
mod budgets;
mod certificates;
mod chain;
mod chat;
mod clients;
mod crashes;
mod dashboard;
mod fleet;
mod git;
mod harness;
mod launch;
mod mandates;
mod mcp;
mod messages;
mod metrics;
mod models;
mod mpp;
mod offers;
mod projects;
mod registries;
mod retries;
mod routes;
mod sarif;
mod shims;
mod sign_in;
mod streams;
#[path = "../support/mod.rs"]
mod support;
mod terms;
mod uploads;
mod wallet;
