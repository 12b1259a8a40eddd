//! Adds the files that the model requests to the conversation, if the guards allow it.

use sentinel_project::swd::{EditBatch, MAX_CONTENT_BYTES, RelativePath};

use super::{ChatEvent, ChatSession, prompt, request::ChatRequestRunner};

/// The maximum total size of the files in one message.
const MAX_READ_BYTES_PER_MESSAGE: usize = 2 * MAX_CONTENT_BYTES;

/// The reason why a requested path is not sent to the model. The model and the user both see the message.
#[derive(Debug, thiserror::Error)]
enum FileReadError {
    #[error("{0}")]
    Rejected(String),
    #[error("it holds the value of {0}")]
    ContainsApiKey(String),
    #[error("the files requested at once exceed the size limit; READ it again")]
    MessageTooLarge,
}

impl ChatRequestRunner<'_, '_> {
    /// Appends the content of each path that `batch` reads, or the reason for rejecting it.
    pub(crate) fn process_reads(&mut self, batch: &EditBatch) {
        let mut remaining_bytes = MAX_READ_BYTES_PER_MESSAGE;
        for path in batch.iter_read_actions().map(|action| &action.path) {
            let result = self.session.read_path(path, &mut remaining_bytes);
            let rejection = result.as_ref().err().map(ToString::to_string);
            self.frontend.handle_event(ChatEvent::FileRead(path.as_str(), rejection.as_deref()));
            self.session
                .conversation
                .add_notice(&result.unwrap_or_else(|error| format!("{path} cannot be shown: {error}")));
        }
    }
}

impl ChatSession<'_> {
    /// Formats the file or directory listing at `path` for the model, and deducts its size from `remaining_bytes`.
    fn read_path(&mut self, path: &RelativePath, remaining_bytes: &mut usize) -> Result<String, FileReadError> {
        let mut reserve_bytes = |text: &str| {
            *remaining_bytes = remaining_bytes.checked_sub(text.len()).ok_or(FileReadError::MessageTooLarge)?;
            Ok::<_, FileReadError>(())
        };
        if self.project.root.join(path.as_str()).is_dir() {
            let listing = prompt::format_file_listing(&self.project, Some(path));
            return reserve_bytes(&listing).map(|()| format!("The files in {path}:\n{listing}"));
        }
        let text = self.editor.read_file(path).map_err(|error| FileReadError::Rejected(error.message))?;
        if let Some((name, _)) = self.client.secret_keys().find(|(_, key)| text.contains(key)) {
            return Err(FileReadError::ContainsApiKey(name.into()));
        }
        reserve_bytes(&text)?;
        self.conversation.record_seen_file(path.as_str(), Some(&text));
        Ok(format!("The file {path} ({} bytes):\n{}", text.len(), prompt::wrap_in_code_fence(&text)))
    }
}
