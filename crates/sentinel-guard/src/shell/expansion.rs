//! Expands words as a shell would, as far as their values are known. Tilde and glob expansion are deferred until a word
//! is used as a path.

use tree_sitter::Node;

use super::{
    ShellAnalyzer, iter_named_children,
    value::{AbstractValue, ValueOrigin, expand_braces, expand_escapes, merge_origins},
};
use crate::{
    check::shell::{ShellScript, collect_children, unescape_text},
    rules::GUARD_RULES,
    violation::ViolationCode,
};

/// The maximum number of words that brace expansion may produce from one word.
const MAX_BRACE_WORDS: usize = 256;
/// The file descriptor that Bash assigns to the first process substitution.
const FIRST_SUBSTITUTION_FD: usize = 63;

impl ShellAnalyzer<'_> {
    /// Expands `nodes` into an argument list, with field splitting and brace expansion.
    pub(super) fn expand_words(&mut self, script: &ShellScript, nodes: &[Node]) -> Vec<AbstractValue> {
        let root = script.root_node();
        let get_text_between = |left: &Node, right: &Node| {
            let start = root.start_byte();
            script.text(root).get(left.end_byte() - start..right.start_byte() - start).unwrap_or(" ")
        };
        // The grammar splits a word at a line continuation, and sometimes after a `$`, so adjacent nodes are rejoined.
        let words = nodes.chunk_by(|left, right| get_text_between(left, right).split("\\\n").all(str::is_empty));
        words.flat_map(|parts| self.expand_fields(script, parts)).collect()
    }

    /// Expands `node` without field splitting, as in an assignment.
    pub(super) fn expand_unsplit_word(&mut self, script: &ShellScript, node: Node) -> AbstractValue {
        let mut text = AbstractValue::default();
        for (expanded_part, _) in &self.expand_word_parts(script, &[node]) {
            text.push(expanded_part);
        }
        text
    }

    /// Expands the adjacent `nodes` of one word into zero or more fields.
    fn expand_fields(&mut self, script: &ShellScript, nodes: &[Node]) -> Vec<AbstractValue> {
        if let [node] = nodes
            && let Some(arguments) = &self.state.positional_arguments
            && script.text(*node) == "\"$@\""
        {
            let arguments = arguments.get(1..).unwrap_or_default().to_vec();
            self.consume_fuel(arguments.iter().map(|argument| argument.text.len() + 1).sum());
            return arguments;
        }

        let mut fields: Vec<Option<AbstractValue>> = vec![None];
        for (expanded_part, is_split) in self.expand_word_parts(script, nodes) {
            for (index, text) in
                expanded_part.text.split(|character| is_split && " \t\n".contains(character)).enumerate()
            {
                if index > 0 {
                    fields.push(None);
                }
                if (!is_split || !text.is_empty())
                    && let Some(last) = fields.last_mut()
                {
                    last.get_or_insert_default().push(&expanded_part.with_text(text));
                }
            }
        }

        let has_braces =
            flatten_word_nodes(nodes).iter().any(|part| part.kind() == "word" && script.text(*part).contains('{'));
        let mut words = Vec::new();
        for field in fields.into_iter().flatten() {
            if !has_braces {
                words.push(field);
            } else if self.consume_fuel(field.text.len() * MAX_BRACE_WORDS) {
                let alternatives = expand_braces(&field.text, MAX_BRACE_WORDS)
                    .unwrap_or_else(|| vec![self.report_parse_failure().text]);
                words.extend(alternatives.into_iter().map(|text| field.with_text(text)));
            }
        }
        words
    }

    /// Expands each part of a word. The flag says whether the part is subject to field splitting.
    fn expand_word_parts(&mut self, script: &ShellScript, nodes: &[Node]) -> Vec<(AbstractValue, bool)> {
        let mut expanded_parts = Vec::new();
        let mut parts = flatten_word_nodes(nodes).into_iter().peekable();
        while let Some(part) = parts.next() {
            if part.kind() == "$" && parts.peek().is_some_and(|next| next.kind() == "string") {
                continue;
            }
            if let Some(next) = parts.next_if(|next| part.kind() == "$" && ["word", "number"].contains(&next.kind())) {
                let text = script.parse_word(next).text;
                let (name, rest) = text.split_at(
                    text.find(|character: char| !character.is_alphanumeric() && character != '_').unwrap_or(text.len()),
                );
                expanded_parts.extend([(self.expand_variable(name), true), (AbstractValue::from_text(rest), false)]);
                continue;
            }
            let is_split = ["simple_expansion", "expansion", "command_substitution"].contains(&part.kind());
            expanded_parts.push((self.run_nested(|analyzer| analyzer.expand_word_part(script, part)), is_split));
        }
        expanded_parts
    }

    /// Expands one string, parameter, substitution or literal, and records the effects of any command inside it.
    pub(super) fn expand_word_part(&mut self, script: &ShellScript, node: Node) -> AbstractValue {
        let text = script.text(node);
        match node.kind() {
            // The grammar merges two substitutions whose backquotes are adjacent.
            "``" => self.report_parse_failure(),
            "ansi_c_string" => AbstractValue::from_text(
                expand_escapes(&script.parse_word(node).text).split('\0').next().unwrap_or_default(),
            ),
            "string" => self.expand_interpolated(script, node, 1),
            "simple_expansion" => self.expand_variable(text.trim_start().trim_start_matches('$')),
            "expansion" => self.expand_parameter(script, node),
            "command_substitution" => {
                let output = self.run_in_subshell(|analyzer| match text.trim_start().strip_prefix('`') {
                    Some(code) if code.contains("\\`") => {
                        analyzer.eval_script(&AbstractValue::from_text(code.trim_suffix('`').replace("\\`", "`")), None)
                    }
                    _ => analyzer.eval_children(script, node, None),
                });
                output.with_text(output.text.trim_end_matches('\n'))
            }
            "process_substitution" => {
                let input = text.starts_with('>').then(|| AbstractValue::unknown(ValueOrigin::Local));
                let output = self.run_in_subshell(|analyzer| analyzer.eval_children(script, node, input.as_ref()));
                let path = format!("/dev/fd/{}", FIRST_SUBSTITUTION_FD + self.written_files.len());
                self.written_files.insert(path.clone().into(), output);
                AbstractValue::from_text(path)
            }
            "brace_expression" => AbstractValue::from_text(node.named_child(0).map_or("", |first| script.text(first))),
            _ if node.named_child_count() == 0 => self.expand_literal(node, script.parse_word(node).text),
            _ => AbstractValue::unknown(
                iter_named_children(node)
                    .map(|part| self.expand_unsplit_word(script, part).origin)
                    .max()
                    .unwrap_or_default(),
            ),
        }
    }

    /// Returns `text` as a value. The grammar does not parse substitutions in patterns or inside `${...}`, so one that
    /// appears there is reported as a parse failure.
    fn expand_literal(&mut self, node: Node, text: String) -> AbstractValue {
        let may_hide_substitution =
            node.kind() == "regex" || node.parent().is_some_and(|parent| parent.kind() == "expansion");
        if may_hide_substitution && node.kind() != "raw_string" && has_substitution(&text) {
            self.report_parse_failure()
        } else {
            AbstractValue::from_text(text)
        }
    }

    /// Expands a double-quoted string, for which `quote_length` is 1, or a here-document body, for which it is 0.
    pub(super) fn expand_interpolated(
        &mut self,
        script: &ShellScript,
        node: Node,
        quote_length: usize,
    ) -> AbstractValue {
        let source = script.text(node);
        let start = node.start_byte();
        // The grammar includes the whitespace before a quote or a `$` in that node.
        let opening = if quote_length > 0 { source.find('"').unwrap_or(0) + 1 } else { 0 };
        let mut value = AbstractValue::default();
        let mut literal_start = opening;
        let expansions = iter_named_children(node).filter(|part| !part.kind().ends_with("_content"));
        for part in expansions.map(Some).chain([None]) {
            let get_start_offset = |part: Node| part.end_byte() - start - script.text(part).trim_start().len();
            let literal = source
                .get(literal_start..part.map_or(source.len().saturating_sub(quote_length), get_start_offset))
                .unwrap_or_default();
            if has_substitution(literal) {
                self.report_parse_failure();
            }
            value.text += &unescape_text(literal, |character| {
                "$`\\\n".contains(character) || quote_length > 0 && character == '"'
            });
            if let Some(part) = part {
                value.push(&self.run_nested(|analyzer| analyzer.expand_word_part(script, part)));
                literal_start = part.end_byte() - start;
            }
        }
        value
    }

    /// Expands `${NAME}`, with or without a default. Any other operator yields an unknown value.
    fn expand_parameter(&mut self, script: &ShellScript, node: Node) -> AbstractValue {
        let parts = collect_children(node);
        let expanded_parts = iter_named_children(node).map(|part| match part.kind() {
            "variable_name" | "special_variable_name" => self.expand_variable(script.text(part)),
            _ => self.expand_unsplit_word(script, part),
        });
        let values: Vec<_> = expanded_parts.collect();
        let preserves_value = parts.get(2).is_some_and(|next| ["}", ":-", "-", ":=", ":?", "?"].contains(&next.kind()));
        match values.first() {
            Some(value) if preserves_value && (values.len() == 1 || !value.text.is_empty()) => value.clone(),
            _ => AbstractValue::unknown(merge_origins(&values)),
        }
    }

    /// Returns the value of the variable `name`. An unknown variable whose name suggests a secret has the origin
    /// `Environment`.
    pub(super) fn expand_variable(&mut self, name: &str) -> AbstractValue {
        let to_value = |path: &std::path::Path| AbstractValue::from_text(path.to_string_lossy());
        let arguments = self.state.positional_arguments.as_deref();
        let known_value = match name {
            _ if self.state.variables.contains_key(name) => {
                self.state.variables.get(name).map(|value| (**value).clone())
            }
            "HOME" => Some(to_value(&self.context.user_home)),
            "PWD" => self.state.working_directory.as_deref().map(to_value),
            "TMPDIR" => self.context.temp_directories.first().map(|path| to_value(path)),
            "CLAUDE_PROJECT_DIR" => Some(to_value(&self.context.project_root)),
            "SENTINEL_HOME" => self.context.sentinel_paths.first().map(|home| to_value(home)),
            "SENTINEL_POLICY" => self.context.sentinel_paths.last().map(|policy| to_value(policy)),
            "IFS" => Some(AbstractValue::from_text(" ")),
            "" => Some(AbstractValue::from_text("$")),
            "@" | "*" => arguments.map(|arguments| AbstractValue::join(arguments.get(1..).unwrap_or_default(), " ")),
            _ => match (name.parse::<usize>(), arguments) {
                (Ok(index), Some(arguments)) => Some(arguments.get(index).cloned().unwrap_or_default()),
                _ => None,
            },
        };

        if let Some(value) = known_value
            && self.consume_fuel(value.text.len())
        {
            return value;
        }

        let is_secret = GUARD_RULES.secret_variables.iter().any(|part| name.contains(part));
        AbstractValue::unknown(if is_secret { ValueOrigin::Environment } else { ValueOrigin::Local })
    }

    pub(super) fn eval_assignment(&mut self, script: &ShellScript, node: Node) -> AbstractValue {
        let name = node.child_by_field_name("name").unwrap_or(node);
        let is_append = collect_children(node).iter().any(|part| part.kind() == "+=");
        let mut value = if is_append { self.expand_variable(script.text(name)) } else { AbstractValue::default() };
        if name.kind() == "subscript" {
            self.expand_unsplit_word(script, name);
        }
        if let Some(value_node) = node.child_by_field_name("value") {
            value.push(&self.expand_unsplit_word(script, value_node));
        }
        self.set_variable(script.text(name), value);
        AbstractValue::default()
    }

    /// Assigns `value` to `name`. A variable that other programs execute or load code from is checked as well.
    pub(super) fn set_variable(&mut self, name: &str, value: AbstractValue) {
        if GUARD_RULES.command_variables.contains(name) {
            self.run_in_subshell(|analyzer| analyzer.eval_script(&value, None));
        }
        if GUARD_RULES.loader_variables.contains(name) && !value.text.is_empty() {
            self.effects.add_violation(
                ViolationCode::HiddenCode
                    .require_approval(format!("The command sets {name}, which loads code into other programs.")),
            );
        }
        self.state.variables.insert(name.into(), value.into());
    }
}

/// Replaces each concatenation in `nodes` with its parts, recursively.
fn flatten_word_nodes<'t>(nodes: &[Node<'t>]) -> Vec<Node<'t>> {
    let is_joined = |node: &Node| ["concatenation", "command_name", "translated_string"].contains(&node.kind());
    nodes
        .iter()
        .flat_map(|node| if is_joined(node) { flatten_word_nodes(&collect_children(*node)) } else { vec![*node] })
        .collect()
}

/// Returns whether `text` contains an unescaped command substitution.
fn has_substitution(text: &str) -> bool {
    let unescaped = text.replace("\\\\", "").replace("\\`", "").replace("\\$", "");
    unescaped.contains('`') || unescaped.contains("$(")
}
