//! Request and response bodies, and the scanning of request bodies for payments.

mod buffered;
mod inspected;
mod inspector;
mod response;

use http::{HeaderMap, header::CONTENT_LENGTH};

pub(super) use self::{
    buffered::{BufferedBody, create_unknown_purchase},
    inspected::{BufferingMode, InspectedBody, get_whole_body, should_buffer_body},
    inspector::BodyInspector,
    response::ResponseBody,
};

fn parse_content_length(headers: &HeaderMap) -> Option<u64> {
    headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}
