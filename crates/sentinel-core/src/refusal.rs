//! Refusals: errors with a stable code, a message and a hint that a model can act on.
//!
//! No hint names a command or a setting, because the agent reads it and must not override its owner's policy.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The outcome of a policy check, ordered from least to most strict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PolicyDecision {
    /// The request may proceed.
    Allow,
    /// The request may proceed only with the owner's approval.
    ApprovalRequired,
    /// The request is rejected, and no approval can override that.
    Block,
}

impl PolicyDecision {
    /// Returns the serialized name.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::ApprovalRequired => "approval_required",
            Self::Block => "block",
        }
    }
}

const HINT_REQUEST_APPROVAL: &str = "Ask the owner to approve this payment, then retry.";
const HINT_USE_OTHER_SERVICE: &str = "Do not retry. Use another service, or tell the owner.";
const HINT_CHOOSE_LOWER_PRICE: &str = "Do not retry at this price. Choose something cheaper, or tell the owner.";
const HINT_WAIT_FOR_BUDGET_RESET: &str =
    "Do not retry today. The budget renews at 00:00 UTC; tell the owner if the task cannot wait.";
const HINT_SIGN_NEW_OFFER: &str =
    "Request the resource again without a payment, and sign exactly one of the offers that come back.";
const HINT_USE_SUPPORTED_PAYMENT: &str = "Pay with x402 or an MPP charge, in a known stablecoin, or tell the owner.";
const HINT_RETRY_LATER: &str = "Nothing was sent. Wait, then retry.";
const HINT_PAYMENTS_SUSPENDED: &str = "Nothing was sent. Free requests still work. Tell the owner before paying again.";
const HINT_MODEL_BUDGET_EXHAUSTED: &str = "Do not retry. Tell the owner that this run has no model budget left.";
const HINT_USE_PRICED_MODEL: &str =
    "Do not retry. Call a model that has a price, or ask the owner to give this one a price.";
const HINT_USE_METERED_CALL: &str =
    "Do not retry this way. Make an ordinary call that names one model and waits for its reply.";

/// The constant properties of a [`RefusalCode`].
struct CodeProperties {
    name: &'static str,
    decision: PolicyDecision,
    hint: &'static str,
}

/// Defines [`RefusalCode`] from rows of a variant, its serialized name, its [`PolicyDecision`] and its hint.
macro_rules! define_refusal_codes {
    ($($(#[$doc:meta])* $variant:ident $name:literal $decision:ident $hint:ident,)*) => {
        /// The reason for a refusal. The serialized names are part of the public interface.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
        pub enum RefusalCode {
            $($(#[$doc])* #[serde(rename = $name)] $variant,)*
        }

        impl RefusalCode {
            /// All codes, in declaration order.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            fn get_properties(self) -> CodeProperties {
                match self {
                    $(Self::$variant => {
                        CodeProperties { name: $name, decision: PolicyDecision::$decision, hint: $hint }
                    })*
                }
            }
        }
    };
}

define_refusal_codes! {
    /// The host is on a deny list.
    HostDenied "host_denied" Block HINT_USE_OTHER_SERVICE,
    /// The policy blocks unknown hosts, and the host is not on an allow list.
    HostNotAllowed "host_not_allowed" Block HINT_USE_OTHER_SERVICE,
    /// The host resolves to a non-public address.
    PrivateAddress "private_address" Block HINT_USE_OTHER_SERVICE,
    /// The destination is sentinel's own admin port.
    AdminPort "admin_port" Block HINT_USE_OTHER_SERVICE,
    /// The request rate limit is exceeded.
    RequestRateExceeded "request_rate_exceeded" Block HINT_RETRY_LATER,
    /// The payment rate limit is exceeded.
    PaymentRateExceeded "payment_rate_exceeded" Block HINT_RETRY_LATER,
    /// The payment cannot be parsed.
    PaymentMalformed "payment_malformed" Block HINT_SIGN_NEW_OFFER,
    /// Servers could interpret the payment differently, or its unsigned fields contradict the signed ones.
    PaymentAmbiguous "payment_ambiguous" Block HINT_SIGN_NEW_OFFER,
    /// Sentinel cannot meter this form of payment.
    PaymentUnsupported "payment_unsupported" Block HINT_USE_SUPPORTED_PAYMENT,
    /// The asset registry has no token on the payment's network.
    UnknownNetwork "unknown_network" Block HINT_USE_SUPPORTED_PAYMENT,
    /// The payment's token is not in the asset registry.
    UnknownAsset "unknown_asset" Block HINT_USE_SUPPORTED_PAYMENT,
    /// The signature does not cover the stated terms.
    SignatureMismatch "signature_mismatch" Block HINT_SIGN_NEW_OFFER,
    /// The payment can be verified only against a challenge, and no matching challenge was seen.
    ChallengeNotSeen "challenge_not_seen" Block HINT_SIGN_NEW_OFFER,
    /// The authorization has already been used.
    AuthorizationReused "authorization_reused" Block HINT_SIGN_NEW_OFFER,
    /// The ledger cannot record the payment.
    LedgerUnavailable "ledger_unavailable" Block HINT_PAYMENTS_SUSPENDED,
    /// The owner has paused all payments.
    Paused "paused" Block HINT_PAYMENTS_SUSPENDED,
    /// The amount exceeds the per-request limit.
    PerRequestExceeded "per_request_exceeded" Block HINT_CHOOSE_LOWER_PRICE,
    /// The payment would exceed the daily budget.
    DailyBudgetExceeded "daily_budget_exceeded" Block HINT_WAIT_FOR_BUDGET_RESET,
    /// The payment would exceed the agent's daily budget.
    AgentBudgetExceeded "agent_budget_exceeded" Block HINT_WAIT_FOR_BUDGET_RESET,
    /// The payment would exceed the budget of a run.
    RunBudgetExceeded "run_budget_exceeded" Block HINT_CHOOSE_LOWER_PRICE,
    /// The daily model budget does not cover the call.
    ModelBudgetExceeded "model_budget_exceeded" Block HINT_WAIT_FOR_BUDGET_RESET,
    /// The agent's daily model budget does not cover the call.
    AgentModelBudgetExceeded "agent_model_budget_exceeded" Block HINT_WAIT_FOR_BUDGET_RESET,
    /// The model budget of a run does not cover the call.
    RunModelBudgetExceeded "run_model_budget_exceeded" Block HINT_MODEL_BUDGET_EXHAUSTED,
    /// The model has no price.
    ModelUnpriced "model_unpriced" Block HINT_USE_PRICED_MODEL,
    /// The usage of this kind of model call cannot be metered.
    ModelUnmetered "model_unmetered" Block HINT_USE_METERED_CALL,
    /// The host's RouteScore is below `block_below`.
    ScoreTooLow "score_too_low" Block HINT_USE_OTHER_SERVICE,
    /// The signature stays valid for longer than `max_validity`.
    ValidityTooLong "validity_too_long" Block HINT_USE_OTHER_SERVICE,
    /// The signed amount exceeds the price in the challenge.
    AboveQuote "above_quote" Block HINT_SIGN_NEW_OFFER,
    /// The owner denied the approval request.
    ApprovalDenied "approval_denied" Block HINT_USE_OTHER_SERVICE,
    /// Too many approval requests are pending.
    TooManyApprovalRequests "too_many_asks" Block HINT_PAYMENTS_SUSPENDED,
    /// The amount exceeds `approval_above`.
    ApprovalThreshold "approval_threshold" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The amount exceeds the per-request trial limit for unknown hosts.
    UnknownTrialExceeded "unknown_trial_exceeded" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The payment would exceed the daily trial budget that unknown hosts share.
    TrialPoolExhausted "trial_pool_exhausted" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The policy requires approval for every host that is not trusted.
    HostUntrusted "host_untrusted" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The host's RouteScore is below `approval_below`.
    ScoreLow "score_low" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The host has been paid before, but never at this address.
    PayeeChanged "payee_changed" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// An earlier payment for the same purchase was sent, and nothing was delivered.
    PaymentUnresolved "payment_unresolved" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The payment has effects that cannot be priced.
    PaymentUnpriced "payment_unpriced" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The policy requires a mandate, and none covers the payment.
    MandateRequired "mandate_required" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The amount exceeds the mandate's per-request limit.
    MandatePerRequestExceeded "mandate_per_request_exceeded" ApprovalRequired HINT_REQUEST_APPROVAL,
    /// The payment would exceed the mandate's lifetime cap.
    MandateExhausted "mandate_exhausted" ApprovalRequired HINT_REQUEST_APPROVAL,
}

impl RefusalCode {
    /// Returns the serialized name.
    pub fn as_str(self) -> &'static str {
        self.get_properties().name
    }

    /// Returns whether this code blocks a request or requires approval.
    pub fn decision(self) -> PolicyDecision {
        self.get_properties().decision
    }

    /// Returns a refusal with this code and `message`.
    pub fn with_message(self, message: impl Into<String>) -> Refusal {
        Refusal { code: self, message: message.into(), approval_id: None, alternatives: Vec::new() }
    }
}

/// The rejection of a request or a payment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    /// The machine-readable reason.
    pub code: RefusalCode,
    /// The explanation for the agent and the owner.
    pub message: String,
    /// The id of the approval request, once one has been created.
    pub approval_id: Option<String>,
    /// Services in the same category that need no approval, each with its price and score.
    #[serde(default)]
    pub alternatives: Vec<String>,
}

impl Refusal {
    /// Returns whether this refusal is a block or requires approval.
    pub fn decision(&self) -> PolicyDecision {
        self.code.decision()
    }

    /// Returns whether the owner's approval can override this refusal.
    pub fn requires_approval(&self) -> bool {
        self.decision() == PolicyDecision::ApprovalRequired
    }

    /// Returns the advice on what the agent should do next, including any alternative services.
    pub fn format_hint(&self) -> String {
        let hint = match &self.approval_id {
            Some(id) if self.requires_approval() => format!("Ask the owner to approve request {id}, then retry."),
            _ => self.code.get_properties().hint.to_owned(),
        };
        if self.alternatives.is_empty() {
            return hint;
        }
        format!("{hint} Similar services that need no approval: {}.", self.alternatives.join("; "))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Refusal {}
