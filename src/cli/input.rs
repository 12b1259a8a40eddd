//! Reads text files that are named on the command line.

use std::{io, path::Path};

use anyhow::{Context as _, Result};
use sentinel_config::{read_text, read_text_from};

/// Reads the text file at `path`.
pub(crate) fn read_file(path: &Path) -> Result<String> {
    read_text(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads the text file at `path`, or standard input if `path` is `-`.
pub(crate) fn read_file_or_stdin(path: &Path) -> Result<String> {
    if path == "-" { read_text_from(io::stdin()).context("cannot read -") } else { read_file(path) }
}
