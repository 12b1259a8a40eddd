//! The index of the log: the location of each record, and the result of verifying the hash chain.
//!
//! The index is cached for as long as the log file is unmodified, so that a command's cost does not grow with the log.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
};

use sentinel_config::home::write_cache_file;
use serde::{Deserialize, Serialize};

use crate::{
    LogCorruption, Project, ProjectRecord, ResealRecord,
    workspace::{compute_checksum, mix_checksum},
};

const ENTRIES_CACHE_PATH: &str = "cache/log.slots";
const STATE_CACHE_PATH: &str = "cache/log.state";
const ENTRY_BYTES: usize = 32;

/// One entry per record, and the state of the chain.
#[derive(Default)]
pub(crate) struct LogIndex {
    pub(crate) entries: Vec<LogIndexEntry>,
    pub(crate) state: LogIndexState,
}

/// The part of the index that is cached as JSON.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LogIndexState {
    /// The fingerprint of the log file.
    #[serde(rename = "stamp")]
    fingerprint: u64,
    /// The checksum of all entries.
    #[serde(rename = "sum")]
    checksum: u64,
    /// The byte offset after the last complete line.
    #[serde(rename = "end")]
    pub(crate) end_offset: u64,
    /// Whether the last line has no terminating newline.
    pub(crate) lacks_newline: bool,
    /// The IDs of the records that have no successor yet.
    pub(crate) heads: BTreeSet<String>,
    /// The first corruption since the last reseal (a `ResealRecord`, which acknowledges all earlier corruption).
    #[serde(rename = "damage")]
    pub(crate) corruption: Option<LogCorruption>,
    /// The record count immediately after the last reseal.
    #[serde(rename = "resealed_at")]
    pub(crate) reseal_position: usize,
}

/// The location of one record. The kind and subject checksums let a query skip records without reading them.
#[derive(Clone, Copy)]
pub(crate) struct LogIndexEntry {
    pub(crate) offset: u64,
    pub(crate) length: u64,
    pub(crate) kind_hash: u64,
    pub(crate) subject_hash: u64,
}

impl LogIndexEntry {
    pub(crate) fn new(offset: u64, length: usize, kind: &str, subject: &str) -> Self {
        Self {
            offset,
            length: length as u64,
            kind_hash: compute_checksum(kind.as_bytes()),
            subject_hash: compute_checksum(subject.as_bytes()),
        }
    }

    fn to_words(self) -> [u64; 4] {
        [self.offset, self.length, self.kind_hash, self.subject_hash]
    }
}

impl LogIndex {
    /// Adds the record `id`, which replaces `parent_ids` as a head of the chain.
    pub(crate) fn add_entry(&mut self, entry: LogIndexEntry, id: &str, parent_ids: &[Cow<str>], kind: &str) {
        self.entries.push(entry);
        self.state.checksum = entry.to_words().into_iter().fold(self.state.checksum, mix_checksum);
        for parent_id in parent_ids {
            self.state.heads.remove(&**parent_id);
        }
        self.state.heads.insert(id.to_owned());
        if kind == ResealRecord::KIND {
            self.state.corruption = None;
            self.state.reseal_position = self.entries.len();
        }
    }

    /// Loads the cached index if it is intact and was built from a log file with `fingerprint`.
    pub(crate) fn load(project: &Project, fingerprint: u64) -> Option<Self> {
        let state: LogIndexState =
            serde_json::from_slice(&fs::read(project.state_path(STATE_CACHE_PATH)).ok()?).ok()?;
        if state.fingerprint != fingerprint {
            return None;
        }
        let bytes = fs::read(project.state_path(ENTRIES_CACHE_PATH)).ok()?;
        let entries = bytes.as_chunks::<ENTRY_BYTES>().0.iter().map(|entry| {
            let [offset, length, kind_hash, subject_hash] =
                std::array::from_fn(|word| u64::from_le_bytes(entry.as_chunks().0[word]));
            LogIndexEntry { offset, length, kind_hash, subject_hash }
        });
        let entries: Vec<_> = entries.collect();
        let checksum = entries.iter().flat_map(|entry| entry.to_words()).fold(0, mix_checksum);
        (checksum == state.checksum).then_some(Self { entries, state })
    }

    /// Saves the state and the entries from `start_position` on. After a failure, the next command verifies the whole
    /// log.
    pub(crate) fn save(&mut self, project: &Project, start_position: usize, fingerprint: u64) -> io::Result<()> {
        self.state.fingerprint = fingerprint;
        let bytes: Vec<u8> = self.entries[start_position..]
            .iter()
            .flat_map(|entry| entry.to_words())
            .flat_map(u64::to_le_bytes)
            .collect();
        match start_position {
            0 => write_cache_file(&project.state_path(ENTRIES_CACHE_PATH), &bytes),
            _ => File::options()
                .write(true)
                .open(project.state_path(ENTRIES_CACHE_PATH))?
                .write_all_at(&bytes, (start_position * ENTRY_BYTES) as u64),
        }?;
        write_cache_file(&project.state_path(STATE_CACHE_PATH), &serde_json::to_vec(&self.state)?)
    }
}
