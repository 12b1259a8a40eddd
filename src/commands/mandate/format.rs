//! Formats mandate summaries as text.

use sentinel_core::mandate::InvalidReason;
use sentinel_proxy::gate::mandates::MandateSummary;
use sentinel_util::text::{abbreviate_id, truncate_chars};

use crate::cli::output::{format_labeled_values, format_table, format_time};

const MAX_DOMAINS_CHARS: usize = 60;

/// Explains why the mandate is not in force. Returns an empty string if it is.
pub(crate) fn format_invalid_reason(summary: &MandateSummary) -> String {
    match summary.invalid_reason {
        Some(InvalidReason::UntrustedSigner) if summary.header.is_some() => {
            format!("add {} to payments.mandate_signers", summary.signer)
        }
        Some(reason @ InvalidReason::UntrustedSigner) => {
            format!("{reason} ({} is not in payments.mandate_signers)", summary.signer)
        }
        Some(reason) => reason.to_string(),
        None => String::new(),
    }
}

pub(crate) fn format_mandate(summary: &MandateSummary) -> String {
    let verdict = if summary.is_active {
        "is in force".into()
    } else {
        format!("covers nothing: {}", format_invalid_reason(summary))
    };
    let values = [
        ("agent", summary.agent.to_string()),
        ("signer", summary.signer.clone()),
        ("domains", summary.domains.join(", ")),
        ("categories", summary.categories.join(", ")),
        ("payees", summary.payees.join(", ")),
        ("network", summary.network.clone()),
        (
            "spent",
            format!(
                "{} of {} USD, at most {} at a time",
                summary.spent_usd, summary.cap_usd, summary.max_per_request_usd
            ),
        ),
        ("valid", format!("{} to {} UTC", format_time(summary.not_before), format_time(summary.expiry))),
    ];
    format!("Mandate {} {verdict}.\n\n{}", abbreviate_id(&summary.id), format_labeled_values(values))
}

pub(crate) fn format_mandate_list(summaries: &[MandateSummary]) -> String {
    if summaries.is_empty() {
        return "There are no mandates. `sentinel mandate create` makes one.".into();
    }
    let build_row = |summary: &MandateSummary| {
        vec![
            abbreviate_id(&summary.id).into(),
            summary.status.clone(),
            summary.agent.to_string(),
            format!("{} of {}", summary.spent_usd, summary.cap_usd),
            summary.max_per_request_usd.to_string(),
            format_time(summary.expiry),
            truncate_chars(&summary.domains.join(","), MAX_DOMAINS_CHARS).into(),
        ]
    };
    format_table(
        &["ID", "STATUS", "AGENT", "SPENT USD", "EACH", "EXPIRES (UTC)", "DOMAINS"],
        summaries.iter().map(build_row),
    )
}
