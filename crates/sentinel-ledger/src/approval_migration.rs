//! The part of the migration to format 4 that SQL cannot express: rebinding approvals to an [`ApprovalReason`].
//!
//! Formats 1 to 3 hashed the refusal message into the binding. The text that is parsed here is what 0.1.0 and 0.2.0
//! stored, so it must not be updated when a message is reworded.

use alloy_primitives::U256;
use sentinel_core::{
    decide::ApprovalReason,
    payment::unpriced::{UnpricedEffect, UnpricedEffects},
};

use crate::{LedgerTransaction, SqlResult, approval_binding::StoredTerms, sql::params};

const UNRESOLVED_SUFFIX: &str = " for this same purchase has left, and nothing was delivered. Another could pay twice.";

/// Gives each approval that has a reason its new binding, and keeps the old binding as its request digest.
///
/// Used approvals are included, since voiding a payment restores its approval. A row whose message cannot be parsed
/// is left unchanged. It then matches no payment, and the owner is asked again.
pub(crate) fn rebind_approvals(transaction: &LedgerTransaction) -> SqlResult<()> {
    let sql = "SELECT id, message, agent, host, network, asset, pay_to, amount_atomic FROM approvals
               WHERE code IN ('payment_unresolved', 'payment_unpriced')";
    let bindings = transaction.query_all(sql, &[], |row| {
        let id: String = row.get("id")?;
        let message: String = row.get("message")?;
        let terms = StoredTerms {
            agent: row.get("agent")?,
            host: row.get("host")?,
            network: row.get("network")?,
            asset: row.get("asset")?,
            pay_to: row.get("pay_to")?,
            amount_atomic: row.get("amount_atomic")?,
        };
        Ok(parse_message(&message, &terms.network).map(|reason| (id, terms.compute_binding(&reason))))
    })?;
    for (id, binding) in bindings.into_iter().flatten() {
        transaction.execute(
            "UPDATE approvals SET request_digest = binding, binding = $1 WHERE id = $2",
            params![binding, id],
        )?;
    }
    Ok(())
}

fn parse_message(message: &str, network: &str) -> Option<ApprovalReason> {
    let (payment_id, remainder) = match message.strip_prefix("Payment ") {
        Some(text) => {
            let (payment_id, remainder) = text.split_once(UNRESOLVED_SUFFIX)?;
            (Some(payment_id.parse().ok()?), remainder.trim_start())
        }
        None => (None, message),
    };
    if remainder.is_empty() {
        return ApprovalReason::new(payment_id, None);
    }
    let predicate = remainder.strip_prefix("This payment ")?.strip_suffix('.')?;
    let effects = match predicate.strip_prefix("sends ") {
        Some(text) => vec![parse_submission(text)?],
        None => parse_side_effects(predicate, network)?,
    };
    ApprovalReason::new(payment_id, UnpricedEffects::new(effects))
}

fn parse_submission(text: &str) -> Option<UnpricedEffect> {
    let (subject, id) = text.strip_suffix(", which sentinel cannot price")?.rsplit_once(' ')?;
    if subject == "transaction" {
        return Some(UnpricedEffect::Transaction { transaction_id: id.to_owned() });
    }
    let method = subject.strip_prefix("the ")?.strip_suffix(" call")?;
    Some(UnpricedEffect::RpcCall { method: method.to_owned(), call_hash: id.parse().ok()? })
}

/// Parses clauses that are joined by "and". It does not split on that word, since a token's symbol may contain it.
fn parse_side_effects(mut text: &str, network: &str) -> Option<Vec<UnpricedEffect>> {
    let mut effects = Vec::new();
    loop {
        let (effect, remainder) = parse_clause(text.strip_prefix("also ").unwrap_or(text), network)?;
        effects.push(effect);
        if remainder.is_empty() {
            return Some(effects);
        }
        text = remainder.strip_prefix(" and ")?;
    }
}

/// Returns the effect at the start of `text`, and the text after it.
fn parse_clause<'a>(text: &'a str, network: &str) -> Option<(UnpricedEffect, &'a str)> {
    if let Some(text) = text.strip_prefix("lets Permit2 spend ") {
        return parse_allowance(text, network);
    }
    if let Some(text) = text.strip_prefix("carries a token permit from the smart wallet ") {
        let (owner, remainder) = text.split_once(", which sentinel cannot check")?;
        return Some((UnpricedEffect::SmartWalletPermit { owner: owner.parse().ok()? }, remainder));
    }
    if let Some(text) = text.strip_prefix("pays a priority fee of up to ") {
        let (lamports, remainder) = text.split_once(" lamports")?;
        return Some((UnpricedEffect::PriorityFee { lamports: lamports.parse().ok()? }, remainder));
    }
    let constant_clauses = [
        ("carries an approval with an unusually high network fee", UnpricedEffect::HighApprovalFee),
        ("pays a network fee that may be above 0.01 USD", UnpricedEffect::HighTempoFee),
        ("pays the rent of a channel in SOL", UnpricedEffect::ChannelRent),
    ];
    constant_clauses.into_iter().find_map(|(clause, effect)| Some((effect, text.strip_prefix(clause)?)))
}

fn parse_allowance<'a>(text: &'a str, network: &str) -> Option<(UnpricedEffect, &'a str)> {
    let (amount, text) = text.split_once(" of ")?;
    let (payer, text) = text.split_once("'s ")?;
    let (symbol, remainder) = text.split_once(&format!(" on {network}"))?;
    let amount = if amount == "any amount" { U256::MAX } else { amount.strip_suffix(" atomic units")?.parse().ok()? };
    let effect = UnpricedEffect::Permit2Allowance {
        amount,
        payer: payer.to_owned(),
        symbol: symbol.to_owned(),
        network: network.to_owned(),
    };
    Some((effect, remainder))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse_binding_value(message: &str) -> Option<Value> {
        parse_message(message, "eip155:1").map(|reason| reason.to_binding_value())
    }

    #[test]
    fn compound_messages_keep_every_parameter() {
        let solana =
            "This payment also pays a priority fee of up to 7 lamports and also pays the rent of a channel in SOL.";
        assert_eq!(parse_binding_value(solana), Some(json!([["priority_fee", "7"], ["channel_rent"]])));

        let permit2 = "Payment 12 for this same purchase has left, and nothing was delivered. Another could pay twice. \
            This payment also lets Permit2 spend any amount of 0xA's A and B on eip155:1 \
            and lets Permit2 spend 5 atomic units of 0xA's A and B on eip155:1 \
            and carries an approval with an unusually high network fee.";
        let expected = json!([
            ["unresolved_payment", "12"],
            ["permit2_allowance", U256::MAX.to_string(), "0xA", "A and B", "eip155:1"],
            ["permit2_allowance", "5", "0xA", "A and B", "eip155:1"],
            ["high_approval_fee"],
        ]);
        assert_eq!(parse_binding_value(permit2), Some(expected));
    }

    #[test]
    fn rejects_message_with_unknown_clause() {
        for message in [
            "",
            "This payment .",
            "This payment also pays the rent of a channel in SOL and burns a token.",
            "This payment also lets Permit2 spend 5 atomic units of 0xA's USDC on eip155:10.",
            "This payment sends the sendBundle call 0x12, which sentinel cannot price.",
            "Payment 12 for this same purchase has left, and nothing was delivered. Another could pay twice. More.",
        ] {
            assert_eq!(parse_binding_value(message), None, "{message}");
        }
    }
}
