//! Spend mandates: signed authorizations for one agent to spend up to a cap, within a scope and a validity period.
//!
//! No field defaults to unlimited. A zero amount is invalid, and a list matches everything only if it is `*`.

pub mod document;
pub mod draft;
pub mod lookup;
#[cfg(test)]
mod tests;

use alloy_primitives::{Address, B256};
use jiff::Timestamp;
use sentinel_util::text::quote_untrusted;

use self::document::SpendMandate;
use crate::{
    asset::to_caip2,
    catalog::ServiceCategory,
    eip712,
    host::{Host, HostPattern, HostSet},
    money::Usd,
    payment::external_receipt::normalize_id,
    policy::{AgentName, Policy},
};

/// The scope entry that matches every value.
pub const WILDCARD: &str = "*";
const MAX_LIST_ENTRIES: usize = 1000;

/// The reason that a mandate cannot be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum MandateError {
    /// The document cannot be parsed, for this reason.
    #[error("it is not a mandate: {0}")]
    Malformed(String),
    /// A field has an invalid value.
    #[error("{field}: {reason}")]
    InvalidField {
        /// The field's name in the document.
        field: &'static str,
        /// The reason that the value is invalid.
        reason: String,
    },
    /// The document has no signature.
    #[error("it has no signature")]
    Unsigned,
    /// No signer can be recovered from the signature.
    #[error("its signature is malformed")]
    InvalidSignature,
}

/// A validated mandate with its recovered signer. The signer is not necessarily trusted.
#[derive(Clone, Debug)]
pub struct Mandate {
    /// The EIP-712 digest in hex. Signatures are malleable, so they cannot serve as identifiers.
    pub id: String,
    /// The address recovered from the signature.
    pub signer: Address,
    /// The signed message.
    pub message: SpendMandate,
    /// The agent that may spend under the mandate.
    pub agent: AgentName,
    /// The limit on a single payment.
    pub max_per_request: Usd,
    /// The limit on all payments together.
    pub cap: Usd,
    /// The inclusive start of the validity period.
    pub not_before: Timestamp,
    /// The exclusive end of the validity period.
    pub expiry: Timestamp,
    /// The hosts in scope. In this list and the next two, `None` matches everything.
    domains: Option<HostSet>,
    categories: Option<Vec<ServiceCategory>>,
    payees: Option<Vec<String>>,
}

/// The properties of a payment that are compared with a mandate's scope. A `None` matches only `*`.
#[derive(Clone, Copy)]
pub struct MandateSubject<'a> {
    /// The host that is paid.
    pub host: &'a Host,
    /// The catalog category of the service.
    pub category: Option<&'a ServiceCategory>,
    /// The CAIP-2 network of the payment.
    pub network: Option<&'a str>,
    /// The payee's address.
    pub pay_to: Option<&'a str>,
    /// Whether a network attacker could impersonate the host.
    pub is_spoofable: bool,
}

/// The reason that a mandate currently authorizes no payment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidReason {
    /// The recovered signer is not in `payments.mandate_signers`.
    #[error("it was altered, or its signer is not in payments.mandate_signers")]
    UntrustedSigner,
    /// The owner revoked the mandate.
    #[error("it has been revoked")]
    Revoked,
    /// The validity period has ended.
    #[error("it has expired")]
    Expired,
    /// The validity period has not started.
    #[error("it is not valid yet")]
    NotYetValid,
    /// Spending has reached the cap.
    #[error("its cap has been spent")]
    CapExhausted,
}

impl Mandate {
    /// Recovers the signer from `signature`, and validates `message`.
    pub(crate) fn from_signed_message(message: SpendMandate, signature: &[u8]) -> Result<Self, MandateError> {
        let signer = eip712::recover_message_signer(&message, signature).ok_or(MandateError::InvalidSignature)?;
        Self::new(message, signer)
    }

    /// Validates the fields of `message`. The caller must already have verified that `signer` signed it.
    pub fn new(message: SpendMandate, signer: Address) -> Result<Self, MandateError> {
        let build_error = |field, reason: &str| MandateError::InvalidField { field, reason: reason.into() };
        let parse_amount = |field, micros| match Usd::from_micros_u256(micros) {
            Usd::ZERO => Err(build_error(field, "it is zero, which would allow nothing")),
            usd => Ok(usd),
        };
        let parse_time = |field, second: u64| {
            let time = second.try_into().ok().and_then(|second| Timestamp::from_second(second).ok());
            time.ok_or_else(|| build_error(field, "it is not a time in Unix seconds"))
        };
        if message.expiry <= message.notBefore {
            return Err(build_error("expiry", "it is not after notBefore"));
        }
        if message.network != WILDCARD && !to_caip2(&message.network).contains(':') {
            let reason = format!("{} is not a network, such as eip155:8453 or base", quote_untrusted(&message.network));
            return Err(build_error("network", &reason));
        }
        Ok(Self {
            id: format_mandate_id(eip712::hash_message(&message)),
            signer,
            agent: message.agent.parse::<AgentName>().map_err(|error| build_error("agent", &error.to_string()))?,
            cap: parse_amount("capMicroUsd", message.capMicroUsd)?,
            max_per_request: parse_amount("maxPerRequestMicroUsd", message.maxPerRequestMicroUsd)?,
            not_before: parse_time("notBefore", message.notBefore)?,
            expiry: parse_time("expiry", message.expiry)?,
            domains: parse_scope_list("domains", &message.domains, str::parse::<HostPattern>)?.map(HostSet::from),
            categories: parse_scope_list("categories", &message.categories, str::parse)?,
            payees: parse_scope_list("payees", &message.payees, parse_payee)?,
            message,
        })
    }

    /// Returns the reason that the mandate is invalid at `now`, if any. Revocation and spending are recorded in the
    /// ledger, and are not checked here.
    pub fn find_invalid_reason(&self, policy: &Policy, now: Timestamp) -> Option<InvalidReason> {
        if !policy.payments.mandate_signers.contains(&self.signer) {
            Some(InvalidReason::UntrustedSigner)
        } else if now >= self.expiry {
            Some(InvalidReason::Expired)
        } else if now < self.not_before {
            Some(InvalidReason::NotYetValid)
        } else {
            None
        }
    }

    /// Returns whether `subject` is within the mandate's scope.
    pub fn matches_subject(&self, subject: MandateSubject) -> bool {
        let network = &self.message.network;
        let has_category = |listed: &Vec<_>| subject.category.is_some_and(|category| listed.contains(category));
        // If the host can be impersonated, only an explicit payee identifies the recipient.
        let has_payee = match &self.payees {
            Some(listed) => subject.pay_to.is_some_and(|pay_to| listed.contains(&normalize_id(pay_to))),
            None => !subject.is_spoofable,
        };
        self.domains.as_ref().is_none_or(|domains| domains.matches_host(subject.host))
            && self.categories.as_ref().is_none_or(has_category)
            && (network == WILDCARD || subject.network == Some(to_caip2(network)))
            && has_payee
    }
}

pub(crate) fn format_mandate_id(digest: B256) -> String {
    alloy_primitives::hex::encode(digest)
}

/// Parses the `entries` of the list `field`, and returns `None` for the wildcard.
fn parse_scope_list<T, E: ToString>(
    field: &'static str,
    entries: &[String],
    parse_entry: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<Vec<T>>, MandateError> {
    let parsed = match entries {
        [] => Err(format!("it is empty; name what it covers, or \"{WILDCARD}\" for all")),
        [entry] if entry == WILDCARD => Ok(None),
        _ if entries.len() > MAX_LIST_ENTRIES => Err(format!("it has more than {MAX_LIST_ENTRIES} entries")),
        _ => entries.iter().map(|entry| parse_entry(entry).map(Some).map_err(|error| error.to_string())).collect(),
    };
    parsed.map_err(|reason| MandateError::InvalidField { field, reason })
}

/// The error for a payee that is not an address. Holds the input.
#[derive(Debug, thiserror::Error)]
#[error("{} is not an EVM or a Solana address", quote_untrusted(.0))]
struct InvalidPayeeError(String);

fn parse_payee(text: &str) -> Result<String, InvalidPayeeError> {
    let is_evm = text.starts_with("0x") && text.parse::<Address>().is_ok();
    let is_address = is_evm || text.parse::<solana_address::Address>().is_ok();
    is_address.then(|| normalize_id(text)).ok_or_else(|| InvalidPayeeError(text.to_owned()))
}
