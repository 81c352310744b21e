//! A control plane whose Cluster has an EtcdRestore, or a CertificateRotation.

use capstan_api::conditions::ConditionStatus;
use capstan_api::names::annotation;
use capstan_api::{SignedDuration, Time};
use serde_json::json;

use super::world::{CONTROL_PLANE, TEMPLATE, World};
use super::{Change, assert_says, changes, name};
use crate::fixtures::decode;

fn request(world: &mut World, stage: &str) {
    let machines = world.ids("Machine");
    let spec = json!({
        "clusterName": "demo", "policyName": "p", "snapshot": "s", "machines": Vec::from_iter(machines.iter().map(|id| name(id))),
        "startBefore": Time(world.now + SignedDuration::from_hours(1)),
    });
    world.restore =
        Some(decode(json!({"metadata": {"name": "r"}, "spec": spec, "status": {"stage": stage}})));
}

#[test]
fn hosts_are_destroyed_only_as_confirmed_and_only_if_a_new_one_could_be_created() {
    let cases: [(Change, usize); 5] = [
        (|_| {}, 3),
        (|world| world.now += SignedDuration::from_hours(2), 0),
        (|world| drop(world.restore.as_mut().unwrap().spec.machines.pop()), 0),
        (|world| world.remove(TEMPLATE), 0),
        (|world| request(world, "Verifying"), 0),
    ];
    for (position, (change, deleted)) in cases.into_iter().enumerate() {
        let mut world = World::running(3);
        request(&mut world, "Fencing");
        change(&mut world);
        assert_eq!(changes(&world.writes()), vec!["delete"; deleted], "case {position}");
    }
}

#[test]
fn a_lost_cluster_never_gets_an_empty_one_even_if_its_request_is_deleted() {
    for stage in ["Verifying", "Failed"] {
        let mut world = World::new(3);
        request(&mut world, stage);
        world.settle();
        assert_eq!([world.ids("Machine").len(), world.ids("Secret").len()], [0, 0], "{stage}");
    }
    let (mut world, keys) = (World::new(3), World::running(1));
    for id in ["ca", "etcd", "proxy", "sa"].map(|name| format!("Secret/demo-{name}")) {
        world.add(&id, json!({"data": keys.objects[&id]["data"]}));
    }
    request(&mut world, "Fencing");
    world.settle();
    let mut abandoned = world.clone();
    abandoned.restore = None;
    assert_eq!(changes(&abandoned.settle()), [""; 0]);
    assert_says(&abandoned, "ScalingUp", ConditionStatus::True, "make another EtcdRestore");

    request(&mut world, "Booting");
    assert_eq!(changes(&world.settle()), ["add"]);
    let config = &world.objects[&world.ids("KubeadmConfig")[0]];
    assert_eq!(config["metadata"]["annotations"][annotation::ETCD_RESTORE], "r");
}

#[test]
fn each_stage_of_a_rotation_replaces_every_machine_once_and_its_end_replaces_none() {
    let mut world = World::running(3);
    for (mark, added) in
        [(json!("a/UndoTrust"), 0), (json!("a/Trust"), 3), (json!("a/Sign"), 3), (json!(null), 0)]
    {
        world.patch(CONTROL_PLANE, json!({"metadata": {"annotations": {annotation::CERTIFICATES: mark}}}));
        assert_eq!(changes(&world.converge()).iter().filter(|it| **it == "add").count(), added, "{mark}");
    }
}
