//! The line format of the log, and the hash chain that links each line to its predecessors.
//!
//! A line starts with its `id`, the SHA-256 of the rest of the line. Its `prev` field lists every earlier record that
//! had no successor yet: normally one, and several after a git merge.

use std::{borrow::Cow, collections::HashSet, io::BufRead};

use jiff::Timestamp;
use sentinel_util::hash::sha256_hex;
use serde::{Deserialize, Serialize};

use crate::{
    ProjectRecord,
    log_index::{LogIndex, LogIndexEntry},
};

const LINE_PREFIX: &[u8] = br#"{"id":""#;
const ID_HEX_DIGITS: usize = 64;

/// The fields of a log line that follow its `id`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ProjectLogLine<'a, T> {
    #[serde(rename = "prev")]
    pub parent_ids: Vec<Cow<'a, str>>,
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    pub kind: Cow<'a, str>,
    pub subject: Cow<'a, str>,
    pub data: T,
}

/// A break in the hash chain, with the 1-based line number at which it was detected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum LogCorruption {
    /// The line does not match its ID.
    #[error("line {0} has been changed, or was not written by sentinel")]
    Altered(usize),
    /// The line refers to a parent record that does not precede it.
    #[error("a record before line {0} has been removed or moved")]
    Missing(usize),
}

/// Acknowledges all earlier corruption. Check runs recorded before it no longer count as evidence.
#[derive(Serialize, Deserialize)]
pub(crate) struct ResealRecord {
    #[serde(rename = "damage")]
    pub(crate) corruption: String,
}

impl ProjectRecord for ResealRecord {
    const KIND: &'static str = "resealed";

    fn subject(&self) -> String {
        String::new()
    }
}

/// Serializes `line`, and returns its ID and its full text, including the newline.
pub(crate) fn encode_line(line: &ProjectLogLine<impl Serialize>) -> serde_json::Result<(String, String)> {
    let json = serde_json::to_string(line)?;
    let id = sha256_hex(&json[1..]);
    Ok((id.clone(), format!("{{\"id\":\"{id}\",{}\n", &json[1..])))
}

/// Returns the ID of `line` if it equals the hash of the rest of the line.
pub(crate) fn verify_line_id(line: &[u8]) -> Option<&str> {
    let (id, rest) = line.strip_prefix(LINE_PREFIX)?.split_at_checked(ID_HEX_DIGITS)?;
    let is_valid = sha256_hex(rest.strip_prefix(b"\",")?).as_bytes() == id;
    if is_valid { str::from_utf8(id).ok() } else { None }
}

/// Verifies every line of `log`, and returns the index of its records and the set of their IDs.
pub(crate) fn verify_chain(mut log: impl BufRead) -> std::io::Result<(LogIndex, HashSet<String>)> {
    let mut index = LogIndex::default();
    let mut seen_ids = HashSet::new();
    let mut raw_line = Vec::new();
    for line_number in 1.. {
        raw_line.clear();
        if log.read_until(b'\n', &mut raw_line)? == 0 {
            break;
        }
        // An editor or git may have added a byte order mark or carriage returns.
        let text = raw_line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&raw_line).trim_ascii_start();
        let offset = index.state.end_offset + (raw_line.len() - text.len()) as u64;
        let text = text.trim_ascii_end();

        let parse_line = || serde_json::from_slice::<ProjectLogLine<serde::de::IgnoredAny>>(text);

        match verify_line_id(text).and_then(|id| Some((id, parse_line().ok()?))) {
            // A merge duplicates a record that both branches contain.
            Some((id, _)) if seen_ids.contains(id) => {}
            Some((id, line)) => {
                if !line.parent_ids.iter().all(|parent_id| seen_ids.contains(&**parent_id)) {
                    index.state.corruption.get_or_insert(LogCorruption::Missing(line_number));
                }
                let entry = LogIndexEntry::new(offset, text.len(), &line.kind, &line.subject);
                index.add_entry(entry, id, &line.parent_ids, &line.kind);
                seen_ids.insert(id.to_owned());
            }
            None if text.is_empty() => {}
            // An interrupted write, which was never acknowledged. An edited line would still be complete JSON.
            None if !raw_line.ends_with(b"\n") && parse_line().is_err() => break,
            None => {
                index.state.corruption.get_or_insert(LogCorruption::Altered(line_number));
            }
        }
        index.state.end_offset += raw_line.len() as u64;
        index.state.lacks_newline = !raw_line.ends_with(b"\n");
    }
    Ok((index, seen_ids))
}
