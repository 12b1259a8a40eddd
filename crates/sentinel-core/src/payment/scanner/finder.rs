//! Recognizes payments among the tokens of a JSON document, at any depth and with their keys in any order.

use std::{collections::VecDeque, ops::Range};

use super::{PaymentScanner, context::PromptContext, keys::JsonKeyClass};
use crate::{
    payment::{credential::decode_base64, http_auth::extract_mpp_token, rpc::is_send_method},
    stream::json::{JsonString, JsonToken, JsonTokenKind},
};

/// The maximum number of open containers that are tracked. Beyond it, the outermost one without payment indicators is
/// evicted until it is re-entered.
const MAX_TRACKED_CONTAINERS: usize = 256;
/// The maximum number of findings that are recorded. Two already cause a refusal.
const MAX_FINDINGS: usize = 8;

/// The length of the shortest EVM signature, in hex with its prefix.
const MIN_SIGNATURE_LENGTH: u64 = 130;

/// The form of a payment in a body.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PaymentKind {
    /// An x402 payment, as an object or encoded in a string.
    X402,
    /// An MPP credential, as an object or encoded in a string.
    Mpp,
    /// A JSON-RPC request that makes a node or a wallet send a transaction.
    SendTransaction,
    /// A signed token authorization without the envelope that names its chain and token.
    BareAuthorization,
}

/// A payment and its location.
#[derive(Clone, Debug, PartialEq)]
pub struct PaymentFinding {
    /// The form of the payment.
    pub kind: PaymentKind,
    /// The byte offsets of its JSON value.
    pub span: Range<u64>,
}

/// Tracks the open JSON containers, and records those that are payments.
pub(crate) struct PaymentFinder {
    /// Whether a JSON-RPC request that sends a transaction counts as a payment.
    meter_rpc: bool,
    /// Whether strings are decoded and scanned. It is false inside a decoded string, which bounds the recursion.
    decodes_strings: bool,
    has_repeated_meta: bool,
    /// The open containers, innermost last.
    containers: VecDeque<OpenContainer>,
    findings: Vec<PaymentFinding>,
    has_payment: bool,
}

/// An object or an array whose end has not been reached.
#[derive(Default)]
struct OpenContainer {
    depth: usize,
    is_array: bool,
    /// The offset of the opening bracket, or `None` if the container was evicted and re-entered.
    start: Option<u64>,
    /// The key of which this container is the value.
    name: JsonKeyClass,
    /// The key of the member that is being read.
    key: JsonKeyClass,
    context: PromptContext,
    /// Whether the object has a `_meta` key.
    has_meta: bool,
    /// The offset of the first member that could hold a signature, before it is known whether this is a payment.
    undecided_offset: Option<u64>,
    indicators: PaymentIndicators,
}

/// The evidence of a payment in the members of an object that have been read so far.
#[derive(Default, PartialEq)]
struct PaymentIndicators {
    /// The protocol that the key of this container implies, if a transport carries payments under that key.
    transport_kind: Option<PaymentKind>,
    /// Whether the object has a scalar `x402Version`.
    has_version: bool,
    /// Whether the object has an `accepted` object, or a `scheme` of `exact` or `upto`.
    has_offer: bool,
    has_payload: bool,
    /// Whether its `payload` has a signature or a transaction.
    has_signed_payload: bool,
    /// Whether the object has `challenge.intent`.
    has_mpp_challenge: bool,
    has_signature: bool,
    /// Whether the object or its authorization has a key that only a signed token authorization has.
    has_signed_terms: bool,
    /// Whether its `method` is a JSON-RPC method that sends a transaction.
    has_send_method: bool,
    /// Whether the object has `params`, or is at a position where a server expects a JSON-RPC request.
    is_rpc_request: bool,
}

impl PaymentIndicators {
    /// Returns the kind of payment that the indicators establish, if any.
    fn classify(&self) -> Option<PaymentKind> {
        if self.transport_kind.is_some() {
            self.transport_kind
        } else if (self.has_version && self.has_payload) || (self.has_offer && self.has_signed_payload) {
            Some(PaymentKind::X402)
        } else if self.has_mpp_challenge && self.has_payload {
            Some(PaymentKind::Mpp)
        } else if self.has_send_method && self.is_rpc_request {
            Some(PaymentKind::SendTransaction)
        } else {
            (self.has_signature && self.has_signed_terms).then_some(PaymentKind::BareAuthorization)
        }
    }
}

impl OpenContainer {
    /// Returns the protocol of the current member, if it is one in which a transport carries payments.
    fn get_transport_kind(&self) -> Option<PaymentKind> {
        match (self.name, self.key) {
            (JsonKeyClass::Meta | JsonKeyClass::Metadata, JsonKeyClass::X402Slot) => Some(PaymentKind::X402),
            (JsonKeyClass::Meta | JsonKeyClass::Metadata, JsonKeyClass::MppSlot) => Some(PaymentKind::Mpp),
            _ => None,
        }
    }
}

impl PaymentFinder {
    pub(crate) fn new(meter_rpc: bool, decodes_strings: bool) -> Self {
        Self {
            meter_rpc,
            decodes_strings,
            has_repeated_meta: false,
            containers: VecDeque::new(),
            findings: Vec::new(),
            has_payment: false,
        }
    }

    pub(crate) fn has_payment(&self) -> bool {
        self.has_payment
    }

    /// Returns whether an object has `_meta` twice. Servers differ in which one they use.
    pub(crate) fn has_repeated_meta(&self) -> bool {
        self.has_repeated_meta
    }

    pub(crate) fn findings(&self) -> &[PaymentFinding] {
        &self.findings
    }

    /// Returns the offset in each open container of the first member that could hold a signature.
    pub(crate) fn list_undecided_offsets(&self) -> impl Iterator<Item = u64> {
        self.containers.iter().filter_map(|container| container.undecided_offset)
    }

    /// Returns whether the current position is inside a tool's data in a prompt, where keys are ignored.
    pub(crate) fn is_in_tool_data(&self) -> bool {
        self.containers.back().is_some_and(|container| container.context == PromptContext::ToolData)
    }

    /// Returns the key of the innermost open container, and that of its current member.
    pub(crate) fn get_location(&self) -> (JsonKeyClass, JsonKeyClass) {
        self.containers.back().map(|container| (container.name, container.key)).unwrap_or_default()
    }

    /// Processes `token`. `key` is its class if it is a key.
    pub(crate) fn visit_token(&mut self, token: &JsonToken, key: JsonKeyClass) {
        match token.kind {
            JsonTokenKind::ObjectStart | JsonTokenKind::ArrayStart => self.open_container(token),
            JsonTokenKind::End => self.close_container(token),
            JsonTokenKind::Key(_) => self.visit_key(key, token.span.start),
            JsonTokenKind::Comma => self.visit_key(JsonKeyClass::None, token.span.start),
            JsonTokenKind::String(string) => self.visit_string(string, token),
            JsonTokenKind::Literal(first_byte) => self.visit_literal(first_byte, token),
            JsonTokenKind::Captured(_) | JsonTokenKind::NotJson => {}
        }
    }

    fn open_container(&mut self, token: &JsonToken) {
        let is_object = token.kind == JsonTokenKind::ObjectStart;
        let mut container = OpenContainer {
            depth: token.depth,
            is_array: !is_object,
            start: Some(token.span.start),
            ..OpenContainer::default()
        };
        container.indicators.is_rpc_request =
            token.depth <= 1 && self.containers.back().is_none_or(|batch| batch.is_array);
        if let Some(parent) = self.containers.back() {
            container.name = parent.key;
            container.indicators.transport_kind = parent.get_transport_kind();
            container.context = parent.context.enter_container(parent.key, !is_object);
        }

        match container.name {
            JsonKeyClass::Payload => self.update_innermost(|parent| parent.indicators.has_payload |= is_object),
            JsonKeyClass::Accepted => self.update_innermost(|parent| parent.indicators.has_offer |= is_object),
            JsonKeyClass::Params => self.update_innermost(|parent| parent.indicators.is_rpc_request = true),
            _ => {}
        }

        if self.containers.len() == MAX_TRACKED_CONTAINERS {
            self.evict_container();
        }
        self.has_payment |=
            container.indicators.transport_kind.is_some() && container.context != PromptContext::ToolData;
        self.containers.push_back(container);
    }

    /// Removes the outermost container that has no payment indicators.
    fn evict_container(&mut self) {
        let index = self.containers.iter().position(|container| container.indicators == PaymentIndicators::default());
        // If every level has indicators, evicting any container could hide a payment, so one is assumed.
        self.has_payment |= index.is_none();
        self.containers.remove(index.unwrap_or(0));
    }

    fn close_container(&mut self, token: &JsonToken) {
        let Some(container) = self.containers.pop_back() else { return };
        // Restore the parent if it was evicted.
        if let Some(depth) = token.depth.checked_sub(1)
            && self.containers.back().is_none_or(|parent| parent.depth != depth)
        {
            self.containers.push_back(OpenContainer { depth, ..OpenContainer::default() });
        }
        if container.context != PromptContext::ToolData
            && let Some(kind) = container.indicators.classify()
            && let Some(start) = container.start
        {
            self.add_finding(kind, start..token.span.end);
        }
    }

    fn visit_key(&mut self, key: JsonKeyClass, offset: u64) {
        let Some(container) = self.containers.back_mut() else { return };
        container.key = key;
        if key == JsonKeyClass::Meta {
            self.has_repeated_meta |= container.has_meta;
            container.has_meta = true;
        }
        if matches!(
            key,
            JsonKeyClass::Payload
                | JsonKeyClass::Signature
                | JsonKeyClass::Authorization
                | JsonKeyClass::SignedTerm
                | JsonKeyClass::Params
        ) {
            container.undecided_offset.get_or_insert(offset);
        }
        match (container.name, key) {
            (JsonKeyClass::Authorization, JsonKeyClass::SignedTerm) => {
                self.update_parent(|parent| parent.indicators.has_signed_terms = true)
            }
            (_, JsonKeyClass::SignedTerm) => {
                self.update_innermost(|container| container.indicators.has_signed_terms = true)
            }
            _ => {}
        }
    }

    fn visit_literal(&mut self, first_byte: u8, token: &JsonToken) {
        let Some(container) = self.containers.back().filter(|container| container.context != PromptContext::ToolData)
        else {
            return;
        };
        match container.get_transport_kind() {
            Some(kind) if first_byte != b'n' => self.add_finding(kind, token.span.clone()),
            _ if container.key == JsonKeyClass::X402Version => {
                self.update_innermost(|container| container.indicators.has_version = true)
            }
            _ => {}
        }
    }

    /// Processes a string value. Only a scalar counts as a signature or a version, so that the JSON Schema of a payment
    /// is not mistaken for one.
    fn visit_string(&mut self, string: JsonString, token: &JsonToken) {
        let Some(container) = self.containers.back().filter(|container| container.context != PromptContext::ToolData)
        else {
            return;
        };
        let container_name = container.name;
        let key = container.key;
        let should_decode = self.decodes_strings && !container.context.is_text(key, token.depth);
        let encoded_kind = if should_decode { classify_encoded_payment(string) } else { None };
        if let Some(kind) = container.get_transport_kind().or(encoded_kind) {
            return self.add_finding(kind, token.span.clone());
        }

        match (container_name, key) {
            (JsonKeyClass::Payload, JsonKeyClass::Signature | JsonKeyClass::Transaction) => {
                self.update_parent(|parent| parent.indicators.has_signed_payload = true);
            }
            (JsonKeyClass::Challenge, JsonKeyClass::Intent) => {
                self.update_parent(|parent| parent.indicators.has_mpp_challenge = true)
            }
            _ => {}
        }
        match key {
            JsonKeyClass::Signature if string.length >= MIN_SIGNATURE_LENGTH && string.prefix.starts_with(b"0x") => {
                self.update_innermost(|container| container.indicators.has_signature = true)
            }
            JsonKeyClass::X402Version => self.update_innermost(|container| container.indicators.has_version = true),
            JsonKeyClass::Scheme if string.to_text().is_some_and(|scheme| matches!(&*scheme, b"exact" | b"upto")) => {
                self.update_innermost(|container| container.indicators.has_offer = true);
            }
            JsonKeyClass::Method
                if self.meter_rpc && string.to_text().is_some_and(|method| is_send_method(&method)) =>
            {
                self.update_innermost(|container| container.indicators.has_send_method = true);
            }
            JsonKeyClass::MppMessageType if token.depth == 1 => {
                self.has_payment |= string.to_text().is_some_and(|text| *text == *b"authorization");
            }
            _ => {}
        }
    }

    fn update_innermost(&mut self, update: impl FnOnce(&mut OpenContainer)) {
        self.update_container(1, update);
    }

    fn update_parent(&mut self, update: impl FnOnce(&mut OpenContainer)) {
        self.update_container(2, update);
    }

    /// Applies `update` to the container at `level`, where 1 is the innermost, and records whether it has become a
    /// payment.
    fn update_container(&mut self, level: usize, update: impl FnOnce(&mut OpenContainer)) {
        let Some(index) = self.containers.len().checked_sub(level) else { return };
        let container = &mut self.containers[index];
        update(container);
        self.has_payment |= container.context != PromptContext::ToolData && container.indicators.classify().is_some();
    }

    fn add_finding(&mut self, kind: PaymentKind, span: Range<u64>) {
        self.has_payment = true;
        // The authorization inside a payment is part of that payment.
        self.findings.retain(|inner| inner.kind != PaymentKind::BareAuthorization || inner.span.start < span.start);
        if self.findings.len() < MAX_FINDINGS {
            self.findings.push(PaymentFinding { kind, span });
        }
    }
}

/// Returns whether a string that starts with `prefix` may hold a payment: as JSON text, or as the value of a header,
/// which is base64 of a JSON object with or without MPP's `Payment` scheme.
pub(crate) fn may_be_encoded_payment(prefix: &[u8]) -> bool {
    matches!(prefix, [b'e', b'y' | b'w', b'J' | b'A' | b'o' | b'0', ..] | [b'{', b'\\' | b' ', ..])
        || prefix.get(..8).is_some_and(|scheme| scheme.eq_ignore_ascii_case(b"payment "))
}

/// Decodes `string`, and returns the kind of payment that it consists of, if any.
fn classify_encoded_payment(string: JsonString) -> Option<PaymentKind> {
    if !may_be_encoded_payment(string.prefix) {
        return None;
    }
    let text = string.to_text()?;
    let decoded = decode_base64(extract_mpp_token(&text).unwrap_or(&text));
    let scanner = PaymentScanner::scan_decoded_string(decoded.as_deref().unwrap_or(&text));
    let outermost = scanner.findings().last().filter(|finding| finding.span.start == 0)?;
    Some(outermost.kind)
}
