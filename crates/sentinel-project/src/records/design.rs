//! Design documents: a problem, alternative solutions, and the user's choice among them.

use jiff::Timestamp;
use sentinel_util::text::quote_untrusted;
use serde::{Deserialize, Serialize};

use super::{
    Aggregate, RecordError, Result, aggregate, aggregate::update_aggregate, confirmation,
    confirmation::UserConfirmation, find_aggregate, validation,
};
use crate::{
    Project,
    lineage::{LineageKind, LineageRef, PinnedParent},
};

/// An operation that the design's state does not allow.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum DesignError {
    /// An approved design is immutable.
    #[error("the design is approved, so it can no longer change; create another")]
    AlreadyApproved,
    /// The alternative with this ID has the same interface.
    #[error("{0} has the same interface; alternatives have to differ in what their callers see")]
    DuplicateInterface(String),
    /// A design with exactly one alternative cannot be approved.
    #[error("a single alternative cannot be compared; add another before approving")]
    SingleAlternative,
    /// Approval requires a selected alternative.
    #[error("no alternative is selected; choose one with --select ID")]
    NoneSelected,
    /// No alternative has this ID.
    #[error("the design has no alternative {}", quote_untrusted(.0))]
    NoSuchAlternative(String),
}

/// The current state of a design.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct DesignDocument {
    /// The unique name.
    pub name: String,
    /// A short title.
    pub title: String,
    /// The problem to solve.
    pub problem: String,
    /// When the design was created.
    pub created_at: Timestamp,
    /// The proposed alternatives, in order.
    pub alternatives: Vec<NumberedAlternative>,
    /// The ID of the selected alternative.
    pub selected: Option<String>,
    /// The approver's note, if the design is approved.
    pub approval: Option<String>,
}

/// An alternative and its ID.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct NumberedAlternative {
    /// The ID, such as `A2`.
    pub id: String,
    /// The alternative.
    #[serde(flatten)]
    pub alternative: DesignAlternative,
}

/// One way to solve a design's problem.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, clap::Args)]
#[group(skip)]
pub struct DesignAlternative {
    /// A short title for the alternative
    pub title: String,
    /// The interface that its callers see
    #[arg(long, value_name = "TEXT")]
    pub interface: String,
    /// Where it is called from
    #[arg(long, value_name = "TEXT")]
    pub call_sites: String,
    /// How well it keeps code that changes together in one module
    #[arg(long, value_name = "TEXT")]
    pub locality: String,
    /// The cost of migrating to it
    #[arg(long, value_name = "TEXT")]
    pub migration_cost: String,
    /// The cost of removing it
    #[arg(long, value_name = "TEXT")]
    pub deletion_cost: String,
    /// What would show that it was the wrong choice
    #[arg(long, value_name = "TEXT")]
    pub reversal_evidence: String,
}

/// A change to a design.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum DesignEvent {
    /// The design was created.
    Created {
        /// A short title.
        title: String,
        /// The problem to solve.
        problem: String,
        /// The documents that it derives from.
        parents: Vec<PinnedParent>,
    },
    /// An alternative was added.
    Proposed {
        /// The new alternative.
        alternative: DesignAlternative,
        /// Whether it becomes the selected one.
        select: bool,
    },
    /// The user approved the design. The event repeats what the user saw, so that a merge cannot substitute another
    /// problem or choice.
    Approved {
        /// The approver's note.
        note: String,
        /// The problem that was shown.
        problem: String,
        /// The interface of the chosen alternative.
        interface: Option<String>,
    },
}

/// Creates a design. Without a `name`, one is derived from `title`.
pub fn create_design(
    project: &Project,
    name: Option<&str>,
    title: &str,
    problem: &str,
    parents: &[LineageRef],
) -> Result<DesignDocument> {
    let title = validation::sanitize_text("the title", title)?;
    let problem = validation::sanitize_text("--problem", problem)?;
    aggregate::create_aggregate(project, name, &title.clone(), parents, |parents| DesignEvent::Created {
        title,
        problem,
        parents,
    })
}

/// Adds an alternative to the design `name`, or to the newest design, and selects it if `select` is set. Its interface
/// must differ from those of the others.
pub fn propose_alternative(
    project: &Project,
    name: Option<&str>,
    input: &DesignAlternative,
    select: bool,
) -> Result<DesignDocument> {
    let alternative = DesignAlternative {
        title: validation::sanitize_text("the title", &input.title)?,
        interface: validation::sanitize_text("--interface", &input.interface)?,
        call_sites: validation::sanitize_text("--call-sites", &input.call_sites)?,
        locality: validation::sanitize_text("--locality", &input.locality)?,
        migration_cost: validation::sanitize_text("--migration-cost", &input.migration_cost)?,
        deletion_cost: validation::sanitize_text("--deletion-cost", &input.deletion_cost)?,
        reversal_evidence: validation::sanitize_text("--reversal-evidence", &input.reversal_evidence)?,
    };
    update_aggregate(project, name, |design: &DesignDocument, _| {
        match design.ensure_draft()?.find_by_interface(&alternative.interface) {
            Some(duplicate) => Err(DesignError::DuplicateInterface(duplicate.id.clone()).into()),
            None => Ok(DesignEvent::Proposed { alternative, select }),
        }
    })
}

/// Approves a design after `confirmer` confirms it. `select` overrides the selected alternative. Fails if the design
/// changes while the user is being asked.
pub fn approve_design(
    project: &Project,
    name: Option<&str>,
    note: &str,
    select: Option<&str>,
    confirmer: &dyn UserConfirmation,
) -> Result<DesignDocument> {
    let note = validation::sanitize_text("--note", note)?;
    let presented = find_aggregate::<DesignDocument>(&project.read_log()?, name)?;
    let choice = presented.ensure_draft()?.resolve_selection(select)?;
    let mut question = vec![format!("{}: {}", presented.title, presented.problem)];
    question.extend(choice.map(|NumberedAlternative { id, alternative }| {
        format!("Chosen: {id} {} ({})", alternative.title, alternative.interface)
    }));
    question.extend([format!("Your note: {note}"), "Approve this design?".into()]);

    confirmation::request_confirmation(confirmer, &question)?;
    update_aggregate(project, Some(&presented.name), |design: &DesignDocument, _| {
        if *design != presented {
            return Err(RecordError::ConcurrentModification(LineageKind::Design));
        }
        Ok(DesignEvent::Approved {
            note,
            problem: presented.problem.clone(),
            interface: choice.map(|choice| choice.alternative.interface.clone()),
        })
    })
}

impl DesignDocument {
    fn ensure_draft(&self) -> Result<&Self, DesignError> {
        if self.approval.is_none() { Ok(self) } else { Err(DesignError::AlreadyApproved) }
    }

    /// Returns the alternative to approve. A design with no alternatives claims no comparison and needs no selection.
    fn resolve_selection(&self, select: Option<&str>) -> Result<Option<&NumberedAlternative>, DesignError> {
        match (self.alternatives.len(), select.or(self.selected.as_deref())) {
            (0, None) => Ok(None),
            (1, _) => Err(DesignError::SingleAlternative),
            (_, None) => Err(DesignError::NoneSelected),
            (length, Some(id)) => {
                let index = validation::parse_item_index('A', id, length)
                    .ok_or_else(|| DesignError::NoSuchAlternative(id.into()))?;
                Ok(self.alternatives.get(index))
            }
        }
    }

    /// Finds the alternative with `interface`, ignoring case, whitespace and trailing periods.
    fn find_by_interface(&self, interface: &str) -> Option<&NumberedAlternative> {
        let normalize = |text: &str| text.trim_end_matches('.').to_lowercase().split_whitespace().collect::<String>();
        self.alternatives.iter().find(|numbered| normalize(&numbered.alternative.interface) == normalize(interface))
    }
}

impl Aggregate for DesignDocument {
    const KIND: LineageKind = LineageKind::Design;
    type Event = DesignEvent;

    fn from_creation_event(name: &str, created_at: Timestamp, event: &DesignEvent) -> Option<Self> {
        let DesignEvent::Created { title, problem, .. } = event else { return None };
        let name = name.into();
        let title = title.clone();
        let problem = problem.clone();
        Some(Self { name, title, problem, created_at, alternatives: Vec::new(), selected: None, approval: None })
    }

    fn apply_event(&mut self, event: DesignEvent, _: usize) {
        match event {
            _ if self.approval.is_some() => {}
            DesignEvent::Created { .. } => {}
            DesignEvent::Proposed { alternative, select } => {
                let id = format!("A{}", self.alternatives.len() + 1);
                if select {
                    self.selected = Some(id.clone());
                }
                self.alternatives.push(NumberedAlternative { id, alternative });
            }
            DesignEvent::Approved { problem, .. } if problem != self.problem => {}
            DesignEvent::Approved { note, interface, .. } => {
                self.selected = interface.and_then(|interface| Some(self.find_by_interface(&interface)?.id.clone()));
                self.approval = Some(note);
            }
        }
    }

    fn name(&self) -> &str {
        &self.name
    }
}
