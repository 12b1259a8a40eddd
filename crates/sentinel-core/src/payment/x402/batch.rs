//! The `batch-settlement` scheme: a deposit into a channel, and vouchers that state a cumulative amount.
//!
//! A channel's id is the hash of its configuration. Every signature covers the id, and therefore the chain, the token
//! and the payee.

use alloy_primitives::{Address, B256, U256, address, aliases::U40, keccak256};
use alloy_sol_types::{SolStruct, sol};
use sentinel_util::text::quote_untrusted;

use super::{AuthorizationFields, X402Envelope, requirements::parse_optional_address};
use crate::{
    payment::{
        ChannelUpdate, PaymentTerms,
        authorization::{Eip3009Authorization, EvmSignature, Permit2Authorization},
        evm::{self, TransferWithAuthorization},
        json::{JsonFields, refuse_unsupported},
        signed::SignedPayment,
    },
    refusal::Refusal,
};

const SETTLEMENT_CONTRACT: Address = address!("0x4020074e9dF2ce1deE5A9C1b5c3f541D02a10003");
const EIP3009_COLLECTOR: Address = address!("0x4020806089470a89826cB9fB1f4059150b550004");
const PERMIT2_COLLECTOR: Address = address!("0x4020425FAf3B746C082C2f942b4E5159887B0005");

sol! {
    struct ChannelConfig {
        address payer;
        address payerAuthorizer;
        address receiver;
        address receiverAuthorizer;
        address token;
        uint40 withdrawDelay;
        bytes32 salt;
    }

    struct Voucher {
        bytes32 channelId;
        uint128 maxClaimableAmount;
    }

    struct PermitWitnessTransferFrom {
        TokenPermissions permitted;
        address spender;
        uint256 nonce;
        uint256 deadline;
        DepositWitness witness;
    }

    struct TokenPermissions {
        address token;
        uint256 amount;
    }

    struct DepositWitness {
        bytes32 channelId;
    }
}

/// Checks that a channel configuration can hold the values in an offer's `extra`.
pub(crate) fn check_offer(extra: JsonFields) -> Result<(), Refusal> {
    parse_optional_address(extra, "receiverAuthorizer")?;
    if extra.get_optional_integer("withdrawDelay")?.is_some() {
        extra.get_integer::<U40>("withdrawDelay")?;
    }
    Ok(())
}

/// Verifies and prices a deposit, a voucher or a refund request.
pub(crate) fn decode_payload(envelope: &X402Envelope) -> Result<SignedPayment, Refusal> {
    // A refund request costs the payer nothing, but its voucher can be claimed like any other.
    let (method, allowed_keys): (_, &[_]) = match envelope.payload.get_string("type")? {
        "deposit" => ("deposit", &["channelConfig", "voucher", "deposit"]),
        "voucher" => ("voucher", &["channelConfig", "voucher"]),
        "refund" => ("refund", &["channelConfig", "voucher"]),
        message_type => {
            return Err(refuse_unsupported(&format!("the batch-settlement message {}", quote_untrusted(message_type))));
        }
    };
    let payload = envelope.get_checked_payload(allowed_keys)?;
    let config = parse_channel_config(payload.get_object("channelConfig")?)?;
    envelope.extra.check_matches_signed("receiverAuthorizer", config.receiverAuthorizer)?;
    envelope.extra.check_matches_signed("withdrawDelay", config.withdrawDelay)?;
    let (channel_id, voucher) = verify_voucher(envelope, &config, method)?;
    let voucher_amount = voucher.terms.atomic_amount;

    let (deposit_amount, signed) = if method == "deposit" {
        let deposit = verify_deposit(envelope, payload.get_object("deposit")?, &config, channel_id)?;
        let fingerprint = keccak256([deposit.fingerprint, voucher.fingerprint].concat());
        let is_signature_verified = deposit.is_signature_verified && voucher.is_signature_verified;
        (Some(deposit.terms.atomic_amount), SignedPayment { fingerprint, is_signature_verified, ..deposit })
    } else {
        (None, voucher)
    };

    let details = vec![
        ("channel_id", channel_id.to_string().into()),
        ("deposit_atomic", deposit_amount.map(|amount| amount.to_string()).into()),
        ("voucher_cumulative_atomic", voucher_amount.to_string().into()),
        ("request_price_atomic", envelope.accepted.get_optional_u256("amount")?.map(|price| price.to_string()).into()),
    ];
    let update = ChannelUpdate { id: channel_id, deposit_amount: deposit_amount.unwrap_or_default(), voucher_amount };
    Ok(SignedPayment { channel_update: Some(update), details, ..signed })
}

fn parse_channel_config(fields: JsonFields) -> Result<ChannelConfig, Refusal> {
    Ok(ChannelConfig {
        payer: fields.get_address("payer")?,
        payerAuthorizer: fields.get_address("payerAuthorizer")?,
        receiver: fields.get_address("receiver")?,
        receiverAuthorizer: fields.get_address("receiverAuthorizer")?,
        token: fields.get_address("token")?,
        withdrawDelay: fields.get_integer("withdrawDelay")?,
        salt: fields.get_b256("salt")?,
    })
}

/// Verifies the payload's voucher. Returns the channel id, and a payment of the amount that the seller can claim.
fn verify_voucher(
    envelope: &X402Envelope,
    config: &ChannelConfig,
    method: &'static str,
) -> Result<(B256, SignedPayment), Refusal> {
    let fields = envelope.payload.get_object("voucher")?;
    let chain = envelope.hints.chain;
    let domain = evm::build_domain(chain.get_evm_chain_id()?, SETTLEMENT_CONTRACT, "x402 Batch Settlement", Some("1"));
    let channel_id = config.eip712_signing_hash(&domain);
    let cumulative_amount = fields.get_u256("maxClaimableAmount")?;
    fields.check_matches_signed("channelId", channel_id)?;
    let claimable =
        cumulative_amount.try_into().map_err(|_| fields.build_field_error("maxClaimableAmount", "is too large"))?;
    let digest = Voucher { channelId: channel_id, maxClaimableAmount: claimable }.eip712_signing_hash(&domain);

    // An authorizer is always an externally owned account. Without one, the payer signs, and may be a smart wallet.
    let signature = EvmSignature::parse(fields)?;
    let has_authorizer = !config.payerAuthorizer.is_zero();
    let signer = if has_authorizer { config.payerAuthorizer } else { config.payer };
    if (has_authorizer && !signature.is_eoa_signature()) || !signature.may_be_signed_by(signer, digest) {
        return Err(chain.build_signature_mismatch(signer));
    }
    let asset = chain.find_token(&config.token.to_string())?;
    let terms = PaymentTerms::new(asset, config.receiver.to_string(), cumulative_amount);
    Ok((
        channel_id,
        signature.to_signed_payment(digest, method, terms, config.payer, format!("{channel_id}:{cumulative_amount}")),
    ))
}

/// Verifies the EIP-3009 or Permit2 authorization that funds `deposit` into the channel `channel_id`.
fn verify_deposit(
    envelope: &X402Envelope,
    deposit: JsonFields,
    config: &ChannelConfig,
    channel_id: B256,
) -> Result<SignedPayment, Refusal> {
    let value: U256 = deposit.get_u256("amount")?;
    let (method, signed) =
        match AuthorizationFields::from_parent(deposit.get_object("authorization")?, "erc3009Authorization")? {
            AuthorizationFields::Eip3009(fields) => {
                let message = Eip3009Authorization(TransferWithAuthorization {
                    from: config.payer,
                    to: EIP3009_COLLECTOR,
                    value,
                    validAfter: fields.get_u256("validAfter")?,
                    validBefore: fields.get_u256("validBefore")?,
                    nonce: keccak256([channel_id, fields.get_b256("salt")?].concat()),
                });
                let signature = EvmSignature::parse(fields)?;
                let signed = message.verify_collector_transfer(config.receiver, &signature, &envelope.hints)?;
                ("deposit/eip3009", signed)
            }
            AuthorizationFields::Permit2(fields) => {
                let permit = Permit2Authorization::parse(fields, PERMIT2_COLLECTOR)?;
                let Permit2Authorization { token, amount, spender, nonce, deadline, .. } = permit;
                fields.check_matches_signed("from", config.payer)?;
                fields.get_object("witness")?.check_matches_signed("channelId", channel_id)?;
                deposit.check_matches_signed("amount", amount)?;
                let permitted = TokenPermissions { token, amount };
                let witness = DepositWitness { channelId: channel_id };
                let message = PermitWitnessTransferFrom { permitted, spender, nonce, deadline, witness };
                let signature = EvmSignature::parse(fields)?;
                let signed = permit.verify_signature(&message, config.receiver, &signature, envelope.hints.chain)?;
                ("deposit/permit2", signed)
            }
        };
    envelope.payload.get_object("channelConfig")?.check_matches_signed("token", &signed.terms.asset.address)?;
    Ok(SignedPayment { method, ..signed })
}
