//! Recognizes simple commands whose exit status does not depend on the project's files.

use std::sync::LazyLock;

use serde::Deserialize;

use super::shell::{ShellWord, SimpleCommand};

/// The contents of `config/commands.toml`.
#[derive(Deserialize)]
struct KnownCommands {
    /// Programs that are assumed to succeed with any arguments.
    #[serde(rename = "passing")]
    always_passing: Vec<String>,
    /// Programs that are assumed to succeed unless an operand is a file that may be missing.
    filters: Vec<String>,
    /// Paths that exist regardless of the project.
    #[serde(rename = "always_there")]
    always_present_paths: Vec<String>,
    /// Environment variables that every shell sets.
    #[serde(rename = "always_set")]
    always_set_variables: Vec<String>,
    /// Development tools whose help or version output does not depend on the project.
    tools: Vec<String>,
    /// Programs that run code from an argument or from standard input.
    interpreters: Vec<String>,
    /// Statements of inline code that cannot fail, written without white space.
    #[serde(rename = "idle")]
    noop_statements: Vec<String>,
}

static KNOWN_COMMANDS: LazyLock<KnownCommands> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../../config/commands.toml")).expect("config/commands.toml is valid")
});

fn is_listed(list: &[String], word: &str) -> bool {
    list.iter().any(|entry| entry == word)
}

/// Returns whether `call` passes, or `None` if that may depend on the project.
pub(crate) fn evaluate_constant_command(call: SimpleCommand) -> Option<bool> {
    let program = strip_python_version(call.program);
    let arguments = call.argument_texts();
    let is_literal = call.arguments.iter().all(|word| word.is_literal);
    let passes = match (program, arguments.as_slice()) {
        ("false", _) => return Some(false),
        ("test" | "[", _) => return evaluate_test_expression(call.arguments),
        ("wait", []) => true,
        _ if is_listed(&KNOWN_COMMANDS.always_passing, program) => true,
        _ if !is_literal => false,
        _ if is_listed(&KNOWN_COMMANDS.filters, program) => {
            let is_option_or_number = |text: &&str| text.starts_with('-') || text.parse::<i64>().is_ok();
            !(program == "sort" && arguments.iter().any(|text| text.contains(['c', 'C'])))
                && arguments
                    .iter()
                    .all(|text| is_option_or_number(text) || is_listed(&KNOWN_COMMANDS.always_present_paths, text))
        }
        ("find", [".", rest @ ..]) => !rest.iter().any(|text| text.starts_with("-exec")),
        ("git", ["status" | "log" | "diff" | "branch", options @ ..]) => {
            options.iter().all(|text| text.starts_with('-') && !["--exit-code", "--quiet", "--check"].contains(text))
        }
        ("which" | "type", [tool]) | ("command", ["-v", tool]) => {
            is_tool(tool) || is_listed(&KNOWN_COMMANDS.always_passing, tool)
        }
        ("python", ["-m", tool, rest @ ..]) | ("npx", [tool, rest @ ..]) if is_tool(tool) => {
            is_help_or_version_query(tool, rest)
        }
        (_, [options @ .., "-c" | "-e" | "-E" | "-p" | "-r" | "--eval" | "eval", code])
            if is_listed(&KNOWN_COMMANDS.interpreters, program) =>
        {
            options.iter().all(|option| option.len() == 2 && option.starts_with('-')) && is_noop_program(code)
        }
        // An interpreter without a script or standard input exits successfully.
        (_, [] | ["/dev/null"]) if is_listed(&KNOWN_COMMANDS.interpreters, program) => true,
        _ => is_tool(program) && is_help_or_version_query(program, &arguments),
    };
    passes.then_some(true)
}

/// Returns whether `call` is an interpreter, which can fail because of its standard input.
pub(crate) fn executes_stdin(call: SimpleCommand) -> bool {
    is_listed(&KNOWN_COMMANDS.interpreters, strip_python_version(call.program))
}

/// Maps a versioned name such as `python3.12` to `python`, and returns any other `program` unchanged.
pub(crate) fn strip_python_version(program: &str) -> &str {
    let is_python =
        program.trim_end_matches(|character: char| character.is_ascii_digit() || character == '.') == "python";
    if is_python { "python" } else { program }
}

fn is_tool(program: &str) -> bool {
    is_listed(&KNOWN_COMMANDS.tools, program) || is_listed(&KNOWN_COMMANDS.interpreters, strip_python_version(program))
}

fn is_help_or_version_query(tool: &str, arguments: &[&str]) -> bool {
    match arguments {
        ["--version" | "-version" | "-V" | "--help" | "-h"] => true,
        ["-v"] => ["node", "npm", "pnpm", "yarn", "ruby", "perl", "php", "gcc", "make", "tsc"].contains(&tool),
        ["version" | "help"] => ["cargo", "go", "git", "docker"].contains(&tool),
        // After `--`, `run`, `exec` or `start`, the option belongs to another program.
        [before @ .., "--version" | "--help"] => {
            is_listed(&KNOWN_COMMANDS.tools, tool)
                && tool != "npx"
                && !before.iter().any(|text| ["--", "run", "exec", "start"].contains(text))
        }
        _ => false,
    }
}

/// Returns whether the inline program `code` only prints literals and exits successfully.
fn is_noop_program(code: &str) -> bool {
    code.split([';', '\n']).all(|statement| {
        let statement: String = statement.split_whitespace().collect();
        let printed = ["print", "console.log", "puts", "echo"].iter().find_map(|print| statement.strip_prefix(print));
        let value = printed.unwrap_or(&statement).trim_start_matches('(').trim_end_matches(')');
        let is_quoted = |quote| {
            let inside = value.strip_circumfix(quote, quote);
            inside.is_some_and(|inside| !inside.contains([quote, '{']))
        };
        is_listed(&KNOWN_COMMANDS.noop_statements, &statement)
            || statement.starts_with('#')
            || value.bytes().all(|byte| byte.is_ascii_digit())
            || is_quoted('\'')
            || is_quoted('"')
    })
}

/// Returns the result of a `test` expression that only compares literals or checks a variable that every shell sets.
/// Returns `None` for any other expression.
pub(crate) fn evaluate_test_expression(words: &[ShellWord]) -> Option<bool> {
    if tests_always_set_variable(words) {
        return Some(true);
    }
    let arguments: Vec<_> =
        words.iter().map(|word| word.is_literal.then_some(word.text.as_str())).collect::<Option<_>>()?;
    let arguments = arguments.trim_suffix(&["]"]);
    let mut any_alternative_holds = false;
    for alternative in arguments.split(|text| ["-o", "||"].contains(text)) {
        let mut all_terms_hold = true;
        for term in alternative.split(|text| ["-a", "&&"].contains(text)) {
            all_terms_hold &= evaluate_test_term(term)?;
        }
        any_alternative_holds |= all_terms_hold;
    }
    Some(any_alternative_holds)
}

/// Returns whether `words` is a test such as `-n "$HOME"`.
fn tests_always_set_variable(words: &[ShellWord]) -> bool {
    let words: Vec<_> = words.iter().filter(|word| word.text != "]").collect();
    let variable = match words[..] {
        [variable] => variable,
        [option, variable] if ["-n", "-d", "-e"].contains(&&*option.text) => variable,
        _ => return false,
    };
    if variable.is_literal {
        return false;
    }
    let name = variable.text.strip_prefix('$');
    name.is_some_and(|name| is_listed(&KNOWN_COMMANDS.always_set_variables, name.trim_matches(['{', '}'])))
}

/// Evaluates one possibly negated term of a `test` expression, or returns `None` if its result is not constant.
fn evaluate_test_term(arguments: &[&str]) -> Option<bool> {
    let negation_count = arguments.iter().take_while(|text| **text == "!").count();
    let is_true = match arguments[negation_count..] {
        [] => false,
        [text] | ["-n", text] => !text.is_empty(),
        ["-z", text] => text.is_empty(),
        ["-e" | "-d" | "-r" | "-w" | "-x" | "-f", path] if is_listed(&KNOWN_COMMANDS.always_present_paths, path) => {
            true
        }
        [left, "=" | "==", right] => left == right,
        [left, "!=", right] => left != right,
        [left, operator, right] => {
            let order = left.parse::<i64>().ok()?.cmp(&right.parse().ok()?);
            match operator {
                "-eq" => order.is_eq(),
                "-ne" => order.is_ne(),
                "-lt" | "<" => order.is_lt(),
                "-le" | "<=" => order.is_le(),
                "-gt" | ">" => order.is_gt(),
                "-ge" | ">=" => order.is_ge(),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some(is_true ^ (negation_count % 2 == 1))
}
