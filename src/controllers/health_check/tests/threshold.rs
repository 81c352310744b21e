//! `spec.remediation.triggerIf`.

use capstan_api::names::annotation;
use serde_json::{Value, json};

use super::NONE;
use super::world::{CHECK, STARTUP, TIMEOUT, World};

fn with_failures(total: usize, failed: usize, trigger: Value) -> World {
    let mut world = World::new(total);
    world.edit(CHECK, json!({"spec": {"remediation": {"triggerIf": trigger}}}));
    (1..=failed).for_each(|index| world.set_node_ready(&format!("a{index}"), "False"));
    world.advance(TIMEOUT);
    world
}

#[test]
fn both_kinds_of_threshold_allow_only_their_counts() {
    let (most, range) = ("unhealthyLessThanOrEqualTo", "unhealthyInRange");
    for (trigger, failed, room) in [
        (Value::Null, 5, Some(0)),
        (json!({most: 2}), 2, Some(0)),
        (json!({most: 2}), 3, None),
        (json!({most: 0}), 1, None),
        (json!({most: "59%"}), 1, Some(1)),
        (json!({most: "59%"}), 3, None),
        (json!({range: "[2-4]"}), 1, None),
        (json!({range: "[2-4]", most: 0}), 3, Some(1)),
        (json!({range: "[2-4]"}), 5, None),
    ] {
        let world = with_failures(5, failed, trigger.clone());
        assert_eq!(world.marked().len(), room.map_or(0, |_| failed), "{failed} of {trigger}");
        assert_eq!(world.check().status.remediations_allowed, room.or(Some(0)), "{failed} of {trigger}");
        assert_eq!(world.allowed().is_true(), room.is_some());
    }
}

#[test]
fn a_threshold_that_blocks_remediation_is_said_on_the_check_on_the_machine_and_in_one_event() {
    let mut world = with_failures(3, 2, json!({"unhealthyLessThanOrEqualTo": "40%"}));
    let cause =
        "2 of 3 Machines are not healthy, and spec.remediation.triggerIf.unhealthyLessThanOrEqualTo allows 1";
    assert_eq!((&*world.allowed().reason, &*world.allowed().message), ("TooManyUnhealthy", cause));
    assert!(world.remediation_held().is_true());
    assert!(
        world.health("a1").message.ends_with("MachineHealthCheck check holds its repair: TooManyUnhealthy")
    );
    assert_eq!((world.advance(3600), world.restart()), (vec![], 0));
    assert_eq!(world.events, [format!("RemediationRestricted: * Machines a1, a2: {cause}")]);

    world.set_node_ready("a2", "True");
    assert_eq!(world.advance(60), ["a1"]);
    assert!(!world.remediation_held().is_true());
}

#[test]
fn machines_that_are_only_starting_raise_no_alarm() {
    let mut world = with_failures(1, 0, json!({"unhealthyLessThanOrEqualTo": 1}));
    world.add_machine("a");
    world.add_machine("a");
    world.advance(1);
    assert!(!world.allowed().is_true() && !world.remediation_held().is_true());
    assert_eq!(world.events, NONE);
}

#[test]
fn past_the_threshold_remediations_go_one_at_a_time_if_the_user_allows_it() {
    let mut world = with_failures(5, 4, json!({"unhealthyLessThanOrEqualTo": 1}));
    world.annotate(CHECK, annotation::REPAIR_ONE_AT_A_TIME, "true");
    assert_eq!(world.advance(0), ["a4"]);
    assert_eq!(world.restart(), 0);
    let failing_replacement = world.replace();
    assert_eq!(world.advance(STARTUP), NONE);
    assert!(
        world
            .remediation_held()
            .message
            .contains("the remediation of Machine a4 has not produced a healthy Machine")
    );
    assert_eq!(world.advance(30), failing_replacement);
    for next in ["a3", "a2", "a1"] {
        let new = world.replace();
        assert_eq!(world.advance(10), NONE);
        world.join(&new[0]);
        assert_eq!(world.advance(10), [next]);
    }
}

#[test]
fn one_at_a_time_does_not_lift_the_lower_end_of_a_range() {
    let mut world = with_failures(5, 1, json!({"unhealthyInRange": "[2-4]"}));
    world.annotate(CHECK, annotation::REPAIR_ONE_AT_A_TIME, "true");
    assert_eq!(world.advance(0), NONE);
}

#[test]
fn a_remediation_that_a_scale_down_ended_delays_the_next_for_an_hour_at_most() {
    let mut world = with_failures(5, 4, json!({"unhealthyLessThanOrEqualTo": 1}));
    world.annotate(CHECK, annotation::REPAIR_ONE_AT_A_TIME, "true");
    assert_eq!(world.advance(0), ["a4"]);
    world.remove("a4");
    assert_eq!(world.advance(3599), NONE);
    assert_eq!(world.advance(1), ["a3"]);
}
