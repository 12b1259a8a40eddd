//! Classifies paths as tests, test runner configuration or code, according to `config/tests.toml`.
//!
//! `sentinel status` classifies every path, so this module compares words instead of compiling patterns.

use std::{collections::BTreeMap, path::Path, sync::LazyLock};

use sentinel_config::read_text;
use sentinel_util::hash::sha256_hex;
use serde::Deserialize;
use serde_json::Value;

use crate::workspace::FileManifest;

const WORD_SEPARATORS: [char; 3] = ['-', '_', '.'];

/// The word lists in `config/tests.toml`.
#[derive(Deserialize)]
struct TestFilePatterns {
    #[serde(rename = "folders")]
    directories: Vec<String>,
    #[serde(rename = "openings")]
    name_prefixes: Vec<String>,
    #[serde(rename = "closings")]
    name_suffixes: Vec<String>,
    extensions: Vec<String>,
    /// The CamelCase suffixes that mark a test, as in `ParserTest.java`.
    #[serde(rename = "capitalised")]
    capitalized_suffixes: Vec<String>,
    /// The file extensions to which `capitalized_suffixes` applies.
    #[serde(rename = "capitalised_in")]
    capitalized_extensions: Vec<String>,
    #[serde(rename = "settings")]
    config_file_names: Vec<String>,
    /// The names of test runners, such as `jest` in `jest.config.js`.
    runners: Vec<String>,
    /// The words that follow a runner's name in its configuration file, such as `config` in `jest.config.js`.
    #[serde(rename = "roles")]
    config_roles: Vec<String>,
    #[serde(rename = "prose")]
    documentation_directories: Vec<String>,
    #[serde(rename = "code")]
    code_extensions: Vec<String>,
    /// The sections that configure the test runner, by the name of a file that also has other settings.
    #[serde(rename = "sections")]
    runner_sections: BTreeMap<String, Vec<String>>,
}

static TEST_FILE_PATTERNS: LazyLock<TestFilePatterns> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../config/tests.toml")).expect("config/tests.toml is valid")
});

/// Returns whether `path` is a test or a test fixture, judging by its name and directories.
pub fn is_test_file(path: &str) -> bool {
    let patterns = &*TEST_FILE_PATTERNS;
    let (directory, name) = split_path(path);
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    let has_test_suffix = |part: &str| {
        part.rsplit_once(WORD_SEPARATORS).is_some_and(|(_, word)| contains_ignore_case(&patterns.name_suffixes, word))
    };
    let has_capitalized_test_name = || {
        stem.strip_prefix("Test").is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_uppercase()))
            || patterns.capitalized_suffixes.iter().any(|word| stem.ends_with(word))
    };
    let is_documentation = || {
        name.get(..6).is_some_and(|prefix| prefix.eq_ignore_ascii_case("readme"))
            || extension.eq_ignore_ascii_case("md")
                && contains_ignore_case(&patterns.documentation_directories, path.split('/').next().unwrap_or_default())
    };
    let has_test_name = directory.split('/').any(|part| contains_ignore_case(&patterns.directories, part))
        || name
            .split_once(WORD_SEPARATORS)
            .is_some_and(|(word, _)| contains_ignore_case(&patterns.name_prefixes, word))
        || name.match_indices('.').any(|(dot, _)| has_test_suffix(&name[..dot]))
        || contains_ignore_case(&patterns.extensions, extension)
        || contains_ignore_case(&patterns.capitalized_extensions, extension) && has_capitalized_test_name();
    has_test_name && !is_documentation()
}

/// Returns whether `path` determines which tests run, either entirely or in one section.
pub fn is_runner_config(path: &str) -> bool {
    let patterns = &*TEST_FILE_PATTERNS;
    let name = split_path(path).1;
    let is_runner_config_name = |(runner, rest): (&str, &str)| {
        contains_ignore_case(&patterns.runners, runner)
            && rest.split_once('.').is_some_and(|(role, _)| contains_ignore_case(&patterns.config_roles, role))
    };
    contains_ignore_case(&patterns.config_file_names, name)
        || name.starts_with(".mocharc")
        || name.split_once('.').is_some_and(is_runner_config_name)
        || name == "__init__.py" && is_test_file(path)
        || is_shared_config(path)
}

/// Returns whether `path` mixes runner configuration with other settings, as `package.json` does. In a test directory
/// such a file is a fixture, and all of its content counts.
pub(crate) fn is_shared_config(path: &str) -> bool {
    let name = split_path(path).1;
    TEST_FILE_PATTERNS.runner_sections.keys().any(|shared| shared == name) && !is_test_file(path)
}

pub(super) fn is_ignore_file(path: &str) -> bool {
    path.ends_with(".gitignore") && split_path(path).1 == ".gitignore"
}

pub(super) fn is_code_file(path: &str) -> bool {
    path.rsplit_once('.')
        .is_some_and(|(_, extension)| contains_ignore_case(&TEST_FILE_PATTERNS.code_extensions, extension))
}

/// Replaces the hash of each shared configuration file that passes `is_selected` with the hash of its runner sections,
/// and removes the file if it has none. A file that cannot be read or parsed keeps its full hash.
pub fn hash_runner_sections(root: &Path, files: &mut FileManifest, is_selected: impl Fn(&str) -> bool) {
    files.0.retain(|path, hash| {
        if !(is_shared_config(path) && is_selected(path) && root.join(path).is_file()) {
            return true;
        }
        let Ok(text) = read_text(&root.join(path)) else { return true };
        let Some(runner_config) = extract_runner_config(split_path(path).1, &text) else { return true };
        *hash = sha256_hex(&runner_config);
        !runner_config.is_empty()
    });
}

/// Returns the runner sections of the shared file `name` with the content `text`, or `None` if it cannot be parsed.
fn extract_runner_config(name: &str, text: &str) -> Option<String> {
    let sections = TEST_FILE_PATTERNS.runner_sections.get(name)?;
    let document: Value = match name.rsplit('.').next()? {
        "json" => serde_json::from_str(text).ok()?,
        "toml" => toml::from_str(text).ok()?,
        _ => return Some(extract_ini_sections(sections, text)),
    };
    Some(sections.iter().filter_map(|pointer| Some(format!("{pointer}={}\n", document.pointer(pointer)?))).collect())
}

fn extract_ini_sections(headings: &[String], text: &str) -> String {
    let mut is_inside = false;
    let lines = text.lines().filter(|line| {
        if line.starts_with('[') {
            is_inside = headings.iter().any(|heading| line.starts_with(heading));
        }
        is_inside && !line.trim().is_empty()
    });
    lines.collect::<Vec<_>>().join("\n")
}

/// Splits `path` into its directory and its file name.
fn split_path(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

fn contains_ignore_case(list: &[String], word: &str) -> bool {
    list.iter().any(|entry| entry.eq_ignore_ascii_case(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distinguishes_tests_and_runner_config_from_other_files() {
        let tests = "tests/a.rs src/x/tests.rs test_a.py pkg/a_test.go a.test.ts web/a.spec.js src/__tests__/a.js \
                     Test/A.cs src/ATest.java TestA.kt test.sh spec/a_spec.rb tests/data/a.md a.test.js.map \
                     tests/fixtures/package.json";
        let runner_configs = "conftest.py a/jest.config.js .npmrc .mocharc.yml tests/unit/__init__.py web/package.json";
        let other_files = "src/lib.rs src/contest.py latest.json src/attest/mod.rs Latest.java specs/001/tasks.md \
                      testimony.md tests/README.md app/__init__.py Testament.java jest.js é.é";
        for path in tests.split_whitespace() {
            assert!(is_test_file(path) && !is_runner_config(path), "{path}");
        }
        for path in runner_configs.split_whitespace() {
            assert!(is_runner_config(path), "{path}");
        }
        for path in other_files.split_whitespace() {
            assert!(!is_test_file(path) && !is_runner_config(path), "{path}");
        }
    }

    #[test]
    fn extracts_only_runner_sections_of_shared_config() {
        for (name, text, expected) in [
            ("package.json", r#"{"version":"2","scripts":{"build":"a"}}"#, Some("")),
            ("package.json", r#"{"scripts": {"test": "a"}, "jest": {}}"#, Some("/scripts/test=\"a\"\n/jest={}\n")),
            ("package.json", "{", None),
            ("pyproject.toml", "[tool.ruff]\na = 1", Some("")),
            ("pyproject.toml", "tool.pytest.addopts = '-x' # a", Some("/tool/pytest={\"addopts\":\"-x\"}\n")),
            ("setup.cfg", "[a]\nb=1\r\n[tool:pytest] # c\r\nd=1\r\n\r\n[e]\nf=1", Some("[tool:pytest] # c\nd=1")),
        ] {
            assert_eq!(extract_runner_config(name, text).as_deref(), expected, "{text}");
        }
    }
}
