//! Lessons. A project's lessons are stored in its `MEMORY.md`, and global lessons in sentinel's home directory.

use std::collections::{HashMap, VecDeque};

use sentinel_config::home::HomeDirectory;
use sentinel_util::hash::sha256_hex;

use super::{Result, validation};
use crate::{
    Project, ProjectError, ProjectLog, ProjectLogEntry, ProjectRecord,
    memory::{LessonRecord, LessonScope, MemoryLesson, MemoryStore},
};

/// Validates and masks a lesson. The tags are lowercased, sorted and deduplicated.
pub fn build_lesson(title: &str, detail: &str, tags: &[String], scope: LessonScope) -> Result<LessonRecord> {
    let tags: Vec<_> = tags.iter().filter(|tag| !tag.trim().is_empty()).cloned().collect();
    let mut tags: Vec<_> = validation::sanitize_texts("a tag", &tags)?.iter().map(|tag| tag.to_lowercase()).collect();
    tags.sort_unstable();
    tags.dedup();
    Ok(LessonRecord {
        title: validation::sanitize_text("the title", title)?,
        detail: validation::sanitize_text("the detail", detail)?,
        tags,
        scope,
    })
}

/// Adds `lesson` to the `MEMORY.md` and the log of `project`.
pub fn add_project_lesson(project: &Project, lesson: LessonRecord) -> Result<ProjectLogEntry<LessonRecord>> {
    Ok(MemoryStore::open(project)?.add_lesson(lesson)?)
}

/// Adds `lesson` to the global lessons in `home`.
pub fn add_global_lesson(home: &HomeDirectory, lesson: LessonRecord) -> Result<ProjectLogEntry<LessonRecord>> {
    home.create_directory().map_err(ProjectError::from)?;
    Ok(get_global_lesson_project(home).lock_log()?.append(lesson)?)
}

/// Pairs each of `lessons` with the ID and timestamp of its log record. A lesson that the user wrote or edited has no
/// record, and gets the hash of its text as its ID.
pub fn attach_record_ids(log: &ProjectLog, lessons: Vec<MemoryLesson>) -> Result<Vec<ProjectLogEntry<LessonRecord>>> {
    let mut records: HashMap<_, VecDeque<_>> = HashMap::new();
    for entry in log.iter_records::<LessonRecord>() {
        let ProjectLogEntry { id, timestamp, record, .. } = entry?;
        records.entry((record.title, record.detail)).or_default().push_back((id, timestamp));
    }
    let entries = lessons.into_iter().enumerate().map(|(position, MemoryLesson { title, detail, tags, timestamp })| {
        let logged = records.get_mut(&(title.clone(), detail.clone())).and_then(VecDeque::pop_front);
        let (id, timestamp) =
            logged.unwrap_or_else(|| (sha256_hex(format!("{title}\0{detail}")), timestamp.unwrap_or_default()));
        let record = LessonRecord { title, detail, tags, scope: LessonScope::Project };
        ProjectLogEntry { id, position, timestamp, kind: LessonRecord::KIND.into(), subject: record.subject(), record }
    });
    Ok(entries.collect())
}

/// Loads the global lessons, oldest first. Do not call this inside `sentinel run`, where `home` must not be opened.
pub fn load_global_lessons(home: &HomeDirectory) -> Result<Vec<ProjectLogEntry<LessonRecord>>> {
    Ok(get_global_lesson_project(home).read_log()?.iter_records().collect::<Result<_, _>>()?)
}

/// Returns the pseudo-project that stores global lessons, so that they get the same locking and hash chain as a
/// project log.
fn get_global_lesson_project(home: &HomeDirectory) -> Project {
    Project { root: home.path().join("lessons") }
}
