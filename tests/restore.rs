//! A fleet's objects are made anew in another namespace, in any order, under a running manager.

use capstan_api::names::{annotation, label};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::control_plane::{declare, next_machine, provide_template};
use crate::machine_pool::pool_with_machines;
use crate::support::fixtures::{boot, workers};
use crate::support::provider::GROUP;
use crate::support::{Test, condition, management};
use crate::topology::{CLUSTER, bring_up, class, cluster};

/// Parents come first, which is the order that tempts them most. The manager comes to rest after each stage.
const STAGES: [&[&str]; 4] = [
    &[
        "Cluster",
        "ClusterClass",
        "InfraClusterTemplate",
        "HostedControlPlaneTemplate",
        "InfraMachineTemplate",
        "BootstrapConfigTemplate",
        "KubeadmConfigTemplate",
        "InfraCluster",
        "HostedControlPlane",
        "ControlPlane",
        "MachineHealthCheck",
    ],
    &["MachineDeployment", "MachinePool", "InfraMachinePool", "InfraMachine"],
    &["MachineSet", "BootstrapConfig", "KubeadmConfig"],
    &["Machine", "Secret"],
];

fn objects(test: &Test) -> Vec<Value> {
    let with_kind = |kind: &'static str| {
        test.list(kind).into_iter().map(move |mut object| {
            object["kind"] = kind.into();
            object["apiVersion"] = object.get("apiVersion").cloned().unwrap_or("v1".into());
            object
        })
    };
    STAGES.concat().into_iter().flat_map(with_kind).collect()
}

fn id(object: &Value) -> String {
    crate::topology::named(&json!({"kind": object["kind"], "name": object["metadata"]["name"]}))
}

/// What a restore must give back: each object's controller, and the contents of Secrets.
fn outline(object: &Value) -> (String, Option<String>, Value) {
    let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    let controller = owners.find(|owner| owner["controller"] == true).map(crate::topology::named);
    (id(object), controller, object["data"].clone())
}

/// Seed 0 keeps the order of [`STAGES`]. Odd seeds keep the old owners, and every third pauses the Cluster.
fn restore(saved: &[Value], seed: u64) {
    let (test, mut random) = (Test::start("*"), StdRng::seed_from_u64(seed));
    let (keeps_owners, is_paused) = (seed % 2 == 1, seed % 3 == 2);
    // The garbage collector would delete an object whose every owner is gone.
    test.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "anchor"}}));
    let uid = test.get("ConfigMap/anchor")["metadata"]["uid"].take();
    let anchor = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "anchor", "uid": uid});

    let mut order: Vec<&Value> = saved.iter().collect();
    if seed > 0 {
        order.shuffle(&mut random);
    }
    let stage =
        |object: &Value| STAGES.iter().position(|kinds| kinds.iter().any(|kind| object["kind"] == *kind));
    for (index, object) in order.iter().copied().enumerate() {
        let mut copy = object.clone();
        let kept = ["name", "labels", "annotations", "finalizers"]
            .map(|field| (field, object["metadata"][field].clone()));
        copy["metadata"] = kept.into_iter().filter(|(_, value)| !value.is_null()).collect();
        if let Some(owners) = object["metadata"]["ownerReferences"].as_array().filter(|_| keeps_owners) {
            copy["metadata"]["ownerReferences"] = owners.iter().chain([&anchor]).cloned().collect();
        }
        if is_paused && object["kind"] == "Cluster" {
            copy["spec"]["paused"] = true.into();
        }
        let status = copy.as_object_mut().unwrap().remove("status");
        let path = test.path(&id(object));
        let created =
            management().request("POST", path.rsplit_once('/').unwrap().0, "application/json", &copy);
        assert!(created.is_ok(), "seed {seed}, {}: {created:?}", id(object));
        // A provider finds its hosts again.
        if let Some(status) = status.filter(|_| object["apiVersion"] == format!("{GROUP}/v1")) {
            test.patch_status(&id(object), status);
        }
        let ends_stage = order.get(index + 1).is_some_and(|next| stage(next) != stage(object));
        if if seed == 0 { ends_stage } else { random.random_ratio(3, order.len() as u32) } {
            test.settle();
        }
    }
    test.patch(CLUSTER, json!({"spec": {"paused": null}}));

    test.wait_condition(CLUSTER, "TakeOverHeld", "NothingFound");
    test.wait_condition(CLUSTER, "Available", "True");
    for object in saved {
        let is_reconciled = !object["status"]["observedGeneration"].is_null();
        test.wait(&id(object), |found| {
            outline(found) == outline(object)
                && (!is_reconciled
                    || found["status"]["observedGeneration"] == found["metadata"]["generation"])
                && condition(found, "ReconcileBlocked").is_null()
        });
    }
    test.settle();
    let (restored, writes) = (objects(&test), test.writes());
    assert_eq!(Vec::from_iter(restored.iter().map(id)), Vec::from_iter(saved.iter().map(id)), "seed {seed}");
    let uids = Vec::from_iter(restored.iter().map(|it| &it["metadata"]["uid"]).chain([&anchor["uid"]]));
    for object in &restored {
        let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        assert!(owners.all(|owner| uids.contains(&&owner["uid"])), "seed {seed}: {object:#}");
    }
    let is_change = |write: &&String| {
        write.starts_with("delete ") || (write.ends_with("201") && !write.contains(" events"))
    };
    assert_eq!(writes.iter().find(is_change), None, "seed {seed}");
    test.finish();
}

/// The manager is stopped, since the restored fleet has the same Nodes.
fn save(test: Test) -> Vec<Value> {
    test.wait_condition(CLUSTER, "Available", "True");
    test.settle();
    let saved = objects(&test);
    test.finish();
    saved
}

fn topology() -> Vec<Value> {
    let test = Test::start("*");
    test.apply(class(&test));
    test.apply(cluster(&["a", "b"]));
    bring_up(&test, 2);
    save(test)
}

/// A ControlPlane, a pool with Machines, a health check, and two deployments and two lone sets whose selectors overlap.
fn plain() -> Vec<Value> {
    let test = Test::start("*");
    provide_template(&test);
    declare(&test, 1, json!({"apiGroup": GROUP, "kind": "BootstrapConfig", "spec": {"role": "server"}}));
    test.provision("InfraCluster/demo");
    let founder = next_machine(&test);
    boot(&test, &founder);
    test.connect_workload("demo");
    test.add_node(&founder);
    pool_with_machines(&test);

    let mut template = test.worker_template("demo", "worker");
    let kubeadm =
        json!({"apiGroup": "bootstrap.cluster.x-k8s.io", "kind": "KubeadmConfigTemplate", "name": "k"});
    let spec = json!({"template": {"spec": {"verbosity": 1}}});
    test.apply(json!({"apiVersion": "bootstrap.cluster.x-k8s.io/v1beta2", "kind": kubeadm["kind"], "metadata": {"name": "k"}, "spec": spec}));
    for (kind, name, replicas) in [
        ("MachineSet", "w", 1),
        ("MachineSet", "x", 1),
        ("MachineDeployment", "y", 2),
        ("MachineDeployment", "z", 1),
    ] {
        if name == "z" {
            template["spec"]["bootstrap"]["configRef"] = kubeadm.clone();
        }
        let mut group = workers(kind, replicas, &template);
        group["metadata"]["name"] = name.into();
        test.apply(group);
    }
    let is_worker = |machine: &Value| machine["metadata"]["labels"][label::SET_NAME].is_string();
    test.provision_chosen_until(is_worker, CLUSTER, |cluster| {
        cluster["status"]["workers"]["availableReplicas"] == 7
    });
    test.apply(crate::health_check::health_check(json!({})));
    test.wait_condition("MachineHealthCheck/check", "RemediationAllowed", "True");
    save(test)
}

#[test]
fn a_topology_is_restored_in_any_order_with_nothing_made_or_deleted() {
    let saved = topology();
    [0, 2].into_iter().for_each(|seed| restore(&saved, seed));
}

#[test]
fn a_plain_fleet_is_restored_in_any_order_with_nothing_made_or_deleted() {
    let saved = plain();
    [0, 1].into_iter().for_each(|seed| restore(&saved, seed));
}

#[test]
fn a_set_whose_machines_are_lost_says_so_and_goes_on_once_it_is_released() {
    let test = Test::start("machineset");
    test.running_cluster("demo");
    let mut set = workers("MachineSet", 2, &test.worker_template("demo", "small"));
    set["metadata"]["finalizers"] = json!([capstan_api::names::finalizer::MACHINE_SET]);
    test.apply(set);
    let blocked = test.wait_condition("MachineSet/workers", "ReconcileBlocked", "Restoring");
    assert!(blocked["message"].as_str().unwrap().contains("2 of its 2 Machines"), "{blocked}");
    assert_eq!(test.names("Machine"), [""; 0]);

    test.patch(
        "MachineSet/workers",
        json!({"metadata": {"annotations": {annotation::RELEASE_HOLD: "true"}}}),
    );
    test.wait_count("Machine", 2);
    test.wait("MachineSet/workers", |set| {
        set["metadata"]["annotations"][annotation::RELEASE_HOLD].is_null()
            && condition(set, "ReconcileBlocked").is_null()
    });
    test.finish();
}

mod long {
    #[test]
    #[ignore = "slow"]
    fn both_fleets_are_restored_in_many_orders() {
        for saved in [super::topology(), super::plain()] {
            (1..=12).for_each(|seed| super::restore(&saved, seed));
        }
    }
}
