//! What is deleted with a control plane, what is kept, and what the deletion waits for.

use capstan_api::conditions::ConditionStatus;
use capstan_api::names::{annotation, finalizer};
use capstan_api::{ControlPlane, KubeadmControlPlane, Resource, SignedDuration};
use serde_json::{Value, json};

use super::world::{CLUSTER, CONTROL_PLANE, TEMPLATE, World};
use super::{CA, Change, add_foreign_machine, assert_says, changes, first_machine, supply};

fn owner_kinds(world: &World, id: &str) -> Value {
    let owners = world.objects[id]["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    owners.map(|owner| owner["kind"].clone()).collect()
}

#[test]
fn a_deleted_control_plane_serves_its_workers_and_leaves_its_keys_to_the_cluster() {
    let workers = [
        ("Machine/worker", json!({"spec": {"clusterName": "demo"}})),
        ("MachinePool/pool", json!({})),
        ("MachineDeployment/between-two-machines", json!({"spec": {"replicas": 1}})),
        ("MachineSet/between-two-machines", json!({"spec": {"replicas": 1}})),
    ];
    for kind in [ControlPlane::KIND, KubeadmControlPlane::KIND] {
        let mut running = World::of_kind(kind, 1);
        running.converge();
        running.add("MachineSet/empty", json!({"spec": {"replicas": 0}}));
        for (worker, object) in workers.clone() {
            let mut world = running.clone();
            let (machine, secrets) = (first_machine(&world), world.ids("Secret"));
            world.add(worker, object);
            world.delete(CONTROL_PLANE);
            assert_eq!(changes(&world.settle()), [""; 0], "{worker}");
            assert_says(&world, "Deleting", ConditionStatus::True, &worker.replace('/', " "));
            assert!(world.objects[&machine]["metadata"]["annotations"][world.hook()].is_string());
            // A reference to the control plane would let the garbage collector take them, or block a foreground
            // deletion.
            secrets.iter().for_each(|id| assert_eq!(owner_kinds(&world, id), json!(["Cluster"]), "{id}"));

            world.remove(worker);
            world.converge();
            assert!(!world.objects.contains_key(CONTROL_PLANE) && !world.objects.contains_key(&machine));
            assert_eq!(world.ids("Secret"), secrets);
        }
    }
}

#[test]
fn while_it_waits_for_workers_the_kubeconfig_is_kept_and_etcd_keeps_its_quorum() {
    let mut world = World::running(3);
    let machines = world.ids("Machine");
    world.add("MachinePool/pool", json!({}));
    world.delete(CONTROL_PLANE);
    world.settle();
    world.remove("Secret/demo-kubeconfig");
    assert_eq!(world.settle(), ["create Secret demo-kubeconfig"]);
    assert_eq!(owner_kinds(&world, "Secret/demo-kubeconfig"), json!(["Cluster"]));
    world.now += SignedDuration::from_hours(24 * 200);
    assert_eq!(world.settle(), ["patch Secret demo-kubeconfig"]);

    machines.iter().for_each(|id| world.delete(id));
    world.converge();
    assert_eq!((world.ids("Machine").len(), world.workload.members.len()), (2, 2));
    world.remove("MachinePool/pool");
    world.converge();
    assert_eq!(world.ids("Machine"), [""; 0]);
}

#[test]
fn an_orphaning_deletion_waits_for_a_machine_that_has_yet_to_leave_etcd() {
    let mut world = World::running(3);
    let [dead, deleted] = world.following().try_into().unwrap();
    world.host(&dead).is_dead = true;
    world.delete(&deleted);
    world.patch(CONTROL_PLANE, json!({"metadata": {"finalizers": [finalizer::CONTROL_PLANE, "orphan"]}}));
    world.delete(CONTROL_PLANE);
    world.converge();
    assert!(world.workload.has_quorum());
    assert_says(&world, "Deleting", ConditionStatus::True, "would cost quorum");

    world.host(&dead).is_dead = false;
    world.converge();
    assert_eq!((world.ids("Machine").len(), world.workload.members.len()), (2, 2));
    assert_eq!(world.objects[CONTROL_PLANE]["metadata"]["finalizers"], json!(["orphan"]));
}

#[test]
fn deletion_waits_for_the_workers_of_a_deleted_cluster_and_spares_the_users_ca() {
    let mut world = World::new(2);
    supply(&mut world, CA, CA);
    world.converge();
    world.add("MachinePool/pool", json!({}));
    add_foreign_machine(&mut world, "worker", json!({}));
    world.patch(CLUSTER, json!({"metadata": {"deletionTimestamp": world.now.to_string()}}));
    world.delete(CONTROL_PLANE);
    for id in ["MachinePool/pool", "Machine/worker"] {
        assert_eq!(world.settle(), [""; 0]);
        assert_says(&world, "Deleting", ConditionStatus::True, &id.replace('/', " "));
        world.remove(id);
    }
    let mut expected = Vec::new();
    for verb in ["delete", "patch"] {
        expected.extend(["MachinePool", "Machine"].map(|kind| format!("confirm-none {kind}")));
        expected.extend(world.ids("Machine").iter().map(|id| format!("{verb} {}", id.replace('/', " "))));
    }
    assert_eq!(world.settle(), expected);
    assert_says(&world, "Available", ConditionStatus::False, "Deleting");

    world.ids("Machine").iter().for_each(|id| world.advance(id));
    assert_eq!(world.settle()[0], "confirm-none Machine");
    assert_eq!(world.objects.keys().collect::<Vec<_>>(), [CLUSTER, TEMPLATE, CA]);
}

#[test]
fn an_orphaning_deletion_deletes_nothing() {
    let before_the_collector: Change = |world| {
        world.patch(CONTROL_PLANE, json!({"metadata": {"finalizers": [finalizer::CONTROL_PLANE, "orphan"]}}));
    };
    for change in [before_the_collector, |world| world.restore(false)] {
        let mut world = World::running(1);
        change(&mut world);
        world.delete(CONTROL_PLANE);
        let id = first_machine(&world);
        world.add("MachinePool/pool", json!({}));
        assert!(world.settle().iter().all(|write| !write.starts_with("delete")));
        assert!(
            world
                .objects
                .get(CONTROL_PLANE)
                .is_none_or(|it| it["metadata"]["finalizers"] == json!(["orphan"]))
        );
        assert_eq!(owner_kinds(&world, CA), json!(["Cluster"]));
        assert!(world.objects[&id]["metadata"]["annotations"][annotation::ETCD_HOOK].is_null());
    }
}
