//! Decision maps: the open questions between an idea and a plan.
//!
//! A *ticket* is a question that can be worked on. A *fog* item is a question that is still too vague for that.

mod actions;
mod promotion;
mod rules;
#[cfg(test)]
mod tests;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::{
    actions::{
        NewTicketArgs, TicketResolutionArgs, add_exclusion, add_fog, add_ticket, claim_ticket, create_map,
        release_ticket, resolve_ticket, verify_ticket,
    },
    promotion::promote_map,
    rules::MapError,
};
use super::{Aggregate, Result};
use crate::{
    ProjectLog,
    lineage::{LineageKind, PinnedParent},
};

/// Returns the newest map if it has an open ticket or fog item.
pub fn find_active_map(log: &ProjectLog) -> Result<Option<DecisionMap>> {
    Ok(super::iter_aggregates::<DecisionMap>(log).next().transpose()?.filter(|map| !map.list_open_ids().is_empty()))
}

/// The current state of a decision map.
#[derive(Clone, Debug, Serialize)]
pub struct DecisionMap {
    /// The unique name.
    pub name: String,
    /// The goal that the decisions lead to.
    pub destination: String,
    /// When the map was created.
    pub created_at: Timestamp,
    /// All tickets, in creation order.
    pub tickets: Vec<MapTicket>,
    /// All fog items, in creation order.
    pub fog: Vec<FogItem>,
    /// The topics that are out of scope.
    pub exclusions: Vec<ScopeExclusion>,
}

/// The current state of a ticket.
#[derive(Clone, Debug, Serialize)]
pub struct MapTicket {
    /// The ID, such as `T3`.
    pub id: String,
    /// The identifier that events use. Unlike `id`, it does not change in a merge.
    #[serde(skip)]
    key: String,
    /// The specification.
    #[serde(flatten)]
    pub spec: TicketSpec,
    /// The state, derived from the other fields.
    pub state: TicketState,
    /// The IDs of the tickets that must be resolved first.
    pub blocked_by: Vec<String>,
    /// The current claimant.
    pub claimed_by: Option<String>,
    /// The log position of the claim. Only later check runs count.
    #[serde(skip)]
    claim_position: usize,
    /// The answer, if the ticket is closed.
    pub resolution: Option<TicketResolution>,
}

/// A ticket as its author specifies it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TicketSpec {
    /// A short title.
    pub title: String,
    /// The kind of work.
    #[serde(rename = "type")]
    pub kind: TicketType,
    /// Whether a person has to answer it.
    pub mode: TicketMode,
    /// The full question.
    pub question: Option<String>,
    /// The command that must pass before the ticket can be resolved.
    pub verify_command: Option<String>,
}

/// The kind of work that answers a ticket. *Grilling* is an interview with the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum TicketType {
    Research,
    Task,
    Grilling,
    Prototype,
}

/// Whether a ticket needs a person: `hitl` (human in the loop) does, and `afk` (away from keyboard) does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[expect(missing_docs, reason = "clap would add variant docs to `--help`")]
pub enum TicketMode {
    Afk,
    Hitl,
}

/// The state of a ticket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TicketState {
    /// Another open ticket blocks it.
    Blocked,
    /// It can be claimed.
    Ready,
    /// Someone is working on it.
    Claimed,
    /// It is answered.
    Resolved,
    /// It was closed as out of scope.
    OutOfScope,
}

/// The answer to a ticket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TicketResolution {
    /// The full answer.
    pub answer: String,
    /// A one-line summary for the plan.
    #[serde(rename = "gist")]
    pub summary: Option<String>,
    /// The user's statement, which is recorded only after the user has confirmed it.
    pub human_input: Option<String>,
    /// Whether the ticket was closed as out of scope.
    pub out_of_scope: bool,
    /// The record ID of the passing check run.
    pub evidence_id: Option<String>,
}

/// A question that is too vague to be a ticket.
#[derive(Clone, Debug, Serialize)]
pub struct FogItem {
    /// The ID, such as `F1`.
    pub id: String,
    /// The identifier that events use. Unlike `id`, it does not change in a merge.
    #[serde(skip)]
    key: String,
    /// The question.
    pub note: String,
    /// The ID of the ticket that replaced it, or `out of scope`.
    #[serde(rename = "became")]
    pub replaced_by: Option<String>,
}

/// A topic that is out of scope.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScopeExclusion {
    /// The topic.
    pub note: String,
    /// Why it is excluded.
    pub reason: String,
}

/// A fog item as it is stored in an event.
#[derive(Serialize, Deserialize)]
pub struct NewFogItem {
    key: String,
    note: String,
}

/// A change to a map. Events refer to tickets and fog items by key, not by ID.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum MapEvent {
    /// The map was created.
    Created {
        /// The goal.
        destination: String,
        /// The initial fog items.
        fog: Vec<NewFogItem>,
        /// The documents that it derives from.
        parents: Vec<PinnedParent>,
    },
    /// Fog items were added.
    #[serde(rename = "fogged")]
    FogAdded {
        /// The new items.
        fog: Vec<NewFogItem>,
    },
    /// A topic was excluded from the scope.
    #[serde(rename = "scoped_out")]
    ExclusionAdded {
        /// The exclusion.
        exclusion: ScopeExclusion,
        /// The key of the fog item that it closes.
        from_fog: Option<String>,
    },
    /// A ticket was added.
    #[serde(rename = "ticketed")]
    TicketAdded {
        /// The new ticket's key.
        key: String,
        /// The specification.
        #[serde(rename = "terms")]
        spec: TicketSpec,
        /// The keys of the blocking tickets.
        blocked_by: Vec<String>,
        /// The key of the fog item that it replaces.
        from_fog: Option<String>,
    },
    /// A ticket was claimed.
    Claimed {
        /// The ticket's key.
        ticket: String,
        /// Who claimed it.
        #[serde(rename = "by")]
        claimant: String,
    },
    /// A claim was released.
    Released {
        /// The ticket's key.
        ticket: String,
    },
    /// A ticket was closed.
    Resolved {
        /// The ticket's key.
        ticket: String,
        /// The answer.
        resolution: TicketResolution,
        /// The fog items that the answer raised.
        fog: Vec<NewFogItem>,
        /// The topics that the answer excludes.
        exclusions: Vec<ScopeExclusion>,
    },
}

impl Aggregate for DecisionMap {
    const KIND: LineageKind = LineageKind::Map;
    type Event = MapEvent;

    fn from_creation_event(name: &str, created_at: Timestamp, event: &MapEvent) -> Option<Self> {
        let MapEvent::Created { destination, .. } = event else { return None };
        let name = name.into();
        let destination = destination.clone();
        Some(Self { name, destination, created_at, tickets: Vec::new(), fog: Vec::new(), exclusions: Vec::new() })
    }

    fn apply_event(&mut self, event: MapEvent, position: usize) {
        match event {
            MapEvent::Created { fog, .. } | MapEvent::FogAdded { fog } => self.add_fog_items(fog),
            MapEvent::ExclusionAdded { exclusion, from_fog } => {
                self.exclusions.push(exclusion);
                self.close_fog_item(from_fog, "out of scope");
            }
            MapEvent::TicketAdded { key, spec, blocked_by, from_fog } => {
                let id = format!("T{}", self.tickets.len() + 1);
                self.close_fog_item(from_fog, &id);
                let blockers = self.tickets.iter().filter(|ticket| blocked_by.contains(&ticket.key));
                let blocked_by = blockers.map(|ticket| ticket.id.clone()).collect();
                self.tickets.push(MapTicket {
                    id,
                    key,
                    spec,
                    state: TicketState::Ready,
                    blocked_by,
                    claimed_by: None,
                    claim_position: 0,
                    resolution: None,
                });
            }
            MapEvent::Claimed { ticket, claimant } => self.update_open_ticket(&ticket, |ticket| {
                if ticket.claimed_by.is_none() {
                    ticket.claimed_by = Some(claimant);
                    ticket.claim_position = position;
                }
            }),
            MapEvent::Released { ticket } => self.update_open_ticket(&ticket, |ticket| ticket.claimed_by = None),
            MapEvent::Resolved { ticket, resolution, fog, exclusions } => {
                self.update_open_ticket(&ticket, |ticket| ticket.resolution = Some(resolution));
                self.add_fog_items(fog);
                self.exclusions.extend(exclusions);
            }
        }
        for index in 0..self.tickets.len() {
            self.tickets[index].state = self.compute_ticket_state(&self.tickets[index]);
        }
    }

    fn name(&self) -> &str {
        &self.name
    }
}

impl DecisionMap {
    pub(crate) fn iter_open_tickets(&self) -> impl Iterator<Item = &MapTicket> {
        self.tickets.iter().filter(|ticket| ticket.resolution.is_none())
    }

    /// Iterates over the fog items that have not been replaced or excluded.
    pub fn iter_open_fog(&self) -> impl Iterator<Item = &FogItem> {
        self.fog.iter().filter(|fog| fog.replaced_by.is_none())
    }

    /// Returns the IDs of the open tickets and fog items.
    pub fn list_open_ids(&self) -> Vec<&str> {
        self.iter_open_tickets().map(|ticket| &*ticket.id).chain(self.iter_open_fog().map(|fog| &*fog.id)).collect()
    }

    /// Returns the IDs of the open tickets that block `ticket`.
    pub fn list_open_blockers<'a>(&self, ticket: &'a MapTicket) -> Vec<&'a str> {
        let is_open = |id: &&str| self.get_ticket(id).is_ok_and(|blocker| blocker.resolution.is_none());
        ticket.blocked_by.iter().map(String::as_str).filter(is_open).collect()
    }

    fn compute_ticket_state(&self, ticket: &MapTicket) -> TicketState {
        match &ticket.resolution {
            Some(resolution) if resolution.out_of_scope => TicketState::OutOfScope,
            Some(_) => TicketState::Resolved,
            None if ticket.claimed_by.is_some() => TicketState::Claimed,
            None if self.list_open_blockers(ticket).is_empty() => TicketState::Ready,
            None => TicketState::Blocked,
        }
    }

    fn add_fog_items(&mut self, fog: Vec<NewFogItem>) {
        for NewFogItem { key, note } in fog {
            self.fog.push(FogItem { id: format!("F{}", self.fog.len() + 1), key, note, replaced_by: None });
        }
    }

    fn close_fog_item(&mut self, key: Option<String>, replacement: &str) {
        if let Some(fog) = self.fog.iter_mut().find(|fog| Some(&fog.key) == key.as_ref()) {
            fog.replaced_by.get_or_insert(replacement.into());
        }
    }

    fn update_open_ticket(&mut self, key: &str, update: impl FnOnce(&mut MapTicket)) {
        if let Some(ticket) = self.tickets.iter_mut().find(|ticket| ticket.key == key && ticket.resolution.is_none()) {
            update(ticket);
        }
    }
}
