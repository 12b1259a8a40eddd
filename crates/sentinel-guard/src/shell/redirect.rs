//! Evaluates simple commands, and the redirections of any command.

use tree_sitter::Node;

use super::{
    ShellAnalyzer, StdinValue,
    invocation::normalize_program_name,
    iter_named_children,
    value::{AbstractValue, UNKNOWN_MARKER},
};
use crate::{
    check::shell::{ShellScript, collect_children, collect_field_children},
    effects::FileAccessKind,
    rules::GUARD_RULES,
};

/// A file that receives a command's standard output.
struct OutputFile {
    path: AbstractValue,
    is_append: bool,
}

/// The standard input and output that a command's redirections set up.
#[derive(Default)]
struct RedirectedStreams {
    input: Option<AbstractValue>,
    output_files: Vec<OutputFile>,
}

impl ShellAnalyzer<'_> {
    /// Evaluates a `command` node with its own redirections and `outer_redirects`.
    pub(super) fn eval_simple_command(
        &mut self,
        script: &ShellScript,
        node: Node,
        input: StdinValue,
        outer_redirects: &[Node],
    ) -> AbstractValue {
        let redirects = [&collect_field_children(node, "redirect"), outer_redirects].concat();
        let mut nodes = [collect_field_children(node, "name"), collect_field_children(node, "argument")].concat();
        // The grammar attaches the arguments after a redirection to that redirection.
        for redirect in redirects.iter().flat_map(|redirect| flatten_redirect(*redirect)) {
            nodes.extend(
                split_redirect_destination(redirect).1.into_iter().chain(collect_field_children(redirect, "argument")),
            );
        }

        let words = self.expand_words(script, &nodes);
        if self.script_depth == 1 && self.takes_text_arguments(&words) {
            let is_literal_string =
                |node: &&Node| node.kind().ends_with("string") && script.parse_word(**node).is_literal;
            self.text_argument_ranges.extend(nodes.iter().filter(is_literal_string).map(Node::byte_range));
        }

        let prefix_nodes: Vec<_> = iter_named_children(node)
            .filter(|part| ["variable_assignment", "subshell"].contains(&part.kind()))
            .collect();
        self.run_with_redirects(script, &redirects, input, |analyzer, input| {
            let run = |analyzer: &mut Self| {
                for part in &prefix_nodes {
                    analyzer.eval_statement(script, *part, None, &[]);
                }
                analyzer.eval_call(&words, input)
            };
            // A prefix assignment may not outlive the command, but the variables that `read` assigns do.
            let is_read = words.first().is_some_and(|name| normalize_program_name(&name.text) == "read");
            if prefix_nodes.is_empty() || is_read { run(analyzer) } else { analyzer.run_conditionally(run) }
        })
    }

    /// Applies `redirects`, calls `run` with the resulting standard input, and returns the output that is not
    /// redirected to a file.
    pub(super) fn run_with_redirects(
        &mut self,
        script: &ShellScript,
        redirects: &[Node],
        input: StdinValue,
        run: impl FnOnce(&mut Self, StdinValue) -> AbstractValue,
    ) -> AbstractValue {
        let mut streams = RedirectedStreams::default();
        for redirect in redirects.iter().flat_map(|redirect| flatten_redirect(*redirect)) {
            match redirect.kind() {
                "heredoc_redirect" => streams.input = Some(self.expand_heredoc(script, redirect)),
                "herestring_redirect" => {
                    streams.input =
                        iter_named_children(redirect).last().map(|word| self.expand_unsplit_word(script, word));
                }
                _ => self.apply_file_redirect(script, redirect, &mut streams),
            }
        }

        let mut output = run(self, streams.input.as_ref().or(input));
        for file in &streams.output_files {
            self.set_file_content(&file.path, &output, file.is_append);
        }

        // An absolute or unknown path may be an alias of standard output, such as `/dev/stdout`.
        let consumes_output =
            |file: &OutputFile| !file.path.text.starts_with(['/', UNKNOWN_MARKER]) || file.path.text == "/dev/null";
        if !streams.output_files.is_empty() && streams.output_files.iter().all(consumes_output) {
            output = AbstractValue::default();
        }

        // The grammar nests the rest of the line after `<<END` inside the redirection.
        for redirect in redirects.iter().filter(|redirect| redirect.kind() == "heredoc_redirect") {
            if let Some(pipeline) = iter_named_children(*redirect).find(|part| part.kind() == "pipeline") {
                output = self.eval_statement(script, pipeline, Some(&output), &[]);
            }
            for right in collect_field_children(*redirect, "right") {
                output.push(&self.eval_statement(script, right, input, &[]));
            }
        }
        output
    }

    /// Records the file access of `redirect` and updates `streams`.
    fn apply_file_redirect(&mut self, script: &ShellScript, redirect: Node, streams: &mut RedirectedStreams) {
        let operator =
            collect_children(redirect).into_iter().find(|part| !part.is_named()).map_or("", |part| part.kind());
        let is_stdout = redirect.child_by_field_name("descriptor").is_none_or(|number| script.text(number) == "1");
        for path in self.expand_words(script, &split_redirect_destination(redirect).0) {
            let is_descriptor = operator.ends_with('&')
                && path.text.chars().all(|character| character.is_ascii_digit() || character == '-');
            if is_descriptor {
                continue;
            }
            if operator.starts_with('<') {
                streams.input = Some(self.record_read(&path, FileAccessKind::Read));
                continue;
            }
            self.record_access(&path, FileAccessKind::Write);
            if is_stdout {
                streams.output_files.push(OutputFile { path, is_append: operator.ends_with(">>") });
            }
        }
    }

    /// Returns the body of a here-document, which is expanded unless its delimiter is quoted.
    fn expand_heredoc(&mut self, script: &ShellScript, redirect: Node) -> AbstractValue {
        let find_part = |kind| iter_named_children(redirect).find(|part| part.kind() == kind);
        let is_quoted = find_part("heredoc_start").is_some_and(|start| script.text(start).contains(['\'', '"', '\\']));
        match find_part("heredoc_body") {
            Some(body) if is_quoted => AbstractValue::from_text(script.text(body)),
            Some(body) => self.expand_interpolated(script, body, 0),
            None => AbstractValue::default(),
        }
    }

    /// Returns whether the program in `words` treats its quoted arguments as plain text, as `echo` does.
    fn takes_text_arguments(&self, words: &[AbstractValue]) -> bool {
        let Some((name, arguments)) = words.split_first() else { return false };
        let name = normalize_program_name(&name.text);
        let subcommand =
            arguments.first().and_then(|first| GUARD_RULES.find_program(&format!("{name}:{}", first.text)));
        subcommand.or_else(|| GUARD_RULES.find_program(&name)).is_some_and(|program| program.has_text_arguments)
    }
}

/// Returns `redirect` and the redirections that the grammar nests inside it.
fn flatten_redirect(redirect: Node) -> Vec<Node> {
    [vec![redirect], collect_field_children(redirect, "redirect")].concat()
}

/// Returns the nodes of the target word of `redirect`, and the command arguments that follow it.
fn split_redirect_destination(redirect: Node) -> (Vec<Node>, Vec<Node>) {
    let mut parts = collect_field_children(redirect, "destination");
    let length = parts.chunk_by(|left, right| left.end_byte() == right.start_byte()).next().map_or(0, <[_]>::len);
    let closes_descriptor = collect_children(redirect).iter().any(|part| [">&-", "<&-"].contains(&part.kind()));
    let arguments = parts.split_off(if closes_descriptor { 0 } else { length });
    (parts, arguments)
}
