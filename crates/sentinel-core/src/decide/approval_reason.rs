//! Describes why a payment requires its own approval, which no rule, mandate or allowance can replace.

use serde_json::{Value, json};

use crate::{
    payment::unpriced::{UnpricedEffect, UnpricedEffects},
    refusal::{Refusal, RefusalCode},
};

/// The reason that no rule, mandate or allowance can admit a payment. At least one field is set.
///
/// The approval is bound to these values. The refusal message is formatted from them, and may be reworded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApprovalReason {
    /// An earlier payment for the same purchase that was sent and not delivered.
    unresolved_payment_id: Option<i64>,
    /// The side effects of the payment whose cost is not included in its amount.
    unpriced_effects: Option<UnpricedEffects>,
}

impl ApprovalReason {
    /// Returns `None` if both arguments are `None`.
    pub fn new(unresolved_payment_id: Option<i64>, unpriced_effects: Option<UnpricedEffects>) -> Option<Self> {
        if unresolved_payment_id.is_none() && unpriced_effects.is_none() {
            return None;
        }
        Some(Self { unresolved_payment_id, unpriced_effects })
    }

    /// Formats the refusal that the agent and the owner read.
    pub(crate) fn to_refusal(&self) -> Refusal {
        let mut sentences = Vec::new();
        if let Some(id) = self.unresolved_payment_id {
            sentences.push(format!(
                "Payment {id} for this same purchase was sent, and nothing was delivered. Another could pay twice."
            ));
        }
        if let Some(effects) = &self.unpriced_effects {
            sentences.push(format!("This payment {effects}."));
        }
        let code = if self.unresolved_payment_id.is_some() {
            RefusalCode::PaymentUnresolved
        } else {
            RefusalCode::PaymentUnpriced
        };
        code.with_message(sentences.join(" "))
    }

    /// Returns a list with the key and the parameters of each part of the reason.
    ///
    /// Stored approvals hold a hash of this value, so changing it requires a ledger migration.
    pub fn to_binding_value(&self) -> Value {
        let unresolved = self.unresolved_payment_id.map(|id| json!(["unresolved_payment", id.to_string()]));
        let effects = self.unpriced_effects.iter().flat_map(UnpricedEffects::as_slice);
        unresolved.into_iter().chain(effects.map(UnpricedEffect::to_binding_value)).collect()
    }
}
