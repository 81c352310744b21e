//! Most Nodes lost together.

use serde_json::json;

use super::NONE;
use super::world::{CHECK, CLUSTER, OUTAGE_SETTLE, STARTUP, TIMEOUT, World};
use crate::api::names::{annotation, label};

fn lose(world: &mut World, names: &[&str]) {
    names.iter().for_each(|name| world.node(name, "Unknown"));
}

/// Four of five Nodes are lost, and the probe is marked.
fn probing() -> World {
    let mut world = World::new(5);
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.pass(TIMEOUT), ["a4"]);
    world
}

fn is_on_record(world: &World) -> bool {
    world.objects[CLUSTER]["metadata"]["annotations"][annotation::OUTAGE].is_string()
}

#[test]
fn it_takes_most_nodes_and_at_least_three_unreachable_together() {
    for (total, lost, status, apart, marked) in [
        (5, 3, "Unknown", 0, 1),
        (3, 3, "Unknown", 0, 1),
        (6, 3, "Unknown", 0, 3),
        (3, 2, "Unknown", 0, 2),
        (5, 3, "False", 0, 3),
        (5, 3, "Unknown", 140, 1),
        (5, 3, "Unknown", 160, 3),
    ] {
        let mut world = World::new(total);
        for index in 1..=lost {
            world.node(&format!("a{index}"), status);
            world.pass(apart);
        }
        assert_eq!(world.pass(TIMEOUT).len(), marked, "{lost} of {total} {status}, {apart} s apart");
    }
    let mut world = World::new(4);
    world.flags.push("--remediation-outage-hold=false");
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.pass(TIMEOUT).len(), 4);
}

#[test]
fn the_rest_go_once_the_replacement_has_stayed_healthy() {
    let mut world = probing();
    assert_eq!((&*world.allowed().reason, &*world.held().reason), ("Outage", "Outage"));
    assert!(world.held().message.starts_with("* Machines a1, a2, a3: 4 Nodes became unreachable together"));
    assert_eq!(world.restart(), 0);
    let new = world.replace();
    assert_eq!(world.pass(100), NONE);
    world.join(&new[0]);
    assert_eq!(world.pass(OUTAGE_SETTLE - 1), NONE);
    assert_eq!(world.pass(1), ["a1", "a2", "a3"]);
    assert!(world.allowed().is_true());
    world.replace();
    world.pass(0);
    assert!(!is_on_record(&world));
}

#[test]
fn only_the_probes_place_is_tried_again_while_replacements_fail() {
    let mut world = probing();
    for wait in [30, 60, 120] {
        let new = world.replace();
        assert_eq!(world.pass(STARTUP + wait), new);
    }
    let new = world.replace();
    world.join(&new[0]);
    world.pass(OUTAGE_SETTLE - 1);
    world.node(&new[0], "Unknown");
    assert_eq!(world.pass(TIMEOUT), new);
}

#[test]
fn the_hold_outlasts_the_majority_that_began_it() {
    let mut world = World::new(5);
    lose(&mut world, &["a1", "a2", "a3"]);
    world.pass(TIMEOUT);
    world.replace();
    assert_eq!(world.pass(STARTUP - 1), NONE);
}

#[test]
fn nodes_that_come_back_with_the_network_are_spared() {
    let mut world = probing();
    let new = world.replace();
    world.join(&new[0]);
    for name in ["a1", "a2"] {
        assert_eq!(world.pass(30), NONE);
        world.node(name, "True");
    }
    assert_eq!(world.pass(30), ["a3"]);
}

#[test]
fn the_hold_ends_when_most_nodes_are_back_even_with_no_replacement() {
    let mut world = probing();
    world.replace();
    ["a1", "a2"].iter().for_each(|name| world.node(name, "True"));
    assert_eq!(world.pass(OUTAGE_SETTLE - 1), NONE);
    assert_eq!(world.pass(1), ["a3"]);
}

#[test]
fn a_clusters_health_checks_share_one_probe() {
    let mut world = World::new(2);
    world.edit(CHECK, json!({"spec": {"selector": {"matchLabels": {"set": "a"}}}}));
    world.add_check("other", json!({"matchLabels": {"set": "b"}}));
    world.add_running("b", 2);
    lose(&mut world, &["a1", "a2", "b3", "b4"]);
    assert_eq!(world.pass(TIMEOUT).len(), 1);
    let new = world.replace();
    world.join(&new[0]);
    assert_eq!(world.pass(OUTAGE_SETTLE).len(), 3);
}

#[test]
fn marks_that_were_waiting_are_taken_back_when_the_outage_shows() {
    let mut world = World::new(5);
    world.objects.get_mut(CHECK).unwrap()["spec"]["checks"]["unhealthyNodeConditions"][0]["timeoutSeconds"] =
        0.into();
    lose(&mut world, &["a1", "a2"]);
    assert_eq!(world.pass(5), ["a1", "a2"]);
    lose(&mut world, &["a3", "a4"]);
    assert_eq!(world.pass(5), ["a2"]);
}

#[test]
fn the_probe_is_a_machine_that_something_will_replace() {
    let mut world = World::new(4);
    world.edit_machine("a4", json!({"metadata": {"ownerReferences": null}}));
    world.edit_machine("a3", json!({"metadata": {"labels": {label::CONTROL_PLANE: ""}}}));
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.pass(TIMEOUT), ["a2"]);
    world.annotate("Machine/a2", annotation::SKIP_REMEDIATION, "");
    assert_eq!(world.pass(0), ["a1"]);
    world.node("a1", "True");
    assert_eq!(world.pass(3600), NONE, "a probe that came back by itself proves nothing");
}

#[test]
fn a_user_can_have_a_held_machine_replaced() {
    let mut world = probing();
    world.annotate("Machine/a1", annotation::REMEDIATE_MACHINE, "");
    assert_eq!(world.pass(0), ["a1", "a4"]);
}

#[test]
fn a_threshold_that_is_breached_allows_no_probe() {
    let mut world = World::new(4);
    world.edit(CHECK, json!({"spec": {"remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": 2}}}}));
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.pass(TIMEOUT), NONE);
    assert_eq!(world.held().reason, "TooManyUnhealthy");
}

#[test]
fn a_second_outage_gets_a_probe_of_its_own() {
    let mut world = probing();
    let new = world.replace();
    world.join(&new[0]);
    world.pass(OUTAGE_SETTLE);
    world.replace().iter().for_each(|name| world.join(name));
    world.pass(10);
    world.names("Node").iter().for_each(|name| world.node(name, "Unknown"));
    assert_eq!(world.pass(TIMEOUT).len(), 1);
}
