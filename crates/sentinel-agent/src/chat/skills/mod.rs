//! Finds and combines skills: instructions that are added to the system prompt, together with their limits.

mod parser;

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    time::Duration,
};

use sentinel_config::{ConfigError, home, home::HomeDirectory};
use sentinel_project::{Project, plan::Slug};
use sentinel_util::text::{find_closest_match, quote_untrusted};

pub use self::parser::{ChatSkill, SkillParseError};

const SKILL_FILE_NAME: &str = "SKILL.md";

/// An error in finding, loading or combining skills.
#[derive(Debug, thiserror::Error)]
pub enum SkillError {
    /// No skill has the requested name.
    #[error("there is no skill named {}; {hint}", quote_untrusted(name))]
    NotFound {
        /// The requested name.
        name: String,
        /// A similar name, or how to list the skills.
        hint: String,
    },
    /// A skill file is invalid.
    #[error("{}: {reason}", path.display())]
    Invalid {
        /// The skill file.
        path: PathBuf,
        /// What is wrong with it.
        reason: SkillParseError,
    },
    /// The first skill declares itself incompatible with the second.
    #[error("the skill {0} is incompatible with {1}; choose one of them")]
    Incompatible(String, String),
    /// Two skills, or a skill and `--provider`, require different providers.
    #[error("{0} and {1} ask for different providers; choose one of them")]
    ProviderConflict(String, String),
    /// The file of a new skill already exists.
    #[error("{} already exists", .0.display())]
    AlreadyExists(PathBuf),
    /// A skill file could not be read or written.
    #[error(transparent)]
    File(#[from] ConfigError),
}

/// The directories that are searched for skills. If two skills share a name, the earlier directory takes precedence.
pub struct SkillSearchPath {
    project_directories: [PathBuf; 2],
    user_directories: Vec<PathBuf>,
}

impl SkillSearchPath {
    /// Creates the search path for `project`. `home` is `None` in a process started by `sentinel run`.
    pub fn new(project: &Project, home: Option<&HomeDirectory>) -> Self {
        // The skill directories of mythos-router, another tool with the same skill format, are searched too.
        let mythos_directory = env::home_dir().map(|user_home| user_home.join(".mythos-router/skills"));
        Self {
            project_directories: [project.state_path("skills"), project.root.join(".mythos/skills")],
            user_directories: home.map(|home| home.path().join("skills")).into_iter().chain(mythos_directory).collect(),
        }
    }

    /// Returns the file of each skill, keyed by the lower-case name of its directory.
    pub fn list_skill_files(&self) -> BTreeMap<String, PathBuf> {
        // The directories are visited in reverse, so that an earlier directory's skill overwrites a later one's.
        let directories = self.project_directories.iter().chain(&self.user_directories).rev();
        let entries = directories.flat_map(fs::read_dir).flatten().flatten();
        let files_by_name =
            entries.map(|entry| (entry.file_name().to_string_lossy().to_lowercase(), find_skill_file(&entry.path())));
        files_by_name.filter(|(_, file)| file.is_file()).collect()
    }

    /// Loads the skill that `name_or_path` refers to.
    pub fn load_skill(&self, name_or_path: &str) -> Result<ChatSkill, SkillError> {
        ChatSkill::load(&self.resolve_skill_path(name_or_path)?)
    }

    /// Returns the file of the skill named `name_or_path` or, if there is none, the skill file at that path.
    pub fn resolve_skill_path(&self, name_or_path: &str) -> Result<PathBuf, SkillError> {
        let files = self.list_skill_files();
        let path = Path::new(name_or_path);
        let file = if path.is_dir() { find_skill_file(path) } else { path.to_owned() };
        match files.get(&name_or_path.to_lowercase()) {
            Some(file) => Ok(file.clone()),
            None if name_or_path.contains('/') || file.is_file() => Ok(file),
            None => {
                let suggestion = find_closest_match(name_or_path, files.keys().map(String::as_str));
                let hint =
                    suggestion.map_or("see `sentinel skills list`".into(), |name| format!("did you mean {name}?"));
                Err(SkillError::NotFound { name: name_or_path.into(), hint })
            }
        }
    }
}

/// Writes a template for the skill `name` under `parent/skills`, and returns its path.
pub fn create_skill_template(parent: &Path, name: &Slug) -> Result<PathBuf, SkillError> {
    let directory = parent.join("skills").join(&**name);
    let path = directory.join(SKILL_FILE_NAME);
    let text = include_str!("../../../../../config/chat/skill.md").replace("NAME", name);
    fs::create_dir_all(&directory).map_err(|cause| ConfigError::Write { path: directory, cause })?;
    if home::create_if_absent(&path, text.as_bytes(), home::PUBLIC_FILE_MODE)? {
        Ok(path)
    } else {
        Err(SkillError::AlreadyExists(path))
    }
}

/// Returns the `SKILL.md` in `directory`, matching its name in any case. The file need not exist.
fn find_skill_file(directory: &Path) -> PathBuf {
    let mut files = fs::read_dir(directory).into_iter().flatten().flatten();
    files
        .find(|file| file.file_name().eq_ignore_ascii_case(SKILL_FILE_NAME))
        .map_or(directory.join(SKILL_FILE_NAME), |file| file.path())
}

/// Mutually compatible skills, in descending order of priority.
pub struct SkillSet(Vec<ChatSkill>);

impl SkillSet {
    /// Sorts and deduplicates `skills`. Fails if two are incompatible or force different providers.
    pub fn new(mut skills: Vec<ChatSkill>) -> Result<Self, SkillError> {
        skills.sort_by(|a, b| (Reverse(a.priority), &a.path).cmp(&(Reverse(b.priority), &b.path)));
        skills.dedup_by(|a, b| a.path == b.path);
        let pairs = skills.iter().flat_map(|first| skills.iter().map(move |second| (first, second)));
        for (first, second) in pairs.filter(|(first, second)| first.path != second.path) {
            if first.incompatible_with.iter().any(|name| second.matches_name(name)) {
                return Err(SkillError::Incompatible(first.name.clone(), second.name.clone()));
            }
            if let (Some(first_provider), Some(second_provider)) = (&first.force_provider, &second.force_provider)
                && first_provider != second_provider
            {
                return Err(SkillError::ProviderConflict(first.name.clone(), second.name.clone()));
            }
        }
        Ok(Self(skills))
    }

    /// Returns the skills in descending order of priority.
    pub fn as_slice(&self) -> &[ChatSkill] {
        &self.0
    }

    /// Returns the provider to try first. Fails if a skill forces a provider other than `requested`.
    pub fn resolve_provider<'a>(&'a self, requested: Option<&'a str>) -> Result<Option<&'a str>, SkillError> {
        let forced = self.0.iter().find_map(|skill| Some((&skill.name, skill.force_provider.as_deref()?)));
        match (forced, requested) {
            (Some((skill, forced)), Some(requested)) if !forced.eq_ignore_ascii_case(requested) => {
                Err(SkillError::ProviderConflict(format!("the skill {skill}"), "--provider".into()))
            }
            _ => Ok(requested.or(forced.map(|(_, provider)| provider))),
        }
    }

    /// Returns whether other providers may be tried. A skill that forces a provider disables fallback.
    pub fn allows_fallback(&self) -> bool {
        self.0.iter().all(|skill| skill.allow_fallback && skill.force_provider.is_none())
    }

    /// Multiplies `tokens` by the budget multiplier of every skill. The result is at least 1.
    pub fn scale_token_budget(&self, tokens: u64) -> u64 {
        let scaled = self.0.iter().fold(tokens as f64, |tokens, skill| tokens * skill.budget_multiplier);
        (scaled.round() as u64).max(1)
    }

    pub(crate) fn max_output_tokens(&self) -> Option<u64> {
        self.0.iter().filter_map(|skill| skill.max_output_tokens).min()
    }

    pub(crate) fn timeout(&self) -> Option<Duration> {
        self.0.iter().filter_map(|skill| skill.timeout_ms).min().map(Duration::from_millis)
    }
}
