//! The built-in guard rules, loaded from `config/guards.toml`. That file documents each key.

use std::{cell::LazyCell, collections::BTreeMap, net::IpAddr, sync::LazyLock};

use sentinel_core::{
    policy::guards::{ArgvPattern, PathPatternSet},
    refusal::PolicyDecision,
};
use serde::Deserialize;

use crate::{
    check::program_spec::{ProgramSpec, WordList, find_wrapper_spec},
    shell::quote_for_message,
    violation::{Violation, ViolationCode},
};

pub(crate) static GUARD_RULES: LazyLock<GuardRules> =
    LazyLock::new(|| toml::from_str(include_str!("../../../config/guards.toml")).expect("config/guards.toml is valid"));

/// The contents of `config/guards.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GuardRules {
    /// Commands whose output is decoded data, which must not be executed.
    pub(crate) decoders: Vec<ArgvPattern>,
    /// Environment variables whose value another program runs as a command.
    pub(crate) command_variables: WordList,
    /// Substrings that mark the name of a variable as that of a secret.
    pub(crate) secret_variables: WordList,
    /// Environment variables that load code into other programs.
    pub(crate) loader_variables: WordList,
    /// Programs that are analyzed as a nested command when they appear in the arguments of an unknown program.
    #[serde(rename = "launched")]
    pub(crate) launched_programs: WordList,
    /// Functions of other languages that run their argument as a command.
    pub(crate) shell_functions: WordList,
    /// Functions of other languages that modify the file that their argument names.
    pub(crate) write_functions: WordList,
    pub(crate) paths: GuardPathSets,
    /// The fixed IP address of each well-known host name.
    addresses: BTreeMap<String, IpAddr>,
    programs: Vec<ProgramSpec>,
    #[serde(rename = "commands")]
    command_rules: Vec<CommandRule>,
    #[serde(rename = "texts")]
    text_rules: Vec<TextRule>,
}

/// The built-in classes of paths.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GuardPathSets {
    /// Paths that may be read and written without being in `allow_read` or `allow_write`.
    #[serde(rename = "harmless")]
    pub(crate) unrestricted: PathPatternSet,
    /// Operating system files, to which writes are blocked.
    pub(crate) system: PathPatternSet,
    /// The evidence log, which only sentinel may write.
    pub(crate) log: PathPatternSet,
    /// Sentinel's other files in the project, which require approval to write.
    pub(crate) records: PathPatternSet,
    /// The files that configure the agent's hooks, which require approval to write.
    pub(crate) hook_settings: PathPatternSet,
}

/// A rule that matches a program's argument vector.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CommandRule {
    decision: PolicyDecision,
    code: ViolationCode,
    /// The effect of the command, as a verb phrase that follows "This use of PROGRAM" in the message.
    #[serde(rename = "does")]
    description: String,
    patterns: Vec<ArgvPattern>,
}

/// A rule that matches the code or query passed to one of `programs`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TextRule {
    decision: PolicyDecision,
    code: ViolationCode,
    /// The effect of the command, as a verb phrase that follows "This use of PROGRAM" in the message.
    #[serde(rename = "does")]
    description: String,
    programs: WordList,
    /// All of these must occur. A term may list alternatives separated by `|`.
    #[serde(rename = "all")]
    required_terms: Vec<String>,
    /// A statement that contains this term does not match.
    #[serde(rename = "unless")]
    exempting_term: Option<String>,
}

impl TextRule {
    fn matches(&self, text: &str) -> bool {
        let has_all_terms = |text: &str| {
            self.required_terms.iter().all(|term| term.split('|').any(|alternative| text.contains(alternative)))
        };
        match &self.exempting_term {
            Some(exempting_term) => {
                text.split(';').any(|statement| has_all_terms(statement) && !statement.contains(exempting_term))
            }
            None => has_all_terms(text),
        }
    }
}

impl GuardRules {
    /// Returns the specification of the program `name`. A subcommand is written `program:subcommand`.
    pub(crate) fn find_program(&self, name: &str) -> Option<&ProgramSpec> {
        self.programs.iter().find(|program| program.names.contains(name)).or_else(|| find_wrapper_spec(name))
    }

    /// Returns the fixed address of a well-known host `name`, such as a cloud metadata service.
    pub(crate) fn get_known_address(&self, name: &str) -> Option<IpAddr> {
        self.addresses.get(name).copied()
    }

    /// Returns a violation for each built-in rule that matches the argument vector `call`.
    pub(crate) fn find_command_violations<'a>(&'a self, call: &'a [String]) -> impl Iterator<Item = Violation> + 'a {
        let is_help_request = matches!(call, [.., previous, last] if last == "--help" && !previous.starts_with('-'));
        let rules = if is_help_request { &[] } else { self.command_rules.as_slice() };
        rules.iter().filter(|rule| rule.patterns.iter().any(|pattern| pattern.matches(call))).map(|rule| {
            let message = format!("This use of {} {}.", quote_for_message(&call[0]), rule.description);
            rule.code.to_violation(rule.decision, message)
        })
    }

    /// Returns the violations in the code or query passed to `program`. `build_text` produces that text, and is called
    /// only if some rule applies to `program`.
    pub(crate) fn find_text_violations(&self, program: &str, build_text: impl Fn() -> String) -> Vec<Violation> {
        let text = LazyCell::new(|| build_text().to_lowercase().split_whitespace().collect::<Vec<_>>().join(" "));
        self.text_rules
            .iter()
            .filter(|rule| rule.programs.contains(program) && rule.matches(&text))
            .map(|rule| {
                let message = format!("This use of \"{program}\" {}.", rule.description);
                rule.code.to_violation(rule.decision, message)
            })
            .collect()
    }
}
