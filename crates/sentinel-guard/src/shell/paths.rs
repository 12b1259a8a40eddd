//! Interprets words as paths: resolves them against the working directory, expands globs, and tracks the content that
//! the command writes.

use std::{
    fs,
    path::{Path, PathBuf},
};

use glob::{MatchOptions, Pattern};

use super::{
    STEP_COST, ShellAnalyzer,
    value::{AbstractValue, UNKNOWN_MARKER, ValueOrigin, quote_for_message},
};
use crate::{
    context::{MAX_PATH_BYTES, normalize_path},
    effects::FileAccessKind,
    violation::ViolationCode,
};

/// Matches any number of directories or, as the last component, everything below. It is never expanded on disk.
pub(crate) const GLOBSTAR: &str = "**";
/// The fuel that matching one directory entry consumes, in addition to the length of the pattern.
const GLOB_ENTRY_COST: usize = 8;

impl ShellAnalyzer<'_> {
    /// Records an access of the given `kind` to the path `word` and to every file that it matches as a glob.
    pub(super) fn record_access(&mut self, word: &AbstractValue, kind: FileAccessKind) {
        let is_too_long_for_path = kind == FileAccessKind::UnknownUse && word.text.len() > MAX_PATH_BYTES / 2;
        if ["", "-"].contains(&word.text.as_str())
            || is_too_long_for_path
            || !self.consume_fuel(STEP_COST + word.text.len())
        {
            return;
        }
        if let Some(rest) = word.text.strip_prefix("/dev/tcp/").or(word.text.strip_prefix("/dev/udp/")) {
            self.record_address(&word.with_text(rest.split('/').next().unwrap_or(rest)));
            self.effects.add_violation(
                ViolationCode::RemoteControl.require_approval("The command connects the shell itself to a host."),
            );
            return;
        }

        let absolute_path = self.to_absolute_path(word);
        let may_be_any_project_path = |path: &PathBuf| {
            path.strip_prefix(&self.context.project_root).is_ok_and(|rest| {
                rest.iter().all(|name| {
                    name.to_string_lossy().chars().all(|character| character == UNKNOWN_MARKER || character == '*')
                })
            }) && !word.is_known()
        };

        if kind.is_deletion() && absolute_path.as_ref().is_none_or(may_be_any_project_path) {
            let message = format!(
                "The command deletes or moves {}, which is not known until it runs.",
                quote_for_message(&word.text)
            );
            self.effects.add_violation(ViolationCode::PathUnknown.require_approval(message));
        }

        // If the start of the path is unknown, its known components are checked as if they were inside the project.
        let path = absolute_path
            .unwrap_or_else(|| self.context.project_root.join(word.text.replace("..", &UNKNOWN_MARKER.to_string())));
        let matches_all_entries =
            path.file_name().is_some_and(|name| ["*", ".*", GLOBSTAR].iter().any(|wildcard| name == *wildcard));
        let is_in_temp_directory =
            path.parent().is_some_and(|directory| self.context.temp_directories.iter().any(|temp| temp == directory));
        let affects_whole_directory =
            matches_all_entries && (kind.is_deletion() || kind == FileAccessKind::WriteTree && !is_in_temp_directory);
        if affects_whole_directory && let Some(parent) = path.parent() {
            let tree_kind = if kind.is_deletion() { FileAccessKind::DeleteTree } else { kind };
            self.effects.record_access(&self.context, &parent.join(""), tree_kind);
        } else if kind != FileAccessKind::UnknownUse || self.path_exists(&path) {
            self.effects.record_access(&self.context, &path, kind);
        }

        if word.text.contains(['*', '?', '[']) {
            for matched_path in self.expand_glob(&path) {
                self.effects.record_access(
                    &self.context,
                    &if word.text.ends_with('/') { matched_path.join("") } else { matched_path },
                    kind,
                );
            }
        }
    }

    /// Records a read of `file` and returns what is known of its content.
    pub(super) fn record_read(&mut self, file: &AbstractValue, kind: FileAccessKind) -> AbstractValue {
        self.record_access(file, kind);
        self.get_file_content(file).unwrap_or_else(|| AbstractValue::unknown(ValueOrigin::Local))
    }

    /// Records that `content` overwrites `file`.
    pub(super) fn record_write(&mut self, file: &AbstractValue, content: &AbstractValue) {
        self.record_access(file, FileAccessKind::Write);
        self.set_file_content(file, content, false);
    }

    /// Remembers `content` as the content of `file`, or adds it to the end if `append` is set.
    pub(super) fn set_file_content(&mut self, file: &AbstractValue, content: &AbstractValue, append: bool) {
        let previous_content = self.get_file_content(file);
        let mut new_content = if append { previous_content.unwrap_or_default() } else { AbstractValue::default() };
        if file.text != "/dev/null" && self.consume_fuel(content.text.len()) {
            new_content.push(content);
            self.written_files.insert(self.to_file_key(file), new_content);
        }
    }

    /// Returns the content of `file` if the command wrote it or may have extracted it from a download.
    pub(super) fn get_file_content(&mut self, file: &AbstractValue) -> Option<AbstractValue> {
        if self.written_files.is_empty() && self.extracted_download_directories.is_empty() {
            return None;
        }
        let path = self.to_file_key(file);
        let is_extracted = || {
            self.extracted_download_directories.iter().any(|directory| path.starts_with(directory)) && !path.exists()
        };
        let content = self
            .written_files
            .get(&path)
            .cloned()
            .or_else(|| is_extracted().then(|| AbstractValue::unknown(ValueOrigin::Downloaded)))?;
        self.consume_fuel(content.text.len()).then_some(content)
    }

    /// Makes later paths in the command resolve `link` to `target`.
    pub(super) fn record_symlink(&mut self, link: &AbstractValue, target: &AbstractValue) {
        self.context
            .planned_symlinks
            .insert(self.to_file_key(link), self.context.expand_tilde(Path::new(&target.text)));
    }

    pub(super) fn is_directory(&self, word: &AbstractValue) -> bool {
        self.to_absolute_path(word).is_some_and(|path| path.is_dir())
    }

    /// Evaluates `cd word`. The previous directory is not tracked, so `cd -` makes the working directory unknown.
    pub(super) fn change_directory(&mut self, word: &AbstractValue) {
        let directory =
            if word.text == "-" { None } else { self.to_absolute_path(word).map(|path| normalize_path(&path)) };
        let will_exist =
            |directory: &PathBuf| directory.is_dir() || self.written_files.contains_key(&self.to_file_key(word));
        self.state.is_directory_uncertain = !directory.as_ref().is_some_and(will_exist);
        self.state.working_directory = directory.filter(|directory| directory.as_os_str().len() <= MAX_PATH_BYTES);
    }

    /// Returns whether `path` exists. Sentinel's files are assumed to exist, because a sandbox may hide them.
    fn path_exists(&self, path: &Path) -> bool {
        path.symlink_metadata().is_ok()
            || self.context.sentinel_paths.iter().any(|sentinel_path| path.starts_with(sentinel_path))
    }

    /// Returns `word` as an absolute path, or `None` if its starting directory is unknown.
    fn to_absolute_path(&self, word: &AbstractValue) -> Option<PathBuf> {
        let path = self.context.expand_tilde(Path::new(&word.text));
        match &self.state.working_directory {
            _ if word.text.starts_with(UNKNOWN_MARKER) => None,
            _ if path.is_absolute() => Some(path),
            directory => Some(directory.as_ref()?.join(path)),
        }
    }

    /// Returns the key of `word` in `written_files`, which is the same for every spelling of one path.
    fn to_file_key(&self, word: &AbstractValue) -> PathBuf {
        let path = self.to_absolute_path(word).filter(|path| path.as_os_str().len() <= MAX_PATH_BYTES);
        path.and_then(|path| self.context.resolve_path(&path)).unwrap_or_else(|| normalize_path(Path::new(&word.text)))
    }

    /// Returns the existing files that the glob `path` matches.
    fn expand_glob(&mut self, path: &Path) -> Vec<PathBuf> {
        let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
        let mut matches = vec![PathBuf::new()];
        for name in path.iter().filter(|name| *name != GLOBSTAR) {
            let text = name.to_str().filter(|name| name.contains(['*', '?', '[']));
            let Some(pattern) = text.and_then(|text| Pattern::new(&text.replace("[^", "[!")).ok()) else {
                for path in &mut matches {
                    path.push(name);
                }
                continue;
            };
            let entries = matches
                .iter()
                .flat_map(fs::read_dir)
                .flatten()
                .flatten()
                .take_while(|_| self.consume_fuel(name.len() + GLOB_ENTRY_COST));
            let matching = entries.filter(|entry| pattern.matches_with(&entry.file_name().to_string_lossy(), options));
            matches = matching.map(|entry| entry.path()).collect();
        }
        matches.retain(|path| self.consume_fuel(STEP_COST) && path.symlink_metadata().is_ok());
        matches
    }
}
