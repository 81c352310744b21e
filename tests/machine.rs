use serde_json::{Value, json};

use crate::support::fixtures::hosted_cluster;
use crate::support::provider::{reference, reported};
use crate::support::{Test, condition};

const HOOK: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/backup";

fn apply_machine(test: &Test, name: &str, bootstrap: Value, infrastructure: &str) {
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "Machine",
        "metadata": {"name": name, "labels": {"node-role.kubernetes.io/worker": ""}},
        "spec": {"clusterName": "demo", "bootstrap": bootstrap, "infrastructureRef": reference(infrastructure)},
    }));
}

/// Brings up a Machine of Cluster `demo`, and returns its Node.
pub fn running_machine(test: &Test, name: &str) -> String {
    let host = format!("InfraMachine/{name}");
    test.provide(&host, json!({"providerID": test.provider_id(name)}));
    test.provision(&host);
    let node = test.add_node(name);
    apply_machine(test, name, json!({"dataSecretName": "data"}), &host);
    test.wait_condition(&format!("Machine/{name}"), "Available", "True");
    node
}

#[test]
fn a_machine_lives_its_whole_life_under_either_contract() {
    let test = Test::start("cluster,machine");
    hosted_cluster(&test);
    for (name, contract) in [("new", ""), ("old", "Old")] {
        let [machine, config, host] =
            ["Machine".to_owned(), format!("{contract}BootstrapConfig"), format!("{contract}InfraMachine")]
                .map(|kind| format!("{kind}/{name}"));
        test.provide(&config, json!({}));
        test.provide(&host, json!({}));
        apply_machine(&test, name, json!({"configRef": reference(&config)}), &host);
        test.wait_field(&machine, "/status/phase", "Pending");
        test.wait_field(&host, "/metadata/ownerReferences/0/controller", true);
        test.wait_field(&config, "/metadata/labels/cluster.x-k8s.io~1cluster-name", "demo");

        test.provision(&config);
        assert_eq!(
            test.wait_field(&machine, "/status/phase", "Provisioning")["spec"]["bootstrap"]["dataSecretName"],
            name
        );
        let addresses = json!([{"type": "InternalIP", "address": "127.0.0.1"}]);
        test.patch(&host, json!({"spec": {"providerID": test.provider_id(name)}}));
        test.patch_status(&host, json!({"addresses": addresses}));
        test.provision(&host);
        assert_eq!(
            test.wait_field(&machine, "/status/phase", "Provisioned")["status"]["addresses"],
            addresses
        );

        let node = test.add_node(name);
        test.wait_field(&machine, "/status/phase", "Running");
        test.wait_condition(&machine, "Available", "True");
        let synced = test.wait_field(&node, "/spec/taints", Value::Null);
        assert_eq!(synced["metadata"]["labels"]["node-role.kubernetes.io/worker"], "");
        test.wait_field("Cluster/demo", "/status/workers/availableReplicas", 1);

        test.set_node_ready(&node, false);
        let ready = test.wait_condition(&machine, "Ready", "False");
        assert!(ready["message"].as_str().unwrap().contains("the runtime is down"));

        test.patch(&machine, json!({"metadata": {"annotations": {HOOK: ""}}}));
        test.delete(&machine);
        test.wait_condition(&machine, "Deleting", "WaitingForPreTerminateHook");
        assert!(test.try_get(&host).is_some());
        test.patch(&machine, json!({"metadata": {"annotations": {HOOK: null}}}));
        test.wait_gone(&machine);
        assert_eq!([&host, &config, &node].map(|part| test.try_get(part)), [None, None, None]);
    }
    let events = test.list("Event");
    assert_eq!(events.iter().filter(|event| event["reason"] == "SuccessfulSetNodeRef").count(), 2);
    test.finish();
}

#[test]
fn a_node_that_may_be_a_new_machines_stops_the_old_ones_deletion_and_survives_it() {
    let test = Test::start("machine");
    hosted_cluster(&test);
    let node = running_machine(&test, "a");
    test.delete(&node);
    test.provide("InfraMachine/b", json!({"providerID": test.provider_id("b")}));
    test.provision("InfraMachine/b");
    apply_machine(&test, "b", json!({"dataSecretName": "data"}), "InfraMachine/b");
    test.wait_field("Machine/b", "/status/phase", "Provisioned");
    test.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": test.node_name("a")}}));
    test.wait_condition("Machine/a", "NodeHealthy", "InspectionFailed");
    test.delete("Machine/a");
    let deleting = test.wait_condition("Machine/a", "Deleting", "DrainingNode");
    assert!(deleting["message"].as_str().unwrap().contains("may belong to Machine b"), "{deleting}");

    test.patch(&node, json!({"spec": {"providerID": test.provider_id("b")}}));
    test.wait_gone("Machine/a");
    assert_eq!(test.get(&node)["spec"]["unschedulable"], Value::Null);
    test.finish();
}

#[test]
fn another_controllers_condition_is_kept_and_heeded() {
    let test = Test::start("machine");
    hosted_cluster(&test);
    let node = running_machine(&test, "a");
    // Each round races a write of the test's against one that the Node's change sets off.
    for round in 0..6 {
        test.set_node_ready(&node, round % 2 == 1);
        let theirs = reported(&format!("Theirs{round}"), "True", "Fine", "");
        let path = format!("{}/status", test.path("Machine/a"));
        let append = json!([{"op": "add", "path": "/status/conditions/-", "value": theirs}]);
        crate::support::management().request("PATCH", &path, "application/json-patch+json", &append).unwrap();
    }
    let gate = json!({"conditionType": "Theirs5", "polarity": "Negative"});
    test.patch("Machine/a", json!({"spec": {"readinessGates": [gate]}}));
    test.wait_condition("Machine/a", "NodeHealthy", "True");
    test.wait_condition("Machine/a", "Ready", "False");
    let machine = test.get("Machine/a");
    assert!(
        (0..6).all(|round| condition(&machine, &format!("Theirs{round}"))["status"] == "True"),
        "{machine}"
    );
    test.finish();
}

#[test]
fn a_cluster_deleted_while_the_manager_is_down_leaves_nothing() {
    let mut test = Test::start("cluster,machine");
    hosted_cluster(&test);
    running_machine(&test, "a");
    test.wait_condition("Cluster/demo", "Available", "True");
    test.manager.kill();
    // The manager has never seen this Machine, and nothing owns its host yet.
    test.provide("InfraMachine/late", json!({}));
    apply_machine(&test, "late", json!({"dataSecretName": "data"}), "InfraMachine/late");
    test.delete("Cluster/demo");
    test.manager.start();
    test.wait_gone("Cluster/demo");
    for kind in ["Machine", "InfraMachine", "HostedControlPlane"] {
        assert_eq!(test.names(kind), [""; 0]);
    }
    test.finish();
}

#[test]
fn a_machine_deleted_before_it_knows_its_node_heeds_its_hook_and_removes_the_node() {
    const PRE_DRAIN: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/backup";
    let test = Test::start("machine");
    hosted_cluster(&test);
    test.provide("InfraMachine/a", json!({"providerID": test.provider_id("a")}));
    let node = test.add_node("a");
    apply_machine(&test, "a", json!({"dataSecretName": "data"}), "InfraMachine/a");
    test.wait_field("Machine/a", "/status/phase", "Provisioning");
    test.patch("Machine/a", json!({"metadata": {"annotations": {PRE_DRAIN: ""}}}));
    test.delete("Machine/a");
    test.wait_condition("Machine/a", "Deleting", "WaitingForPreDrainHook");
    assert!(test.try_get("InfraMachine/a").is_some());
    test.patch("Machine/a", json!({"metadata": {"annotations": null}}));
    test.wait_gone("Machine/a");
    assert_eq!(test.try_get(&node), None);
    test.finish();
}

#[test]
fn a_machine_that_names_a_pools_or_a_clusters_object_does_not_delete_it() {
    let test = Test::start("cluster,machine,machinepool");
    hosted_cluster(&test);
    test.provide("InfraMachinePool/pool", json!({}));
    let template = json!({
        "clusterName": "demo",
        "bootstrap": {"dataSecretName": "data"},
        "infrastructureRef": reference("InfraMachinePool/pool"),
    });
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachinePool", "metadata": {"name": "pool"},
        "spec": {"clusterName": "demo", "template": {"spec": template}},
    }));
    for theirs in ["InfraMachinePool/pool", "HostedControlPlane/demo"] {
        test.wait(theirs, |object| object["metadata"]["ownerReferences"].is_array());
        apply_machine(&test, "typo", json!({"dataSecretName": "data"}), theirs);
        test.wait_condition("Machine/typo", "InfrastructureReady", "OwnedByAnother");
        test.delete("Machine/typo");
        test.wait_gone("Machine/typo");
        assert!(test.try_get(theirs).is_some());
    }
    test.finish();
}
