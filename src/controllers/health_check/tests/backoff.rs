//! Replacements that keep failing.

use capstan_api::SignedDuration;
use capstan_api::names::{annotation, label};

use super::NONE;
use super::world::{CHECK, STARTUP, TIMEOUT, World};
use crate::health_check::owners::owner_of;

/// The first Machine has been replaced, and so have `failures` replacements that never joined.
fn after_failures(failures: usize) -> World {
    let mut world = World::new(2);
    world.set_node_ready("a1", "False");
    world.advance(TIMEOUT);
    for _ in 0..failures {
        wait_of_next(&mut world);
    }
    world
}

/// Replaces the marked Machine with one that never joins. Returns how long after its timeout that one is marked.
fn wait_of_next(world: &mut World) -> i64 {
    let new = world.replace();
    world.advance(STARTUP);
    let failed = world.now;
    while world.marked().is_empty() {
        world.advance(world.requeue_at.unwrap().duration_since(world.now).as_secs());
    }
    assert_eq!(world.marked(), new);
    world.now.duration_since(failed).as_secs()
}

#[test]
fn the_wait_doubles_from_half_a_minute_to_half_an_hour() {
    let mut world = after_failures(0);
    assert_eq!([(); 8].map(|()| wait_of_next(&mut world)), [30, 60, 120, 240, 480, 960, 1800, 1800]);
    world.flags.push("--remediation-backoff=false");
    assert_eq!(wait_of_next(&mut world), 0);
}

#[test]
fn a_condition_says_why_and_until_when_and_a_restart_changes_neither() {
    let mut world = after_failures(3);
    let new = world.replace();
    world.advance(STARTUP);
    let until = world.now + SignedDuration::from_secs(240);
    let message = format!(
        "* Machine a6: 4 replacements in a row in MachineSet a failed without ever being healthy, so the next one waits until {until}"
    );
    assert_eq!(
        (&*world.remediation_held().reason, world.remediation_held().message),
        ("BackingOff", message)
    );
    world.advance(100);
    assert_eq!(world.restart(), 0);
    assert_eq!(world.advance(139), NONE);
    assert_eq!(world.advance(1), new);
}

#[test]
fn a_healthy_replacement_starts_the_count_again() {
    let mut world = after_failures(4);
    let new = world.replace();
    world.join(&new[0]);
    world.advance(1);
    world.set_node_ready(&new[0], "False");
    assert_eq!(world.advance(TIMEOUT), new);
    assert_eq!(wait_of_next(&mut world), 30);
}

#[test]
fn a_replacement_whose_node_joins_and_is_never_ready_was_never_healthy() {
    let mut world = after_failures(1);
    let new = world.replace();
    world.join(&new[0]);
    world.set_node_ready(&new[0], "False");
    assert_eq!(world.advance(TIMEOUT + 59), NONE);
    assert_eq!(world.advance(1), new);
}

#[test]
fn a_new_template_or_a_users_request_ends_the_wait() {
    let mut waiting = after_failures(4);
    let new = waiting.replace();
    assert_eq!(waiting.advance(STARTUP), NONE);

    let mut world = waiting.clone();
    world.annotate(&format!("Machine/{}", new[0]), annotation::REMEDIATE_MACHINE, "");
    assert_eq!(world.advance(0), new);

    let mut world = waiting;
    world.templates.insert("a".into(), "mended".into());
    assert_eq!(world.advance(0), new);
    assert_eq!(wait_of_next(&mut world), 30);
}

#[test]
fn other_machines_and_other_owners_do_not_wait() {
    let mut world = after_failures(6);
    world.add_running("b", 1);
    world.replace();
    world.advance(STARTUP);
    world.set_node_ready("a2", "False");
    world.set_node_ready("b9", "False");
    assert_eq!(world.advance(TIMEOUT), ["a2", "b9"]);
}

#[test]
fn replacements_that_fail_together_go_one_by_one() {
    let mut world = World::new(3);
    ["a1", "a2", "a3"].iter().for_each(|name| world.set_node_ready(name, "False"));
    assert_eq!(world.advance(TIMEOUT).len(), 3);
    world.replace();
    assert_eq!(
        [STARTUP + 29, 1, 59, 1, 119, 1].map(|seconds| world.advance(seconds).len()),
        [0, 1, 1, 2, 2, 3]
    );
}

#[test]
fn a_remediation_is_on_record_before_its_machine_is_marked() {
    let mut world = World::new(1);
    world.objects.remove("Node/a1");
    let mut is_on_record = false;
    while world.marked().is_empty() {
        is_on_record = world.objects[CHECK]["metadata"]["annotations"][annotation::REPAIRS].is_string();
        world.reconcile("check");
    }
    assert!(is_on_record);
}

#[test]
fn a_record_that_someone_has_mangled_is_started_afresh() {
    let mut world = World::new(1);
    world.annotate(CHECK, annotation::REPAIRS, "[{");
    world.set_node_ready("a1", "False");
    assert_eq!(world.advance(TIMEOUT), ["a1"]);
    assert_eq!(wait_of_next(&mut world), 30);
}

#[test]
fn a_replacement_that_gets_the_same_name_is_still_a_replacement() {
    let mut world = after_failures(0);
    let new = world.replace().remove(0);
    let mut machine = world.objects.remove(&format!("Machine/{new}")).unwrap();
    machine["metadata"]["name"] = "a1".into();
    world.objects.insert("Machine/a1".into(), machine);
    assert_eq!(world.advance(STARTUP + 29), NONE);
    assert_eq!(world.advance(1), ["a1"]);
}

#[test]
fn each_owner_that_waits_has_a_line_of_its_own() {
    let mut world = after_failures(6);
    world.add_running("b", 1);
    world.objects.remove("Node/b9");
    world.advance(0);
    world.replace();
    world.advance(STARTUP);
    let message = world.remediation_held().message;
    assert!(message.contains("in MachineSet a ") && message.contains("in MachineSet b "), "{message}");
}

#[test]
fn a_deployments_sets_share_a_count() {
    let mut world = World::new(0);
    let name = world.add_machine("a");
    world.edit_machine(&name, serde_json::json!({"metadata": {"labels": {label::DEPLOYMENT_NAME: "web"}}}));
    let owner = owner_of(&world.machine(&name));
    assert_eq!((&*owner.kind, &*owner.name), ("MachineDeployment", "web"));
}
