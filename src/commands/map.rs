//! `sentinel map`: tracks the decisions that must be made before a plan can be written.
//!
//! A ticket is one decision. The command line calls a question that is still too vague for a ticket "fog".

use std::process::ExitCode;

use anyhow::Result;
use sentinel_project::{
    plan::{Plan, Slug, parse_steps},
    records::{
        find_aggregate, map,
        map::{DecisionMap, MapTicket, NewTicketArgs, TicketMode, TicketResolutionArgs, TicketState},
    },
};
use sentinel_util::text::{abbreviate_id, escape_unprintable};
use serde_json::json;

use crate::cli::{
    args::TimeoutArgs,
    check_report::CheckReport,
    confirm::{OwnerArgs, OwnerConfirmation},
    context::CommandContext,
    output::{TextBuilder, format_count, format_variant},
    records::{NewRecordArgs, print_records},
};

#[derive(clap::Args)]
pub(crate) struct MapArgs {
    #[command(subcommand)]
    command: MapCommand,
    /// The map to work on [default: the newest]
    #[arg(long, global = true, value_name = "NAME")]
    map: Option<String>,
}

#[derive(clap::Subcommand)]
enum MapCommand {
    /// Start a map
    Create {
        /// The goal: the state to reach when the work is done
        destination: String,
        /// An open question that is too vague for a ticket; may be repeated
        #[arg(long, value_name = "TEXT")]
        fog: Vec<String>,
        #[command(flatten)]
        record: NewRecordArgs,
    },
    /// Record an open question that is too vague for a ticket
    Fog {
        /// The question
        note: String,
    },
    /// Record an item as out of scope
    ScopeOut {
        /// The item to exclude
        note: String,
        /// The reason for excluding it
        #[arg(long, value_name = "TEXT")]
        reason: String,
        /// The open question (F1, F2, ...) that this closes
        #[arg(long, value_name = "ID")]
        from_fog: Option<String>,
    },
    /// Add a decision to be made
    Ticket(NewTicketArgs),
    /// Claim a ticket
    Claim {
        /// The ticket, such as T1
        id: String,
        /// The assignee's name
        #[arg(long, value_name = "NAME", default_value = "agent")]
        by: String,
    },
    /// Release a claimed ticket
    Release {
        /// The ticket, such as T1
        id: String,
    },
    /// Run a claimed ticket's check; exits with 2 if it fails or proves nothing
    Verify {
        /// The ticket, such as T1
        id: String,
        #[command(flatten)]
        timeout: TimeoutArgs,
    },
    /// Close a claimed ticket with its answer
    Resolve {
        /// The ticket, such as T1
        id: String,
        #[command(flatten)]
        answer: TicketResolutionArgs,
        #[command(flatten)]
        owner: OwnerArgs,
    },
    /// Create a plan from the decisions and exclusions of a map with nothing open
    Promote {
        /// The plan's name [default: derived from the destination]
        #[arg(long, value_name = "NAME")]
        plan: Option<Slug>,
        /// Its steps, as for `plan create`
        #[arg(long, value_name = "JSON", default_value = "[]", hide_default_value = true)]
        steps: String,
    },
    /// List the maps, newest first
    List,
    /// Show a map's tickets, open questions and exclusions
    Show {
        /// The map [default: the newest]
        name: Option<String>,
    },
}

pub(crate) fn run(context: &CommandContext, args: MapArgs) -> Result<ExitCode> {
    let project = &context.open_project()?;
    let map_name = args.map.as_deref();
    match args.command {
        MapCommand::Create { destination, fog, record } => {
            let map_name = record.name.as_deref().or(map_name);
            print_created_map(context, &map::create_map(project, map_name, &destination, &fog, &record.parents)?)?;
        }
        MapCommand::Fog { note } => {
            let map = map::add_fog(project, map_name, note)?;
            print_change(context, &map, &format!("Noted F{}.", map.fog.len()))?;
        }
        MapCommand::ScopeOut { note, reason, from_fog } => {
            let map = map::add_exclusion(project, map_name, &note, &reason, from_fog.as_deref())?;
            print_change(context, &map, "Noted as out of scope.")?;
        }
        MapCommand::Ticket(ticket_args) => {
            let map = map::add_ticket(project, map_name, &ticket_args)?;
            print_ticket_change(context, &map, &map.tickets.len().to_string(), "added")?;
        }
        MapCommand::Claim { id, by: assignee } => {
            print_ticket_change(context, &map::claim_ticket(project, map_name, &id, &assignee)?, &id, "claimed")?;
        }
        MapCommand::Release { id } => {
            print_ticket_change(context, &map::release_ticket(project, map_name, &id)?, &id, "released")?;
        }
        MapCommand::Verify { id, timeout } => {
            let report = CheckReport::new(map::verify_ticket(project, map_name, &id, timeout.duration, &[])?);
            context.print_report(&report, CheckReport::format)?;
            return Ok(report.exit_code());
        }
        MapCommand::Resolve { id, answer, owner } => {
            let map = map::resolve_ticket(project, map_name, &id, &answer, &OwnerConfirmation::new(context, &owner))?;
            print_ticket_change(context, &map, &id, if answer.out_of_scope { "out of scope" } else { "resolved" })?;
        }
        MapCommand::Promote { plan: plan_name, steps } => {
            let steps = parse_steps(&steps, "--steps")?;
            print_promoted_plan(context, &map::promote_map(project, map_name, plan_name, steps)?)?;
        }
        MapCommand::List => print_records(context, &["MAP", "OPEN", "DECIDED", "DESTINATION"], build_row)?,
        MapCommand::Show { name } => {
            context.print_report(&find_aggregate(&project.read_log()?, name.as_deref().or(map_name))?, format_map)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn print_created_map(context: &CommandContext, map: &DecisionMap) -> Result<()> {
    context.print_report(map, |map| {
        format!("[OK] Created the map {}. Add its decisions with `sentinel map ticket`.", map.name)
    })
}

/// Prints `message`, followed by the items of `map` that are still open.
fn print_change(context: &CommandContext, map: &DecisionMap, message: &str) -> Result<()> {
    context.print_report(map, |map| format!("[OK] {} {}", escape_unprintable(message), format_open_items(map)))
}

/// Prints that the ticket with `ticket_id` is now in `state`.
fn print_ticket_change(context: &CommandContext, map: &DecisionMap, ticket_id: &str, state: &str) -> Result<()> {
    print_change(context, map, &format!("{} is {state}.", map.get_ticket(ticket_id)?.id))
}

fn print_promoted_plan(context: &CommandContext, plan: &Plan) -> Result<()> {
    let report = json!({ "plan": plan.name, "steps": plan.steps.len(), "notes": plan.notes });
    context.print_report(&report, |_| {
        let steps = format_count(plan.steps.len(), "step");
        let notes = format_count(plan.notes.len(), "note");
        format!("[OK] Created the plan {}, with {steps} and {notes}.", plan.name)
    })
}

fn build_row(map: &DecisionMap) -> Vec<String> {
    let open_count = map.list_open_ids().len();
    let decided_count = map.list_decisions().len();
    vec![map.name.clone(), open_count.to_string(), decided_count.to_string(), map.destination.clone()]
}

fn format_open_items(map: &DecisionMap) -> String {
    match map.list_open_ids() {
        open_ids if open_ids.is_empty() => "Nothing is open; `sentinel map promote` makes the plan.".into(),
        open_ids => format!("Open: {}.", open_ids.join(", ")),
    }
}

fn format_map(map: &DecisionMap) -> String {
    let mut text = TextBuilder::default();
    text.add_line(format!("Map {}: {}", map.name, map.destination));
    for ticket @ MapTicket { id, spec, resolution, .. } in &map.tickets {
        let state = match ticket.state {
            TicketState::Blocked => format!("blocked by {}", map.list_open_blockers(ticket).join(", ")),
            TicketState::Claimed => format!("claimed by {}", ticket.claimed_by.as_deref().unwrap_or_default()),
            state => format_variant(state),
        };
        // `Hitl` is human in the loop.
        let mode_note = if spec.mode == TicketMode::Hitl { ", for a person" } else { "" };
        text.add_line(format!("  {id} {} ({}{mode_note}): {state}", spec.title, format_variant(spec.kind)));
        text.add_detail("question", spec.question.as_ref()).add_detail("check", spec.verify_command.as_ref());
        if let Some(resolution) = resolution {
            text.add_detail("answer", Some(&resolution.answer)).add_detail("in short", resolution.summary.as_ref());
            text.add_detail("a person confirmed", resolution.human_input.as_ref());
            text.add_detail("evidence", resolution.evidence_id.as_deref().map(abbreviate_id));
        }
    }
    for question in &map.fog {
        let state = question.replaced_by.as_ref().map_or("fog".into(), |replacement| format!("now {replacement}"));
        text.add_line(format!("  {} {}: {state}", question.id, question.note));
    }
    for exclusion in &map.exclusions {
        text.add_line(format!("  Out of scope: {} ({})", exclusion.note, exclusion.reason));
    }
    text.add_line(format_open_items(map)).build()
}
