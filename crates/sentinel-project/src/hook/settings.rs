//! Installs and uninstalls sentinel's hooks in Claude Code's settings.

use std::{env, path::Path};

use sentinel_util::shell::quote_shell_word_if_needed;
use serde_json::{Value, json};

use super::{
    HOOK_EVENTS, HookError, HookFileEdit, InvalidFileError, file_edit::edit_user_file, json_edit,
    json_edit::JsonPathSegment,
};
use crate::Project;

/// The matcher that sentinel 0.1.0 installed. Any other matcher was set by the user and is preserved.
const OUTDATED_MATCHER: &str = "Bash|Write|Edit|MultiEdit|NotebookEdit|Read|WebFetch";

/// Adds sentinel's hooks to the settings of `project`. `is_local` selects the uncommitted settings file.
pub fn install_hooks(project: &Project, is_local: bool) -> Result<HookFileEdit, HookError> {
    edit_user_file(&project.root, get_settings_path(is_local), |text| {
        add_hooks_to_settings(text, &build_hook_command()).map(Some)
    })
}

/// Removes sentinel's hooks from the settings of `project`. `is_local` selects the uncommitted settings file.
pub fn uninstall_hooks(project: &Project, is_local: bool) -> Result<HookFileEdit, HookError> {
    edit_user_file(&project.root, get_settings_path(is_local), |text| text.map_or(Ok(None), remove_hooks_from_settings))
}

fn get_settings_path(is_local: bool) -> &'static Path {
    Path::new(if is_local { ".claude/settings.local.json" } else { ".claude/settings.json" })
}

/// Returns the hook's command line. It uses the bare program name if that is on `PATH`, because settings are shared
/// between machines. Otherwise it uses the absolute path, because a hook that is not found allows everything.
fn build_hook_command() -> String {
    let is_on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|directory| directory.join("sentinel").is_file());
    let program = if is_on_path { None } else { env::current_exe().ok() };
    format!(
        "{} hook",
        program.map_or("sentinel".into(), |program| quote_shell_word_if_needed(&program.to_string_lossy()))
    )
}

/// Returns the settings `old_text` with a hook that runs `command` for each event. `None` is a missing file.
fn add_hooks_to_settings(old_text: Option<&str>, command: &str) -> Result<String, InvalidFileError> {
    let mut text = old_text.filter(|text| !text.trim().is_empty()).unwrap_or("{}").to_owned();
    for (event, matcher) in HOOK_EVENTS {
        let settings = parse_settings(&text)?;
        if let Some((group_index, _)) = find_sentinel_hook(&settings, event) {
            let group = &settings["hooks"][event][group_index];
            // The matcher of a shared group also applies to the user's hooks, so it is not updated.
            let is_outdated = group["matcher"] == OUTDATED_MATCHER && group["hooks"].get(1).is_none();
            if is_outdated && let Some(matcher) = matcher {
                let keys = [
                    JsonPathSegment::Name("hooks"),
                    JsonPathSegment::Name(event),
                    JsonPathSegment::Index(group_index),
                    JsonPathSegment::Name("matcher"),
                ];
                text =
                    json_edit::replace_value(&text, &keys, &matcher.into()).ok_or(InvalidFileError::MemberNotFound)?;
            }
        } else {
            let mut group = matcher.map_or(json!({}), |matcher| json!({ "matcher": matcher }));
            group["hooks"] = json!([{ "type": "command", "command": command }]);
            if matcher.is_some() {
                // A guard that crashes or hangs must not let the tool through.
                group["hooks"][0]["onFailure"] = "block".into();
            }
            text = json_edit::append_array_item(&text, &["hooks", event], group)
                .ok_or(InvalidFileError::MemberNotFound)?;
        }
    }

    Ok(match old_text {
        None => format!("{:#}\n", parse_settings(&text)?),
        // The leading newline tells `remove_hooks_from_settings` that a blank file existed.
        Some(blank) if blank.trim().is_empty() => format!("\n{:#}{blank}", parse_settings(&text)?),
        Some(_) => text,
    })
}

/// Returns `text` without sentinel's hooks, or `None` if installation had created the file.
fn remove_hooks_from_settings(text: &str) -> Result<Option<String>, InvalidFileError> {
    let mut text = text.to_owned();
    for (event, _) in HOOK_EVENTS.into_iter().rev() {
        while let Some((group, hook)) = find_sentinel_hook(&parse_settings(&text)?, event) {
            let keys = [
                JsonPathSegment::Name("hooks"),
                JsonPathSegment::Name(event),
                JsonPathSegment::Index(group),
                JsonPathSegment::Name("hooks"),
                JsonPathSegment::Index(hook),
            ];
            // A group with no other hook is removed together with its matcher.
            let is_only_hook = parse_settings(&text)?["hooks"][event][group]["hooks"].get(1).is_none();
            match json_edit::remove_member(&text, if is_only_hook { &keys[..3] } else { &keys }) {
                Some(rest) if rest.len() < text.len() => text = rest,
                Some(_) => return Err(InvalidFileError::HookNotRemovable),
                // The file was blank before installation, and its whitespace follows the closing brace.
                None if text.starts_with('\n') => return Ok(text.rsplit_once('}').map(|(_, blank)| blank.into())),
                None => return Ok(None),
            }
        }
    }
    Ok(Some(text))
}

/// Parses `text`, treating a blank file as an empty object, and validates the structure of `hooks`.
fn parse_settings(text: &str) -> Result<Value, InvalidFileError> {
    let text = if text.trim().is_empty() { "{}" } else { text };
    let settings: Value = serde_json::from_str(text).map_err(InvalidFileError::Syntax)?;
    if let Some(hooks) = settings.as_object().ok_or(InvalidFileError::NotAnObject)?.get("hooks") {
        let hooks = hooks.as_object().ok_or(InvalidFileError::HooksNotAnObject)?;
        for (event, _) in HOOK_EVENTS {
            if hooks.get(event).is_some_and(|groups| !groups.is_array()) {
                return Err(InvalidFileError::EventNotAnArray(event));
            }
        }
    }
    Ok(settings)
}

/// Finds sentinel's hook for `event`, and returns the index of its group and its index within that group.
fn find_sentinel_hook(settings: &Value, event: &str) -> Option<(usize, usize)> {
    let is_sentinel_hook = |hook: &Value| {
        let program =
            hook["command"].as_str().and_then(|command| command.trim().strip_suffix(" hook")).unwrap_or_default();
        let is_one_word = !program.contains(' ') || program.starts_with(['\'', '"']);
        is_one_word && program.trim_matches(['\'', '"']).rsplit('/').next() == Some("sentinel")
    };
    let mut groups = settings["hooks"][event].as_array()?.iter().enumerate();
    groups.find_map(|(group_index, group)| {
        Some((group_index, group["hooks"].as_array()?.iter().position(is_sentinel_hook)?))
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;

    /// Each `_` is replaced by arbitrary whitespace.
    const SETTINGS_TEMPLATES: [&str; 7] = [
        "_",
        "_{_}_",
        r#"{_"model"_:_"a\u00e9\"}"_,_"cost":_1.50_}_"#,
        r#"{_"hooks"_:_{_}_}"#,
        r#"{_"hooks":_{_"Stop"_:_[_]_}_,_"z":_[]}"#,
        r#"{"hooks":{_"PreToolUse":_[_{"hooks":[]}]_}}"#,
        r#"_{"hooks":{"Stop":[_{"hooks":[{"command":"echo sentinel hook"}]}_]}}"#,
    ];

    proptest! {
        #![proptest_config(sentinel_test_util::build_proptest_config(256))]

        #[test]
        fn uninstall_restores_original_bytes(
            template in select(&SETTINGS_TEMPLATES[..]),
            gaps in vec(select(&["", " ", "\n\t", "\r\n  "][..]), 12),
        ) {
            let old_text: String = template.split('_').zip(gaps).flat_map(|(part, gap)| [part, gap]).collect();
            let new_text = add_hooks_to_settings(Some(&old_text), "'/a b/sentinel' hook").unwrap();
            prop_assert!(find_sentinel_hook(&parse_settings(&new_text).unwrap(), "Stop").is_some());
            prop_assert_eq!(add_hooks_to_settings(Some(&new_text), "sentinel hook").unwrap(), new_text.clone());
            prop_assert_eq!(remove_hooks_from_settings(&new_text).unwrap(), Some(old_text));
        }
    }

    #[test]
    fn uninstall_preserves_other_hooks_in_same_group() {
        let text = r#"{"hooks": {"Stop": [{"hooks": [{"command": "sentinel hook"}, {"command": "say"}]}]}}"#;
        assert_eq!(
            remove_hooks_from_settings(text).unwrap().unwrap(),
            r#"{"hooks": {"Stop": [{"hooks": [{"command": "say"}]}]}}"#
        );
    }
}
