//! The rules of a decision map. This module reads neither the log nor any file.
//!
//! A *fog* item is a question that is too vague to be a ticket. A *grilling* ticket is answered by interviewing the
//! user. The mode `Hitl` (human in the loop) needs a person, and `Afk` (away from keyboard) does not.

use sentinel_util::text::quote_untrusted;

use super::{DecisionMap, FogItem, MapTicket, TicketMode, TicketType};
use crate::{records::validation::parse_item_index, verify::evidence::CheckFailureReason};

/// An operation that the map's rules do not allow.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum MapError {
    /// No ticket has this ID.
    #[error("the map has no ticket {}", quote_untrusted(.0))]
    NoSuchTicket(String),
    /// No fog item has this ID.
    #[error("the map has no fog {}", quote_untrusted(.0))]
    NoSuchFog(String),
    /// The fog item is already closed.
    #[error("{id} has already become {replaced_by}")]
    FogAlreadyClosed {
        /// The fog item's ID.
        id: String,
        /// What replaced it.
        replaced_by: String,
    },
    /// The requested mode is not available for the ticket's type.
    #[error("only a task may choose its mode: grilling and prototype always need a person, and research never does")]
    FixedMode,
    /// The ticket with this ID is closed.
    #[error("{0} is already resolved")]
    AlreadyResolved(String),
    /// Open tickets block the ticket.
    #[error("{id} waits for {blockers}")]
    Blocked {
        /// The ticket's ID.
        id: String,
        /// The comma-separated IDs of the blocking tickets.
        blockers: String,
    },
    /// Someone else has claimed the ticket.
    #[error("{id} is held by {}", quote_untrusted(claimant))]
    AlreadyClaimed {
        /// The ticket's ID.
        id: String,
        /// The current claimant.
        claimant: String,
    },
    /// The claimant already has another ticket.
    #[error("{} already holds {id}; resolve or release that first", quote_untrusted(claimant))]
    ClaimantBusy {
        /// The ID of that other ticket.
        id: String,
        /// The claimant.
        claimant: String,
    },
    /// The ticket with this ID must be claimed first.
    #[error("{0} is not claimed; start with `sentinel map claim {0}`")]
    Unclaimed(String),
    /// The ticket with this ID has no check command.
    #[error("{0} has no check; one is given with --verify when a ticket is made")]
    NoCheck(String),
    /// The ticket with this ID needs confirmed human input.
    #[error("{0} is for a person to decide, who gives their words with --human-input and confirms them")]
    ConfirmationRequired(String),
    /// The ticket's check has no valid passing run.
    #[error("{id} is not proven: {reason}. Run `sentinel map verify {id}`")]
    Unverified {
        /// The ticket's ID.
        id: String,
        /// Why no run counts.
        reason: CheckFailureReason,
    },
    /// The map cannot be promoted while these comma-separated items are open.
    #[error("the map cannot be promoted yet; still open: {0}")]
    OpenItems(String),
    /// The map was already promoted to the plan with this name.
    #[error("the map has not changed since it became the plan {0}; to make another, name it with --plan")]
    AlreadyPromoted(String),
}

impl TicketType {
    /// Returns the mode of a ticket of this type. Only a task may choose its mode.
    pub(super) fn resolve_mode(self, requested: Option<TicketMode>) -> Result<TicketMode, MapError> {
        let required = match self {
            Self::Task => return Ok(requested.unwrap_or(TicketMode::Afk)),
            Self::Research => TicketMode::Afk,
            Self::Grilling | Self::Prototype => TicketMode::Hitl,
        };
        if requested.is_none_or(|requested| requested == required) { Ok(required) } else { Err(MapError::FixedMode) }
    }
}

impl DecisionMap {
    /// Returns the ticket with an `id` such as `T2`.
    pub fn get_ticket(&self, id: &str) -> Result<&MapTicket, MapError> {
        let index = parse_item_index('T', id, self.tickets.len()).ok_or_else(|| MapError::NoSuchTicket(id.into()))?;
        Ok(&self.tickets[index])
    }

    pub(super) fn get_open_fog(&self, id: &str) -> Result<&FogItem, MapError> {
        let fog = &self.fog[parse_item_index('F', id, self.fog.len()).ok_or_else(|| MapError::NoSuchFog(id.into()))?];
        match &fog.replaced_by {
            Some(replaced_by) => {
                Err(MapError::FogAlreadyClosed { id: fog.id.clone(), replaced_by: replaced_by.clone() })
            }
            None => Ok(fog),
        }
    }

    /// Returns the ticket `id` if `claimant` may claim it. A claimant may hold any number of research tickets, but
    /// only one ticket of the other types.
    pub(super) fn get_claimable_ticket(&self, id: &str, claimant: &str) -> Result<&MapTicket, MapError> {
        let ticket = self.get_open_ticket(id)?;
        let id = ticket.id.clone();
        let blockers = self.list_open_blockers(ticket);
        if !blockers.is_empty() {
            return Err(MapError::Blocked { id, blockers: blockers.join(", ") });
        }
        let is_claimant = |holder: &str| holder.to_lowercase() == claimant.to_lowercase();
        if let Some(holder) = &ticket.claimed_by {
            return if is_claimant(holder) {
                Ok(ticket)
            } else {
                Err(MapError::AlreadyClaimed { id, claimant: holder.clone() })
            };
        }

        let is_exclusive = |ticket: &MapTicket| ticket.spec.kind != TicketType::Research;
        if !is_exclusive(ticket) {
            return Ok(ticket);
        }
        match self
            .iter_open_tickets()
            .find(|claimed| is_exclusive(claimed) && claimed.claimed_by.as_deref().is_some_and(is_claimant))
        {
            Some(claimed) => Err(MapError::ClaimantBusy { id: claimed.id.clone(), claimant: claimant.into() }),
            None => Ok(ticket),
        }
    }

    pub(super) fn get_claimed_ticket(&self, id: &str) -> Result<&MapTicket, MapError> {
        let ticket = self.get_open_ticket(id)?;
        if ticket.claimed_by.is_some() { Ok(ticket) } else { Err(MapError::Unclaimed(ticket.id.clone())) }
    }

    fn get_open_ticket(&self, id: &str) -> Result<&MapTicket, MapError> {
        let ticket = self.get_ticket(id)?;
        if ticket.resolution.is_none() { Ok(ticket) } else { Err(MapError::AlreadyResolved(ticket.id.clone())) }
    }

    /// Returns one line for each resolved ticket.
    pub fn list_decisions(&self) -> Vec<String> {
        self.format_resolutions(false).collect()
    }

    /// Returns one line for each excluded ticket or topic, with the reason.
    pub(crate) fn list_exclusions(&self) -> Vec<String> {
        let notes = self.exclusions.iter().map(|exclusion| format!("{}: {}", exclusion.note, exclusion.reason));
        self.format_resolutions(true).chain(notes).collect()
    }

    fn format_resolutions(&self, out_of_scope: bool) -> impl Iterator<Item = String> {
        self.tickets.iter().filter_map(move |ticket| {
            let resolution = ticket.resolution.as_ref().filter(|resolution| resolution.out_of_scope == out_of_scope)?;
            Some(format!("{}: {}", ticket.spec.title, resolution.summary.as_ref().unwrap_or(&resolution.answer)))
        })
    }
}
