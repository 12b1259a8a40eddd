//! Extracts the payment that a [`PaymentScanner`] found in a body, and replaces it for a retry.

use std::ops::Range;

use bytes::Bytes;
use http::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    credential::{MPP_META_KEY, PaymentCredential, X402_META_KEY},
    json::{JsonFields, StrictJson, refuse_ambiguous, refuse_malformed, refuse_unsupported},
    purchase::{PurchaseHasher, PurchaseId},
    scanner::{MessageEnvelope, PaymentFinding, PaymentKind, PaymentScanner},
    x402::MAX_PAYMENT_BYTES,
};
use crate::{
    refusal::Refusal,
    stream::{
        ChunkReader,
        spans::{SpanSegment, SpanSplitter},
    },
};

/// The longest JSON-RPC request that sends a transaction. One with six blobs takes 1.6 MB.
const MAX_TRANSACTION_REQUEST_BYTES: u64 = 2 << 20;
/// The size limit of an encoded payment, which allows for the overhead of base64 or escapes.
const MAX_ENCODED_PAYMENT_BYTES: u64 = 2 * MAX_PAYMENT_BYTES as u64;

/// The single payment in a request body.
pub struct EmbeddedPayment {
    /// The undecoded payment.
    pub credential: PaymentCredential,
    /// The id of the purchase: a digest of the body without the payment and the members that differ between attempts.
    pub purchase_id: PurchaseId,
    /// The JSON-RPC or A2A message that contains the payment.
    pub envelope: MessageEnvelope,
    /// The offsets of the payment's JSON value in the decoded body.
    pub span: Range<u64>,
}

impl EmbeddedPayment {
    /// Extracts the payment from a complete `body` for which [`PaymentScanner::has_payment`] is true.
    pub fn from_body(body: &[u8], meter_rpc: bool) -> Result<Self, Refusal> {
        let mut extractor = PaymentExtractor::new(&PaymentScanner::scan_body(body, meter_rpc))?;
        extractor.feed(body);
        extractor.to_payment()
    }

    /// Returns the id of the response that reports the payment's result, if the payment is in an MCP or A2A message.
    pub fn get_response_id(&self) -> Option<Value> {
        let is_message = self.envelope.is_json_rpc() || self.envelope.is_a2a();
        (is_message && matches!(self.credential, PaymentCredential::Meta(..))).then(|| self.envelope.get_id())
    }

    /// Returns `body`, from which this payment was extracted, with `replacement` as its payment.
    pub fn replace_credential(&self, body: &[u8], replacement: &PaymentCredential) -> Vec<u8> {
        [&body[..self.span.start as usize], replacement.as_bytes(), &body[self.span.end as usize..]].concat()
    }
}

/// Reads a body again after the scan, to extract its payment and hash the remaining bytes.
pub struct PaymentExtractor {
    /// The kind and byte range of the payment, or `None` for a checkout request, which spends without containing one.
    finding: Option<PaymentFinding>,
    envelope: MessageEnvelope,
    /// Separates the payment's bytes from the rest of the body.
    splitter: SpanSplitter,
    /// The bytes of the payment's JSON value that have been read so far.
    json: Vec<u8>,
    hasher: PurchaseHasher,
}

impl PaymentExtractor {
    /// Creates an extractor for the body that `scanner` has read completely. Fails unless it has exactly one payment.
    pub fn new(scanner: &PaymentScanner) -> Result<Self, Refusal> {
        let envelope = scanner.envelope().clone();
        let finding = match scanner.findings() {
            [] if envelope.is_checkout() => None,
            [] => return Err(refuse_malformed("the body holds a payment that is incomplete or nested too deeply")),
            _ if scanner.has_repeated_meta() => return Err(refuse_ambiguous("the key _meta appears twice")),
            [finding] if !envelope.is_checkout() => Some(check_finding(finding)?.clone()),
            _ => return Err(refuse_ambiguous("the body holds more than one payment")),
        };
        let payment_span = finding.as_ref().map(|finding| finding.span.clone());
        let omitted_spans = envelope.list_volatile_spans().chain(payment_span.clone()).collect();
        Ok(Self {
            finding,
            envelope,
            splitter: SpanSplitter::new(payment_span),
            json: Vec::new(),
            hasher: PurchaseHasher::new(&HeaderMap::new(), omitted_spans),
        })
    }

    /// Returns the payment, once the whole body has been fed.
    pub fn to_payment(&self) -> Result<EmbeddedPayment, Refusal> {
        let mut purchase_id = PurchaseId::Certain(self.hasher.compute_digest());
        let copy_json = || Bytes::copy_from_slice(&self.json);
        let credential = match self.finding.as_ref().map(|finding| finding.kind) {
            None => PaymentCredential::for_checkout(purchase_id),
            Some(PaymentKind::Mpp) => PaymentCredential::Meta(MPP_META_KEY, copy_json()),
            Some(PaymentKind::X402 | PaymentKind::BareAuthorization) => {
                PaymentCredential::Meta(X402_META_KEY, copy_json())
            }
            Some(PaymentKind::SendTransaction) => {
                let credential = parse_send_request(&self.json)?;
                purchase_id = PurchaseId::from_content(credential.as_bytes());
                credential
            }
        };
        let span = self.finding.as_ref().map_or(0..0, |finding| finding.span.clone());
        Ok(EmbeddedPayment { credential, purchase_id, envelope: self.envelope.clone(), span })
    }
}

impl ChunkReader for PaymentExtractor {
    fn feed(&mut self, chunk: &[u8]) {
        self.hasher.feed(chunk);
        self.splitter.split(chunk, |segment| {
            if let SpanSegment::Inside(bytes) = segment {
                self.json.extend_from_slice(bytes);
            }
        });
    }
}

/// Returns `finding`, or a refusal if its kind is unsupported or it exceeds the size limit of its kind.
fn check_finding(finding: &PaymentFinding) -> Result<&PaymentFinding, Refusal> {
    let max_bytes = match finding.kind {
        PaymentKind::BareAuthorization => {
            return Err(refuse_unsupported("a signed token authorization outside an x402 or MPP payment"));
        }
        PaymentKind::SendTransaction => MAX_TRANSACTION_REQUEST_BYTES,
        PaymentKind::X402 | PaymentKind::Mpp => MAX_ENCODED_PAYMENT_BYTES,
    };
    if finding.span.end - finding.span.start > max_bytes {
        return Err(refuse_malformed(format_args!("it is longer than {max_bytes} bytes")));
    }
    Ok(finding)
}

/// Parses a JSON-RPC request that sends a transaction.
fn parse_send_request(json: &[u8]) -> Result<PaymentCredential, Refusal> {
    #[derive(Deserialize)]
    struct SendTransactionRequest<'a> {
        method: String,
        #[serde(borrow)]
        params: &'a RawValue,
    }
    // Go servers match keys case-insensitively, so a key in another case could replace the member that was checked.
    let parsed = StrictJson::parse(json)?;
    let fields = JsonFields::from_json(&parsed, "request")?;
    fields.get("method")?;
    fields.get("params")?;

    let request: SendTransactionRequest = serde_json::from_slice(json).map_err(refuse_malformed)?;
    Ok(PaymentCredential::Rpc(request.method, Bytes::copy_from_slice(request.params.get().as_bytes())))
}

/// Returns the MCP result of a tool call that sentinel rejects itself, with `body` as the text that the model reads.
pub fn build_tool_error_result(body: &Value) -> Value {
    json!({ "resultType": "complete", "isError": true, "content": [{ "type": "text", "text": body.to_string() }] })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::refusal::RefusalCode;

    #[test]
    fn purchase_id_ignores_key_order_and_volatile_members() {
        let bodies = [
            r#"{"id":1,"method":"tools/call","params":{"name":"w","arguments":{"a":1,"b":2},"_meta":{"x402/payment":{"n":1}}}}"#,
            r#"{"params":{"_meta":{"x402/payment": "2","progressToken":9},"arguments":{"b":2, "a":1},"name":"w"},"method":"tools/call","id":"x"}"#,
            r#"{"id":1,"method":"tools/call","params":{"name":"w","arguments":{"a":1,"b":3},"_meta":{"x402/payment":{"n":1}}}}"#,
        ];
        let [first, retry, different] = bodies.map(|body| EmbeddedPayment::from_body(body.as_bytes(), true).unwrap());
        assert!(first.purchase_id == retry.purchase_id && first.purchase_id != different.purchase_id);
        assert_eq!(
            retry.replace_credential(bodies[1].as_bytes(), &first.credential),
            bodies[1].replace("\"2\"", r#"{"n":1}"#).as_bytes()
        );
    }

    #[test]
    fn purchase_id_covers_large_and_high_precision_arguments() {
        let compute_purchase_id = |id: u32, argument: &str| {
            let params = format!(r#"{{"arguments":[{argument}],"_meta":{{"x402/payment":{{"n":{id}}}}}}}"#);
            EmbeddedPayment::from_body(
                format!(r#"{{"id":{id},"method":"tools/call","params":{params}}}"#).as_bytes(),
                true,
            )
            .unwrap()
            .purchase_id
        };
        for prefix in ["1".repeat(25), "0,".repeat(200_000)] {
            assert_eq!(compute_purchase_id(1, &format!("{prefix}1")), compute_purchase_id(22, &format!("{prefix}1")));
            assert_ne!(compute_purchase_id(1, &format!("{prefix}1")), compute_purchase_id(1, &format!("{prefix}2")));
        }
    }

    #[test]
    fn purchase_id_omits_only_protocol_generated_members() {
        let compute_purchase_id = |template: &str, value: &str| {
            let body = format!(r#"{{"payment":{{"x402Version":2,"payload":{{}}}},{}}}"#, template.replace('?', value));
            EmbeddedPayment::from_body(body.as_bytes(), true).unwrap().purchase_id
        };
        for (template, is_same) in [
            (r#""jsonrpc":"2.0","method":"m","id":?"#, true),
            (r#""method":"tools/call","id":?,"params":{"_meta":?}"#, true),
            (r#""message":{"role":"user","messageId":?,"contextId":?,"taskId":?}"#, true),
            (r#""method":"summarize","params":{},"id":?"#, false),
            (r#""jsonrpc":"2.0","method":"m","params":{"meta":?}"#, false),
            (r#""message":{"messageId":?}"#, false),
        ] {
            assert_eq!(compute_purchase_id(template, "1") == compute_purchase_id(template, "2"), is_same, "{template}");
        }
        let message = r#""message":{?"role":"user","parts":[]}"#;
        assert_eq!(compute_purchase_id(message, ""), compute_purchase_id(message, r#""contextId":"c","#));
    }

    proptest::proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(512))]

        #[test]
        fn replaces_exactly_the_extracted_payment(index in 0..80usize, byte: u8) {
            let mut body =
                br#"{"id":1,"method":"m","params":{"name":"w","_meta":{"a":[1],"x402/payment":{"n":1}}}}"#.to_vec();
            body[index] = byte;
            if let Ok(original) = EmbeddedPayment::from_body(&body, true) && !original.span.is_empty() {
                let replacement = PaymentCredential::Meta(X402_META_KEY, Bytes::from_static(b"[]"));
                let new_body = original.replace_credential(&body, &replacement);
                let replaced = EmbeddedPayment::from_body(&new_body, true).unwrap();
                proptest::prop_assert!(replaced.credential.as_bytes() == "[]");
                proptest::prop_assert!(replaced.purchase_id == original.purchase_id);
            }
        }
    }

    #[test]
    fn rejects_multiple_or_ambiguous_payments() {
        for body in [
            r#"{"params":{"_meta":{"x402/payment":{},"org.paymentauth/credential":{}}}}"#,
            r#"{"params":{"_meta":{"x402/payment":{}},"meta":{"x402/payment":{}}}}"#,
            r#"{"params":{"_meta":{"x402/payment":{}},"_meta":{"x402/payment":{}}}}"#,
            r#"{"x402Version":2,"payload":{},"extensions":{"x402Version":2,"payload":{}}}"#,
            r#"{"method":"eth_sendRawTransaction","params":["0x1"],"Params":["0x2"]}"#,
            r#"[{"method":"sendTransaction","params":["a"]},{"method":"sendTransaction","params":["b"]}]"#,
        ] {
            assert_eq!(
                EmbeddedPayment::from_body(body.as_bytes(), true).err().map(|refusal| refusal.code),
                Some(RefusalCode::PaymentAmbiguous),
                "{body}"
            );
        }
    }
}
