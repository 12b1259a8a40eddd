//! Checks whether a skill file can be used, for `sentinel skills list` and `sentinel skills check`.

use std::path::PathBuf;

use sentinel_core::model::ModelProvider;
use serde::Serialize;

use crate::{chat::skills::ChatSkill, llm};

/// The result of checking one skill file.
#[derive(Serialize)]
pub struct SkillCheck {
    /// The skill's name.
    pub name: String,
    /// The skill's file.
    pub path: PathBuf,
    /// The skill's description, if it loads and has one.
    pub description: Option<String>,
    /// The reason why the skill cannot be used, if any.
    pub error: Option<String>,
    /// Problems that do not prevent the skill from being used.
    pub warnings: Vec<String>,
}

/// Loads the skill `name` from `path`, and checks that any provider that it forces is one of `providers`.
///
/// A failure is part of the result, so that one invalid skill does not prevent the others from being listed.
pub fn check_skill_file(name: String, path: PathBuf, providers: &[ModelProvider]) -> SkillCheck {
    let skill = match ChatSkill::load(&path) {
        Ok(skill) => skill,
        Err(error) => {
            return SkillCheck { name, path, description: None, error: Some(error.to_string()), warnings: Vec::new() };
        }
    };
    let provider_error = skill.force_provider.and_then(|provider| llm::find_provider(providers, &provider).err());
    let error = provider_error.map(|error| format!("{}: force-provider: {error}", path.display()));
    SkillCheck { name, path, description: skill.description, error, warnings: skill.warnings }
}
