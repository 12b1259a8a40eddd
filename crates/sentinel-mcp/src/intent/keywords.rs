//! The keyword lists of `config/mcp.toml`, which documents each of them, and the splitting of identifiers into words.

use std::sync::LazyLock;

use serde::Deserialize;

pub(crate) static KEYWORDS: LazyLock<IntentKeywords> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../config/mcp.toml")).expect("the embedded keyword file is valid")
});

#[derive(Deserialize)]
pub(crate) struct IntentKeywords {
    pub(crate) names: ToolNameKeywords,
    pub(crate) keys: ArgumentKeywords,
}

/// Words that indicate a tool's purpose when they occur in its name.
#[derive(Deserialize)]
pub(crate) struct ToolNameKeywords {
    pub shell: Vec<String>,
    pub run: Vec<String>,
    pub file: Vec<String>,
    pub read: Vec<String>,
    pub write: Vec<String>,
    pub network: Vec<String>,
    /// Words for a tool that deletes or moves a path.
    pub removes: Vec<String>,
    /// Words for a tool that copies or moves a path.
    pub transfers: Vec<String>,
    /// The names of shell languages, which are matched against the value of a language argument.
    pub languages: Vec<String>,
}

/// Words that indicate an argument's meaning when they occur in its key.
#[derive(Deserialize)]
pub(crate) struct ArgumentKeywords {
    pub command: Vec<String>,
    pub commands: Vec<String>,
    pub script: Vec<String>,
    pub arguments: Vec<String>,
    /// Keys that name a working directory.
    #[serde(rename = "folder")]
    pub directory: Vec<String>,
    pub path: Vec<String>,
    /// Keys that name a source or a target, which is a path only for a file or transfer tool.
    #[serde(rename = "end")]
    pub source_or_target: Vec<String>,
    pub content: Vec<String>,
    pub url: Vec<String>,
    pub host: Vec<String>,
    pub program: Vec<String>,
    pub code: Vec<String>,
    pub stdin: Vec<String>,
    pub language: Vec<String>,
    /// Keys whose value is an object with paths as its keys.
    #[serde(rename = "by_path")]
    pub keyed_by_path: Vec<String>,
    pub destination: Vec<String>,
}

pub(crate) fn is_listed(word: &str, list: &[String]) -> bool {
    list.iter().any(|listed| listed == word)
}

/// Returns the last word of `key`. Compounds such as `file_name` and `command_line` reduce to their first word.
pub(crate) fn get_last_word(key: &str) -> String {
    let mut words = split_identifier(key);
    let last_word = words.pop().unwrap_or_default();
    let previous_word = words.pop().unwrap_or_default();
    match (previous_word.as_str(), last_word.as_str()) {
        ("file" | "host", "name") | ("command" | "cmd", "line") => previous_word,
        _ => last_word,
    }
}

/// Splits `name` into lower-case words at punctuation and at camel-case boundaries.
pub(crate) fn split_identifier(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut previous = ' ';
    for c in name.chars() {
        if c.is_uppercase() && previous.is_lowercase() {
            spaced.push(' ');
        }
        spaced.extend(if c.is_alphanumeric() { c } else { ' ' }.to_lowercase());
        previous = c;
    }
    spaced.split_whitespace().map(String::from).collect()
}
