//! The registry of one `sentinel run` and of the runs that are nested in it.
//!
//! A nested run spends from its own budget and from each enclosing one, so it can only restrict what may be spent.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use sentinel_core::policy::{AgentName, SecretString};
use sentinel_ledger::{Principal, RunContext};
use sentinel_util::{random, sync::lock};

/// The maximum number of runs that may be open inside one run at a time.
pub const MAX_NESTED_RUNS: usize = 256;

/// The runs that are open on one proxy.
pub struct RunRegistry {
    is_sandboxed: bool,
    /// The outermost run is first.
    open_runs: Mutex<Vec<RunToken>>,
    generation: AtomicU64,
}

/// A run, and the token that identifies its processes.
#[derive(Clone)]
pub struct RunToken {
    /// The token that the run's processes present.
    pub secret: SecretString,
    /// The agent and the enclosing runs, of which this run is the last.
    pub principal: Principal,
}

impl RunToken {
    fn new(mut principal: Principal, run: RunContext) -> Self {
        principal.runs.push(run);
        Self { secret: SecretString::new(random::generate_hex::<16>()), principal }
    }

    /// Returns the run that the token is for.
    pub fn run(&self) -> &RunContext {
        self.principal.runs.last().expect("a token is created with a run")
    }
}

impl RunRegistry {
    /// Returns a registry whose outermost run is `run` of `agent`, and the token of that run.
    pub fn start(agent: AgentName, run: RunContext, is_sandboxed: bool) -> (Arc<Self>, RunToken) {
        let token = RunToken::new(Principal { agent, runs: Vec::new() }, run);
        let registry = Self { is_sandboxed, open_runs: Mutex::new(vec![token.clone()]), generation: AtomicU64::new(0) };
        (Arc::new(registry), token)
    }

    /// Returns the principal that spends under `secret`, or `None` if no open run has it.
    ///
    /// Captured traffic in a sandbox carries no token, and could be from any process. It counts against every open run,
    /// so that a client which ignores its environment cannot escape an inner budget.
    pub fn resolve_principal(&self, secret: Option<&str>) -> Option<Principal> {
        let open_runs = lock(&self.open_runs);
        match secret {
            // A process that outlives its nested run does not fall back to the enclosing budget.
            Some(secret) => {
                let token = open_runs.iter().find(|token| token.secret.matches(secret.as_bytes()))?;
                Some(token.principal.clone())
            }
            None if self.is_sandboxed => Some(Principal {
                agent: open_runs[0].principal.agent.clone(),
                runs: open_runs.iter().map(|token| token.run().clone()).collect(),
            }),
            None => None,
        }
    }

    /// Returns a number that changes whenever the result of [`resolve_principal`](Self::resolve_principal) may.
    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(SeqCst)
    }

    /// Returns whether only this run's processes can reach its listeners, so that they need no token.
    pub fn is_sandboxed(&self) -> bool {
        self.is_sandboxed
    }

    /// Opens `run` inside the runs of `parent`, until the guard is dropped. Returns `None` if too many are open.
    pub fn open_nested_run(self: &Arc<Self>, parent: Principal, run: RunContext) -> Option<NestedRunGuard> {
        let mut open_runs = lock(&self.open_runs);
        if open_runs.len() > MAX_NESTED_RUNS || parent.runs.len() > MAX_NESTED_RUNS {
            return None;
        }
        let token = RunToken::new(parent, run);
        open_runs.push(token.clone());
        self.generation.fetch_add(1, SeqCst);
        Some(NestedRunGuard { token, registry: self.clone() })
    }
}

/// Closes a nested run when it is dropped.
pub struct NestedRunGuard {
    /// The nested run's token.
    pub token: RunToken,
    registry: Arc<RunRegistry>,
}

impl Drop for NestedRunGuard {
    fn drop(&mut self) {
        lock(&self.registry.open_runs).retain(|token| token.run().id != self.token.run().id);
        self.registry.generation.fetch_add(1, SeqCst);
    }
}
