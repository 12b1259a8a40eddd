//! Simulates failover along a planned route. No request is sent and nothing is paid.

use std::str::FromStr;

use sentinel_core::{catalog::ServiceUrl, host::Host};
use serde::Serialize;

use crate::reports::service_ranking::{RankedServices, ServiceCandidate};

/// Selects the services whose failure is simulated.
#[derive(Clone)]
pub enum SimulatedFailure {
    /// The first service of the route.
    Primary,
    /// Every service.
    All,
    /// The service on this host.
    Host(Host),
}

/// The error for text that is not a [`SimulatedFailure`].
#[derive(Debug, thiserror::Error)]
#[error("expected primary, all, or a host such as api.example.com")]
pub struct ParseSimulatedFailureError;

impl FromStr for SimulatedFailure {
    type Err = ParseSimulatedFailureError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_lowercase().as_str() {
            "primary" => Ok(Self::Primary),
            "all" => Ok(Self::All),
            name => match name.parse::<Host>() {
                // Any single word is a valid host, so a mistyped `primary` would otherwise match nothing silently.
                Ok(host) if name.contains(['.', ':']) || host.is_localhost() => Ok(Self::Host(host)),
                _ => Err(ParseSimulatedFailureError),
            },
        }
    }
}

impl SimulatedFailure {
    /// Returns whether this selects `candidate`, which is at `index` in the route.
    fn matches_candidate(&self, index: usize, candidate: &ServiceCandidate) -> bool {
        match self {
            Self::Primary => index == 0,
            Self::All => true,
            Self::Host(host) => *host == candidate.domain,
        }
    }
}

/// A route, and the service that would be used after the simulated failures.
#[derive(Serialize)]
pub struct RouteSimulation<'a> {
    /// The number of services that match the filter.
    #[serde(rename = "matching")]
    pub match_count: u64,
    /// The service that is tried first.
    pub primary: Option<&'a ServiceCandidate>,
    /// The services that are tried next, in order.
    pub fallbacks: &'a [ServiceCandidate],
    /// The services that are tried and fail before one is selected.
    pub failed: Vec<&'a ServiceUrl>,
    /// The first service that does not fail.
    pub selected: Option<&'a ServiceCandidate>,
}

/// Tries the services of `route` in order, and selects the first that none of `failures` matches.
pub fn simulate_route<'a>(route: &'a RankedServices, failures: &[SimulatedFailure]) -> RouteSimulation<'a> {
    let services = &route.services;
    let failed: Vec<_> = services
        .iter()
        .enumerate()
        .take_while(|(index, candidate)| failures.iter().any(|failure| failure.matches_candidate(*index, candidate)))
        .map(|(_, candidate)| &candidate.service.url)
        .collect();
    RouteSimulation {
        match_count: route.match_count,
        primary: services.first(),
        fallbacks: services.get(1..).unwrap_or_default(),
        selected: services.get(failed.len()),
        failed,
    }
}
