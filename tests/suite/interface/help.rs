//! Pins every command, argument, flag, possible value, default and environment variable in the help, without prose.

use std::{collections::BTreeSet, sync::LazyLock};

use regex::Regex;

use super::{read_list, snapshot::assert_snapshot};
use crate::support::binary::TestHome;

const GLOBAL_FLAGS: [&str; 5] = ["--home ", "--policy ", "--project ", "--json", "-h, --help"];

/// The short help of every command and subcommand, paired with its name.
pub(crate) static HELP_PAGES: LazyLock<Vec<(String, String)>> = LazyLock::new(|| {
    let home = TestHome::empty();
    let commands = home.run_json(&["commands"]);
    let mut pending: Vec<String> =
        commands.as_array().unwrap().iter().map(|command| command["name"].as_str().unwrap().into()).collect();
    let mut pages = Vec::new();
    while let Some(command) = pending.pop() {
        let arguments: Vec<_> = command.split(' ').chain(["-h"]).collect();
        let page = home.run(&arguments).assert_exit_code(0).stdout;
        pending.extend(parse_subcommands(&page).map(|name| format!("{command} {name}")));
        pages.push((command, page));
    }
    pages
});

#[test]
fn help_matches_snapshot() {
    let mut lines = BTreeSet::new();
    for (command, page) in HELP_PAGES.iter() {
        let usage = page.split("\n\n").find(|paragraph| paragraph.starts_with("Usage:")).unwrap();
        lines.insert(format!("{command} | {}", usage.split_whitespace().collect::<Vec<_>>().join(" ")));
        for argument in parse_arguments(page) {
            let is_global = GLOBAL_FLAGS.iter().any(|flag| argument.starts_with(flag));
            lines.insert(format!("{} | {argument}", if is_global { "*" } else { command }));
        }
    }
    assert_snapshot("help", &lines);
}

#[test]
fn aliases_that_the_help_omits_are_accepted() {
    let home = TestHome::empty();
    for line in read_list("aliases.txt") {
        let output = home.run(&line.split(' ').chain(["-h"]).collect::<Vec<_>>());
        assert_eq!(output.exit_code, Some(0), "`sentinel {line}` was rejected: {}", output.stderr);
    }
}

fn parse_subcommands(page: &str) -> impl Iterator<Item = &str> {
    let section = page.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    section
        .filter_map(|line| line.strip_prefix("  ")?.split(' ').next())
        .filter(|name| !name.is_empty() && *name != "help")
}

/// Returns the syntax of each argument and flag in `page`, followed by its annotations.
///
/// A default that contains a space is a description, and is omitted.
fn parse_arguments(page: &str) -> Vec<String> {
    // Matches one argument or flag of a help page. Group 1 is its syntax, and group 2 is its description.
    static ENTRY: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"(?m)^(?: {2}| {6})([-<\[]\S*(?: \S+)*)(.*(?:\n {7,}.*)*)").unwrap());
    static ANNOTATION: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\[default: \S+?\]|\[(possible values|alias|aliases): [^\]]+\]|env: \w+|SENTINEL_\w+").unwrap()
    });
    let entries = ENTRY.captures_iter(page).map(|entry| {
        let description = entry[2].split_whitespace().collect::<Vec<_>>().join(" ");
        let annotations: BTreeSet<_> =
            ANNOTATION.find_iter(&description).map(|annotation| annotation.as_str()).collect();
        annotations.into_iter().fold(entry[1].to_owned(), |line, annotation| line + " " + annotation)
    });
    entries.collect()
}
