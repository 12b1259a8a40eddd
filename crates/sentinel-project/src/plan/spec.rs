//! The specification of a step, and its validation.

use sentinel_config::parse_json;
use sentinel_core::secrets;
use serde::{Deserialize, Serialize};

use super::PlanError;
use crate::verify::mask_secrets;

/// The size limit of a goal, title, result or command.
const MAX_TEXT_BYTES: usize = 16 * 1024;

/// Why a step or a text field of a plan is invalid.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SpecError {
    /// The named field is blank.
    #[error("{0} is empty")]
    EmptyText(&'static str),
    /// The named field exceeds the size limit.
    #[error("{0} is longer than {limit} KiB", limit = MAX_TEXT_BYTES >> 10)]
    TextTooLong(&'static str),
    /// The check contains a secret. The payload is the masked command.
    #[error("its check holds a secret, and plans are committed; read it from a variable: `{0}`")]
    SecretInCheck(String),
    /// The check cannot be passed to a shell.
    #[error("its check holds a NUL character")]
    NulInCheck,
    /// `fail_first` is set on a step without a check.
    #[error("fail_first needs a check of its own, which must fail first")]
    FailFirstWithoutCheck,
    /// The vertical slice lists no check.
    #[error("its slice needs one of automated_checks or manual_checks")]
    SliceWithoutChecks,
    /// The plan's archetype requires a vertical slice for this step.
    #[error("a build step of a design-heavy plan needs a vertical_slice")]
    MissingSlice,
}

/// A step as its author specifies it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StepSpec {
    /// A short description of the work.
    pub title: String,
    /// What must be true when the step is done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub success_criteria: Option<String>,
    /// The shell command that must pass before the step can be completed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verify_command: Option<String>,
    /// The phase of the workflow that the step belongs to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub phase: Option<StepPhase>,
    /// The end-to-end behavior that the step delivers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vertical_slice: Option<VerticalSlice>,
    /// The 1-based IDs of the steps that must be completed first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub depends_on: Vec<usize>,
    /// Whether tests must not be changed or deleted, and the number of tests run must not decrease.
    #[serde(default, skip_serializing_if = "is_false")]
    pub freeze_tests: bool,
    /// Whether the same tests must fail before they pass.
    #[serde(default, skip_serializing_if = "is_false")]
    pub fail_first: bool,
    /// Whether the step is claimed to be done, as a checked task in an imported file is.
    #[serde(rename = "ticked", default, skip_serializing_if = "is_false")]
    pub is_marked_done: bool,
    /// Notes for whoever implements the step.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

/// The phase of the workflow that a step belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum StepPhase {
    Understand,
    Product,
    System,
    Program,
    Build,
    Judge,
    Verify,
}

/// The workflow of a plan: direct, research-plan-implement, or design-heavy, whose build steps need a vertical slice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum PlanArchetype {
    #[default]
    Direct,
    Rpi,
    DesignHeavy,
}

/// A small increment of the product that works end to end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct VerticalSlice {
    /// The observable result.
    pub result: String,
    /// The files involved.
    pub files: Vec<String>,
    /// The commands that verify the result.
    pub automated_checks: Vec<String>,
    /// The verification steps for a person.
    pub manual_checks: Vec<String>,
}

/// Parses `json` as an array of steps. `source` names the input in error messages, such as `--steps`.
pub fn parse_steps(json: &str, source: &str) -> Result<Vec<StepSpec>, PlanError> {
    parse_json(json).map_err(|error| PlanError::Invalid(format!("{source}: {error}")))
}

/// Parses `json` as the value of `--vertical-slice`.
pub fn parse_slice(json: &str) -> Result<VerticalSlice, PlanError> {
    parse_json(json).map_err(|error| PlanError::Invalid(format!("--vertical-slice: {error}")))
}

impl StepSpec {
    /// Returns the step with its text trimmed and masked, or the first rule that it violates.
    pub(super) fn validate(mut self, archetype: PlanArchetype) -> Result<Self, SpecError> {
        self.title = sanitize_required_text(&self.title, "the title")?;
        self.verify_command = self.verify_command.map(|text| text.trim().to_owned()).filter(|text| !text.is_empty());
        match &self.verify_command {
            Some(command) => validate_check(command)?,
            None if self.fail_first => return Err(SpecError::FailFirstWithoutCheck),
            None => {}
        }

        let mut texts: Vec<_> = self.success_criteria.iter_mut().chain(&mut self.notes).collect();
        match &mut self.vertical_slice {
            Some(VerticalSlice { result, files, automated_checks, manual_checks }) => {
                *result = sanitize_required_text(result, "the slice's result")?;
                if automated_checks.iter().chain(&*manual_checks).all(|check| check.trim().is_empty()) {
                    return Err(SpecError::SliceWithoutChecks);
                }
                texts.extend(files.iter_mut().chain(automated_checks).chain(manual_checks));
            }
            None if archetype == PlanArchetype::DesignHeavy && self.phase == Some(StepPhase::Build) => {
                return Err(SpecError::MissingSlice);
            }
            None => {}
        }
        for text in texts {
            *text = sanitize_text(text, "a text")?;
        }

        self.depends_on.sort_unstable();
        self.depends_on.dedup();
        Ok(self)
    }
}

/// Fails if `command` is too long, or contains a secret or a NUL character.
fn validate_check(command: &str) -> Result<(), SpecError> {
    // A command with a secret cannot be stored, and a masked one would not run as written.
    if !secrets::find_secret_ranges(command).is_empty() || sanitize_required_text(command, "the check")? != command {
        return Err(SpecError::SecretInCheck(mask_secrets(command)));
    }
    if command.contains('\0') {
        return Err(SpecError::NulInCheck);
    }
    Ok(())
}

/// Returns `text` trimmed and masked. `label` names it in the error if it is too long.
pub(super) fn sanitize_text(text: &str, label: &'static str) -> Result<String, SpecError> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(SpecError::TextTooLong(label));
    }
    Ok(mask_secrets(text.trim()))
}

/// Like [`sanitize_text`], but also rejects blank text.
pub(super) fn sanitize_required_text(text: &str, label: &'static str) -> Result<String, SpecError> {
    if text.trim().is_empty() { Err(SpecError::EmptyText(label)) } else { sanitize_text(text, label) }
}
