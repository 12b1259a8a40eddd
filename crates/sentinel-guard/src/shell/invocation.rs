//! Evaluates one program call, including any command that the program runs in turn.

use super::{
    STEP_COST, ShellAnalyzer, StdinValue,
    options::ParsedArguments,
    value::{AbstractValue, UNKNOWN_MARKER, ValueOrigin, merge_origins, quote_for_message},
};
use crate::{
    check::program_spec::{ProgramRole, ProgramSpec},
    effects::FileAccessKind,
    rules::GUARD_RULES,
    violation::ViolationCode,
};

/// A program call whose arguments are expanded and parsed.
pub(crate) struct ProgramInvocation<'a> {
    /// The program's name, with its subcommand if `config/guards.toml` lists one, as in `git:rm`.
    pub name: &'a str,
    /// How the program uses its operands and options.
    pub program: &'a ProgramSpec,
    /// The words after `name`, before option parsing.
    pub words: &'a [AbstractValue],
    pub arguments: ParsedArguments,
    pub input: StdinValue<'a>,
}

/// Returns the lower-case base name of `word`, without `.exe` or a version suffix such as that of `python3.12`.
pub(crate) fn normalize_program_name(word: &str) -> String {
    let name = word.rsplit('/').next().unwrap_or(word).to_lowercase();
    let name = name.trim_suffix(".exe");
    let unversioned = name.trim_end_matches(|character: char| character.is_ascii_digit() || character == '.');
    if ["python", "pip", "perl", "ruby", "php"].contains(&unversioned) { unversioned } else { name }.into()
}

impl ShellAnalyzer<'_> {
    /// Evaluates the argument vector `words`, which may name a function, a script written earlier or a program.
    pub(super) fn eval_call(&mut self, words: &[AbstractValue], input: StdinValue) -> AbstractValue {
        let Some((first, rest)) = words.split_first() else { return AbstractValue::default() };
        let size: usize = words.iter().map(|word| word.text.len() + STEP_COST / 4).sum();
        if !self.consume_fuel(size + input.map_or(0, |input| input.text.len())) || self.reject_untrusted_code(first) {
            return AbstractValue::unknown(first.origin);
        }

        let name = normalize_program_name(&first.text);
        if name.contains(UNKNOWN_MARKER)
            || name != "[" && name.contains(['*', '?', '['])
            || ["{", "}"].contains(&&*name)
        {
            let message =
                format!("The program {} cannot be determined before the command runs.", quote_for_message(&first.text));
            self.effects.add_violation(ViolationCode::ProgramUnknown.require_approval(message));
            return AbstractValue::unknown(merge_origins(words.iter().chain(input)));
        }

        if let Some(body) = self.functions.remove(&first.text) {
            let caller_arguments = self.state.positional_arguments.replace(words.into());
            self.eval_script(&AbstractValue::from_text(&body), input);
            self.state.positional_arguments = caller_arguments;
            self.functions.insert(first.text.clone(), body);
        }
        if let Some(content) = self.get_file_content(first)
            && first.text.contains('/')
        {
            self.eval_written_executable(&content, words, input);
        }
        self.run_nested(|analyzer| analyzer.eval_program(&name, rest, input))
    }

    /// Records a call to the program `name` with the arguments `words`, and evaluates it.
    fn eval_program(&mut self, name: &str, words: &[AbstractValue], input: StdinValue) -> AbstractValue {
        let default_spec = ProgramSpec::default();
        let mut full_name = name.to_owned();
        let mut program = GUARD_RULES.find_program(name).unwrap_or(&default_spec);
        let mut rest = words.to_vec();
        let mut directories = Vec::new();

        // Descend into subcommands for as long as the table lists them.
        loop {
            let leading = ParsedArguments::parse(program, &rest, true);
            let Some((first, after)) = leading.operands.split_first() else { break };
            let Some(subcommand) = GUARD_RULES.find_program(&format!("{full_name}:{}", first.text)) else { break };
            directories.extend(leading.get_values(&program.chdir_options).cloned());
            full_name = format!("{full_name}:{}", first.text);
            program = subcommand;
            rest = after.to_vec();
        }

        if program.role == ProgramRole::Tar
            && let Some(first) = rest.first_mut().filter(|first| !first.text.starts_with('-'))
        {
            // Rewrite the traditional `tar cfz FILE` as `tar -czf FILE`, so that `-f` takes the next word.
            first.text = format!("-{}{}", first.text.replace('f', ""), if first.text.contains('f') { "f" } else { "" });
        }
        let arguments = ParsedArguments::parse(program, &rest, program.role.runs_another_program());
        directories.extend(arguments.get_values(&program.chdir_options).cloned());

        let is_matchable =
            |word: &&AbstractValue| !program.has_text_arguments || !word.text.contains(char::is_whitespace);
        let argv: Vec<_> = [name.to_owned()]
            .into_iter()
            .chain(words.iter().filter(is_matchable).map(|word| word.text.clone()))
            .collect();
        let build_text =
            || argv[1..].iter().chain(input.map(|input| &input.text)).cloned().collect::<Vec<_>>().join(" ");
        for violation in GUARD_RULES.find_text_violations(name, build_text) {
            self.effects.add_violation(violation);
        }

        let call = ProgramInvocation { name: &full_name, program, words: &rest, arguments, input };
        let is_decoder = GUARD_RULES.decoders.iter().any(|pattern| pattern.matches(&argv));
        self.effects.calls.insert(argv);
        let run = |analyzer: &mut Self| {
            for directory in &directories {
                analyzer.change_directory(directory);
            }
            let output = analyzer.dispatch_by_role(&call);
            let output =
                if is_decoder { AbstractValue::unknown(output.origin.max(ValueOrigin::Decoded)) } else { output };
            for file in call.arguments.get_values(&program.write_options) {
                analyzer.record_write(file, &output);
            }
            output
        };
        if directories.is_empty() { run(self) } else { self.run_in_subshell(run) }
    }

    /// Evaluates `call` according to its [`ProgramRole`]. Output that is not fully known inherits the origin of the
    /// inputs.
    fn dispatch_by_role(&mut self, call: &ProgramInvocation) -> AbstractValue {
        let ProgramInvocation { program, arguments, input, .. } = call;
        let file_contents: Vec<_> = arguments
            .get_values(&program.read_options)
            .map(|file| self.record_read(file, FileAccessKind::Read))
            .collect();
        let input_origin = merge_origins(call.words.iter().chain(*input).chain(&file_contents));
        if let Some(output) = self.eval_builtin(call) {
            return output;
        }

        let output = match program.role {
            _ if arguments.has_any_option(&program.noop_options) => AbstractValue::unknown(input_origin),
            ProgramRole::Wrapper => self.eval_wrapper(call),
            ProgramRole::Xargs => self.eval_xargs(call),
            ProgramRole::Find => self.eval_find(call),
            ProgramRole::Eval => {
                self.eval_script(&AbstractValue::join(arguments.split_operands(program).1, " "), *input)
            }
            ProgramRole::Script => {
                self.run_in_subshell(|analyzer| analyzer.eval_code_or_stdin(&arguments.operands, None))
            }
            ProgramRole::Remote => {
                self.eval_network_client(call);
                let command = arguments.split_operands(program).1;
                self.run_in_subshell(|analyzer| analyzer.eval_code_or_stdin(command, *input));
                AbstractValue::unknown(ValueOrigin::Downloaded)
            }
            ProgramRole::Shell if ["source", "."].contains(&call.name) => self.eval_shell(call),
            ProgramRole::Shell => self.run_in_subshell(|analyzer| analyzer.eval_shell(call)),
            ProgramRole::Interpreter => self.eval_interpreter(call),
            _ => self.eval_operands(call),
        };
        if output.is_known() { output } else { AbstractValue { origin: output.origin.max(input_origin), ..output } }
    }

    /// Evaluates the command that a wrapper such as `env` or `sudo` runs.
    fn eval_wrapper(&mut self, call: &ProgramInvocation) -> AbstractValue {
        let ProgramInvocation { program, arguments, input, .. } = call;
        let command = arguments.split_operands(program).1;
        if let Some(code) = arguments.get_values(&program.script_options).last() {
            let words = [std::slice::from_ref(code), if call.name == "env" { command } else { &[] }].concat();
            return self.run_in_subshell(|analyzer| analyzer.eval_script(&AbstractValue::join(&words, " "), *input));
        }

        let is_assignment = |word: &AbstractValue| word.text == "-" || word.text == "--" || word.text.contains('=');
        let (assignments, command) = command.split_at(command.iter().take_while(|word| is_assignment(word)).count());
        let run = |analyzer: &mut Self| {
            for assignment in assignments {
                if let Some((name, value)) = assignment.text.split_once('=') {
                    analyzer.set_variable(name, assignment.with_text(value));
                }
            }
            match command {
                [] if call.name == "env" => AbstractValue::unknown(ValueOrigin::Environment),
                // Without a command, `sudo -s` and `su` execute their standard input.
                [] => analyzer.eval_code_or_stdin(&[], *input),
                _ => analyzer.eval_call(command, *input),
            }
        };
        if assignments.is_empty() { run(self) } else { self.run_in_subshell(run) }
    }

    /// Evaluates the command that `xargs` builds from its standard input.
    fn eval_xargs(&mut self, call: &ProgramInvocation) -> AbstractValue {
        let input = call.input.cloned().unwrap_or_else(|| AbstractValue::unknown(ValueOrigin::Local));
        let command = match &call.arguments.operands[..] {
            [] => &[AbstractValue::from_text("echo")],
            command => command,
        };
        let has_braces = command.iter().any(|word| word.text.contains("{}"));
        let placeholder =
            call.arguments.get_value("-I").map(|placeholder| placeholder.text.as_str()).or(has_braces.then_some("{}"));
        let is_separator = |character: char| {
            character == '\0' || character == '\n' || placeholder.is_none() && character.is_whitespace()
        };

        let items = input.text.split(is_separator).filter(|item| !item.is_empty());
        let items: Vec<_> = items.map(|item| input.with_text(item.trim_matches(['"', '\'']))).collect();
        match placeholder {
            Some(placeholder) => self.eval_for_each_item(command, placeholder, &items),
            None => self.run_in_subshell(|analyzer| analyzer.eval_call(&[command, &items].concat(), None)),
        }
    }

    /// Evaluates `command` once for each of `items`, substituting the item for `placeholder`.
    pub(super) fn eval_for_each_item(
        &mut self,
        command: &[AbstractValue],
        placeholder: &str,
        items: &[AbstractValue],
    ) -> AbstractValue {
        let mut output = AbstractValue::default();
        for item in items {
            let get_substituted_length =
                |word: &AbstractValue| word.text.len() + word.text.matches(placeholder).count() * item.text.len();
            if self.fuel == 0 || !self.consume_fuel(command.iter().map(get_substituted_length).sum()) {
                break;
            }
            let substituted = command.iter().map(|word| {
                if word.text.contains(placeholder) {
                    AbstractValue {
                        text: word.text.replace(placeholder, &item.text),
                        origin: word.origin.max(item.origin),
                    }
                } else {
                    word.clone()
                }
            });
            let substituted: Vec<_> = substituted.collect();
            output.push(&self.run_in_subshell(|analyzer| analyzer.eval_call(&substituted, None)));
        }
        output
    }
}
