//! The paths of the values that are extracted from an MCP or A2A response.

/// One key or array index in the path from a message to one of its values.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum ResponsePathSegment {
    #[default]
    Other,
    /// The first item of an array.
    FirstItem,
    Id,
    Result,
    Error,
    Code,
    Data,
    Challenges,
    IsError,
    StructuredContent,
    Content,
    Text,
    Meta,
    X402Challenge,
    X402Receipt,
    MppChallenge,
    MppReceipt,
    MppMessageType,
    /// The member in which A2A 1.0 wraps a task or an event.
    Wrapper,
    Artifact,
    TaskId,
    Status,
    State,
    Message,
    Metadata,
    PaymentStatus,
    X402Receipts,
}

impl ResponsePathSegment {
    /// Returns the segment for an object's `key`.
    pub(crate) fn from_key(key: &[u8]) -> Self {
        match key {
            b"id" => Self::Id,
            b"result" => Self::Result,
            b"error" => Self::Error,
            b"code" => Self::Code,
            b"data" => Self::Data,
            b"challenges" => Self::Challenges,
            b"isError" => Self::IsError,
            b"structuredContent" => Self::StructuredContent,
            b"content" => Self::Content,
            b"text" => Self::Text,
            b"_meta" => Self::Meta,
            b"x402/error" | b"x402.payment.required" => Self::X402Challenge,
            b"x402/payment-response" | b"x402.payment-response" => Self::X402Receipt,
            b"org.paymentauth/payment-required" => Self::MppChallenge,
            b"org.paymentauth/receipt" => Self::MppReceipt,
            b"mpp" => Self::MppMessageType,
            b"task" | b"statusUpdate" | b"artifactUpdate" => Self::Wrapper,
            b"artifact" => Self::Artifact,
            b"taskId" => Self::TaskId,
            b"status" => Self::Status,
            b"state" => Self::State,
            b"message" => Self::Message,
            b"metadata" => Self::Metadata,
            b"x402.payment.status" => Self::PaymentStatus,
            b"x402.payment.receipts" => Self::X402Receipts,
            _ => Self::Other,
        }
    }
}

/// A value that is extracted from a response.
#[derive(Clone, Copy)]
pub(crate) enum RpcResponseField {
    Id,
    ErrorCode,
    IsError,
    /// A value that is an x402 challenge if the response is an error, possibly as JSON inside a string.
    PossibleChallenge,
    X402Challenge,
    MppChallenges,
    X402Receipt,
    X402Receipts,
    MppReceipt,
    /// The type of a message in an MPP session on a WebSocket.
    MppMessageType,
    /// The content of an MPP session message, which is a receipt if its type is `payment-receipt`.
    MppMessageData,
    TaskId,
    TaskState,
    PaymentStatus,
}

impl RpcResponseField {
    /// Returns the field at `path`, or `None` if that value is not extracted.
    pub(crate) fn from_path(path: &[ResponsePathSegment]) -> Option<Self> {
        use ResponsePathSegment::*;
        Some(match path {
            [Id] => Self::Id,
            [Error, Code] => Self::ErrorCode,
            [Error, Data, Challenges] | [Result, Meta, MppChallenge, Challenges] => Self::MppChallenges,
            [Result, IsError] => Self::IsError,
            [Result, StructuredContent] | [Result, Content, FirstItem, Text] => Self::PossibleChallenge,
            [Result, Meta, X402Challenge] => Self::X402Challenge,
            [Result, Meta, X402Receipt] => Self::X402Receipt,
            [Result, Meta, MppReceipt] | [Meta, MppReceipt] => Self::MppReceipt,
            [MppMessageType] => Self::MppMessageType,
            [Data] => Self::MppMessageData,
            _ => match strip_a2a_wrappers(path) {
                [Id | TaskId] | [Message, TaskId] => Self::TaskId,
                [Status, State] => Self::TaskState,
                [Status, Message, Metadata, key] | [Message, Metadata, key] | [Metadata, key] => match key {
                    X402Challenge => Self::X402Challenge,
                    X402Receipts => Self::X402Receipts,
                    PaymentStatus => Self::PaymentStatus,
                    _ => return None,
                },
                _ => return None,
            },
        })
    }
}

/// Returns `path` relative to the A2A task, message or event that contains it.
pub(crate) fn strip_a2a_wrappers(path: &[ResponsePathSegment]) -> &[ResponsePathSegment] {
    let path = path.strip_prefix(&[ResponsePathSegment::Result]).unwrap_or(path);
    path.strip_prefix(&[ResponsePathSegment::Wrapper]).unwrap_or(path)
}
