//! Type-erased errors, for callbacks whose failures another crate defines.

use std::{error::Error, iter};

/// Any error that can be sent between threads.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// Returns the messages of `error` and each of its sources, separated by colons.
pub fn format_error_chain(error: &(dyn Error + 'static)) -> String {
    let messages: Vec<_> = iter::successors(Some(error), |&error| error.source()).map(ToString::to_string).collect();
    messages.join(": ")
}
