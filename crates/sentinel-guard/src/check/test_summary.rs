//! Parses the totals that test runners print, in one pass over their output.

use std::borrow::Cow;

/// Longer lines are skipped, because no summary is that long.
const MAX_LINE_BYTES: usize = 1024;
/// The words that mark the preceding number as a count of executed tests.
const EXECUTED_TEST_WORDS: [&str; 9] =
    ["passed", "failed", "measured", "xfailed", "xpassed", "error", "errors", "passing", "failing"];

/// The test counts found in a check's output.
#[derive(Default)]
pub(crate) struct TestCounter {
    /// The sum over all summaries, or `None` if there is none.
    summary_count: Option<u64>,
    /// The count of pytest's progress marks, which are its only output under `-qq`.
    pytest_progress_count: Option<u64>,
    /// Whether the progress reached 100%, so that the run was not interrupted.
    is_pytest_progress_complete: bool,
    /// The count in unittest's last `Ran` line. It includes the skipped tests that the next line reports.
    last_unittest_count: u64,
    /// The number of files without tests since the last summary. Node counts each as a pass.
    testless_file_count: u64,
    /// Whether Node ran any file that defines no tests.
    pub(crate) has_testless_file: bool,
    /// Whether the output is that of `go test -v`, which reports each test.
    is_go_verbose: bool,
    /// Whether a Go package ran tests without reporting how many.
    pub(crate) has_uncounted_tests: bool,
    /// The command that npm printed for the `test` script.
    pub(crate) npm_script: Option<String>,
}

impl TestCounter {
    pub(crate) fn from_streams(streams: [&str; 2]) -> Self {
        let mut counter = Self::default();
        for stream in streams {
            let mut previous = Cow::Borrowed("");
            for line in
                stream.lines().filter(|line| !line.is_empty() && line.len() <= MAX_LINE_BYTES).map(strip_terminal_codes)
            {
                if let Some(test_count) = counter.parse_line(line.trim_end(), &previous) {
                    counter.summary_count = Some(counter.summary_count.unwrap_or(0).saturating_add(test_count));
                }
                previous = line;
            }
        }
        counter
    }

    /// Returns the number of executed tests, or `None` if the output does not state it.
    pub(crate) fn total(&self) -> Option<u64> {
        match self.summary_count {
            None if self.is_pytest_progress_complete => self.pytest_progress_count,
            count => count,
        }
    }

    /// Returns the number of tests that `line` adds, or `None` if it is not a summary. `previous` is the line before
    /// it.
    fn parse_line(&mut self, line: &str, previous: &str) -> Option<u64> {
        let text = line.trim_start();
        match text.as_bytes().first()? {
            // An indented `test result:` is the captured output of a failed test, which nextest's summary already
            // counts.
            b't' if line.starts_with("test result: ") => Some(sum_executed_counts(text)),
            b'S' if text.starts_with("Summary [") && text.contains(" run: ") => {
                Some(sum_executed_counts(text.split_once(" run: ")?.1))
            }
            b'T' if text.starts_with("Tests: ") && text.ends_with(" total") => Some(sum_executed_counts(text)),
            b'T' if text.starts_with("Tests  ") && (text.ends_with(')') || text.ends_with("no tests")) => {
                Some(sum_executed_counts(text))
            }
            b'N' if text.starts_with("No tests found") || text.starts_with("No test files found") => Some(0),
            b'R' if line.starts_with("Ran ") && text.contains(" in ") && text.contains(" test") => {
                self.last_unittest_count = text.split(' ').nth(1)?.parse().ok()?;
                Some(self.last_unittest_count)
            }
            b'O' | b'F' | b'N' if previous.starts_with("Ran ") => {
                let skipped: u64 = text.split_once("skipped=")?.1.split([',', ')']).next()?.parse().ok()?;
                self.summary_count =
                    self.summary_count.map(|count| count.saturating_sub(skipped.min(self.last_unittest_count)));
                None
            }
            b'>' if previous.starts_with("> ") && previous.ends_with(" test") => {
                self.npm_script = line.strip_prefix("> ").map(String::from);
                None
            }
            _ => self
                .parse_node_line(line, previous)
                .or_else(|| self.parse_go_line(line))
                .or_else(|| self.parse_pytest_line(line))
                .or_else(|| parse_leading_count(text)),
        }
    }

    fn parse_node_line(&mut self, line: &str, previous: &str) -> Option<u64> {
        let tap_name = line.strip_prefix("ok ").and_then(|rest| rest.split_once(" - ")).map(|(_, name)| name);
        if let Some(name) = tap_name.or_else(|| Some(line.strip_prefix("✔ ")?.rsplit_once(" (")?.0)) {
            let is_script =
                [".js", ".mjs", ".cjs", ".ts", ".mts", ".cts"].iter().any(|extension| name.ends_with(extension));
            let is_path = name.starts_with('/') || name.contains("test") && !name.contains(' ');
            // A suite that is named like a file is printed after its indented tests.
            let is_suite = previous.starts_with(' ');
            self.testless_file_count += u64::from(is_script && is_path && !is_suite);
            self.has_testless_file |= self.testless_file_count > 0;
            return None;
        }

        let (word, number) = line.strip_prefix("# ").or_else(|| line.strip_prefix("ℹ "))?.split_once(' ')?;
        let number: u64 = number.trim().parse().ok()?;
        match word {
            "pass" => Some(number.saturating_sub(std::mem::take(&mut self.testless_file_count))),
            "fail" => Some(number),
            _ => None,
        }
    }

    fn parse_go_line(&mut self, line: &str) -> Option<u64> {
        self.is_go_verbose |= line.starts_with("=== RUN ");
        if line.starts_with("{\"Time\":") {
            let has_ended = line.contains("\"Action\":\"pass\"") || line.contains("\"Action\":\"fail\"");
            return Some(u64::from(has_ended && line.contains("\"Test\":")));
        }
        if line.starts_with("--- PASS: ") || line.starts_with("--- FAIL: ") {
            return Some(1);
        }
        let is_ok = line.starts_with("ok  \t");
        self.has_uncounted_tests |= is_ok && !self.is_go_verbose && !line.contains("[no tests to run]");
        (is_ok || line.starts_with("?   \t")).then_some(0)
    }

    fn parse_pytest_line(&mut self, line: &str) -> Option<u64> {
        if let Some((marks, _)) = line.strip_suffix("%]").and_then(|rest| rest.rsplit_once('[')) {
            let marks = marks.trim_end();
            if marks.is_empty() || !marks.chars().all(|mark| ".sFExX".contains(mark)) {
                return None;
            }
            self.pytest_progress_count = Some(
                self.pytest_progress_count.unwrap_or(0) + marks.chars().filter(|mark| *mark != 's').count() as u64,
            );
            self.is_pytest_progress_complete |= line.ends_with("[100%]");
            return None;
        }

        let text = line.trim_matches(['=', ' ']);
        let starts_like_summary =
            text.starts_with(|character: char| character.is_ascii_digit()) || text.starts_with("no tests ");
        if !starts_like_summary {
            return None;
        }

        let (counts, time) = text.rsplit_once(" in ")?;
        time.split(' ').next()?.trim_end_matches('s').parse::<f64>().ok()?;
        // Require a pytest keyword, because a linter may print "0 errors in 1.2s".
        let words =
            [" passed", " failed", " skipped", " deselected", " xfailed", " xpassed", " collected", "no tests ran"];
        words.iter().any(|word| counts.contains(word)).then(|| sum_executed_counts(counts))
    }
}

/// Parses Mocha's `3 passing (5ms)` and the last line of `cargo test -- --list`.
fn parse_leading_count(text: &str) -> Option<u64> {
    if !text.starts_with(|character: char| character.is_ascii_digit()) {
        return None;
    }
    let (number, rest) = text.split_once(' ')?;
    let number = number.parse().ok()?;
    if rest.starts_with("passing (") || rest == "failing" {
        return Some(number);
    }
    (rest.starts_with("test") && rest.contains(" benchmark")).then_some(0)
}

/// Sums the numbers in `text` that precede one of [`EXECUTED_TEST_WORDS`].
fn sum_executed_counts(text: &str) -> u64 {
    let words = text.split([' ', ',', ';']);
    let counts = words.clone().zip(words.skip(1)).filter(|(_, word)| EXECUTED_TEST_WORDS.contains(word));
    counts.filter_map(|(number, _)| number.parse().ok()).fold(0, u64::saturating_add)
}

/// Returns `line` as a terminal would display it: without escape sequences, and starting after its last carriage
/// return.
fn strip_terminal_codes(line: &str) -> Cow<'_, str> {
    let line = line.trim_end_matches('\r');
    if memchr::memchr2(0x1b, b'\r', line.as_bytes()).is_none() {
        return line.into();
    }
    let mut pieces = line.rsplit('\r').next().unwrap_or(line).split('\x1b');
    let first = pieces.next().unwrap_or_default();
    let rest = pieces
        .map(|piece| piece.split_once(|character: char| character.is_ascii_alphabetic()).map_or("", |(_, text)| text));
    std::iter::once(first).chain(rest).collect::<String>().into()
}
