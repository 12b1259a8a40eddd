//! Read-only reports that combine the ledger with the policy, for the commands, the dashboard and the MCP server.

pub mod explain;
pub mod replay;
pub mod route_simulation;
pub mod service_ranking;
pub mod spend;
pub mod stats;
