//! Caches model responses. The key covers the whole request, so a change to a file that the model read causes a miss. A
//! response that contains edits is never stored, and is ignored if it is found in the cache.

use jiff::{SignedDuration, Timestamp};
use sentinel_config::read_text;
use sentinel_core::model::ModelName;
use sentinel_project::{Project, swd, verify::mask_secrets};
use sentinel_util::hash::sha256_hex;
use serde_json::json;

use super::storage::ChatStorageDirectory;
use crate::llm::{LlmClient, LlmRequest, LlmResponse};

const CACHE_TTL: SignedDuration = SignedDuration::from_hours(24);
const MAX_CACHED_RESPONSES: usize = 200;

/// The cache file for one request to the preferred provider.
pub(crate) struct ResponseCacheEntry {
    directory: ChatStorageDirectory,
    file_name: String,
    provider: String,
    model: ModelName,
}

impl ResponseCacheEntry {
    pub(crate) fn for_request(project: &Project, client: &LlmClient, request: LlmRequest) -> Option<Self> {
        let (provider, base_url, model) = client.list_providers(request.effort).next()?;
        let file_name = sha256_hex(json!([provider, base_url, model, request]).to_string()) + ".json";
        Some(Self {
            directory: ChatStorageDirectory::new(project, "replies"),
            file_name,
            provider: provider.into(),
            model: model.clone(),
        })
    }

    /// Returns the cached response if it is younger than [`CACHE_TTL`] and contains no edits.
    pub(crate) fn load_response(&self) -> Option<LlmResponse> {
        let (stored_at, text): (Timestamp, String) =
            serde_json::from_str(&read_text(&self.directory.file_path(&self.file_name)).ok()?).ok()?;
        let is_fresh = (SignedDuration::ZERO..CACHE_TTL).contains(&Timestamp::now().duration_since(stored_at));
        if !is_fresh || !is_read_only_response(&text) {
            return None;
        }
        Some(LlmResponse { text, truncation_reason: None, provider: self.provider.clone(), model: self.model.clone() })
    }

    /// Stores `response` if it is complete, read-only, free of secrets and from the preferred provider.
    pub(crate) fn store_response(&self, response: &LlmResponse) {
        let LlmResponse { text, truncation_reason, provider, .. } = response;
        if truncation_reason.is_none()
            && *provider == self.provider
            && is_read_only_response(text)
            && mask_secrets(text) == *text
        {
            // A failed write only costs another model call.
            let _ = self.directory.write_and_prune(
                &self.file_name,
                json!([Timestamp::now(), text]).to_string().as_bytes(),
                MAX_CACHED_RESPONSES,
            );
        }
    }
}

fn is_read_only_response(response: &str) -> bool {
    swd::parse_blocks(response).is_ok_and(|batch| batch.iter_write_actions().next().is_none())
}
