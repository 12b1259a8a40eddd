//! Writes facts and lessons to `MEMORY.md`. Each key has exactly one row, so a user who edits it edits the effective
//! value.

use std::collections::BTreeMap;

use super::{
    MemoryContents, MemoryFact, MemoryLesson, Result,
    locked_file::LockedMemoryFile,
    parser::{MemoryItem, MemoryParserState},
    writer::MemoryWriter,
};

/// A set of changes to the facts and lessons.
#[derive(Default)]
pub(crate) struct MemoryUpdate {
    /// The new facts by key. `None` deletes the key.
    pub(crate) facts: BTreeMap<String, Option<MemoryFact>>,
    pub(crate) lessons: Vec<MemoryLesson>,
}

impl MemoryUpdate {
    /// Applies the update to `file`. Only the rows of the updated keys change, and every other byte is preserved.
    pub(crate) fn write_to_file(mut self, file: LockedMemoryFile, contents: &MemoryContents) -> Result<()> {
        if !self.facts.keys().any(|key| contents.facts.contains_key(key)) {
            return file.append(|writer| self.write_new_entries(writer));
        }

        let old_bytes = file.read_from_offset(0)?;
        let mut new_bytes = Vec::new();
        let mut copied_offset = 0;
        MemoryParserState::default().parse_chunk(&old_bytes, |span, item| {
            let MemoryItem::Fact(MemoryFact { key, .. }) = item else { return };
            let Some(fact) = self.facts.get_mut(&key) else { return };
            new_bytes.extend(&old_bytes[copied_offset..span.start]);
            if let Some(fact) = fact.take() {
                new_bytes.extend(MemoryWriter::format_replacement_row(&old_bytes[span.clone()], &fact));
            }
            copied_offset = span.end;
        });
        new_bytes.extend(&old_bytes[copied_offset..]);
        if self.facts.values().any(Option::is_some) || !self.lessons.is_empty() {
            MemoryWriter::append_to(&mut new_bytes, &mut MemoryParserState::default(), |writer| {
                self.write_new_entries(writer)
            });
        }
        file.replace(&new_bytes)
    }

    fn write_new_entries(&self, writer: &mut MemoryWriter) {
        for fact in self.facts.values().flatten() {
            writer.write_fact(fact);
        }
        for lesson in &self.lessons {
            writer.write_lesson(lesson);
        }
    }

    /// Applies the update to `contents` in memory.
    pub(crate) fn apply_to(self, contents: &mut MemoryContents) {
        for (key, fact) in self.facts {
            match fact {
                Some(fact) => contents.facts.insert(key, fact),
                None => contents.facts.remove(&key),
            };
        }
        contents.lessons.extend(self.lessons);
    }
}
