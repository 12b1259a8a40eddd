//! Prices the transactions that an agent sends to a JSON-RPC node.
//!
//! A plain stablecoin transfer has a price. Any other transaction is identified by a hash, so that the owner can
//! approve it specifically.

use std::sync::{Arc, LazyLock};

use alloy_primitives::{B256, U256, keccak256};
use sentinel_util::text::quote_untrusted;

use super::{
    Payment, PaymentTerms,
    chain::KnownChain,
    json::{JsonFields, StrictJson, decode_prefixed_hex, refuse_unsupported},
    signed::SignedPayment,
    solana::{self, SplTransfer},
    tempo,
    token_call::{TokenAction, TokenCall},
    unpriced::UnpricedEffect,
    x402::decode_standard_base64,
};
use crate::{
    asset::{Asset, AssetRegistry, is_solana_network},
    money::Usd,
    refusal::Refusal,
};

/// The placeholder for the network, token, payer and payee of an unpriced payment.
const UNKNOWN_VALUE: &str = "unknown";

/// The methods whose parameters hold signed transactions, which a chain executes at most once.
const SIGNED_TRANSACTION_METHODS: [&str; 10] = [
    "eth_sendRawTransaction",
    "eth_sendRawTransactionSync",
    "eth_sendRawTransactionConditional",
    "eth_sendPrivateRawTransaction",
    "eth_sendPrivateTransaction",
    "eth_sendUserOperation",
    "eth_sendBundle",
    "mev_sendBundle",
    "sendBundle",
    "sendTransaction",
];
/// The name prefixes of other methods that send transactions, on EVM chains and elsewhere.
const SEND_METHOD_PREFIXES: [&str; 13] = [
    "eth_send",
    "wallet_send",
    "personal_send",
    "relayer_send",
    "solana_signAndSend",
    "signAndSend",
    "sendrawtransaction",
    "sendtoaddress",
    "sendmany",
    "broadcast_tx_",
    "send_tx",
    "sui_executeTransaction",
    "starknet_addInvokeTransaction",
];

/// Returns whether a JSON-RPC `method` makes a node or a wallet send a transaction.
pub(crate) fn is_send_method(method: &[u8]) -> bool {
    SIGNED_TRANSACTION_METHODS.iter().any(|name| name.as_bytes() == method)
        || SEND_METHOD_PREFIXES.iter().any(|prefix| method.starts_with(prefix.as_bytes()))
}

/// Returns whether repeating a call to `method` cannot spend again.
pub(super) fn carries_signed_transaction(method: &str) -> bool {
    SIGNED_TRANSACTION_METHODS.contains(&method)
}

/// The asset in the terms of an unpriced payment.
static PLACEHOLDER_ASSET: LazyLock<Arc<Asset>> = LazyLock::new(|| {
    Arc::new(Asset {
        network: UNKNOWN_VALUE.into(),
        address: UNKNOWN_VALUE.into(),
        symbol: UNKNOWN_VALUE.into(),
        decimals: 0,
        unit_price: Usd::ONE,
        is_testnet: false,
        eip712_name: None,
        eip712_version: None,
    })
});

/// Decodes a call to `method`, for which `is_send_method` must be true.
///
/// A call that cannot be priced is returned as an unpriced payment. Only malformed or ambiguous `params_json` is
/// refused.
pub fn decode_send_call(method: &str, params_json: &[u8], assets: &AssetRegistry) -> Result<Payment, Refusal> {
    if !is_send_method(method.as_bytes()) {
        return Err(refuse_unsupported(&format!("the JSON-RPC method {}", quote_untrusted(method))));
    }

    let json = StrictJson::parse(params_json)?;
    let params = if let StrictJson::Array(params) = &json { &params[..] } else { &[] };
    let payment = match (method, params) {
        _ if !carries_signed_transaction(method) => None,
        ("eth_sendUserOperation" | "eth_sendBundle" | "mev_sendBundle" | "sendBundle", _) | (_, []) => None,
        ("sendTransaction", [transaction, options @ ..]) => {
            let encoding = get_string_member(options.first(), "encoding")?;
            transaction
                .as_str()
                .and_then(|text| decode_solana_bytes(text, encoding))
                .map(|bytes| decode_solana_transaction(&bytes, assets))
        }
        ("eth_sendPrivateTransaction", _) => get_string_member(params.first(), "tx")?
            .and_then(decode_prefixed_hex)
            .map(|bytes| decode_evm_transaction(&bytes, assets)),
        (_, [transaction, ..]) => {
            transaction.as_str().and_then(decode_prefixed_hex).map(|bytes| decode_evm_transaction(&bytes, assets))
        }
    };

    Ok(payment.unwrap_or_else(|| {
        // The call has no single transaction to identify, so its method and parameters are hashed verbatim.
        let hash = keccak256([method.as_bytes(), params_json].concat());
        let effect = UnpricedEffect::RpcCall { method: method.to_owned(), call_hash: hash };
        build_unpriced_payment(effect, hash.to_string(), hash)
    }))
}

/// Returns the member `key` of `object`, if `object` is a JSON object and the member is a string.
fn get_string_member<'a>(object: Option<&'a StrictJson<'a>>, key: &str) -> Result<Option<&'a str>, Refusal> {
    let fields = object.and_then(|object| JsonFields::from_json(object, "params").ok());
    Ok(fields.map(|fields| fields.get(key)).transpose()?.flatten().and_then(StrictJson::as_str))
}

fn decode_evm_transaction(bytes: &[u8], assets: &AssetRegistry) -> Payment {
    let hash = keccak256(bytes);
    let transfer = decode_erc20_transfer(bytes, hash, assets).or_else(|| tempo::price_transaction(bytes, assets).ok());
    build_transaction_payment(transfer, hash.to_string(), hash)
}

fn decode_erc20_transfer(bytes: &[u8], hash: B256, assets: &AssetRegistry) -> Option<SignedPayment> {
    let call = TokenCall::decode(bytes).filter(|call| call.action == TokenAction::Transfer && !call.has_high_fee)?;
    let asset = KnownChain::from_evm_chain_id(call.chain_id, assets).ok()?.find_token(&call.token.to_string()).ok()?;
    let terms = PaymentTerms::new(asset, call.counterparty.to_string(), call.amount);
    Some(SignedPayment::new("erc20-transfer", terms, call.sender.to_string(), hash.to_string(), call.fingerprint))
}

fn decode_solana_bytes(text: &str, encoding: Option<&str>) -> Option<Vec<u8>> {
    match encoding {
        Some("base64") => decode_standard_base64(text.as_bytes()),
        // Decoding base58 takes quadratic time, so the length is checked first.
        None | Some("base58") if text.len() <= 2 * solana::MAX_TRANSACTION_BYTES => bs58::decode(text).into_vec().ok(),
        _ => None,
    }
}

fn decode_solana_transaction(bytes: &[u8], assets: &AssetRegistry) -> Payment {
    let hash = keccak256(bytes);
    build_transaction_payment(
        decode_spl_transfer(bytes, assets).ok(),
        solana::get_transaction_id(bytes).unwrap_or_else(|| hash.to_string()),
        hash,
    )
}

/// Prices an SPL transfer. Its payee is the destination token account, because only the chain records that account's
/// owner.
fn decode_spl_transfer(bytes: &[u8], assets: &AssetRegistry) -> Result<SignedPayment, Refusal> {
    let transaction = solana::SolanaTransaction::decode(bytes)?;
    let transfer = SplTransfer::from_instructions(
        &transaction.instructions,
        assets.iter().filter(|asset| is_solana_network(&asset.network)),
    )?;
    transfer.verify_payment(
        &transaction,
        transfer.destination,
        KnownChain::from_network(&transfer.asset.network, assets)?,
    )
}

/// Returns `transfer` as a payment, or an unpriced payment if it is `None` or has unpriced effects. `transaction_id` is
/// the id that a block explorer uses.
fn build_transaction_payment(transfer: Option<SignedPayment>, transaction_id: String, hash: B256) -> Payment {
    match transfer.filter(|transfer| transfer.unpriced_effects.is_none()) {
        Some(mut transfer) => {
            transfer.details.push(("transaction", transaction_id.into()));
            transfer.into_payment("rpc", None, "transfer")
        }
        None => build_unpriced_payment(
            UnpricedEffect::Transaction { transaction_id: transaction_id.clone() },
            transaction_id,
            hash,
        ),
    }
}

/// Returns a payment of zero whose only content is `effect`.
pub(super) fn build_unpriced_payment(effect: UnpricedEffect, nonce: String, fingerprint: B256) -> Payment {
    let terms = PaymentTerms::new(PLACEHOLDER_ASSET.clone(), UNKNOWN_VALUE.into(), U256::ZERO);
    let mut signed = SignedPayment::new("transaction", terms, UNKNOWN_VALUE.into(), nonce, fingerprint);
    signed.add_unpriced_effect(effect);
    signed.into_payment("rpc", None, "unpriced")
}
