//! Capstan against other people's schemas. `make conformance` runs these, with `CORPUS` naming the corpus.

mod definitions;
mod provider;
mod templates;

use std::collections::BTreeSet;

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use crate::machine_pool::{apply_pool, list, owners, wait_for_size};
use crate::support::corpus::corpus;
use crate::support::provider::{reference, reported};
use crate::support::{Test, management};

/// Their paths within the corpus, in order.
fn files_below(path: &str) -> Vec<String> {
    let Ok(entries) = corpus(path).read_dir() else { return vec![path.to_owned()] };
    let names: BTreeSet<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
    names.iter().flat_map(|name| files_below(&format!("{path}/{}", name.display()))).collect()
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn corpus_crd(path: &str) -> Value {
    serde_json::from_slice(&std::fs::read(corpus(path)).unwrap()).unwrap()
}

/// The parts of a definition that clients can tell apart.
fn served(crd: &Value) -> Value {
    let spec = &crd["spec"];
    let versions = spec["versions"].as_array().unwrap().iter();
    let mut served: Value = versions.map(|it| (it["name"].as_str().unwrap(), it.clone())).collect();
    drop_descriptions(&mut served);
    let labels = &crd["metadata"]["labels"];
    json!({
        "provider": labels["cluster.x-k8s.io/provider"],
        "contracts": [labels["cluster.x-k8s.io/v1beta1"], labels["cluster.x-k8s.io/v1beta2"]],
        "group": spec["group"],
        "names": spec["names"],
        "scope": spec["scope"],
        "versions": served,
    })
}

fn drop_descriptions(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            // A field that is itself called `description` has a schema here, not a string.
            fields.retain(|key, value| !(key == "description" && value.is_string()));
            fields.values_mut().for_each(drop_descriptions);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_descriptions),
        _ => {}
    }
}

fn differences(path: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    match (ours.as_object(), theirs.as_object()) {
        (Some(our_fields), Some(their_fields)) => {
            let keys: BTreeSet<&String> = our_fields.keys().chain(their_fields.keys()).collect();
            keys.iter()
                .flat_map(|&key| differences(&format!("{path}.{key}"), &ours[key], &theirs[key]))
                .collect()
        }
        _ if ours == theirs => Vec::new(),
        _ => vec![format!("{path}\n  ours:     {ours}\n  upstream: {theirs}")],
    }
}

#[test]
#[ignore = "needs the corpus"]
fn upstream_kinds_have_upstream_schemas_in_every_version() {
    let (mut found, mut compared) = (Vec::new(), 0);
    for ours in capstan_api::crds() {
        // Capstan's own kinds.
        if ours["spec"]["versions"][0]["name"] == "v1alpha1" {
            continue;
        }
        let name = ours["metadata"]["name"].as_str().unwrap();
        let theirs = corpus_crd(&format!("upstream-crds/{name}.json"));
        found.extend(differences(name, &served(&ours), &served(&theirs)));
        compared += 1;
    }
    assert_eq!(compared, 17);
    assert!(found.is_empty(), "{} differences:\n{}", found.len(), found.join("\n"));
}

#[track_caller]
fn wait_for_workers(test: &Test, desired: i32, running: i32) {
    let workers = json!({
        "desiredReplicas": desired,
        "replicas": running,
        "readyReplicas": running,
        "availableReplicas": running,
        "upToDateReplicas": running,
        "versions": [{"version": "v1.34.3", "replicas": running}],
    });
    test.wait_field("Cluster/demo", "/status/workers", workers);
}

/// The test plays the AWS provider, whose API v1beta2 follows contract v1beta1.
#[test]
#[ignore = "needs the corpus"]
fn an_eks_cluster_runs_scales_and_deletes_pools_that_share_a_bootstrap_object() {
    let kinds = [
        ("AWSManagedCluster", "infrastructure"),
        ("AWSManagedControlPlane", "controlplane"),
        ("AWSManagedMachinePool", "infrastructure"),
        ("EKSConfig", "bootstrap"),
    ]
    .map(|(kind, group)| (kind, format!("{group}.cluster.x-k8s.io")));
    let crd = |(kind, group): &(&str, String)| {
        corpus_crd(&format!("provider-crds/aws/{}s.{group}.json", kind.to_lowercase()))
    };
    management().install(&kinds.each_ref().map(crd));
    let [infrastructure, control_plane, node_group, config] = &kinds;

    let mut test = Test::start("cluster,machinepool");
    let create = |(kind, group): &(&str, String), name: &str| {
        test.apply(json!({"apiVersion": format!("{group}/v1beta2"), "kind": kind, "metadata": {"name": name}, "spec": {}}));
        json!({"apiGroup": group, "kind": kind, "name": name})
    };
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Cluster",
        "metadata": {"name": "demo"},
        "spec": {"infrastructureRef": create(infrastructure, "demo"), "controlPlaneRef": create(control_plane, "demo")},
    }));
    let config = create(config, "demo");
    for name in ["a", "b"] {
        apply_pool(&test, name, 1, config.clone(), create(node_group, name));
    }

    let endpoint = json!({"spec": {"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 443}}});
    test.patch("AWSManagedControlPlane/demo", endpoint.clone());
    test.patch_status("AWSManagedControlPlane/demo", json!({"ready": true, "initialized": true}));
    test.patch("AWSManagedCluster/demo", endpoint);
    test.patch_status("AWSManagedCluster/demo", json!({"ready": true}));
    test.connect_workload("demo");
    test.patch_status("EKSConfig/demo", json!({"ready": true, "dataSecretName": "demo-data"}));
    test.wait_condition("Cluster/demo", "ControlPlaneInitialized", "True");
    test.wait_condition("Cluster/demo", "WorkersAvailable", "False");
    for name in ["a", "b"] {
        let group = format!("AWSManagedMachinePool/{name}");
        test.add_node(name);
        list(&test, &group, true, &[name]);
        let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"});
        test.patch_status(&group, json!({"conditions": [ready]}));
        let pool = wait_for_size(&test, &format!("MachinePool/{name}"), 1);
        assert_eq!(pool["spec"]["template"]["spec"]["bootstrap"]["dataSecretName"], "demo-data");
    }
    let mut sharers = owners(&test.get("EKSConfig/demo"));
    sharers.sort();
    assert!(sharers == ["a*", "b"] || sharers == ["a", "b*"], "{sharers:?}");
    test.wait_condition("Cluster/demo", "Available", "True");
    wait_for_workers(&test, 2, 2);
    test.assert_quiet();

    test.patch("MachinePool/b/scale", json!({"spec": {"replicas": 3}}));
    test.wait_condition("Cluster/demo", "ScalingUp", "True");
    wait_for_workers(&test, 4, 2);
    let [_, surplus] = ["b2", "b3"].map(|host| test.add_node(host));
    list(&test, "AWSManagedMachinePool/b", true, &["b", "b2", "b3"]);
    wait_for_workers(&test, 4, 4);
    test.wait_condition("Cluster/demo", "ScalingUp", "False");

    // The autoscaler shrinks the node group itself, and the provider then writes the count to the pool.
    test.patch(
        "MachinePool/b",
        json!({"metadata": {"annotations": {annotation::REPLICAS_MANAGED_BY: "external-autoscaler"}}}),
    );
    list(&test, "AWSManagedMachinePool/b", true, &["b", "b2"]);
    test.wait_gone(&surplus);
    test.wait_field("MachinePool/b", "/status/phase", "Scaling");
    test.patch("MachinePool/b", json!({"spec": {"replicas": 2}}));
    wait_for_workers(&test, 3, 3);

    test.delete("MachinePool/a");
    test.wait_gone("MachinePool/a");
    assert_eq!(test.names("AWSManagedMachinePool"), ["b"]);
    assert_eq!(owners(&test.get("EKSConfig/demo")), ["b*"]);
    wait_for_workers(&test, 2, 2);
    test.wait_condition("Cluster/demo", "Available", "True");

    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    for kind in kinds.iter().map(|(kind, _)| *kind).chain(["MachinePool"]) {
        assert_eq!(test.names(kind), [""; 0], "{kind}");
    }
    test.finish();
}

/// The test plays the RKE2 provider, which has been known to count a Machine that is being deleted as ready.
#[test]
#[ignore = "needs the corpus"]
fn another_providers_control_plane_is_judged_by_its_machines_whatever_it_claims() {
    const CLAIMANT: &str = "RKE2ControlPlane/demo";
    management()
        .install(&[corpus_crd("provider-crds/rke2/rke2controlplanes.controlplane.cluster.x-k8s.io.json")]);
    let test = Test::start("cluster,machine");
    let group = "controlplane.cluster.x-k8s.io";
    test.apply(json!({
        "apiVersion": format!("{group}/v1beta2"),
        "kind": "RKE2ControlPlane",
        "metadata": {"name": "demo"},
        "spec": {"replicas": 3, "version": "v1.34.3+rke2r1", "rolloutStrategy": {"type": "RollingUpdate"}},
    }));
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Cluster",
        "metadata": {"name": "demo"},
        "spec": {"controlPlaneRef": {"apiGroup": group, "kind": "RKE2ControlPlane", "name": "demo"}},
    }));
    test.connect_workload("demo");
    let claims =
        ["Available", "MachinesReady", "MachinesUpToDate"].map(|name| reported(name, "True", name, ""));
    test.patch_status(
        CLAIMANT,
        json!({
            "initialization": {"controlPlaneInitialized": true},
            "replicas": 3, "readyReplicas": 3, "availableReplicas": 3, "upToDateReplicas": 3,
            "conditions": claims,
        }),
    );
    let uid = test.get(CLAIMANT)["metadata"]["uid"].clone();
    let owner = json!({"apiVersion": format!("{group}/v1beta2"), "kind": "RKE2ControlPlane", "name": "demo", "uid": uid, "controller": true});
    let hook = format!("{}/rke2-cleanup", annotation::PRE_TERMINATE_HOOK_PREFIX);
    for name in ["a", "b", "old"] {
        let host = format!("InfraMachine/{name}");
        test.provide(&host, json!({"providerID": test.provider_id(name)}));
        test.provision(&host);
        test.add_node(name);
        test.apply(json!({
            "apiVersion": "cluster.x-k8s.io/v1beta2",
            "kind": "Machine",
            "metadata": {"name": name, "labels": {label::CONTROL_PLANE: ""}, "annotations": {&hook: ""}, "ownerReferences": [owner]},
            "spec": {"clusterName": "demo", "bootstrap": {"dataSecretName": "data"}, "infrastructureRef": reference(&host)},
        }));
    }
    let judge = |name: &str, status: &str| {
        let machine = format!("Machine/{name}");
        test.wait_condition(&machine, "Available", "True");
        let mut conditions = test.get(&machine)["status"]["conditions"].as_array().unwrap().clone();
        conditions.retain(|condition| condition["type"] != "UpToDate");
        conditions.push(reported("UpToDate", status, "Judged", ""));
        test.patch_status(&machine, json!({"conditions": conditions}));
    };
    [("a", "True"), ("b", "True"), ("old", "False")]
        .into_iter()
        .for_each(|(name, status)| judge(name, status));
    test.wait_condition("Cluster/demo", "ControlPlaneMachinesReady", "True");
    test.wait_condition("Cluster/demo", "ControlPlaneMachinesUpToDate", "False");
    judge("old", "True");
    test.wait_condition("Cluster/demo", "ControlPlaneMachinesUpToDate", "True");

    test.delete("Machine/old");
    test.wait_condition("Machine/old", "Deleting", "WaitingForPreTerminateHook");
    for r#type in ["ControlPlaneMachinesReady", "ControlPlaneMachinesUpToDate"] {
        let verdict = test.wait_condition("Cluster/demo", r#type, "False");
        assert!(verdict["message"].as_str().unwrap().contains("Machine old"), "{verdict}");
    }
    test.wait_condition("Cluster/demo", "ControlPlaneAvailable", "True");
    assert_eq!(test.get(CLAIMANT)["status"]["readyReplicas"], 3);
    test.finish();
}
