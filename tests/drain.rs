//! The test plays the kubelet and the disruption controller. The Eviction API and its use of budgets are real.

use serde_json::{Value, json};

use crate::machine::running_machine;
use crate::support::fixtures::hosted_cluster;
use crate::support::provider::reported;
use crate::support::{Test, condition, eventually, management};
use crate::workload::proxy::{Fault, Proxy};

const MACHINE: &str = "Machine/a";
const PRE_DRAIN: &str = "pre-drain.delete.hook.machine.cluster.x-k8s.io/test";
const PRE_TERMINATE: &str = "pre-terminate.delete.hook.machine.cluster.x-k8s.io/test";

/// Machine `a`, running, and its Node.
fn start(flags: &[&str]) -> (Test, String) {
    with_a_machine(Test::start_with("machine", flags))
}

fn with_a_machine(test: Test) -> (Test, String) {
    hosted_cluster(&test);
    let node = running_machine(&test, "a");
    test.wait("ServiceAccount/default", |_| true);
    (test, node)
}

/// A Pod of Node `a`, labelled with its own name, that goes the moment it is deleted.
fn pod(test: &Test, name: &str) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "nodeName": test.node_name("a"), "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "main", "image": "none"}],
        },
    })
}

pub fn run_pod(test: &Test, name: &str, edit: impl FnOnce(&mut Value)) {
    let mut pod = pod(test, name);
    edit(&mut pod);
    test.apply(pod);
    let status = json!({"phase": "Running", "conditions": [reported("Ready", "True", "", "")]});
    test.patch_status(&format!("Pod/{name}"), status);
}

fn slow_to_stop(pod: &mut Value) {
    pod["spec"]["terminationGracePeriodSeconds"] = 600.into();
}

fn mounting(claim: &str) -> Value {
    json!([{"name": "data", "persistentVolumeClaim": {"claimName": claim}}])
}

/// What a kubelet does once the containers have stopped.
fn finish_deleting(test: &Test, pod: &str) {
    let at_once = json!({"gracePeriodSeconds": 0});
    management().request("DELETE", &test.path(pod), "application/json", &at_once).unwrap();
}

pub fn budget(test: &Test, name: &str, app: &str, allowed: i32) {
    test.apply(json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name},
        "spec": {"minAvailable": 2, "selector": {"matchLabels": {"app": app}}},
    }));
    let status = json!({
        "observedGeneration": 1, "disruptionsAllowed": allowed,
        "desiredHealthy": 2, "currentHealthy": 2 + allowed, "expectedPods": 3,
    });
    test.patch_status(&format!("PodDisruptionBudget/{name}"), status);
}

fn rule(test: &Test, name: &str, drain: Value, pods: Value) {
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineDrainRule", "metadata": {"name": name},
        "spec": {"drain": drain, "pods": [pods]},
    }));
}

fn of_app(app: &str) -> Value {
    json!({"selector": {"matchLabels": {"app": app}}})
}

/// Returns the owner references for a Pod of it.
fn daemon_set(test: &Test, name: &str) -> Value {
    let labels = json!({"app": name});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": pod(test, name)["spec"]["containers"]}});
    test.apply(json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": labels}, "template": template},
    }));
    let uid = &test.get(&format!("DaemonSet/{name}"))["metadata"]["uid"];
    json!([{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid, "controller": true}])
}

/// A claim's volume with its VolumeAttachment. Returns its entry for the Node's `volumesAttached`.
fn attach(test: &Test, claim: &str) -> Value {
    let name = test.node_name(claim);
    test.apply(json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name},
        "spec": {
            "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"],
            "csi": {"driver": "disks.test", "volumeHandle": name},
            "claimRef": {"namespace": test.namespace, "name": claim},
        },
    }));
    test.apply(json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": name},
        "spec": {"attacher": "disks.test", "nodeName": test.node_name("a"), "source": {"persistentVolumeName": name}},
    }));
    test.patch_status(&format!("VolumeAttachment/{name}"), json!({"attached": true}));
    json!({"name": format!("kubernetes.io/csi/disks.test^{name}"), "devicePath": ""})
}

fn annotate(test: &Test, key: &str, value: Option<&str>) {
    test.patch(MACHINE, json!({"metadata": {"annotations": {key: value}}}));
}

fn cut_off(test: &Test) {
    let mut kubeconfig: Value = serde_json::from_str(&test.kubeconfig("workload")).unwrap();
    kubeconfig["clusters"][0]["cluster"]["server"] = "https://127.0.0.1:1".into();
    test.write_kubeconfig("demo", &kubeconfig.to_string());
}

/// Waits until the Deleting condition has `text` in it. `$` stands for the namespace.
#[track_caller]
fn wait_message(test: &Test, text: &str) -> Value {
    let text = text.replace('$', &test.namespace);
    test.wait(MACHINE, |machine| {
        condition(machine, "Deleting")["message"].as_str().is_some_and(|message| message.contains(&text))
    })
}

fn legacy(machine: &Value, r#type: &str) -> Value {
    condition(&json!({"status": machine["status"]["deprecated"]["v1beta1"]}), r#type).clone()
}

fn count_writes(test: &Test, prefix: &str) -> usize {
    test.writes().iter().filter(|write| write.starts_with(prefix)).count()
}

#[test]
fn a_budget_holds_its_own_pod_and_no_worker_until_it_gives_way() {
    let (mut test, node) = start(&["--machine-concurrency=1"]);
    run_pod(&test, "guarded", slow_to_stop);
    run_pod(&test, "plain", |_| {});
    budget(&test, "quorum", "guarded", 0);
    test.delete(MACHINE);
    test.wait_gone("Pod/plain");
    let machine = wait_message(
        &test,
        "Pod $/guarded: cannot evict pod as it would violate the pod's disruption budget. The disruption budget quorum needs",
    );
    assert_eq!(condition(&machine, "Deleting")["reason"], "DrainingNode");
    assert_eq!(legacy(&machine, "DrainingSucceeded")["reason"], "Draining");
    assert!(machine["status"]["deletion"]["nodeDrainStartTime"].is_string());
    assert_eq!(test.get(&node)["spec"]["unschedulable"], true);
    running_machine(&test, "b");

    // A restart tries again at once, and has nothing new to report.
    test.settle();
    let refusals = || count_writes(&test, "create pods/eviction guarded 429");
    let before = (refusals(), count_writes(&test, "patch machines/status a"));
    test.manager.restart();
    eventually(|| {
        let refusals = count_writes(&test, "create pods/eviction guarded 429");
        (refusals > before.0).then_some(()).ok_or("another eviction".to_owned())
    });
    test.settle();
    assert_eq!(count_writes(&test, "patch machines/status a"), before.1);

    budget(&test, "quorum", "guarded", 1);
    wait_message(&test, "Pod $/guarded: deletionTimestamp set, but still not removed from the Node");
    assert_eq!(test.get("PodDisruptionBudget/quorum")["status"]["disruptionsAllowed"], 0);
    assert_eq!(test.get("InfraMachine/a")["metadata"]["deletionTimestamp"], Value::Null);
    finish_deleting(&test, "Pod/guarded");
    test.wait_gone(MACHINE);
    assert_eq!(test.try_get(&node), None);
    test.finish();
}

#[test]
fn overlapping_budgets_are_named_and_the_timeouts_end_each_wait() {
    let (test, node) = start(&[]);
    run_pod(&test, "torn", |pod| pod["spec"]["volumes"] = mounting("data"));
    test.patch_status(&node, json!({"volumesAttached": [attach(&test, "data")]}));
    budget(&test, "first", "torn", 1);
    budget(&test, "second", "torn", 1);
    annotate(&test, PRE_TERMINATE, Some(""));
    test.delete(MACHINE);
    wait_message(&test, "Pod $/torn: PodDisruptionBudgets first, second overlap");
    eventually(|| {
        (count_writes(&test, "create pods/eviction torn 500") > 0).then_some(()).ok_or("a 500".into())
    });

    let limits = json!({"nodeDrainTimeoutSeconds": 2, "nodeVolumeDetachTimeoutSeconds": 2});
    test.patch(MACHINE, json!({"spec": {"deletion": limits}}));
    let machine = wait_message(&test, PRE_TERMINATE);
    for r#type in ["DrainingSucceeded", "VolumeDetachSucceeded"] {
        assert_eq!(legacy(&machine, r#type)["reason"], "TimedOut");
    }
    assert_eq!(test.names("Pod"), ["torn"]);
    test.finish();
}

#[test]
fn rules_order_skip_and_await_pods_and_daemons_and_mirrors_stay() {
    let (test, _) = start(&[]);
    let owners = daemon_set(&test, "daemon");
    run_pod(&test, "daemon", |pod| pod["metadata"]["ownerReferences"] = owners);
    run_pod(&test, "mirror", |pod| {
        pod["metadata"]["annotations"] = json!({"kubernetes.io/config.mirror": "x"})
    });
    run_pod(&test, "labelled", |pod| pod["metadata"]["labels"]["cluster.x-k8s.io/drain"] = "skip".into());
    run_pod(&test, "early", slow_to_stop);
    for name in ["job", "late", "plain", "skipped"] {
        run_pod(&test, name, |_| {});
    }
    let mut here = of_app("skipped");
    here["namespaceSelector"] = json!({"matchLabels": {"kubernetes.io/metadata.name": test.namespace}});
    rule(&test, "a", json!({"behavior": "Skip"}), here);
    rule(&test, "b", json!({"behavior": "Drain"}), of_app("skipped"));
    rule(&test, "c", json!({"behavior": "Drain", "order": -1}), of_app("early"));
    rule(&test, "d", json!({"behavior": "Drain", "order": 1}), of_app("late"));
    rule(&test, "e", json!({"behavior": "WaitCompleted"}), of_app("job"));
    test.delete(MACHINE);
    wait_message(&test, "Pod $/early: deletionTimestamp set, but still not removed from the Node");
    test.settle();
    assert_eq!(count_writes(&test, "create pods/eviction"), 1);

    finish_deleting(&test, "Pod/early");
    test.wait_gone("Pod/plain");
    wait_message(
        &test,
        "Pod $/job: waiting for completion\nAfter above Pods have been removed from the Node, the following Pods will be evicted: $/late",
    );
    test.patch_status("Pod/job", json!({"phase": "Succeeded"}));
    test.wait_gone(MACHINE);
    assert_eq!(test.names("Pod"), ["daemon", "job", "labelled", "mirror", "skipped"]);
    test.finish();
}

#[test]
fn a_rule_with_an_invalid_selector_stops_evictions_until_it_is_corrected() {
    let (test, _) = with_a_machine(Test::start_without_webhooks("machine", &[]));
    run_pod(&test, "precious", |_| {});
    let typo = json!({"matchExpressions": [{"key": "app", "operator": "Equals", "values": ["precious"]}]});
    rule(&test, "keep", json!({"behavior": "Skip"}), json!({"selector": typo}));
    test.delete(MACHINE);
    wait_message(&test, "MachineDrainRule keep has an invalid selector");
    rule(&test, "keep", json!({"behavior": "Skip"}), of_app("precious"));
    test.wait_gone(MACHINE);
    assert_eq!(test.names("Pod"), ["precious"]);
    test.finish();
}

#[test]
fn a_drain_that_outlasts_the_time_limit_of_a_reconcile_evicts_each_pod_once() {
    let (test, _) =
        start(&["--reconcile-timeout=3s", "--clustercache-client-qps=10", "--clustercache-client-burst=1"]);
    for index in 0..35 {
        test.apply(pod(&test, &format!("pod-{index}")));
    }
    test.delete(MACHINE);
    test.wait_gone(MACHINE);
    assert_eq!((test.names("Pod").len(), count_writes(&test, "create pods/eviction")), (0, 35));
    test.finish();
}

#[test]
fn a_pod_of_a_terminating_namespace_is_waited_for() {
    let (test, _) = start(&[]);
    let doomed = test.node_name("doomed");
    test.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": doomed}}));
    let pods = format!("/api/v1/namespaces/{doomed}/pods");
    let mut pod = pod(&test, "last");
    slow_to_stop(&mut pod);
    eventually(|| management().request("POST", &pods, "application/json", &pod).map_err(|(_, why)| why));
    test.delete(&format!("Namespace/{doomed}"));
    test.delete(MACHINE);
    // The eviction is forbidden until the namespace controller gets to the Pod.
    wait_message(&test, "$-doomed/last: deletionTimestamp set, but still not removed from the Node");
    let at_once = json!({"gracePeriodSeconds": 0});
    management().request("DELETE", &format!("{pods}/last"), "application/json", &at_once).unwrap();
    test.wait_gone(MACHINE);
    test.finish();
}

#[test]
fn a_dead_node_with_a_volume_and_a_pod_that_never_stops_is_removed() {
    let (test, node) = start(&[]);
    run_pod(&test, "database", |pod| {
        slow_to_stop(pod);
        pod["spec"]["volumes"] = mounting("data");
    });
    let silent = [reported("Ready", "Unknown", "NodeStatusUnknown", "")];
    test.patch_status(&node, json!({"volumesAttached": [attach(&test, "data")], "conditions": silent}));
    test.delete(MACHINE);
    test.wait_gone(MACHINE);
    assert_eq!(test.get("Pod/database")["metadata"]["deletionGracePeriodSeconds"], 1);
    test.finish();
}

#[test]
fn an_evicted_pods_volume_holds_deletion_and_a_daemons_does_not() {
    let (test, node) = start(&[]);
    let owners = daemon_set(&test, "daemon");
    run_pod(&test, "daemon", |pod| {
        pod["metadata"]["ownerReferences"] = owners;
        pod["spec"]["volumes"] = mounting("logs");
    });
    run_pod(&test, "database", |pod| pod["spec"]["volumes"] = mounting("data"));
    let (logs, data) = (attach(&test, "logs"), attach(&test, "data"));
    test.patch_status(&node, json!({"volumesAttached": [logs, data]}));
    test.delete(MACHINE);
    let expected = format!(
        "Waiting for Node volumes to be detached from {0}-a:\n* PersistentVolumeClaim {0}/data",
        test.namespace
    );
    assert_eq!(test.wait_condition(MACHINE, "Deleting", "WaitingForVolumeDetach")["message"], expected);

    test.patch_status(&node, json!({"volumesAttached": [logs]}));
    test.settle();
    assert_eq!(condition(&test.get(MACHINE), "Deleting")["message"], expected);
    test.delete(&format!("VolumeAttachment/{}", test.node_name("data")));
    test.wait_gone(MACHINE);
    test.finish();
}

#[test]
fn a_finished_drain_does_not_start_again_when_the_cluster_stops_answering() {
    let (mut test, _) = start(&[]);
    run_pod(&test, "plain", |_| {});
    annotate(&test, PRE_TERMINATE, Some(""));
    test.patch(MACHINE, json!({"spec": {"deletion": {"nodeDeletionTimeoutSeconds": 1}}}));
    test.delete(MACHINE);
    let machine = wait_message(&test, PRE_TERMINATE);
    for r#type in ["DrainingSucceeded", "VolumeDetachSucceeded"] {
        assert_eq!(legacy(&machine, r#type)["status"], "True");
    }
    test.manager.kill();
    cut_off(&test);
    annotate(&test, PRE_TERMINATE, None);
    test.manager.start();
    test.wait_gone(MACHINE);
    assert_eq!(test.try_get("InfraMachine/a"), None);
    test.finish();
}

#[test]
fn a_404_from_a_proxy_is_not_taken_for_an_eviction() {
    let (test, _) = start(&["--remote-probe-interval=200ms"]);
    let proxy = Proxy::start(&test);
    test.write_kubeconfig("demo", &proxy.route(&test.kubeconfig("workload")));
    proxy.await_requests(1, &["/nodes?watch=true"]);
    proxy.fail_requests(Fault::Answer(404), &["/eviction"]);
    run_pod(&test, "web", |_| {});
    test.delete(MACHINE);
    wait_message(&test, "Pod $/web: eviction refused");
    proxy.await_requests(2, &["/eviction"]);
    assert!(test.get("InfraMachine/a")["metadata"]["deletionTimestamp"].is_null());
    proxy.heal();
    test.wait_gone(MACHINE);
    test.finish();
}

#[test]
fn an_unreachable_cluster_holds_the_drain_until_it_answers() {
    let (mut test, _) = start(&[]);
    run_pod(&test, "plain", |_| {});
    test.manager.kill();
    cut_off(&test);
    test.delete(MACHINE);
    test.manager.start();
    wait_message(&test, "Waiting for a connection to the cluster");
    test.assert_quiet();
    assert!(test.try_get("InfraMachine/a").is_some());
    test.connect_workload("demo");
    test.wait_gone(MACHINE);
    assert_eq!(test.try_get("Pod/plain"), None);
    test.finish();
}

#[test]
fn a_node_that_takes_over_the_name_is_not_cordoned_drained_or_deleted() {
    let (test, node) = start(&[]);
    annotate(&test, PRE_DRAIN, Some(""));
    test.delete(MACHINE);
    wait_message(&test, PRE_DRAIN);
    test.delete(&node);
    running_machine(&test, "successor");
    test.delete(&format!("Node/{}", test.node_name("successor")));
    let spec = json!({"providerID": test.provider_id("successor")});
    test.apply(
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": test.node_name("a")}, "spec": spec}),
    );
    run_pod(&test, "theirs", |_| {});
    annotate(&test, PRE_DRAIN, None);
    test.wait_gone(MACHINE);
    assert_eq!(test.get(&node)["spec"]["unschedulable"], Value::Null);
    assert_eq!(test.names("Pod"), ["theirs"]);
    test.finish();
}

#[test]
fn a_node_that_registers_again_without_its_provider_id_is_drained() {
    let (test, node) = start(&[]);
    test.delete(&node);
    test.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": test.node_name("a")}}));
    run_pod(&test, "guarded", |_| {});
    budget(&test, "quorum", "guarded", 0);
    test.delete(MACHINE);
    wait_message(&test, "The disruption budget quorum needs");
    assert_eq!(test.get(&node)["spec"]["unschedulable"], true);
    budget(&test, "quorum", "guarded", 1);
    test.wait_gone(MACHINE);
    assert_eq!((test.try_get("Pod/guarded"), test.try_get(&node)), (None, None));
    test.finish();
}

#[test]
fn the_first_status_of_a_deleting_machine_is_not_ready_in_either_list() {
    let (test, _) = start(&[]);
    run_pod(&test, "slow", slow_to_stop);
    test.delete(MACHINE);
    // Deletion raises the generation.
    let machine = test.wait(MACHINE, |machine| {
        machine["status"]["observedGeneration"] == machine["metadata"]["generation"]
    });
    assert_eq!(condition(&machine, "NodeHealthy")["status"], "True");
    for r#type in ["Ready", "Available"] {
        assert_eq!(condition(&machine, r#type)["status"], "False");
    }
    assert_eq!(legacy(&machine, "Ready")["status"], "False");
    test.finish();
}
