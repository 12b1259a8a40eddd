//! `sentinel routescore explain`: shows how a host's score is computed.

use anyhow::Result;
use sentinel_core::{host::Host, money::Usd};
use sentinel_proxy::reports::explain::{HostAssessment, HostExplanation};
use sentinel_run::query::ReportQuery;

use crate::cli::{
    context::CommandContext,
    output::{format_count, format_table, get_serialized_name},
};

pub(crate) fn run(context: &CommandContext, host: Host, amount_usd: Option<Usd>) -> Result<()> {
    context.print_report(&context.run_query(ReportQuery::Explain { host, amount_usd })?, format_explanation)
}

fn format_explanation(explanation: &HostExplanation) -> String {
    let HostExplanation { domain, sources, auto_allow_min, approval_below, block_below, .. } = explanation;
    let catalog_status = match sources.iter().map(|source| source.as_str()).collect::<Vec<_>>().join(", ") {
        sources if sources.is_empty() => "is not in the catalog".into(),
        sources => format!("is in the catalog ({sources})"),
    };
    let promotion_rule = if explanation.catalogued {
        format!("A score of {auto_allow_min} makes it known.")
    } else {
        "No score makes it known unless the owner imports it.".into()
    };
    let introduction = format!(
        "{domain} {catalog_status}. {promotion_rule}\nUnder {approval_below} payments need approval, and under {block_below} they are blocked."
    );
    let networks = [("Mainnet", Some(&explanation.mainnet)), ("Testnet", explanation.testnet.as_ref())];
    let sections = networks
        .into_iter()
        .filter_map(|(name, assessment)| Some(format_assessment(name, assessment?, explanation.reputation)));
    [introduction].into_iter().chain(sections).collect::<Vec<_>>().join("\n\n")
}

fn format_assessment(network: &str, assessment: &HostAssessment, reputation: Option<f64>) -> String {
    let HostAssessment { rating, tier, decision, message, .. } = assessment;
    let prior_label = match reputation {
        Some(score) => format!("to start with, as imported directories say {score:.0}"),
        None => "to start with".into(),
    };
    let rows = [
        (' ', rating.prior, prior_label),
        ('+', rating.delivered, format!("for {}, if all had succeeded", format_count(rating.paid_calls, "paid call"))),
        ('-', rating.failed, "for those that failed".into()),
        ('-', rating.slow, "for those that were slow".into()),
        ('-', rating.wrong_type, "for those not of the advertised type".into()),
        ('-', rating.overpriced, "for those above the advertised price".into()),
        ('-', rating.minor, format!("for errors in {}", format_count(rating.minor_calls, "free or dust call"))),
    ];
    let rows = rows.map(|(sign, points, label)| vec![format!("  {sign} {:>5.1}", points.abs()), label]);
    format!(
        "{network}: score {}, tier {}, confidence {:.0}%\n{}\n{}: {message}",
        rating.score,
        get_serialized_name(tier),
        rating.confidence * 100.0,
        format_table(&[], rows),
        decision.as_str(),
    )
}
