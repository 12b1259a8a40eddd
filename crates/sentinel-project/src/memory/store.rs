//! Updates facts and lessons. Each update is also appended to the log, which keeps their history.
//!
//! Versions of sentinel without `MEMORY.md` stored them only in the log. Those records are migrated into the file
//! once, and until then they are read as if they were in it.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use sentinel_util::text::abbreviate_id;
use serde::{Deserialize, Serialize};

use super::{
    FactCategory, MEMORY_FILE_NAME, MemoryContents, MemoryFact, MemoryLesson, Result, entry::get_current_timestamp,
    locked_file, locked_file::LockedMemoryFile, update::MemoryUpdate,
};
use crate::{Project, ProjectLog, ProjectLogEntry, ProjectRecord};

/// The subject of a record whose content exists only in the log.
const LOG_ONLY_SUBJECT: &str = "";

/// Exclusive write access to the facts and lessons, until this is dropped.
pub(crate) struct MemoryStore<'a> {
    project: &'a Project,
    log: ProjectLog,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
enum FactEvent {
    Set {
        key: String,
        value: String,
        category: FactCategory,
    },
    /// The keys are listed explicitly, so that a merge does not clear facts that another branch has set.
    Cleared {
        keys: Vec<String>,
    },
}

/// A lesson as it is stored in the log and reported by commands.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LessonRecord {
    /// A short title.
    pub title: String,
    /// The full text.
    pub detail: String,
    /// The tags, in lower case.
    pub tags: Vec<String>,
    /// Where the lesson applies.
    pub scope: LessonScope,
}

/// Where a lesson applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LessonScope {
    /// In one project.
    Project,
    /// In all of the user's projects.
    Global,
}

/// Marks log-only records as migrated. It lists their IDs, because a merge may add more such records.
#[derive(Serialize, Deserialize)]
struct MemoryMigrationRecord {
    ids: Vec<String>,
    /// The number of log-only records, whether migrated now or earlier.
    #[serde(rename = "of")]
    total_count: usize,
}

/// Returns the contents of `MEMORY.md` plus any unmigrated records in `log`. It writes nothing.
pub fn read_memory(log: &ProjectLog) -> Result<MemoryContents> {
    let mut contents = locked_file::read_memory_file(log.project())?;
    if let Some((update, _)) = prepare_migration(log, &contents)? {
        update.apply_to(&mut contents);
    }
    Ok(contents)
}

/// Like [`read_memory`], but first migrates log-only records if the project is writable.
pub fn load_memory(project: &Project) -> Result<MemoryContents> {
    read_memory(&open_migrated_log(project)?)
}

/// Opens the log for reading, after migrating log-only records if the project is writable.
pub fn open_migrated_log(project: &Project) -> Result<ProjectLog> {
    let log = project.read_log()?;
    Ok(if check_pending_migration(&log)?.is_some() && MemoryStore::open(project).is_ok() {
        project.read_log()?
    } else {
        log
    })
}

impl<'a> MemoryStore<'a> {
    /// Locks the log and performs any pending migration.
    pub(crate) fn open(project: &'a Project) -> Result<Self> {
        let mut log = project.lock_log()?;
        if check_pending_migration(&log)?.is_some() {
            let mut file = LockedMemoryFile::open_for_write(project)?;
            let contents = file.load_contents()?;
            // After a crash between the two writes, the next migration finds the entries already in the file.
            if let Some((update, migration_record)) = prepare_migration(&log, &contents)? {
                update.write_to_file(file, &contents)?;
                log.append(migration_record)?;
            }
        }
        Ok(Self { project, log })
    }

    pub(crate) fn read_contents(&self) -> Result<MemoryContents> {
        locked_file::read_memory_file(self.project)
    }

    pub(crate) fn set_fact(&mut self, key: String, value: String, category: FactCategory) -> Result<MemoryFact> {
        let fact =
            MemoryFact { key: key.clone(), value: value.clone(), category, timestamp: Some(get_current_timestamp()) };
        self.apply_update(MemoryUpdate { facts: [(key.clone(), Some(fact.clone()))].into(), lessons: Vec::new() })?;
        self.log.append(FactEvent::Set { key, value, category })?;
        Ok(fact)
    }

    pub(crate) fn clear_facts(&mut self, keys: Vec<String>) -> Result<()> {
        self.apply_update(MemoryUpdate {
            facts: keys.iter().map(|key| (key.clone(), None)).collect(),
            lessons: Vec::new(),
        })?;
        self.log.append(FactEvent::Cleared { keys })?;
        Ok(())
    }

    pub(crate) fn add_lesson(&mut self, lesson: LessonRecord) -> Result<ProjectLogEntry<LessonRecord>> {
        self.apply_update(MemoryUpdate {
            facts: BTreeMap::new(),
            lessons: vec![lesson.clone().into_lesson(get_current_timestamp())],
        })?;
        Ok(self.log.append(lesson)?)
    }

    fn apply_update(&self, update: MemoryUpdate) -> Result<()> {
        let mut file = LockedMemoryFile::open_for_write(self.project)?;
        let contents = file.load_contents()?;
        update.write_to_file(file, &contents)
    }
}

/// Returns the number of log-only records, or `None` if all of them are migrated. It does not read those records.
fn check_pending_migration(log: &ProjectLog) -> Result<Option<usize>> {
    let log_only_count = log.split_at_position::<FactEvent>(LOG_ONLY_SUBJECT, 0)?.0
        + log.split_at_position::<LessonRecord>(LOG_ONLY_SUBJECT, 0)?.0;
    let migrated_count =
        log.iter_records::<MemoryMigrationRecord>().next_back().transpose()?.map_or(0, |last| last.record.total_count);
    Ok((log_only_count != migrated_count).then_some(log_only_count))
}

/// Returns the update that adds the unmigrated records to `contents`, and the record that marks them as migrated.
fn prepare_migration(
    log: &ProjectLog,
    contents: &MemoryContents,
) -> Result<Option<(MemoryUpdate, MemoryMigrationRecord)>> {
    let Some(total_count) = check_pending_migration(log)? else { return Ok(None) };
    let mut migrated_ids = HashSet::new();
    let mut ids = Vec::new();
    let mut update = MemoryUpdate::default();
    for entry in log.iter_records::<MemoryMigrationRecord>() {
        migrated_ids.extend(entry?.record.ids);
    }
    let mut mark_for_migration = |id: &str| {
        let id = abbreviate_id(id);
        let is_pending = !migrated_ids.contains(id);
        if is_pending {
            ids.push(id.to_owned());
        }
        is_pending
    };

    for entry in log.iter_by_subject::<FactEvent>(LOG_ONLY_SUBJECT) {
        let entry = entry?;
        if !mark_for_migration(&entry.id) {
            continue;
        }
        let changes = match entry.record {
            FactEvent::Set { key, value, category } => {
                vec![(key.clone(), Some(MemoryFact { key, value, category, timestamp: Some(entry.timestamp) }))]
            }
            FactEvent::Cleared { keys } => keys.into_iter().map(|key| (key, None)).collect(),
        };
        // A fact in the file takes precedence unless it is known to be older.
        let is_newer = |key: &String| {
            contents
                .facts
                .get(key)
                .is_none_or(|existing| existing.timestamp.is_some_and(|timestamp| timestamp < entry.timestamp))
        };
        for (key, fact) in changes {
            if is_newer(&key) {
                update.facts.insert(key, fact);
            } else {
                update.facts.remove(&key);
            }
        }
    }

    let existing_lessons: HashSet<_> =
        contents.lessons.iter().map(|lesson| (lesson.timestamp, &lesson.title)).collect();
    for entry in log.iter_by_subject::<LessonRecord>(LOG_ONLY_SUBJECT) {
        let entry = entry?;
        if mark_for_migration(&entry.id) && !existing_lessons.contains(&(Some(entry.timestamp), &entry.record.title)) {
            update.lessons.push(entry.record.into_lesson(entry.timestamp));
        }
    }
    Ok(Some((update, MemoryMigrationRecord { ids, total_count })))
}

impl LessonRecord {
    /// Returns whether the lesson has `tag`, ignoring case and surrounding whitespace.
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.contains(&tag.trim().to_lowercase())
    }

    fn into_lesson(self, timestamp: Timestamp) -> MemoryLesson {
        MemoryLesson { title: self.title, detail: self.detail, tags: self.tags, timestamp: Some(timestamp) }
    }
}

impl ProjectRecord for FactEvent {
    const KIND: &'static str = "memory";

    fn subject(&self) -> String {
        MEMORY_FILE_NAME.into()
    }
}

impl ProjectRecord for LessonRecord {
    const KIND: &'static str = "lesson";

    fn subject(&self) -> String {
        if self.scope == LessonScope::Project { MEMORY_FILE_NAME } else { LOG_ONLY_SUBJECT }.into()
    }
}

impl ProjectRecord for MemoryMigrationRecord {
    const KIND: &'static str = "carried";

    fn subject(&self) -> String {
        MEMORY_FILE_NAME.into()
    }
}
