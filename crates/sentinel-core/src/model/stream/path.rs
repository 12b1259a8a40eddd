//! Classifies a request path as a model call or not, after normalizing its encoding, case and dot segments.

use percent_encoding::percent_decode_str;

/// Endpoints that are billed later or report no usage, and are recognizable by path alone.
const UNMETERED_POST_SUFFIXES: [&[&str]; 1] = [&["messages", "batches"]];
const UNMETERED_WEBSOCKET_SUFFIXES: [&[&str]; 2] = [&["v1", "realtime"], &["v1", "responses"]];
const METERED_PATH_SUFFIXES: [&[&str]; 7] = [
    &["messages"],
    &["completions"],
    &["responses"],
    &["responses", "compact"],
    &["embeddings"],
    &["rawpredict"],
    &["streamrawpredict"],
];
/// Leading segments that are skipped before matching [`FREE_FIRST_SEGMENTS`].
const API_PREFIX_SEGMENTS: [&str; 4] = ["api", "openai", "v1", "beta"];
/// With [`FREE_LAST_SEGMENTS`], the endpoints that providers do not bill per call.
const FREE_FIRST_SEGMENTS: [&str; 5] = ["files", "uploads", "moderations", "oauth", "event_logging"];
const FREE_LAST_SEGMENTS: [&str; 3] = ["count_tokens", "input_tokens", "cancel"];

/// What a request path indicates about model costs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelPathKind {
    /// The request incurs no model cost.
    NotModelCall,
    /// Other services use this path too, so the body determines whether it is a model call.
    PossibleModelCall,
    /// The request is a model call.
    ModelCall,
    /// The request may incur a cost that no response reports.
    Unmetered,
}

/// Classifies the `path` of a request that has a body or opens a WebSocket. If `is_provider`, the host is a model
/// provider, and every path that is not known to be free is assumed to have a cost.
pub fn classify_path(path: &str, is_websocket: bool, is_provider: bool) -> ModelPathKind {
    let path = percent_decode_str(path).decode_utf8_lossy().to_ascii_lowercase();
    let segments = split_segments(&path);
    let has_suffix = |suffixes: &[&[&str]]| suffixes.iter().any(|suffix| segments.ends_with(suffix));

    if is_websocket {
        let is_unmetered = is_provider || has_suffix(&UNMETERED_WEBSOCKET_SUFFIXES);
        return if is_unmetered { ModelPathKind::Unmetered } else { ModelPathKind::NotModelCall };
    }
    if has_suffix(&METERED_PATH_SUFFIXES) {
        let is_certain = is_provider || segments.ends_with(&["chat", "completions"]);
        return if is_certain { ModelPathKind::ModelCall } else { ModelPathKind::PossibleModelCall };
    }
    if has_suffix(&UNMETERED_POST_SUFFIXES) || (is_provider && !is_free_endpoint(&segments)) {
        return ModelPathKind::Unmetered;
    }
    ModelPathKind::NotModelCall
}

/// Splits `path` into segments, resolving `.` and `..` and dropping parameters. `model:method` becomes `method`.
fn split_segments(path: &str) -> Vec<&str> {
    let mut segments = Vec::new();
    for segment in path.split(['/', '\\']) {
        match segment.split([';', '?', '#']).next().unwrap_or_default().trim() {
            "" | "." => {}
            ".." => {
                segments.pop();
            }
            segment => segments.push(segment.rsplit(':').next().unwrap_or_default()),
        }
    }
    segments
}

fn is_free_endpoint(segments: &[&str]) -> bool {
    let first_segment = segments.iter().find(|segment| !API_PREFIX_SEGMENTS.contains(segment));
    first_segment.is_some_and(|segment| FREE_FIRST_SEGMENTS.contains(segment))
        || segments.last().is_some_and(|segment| FREE_LAST_SEGMENTS.contains(segment))
}
