//! Analyzes code that a command passes to a shell or to another interpreter.

use super::{
    ShellAnalyzer, StdinValue,
    invocation::{ProgramInvocation, normalize_program_name},
    value::{AbstractValue, UNKNOWN_MARKER, ValueOrigin},
};
use crate::{
    check::program_spec::{ProgramRole, WordList},
    effects::FileAccessKind,
    rules::GUARD_RULES,
    violation::ViolationCode,
};

const STDIN_PATHS: [&str; 4] = ["-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0"];

impl ShellAnalyzer<'_> {
    /// Blocks `code` if it is downloaded or decoded, since nobody could have reviewed it. Returns whether it was
    /// blocked.
    pub(super) fn reject_untrusted_code(&mut self, code: &AbstractValue) -> bool {
        self.effects.add_violation(match code.origin {
            ValueOrigin::Downloaded => ViolationCode::DownloadRun.block("The command runs code that it downloads."),
            ValueOrigin::Decoded => ViolationCode::HiddenCode.block("The command runs code that it first decodes."),
            ValueOrigin::Local | ValueOrigin::Environment => return false,
        });
        true
    }

    /// Evaluates `words` as a script or, if there are none, evaluates `input` as one.
    pub(super) fn eval_code_or_stdin(&mut self, words: &[AbstractValue], input: StdinValue) -> AbstractValue {
        match (words, input) {
            ([], Some(code)) => self.eval_script(code, None),
            ([], None) => AbstractValue::default(),
            _ => self.eval_script(&AbstractValue::join(words, " "), input),
        }
    }

    /// Evaluates a call to a shell, whose script comes from an option, a file or standard input.
    pub(super) fn eval_shell(&mut self, call: &ProgramInvocation) -> AbstractValue {
        let ProgramInvocation { program, arguments, input, .. } = call;
        if let Some(code) = arguments.get_values(&program.script_options).last() {
            return self.eval_script(code, *input);
        }

        match arguments.operands.split_first() {
            Some((code, rest)) if arguments.has_option("-c") => {
                self.state.positional_arguments = Some(rest.into());
                // A command such as `sh -c "$(cat)"` reads its code from standard input.
                if let Some(input) = input
                    && code.text.starts_with(UNKNOWN_MARKER)
                {
                    self.reject_untrusted_code(input);
                }
                self.eval_script(code, *input)
            }
            Some((file, _)) if !arguments.has_option("-s") && !STDIN_PATHS.contains(&file.text.as_str()) => {
                if let Some(content) = self.read_script_file(file) {
                    self.state.positional_arguments = Some(arguments.operands.as_slice().into());
                    return self.eval_script(&content, *input);
                }
                self.record_possible_references(&arguments.operands[1..]);
                AbstractValue::unknown(ValueOrigin::Local)
            }
            _ => self.eval_code_or_stdin(&[], *input),
        }
    }

    /// Evaluates a call to an interpreter such as `python` or `awk`.
    pub(super) fn eval_interpreter(&mut self, call: &ProgramInvocation) -> AbstractValue {
        let ProgramInvocation { program, arguments, input, .. } = call;
        if call.name == "python"
            && arguments.has_option("-m")
            && let Some(option_index) = call.words.iter().position(|word| word.text == "-m")
        {
            return self.eval_call(&call.words[option_index + 1..], *input);
        }

        let (leading_operands, mut files) = arguments.split_operands(program);
        let mut code: Vec<_> = arguments.get_values(&program.script_options).chain(leading_operands).cloned().collect();
        let is_inline = !code.is_empty() || arguments.has_any_option(&program.operand_replacing_options);
        if !is_inline {
            match files.split_first() {
                Some((file, rest)) if !STDIN_PATHS.contains(&file.text.as_str()) => {
                    code.extend(self.read_script_file(file));
                    files = rest;
                }
                _ => code.extend(input.cloned()),
            }
        }

        for code in &code {
            self.scan_non_shell_code(call.name, code, *input);
        }
        if arguments.has_any_option(&program.in_place_options) {
            for file in files {
                self.record_access(file, FileAccessKind::Write);
            }
        } else if program.skipped_operand_count > 0 {
            for file in files {
                self.record_access(file, FileAccessKind::Read);
            }
        } else {
            self.record_possible_references(files.iter().chain(arguments.get_unknown_option_values(program)));
        }
        AbstractValue::unknown(ValueOrigin::Local)
    }

    /// Evaluates the `content` of a file that the command wrote earlier and now executes with the arguments `words`.
    pub(super) fn eval_written_executable(
        &mut self,
        content: &AbstractValue,
        words: &[AbstractValue],
        input: StdinValue,
    ) {
        let first_line = content.text.strip_prefix("#!").and_then(|text| text.lines().next()).unwrap_or_default();
        let is_interpreter = |name: &String| {
            GUARD_RULES.find_program(name).is_some_and(|program| program.role == ProgramRole::Interpreter)
        };
        match first_line.split_whitespace().map(normalize_program_name).find(is_interpreter) {
            Some(language) => self.scan_non_shell_code(&language, content, input),
            None => {
                self.run_in_subshell(|analyzer| {
                    analyzer.state.positional_arguments = Some(words.into());
                    analyzer.eval_script(content, input)
                });
            }
        }
    }

    /// Returns the content of the script `file` if the command wrote or downloads it. Existing scripts are not opened.
    fn read_script_file(&mut self, file: &AbstractValue) -> Option<AbstractValue> {
        if file.text.contains("://") {
            self.record_address(file);
            return Some(AbstractValue::unknown(ValueOrigin::Downloaded));
        }
        self.record_access(file, FileAccessKind::Read);
        self.get_file_content(file)
            .or_else(|| file.text.ends_with(UNKNOWN_MARKER).then(|| AbstractValue::unknown(file.origin)))
    }

    /// Scans `code` in another `language` without parsing it: applies the text rules, and then checks its string
    /// literals.
    fn scan_non_shell_code(&mut self, language: &str, code: &AbstractValue, input: StdinValue) {
        if self.reject_untrusted_code(code) {
            return;
        }
        if code.text.trim().chars().all(|character| character == UNKNOWN_MARKER) && !code.is_known() {
            self.effects.add_violation(
                ViolationCode::ProgramUnknown
                    .require_approval("The code that the command executes cannot be determined before it runs."),
            );
        }

        let mut names = code.text.split(|character: char| character.is_whitespace() || ";(".contains(character));
        if let Some(input) = input
            && names.any(|name| ["exec", "eval"].contains(&name))
        {
            self.reject_untrusted_code(input);
        }

        for violation in GUARD_RULES.find_text_violations(language, || code.text.clone()) {
            self.effects.add_violation(violation);
        }
        self.scan_string_literals(code);
    }

    /// Treats each string literal in `code` as a shell command, a written file or a possible path or URL, depending on
    /// the function that it is passed to.
    fn scan_string_literals(&mut self, code: &AbstractValue) {
        let mut rest = code.text.as_str();
        while self.fuel > 0
            && let Some(StringLiteral { before, text, after }) = find_string_literal(rest)
        {
            rest = after;
            let function = before.trim_end().trim_end_matches(['(', '[', ' ']);
            let is_call_to = |names: &WordList| names.iter().any(|name| function.ends_with(name));
            let is_opened_for_writing = function.ends_with("open")
                && find_next_argument(after).is_some_and(|mode| mode.text.contains(['w', 'a', '+']));

            if is_call_to(&GUARD_RULES.shell_functions) && before.trim_end().ends_with('[') {
                let mut words = vec![code.with_text(text)];
                while let Some(argument) = find_next_argument(rest) {
                    words.push(code.with_text(argument.text));
                    rest = argument.after;
                }
                self.run_in_subshell(|analyzer| analyzer.eval_call(&words, None));
            } else if is_call_to(&GUARD_RULES.shell_functions) {
                self.run_in_subshell(|analyzer| analyzer.eval_script(&code.with_text(text), None));
            } else if is_call_to(&GUARD_RULES.write_functions) || is_opened_for_writing {
                self.record_access(&code.with_text(text), FileAccessKind::Write);
            } else if !text.contains(['*', '?', '[']) || text.contains("://") {
                self.record_possible_references([&code.with_text(text)]);
            }
        }
    }
}

/// A quoted string, with the source code on either side of its quotes.
struct StringLiteral<'a> {
    before: &'a str,
    text: &'a str,
    after: &'a str,
}

fn find_string_literal(code: &str) -> Option<StringLiteral<'_>> {
    let start = code.find(['"', '\''])?;
    let (text, after) = code[start + 1..].split_once(&code[start..=start])?;
    Some(StringLiteral { before: &code[..start], text, after })
}

/// Returns the first string literal in `code` if only a comma precedes it.
fn find_next_argument(code: &str) -> Option<StringLiteral<'_>> {
    find_string_literal(code).filter(|literal| literal.before.trim() == ",")
}
