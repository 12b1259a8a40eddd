//! Decodes an x402 payment of version 1 or 2, and verifies what it can transfer.
//!
//! Only parts of `payload` are signed. `accepted` is an unsigned echo of the offer: it suggests a chain and a token,
//! which the signature then proves, and it must agree with what was signed.

pub(super) mod allowance_extensions;
mod batch;
mod capture;
mod exact;
mod gateway;
mod requirements;
mod svm;
mod svm_channel;
pub(super) mod upto;

use base64::{Engine, engine::general_purpose::STANDARD_PAD_INDIFFERENT};
use sentinel_util::text::quote_untrusted;

pub(super) use self::requirements::{PaymentRequirements, parse_version};
pub use self::{
    capture::EscrowTerms,
    requirements::{PaymentMechanism, SigningDomain, TransferMethod},
};
use super::{
    Payment,
    authorization::DomainHints,
    chain::KnownChain,
    challenge::Offer,
    json::{JsonFields, StrictJson, refuse_ambiguous, refuse_malformed},
    signed::SignedPayment,
};
pub use super::{json::refuse_unsupported, solana::SolanaRecipient};
use crate::{
    asset::{AssetRegistry, to_caip2},
    refusal::Refusal,
};

/// The maximum size of a payment. Real payments are 0.6 to 3.5 kB long.
pub const MAX_PAYMENT_BYTES: usize = 64 * 1024;

/// The keys from which a server infers the form of a payload.
const PAYLOAD_TYPE_KEYS: [&str; 10] = [
    "authorization",
    "permit2Authorization",
    "transaction",
    "openTransaction",
    "deposit",
    "voucher",
    "channelConfig",
    "claims",
    "permissionContext",
    "delegationManager",
];

/// Decodes the base64 `value` of an x402 header. `recent_offers` holds the offers that the host made recently.
pub fn decode_header(value: &[u8], assets: &AssetRegistry, recent_offers: &[Offer]) -> Result<Payment, Refusal> {
    let json = decode_standard_base64(check_payment_size(value)?)
        .ok_or_else(|| refuse_malformed("it is not standard base64"))?;
    decode_payment(&json, assets, recent_offers)
}

/// Decodes, verifies and prices the payment in `json`. `recent_offers` holds the offers that the host made recently.
pub fn decode_payment(json: &[u8], assets: &AssetRegistry, recent_offers: &[Offer]) -> Result<Payment, Refusal> {
    let json = StrictJson::parse(check_payment_size(json)?)?;
    let root = JsonFields::from_json(&json, "payment")?;
    let version = parse_version(root)?.ok_or_else(|| root.build_field_error("x402Version", "is missing"))?;
    let echo = root.get_optional_object("accepted")?;
    let scheme_name = get_consistent_field(root, echo, "scheme", |scheme| scheme)?;
    let network = get_consistent_field(root, echo, "network", to_caip2)?;
    let (scheme, chain) = X402Scheme::resolve(scheme_name, network, version, assets)?;
    let payload = root.get_object("payload")?;
    let accepted = root.get_object_or_empty("accepted")?;
    // A v1 payment does not repeat its offer, so only its signature states the terms.
    let requirements = echo.map(|echo| PaymentRequirements::parse(echo, version, assets)).transpose()?;

    let token = requirements.as_ref().map(|requirements| requirements.asset.clone());
    let hints = DomainHints { chain, token, domain: requirements::parse_stated_domain(accepted)?, recent_offers };
    let envelope = X402Envelope { payload, accepted, extra: accepted.get_object_or_empty("extra")?, hints };
    let signed = match (scheme, requirements.as_ref().map(|requirements| &requirements.mechanism)) {
        (_, Some(PaymentMechanism::Gateway(domain))) => gateway::decode_payload(&envelope, domain),
        (_, Some(PaymentMechanism::AuthCapture(_, escrow))) => capture::decode_payload(&envelope, escrow),
        (X402Scheme::AuthCapture, _) => Err(root.build_field_error("accepted", "is missing")),
        (X402Scheme::Exact, mechanism) if chain.is_solana() => svm::decode_exact_payload(&envelope, mechanism),
        (X402Scheme::Upto, _) if chain.is_solana() => svm::decode_upto_payload(&envelope),
        (X402Scheme::Exact, _) => exact::decode_payload(&envelope),
        (X402Scheme::Upto, _) => upto::decode_payload(&envelope),
        (X402Scheme::BatchSettlement, _) => batch::decode_payload(&envelope),
    }?;
    if let Some(requirements) = &requirements {
        check_signed_terms(&signed, requirements, accepted)?;
    }

    let mut payment = signed.into_payment("x402", Some(version), scheme.as_str());
    allowance_extensions::add_to_payment(&mut payment, root.get_object_or_empty("extensions")?, &envelope.hints)?;
    Ok(payment)
}

/// Checks that `signed` has the amount, payee and token of `requirements`, which were parsed from `accepted`.
fn check_signed_terms(
    signed: &SignedPayment,
    requirements: &PaymentRequirements,
    accepted: JsonFields,
) -> Result<(), Refusal> {
    let terms = &signed.terms;
    // A channel's offer states the price of one request, which need not equal a deposit or a cumulative voucher.
    if let Some(amount) = requirements.amount
        && signed.channel_update.is_none()
        && amount != terms.atomic_amount
    {
        return Err(refuse_ambiguous(format_args!(
            "{} was signed, but the accepted amount is {amount}",
            terms.atomic_amount
        )));
    }
    if requirements.payee.as_ref() != Some(&terms.pay_to) {
        accepted.check_matches_signed("payTo", &terms.pay_to)?;
    }
    accepted.check_matches_signed("asset", &terms.asset.address)
}

/// The x402 schemes that sentinel can meter.
#[derive(Clone, Copy, PartialEq)]
enum X402Scheme {
    Exact,
    Upto,
    AuthCapture,
    BatchSettlement,
}

impl X402Scheme {
    /// Returns the scheme called `name` and the chain of `network`, if sentinel can meter them in x402 `version`.
    fn resolve<'a>(
        name: &str,
        network: &str,
        version: u8,
        assets: &'a AssetRegistry,
    ) -> Result<(Self, KnownChain<'a>), Refusal> {
        let schemes = [Self::Exact, Self::Upto, Self::AuthCapture, Self::BatchSettlement];
        let scheme = schemes.into_iter().find(|scheme| scheme.as_str() == name);
        let scheme = scheme.ok_or_else(|| refuse_unsupported(&format!("the x402 scheme {}", quote_untrusted(name))))?;
        let chain = KnownChain::from_network(network, assets)?;
        if chain.is_solana() && !matches!(scheme, Self::Exact | Self::Upto) {
            return Err(refuse_unsupported(&format!("the x402 scheme {} on Solana", quote_untrusted(name))));
        }
        if version == 1 && scheme != Self::Exact {
            return Err(refuse_unsupported(&format!("the scheme {} in x402 version 1", quote_untrusted(name))));
        }
        Ok((scheme, chain))
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Exact => "exact",
            Self::Upto => "upto",
            Self::AuthCapture => "auth-capture",
            Self::BatchSettlement => "batch-settlement",
        }
    }
}

/// The parts of a payment that a scheme's decoder needs. `accepted` and `extra` are empty if the payment omits them.
struct X402Envelope<'a> {
    payload: JsonFields<'a>,
    accepted: JsonFields<'a>,
    extra: JsonFields<'a>,
    hints: DomainHints<'a>,
}

impl<'a> X402Envelope<'a> {
    /// Returns the payload. Fails if it has any of [`PAYLOAD_TYPE_KEYS`] other than `allowed_keys`.
    fn get_checked_payload(&self, allowed_keys: &[&str]) -> Result<JsonFields<'a>, Refusal> {
        self.payload.reject_keys(PAYLOAD_TYPE_KEYS.into_iter().filter(|key| !allowed_keys.contains(key)))?;
        Ok(self.payload)
    }
}

/// The fields of an authorization of either kind.
enum AuthorizationFields<'a> {
    Eip3009(JsonFields<'a>),
    Permit2(JsonFields<'a>),
}

impl<'a> AuthorizationFields<'a> {
    /// Returns the member `eip3009_key` or `permit2Authorization` of `parent`, which must have exactly one of them.
    fn from_parent(parent: JsonFields<'a>, eip3009_key: &'static str) -> Result<Self, Refusal> {
        match (parent.get(eip3009_key)?, parent.get("permit2Authorization")?) {
            (Some(_), Some(_)) => {
                Err(refuse_ambiguous(format_args!("it holds both {eip3009_key} and permit2Authorization")))
            }
            (None, Some(_)) => parent.get_object("permit2Authorization").map(Self::Permit2),
            (_, None) => parent.get_object(eip3009_key).map(Self::Eip3009),
        }
    }
}

/// Returns `payment`, or a refusal if it exceeds [`MAX_PAYMENT_BYTES`].
pub(super) fn check_payment_size(payment: &[u8]) -> Result<&[u8], Refusal> {
    if payment.len() > MAX_PAYMENT_BYTES {
        return Err(refuse_malformed(format_args!("it is longer than {MAX_PAYMENT_BYTES} bytes")));
    }
    Ok(payment)
}

/// Decodes base64 in the standard alphabet, with or without padding.
pub fn decode_standard_base64(value: &[u8]) -> Option<Vec<u8>> {
    STANDARD_PAD_INDIFFERENT.decode(value).ok()
}

/// Returns the normalized value of `key`, which version 1 states in `root` and version 2 in `accepted`. If both state
/// it, they must agree.
fn get_consistent_field<'a>(
    root: JsonFields<'a>,
    accepted: Option<JsonFields<'a>>,
    key: &str,
    normalize: fn(&str) -> &str,
) -> Result<&'a str, Refusal> {
    let echoed = accepted.map(|accepted| accepted.get_string(key)).transpose()?.map(normalize);
    match (root.get_optional_string(key)?.map(normalize), echoed) {
        (Some(stated), Some(echoed)) if stated != echoed => {
            Err(refuse_ambiguous(format_args!("{key} and accepted.{key} differ")))
        }
        (stated, echoed) => stated.or(echoed).ok_or_else(|| root.build_field_error(key, "is missing")),
    }
}
