//! The documents that accompany the work: decision maps, reviews, designs, research, facts and lessons.
//!
//! Facts and lessons are rows of `MEMORY.md`. The others are rebuilt from records in the project log. Unverified
//! statements are always kept separate from the results of checks.

mod aggregate;
pub mod confirmation;
pub mod design;
pub mod facts;
pub mod lesson;
pub mod map;
pub mod repositories;
pub mod research;
pub mod review;
pub mod validation;

pub use self::aggregate::{Aggregate, find_aggregate, iter_aggregates};
use crate::{ProjectError, lineage, memory::MemoryError, plan::PlanError};

/// A result whose error defaults to [`RecordError`].
pub type Result<T, E = RecordError> = std::result::Result<T, E>;

/// An error from reading or changing a document.
#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    /// The input is invalid. The message says what is wrong, and where.
    #[error("{0}")]
    InvalidInput(String),
    /// No document of this kind exists.
    #[error("there is no {0} yet")]
    NoneCreated(lineage::LineageKind),
    /// A document with this name already exists.
    #[error("there is already a {} named {}; choose another --name", .0.kind, .0.id)]
    DuplicateName(lineage::LineageRef),
    /// The user did not confirm, for the given reason.
    #[error(transparent)]
    NotConfirmed(sentinel_util::error::BoxError),
    /// The document changed while the user was being asked to confirm.
    #[error("the {0} changed while you were being asked, so nothing was recorded; look at it again")]
    ConcurrentModification(lineage::LineageKind),
    /// A map rule was violated.
    #[error(transparent)]
    Map(#[from] map::MapError),
    /// A review rule was violated.
    #[error(transparent)]
    Review(#[from] review::ReviewError),
    /// A design rule was violated.
    #[error(transparent)]
    Design(#[from] design::DesignError),
    /// A research rule was violated.
    #[error(transparent)]
    Research(#[from] research::ResearchError),
    /// A referenced document does not exist, or would form a cycle.
    #[error(transparent)]
    Lineage(#[from] lineage::LineageError),
    /// `MEMORY.md` could not be accessed.
    #[error(transparent)]
    Memory(#[from] MemoryError),
    /// The plan could not be created.
    #[error(transparent)]
    Plan(#[from] PlanError),
    /// The project could not be accessed.
    #[error(transparent)]
    Project(#[from] ProjectError),
}
