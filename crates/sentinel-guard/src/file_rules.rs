//! Checks one file access against the built-in rules and the filesystem policy.

use std::path::{Path, PathBuf};

use sentinel_core::{
    policy::{
        Policy,
        guards::{FilesystemPolicy, PathAnchors, PathPatternSet},
    },
    refusal::PolicyDecision,
};
use sentinel_util::text::quote_untrusted;

use crate::{
    Effects,
    context::resolve_real_path,
    effects::{FileAccess, FileAccessKind},
    rules::GUARD_RULES,
    shell::quote_for_message,
    violation::{Violation, ViolationCode},
};

/// The filesystem policy, bound to the directories of one agent.
pub(crate) struct FileRules<'a> {
    policy: &'a FilesystemPolicy,
    anchors: PathAnchors<'a>,
    /// Sentinel's home directory, its policy file and the secret files that the policy references.
    sentinel_paths: Vec<PathBuf>,
}

impl<'a> FileRules<'a> {
    pub(crate) fn new(policy: &'a Policy, effects: &'a Effects) -> Self {
        Self {
            policy: &policy.filesystem,
            anchors: PathAnchors { project_root: &effects.project_root, user_home: &effects.user_home },
            sentinel_paths: policy
                .list_protected_files()
                .map(|path| resolve_real_path(&path))
                .chain(effects.sentinel_paths.iter().cloned())
                .collect(),
        }
    }

    /// Returns the strictest violation that `access` causes. Among equally strict ones, the first check wins.
    pub(crate) fn find_violation(&self, access: &FileAccess) -> Option<Violation> {
        let violations = [
            self.check_recursive_change(access),
            self.check_secret_access(access),
            self.check_write_access(access),
            self.check_directory_contents(access),
        ];
        violations.into_iter().flatten().rev().max_by_key(|violation| violation.decision)
    }

    /// Blocks a recursive change to the user's home directory or to an ancestor of it or of the project root. Deleting
    /// the project root requires approval.
    fn check_recursive_change(&self, access: &FileAccess) -> Option<Violation> {
        let PathAnchors { project_root, user_home } = self.anchors;
        let path = &access.resolved_path;
        let name = self.format_path(access);
        let verb = match access.kind {
            FileAccessKind::DeleteTree => "delete",
            FileAccessKind::WriteTree => "change",
            _ => return None,
        };

        if user_home.starts_with(path) || project_root.starts_with(path) && project_root != path {
            return Some(ViolationCode::Destructive.block(format!("The command would {verb} everything in {name}.")));
        }
        if project_root == path && access.kind.is_deletion() {
            return Some(
                ViolationCode::Destructive.require_approval("The command would delete everything in the project."),
            );
        }
        None
    }

    /// Checks `access` against sentinel's files, the `deny` list and the `allow_read` list.
    fn check_secret_access(&self, access: &FileAccess) -> Option<Violation> {
        let path = &access.resolved_path;
        let name = self.format_path(access);
        let project_root = self.anchors.project_root;
        // A program that receives the path of a key may use it without disclosing it, as ssh does.
        let decision = if access.kind == FileAccessKind::UnknownUse {
            PolicyDecision::ApprovalRequired
        } else {
            PolicyDecision::Block
        };

        let is_protected_by = |sentinel_path: &PathBuf| {
            let is_project_file = path.starts_with(project_root)
                && project_root.starts_with(sentinel_path)
                && project_root != sentinel_path;
            path.starts_with(sentinel_path)
                && !is_project_file
                && (access.kind.is_mutation() || !path.starts_with(sentinel_path.join("public")))
        };

        if self.sentinel_paths.iter().any(is_protected_by) {
            return Some(
                ViolationCode::SentinelFile
                    .to_violation(decision, format!("{name} belongs to sentinel, and only the owner may access it.")),
            );
        }
        if let Some(pattern) = self.find_matching_pattern(&self.policy.deny, access) {
            let message = format!("The owner has denied {name}, by the pattern {}.", quote_untrusted(pattern));
            return Some(ViolationCode::FileDenied.to_violation(decision, message));
        }

        let is_allowed = access.kind.is_mutation()
            || self.policy.allow_read.allows_path(path, self.anchors, Path::new("/"))
            || GUARD_RULES.paths.unrestricted.find_restricting_pattern(path, self.anchors).is_some();
        if is_allowed {
            return None;
        }
        let message = format!("{name} is not among the files that an agent may read.");
        Some(ViolationCode::FileNotAllowed.require_approval(message))
    }

    /// Checks a write or deletion against the protected path sets and the policy's write lists.
    fn check_write_access(&self, access: &FileAccess) -> Option<Violation> {
        let PathAnchors { project_root, user_home } = self.anchors;
        let paths = &GUARD_RULES.paths;
        let path = &access.resolved_path;
        let name = self.format_path(access);
        let matches_set = |set| self.find_matching_pattern(set, access).is_some();
        if !access.kind.is_mutation()
            || !access.kind.is_deletion() && paths.unrestricted.find_restricting_pattern(path, self.anchors).is_some()
        {
            return None;
        }

        let is_allowed = access.is_temporary && self.policy.allow_temp
            || self.policy.allow_write.allows_path(path, self.anchors, project_root);
        let is_under = |directory: &Path| directory.parent().is_some() && path.starts_with(directory);
        // A project at the file system root must not make system files writable.
        let is_system = paths.system.find_restricting_pattern(path, self.anchors).is_some()
            && !(is_allowed && project_root.parent().is_some()
                || access.is_temporary
                || is_under(project_root)
                || is_under(user_home));
        Some(if matches_set(&paths.log) {
            ViolationCode::SentinelFile.block(format!("{name} is the evidence log, which only sentinel writes."))
        } else if is_system {
            ViolationCode::SystemFile.block(format!("{name} belongs to the system."))
        } else if matches_set(&paths.records) {
            ViolationCode::SentinelFile.require_approval(format!("{name} holds sentinel's records of the project."))
        } else if matches_set(&paths.hook_settings) {
            ViolationCode::HookSettings.require_approval(format!("{name} decides which hooks guard the agent."))
        } else if matches_set(&self.policy.approval_write) {
            ViolationCode::FileApproval.require_approval(format!("The owner approves changes to {name} first."))
        } else if is_allowed {
            return None;
        } else {
            ViolationCode::FileNotAllowed
                .require_approval(format!("{name} is outside the paths that an agent may write."))
        })
    }

    /// Checks a recursive access to a directory against the protected paths that lie inside it.
    fn check_directory_contents(&self, access: &FileAccess) -> Option<Violation> {
        let path = &access.resolved_path;
        let name = self.format_path(access);
        let is_recursive =
            matches!(access.kind, FileAccessKind::ReadTree | FileAccessKind::WriteTree | FileAccessKind::DeleteTree);
        if !is_recursive || access.kind != FileAccessKind::ReadTree && path == self.anchors.project_root {
            return None;
        }
        if self.sentinel_paths.iter().any(|sentinel_path| sentinel_path.starts_with(path)) {
            let decision =
                if access.kind.is_mutation() { PolicyDecision::Block } else { PolicyDecision::ApprovalRequired };
            return Some(
                ViolationCode::SentinelFile.to_violation(decision, format!("{name} holds sentinel's own files.")),
            );
        }

        let write_protected = [&GUARD_RULES.paths.hook_settings, &self.policy.approval_write];
        let applicable_sets = if access.kind.is_mutation() { &write_protected[..] } else { &[] };
        let mut sets = applicable_sets.iter().copied().chain([&self.policy.deny]);
        let pattern = quote_untrusted(sets.find_map(|set| set.find_pattern_under(path, self.anchors))?);
        Some(
            ViolationCode::FileApproval
                .require_approval(format!("{name} may hold files that are guarded by the pattern {pattern}.")),
        )
    }

    /// Returns the pattern in `set` that matches the unresolved or the resolved path of `access`.
    fn find_matching_pattern<'s>(&self, set: &'s PathPatternSet, access: &FileAccess) -> Option<&'s str> {
        access
            .unresolved_path
            .iter()
            .chain([&access.resolved_path])
            .find_map(|path| set.find_restricting_pattern(path, self.anchors))
    }

    /// Quotes the path of `access` for a message, relative to the project root where possible.
    fn format_path(&self, access: &FileAccess) -> String {
        let quote_path = |path: &Path| {
            let relative_path =
                path.strip_prefix(self.anchors.project_root).ok().filter(|rest| rest.file_name().is_some());
            quote_for_message(&relative_path.unwrap_or(path).to_string_lossy())
        };
        match &access.unresolved_path {
            Some(unresolved_path) => {
                format!("{} (reached through {})", quote_path(&access.resolved_path), quote_path(unresolved_path))
            }
            None => quote_path(&access.resolved_path),
        }
    }
}
