//! `sentinel routescore route` and `fallback`. They only plan; the caller sends the requests.

use std::{cmp::Ordering, process::ExitCode};

use anyhow::Result;
use sentinel_core::refusal::PolicyDecision;
use sentinel_proxy::reports::{
    route_simulation::{RouteSimulation, SimulatedFailure, simulate_route},
    service_ranking,
    service_ranking::{RankedServices, RankingPurpose, ServiceCandidate},
};
use sentinel_run::query::ReportQuery;

use super::{
    ServiceFilterArgs,
    list::{SERVICE_COLUMNS, build_row, format_no_results},
};
use crate::cli::{
    context::CommandContext,
    error::{Failure, to_exit_code},
    output::format_table,
};

#[derive(clap::Args)]
#[command(after_help = "Exits with 1 if no service is left to call.")]
pub(crate) struct RoutePlanArgs {
    #[command(flatten)]
    filter: ServiceFilterArgs,
    /// Simulate the failure of these: primary, all, or hosts
    #[arg(long, value_name = "WHICH", value_delimiter = ',')]
    simulate_fail: Vec<SimulatedFailure>,
}

/// Plans a route, simulates the requested failures, and prints the result with `format_text`.
pub(super) fn run(
    context: &CommandContext,
    args: RoutePlanArgs,
    format_text: fn(&RouteSimulation) -> String,
) -> Result<ExitCode> {
    let route = service_ranking::select_route_services(args.filter.into(), |filter, limit| {
        context.run_query::<RankedServices>(ReportQuery::Shortlist { filter, limit, purpose: RankingPurpose::Route })
    })?;
    let simulation = simulate_route(&route, &args.simulate_fail);
    context.print_report(&simulation, |simulation| match simulation.primary {
        Some(_) => format_text(simulation),
        None => format_no_results(simulation.match_count, "could be paid now"),
    })?;
    Ok(to_exit_code(simulation.selected.is_some(), Failure::Error))
}

pub(crate) fn format_plan(simulation: &RouteSimulation) -> String {
    let rows = label_candidates(simulation).map(|(role, candidate)| [vec![role], build_row(candidate)].concat());
    let table = format_table(&[&["ROLE"], &SERVICE_COLUMNS[..]].concat(), rows);
    if simulation.failed.is_empty() { table } else { format!("{table}\n\n{}", format_failover(simulation)) }
}

pub(crate) fn format_failover(simulation: &RouteSimulation) -> String {
    let rows = label_candidates(simulation).enumerate().map(|(index, (role, candidate))| {
        let outcome = match index.cmp(&simulation.failed.len()) {
            Ordering::Less => "fails (simulated)",
            Ordering::Equal if candidate.decision == Some(PolicyDecision::Allow) => "selected",
            Ordering::Equal => "selected, and needs approval",
            Ordering::Greater => "not needed",
        };
        vec![role, candidate.service.url.to_string(), outcome.into()]
    });
    format!("{}{}", format_table(&[], rows), if simulation.selected.is_some() { "" } else { "\nNo service is left." })
}

/// Pairs each service of the route with its role: `primary`, `fallback 1` and so on.
fn label_candidates<'a>(simulation: &RouteSimulation<'a>) -> impl Iterator<Item = (String, &'a ServiceCandidate)> {
    let fallbacks =
        (1..).zip(simulation.fallbacks).map(|(number, candidate)| (format!("fallback {number}"), candidate));
    simulation.primary.map(|primary| ("primary".into(), primary)).into_iter().chain(fallbacks)
}
