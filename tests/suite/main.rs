//! End-to-end tests of the binary. They need nothing but this package.

mod approvals;
mod attest;
mod books;
mod budgets;
mod captures;
mod catalog;
mod commands;
mod directory;
mod evidence;
mod field_reports;
mod forms;
mod guards;
mod ledger;
mod loops;
mod mandates;
mod mcp;
mod messages;
mod metering;
mod mpp;
mod planning;
mod policy;
mod privacy;
mod reading;
mod reconcile;
mod records;
mod repeats;
mod routes;
mod scanning;
mod scores;
mod screening;
#[path = "../support/mod.rs"]
mod support;
mod wallet;
mod wire;
