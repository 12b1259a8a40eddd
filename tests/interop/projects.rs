//! Verifies plans in real Rust, Python and Node projects, with their real test runners.

use serde_json::json;

use crate::{
    harness::environment::InteropEnvironment,
    support::binary::{CommandOutput, TestHome},
};

/// A small project in one language, and the commands that test it.
struct ProjectTemplate {
    /// The initial files, which contain no test.
    files: &'static [(&'static str, &'static str)],
    gitignore: &'static str,
    test_command: &'static str,
    /// The source file and its test. The test fails until [`BUG`] is removed from the source.
    implementation: [(&'static str, &'static str); 2],
    /// A pattern in the test file, and the replacement that makes the runner skip the test.
    skip_replacement: (&'static str, &'static str),
    /// Commands that succeed on the finished project without showing that a test ran.
    commands_without_tests: &'static [&'static str],
}

/// The text that makes each implementation return a wrong result.
const BUG: &str = " + 1";

const RUST: ProjectTemplate = ProjectTemplate {
    files: &[
        ("Cargo.toml", "[package]\nname = \"app\"\nversion = \"0.1.0\"\nedition = \"2021\"\n"),
        ("src/lib.rs", ""),
    ],
    gitignore: "/target\n",
    test_command: "cargo test",
    implementation: [
        ("src/lib.rs", "pub fn double(n: u8) -> u8 { n * 2 + 1 }\n"),
        ("tests/double.rs", "#[test]\nfn doubles() { assert_eq!(app::double(2), 4); }\n"),
    ],
    skip_replacement: ("#[test]", "#[test] #[ignore]"),
    commands_without_tests: &[
        "cargo test --color always absent -- --color always",
        "cargo test --no-run",
        "cargo test -- --list",
        "cargo test >/dev/null",
    ],
};

const PYTEST: ProjectTemplate = ProjectTemplate {
    files: &[("app.py", "")],
    gitignore: "__pycache__/\n",
    test_command: "pytest --color=yes",
    implementation: [
        ("app.py", "def double(n):\n    return n * 2 + 1\n"),
        (
            "test_app.py",
            "import unittest\nimport app\n\nclass Double(unittest.TestCase):\n    def test_it(self):\n        assert app.double(2) == 4\n",
        ),
    ],
    skip_replacement: ("    def", "    @unittest.skip('later')\n    def"),
    commands_without_tests: &["pytest --collect-only", "pytest --co -qq", "pytest -q -k absent || test $? = 5"],
};

const UNITTEST: ProjectTemplate = ProjectTemplate {
    test_command: "python -m unittest",
    commands_without_tests: &["python -m unittest 2>/dev/null"],
    ..PYTEST
};

const NODE: ProjectTemplate = ProjectTemplate {
    files: &[
        ("package.json", r#"{"name": "app", "version": "1.0.0", "scripts": {"test": "node --test"}}"#),
        (".npmrc", "update-notifier=false\n"),
    ],
    gitignore: "node_modules/\n",
    test_command: "npm test",
    implementation: [
        ("app.js", "exports.double = (n) => n * 2 + 1;\n"),
        (
            "app.test.js",
            "require('node:test')('doubles', () => require('assert').equal(require('./app').double(2), 4));\n",
        ),
    ],
    skip_replacement: ("('doubles'", ".skip('doubles'"),
    commands_without_tests: &[
        "node --test --test-name-pattern=absent",
        "node --test --test-reporter=spec --test-name-pattern=absent",
        "node --test $PWD/app.js",
    ],
};

/// A project with a one-step plan.
struct ProjectFixture {
    environment: InteropEnvironment,
    home: TestHome,
}

impl ProjectFixture {
    /// Creates the project in `app`, below the directory that the test runners use as `HOME`.
    fn create(template: &ProjectTemplate, has_git: bool, has_gitignore: bool) -> Self {
        let project = Self { environment: InteropEnvironment::new(), home: TestHome::empty() };
        for (name, content) in template.files {
            project.write_file(name, content);
        }
        if has_gitignore {
            project.write_file(".gitignore", template.gitignore);
        }
        if has_git {
            project.environment.run(&[
                "sh",
                "-ec",
                "cd app; git init -q; git add -A; git -c user.name=a -c user.email=a@b.test commit -qm start",
            ]);
        }

        project.run_sentinel(&["init", "--rules", "--skills", "--hook"]).assert_exit_code(0);
        let steps = json!([{ "title": "Double", "verify_command": template.test_command }]).to_string();
        project.run_sentinel(&["plan", "create", "Double numbers", "--steps", &steps]).assert_exit_code(0);
        project
    }

    fn write_file(&self, name: &str, text: &str) {
        self.environment.write_file(&format!("app/{name}"), text);
    }

    fn run_sentinel(&self, argv: &[&str]) -> CommandOutput {
        self.environment
            .run_with_home(&self.home, &[&["sh", "-c", "cd app && exec sentinel \"$@\"", "sh"], argv].concat())
    }

    /// Verifies the plan's step, and asserts that it can be completed only if `exit_code` is 0.
    #[track_caller]
    fn assert_verification(&self, exit_code: i32, expected_test_count: u64) {
        assert_eq!(
            self.run_sentinel(&["plan", "verify", "1", "--json"]).assert_exit_code(exit_code).parse_json()["tests_run"],
            expected_test_count
        );
        self.run_sentinel(&["step", "1", "completed", "It doubles"]).assert_exit_code(exit_code.min(1));
    }
}

fn assert_verification_requires_passing_tests(template: &ProjectTemplate) {
    // A correct implementation passes at the first attempt, whatever artifacts the runner creates.
    for (has_git, has_gitignore) in [(true, true), (true, false), (false, true), (false, false)] {
        let project = ProjectFixture::create(template, has_git, has_gitignore);
        for (name, content) in template.implementation {
            project.write_file(name, &content.replace(BUG, ""));
        }
        project.assert_verification(0, 1);
        project.run_sentinel(&["plan", "verify", "--all"]).assert_exit_code(0);
    }

    // A missing, empty, skipped or failing test does not pass.
    let project = ProjectFixture::create(template, false, false);
    let [(source_path, source_code), (test_path, test_code)] = template.implementation;
    project.assert_verification(2, 0);
    project.write_file(source_path, source_code);
    project.write_file(test_path, "");
    project.assert_verification(2, 0);
    let (pattern, replacement) = template.skip_replacement;
    project.write_file(test_path, &test_code.replace(pattern, replacement));
    project.assert_verification(2, 0);
    project.write_file(test_path, test_code);
    project.assert_verification(2, 1);

    // With the bug fixed, only a command that runs the test passes. `flaw` is the reason that a check failed.
    project.write_file(source_path, &source_code.replace(BUG, ""));
    for command in template.commands_without_tests {
        assert_eq!(
            project.run_sentinel(&["verify", "run", command, "--json"]).assert_exit_code(2).parse_json()["flaw"]["code"],
            "no_tests",
            "{command}"
        );
    }
    project.assert_verification(0, 1);
}

#[test]
fn verifies_cargo_project() {
    assert_verification_requires_passing_tests(&RUST);
}

#[test]
fn verifies_pytest_project() {
    assert_verification_requires_passing_tests(&PYTEST);
}

#[test]
fn verifies_unittest_project() {
    assert_verification_requires_passing_tests(&UNITTEST);
}

#[test]
fn verifies_node_project() {
    assert_verification_requires_passing_tests(&NODE);
}
