//! The operations on a decision map. Each validates its input, checks the map's rules under the log's lock, and
//! appends one record.
//!
//! In every function, `name` selects the map, and `None` selects the newest. A *fog* item is a question that is too
//! vague to be a ticket. A *grilling* ticket is answered by interviewing the user. The mode `hitl` (human in the loop)
//! needs a person, and `afk` (away from keyboard) does not.

use std::{ffi::OsString, time::Duration};

use super::{
    DecisionMap, MapError, MapEvent, MapTicket, NewFogItem, ScopeExclusion, TicketMode, TicketResolution, TicketSpec,
    TicketType,
};
use crate::{
    Project, ProjectLog, ProjectLogEntry,
    lineage::LineageRef,
    records::{
        Aggregate, RecordError, Result, aggregate, aggregate::update_aggregate, confirmation,
        confirmation::UserConfirmation, find_aggregate, validation,
    },
    verify::{
        CheckRequest, CheckRun,
        evidence::{EvidenceRequirement, find_passing_run},
    },
    workspace::SnapshotScope,
};

/// The arguments for a new ticket.
#[derive(clap::Args)]
pub struct NewTicketArgs {
    /// The decision, in a few words
    pub title: String,
    /// Grilling and prototype need a person; research does not; a task may choose
    #[arg(long = "type", value_name = "TYPE", ignore_case = true)]
    pub kind: TicketType,
    /// The question in full
    #[arg(long, value_name = "TEXT")]
    pub question: Option<String>,
    /// A ticket that has to be resolved first
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    pub blocked_by: Vec<String>,
    /// A check that has to pass before it is resolved
    #[arg(long, value_name = "COMMAND")]
    pub verify: Option<String>,
    /// The fog item that the ticket replaces
    #[arg(long, value_name = "ID")]
    pub from_fog: Option<String>,
    /// For a task: hitl if a person has to answer it [default: afk]
    #[arg(long, ignore_case = true)]
    pub mode: Option<TicketMode>,
}

/// The arguments for resolving a ticket.
#[derive(clap::Args)]
pub struct TicketResolutionArgs {
    /// What was decided
    #[arg(long, value_name = "TEXT")]
    pub answer: String,
    /// A one-line summary of the answer, for the plan's notes
    #[arg(long, value_name = "TEXT")]
    pub gist: Option<String>,
    /// A person's statement, which that person must confirm
    #[arg(long, value_name = "TEXT")]
    pub human_input: Option<String>,
    /// Close the ticket as out of scope
    #[arg(long)]
    pub out_of_scope: bool,
    /// A vague question that the answer raised
    #[arg(long, value_name = "TEXT")]
    pub fog: Vec<String>,
    /// Something that the answer rules out
    #[arg(long, value_name = "TEXT")]
    pub scope_out: Vec<String>,
}

/// Creates a map with the goal `destination`, and a fog item (a question too vague for a ticket) for each of `fog`.
pub fn create_map(
    project: &Project,
    name: Option<&str>,
    destination: &str,
    fog: &[String],
    parents: &[LineageRef],
) -> Result<DecisionMap> {
    let destination = validation::sanitize_text("the destination", destination)?;
    let fog = build_fog_items(fog)?;
    aggregate::create_aggregate(project, name, &destination.clone(), parents, |parents| MapEvent::Created {
        destination,
        fog,
        parents,
    })
}

/// Adds a fog item with the text `note`.
pub fn add_fog(project: &Project, name: Option<&str>, note: String) -> Result<DecisionMap> {
    let fog = build_fog_items(&[note])?;
    update_aggregate(project, name, |_: &DecisionMap, _| Ok(MapEvent::FogAdded { fog }))
}

/// Excludes `note` from the scope for `reason`, and closes the fog item with the ID `fog` if one is given.
pub fn add_exclusion(
    project: &Project,
    name: Option<&str>,
    note: &str,
    reason: &str,
    fog: Option<&str>,
) -> Result<DecisionMap> {
    let exclusion = ScopeExclusion {
        note: validation::sanitize_text("the note", note)?,
        reason: validation::sanitize_text("--reason", reason)?,
    };
    update_aggregate(project, name, |map: &DecisionMap, _| {
        Ok(MapEvent::ExclusionAdded { exclusion, from_fog: find_fog_key(map, fog)? })
    })
}

/// Adds a ticket. The tickets and the fog item that `args` refers to must exist.
pub fn add_ticket(project: &Project, name: Option<&str>, args: &NewTicketArgs) -> Result<DecisionMap> {
    let spec = TicketSpec {
        title: validation::sanitize_text("the title", &args.title)?,
        kind: args.kind,
        mode: args.kind.resolve_mode(args.mode)?,
        question: validation::sanitize_optional_text("--question", args.question.as_deref())?,
        verify_command: args
            .verify
            .as_deref()
            .map(|command| validation::validate_check_command("--verify", command))
            .transpose()?,
    };
    update_aggregate(project, name, |map: &DecisionMap, _| {
        let blockers = validation::check_item_count("--blocked-by", &args.blocked_by)?.iter();
        let blocked_by = blockers.map(|id| Ok(map.get_ticket(id)?.key.clone())).collect::<Result<_>>()?;
        Ok(MapEvent::TicketAdded {
            key: aggregate::generate_item_key(),
            spec,
            blocked_by,
            from_fog: find_fog_key(map, args.from_fog.as_deref())?,
        })
    })
}

/// Claims the ticket `id` for `claimant`.
pub fn claim_ticket(project: &Project, name: Option<&str>, id: &str, claimant: &str) -> Result<DecisionMap> {
    let claimant = validation::sanitize_text("--by", claimant)?;
    update_aggregate(project, name, |map: &DecisionMap, _| {
        Ok(MapEvent::Claimed { ticket: map.get_claimable_ticket(id, &claimant)?.key.clone(), claimant })
    })
}

/// Releases the claim on the ticket `id`.
pub fn release_ticket(project: &Project, name: Option<&str>, id: &str) -> Result<DecisionMap> {
    update_aggregate(project, name, |map: &DecisionMap, _| {
        Ok(MapEvent::Released { ticket: map.get_claimed_ticket(id)?.key.clone() })
    })
}

/// Runs the check of the claimed ticket `id`, prefixed with `launcher`.
pub fn verify_ticket(
    project: &Project,
    name: Option<&str>,
    id: &str,
    timeout: Duration,
    launcher: &[OsString],
) -> Result<ProjectLogEntry<CheckRun>> {
    let map: DecisionMap = find_aggregate(&project.read_log()?, name)?;
    let ticket = map.get_claimed_ticket(id)?;
    let command = ticket.spec.verify_command.as_deref().ok_or_else(|| MapError::NoCheck(ticket.id.clone()))?;
    let check = CheckRequest {
        command,
        claim: Some(&ticket.spec.title),
        timeout,
        owner: Some(format_check_owner(&map, ticket)),
    };
    Ok(check.run_with_launcher(launcher, project)?.0)
}

/// Resolves the claimed ticket `id`. Its check must have passed, and `confirmer` must confirm any human input.
pub fn resolve_ticket(
    project: &Project,
    name: Option<&str>,
    id: &str,
    args: &TicketResolutionArgs,
    confirmer: &dyn UserConfirmation,
) -> Result<DecisionMap> {
    let mut resolution = TicketResolution {
        answer: validation::sanitize_text("--answer", &args.answer)?,
        summary: validation::sanitize_optional_text("--gist", args.gist.as_deref())?,
        human_input: validation::sanitize_optional_text("--human-input", args.human_input.as_deref())?,
        out_of_scope: args.out_of_scope,
        evidence_id: None,
    };
    let fog = build_fog_items(&args.fog)?;
    let notes = validation::sanitize_texts("--scope-out", &args.scope_out)?;

    let log = project.read_log()?;
    let presented_map: DecisionMap = find_aggregate(&log, name)?;
    let presented_ticket = presented_map.get_claimed_ticket(id)?;
    let compute_tree_digest = || Result::<_>::Ok(project.take_snapshot(SnapshotScope::Sources)?.digest());
    if let Some(human_input) = &resolution.human_input {
        // The evidence is checked first, so that the user is not asked to confirm something that would be rejected.
        require_evidence(&log, &presented_map, presented_ticket, &resolution, &compute_tree_digest()?)?;
        confirmation::request_confirmation(
            confirmer,
            &build_confirmation_prompt(presented_ticket, &resolution, human_input, &notes),
        )?;
    }

    let tree_digest =
        if presented_ticket.spec.verify_command.is_some() { compute_tree_digest()? } else { String::new() };
    update_aggregate(project, Some(&presented_map.name), |map: &DecisionMap, log| {
        let ticket = map.get_claimed_ticket(id)?;
        if ticket.key != presented_ticket.key {
            return Err(RecordError::ConcurrentModification(DecisionMap::KIND));
        }
        resolution.evidence_id = require_evidence(log, map, ticket, &resolution, &tree_digest)?;
        let reason = format!("ruled out by \"{}\"", ticket.spec.title);
        let exclusions = notes.into_iter().map(|note| ScopeExclusion { note, reason: reason.clone() }).collect();
        Ok(MapEvent::Resolved { ticket: ticket.key.clone(), resolution, fog, exclusions })
    })
}

/// Checks that `ticket` may be resolved, and returns the ID of the passing run if one is required. A ticket whose
/// check cannot pass may be ruled out of scope, but only by a person.
fn require_evidence(
    log: &ProjectLog,
    map: &DecisionMap,
    ticket: &MapTicket,
    resolution: &TicketResolution,
    tree_digest: &str,
) -> Result<Option<String>> {
    let is_confirmed = resolution.human_input.is_some();
    if ticket.spec.mode == TicketMode::Hitl && !is_confirmed {
        return Err(MapError::ConfirmationRequired(ticket.id.clone()).into());
    }
    let command = ticket.spec.verify_command.as_deref();
    if command.is_none() || resolution.out_of_scope && is_confirmed {
        return Ok(None);
    }
    let owner = &format_check_owner(map, ticket);
    let requirement = EvidenceRequirement { command, owner, start_position: ticket.claim_position, tree_digest };
    match find_passing_run(log, requirement)? {
        Ok(run) => Ok(Some(run.id)),
        Err(_) if resolution.out_of_scope => Err(MapError::ConfirmationRequired(ticket.id.clone()).into()),
        Err(failure) => Err(MapError::Unverified { id: ticket.id.clone(), reason: failure }.into()),
    }
}

/// Returns a prompt that shows everything the plan will attribute to the user.
fn build_confirmation_prompt(
    ticket: &MapTicket,
    resolution: &TicketResolution,
    human_input: &str,
    exclusions: &[String],
) -> Vec<String> {
    let mut lines = vec![format!("{}: {}", ticket.id, ticket.spec.title), format!("Answer: {}", resolution.answer)];
    lines.extend(resolution.summary.iter().map(|summary| format!("In short: {summary}")));
    lines.extend(exclusions.iter().map(|note| format!("Ruled out: {note}")));
    let verb = if resolution.out_of_scope { "Rule it out of scope" } else { "Resolve it" };
    lines.extend([format!("Your words: {human_input}"), format!("{verb} in your name?")]);
    lines
}

fn format_check_owner(map: &DecisionMap, ticket: &MapTicket) -> String {
    format!("map:{}/{}", map.name, ticket.id)
}

fn build_fog_items(notes: &[String]) -> Result<Vec<NewFogItem>> {
    Ok(validation::sanitize_texts("the fog", notes)?
        .into_iter()
        .map(|note| NewFogItem { key: aggregate::generate_item_key(), note })
        .collect())
}

fn find_fog_key(map: &DecisionMap, id: Option<&str>) -> Result<Option<String>> {
    id.map(|id| Ok(map.get_open_fog(id)?.key.clone())).transpose()
}
