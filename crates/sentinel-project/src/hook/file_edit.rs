//! Edits a file that belongs to the user, preserving its symlink, permissions, byte order mark and line endings.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use sentinel_config::{ConfigError, home, read_text};
use serde::Serialize;

use super::{HookError, InvalidFileError};

/// The result of editing one file.
#[derive(Debug, Serialize)]
pub struct HookFileEdit {
    /// The path relative to the project root.
    pub path: PathBuf,
    /// What happened to the file.
    pub effect: HookEditEffect,
}

/// What an edit did to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HookEditEffect {
    /// The file did not exist and was created.
    Created,
    /// The content was replaced.
    Updated,
    /// The file was deleted.
    Removed,
    /// The file already had the intended content.
    Unchanged,
    /// The file differs from sentinel's version and was not overwritten.
    Kept,
}

/// Applies `transform` to the file `name` under `root`. `transform` receives the current text and returns the new
/// text. In both, `None` means that the file does not exist.
pub(crate) fn edit_user_file(
    root: &Path,
    name: &Path,
    transform: impl FnOnce(Option<&str>) -> Result<Option<String>, InvalidFileError>,
) -> Result<HookFileEdit, HookError> {
    let _lock = home::lock_parent_directory(&root.join("file"))?;
    let path = root.join(name).canonicalize().unwrap_or_else(|_| root.join(name));
    let old_text = match read_text(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
        result => Some(result.map_err(|cause| ConfigError::Read { path: path.clone(), cause })?),
    };
    let new_text =
        transform(old_text.as_deref()).map_err(|reason| HookError::InvalidFile { path: name.to_owned(), reason })?;

    let directory = path.parent().unwrap_or(root);
    let write_error = |cause| ConfigError::Write { path: path.clone(), cause };
    let effect = match (&old_text, new_text) {
        (old_text, new_text) if *old_text == new_text => HookEditEffect::Unchanged,
        (_, Some(new_text)) => {
            // `read_text` strips a byte order mark, so the file is longer than its text only if it has one.
            let has_bom = old_text
                .as_ref()
                .zip(fs::metadata(&path).ok())
                .is_some_and(|(old_text, metadata)| metadata.len() > old_text.len() as u64);
            fs::create_dir_all(directory).map_err(write_error)?;
            home::replace_atomically(
                &path,
                [if has_bom { "\u{feff}" } else { "" }, &new_text].concat().as_bytes(),
                home::PUBLIC_FILE_MODE,
            )?;
            if old_text.is_some() { HookEditEffect::Updated } else { HookEditEffect::Created }
        }
        (_, None) => {
            fs::remove_file(&path).map_err(write_error)?;
            // This fails, as intended, unless the directory is empty.
            let _ = fs::remove_dir(directory);
            HookEditEffect::Removed
        }
    };
    Ok(HookFileEdit { path: name.to_owned(), effect })
}

/// Returns CRLF if `text` contains one, and LF otherwise.
pub(crate) fn detect_line_ending(text: &str) -> &'static str {
    if text.contains("\r\n") { "\r\n" } else { "\n" }
}
