//! Lists the files to scan, walking directories in parallel. Symbolic links are not followed. `.gitignore` is
//! disregarded, because secrets are kept in ignored files and an agent can still read them.

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use sentinel_config::read_text;
use sentinel_util::sync::lock;

use super::{ScanOptions, ScanSkipReason, SkippedScanPath, report::ScanSkipDetail};
use crate::{
    STATE_DIRECTORY_NAME,
    workspace::{format_path, is_tool_cache},
};

/// The ignore files that a scan honors. Later ones take precedence.
const IGNORE_FILES: [&str; 2] = [".mythosignore", ".sentinelignore"];

/// The files to scan, and the paths that were skipped while listing them.
#[derive(Default)]
pub(crate) struct ScanFileList {
    pub files: Vec<ScanFileEntry>,
    pub skipped: Vec<SkippedScanPath>,
}

pub(crate) struct ScanFileEntry {
    /// The path relative to the scan root.
    pub path: PathBuf,
    pub is_symlink: bool,
}

/// The ignore files of a directory and its ancestors, outermost first.
type IgnoreStack = Vec<Arc<Gitignore>>;

struct ScanWalker<'a> {
    root: &'a Path,
    options: &'a ScanOptions,
    file_list: Mutex<ScanFileList>,
}

/// Returns the root of the project that contains `target`, so that a finding has the same path however it is reached.
/// The fallbacks are the working directory if it contains `target`, and then the directory of `target` itself.
pub(crate) fn find_scan_root(target: &Path) -> PathBuf {
    let project = target
        .ancestors()
        .find(|directory| directory.join(".git").exists() || directory.join(STATE_DIRECTORY_NAME).is_dir());
    let working_directory = env::current_dir().ok().filter(|working_directory| target.starts_with(working_directory));
    let target_directory = if target.is_dir() { target } else { target.parent().unwrap_or(target) };
    project.map(Path::to_owned).or(working_directory).unwrap_or_else(|| target_directory.to_owned())
}

impl ScanFileList {
    /// Lists the files under `target`. `target` itself is included even if a rule would skip it.
    pub(crate) fn collect(root: &Path, target: &Path, options: &ScanOptions) -> Self {
        let start = target.strip_prefix(root).unwrap_or(target);
        if !target.is_dir() {
            return Self {
                files: vec![ScanFileEntry { path: start.to_owned(), is_symlink: false }],
                skipped: Vec::new(),
            };
        }
        let walker = ScanWalker { root, options, file_list: Mutex::default() };
        let mut ignores = Vec::new();
        let mut file_list = Self::default();
        for directory in start.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev() {
            walker.load_ignore_files(directory, &mut ignores, &mut file_list);
        }
        walker.merge_results(file_list);
        rayon::scope(|scope| walker.visit_directory(scope, start, ignores));
        std::mem::take(&mut lock(&walker.file_list))
    }

    pub(crate) fn count_ignored(&self) -> usize {
        self.skipped.iter().filter(|skipped| skipped.detail.reason == ScanSkipReason::Ignored).count()
    }

    fn record_skipped(&mut self, path: &Path, detail: impl Into<ScanSkipDetail>) {
        self.skipped.push(SkippedScanPath { path: format_path(path), detail: detail.into() });
    }
}

impl ScanWalker<'_> {
    /// Lists `directory`, and spawns a task in `scope` for each subdirectory.
    fn visit_directory<'s>(&'s self, scope: &rayon::Scope<'s>, directory: &Path, mut ignores: IgnoreStack) {
        let mut file_list = ScanFileList::default();
        let mut entries = Vec::new();
        let listing_result = fs::read_dir(self.root.join(directory)).and_then(|mut listing| {
            listing.try_for_each(|entry| entry.map(|entry| entries.push((entry.file_name(), entry.file_type()))))
        });
        if let Err(cause) = listing_result {
            file_list.record_skipped(directory, cause);
        }
        if entries.iter().any(|(name, _)| IGNORE_FILES.iter().any(|file| name == file)) {
            self.load_ignore_files(directory, &mut ignores, &mut file_list);
        }

        for (name, file_type) in entries.into_iter().filter(|(name, _)| name != ".git") {
            let path = directory.join(name);
            let is_directory = file_type.as_ref().is_ok_and(fs::FileType::is_dir);
            let mut verdicts = ignores.iter().rev().map(|ignore| ignore.matched(self.root.join(&path), is_directory));
            let is_ignored = verdicts.find(|verdict| !verdict.is_none()).map(|verdict| verdict.is_ignore());
            match file_type {
                _ if is_ignored == Some(true) => file_list.record_skipped(&path, ScanSkipReason::Ignored),
                _ if is_directory
                    && is_ignored.is_none()
                    && !self.options.include_caches
                    && is_tool_cache(self.root, &path, true) =>
                {
                    file_list.record_skipped(&path, ScanSkipReason::Cache)
                }
                _ if is_directory => {
                    let ignores = ignores.clone();
                    scope.spawn(move |scope| self.visit_directory(scope, &path, ignores));
                }
                Ok(file_type) if file_type.is_file() || file_type.is_symlink() => {
                    file_list.files.push(ScanFileEntry { path, is_symlink: file_type.is_symlink() })
                }
                Ok(_) => file_list.record_skipped(&path, ScanSkipReason::SpecialFile),
                Err(cause) => file_list.record_skipped(&path, cause),
            }
        }
        self.merge_results(file_list);
    }

    /// Pushes the ignore files of `directory` onto `ignores`. An unreadable file or an invalid line ignores nothing,
    /// and is reported in `file_list`.
    fn load_ignore_files(&self, directory: &Path, ignores: &mut IgnoreStack, file_list: &mut ScanFileList) {
        if self.options.is_untrusted {
            return;
        }
        let paths = IGNORE_FILES.iter().map(|name| directory.join(name));
        for path in paths.filter(|path| self.root.join(path).is_file()) {
            let text = match read_text(&self.root.join(&path)) {
                Ok(text) => text,
                Err(cause) => {
                    file_list.record_skipped(&path, cause);
                    continue;
                }
            };
            let mut report_invalid = |cause| {
                file_list
                    .record_skipped(&path, ScanSkipDetail { reason: ScanSkipReason::Unreadable, cause: Some(cause) });
            };
            let mut builder = GitignoreBuilder::new(self.root.join(directory));
            for (line, line_number) in text.replace("\r\n", "\n").split(['\n', '\r']).zip(1..) {
                if let Err(error) = builder.add_line(None, line) {
                    report_invalid(format!("line {line_number}: {error}"));
                }
            }
            match builder.build() {
                Ok(matcher) => ignores.push(Arc::new(matcher)),
                Err(error) => report_invalid(error.to_string()),
            }
        }
    }

    fn merge_results(&self, partial_list: ScanFileList) {
        let mut file_list = lock(&self.file_list);
        file_list.files.extend(partial_list.files);
        file_list.skipped.extend(partial_list.skipped);
    }
}
