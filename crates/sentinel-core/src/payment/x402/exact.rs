//! The `exact` scheme on EVM chains: one transfer, by EIP-3009 or through Permit2.

use super::{AuthorizationFields, X402Envelope};
use crate::{
    payment::{
        authorization::{Eip3009Authorization, EvmSignature, Permit2Authorization},
        evm::{EXACT_PERMIT2_PROXY, PermitWitnessTransferFrom, TokenPermissions, Witness},
        signed::SignedPayment,
    },
    refusal::Refusal,
};

/// Verifies and prices an EIP-3009 or Permit2 payload.
pub(crate) fn decode_payload(envelope: &X402Envelope) -> Result<SignedPayment, Refusal> {
    let payload = envelope.get_checked_payload(&["authorization", "permit2Authorization"])?;
    let fields = match AuthorizationFields::from_parent(payload, "authorization")? {
        AuthorizationFields::Eip3009(fields) => {
            return Eip3009Authorization::parse(fields)?
                .verify_direct_transfer(&EvmSignature::parse(payload)?, &envelope.hints);
        }
        AuthorizationFields::Permit2(fields) => fields,
    };

    let permit = Permit2Authorization::parse(fields, EXACT_PERMIT2_PROXY)?;
    let Permit2Authorization { token, amount, spender, nonce, deadline, .. } = permit;
    let witness = fields.get_object("witness")?;
    let witness = Witness { to: witness.get_address("to")?, validAfter: witness.get_u256("validAfter")? };
    let permitted = TokenPermissions { token, amount };
    let message = PermitWitnessTransferFrom { permitted, spender, nonce, deadline, witness };
    permit.verify_signature(&message, message.witness.to, &EvmSignature::parse(payload)?, envelope.hints.chain)
}
