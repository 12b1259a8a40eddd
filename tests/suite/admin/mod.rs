//! Tests of the admin port: access control, reports, owner actions and startup.

mod access;
mod actions;
mod reports;
mod startup;
