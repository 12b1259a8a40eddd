//! Verifies the gas-sponsoring extensions, which carry a second signature that lets Permit2 spend the payer's tokens.
//!
//! An allowance transfers nothing by itself, so one that the payment consumes is harmless. A larger one outlives the
//! payment and funds any later Permit2 signature, so it requires the owner's approval.

use alloy_primitives::U256;
use alloy_sol_types::sol;

use crate::{
    payment::{
        AllowanceExtension, Payment,
        authorization::{DomainHints, EvmSignature},
        evm::PERMIT2_ADDRESS,
        json::{JsonFields, refuse_unsupported},
        token_call::{TokenAction, TokenCall},
        unpriced::{UnpricedEffect, UnpricedEffects},
    },
    refusal::Refusal,
};

/// The extension that carries an EIP-2612 permit.
pub(crate) const EIP2612_EXTENSION: &str = "eip2612GasSponsoring";
const ERC20_APPROVAL_EXTENSION: &str = "erc20ApprovalGasSponsoring";

sol! {
    struct Permit {
        address owner;
        address spender;
        uint256 value;
        uint256 nonce;
        uint256 deadline;
    }
}

/// Verifies the allowances in `extensions` and adds them to `payment`, with any unpriced effects that they have.
pub(crate) fn add_to_payment(
    payment: &mut Payment,
    extensions: JsonFields,
    hints: &DomainHints,
) -> Result<(), Refusal> {
    let mut unpriced_effects = Vec::new();
    for extension in [EIP2612_EXTENSION, ERC20_APPROVAL_EXTENSION] {
        let info = extensions.get_object_or_empty(extension)?.get_object_or_empty("info")?;
        // A client that needs no allowance echoes the extension without a signature.
        if info.get_optional_string("signature")?.or(info.get_optional_string("signedTransaction")?).is_none() {
            continue;
        }
        if !payment.method.ends_with("permit2") {
            return Err(refuse_unsupported(&format!(
                "a signed {extension} extension on a payment that does not use Permit2"
            )));
        }

        let (allowance, unpriced_effect) = if extension == EIP2612_EXTENSION {
            verify_permit(info, payment, hints)?
        } else {
            verify_approval(info, payment, hints)?
        };

        let asset = &payment.terms.asset;
        info.check_matches_signed("from", &payment.payer)?;
        info.check_matches_signed("asset", &asset.address)?;
        info.check_matches_signed("spender", PERMIT2_ADDRESS)?;
        info.check_matches_signed("amount", allowance)?;

        if allowance > payment.terms.atomic_amount {
            unpriced_effects.push(UnpricedEffect::Permit2Allowance {
                amount: allowance,
                payer: payment.payer.clone(),
                symbol: asset.symbol.clone(),
                network: asset.network.clone(),
            });
        }
        unpriced_effects.extend(unpriced_effect);
        payment.allowance_extensions.push(AllowanceExtension { name: extension, allowance_atomic: allowance });
    }
    if !unpriced_effects.is_empty() {
        payment.unpriced_effects = UnpricedEffects::new(unpriced_effects);
    }
    Ok(())
}

/// Verifies the EIP-2612 permit in `info`. Returns its allowance, and any other effect that requires approval.
fn verify_permit(
    info: JsonFields,
    payment: &Payment,
    hints: &DomainHints,
) -> Result<(U256, Option<UnpricedEffect>), Refusal> {
    info.reject_keys(["signedTransaction"])?;
    let owner = info.get_address("from")?;
    let spender = info.get_address("spender")?;
    let signature = EvmSignature::parse(info)?;
    if spender != PERMIT2_ADDRESS {
        return Err(refuse_unsupported(&format!("a token permit for {spender}, which is not Permit2")));
    }

    let value = info.get_u256("amount")?;
    let nonce = info.get_u256("nonce")?;
    let deadline = info.get_u256("deadline")?;
    let hints = DomainHints { token: Some(payment.terms.asset.clone()), ..*hints };
    hints.verify_token_domain(&Permit { owner, spender, value, nonce, deadline }, owner, &signature, |_| false)?;
    Ok((value, (!signature.is_eoa_signature()).then_some(UnpricedEffect::SmartWalletPermit { owner })))
}

/// Verifies the signed ERC-20 `approve` transaction in `info`. Returns the same values as [`verify_permit`].
fn verify_approval(
    info: JsonFields,
    payment: &Payment,
    hints: &DomainHints,
) -> Result<(U256, Option<UnpricedEffect>), Refusal> {
    info.reject_keys(["signature"])?;
    let call = TokenCall::decode(&info.get_hex_bytes("signedTransaction")?);
    let chain_id = hints.chain.get_evm_chain_id()?;
    let call = call.filter(|call| {
        call.chain_id == chain_id
            && call.action == TokenAction::Approve
            && call.counterparty == PERMIT2_ADDRESS
            && call.token.to_string() == payment.terms.asset.address
            && call.sender.to_string() == payment.payer
    });
    let call = call.ok_or_else(|| {
        refuse_unsupported(&format!(
            "a transaction in {ERC20_APPROVAL_EXTENSION} other than the payer's approval of this token for Permit2"
        ))
    })?;
    Ok((call.amount, call.has_high_fee.then_some(UnpricedEffect::HighApprovalFee)))
}
