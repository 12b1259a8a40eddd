//! An agent whose tools can reach only one loopback server, under two host names.

use super::environment::InteropEnvironment;
use crate::support::{
    binary::{CommandOutput, TestHome},
    origin::MockOrigin,
};

pub(crate) const INTERCEPTED_HOST: &str = "intercepted.test";
pub(crate) const TUNNELLED_HOST: &str = "tunnelled.test";
/// A client sees sentinel's CA at the first host and the origin's CA at the second, and must trust both.
pub(crate) const HOSTS: [&str; 2] = [INTERCEPTED_HOST, TUNNELLED_HOST];

/// A sentinel home, and the environment in which the agent's tools run.
pub(crate) struct InteropAgent {
    pub home: TestHome,
    pub environment: InteropEnvironment,
}

impl InteropAgent {
    pub(crate) fn new(origin: &MockOrigin) -> Self {
        Self::with_policy(origin, "")
    }

    /// Creates an agent that reaches `origin` at both [`HOSTS`], with `rules` appended to its policy.
    pub(crate) fn with_policy(origin: &MockOrigin, rules: &str) -> Self {
        // If a tool requests its default registry, the proxy rejects the request before resolving the name.
        let home = TestHome::with_policy(&format!(
            "network.block_unknown = true
             network.allowed_domains = {HOSTS:?}
             network.tunnel = ['{TUNNELLED_HOST}']
             network.hosts.'{INTERCEPTED_HOST}' = '{address}'
             network.hosts.'{TUNNELLED_HOST}' = '{address}'
             {rules}",
            address = origin.address
        ));
        Self { home, environment: InteropEnvironment::new() }
    }

    /// Runs `argv` under `sentinel run`, and asserts that it succeeds.
    #[track_caller]
    pub(crate) fn run(&self, argv: &[&str]) -> CommandOutput {
        self.environment.run_with_home(&self.home, &[&["sentinel", "run", "--"], argv].concat()).assert_exit_code(0)
    }
}
