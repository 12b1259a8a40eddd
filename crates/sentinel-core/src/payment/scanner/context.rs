//! Identifies the parts of a model prompt, in which a payment is only quoted text and must not be metered.

use super::keys::JsonKeyClass;

/// The role of a container in a conversation with a model.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum PromptContext {
    /// Outside any conversation.
    #[default]
    Data,
    /// A list of messages, or a message.
    Message,
    /// The content of a message. Every string is text here.
    Content,
    /// A list of tool definitions, or a definition.
    ToolDefinition,
    /// The input, the result or the schema of a tool. Everything is text here.
    ToolData,
}

impl PromptContext {
    /// Returns the context of a container that is the value of `key` in this context.
    pub(crate) fn enter_container(self, key: JsonKeyClass, is_array: bool) -> Self {
        match (self, key) {
            (Self::Data, JsonKeyClass::Conversation | JsonKeyClass::Prompt | JsonKeyClass::Input) if is_array => {
                Self::Message
            }
            (Self::Data, JsonKeyClass::Item) => Self::Message,
            (Self::Data, JsonKeyClass::Tools) if is_array => Self::ToolDefinition,
            (Self::Message, JsonKeyClass::Content) => Self::Content,
            (Self::Message, JsonKeyClass::Input | JsonKeyClass::Output) => Self::ToolData,
            (
                Self::Content,
                JsonKeyClass::Input | JsonKeyClass::Output | JsonKeyClass::ToolData | JsonKeyClass::Schema,
            ) => Self::ToolData,
            (Self::ToolDefinition, JsonKeyClass::Schema) => Self::ToolData,
            _ => self,
        }
    }

    /// Returns whether a string that is the value of `key`, at `depth` in this context, is text for a model.
    pub(crate) fn is_text(self, key: JsonKeyClass, depth: usize) -> bool {
        match self {
            Self::Data => depth == 1 && matches!(key, JsonKeyClass::Prompt | JsonKeyClass::Input | JsonKeyClass::Text),
            // A string with no key is an item of a list of inputs.
            Self::Message => {
                matches!(
                    key,
                    JsonKeyClass::Content
                        | JsonKeyClass::Text
                        | JsonKeyClass::Output
                        | JsonKeyClass::Input
                        | JsonKeyClass::ToolData
                        | JsonKeyClass::Message
                        | JsonKeyClass::None
                )
            }
            Self::ToolDefinition => false,
            Self::Content | Self::ToolData => true,
        }
    }
}
