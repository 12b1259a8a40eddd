//! Tests for the rules of decision maps.
//!
//! A *grilling* ticket is answered by interviewing the user. The mode `Hitl` (human in the loop) needs a person, and
//! `Afk` (away from keyboard) does not.

use proptest::prelude::*;
use sentinel_test_util::build_proptest_config;

use super::*;

fn build_map(events: impl IntoIterator<Item = MapEvent>) -> DecisionMap {
    let created = MapEvent::Created { destination: "there".into(), fog: Vec::new(), parents: Vec::new() };
    let mut map = DecisionMap::from_creation_event("there", Timestamp::UNIX_EPOCH, &created).unwrap();
    for (position, event) in events.into_iter().enumerate() {
        map.apply_event(event, position);
    }
    map
}

fn build_ticket_event(key: &str, kind: TicketType, blocked_by: &[&str]) -> MapEvent {
    let spec = TicketSpec {
        title: key.into(),
        kind,
        mode: kind.resolve_mode(None).unwrap(),
        question: None,
        verify_command: None,
    };
    let blocked_by = blocked_by.iter().map(ToString::to_string).collect();
    MapEvent::TicketAdded { key: key.into(), spec, blocked_by, from_fog: None }
}

fn build_claim_event(key: &str, claimant: &str) -> MapEvent {
    MapEvent::Claimed { ticket: key.into(), claimant: claimant.into() }
}

fn build_resolution_event(key: &str, answer: &str) -> MapEvent {
    let resolution = TicketResolution {
        answer: answer.into(),
        summary: None,
        human_input: None,
        out_of_scope: false,
        evidence_id: None,
    };
    MapEvent::Resolved { ticket: key.into(), resolution, fog: Vec::new(), exclusions: Vec::new() }
}

#[test]
fn only_task_tickets_choose_their_mode() {
    use TicketMode::*;
    use TicketType::*;
    for (kind, requested, expected) in [
        (Task, None, Some(Afk)),
        (Task, Some(Hitl), Some(Hitl)),
        (Research, None, Some(Afk)),
        (Research, Some(Hitl), None),
        (Grilling, None, Some(Hitl)),
        (Grilling, Some(Hitl), Some(Hitl)),
        (Grilling, Some(Afk), None),
        (Prototype, Some(Afk), None),
    ] {
        assert_eq!(kind.resolve_mode(requested).ok(), expected, "{kind:?} {requested:?}");
    }
}

#[test]
fn enforces_claim_rules() {
    let map = build_map([
        build_ticket_event("held", TicketType::Task, &[]),
        build_ticket_event("waiting", TicketType::Task, &["held", "done"]),
        build_ticket_event("reading", TicketType::Research, &[]),
        build_ticket_event("free", TicketType::Grilling, &[]),
        build_ticket_event("done", TicketType::Task, &[]),
        build_ticket_event("read", TicketType::Research, &["done"]),
        build_claim_event("held", "Ann"),
        build_claim_event("done", "cy"),
        build_resolution_event("done", "yes"),
        build_claim_event("read", "bo"),
    ]);
    for (id, claimant, expected) in [
        ("T1", "ann", "ok"),
        ("T1", "bo", "T1 is held by \"Ann\""),
        ("T2", "bo", "T2 waits for T1"),
        ("T3", "ann", "ok"),
        ("T4", "ANN", "\"ANN\" already holds T1; resolve or release that first"),
        ("T4", "bo", "ok"),
        ("T4", "cy", "ok"),
        ("T5", "cy", "T5 is already resolved"),
        ("T7", "cy", "the map has no ticket \"T7\""),
    ] {
        assert_eq!(
            map.get_claimable_ticket(id, claimant).map_or_else(|refusal| refusal.to_string(), |_| "ok".into()),
            expected
        );
    }
}

proptest! {
    #![proptest_config(build_proptest_config(200))]

    #[test]
    fn first_resolution_wins_in_any_event_order(steps in prop::collection::vec((0..4, "[a-c]", "[a-c]"), 0..30)) {
        let mut created_keys = Vec::new();
        let mut answers = std::collections::HashMap::new();
        let mut events = Vec::new();
        for (action, key, argument) in &steps {
            events.push(match action {
                0 if !created_keys.contains(key) => {
                    created_keys.push(key.clone());
                    build_ticket_event(key, TicketType::Task, &[argument])
                }
                1 => {
                    if created_keys.contains(key) {
                        answers.entry(key).or_insert(argument);
                    }
                    build_resolution_event(key, argument)
                }
                2 => MapEvent::Released { ticket: key.clone() },
                _ => build_claim_event(key, argument),
            });
        }
        let map = build_map(events);
        prop_assert_eq!(map.tickets.len(), created_keys.len());
        for ticket in &map.tickets {
            prop_assert_eq!(
                ticket.resolution.as_ref().map(|resolution| &resolution.answer),
                answers.get(&ticket.key).copied()
            );
        }
    }
}
