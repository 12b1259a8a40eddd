//! The `auth-capture` scheme. The signature pays a collector contract, which accepts it only for the escrow terms that
//! hash to its nonce. Recomputing that hash proves the payee.

use alloy_primitives::{Address, B256, U256, address, aliases::U48, keccak256, ruint::UintTryFrom};
use alloy_sol_types::{SolStruct, SolValue, sol};
use sentinel_util::text::quote_untrusted;

use super::{AuthorizationFields, X402Envelope};
use crate::{
    payment::{
        authorization::{Eip3009Authorization, EvmSignature, Permit2Authorization},
        json::{JsonFields, refuse_ambiguous, refuse_malformed, refuse_unsupported},
        signed::SignedPayment,
    },
    refusal::Refusal,
};

/// The maximum fee in basis points. With a higher fee, an address other than `payTo` could receive most of the payment.
const MAX_FEE_BPS: u16 = 5_000;

/// The contract addresses of one version of the escrow.
#[derive(Debug, PartialEq, Eq)]
struct EscrowDeployment {
    escrow: Address,
    eip3009_collector: Address,
    permit2_collector: Address,
}

/// The deployments of version 1.1, which is the default, and version 1.0.
const DEPLOYMENTS: [EscrowDeployment; 2] = [
    EscrowDeployment {
        escrow: address!("0xf96815976523E00e65Be8f34cA5e64b4f41EB19c"),
        eip3009_collector: address!("0x8612dfdc421f80336cd14E8EF9cb1E765dB5ab88"),
        permit2_collector: address!("0xD69831Aed5bfe262067ec4c751f4F830EcdD446e"),
    },
    EscrowDeployment {
        escrow: address!("0xBdEA0D1bcC5966192B070Fdf62aB4EF5b4420cff"),
        eip3009_collector: address!("0x0E3dF9510de65469C4518D7843919c0b8C7A7757"),
        permit2_collector: address!("0x992476B9Ee81d52a5BdA0622C333938D0Af0aB26"),
    },
];

sol! {
    struct PaymentInfo {
        address operator;
        address payer;
        address receiver;
        address token;
        uint120 maxAmount;
        uint48 preApprovalExpiry;
        uint48 authorizationExpiry;
        uint48 refundExpiry;
        uint16 minFeeBps;
        uint16 maxFeeBps;
        address feeReceiver;
        uint256 salt;
    }

    struct x402AuthCaptureSaltBinding {
        address receiverAuthorizer;
        address policy;
        uint256 saltNonce;
    }

    struct PermitTransferFrom {
        TokenPermissions permitted;
        address spender;
        uint256 nonce;
        uint256 deadline;
    }

    struct TokenPermissions {
        address token;
        uint256 amount;
    }
}

/// The escrow parameters of an `auth-capture` offer, which the payment's nonce commits to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EscrowTerms {
    deployment: &'static EscrowDeployment,
    receiver: Address,
    operator: Address,
    capture_deadline: U48,
    refund_deadline: U48,
    min_fee_bps: u16,
    max_fee_bps: u16,
    fee_receiver: Address,
    /// Zero if the offer names none.
    receiver_authorizer: Address,
    /// Zero if the offer names none.
    policy: Address,
}

impl EscrowTerms {
    /// Parses the terms in `offer`. Refuses an unknown escrow, and a fee that may exceed [`MAX_FEE_BPS`].
    pub(super) fn parse(offer: JsonFields) -> Result<Self, Refusal> {
        let extra = offer.get_object_or_empty("extra")?;
        let parse_address_or_zero = |key| match extra.get_optional_string(key)? {
            None | Some("") => Ok(Address::ZERO),
            Some(_) => extra.get_address(key),
        };
        let terms = Self {
            deployment: find_deployment(extra)?,
            receiver: offer.get_address("payTo")?,
            operator: extra.get_address("captureAuthorizer")?,
            capture_deadline: extra.get_integer("captureDeadline")?,
            refund_deadline: extra.get_integer("refundDeadline")?,
            min_fee_bps: extra.get_integer("minFeeBps")?,
            max_fee_bps: extra.get_integer("maxFeeBps")?,
            fee_receiver: extra.get_address("feeRecipient")?,
            receiver_authorizer: parse_address_or_zero("receiverAuthorizer")?,
            policy: parse_address_or_zero("policy")?,
        };
        if terms.max_fee_bps > MAX_FEE_BPS {
            return Err(refuse_unsupported("an auth-capture payment whose fee may be more than half of it"));
        }
        Ok(terms)
    }
}

/// A verified transfer to a collector, with the signed values that the escrow terms are checked against.
struct CollectorTransfer {
    signed: SignedPayment,
    collector: Address,
    nonce: B256,
    deadline: U256,
}

/// Verifies the payload's authorization, and checks that its nonce is the hash of `escrow`.
pub(super) fn decode_payload(envelope: &X402Envelope, escrow: &EscrowTerms) -> Result<SignedPayment, Refusal> {
    let payload = envelope.get_checked_payload(&["authorization", "permit2Authorization"])?;
    let CollectorTransfer { mut signed, collector, nonce, deadline } = verify_transfer(envelope, payload, escrow)?;

    let info = PaymentInfo {
        operator: escrow.operator,
        // The signature identifies the payer, so the nonce omits it.
        payer: Address::ZERO,
        receiver: escrow.receiver,
        token: envelope.accepted.get_address("asset")?,
        maxAmount: UintTryFrom::uint_try_from(signed.terms.atomic_amount)
            .map_err(|_| refuse_malformed("its amount is too large"))?,
        preApprovalExpiry: U48::uint_try_from(deadline).map_err(|_| refuse_malformed("its deadline is too large"))?,
        authorizationExpiry: escrow.capture_deadline,
        refundExpiry: escrow.refund_deadline,
        minFeeBps: escrow.min_fee_bps,
        maxFeeBps: escrow.max_fee_bps,
        feeReceiver: escrow.fee_receiver,
        salt: parse_salt(payload, escrow)?.into(),
    };
    let chain_id = U256::from(envelope.hints.chain.get_evm_chain_id()?);
    if keccak256((chain_id, escrow.deployment.escrow, info.eip712_hash_struct()).abi_encode()) != nonce {
        return Err(refuse_ambiguous("the signed nonce is not the hash of the accepted payee and escrow terms"));
    }
    signed.details.push(("signed_to", collector.to_string().into()));
    Ok(signed)
}

/// Verifies the EIP-3009 or Permit2 authorization in `payload`, which must pay a collector of `escrow`.
fn verify_transfer(
    envelope: &X402Envelope,
    payload: JsonFields,
    escrow: &EscrowTerms,
) -> Result<CollectorTransfer, Refusal> {
    let signature = EvmSignature::parse(payload)?;
    match AuthorizationFields::from_parent(payload, "authorization")? {
        AuthorizationFields::Eip3009(fields) => {
            let authorization = Eip3009Authorization::parse(fields)?;
            let Eip3009Authorization(message) = &authorization;
            let collector = message.to;
            if collector != escrow.deployment.eip3009_collector {
                let description = format!("an auth-capture payment to the unknown collector {collector}");
                return Err(refuse_unsupported(&description));
            }
            let signed = authorization.verify_collector_transfer(escrow.receiver, &signature, &envelope.hints)?;
            Ok(CollectorTransfer { signed, collector, nonce: message.nonce, deadline: message.validBefore })
        }
        AuthorizationFields::Permit2(fields) => {
            let permit = Permit2Authorization::parse(fields, escrow.deployment.permit2_collector)?;
            let Permit2Authorization { token, amount, spender, nonce, deadline, .. } = permit;
            let permitted = TokenPermissions { token, amount };
            let message = PermitTransferFrom { permitted, spender, nonce, deadline };
            let signed = permit.verify_signature(&message, escrow.receiver, &signature, envelope.hints.chain)?;
            Ok(CollectorTransfer { signed, collector: spender, nonce: nonce.into(), deadline })
        }
    }
}

/// Returns the deployment that `extra.authCaptureEscrow` selects, or the default if it is absent or empty.
fn find_deployment(extra: JsonFields) -> Result<&'static EscrowDeployment, Refusal> {
    let Some(escrow) = extra.get_optional_string("authCaptureEscrow")?.filter(|escrow| !escrow.is_empty()) else {
        return Ok(&DEPLOYMENTS[0]);
    };
    let deployment = DEPLOYMENTS.iter().find(|deployment| deployment.escrow.to_string().eq_ignore_ascii_case(escrow));
    deployment
        .ok_or_else(|| refuse_unsupported(&format!("a payment into the unknown escrow {}", quote_untrusted(escrow))))
}

/// Returns the payload's salt. If `escrow` has an authorizer or a policy, the salt must be the hash that commits to
/// them.
fn parse_salt(payload: JsonFields, escrow: &EscrowTerms) -> Result<B256, Refusal> {
    let &EscrowTerms { receiver_authorizer: authorizer, policy, .. } = escrow;
    if !authorizer.is_zero() || !policy.is_zero() {
        let nonce = payload.get_b256("saltNonce")?.into();
        let binding = x402AuthCaptureSaltBinding { receiverAuthorizer: authorizer, policy, saltNonce: nonce };
        if binding.eip712_hash_struct() != payload.get_b256("salt")? {
            return Err(refuse_ambiguous("the salt is not the hash of the accepted authorizer and policy"));
        }
    }
    payload.get_b256("salt")
}
