//! Separates a program's options from its operands, using its entry in `config/guards.toml`.

use super::value::AbstractValue;
use crate::check::program_spec::{ProgramRole, ProgramSpec, WordList};

/// The arguments of one program call.
#[derive(Default)]
pub(crate) struct ParsedArguments {
    /// The name and value of each option, in command-line order.
    options: Vec<(String, Option<AbstractValue>)>,
    pub(crate) operands: Vec<AbstractValue>,
}

impl ParsedArguments {
    /// Parses `words` as arguments of `program`. With `stop_at_operand`, the first operand after the skipped ones ends
    /// the options, as it does for a program that runs another program.
    pub(crate) fn parse(program: &ProgramSpec, words: &[AbstractValue], stop_at_operand: bool) -> Self {
        let mut parsed = Self::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let text = word.text.as_str();
            let is_option = text.len() > 1
                && (text.starts_with('-') || program.role == ProgramRole::Shell && text.starts_with('+'));
            let assignment = text
                .split_once('=')
                .filter(|(name, _)| name.starts_with("--") || takes_value(program, &format!("{name}=")));
            if text == "--" {
                break;
            } else if let Some((name, value)) = assignment {
                let name = if is_option { name.into() } else { format!("{name}=") };
                parsed.options.push((name, Some(word.with_text(value))));
            } else if is_option && (text.starts_with("--") || takes_value(program, text)) {
                let value = if takes_value(program, text) { words.next().cloned() } else { None };
                parsed.options.push((text.into(), value));
            } else if is_option {
                parsed.parse_short_options(program, word, &mut words);
            } else {
                parsed.operands.push(word.clone());
                if stop_at_operand && parsed.operands.len() > program.skipped_operand_count {
                    break;
                }
            }
        }
        parsed.operands.extend(words.cloned());
        parsed
    }

    /// Parses a cluster such as `-xzf`. An option that takes a value consumes the rest of `word`, or else the next of
    /// `remaining_words`.
    fn parse_short_options(
        &mut self,
        program: &ProgramSpec,
        word: &AbstractValue,
        remaining_words: &mut std::slice::Iter<AbstractValue>,
    ) {
        for (offset, letter) in word.text.char_indices().skip(1) {
            let name = format!("-{letter}");
            if takes_value(program, &name) {
                let rest = &word.text[offset + letter.len_utf8()..];
                let value = if rest.is_empty() { remaining_words.next().cloned() } else { Some(word.with_text(rest)) };
                self.options.push((name, value));
                return;
            }
            self.options.push((name, None));
        }
    }

    pub(crate) fn has_any_option(&self, names: &WordList) -> bool {
        names.iter().any(|name| self.has_option(name))
    }

    /// Returns whether the option `name` is present. A long option may be abbreviated.
    pub(crate) fn has_option(&self, name: &str) -> bool {
        self.options.iter().any(|(option, _)| {
            option == name || option.len() > 2 && option.starts_with("--") && name.starts_with(option)
        })
    }

    /// Returns the values of all options listed in `names`.
    pub(crate) fn get_values<'a>(&'a self, names: &'a WordList) -> impl Iterator<Item = &'a AbstractValue> {
        self.options.iter().filter(|(name, _)| names.contains(name)).filter_map(|(_, value)| value.as_ref())
    }

    /// Returns the value of the last occurrence of the option `name`.
    pub(crate) fn get_value(&self, name: &str) -> Option<&AbstractValue> {
        self.options.iter().rfind(|(option, _)| option == name)?.1.as_ref()
    }

    /// Returns the values of the `--name=value` options that `program` does not list.
    pub(crate) fn get_unknown_option_values<'a>(
        &'a self,
        program: &'a ProgramSpec,
    ) -> impl Iterator<Item = &'a AbstractValue> {
        self.options.iter().filter(|(name, _)| !takes_value(program, name)).filter_map(|(_, value)| value.as_ref())
    }

    /// Splits the operands into the leading ones that are not files, such as a pattern, and the rest.
    pub(crate) fn split_operands(&self, program: &ProgramSpec) -> (&[AbstractValue], &[AbstractValue]) {
        self.operands.split_at(if self.has_any_option(&program.operand_replacing_options) {
            0
        } else {
            program.skipped_operand_count.min(self.operands.len())
        })
    }
}

fn takes_value(program: &ProgramSpec, name: &str) -> bool {
    let option_lists = [
        &program.value_options,
        &program.read_options,
        &program.upload_options,
        &program.write_options,
        &program.host_options,
        &program.script_options,
        &program.chdir_options,
        &program.target_directory_options,
    ];
    option_lists.iter().any(|options| options.contains(name))
}
