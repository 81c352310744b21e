//! A control plane under a FleetPolicy.

use capstan_api::conditions::ConditionStatus;
use capstan_api::{Machine, SignedDuration};
use serde_json::json;

use super::world::World;
use super::{assert_says, changes, first_machine, name};
use crate::control_plane::rollout::waiting::running_template;
use crate::fixtures::{frozen, restrictions};

fn versions(world: &World) -> Vec<String> {
    let mut versions =
        Vec::from_iter(world.all::<Machine>().iter().map(|it| it.spec.version.clone().unwrap()));
    versions.sort();
    versions
}

fn close(world: &mut World) {
    world.restrictions = restrictions(frozen(), json!([]));
}

fn open(world: &mut World) {
    world.restrictions = restrictions(json!({}), json!([]));
}

fn change_a_setting(world: &mut World) {
    world.edit_spec(json!({"bootstrap": {"spec": {"preKubeadmCommands": ["date"]}}}));
}

#[test]
fn an_upgrade_waits_while_scaling_and_replacing_go_on_at_the_running_version() {
    let mut world = World::running(3);
    let running = versions(&world).remove(0);
    close(&mut world);
    world.edit_spec(json!({"version": "v1.35.0"}));
    assert_eq!(changes(&world.converge()), [""; 0]);
    assert_says(&world, "RolloutWaiting", ConditionStatus::True, "Freeze all");

    world.delete(&first_machine(&world));
    world.edit_spec(json!({"replicas": 5}));
    world.converge();
    assert_eq!(versions(&world), [running.as_str(); 5]);
    assert_ne!(world.workload.configuration()["kubernetesVersion"], "v1.35.0");
    world.edit_spec(json!({"replicas": 3}));
    world.converge();
    assert_eq!(versions(&world), [running.as_str(); 3]);

    open(&mut world);
    world.converge();
    assert_eq!(versions(&world), ["v1.35.0"; 3]);
    assert_says(&world, "RolloutWaiting", ConditionStatus::False, "");
}

#[test]
fn an_upgrade_that_has_begun_runs_to_its_end_and_any_other_rollout_waits_between_machines() {
    for (is_upgrade, left) in [(true, 0), (false, 2)] {
        let mut world = World::running(3);
        let old = world.ids("Machine");
        if is_upgrade {
            world.edit_spec(json!({"version": "v1.35.0"}))
        } else {
            change_a_setting(&mut world)
        }
        world.settle();
        assert_eq!(world.ids("Machine").len(), 4);
        close(&mut world);
        world.converge();
        let machines = world.ids("Machine");
        assert_eq!((machines.len(), machines.iter().filter(|it| old.contains(it)).count()), (3, left));
    }
}

#[test]
fn certificates_are_renewed_in_a_window_until_three_days_remain() {
    let mut world = World::running(3);
    close(&mut world);
    let machine = first_machine(&world);
    let expiry = world.get::<Machine>(&machine).status.certificates_expiry_date.unwrap();
    world.now = expiry.0 - SignedDuration::from_hours(80);
    world.edit_spec(json!({"rollout": {"before": {"certificatesExpiryDays": 21}}}));
    assert_eq!(changes(&world.converge()), [""; 0]);
    let urgent_from = world.now + SignedDuration::from_hours(8);
    assert_eq!(world.plan().requeue_at, Some(urgent_from));
    world.now = urgent_from;
    world.converge();
    assert!(!world.ids("Machine").contains(&machine));
}

#[test]
fn only_the_machine_that_is_granted_for_its_age_is_replaced_and_its_replacement_comes_first() {
    let mut world = World::running(3);
    let before = world.ids("Machine");
    let grants = json!([{"machine": name(&before[1]), "reason": "Expiry"}]);
    world.restrictions = restrictions(frozen(), grants.clone());
    assert_eq!(changes(&world.converge()), [""; 0]);
    world.restrictions = restrictions(json!({}), grants);
    assert_eq!(changes(&world.converge())[0], "add");
    let after = world.ids("Machine");
    assert_eq!(before.iter().map(|it| after.contains(it)).collect::<Vec<_>>(), [true, false, true]);
}

#[test]
fn while_a_rollout_waits_new_machines_come_from_the_template_of_the_running_ones() {
    let mut world = World::running(3);
    let running = world.observe().control_plane.spec.machine_template.spec.infrastructure_ref.clone();
    close(&mut world);
    assert_eq!(running_template(&world.observe()), None);
    world.edit_spec(json!({"machineTemplate": {"spec": {"infrastructureRef": {"name": "untried"}}}}));
    assert_eq!(running_template(&world.observe()), Some(running));
    open(&mut world);
    assert_eq!(running_template(&world.observe()), None);
}

#[test]
fn an_upgrade_that_waits_for_its_snapshot_heals_at_the_running_version() {
    let mut world = World::running(3);
    let (running, lost) = (versions(&world), first_machine(&world));
    world.snapshot_delay = Some(capstan_fleet::Delay::new("WaitingForSnapshot", "no snapshot yet"));
    world.edit_spec(json!({"version": "v1.35.0"}));
    world.mark(&lost);
    world.converge();
    assert!(!world.ids("Machine").contains(&lost));
    assert_eq!(versions(&world), running);
    assert_says(&world, "RolloutWaiting", ConditionStatus::True, "no snapshot yet");
    world.snapshot_delay = None;
    world.converge();
    assert_eq!(versions(&world), ["v1.35.0"; 3]);
}
