//! Replaces old action rows with a summary, for `sentinel dream`.
//!
//! Facts, lessons, earlier summaries, the user's own text and the latest state of every file are preserved. The
//! removed text is archived under `.sentinel/dreams/`.

use std::{fs, ops::Range};

use sentinel_config::{home, home::PUBLIC_FILE_MODE};
use sentinel_util::{
    hash::sha256_hex,
    text::{abbreviate_id, truncate_chars},
};
use serde::Serialize;

use super::{
    MemoryContents, MemoryError, Result,
    action_digest::ActionDigest,
    contents::RECENT_ROW_COUNT,
    entry::{MemoryTable, format_timestamp, get_current_timestamp},
    locked_file::{LockedMemoryFile, reject_symlink},
    parser::{MemoryItem, MemoryParserState, SUMMARY_HEADING, UTF8_BOM},
    table_cell::escape_cell,
    writer::MemoryWriter,
};
use crate::{Project, ProjectError, STATE_DIRECTORY_NAME, io_error_at, verify::mask_secrets};

/// Compaction runs only above this many rows, unless it is forced.
pub const COMPACTION_THRESHOLD_ROWS: usize = 100;
const MAX_SUMMARY_CHARS: usize = 20_000;

/// How a summary was produced.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum SummarySource {
    /// A model wrote it.
    Model,
    /// It was computed from the rows' statistics.
    Digest,
}

impl SummarySource {
    fn as_result_text(self) -> &'static str {
        match self {
            Self::Model => "✅ summarised by a model",
            Self::Digest => "✅ plain digest, with no model",
        }
    }
}

/// A prepared compaction of `MEMORY.md`.
pub struct MemoryCompaction<'a> {
    project: &'a Project,
    /// The file's content up to the first retained row.
    compacted_prefix: Vec<u8>,
    /// Statistics about the rows to remove.
    pub digest: ActionDigest,
}

impl<'a> MemoryCompaction<'a> {
    /// Returns the number of action rows, and a compaction if there are enough of them. `force` lowers the threshold.
    /// The result holds no lock, because summarizing with a model may be slow.
    pub fn prepare(project: &'a Project, force: bool) -> Result<(usize, Option<Self>)> {
        let Some(file) = LockedMemoryFile::open_for_read(project)? else { return Ok((0, None)) };
        let mut prefix = file.read_from_offset(0)?;
        let mut row_offsets = Vec::new();
        MemoryParserState::default().parse_chunk(&prefix, |span, item| {
            if matches!(item, MemoryItem::Action(_)) {
                row_offsets.push(span.start);
            }
        });
        let threshold = if force { RECENT_ROW_COUNT } else { COMPACTION_THRESHOLD_ROWS };
        if row_offsets.len() <= threshold {
            return Ok((row_offsets.len(), None));
        }
        reject_symlink(project)?;
        prefix.truncate(row_offsets[row_offsets.len() - RECENT_ROW_COUNT]);
        Ok((row_offsets.len(), Some(Self { project, digest: ActionDigest::parse(&prefix), compacted_prefix: prefix })))
    }

    /// Passes the instructions and the masked digest to `summarize`, and returns its masked, truncated summary.
    pub fn request_summary<E>(
        &self,
        summarize: impl FnOnce(&str, &str) -> Result<String, E>,
    ) -> Result<(String, SummarySource), E> {
        let summary =
            summarize(include_str!("../../../../config/dream.md"), &mask_secrets(&self.digest.format_model_input()))?;
        Ok((truncate_chars(&mask_secrets(summary.trim()), MAX_SUMMARY_CHARS).to_owned(), SummarySource::Model))
    }

    /// Atomically replaces the old rows with `summary`, and returns the archive's path. Rows appended since
    /// [`prepare`](Self::prepare) are preserved, and any other edit causes an error.
    pub fn apply(&self, summary: &str, source: SummarySource) -> Result<String> {
        let mut file = LockedMemoryFile::open_for_write(self.project)?;
        let before = file.load_contents()?;
        let bytes = file.read_from_offset(0)?;
        let recent = bytes.strip_prefix(&self.compacted_prefix[..]).ok_or(MemoryError::ConcurrentModification)?;
        let mut parser_state = MemoryParserState::default();
        let (mut new_bytes, archived) = self.partition_entries();
        let archive = format!(
            "dreams/{}-{}.md",
            get_current_timestamp().strftime("%Y-%m-%d"),
            abbreviate_id(&sha256_hex(&archived))
        );
        MemoryWriter::append_to(&mut new_bytes, &mut parser_state, |writer| {
            self.write_summary(writer, summary, &archive)
        });
        new_bytes.extend(recent);
        let action = format!("dream: compressed {} rows", self.digest.row_count);
        let result = source.as_result_text();
        MemoryWriter::append_to(&mut new_bytes, &mut parser_state, |writer| writer.write_action(&action, result));

        let after = MemoryContents::parse(&new_bytes);
        if (&before.files, &before.facts, &before.lessons) != (&after.files, &after.facts, &after.lessons) {
            return Err(MemoryError::LossyCompaction);
        }

        let directory = self.project.state_path("dreams");
        let path = self.project.state_path(&archive);
        fs::create_dir_all(&directory).map_err(io_error_at(&directory))?;
        let is_new_archive = home::create_if_absent(&path, &archived, PUBLIC_FILE_MODE).map_err(ProjectError::from)?;
        fs::File::open(&directory).and_then(|directory| directory.sync_all()).map_err(io_error_at(&directory))?;
        if let Err(error) = file.replace(&new_bytes) {
            if is_new_archive {
                let _ = fs::remove_file(&path);
            }
            return Err(error);
        }
        Ok(format!("{STATE_DIRECTORY_NAME}/{archive}"))
    }

    /// Splits the compacted prefix into the text to retain and the text to archive.
    fn partition_entries(&self) -> (Vec<u8>, Vec<u8>) {
        let mut retained = Vec::new();
        let mut archived = Vec::new();
        let mut parser_state = MemoryParserState::default();
        // Whether the previous item was archived, in which case following blank lines are archived too.
        let mut is_previous_archived = false;
        // Whether the header of the current table was archived.
        let mut is_header_archived = false;
        let mut last_meta_span = 0..0;
        if self.compacted_prefix.starts_with(UTF8_BOM) {
            retained.extend(UTF8_BOM);
        }

        let mut visit = |span: Range<usize>, item: MemoryItem| {
            let text = &self.compacted_prefix[span.clone()];
            match item {
                MemoryItem::Blank if is_previous_archived => archived.extend(text),
                MemoryItem::Header(MemoryTable::Actions)
                | MemoryItem::Action(_)
                | MemoryItem::File(..)
                | MemoryItem::Meta => {
                    is_header_archived |= matches!(item, MemoryItem::Header(_));
                    if matches!(item, MemoryItem::Meta) {
                        last_meta_span = span;
                    }
                    archived.extend(text);
                    if !is_previous_archived && !retained.is_empty() {
                        MemoryWriter::append_to(&mut retained, &mut parser_state, MemoryWriter::ensure_blank_line);
                    }
                    is_previous_archived = true;
                }
                _ => {
                    // A user may have written a fact in the actions table, and it needs a header.
                    if is_header_archived && matches!(item, MemoryItem::Fact(_)) {
                        MemoryWriter::append_to(&mut retained, &mut parser_state, |writer| {
                            writer.start_table(MemoryTable::Facts)
                        });
                    }
                    is_previous_archived = false;
                    is_header_archived = is_header_archived && !matches!(item, MemoryItem::Header(_));
                    retained.extend(text);
                }
            }
        };
        MemoryParserState::default().parse_chunk(&self.compacted_prefix, &mut visit);
        retained.extend(&self.compacted_prefix[last_meta_span]);
        (retained, archived)
    }

    fn write_summary(&self, writer: &mut MemoryWriter, summary: &str, archive: &str) {
        writer.ensure_blank_line();
        writer.write_line(&format!("## {SUMMARY_HEADING} ({})", format_timestamp(Some(get_current_timestamp()))));
        writer.ensure_blank_line();
        // The summary is quoted and escaped, so that none of its lines parses as an entry.
        for line in mask_secrets(summary.trim()).lines() {
            writer.write_line(format!("> {}", escape_cell(line.trim_end())).trim_end());
        }
        writer.ensure_blank_line();
        writer.write_line("---");
        writer.ensure_blank_line();
        writer.write_line(&format!("The rows of this summary are in `{STATE_DIRECTORY_NAME}/{archive}`."));
        for (path, expected) in &MemoryContents::parse(&self.compacted_prefix).files {
            writer.write_file_state(path, expected);
        }
        writer.start_table(MemoryTable::Actions);
    }
}
