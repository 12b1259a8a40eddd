//! A workspace of several git checkouts, configured in `.sentinel/workspace.json`.
//!
//! The uncommitted `workspace.local.json` holds one user's overrides. It can only relocate a checkout or tighten a
//! rule.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::{Path, PathBuf},
};

use sentinel_config::{JsonParseError, parse_json, read_text};
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{RecordError, Result, validation::normalize_relative_path};
use crate::{Project, workspace::find_git_directory};

const SHARED_CONFIG_FILE: &str = "workspace.json";
const LOCAL_CONFIG_FILE: &str = "workspace.local.json";

/// Why a workspace configuration file is invalid.
#[derive(Debug, thiserror::Error)]
enum WorkspaceConfigError {
    #[error("there is no such file; it lists the workspace's repositories")]
    NotFound,
    #[error(transparent)]
    Read(io::Error),
    #[error("{0}")]
    Syntax(JsonParseError),
    #[error("repositories[{index}].id: {} is empty or used twice", quote_untrusted(id))]
    InvalidId { index: usize, id: String },
    #[error("repositories: at least one is required")]
    NoRepositories,
    #[error("repositories: only one can be primary")]
    MultiplePrimaries,
    #[error("{0}; this file can tighten the rules of {SHARED_CONFIG_FILE}, but not loosen them")]
    LoosensRule(String),
    #[error("repository {}: its path {} {reason}", quote_untrusted(id), quote_untrusted(path))]
    InvalidCheckout { id: String, path: String, reason: &'static str },
    #[error("{field}: {} is not a relative path that stays inside its root", quote_untrusted(path))]
    InvalidPath { field: String, path: String },
}

/// The configuration of a workspace.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkspaceConfig {
    /// The checkouts in the workspace.
    pub repositories: Vec<RepositoryConfig>,
    /// How concurrent tasks are separated.
    #[serde(default)]
    pub task_isolation: TaskIsolation,
    /// The path prefixes that must not be modified.
    #[serde(default)]
    pub frozen_paths: Vec<String>,
    /// Permissions by name. Anything that is not listed is denied.
    #[serde(default)]
    pub authorization: BTreeMap<String, bool>,
}

/// One checkout in a workspace.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RepositoryConfig {
    /// The unique ID.
    pub id: String,
    /// The checkout's path, relative to the workspace root.
    pub path: String,
    /// Whether this is the primary repository. By default, the first one is.
    #[serde(default)]
    pub primary: bool,
    /// The path prefixes that may be modified, relative to the checkout. An empty list allows every path.
    #[serde(default)]
    pub allowed_paths: Vec<String>,
}

/// How concurrent tasks are separated, ordered from least to most strict.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskIsolation {
    /// Tasks share the checkout.
    #[default]
    None,
    /// Each task has its own git worktree.
    Worktree,
}

/// The contents of `workspace.local.json`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
struct WorkspaceOverrides {
    repositories: Vec<RepositoryOverride>,
    task_isolation: Option<TaskIsolation>,
    frozen_paths: Vec<String>,
    authorization: BTreeMap<String, bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RepositoryOverride {
    id: String,
    path: Option<String>,
    primary: Option<bool>,
    allowed_paths: Option<Vec<String>>,
}

/// Finds the workspace at or above the root of `project`, and returns its root and its configuration with the local
/// overrides applied.
pub fn load_workspace_config(project: &Project) -> Result<(PathBuf, WorkspaceConfig)> {
    let mut ancestors = project.root.ancestors().map(|root| Project { root: root.into() });
    let project = ancestors.find(|project| project.state_path(SHARED_CONFIG_FILE).exists()).unwrap_or(project.clone());
    let shared = project.state_path(SHARED_CONFIG_FILE);
    let local = project.state_path(LOCAL_CONFIG_FILE);
    let workspace = read_optional_json::<WorkspaceConfig>(&shared)
        .and_then(|config| config.ok_or(WorkspaceConfigError::NotFound)?.normalize());
    let mut workspace = workspace.map_err(input_error_in(&shared))?;

    let shared_paths: Vec<_> = workspace.repositories.iter().map(|repository| repository.path.clone()).collect();
    read_optional_json(&local)
        .and_then(|overrides| workspace.apply_overrides(overrides.unwrap_or_default()))
        .map_err(input_error_in(&local))?;

    let mut checkouts = Vec::new();
    for (repository, shared_path) in workspace.repositories.iter().zip(shared_paths) {
        let file = if repository.path == shared_path { &shared } else { &local };
        checkouts.push(repository.resolve_checkout(&project.root, &checkouts).map_err(input_error_in(file))?);
    }
    Ok((project.root, workspace))
}

fn read_optional_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, WorkspaceConfigError> {
    match read_text(path) {
        Ok(json) => parse_json(&json).map(Some).map_err(WorkspaceConfigError::Syntax),
        // A dangling symbolic link is an unreadable file, not a missing one.
        Err(cause) if cause.kind() == io::ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(cause) => Err(WorkspaceConfigError::Read(cause)),
    }
}

/// Returns a function that reports an error in the file at `path`.
fn input_error_in(path: &Path) -> impl Fn(WorkspaceConfigError) -> RecordError {
    move |error| RecordError::InvalidInput(format!("{}: {error}", path.display()))
}

impl WorkspaceConfig {
    /// Validates the IDs, normalizes the paths, and ensures that exactly one repository is primary.
    fn normalize(mut self) -> Result<Self, WorkspaceConfigError> {
        let mut ids = Vec::new();
        for (index, repository) in self.repositories.iter_mut().enumerate() {
            repository.id = repository.id.trim().into();
            if repository.id.is_empty() || ids.contains(&repository.id) {
                return Err(WorkspaceConfigError::InvalidId { index, id: repository.id.clone() });
            }
            ids.push(repository.id.clone());
            repository.allowed_paths =
                normalize_path_prefixes(&format!("repositories[{index}].allowed_paths"), &repository.allowed_paths)?;
        }
        match self.repositories.iter().filter(|repository| repository.primary).count() {
            0 => self.repositories.first_mut().ok_or(WorkspaceConfigError::NoRepositories)?.primary = true,
            1 => {}
            _ => return Err(WorkspaceConfigError::MultiplePrimaries),
        }
        Ok(Self { frozen_paths: normalize_path_prefixes("frozen_paths", &self.frozen_paths)?, ..self })
    }

    /// Applies `local`, and fails if any override would loosen a rule.
    fn apply_overrides(&mut self, local: WorkspaceOverrides) -> Result<(), WorkspaceConfigError> {
        let reject = |change: String| Err(WorkspaceConfigError::LoosensRule(change));
        for (index, repository_override) in local.repositories.into_iter().enumerate() {
            let field = format!("repositories[{index}]");
            let Some(repository) =
                self.repositories.iter_mut().find(|repository| repository.id == repository_override.id)
            else {
                return reject(format!(
                    "{field}.id: {} would be a new repository",
                    quote_untrusted(&repository_override.id)
                ));
            };
            if repository_override.primary.is_some_and(|primary| primary != repository.primary) {
                return reject(format!("{field}.primary: another repository would be the primary one"));
            }
            if let Some(allowed) = repository_override.allowed_paths {
                let allowed = normalize_path_prefixes(&format!("{field}.allowed_paths"), &allowed)?;
                // An empty list allows the whole checkout.
                let mut requested_paths = allowed.iter().map(String::as_str).chain(allowed.is_empty().then_some("."));
                if let Some(wider) = requested_paths.find(|path| !repository.allows_path(path)) {
                    return reject(format!("{field}.allowed_paths: {} would be allowed", quote_untrusted(wider)));
                }
                repository.allowed_paths = allowed;
            }
            if let Some(path) = repository_override.path {
                repository.path = path;
            }
        }

        match local.task_isolation {
            Some(looser) if looser < self.task_isolation => {
                return reject("task_isolation: it would be turned off".into());
            }
            requested => self.task_isolation = requested.unwrap_or(self.task_isolation),
        }
        for (name, is_allowed) in local.authorization {
            if is_allowed && self.authorization.get(&name) != Some(&true) {
                return reject(format!("authorization: {} would be granted", quote_untrusted(&name)));
            }
            self.authorization.insert(name, is_allowed);
        }
        self.frozen_paths =
            normalize_path_prefixes("frozen_paths", &[&self.frozen_paths[..], &local.frozen_paths].concat())?;
        Ok(())
    }
}

impl RepositoryConfig {
    fn allows_path(&self, path: &str) -> bool {
        let covers = |allowed: &String| allowed == "." || Path::new(path).starts_with(allowed);
        self.allowed_paths.is_empty() || self.allowed_paths.iter().any(covers)
    }

    /// Returns the canonical path of the checkout, which must be inside `root` and not among `other_checkouts`.
    fn resolve_checkout(&self, root: &Path, other_checkouts: &[PathBuf]) -> Result<PathBuf, WorkspaceConfigError> {
        let is_checkout = |canonical: &Path| {
            canonical.join(".git").exists()
                && find_git_directory(canonical).is_some_and(|git| git.join("HEAD").is_file())
        };
        let reason = match root.join(&self.path).canonicalize() {
            Err(_) => "does not exist",
            Ok(canonical) if !canonical.starts_with(root) => "is outside the workspace",
            Ok(canonical) if !is_checkout(&canonical) => "is not the top of a git checkout",
            Ok(canonical) if other_checkouts.contains(&canonical) => "is also the path of another repository",
            Ok(canonical) => return Ok(canonical),
        };
        Err(WorkspaceConfigError::InvalidCheckout { id: self.id.clone(), path: self.path.clone(), reason })
    }
}

/// Returns `paths` normalized, sorted and deduplicated. Both `./src/` and `src/**` become `src`. `field` names the
/// list in errors.
fn normalize_path_prefixes(field: &str, paths: &[String]) -> Result<Vec<String>, WorkspaceConfigError> {
    let normalize = |path: &String| match normalize_relative_path(Path::new(path.trim_suffix("/**"))) {
        Some(prefix) if !path.trim().is_empty() => Ok(prefix),
        _ => Err(WorkspaceConfigError::InvalidPath { field: field.to_owned(), path: path.clone() }),
    };
    Ok(paths.iter().map(normalize).collect::<Result<BTreeSet<_>, _>>()?.into_iter().collect())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(512))]

        #[test]
        fn local_overrides_never_loosen_rules(
            lists in vec(vec(r"((a|ab|b|\.|\.\.)/){0,2}(a|ab|\.|\*\*)", 0..3), 2),
            probe in "(a|ab|b)(/(a|ab|b)){0,2}",
        ) {
            let file = |paths| json!({ "repositories": [{ "id": "r", "path": ".", "allowed_paths": paths }], "frozen_paths": paths });
            let shared = || parse_json::<WorkspaceConfig>(&file(&lists[0]).to_string()).unwrap().normalize();
            if let Ok(before) = shared()
                && let Ok(mut after) = shared()
                && after.apply_overrides(parse_json(&file(&lists[1]).to_string()).unwrap()).is_ok()
            {
                prop_assert!(before.repositories[0].allows_path(&probe) || !after.repositories[0].allows_path(&probe));
                prop_assert!(before.frozen_paths.iter().all(|path| after.frozen_paths.contains(path)));
            }
        }
    }
}
