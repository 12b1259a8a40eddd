//! Installs the rules and skills that tell an agent how to work with sentinel.

use std::path::{Path, PathBuf};

use super::{
    HookEditEffect, HookError, HookFileEdit, InvalidFileError,
    file_edit::{detect_line_ending, edit_user_file},
};
use crate::Project;

const RULES_TEXT: &str = include_str!("../../../../config/rules.md");
const RULE_FILE_NAMES: [&str; 2] = ["AGENTS.md", "CLAUDE.md"];
const BEGIN_MARKER: &str = "<!-- sentinel:begin -->";
const END_MARKER: &str = "<!-- sentinel:end -->";
const BUILT_IN_SKILLS: [(&str, &str); 3] = [
    ("work", include_str!("../../../../config/skills/work.md")),
    ("route", include_str!("../../../../config/skills/route.md")),
    ("verify", include_str!("../../../../config/skills/verify.md")),
];

/// Adds or updates the rules block in `explicit_file`. Without one, it updates every standard rule file that exists,
/// or creates `AGENTS.md`.
pub fn add_rules(project: &Project, explicit_file: Option<&Path>) -> Result<Vec<HookFileEdit>, HookError> {
    let mut files: Vec<_> =
        RULE_FILE_NAMES.into_iter().map(Path::new).filter(|name| project.root.join(name).exists()).collect();
    if explicit_file.is_some() || files.is_empty() {
        files = vec![explicit_file.unwrap_or(Path::new(RULE_FILE_NAMES[0]))];
    }
    files
        .into_iter()
        .map(|name| edit_user_file(&project.root, name, |text| upsert_rules_block(text.unwrap_or_default()).map(Some)))
        .collect()
}

/// Installs the built-in skills. An existing skill file is preserved, because the user may have customized it.
pub fn add_skills(project: &Project) -> Result<Vec<HookFileEdit>, HookError> {
    let install_skill = |(name, skill): (&str, &str)| {
        let path = PathBuf::from(format!(".claude/skills/sentinel-{name}/SKILL.md"));
        let mut is_customized = false;
        let edit = edit_user_file(&project.root, &path, |text| {
            is_customized = text.is_some_and(|text| text != skill);
            Ok(Some(text.unwrap_or(skill).to_owned()))
        })?;
        Ok(if is_customized { HookFileEdit { effect: HookEditEffect::Kept, ..edit } } else { edit })
    };
    BUILT_IN_SKILLS.into_iter().map(install_skill).collect()
}

/// Returns `text` with the rules block replaced, or appended if it has none.
fn upsert_rules_block(text: &str) -> Result<String, InvalidFileError> {
    let newline = detect_line_ending(text);
    let block = format!("{BEGIN_MARKER}\n{RULES_TEXT}{END_MARKER}").replace('\n', newline);
    let find_offsets = |marker| text.match_indices(marker).map(|(offset, _)| offset).collect::<Vec<_>>();
    match (find_offsets(BEGIN_MARKER).as_slice(), find_offsets(END_MARKER).as_slice()) {
        ([], []) if text.is_empty() => Ok(block + newline),
        ([], []) => Ok([text, if text.ends_with('\n') { "" } else { newline }, newline, &block, newline].concat()),
        ([begin], [end]) if begin < end => Ok([&text[..*begin], &block, &text[end + END_MARKER.len()..]].concat()),
        _ => Err(InvalidFileError::UnbalancedMarkers { begin: BEGIN_MARKER, end: END_MARKER }),
    }
}
