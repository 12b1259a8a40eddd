//! The spend recorded in a receipt.

use std::{collections::BTreeMap, fmt};

use sentinel_core::money::Usd;
use sentinel_ledger::payments::{PaymentRecord, PaymentState};
use sentinel_proxy::reports::spend::RunSpendSummary;
use sentinel_util::text::escape_unprintable;
use serde::{Deserialize, Serialize};

/// What was spent during a piece of work.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReceiptSpend {
    /// Where the figures come from.
    pub source: ReceiptSpendSource,
    /// The total, or `None` if no ledger was available.
    pub usd: Option<Usd>,
    /// The number of payments.
    #[serde(rename = "payments")]
    pub payment_count: Option<i64>,
    /// The enclosing run, if it is the source.
    #[serde(rename = "run")]
    pub run_id: Option<String>,
    /// The total for each agent, under its name in the ledger, which the agent cannot choose.
    pub by_agent: BTreeMap<String, Usd>,
}

/// The source of a receipt's spend figures.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReceiptSpendSource {
    /// Everything that the enclosing `sentinel run` has spent.
    Run,
    /// The payments of all agents between the two snapshots.
    Ledger,
    /// No ledger was available.
    #[default]
    None,
}

impl ReceiptSpend {
    /// Creates the spend of the run that `summary` describes.
    pub fn from_run_summary(summary: &RunSpendSummary) -> Self {
        Self {
            source: ReceiptSpendSource::Run,
            usd: Some(summary.spent_usd),
            payment_count: Some(summary.payments),
            run_id: Some(summary.run_id.clone()),
            ..Self::default()
        }
    }

    /// Sums `payments`. As in a budget, all count except the released ones.
    pub fn from_payments(payments: Vec<PaymentRecord>) -> Self {
        let mut by_agent = BTreeMap::<_, Usd>::new();
        let mut total = Usd::default();
        let mut count = 0;
        for payment in payments.into_iter().filter(|payment| payment.state != PaymentState::Released) {
            let agent_total = by_agent.entry(payment.agent).or_default();
            *agent_total = *agent_total + payment.amount_usd;
            total = total + payment.amount_usd;
            count += 1;
        }

        Self {
            source: ReceiptSpendSource::Ledger,
            usd: Some(total),
            payment_count: Some(count),
            run_id: None,
            by_agent,
        }
    }
}

impl fmt::Display for ReceiptSpend {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Some(usd) = self.usd else { return formatter.write_str("not known, since no ledger was available") };
        let agent_totals: Vec<_> =
            self.by_agent.iter().map(|(name, usd)| format!("{} {usd}", escape_unprintable(name))).collect();
        match self.source {
            ReceiptSpendSource::Run => write!(formatter, "{usd} USD in this run"),
            _ if agent_totals.len() > 1 => write!(formatter, "{usd} USD in the ledger ({})", agent_totals.join(", ")),
            _ => write!(formatter, "{usd} USD in the ledger"),
        }
    }
}
