//! Tests of `sentinel mcp` and `sentinel mcp proxy`. Each test acts as the client and as every server.

mod guards;
mod harness;
mod payments;
mod relay;
mod server_failures;
mod tools;
