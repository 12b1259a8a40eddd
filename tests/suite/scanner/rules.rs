//! Tests of custom scan rules, and of the phrase lists that `scan --prose` checks documents against.

use super::format_rows;
use crate::support::project::TestProject;

const CUSTOM_RULES: &str = r#"
title = "ours"
[extend]
useDefault = true
path = "base.toml"
disabledRules = ["world-writable"]

[[rules]]
id = "acme"
description = "An Acme key"
regex = '(pin|key) (\w{8})'
secretGroup = 2
entropy = 2
keywords = ["ACME"]
tags = ["ours"]
[[rules.allowlists]]
condition = "AND"
paths = ['^docs/']
stopwords = ["DEMO"]
[[rules.allowlists]]
regexTarget = "line"
regexes = ['\${UNSET}']

[[rules]]
id = "env-file"
allowlist.paths = ['^public/']

[allowlist]
paths = ['^vendor/']
"#;

#[test]
fn gitleaks_rules_extend_builtin_rules() {
    let project = TestProject::with_files(&[
        ("team/rules.toml", CUSTOM_RULES),
        ("team/base.toml", "[[rules]]\nid = 'dump'\npath = '\\.dump$'\nseverity = 'low'\n"),
        ("a.sh", "key 1234demo\nkey aaaaaaaa\nkey 12345678 ${UNSET}\nchmod 777 a\n# for Acme"),
        ("docs/b", "acme\nkey 1234demo\npin 87654321"),
        ("unannounced", "key 12345678"),
        ("vendor/c", "acme key 12345678"),
        ("public/.env", ""),
        (".env", ""),
        ("d.dump", ""),
    ]);
    assert_eq!(
        format_rows(
            &project.run_json(&["scan", "--rules", "team/rules.toml"])["findings"],
            &["rule", "path", "line", "excerpt"]
        ),
        ["env-file .env null ", "acme a.sh 1 key [masked]", "acme docs/b 3 pin [masked]", "dump d.dump null "]
    );
}

#[test]
fn reports_invalid_rule_file() {
    let project = TestProject::with_files(&[]);
    for (rules, expected_error) in [
        ("[[rules]]\nid = 'a'\nregex = '(a'", "rule \"a\": a pattern is not valid: unclosed group"),
        ("[[rules]]\nid = 'a'\nregx = 'a'", "r.toml:3: rules[0].regx"),
        ("[[rules]]\nid = 'a'", "neither a regex nor a path"),
        ("[[rules]]\nregex = 'a'", "it needs an id"),
        ("[[rules]]\nid = 'a'\nregex = 'a'\nsecretGroup = 1", "its regex has no group 1"),
        ("[[rules]]\nid = 'a'\nregex = 'a'\nseverity_in.tests = 'low'", "did you mean test?"),
        ("rules = [{ id = 'a', regex = 'a' }, { id = 'a', regex = 'b' }]", "two rules have the id"),
        ("allowlist.paths = ['[']", "an allowlist: a pattern is not valid"),
        ("extend.path = 'r.toml'", "files extend one another"),
    ] {
        project.write_file("r.toml", rules);
        let error = project.run(&["scan", "--rules", "r.toml"]).assert_exit_code(1).stderr;
        assert!(error.contains(expected_error), "{error}");
    }
}

#[test]
fn checks_prose_on_request_with_configurable_list() {
    let project = TestProject::with_files(&[("a.md", "A Seamless deep dive \u{2728}\nwith synergy (C++) \u{2192}\n")]);

    project.run(&["scan"]).assert_exit_code(0);
    project.run(&["scan", "--prose", "--fail-on", "none"]).assert_exit_code(0);

    let scan_with_list = |list: &str| {
        project.write_file("list.toml", list);
        format_rows(
            &project.run(&["scan", "--json", "--prose-list", "list.toml"]).assert_exit_code(2).parse_json()["findings"],
            &["excerpt"],
        )
    };
    assert_eq!(scan_with_list(""), ["Seamless", "deep dive", "\u{2728}"]);
    assert_eq!(
        scan_with_list("phrases = ['synergy', 'c++', ' ']\nallow = ['deep dive', '\u{2728}']"),
        ["Seamless", "synergy", "C++"]
    );
    assert_eq!(scan_with_list("replace = true\nsymbols = ['\u{2190}..\u{21ff}']"), ["\u{2192}"]);

    project.write_file("list.toml", "symbols = ['z..a']");
    assert!(
        project
            .run(&["scan", "--prose-list", "list.toml"])
            .assert_exit_code(1)
            .stderr
            .contains("start exceeds its end")
    );
}
