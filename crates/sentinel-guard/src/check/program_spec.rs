//! Describes how programs use their arguments, as listed in `config/guards.toml` and `config/wrappers.toml`.

use std::sync::LazyLock;

use serde::Deserialize;

/// Returns the entry of `config/wrappers.toml` for `name`, a program that runs its arguments as a command and
/// propagates its exit status. Wrappers without that guarantee, such as `at` and `!`, are listed in
/// `config/guards.toml`.
pub(crate) fn find_wrapper_spec(name: &str) -> Option<&'static ProgramSpec> {
    #[derive(Deserialize)]
    struct WrapperTable {
        programs: Vec<ProgramSpec>,
    }
    static WRAPPERS: LazyLock<WrapperTable> = LazyLock::new(|| {
        toml::from_str(include_str!("../../../../config/wrappers.toml")).expect("config/wrappers.toml is valid")
    });
    WRAPPERS.programs.iter().find(|program| program.names.contains(name))
}

/// A whitespace-separated list of words.
#[derive(Default, Deserialize)]
pub(crate) struct WordList(String);

impl WordList {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.split_ascii_whitespace()
    }

    pub(crate) fn contains(&self, word: &str) -> bool {
        self.iter().any(|listed| listed == word)
    }
}

/// How a program uses its operands and options.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct ProgramSpec {
    /// The programs that this entry describes. A subcommand is written `git:rm`.
    pub(crate) names: WordList,
    pub(crate) role: ProgramRole,
    /// The number of leading operands to which `role` does not apply, such as the pattern of `grep`.
    #[serde(rename = "skip")]
    pub(crate) skipped_operand_count: usize,
    /// Whether quoted arguments are plain text.
    #[serde(rename = "prose")]
    pub(crate) has_text_arguments: bool,
    /// Whether the program prints what it reads.
    #[serde(rename = "passes")]
    pub(crate) is_passthrough: bool,
    /// Options whose value is irrelevant to the guards.
    #[serde(rename = "valued")]
    pub(crate) value_options: WordList,
    /// Options that replace the skipped operands, such as `grep -e`.
    #[serde(rename = "instead")]
    pub(crate) operand_replacing_options: WordList,
    /// Options whose value is a file to read.
    #[serde(rename = "reads")]
    pub(crate) read_options: WordList,
    /// Options whose value is sent over the network and may name a file as `@file`.
    #[serde(rename = "uploads")]
    pub(crate) upload_options: WordList,
    /// Options whose value is a file to write.
    #[serde(rename = "writes")]
    pub(crate) write_options: WordList,
    /// Options whose value is a host.
    #[serde(rename = "hosts")]
    pub(crate) host_options: WordList,
    /// Options whose value is code.
    #[serde(rename = "script")]
    pub(crate) script_options: WordList,
    /// Options whose value is the working directory.
    #[serde(rename = "folder")]
    pub(crate) chdir_options: WordList,
    /// Options whose value is the directory that receives files.
    #[serde(rename = "into")]
    pub(crate) target_directory_options: WordList,
    /// Flags that make the operation recursive.
    #[serde(rename = "recursive")]
    pub(crate) recursive_options: WordList,
    /// Flags that make the program overwrite or save its operands.
    #[serde(rename = "in_place")]
    pub(crate) in_place_options: WordList,
    /// Flags that make the program delete files at the destination.
    #[serde(rename = "deleting")]
    pub(crate) delete_options: WordList,
    /// Flags with which the program has no effect.
    #[serde(rename = "inert")]
    pub(crate) noop_options: WordList,
}

/// What a program does with its operands.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ProgramRole {
    /// The use of the operands is unknown.
    #[default]
    Other,
    /// The operands are neither opened nor executed.
    Text,
    Read,
    Write,
    Delete,
    #[serde(rename = "wipe")]
    DeleteTree,
    Copy,
    Move,
    Link,
    Zip,
    Unzip,
    Tar,
    /// Every operand is a URL.
    Fetch,
    /// The first operand is a host.
    Connect,
    Find,
    Xargs,
    /// The operands are a command to run.
    Wrapper,
    /// The operands are shell code that runs in the current shell.
    Eval,
    /// The operands are shell code that runs in a subshell.
    Script,
    /// The operands are a host and the shell code to run on it.
    Remote,
    /// The program is a shell, which runs a script from an option, a file or standard input.
    Shell,
    /// The program runs code in another language, such as Python.
    Interpreter,
}

impl ProgramRole {
    /// Returns whether the operands start another command, so that any later options belong to that command.
    pub(crate) fn runs_another_program(self) -> bool {
        matches!(self, Self::Wrapper | Self::Xargs | Self::Eval | Self::Remote | Self::Shell | Self::Interpreter)
    }
}
