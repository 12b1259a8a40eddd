//! The messages of a conversation, and their persistence. Secrets are masked in the saved copy.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sentinel_config::{ConfigError, parse_json, read_text_with_limit};
use sentinel_project::{Project, verify::mask_secrets};
use sentinel_util::{hash::sha256_hex, random};
use serde::{Deserialize, Serialize};

use super::{ChatError, storage::ChatStorageDirectory};
use crate::llm::{LlmMessage, MessageRole};

/// The size limit of all messages together, which is about twice the largest context window of any model.
pub(crate) const MAX_CONVERSATION_BYTES: usize = 8 << 20;
/// The size limit of a saved conversation. It allows for the last response and for JSON escapes.
const MAX_FILE_BYTES: u64 = 160 << 20;
const CONVERSATIONS_DIRECTORY: &str = "conversations";
const MAX_SAVED_CONVERSATIONS: usize = 20;

/// The message history of a chat session.
#[derive(Default)]
pub struct ChatConversation {
    /// The name of the file in which this conversation is saved.
    file_name: String,
    /// User and assistant messages in alternation, starting with the user.
    messages: Vec<LlmMessage>,
    /// `messages` with secrets masked, for saving.
    masked_messages: Vec<LlmMessage>,
    /// The SHA-256 of each file as the model last read or wrote it, by path.
    seen_file_hashes: BTreeMap<String, String>,
    /// Whether the last request was interrupted.
    pub is_unfinished: bool,
}

#[derive(Serialize, Deserialize)]
struct SavedConversation {
    is_unfinished: bool,
    #[serde(rename = "seen")]
    seen_file_hashes: BTreeMap<String, String>,
    messages: Vec<LlmMessage>,
}

impl ChatConversation {
    pub(super) fn new() -> Self {
        let file_name = format!("{}-{}.json", Timestamp::now().strftime("%Y%m%d-%H%M%S"), random::generate_hex::<4>());
        Self { file_name, ..Self::default() }
    }

    /// Loads the latest conversation under a new file name, so that concurrent sessions never overwrite each other.
    pub(super) fn load_latest(project: &Project) -> Result<Self, ChatError> {
        let path = ChatStorageDirectory::new(project, CONVERSATIONS_DIRECTORY)
            .list_newest_first()
            .into_iter()
            .next()
            .ok_or(ChatError::NoSavedConversation)?;
        let text = std::fs::File::open(&path).and_then(|file| read_text_with_limit(file, MAX_FILE_BYTES));
        let saved = text.and_then(|text| parse_json::<SavedConversation>(&text).map_err(std::io::Error::other));
        let SavedConversation { is_unfinished, seen_file_hashes, messages } =
            saved.map_err(|cause| ConfigError::Read { path, cause })?;
        Ok(Self { masked_messages: messages.clone(), messages, seen_file_hashes, is_unfinished, ..Self::new() })
    }

    pub(super) fn save(&self, project: &Project) -> Result<(), ChatError> {
        let saved = SavedConversation {
            is_unfinished: self.is_unfinished,
            seen_file_hashes: self.seen_file_hashes.clone(),
            messages: self.masked_messages.clone(),
        };
        let json = serde_json::to_vec(&saved).expect("a conversation has only string keys");
        ChatStorageDirectory::new(project, CONVERSATIONS_DIRECTORY).write_and_prune(
            &self.file_name,
            &json,
            MAX_SAVED_CONVERSATIONS,
        )
    }

    /// Returns the unmasked messages, oldest first.
    pub fn messages(&self) -> &[LlmMessage] {
        &self.messages
    }

    /// Appends the user's `prompt`. Fails if the conversation would exceed its size limit.
    pub(super) fn add_user_prompt(&mut self, prompt: &str) -> Result<(), ChatError> {
        self.check_size_limit(prompt)?;
        self.push_message(MessageRole::User, prompt);
        self.is_unfinished = true;
        Ok(())
    }

    /// Appends a message from sentinel, which is sent with the next model call.
    pub(super) fn add_notice(&mut self, text: &str) {
        self.push_message(MessageRole::User, &format!("[sentinel] {text}"));
    }

    /// Appends the model's `text` unless it is blank, because providers reject blank messages.
    pub(super) fn add_assistant_message(&mut self, text: &str) {
        if !text.trim().is_empty() {
            self.push_message(MessageRole::Assistant, text);
        }
    }

    pub(super) fn check_size_limit(&self, additional_text: &str) -> Result<(), ChatError> {
        let bytes = self.messages.iter().map(|message| message.content.len()).sum::<usize>() + additional_text.len();
        if bytes > MAX_CONVERSATION_BYTES { Err(ChatError::ConversationTooLarge) } else { Ok(()) }
    }

    /// Records that the model knows `text` to be the content of `path`. `None` forgets the file.
    pub(super) fn record_seen_file(&mut self, path: &str, text: Option<&str>) {
        match text {
            Some(text) => self.seen_file_hashes.insert(path.into(), sha256_hex(text)),
            None => self.seen_file_hashes.remove(path),
        };
    }

    pub(super) fn has_seen_file(&self, path: &str) -> bool {
        self.seen_file_hashes.contains_key(path)
    }

    pub(super) fn has_file_changed(&self, path: &str, current_text: &str) -> bool {
        self.seen_file_hashes.get(path).is_some_and(|hash| *hash != sha256_hex(current_text))
    }

    /// Appends `text`, merging it into a last message of the same `role`. Some servers require roles to alternate.
    fn push_message(&mut self, role: MessageRole, text: &str) {
        for (messages, content) in
            [(&mut self.messages, text.to_owned()), (&mut self.masked_messages, mask_secrets(text))]
        {
            match messages.last_mut().filter(|last| last.role == role) {
                Some(last) => last.content.extend(["\n\n", &content]),
                None => messages.push(LlmMessage { role, content }),
            }
        }
    }
}
