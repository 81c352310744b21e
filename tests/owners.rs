//! Every kind's owners and finalizers, and their repair after they are removed or left at an old API version.

use std::collections::{BTreeMap, BTreeSet};

use capstan_api::names::label;
use serde_json::{Value, json};

use crate::health_check::health_check;
use crate::machine_pool::pool_with_machines;
use crate::resource_set::{apply_payload, apply_set};
use crate::support::fixtures::workers;
use crate::support::provider::{GROUP, reference};
use crate::support::{Test, eventually};
use crate::topology::{CLUSTER, bring_up, class, cluster, template_ref};

const KINDS: [&str; 23] = [
    "BootstrapConfig",
    "BootstrapConfigTemplate",
    "Cluster",
    "ClusterClass",
    "ClusterResourceSet",
    "ClusterResourceSetBinding",
    "ConfigMap",
    "HostedControlPlane",
    "HostedControlPlaneTemplate",
    "InfraCluster",
    "InfraClusterTemplate",
    "InfraMachine",
    "InfraMachinePool",
    "InfraMachinePoolTemplate",
    "InfraMachineTemplate",
    "KubeadmConfig",
    "KubeadmConfigTemplate",
    "KubeadmControlPlane",
    "Machine",
    "MachineDeployment",
    "MachineHealthCheck",
    "MachinePool",
    "MachineSet",
];

/// The metadata of each object, by `Kind/name`.
fn graph(test: &Test) -> BTreeMap<String, Value> {
    let of_kind = |kind: &'static str| {
        test.list(kind).into_iter().map(move |mut object| {
            (format!("{kind}/{}", object["metadata"]["name"].as_str().unwrap()), object["metadata"].take())
        })
    };
    let all = KINDS.into_iter().chain(["Secret"]).flat_map(of_kind);
    all.filter(|(name, _)| name != "ConfigMap/kube-root-ca.crt").collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Such as "Machine: MachineSet* + machine.cluster.x-k8s.io". A star marks the controller.
fn outline(name: &str, metadata: &Value) -> String {
    let owner = |owner: &Value| {
        format!(" {}{}", owner["kind"].as_str().unwrap(), if owner["controller"] == true { "*" } else { "" })
    };
    let owners = BTreeSet::from_iter(items(&metadata["ownerReferences"]).map(owner));
    let finalizers =
        BTreeSet::from_iter(items(&metadata["finalizers"]).map(|it| format!(" + {}", it.as_str().unwrap())));
    format!("{}:{}", name.split_once('/').unwrap().0, String::from_iter(owners.into_iter().chain(finalizers)))
}

/// Each owner reference and finalizer, in full.
fn ties(test: &Test) -> BTreeSet<String> {
    let graph = graph(test);
    let of_object = |(name, metadata): (&String, &Value)| {
        let own = items(&metadata["ownerReferences"]).chain(items(&metadata["finalizers"]));
        Vec::from_iter(own.map(|tie| format!("{name} {tie}")))
    };
    graph.iter().flat_map(of_object).collect()
}

#[track_caller]
fn assert_outlines(test: &Test, expected: &[&str]) {
    eventually(|| {
        let found = BTreeSet::from_iter(graph(test).iter().map(|(name, metadata)| outline(name, metadata)));
        let is_right = found.iter().map(String::as_str).eq(BTreeSet::from_iter(expected.iter().copied()));
        is_right.then_some(()).ok_or(format!("other owners and finalizers than {found:#?}"))
    });
    test.settle();
}

fn without_owners(_: &Value) -> Value {
    json!({"ownerReferences": null})
}

fn without_finalizers(_: &Value) -> Value {
    json!({"finalizers": null})
}

fn with_owners_at(version: &str, metadata: &Value) -> Value {
    let aged = items(&metadata["ownerReferences"]).cloned().map(|mut owner| {
        let group = owner["apiVersion"].as_str().unwrap().split_once('/').unwrap().0;
        owner["apiVersion"] = format!("{group}/{version}").into();
        owner
    });
    json!({"ownerReferences": Vec::from_iter(aged)})
}

/// Patches the metadata of every object while the Cluster is paused. All must then be as it was.
#[track_caller]
fn assert_repaired(test: &Test, damage: impl Fn(&Value) -> Value) {
    let (before, names) = (ties(test), Vec::from_iter(graph(test).into_keys()));
    test.patch(CLUSTER, json!({"spec": {"paused": true}}));
    test.wait_condition(CLUSTER, "Paused", "True");
    for (name, metadata) in graph(test) {
        test.patch(&name, json!({"metadata": damage(&metadata)}));
    }
    assert_ne!(ties(test), before);
    test.patch(CLUSTER, json!({"spec": {"paused": false}}));
    eventually(|| {
        let wrong = Vec::from_iter(ties(test).symmetric_difference(&before).cloned());
        wrong.is_empty().then_some(()).ok_or(format!("the repair of {wrong:#?}"))
    });
    test.settle();
    assert_eq!(Vec::from_iter(graph(test).into_keys()), names);
}

fn assert_all_is_repaired(test: &Test) {
    assert_repaired(test, without_owners);
    assert_repaired(test, |metadata| with_owners_at("v1alpha1", metadata));
    assert_repaired(test, without_finalizers);
}

fn add_resource_set(test: &Test, resources: &[&str]) {
    test.patch(CLUSTER, json!({"metadata": {"labels": {"add-ons": "yes"}}}));
    resources.iter().for_each(|resource| apply_payload(test, resource, &[]));
    apply_set(test, "ApplyOnce", resources);
    test.wait_condition("ClusterResourceSet/add-ons", "ResourcesApplied", "True");
}

#[test]
fn a_plain_cluster_gets_its_owners_and_finalizers_back() {
    let test = Test::start("*");
    let _kubelets = crate::kubeadm_control_plane::bring_up(&test, 1);
    let mut template = test.worker_template("demo", "worker");
    test.delete("BootstrapConfigTemplate/worker");
    let (group, kind) = ("bootstrap.cluster.x-k8s.io", "KubeadmConfigTemplate");
    let spec = json!({"template": {"spec": {"verbosity": 1}}});
    test.apply(json!({"apiVersion": format!("{group}/v1beta2"), "kind": kind, "metadata": {"name": "k"}, "spec": spec}));
    template["spec"]["bootstrap"]["configRef"] = json!({"apiGroup": group, "kind": kind, "name": "k"});
    test.apply(workers("MachineDeployment", 1, &template));
    let is_worker = |machine: &Value| machine["metadata"]["labels"][label::SET_NAME].is_string();
    test.provision_chosen_until(is_worker, CLUSTER, |it| it["status"]["workers"]["availableReplicas"] == 1);
    pool_with_machines(&test);
    test.apply(health_check(json!({})));
    add_resource_set(&test, &["ConfigMap/cni", "Secret/cloud"]);
    assert_outlines(
        &test,
        &[
            "BootstrapConfig: MachinePool*",
            "Cluster: + cluster.cluster.x-k8s.io",
            "ClusterResourceSet: + addons.cluster.x-k8s.io",
            "ClusterResourceSetBinding: ClusterResourceSet",
            "ConfigMap: ClusterResourceSet",
            "InfraCluster: Cluster",
            "InfraMachine: Machine*",
            "InfraMachinePool: MachinePool*",
            "InfraMachineTemplate: Cluster",
            "KubeadmConfig: Machine*",
            "KubeadmConfigTemplate: Cluster",
            "KubeadmControlPlane: Cluster + kubeadm.controlplane.cluster.x-k8s.io",
            "Machine: KubeadmControlPlane* + machine.cluster.x-k8s.io",
            "Machine: MachinePool* + machine.cluster.x-k8s.io",
            "Machine: MachineSet* + machine.cluster.x-k8s.io",
            "MachineDeployment: Cluster + cluster.x-k8s.io/machinedeployment",
            "MachineHealthCheck: Cluster",
            "MachinePool: Cluster + machinepool.cluster.x-k8s.io",
            "MachineSet: MachineDeployment* + cluster.x-k8s.io/machineset",
            "Secret: ClusterResourceSet",
            "Secret: KubeadmConfig*",
            "Secret: KubeadmControlPlane*",
        ],
    );
    assert_all_is_repaired(&test);
    test.patch(CLUSTER, json!({"spec": {"paused": true}}));
    test.wait_condition(CLUSTER, "Paused", "True");
    test.remove_nodes();
    test.finish();
}

#[test]
fn a_topology_gets_its_owners_and_finalizers_back() {
    let test = Test::start("*");
    let (mut class, mut cluster) = (class(&test), cluster(&["a"]));
    let (bootstrap, hosts) =
        (template_ref("BootstrapConfigTemplate"), template_ref("InfraMachinePoolTemplate"));
    let workers = &mut class["spec"]["workers"];
    workers["machinePools"] = json!([{"class": "spot", "bootstrap": bootstrap, "infrastructure": hosts}]);
    workers["machineDeployments"][0]["healthCheck"] = json!({"checks": {"nodeStartupTimeoutSeconds": 600}});
    cluster["spec"]["topology"]["workers"]["machinePools"] =
        json!([{"class": "spot", "name": "p", "replicas": 0}]);
    test.apply(class);
    test.apply(cluster);
    bring_up(&test, 1);
    assert_outlines(
        &test,
        &[
            "BootstrapConfig: Cluster MachinePool*",
            "BootstrapConfig: Machine*",
            "BootstrapConfigTemplate: Cluster",
            "BootstrapConfigTemplate: ClusterClass",
            "Cluster: + cluster.cluster.x-k8s.io",
            "ClusterClass:",
            "HostedControlPlane: Cluster*",
            "HostedControlPlaneTemplate: ClusterClass",
            "InfraCluster: Cluster*",
            "InfraClusterTemplate: ClusterClass",
            "InfraMachine: Machine*",
            "InfraMachinePool: Cluster MachinePool*",
            "InfraMachinePoolTemplate: ClusterClass",
            "InfraMachineTemplate: Cluster",
            "InfraMachineTemplate: ClusterClass",
            "Machine: MachineSet* + machine.cluster.x-k8s.io",
            "MachineDeployment: Cluster + cluster.x-k8s.io/machinedeployment + machinedeployment.topology.cluster.x-k8s.io",
            "MachineHealthCheck: Cluster",
            "MachinePool: Cluster + machinepool.cluster.x-k8s.io",
            "MachineSet: MachineDeployment* + cluster.x-k8s.io/machineset + machineset.topology.cluster.x-k8s.io",
            // The kubeconfig, which the test has written.
            "Secret:",
        ],
    );
    assert_all_is_repaired(&test);
    test.finish();
}

#[test]
fn the_init_lock_and_what_a_resource_set_no_longer_uses_get_the_present_version() {
    let test = Test::start("*");
    let _kubelets = crate::kubeadm_control_plane::bring_up(&test, 1);
    add_resource_set(&test, &["ConfigMap/former", "ConfigMap/cni"]);
    test.wait("ConfigMap/former", |it| it["metadata"]["ownerReferences"].is_array());
    apply_set(&test, "ApplyOnce", &["ConfigMap/cni"]);
    test.patch(CLUSTER, json!({"metadata": {"labels": {"add-ons": null}}}));
    test.settle();
    assert_eq!(test.names("ClusterResourceSetBinding"), ["demo"]);
    test.get("ConfigMap/demo-lock");
    assert_repaired(&test, |metadata| with_owners_at("v1beta1", metadata));
    test.patch(CLUSTER, json!({"spec": {"paused": true}}));
    test.wait_condition(CLUSTER, "Paused", "True");
    test.remove_nodes();
    test.finish();
}

#[test]
fn a_reference_to_a_providers_version_that_is_gone_gets_the_present_one() {
    let test = Test::start("machine");
    test.running_cluster("demo");
    test.provide("HostedControlPlane/demo", json!({}));
    test.provide("InfraMachine/a", json!({}));
    let uid = test.get("HostedControlPlane/demo")["metadata"]["uid"].take();
    let owner = json!({"apiVersion": format!("{GROUP}/v0"), "kind": "HostedControlPlane", "name": "demo", "uid": uid, "controller": true});
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Machine",
        "metadata": {"name": "a", "ownerReferences": [owner]},
        "spec": {"clusterName": "demo", "bootstrap": {"dataSecretName": "a"}, "infrastructureRef": reference("InfraMachine/a")},
    }));
    test.wait_field("Machine/a", "/metadata/ownerReferences/0/apiVersion", format!("{GROUP}/v1"));
    test.finish();
}
