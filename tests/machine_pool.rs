//! MachinePools, with the scripted provider.

use capstan::api::names::{annotation, label};
use serde_json::{Value, json};

use crate::support::Test;
use crate::support::provider::{GROUP, reference, reported};

pub fn apply_pool(test: &Test, name: &str, replicas: i32, config: Value, infrastructure: Value) {
    let template = json!({"spec": {
        "clusterName": "demo",
        "version": "v1.34.0",
        "bootstrap": {"configRef": config},
        "infrastructureRef": infrastructure,
        "deletion": {"nodeDeletionTimeoutSeconds": 1},
    }});
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "MachinePool",
        "metadata": {"name": name},
        "spec": {"clusterName": "demo", "replicas": replicas, "template": template},
    }));
}

fn ids(test: &Test, hosts: &[&str]) -> Vec<String> {
    hosts.iter().map(|host| test.provider_id(host)).collect()
}

/// Plays the provider. Readiness is withdrawn before the list changes, and granted after.
pub fn list(test: &Test, group: &str, is_ready: bool, hosts: &[&str]) {
    test.patch_status(group, json!({"ready": false}));
    test.patch(group, json!({"spec": {"providerIDList": ids(test, hosts)}}));
    test.patch_status(group, json!({"ready": is_ready, "replicas": hosts.len()}));
}

pub fn wait_for_size(test: &Test, pool: &str, size: i32) -> Value {
    test.wait(pool, |pool| {
        let status = &pool["status"];
        let counters = ["replicas", "readyReplicas", "availableReplicas", "upToDateReplicas"];
        counters.iter().all(|counter| status[counter] == size)
            && status["phase"] == "Running"
            && status["observedGeneration"] == pool["metadata"]["generation"]
    })
}

/// The name of each owner, with a star for the controller.
pub fn owners(object: &Value) -> Vec<String> {
    let owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
    let star = |owner: &Value| if owner["controller"] == true { "*" } else { "" };
    owners.map(|owner| format!("{}{}", owner["name"].as_str().unwrap(), star(owner))).collect()
}

#[test]
fn a_pool_follows_its_provider_up_and_down() {
    let mut test = Test::start("machinepool");
    let (pool, config, group) =
        ("MachinePool/pool", "OldBootstrapConfig/config", "OldInfraMachinePool/group");
    test.running_cluster("demo");
    test.provide(config, json!({}));
    test.provide(group, json!({}));
    apply_pool(&test, "pool", 2, reference(config), reference(group));
    test.wait_field(pool, "/status/phase", "Pending");
    assert_eq!(owners(&test.get(group)), ["pool*"]);
    assert_eq!(owners(&test.get(pool)), ["demo"]);

    test.provision(config);
    test.patch_status(group, json!({"conditions": [reported("Ready", "False", "Booting", "1 of 2 booted")]}));
    assert_eq!(test.wait_condition(pool, "InfrastructureReady", "Booting")["message"], "1 of 2 booted");
    test.wait_field(pool, "/spec/template/spec/bootstrap/dataSecretName", "config");

    // One slow host does not keep the other's Node closed.
    let (a, b) = (test.add_node("a"), test.add_node("b"));
    list(&test, group, false, &["a"]);
    let node = test.wait_field(&a, "/spec/taints", Value::Null);
    assert_eq!(node["metadata"]["annotations"][annotation::OWNER_NAME], "pool");
    assert_ne!(test.get(&b)["spec"]["taints"], Value::Null);

    test.patch_status(group, json!({"conditions": null}));
    list(&test, group, true, &["a", "b"]);
    let running = wait_for_size(&test, pool, 2);
    assert_eq!(running["status"]["versions"], json!([{"version": "v1.34.3", "replicas": 2}]));
    test.wait_condition(pool, "Available", "True");

    test.patch(&format!("{pool}/scale"), json!({"spec": {"replicas": 1}}));
    test.wait_condition(pool, "ScalingDown", "True");
    list(&test, group, false, &["a"]);
    test.wait_condition(pool, "InfrastructureReady", "False");
    test.settle();
    assert_eq!(test.get(pool)["spec"]["providerIDList"], json!(ids(&test, &["a", "b"])));
    test.get(&b);

    test.manager.kill();
    list(&test, group, true, &["a"]);
    test.manager.start();
    test.wait_gone(&b);
    wait_for_size(&test, pool, 1);
    assert_eq!(test.get(&format!("{pool}/scale"))["status"]["replicas"], 1);
    test.set_node_ready(&a, false);
    let unready = test.wait_condition(pool, "MachinesReady", "False");
    assert_eq!(unready["message"], format!("* Node {}: the runtime is down", test.node_name("a")));
    test.finish();
}

#[test]
fn a_pool_keeps_a_machine_for_each_host_and_takes_them_with_it() {
    let mut test = Test::start("machinepool,machine");
    let (pool, config, group) = ("MachinePool/pool", "BootstrapConfig/config", "InfraMachinePool/group");
    test.running_cluster("demo");
    test.provide(config, json!({}));
    test.provision(config);
    test.provide(group, json!({}));
    test.patch_status(group, json!({"infrastructureMachineKind": "InfraMachine"}));
    apply_pool(&test, "pool", 2, reference(config), reference(group));
    let [a, b] = ["a", "b"].map(|host| {
        test.apply(json!({
            "apiVersion": format!("{GROUP}/v1"),
            "kind": "InfraMachine",
            "metadata": {"name": host, "labels": {label::CLUSTER_NAME: "demo", label::POOL_NAME: "pool"}},
            "spec": {"providerID": test.provider_id(host)},
        }));
        test.provision(&format!("InfraMachine/{host}"));
        test.add_node(host)
    });
    list(&test, group, true, &["a", "b"]);
    wait_for_size(&test, pool, 2);
    assert_eq!(owners(&test.wait_field("Machine/a", "/spec/version", "v1.34.3")), ["pool*"]);

    let role = "node-role.kubernetes.io/worker";
    test.patch(pool, json!({"spec": {"replicas": 1, "template": {"metadata": {"labels": {role: ""}}}}}));
    test.wait(&a, |node| node["metadata"]["labels"][role] == "");
    list(&test, group, true, &["a"]);
    test.delete("InfraMachine/b");
    test.wait_gone("Machine/b");
    test.wait_gone(&b);
    wait_for_size(&test, pool, 1);
    test.assert_quiet();

    test.patch(group, json!({"metadata": {"finalizers": ["test.cluster.x-k8s.io/hosts"]}}));
    test.delete(pool);
    test.wait_condition(pool, "Deleting", "WaitingForInfrastructureDeletion");
    test.wait_gone("Machine/a");
    test.get(config);
    test.patch(group, json!({"metadata": {"finalizers": null}}));
    test.wait_gone(pool);
    for object in [config, group, "InfraMachine/a", &a] {
        assert_eq!(test.try_get(object), None);
    }
    test.finish();
}

#[test]
fn a_shared_bootstrap_object_lasts_until_the_last_pool_goes_with_or_without_the_cluster() {
    let test = Test::start("machinepool");
    let config = "BootstrapConfig/shared";
    test.running_cluster("demo");
    test.provide(config, json!({}));
    test.provision(config);
    let nodes = ["a", "b", "c"].map(|name| {
        let group = format!("InfraMachinePool/{name}");
        test.provide(&group, json!({}));
        list(&test, &group, true, &[name]);
        apply_pool(&test, name, 1, reference(config), reference(&group));
        let node = test.add_node(name);
        wait_for_size(&test, &format!("MachinePool/{name}"), 1);
        node
    });
    assert_eq!(owners(&test.get(config)), ["a*", "b", "c"]);

    // A pool that names another's infrastructure neither uses nor deletes it.
    apply_pool(&test, "copy", 1, reference(config), reference("InfraMachinePool/b"));
    test.wait_condition("MachinePool/copy", "InfrastructureReady", "OwnedByAnother");
    for pool in ["MachinePool/copy", "MachinePool/a"] {
        test.delete(pool);
        test.wait_gone(pool);
    }
    assert_eq!(owners(&test.get(config)), ["b*", "c"]);
    assert_eq!(test.names("InfraMachinePool"), ["b", "c"]);
    assert_eq!(nodes.each_ref().map(|node| test.try_get(node).is_some()), [false, true, true]);

    test.delete("Secret/demo-kubeconfig");
    test.delete("MachinePool/b");
    test.wait_gone("MachinePool/b");
    assert_eq!(owners(&test.get(config)), ["c*"]);

    // The garbage collector deletes the pool of a Cluster that has gone.
    test.delete("Cluster/demo");
    test.wait_gone("MachinePool/c");
    assert_eq!((test.try_get(config), test.try_get("InfraMachinePool/c")), (None, None));
    test.finish();
}
