//! `sentinel routescore categories`, `list` and `recommend`.

use anyhow::Result;
use sentinel_core::{catalog::ServiceFilter, refusal::PolicyDecision};
use sentinel_proxy::reports::service_ranking::{
    CategorySummary, RankedServices, RankingPurpose, ServiceCandidate, ServiceInventory, UnlistedHost,
};
use sentinel_run::query::ReportQuery;
use sentinel_util::text::truncate_chars;

use crate::cli::{
    context::CommandContext,
    output::{format_count, format_table, get_serialized_name},
};

pub(crate) const SERVICE_COLUMNS: [&str; 8] = ["POLICY", "TIER", "SCORE", "USD", "CATEGORY", "SOURCE", "URL", "NAME"];
const MAX_NAME_CHARS: usize = 32;

pub(crate) fn list_categories(context: &CommandContext) -> Result<()> {
    let summaries: Vec<CategorySummary> = context.run_query(ReportQuery::Categories)?;
    context.print_report(&summaries, |summaries| {
        let build_row = |CategorySummary { name, description, aliases, service_count }: &CategorySummary| {
            vec![name.to_string(), service_count.to_string(), description.clone(), aliases.join(", ")]
        };
        format_table(&["CATEGORY", "SERVICES", "FOR", "ALSO CALLED"], summaries.iter().map(build_row))
    })
}

pub(crate) fn list_services(context: &CommandContext, filter: ServiceFilter, limit: u32) -> Result<()> {
    let inventory: ServiceInventory = context.run_query(ReportQuery::Services { filter, limit })?;
    context.print_report(&inventory, |ServiceInventory { listed, unlisted }| {
        if unlisted.is_empty() {
            return format_services(listed);
        }
        let build_row = |host: &UnlistedHost| {
            let score = format!("{}{}", host.score, if host.testnet { " (testnet)" } else { "" });
            vec![host.domain.to_string(), get_serialized_name(host.tier), score, host.payments.to_string()]
        };
        let unlisted =
            format_table(&["PAID BUT NOT LISTED", "TIER", "SCORE", "PAYMENTS"], unlisted.iter().map(build_row));
        format!("{}\n\n{unlisted}", format_services(listed))
    })
}

pub(crate) fn recommend_services(context: &CommandContext, filter: ServiceFilter, limit: u32) -> Result<()> {
    let ranking: RankedServices =
        context.run_query(ReportQuery::Shortlist { filter, limit, purpose: RankingPurpose::Recommend })?;
    context.print_report(&ranking, |ranking| {
        if ranking.services.is_empty() {
            format_no_results(ranking.match_count, "can be recommended")
        } else {
            format_table(&SERVICE_COLUMNS, ranking.services.iter().map(build_row))
        }
    })
}

pub(crate) fn format_services(RankedServices { match_count, services }: &RankedServices) -> String {
    if *match_count == 0 {
        return "No service matches.".into();
    }
    let table = format_table(&SERVICE_COLUMNS, services.iter().map(build_row));
    if services.len() as u64 == *match_count {
        return table;
    }
    format!("{table}\n{} of {}; --limit shows more.", services.len(), format_count(match_count, "service"))
}

/// Explains that none of the `match_count` matching services satisfies `predicate`.
pub(crate) fn format_no_results(match_count: u64, predicate: &str) -> String {
    match match_count {
        0 => "No service matches. `routescore import` and `routescore sync-bazaar` add to the catalog.".into(),
        _ => {
            format!("Of {} found, none {predicate}. `routescore list` shows why.", format_count(match_count, "service"))
        }
    }
}

/// Returns the cells of a service under [`SERVICE_COLUMNS`].
pub(crate) fn build_row(
    ServiceCandidate { service, testnet, score, tier, decision, code, .. }: &ServiceCandidate,
) -> Vec<String> {
    let policy = match (decision, code) {
        (Some(PolicyDecision::ApprovalRequired), Some(code)) => format!("ask: {}", code.as_str()),
        (Some(decision), Some(code)) => format!("{}: {}", decision.as_str(), code.as_str()),
        (decision, _) => decision.map_or("-", PolicyDecision::as_str).into(),
    };
    let price = service.price_usd.map_or("unpriced".into(), |price| price.to_string());
    vec![
        policy,
        get_serialized_name(tier),
        score.to_string(),
        if *testnet { format!("{price} (testnet)") } else { price },
        service.category.to_string(),
        service.source.as_str().into(),
        service.url.to_string(),
        truncate_chars(&service.name, MAX_NAME_CHARS).into(),
    ]
}
