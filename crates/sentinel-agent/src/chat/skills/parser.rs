//! Parses a `SKILL.md` file. A misspelled key is an error, because its limit would otherwise be silently ignored.

use std::{
    env,
    path::{Path, PathBuf},
};

use sentinel_config::{ConfigError, read_text};
use sentinel_project::plan::import::parse_frontmatter;
use sentinel_util::text::quote_untrusted;
use serde::Serialize;
use serde_json::Value;

use super::SkillError;

/// The size limit of a skill, whose whole text is billed on every model call.
const MAX_SKILL_BYTES: usize = 256 * 1024;
const MAX_BUDGET_MULTIPLIER: f64 = 100.0;
/// An unknown key within this edit distance of a known key is a typo. Any other is assumed to belong to another tool.
const MAX_TYPO_DISTANCE: usize = 2;
const DEFAULT_PRIORITY: i64 = 50;
/// The index of the first of [`FRONTMATTER_KEYS`] that is too specific to occur in ordinary prose.
const FIRST_SETTING_INDEX: usize = 4;
const FRONTMATTER_KEYS: [&str; 11] = [
    "name",
    "version",
    "description",
    "priority",
    "budget-multiplier",
    "max-output-tokens",
    "timeout-ms",
    "allow-fallback",
    "force-provider",
    "requires-tools",
    "incompatible-with",
];

/// The frontmatter and instructions of one skill.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ChatSkill {
    /// The name from the frontmatter, or else the one derived from `path`.
    pub name: String,
    /// The canonical path of the skill file.
    pub path: PathBuf,
    /// The version from the frontmatter.
    pub version: Option<String>,
    /// The description from the frontmatter.
    pub description: Option<String>,
    /// Skills with a higher priority come first in the prompt.
    pub priority: i64,
    /// The factor applied to the session's token budget.
    pub budget_multiplier: f64,
    /// The output token limit of each model call.
    pub max_output_tokens: Option<u64>,
    /// The time limit of each model call.
    pub timeout_ms: Option<u64>,
    /// Whether another provider may be tried after a failure.
    pub allow_fallback: bool,
    /// The only provider that may be used.
    pub force_provider: Option<String>,
    /// The programs that should be on `PATH`.
    pub requires_tools: Vec<String>,
    /// The names of the skills that cannot be used with this one.
    pub incompatible_with: Vec<String>,
    /// The text added to the system prompt.
    pub instructions: String,
    /// Unknown keys and missing tools.
    pub warnings: Vec<String>,
}

/// The reason why a skill file is invalid.
#[derive(Debug, thiserror::Error)]
pub enum SkillParseError {
    /// The file is a symbolic link that could expose a secret.
    #[error("it is a symbolic link to a file that is not Markdown")]
    LinkToNonMarkdown,
    /// The file exceeds the size limit.
    #[error("it is larger than {} KiB", MAX_SKILL_BYTES >> 10)]
    TooLarge,
    /// The frontmatter has a syntax error. The message starts with the line number.
    #[error("line {0}")]
    Syntax(String),
    /// This line holds a setting, but the file has no frontmatter.
    #[error("line {0}: a setting belongs between two --- lines that open the file")]
    SettingOutsideFrontmatter(usize),
    /// The frontmatter is not a mapping.
    #[error("the frontmatter must be lines of `key: value`")]
    NotAMapping,
    /// The body is empty.
    #[error("it has no instructions; write them below the frontmatter")]
    NoInstructions,
    /// A setting has a value of the wrong type or range.
    #[error("{key} is {}, but must be {expected}", quote_untrusted(value))]
    InvalidValue {
        /// The setting.
        key: String,
        /// The rejected value.
        value: String,
        /// A description of the accepted values.
        expected: String,
    },
    /// The first key is probably a misspelling of the second.
    #[error("unknown key {key}; did you mean `{1}`?", key = quote_untrusted(.0))]
    MisspelledKey(String, &'static str),
}

impl ChatSkill {
    /// Reads and parses the skill file at `path`.
    pub fn load(path: &Path) -> Result<Self, SkillError> {
        let to_read_error = |cause| ConfigError::Read { path: path.to_owned(), cause };
        let canonical_path = path.canonicalize().map_err(to_read_error)?;
        // A checkout may contain a link to a secret, which would then be sent to the provider.
        if path.is_symlink()
            && !canonical_path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("md"))
        {
            return Err(SkillError::Invalid { path: path.to_owned(), reason: SkillParseError::LinkToNonMarkdown });
        }
        let text = read_text(path).map_err(to_read_error)?;
        Self::parse(&text, &canonical_path).map_err(|reason| SkillError::Invalid { path: canonical_path, reason })
    }

    /// Returns whether `name`, from another skill's `incompatible-with`, refers to this skill.
    pub(crate) fn matches_name(&self, name: &str) -> bool {
        name.eq_ignore_ascii_case(&self.name) || name.eq_ignore_ascii_case(&derive_skill_name(&self.path))
    }

    fn parse(text: &str, path: &Path) -> Result<Self, SkillParseError> {
        if text.len() > MAX_SKILL_BYTES {
            return Err(SkillParseError::TooLarge);
        }
        let (frontmatter, body) =
            parse_frontmatter(text).map_err(|error| SkillParseError::Syntax(error.to_string()))?;
        let mut skill = Self {
            name: derive_skill_name(path),
            path: path.to_owned(),
            priority: DEFAULT_PRIORITY,
            budget_multiplier: 1.0,
            allow_fallback: true,
            instructions: body.iter().map(|(_, line)| *line).collect::<Vec<_>>().join("\n").trim().to_owned(),
            ..Self::default()
        };

        let is_setting = |line: &str| {
            line.split_once(':')
                .is_some_and(|(key, _)| FRONTMATTER_KEYS[FIRST_SETTING_INDEX..].contains(&&*normalize_key(key)))
        };
        match frontmatter {
            Value::Object(fields) => {
                for (key, value) in &fields {
                    skill.set_field(&normalize_key(key), value)?;
                }
            }
            Value::Null => {
                if let Some((number, _)) = body.iter().find(|(_, line)| is_setting(line)) {
                    return Err(SkillParseError::SettingOutsideFrontmatter(*number));
                }
            }
            _ => return Err(SkillParseError::NotAMapping),
        }

        if skill.instructions.is_empty() {
            return Err(SkillParseError::NoInstructions);
        }
        let missing = skill.requires_tools.iter().filter(|tool| !is_installed(tool));
        skill
            .warnings
            .extend(missing.map(|tool| format!("it requires {}, which is not on the PATH", quote_untrusted(tool))));
        Ok(skill)
    }

    fn set_field(&mut self, key: &str, value: &Value) -> Result<(), SkillParseError> {
        let scalar = parse_scalar(value);
        let invalid_value = |description: &str| SkillParseError::InvalidValue {
            key: key.into(),
            value: scalar.clone(),
            expected: description.into(),
        };
        let parse_count =
            || scalar.parse().ok().filter(|count| *count > 0).ok_or_else(|| invalid_value("a whole number above 0"));
        match key {
            _ if scalar.is_empty() => {}
            "name" => self.name = scalar,
            "version" => self.version = Some(scalar),
            "description" => self.description = Some(scalar),
            "priority" => self.priority = scalar.parse().map_err(|_| invalid_value("a whole number"))?,
            "budget-multiplier" => {
                let factor = scalar.parse().ok().filter(|factor| *factor > 0.0 && *factor <= MAX_BUDGET_MULTIPLIER);
                let description = format!("a number such as 1.5, above 0 and at most {MAX_BUDGET_MULTIPLIER}");
                self.budget_multiplier = factor.ok_or_else(|| invalid_value(&description))?;
            }
            "max-output-tokens" => self.max_output_tokens = Some(parse_count()?),
            "timeout-ms" => self.timeout_ms = Some(parse_count()?),
            "allow-fallback" => {
                self.allow_fallback = scalar.to_lowercase().parse().map_err(|_| invalid_value("true or false"))?
            }
            "force-provider" => self.force_provider = Some(scalar.to_lowercase()),
            "requires-tools" => self.requires_tools = parse_list(value),
            "incompatible-with" => self.incompatible_with = parse_list(value),
            _ => match find_similar_key(key) {
                Some(suggestion) => return Err(SkillParseError::MisspelledKey(key.into(), suggestion)),
                None => self.warnings.push(format!("the key {} is unknown and is ignored", quote_untrusted(key))),
            },
        }
        Ok(())
    }
}

/// Returns the frontmatter key of which `key` is probably a misspelling. A short key tolerates fewer edits.
fn find_similar_key(key: &str) -> Option<&'static str> {
    FRONTMATTER_KEYS
        .into_iter()
        .find(|known_key| strsim::osa_distance(key, known_key) <= MAX_TYPO_DISTANCE.min(known_key.len() / 4))
}

fn normalize_key(key: &str) -> String {
    key.trim().to_lowercase().replace('_', "-")
}

fn parse_scalar(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.trim().to_owned(),
        _ => value.to_string(),
    }
}

/// Parses a YAML list or a comma-separated string.
fn parse_list(value: &Value) -> Vec<String> {
    let text = value
        .as_array()
        .map_or(parse_scalar(value), |items| items.iter().map(parse_scalar).collect::<Vec<_>>().join(","));
    text.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect()
}

/// Returns the directory name for a `SKILL.md`, and the file stem for any other file.
fn derive_skill_name(path: &Path) -> String {
    let stem = path.file_stem().filter(|stem| !stem.eq_ignore_ascii_case("skill"));
    stem.or_else(|| path.parent()?.file_name()).unwrap_or_default().to_string_lossy().into_owned()
}

fn is_installed(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|directory| directory.join(program).is_file())
}
