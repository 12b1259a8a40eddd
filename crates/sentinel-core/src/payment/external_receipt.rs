//! Parses receipts for payments made outside sentinel, from a file of JSON objects or `PAYMENT-RESPONSE` header values.
//!
//! The unit of an amount is never inferred: dollars and atomic token units have separate fields.

use alloy_primitives::keccak256;
use jiff::Timestamp;
use sentinel_util::text::{append_likely_cause, quote_untrusted, truncate_chars};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{receipt::is_transaction_id, x402::decode_standard_base64};
use crate::{
    asset::{AssetRegistry, to_caip2},
    host::{Host, HostError},
    money::{AmountError, Usd, parse_atomic_amount},
};

/// The length to which a field or an error message is truncated.
const MAX_FIELD_CHARS: usize = 512;
/// The number of hash bytes in the id of a receipt that has no transaction.
const HASHED_ID_BYTES: usize = 16;

/// An error in a file of receipts.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct ReceiptParseError {
    /// The one-based number of the line on which the invalid receipt starts.
    pub line: usize,
    /// The description of the error, including its cause.
    pub message: String,
}

/// The reason that one receipt is invalid. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
enum InvalidReceipt {
    #[error("a receipt must be a JSON object")]
    NotAnObject,
    #[error("{}", format_field_error(.0))]
    Field(serde_path_to_error::Error<serde_json::Error>),
    #[error("{} is not a time with its zone, such as 2027-01-31T14:00:00Z", quote_untrusted(.0))]
    Timestamp(String),
    #[error("{} is not a transaction id", quote_untrusted(.0))]
    TransactionId(String),
    #[error("domain: {0}")]
    Domain(HostError),
    #[error("amount: {0}; dollars go in amountUSDC")]
    Amount(AmountError),
    #[error("amount: its token is not known; give a known network and asset, or dollars in amountUSDC")]
    UnknownToken,
}

impl InvalidReceipt {
    fn into_parse_error(self, line: usize) -> ReceiptParseError {
        ReceiptParseError { line, message: self.to_string() }
    }
}

/// The settlement status that a receipt states.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ExternalReceiptStatus {
    /// The payment was settled.
    Settled,
    /// Settlement failed.
    Failed,
    /// Settlement has not finished.
    Pending,
    /// The receipt states no status.
    Unknown,
}

impl ExternalReceiptStatus {
    /// Returns the value that the ledger stores in `receipts.status`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Settled => "settled",
            Self::Failed => "failed",
            Self::Pending => "pending",
            Self::Unknown => "unknown",
        }
    }
}

/// A parsed receipt. The host and the amount are optional, because a receipt for a payment in the ledger needs neither.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ExternalReceipt {
    /// The one-based number of the line on which the receipt starts.
    #[serde(skip)]
    pub line_number: usize,
    /// An id that does not depend on the receipt's encoding: its transaction id, or else a hash.
    pub id: String,
    /// The time at which the payment was settled or observed.
    #[serde(rename = "at")]
    pub timestamp: Option<Timestamp>,
    /// The host that was paid.
    #[serde(rename = "domain")]
    pub host: Option<Host>,
    /// The path of the resource, without its query.
    pub path: Option<String>,
    /// The value of the payment.
    #[serde(rename = "amount_usd")]
    pub amount_usd: Option<Usd>,
    /// The settlement status.
    pub status: ExternalReceiptStatus,
    /// The network, in CAIP-2 form.
    pub network: Option<String>,
    /// The payer's address.
    pub payer: Option<String>,
    /// The payee's address.
    pub pay_to: Option<String>,
    /// The transaction id.
    pub transaction: Option<String>,
}

/// The values to use for fields that a receipt omits.
#[derive(Default)]
pub struct ReceiptDefaults {
    /// The default host.
    pub host: Option<Host>,
    /// The default amount.
    pub amount_usd: Option<Usd>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RawReceiptFields {
    receipt_id: Option<String>,
    domain: Option<String>,
    endpoint: Option<String>,
    /// A URL, or in x402 v2 an object that holds one.
    resource: Option<serde_json::Value>,
    #[serde(rename = "amountUSDC", alias = "amount_usd")]
    amount_usd: Option<Usd>,
    amount: Option<String>,
    asset: Option<String>,
    network: Option<String>,
    payer: Option<String>,
    pay_to: Option<String>,
    #[serde(alias = "transactionHash")]
    transaction: Option<String>,
    settlement_status: Option<ExternalReceiptStatus>,
    #[serde(alias = "settled")]
    success: Option<bool>,
    settled_at: Option<String>,
    observed_at: Option<String>,
}

/// Parses `text`, which holds JSON objects, arrays of them, or one base64 header value per line. Fails at the first
/// invalid receipt.
pub fn parse_receipts(
    text: &str,
    assets: &AssetRegistry,
    defaults: &ReceiptDefaults,
) -> Result<Vec<ExternalReceipt>, ReceiptParseError> {
    if text.trim_start().starts_with(['{', '[']) {
        parse_json_receipts(text, assets, defaults)
    } else {
        parse_header_receipts(text, assets, defaults)
    }
}

/// Parses one base64 header value from each non-empty line of `text`.
fn parse_header_receipts(
    text: &str,
    assets: &AssetRegistry,
    defaults: &ReceiptDefaults,
) -> Result<Vec<ExternalReceipt>, ReceiptParseError> {
    let mut receipts = Vec::new();
    for (value, line) in text.lines().map(str::trim).zip(1..).filter(|(value, _)| !value.is_empty()) {
        let json = decode_standard_base64(value.as_bytes()).ok_or_else(|| ReceiptParseError {
            line,
            message: append_likely_cause("expected JSON, or the base64 value of a receipt header", text, line),
        })?;
        receipts.push(parse_receipt(&json, line, assets, defaults).map_err(|error| error.into_parse_error(line))?);
    }
    Ok(receipts)
}

/// Parses `text` as a sequence of JSON values, each of which is a receipt or an array of receipts.
fn parse_json_receipts(
    text: &str,
    assets: &AssetRegistry,
    defaults: &ReceiptDefaults,
) -> Result<Vec<ExternalReceipt>, ReceiptParseError> {
    let mut receipts = Vec::new();
    let mut line = 1;
    let mut previous_offset = 0;
    for value in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
        let value = value.map_err(|error| ReceiptParseError {
            line: error.line(),
            message: format!("not valid JSON: {}", format_json_error(&error)),
        })?;
        for item in serde_json::from_str(value.get()).unwrap_or_else(|_| vec![value]) {
            // A raw value borrows from `text`, so its address gives its offset.
            let offset = item.get().as_ptr().addr() - text.as_ptr().addr();
            line += text[previous_offset..offset].matches('\n').count();
            previous_offset = offset;

            let receipt = parse_receipt(item.get().as_bytes(), line, assets, defaults);
            receipts.push(receipt.map_err(|error| error.into_parse_error(line))?);
        }
    }
    Ok(receipts)
}

/// Formats `error` without its position, which may be relative to one receipt and not to the file.
fn format_json_error(error: &serde_json::Error) -> String {
    let message = error.to_string();
    truncate_chars(message.rsplit_once(" at line ").map_or(&message, |(cause, _)| cause), MAX_FIELD_CHARS).to_owned()
}

/// Formats `error`, prefixed with the top-level field in which it occurred.
fn format_field_error(error: &serde_path_to_error::Error<serde_json::Error>) -> String {
    match error.path().iter().next() {
        Some(field) => format!("{field}: {}", format_json_error(error.inner())),
        None => format_json_error(error.inner()),
    }
}

fn parse_receipt(
    json: &[u8],
    line_number: usize,
    assets: &AssetRegistry,
    defaults: &ReceiptDefaults,
) -> Result<ExternalReceipt, InvalidReceipt> {
    if !json.trim_ascii_start().starts_with(b"{") {
        return Err(InvalidReceipt::NotAnObject);
    }
    let fields: RawReceiptFields = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json))
        .map_err(InvalidReceipt::Field)?;

    let network = get_non_empty(&fields.network).map(to_caip2);
    let amount_usd = match (fields.amount_usd, get_non_empty(&fields.amount)) {
        (None, Some(amount)) => Some(convert_amount_to_usd(amount, network, get_non_empty(&fields.asset), assets)?),
        (amount_usd, _) => amount_usd.or(defaults.amount_usd),
    };
    let timestamp = get_non_empty(&fields.settled_at)
        .or(get_non_empty(&fields.observed_at))
        .map(|text| text.parse::<Timestamp>().map_err(|_| InvalidReceipt::Timestamp(text.to_owned())))
        .transpose()?;
    let (host, path) = parse_host_and_path(&fields)?;
    let host = host.or_else(|| defaults.host.clone());
    let transaction = get_non_empty(&fields.transaction).map(normalize_id);
    if let Some(transaction) = &transaction
        && !is_transaction_id(transaction)
    {
        return Err(InvalidReceipt::TransactionId(transaction.clone()));
    }
    let status = fields.settlement_status.unwrap_or(match fields.success {
        Some(true) => ExternalReceiptStatus::Settled,
        Some(false) => ExternalReceiptStatus::Failed,
        None => ExternalReceiptStatus::Unknown,
    });
    let payer = get_non_empty(&fields.payer).map(normalize_id);
    let pay_to = get_non_empty(&fields.pay_to).map(normalize_id);

    let id = transaction.clone().unwrap_or_else(|| {
        let preimage = match get_non_empty(&fields.receipt_id) {
            Some(receipt_id) => receipt_id.to_owned(),
            None => serde_json::json!([host, path, amount_usd, network, payer, timestamp]).to_string(),
        };
        alloy_primitives::hex::encode(&keccak256(preimage)[..HASHED_ID_BYTES])
    });
    Ok(ExternalReceipt {
        line_number,
        id,
        timestamp,
        host,
        path,
        amount_usd,
        status,
        network: network.map(String::from),
        payer,
        pay_to,
        transaction,
    })
}

/// Returns `field` trimmed and truncated, or `None` if it is missing or blank.
fn get_non_empty(field: &Option<String>) -> Option<&str> {
    field.as_deref().map(|text| truncate_chars(text.trim(), MAX_FIELD_CHARS)).filter(|text| !text.is_empty())
}

/// Converts a hex `id` to lower case. Any other id is unchanged, because base58 is case-sensitive.
pub fn normalize_id(id: &str) -> String {
    if id.starts_with("0x") || id.starts_with("0X") { id.to_ascii_lowercase() } else { id.to_owned() }
}

/// Returns the host and the path of the resource. The query is dropped, because it may hold private data.
fn parse_host_and_path(fields: &RawReceiptFields) -> Result<(Option<Host>, Option<String>), InvalidReceipt> {
    let resource = fields.resource.as_ref().and_then(|resource| resource.get("url").unwrap_or(resource).as_str());
    let mut urls =
        get_non_empty(&fields.endpoint).into_iter().chain(resource).filter_map(|text| url::Url::parse(text).ok());
    let url = urls.find(url::Url::has_host);
    let host = get_non_empty(&fields.domain).or(url.as_ref().and_then(url::Url::host_str));
    let host = host.map(str::parse).transpose().map_err(InvalidReceipt::Domain)?;
    Ok((host, url.map(|url| truncate_chars(url.path(), MAX_FIELD_CHARS).to_owned())))
}

/// Returns the value of `atomic_amount` units of `token`, which is an address or a symbol.
///
/// An x402 receipt names no token. It is accepted if all tokens on `network` give the same value.
fn convert_amount_to_usd(
    atomic_amount: &str,
    network: Option<&str>,
    token: Option<&str>,
    assets: &AssetRegistry,
) -> Result<Usd, InvalidReceipt> {
    let atomic_amount = parse_atomic_amount(atomic_amount).map_err(InvalidReceipt::Amount)?;
    let matches_token = |name: &String| token.is_none_or(|token| name.eq_ignore_ascii_case(token));
    let mut values = assets
        .iter_by_network(network.unwrap_or_default())
        .filter(|asset| matches_token(&asset.address) || matches_token(&asset.symbol))
        .map(|asset| asset.convert_to_usd(atomic_amount));
    let first_value = values.next().ok_or(InvalidReceipt::UnknownToken)?;
    if values.any(|value| value != first_value) {
        return Err(InvalidReceipt::UnknownToken);
    }
    Ok(first_value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;
    use crate::testing::parse_usd;

    const RECEIPT_JSON: &str =
        r#"{"transaction":"0xAB","network":"base","amount":"500","resource":{"url":"https://A.test/b?key=1"}}"#;

    #[test]
    fn parses_object_array_and_header_forms_identically() {
        let header = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, RECEIPT_JSON);
        for text in [format!("\n{RECEIPT_JSON}"), format!("[\r\n{RECEIPT_JSON}]"), format!("\n {header}\r\n")] {
            let [ExternalReceipt { line_number, id, amount_usd, path, .. }] =
                &parse_receipts(&text, &AssetRegistry::default(), &ReceiptDefaults::default()).unwrap()[..]
            else {
                panic!("{text}")
            };
            assert_eq!(
                (*line_number, &**id, *amount_usd, path.as_deref()),
                (2, "0xab", Some(parse_usd("0.0005")), Some("/b"))
            );
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(512))]

        #[test]
        fn corrupted_receipt_parses_or_reports_its_line(
            start in 0..RECEIPT_JSON.len(),
            length in 0..8usize,
            replacement in r#"[\[\]{}",:\\0-9.eé\n-]{0,4}"#,
        ) {
            let mut corrupted = RECEIPT_JSON.to_owned();
            corrupted.replace_range(start..(start + length).min(RECEIPT_JSON.len()), &replacement);
            let text = format!("{RECEIPT_JSON}\n{corrupted}");
            match parse_receipts(&text, &AssetRegistry::default(), &ReceiptDefaults::default()) {
                Ok(receipts) => prop_assert_eq!(&receipts[0].id, "0xab"),
                Err(error) => prop_assert!((2..=text.lines().count() + 1).contains(&error.line), "{error}"),
            }
        }
    }
}
