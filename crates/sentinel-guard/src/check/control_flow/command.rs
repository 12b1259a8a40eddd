//! Computes the effect of one simple command on the shell's state.

use tree_sitter::Node;

use super::{
    FlowAnalyzer, FlowStateSet, FlowVisitContext, ShellControlFlow, ShellFlowState, analyze_script, apply_exit_status,
    apply_unknown_effect,
};
use crate::check::{
    constant_commands::{evaluate_constant_command, evaluate_test_expression, executes_stdin},
    shell::{SimpleCommand, collect_children},
};

/// A process reports only the low eight bits of its exit status.
const EXIT_STATUS_MODULUS: i64 = 256;

impl<'a> FlowAnalyzer<'a> {
    /// Visits a function call, a builtin that affects control flow, or an external program.
    pub(super) fn visit_command(
        &mut self,
        node: Node<'a>,
        states: FlowStateSet,
        context: FlowVisitContext,
    ) -> FlowStateSet {
        let words = self.script.parse_command_words(node);
        if let Some(body) = words.first().and_then(|name| self.functions.get(name.text.as_str())) {
            let resume_caller = |state: ShellFlowState| {
                if state.control_flow == ShellControlFlow::Returned {
                    ShellFlowState { control_flow: ShellControlFlow::Running, ..state }
                } else {
                    state
                }
            };
            return self.visit(*body, states, context).into_iter().map(resume_caller).collect();
        }

        let Some(call) = SimpleCommand::from_words(&words) else {
            return self.apply_command_result(node, &states, None);
        };
        let arguments = call.argument_texts();
        let is_literal = call.arguments.iter().all(|word| word.is_literal);
        let with_control_flow = |states: FlowStateSet, control_flow| {
            states.into_iter().map(|state| ShellFlowState { control_flow, ..state }).collect()
        };

        let next_states = match (call.program, arguments.as_slice(), call.find_inline_script()) {
            ("exit" | "return", status, _) => {
                let states = match status {
                    [] | ["$?"] => states,
                    [status, ..] => apply_exit_status(&states, is_success_status(status)),
                };
                with_control_flow(
                    states,
                    if call.program == "exit" { ShellControlFlow::Exited } else { ShellControlFlow::Returned },
                )
            }
            ("set", options, _) => states
                .into_iter()
                .map(|state| ShellFlowState { last_command_failed: false, ..state.with_options(options) })
                .collect(),
            ("trap", [action, signals @ ..], _) => self.visit_trap(action, signals, &states, context),
            ("eval", _, _) if is_literal => analyze_script(&arguments.join(" "), states, context, self.analysis),
            // Activation and environment files only set variables, so they are assumed to pass.
            ("source" | ".", [file, ..], _) if file.ends_with("activate") || file.ends_with("env") => {
                apply_exit_status(&states, Some(true))
            }
            ("eval" | "source" | ".", ..) => apply_unknown_effect(&states),
            (_, _, Some((options, script))) if script.is_literal => self.run_in_subshell(&states, |analyzer, _| {
                let start = FlowStateSet::from([ShellFlowState::default().with_options(&options)]);
                analyze_script(
                    &script.text,
                    start,
                    FlowVisitContext { is_condition: false, ..context },
                    analyzer.analysis,
                )
            }),
            _ => {
                let has_input = context.has_stdin || node.child_by_field_name("redirect").is_some();
                let reads_code = has_input && arguments.is_empty() && executes_stdin(call);
                let passes = if reads_code { None } else { evaluate_constant_command(call) };
                self.apply_command_result(node, &states, passes)
            }
        };

        if words[0].text == "exec" && words.len() > 1 {
            with_control_flow(next_states, ShellControlFlow::Exited)
        } else {
            next_states
        }
    }

    /// Visits `trap action signals`. A handler for `EXIT` or `ERR` that exits overrides the script's exit status.
    fn visit_trap(
        &mut self,
        action: &str,
        signals: &[&str],
        states: &FlowStateSet,
        context: FlowVisitContext,
    ) -> FlowStateSet {
        let states = apply_exit_status(states, Some(true));
        if !signals.iter().any(|signal| ["EXIT", "0", "ERR"].contains(signal)) {
            return states;
        }
        let end_states = analyze_script(
            action,
            apply_exit_status(&FlowStateSet::from([ShellFlowState::default()]), None),
            context,
            self.analysis,
        );
        if end_states.iter().any(|end| end.control_flow == ShellControlFlow::Exited && end.last_command_failed) {
            return apply_unknown_effect(&states);
        }
        let trap_masks_failure = end_states.iter().all(|end| end.control_flow == ShellControlFlow::Exited);
        states.into_iter().map(|state| ShellFlowState { trap_masks_failure, ..state }).collect()
    }

    /// Visits `[ ... ]`, `[[ ... ]]` or `(( ... ))`.
    pub(super) fn visit_test_command(&mut self, node: Node<'a>, states: &FlowStateSet) -> FlowStateSet {
        let mut words = Vec::new();
        let mut pending_nodes = collect_children(node);
        while let Some(part) = pending_nodes.pop() {
            match part.kind() {
                "unary_expression" | "binary_expression" => pending_nodes.extend(collect_children(part)),
                "[" | "]" | "[[" | "]]" | "((" | "))" => {}
                _ => words.push(self.script.parse_word(part)),
            }
        }
        words.reverse();
        let is_zero =
            self.script.text(node).starts_with("((") && matches!(words.as_slice(), [word] if word.text == "0");
        self.apply_command_result(node, states, if is_zero { Some(false) } else { evaluate_test_expression(&words) })
    }

    /// Returns whether `stages` is a pipeline such as `echo ok | grep -q ok`, which searches constant text.
    pub(super) fn is_grep_of_literal(&self, stages: &[Node]) -> bool {
        let [source, search] = stages else { return false };
        let source = self.script.parse_command_words(*source);
        let search = self.script.parse_command_words(*search);
        let Some(source_command) = SimpleCommand::from_words(&source) else { return false };
        let Some(search_command) = SimpleCommand::from_words(&search) else { return false };
        let (options, operands): (Vec<_>, Vec<_>) =
            search_command.argument_texts().into_iter().partition(|text| text.starts_with('-'));
        source.iter().chain(&search).all(|word| word.is_literal)
            && matches!((source_command.program, search_command.program), ("echo" | "printf", "grep"))
            && operands.len() == 1
            && !options.iter().any(|option| option.contains(['f', 'r', 'R']))
    }
}

/// Returns whether the argument `status` of `exit` or `return` means success, or `None` if it is not a constant.
fn is_success_status(status: &str) -> Option<bool> {
    let number = status.strip_circumfix("$((", "))").unwrap_or(status);
    let code: i64 = number.trim().parse().ok()?;
    Some(code % EXIT_STATUS_MODULUS == 0)
}

impl ShellFlowState {
    /// Applies the `errexit` and `pipefail` settings in `options`, the arguments of `set` or of a shell.
    fn with_options(mut self, options: &[&str]) -> Self {
        for (index, option) in options.iter().enumerate().take_while(|(_, option)| **option != "--") {
            let is_enabled = option.starts_with('-');
            let is_flag_cluster = option.starts_with(['-', '+']) && !option.starts_with("--");
            let long_option =
                if is_flag_cluster && option.ends_with('o') { options.get(index + 1).copied() } else { None };
            if is_flag_cluster && option.contains('e') || long_option == Some("errexit") {
                self.errexit = is_enabled;
            }
            if long_option == Some("pipefail") {
                self.pipefail = is_enabled;
            }
        }
        self
    }
}
