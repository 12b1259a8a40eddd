//! Explores every execution path of a script to find out whether any of them ends in failure.
//!
//! An unknown command may pass or fail. The shell state is only a few bits, so the set of reachable states stays small
//! however many paths there are.

use std::collections::{BTreeSet, HashMap};

use sentinel_util::text::truncate_chars;
use tree_sitter::Node;

use super::shell::{ShellScript, collect_children, collect_field_children};

mod command;

/// The maximum nesting depth. Deeper code is assumed to be able to fail.
const MAX_DEPTH: usize = 200;
/// The maximum number of nodes visited. The rest of the script is assumed to be able to fail.
const MAX_VISITS: usize = 20_000;
const MAX_REPORTED_PROGRAM_CHARS: usize = 40;

/// The state of the shell on one execution path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct ShellFlowState {
    /// Whether `$?` is non-zero.
    last_command_failed: bool,
    control_flow: ShellControlFlow,
    errexit: bool,
    pipefail: bool,
    /// Whether a trap turns every exit into a success.
    trap_masks_failure: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum ShellControlFlow {
    #[default]
    Running,
    Returned,
    Exited,
}

/// The states that are reachable at one point in a script.
type FlowStateSet = BTreeSet<ShellFlowState>;

/// The properties that a node inherits from its ancestors.
#[derive(Clone, Copy, Default)]
struct FlowVisitContext {
    depth: usize,
    /// Whether the node is part of a condition, where `set -e` does not apply.
    is_condition: bool,
    /// Whether a pipe, file or here-document is connected to standard input.
    has_stdin: bool,
}

/// The state shared between a script and the inline scripts that it runs.
#[derive(Default)]
struct FlowAnalysisState {
    visit_count: usize,
    /// The name of the last visited command that can fail.
    last_fallible_command: Option<String>,
}

/// Visits one script. Each `visit_*` method maps the states before a node to the states after it.
struct FlowAnalyzer<'a> {
    script: &'a ShellScript<'a>,
    functions: HashMap<&'a str, Node<'a>>,
    analysis: &'a mut FlowAnalysisState,
}

/// Returns the reason why `command` passes regardless of the project's code, or `None` if it can fail.
pub fn explain_always_passes(command: &str) -> Option<String> {
    let mut analysis = FlowAnalysisState::default();
    let start = ShellFlowState { pipefail: true, ..ShellFlowState::default() };
    let end_states = analyze_script(command, FlowStateSet::from([start]), FlowVisitContext::default(), &mut analysis);
    if end_states.into_iter().any(ShellFlowState::ends_in_failure) {
        return None;
    }
    Some(match analysis.last_fallible_command {
        Some(program) => {
            format!("a failure of `{program}` is ignored; let it decide the exit status, with && or set -e")
        }
        None => "nothing that it runs depends on the code".into(),
    })
}

/// Returns the states after the script `text` runs from `states`. A script that cannot be parsed may do anything.
fn analyze_script(
    text: &str,
    states: FlowStateSet,
    context: FlowVisitContext,
    analysis: &mut FlowAnalysisState,
) -> FlowStateSet {
    match ShellScript::parse(text) {
        Some(script) => FlowAnalyzer { script: &script, functions: HashMap::new(), analysis }.visit(
            script.root_node(),
            states,
            context,
        ),
        None => apply_unknown_effect(&states),
    }
}

impl ShellFlowState {
    fn ends_in_failure(self) -> bool {
        self.last_command_failed && !self.trap_masks_failure
    }
}

/// Returns `states` after a command whose result is `passes`. With `None`, both results are possible.
fn apply_exit_status(states: &FlowStateSet, passes: Option<bool>) -> FlowStateSet {
    let results = [true, false].into_iter().filter(|failed| passes != Some(*failed));
    results
        .flat_map(|failed| states.iter().map(move |state| ShellFlowState { last_command_failed: failed, ..*state }))
        .collect()
}

/// Returns `states` after code that cannot be analyzed, which may pass, fail or exit.
fn apply_unknown_effect(states: &FlowStateSet) -> FlowStateSet {
    let exits = states.iter().map(|state| ShellFlowState {
        last_command_failed: true,
        control_flow: ShellControlFlow::Exited,
        ..*state
    });
    apply_exit_status(states, None).into_iter().chain(exits).collect()
}

/// Applies `set -e`: outside a condition, a failure exits the shell.
fn apply_errexit(states: FlowStateSet, context: FlowVisitContext) -> FlowStateSet {
    let exit_on_failure = |mut state: ShellFlowState| {
        if state.last_command_failed && state.errexit && !context.is_condition {
            state.control_flow = ShellControlFlow::Exited;
        }
        state
    };
    states.into_iter().map(exit_on_failure).collect()
}

/// A set of states, split by the result of the last command.
struct PartitionedStates {
    /// The states in which the script has returned or exited.
    stopped: FlowStateSet,
    passed: FlowStateSet,
    failed: FlowStateSet,
}

fn partition_states(states: FlowStateSet) -> PartitionedStates {
    let (running, stopped): (FlowStateSet, FlowStateSet) =
        states.into_iter().partition(|state| state.control_flow == ShellControlFlow::Running);
    let (failed, passed) = running.into_iter().partition(|state| state.last_command_failed);
    PartitionedStates { stopped, passed, failed }
}

fn is_statement(node: &Node) -> bool {
    node.is_named() && node.kind() != "comment"
}

impl<'a> FlowAnalyzer<'a> {
    fn visit(&mut self, node: Node<'a>, states: FlowStateSet, context: FlowVisitContext) -> FlowStateSet {
        let (states, stopped): (FlowStateSet, FlowStateSet) =
            states.into_iter().partition(|state| state.control_flow == ShellControlFlow::Running);
        self.analysis.visit_count += 1;
        if states.is_empty() || context.depth > MAX_DEPTH || self.analysis.visit_count > MAX_VISITS {
            return &apply_unknown_effect(&states) | &stopped;
        }

        let context = FlowVisitContext { depth: context.depth + 1, ..context };
        let parts = collect_children(node);
        let with_errexit = |states| apply_errexit(states, context);
        let next_states = match (node.kind(), parts.as_slice()) {
            ("test_command", _) => with_errexit(self.visit_test_command(node, &states)),
            ("compound_statement", [open, ..]) if open.kind() == "((" => {
                with_errexit(self.visit_test_command(node, &states))
            }
            ("program" | "compound_statement" | "do_group" | "else_clause", _) => {
                self.visit_sequence(&parts, states, context)
            }
            ("list", [left, operator, .., right]) => {
                let states = self.visit(*left, states, FlowVisitContext { is_condition: true, ..context });
                self.visit_and_or(states, operator.kind(), *right, context)
            }
            ("negated_command", [_, inner]) => {
                let PartitionedStates { stopped, passed, failed } =
                    partition_states(self.visit(*inner, states, FlowVisitContext { is_condition: true, ..context }));
                &(&apply_exit_status(&passed, Some(false)) | &apply_exit_status(&failed, Some(true))) | &stopped
            }
            ("subshell", _) => with_errexit(
                self.run_in_subshell(&states, |analyzer, states| analyzer.visit_sequence(&parts, states, context)),
            ),
            ("pipeline", _) => with_errexit(self.visit_pipeline(&parts, &states, context)),
            ("redirected_statement", _) => self.visit_redirected(node, states, context),
            ("if_statement", _) => self.visit_if_statement(&parts, states, context),
            ("for_statement" | "c_style_for_statement" | "while_statement", _) => {
                self.visit_loop(node, states, context)
            }
            ("case_statement", _) => self.visit_case_statement(&parts, &states, context),
            ("function_definition", _) => {
                let name = node.child_by_field_name("name").map(|name| self.script.text(name));
                self.functions.extend(name.zip(node.child_by_field_name("body")));
                apply_exit_status(&states, Some(true))
            }
            ("variable_assignment" | "variable_assignments", _) => {
                let has_substitution = ["$(", "`"].iter().any(|opening| self.script.text(node).contains(opening));
                with_errexit(self.apply_command_result(node, &states, (!has_substitution).then_some(true)))
            }
            ("declaration_command" | "unset_command", _) => apply_exit_status(&states, Some(true)),
            ("command", _) => with_errexit(self.visit_command(node, states, context)),
            _ => apply_unknown_effect(&states),
        };
        &next_states | &stopped
    }

    /// Applies `passes` to `states`. If the result is unknown, remembers `node` as the last command that can fail.
    fn apply_command_result(&mut self, node: Node, states: &FlowStateSet, passes: Option<bool>) -> FlowStateSet {
        if passes.is_none() {
            // Keep only the program name, because an argument may be a secret.
            let program = node.child_by_field_name("name").unwrap_or(node);
            let program = self.script.text(program).split([' ', '=']).next().unwrap_or_default();
            self.analysis.last_fallible_command = Some(truncate_chars(program, MAX_REPORTED_PROGRAM_CHARS).to_owned());
        }
        apply_exit_status(states, passes)
    }

    /// Visits the statements in `parts` in order. The exit status of a background statement is discarded.
    fn visit_sequence(
        &mut self,
        parts: &[Node<'a>],
        mut states: FlowStateSet,
        context: FlowVisitContext,
    ) -> FlowStateSet {
        for (index, part) in parts.iter().enumerate().filter(|(_, part)| is_statement(part)) {
            let next_states = self.visit(*part, states.clone(), context);
            let is_in_background = parts.get(index + 1).is_some_and(|next| next.kind() == "&");
            let discard_status = |state: ShellFlowState| ShellFlowState {
                last_command_failed: state.last_command_failed && state.control_flow != ShellControlFlow::Running,
                ..state
            };
            states = if is_in_background { states.into_iter().map(discard_status).collect() } else { next_states };
        }
        states
    }

    /// Visits the `right` operand of `&&` or `||`, given the `states` after the left operand.
    fn visit_and_or(
        &mut self,
        states: FlowStateSet,
        operator: &str,
        right: Node<'a>,
        context: FlowVisitContext,
    ) -> FlowStateSet {
        let PartitionedStates { stopped, passed, failed } = partition_states(states);
        let (continuing, short_circuited) = if operator == "&&" { (passed, failed) } else { (failed, passed) };
        &(&self.visit(right, continuing, context) | &short_circuited) | &stopped
    }

    /// Calls `run` for each of `states` as if in a child process, which propagates only its exit status.
    fn run_in_subshell(
        &mut self,
        states: &FlowStateSet,
        mut run: impl FnMut(&mut Self, FlowStateSet) -> FlowStateSet,
    ) -> FlowStateSet {
        let next_states = states.iter().flat_map(|state| {
            let end_states = run(self, FlowStateSet::from([ShellFlowState { trap_masks_failure: false, ..*state }]));
            end_states.into_iter().map(|end| ShellFlowState { last_command_failed: end.ends_in_failure(), ..*state })
        });
        next_states.collect()
    }

    fn visit_pipeline(&mut self, parts: &[Node<'a>], states: &FlowStateSet, context: FlowVisitContext) -> FlowStateSet {
        let stages: Vec<_> = parts.iter().copied().filter(is_statement).collect();
        if self.is_grep_of_literal(&stages) {
            return apply_exit_status(states, Some(true));
        }

        // The grammar parses `a && b 2>&1 | c` as if all of `a && b` were piped.
        let is_misparsed = stages.first().and_then(|first| first.child(0)).is_some_and(|body| body.kind() == "list");
        let mut next_states = FlowStateSet::new();
        for (index, stage) in stages.iter().enumerate() {
            let context = FlowVisitContext { has_stdin: context.has_stdin || index > 0, ..context };
            let end_states = self.run_in_subshell(states, |analyzer, states| analyzer.visit(*stage, states, context));
            let determines_status = |state: &ShellFlowState| {
                index + 1 == stages.len() || state.last_command_failed && (state.pipefail || is_misparsed)
            };
            next_states.extend(end_states.into_iter().filter(determines_status));
        }
        next_states
    }

    fn visit_redirected(&mut self, node: Node<'a>, states: FlowStateSet, context: FlowVisitContext) -> FlowStateSet {
        let redirects: Vec<_> =
            collect_children(node).into_iter().filter(|part| part.kind().ends_with("_redirect")).collect();
        let mut redirect_texts = redirects.iter().map(|redirect| self.script.text(*redirect));
        let has_input = redirect_texts.clone().any(|text| text.starts_with('<') && !text.ends_with("/dev/null"));
        let reads_file = has_input && !redirect_texts.any(|text| text.starts_with("<<"));
        let is_piped =
            redirects.iter().flat_map(|redirect| collect_children(*redirect)).any(|part| part.kind() == "pipeline");

        // The grammar nests the rest of a here-document's first line inside the redirection.
        let rest = redirects
            .iter()
            .find_map(|heredoc| heredoc.child_by_field_name("operator").zip(heredoc.child_by_field_name("right")));
        let body_context = FlowVisitContext {
            has_stdin: context.has_stdin || has_input,
            is_condition: context.is_condition || rest.is_some(),
            ..context
        };

        let mut next_states = match node.child_by_field_name("body") {
            Some(body) => self.visit(body, states.clone(), body_context),
            None => apply_exit_status(&states, Some(true)),
        };
        let is_list = node.child(0).is_some_and(|body| body.kind() == "list");
        if reads_file && !is_list || is_piped {
            next_states.extend(apply_exit_status(&states, None));
        }

        match rest {
            Some((operator, right)) => self.visit_and_or(next_states, operator.kind(), right, context),
            None => next_states,
        }
    }

    fn visit_if_statement(
        &mut self,
        parts: &[Node<'a>],
        mut states: FlowStateSet,
        context: FlowVisitContext,
    ) -> FlowStateSet {
        let first_arm_end = parts.iter().position(|part| part.kind().ends_with("_clause")).unwrap_or(parts.len());
        let later_arms = parts[first_arm_end..]
            .iter()
            .filter(|part| part.kind().ends_with("_clause"))
            .map(|arm| collect_children(*arm));
        let mut next_states = FlowStateSet::new();
        for arm in std::iter::once(parts[..first_arm_end].to_vec()).chain(later_arms) {
            let Some(then_index) = arm.iter().position(|part| part.kind() == "then") else {
                return &next_states | &self.visit_sequence(&arm, states, context);
            };
            let PartitionedStates { stopped, passed, failed } = partition_states(self.visit_sequence(
                &arm[..then_index],
                states,
                FlowVisitContext { is_condition: true, ..context },
            ));
            next_states.extend(&self.visit_sequence(&arm[then_index..], passed, context) | &stopped);
            states = failed;
        }
        &next_states | &apply_exit_status(&states, Some(true))
    }

    fn visit_case_statement(
        &mut self,
        parts: &[Node<'a>],
        states: &FlowStateSet,
        context: FlowVisitContext,
    ) -> FlowStateSet {
        // The statement passes if no pattern matches.
        let mut next_states = apply_exit_status(states, Some(true));
        for item in parts.iter().filter(|part| part.kind() == "case_item") {
            let arm = collect_children(*item);
            let body_start = arm.iter().position(|part| part.kind() == ")").unwrap_or(0);
            next_states.extend(self.visit_sequence(&arm[body_start..], states.clone(), context));
        }
        next_states
    }

    /// Visits a loop, whose body may run zero times, once or repeatedly.
    fn visit_loop(&mut self, node: Node<'a>, states: FlowStateSet, context: FlowVisitContext) -> FlowStateSet {
        let condition =
            if node.kind() == "while_statement" { collect_field_children(node, "condition") } else { Vec::new() };
        let PartitionedStates { stopped, passed, failed } = partition_states(self.visit_sequence(
            &condition,
            states,
            FlowVisitContext { is_condition: true, ..context },
        ));
        let mut next_states = apply_exit_status(&(&passed | &failed), Some(true));
        for body in collect_field_children(node, "body").repeat(2) {
            next_states.extend(self.visit(body, next_states.clone(), context));
        }
        &next_states | &stopped
    }
}
