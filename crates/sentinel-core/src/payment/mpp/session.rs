//! Prices the credentials of an MPP session: open, voucher, top-up and close.

use alloy_primitives::{aliases::U96, keccak256, ruint::UintTryFrom};
use sentinel_util::text::quote_untrusted;

use super::request::MppRequest;
use crate::{
    asset::AssetRegistry,
    payment::{
        ChannelUpdate,
        authorization::EvmSignature,
        json::{JsonFields, refuse_ambiguous, refuse_unsupported},
        signed::SignedPayment,
        tempo::{
            TempoOperation,
            channel::{Descriptor, EscrowCall, TempoChannel},
            envelope::TempoTransaction,
        },
    },
    refusal::Refusal,
};

/// Prices the action in `credential` by what its signatures deposit in, or allow to be claimed from, the channel.
pub(crate) fn price_session_action(
    credential: JsonFields,
    request: &MppRequest,
    assets: &AssetRegistry,
) -> Result<SignedPayment, Refusal> {
    let payload = credential.get_object("payload")?;
    let channel = TempoChannel::new(parse_descriptor(payload.get_object("descriptor")?)?, request.chain)?;
    payload.check_matches_signed("channelId", channel.id)?;

    let mut signed = match payload.get_string("action")? {
        "open" => price_open(payload, &channel, assets)?,
        "topUp" => {
            payload.reject_keys(["signature", "cumulativeAmount"])?;
            let deposit = price_deposit(payload, TempoOperation::TopUp, &channel, assets)?;
            payload.check_matches_signed("additionalDeposit", deposit.terms.atomic_amount)?;
            deposit
        }
        "voucher" => {
            payload.reject_keys(["transaction"])?;
            price_voucher(payload, &channel)?
        }
        "close" => price_close(payload, &channel)?,
        action => return Err(refuse_unsupported(&format!("the MPP session action {}", quote_untrusted(action)))),
    };

    request.verify_destination(&signed.terms)?;
    if let Some(ChannelUpdate { id, deposit_amount, voucher_amount }) = &signed.channel_update {
        signed.details = vec![
            ("channel_id", id.to_string().into()),
            ("deposit_atomic", deposit_amount.to_string().into()),
            ("voucher_cumulative_atomic", voucher_amount.to_string().into()),
        ];
    }
    Ok(signed)
}

/// Prices the opening of a channel. The deposit bounds what the first voucher can claim, so the result counts as
/// verified for every type of voucher signature.
fn price_open(payload: JsonFields, channel: &TempoChannel, assets: &AssetRegistry) -> Result<SignedPayment, Refusal> {
    payload.check_matches_signed("authorizedSigner", channel.descriptor.authorizedSigner)?;
    let deposit = price_deposit(payload, TempoOperation::Open, channel, assets)?;
    let voucher = price_voucher(payload, channel)?;
    Ok(SignedPayment {
        fingerprint: keccak256([deposit.fingerprint, voucher.fingerprint].concat()),
        channel_update: Some(ChannelUpdate {
            id: channel.id,
            deposit_amount: deposit.terms.atomic_amount,
            voucher_amount: voucher.terms.atomic_amount,
        }),
        ..deposit
    })
}

/// Prices the final voucher of a channel, and verifies the authorization to close it.
fn price_close(payload: JsonFields, channel: &TempoChannel) -> Result<SignedPayment, Refusal> {
    payload.reject_keys(["transaction"])?;
    let voucher = price_voucher(payload, channel)?;
    channel.verify_close(parse_cumulative_amount(payload)?, &EvmSignature(payload.get_hex_bytes("closeSignature")?))?;
    let method = TempoOperation::Close.as_str();
    let fingerprint = keccak256([method.as_bytes(), voucher.fingerprint.as_slice()].concat());
    Ok(SignedPayment { method, fingerprint, ..voucher })
}

fn price_voucher(payload: JsonFields, channel: &TempoChannel) -> Result<SignedPayment, Refusal> {
    channel.price_voucher(parse_cumulative_amount(payload)?, &EvmSignature::parse(payload)?)
}

/// Prices the payload's `transaction`, which must perform `operation` on `channel` and nothing else.
fn price_deposit(
    payload: JsonFields,
    operation: TempoOperation,
    channel: &TempoChannel,
    assets: &AssetRegistry,
) -> Result<SignedPayment, Refusal> {
    payload.check_matches_signed("type", "transaction")?;
    let transaction = TempoTransaction::decode(&payload.get_hex_bytes("transaction")?, assets)?;
    let call = EscrowCall::decode(&transaction).filter(|call| call.operation == operation).ok_or_else(|| {
        refuse_unsupported(
            "an MPP session transaction that is not the single escrow call of its action, such as a swap",
        )
    })?;
    let signed = call.price_deposit(&transaction)?;
    if signed.channel_update.as_ref().is_none_or(|update| update.id != channel.id) {
        return Err(refuse_ambiguous("payload.transaction funds another channel than payload.descriptor defines"));
    }
    Ok(signed)
}

fn parse_cumulative_amount(payload: JsonFields) -> Result<U96, Refusal> {
    let amount = payload.get_u256("cumulativeAmount")?;
    U96::uint_try_from(amount).map_err(|_| payload.build_field_error("cumulativeAmount", "exceeds 96 bits"))
}

fn parse_descriptor(fields: JsonFields) -> Result<Descriptor, Refusal> {
    Ok(Descriptor {
        payer: fields.get_address("payer")?,
        payee: fields.get_address("payee")?,
        operator: fields.get_address("operator")?,
        token: fields.get_address("token")?,
        salt: fields.get_b256("salt")?,
        authorizedSigner: fields.get_address("authorizedSigner")?,
        expiringNonceHash: fields.get_b256("expiringNonceHash")?,
    })
}
