//! Tests that span features: stored formats, top-level help, hints and the documentation.

mod doc_examples;
mod fixtures;
mod help;
mod hints;
mod links;
mod pasted_input;
mod upgrade;
