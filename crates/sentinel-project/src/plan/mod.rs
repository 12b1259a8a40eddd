//! Plans and campaigns: lists of steps, each of which is complete only once its check has passed on the current files.
//!
//! A campaign is a plan under a different name, intended for many steps. It also keeps lessons, which are notes shown
//! with later steps. The state of both is rebuilt by replaying the log.

mod completion;
mod dependency_order;
mod event;
pub mod file_classifier;
pub mod import;
mod lifecycle;
mod reverification;
pub(crate) mod slug;
mod spec;
mod state;
mod status;
mod test_tracking;
mod transition;

use serde::{Deserialize, Serialize};

pub use self::{
    event::{StepCompletion, StepState},
    lifecycle::{PlanDraft, activate_plan, add_note, add_steps, archive_plan, create_plan},
    reverification::{PlanReverification, StepVerdict, reverify_plan, was_reverified},
    slug::{Slug, SlugError},
    spec::{PlanArchetype, SpecError, StepPhase, StepSpec, VerticalSlice, parse_slice, parse_steps},
    state::{Plan, PlanStep},
    status::{PlanProgress, PlanStatus, StepStatus, get_active_plan_status},
    test_tracking::TestChanges,
    transition::{PlanSelector, set_step_state, start_next_step, verify_step},
};
use crate::{ProjectError, lineage::LineageError};

/// An error from a plan operation.
#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// The input is invalid. The message says where.
    #[error("{0}")]
    Invalid(String),
    /// A rule forbids the operation.
    #[error("{message}")]
    Refused {
        /// The stable refusal code.
        code: &'static str,
        /// The reason, and how to proceed.
        message: String,
    },
    /// A parent document does not exist.
    #[error(transparent)]
    Lineage(#[from] LineageError),
    /// The name is invalid.
    #[error(transparent)]
    Name(#[from] SlugError),
    /// The project could not be accessed.
    #[error(transparent)]
    Project(#[from] ProjectError),
    /// A goal, result or note is invalid.
    #[error(transparent)]
    Spec(#[from] SpecError),
}

fn build_refusal(code: &'static str, message: String) -> PlanError {
    PlanError::Refused { code, message }
}

/// Whether a list of steps is a plan or a campaign.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PlanKind {
    /// A plan, whose items are called steps.
    #[default]
    Plan,
    /// A campaign, whose items are called tasks.
    Campaign,
}

impl PlanKind {
    /// Returns the name used in commands and as the record kind.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Plan => "plan",
            Self::Campaign => "campaign",
        }
    }

    /// Returns the word for one item: `step` or `task`.
    pub fn item_name(self) -> &'static str {
        match self {
            Self::Plan => "step",
            Self::Campaign => "task",
        }
    }
}
