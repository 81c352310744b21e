//! Remediation when most of a cluster's Nodes become unreachable together.

use capstan_api::SignedDuration;
use capstan_api::names::{annotation, label};
use serde_json::json;

use super::NONE;
use super::world::{CHECK, CLUSTER, OUTAGE_SETTLE, SETTLE, STARTUP, TIMEOUT, World};

fn lose(world: &mut World, names: &[&str]) {
    names.iter().for_each(|name| world.set_node_ready(name, "Unknown"));
}

/// Four of five Nodes are lost, and the probe is marked.
fn probing() -> World {
    let mut world = World::new(5);
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.advance(TIMEOUT), ["a4"]);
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
            world.set_node_ready(&format!("a{index}"), status);
            world.advance(apart);
        }
        assert_eq!(world.advance(TIMEOUT).len(), marked, "{lost} of {total} {status}, {apart} s apart");
    }
    let mut world = World::new(4);
    world.flags.push("--remediation-outage-hold=false");
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.advance(TIMEOUT).len(), 4);
}

#[test]
fn the_rest_go_once_the_replacement_has_stayed_healthy() {
    let mut world = probing();
    assert_eq!((&*world.allowed().reason, &*world.remediation_held().reason), ("Outage", "Outage"));
    assert!(
        world
            .remediation_held()
            .message
            .starts_with("* Machines a1, a2, a3: 4 Nodes became unreachable together")
    );
    assert_eq!(world.restart(), 0);
    let new = world.replace();
    assert_eq!(world.advance(100), NONE);
    world.join(&new[0]);
    assert_eq!(world.advance(OUTAGE_SETTLE - 1), NONE);
    assert_eq!(world.advance(1), ["a1", "a2", "a3"]);
    assert!(world.allowed().is_true());
    world.replace();
    world.advance(0);
    assert!(!is_on_record(&world));
}

#[test]
fn only_the_probes_replacements_are_remediated_while_they_keep_failing() {
    let mut world = probing();
    for wait in [30, 60, 120] {
        let new = world.replace();
        assert_eq!(world.advance(STARTUP + wait), new);
    }
    let new = world.replace();
    world.join(&new[0]);
    world.advance(OUTAGE_SETTLE - 1);
    world.set_node_ready(&new[0], "Unknown");
    assert_eq!(world.advance(TIMEOUT), new);
}

#[test]
fn an_outage_goes_on_when_the_lost_nodes_are_no_longer_a_majority() {
    let mut world = World::new(5);
    lose(&mut world, &["a1", "a2", "a3"]);
    world.advance(TIMEOUT);
    world.replace();
    assert_eq!(world.advance(STARTUP - 1), NONE);
}

#[test]
fn nodes_that_come_back_with_the_network_are_spared() {
    let mut world = probing();
    let new = world.replace();
    world.join(&new[0]);
    for name in ["a1", "a2"] {
        assert_eq!(world.advance(30), NONE);
        world.set_node_ready(name, "True");
    }
    assert_eq!(world.advance(30), ["a3"]);
}

#[test]
fn an_outage_ends_when_most_nodes_are_back_even_with_no_replacement() {
    let mut world = probing();
    world.replace();
    world.advance(1);
    ["a1", "a2"].iter().for_each(|name| world.set_node_ready(name, "True"));
    assert_eq!(world.advance(OUTAGE_SETTLE - 1), NONE);
    assert_eq!(world.advance(1), ["a3"]);
}

#[test]
fn a_clusters_health_checks_share_one_probe() {
    let mut world = World::new(2);
    world.edit(CHECK, json!({"spec": {"selector": {"matchLabels": {"set": "a"}}}}));
    world.add_check("other", json!({"matchLabels": {"set": "b"}}));
    world.add_running("b", 2);
    lose(&mut world, &["a1", "a2", "b3", "b4"]);
    assert_eq!(world.advance(TIMEOUT).len(), 1);
    let new = world.replace();
    world.join(&new[0]);
    assert_eq!(world.advance(OUTAGE_SETTLE).len(), 3);
}

#[test]
fn marks_that_were_waiting_are_taken_back_when_the_outage_shows() {
    let mut world = World::new(5);
    world.objects.get_mut(CHECK).unwrap()["spec"]["checks"]["unhealthyNodeConditions"][0]["timeoutSeconds"] =
        0.into();
    lose(&mut world, &["a1", "a2"]);
    assert_eq!(world.advance(5), ["a1", "a2"]);
    lose(&mut world, &["a3", "a4"]);
    assert_eq!(world.advance(5), ["a2"]);
}

#[test]
fn the_probe_is_a_machine_that_something_will_replace() {
    let mut world = World::new(4);
    world.edit_machine("a4", json!({"metadata": {"ownerReferences": null}}));
    world.edit_machine("a3", json!({"metadata": {"labels": {label::CONTROL_PLANE: ""}}}));
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.advance(TIMEOUT), ["a2"]);
    world.annotate("Machine/a2", annotation::SKIP_REMEDIATION, "");
    assert_eq!(world.advance(0), ["a1"]);
    world.set_node_ready("a1", "True");
    assert_eq!(world.advance(3600), NONE, "a probe that came back by itself proves nothing");
}

#[test]
fn a_user_can_have_a_blocked_machine_replaced() {
    let mut world = probing();
    world.remove("a4");
    assert_eq!(world.advance(86_400), NONE, "no replacement comes");
    world.annotate("Machine/a1", annotation::REMEDIATE_MACHINE, "");
    assert_eq!(world.advance(0), ["a1"]);
    assert!(world.remediation_held().message.contains("the remediation of Machine a1"));
    let new = world.replace();
    world.join(&new[0]);
    assert_eq!(world.advance(OUTAGE_SETTLE), ["a2", "a3"]);
}

#[test]
fn a_threshold_that_is_breached_allows_no_probe() {
    let mut world = World::new(4);
    world.edit(CHECK, json!({"spec": {"remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": 2}}}}));
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.advance(TIMEOUT), NONE);
    assert_eq!(world.remediation_held().reason, "TooManyUnhealthy");
}

#[test]
fn a_second_outage_gets_a_probe_of_its_own() {
    let mut world = probing();
    let new = world.replace();
    world.join(&new[0]);
    world.advance(OUTAGE_SETTLE);
    world.replace().iter().for_each(|name| world.join(name));
    world.advance(10);
    world.names("Node").iter().for_each(|name| world.set_node_ready(name, "Unknown"));
    assert_eq!(world.advance(TIMEOUT).len(), 1);
}

#[test]
fn a_recovery_is_not_taken_for_a_few_dead_hosts() {
    for (threshold, down_for) in [("40%", 3600), ("100%", TIMEOUT - 5)] {
        let mut world = World::new(10);
        world.edit(
            CHECK,
            json!({"spec": {"remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": threshold}}}}),
        );
        let nodes = world.names("Node");
        nodes.iter().for_each(|name| world.set_node_ready(name, "Unknown"));
        world.advance(down_for);
        for name in nodes {
            world.set_node_ready(&name, "True");
            assert_eq!(world.advance(1), NONE, "{name} at {threshold}");
        }
        assert!(!is_on_record(&world));
    }
}

#[test]
fn after_a_restore_no_machine_passes_for_a_replacement() {
    let mut world = probing();
    world.replace();
    world.advance(10);
    for name in world.names("Machine") {
        world.edit_machine(&name, json!({"metadata": {"creationTimestamp": world.now}}));
    }
    world.edit(CLUSTER, json!({"metadata": {"uid": "restored"}}));
    assert_eq!(world.advance(STARTUP - 1).len(), 1, "a new probe");
}

#[test]
fn nodes_that_are_deleted_have_not_come_back() {
    let mut world = probing();
    world.replace();
    ["a1", "a2"].iter().for_each(|name| world.remove(name));
    assert_eq!(world.advance(OUTAGE_SETTLE + 1), NONE);
    world.objects.remove("Node/a3");
    assert_eq!(world.advance(OUTAGE_SETTLE + 1), NONE);
    assert_eq!(world.remediation_held().reason, "Outage");
}

#[test]
fn a_replacement_proves_nothing_while_the_cluster_is_not_seen() {
    let mut world = probing();
    let new = world.replace();
    world.join(&new[0]);
    world.advance(2);
    world.connected_since = Err(world.now);
    world.advance(120);
    world.connected_since = Ok(world.now);
    assert_eq!(world.advance(SETTLE + OUTAGE_SETTLE - 1), NONE);
    assert_eq!(world.advance(1).len(), 3);
}

#[test]
fn a_control_plane_gives_the_probe_only_if_no_worker_can() {
    for (workers, probe) in [(4, "a4"), (0, "c3")] {
        let mut world = World::new(workers);
        world.edit(CHECK, json!({"spec": {"selector": {"matchLabels": {"set": "a"}}}}));
        world.add_check("a-control-plane", json!({"matchLabels": {"set": "c"}}));
        world.add_running("c", 3);
        for name in world.names("Machine").iter().filter(|name| name.starts_with('c')) {
            world.edit_machine(name, json!({"metadata": {"labels": {label::CONTROL_PLANE: ""}}}));
        }
        world.names("Node").iter().for_each(|name| world.set_node_ready(name, "Unknown"));
        assert_eq!(world.advance(TIMEOUT), [probe]);
    }
}

#[test]
fn a_deleting_machine_is_neither_the_probe_nor_a_successful_replacement() {
    let mut world = World::new(5);
    world.edit_machine("a4", json!({"metadata": {"deletionTimestamp": world.now}}));
    lose(&mut world, &["a1", "a2", "a3", "a4"]);
    assert_eq!(world.advance(TIMEOUT), ["a3"]);
    let new = world.replace();
    world.join(&new[0]);
    world.advance(1);
    world.edit_machine(&new[0], json!({"metadata": {"deletionTimestamp": world.now}}));
    assert_eq!(world.advance(OUTAGE_SETTLE), NONE);
}

#[test]
fn a_probe_whose_owner_is_gone_makes_way_for_another() {
    let mut world = World::new(3);
    world.add_running("b", 1);
    lose(&mut world, &["a1", "a2", "a3", "b4"]);
    assert_eq!(world.advance(TIMEOUT), ["b4"]);
    world.remove("b4");
    assert_eq!(world.advance(1), NONE);
    world.templates.remove("b");
    assert_eq!(world.advance(1), ["a3"]);
}

#[test]
fn nodes_that_stay_lost_after_a_release_do_not_hide_the_next_outage() {
    let mut world = probing();
    let new = world.replace();
    world.join(&new[0]);
    assert_eq!(world.advance(OUTAGE_SETTLE).len(), 3);
    ["a1", "a2", "a3"]
        .iter()
        .for_each(|name| world.annotate(&format!("Machine/{name}"), annotation::SKIP_REMEDIATION, ""));
    for _ in 0..4 {
        let name = world.add_machine("a");
        world.join(&name);
    }
    world.now += SignedDuration::from_secs(10);
    lose(&mut world, &["a5", "a6", "a7", "a8", "a9", "a10"]);
    assert_eq!(world.advance(TIMEOUT + STARTUP).len(), 1);
}
