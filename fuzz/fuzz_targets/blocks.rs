//! Fuzzes the parser of edit batches, in block and JSON syntax. An accepted batch is within the size limits and has no
//! path that escapes the project. An error is safe to print.

#![no_main]

use std::path::{Component, Path};

use sentinel_project::swd::{MAX_ACTIONS, MAX_CONTENT_BYTES, parse_input};

libfuzzer_sys::fuzz_target!(|text: &str| match parse_input(text) {
    Ok(batch) => {
        assert!((1..=MAX_ACTIONS).contains(&batch.actions.len()));
        for action in &batch.actions {
            let path = Path::new(action.path.as_str());
            assert!(path.components().all(|component| matches!(component, Component::Normal(_))));
            assert!(action.content.as_ref().is_none_or(|content| content.len() <= MAX_CONTENT_BYTES));
        }
    }
    Err(error) => {
        assert!(!error.0.is_empty());
        assert!(!error.to_string().contains(char::is_control));
    }
});
