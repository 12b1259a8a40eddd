//! The project log: a locked, hash-chained file of JSON lines that holds all evidence and every change to a plan.
//!
//! The log is append-only. Each command makes its change in a single record, so no change is ever partially applied.

use std::{
    borrow::Cow,
    fs::{self, File},
    io::{self, BufReader, Seek, Write},
    os::unix::fs::FileExt,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use crate::{
    LOG_FILE_NAME, LogCorruption, Project, ProjectError, hash_chain,
    hash_chain::ProjectLogLine,
    io_error_at, journal,
    log_index::{LogIndex, LogIndexEntry},
    workspace::{StatFingerprint, compute_checksum},
};

pub(super) const MAX_RECORD_BYTES: usize = 16 << 20;
const SCAN_BUFFER_BYTES: usize = 1 << 20;
/// How far an append backdates the log's modification time. This covers the coarsest file system clock.
const BACKDATE_INTERVAL: Duration = Duration::from_secs(2);

/// Whether the log is opened for reading, or exclusively for appending.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LogAccess {
    Read,
    Write,
}

/// Whether the index may be loaded from its cache, or must be rebuilt by verifying every line.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IndexSource {
    Cache,
    FullScan,
}

/// A type that is stored as a log record.
pub trait ProjectRecord: Serialize + DeserializeOwned {
    /// The value of the record's `kind` field.
    const KIND: &'static str;

    /// Returns the key under which the record is indexed, such as its plan's name.
    fn subject(&self) -> String;

    /// Returns `KIND:NAME`, the subject of every record about the document `name`.
    fn format_subject(name: &str) -> String {
        format!("{}:{name}", Self::KIND)
    }
}

/// A record and its log metadata.
#[derive(Clone, Debug, Serialize)]
pub struct ProjectLogEntry<T> {
    /// The SHA-256 of the line, in hex.
    pub id: String,
    /// The 0-based position among all records, which orders them. It is not stored, because a merge can change it.
    #[serde(skip)]
    pub position: usize,
    /// When the record was appended.
    #[serde(rename = "at")]
    pub timestamp: Timestamp,
    /// The record's [`ProjectRecord::KIND`].
    pub kind: String,
    /// The record's [`ProjectRecord::subject`].
    #[serde(skip)]
    pub subject: String,
    /// The payload.
    #[serde(flatten)]
    pub record: T,
}

/// An open project log and its index.
pub struct ProjectLog {
    project: Project,
    /// The log file, or `None` if the project has no log yet.
    file: Option<File>,
    index: LogIndex,
}

impl ProjectLog {
    pub(super) fn open(project: &Project, access: LogAccess, source: IndexSource) -> Result<Self, ProjectError> {
        project.reject_symlinks()?;
        let path = project.state_path(LOG_FILE_NAME);
        let (file, index) = match File::options().read(true).append(access == LogAccess::Write).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound && access == LogAccess::Read => {
                (None, LogIndex::default())
            }
            result => {
                let file = result.map_err(io_error_at(&path))?;
                let index = lock_and_index(project, &file, access, source).map_err(io_error_at(&path))?;
                (Some(file), index)
            }
        };
        Ok(Self { project: project.clone(), file, index })
    }

    /// Returns the project that the log belongs to.
    pub fn project(&self) -> &Project {
        &self.project
    }

    /// Returns the first corruption since the last reseal, which is a record that acknowledges all earlier corruption.
    pub fn corruption(&self) -> Option<&LogCorruption> {
        self.index.state.corruption.as_ref()
    }

    /// Fails with [`ProjectError::CorruptLog`] if the hash chain is broken.
    pub fn ensure_intact(&self) -> Result<(), ProjectError> {
        let Some(corruption) = self.corruption() else { return Ok(()) };
        Err(ProjectError::CorruptLog { path: self.project.state_path(LOG_FILE_NAME), corruption: corruption.clone() })
    }

    /// Returns the position of the next record, which equals the record count.
    pub fn next_position(&self) -> usize {
        self.index.entries.len()
    }

    /// Returns the position after the last reseal. Earlier records do not count as evidence.
    pub fn first_trusted_position(&self) -> usize {
        self.index.state.reseal_position
    }

    /// Returns the number of records of type `T`, without reading them.
    pub fn count_records<T: ProjectRecord>(&self) -> usize {
        self.find_positions(T::KIND, None).count()
    }

    /// Iterates over the records of type `T`, oldest first. Records are read lazily, so `next_back` is cheap.
    pub fn iter_records<T: ProjectRecord>(
        &self,
    ) -> impl DoubleEndedIterator<Item = Result<ProjectLogEntry<T>, ProjectError>> {
        self.find_positions(T::KIND, None).map(|position| self.read_entry(position, T::KIND))
    }

    /// Like [`iter_records`](Self::iter_records), but yields only records with `subject`.
    pub fn iter_by_subject<T: ProjectRecord>(
        &self,
        subject: &str,
    ) -> impl DoubleEndedIterator<Item = Result<ProjectLogEntry<T>, ProjectError>> {
        let entries = self.find_positions(T::KIND, Some(subject)).map(|position| self.read_entry(position, T::KIND));
        entries.filter(move |entry| entry.as_ref().map_or(true, |entry| entry.subject == subject))
    }

    /// Like [`iter_by_subject`](Self::iter_by_subject), but reads the records of `kind` as untyped JSON.
    pub(crate) fn read_untyped_by_subject(
        &self,
        kind: &'static str,
        subject: &str,
    ) -> Result<Vec<ProjectLogEntry<Value>>, ProjectError> {
        let entries = self.find_positions(kind, Some(subject)).map(|position| self.read_entry(position, kind));
        entries.filter(|entry| entry.as_ref().map_or(true, |entry| entry.subject == subject)).collect()
    }

    /// Returns the number of records with `subject` at or after `position`, and the last such record before it.
    pub(crate) fn split_at_position<T: ProjectRecord>(
        &self,
        subject: &str,
        position: usize,
    ) -> Result<(usize, Option<ProjectLogEntry<T>>), ProjectError> {
        let later_count =
            self.find_positions(T::KIND, Some(subject)).rev().take_while(|candidate| *candidate >= position).count();
        let previous_position = self.find_positions(T::KIND, Some(subject)).nth_back(later_count);
        Ok((later_count, previous_position.map(|candidate| self.read_entry(candidate, T::KIND)).transpose()?))
    }

    /// Iterates over the records of all kinds, starting at `start_position`.
    pub fn iter_from(
        &self,
        start_position: usize,
    ) -> impl DoubleEndedIterator<Item = Result<ProjectLogEntry<Value>, ProjectError>> {
        (start_position..self.next_position()).map(|position| self.read_entry(position, "log"))
    }

    /// Appends `record` and syncs it to disk. Fails if the log was opened for reading.
    pub fn append<T: ProjectRecord>(&mut self, record: T) -> Result<ProjectLogEntry<T>, ProjectError> {
        let io_error = io_error_at(&self.project.state_path(LOG_FILE_NAME));
        let position = self.next_position();
        let state = &self.index.state;
        let subject = record.subject();
        let line = ProjectLogLine {
            parent_ids: state.heads.iter().cloned().map(Cow::Owned).collect(),
            timestamp: Timestamp::now(),
            kind: T::KIND.into(),
            subject: (&subject).into(),
            data: &record,
        };
        let (id, text) = hash_chain::encode_line(&line).map_err(|error| io_error(error.into()))?;
        if text.len() > MAX_RECORD_BYTES {
            return Err(ProjectError::RecordTooLarge(text.len()));
        }

        let mut file = self.file.as_ref().ok_or_else(|| io_error(io::ErrorKind::NotFound.into()))?;
        let end_offset = state.end_offset;
        if let Err(cause) = file.write_all(text.as_bytes()).and_then(|()| file.sync_data()) {
            let _ = file.set_len(end_offset);
            return Err(io_error(cause));
        }

        let index_entry = LogIndexEntry::new(end_offset, text.len() - 1, T::KIND, &subject);
        self.index.add_entry(index_entry, &id, &line.parent_ids, T::KIND);
        self.index.state.end_offset += text.len() as u64;
        let _ = journal::append_line(&self.project, &text);
        // Backdating ensures that an edit within the same clock tick still changes the fingerprint.
        if file.set_modified(SystemTime::now() - BACKDATE_INTERVAL).is_ok()
            && let Ok(fingerprint) = read_fingerprint(file)
        {
            let _ = self.index.save(&self.project, position, fingerprint);
        }
        Ok(ProjectLogEntry { id, position, timestamp: line.timestamp, kind: T::KIND.into(), subject, record })
    }

    /// Returns the positions whose checksums match `kind` and `subject`. Checksums can collide.
    fn find_positions(&self, kind: &str, subject: Option<&str>) -> impl DoubleEndedIterator<Item = usize> + use<'_> {
        let kind = compute_checksum(kind.as_bytes());
        let subject = subject.map(|subject| compute_checksum(subject.as_bytes()));
        let is_match = move |index_entry: &LogIndexEntry| {
            index_entry.kind_hash == kind && subject.is_none_or(|subject| subject == index_entry.subject_hash)
        };
        self.index
            .entries
            .iter()
            .enumerate()
            .filter(move |(_, index_entry)| is_match(index_entry))
            .map(|(position, _)| position)
    }

    fn read_entry<T: DeserializeOwned>(
        &self,
        position: usize,
        kind: &'static str,
    ) -> Result<ProjectLogEntry<T>, ProjectError> {
        let index_entry = self.index.entries[position];
        let file = self.file.as_ref().expect("a log with a record has a file");
        let mut text = vec![0; index_entry.length as usize];
        let id =
            file.read_exact_at(&mut text, index_entry.offset).ok().and_then(|()| hash_chain::verify_line_id(&text));
        let Some(id) = id.map(String::from) else {
            let cause = io::Error::other("it changed while it was being read");
            return Err(ProjectError::Io { path: self.project.state_path(LOG_FILE_NAME), cause });
        };
        match serde_json::from_slice::<ProjectLogLine<T>>(&text) {
            Ok(ProjectLogLine { timestamp, kind, subject, data, .. }) => Ok(ProjectLogEntry {
                id,
                position,
                timestamp,
                kind: kind.into_owned(),
                subject: subject.into_owned(),
                record: data,
            }),
            Err(error) => Err(ProjectError::UnreadableRecord { id, kind, cause: error }),
        }
    }
}

/// Locks `file` and loads or rebuilds its index. The lock is held on return only for [`LogAccess::Write`].
fn lock_and_index(project: &Project, file: &File, access: LogAccess, source: IndexSource) -> io::Result<LogIndex> {
    match access {
        LogAccess::Read => file.lock_shared()?,
        LogAccess::Write => file.lock()?,
    }
    let fingerprint = read_fingerprint(file)?;
    let cached_index = match source {
        IndexSource::Cache => LogIndex::load(project, fingerprint),
        IndexSource::FullScan => None,
    };
    let mut index = match cached_index {
        Some(index) => index,
        None => rebuild_index(project, file, access, fingerprint)?,
    };

    match access {
        // Indexed records never change, so a reader does not need to keep blocking writers.
        LogAccess::Read => file.unlock()?,
        LogAccess::Write => quarantine_partial_write(project, file, &mut index)?,
    }
    Ok(index)
}

/// Indexes the locked `file` by verifying every line, and restores records that git rolled back from the journal.
fn rebuild_index(project: &Project, mut file: &File, access: LogAccess, fingerprint: u64) -> io::Result<LogIndex> {
    file.rewind()?;
    let (mut index, ids) = hash_chain::verify_chain(BufReader::with_capacity(SCAN_BUFFER_BYTES, file))?;
    let missing_lines =
        if index.state.corruption.is_none() { journal::find_missing_lines(project, ids) } else { Vec::new() };
    if missing_lines.is_empty() {
        let _ = index.save(project, 0, fingerprint);
        return Ok(index);
    }

    if access == LogAccess::Write {
        quarantine_partial_write(project, file, &mut index)?;
        file.write_all(&missing_lines)?;
        return lock_and_index(project, file, LogAccess::Write, IndexSource::FullScan);
    }
    // A reader restores the lines through a temporary writer. In a read-only project it continues without them.
    if file.unlock().is_ok() && ProjectLog::open(project, LogAccess::Write, IndexSource::FullScan).is_ok() {
        return lock_and_index(project, file, LogAccess::Read, IndexSource::Cache);
    }
    Ok(index)
}

fn read_fingerprint(file: &File) -> io::Result<u64> {
    Ok(StatFingerprint::from_stat(&rustix::fs::fstat(file)?, SystemTime::now()).hash)
}

/// Moves the remainder of an interrupted write to `torn/`, so that the next record starts on a new line.
fn quarantine_partial_write(project: &Project, mut file: &File, index: &mut LogIndex) -> io::Result<()> {
    let state = &mut index.state;
    let mut partial_line = vec![0; file.metadata()?.len().saturating_sub(state.end_offset) as usize];
    if !partial_line.is_empty() {
        file.read_exact_at(&mut partial_line, state.end_offset)?;
        fs::create_dir_all(project.state_path("torn"))?;
        fs::write(project.state_path(&format!("torn/{}.txt", Timestamp::now().as_microsecond())), partial_line)?;
        file.set_len(state.end_offset)?;
    }
    if std::mem::take(&mut state.lacks_newline) {
        file.write_all(b"\n")?;
        state.end_offset += 1;
    }
    Ok(())
}
