//! An abstract interpreter for shell scripts. It tracks what can be known about the working directory, variables and
//! pipes, and records the script's [`Effects`].
//!
//! Every branch is analyzed. State that a branch may have changed is unknown after the branch.

mod builtins;
mod expansion;
mod inline_code;
mod invocation;
mod misparse;
mod operands;
mod options;
mod paths;
mod redirect;
mod value;

use std::{collections::HashMap, ops::Range, path::PathBuf, rc::Rc};

use tree_sitter::Node;

pub(crate) use self::value::quote_for_message;
use self::value::{AbstractValue, ValueOrigin};
use crate::{
    Effects, ExecutionContext,
    check::shell::{ShellScript, collect_children, collect_field_children},
    violation::ViolationCode,
};

/// The maximum combined nesting of statements, substitutions and wrapper programs.
const MAX_DEPTH: usize = 200;
/// The *fuel* for one command: a limit on the work of the analysis, measured in bytes processed.
const MAX_FUEL: usize = 4 << 20;
/// The fuel that one evaluation step or one file access consumes.
const STEP_COST: usize = 64;
/// The fuel that parsing a script consumes, in addition to its length.
const PARSE_COST: usize = 16 * STEP_COST;
/// The number of output bytes that consume one unit of fuel.
const OUTPUT_BYTES_PER_FUEL: usize = 8;

/// A command's standard input, or `None` if nothing is connected to it.
type StdinValue<'a> = Option<&'a AbstractValue>;

/// The interpreter state. Each `eval_*` method that returns a value returns the standard output of what it evaluates.
struct ShellAnalyzer<'a> {
    context: ExecutionContext,
    effects: &'a mut Effects,
    state: SubshellState,
    /// The source of each function and alias, by name.
    functions: HashMap<String, String>,
    /// The content that the command has written to each file so far.
    written_files: HashMap<PathBuf, AbstractValue>,
    /// The directories into which the command has extracted a downloaded archive.
    extracted_download_directories: Vec<PathBuf>,
    /// The byte ranges of the quoted arguments in the outermost script that are only text, such as a commit message.
    text_argument_ranges: Vec<Range<usize>>,
    /// The number of scripts being evaluated. It is 1 in the outermost script.
    script_depth: usize,
    /// The current nesting depth, limited by [`MAX_DEPTH`].
    depth: usize,
    /// The remainder of [`MAX_FUEL`].
    fuel: usize,
}

/// The state that a subshell copies from its parent.
#[derive(Clone)]
struct SubshellState {
    /// The working directory, or `None` if it is unknown.
    working_directory: Option<PathBuf>,
    /// Whether the last `cd` may have failed. If so, `working_directory` is valid only for commands joined to it by
    /// `&&`.
    is_directory_uncertain: bool,
    variables: HashMap<Rc<str>, Rc<AbstractValue>>,
    /// `$0`, `$1` and so on, or `None` if they are unknown.
    positional_arguments: Option<Rc<[AbstractValue]>>,
}

/// Analyzes the shell command `text` in `context` and adds what it would do to `effects`.
pub(crate) fn analyze_command(context: &ExecutionContext, text: &str, effects: &mut Effects) {
    let state = SubshellState {
        working_directory: Some(context.working_directory.clone()),
        is_directory_uncertain: false,
        variables: HashMap::new(),
        positional_arguments: None,
    };
    let mut analyzer = ShellAnalyzer {
        context: context.clone(),
        effects,
        state,
        functions: HashMap::new(),
        written_files: HashMap::new(),
        text_argument_ranges: Vec::new(),
        extracted_download_directories: Vec::new(),
        script_depth: 0,
        depth: 0,
        fuel: MAX_FUEL,
    };
    analyzer.eval_script(&AbstractValue::from_text(text), None);

    // Remove the text-only arguments, so that the policy's regular expressions do not match them.
    analyzer.text_argument_ranges.sort_by_key(|range| range.start);
    let mut segment_start = 0;
    for range in analyzer.text_argument_ranges.iter().chain([&(text.len()..text.len())]) {
        analyzer.effects.command_text.push_str(text.get(segment_start..range.start).unwrap_or_default());
        segment_start = range.end;
    }
}

impl ShellAnalyzer<'_> {
    /// Parses `code` and evaluates it in the current shell.
    fn eval_script(&mut self, code: &AbstractValue, input: StdinValue) -> AbstractValue {
        if self.reject_untrusted_code(code) || !self.consume_fuel(code.text.len() + PARSE_COST) {
            return AbstractValue::unknown(code.origin);
        }
        let Some(script) = ShellScript::parse(&code.text).filter(|script| !misparse::is_misparsed(script, &code.text))
        else {
            return self.report_parse_failure();
        };
        self.script_depth += 1;
        let output = self.eval_statement(&script, script.root_node(), input, &[]);
        self.script_depth -= 1;
        output
    }

    /// Evaluates `node` with `redirects` applied. The grammar attaches redirections to a whole list or pipeline,
    /// although they belong to its last command, so they are passed down to that command.
    fn eval_statement(
        &mut self,
        script: &ShellScript,
        node: Node,
        input: StdinValue,
        redirects: &[Node],
    ) -> AbstractValue {
        self.run_nested(|analyzer| match node.kind() {
            "redirected_statement" => {
                let body = node.child_by_field_name("body");
                let mut all_redirects: Vec<_> = iter_named_children(node).filter(|part| Some(*part) != body).collect();
                all_redirects.extend(redirects);
                match body {
                    Some(body) => analyzer.eval_statement(script, body, input, &all_redirects),
                    None => analyzer.run_with_redirects(script, &all_redirects, input, |_, _| AbstractValue::default()),
                }
            }
            "list" | "pipeline" | "negated_command" => analyzer.eval_list_or_pipeline(script, node, input, redirects),
            "command" => analyzer.eval_simple_command(script, node, input, redirects),
            _ => analyzer.run_with_redirects(script, redirects, input, |analyzer, input| {
                analyzer.eval_compound(script, node, input)
            }),
        })
    }

    fn eval_list_or_pipeline(
        &mut self,
        script: &ShellScript,
        node: Node,
        input: StdinValue,
        redirects: &[Node],
    ) -> AbstractValue {
        let parts: Vec<_> = iter_named_children(node).collect();
        let has_or_operator = collect_children(node).iter().any(|part| part.kind() == "||");
        let mut output = AbstractValue::default();
        for (index, part) in parts.iter().enumerate() {
            let redirects = if index + 1 == parts.len() { redirects } else { &[] };
            let is_piped = node.kind() == "pipeline" && index > 0;
            let piped_input = if is_piped { Some(std::mem::take(&mut output)) } else { None };
            let run =
                |analyzer: &mut Self| analyzer.eval_statement(script, *part, piped_input.as_ref().or(input), redirects);
            // The grammar nests a whole redirected list inside a pipeline, although only its last command is piped.
            let is_list = part.child_by_field_name("body").unwrap_or(*part).kind() == "list";
            output.push(&match node.kind() {
                "pipeline" if !is_list => self.run_in_subshell(run),
                _ if has_or_operator && index > 0 => self.run_conditionally(run),
                _ => run(self),
            });
        }
        output
    }

    fn eval_compound(&mut self, script: &ShellScript, node: Node, input: StdinValue) -> AbstractValue {
        match node.kind() {
            "program" | "compound_statement" | "do_group" | "variable_assignments" => {
                self.eval_children(script, node, input)
            }
            "subshell" => self.run_in_subshell(|analyzer| analyzer.eval_children(script, node, input)),
            "if_statement"
            | "elif_clause"
            | "else_clause"
            | "case_statement"
            | "case_item"
            | "while_statement"
            | "c_style_for_statement" => self.run_conditionally(|analyzer| analyzer.eval_children(script, node, input)),
            "for_statement" => self.run_conditionally(|analyzer| analyzer.eval_for_loop(script, node, input)),
            "function_definition" => self.define_function(script, node),
            "variable_assignment" => self.eval_assignment(script, node),
            "declaration_command" => self.eval_children(script, node, input),
            "unset_command" => {
                for name in iter_named_children(node) {
                    self.set_variable(script.text(name), AbstractValue::default());
                }
                AbstractValue::default()
            }
            "file_redirect" => {
                self.run_with_redirects(script, &[node], None, |_, input| input.cloned().unwrap_or_default())
            }
            _ => {
                self.expand_unsplit_word(script, node);
                AbstractValue::default()
            }
        }
    }

    fn eval_children(&mut self, script: &ShellScript, node: Node, input: StdinValue) -> AbstractValue {
        let mut output = AbstractValue::default();
        for part in iter_named_children(node) {
            output.push(&self.eval_statement(script, part, input, &[]));
            if std::mem::take(&mut self.state.is_directory_uncertain) {
                self.state.working_directory = None;
            }
        }
        output
    }

    fn eval_for_loop(&mut self, script: &ShellScript, node: Node, input: StdinValue) -> AbstractValue {
        let name = node.child_by_field_name("variable").map_or("", |name| script.text(name));
        let items = self.expand_words(script, &collect_field_children(node, "value"));
        let mut output = AbstractValue::default();
        for item in if items.is_empty() { vec![AbstractValue::unknown(ValueOrigin::Local)] } else { items } {
            self.set_variable(name, item);
            for body in collect_field_children(node, "body") {
                output.push(&self.eval_statement(script, body, input, &[]));
            }
        }
        output
    }

    /// Records a function definition. The body is analyzed here, and again with the arguments of each call.
    fn define_function(&mut self, script: &ShellScript, node: Node) -> AbstractValue {
        let name = script.text(node.child_by_field_name("name").unwrap_or(node));
        let body = node.child_by_field_name("body").unwrap_or(node);
        let code = script.text(body);
        let self_references = code
            .split(|character: char| character.is_whitespace() || "|&;(){}".contains(character))
            .filter(|word| *word == name);
        if self_references.count() > 1 && code.replace("&&", "").replace("||", "").contains(['|', '&']) {
            self.effects.add_violation(
                ViolationCode::Destructive.block("The command defines a function that forks itself without end."),
            );
        } else if contains_call_to(script, body, name) {
            self.effects.add_violation(
                ViolationCode::Destructive.require_approval("The command defines a function that calls itself."),
            );
        }

        self.run_in_subshell(|analyzer| {
            analyzer.state.positional_arguments = None;
            analyzer.eval_statement(script, body, None, &collect_field_children(node, "redirect"))
        });
        self.functions.insert(name.into(), code.into());
        AbstractValue::default()
    }

    /// Calls `run` and then discards its changes to the shell state.
    fn run_in_subshell(&mut self, run: impl FnOnce(&mut Self) -> AbstractValue) -> AbstractValue {
        let (output, previous_state) = self.run_with_snapshot(run);
        self.state = previous_state;
        output
    }

    /// Calls `run` for code that may or may not execute, and marks the state that it changed as unknown.
    fn run_conditionally(&mut self, run: impl FnOnce(&mut Self) -> AbstractValue) -> AbstractValue {
        let (output, previous_state) = self.run_with_snapshot(run);
        self.state
            .working_directory
            .take_if(|directory| Some(&*directory) != previous_state.working_directory.as_ref());
        for (name, value) in &mut self.state.variables {
            if !previous_state.variables.get(name).is_some_and(|previous_value| Rc::ptr_eq(previous_value, value)) {
                *value = AbstractValue::unknown(value.origin).into();
            }
        }
        output
    }

    /// Calls `run` and returns its output with a copy of the earlier state.
    fn run_with_snapshot(&mut self, run: impl FnOnce(&mut Self) -> AbstractValue) -> (AbstractValue, SubshellState) {
        self.consume_fuel(self.state.variables.len());
        let previous_state = self.state.clone();
        (run(self), previous_state)
    }

    /// Calls `run` one level deeper, or returns an unknown value if the depth or fuel limit is reached.
    fn run_nested(&mut self, run: impl FnOnce(&mut Self) -> AbstractValue) -> AbstractValue {
        if self.depth == MAX_DEPTH {
            self.consume_fuel(usize::MAX);
        }
        if !self.consume_fuel(STEP_COST) {
            return AbstractValue::unknown(ValueOrigin::Local);
        }
        self.depth += 1;
        let output = run(self);
        self.depth -= 1;
        if self.consume_fuel(output.text.len() / OUTPUT_BYTES_PER_FUEL) {
            output
        } else {
            AbstractValue::unknown(output.origin)
        }
    }

    /// Consumes `amount` and returns whether any fuel remains. Running out stops the analysis and requires approval.
    fn consume_fuel(&mut self, amount: usize) -> bool {
        self.fuel = self.fuel.saturating_sub(amount);
        if self.fuel == 0 {
            self.effects.add_violation(
                ViolationCode::CommandUnparsed
                    .require_approval("The command is too large or too deeply nested to check."),
            );
        }
        self.fuel > 0
    }

    /// Requires approval for a script that cannot be parsed, and returns an unknown value.
    fn report_parse_failure(&mut self) -> AbstractValue {
        self.effects.add_violation(
            ViolationCode::CommandUnparsed
                .require_approval("The command cannot be parsed as shell, so it cannot be checked."),
        );
        AbstractValue::unknown(ValueOrigin::Local)
    }
}

/// Returns whether any command in `body` is named `name`.
fn contains_call_to(script: &ShellScript, body: Node, name: &str) -> bool {
    let mut pending_nodes = vec![body];
    while let Some(node) = pending_nodes.pop() {
        if node.kind() == "command_name" && script.text(node).trim_matches(['"', '\'']) == name {
            return true;
        }
        pending_nodes.extend(iter_named_children(node));
    }
    false
}

/// Iterates over the named children of `node`, except comments.
fn iter_named_children(node: Node) -> impl Iterator<Item = Node> {
    collect_children(node).into_iter().filter(|part| part.is_named() && part.kind() != "comment")
}
