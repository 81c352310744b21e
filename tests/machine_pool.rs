//! MachinePools, with the scripted provider.

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use crate::support::fixtures::hosted_cluster;
use crate::support::provider::{GROUP, reference, reported};
use crate::support::{Test, condition};
use crate::workload::edited_kubeconfig;

const POOL: &str = "MachinePool/pool";
const CONFIG: &str = "BootstrapConfig/config";
const HOSTS: &str = "InfraMachinePool/pool";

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

/// A pool whose bootstrap data is ready, and whose provider has listed nothing yet. Returns the provider's pool.
fn new_pool(test: &Test, name: &str, replicas: i32) -> String {
    let group = format!("InfraMachinePool/{name}");
    test.provide(CONFIG, json!({}));
    test.provision(CONFIG);
    test.provide(&group, json!({}));
    apply_pool(test, name, replicas, reference(CONFIG), reference(&group));
    group
}

/// A pool of one host, which has its name. Returns the Node.
fn running_pool(test: &Test, name: &str) -> String {
    list(test, &new_pool(test, name, 1), true, &[name]);
    let node = test.add_node(name);
    wait_for_size(test, &format!("MachinePool/{name}"), 1);
    node
}

/// [`POOL`], with Machines `a` and `b`. Returns their Nodes.
pub fn pool_with_machines(test: &Test) -> [String; 2] {
    new_pool(test, "pool", 2);
    test.patch_status(HOSTS, json!({"infrastructureMachineKind": "InfraMachine"}));
    let nodes = ["a", "b"].map(|host| add_host(test, host));
    list(test, HOSTS, true, &["a", "b"]);
    wait_for_size(test, POOL, 2);
    nodes
}

fn add_host(test: &Test, host: &str) -> String {
    test.apply(json!({
        "apiVersion": format!("{GROUP}/v1"),
        "kind": "InfraMachine",
        "metadata": {"name": host, "labels": {label::CLUSTER_NAME: "demo", label::POOL_NAME: "pool"}},
        "spec": {"providerID": test.provider_id(host)},
    }));
    test.provision(&format!("InfraMachine/{host}"));
    test.add_node(host)
}

pub fn cut_off(test: &Test) {
    let nobody_listens = json!("https://127.0.0.1:1");
    test.write_kubeconfig("demo", &edited_kubeconfig(test, "/clusters/0/cluster/server", nobody_listens));
}

fn hold_hosts(test: &Test, is_held: bool) {
    test.patch(
        HOSTS,
        json!({"metadata": {"finalizers": is_held.then_some(["test.cluster.x-k8s.io/hosts"])}}),
    );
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
    test.wait(group, |group| owners(group) == ["pool*"]);
    test.wait(pool, |pool| owners(pool) == ["demo"]);
    assert_eq!(test.get(pool)["status"]["phase"], "Pending");

    test.provision(config);
    test.patch_status(group, json!({"conditions": [reported("Ready", "False", "Booting", "1 of 2 booted")]}));
    assert_eq!(test.wait_condition(pool, "InfrastructureReady", "Booting")["message"], "1 of 2 booted");
    test.wait_field(pool, "/spec/template/spec/bootstrap/dataSecretName", "config");

    let (a, b) = (test.add_node("a"), test.add_node("b"));
    test.patch_status(group, json!({"conditions": null}));
    list(&test, group, true, &["a", "b"]);
    let running = wait_for_size(&test, pool, 2);
    assert_eq!(running["status"]["versions"], json!([{"version": "v1.34.3", "replicas": 2}]));
    test.wait_condition(pool, "Available", "True");

    test.patch(&format!("{pool}/scale"), json!({"spec": {"replicas": 1}}));
    test.wait_condition(pool, "ScalingDown", "True");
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
fn a_listed_node_is_untainted_while_its_pool_is_unready() {
    let test = Test::start("machinepool");
    test.running_cluster("demo");
    new_pool(&test, "pool", 2);
    let (listed, unlisted) = (test.add_node("a"), test.add_node("b"));
    list(&test, HOSTS, false, &["a"]);
    let node = test.wait_field(&listed, "/spec/taints", Value::Null);
    assert_eq!(node["metadata"]["annotations"][annotation::OWNER_NAME], "pool");
    test.wait_field(POOL, "/status/phase", "Provisioned");
    test.settle();
    assert_ne!(test.get(&unlisted)["spec"]["taints"], Value::Null);
    test.finish();
}

#[test]
fn an_unready_pools_list_adds_nodes_and_machines_but_retires_none() {
    let test = Test::start("cluster,machinepool,machine");
    hosted_cluster(&test);
    let [a, b] = pool_with_machines(&test);
    let c = add_host(&test, "c");
    list(&test, HOSTS, false, &["c"]);
    test.wait_field(POOL, "/spec/providerIDList", json!(ids(&test, &["a", "b", "c"])));
    test.delete("InfraMachine/b");
    test.wait_condition("Machine/c", "Ready", "True");
    test.settle();
    for object in ["Machine/a", "Machine/b", &a, &b, &c] {
        assert_eq!(test.get(object)["metadata"]["deletionTimestamp"], Value::Null, "{object}");
    }

    list(&test, HOSTS, true, &["a", "c"]);
    test.wait_gone("Machine/b");
    test.wait_gone(&b);
    assert_eq!(wait_for_size(&test, POOL, 2)["spec"]["providerIDList"], json!(ids(&test, &["a", "c"])));
    test.finish();
}

#[test]
fn a_pool_whose_replicas_are_managed_externally_is_measured_against_its_providers_count() {
    let test = Test::start("cluster,machinepool");
    hosted_cluster(&test);
    running_pool(&test, "pool");
    let manage = |manager: &str| {
        test.patch(POOL, json!({"metadata": {"annotations": {annotation::REPLICAS_MANAGED_BY: manager}}}));
    };
    manage("autoscaler");
    test.add_node("extra");
    list(&test, HOSTS, true, &["pool", "extra"]);
    let grown = test
        .wait(POOL, |pool| pool["status"]["phase"] == "Scaling" && pool["status"]["availableReplicas"] == 2);
    assert_eq!(grown["spec"]["replicas"], 1);
    assert_eq!(
        ["ScalingDown", "Available"].map(|name| &condition(&grown, name)["status"]),
        ["False", "True"]
    );
    test.wait_field("Cluster/demo", "/status/workers/availableReplicas", 2);
    test.wait_condition("Cluster/demo", "ScalingDown", "False");

    manage("false");
    test.wait_field(POOL, "/status/phase", "ScalingDown");
    test.wait_condition("Cluster/demo", "ScalingDown", "True");
    test.finish();
}

#[test]
fn a_restored_machines_reference_to_the_pools_old_uid_is_replaced() {
    let test = Test::start("machinepool,machine");
    test.running_cluster("demo");
    pool_with_machines(&test);
    let current = test.get("Machine/a")["metadata"]["ownerReferences"].take();
    let mut restored = current.clone();
    restored[0]["uid"] = "00000000-0000-0000-0000-000000000000".into();
    // The garbage collector leaves a reference alone if it cannot resolve its version.
    restored[0]["apiVersion"] = "cluster.x-k8s.io/v1alpha3".into();
    test.patch("Machine/a", json!({"metadata": {"ownerReferences": restored}}));
    test.wait_field("Machine/a", "/metadata/ownerReferences", current);
    test.finish();
}

#[test]
fn a_pool_keeps_a_machine_for_each_host_and_takes_them_with_it() {
    let mut test = Test::start("machinepool,machine");
    test.running_cluster("demo");
    let [a, b] = pool_with_machines(&test);
    assert_eq!(owners(&test.wait_field("Machine/a", "/spec/version", "v1.34.3")), ["pool*"]);

    let role = "node-role.kubernetes.io/worker";
    test.patch(POOL, json!({"spec": {"replicas": 1, "template": {"metadata": {"labels": {role: ""}}}}}));
    test.wait(&a, |node| node["metadata"]["labels"][role] == "");
    list(&test, HOSTS, true, &["a"]);
    test.delete("InfraMachine/b");
    test.wait_gone("Machine/b");
    test.wait_gone(&b);
    wait_for_size(&test, POOL, 1);
    test.assert_quiet();

    hold_hosts(&test, true);
    test.delete(POOL);
    test.wait_condition(POOL, "Deleting", "WaitingForInfrastructureDeletion");
    test.wait_gone("Machine/a");
    test.get(CONFIG);
    hold_hosts(&test, false);
    test.wait_gone(POOL);
    for object in [CONFIG, HOSTS, "InfraMachine/a", &a] {
        assert_eq!(test.try_get(object), None);
    }
    test.finish();
}

#[test]
fn pools_that_share_a_bootstrap_object_all_work_and_it_lasts_until_the_last_goes() {
    let test = Test::start("machinepool");
    test.running_cluster("demo");
    let nodes = ["a", "b", "c"].map(|name| running_pool(&test, name));
    test.wait(CONFIG, |config| owners(config) == ["a*", "b", "c"]);
    test.patch_status(CONFIG, json!({"dataSecretName": "renewed"}));
    for name in ["a", "b", "c"] {
        test.wait_field(
            &format!("MachinePool/{name}"),
            "/spec/template/spec/bootstrap/dataSecretName",
            "renewed",
        );
    }

    // A pool that names another's infrastructure neither uses nor deletes it.
    apply_pool(&test, "copy", 1, reference(CONFIG), reference("InfraMachinePool/b"));
    test.wait_condition("MachinePool/copy", "InfrastructureReady", "OwnedByAnother");
    for pool in ["MachinePool/copy", "MachinePool/a"] {
        test.delete(pool);
        test.wait_gone(pool);
    }
    assert_eq!(owners(&test.get(CONFIG)), ["b*", "c"]);
    assert_eq!(test.names("InfraMachinePool"), ["b", "c"]);
    assert_eq!(nodes.each_ref().map(|node| test.try_get(node).is_some()), [false, true, true]);

    test.delete("MachinePool/b");
    test.delete("MachinePool/c");
    test.wait_count("MachinePool", 0);
    assert_eq!(test.try_get(CONFIG), None);
    test.finish();
}

#[test]
fn deleting_a_pool_finishes_when_its_cluster_is_unreachable_or_gone() {
    let test = Test::start("machinepool");
    test.running_cluster("demo");
    for name in ["a", "b", "c"] {
        running_pool(&test, name);
    }
    cut_off(&test);
    test.delete("MachinePool/a");
    test.wait_gone("MachinePool/a");

    test.delete("Secret/demo-kubeconfig");
    test.delete("MachinePool/b");
    test.wait_gone("MachinePool/b");

    // The garbage collector deletes the pool of a Cluster that has gone.
    test.delete("Cluster/demo");
    test.wait_gone("MachinePool/c");
    assert_eq!((test.try_get(CONFIG), test.names("InfraMachinePool")), (None, Vec::new()));
    test.finish();
}

#[test]
fn a_deleted_pool_keeps_hosts_that_cannot_be_drained_until_its_user_sets_a_time_limit() {
    let flags = ["--remote-connection-grace-period=100ms", "--remote-conditions-grace-period=200ms"];
    let mut test = Test::start_with("cluster,machinepool,machine", &flags);
    hosted_cluster(&test);
    pool_with_machines(&test);
    cut_off(&test);
    test.wait_condition("Machine/a", "NodeHealthy", "ConnectionDown");
    // Some providers keep their pool until its Machines are gone.
    hold_hosts(&test, true);
    test.delete(POOL);
    test.wait_condition(POOL, "Deleting", "True");
    test.settle();
    for object in [HOSTS, "InfraMachine/a", "InfraMachine/b"] {
        assert_eq!(test.get(object)["metadata"]["deletionTimestamp"], Value::Null, "{object}");
    }

    let limits = json!({"nodeDrainTimeoutSeconds": 1, "nodeVolumeDetachTimeoutSeconds": 1});
    test.patch(POOL, json!({"spec": {"template": {"spec": {"deletion": limits}}}}));
    test.wait_count("Machine", 0);
    hold_hosts(&test, false);
    test.wait_gone(POOL);
    assert_eq!(test.names("InfraMachine"), [""; 0]);

    test.connect_workload("demo");
    test.wait_condition("Cluster/demo", "RemoteConnectionProbe", "True");
    // Reconnecting after the final restart may take longer than those periods.
    test.manager.flags.retain(|flag| !flags.contains(&flag.as_str()));
    test.finish();
}
