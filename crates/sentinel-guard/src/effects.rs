//! The effects of an intent (an action that an agent is about to perform), as serializable data that can be sent over
//! the control socket of `sentinel run`.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use sentinel_core::host::Host;
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};

use crate::{
    context,
    context::{ExecutionContext, MAX_PATH_BYTES},
    violation::{Violation, ViolationCode},
};

/// The line limit of the control socket, minus an allowance for the request envelope.
const MAX_SERIALIZED_BYTES: usize = 250 * 1024;

/// The programs, files and hosts that an intent would use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Effects {
    #[serde(rename = "project")]
    pub(super) project_root: PathBuf,
    pub(super) user_home: PathBuf,
    /// Sentinel's home directory and policy file, which an agent may not access.
    #[serde(rename = "own")]
    pub(super) sentinel_paths: Vec<PathBuf>,
    /// The command as written, without the quoted text that it only prints, searches for or commits.
    #[serde(rename = "text")]
    pub(super) command_text: String,
    /// The argument vector of each program that would run.
    pub(super) calls: BTreeSet<Vec<String>>,
    /// Each use of a path.
    #[serde(rename = "touches")]
    pub(super) file_accesses: BTreeSet<FileAccess>,
    pub(super) hosts: Vec<Host>,
    /// Whether the command connects to a host that cannot be determined before it runs.
    #[serde(rename = "reaches_unknown_host")]
    pub(super) has_unknown_host: bool,
    /// The violations that apply under every policy.
    #[serde(rename = "objections")]
    pub(super) violations: BTreeSet<Violation>,
}

/// One use of one path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct FileAccess {
    /// The absolute path with its symbolic links resolved.
    #[serde(rename = "real")]
    pub(crate) resolved_path: PathBuf,
    /// The path before symbolic links were resolved, if it differs from `resolved_path`.
    #[serde(rename = "named")]
    pub(crate) unresolved_path: Option<PathBuf>,
    #[serde(rename = "access")]
    pub(crate) kind: FileAccessKind,
    /// Whether the path is inside a temporary directory and outside the project.
    pub(crate) is_temporary: bool,
}

/// How a path is used. The variants are ordered: reads, then writes, then deletions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum FileAccessKind {
    /// The path is passed to a program whose use of it is unknown.
    #[serde(rename = "Mention")]
    UnknownUse,
    Read,
    ReadTree,
    Write,
    WriteTree,
    Delete,
    DeleteTree,
}

impl FileAccessKind {
    pub(crate) fn is_mutation(self) -> bool {
        self >= Self::Write
    }

    pub(crate) fn is_deletion(self) -> bool {
        self >= Self::Delete
    }
}

impl Effects {
    /// Creates an empty set of effects that carries the directories of `context`.
    pub(super) fn from_context(context: &ExecutionContext) -> Self {
        let sentinel_paths = context.sentinel_paths.iter().map(|path| to_utf8_path(path)).collect();
        Self {
            project_root: to_utf8_path(&context.project_root),
            user_home: to_utf8_path(&context.user_home),
            sentinel_paths,
            ..Self::default()
        }
    }

    /// Adds `home` to the protected paths, for effects computed by a process that does not know sentinel's home.
    pub fn with_sentinel_home(mut self, home: Option<&Path>) -> Self {
        self.sentinel_paths.extend(home.map(context::resolve_real_path));
        self
    }

    /// Returns these effects if they fit in a control request. Otherwise returns effects that keep the strictest
    /// violation and require approval.
    pub fn into_size_limited(self) -> Self {
        if serde_json::to_vec(&self).is_ok_and(|json| json.len() <= MAX_SERIALIZED_BYTES) {
            return self;
        }
        let too_large =
            ViolationCode::CommandUnparsed.require_approval("The command has too many effects to be checked.");
        Self { violations: self.violations.into_iter().rev().take(1).chain([too_large]).collect(), ..Self::default() }
    }

    pub(super) fn add_violation(&mut self, violation: Violation) {
        self.violations.insert(violation);
    }

    /// Records an access of the given `kind` to the absolute `path`. A path that cannot be resolved requires approval.
    pub(super) fn record_access(&mut self, context: &ExecutionContext, path: &Path, kind: FileAccessKind) {
        let Some(resolved_path) = resolve_accessed_path(context, path, kind) else {
            let message = format!("The path {} cannot be resolved.", quote_untrusted(&path.to_string_lossy()));
            self.add_violation(ViolationCode::PathUnknown.require_approval(message));
            return;
        };

        let protected_link = if kind.is_mutation() { context.find_protected_symlink_to(&resolved_path) } else { None };
        let unresolved_path = protected_link.unwrap_or_else(|| context::normalize_path(path));
        self.file_accesses.insert(FileAccess {
            is_temporary: context.is_temporary(path, &resolved_path),
            resolved_path: to_utf8_path(&resolved_path),
            unresolved_path: (unresolved_path != resolved_path).then(|| to_utf8_path(&unresolved_path)),
            kind,
        });
    }
}

/// Returns the file that an access to `path` affects, or `None` if `path` is invalid or has a link cycle.
fn resolve_accessed_path(context: &ExecutionContext, path: &Path, kind: FileAccessKind) -> Option<PathBuf> {
    let bytes = path.as_os_str().as_encoded_bytes();
    if bytes.len() > MAX_PATH_BYTES || bytes.contains(&0) {
        return None;
    }

    // Deleting a symbolic link does not affect its target, unless the path has a trailing slash.
    if kind.is_deletion()
        && let Some(parent) = path.parent()
        && let Some(name) = path.file_name()
        && bytes.ends_with(name.as_encoded_bytes())
    {
        return Some(context.resolve_path(parent)?.join(name));
    }
    context.resolve_path(path)
}

/// Replaces the invalid UTF-8 in `path`, which JSON cannot represent.
fn to_utf8_path(path: &Path) -> PathBuf {
    path.to_string_lossy().into_owned().into()
}

/// The host or local file that a URL refers to.
pub(crate) enum UrlTarget {
    Host(Host),
    File(PathBuf),
}

/// Parses `text` as a URL with an optional scheme. Returns `None` if it is invalid or its host is ambiguous.
pub(crate) fn parse_url_target(text: &str) -> Option<UrlTarget> {
    let text = text.trim();
    if let Ok(host) = text.parse() {
        return Some(UrlTarget::Host(host));
    }
    let scheme = text.split_once(":/").filter(|(scheme, _)| !scheme.contains(['/', '.', '@']));
    let url = url::Url::parse(&if scheme.is_some() { text.to_owned() } else { format!("http://{text}") }).ok()?;
    // Clients disagree on whether a backslash ends the host.
    let authority = scheme.map_or(text, |(_, rest)| rest).trim_start_matches('/').split(['/', '?', '#']).next()?;
    match url.scheme() {
        "file" => url.to_file_path().ok().map(UrlTarget::File),
        _ if authority.contains('\\') => None,
        _ => url.host_str()?.parse().ok().map(UrlTarget::Host),
    }
}
