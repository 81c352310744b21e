//! When a member leaves etcd, and when it has to stay.

use std::sync::Arc;

use capstan_api::conditions::{ConditionState, ConditionStatus};
use capstan_api::names::annotation;
use capstan_api::{ControlPlane, KubeadmControlPlane, Resource, SignedDuration};
use capstan_runtime::{ActionResult, Wait, WaitingFor};
use capstan_workload::Component;
use capstan_workload::etcd::EtcdChange;
use serde_json::json;

use super::lifecycle::MISTYPED;
use super::rollouts::{outdate, set_surge};
use super::world::{CLUSTER, World};
use super::{assert_says, changes, first_machine, name, supply_external_etcd};

#[test]
fn a_member_leaves_after_the_drain_and_the_other_hooks_and_never_as_the_leader() {
    let mut world = World::running(3);
    let (id, other_hook) = (world.leading(), format!("{}/other", annotation::PRE_TERMINATE_HOOK_PREFIX));
    world.patch(&id, json!({"metadata": {"annotations": {&other_hook: ""}}}));
    world.delete(&id);
    world.set_condition(&id, "Deleting", ConditionState::yes("DrainingNode"));
    assert_eq!(world.settle(), [""; 0]);
    assert_eq!(world.converge(), [""; 0]);

    world.patch(&id, json!({"metadata": {"annotations": {&other_hook: null}}}));
    let log = world.settle();
    assert_eq!(changes(&log), ["move-leader", "remove"]);
    assert_eq!(
        log[2..],
        [
            "confirm EtcdMember".to_owned(),
            format!("remove EtcdMember {}", name(&id)),
            format!("patch Machine {}", name(&id))
        ]
    );
    world.converge();
    world.assert_finished(3);
}

#[test]
fn the_status_says_why_etcd_refused_a_change_that_is_tried_again() {
    let mut world = World::running(3);
    let [id, _] = world.following().try_into().unwrap();
    let member = world.workload.members.iter().find(|it| it.host == name(&id)).unwrap().id;
    world.delete(&id);
    world.set_condition(&id, "Deleting", ConditionState::yes("WaitingForPreTerminateHook"));
    let failure = |reason| Err(Wait::new(reason, "unhealthy cluster"));
    for (action, result, is_reported) in [
        (EtcdChange::RemoveMember(member), failure(WaitingFor::Etcd), true),
        (EtcdChange::RemoveMember(member), failure(WaitingFor::FreshCache), false),
        (EtcdChange::RemoveMember(member), Ok(()), false),
        (EtcdChange::AddPlaceholder, failure(WaitingFor::Etcd), false),
    ] {
        world.workload.last_etcd_change = Some(Arc::new(ActionResult { action, result }));
        let status = json!(world.plan().object.status).to_string();
        assert_eq!(status.contains("The last attempt failed: unhealthy cluster"), is_reported, "{status}");
    }
}

#[test]
fn a_replacement_that_has_a_node_but_has_not_caught_up_blocks_the_rollout() {
    let mut world = World::running(3);
    set_surge(&mut world, 0);
    outdate(&mut world);
    let new = world.next_without_host();
    world.step_machine(&new);
    for words in ["etcd has no member", "etcd has no member", "is still a learner"] {
        world.step_host(&new);
        world.step_machine(&new);
        world.now += SignedDuration::from_hours(1);
        assert_eq!(changes(&world.settle()), [""; 0]);
        assert_says(&world, "RollingOut", ConditionStatus::True, words);
    }
    world.converge();
    world.assert_finished(3);
}

#[test]
fn nothing_is_done_on_a_report_that_etcd_does_not_confirm() {
    let mut world = World::running(3);
    set_surge(&mut world, 0);
    outdate(&mut world);
    world.workload.stale_report = world.workload.report();
    let [victim, dead] = world.following().try_into().unwrap();
    world.patch(&victim, json!({"metadata": {"annotations": {annotation::DELETE_MACHINE: ""}}}));
    let mut unharmed = world.clone();
    assert_eq!(changes(&unharmed.settle()), ["delete"]);
    world.host(&dead).is_dead = true;
    assert_eq!(changes(&world.settle()), [""; 0]);
}

#[test]
fn a_deleted_machine_keeps_its_hook_while_quorum_needs_it() {
    let mut world = World::running(3);
    let [dead, deleted] = world.following().try_into().unwrap();
    world.host(&dead).is_dead = true;
    world.delete(&deleted);
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert_says(
        &world,
        "ScalingUp",
        ConditionStatus::True,
        "would cost quorum: 1 of 2 members would be healthy",
    );

    world.mark(&dead);
    assert_eq!(changes(&world.converge()), ["delete", "remove", "add", "remove", "add"]);
    world.assert_finished(3);
}

#[test]
fn deleting_every_machine_at_once_loses_nothing() {
    for replicas in [1, 3] {
        let mut world = World::running(replicas);
        world.ids("Machine").iter().for_each(|id| world.delete(id));
        world.converge();
        world.assert_finished(replicas as usize);
    }
}

#[test]
fn an_alarm_stops_every_change() {
    let mut world = World::running(3);
    world.workload.alarms.push("NOSPACE".to_owned());
    outdate(&mut world);
    let [marked, deleted] = world.following().try_into().unwrap();
    world.mark(&marked);
    world.delete(&deleted);
    assert_eq!(changes(&world.converge()), [""; 0]);
    for (r#type, status) in [
        ("RollingOut", ConditionStatus::True),
        ("Remediating", ConditionStatus::True),
        ("EtcdClusterHealthy", ConditionStatus::False),
        ("Available", ConditionStatus::False),
    ] {
        assert_says(&world, r#type, status, "NOSPACE");
    }
    world.workload.alarms.clear();
    world.converge();
    world.assert_finished(3);
}

#[test]
fn a_failed_join_leaves_no_member_behind() {
    for (has_late_nodes, steps) in [(true, 1), (true, 2), (false, 2), (false, 3)] {
        let mut world = World::running(3);
        world.workload.has_late_nodes = has_late_nodes;
        world.edit_spec(json!({"replicas": 5}));
        world.settle();
        let id = world.without_host().remove(0);
        world.step_machine(&id);
        (0..steps).for_each(|_| world.step_host(&id));
        world.host(&id).is_dead = true;
        assert_eq!((changes(&world.converge()), world.workload.members.len()), (vec![], 4));
        world.mark(&id);
        assert_eq!(changes(&world.converge()), ["delete", "remove", "add", "add"]);
        world.assert_finished(5);
    }
}

#[test]
fn a_member_with_no_machine_is_removed_unless_it_is_healthy() {
    for (has_started, is_learner) in [(false, true), (false, false), (true, false)] {
        let mut world = World::running(3);
        world.workload.add_member("gone", has_started, is_learner);
        assert_eq!(changes(&world.converge()), ["remove"]);
        world.assert_finished(3);
    }

    // A restore has brought back two Machines of three.
    let mut world = World::running(3);
    let id = first_machine(&world);
    world.remove(&id);
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert_says(&world, "ScalingUp", ConditionStatus::True, "is healthy, and has no Machine");
    assert_says(&world, "EtcdClusterHealthy", ConditionStatus::False, name(&id));
    world.workload.hosts.remove(name(&id));
    assert_eq!(changes(&world.converge()), ["remove", "add"]);
    world.assert_finished(3);
}

#[test]
fn a_hook_does_not_outlast_the_cluster() {
    let mut world = World::running(1);
    world.remove(CLUSTER);
    world.delete(&first_machine(&world));
    world.converge();
    assert_eq!(world.ids("Machine"), [""; 0]);
}

#[test]
fn a_machine_that_never_had_a_host_does_not_take_the_member_of_a_missing_machine() {
    let mut world = World::running(3);
    let missing = world.following().remove(0);
    world.edit_spec(json!({"version": MISTYPED}));
    world.converge();
    world.remove(&missing);
    world.edit_spec(json!({"version": "v1.34.3"}));
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert_says(&world, "RollingOut", ConditionStatus::True, "is healthy, and has no Machine");
}

#[test]
fn a_voter_whose_node_never_comes_is_replaced() {
    let mut world = World::running(1);
    world.workload.has_late_nodes = true;
    world.edit_spec(json!({"replicas": 3}));
    world.settle();
    let id = world.without_host().remove(0);
    world.step_machine(&id);
    (0..3).for_each(|_| world.step_host(&id));
    assert!(!world.workload.member_on(name(&id)).unwrap().is_learner && !world.host(&id).has_node);
    world.mark(&id);
    assert_eq!(changes(&world.settle()), ["delete"]);
    world.step_machine(&id);
    assert_eq!(changes(&world.settle()), ["remove"]);
    world.converge();
    world.assert_finished(3);
}

#[test]
fn the_last_api_server_stays_whatever_its_own_conditions_say() {
    let mut world = World::running(1);
    let old = first_machine(&world);
    outdate(&mut world);
    world.settle();
    let new = world.without_host().remove(0);
    world.advance(&new);
    world.host(&new).broken = Some(Component::ApiServer);
    world.host(&old).has_node = false;
    world.mark(&old);
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert_says(&world, "Remediating", ConditionStatus::True, "until another has APIServerPodHealthy");
    world.delete(&old);
    assert_eq!(changes(&world.converge()), [""; 0]);
}

#[test]
fn a_leader_whose_kubelet_is_down_is_replaced_without_a_leadership_transfer() {
    let mut world = World::running(3);
    let id = world.leading();
    world.host(&id).is_kubelet_down = true;
    world.mark(&id);
    assert_eq!(changes(&world.converge()), ["delete", "remove", "add"]);
    world.assert_finished(3);
}

#[test]
fn a_lost_member_is_replaced_while_another_machines_scheduler_fails() {
    let mut world = World::running(3);
    let [dead, broken] = world.following().try_into().unwrap();
    world.host(&broken).broken = Some(Component::Scheduler);
    world.host(&dead).is_dead = true;
    world.mark(&dead);
    assert_eq!(changes(&world.converge()), ["delete", "remove", "add"]);
    assert_eq!(world.workload.members.len(), 3);
}

#[test]
fn a_corrupt_member_leaves_before_its_drain_and_its_alarm_is_then_disarmed() {
    let mut world = World::running(3);
    let id = world.leading();
    world.workload.corrupt.push(world.workload.member_on(name(&id)).unwrap().id);
    world.mark(&id);
    assert_eq!(changes(&world.settle())[..1], ["delete"]);
    // No Pod can be evicted while etcd refuses writes.
    world.set_condition(&id, "Deleting", ConditionState::yes("DrainingNode"));
    world.settle();
    assert_eq!((world.workload.members.len(), world.workload.corrupt.len()), (2, 0));
    assert!(world.objects[&id]["metadata"]["annotations"][annotation::ETCD_HOOK].is_string());
    world.converge();
    world.assert_finished(3);
}

#[test]
fn corruption_that_may_be_another_members_stops_every_change() {
    // etcd names member 0 when it cannot tell which is corrupt.
    for (replicas, corrupt) in [(3, vec![0]), (3, vec![0, 2]), (3, vec![2, 3]), (2, vec![2]), (3, vec![3])] {
        let mut world = World::running(replicas);
        let id = format!("Machine/{}", world.workload.members[1].host);
        world.workload.corrupt.clone_from(&corrupt);
        world.mark(&id);
        assert_eq!(changes(&world.converge()), [""; 0], "{corrupt:?}");
        assert_says(&world, "Remediating", ConditionStatus::True, "CORRUPT");
        assert_eq!(world.workload.corrupt, corrupt);
    }
}

#[test]
fn with_an_external_etcd_deleting_every_machine_at_once_leaves_an_api_server_to_join() {
    for kind in [ControlPlane::KIND, KubeadmControlPlane::KIND] {
        let mut world = World::of_kind(kind, 3);
        supply_external_etcd(&mut world);
        world.converge();
        let old = world.ids("Machine");
        old.iter().for_each(|id| world.delete(id));
        old.iter().for_each(|id| world.advance(id));
        world.settle();
        old.iter().for_each(|id| world.advance(id));
        assert!(world.workload.is_serving());
        world.converge();
        world.assert_finished(3);
        assert!(old.iter().all(|id| !world.objects.contains_key(id)));
    }
}
