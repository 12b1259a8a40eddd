//! The `exact` and `upto` schemes on Solana, whose payload is a transaction that the seller's fee payer co-signs.

use alloy_primitives::U256;
use solana_address::Address;

use super::{PaymentMechanism, X402Envelope, decode_standard_base64, svm_channel::ChannelOpening};
use crate::{
    payment::{
        PaymentTerms,
        json::{JsonFields, StrictJson, refuse_ambiguous, refuse_unsupported},
        signed::SignedPayment,
        solana::{self, MAX_SPLITS, SolanaRecipient, SolanaTransaction, SplTransfer, derive_token_account},
        unpriced::UnpricedEffect,
    },
    refusal::{Refusal, RefusalCode},
};

/// Parses the Solana-specific terms of an `exact` offer. `amount` is its price, which includes the splits.
pub(crate) fn parse_exact_offer(offer: JsonFields, amount: Option<U256>) -> Result<PaymentMechanism, Refusal> {
    let extra = offer.get_object_or_empty("extra")?;
    let recipients = match (solana::parse_optional_address(offer, "payTo")?, amount) {
        (Some(pay_to), Some(amount)) => parse_recipients(extra, pay_to, amount.saturating_to())?,
        _ => Vec::new(),
    };
    Ok(PaymentMechanism::SolanaExact {
        fee_payer: solana::parse_optional_address(extra, "feePayer")?,
        transaction_version: parse_transaction_version(extra)?,
        recipients,
    })
}

/// Checks that a channel can be opened with the values in the `extra` of an `upto` offer on Solana.
pub(crate) fn parse_upto_offer(extra: JsonFields) -> Result<PaymentMechanism, Refusal> {
    parse_transaction_version(extra)?;
    solana::parse_optional_address(extra, "feePayer")?;
    solana::parse_optional_address(extra, "receiverAuthorizer")?;
    if extra.get_optional_integer("withdrawDelay")?.is_some() {
        extra.get_integer::<u32>("withdrawDelay")?;
    }
    match solana::parse_optional_address(extra, "tokenProgram")? {
        Some(program) if !solana::TOKEN_PROGRAMS.contains(&program) => {
            Err(refuse_unsupported(&format!("a payment through the unknown token program {program}")))
        }
        _ => Ok(PaymentMechanism::SolanaUpto),
    }
}

/// Returns `pay_to` with the remainder of `total` after `extra.splits`, followed by the splits.
fn parse_recipients(extra: JsonFields, pay_to: Address, total: u64) -> Result<Vec<SolanaRecipient>, Refusal> {
    let splits = extra.get_array("splits")?;
    if splits.len() > MAX_SPLITS {
        return Err(extra.build_field_error("splits", format_args!("has more than {MAX_SPLITS} entries")));
    }
    let mut recipients = vec![SolanaRecipient { address: pay_to, amount: total }];
    for split in splits {
        let split = JsonFields::from_json(split, "split")?;
        let address = solana::parse_address(split, "payTo")?;
        let amount: u64 = split.get_u256("amount")?.saturating_to();
        if recipients.iter().any(|recipient| recipient.address == address) {
            return Err(extra.build_field_error("splits", format_args!("repeats the recipient {address}")));
        }
        if amount >= recipients[0].amount {
            return Err(
                extra.build_field_error("splits", format_args!("leaves nothing of the amount {total} for payTo"))
            );
        }
        recipients[0].amount -= amount;
        recipients.push(SolanaRecipient { address, amount });
    }
    Ok(recipients)
}

/// Returns the lowest version in `extra.transactionVersions` that sentinel decodes. The default is 0.
fn parse_transaction_version(extra: JsonFields) -> Result<u8, Refusal> {
    let versions = extra.get_array("transactionVersions")?;
    if versions.is_empty() {
        return Ok(0);
    }
    let supported = versions.iter().filter_map(|version| match version {
        StrictJson::Integer(version @ 0..=1) => Some(*version as u8),
        _ => None,
    });
    supported
        .min()
        .ok_or_else(|| refuse_unsupported("a Solana payment whose extra.transactionVersions has neither 0 nor 1"))
}

/// Decodes an `exact` payload. `accepted` is the mechanism of its offer, which a v1 payment does not repeat.
pub(crate) fn decode_exact_payload(
    envelope: &X402Envelope,
    accepted: Option<&PaymentMechanism>,
) -> Result<SignedPayment, Refusal> {
    let transaction = decode_transaction(envelope, envelope.get_checked_payload(&["transaction"])?, "transaction")?;
    let mut transfer = SplTransfer::from_instructions(&transaction.instructions, envelope.hints.chain.iter_tokens())?;
    if !transfer.is_checked {
        return Err(refuse_unsupported("a Solana transfer that is not TransferChecked"));
    }

    let offered_mechanisms = envelope
        .hints
        .recent_offers
        .iter()
        .filter(|offer| offer.terms.asset == transfer.asset)
        .filter_map(|offer| offer.mechanism.as_ref());
    let pay_to = find_destination_owner(envelope, &transfer, offered_mechanisms.clone())?;

    // A client that predates splits pays the whole amount to payTo, which is priced like any single transfer.
    if !transfer.splits.is_empty() {
        let splits = match accepted {
            Some(accepted) => match_splits(&transfer, accepted),
            None => offered_mechanisms.into_iter().find_map(|mechanism| match_splits(&transfer, mechanism)),
        };
        transfer.splits =
            splits.ok_or_else(|| refuse_ambiguous("its transfers differ from the offer's extra.splits"))?;
    }
    transfer.verify_payment(&transaction, pay_to, envelope.hints.chain)
}

/// Returns the owner of the token account that `transfer` pays first, which the transaction does not name.
///
/// It is `accepted.payTo`. A version 1 payment omits that, so the payees of `offered_mechanisms` are tried instead.
fn find_destination_owner<'a>(
    envelope: &X402Envelope,
    transfer: &SplTransfer,
    offered_mechanisms: impl Iterator<Item = &'a PaymentMechanism>,
) -> Result<Address, Refusal> {
    let account = transfer.destination;
    let is_owner = |owner: &Address| derive_token_account(owner, &transfer.program, &transfer.mint) == Some(account);
    if envelope.accepted.get_optional_string("payTo")?.is_some() {
        let pay_to = solana::parse_address(envelope.accepted, "payTo")?;
        if !is_owner(&pay_to) {
            return Err(refuse_ambiguous(format_args!(
                "{account} is paid, which is not the token account of accepted.payTo"
            )));
        }
        return Ok(pay_to);
    }

    let mut payees = offered_mechanisms.filter_map(|mechanism| Some(get_recipients(mechanism).first()?.address));
    payees.find(is_owner).ok_or_else(|| {
        RefusalCode::ChallengeNotSeen
            .with_message(format!("No offer that was seen names the owner of token account {account}."))
    })
}

fn get_recipients(mechanism: &PaymentMechanism) -> &[SolanaRecipient] {
    match mechanism {
        PaymentMechanism::SolanaExact { recipients, .. } => recipients,
        _ => &[],
    }
}

/// Returns the splits of `mechanism`, if `transfer` pays exactly those in addition to its first recipient.
fn match_splits(transfer: &SplTransfer, mechanism: &PaymentMechanism) -> Option<Vec<SolanaRecipient>> {
    let (_, splits) = get_recipients(mechanism).split_first()?;
    let is_paid = |split: &SolanaRecipient| {
        derive_token_account(&split.address, &transfer.program, &transfer.mint)
            .is_some_and(|address| transfer.splits.contains(&SolanaRecipient { address, amount: split.amount }))
    };
    (splits.len() == transfer.splits.len() && splits.iter().all(is_paid)).then(|| splits.to_vec())
}

/// Decodes an `upto` payload. Its transaction opens a channel for one request, and the seller may claim the whole
/// deposit.
pub(crate) fn decode_upto_payload(envelope: &X402Envelope) -> Result<SignedPayment, Refusal> {
    let payload = envelope.get_checked_payload(&["openTransaction", "deposit"])?;
    let chain = envelope.hints.chain;
    let transaction = decode_transaction(envelope, payload, "openTransaction")?;
    let opening = ChannelOpening::decode(transaction.instructions.get_only_instruction()?)?;
    opening.check_matches_unsigned_fields(payload, envelope.extra)?;

    let asset = chain.find_token(&opening.mint.to_string())?;
    let terms = PaymentTerms::new(asset, opening.recipient().to_string(), U256::from(opening.deposit()));
    let mut signed = transaction.verify_payment("channel-open", terms, opening.payer, chain)?;
    if transaction.has_signature_for(opening.rent_payer) {
        signed.add_unpriced_effect(UnpricedEffect::ChannelRent);
    }
    signed.details.push(("channel_id", opening.channel.to_string().into()));
    signed.details.push(("unsigned_expires_at", payload.get_optional_integer("expiresAt")?.into()));
    Ok(signed)
}

/// Decodes the base64 transaction under `key`, whose fee payer must be the one that the offer states.
fn decode_transaction(envelope: &X402Envelope, payload: JsonFields, key: &str) -> Result<SolanaTransaction, Refusal> {
    let bytes = decode_standard_base64(payload.get_string(key)?.as_bytes())
        .ok_or_else(|| payload.build_field_error(key, "is not standard base64"))?;
    let transaction = SolanaTransaction::decode(&bytes)?;
    envelope.extra.check_matches_signed("feePayer", transaction.fee_payer())?;
    Ok(transaction)
}
