//! Extracts the model and prompt size from a streamed request body, and checks the request against the model budgets.

use serde_json::Value;

use super::field_extractor::{JsonFieldEvent, JsonFieldExtractor, MAX_VALUE_BYTES, find_key};
use crate::{
    model::{
        ModelName, ModelRegistry, TokenEstimate,
        budget::{self, ModelBudget},
    },
    refusal::Refusal,
    stream::{ChunkReader, json::JsonLexer},
};

/// A body with `model` and one of these keys is a model call.
const PROMPT_KEYS: [&str; 5] = ["messages", "input", "prompt", "previous_response_id", "conversation"];
/// The keys of base64 images and files, which are billed by content at far fewer tokens than their length suggests.
const MEDIA_KEYS: [&str; 4] = ["data", "url", "image_url", "file_data"];
/// The most bytes of one media string that count toward the token estimate.
const MAX_MEDIA_BYTES: u64 = 8 << 10;

/// An incremental parser for the body of a possible model call.
pub struct ModelRequestParser {
    lexer: JsonLexer,
    extractor: JsonFieldExtractor,
    state: ModelRequestState,
}

#[derive(Default)]
struct ModelRequestState {
    is_known_model_call: bool,
    model: Option<ModelName>,
    /// Whether the body has one of the [`PROMPT_KEYS`].
    has_prompt: bool,
    is_complete: bool,
    /// The reason that the request's cost cannot be determined.
    unmetered_reason: Option<&'static str>,
    total_bytes: u64,
    /// The bytes of media strings beyond [`MAX_MEDIA_BYTES`], which the token estimate excludes.
    unbilled_bytes: u64,
}

impl ModelRequestParser {
    /// Creates a parser. If `is_known_model_call`, the request is a model call regardless of its body.
    pub fn new(is_known_model_call: bool) -> Self {
        Self {
            lexer: JsonLexer::new(MAX_VALUE_BYTES),
            extractor: JsonFieldExtractor::new(&["model", "background"], &[]),
            state: ModelRequestState { is_known_model_call, ..ModelRequestState::default() },
        }
    }

    /// Returns whether the bytes parsed so far identify a model call.
    pub fn is_model_call(&self) -> bool {
        self.state.is_known_model_call || (self.state.model.is_some() && self.state.has_prompt)
    }

    /// Returns the requested model, once it has been parsed.
    pub fn model(&self) -> Option<&ModelName> {
        self.state.model.as_ref()
    }

    /// Returns whether the JSON value has ended, so that a server could act on it.
    pub fn is_complete(&self) -> bool {
        self.state.is_complete
    }

    /// Returns the estimated number of prompt tokens so far.
    pub fn estimate_tokens(&self) -> u64 {
        TokenEstimate::estimate_tokens(self.state.total_bytes.saturating_sub(self.state.unbilled_bytes))
    }

    /// Checks the bytes parsed so far against `budgets`, which is an error if they could not be loaded.
    ///
    /// The chunk that causes a refusal is required to complete the JSON, so a server never acts on a request that is
    /// aborted before that chunk.
    pub fn check_budgets(
        &self,
        budgets: Result<&[ModelBudget], &Refusal>,
        models: &ModelRegistry,
    ) -> Result<(), Refusal> {
        if !self.is_model_call() {
            return Ok(());
        }
        let budgets = budgets.map_err(Clone::clone)?;
        match &self.state {
            ModelRequestState { unmetered_reason: Some(reason), .. } => Err(budget::build_unmetered_refusal(reason)),
            ModelRequestState { model: Some(model), .. } => budget::check_budgets(budgets, models, model),
            ModelRequestState { is_complete: true, .. } => Err(budget::build_unmetered_refusal("names no model")),
            _ => Ok(()),
        }
    }
}

impl ChunkReader for ModelRequestParser {
    fn feed(&mut self, bytes: &[u8]) {
        self.state.total_bytes += bytes.len() as u64;
        self.lexer
            .feed(bytes, &mut |token| self.extractor.visit_token(token, &mut |event| self.state.handle_event(event)));
    }

    fn handle_decode_error(&mut self) {
        self.state.unmetered_reason = Some("has a body that cannot be decoded");
    }
}

impl ModelRequestState {
    fn handle_event(&mut self, event: JsonFieldEvent) {
        match event {
            JsonFieldEvent::Key(key) => self.has_prompt |= find_key(&PROMPT_KEYS, key).is_some(),
            JsonFieldEvent::Member { key: "model", value, .. } => {
                let name = ModelName::parse_or_other(value.as_ref().and_then(Value::as_str).unwrap_or_default());
                if self.model.replace(name).is_some() {
                    self.unmetered_reason = Some("names its model twice");
                }
            }
            JsonFieldEvent::Member { value: Some(Value::Null | Value::Bool(false)), .. } => {}
            JsonFieldEvent::Member { .. } => self.unmetered_reason = Some("runs in the background"),
            JsonFieldEvent::StringLength(key, bytes)
                if bytes > MAX_MEDIA_BYTES && find_key(&MEDIA_KEYS, key).is_some() =>
            {
                self.unbilled_bytes += bytes - MAX_MEDIA_BYTES;
            }
            JsonFieldEvent::StringLength(..) => {}
            JsonFieldEvent::End => self.is_complete = true,
            JsonFieldEvent::NotJson => self.unmetered_reason = Some("has a body that is not JSON"),
        }
    }
}
