//! The principal (the agent and runs that spend is attributed to), and the request metadata that the ledger stores.

use std::sync::{Arc, Mutex};

use alloy_primitives::B256;
use sentinel_core::{
    host::{Host, HttpOrigin},
    money::Usd,
    policy::AgentName,
    refusal::{Refusal, RefusalCode},
};
use sentinel_util::{random, sync::lock, text::truncate_chars};
use serde::{Deserialize, Serialize};

use crate::JobLabel;

/// The maximum number of characters of a request's path that are stored.
const MAX_PATH_CHARS: usize = 512;
/// A path segment with an unbroken word of this many bytes may be an API key.
const MIN_KEY_WORD_BYTES: usize = 20;
/// A path segment of this many bytes that has a digit or an uppercase letter may be an API key.
const MIN_MIXED_KEY_BYTES: usize = 16;
/// The maximum number of refusal groups in a run's summary. Further refusals are grouped by code only.
const MAX_REFUSAL_GROUPS: usize = 20;

/// The part of a request that the ledger may see. It has no query, header or body.
#[derive(Clone, Debug)]
pub struct RequestInfo {
    /// The agent and the runs that sent it.
    pub principal: Principal,
    /// Its scheme, host and port.
    pub origin: HttpOrigin,
    /// Its method.
    pub http_method: http::Method,
    /// Its path, which is redacted before it is stored.
    pub path: String,
    /// For a request on a route, a hash of its URL and body that is the same for every endpoint.
    pub route_hash: Option<B256>,
}

impl RequestInfo {
    /// Returns the path as it is stored and shown.
    pub fn to_redacted_path(&self) -> String {
        redact_path(&self.path)
    }
}

/// Truncates `path`, and replaces each segment that may be an API key with `*`, since some services take one there.
pub fn redact_path(path: &str) -> String {
    truncate_chars(path, MAX_PATH_CHARS)
        .split_inclusive(['/', '#'])
        .flat_map(|part| {
            let (segment, delimiter) = part.split_at(part.trim_end_matches(['/', '#']).len());
            [if may_be_api_key(segment) { "*" } else { segment }, delimiter]
        })
        .collect()
}

fn may_be_api_key(segment: &str) -> bool {
    let has_long_word = segment.split(['-', '_', '.']).any(|word| word.len() >= MIN_KEY_WORD_BYTES);
    let is_mixed = segment.bytes().any(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
    segment.contains([':', ';', '=', '@', '%']) || has_long_word || (segment.len() >= MIN_MIXED_KEY_BYTES && is_mixed)
}

/// An agent, and the runs that it is inside.
#[derive(Clone, Debug, Default)]
pub struct Principal {
    /// The agent's name.
    pub agent: AgentName,
    /// The enclosing runs, outermost first.
    pub runs: Vec<RunContext>,
}

/// One `sentinel run`. Clones share their refusal counts.
#[derive(Clone, Debug)]
pub struct RunContext {
    /// A random id, which keys the run's totals.
    pub id: String,
    /// The limit on its payments.
    pub budget: Option<Usd>,
    /// The limit on its model calls.
    pub model_budget: Option<Usd>,
    /// The project and the command that its spend is attributed to.
    pub job: Option<JobLabel>,
    refusal_counts: Arc<Mutex<Vec<RefusalCount>>>,
}

/// The number of a run's refusals that have the same code, host and approval request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RefusalCount {
    /// The refusals' code.
    pub code: RefusalCode,
    /// Their host, or `None` if they are grouped by code only.
    pub host: Option<Host>,
    /// The approval request that would allow them.
    pub approval_id: Option<String>,
    /// Their number.
    pub count: u64,
}

impl RefusalCount {
    fn is_same_group(&self, candidate: &Self) -> bool {
        self.code == candidate.code && self.host == candidate.host && self.approval_id == candidate.approval_id
    }
}

impl RunContext {
    /// Returns a run with a new id, whose payments are limited to `budget`.
    pub fn new(budget: Option<Usd>) -> Self {
        Self { id: random::generate_hex::<8>(), budget, model_budget: None, job: None, refusal_counts: Arc::default() }
    }

    /// Returns the run's refusals so far.
    pub fn refusal_counts(&self) -> Vec<RefusalCount> {
        lock(&self.refusal_counts).clone()
    }

    fn count_refusal(&self, host: &Host, refusal: &Refusal) {
        let mut groups = lock(&self.refusal_counts);
        let mut new_group = RefusalCount {
            code: refusal.code,
            host: Some(host.clone()),
            approval_id: refusal.approval_id.clone(),
            count: 1,
        };
        if groups.len() >= MAX_REFUSAL_GROUPS && !groups.iter().any(|group| group.is_same_group(&new_group)) {
            new_group.host = None;
            new_group.approval_id = None;
        }
        match groups.iter_mut().find(|group| group.is_same_group(&new_group)) {
            Some(group) => group.count += 1,
            None => groups.push(new_group),
        }
    }
}

impl Principal {
    /// Counts the `refusal` of a request to `host` in the summary of each enclosing run.
    pub fn count_refusal(&self, host: &Host, refusal: &Refusal) {
        for run in &self.runs {
            run.count_refusal(host, refusal);
        }
    }
}
