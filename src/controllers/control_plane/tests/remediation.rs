//! What becomes of a Machine that a health check has marked.

use capstan_api::conditions::ConditionStatus;
use capstan_api::names::annotation;
use capstan_api::{Machine, SignedDuration};
use capstan_workload::{Cause, Outage};
use serde_json::json;

use super::rollouts::outdate;
use super::world::{CONTROL_PLANE, TEMPLATE, World};
use super::{Change, assert_says, changes, first_machine, name};
use crate::control_plane::observed::ApiServer;
use crate::shared::remediation::RemediationReadiness;

fn reason(world: &World, id: &str) -> String {
    world.get::<Machine>(id).status.conditions.state("OwnerRemediated").reason
}

/// Kills and marks a Machine. Returns its replacement, if one comes.
fn fail(world: &mut World, id: &str) -> Option<String> {
    let before = world.ids("Machine");
    world.host(id).is_dead = true;
    world.mark(id);
    world.converge();
    world.ids("Machine").into_iter().find(|id| !before.contains(id))
}

#[test]
fn a_dead_machine_is_replaced_once_it_is_marked() {
    let mut world = World::running(3);
    let id = world.leading();
    world.host(&id).is_dead = true;
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert_says(&world, "Available", ConditionStatus::True, "");
    assert_says(&world, "EtcdClusterHealthy", ConditionStatus::False, "cannot be reached");

    let new = fail(&mut world, &id).unwrap();
    world.assert_finished(3);
    let record = json!({"machine": name(&id), "time": world.now.to_string(), "retryCount": 0});
    assert_eq!(world.objects[CONTROL_PLANE]["status"]["lastRemediation"], record);
    assert!(world.objects[&new]["metadata"]["annotations"][annotation::REMEDIATION_FOR].is_string());
    assert!(
        world.objects[CONTROL_PLANE]["metadata"]["annotations"][annotation::REMEDIATION_IN_PROGRESS]
            .is_null()
    );
}

#[test]
fn an_unsafe_remediation_says_why() {
    let cases: [(i32, Change, &str); 5] = [
        (1, |_| {}, "is the only one that serves"),
        (3, |w| w.host(&w.ids("Machine")[1]).is_dead = true, "would cost quorum"),
        (
            3,
            |w| w.ids("Machine")[..2].iter().for_each(|id| w.host(id).is_dead = true),
            "No etcd member answers",
        ),
        (
            3,
            |w| {
                w.workload.outage =
                    Some(Outage { cause: Cause::Unreachable, message: "No answer".into(), since: w.now })
            },
            "No answer",
        ),
        (3, |w| w.remove(TEMPLATE), "HostTemplate small does not exist"),
    ];
    for (replicas, change, words) in cases {
        let mut world = World::running(replicas);
        let id = first_machine(&world);
        change(&mut world);
        world.mark(&id);
        assert_eq!(changes(&world.converge()), [""; 0], "{words}");
        assert_says(&world, "Remediating", ConditionStatus::True, words);
        assert_eq!(reason(&world, &id), "RemediationDeferred");
    }
}

#[test]
fn two_dead_machines_of_five_are_both_replaced_and_living_ones_go_one_at_a_time() {
    for (is_dead, expected) in [
        (true, ["delete", "remove", "delete", "remove", "add", "add"]),
        (false, ["delete", "remove", "add", "delete", "remove", "add"]),
    ] {
        let mut world = World::running(5);
        for id in &world.following()[..2] {
            world.host(id).is_dead = is_dead;
            world.mark(id);
        }
        assert_eq!(changes(&world.converge()), expected);
        world.assert_finished(5);
    }
}

#[test]
fn a_replacement_that_fails_is_retried_within_the_limits() {
    let mut world = World::running(3);
    world.edit_spec(
        json!({"remediation": {"maxRetry": 1, "retryPeriodSeconds": 120, "minHealthyPeriodSeconds": 900}}),
    );
    let retries =
        |world: &World| world.objects[CONTROL_PLANE]["status"]["lastRemediation"]["retryCount"].clone();
    let first = first_machine(&world);
    let second = fail(&mut world, &first).unwrap();

    assert_eq!(fail(&mut world, &second), None);
    assert_says(&world, "Remediating", ConditionStatus::True, "retryPeriodSeconds");
    assert_eq!(world.plan().requeue_at, Some(world.now + SignedDuration::from_secs(120)));
    world.now += SignedDuration::from_secs(120);
    let third = fail(&mut world, &second).unwrap();
    assert_eq!(retries(&world), 1);

    world.now += SignedDuration::from_secs(899);
    assert_eq!(fail(&mut world, &third), None);
    assert_says(&world, "Remediating", ConditionStatus::True, "maxRetry");
    assert_eq!(reason(&world, &third), "CannotBeRemediated");
    let mut edited = world.clone();
    outdate(&mut edited);
    edited.converge();
    edited.assert_finished(3);

    world.now = world.plan().requeue_at.unwrap();
    fail(&mut world, &third).unwrap();
    assert_eq!(retries(&world), 0);
}

#[test]
fn a_machine_that_recovers_in_time_is_kept() {
    let mut world = World::running(3);
    let id = first_machine(&world);
    let healthy = world.objects[&id]["status"].clone();
    world.mark(&id);
    world.reconcile(|_, _| true);
    assert_says(&world, "Ready", ConditionStatus::False, "Deleting Machine");
    world.patch(&id, json!({"status": healthy}));
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert!(
        world.objects[CONTROL_PLANE]["metadata"]["annotations"][annotation::REMEDIATION_IN_PROGRESS]
            .is_null()
    );
}

#[test]
fn the_first_machine_is_replaced_only_if_it_has_never_served() {
    let mut world = World::new(3);
    world.settle();
    let id = first_machine(&world);
    world.step_machine(&id);
    let mut starting = world.clone();
    assert!(fail(&mut world, &id).is_some());
    world.assert_finished(3);

    starting.api_server = ApiServer::Starting;
    assert_eq!(fail(&mut starting, &id), None);

    let mut restored = World::running(1);
    restored.restore(false);
    let id = first_machine(&restored);
    restored.mark(&id);
    assert_eq!(changes(&restored.settle()), [""; 0]);
}

#[test]
fn a_living_machine_waits_for_the_last_replacement_to_join() {
    let mut world = World::running(5);
    world.following()[..2].iter().for_each(|id| world.mark(id));
    world.next_without_host();
    assert_eq!(world.workload.members.len(), 4);
    assert_says(&world, "Remediating", ConditionStatus::True, "to join");
}

#[test]
fn a_marked_machine_gets_time_to_report_in_after_a_reconnect() {
    let mut world = World::running(3);
    let id = world.leading();
    world.remediation_readiness =
        RemediationReadiness::SettlingUntil(world.now + SignedDuration::from_secs(60));
    assert_eq!(fail(&mut world, &id), None);
    assert_says(&world, "Remediating", ConditionStatus::True, "time to report in");
    world.remediation_readiness = RemediationReadiness::Ready;
    assert!(fail(&mut world, &id).is_some());
}

#[test]
fn a_restart_does_not_reword_why_a_change_waits() {
    let mut world = World::running(1);
    let id = world.leading();
    world.mark(&id);
    world.converge();
    assert_says(&world, "Remediating", ConditionStatus::True, "");
    world.workload.outage =
        Some(Outage { cause: Cause::Connecting, message: "Connecting".into(), since: world.now });
    assert_eq!(world.writes(), [""; 0]);
}
