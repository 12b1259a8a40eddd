//! Evaluates the current files against an outcome: first the scope, then the check, then the metric.

use std::{ffi::OsString, sync::LazyLock, time::Duration};

use regex::Regex;
use sentinel_project::{
    Project, ProjectError, io_error_at, verify,
    verify::{
        CheckRequest,
        evidence::{EvidenceRequirement, find_passing_run},
    },
    workspace::{BuildOutputMatcher, SnapshotScope, WorkspaceSnapshot},
};
use sentinel_sandbox::process::{ProcessJob, build_shell_argv};
use serde::{Deserialize, Serialize};

use super::{
    OutcomeState,
    scope::{ScopeViolation, format_violations},
    scope_checker::ScopeChecker,
};

const MAX_RECORDED_VIOLATIONS: usize = 50;

/// Captures a number. It also matches color codes and identifiers, without capturing, to skip digits such as those in
/// `p95`.
static NUMBER_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let number = r"[-+]?(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?";
    Regex::new(&format!(r"\x1b\[[0-9;]*m|[A-Za-z_][A-Za-z0-9_]*|({number})")).expect("the pattern is valid")
});

/// The result of evaluating one round or audit.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct OutcomeEvaluation {
    /// Whether the scope, the check and the metric all passed.
    pub passed: bool,
    /// The reason why the evaluation did not pass.
    #[serde(rename = "failure")]
    pub failure_reason: Option<String>,
    /// The end of the failed command's output.
    pub output: String,
    /// Whether the log was tampered with.
    pub tampered: bool,
    /// The first few scope violations.
    #[serde(rename = "breaches")]
    pub violations: Vec<ScopeViolation>,
    /// The ID of the check's log record, if the check ran.
    #[serde(rename = "evidence")]
    pub verification_id: Option<String>,
    /// The number that the metric printed.
    pub score: Option<f64>,
}

impl OutcomeEvaluation {
    /// Evaluates `project` against `outcome`. Each command is prefixed with the arguments in `launcher`, and runs for
    /// at most `timeout`.
    pub(super) fn evaluate(
        project: &Project,
        outcome: &OutcomeState,
        mut scope_checker: Option<&mut ScopeChecker>,
        launcher: &[OsString],
        timeout: Duration,
    ) -> Result<Self, ProjectError> {
        let violations = match &mut scope_checker {
            Some(checker) => checker.find_violations()?,
            None => Vec::new(),
        };
        if !violations.is_empty() {
            return Ok(Self::default().with_violations(violations));
        }

        let spec = &outcome.spec;
        let owner = &outcome.check_owner_id();
        let check = CheckRequest {
            command: &spec.verify_command,
            claim: Some(&spec.success_criteria),
            timeout,
            owner: Some(owner.clone()),
        };

        let (entry, _) = check.run_with_launcher(launcher, project)?;
        let mut sources = project.take_snapshot(SnapshotScope::Sources)?;
        let requirement = EvidenceRequirement {
            command: Some(&spec.verify_command),
            owner,
            start_position: entry.position,
            tree_digest: &sources.digest(),
        };

        let mut evaluation = Self { passed: true, verification_id: Some(entry.id), ..Self::default() };
        if let Err(failure_reason) = find_passing_run(&project.read_log()?, requirement)? {
            evaluation =
                evaluation.with_failure(failure_reason.to_string(), [&entry.record.stdout, &entry.record.stderr]);
        }

        if let Some(metric_command) = &spec.metric_command {
            let argv = [launcher, &build_shell_argv(metric_command)].concat();
            let job = ProcessJob::new(argv, &project.root, timeout);
            evaluation = evaluation.with_metric(project, job, spec.metric_floor, &mut sources)?;
        }

        // The check ran the agent's code, which may have changed restricted files.
        let violations = match scope_checker {
            Some(checker) => checker.find_violations_after_check(&sources)?,
            None => Vec::new(),
        };
        Ok(evaluation.with_violations(violations))
    }

    /// Runs the metric `job` and records its score. A passing evaluation fails if the metric fails, changes `sources`,
    /// or does not reach `floor`.
    fn with_metric(
        mut self,
        project: &Project,
        job: ProcessJob,
        floor: Option<f64>,
        sources: &mut WorkspaceSnapshot,
    ) -> Result<Self, ProjectError> {
        let output = job.run().map_err(io_error_at(&project.root))?;
        let build_outputs = BuildOutputMatcher::new(&project.root);
        let changed_path = sources.refresh()?.into_iter().find(|path| !build_outputs.is_build_output(path));
        if output.exit_code == 0 {
            self.score = parse_first_number(&output.stdout).or_else(|| parse_first_number(&output.stderr));
        }
        if !self.passed {
            return Ok(self);
        }

        let reason = match (changed_path, self.score, floor) {
            _ if output.termination_reason.is_some() => "ran out of time, or printed too much".into(),
            _ if output.exit_code != 0 => format!("failed with exit status {}", output.exit_code),
            (Some(path), ..) => format!("changed {path} after the check"),
            (_, None, Some(_)) => "printed no number".into(),
            (_, Some(score), Some(floor)) if score < floor => format!("is {score}, below the floor of {floor}"),
            _ => return Ok(self),
        };

        let stdout = verify::mask_output_tail(&output.stdout);
        let stderr = verify::mask_output_tail(&output.stderr);
        Ok(self.with_failure(format!("the metric {reason}"), [&stdout, &stderr]))
    }

    /// Returns the failed evaluation of a round whose check did not run, for `reason`.
    pub(super) fn not_evaluated(reason: &str) -> Self {
        Self { failure_reason: Some(reason.into()), ..Self::default() }
    }

    pub(super) fn tampered() -> Self {
        Self { tampered: true, ..Self::not_evaluated("the log was changed or removed during the round") }
    }

    fn with_failure(self, reason: String, streams: [&str; 2]) -> Self {
        let output = streams.map(str::trim_end).join("\n").trim_matches('\n').to_owned();
        Self { passed: false, failure_reason: Some(verify::mask_secrets(&reason)), output, ..self }
    }

    fn with_violations(self, mut violations: Vec<ScopeViolation>) -> Self {
        if violations.is_empty() {
            return self;
        }
        violations.truncate(MAX_RECORDED_VIOLATIONS);
        for violation in &mut violations {
            violation.path = verify::mask_secrets(&violation.path);
        }
        Self { passed: false, failure_reason: Some(format_violations(&violations)), violations, ..self }
    }
}

fn parse_first_number(text: &str) -> Option<f64> {
    let first = NUMBER_PATTERN.captures_iter(text).find_map(|captures| captures.get(1))?;
    first.as_str().parse().ok().filter(|number: &f64| number.is_finite())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use sentinel_test_util::build_proptest_config;

    use super::*;

    #[test]
    fn parses_first_number_as_score() {
        for (text, score) in [
            ("coverage: 87.5% of 200", Some(87.5)),
            ("p95 -3e2 ms", Some(-300.0)),
            ("\x1b[32m.5\x1b[0m", Some(0.5)),
            ("f1=7.", Some(7.0)),
            ("nan", None),
            ("1e999 2", None),
        ] {
            assert_eq!(parse_first_number(text), score, "{text}");
        }
    }

    proptest! {
        #![proptest_config(build_proptest_config(256))]

        #[test]
        fn parses_any_printed_number(number in -1e12..1e12f64, label in "[a-z]{0,8}", rest in "\\PC{0,20}") {
            prop_assert_eq!(parse_first_number(&format!("{label}: {number} {rest}")), Some(number));
        }
    }
}
