//! A deployment under a FleetPolicy.

use capstan_api::names::annotation;
use capstan_api::{MachineSet, MetaExt};
use serde_json::{Value, json};

use super::world::{World, is_available, rolling_update, template};
use crate::fixtures::{frozen, restrictions};
use crate::machine_set::remediation::leaves_remediation_to_rollout;

fn close(world: &mut World) {
    world.restrictions = restrictions(frozen(), json!([]));
}

fn grant(world: &mut World, policy: Value, reason: &str, machine: &str) {
    world.restrictions =
        restrictions(policy, json!([{"machine": machine, "deployment": "web", "reason": reason}]));
}

fn counts(world: &World) -> [usize; 2] {
    ["a", "b"].map(|name| world.made_from(name).len())
}

fn old_set(world: &World) -> &MachineSet {
    &world.sets[0]
}

#[test]
fn outside_a_window_no_set_is_created_and_the_old_one_scales_and_heals() {
    let mut world = World::running(3, rolling_update(1, 1));
    close(&mut world);
    world.edit(template("b"));
    for replicas in [3, 5, 2] {
        world.edit(json!({"replicas": replicas}));
        world.delete_machine(0);
        world.converge();
        assert_eq!((world.sizes(), counts(&world)), (vec![replicas], [replicas, 0]));
    }
    assert_eq!(world.condition("RolloutWaiting").reason, "Frozen");
    assert!(world.condition("RollingOut").message.contains("delays rollouts until 2100"));
    assert_eq!(world.plan().requeue_at, world.restrictions.changes_at);
}

#[test]
fn at_the_close_a_surge_machine_still_displaces_an_old_one_and_then_the_new_set_grows_and_heals() {
    let mut world = World::running(4, rolling_update(1, 0));
    world.edit(template("b"));
    world.settle();
    close(&mut world);
    world.converge();
    assert_eq!(counts(&world), [3, 1]);
    assert!(!leaves_remediation_to_rollout(old_set(&world), &world.deployment));

    world.delete_machine(world.made_from("a")[0]);
    world.edit(json!({"replicas": 5}));
    world.converge();
    assert_eq!(counts(&world), [2, 3]);

    world.restrictions = restrictions(json!({}), json!([]));
    world.converge();
    assert_eq!((counts(&world), world.condition("RolloutWaiting").is_true()), ([0, 5], false));
}

#[test]
fn a_new_template_that_has_given_no_available_machine_gets_no_more_replicas() {
    let mut world = World::running(3, rolling_update(1, 0));
    world.edit(template("b"));
    world.settle();
    world.set_health(world.made_from("b")[0], false);
    close(&mut world);
    world.delete_machine(world.made_from("a")[0]);
    world.edit(json!({"replicas": 5}));
    world.converge();
    assert_eq!(counts(&world), [5, 1]);
    assert!(!leaves_remediation_to_rollout(old_set(&world), &world.deployment));
}

#[test]
fn once_the_control_plane_has_moved_on_a_waiting_deployment_heals_at_the_new_version() {
    let mut world = World::running(3, json!({}));
    close(&mut world);
    // These Machines do not use kubeadm, so it takes four minor versions until the old ones can no longer join.
    world.control_plane_version = Some("v1.38.0");
    world.edit(json!({"template": {"spec": {"version": "v1.38.0", "infrastructureRef": {"name": "b"}}}}));
    world.converge();
    assert_eq!(counts(&world), [3, 0]);
    world.delete_machine(0);
    world.converge();
    assert_eq!(counts(&world), [2, 1]);
    assert_eq!(old_set(&world).metadata.annotation(annotation::DISABLE_MACHINE_CREATE), Some("true"));
}

#[test]
fn under_a_budget_only_granted_machines_are_replaced_however_wide_the_bounds() {
    let budget = json!({"budget": {"maxDisrupted": 1}});
    let mut world = World::running(4, rolling_update(4, 4));
    world.restrictions = restrictions(budget.clone(), json!([]));
    world.edit(template("b"));
    world.converge();
    assert_eq!(
        (counts(&world), world.condition("RolloutWaiting").reason),
        ([4, 0], "WaitingForBudget".to_owned())
    );
    let next = crate::machine_set::ranking::in_deletion_order(old_set(&world), &world.machines)[0]
        .metadata
        .name()
        .to_owned();
    grant(&mut world, budget, "Rollout", &next);
    world.converge();
    assert_eq!(counts(&world), [3, 1]);
    assert!(world.machines.iter().all(|it| it.metadata.name() != next));
}

#[test]
fn an_expired_machine_goes_only_within_the_bounds_and_stays_if_its_replacement_never_comes_up() {
    for (bounds, while_booting) in [(rolling_update(1, 0), 4), (rolling_update(0, 1), 3)] {
        let mut world = World::running(3, bounds);
        let expired = world.machines[1].metadata.name().to_owned();
        grant(&mut world, frozen(), "Expiry", &expired);
        world.converge();
        assert!(world.machines.iter().any(|it| it.metadata.name() == expired));

        grant(&mut world, json!({}), "Expiry", &expired);
        world.settle();
        world.finish_deletions();
        world.settle();
        let available = world.machines.iter().filter(|it| is_available(it)).count();
        assert_eq!((world.machines.len(), available), (while_booting, while_booting - 1));

        // The window closes while the replacement boots.
        grant(&mut world, frozen(), "Expiry", &expired);
        world.converge();
        assert!(world.machines.len() == 3 && world.machines.iter().all(|it| it.metadata.name() != expired));
        assert!(world.sets.len() == 1 && world.deployment.spec.rollout.after.is_none());
    }
}

#[test]
fn a_deployment_that_cannot_create_machines_says_that_it_would_not_use_a_share_of_the_budget() {
    let mut world = World::running(3, json!({}));
    world.restrictions = restrictions(json!({"budget": {"maxDisrupted": 1}}), json!([]));
    world.control_plane_version = Some("v1.38.0");
    world.edit(template("b"));
    world.converge();
    assert_eq!(world.condition("RolloutWaiting").reason, "PreflightCheckFailed");
}

#[test]
fn an_expired_machine_that_fails_while_its_replacement_boots_is_still_removed() {
    let mut world = World::running(3, rolling_update(1, 0));
    let expired = world.machines[1].metadata.name().to_owned();
    grant(&mut world, json!({}), "Expiry", &expired);
    world.settle();
    world.set_health(1, false);
    world.set_health(3, true);
    world.settle();
    world.finish_deletions();
    assert!(world.machines.len() == 3 && world.machines.iter().all(|it| it.metadata.name() != expired));
}

#[test]
fn a_new_machine_displaces_no_old_one_once_its_grant_is_gone_but_a_scale_down_needs_none() {
    let budget = json!({"budget": {"maxDisrupted": 1}});
    let mut world = World::running(3, rolling_update(1, 0));
    world.set_health(0, false);
    let recovering = world.machines[0].metadata.name().to_owned();
    grant(&mut world, budget.clone(), "Unavailable", &recovering);
    world.edit(template("b"));
    world.settle();
    world.restrictions = restrictions(budget, json!([]));
    world.set_health(0, true);
    world.converge();
    assert_eq!(counts(&world), [3, 1]);
    world.edit(json!({"replicas": 2}));
    world.converge();
    assert_eq!(world.machines.len(), 2);
}
