//! Classifies the JSON keys that are significant to the scanner.

/// A length that exceeds every significant key.
const MAX_KEY_BYTES: usize = 32;

/// The meaning of a key. Several keys may share one class.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum JsonKeyClass {
    /// Not a key: the position of an array's item.
    #[default]
    None,
    Other,
    // Keys of a payment.
    X402Version,
    Accepted,
    Scheme,
    Payload,
    Challenge,
    Intent,
    Signature,
    Transaction,
    Authorization,
    /// A field that only a signed token authorization has.
    SignedTerm,
    /// A key under which a transport carries an x402 payment.
    X402Slot,
    /// A key under which a transport carries an MPP credential.
    MppSlot,
    /// The type of a message in an MPP session on a WebSocket.
    MppMessageType,
    // Keys of JSON-RPC and MCP messages.
    JsonRpc,
    Id,
    Method,
    Params,
    Meta,
    Name,
    // Keys of A2A messages.
    Message,
    MessageId,
    TaskId,
    ContextId,
    Role,
    Metadata,
    RequestOption,
    // Keys of a model prompt.
    Model,
    Conversation,
    Prompt,
    Item,
    Content,
    Text,
    Input,
    Output,
    Tools,
    ToolData,
    Schema,
}

impl JsonKeyClass {
    /// Classifies `name` leniently, because Go servers ignore case and Python servers ignore underscores.
    pub(crate) fn classify(name: &[u8]) -> Self {
        let mut folded = [0; MAX_KEY_BYTES];
        let mut length = 0;
        for byte in name {
            if *byte != b'_' {
                let Some(slot) = folded.get_mut(length) else { return Self::Other };
                *slot = byte.to_ascii_lowercase();
                length += 1;
            }
        }
        match &folded[..length] {
            b"x402version" => Self::X402Version,
            b"accepted" => Self::Accepted,
            b"scheme" => Self::Scheme,
            b"payload" => Self::Payload,
            b"challenge" => Self::Challenge,
            b"intent" => Self::Intent,
            b"signature" => Self::Signature,
            b"transaction" | b"opentransaction" => Self::Transaction,
            b"authorization" | b"permit2authorization" => Self::Authorization,
            b"validbefore" | b"permitted" => Self::SignedTerm,
            b"x402/payment" | b"x402.payment" | b"x402.payment.payload" => Self::X402Slot,
            b"org.paymentauth/credential" => Self::MppSlot,
            b"mpp" => Self::MppMessageType,
            b"jsonrpc" => Self::JsonRpc,
            b"id" => Self::Id,
            b"method" => Self::Method,
            b"params" => Self::Params,
            b"meta" if name == b"_meta" => Self::Meta,
            b"name" => Self::Name,
            b"message" => Self::Message,
            b"messageid" => Self::MessageId,
            b"taskid" => Self::TaskId,
            b"contextid" => Self::ContextId,
            b"role" => Self::Role,
            b"meta" | b"metadata" => Self::Metadata,
            b"configuration" | b"tenant" => Self::RequestOption,
            b"model" => Self::Model,
            b"messages" | b"contents" | b"chathistory" => Self::Conversation,
            b"prompt" | b"system" => Self::Prompt,
            b"item" => Self::Item,
            b"content" | b"parts" | b"toolcalls" | b"toolresults" => Self::Content,
            b"text" | b"instructions" => Self::Text,
            b"input" => Self::Input,
            b"output" | b"outputs" => Self::Output,
            b"tools" => Self::Tools,
            b"args" | b"arguments" | b"json" | b"response" | b"result" => Self::ToolData,
            b"inputschema" | b"inputexamples" | b"parameters" | b"parametersjsonschema" => Self::Schema,
            _ => Self::Other,
        }
    }
}
