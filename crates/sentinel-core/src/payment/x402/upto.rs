//! The `upto` scheme on EVM chains. The seller sets the charge afterwards, so the price is the signed maximum.

use alloy_sol_types::sol;

use super::X402Envelope;
use crate::{
    payment::{
        authorization::{EvmSignature, Permit2Authorization},
        evm::UPTO_PERMIT2_PROXY,
        signed::SignedPayment,
    },
    refusal::Refusal,
};

sol! {
    struct PermitWitnessTransferFrom {
        TokenPermissions permitted;
        address spender;
        uint256 nonce;
        uint256 deadline;
        Witness witness;
    }

    struct TokenPermissions {
        address token;
        uint256 amount;
    }

    struct Witness {
        address to;
        address facilitator;
        uint256 validAfter;
    }
}

/// Verifies a Permit2 payload, and prices it at the permitted amount.
pub(super) fn decode_payload(envelope: &X402Envelope) -> Result<SignedPayment, Refusal> {
    let payload = envelope.get_checked_payload(&["permit2Authorization"])?;
    let fields = payload.get_object("permit2Authorization")?;
    let permit = Permit2Authorization::parse(fields, UPTO_PERMIT2_PROXY)?;
    let Permit2Authorization { token, amount, spender, nonce, deadline, .. } = permit;
    let witness = fields.get_object("witness")?;
    let to = witness.get_address("to")?;
    let facilitator = witness.get_address("facilitator")?;
    envelope.extra.check_matches_signed("facilitatorAddress", facilitator)?;

    let witness = Witness { to, facilitator, validAfter: witness.get_u256("validAfter")? };
    let permitted = TokenPermissions { token, amount };
    let message = PermitWitnessTransferFrom { permitted, spender, nonce, deadline, witness };
    permit.verify_signature(&message, to, &EvmSignature::parse(payload)?, envelope.hints.chain)
}
