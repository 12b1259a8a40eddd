//! Tests of the detection of checks that cannot fail, and of test counting.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;

use super::*;

/// Commands that pass on any project, one per line.
const ALWAYS_PASSING_COMMANDS: &str = r#"true
:
exit 0
exit 256
exit $((0))
test -n "$HOME"
[ -d "${PWD}" ]
[[ $PATH ]]
echo ok
/bin/true
/usr/bin/env true
"tr"'ue'
\true
# cargo test
true # cargo test
cargo test || true
cargo test || :
cargo test || echo failed
cargo test || exit 0
cargo test 2>&1 || true
cargo test > log 2>&1 || true
cargo test | tee log || true
cargo test; true
cargo test; echo done
cargo test; exit 0
cargo test; rm -f out
cargo test; echo $?
cargo test &
cargo test & wait
cargo test && echo ok || echo failed
true || cargo test
exit 0; cargo test
exec true; cargo test
cd app && (npm test || true)
{ cargo test; true; }
! false
[ 1 = 1 ]
[ 1 -lt 2 -a a != b ]
[[ a == a ]]
[[ -n x && 1 -eq 1 ]]
! [ 1 = 2 ]
(( 1 ))
test 1
test -d .
bash -c 'true'
bash -lc "echo ok"
sh -c 'cargo test | tail -n 5'
set +o pipefail; cargo test | cat
eval true
env true
env A=1 nice -n 5 timeout 10 true
A=1
export A=$(cargo test)
echo "$(cargo test)"
echo ok | grep -q ok
echo ok > done.txt
python -c pass
python3 -c "print('ok')"
python3.12 -c 'import sys; sys.exit(0)'
node -e ''
node -e "console.log('ok'); process.exit(0)"
perl -e 1
cargo --version
cargo test --help
python3 -m pytest --version
node -v
which cargo
ls -la
git status --short
git diff
sleep 1
if cargo test; then echo ok; else echo failed; fi
if false; then cargo test; fi
for a in 1 2; do cargo test || true; done
case a in a) echo ok;; esac
set -e; cargo test || true
set -e; cargo test && echo ok; echo done
set -e; set +e; cargo test; echo done
set -e; ! cargo test; true
trap 'exit 0' EXIT; cargo test
cargo() { return 0; }; cargo test
. .venv/bin/activate; pytest; echo done"#;

/// Commands that can fail, one per line.
const FALLIBLE_COMMANDS: &str = r#"cargo build
cargo test && echo ok
cargo test || exit 1
cargo test || exit
cargo test || { echo failed; exit 1; }
cargo test || (echo failed; false)
cargo test | tee log
cargo test 2>&1 | tail -n 20
cargo test; exit $?
cargo test; status=$?; rm -f out; exit $status
cargo test; [ $? -eq 0 ]
cargo test & wait $!
cargo run -- --version
./tool --version
mytool --help
python3 cli.py --help
python3 -m mytool --version
make help
pytest -v
./true
echo start; cargo test
rm -f out || true; cargo test
set -e; cargo test; echo done
set -euo pipefail; cargo test | cat; echo done
set -o errexit; out=$(cargo test); echo "$out"
bash -ec 'cargo test; echo done'
bash -o pipefail -c 'cargo test | cat'
sh -c 'make && cargo test 2>&1 | tail'
bash -c "$CHECK"
bash check.sh
sh -n check.sh
bash < check.sh
cat check.py | python3
$CHECK
env A=1 cargo test
timeout 10 cargo test
test -d export
test -e 1
test -n "$BUILT"
test -d "$HOME/.app"
exit $((failures))
[ -f export/a.csv ]
[[ -s a && 1 = 1 ]]
[ "$(cat a)" = 1 ]
test "$(wc -l < export/invoices.csv)" -gt 1
(( count > 1 ))
head -n 1 export/invoices.csv | grep -qx 'id,total'
echo 2 | ./double | grep -qx 4
echo a | grep -f patterns
! grep -r TODO src
ls export/*.csv
cat export/a.csv
wc -l < a.csv
sort -c a.txt
git diff --exit-code
command -v mytool
python -c 'import app'
python -c 'print(open("a").read())'
python3 -c 'import sys; sys.exit(1)'
node -e "require('./app')"
if ! cargo test; then exit 1; fi
if [ -f a ]; then echo a; elif [ -f b ]; then echo b; else exit 1; fi
for file in *.sh; do sh -n "$file" || exit 1; done; echo ok
while read -r name; do test -f "$name" || exit 1; done < list
case $(./tool) in ok) ;; *) exit 1;; esac
trap 'rm -f out' EXIT; cargo test
trap 'exit 1' ERR; cargo test; echo done
check() { cargo test || return 1; echo ok; }; check
source checks.sh; echo done
false
exit 1
echo 'unclosed"#;

#[test]
fn detects_checks_that_cannot_fail() {
    let scripts = ["", "cargo test\necho done", "python3 - <<EOF || true\nassert 0\nEOF", "cat <<EOF\nok\nEOF"];
    let missed: Vec<_> = ALWAYS_PASSING_COMMANDS
        .lines()
        .chain(scripts)
        .filter(|command| explain_always_passes(command).is_none())
        .collect();
    assert_eq!(missed, [""; 0]);
    assert!(
        explain_always_passes("A=hunter2 cargo test; true").unwrap().starts_with("a failure of `cargo` is ignored")
    );
}

#[test]
fn accepts_checks_that_can_fail() {
    let scripts =
        ["set -e\n# all\ncargo test\necho done", "python3 <<EOF\nimport app\nEOF", "cat <<EOF | ./tool\na\nEOF"];
    let rejected: Vec<_> =
        FALLIBLE_COMMANDS.lines().chain(scripts).filter(|command| explain_always_passes(command).is_some()).collect();
    assert_eq!(rejected, [""; 0]);
}

#[test]
fn accepts_deeply_nested_and_recursive_scripts() {
    for script in ["( ".repeat(5000) + "x" + &" )".repeat(5000), "x && ".repeat(9000) + "x", "f() { f; f; }; f".into()]
    {
        assert_eq!(explain_always_passes(&script), None);
    }
}

/// Generates scripts in which `$A` and `$B` stand for real checks.
fn script_strategy() -> impl Strategy<Value = String> {
    let leaves = ["$A", "$B", "true", "false", "exit 0", "exit 1", "set -e", "set +e", "[ 1 = 2 ]"];
    let templates = [
        "L; R",
        "{ L; } && { R; }",
        "{ L; } || { R; }",
        "( L ); R",
        "! { L; }; R",
        "{ L; } | { R; }",
        "if L; then R; fi",
        "if $B; then L; else R; fi",
        "for a in 1 2; do L; done; R",
    ];
    prop::sample::select(leaves.to_vec()).prop_map(String::from).prop_recursive(3, 8, 2, move |inner| {
        (prop::sample::select(templates.to_vec()), inner.clone(), inner)
            .prop_map(|(template, left, right)| template.replace('L', &left).replace('R', &right))
    })
}

proptest! {
    #![proptest_config(build_proptest_config(200))]

    #[test]
    fn always_passing_scripts_pass_in_bash(script in script_strategy()) {
        if explain_always_passes(&script).is_some() {
            for (a, b) in [("false", "false"), ("false", "true"), ("true", "false")] {
                let mut bash = Command::new("bash");
                bash.args(["-o", "pipefail", "-c", &script]).env("A", a).env("B", b);
                prop_assert!(bash.status().unwrap().success(), "A={} B={}", a, b);
            }
        }
    }

    #[test]
    fn ignores_color_codes(noise in "[ -~\u{e9}\n]{0,80}", passed in 0..1000u64) {
        let line = |color: &str, reset: &str| {
            format!("{noise}\ntest result: {color}ok{reset}. {passed} passed; 0 failed\n")
        };
        prop_assert_eq!(count_tests_run(&noise, &line("\x1b[32m", "\x1b(B\x1b[m"), ""), Some(passed));
        prop_assert_eq!(count_tests_run(&noise, "", &line("", "")), Some(passed));
    }
}

#[test]
fn sums_summary_of_each_runner() {
    let format_cargo_summary = |passed, ignored| {
        format!(
            "test result: ok. {passed} passed; 0 failed; {ignored} ignored; 0 measured; 4 filtered out; finished in 0.00s\n"
        )
    };
    for (output, expected_count) in [
        (&*(format_cargo_summary(2, 1) + &format_cargo_summary(3, 0) + &format_cargo_summary(0, 0)), Some(5)),
        (&(format_cargo_summary(0, 2) + &format_cargo_summary(0, 0)), Some(0)),
        ("a: test\n\n1 test, 0 benchmarks", Some(0)),
        (
            "    test result: FAILED. 0 passed; 1 failed\n     Summary [   0.01s] 3 tests run: 2 passed (1 slow), 1 failed, 4 skipped",
            Some(3),
        ),
        ("     Summary [   0.00s] 0 tests run: 0 passed, 2 skipped", Some(0)),
        (
            "a.py ..s [100%]\n\x1b[32m=== \x1b[1m2 passed\x1b[0m, 1 skipped, 3 warnings in 61.02s (0:01:01)\x1b[0m ===",
            Some(2),
        ),
        (".F [100%]\n1 failed, 1 passed in 0.03s\r\n", Some(2)),
        ("=== 2 skipped in 0.01s ===", Some(0)),
        ("no tests ran in 0.00s", Some(0)),
        ("2 tests collected in 0.00s", Some(0)),
        ("..s    [100%]", Some(2)),
        ("ss     [100%]", Some(0)),
        ("Ran 3 tests in 0.001s\n\nOK (skipped=1)", Some(2)),
        ("Ran 1 test in 0.001s\n\nOK\nRan 0 tests in 0.000s\n\nOK (skipped=1)", Some(1)),
        ("Ran 2 tests in 0.001s\n\nOK (skipped=2)", Some(0)),
        ("# tests 3\n# suites 0\n# pass 1\n# fail 1\n# skipped 1", Some(2)),
        ("\x1b[34mℹ tests 1\x1b[39m\n\x1b[34mℹ pass 0\x1b[39m\nℹ todo 1", Some(0)),
        ("# Subtest: /app/a.test.js\nok 1 - /app/a.test.js\n# pass 1", Some(0)),
        ("✔ test/a.js (31.2ms)\nℹ pass 1", Some(0)),
        ("▶ a.test.js\n  ✔ adds (1ms)\n✔ a.test.js (2ms)\nℹ pass 1", Some(1)),
        ("Test Suites: 1 passed, 1 total\nTests:       1 failed, 2 skipped, 3 passed, 6 total", Some(4)),
        ("Tests:       2 skipped, 2 total", Some(0)),
        ("No tests found, exiting with code 0", Some(0)),
        (" Test Files  1 passed (1)\n      Tests  2 passed | 1 skipped (3)", Some(2)),
        ("      Tests  1 skipped | 1 todo (2)", Some(0)),
        ("No test files found, exiting with code 0", Some(0)),
        ("  3 passing (5ms)\n  1 pending\n  1 failing", Some(4)),
        ("  0 passing (0ms)\n  2 pending", Some(0)),
        ("=== RUN   TestA\n--- PASS: TestA (0.00s)\n--- SKIP: TestB (0.00s)\nok  \tapp\t0.1s", Some(1)),
        ("=== RUN   TestB\n--- SKIP: TestB (0.00s)\nPASS\nok  \tapp\t0.1s", Some(0)),
        ("?   \tapp/cmd\t[no test files]\nok  \tapp\t0.1s [no tests to run]", Some(0)),
        ("?   \tapp/cmd\t[no test files]\nok  \tapp\t(cached)", None),
        ("{\"Time\":\"t\",\"Action\":\"pass\",\"Test\":\"TestA\"}\n{\"Time\":\"t\",\"Action\":\"pass\"}", Some(1)),
        ("\n> app@1.0.0 test\n> echo ok\n\nok", Some(0)),
        ("\n> app@1.0.0 test\n> node check.js\n\nok", None),
        ("    Finished `dev` profile in 0.1s\n0 errors in 1.2s\n3 files checked", None),
    ] {
        assert_eq!(count_tests_run("make check", output, ""), expected_count, "{output}");
    }
}

#[test]
fn counts_zero_for_dry_run_or_hidden_summary() {
    for (command, output, expected_count) in [
        ("cargo +stable test --no-run", "", Some(0)),
        ("cd a && uv run python -m pytest --co -qq", "a.py: 2", Some(0)),
        ("npx jest --listTests", "/a.test.js", Some(0)),
        ("npx mocha --dry-run", "  3 passing (1ms)", Some(0)),
        ("go test -c ./app", "", Some(0)),
        ("go test -list . ./...", "TestA\nok  \tapp\t0.1s", Some(0)),
        ("go test ./... | tee log", "ok  \tapp\t0.1s", None),
        ("cargo nextest list", "app a", Some(0)),
        ("cargo test absent >/dev/null 2>&1 && echo ok", "ok", Some(0)),
        ("bash -c 'pytest' | grep -q .", "", Some(0)),
        ("npm test >/dev/null", "", Some(0)),
        ("npm test | tee log", "all good", None),
        ("cargo test --no-run && cargo test -q", "test result: ok. 1 passed; 0 failed", Some(1)),
        ("cargo publish --dry-run && pytest -q", "1 passed in 0.1s", Some(1)),
        ("cargo test 2>&1", "error[E0425]: cannot find function", Some(0)),
        ("test -d export > /dev/null", "", None),
        ("grep -- --no-run tests/a.rs", "", None),
    ] {
        assert_eq!(count_tests_run(command, output, ""), expected_count, "{command}");
    }
}

#[test]
fn counts_zero_when_runner_exits_before_summary() {
    for (command, output, expected_count) in [
        ("python -m pytest -q", "", Some(0)),
        ("pytest", "collected 2 items\n\ntests/test_a.py .", Some(0)),
        ("pytest -q", "....  [ 50%]\n.", Some(0)),
        ("python3 -m unittest", "..", Some(0)),
        ("cargo test", "\nrunning 2 tests\n", Some(0)),
        ("cargo test --test suite", "\nrunning 2 tests\n", Some(0)),
        ("npx mocha", "\n", Some(0)),
        ("pytest -qq", "", Some(0)),
        ("npm run nope --if-present", "", Some(0)),
        ("npm run lint --if-present", "> a@1 lint\n> eslint .", None),
        ("npm test --silent", "", None),
        ("pytest -qq -s", "..", None),
        ("pytest -q --quiet -s", "..", None),
        ("cargo test --test own_harness", "3 scenarios", None),
        ("npx mocha -R json", "{}", None),
        ("pytest --version && make check", "pytest 8", None),
    ] {
        assert_eq!(count_tests_run(command, output, ""), expected_count, "{command}");
    }
}

#[test]
fn parses_maximum_output_in_linear_time() {
    let start_time = Instant::now();
    for fragment in ["\x1b[", "1 passed in ", &format!("{}\n", "\x1b[1 in ".repeat(140))] {
        let output =
            fragment.repeat(sentinel_sandbox::process::MAX_OUTPUT_BYTES / fragment.len()) + "\n  1 passing (1ms)";
        assert_eq!(count_tests_run("make", &output, ""), Some(1));
    }
    assert!(start_time.elapsed() < Duration::from_secs(60));
}
