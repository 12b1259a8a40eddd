//! Extracts challenges, receipts and failures from streamed MCP and A2A responses, in constant memory.

mod fields;
#[cfg(test)]
mod tests;

use serde_json::{Value, value::RawValue};

use self::fields::{ResponsePathSegment, RpcResponseField, strip_a2a_wrappers};
use super::{
    challenge::{Challenge, MAX_OFFERS, Offer},
    mpp,
    receipt::SettlementReceipt,
};
use crate::{
    asset::AssetRegistry,
    refusal::Refusal,
    stream::{
        ChunkReader,
        json::{JsonToken, JsonTokenKind, LexerAction},
        messages::MessageLexer,
    },
};

/// MPP's JSON-RPC error codes for a payment that is required, and for one that failed verification.
const MPP_ERROR_CODES: [i64; 2] = [-32042, -32043];
/// The longest challenge or receipt that is read. A challenge with 100 offers takes about 40 KiB.
const MAX_VALUE_BYTES: usize = 64 << 10;
/// The maximum length of a request id or task id. A longer one is ignored.
const MAX_ID_BYTES: usize = 1024;
/// The length of the longest path that is read, which is `result.task.status.message.metadata.KEY`.
const MAX_PATH_LENGTH: usize = 6;
/// The maximum number of responses buffered between calls to `take_responses`. One chunk of a large batch can complete
/// more.
const MAX_PENDING_RESPONSES: usize = 4096;

/// The payment-related content of one MCP or A2A response.
#[derive(Default)]
pub struct RpcResponse {
    /// The JSON-RPC id, or null for a response over REST.
    pub id: Value,
    /// Whether the request failed or was answered with a challenge.
    pub is_failure: bool,
    /// Whether the response requests a payment.
    pub requires_payment: bool,
    /// Whether the response is an intermediate update of an A2A task.
    pub is_progress: bool,
    /// The id of the A2A task that the response belongs to.
    pub task_id: Option<String>,
    /// The x402 challenge.
    pub challenge: Option<Challenge>,
    /// The MPP challenges, each an unparsed JSON object.
    pub mpp_challenges: Vec<Box<RawValue>>,
    /// The receipt for the payment in the request.
    pub receipt: Option<SettlementReceipt>,
}

impl RpcResponse {
    /// Returns the responses in the complete message or batch `json`. Requests and notifications are skipped.
    pub fn parse_all(json: &[u8]) -> Vec<Self> {
        let mut reader = RpcResponseReader::default();
        reader.feed(json);
        reader.take_responses()
    }

    /// Returns each x402 and MPP offer in the response, or the refusal that explains why it cannot be priced.
    pub fn list_offers(&self, assets: &AssetRegistry) -> Vec<Result<Offer, Refusal>> {
        let x402_offers = self.challenge.iter().flat_map(|challenge| challenge.list_offers(assets));
        let mpp_offers =
            self.mpp_challenges.iter().map(|challenge| mpp::parse_offer(challenge.get().as_bytes(), assets));
        x402_offers.chain(mpp_offers).collect()
    }
}

/// Extracts the responses from a body, as JSON or as server-sent events, or from a WebSocket message.
pub struct RpcResponseReader {
    lexer: MessageLexer,
    parser: RpcResponseParser,
}

impl Default for RpcResponseReader {
    fn default() -> Self {
        Self { lexer: MessageLexer::new(MAX_VALUE_BYTES), parser: RpcResponseParser::default() }
    }
}

impl RpcResponseReader {
    /// Returns the responses that have been completed since the last call.
    pub fn take_responses(&mut self) -> Vec<RpcResponse> {
        std::mem::take(&mut self.parser.responses)
    }
}

impl ChunkReader for RpcResponseReader {
    fn feed(&mut self, chunk: &[u8]) {
        self.lexer.feed(chunk, &mut |token| self.parser.visit_token(&token));
    }
}

/// Builds responses from JSON tokens.
#[derive(Default)]
struct RpcResponseParser {
    is_batch: bool,
    /// The path to the current token. Only the segments up to the token's level are valid.
    path: [ResponsePathSegment; MAX_PATH_LENGTH],
    /// The field whose value the lexer is capturing.
    captured_field: Option<RpcResponseField>,
    message: PartialRpcResponse,
    responses: Vec<RpcResponse>,
}

/// The state of the message that is being parsed.
#[derive(Default)]
struct PartialRpcResponse {
    response: RpcResponse,
    is_json_rpc: bool,
    is_a2a: bool,
    /// Whether the message is the response to a credential in an MPP session on a WebSocket.
    is_mpp_response: bool,
    /// A challenge in the tool's result, which counts only if the result is an error.
    possible_challenge: Option<Challenge>,
}

impl RpcResponseParser {
    fn visit_token(&mut self, token: &JsonToken) -> LexerAction {
        if token.depth == 0 && token.kind != JsonTokenKind::End {
            self.is_batch = token.kind == JsonTokenKind::ArrayStart;
        }
        // The members of a message are at level 1, with or without a batch around it.
        let Some(level) = token.depth.checked_sub(usize::from(self.is_batch)) else { return LexerAction::Continue };
        match token.kind {
            _ if level > MAX_PATH_LENGTH => {}
            JsonTokenKind::ObjectStart if level == 0 => {
                self.message = PartialRpcResponse::default();
                self.captured_field = None;
            }
            JsonTokenKind::End if level == 0 => self.end_message(),
            _ if level == 0 => self.path[0] = ResponsePathSegment::Other,
            JsonTokenKind::Key(key) => return self.visit_key(key, level),
            JsonTokenKind::Comma => self.path[level - 1] = ResponsePathSegment::Other,
            JsonTokenKind::Captured(json) => {
                if let Some(field) = self.captured_field.take()
                    && let Some(json) = json
                {
                    self.message.set_field(field, json);
                }
            }
            JsonTokenKind::End | JsonTokenKind::Literal(b'n') => {}
            _ => {
                self.message.response.is_failure |= self.path[..level] == [ResponsePathSegment::Error];
                if token.kind == JsonTokenKind::ArrayStart && level < MAX_PATH_LENGTH {
                    self.path[level] = ResponsePathSegment::FirstItem;
                }
            }
        }
        LexerAction::Continue
    }

    fn visit_key(&mut self, key: &[u8], level: usize) -> LexerAction {
        self.path[level - 1] = ResponsePathSegment::from_key(key);
        let path = &self.path[..level];
        self.message.is_json_rpc |= matches!(path, [ResponsePathSegment::Result | ResponsePathSegment::Error]);
        if strip_a2a_wrappers(path) == [ResponsePathSegment::Artifact] {
            self.message.is_a2a = true;
            self.message.response.is_progress = true;
        }
        if self.captured_field.is_some() {
            return LexerAction::Continue;
        }
        self.captured_field = RpcResponseField::from_path(path);
        if self.captured_field.is_some() { LexerAction::Capture } else { LexerAction::Continue }
    }

    /// Derives the status of the completed message, and buffers it if it is a response.
    fn end_message(&mut self) {
        let PartialRpcResponse { mut response, is_json_rpc, is_a2a, is_mpp_response, possible_challenge } =
            std::mem::take(&mut self.message);
        if !is_json_rpc {
            // Over REST, the outermost `id` is that of the task.
            let id = response.id.take();
            response.task_id = response.task_id.or_else(|| id.as_str().map(String::from));
        }

        if response.is_failure {
            response.challenge = response.challenge.or(possible_challenge);
        }
        response.requires_payment |= response.challenge.is_some();
        // An A2A task may settle one payment and request the next in the same response.
        let is_next_payment = is_a2a && response.receipt.as_ref().is_some_and(|receipt| receipt.is_success);
        response.is_failure |= response.requires_payment && !is_next_payment;
        response.is_progress &= !response.is_failure && !response.requires_payment;

        if (is_json_rpc || is_a2a || is_mpp_response) && self.responses.len() < MAX_PENDING_RESPONSES {
            self.responses.push(response);
        }
    }
}

impl PartialRpcResponse {
    /// Records `json`, the source text of `field`.
    fn set_field(&mut self, field: RpcResponseField, json: &[u8]) {
        let response = &mut self.response;
        let read_string = || serde_json::from_slice::<String>(json).ok();
        match field {
            RpcResponseField::Id if json.len() <= MAX_ID_BYTES => {
                response.id = serde_json::from_slice(json).unwrap_or_default()
            }
            RpcResponseField::Id => {}
            RpcResponseField::ErrorCode => {
                response.requires_payment |=
                    serde_json::from_slice(json).is_ok_and(|code| MPP_ERROR_CODES.contains(&code));
            }
            RpcResponseField::IsError => response.is_failure |= json.trim_ascii() == b"true",
            RpcResponseField::PossibleChallenge => {
                if self.possible_challenge.is_none() && memchr::memmem::find(json, b"accepts").is_some() {
                    self.possible_challenge =
                        Challenge::from_json(read_string().as_ref().map_or(json, String::as_bytes));
                }
            }
            RpcResponseField::X402Challenge => response.challenge = Challenge::from_json(json),
            RpcResponseField::MppChallenges => {
                response.mpp_challenges = serde_json::from_slice(json).unwrap_or_default();
                response.mpp_challenges.truncate(MAX_OFFERS);
                response.requires_payment |= !response.mpp_challenges.is_empty();
            }
            RpcResponseField::X402Receipt => response.receipt = SettlementReceipt::from_x402(json),
            RpcResponseField::X402Receipts => {
                // The list holds every attempt of the task, oldest first.
                let receipts: Vec<&RawValue> = serde_json::from_slice(json).unwrap_or_default();
                response.receipt =
                    receipts.last().and_then(|receipt| SettlementReceipt::from_x402(receipt.get().as_bytes()));
            }
            RpcResponseField::MppReceipt | RpcResponseField::MppMessageData => {
                response.receipt = response.receipt.take().or_else(|| SettlementReceipt::from_mpp(json))
            }
            RpcResponseField::MppMessageType => {
                let message_type = read_string().unwrap_or_default();
                self.is_mpp_response = matches!(&*message_type, "payment-receipt" | "payment-error");
                response.is_failure |= message_type == "payment-error";
            }
            RpcResponseField::TaskId => response.task_id = read_string().filter(|id| id.len() <= MAX_ID_BYTES),
            RpcResponseField::TaskState => {
                let state = read_string().unwrap_or_default().to_ascii_lowercase();
                let state = state.trim_start_matches("task_state_");
                self.is_a2a = true;
                response.is_progress = matches!(state, "submitted" | "working");
                response.is_failure |= matches!(state, "failed" | "rejected" | "canceled" | "cancelled");
            }
            RpcResponseField::PaymentStatus => {
                let status = read_string().unwrap_or_default();
                self.is_a2a = true;
                response.requires_payment |=
                    matches!(&*status, "payment-required" | "payment-failed" | "payment-rejected");
            }
        }
    }
}
