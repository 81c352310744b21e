//! External remediation, with a provider that reboots hosts.

use capstan_api::names::label;
use serde_json::json;

use super::NONE;
use super::world::{CHECK, OUTAGE_SETTLE, SETTLE, TIMEOUT, World};

fn external_reason(world: &World, name: &str) -> String {
    world.machine(name).status.conditions.state("ExternallyRemediated").reason
}

fn rebooting(machines: usize) -> World {
    let mut world = World::new(machines);
    world.use_reboots(CHECK);
    world
}

#[test]
fn a_request_lasts_from_the_failure_until_the_machine_is_healthy() {
    let mut world = rebooting(2);
    world.set_node_ready("a1", "Unknown");
    assert_eq!(world.advance(TIMEOUT), NONE);
    let request = &world.objects["Reboot/a1"];
    assert_eq!(request["spec"], json!({"hard": true}));
    assert_eq!(request["metadata"]["labels"][label::CLUSTER_NAME], "demo");
    assert_eq!(request["metadata"]["ownerReferences"][0]["uid"], "Machine/a1");
    assert_eq!((&*external_reason(&world, "a1"), world.restart()), ("WaitingForRemediation", 0));

    world.set_node_ready("a1", "False");
    world.advance(10);
    assert_eq!(world.names("Reboot"), ["a1"]);
    world.set_node_ready("a1", "True");
    world.advance(0);
    assert_eq!((world.names("Reboot"), &*external_reason(&world, "a1")), (vec![], "NotYetReported"));
}

#[test]
fn a_missing_template_is_reported_until_it_exists() {
    let mut world = rebooting(2);
    world.has_remediation_template = false;
    world.set_node_ready("a1", "False");
    assert_eq!(world.advance(TIMEOUT), NONE);
    assert_eq!(
        [external_reason(&world, "a1"), world.remediation_held().reason],
        ["RemediationTemplateNotFound"; 2]
    );
    world.has_remediation_template = true;
    world.advance(0);
    assert_eq!(
        (world.names("Reboot"), &*external_reason(&world, "a1")),
        (vec!["a1".into()], "WaitingForRemediation")
    );
}

#[test]
fn a_request_that_a_person_made_is_left_alone() {
    let mut world = rebooting(1);
    world.put("Reboot/a1", json!({}));
    world.advance(0);
    assert_eq!(world.names("Reboot"), ["a1"]);
}

#[test]
fn a_second_check_replaces_what_a_reboot_has_not_cured() {
    let mut world = rebooting(2);
    world.add_check("escalate", json!({"matchLabels": {"set": "a"}}));
    let rule = json!({"type": "Ready", "status": "False", "timeoutSeconds": 3 * TIMEOUT});
    world.edit(
        "MachineHealthCheck/escalate",
        json!({"spec": {"checks": {"unhealthyNodeConditions": [rule]}}}),
    );
    world.set_node_ready("a1", "False");
    assert_eq!((world.advance(TIMEOUT), world.names("Reboot")), (vec![], vec!["a1".into()]));
    assert_eq!(world.advance(2 * TIMEOUT), ["a1"]);
}

#[test]
fn in_an_outage_one_reboot_must_work_before_the_rest() {
    let mut world = rebooting(4);
    world.names("Node").iter().for_each(|name| world.set_node_ready(name, "Unknown"));
    world.advance(10 * TIMEOUT);
    assert_eq!(world.names("Reboot"), ["a4"]);
    world.set_node_ready("a4", "True");
    world.advance(OUTAGE_SETTLE);
    assert_eq!(world.names("Reboot"), ["a1", "a2", "a3"]);
}

#[test]
fn a_request_that_was_made_before_an_outage_is_not_reported_as_blocked() {
    let mut world = rebooting(5);
    world.objects.get_mut(CHECK).unwrap()["spec"]["checks"]["unhealthyNodeConditions"][0]["timeoutSeconds"] =
        0.into();
    for pair in [["a1", "a2"], ["a3", "a4"]] {
        pair.iter().for_each(|name| world.set_node_ready(name, "Unknown"));
        world.advance(5);
    }
    assert_eq!(world.names("Reboot"), ["a1", "a2"]);
    assert!(world.remediation_held().message.starts_with("* Machines a3, a4: "));
}

/// A Machine whose reboot has not helped, so that its provider has asked the owner to replace it.
fn given_up() -> World {
    let mut world = rebooting(2);
    world.set_node_ready("a1", "Unknown");
    world.advance(TIMEOUT);
    world.set_condition("Machine/a1", "OwnerRemediated", "False");
    world
}

#[test]
fn a_providers_mark_stands_until_the_machine_is_healthy() {
    let mut world = given_up();
    assert_eq!(world.advance(TIMEOUT), ["a1"]);
    world.set_node_ready("a1", "True");
    world.advance(0);
    assert!(world.machine("a1").status.conditions.get("OwnerRemediated").is_none());
}

#[test]
fn a_providers_mark_counts_again_after_the_machines_health_was_unknown() {
    let mut unhealthy = given_up();
    unhealthy.set_node_ready("a1", "False");
    assert_eq!(unhealthy.advance(TIMEOUT - 1), NONE);
    assert_eq!(unhealthy.advance(1), ["a1"]);

    let mut unreachable = given_up();
    unreachable.connected_since = Err(unreachable.now);
    assert_eq!(unreachable.advance(3600), NONE);
    unreachable.connected_since = Ok(unreachable.now);
    assert_eq!(unreachable.advance(SETTLE), ["a1"]);
}

#[test]
fn a_check_that_changes_to_reboots_takes_its_own_mark_back() {
    let mut world = World::new(2);
    world.set_node_ready("a1", "False");
    assert_eq!(world.advance(TIMEOUT), ["a1"]);
    // The control plane controller rewrites the mark's message.
    world.set_condition("Machine/a1", "OwnerRemediated", "False");
    world.use_reboots(CHECK);
    assert_eq!((world.advance(0), world.names("Reboot")), (vec![], vec!["a1".into()]));
}
