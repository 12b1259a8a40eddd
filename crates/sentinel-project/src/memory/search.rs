//! Full-text search over `MEMORY.md`. The SQLite index is updated lazily on each query, and rebuilt if anything else
//! has modified it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
    time::SystemTime,
};

use rusqlite::{Connection, params};
use serde::{Deserialize, Serialize};

use super::{
    MemoryError, Result,
    entry::format_timestamp,
    locked_file::LockedMemoryFile,
    parser::{MemoryItem, MemoryParserState},
    store,
    table_cell::unescape_cell,
};
use crate::{Project, workspace::StatFingerprint};

const INDEX_PATH: &str = "cache/memory.db";
const PROGRESS_CACHE_PATH: &str = "cache/memory.indexed";
const MAX_QUERY_WORDS: usize = 100;
/// Journaling is off, so a crash may corrupt the database. Its fingerprint then differs from the saved one.
///
/// The column `sum` is the hash of an entry's content, and `at` is its timestamp.
const SCHEMA: &str = "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, sum INTEGER, kind TEXT, at TEXT, title TEXT, text TEXT);
    CREATE INDEX IF NOT EXISTS sums ON entries (sum);
    CREATE VIRTUAL TABLE IF NOT EXISTS words
        USING fts5(text, content = '', contentless_delete = 1, tokenize = 'porter unicode61 remove_diacritics 2');";

/// A searchable entry of `MEMORY.md`.
#[derive(Debug, Hash, Serialize)]
pub struct MemorySearchEntry {
    /// `action`, `lesson`, `file`, `summary`, `note`, or the category of a fact.
    pub kind: String,
    /// The timestamp as written in the file, or an empty string.
    #[serde(rename = "at")]
    pub timestamp: String,
    /// The action, fact key, lesson title or path.
    pub title: String,
    /// The remaining text of the entry.
    pub text: String,
}

/// How much of the file has been indexed.
#[derive(Default, Serialize, Deserialize)]
struct SearchIndexProgress {
    /// The fingerprint of the database file.
    #[serde(rename = "stamp")]
    fingerprint: u64,
    /// The indexed epoch of `MEMORY.md`. Any edit other than an append by sentinel starts a new epoch.
    epoch: u64,
    /// The parser state at the end of the indexed text.
    #[serde(rename = "end")]
    parser_state: MemoryParserState,
}

/// Returns up to `limit` entries that contain every word of `query`, best match first. No word is treated as an
/// operator.
pub fn search_memory(project: &Project, query: &str, limit: usize) -> Result<Vec<MemorySearchEntry>> {
    let query = build_match_expression(query)?;
    store::open_migrated_log(project)?;
    let Some(file) = LockedMemoryFile::open_for_read(project)? else { return Ok(Vec::new()) };
    let path = project.state_path(INDEX_PATH);
    // In a read-only project this fails, and the in-memory index below is used.
    let _ = project.initialize();
    let saved_progress = file
        .load_cache::<SearchIndexProgress>(PROGRESS_CACHE_PATH)
        .filter(|progress| Some(progress.fingerprint) == read_fingerprint(&path));
    let query_on_disk = |mut progress: SearchIndexProgress| {
        let matches = query_index(&mut Connection::open(&path)?, &file, &mut progress, &query, limit)?;
        progress.fingerprint = read_fingerprint(&path).unwrap_or_default();
        file.save_cache(PROGRESS_CACHE_PATH, &progress);
        Ok::<_, MemoryError>(matches)
    };

    if let Some(progress) = saved_progress
        && let Ok(matches) = query_on_disk(progress)
    {
        return Ok(matches);
    }

    let _ = fs::remove_file(&path);
    let is_removed = path.symlink_metadata().is_err();
    if is_removed && let Ok(matches) = query_on_disk(SearchIndexProgress::default()) {
        return Ok(matches);
    }
    query_index(&mut Connection::open_in_memory()?, &file, &mut SearchIndexProgress::default(), &query, limit)
}

/// Indexes the part of `file` after `progress`, and runs `query`.
fn query_index(
    index: &mut Connection,
    file: &LockedMemoryFile,
    progress: &mut SearchIndexProgress,
    query: &str,
    limit: usize,
) -> Result<Vec<MemorySearchEntry>> {
    index.execute_batch(SCHEMA)?;
    let is_whole_file = progress.epoch != file.epoch();
    if is_whole_file {
        progress.epoch = file.epoch();
        progress.parser_state = MemoryParserState::default();
    }
    let entries =
        parse_search_entries(&file.read_from_offset(progress.parser_state.offset)?, &mut progress.parser_state);
    update_index(index, &entries, is_whole_file)?;

    let mut statement = index.prepare(
        "SELECT kind, at, title, entries.text
         FROM (SELECT rowid AS id, rank FROM words WHERE words MATCH ? ORDER BY rank, rowid DESC LIMIT ?) AS best
         JOIN entries USING (id) ORDER BY rank, id DESC",
    )?;
    let matches = statement.query_map(params![query, i64::try_from(limit).unwrap_or(i64::MAX)], |row| {
        Ok(MemorySearchEntry { kind: row.get(0)?, timestamp: row.get(1)?, title: row.get(2)?, text: row.get(3)? })
    })?;
    Ok(matches.collect::<Result<_, _>>()?)
}

/// Inserts the `entries` that are not indexed yet, so that an edit to a long file costs little more than reading it.
/// If `is_whole_file`, it also deletes indexed entries that are not in `entries`.
fn update_index(index: &mut Connection, entries: &[MemorySearchEntry], is_whole_file: bool) -> rusqlite::Result<()> {
    let index = index.transaction()?;
    let mut seen_hashes = HashSet::new();
    let mut stale_ids_by_hash = HashMap::<i64, i64>::new();
    if is_whole_file {
        let mut statement = index.prepare("SELECT sum, id FROM entries")?;
        stale_ids_by_hash = statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<_, _>>()?;
    }
    for entry @ MemorySearchEntry { kind, timestamp, title, text } in entries {
        let mut hasher = DefaultHasher::new();
        entry.hash(&mut hasher);
        let content_hash = hasher.finish().cast_signed();
        let is_indexed = !seen_hashes.insert(content_hash)
            || stale_ids_by_hash.remove(&content_hash).is_some()
            || !is_whole_file && index.prepare_cached("SELECT 1 FROM entries WHERE sum = ?")?.exists([content_hash])?;
        if !is_indexed {
            let mut insert_entry =
                index.prepare_cached("INSERT INTO entries (sum, kind, at, title, text) VALUES (?, ?, ?, ?, ?)")?;
            let row_id = insert_entry.insert(params![content_hash, kind, timestamp, title, text])?;
            let words = separate_cjk_characters(&format!("{title} {text}"));
            index.prepare_cached("INSERT INTO words (rowid, text) VALUES (?, ?)")?.execute(params![row_id, words])?;
        }
    }

    let mut stale_ids: Vec<_> = stale_ids_by_hash.into_values().collect();
    stale_ids.sort_unstable();
    for id in stale_ids {
        index.prepare_cached("DELETE FROM entries WHERE id = ?")?.execute([id])?;
        index.prepare_cached("DELETE FROM words WHERE rowid = ?")?.execute([id])?;
    }
    index.commit()
}

fn parse_search_entries(bytes: &[u8], parser_state: &mut MemoryParserState) -> Vec<MemorySearchEntry> {
    let mut entries = Vec::new();
    let mut facts = BTreeMap::new();
    parser_state.parse_chunk(bytes, |_, item| match item {
        MemoryItem::Action(row) => {
            entries.push(build_entry("action", row.timestamp, &unescape_cell(row.action), &unescape_cell(row.result)));
        }
        MemoryItem::Fact(fact) => {
            facts.insert(fact.key.clone(), fact);
        }
        MemoryItem::Lesson(lesson) => {
            let text = lesson.tags.iter().fold(lesson.detail, |text, tag| format!("{text} #{tag}"));
            entries.push(build_entry("lesson", &format_timestamp(lesson.timestamp), &lesson.title, &text));
        }
        MemoryItem::File(path, _) => entries.push(build_entry("file", "", &path, "")),
        MemoryItem::Summary(line) => entries.push(build_entry("summary", "", "", &unescape_cell(line))),
        MemoryItem::Prose(line) => entries.push(build_entry("note", "", "", line)),
        _ => {}
    });
    for fact in facts.values() {
        entries.push(build_entry(fact.category.name(), &format_timestamp(fact.timestamp), &fact.key, &fact.value));
    }
    entries
}

fn build_entry(kind: &str, timestamp: &str, title: &str, text: &str) -> MemorySearchEntry {
    MemorySearchEntry { kind: kind.into(), timestamp: timestamp.into(), title: title.into(), text: text.into() }
}

/// Converts `query` to an FTS5 expression in which each word is a quoted phrase.
fn build_match_expression(query: &str) -> Result<String> {
    let words = query.split(|c: char| c.is_whitespace() || c.is_control());
    let words = words.filter(|word| word.contains(char::is_alphanumeric));
    let phrases: Vec<_> =
        words.map(|word| format!("\"{}\"", separate_cjk_characters(word).replace('"', " "))).collect();
    let is_valid_length = (1..=MAX_QUERY_WORDS).contains(&phrases.len());
    if is_valid_length { Ok(phrases.join(" ")) } else { Err(MemoryError::InvalidQuery(MAX_QUERY_WORDS)) }
}

/// Surrounds Chinese and Japanese characters with spaces. Those scripts have no word separators, so each character is
/// indexed as a token and a query word matches as a phrase.
fn separate_cjk_characters(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut spaced, c| {
        if matches!(c, '\u{3040}'..='\u{9fff}') {
            spaced.extend([' ', c, ' '])
        } else {
            spaced.push(c)
        }
        spaced
    })
}

fn read_fingerprint(path: &Path) -> Option<u64> {
    Some(StatFingerprint::from_stat(&rustix::fs::lstat(path).ok()?, SystemTime::now()).hash)
}
