//! Streaming parsers for model requests and responses. They use bounded memory, and retain no prompt or output text.

mod field_extractor;
mod path;
mod request;
mod response;
#[cfg(test)]
mod tests;

pub use self::{
    path::{ModelPathKind, classify_path},
    request::ModelRequestParser,
    response::ModelResponseParser,
};
