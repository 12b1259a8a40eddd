//! Infers from a tool's name and arguments which commands it would run, and which files and hosts it would access.
//!
//! It is unknown which arguments a server honors, so every interpretation is produced: for example, a command both with
//! and without each working directory argument.

mod keywords;
#[cfg(test)]
mod tests;

use std::{iter, path::PathBuf};

use sentinel_guard::{FileAccessMode, GuardIntent, TreeOperation};
use sentinel_util::{localhost::is_exact_localhost, shell::quote_shell_word};
use serde_json::{Map, Value};
use url::Url;

use self::keywords::{KEYWORDS, get_last_word, is_listed, split_identifier};

/// A call is refused if it has more intents than this, or if their text exceeds [`MAX_INTENT_BYTES`].
pub(crate) const MAX_INTENTS: usize = 1_000;
const MAX_INTENT_BYTES: usize = 64 << 20;

/// The possible intents of one request.
#[derive(Default)]
pub(crate) struct InferredIntents {
    /// Each intent, with the working directory that the call specifies for it, if any.
    pub(crate) intents: Vec<(GuardIntent, Option<PathBuf>)>,
    /// Whether the tool's name agrees with one of the intents. An argument is not enough, since any call can add one.
    pub(crate) is_recognized: bool,
    total_bytes: usize,
}

/// Infers the intents of calling `tool` with `arguments`.
pub(crate) fn infer_from_tool_call(tool: &str, arguments: &Value) -> InferredIntents {
    let words = split_identifier(tool);
    let keywords = &KEYWORDS.names;
    let has_word_in = |list: &[String]| words.iter().any(|word| list.contains(word));
    let is_single_word_in = |list: &[String]| words.len() == 1 && has_word_in(list);
    let runs_scripts = !words.is_empty() && words.iter().all(|word| word == "script" || keywords.run.contains(word));
    let tool = ToolClassification {
        is_shell: has_word_in(&keywords.shell) || runs_scripts,
        is_file: has_word_in(&keywords.file) || is_single_word_in(&keywords.read) || is_single_word_in(&keywords.write),
        is_network: has_word_in(&keywords.network),
        is_executor: has_word_in(&keywords.run),
        is_writer: has_word_in(&keywords.write) || (has_word_in(&keywords.file) && !has_word_in(&keywords.read)),
        is_remover: has_word_in(&keywords.removes),
        is_transfer: has_word_in(&keywords.transfers),
    };

    let mut inferred = InferredIntents::default();
    tool.visit_value(&ArgumentKey::parse(""), arguments, &SiblingArguments::default(), &mut inferred);
    inferred
}

/// Infers the intent of reading the resource `uri`. A server may treat text that is not a URI as a path.
pub(crate) fn infer_from_resource(uri: Option<&str>) -> InferredIntents {
    let intent = uri.and_then(|uri| match Url::parse(uri) {
        Ok(_) => infer_from_uri(uri, FileAccessMode::Read),
        Err(_) => Some(GuardIntent::File { path: uri.into(), operation: FileAccessMode::Read }),
    });
    InferredIntents {
        intents: intent.map(|intent| (intent, None)).into_iter().collect(),
        is_recognized: true,
        total_bytes: 0,
    }
}

/// Returns the intent of accessing `uri`, or `None` if it is not a file or network URI.
fn infer_from_uri(uri: &str, operation: FileAccessMode) -> Option<GuardIntent> {
    let url = Url::parse(uri).ok()?;
    match url.scheme() {
        "file" => {
            let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy();
            // Servers treat `file://.env` as a relative path, although the standard makes `.env` the host.
            let path = format!("{}{path}", url.host_str().unwrap_or_default());
            let path = match path.trim_end_matches('/') {
                "" => "/",
                path => path,
            };
            Some(GuardIntent::File { path: path.into(), operation })
        }
        "http" | "https" | "ws" | "wss" | "ftp" => Some(GuardIntent::Url(uri.into())),
        _ => None,
    }
}

impl InferredIntents {
    /// Returns whether a limit was exceeded, in which case `intents` is incomplete.
    pub(crate) fn is_too_large(&self) -> bool {
        self.intents.len() > MAX_INTENTS || self.total_bytes > MAX_INTENT_BYTES
    }

    /// Adds `intent` once for the server's working directory and once for each of `directories`. `text` is the argument
    /// from which it was inferred.
    fn add(&mut self, intent: &GuardIntent, text: &str, directories: &[&str]) {
        let other_directories = directories.iter().filter(|directory| **directory != text);
        for directory in iter::once(None).chain(other_directories.map(Some)) {
            if self.is_too_large() {
                return;
            }
            self.total_bytes += text.len() + directory.map_or(0, |directory| directory.len());
            self.intents.push((intent.clone(), directory.map(PathBuf::from)));
        }
    }
}

/// What a tool's name suggests that it does.
struct ToolClassification {
    is_shell: bool,
    is_file: bool,
    is_network: bool,
    is_executor: bool,
    is_writer: bool,
    is_remover: bool,
    is_transfer: bool,
}

/// The meaningful parts of an argument's key.
struct ArgumentKey {
    last_word: String,
    is_destination: bool,
}

impl ArgumentKey {
    fn parse(key: &str) -> Self {
        Self {
            last_word: get_last_word(key),
            is_destination: split_identifier(key).iter().any(|word| is_listed(word, &KEYWORDS.keys.destination)),
        }
    }
}

/// The members of a JSON object that affect how its other members are interpreted.
#[derive(Default)]
struct SiblingArguments<'a> {
    arguments: Vec<String>,
    /// The working directories in this object and in the objects that enclose it.
    directories: Vec<&'a str>,
    stdin_values: Vec<&'a str>,
    has_command: bool,
    has_content: bool,
    has_shell_language: bool,
}

impl<'a> SiblingArguments<'a> {
    fn from_members(members: &'a Map<String, Value>, outer: &Self) -> Self {
        let keys = &KEYWORDS.keys;
        let members: Vec<_> = members.iter().map(|(key, value)| (get_last_word(key), value)).collect();
        let get_values =
            |list: &'static [String]| members.iter().filter(|(key, _)| is_listed(key, list)).map(|(_, value)| *value);
        let get_strings = |list| get_values(list).filter_map(Value::as_str);
        Self {
            arguments: get_values(&keys.arguments).map(to_command_line).filter(|line| !line.is_empty()).collect(),
            directories: get_strings(&keys.directory)
                .chain(outer.directories.iter().copied())
                .take(MAX_INTENTS + 1)
                .collect(),
            stdin_values: get_strings(&keys.stdin).collect(),
            has_command: get_strings(&keys.command).any(|command| !command.trim().is_empty()),
            has_content: get_values(&keys.content).next().is_some(),
            has_shell_language: get_strings(&keys.language)
                .any(|name| is_listed(&name.to_lowercase(), &KEYWORDS.names.languages)),
        }
    }
}

impl ToolClassification {
    /// Adds the intents of `value`, which is stored under `key`. The JSON parser's depth limit bounds the recursion.
    fn visit_value<'a>(
        &self,
        key: &ArgumentKey,
        value: &'a Value,
        siblings: &SiblingArguments<'a>,
        inferred: &mut InferredIntents,
    ) {
        let keys = &KEYWORDS.keys;
        match value {
            _ if inferred.is_too_large() => {}
            Value::Object(members) => {
                let siblings = SiblingArguments::from_members(members, siblings);
                for (key, value) in members {
                    let key = ArgumentKey::parse(key);
                    if is_listed(&key.last_word, &keys.keyed_by_path)
                        && let Some(entries) = value.as_object()
                    {
                        for path in entries.keys() {
                            self.add_path_intents(&key, path, self.infer_access_mode(&siblings), &siblings, inferred);
                        }
                    }
                    self.visit_value(&key, value, &siblings, inferred);
                }
            }
            Value::Array(items)
                if is_listed(&key.last_word, &keys.command) && items.iter().all(|item| !item.is_object()) =>
            {
                self.visit_string(key, &to_command_line(value), siblings, inferred);
            }
            Value::Array(items) => {
                for item in items {
                    self.visit_value(key, item, siblings, inferred);
                }
            }
            Value::String(text) if !text.trim().is_empty() => self.visit_string(key, text, siblings, inferred),
            _ => {}
        }
    }

    /// Adds the intents of `text` as a command, a URL, a path or a host, depending on `key`.
    fn visit_string(&self, key: &ArgumentKey, text: &str, siblings: &SiblingArguments, inferred: &mut InferredIntents) {
        let keys = &KEYWORDS.keys;
        let operation = self.infer_access_mode(siblings);
        let key_is_in = |list: &[String]| is_listed(&key.last_word, list);
        let is_path =
            key_is_in(&keys.path) || ((self.is_file || self.is_transfer) && key_is_in(&keys.source_or_target));
        let is_link = is_path || key_is_in(&keys.url) || (text.contains("://") && !text.contains(char::is_whitespace));
        let is_program =
            key_is_in(&keys.program) && (self.is_shell || self.is_executor || !siblings.arguments.is_empty());
        let is_script = key_is_in(&keys.code) && (self.is_shell || siblings.has_shell_language)
            || self.is_shell && (key_is_in(&keys.script) || key_is_in(&keys.stdin) && !siblings.has_command);
        if key_is_in(&keys.command) || is_program {
            inferred.is_recognized |= self.is_shell;
            add_command_intents(text, siblings, inferred);
        } else if key_is_in(&keys.commands) || is_script {
            inferred.is_recognized |= self.is_shell;
            inferred.add(&GuardIntent::Command(text.into()), text, &siblings.directories);
        } else if is_link
            && !key_is_in(&keys.content)
            && let Some(intent) = infer_from_uri(text, operation)
        {
            if let GuardIntent::File { path, .. } = &intent {
                self.add_path_intents(key, &path.to_string_lossy(), operation, siblings, inferred);
            } else {
                inferred.is_recognized |= self.is_network;
                inferred.add(&intent, text, &[]);
            }
            // A server that expects a path would treat `http://a/../../.env` as one.
            if is_path {
                inferred.add(&GuardIntent::File { path: text.into(), operation }, text, &siblings.directories);
            }
        } else if is_path {
            self.add_path_intents(key, text, operation, siblings, inferred);
        } else if key_is_in(&keys.host) || key_is_in(&keys.url) {
            // A relative link, or a plain word such as the subject "domain" of a question, is not a host.
            let is_host =
                |url: Url| url.host_str().is_some_and(|host| host.contains(['.', ':']) || is_exact_localhost(host));
            if !text.starts_with(['/', '.']) && Url::parse(&format!("http://{text}")).is_ok_and(is_host) {
                inferred.is_recognized |= self.is_network;
                inferred.add(&GuardIntent::Url(text.into()), text, &[]);
            }
        }
    }

    fn infer_access_mode(&self, siblings: &SiblingArguments) -> FileAccessMode {
        if self.is_writer || siblings.has_content { FileAccessMode::Write } else { FileAccessMode::Read }
    }

    /// Adds an access to `path` and, for a tool that copies, moves or removes, an operation on the tree below it.
    fn add_path_intents(
        &self,
        key: &ArgumentKey,
        path: &str,
        operation: FileAccessMode,
        siblings: &SiblingArguments,
        inferred: &mut InferredIntents,
    ) {
        inferred.is_recognized |= self.is_file;
        inferred.add(&GuardIntent::File { path: path.into(), operation }, path, &siblings.directories);
        let tree_operation = match (self.is_transfer, self.is_remover) {
            (true, _) if key.is_destination => TreeOperation::Replace,
            (_, true) => TreeOperation::Remove,
            (true, false) => TreeOperation::Copy,
            (false, false) => return,
        };
        inferred.add(&GuardIntent::Tree { path: path.into(), operation: tree_operation }, path, &siblings.directories);
    }
}

/// Adds `command` alone and with each argument list, and each of those with each standard input.
fn add_command_intents(command: &str, siblings: &SiblingArguments, inferred: &mut InferredIntents) {
    for arguments in [""].into_iter().chain(siblings.arguments.iter().map(String::as_str)) {
        for input in [None].into_iter().chain(siblings.stdin_values.iter().map(Some)) {
            if inferred.is_too_large() {
                return;
            }
            let mut line = format!("{command} {arguments}").trim().to_owned();
            if let Some(input) = input {
                line = format!("printf %s {} | {{ {line}\n}}", quote_shell_word(input));
            }
            inferred.add(&GuardIntent::Command(line.clone()), &line, &siblings.directories);
        }
    }
}

/// Converts `value` to shell text. The items of an array are quoted as single words, and a string is used as it is.
fn to_command_line(value: &Value) -> String {
    let quote_item = |item: &Value| quote_shell_word(&item.as_str().map_or_else(|| item.to_string(), String::from));
    match value {
        Value::Array(items) => items.iter().map(quote_item).collect::<Vec<_>>().join(" "),
        scalar => scalar.as_str().unwrap_or_default().into(),
    }
}
