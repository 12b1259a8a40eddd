//! Reads the JSON-RPC or A2A message in a request body: what it calls, and which of its members are volatile.
//!
//! A volatile member is one that a client regenerates for each retry, such as `id`.

use std::ops::Range;

use serde_json::Value;

use super::{finder::PaymentFinder, keys::JsonKeyClass};
use crate::stream::json::{JsonString, JsonToken, JsonTokenKind, LexerAction};

/// The maximum number of spans per protocol. A message has at most five volatile members unless it repeats a key.
const MAX_VOLATILE_SPANS: usize = 8;
/// The nesting level of the deepest member that is read, which is `params.message.KEY`.
const MAX_MEMBER_LEVEL: usize = 3;
/// The maximum source length of an `id`. A longer one is treated as null.
const MAX_ID_BYTES: usize = 1024;
/// The MCP tools with which the commerce protocols ACP and UCP place an order.
const CHECKOUT_TOOLS: [&str; 2] = ["complete_checkout", "complete_checkout_session"];

/// The top-level members of one request message.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct MessageEnvelope {
    /// Whether the message is an element of a JSON-RPC batch.
    pub is_in_batch: bool,
    /// The A2A task that the message continues.
    pub task_id: Option<String>,
    id: Value,
    method: Option<String>,
    /// The value of `params.name`.
    name: Option<String>,
    /// Whether the message has a `jsonrpc` key.
    has_rpc_version: bool,
    has_params: bool,
    /// Whether it has `message.role`, which identifies an A2A message.
    has_role: bool,
    /// The spans of the volatile JSON-RPC members, `id` and `_meta`.
    rpc_spans: Vec<Range<u64>>,
    /// The spans of the volatile A2A members, `messageId`, `contextId` and `taskId`.
    a2a_spans: Vec<Range<u64>>,
}

impl MessageEnvelope {
    /// Returns whether the message is a JSON-RPC request.
    pub fn is_json_rpc(&self) -> bool {
        self.method.is_some() && (self.has_rpc_version || self.has_params)
    }

    /// Returns whether the message is an A2A message, over JSON-RPC or REST.
    pub fn is_a2a(&self) -> bool {
        self.has_role
    }

    /// Returns whether the message calls an MCP tool.
    pub fn is_tool_call(&self) -> bool {
        self.method.as_deref() == Some("tools/call")
    }

    /// Returns whether the message calls a tool that places an order, which spends without carrying a payment.
    pub(crate) fn is_checkout(&self) -> bool {
        self.is_tool_call() && self.get_tool_name().is_some_and(|name| CHECKOUT_TOOLS.contains(&name))
    }

    /// Returns the `id` that the response will have: null unless the message is JSON-RPC.
    pub fn get_id(&self) -> Value {
        if self.is_json_rpc() { self.id.clone() } else { Value::Null }
    }

    /// Returns `params.name`, which names an MCP tool or prompt.
    pub fn get_tool_name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    /// Returns the spans of the values that a client regenerates for each attempt, such as `id` and `_meta`.
    pub fn list_volatile_spans(&self) -> impl Iterator<Item = Range<u64>> {
        // A REST body can also have `method` and `params`, but its `id` identifies the item that is bought.
        let is_protocol_request = self.is_json_rpc() && (self.has_rpc_version || self.is_tool_call() || self.is_a2a());
        let rpc_spans = if is_protocol_request { &self.rpc_spans[..] } else { &[] };
        let a2a_spans = if self.is_a2a() { &self.a2a_spans[..] } else { &[] };
        rpc_spans.iter().chain(a2a_spans).cloned()
    }
}

/// Builds a [`MessageEnvelope`] from JSON tokens.
#[derive(Default)]
pub(crate) struct EnvelopeReader {
    /// The message that is being read.
    current: MessageEnvelope,
    /// The message that holds the payment, or else the first. It is `None` until one has ended.
    selected: Option<MessageEnvelope>,
    selected_has_payment: bool,
    is_batch: bool,
    /// The volatile member that is being read.
    volatile_member: Option<VolatileMember>,
    /// Whether the top-level key `params` or `message` has been read, after which any key may follow.
    has_content: bool,
    /// Whether the body has a top-level key or batch item that does not belong in a JSON-RPC or A2A message.
    has_foreign_key: bool,
    /// Whether a top-level key has identified the body as a prompt for a model.
    is_prompt: bool,
    has_ended: bool,
}

/// A member whose value differs between attempts.
struct VolatileMember {
    key: JsonKeyClass,
    depth: usize,
    /// The offset at which the value starts.
    start: u64,
}

impl EnvelopeReader {
    pub(crate) fn envelope(&self) -> &MessageEnvelope {
        self.selected.as_ref().unwrap_or(&self.current)
    }

    /// Returns whether a key or batch item read so far rules out a JSON-RPC or A2A message.
    pub(crate) fn has_foreign_key(&self) -> bool {
        self.has_foreign_key
    }

    pub(crate) fn is_prompt(&self) -> bool {
        self.is_prompt
    }

    /// Returns whether the first document has ended.
    pub(crate) fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Processes `token`, which `finder` must already have processed. `key` is its class if it is a key.
    pub(crate) fn visit_token(&mut self, token: &JsonToken, key: JsonKeyClass, finder: &PaymentFinder) -> LexerAction {
        if token.depth == 0 && token.kind != JsonTokenKind::End {
            self.is_batch = token.kind == JsonTokenKind::ArrayStart;
        }
        // The members of a message are at level 1, with or without a batch around it.
        let level = token.depth.saturating_sub(usize::from(self.is_batch));
        if level > MAX_MEMBER_LEVEL {
            return LexerAction::Continue;
        }
        match token.kind {
            JsonTokenKind::Key(_) => return self.visit_key(key, level, token, finder),
            JsonTokenKind::ArrayStart | JsonTokenKind::String(_) | JsonTokenKind::Literal(_)
                if level == 0 && token.depth == 1 =>
            {
                self.has_foreign_key = true;
            }
            JsonTokenKind::String(string) => self.visit_string(string, level, finder),
            JsonTokenKind::Captured(Some(json)) if json.len() <= MAX_ID_BYTES => {
                self.current.id = serde_json::from_slice(json).unwrap_or_default();
            }
            JsonTokenKind::Comma => self.end_member(token.depth, token.span.start),
            JsonTokenKind::End => {
                self.end_member(token.depth + 1, token.span.start);
                if level == 0 {
                    self.end_message(finder);
                }
                self.has_ended |= token.depth == 0;
            }
            _ => {}
        }
        LexerAction::Continue
    }

    fn visit_key(&mut self, key: JsonKeyClass, level: usize, token: &JsonToken, finder: &PaymentFinder) -> LexerAction {
        let (container_name, _) = finder.get_location();
        let is_volatile = match (level, container_name, key) {
            (1, _, JsonKeyClass::Id | JsonKeyClass::Meta) | (2, JsonKeyClass::Params, JsonKeyClass::Meta) => true,
            (2.., JsonKeyClass::Message, JsonKeyClass::MessageId | JsonKeyClass::ContextId | JsonKeyClass::TaskId) => {
                true
            }
            (2.., JsonKeyClass::Message, JsonKeyClass::Role) => {
                self.current.has_role = true;
                false
            }
            _ => false,
        };

        if is_volatile && self.volatile_member.is_none() {
            self.volatile_member = Some(VolatileMember { key, depth: token.depth, start: token.span.end });
        }

        if level == 1 {
            self.current.has_rpc_version |= key == JsonKeyClass::JsonRpc;
            self.current.has_params |= key == JsonKeyClass::Params;
            self.has_content |= matches!(key, JsonKeyClass::Params | JsonKeyClass::Message);
            self.is_prompt |= !self.has_content
                && matches!(key, JsonKeyClass::Model | JsonKeyClass::Conversation | JsonKeyClass::Tools);
            self.has_foreign_key |= !self.has_content
                && !matches!(
                    key,
                    JsonKeyClass::JsonRpc
                        | JsonKeyClass::Id
                        | JsonKeyClass::Method
                        | JsonKeyClass::Meta
                        | JsonKeyClass::Metadata
                        | JsonKeyClass::RequestOption
                );
        }
        if level == 1 && key == JsonKeyClass::Id { LexerAction::Capture } else { LexerAction::Continue }
    }

    fn visit_string(&mut self, string: JsonString, level: usize, finder: &PaymentFinder) {
        let field = match (level, finder.get_location()) {
            (1, (_, JsonKeyClass::Method)) => &mut self.current.method,
            (2, (JsonKeyClass::Params, JsonKeyClass::Name)) => &mut self.current.name,
            (2.., (JsonKeyClass::Message, JsonKeyClass::TaskId)) => &mut self.current.task_id,
            _ => return,
        };
        *field = string.to_text().map(|text| String::from_utf8_lossy(&text).into_owned());
    }

    /// Records the span of the volatile member at `depth`, if one ends at the offset `end`.
    fn end_member(&mut self, depth: usize, end: u64) {
        let Some(VolatileMember { key, start, .. }) = self.volatile_member.take_if(|member| member.depth == depth)
        else {
            return;
        };
        let spans = if matches!(key, JsonKeyClass::Id | JsonKeyClass::Meta) {
            &mut self.current.rpc_spans
        } else {
            &mut self.current.a2a_spans
        };
        if spans.len() < MAX_VOLATILE_SPANS {
            spans.push(start..end);
        }
    }

    /// Selects the completed message if it is the first, or the first with a payment.
    fn end_message(&mut self, finder: &PaymentFinder) {
        let message = MessageEnvelope { is_in_batch: self.is_batch, ..std::mem::take(&mut self.current) };
        let has_payment = finder.has_payment() || message.is_checkout();
        if self.selected.is_none() || (has_payment && !self.selected_has_payment) {
            self.selected = Some(message);
            self.selected_has_payment = has_payment;
        }
    }
}
