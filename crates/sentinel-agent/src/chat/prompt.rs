//! Builds the system prompt from the rules, the skills, the project's memory and its file listing.

use sentinel_project::{Project, memory, swd, swd::RelativePath, verify::mask_secrets};
use sentinel_util::text::escape_unprintable;

use super::{ChatError, skills::SkillSet};

/// The maximum length of the project memory in the system prompt.
pub const MAX_MEMORY_CHARS: usize = 6000;
const MAX_LISTED_FILES: usize = 300;
/// Bounds the directory walk, so that a chat in a very large directory starts quickly.
const MAX_WALKED_ENTRIES: usize = 50_000;

pub(crate) fn build_system_prompt(project: &Project, skills: &SkillSet) -> Result<String, ChatError> {
    let mut sections =
        vec![include_str!("../../../../config/chat/system.md").replace("FORMAT\n", swd::EDIT_FORMAT_PROMPT)];
    sections
        .extend(skills.as_slice().iter().map(|skill| format!("## Skill: {}\n\n{}\n", skill.name, skill.instructions)));
    let memory_context = mask_secrets(&memory::build_prompt_context(project, MAX_MEMORY_CHARS)?);
    if !memory_context.is_empty() {
        sections.push(format!("## The project's memory\n\n{memory_context}"));
    }
    sections.push(format!("## The project's files\n\n{}\n", format_file_listing(project, None)));
    Ok(sections.join("\n"))
}

/// Lists the files in `directory`, or in the whole project, except hidden and ignored ones. If there are more than
/// [`MAX_LISTED_FILES`], the shallowest are kept.
pub(crate) fn format_file_listing(project: &Project, directory: Option<&RelativePath>) -> String {
    let listing_root = project.root.join(directory.map_or("", RelativePath::as_str));
    // Start at the project root, so that the walk follows no link and applies every ignore file above `directory`.
    let walk = ignore::WalkBuilder::new(&project.root)
        .require_git(false)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |entry| entry.path().starts_with(&listing_root) || listing_root.starts_with(entry.path()))
        .build();
    let mut entries = walk.flatten();
    let files =
        entries.by_ref().take(MAX_WALKED_ENTRIES).filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file()));
    let files_by_depth = files.filter_map(|file| {
        Some((file.depth(), escape_unprintable(file.path().strip_prefix(&project.root).ok()?.to_str()?)))
    });

    let mut files_by_depth: Vec<_> = files_by_depth.filter(|(_, name)| name != memory::MEMORY_FILE_NAME).collect();
    files_by_depth.sort();
    let is_complete = files_by_depth.len() <= MAX_LISTED_FILES && entries.next().is_none();
    let mut names: Vec<_> = files_by_depth.into_iter().take(MAX_LISTED_FILES).map(|(_, name)| name).collect();
    names.sort();
    if !is_complete {
        names.push("(there are more; READ a directory to list it)".into());
    }
    if names.is_empty() { "(none)".into() } else { names.join("\n") }
}

/// Wraps `text` in a code fence that is longer than any run of backticks inside it.
pub(crate) fn wrap_in_code_fence(text: &str) -> String {
    let longest_run = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest_run.max(2) + 1);
    format!("{fence}\n{text}{}{fence}", if text.ends_with('\n') { "" } else { "\n" })
}
