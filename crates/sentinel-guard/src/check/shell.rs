//! Parses shell scripts and extracts the words of their commands.

use tree_sitter::{Node, Parser, Tree};

use super::program_spec::find_wrapper_spec;

/// The maximum length of a script that is parsed.
const MAX_SCRIPT_BYTES: usize = 128 * 1024;
const SYSTEM_BIN_DIRECTORIES: [&str; 6] =
    ["/bin", "/usr/bin", "/usr/local/bin", "/sbin", "/usr/sbin", "/opt/homebrew/bin"];

const SHELL_PROGRAMS: [&str; 6] = ["bash", "sh", "dash", "zsh", "ksh", "ash"];

/// A shell script with its syntax tree.
pub struct ShellScript<'a> {
    text: &'a str,
    tree: Tree,
}

/// One word of a command, after quote removal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ShellWord {
    /// The text without quotes. Expansions are left as written.
    pub text: String,
    /// Whether the word has no expansion, so that the program receives exactly `text`.
    pub is_literal: bool,
}

/// A program and its arguments, with wrappers such as `env` and `timeout` removed.
#[derive(Clone, Copy)]
pub(crate) struct SimpleCommand<'a> {
    /// The program, without its directory if that is one of [`SYSTEM_BIN_DIRECTORIES`].
    pub(crate) program: &'a str,
    pub(crate) arguments: &'a [ShellWord],
}

impl<'a> ShellScript<'a> {
    /// Parses `text`. Returns `None` if it is too long or has a syntax error.
    pub fn parse(text: &'a str) -> Option<Self> {
        if text.len() > MAX_SCRIPT_BYTES {
            return None;
        }
        let mut parser = Parser::new();
        parser.set_language(&tree_sitter_bash::LANGUAGE.into()).expect("the grammar is built for this parser");
        let tree = parser.parse(text, None)?;
        (!tree.root_node().has_error()).then_some(Self { text, tree })
    }

    pub(crate) fn root_node(&self) -> Node<'_> {
        self.tree.root_node()
    }

    /// Returns the source text of `node`.
    pub fn text(&self, node: Node) -> &'a str {
        self.text.get(node.byte_range()).unwrap_or_default()
    }

    /// Returns the name and arguments of a `command` node.
    pub(crate) fn parse_command_words(&self, command: Node) -> Vec<ShellWord> {
        let name = command.child_by_field_name("name").and_then(|name| name.child(0));
        name.into_iter().chain(collect_field_children(command, "argument")).map(|word| self.parse_word(word)).collect()
    }

    /// Removes the quotes and escapes from the word at `node`.
    pub(crate) fn parse_word(&self, node: Node) -> ShellWord {
        let text = self.text(node);
        let strip_quotes =
            |prefix_length: usize| text.get(prefix_length..text.len().saturating_sub(1)).unwrap_or_default();
        let (text, is_literal) = match node.kind() {
            "raw_string" => (strip_quotes(1).to_owned(), true),
            "ansi_c_string" => (strip_quotes(2).to_owned(), !text.contains('\\')),
            "string" => {
                let is_plain =
                    collect_children(node).iter().all(|part| !part.is_named() || part.kind() == "string_content");
                (unescape_text(strip_quotes(1), |character| "$`\"\\\n".contains(character)), is_plain)
            }
            "concatenation" => {
                let parts: Vec<_> = collect_children(node).into_iter().map(|part| self.parse_word(part)).collect();
                (parts.iter().map(|part| part.text.as_str()).collect(), parts.iter().all(|part| part.is_literal))
            }
            "word" | "number" | "test_operator" | "extglob_pattern" | "regex" => {
                (unescape_text(text, |_| true), !text.contains(['*', '?', '$', '~']))
            }
            _ => (text.to_owned(), !node.is_named()),
        };
        ShellWord { text, is_literal }
    }
}

pub(crate) fn collect_children(node: Node) -> Vec<Node> {
    node.children(&mut node.walk()).collect()
}

pub(crate) fn collect_field_children<'t>(node: Node<'t>, name: &str) -> Vec<Node<'t>> {
    node.children_by_field_name(name, &mut node.walk()).collect()
}

/// Removes each backslash that precedes a character accepted by `is_escapable`. An escaped newline is removed too.
pub(crate) fn unescape_text(text: &str, is_escapable: impl Fn(char) -> bool) -> String {
    let mut unescaped = String::with_capacity(text.len());
    let mut chars = text.chars().peekable();
    while let Some(character) = chars.next() {
        match chars.next_if(|next| character == '\\' && is_escapable(*next)) {
            Some('\n') => {}
            escaped => unescaped.push(escaped.unwrap_or(character)),
        }
    }
    unescaped
}

impl<'a> SimpleCommand<'a> {
    /// Returns the innermost command of `words`, or `None` if there are no words or the program name is an expansion.
    pub(crate) fn from_words(mut words: &'a [ShellWord]) -> Option<Self> {
        loop {
            let (name, arguments) = words.split_first().filter(|(name, _)| name.is_literal)?;
            let system_path =
                name.text.rsplit_once('/').filter(|(directory, _)| SYSTEM_BIN_DIRECTORIES.contains(directory));
            let call = Self { program: system_path.map_or(&name.text, |(_, program)| program), arguments };
            match call.find_wrapped_command() {
                Some(inner) => words = inner,
                None => return Some(call),
            }
        }
    }

    /// Returns the words of the command that this one runs, if it is a wrapper.
    fn find_wrapped_command(&self) -> Option<&'a [ShellWord]> {
        let wrapper = find_wrapper_spec(self.program)?;
        let value_option_lists =
            [&wrapper.value_options, &wrapper.chdir_options, &wrapper.read_options, &wrapper.write_options];
        let mut rest = self.arguments;
        while let Some(word) = rest.first().filter(|word| word.text.starts_with('-') || word.text.contains('=')) {
            if wrapper.noop_options.contains(&word.text) {
                return None;
            }
            rest =
                rest.get(if value_option_lists.iter().any(|options| options.contains(&word.text)) { 2 } else { 1 }..)?;
        }
        rest.get(wrapper.skipped_operand_count..).filter(|inner| !inner.is_empty())
    }

    pub(crate) fn argument_texts(&self) -> Vec<&'a str> {
        self.arguments.iter().map(|word| word.text.as_str()).collect()
    }

    /// Returns the options and the script of `bash -c SCRIPT`, or of the same call to another shell.
    pub(crate) fn find_inline_script(&self) -> Option<(Vec<&'a str>, &'a ShellWord)> {
        if !SHELL_PROGRAMS.contains(&self.program) {
            return None;
        }
        let texts = self.argument_texts();
        let is_option =
            |index: usize| texts[index].starts_with(['-', '+']) || index > 0 && texts[index - 1].ends_with('o');
        let script_index = (0..texts.len()).find(|index| !is_option(*index))?;
        let has_command_flag = texts[..script_index]
            .iter()
            .any(|text| text.starts_with('-') && !text.starts_with("--") && text.contains('c'));
        has_command_flag.then(|| (texts[..script_index].to_vec(), &self.arguments[script_index]))
    }
}
