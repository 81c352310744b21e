//! A host whose Machine is deleted goes on with `kubeadm join` until it is destroyed.

use capstan_api::SignedDuration;
use capstan_api::conditions::ConditionStatus;
use capstan_api::names::annotation;
use serde_json::json;

use super::world::World;
use super::{assert_says, name, turn_learners_off};

/// Edits a single replica's spec twice. Returns the first edit's Machine, which is then being deleted. Its host has
/// used its token, and has no provider ID yet.
fn abandon_a_joining_host(world: &mut World) -> String {
    world.converge();
    (world.workload.has_late_provider_ids, world.workload.has_late_nodes, world.workload.join_delay) =
        (true, true, 1);
    world.edit_spec(json!({"bootstrap": {"spec": {"verbosity": 1}}}));
    let id = world.next_without_host();
    world.step_machine(&id);
    world.step_host(&id);
    world.edit_spec(json!({"bootstrap": {"spec": {"verbosity": 2}}}));
    while world.objects[&id]["metadata"]["deletionTimestamp"].is_null() {
        assert!(!world.reconcile(|_, _| true).is_empty());
    }
    world.step_machine(&id);
    id
}

fn has_hook(world: &World, id: &str) -> bool {
    world.objects[id]["metadata"]["annotations"][world.hook()].is_string()
}

#[test]
fn a_released_host_cannot_become_a_voter_whenever_it_joins_and_wherever_the_manager_stops() {
    let mut start = World::new(1);
    let id = abandon_a_joining_host(&mut start);
    for (writes_before_the_join, steps) in (0..9).flat_map(|writes| (1..5).map(move |steps| (writes, steps)))
    {
        let (mut world, mut count) = (start.clone(), 0);
        for _ in 0..6 {
            world.reconcile(|_, write| {
                count += usize::from(write.verb_name() != "patch-status");
                count <= writes_before_the_join
            });
        }
        (0..steps).for_each(|_| world.step_host(&id));
        world.step_machine(&id);
        assert!(world.workload.has_quorum(), "after {writes_before_the_join} writes and {steps} steps");
        world.converge();
        world.assert_finished(1);
    }
}

#[test]
fn the_token_is_deleted_and_the_placeholder_stays_until_the_machine_is_gone() {
    let mut world = World::new(1);
    let id = abandon_a_joining_host(&mut world);
    world.settle();
    assert!(!has_hook(&world, &id) && world.workload.revoked.contains(name(&id)));
    world.now += SignedDuration::from_hours(1);
    assert_eq!(world.settle(), [""; 0]);
    assert!(world.workload.placeholder.is_some());
    assert_says(&world, "EtcdClusterHealthy", ConditionStatus::True, "");
    world.step_machine(&id);
    world.settle();
    assert_eq!((world.workload.placeholder, world.without_host().len()), (None, 1));
}

#[test]
fn the_placeholder_makes_way_for_the_replacement_of_a_sole_member_that_is_deleted_too() {
    let mut world = World::new(1);
    let id = abandon_a_joining_host(&mut world);
    world.settle();
    let sole = world.leading();
    let config = sole.replace("Machine", "KubeadmConfig");
    world.delete(&sole);
    world.patch(&config, json!({"metadata": {"annotations": {annotation::CERTIFICATES_EXPIRY: null}}}));
    world.step_machine(&sole);
    world.step_machine(&id);
    world.settle();
    assert_eq!((world.workload.placeholder, world.without_host().len()), (None, 1));
}

#[test]
fn a_host_whose_hook_a_user_has_removed_is_kept_out_too() {
    let mut world = World::new(1);
    let id = abandon_a_joining_host(&mut world);
    world.patch(&id, json!({"metadata": {"annotations": {world.hook(): null}}}));
    world.settle();
    (0..4).for_each(|_| world.step_host(&id));
    assert_eq!(world.workload.members.len(), 1);
}

#[test]
fn where_a_placeholder_would_not_stop_a_host_its_hook_stays_for_ten_minutes_after_its_token_is_deleted() {
    let cases: [super::Change; 3] = [
        turn_learners_off,
        |world| world.edit_spec(json!({"version": "v1.28.9"})),
        |world| {
            let etcd = json!({"local": {"extraArgs": [{"name": "max-learners", "value": "2"}]}});
            world.edit_spec(json!({"bootstrap": {"spec": {"clusterConfiguration": {"etcd": etcd}}}}));
        },
    ];
    for change in cases {
        let mut world = World::new(1);
        change(&mut world);
        let id = abandon_a_joining_host(&mut world);
        // The host is slow, and the manager is down for a while.
        world.host(&id).is_dead = true;
        world.now += SignedDuration::from_hours(1);
        world.converge();
        assert_says(&world, "RollingOut", ConditionStatus::True, "may still join etcd");
        assert!(world.workload.revoked.contains(name(&id)));
        assert_eq!(world.plan().requeue_at, Some(world.now + SignedDuration::from_mins(10)));
        world.now += SignedDuration::from_mins(10);
        world.converge();
        world.assert_finished(1);
    }
}
