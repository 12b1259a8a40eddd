//! The infrastructure that commands share: context, input and output, prompts, logging, help and error reporting.

pub(crate) mod args;
pub(crate) mod check_report;
pub(crate) mod confirm;
pub(crate) mod context;
pub(crate) mod error;
pub(crate) mod help;
pub(crate) mod input;
pub(crate) mod logging;
mod model_client;
pub(crate) mod output;
pub(crate) mod records;
pub(crate) mod runtime;
pub(crate) mod spend_format;
