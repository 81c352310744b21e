//! Rollouts and scaling, one step at a time.

use capstan_api::conditions::ConditionStatus;
use capstan_api::{MetaExt, SignedDuration};
use serde_json::json;

use super::world::{World, is_available, on_delete, rolling_update, template};
use crate::fixtures::describe_legacy_conditions;

/// Four old Machines and two new ones, all available, and the rollout paused.
fn halfway() -> World {
    let mut world = World::running(4, rolling_update(2, 0));
    world.edit(template("b"));
    world.settle();
    world.edit(json!({"paused": true}));
    world.converge();
    assert_eq!(world.sizes(), [4, 2]);
    world
}

fn deleting(world: &World) -> Vec<usize> {
    (0..world.machines.len()).filter(|&at| world.machines[at].metadata.is_deleting()).collect()
}

#[test]
fn the_first_step_uses_max_surge_and_max_unavailable_and_no_more() {
    for (replicas, strategy, sizes) in [
        (5, json!({}), [5, 1]),
        (5, rolling_update(0, 2), [3, 0]),
        (10, rolling_update("25%", "25%"), [8, 3]),
        (3, rolling_update(0, "10%"), [2, 0]),
        (2, rolling_update(50, 50), [0, 2]),
    ] {
        let mut world = World::running(replicas, strategy.clone());
        world.edit(template("b"));
        world.settle();
        assert_eq!(world.sizes(), sizes, "{strategy}");
        assert!(
            world.condition("RollingOut").is_true() && world.condition("Available").is_true(),
            "{strategy}"
        );

        world.converge();
        assert_eq!((world.sizes(), world.made_from("b").len()), (vec![replicas], replicas));
        assert_eq!(
            (world.condition("RollingOut").status, world.deployment.revision()),
            (ConditionStatus::False, 2)
        );
    }
}

#[test]
fn a_percentage_surge_gives_up_an_old_machine_for_each_new_one_that_is_available() {
    let mut world = World::running(3, rolling_update("35%", 0));
    world.edit(template("b"));
    world.settle();
    assert_eq!(world.sizes(), [3, 2]);
    world.made_from("b").into_iter().for_each(|at| world.set_health(at, true));
    // The sets' own counters have not caught up, and do not matter.
    world.sets.iter_mut().for_each(|set| set.status.counts.available_replicas = Some(0));
    world.reconcile();
    assert_eq!(world.sizes(), [1, 2]);
    world.settle();
    assert_eq!((world.sizes(), deleting(&world).len()), (vec![1, 2], 2), "draining Machines take up room");
}

#[test]
fn the_annotated_machine_is_removed_whichever_set_has_it() {
    for (name, is_paused, sizes) in
        [("a", true, [3, 2]), ("b", true, [4, 1]), ("a", false, [2, 3]), ("b", false, [3, 2])]
    {
        let mut world = halfway();
        if !is_paused {
            // The rollout goes on until it has to wait for two of its three new Machines.
            world.set_health(world.made_from("b")[0], false);
            world.edit(json!({"paused": false}));
            world.settle();
            world.finish_deletions();
            world.settle();
            assert_eq!(world.sizes(), [3, 3]);
        }
        let marked = world.made_from(name)[1];
        world.annotate_for_deletion(marked);
        world.settle();
        assert_eq!(deleting(&world), [0; 0], "a mark alone removes nothing");
        world.edit(json!({"replicas": 3}));
        world.settle();
        assert_eq!((world.sizes(), deleting(&world)), (sizes.to_vec(), vec![marked]), "{name} {is_paused}");
    }
}

#[test]
fn scaling_in_mid_rollout_is_proportional() {
    for (replicas, sizes) in [(10, [8, 4]), (1, [2, 1]), (0, [0, 0])] {
        let mut world = halfway();
        world.edit(json!({"replicas": replicas}));
        world.settle();
        assert_eq!(world.sizes(), sizes, "paused, to {replicas}");
    }
    let mut world = World::running(4, rolling_update(2, 0));
    world.edit(template("broken"));
    world.settle();
    world.edit(json!({"replicas": 10}));
    world.settle();
    assert_eq!(world.sizes(), [8, 4]);
}

#[test]
fn a_broken_template_costs_no_old_machine_and_going_back_reuses_the_old_set() {
    let mut world = World::running(3, json!({}));
    let original = world.machines.clone();
    for name in ["broken", "worse"] {
        world.edit(template(name));
        world.settle();
        world.finish_deletions();
        world.settle();
        assert_eq!((world.sizes(), world.made_from(name).len()), (vec![3, 1], 1));
    }
    world.edit(template("a"));
    world.converge();
    assert_eq!((&world.machines, world.sets[0].revision(), world.deployment.revision()), (&original, 4, 4));
}

#[test]
fn unavailable_old_machines_are_deleted_first() {
    let mut world = World::running(3, json!({}));
    world.set_health(1, false);
    world.edit(template("b"));
    world.settle();
    world.set_health(3, true);
    world.settle();
    assert_eq!(deleting(&world), [1]);
}

#[test]
fn an_annotated_machine_that_must_stay_does_not_block_deleting_an_unavailable_one() {
    let mut world = World::running(3, json!({}));
    world.annotate_for_deletion(0);
    world.set_health(1, false);
    world.edit(template("b"));
    world.settle();
    world.set_health(3, true);
    world.settle();
    assert_eq!(deleting(&world), [1]);
    world.converge();
    assert_eq!(world.made_from("b").len(), 3);
}

#[test]
fn max_unavailable_is_not_used_while_the_replacement_could_not_join() {
    let mut world = World::running(2, rolling_update(0, 1));
    world.control_plane_version = Some("v1.34.3");
    world.edit(json!({"template": {"spec": {"version": "v1.35.0"}}}));
    world.settle();
    assert_eq!(world.sizes(), [2, 0]);
    assert!(world.condition("RollingOut").message.contains("KubernetesVersionSkew"));
    world.control_plane_version = Some("v1.35.0");
    world.settle();
    assert_eq!(world.sizes(), [1, 0]);
}

#[test]
fn on_delete_replaces_only_what_the_user_deletes() {
    let mut world = World::running(3, on_delete());
    world.edit(template("b"));
    world.converge();
    assert_eq!(world.sizes(), [3, 0]);
    assert!(world.condition("RollingOut").message.contains("OnDelete"));

    world.delete_machine(0);
    world.settle();
    assert_eq!(world.machines.len(), 3, "the replacement waits for the room");
    world.converge();
    assert_eq!(world.sizes(), [2, 1]);

    for (replicas, sizes) in [(5, [2, 3]), (4, [1, 3])] {
        world.edit(json!({"replicas": replicas}));
        world.converge();
        assert_eq!(world.sizes(), sizes);
    }
}

#[test]
fn a_paused_deployment_scales_and_does_not_roll() {
    let mut world = World::running(2, json!({}));
    world.edit(json!({"paused": true, "replicas": 3}));
    world.edit(template("b"));
    world.converge();
    assert_eq!((world.sizes(), world.made_from("a").len()), (vec![3], 3));
    assert_eq!(world.condition("RollingOut").message, "Machines left to replace: 3\n* spec.paused is set");
    assert_eq!(world.deployment.status.counts.up_to_date_replicas, Some(0));
}

#[test]
fn rollout_after_rolls_once_when_its_time_comes_even_if_the_servers_clock_is_behind() {
    let mut world = World::running(2, json!({}));
    let (first, due) = (world.sets[0].metadata.name.clone(), world.now + SignedDuration::from_hours(1));
    world.edit(json!({"rollout": {"after": due}}));
    world.converge();
    assert_eq!((&world.sets[0].metadata.name, world.plan().requeue_at), (&first, Some(due)));

    world.now = due;
    world.reconcile();
    world.sets[1].metadata.creation_timestamp = world.sets[0].metadata.creation_timestamp.clone();
    world.converge();
    assert_eq!((world.sets.len(), world.deployment.revision(), world.plan().requeue_at), (1, 2, None));
    assert_ne!(world.sets[0].metadata.name, first);
}

#[test]
fn only_what_needs_a_new_host_starts_a_rollout() {
    let taints = json!([{"key": "a", "effect": "NoSchedule", "propagation": "Always"}]);
    for (template, rolls) in [
        (json!({"spec": {"version": "v1.35.0"}}), true),
        (json!({"spec": {"failureDomain": "a"}}), true),
        (json!({"spec": {"bootstrap": {"dataSecretName": "other"}}}), true),
        (json!({"spec": {"version": "1.34.3"}}), false),
        (json!({"metadata": {"labels": {"a": "b"}, "annotations": {"a": "b"}}}), false),
        (
            json!({"spec": {"taints": taints, "minReadySeconds": 3, "deletion": {"nodeDrainTimeoutSeconds": 3}}}),
            false,
        ),
    ] {
        let mut world = World::running(1, json!({}));
        world.edit(json!({"template": template}));
        world.settle();
        assert_eq!(world.sets.len() > 1, rolls, "{template}");
        let (desired, current) = (&world.deployment.spec.set.template, &world.sets[0].spec.template);
        assert_eq!(
            (
                &current.metadata.annotations,
                &current.spec.taints,
                &current.spec.deletion,
                current.spec.min_ready_seconds
            ),
            (
                &desired.metadata.annotations,
                &desired.spec.taints,
                &desired.spec.deletion,
                desired.spec.min_ready_seconds
            )
        );
    }
}

#[test]
fn a_rollout_is_not_over_while_its_last_old_machine_drains() {
    let mut world = World::running(1, json!({}));
    world.edit(template("b"));
    world.reconcile();
    let counts = &world.deployment.status.counts;
    assert_eq!(
        (counts.up_to_date_replicas, world.condition("RollingOut").status),
        (Some(0), ConditionStatus::True)
    );
    world.settle();
    world.set_health(1, true);
    world.settle();
    let counts = &world.deployment.status.counts;
    assert_eq!([counts.replicas, counts.ready_replicas, counts.up_to_date_replicas], [2, 1, 1].map(Some));
    assert!(world.condition("RollingOut").is_true());
}

#[test]
fn the_legacy_status_follows_the_machines() {
    type Change = fn(&mut World);
    let short = "Available:WaitingForAvailableMachines/Warning";
    // The counts are updated, ready, available and unavailable.
    let cases: [(Change, [i32; 4], &str); 4] = [
        (|_| {}, [3, 3, 3, 0], "Available"),
        (|world| world.set_health(0, false), [3, 2, 2, 1], short),
        (|world| world.edit(json!({"replicas": 5})), [3, 3, 3, 2], short),
        (|world| world.edit(template("b")), [0, 3, 3, 0], "Available"),
    ];
    for (change, counts, available) in cases {
        let mut world = World::running(3, rolling_update(1, 0));
        change(&mut world);
        let legacy = world.plan().object.status.deprecated.v1beta1;
        let found = [
            legacy.updated_replicas,
            legacy.ready_replicas,
            legacy.available_replicas,
            legacy.unavailable_replicas,
        ];
        assert_eq!(found, counts.map(Some));
        let list = describe_legacy_conditions(&legacy.conditions);
        assert!(list.starts_with(&format!("{available} MachineSetReady")), "{list}");
        assert!(list.ends_with(&available.replacen("Available", " Ready", 1)), "{list}");
    }
}

#[test]
fn removing_a_new_machine_that_is_not_available_keeps_max_unavailable_of_the_lower_count() {
    for replicas in 2..6 {
        for (surge, unavailable) in [(1, 0), (2, 0), (0, 1), (1, 1)] {
            let mut world = World::running(replicas, rolling_update(surge, unavailable));
            world.edit(template("b"));
            world.settle();
            world.finish_deletions();
            world.settle();
            let booting = world.made_from("b")[0];
            world.annotate_for_deletion(booting);
            world.edit(json!({"replicas": replicas - 1}));
            world.settle();
            assert!(deleting(&world).contains(&booting));
            let available = world.machines.iter().filter(|machine| is_available(machine)).count();
            assert_eq!(available, replicas - 1 - unavailable, "{replicas} at {surge}, {unavailable}");
        }
    }
}
