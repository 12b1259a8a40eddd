//! Evaluates `find` and the commands whose output or effect on the shell can be computed statically.

use super::{
    ShellAnalyzer,
    invocation::ProgramInvocation,
    paths::GLOBSTAR,
    value::{AbstractValue, UNKNOWN_MARKER, ValueOrigin, expand_escapes, merge_origins},
};
use crate::effects::FileAccessKind;

/// The `find` tests that select an unknown subset of the files.
const FIND_FILTER_TESTS: [&str; 12] = [
    "-path", "-ipath", "-regex", "-iregex", "-mtime", "-mmin", "-atime", "-ctime", "-newer", "-size", "-empty",
    "-xtype",
];

impl ShellAnalyzer<'_> {
    /// Returns the output of `call`, or `None` if it is not one of the commands modelled here.
    pub(super) fn eval_builtin(&mut self, call: &ProgramInvocation) -> Option<AbstractValue> {
        let arguments = &call.arguments;
        let operands = &call.arguments.operands;
        let with_newline = |value: AbstractValue| Some(value.with_text(format!("{}\n", value.text)));
        match call.name {
            "cd" | "pushd" => self.change_directory(operands.first().unwrap_or(&AbstractValue::from_text("~"))),
            "popd" => self.state.working_directory = None,
            "true" | "false" | ":" | "exit" | "return" => {}
            "shift" => self.state.positional_arguments = None,
            "set" if call.words.is_empty() => return Some(AbstractValue::unknown(ValueOrigin::Environment)),
            "set" if call.words.iter().any(|word| word.text == "--") => self.state.positional_arguments = None,
            "printenv" => return Some(AbstractValue::unknown(ValueOrigin::Environment)),
            "read" | "mapfile" | "readarray" => {
                let input = call.input.cloned().unwrap_or_else(|| AbstractValue::unknown(ValueOrigin::Local));
                let is_single_value = operands.len() == 1 && input.text.lines().count() == 1;
                let value = if is_single_value {
                    input.with_text(input.text.trim())
                } else {
                    AbstractValue::unknown(input.origin)
                };
                for name in operands {
                    self.set_variable(&name.text, value.clone());
                }
            }
            "alias" => {
                for word in operands {
                    let Some((name, code)) = word.text.split_once('=') else { continue };
                    self.run_in_subshell(|analyzer| analyzer.eval_script(&word.with_text(code), None));
                    self.functions.insert(name.into(), format!("{code} \"$@\""));
                }
            }
            "echo" => {
                let is_option = |word: &&AbstractValue| ["-n", "-e", "-E", "-ne", "-en"].contains(&word.text.as_str());
                let text = AbstractValue::join(&call.words[call.words.iter().take_while(is_option).count()..], " ");
                return with_newline(if arguments.has_option("-e") {
                    text.with_text(expand_escapes(&text.text))
                } else {
                    text
                });
            }
            "printf" => {
                let text = eval_printf(operands);
                let Some(name) = arguments.get_value("-v") else { return Some(text) };
                self.set_variable(&name.text, text);
            }
            "ls" if !operands.is_empty() && call.words.iter().all(|word| word.text.starts_with("*.")) => {
                return with_newline(AbstractValue::join(operands, "\n"));
            }
            "pwd" => return with_newline(self.expand_variable("PWD")),
            "which" => return with_newline(AbstractValue::join(operands, "\n")),
            "command" if arguments.has_option("-v") => return with_newline(AbstractValue::join(operands, "\n")),
            "git:rev-parse" if arguments.has_option("--show-toplevel") => {
                return with_newline(self.expand_variable("CLAUDE_PROJECT_DIR"));
            }
            "mktemp" => {
                let generated_path =
                    format!("{}/tmp.{}", self.expand_variable("TMPDIR").text, self.written_files.len());
                let path = match operands.first() {
                    Some(template) if !arguments.has_option("-t") => template.clone(),
                    _ => AbstractValue::from_text(generated_path),
                };
                self.record_write(&path, &AbstractValue::default());
                return with_newline(path);
            }
            _ => return None,
        }
        Some(AbstractValue::default())
    }

    /// Records the actions of a `find` call, and returns glob patterns that cover the paths it prints.
    pub(super) fn eval_find(&mut self, call: &ProgramInvocation) -> AbstractValue {
        let is_leading_option = |word: &&AbstractValue| ["-H", "-L", "-P", "-E"].contains(&word.text.as_str());
        let words = &call.words[call.words.iter().take_while(is_leading_option).count()..];
        let (roots, mut rest) =
            words.split_at(words.iter().take_while(|word| !word.text.starts_with(['-', '(', '!'])).count());
        let roots = if roots.is_empty() { &[AbstractValue::from_text(".")] } else { roots };
        let mut names = Vec::new();
        let mut is_negated = false;

        while let Some((word, following_words)) = rest.split_first()
            && self.consume_fuel(roots.len() * (names.len() + 1))
        {
            rest = following_words;
            match (word.text.as_str(), following_words.first()) {
                ("-name" | "-iname", Some(name)) if !is_negated && name.text != "*" => names.push(name.text.clone()),
                (test, _) if FIND_FILTER_TESTS.contains(&test) && !is_negated && names.is_empty() => {
                    names.push(format!("{UNKNOWN_MARKER}_"))
                }
                ("-prune", Some(next)) if next.text == "-o" => names.clear(),
                ("-delete", _) => {
                    for path in &build_find_globs(roots, &names) {
                        self.record_access(path, FileAccessKind::Delete);
                    }
                }
                ("-fprint" | "-fprint0" | "-fprintf" | "-fls", Some(file)) => {
                    self.record_access(file, FileAccessKind::Write)
                }
                ("-exec" | "-execdir" | "-ok" | "-okdir", _) => {
                    let length = following_words.iter().take_while(|word| word.text != ";" && word.text != "+").count();
                    let command = &following_words[..length];
                    rest = &following_words[length..];
                    self.eval_for_each_item(command, "{}", &build_find_globs(roots, &names));
                }
                _ => {}
            }
            is_negated = ["!", "-not"].contains(&word.text.as_str());
        }

        if self.fuel > 0 {
            AbstractValue::join(&build_find_globs(roots, &names), "\n")
        } else {
            AbstractValue::unknown(ValueOrigin::Local)
        }
    }
}

/// Returns a glob for each of `names` below each of `roots`. With no names, a glob matches everything below its root.
fn build_find_globs(roots: &[AbstractValue], names: &[String]) -> Vec<AbstractValue> {
    let mut globs = Vec::new();
    for root in roots {
        if names.is_empty() {
            globs.push(root.with_text(format!("{}/{GLOBSTAR}", root.text)));
        }
        globs.extend(names.iter().map(|name| root.with_text(format!("{}/{GLOBSTAR}/{name}", root.text))));
    }
    globs
}

/// Returns the output of `printf`. If a format other than `%s\n` is reused for extra arguments, the rest is unknown.
fn eval_printf(operands: &[AbstractValue]) -> AbstractValue {
    let Some((format, arguments)) = operands.split_first() else { return AbstractValue::default() };
    let format = expand_escapes(&format.text);
    let mut arguments = arguments.iter();
    let mut parts = format.split('%');
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match (part.strip_prefix('s'), arguments.next()) {
            (Some(rest), argument) => text.extend([argument.map_or("", |argument| &argument.text), rest]),
            (None, _) => text.extend([UNKNOWN_MARKER.encode_utf8(&mut [0; 4]), part.get(1..).unwrap_or_default()]),
        }
    }

    match format.as_str() {
        "%s\n" => {
            for argument in arguments {
                text.extend([&argument.text, "\n"]);
            }
        }
        _ => text.extend(arguments.next().map(|_| UNKNOWN_MARKER)),
    }
    AbstractValue { text, origin: merge_origins(operands) }
}
