//! MachineDeployments, with the scripted provider.

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use crate::support::fixtures::{hosted_cluster, workers};
use crate::support::{Test, condition, eventually, management};

const DEPLOYMENT: &str = "MachineDeployment/workers";

/// Templates `small` and `large`, and a deployment of the first whose Machines are all available.
const CONTROLLERS: &str = "cluster,machine,machineset,machinedeployment";

fn start(replicas: usize, pace: Value) -> Test {
    with_a_deployment(Test::start(CONTROLLERS), replicas, pace)
}

fn with_a_deployment(test: Test, replicas: usize, pace: Value) -> Test {
    hosted_cluster(&test);
    test.worker_template("demo", "large");
    let mut deployment = workers("MachineDeployment", replicas, &test.worker_template("demo", "small"));
    deployment["spec"]["rollout"] = json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": pace}});
    test.apply(deployment);
    wait_until_done(&test, replicas);
    test
}

fn edit(test: &Test, spec: Value) {
    test.patch(DEPLOYMENT, json!({"spec": spec}));
}

fn use_template(test: &Test, name: &str) {
    edit(test, json!({"template": {"spec": {"infrastructureRef": {"name": name}}}}));
}

fn wait_until_done(test: &Test, replicas: usize) {
    test.provision_until(DEPLOYMENT, |found| {
        let status = &found["status"];
        ["replicas", "availableReplicas", "upToDateReplicas"]
            .iter()
            .all(|counter| status[counter] == replicas)
            && status["observedGeneration"] == found["metadata"]["generation"]
    });
    test.wait_count("MachineSet", 1);
}

/// The names of the Machines whose hosts were made from the template.
fn made_from(test: &Test, template: &str) -> Vec<String> {
    let hosts = test.list("InfraMachine").into_iter().filter(|host| host["spec"]["size"] == template);
    hosts.map(|host| host["metadata"]["name"].as_str().unwrap().to_owned()).collect()
}

fn wait_made_from(test: &Test, template: &str, count: usize) -> Vec<String> {
    eventually(|| match made_from(test, template) {
        names if names.len() == count => Ok(names),
        names => Err(format!("{count} of {template}, not {names:?}")),
    })
}

fn bring_up(test: &Test, name: &str) {
    let is_chosen = |machine: &Value| machine["metadata"]["name"] == name;
    let is_available = |machine: &Value| condition(machine, "Available")["status"] == "True";
    test.provision_chosen_until(is_chosen, &format!("Machine/{name}"), is_available);
}

fn assert_deletions(test: &Test, reason: &str, count: usize) {
    test.settle();
    let series =
        format!(r#"capstan_machine_deletions_total{{controller="machineset",reason="{reason}"}} {count}"#);
    let metrics = test.manager.get("/metrics").unwrap();
    assert!(metrics.lines().any(|line| line == series), "no {series}");
    assert_eq!(test.list("Event").iter().any(|event| event["reason"] == reason), count > 0, "{reason}");
}

#[test]
fn a_percentage_surge_rolls_within_its_bounds_and_the_cluster_reports_it() {
    let test = start(3, json!({"maxSurge": "35%", "maxUnavailable": 0}));
    test.wait_field("Cluster/demo", "/status/workers/availableReplicas", 3);
    let scale = test.get(&format!("{DEPLOYMENT}/scale"))["status"].take();
    assert_eq!(
        scale,
        json!({"replicas": 3, "selector": format!("{}=demo,role=worker", label::CLUSTER_NAME)})
    );

    use_template(&test, "large");
    let new = wait_made_from(&test, "large", 2);
    test.wait_condition("Cluster/demo", "RollingOut", "True");
    test.wait_condition("Cluster/demo", "WorkerMachinesUpToDate", "False");
    test.wait_condition("Cluster/demo", "WorkersAvailable", "True");
    assert_deletions(&test, "Rollout", 0);

    new.iter().for_each(|name| bring_up(&test, name));
    wait_made_from(&test, "large", 3);
    assert_deletions(&test, "Rollout", 2);
    assert_eq!(made_from(&test, "small").len(), 1);

    wait_until_done(&test, 3);
    assert_deletions(&test, "Rollout", 3);
    test.wait_condition("Cluster/demo", "RollingOut", "False");
    let workers =
        test.wait_field("Cluster/demo", "/status/workers/upToDateReplicas", 3)["status"]["workers"].take();
    assert_eq!([&workers["replicas"], &workers["desiredReplicas"]], [3, 3]);

    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    for kind in ["MachineDeployment", "MachineSet", "Machine", "InfraMachine", "BootstrapConfig"] {
        assert_eq!(test.names(kind), [""; 0]);
    }
    test.finish();
}

#[test]
fn the_autoscaler_removes_the_machine_that_it_marked_in_the_new_set_and_no_other() {
    let test = start(3, json!({"maxSurge": 1, "maxUnavailable": 0}));
    use_template(&test, "large");
    let marked = wait_made_from(&test, "large", 1).remove(0);
    bring_up(&test, &marked);
    wait_made_from(&test, "large", 2);
    let mut staying = test.names("Machine");
    staying.retain(|name| *name != marked);

    let marked = format!("Machine/{marked}");
    test.patch(&marked, json!({"metadata": {"annotations": {annotation::DELETE_MACHINE: "now"}}}));
    test.patch(&format!("{DEPLOYMENT}/scale"), json!({"spec": {"replicas": 2}}));
    test.wait_gone(&marked);
    assert_deletions(&test, "ScaleDown", 1);
    assert_eq!(test.names("Machine"), staying);
    test.finish();
}

#[test]
fn a_spec_that_cannot_be_carried_out_is_named_in_a_condition_and_touches_no_machine() {
    let pace = |unavailable: i32| json!({"maxSurge": 0, "maxUnavailable": unavailable});
    let strategy = |unavailable: i32| json!({"rollout": {"strategy": {"rollingUpdate": pace(unavailable)}}});
    let selector = |role: &str| json!({"selector": {"matchLabels": {"role": role}}});
    let test = with_a_deployment(Test::start_without_webhooks(CONTROLLERS, &[]), 2, pace(2));
    test.settle();
    let (machines, before) = (test.names("Machine"), test.writes().len());
    let assert_blocked = |reason: &str, text: &str| {
        let blocked = test.wait_condition(DEPLOYMENT, "ReconcileBlocked", reason);
        assert!(blocked["message"].as_str().unwrap().contains(text), "{blocked}");
    };

    use_template(&test, "missing");
    assert_blocked("TemplateUnusable", "InfraMachineTemplate missing does not exist");
    edit(&test, strategy(0));
    use_template(&test, "large");
    assert_blocked("InvalidSpec", "maxUnavailable must not be 0 while maxSurge is 0");
    edit(&test, selector("other"));
    edit(&test, strategy(2));
    assert_blocked("InvalidSpec", "must match spec.selector (role=other)");

    use_template(&test, "small");
    edit(&test, selector("worker"));
    test.wait(DEPLOYMENT, |found| condition(found, "ReconcileBlocked").is_null());
    test.settle();
    assert_eq!(test.names("Machine"), machines);
    let mut writes = test.writes().split_off(before);
    writes.retain(|write| !write.contains("/status "));
    // No set was made from it, and it must still move with the Cluster.
    assert_eq!(writes, ["patch inframachinetemplates large 200"]);
    let owner = &test.get("InfraMachineTemplate/large")["metadata"]["ownerReferences"][0];
    assert_eq!(owner["uid"], test.get("Cluster/demo")["metadata"]["uid"]);
    test.finish();
}

#[test]
fn settings_reach_the_nodes_with_no_rollout_and_deleting_the_deployment_removes_them() {
    let mut test = start(1, json!({"maxSurge": 1}));
    let (name, role) = (test.names("Machine").remove(0), "node-role.kubernetes.io/web");
    let node = format!("Node/{}", test.node_name(&name));
    let taints = json!([{"key": "a", "effect": "NoSchedule", "propagation": "Always"}]);
    let spec = json!({"version": "1.34.3", "taints": taints, "deletion": {"nodeDrainTimeoutSeconds": 7}});
    edit(&test, json!({"template": {"metadata": {"labels": {role: ""}}, "spec": spec}}));
    test.wait(&node, |node| {
        node["metadata"]["labels"][role] == "" && node["spec"]["taints"][0]["key"] == "a"
    });
    test.wait_field(&format!("Machine/{name}"), "/spec/deletion/nodeDrainTimeoutSeconds", 7);

    edit(&test, json!({"template": {"metadata": {"labels": {role: null}}, "spec": {"taints": null}}}));
    test.wait(&node, |node| node["metadata"]["labels"][role].is_null() && node["spec"]["taints"].is_null());
    test.assert_quiet();
    assert_eq!((test.names("Machine"), test.names("MachineSet").len()), (vec![name], 1));

    test.delete(DEPLOYMENT);
    test.wait_gone(DEPLOYMENT);
    assert_eq!(
        (test.names("MachineSet"), test.names("Machine"), test.try_get(&node)),
        (vec![], vec![], None)
    );
    test.finish();
}

fn delete_with(test: &Test, object: &str, policy: &str) {
    let options = json!({"propagationPolicy": policy});
    management().request("DELETE", &test.path(object), "application/json", &options).unwrap();
}

#[test]
fn an_orphaning_deletion_keeps_the_machines_and_a_whole_manifest_waits_for_their_hooks() {
    let test = start(2, json!({"maxSurge": 1}));
    let (machines, set) = (test.names("Machine"), format!("MachineSet/{}", test.names("MachineSet")[0]));
    let hook = format!("{}/test", annotation::PRE_DRAIN_HOOK_PREFIX);
    let mut deployment = workers("MachineDeployment", 2, &test.get(DEPLOYMENT)["spec"]["template"]);
    deployment["spec"]["template"]["metadata"]["annotations"] = json!({&hook: ""});
    delete_with(&test, DEPLOYMENT, "Orphan");
    test.wait_gone(DEPLOYMENT);
    assert_eq!(test.get(&set)["metadata"]["deletionTimestamp"], Value::Null);

    test.apply(deployment);
    wait_until_done(&test, 2);
    let machines: Vec<String> = machines.iter().map(|name| format!("Machine/{name}")).collect();
    for machine in &machines {
        test.wait(machine, |found| found["metadata"]["annotations"][&hook].is_string());
    }

    for object in ["InfraMachineTemplate/small", "BootstrapConfigTemplate/small", DEPLOYMENT] {
        test.delete(object);
    }
    for machine in &machines {
        test.wait_condition(machine, "Deleting", "WaitingForPreDrainHook");
    }
    assert_eq!(test.names("InfraMachine").len(), 2);
    for machine in &machines {
        test.patch(machine, json!({"metadata": {"annotations": {&hook: null}}}));
    }
    test.wait_gone(DEPLOYMENT);
    for kind in ["MachineSet", "Machine", "InfraMachine", "BootstrapConfig"] {
        assert_eq!(test.names(kind), [""; 0]);
    }
    test.finish();
}

#[test]
fn a_new_set_gets_another_name_if_an_unrelated_set_has_its_first() {
    let mut test = start(0, json!({}));
    test.settle();
    test.manager.kill();
    // The next set has the same revision as this one, so it asks for the same name.
    let mut unrelated = test.list("MachineSet").remove(0);
    let taken = format!("MachineSet/{}", unrelated["metadata"]["name"].as_str().unwrap());
    let revision = unrelated["metadata"]["annotations"][annotation::REVISION].take();
    let owner = json!({"apiVersion": "example.com/v1", "kind": "Other", "name": "other", "uid": "other", "controller": true});
    let labels = json!({"role": "other", label::DEPLOYMENT_NAME: null});
    test.patch(&taken, json!({"metadata": {"ownerReferences": [owner], "labels": labels}}));
    test.patch(
        DEPLOYMENT,
        json!({"metadata": {"annotations": {annotation::REVISION: null}}, "spec": {"replicas": 1}}),
    );

    test.manager.start();
    test.provision_until(DEPLOYMENT, |found| found["status"]["availableReplicas"] == 1);
    let revisions = test
        .list("MachineSet")
        .into_iter()
        .map(|mut set| set["metadata"]["annotations"][annotation::REVISION].take());
    assert_eq!(Vec::from_iter(revisions), [revision.clone(), revision]);
    assert_eq!(test.get(&taken)["spec"]["replicas"], 0);
    test.finish();
}
