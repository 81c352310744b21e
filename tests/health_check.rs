//! MachineHealthChecks, with the owners that act on their marks. Outages need a cluster of their own: see `sandbox`.

mod groups;

use capstan_api::names::{annotation, label};
use capstan_api::{SignedDuration, Time, Timestamp};
use serde_json::{Value, json};

use crate::control_plane::{declare, next_machine, provide_template};
use crate::machine_pool::{cut_off, pool_with_machines};
use crate::support::fixtures::{hosted_cluster, workers};
use crate::support::provider::{GROUP, crd, reported};
use crate::support::{Test, condition, eventually, management};
use crate::workload::proxy::{Fault, Proxy};

const CHECK: &str = "MachineHealthCheck/check";
const DEPLOYMENT: &str = "MachineDeployment/workers";
const CONTROLLERS: &str = "machine,machineset,machinedeployment,machinehealthcheck";

/// Fails a Machine of Cluster `demo` as soon as its Node is not Ready. `spec` has the fields that differ.
pub fn health_check(spec: Value) -> Value {
    let mut whole = json!({
        "clusterName": "demo",
        "selector": {"matchLabels": {label::CLUSTER_NAME: "demo"}},
        "checks": {"unhealthyNodeConditions": [{"type": "Ready", "status": "False", "timeoutSeconds": 0}]},
    });
    whole.as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck", "metadata": {"name": "check"}, "spec": whole})
}

/// A deployment whose Machines pass the check. Returns their names.
fn running(test: &Test, replicas: usize, check: Value) -> Vec<String> {
    test.running_cluster("demo");
    test.apply(workers("MachineDeployment", replicas, &test.worker_template("demo", "small")));
    test.apply(health_check(check));
    heal(test, replicas);
    test.names("Machine")
}

fn heal(test: &Test, replicas: usize) {
    test.provision_until(CHECK, |check| {
        let (status, machines) = (&check["status"], test.names("Machine"));
        // A Machine can be gone before the status that reports it as unhealthy is written.
        let mut targets = status["targets"].as_array().into_iter().flatten();
        status["currentHealthy"] == replicas
            && status["expectedMachines"] == replicas
            && targets.all(|target| machines.iter().any(|name| target == name))
    });
}

fn node(test: &Test, machine: &str) -> String {
    format!("Node/{}", test.node_name(machine))
}

fn events(test: &Test, reason: &str) -> usize {
    test.list("Event").iter().filter(|event| event["reason"] == reason).count()
}

fn deletions(test: &Test) -> usize {
    test.writes()
        .iter()
        .filter(|write| write.starts_with("delete machines ") && write.ends_with("200"))
        .count()
}

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

#[test]
fn a_machine_is_replaced_when_its_node_has_ailed_for_the_timeout_or_has_vanished() {
    let test = Test::start(CONTROLLERS);
    let rule = json!({"type": "Ready", "status": "False", "timeoutSeconds": 3});
    let names = running(&test, 3, json!({"checks": {"unhealthyNodeConditions": [rule]}}));
    let (ailing, skipped) = (format!("Machine/{}", names[0]), format!("Machine/{}", names[2]));
    // A pre-drain hook would not keep the Machine, because this Cluster has no control plane.
    let hook = format!("{}/test", annotation::PRE_TERMINATE_HOOK_PREFIX);
    test.patch(&ailing, json!({"metadata": {"annotations": {&hook: ""}}}));
    test.patch(&skipped, json!({"metadata": {"annotations": {annotation::SKIP_REMEDIATION: ""}}}));
    [&names[0], &names[2]].iter().for_each(|name| test.set_node_ready(&node(&test, name), false));

    // Nothing but the deadline wakes the manager.
    test.wait_condition(&ailing, "Deleting", "WaitingForPreTerminateHook");
    let deleted = test.get(&ailing);
    let verdict = condition(&deleted, "HealthCheckSucceeded");
    let since = time(&condition(&test.get(&node(&test, &names[0])), "Ready")["lastTransitionTime"]);
    assert_eq!(verdict["reason"], "UnhealthyNode");
    assert!(time(&verdict["lastTransitionTime"]) >= since + SignedDuration::from_secs(3));
    test.patch(&ailing, json!({"metadata": {"annotations": {&hook: null}}}));
    test.wait_gone(&ailing);
    heal(&test, 2);

    test.delete(&node(&test, &names[1]));
    test.wait_gone(&format!("Machine/{}", names[1]));
    heal(&test, 2);
    test.wait(CHECK, |check| check["metadata"]["annotations"][annotation::REPAIRS].is_null());
    assert_eq!((deletions(&test), events(&test, "MachineMarkedUnhealthy")), (2, 2));
    assert!(test.names("Machine").contains(&names[2]));
    test.finish();
}

#[test]
fn a_threshold_holds_every_repair_and_says_so_until_it_is_lifted() {
    let mut test = Test::start(CONTROLLERS);
    let threshold = |most: &str| json!({"remediation": {"triggerIf": {"unhealthyLessThanOrEqualTo": most}}});
    let names = running(&test, 3, threshold("40%"));
    test.manager.kill();
    names[..2].iter().for_each(|name| test.set_node_ready(&node(&test, name), false));
    // The event must be published even if the writes to the Machines lose a race in the same reconcile.
    let proxy = Proxy::for_manager(&test);
    proxy.fail_requests(Fault::Answer(409), &["PATCH ", "/machines/"]);
    test.manager.start();
    test.wait_condition(CHECK, "RemediationHeld", "TooManyUnhealthy");
    proxy.heal();
    test.wait_condition(CHECK, "RemediationAllowed", "False");
    test.wait(DEPLOYMENT, |found| {
        condition(found, "MachinesReady")["message"]
            .to_string()
            .contains("holds its repair: TooManyUnhealthy")
    });
    test.assert_quiet();
    assert_eq!((deletions(&test), events(&test, "RemediationRestricted")), (0, 1));

    test.patch(CHECK, json!({"spec": threshold("100%")}));
    names[..2].iter().for_each(|name| test.wait_gone(&format!("Machine/{name}")));
    heal(&test, 3);
    test.finish();
}

#[test]
fn replacements_that_never_join_are_replaced_ever_more_slowly_until_the_template_changes() {
    let mut test = Test::start_with(CONTROLLERS, &["--remediation-min-backoff=1s"]);
    let rule = json!({"type": "BootstrapConfigReady", "status": "False", "timeoutSeconds": 0});
    test.running_cluster("demo");
    test.apply(workers("MachineDeployment", 1, &test.worker_template("demo", "small")));
    test.patch(DEPLOYMENT, json!({"spec": {"rollout": {"strategy": {"type": "OnDelete"}}}}));
    test.apply(health_check(json!({"checks": {"unhealthyMachineConditions": [rule]}})));
    test.wait(CHECK, |check| {
        condition(check, "RemediationHeld")["message"].to_string().contains("2 replacements in a row")
    });

    test.manager.kill();
    test.manager.flags.push("--remediation-min-backoff=10m".to_owned());
    test.manager.start();
    test.assert_quiet();
    let held = test.wait_condition(CHECK, "RemediationHeld", "BackingOff");
    let until: Timestamp = held["message"].as_str().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    assert!(until > Timestamp::now() + SignedDuration::from_mins(15), "the count did not survive: {held}");

    let waiting = format!("Machine/{}", test.names("Machine")[0]);
    test.patch(DEPLOYMENT, json!({"spec": {"template": test.worker_template("demo", "large")}}));
    test.wait_gone(&waiting);
    heal(&test, 1);
    test.wait_condition(CHECK, "RemediationHeld", "False");
    test.finish();
}

#[test]
fn nothing_is_deleted_while_the_cluster_is_unreachable_or_its_nodes_may_still_report_in() {
    let mut test = Test::start_with(CONTROLLERS, &["--remote-conditions-grace-period=2s"]);
    let names = running(&test, 2, json!({}));
    let [marked, other] = [0, 1].map(|index| format!("Machine/{}", names[index]));
    // The mark is made, and cannot be acted on yet.
    test.delete("InfraMachineTemplate/small");
    test.wait_condition(DEPLOYMENT, "ReconcileBlocked", "TemplateUnusable");
    test.set_node_ready(&node(&test, &names[0]), false);
    test.wait_condition(&marked, "OwnerRemediated", "False");

    cut_off(&test);
    eventually(|| {
        let log = test.manager.log();
        let is_down = log.iter().any(|line| line["message"] == "disconnected");
        is_down.then_some(()).ok_or("the manager to notice".to_owned())
    });
    test.worker_template("demo", "small");
    test.delete(&node(&test, &names[1]));
    test.wait_condition(CHECK, "RemediationAllowed", "ConnectionDown");
    test.wait_condition(&other, "HealthCheckSucceeded", "Unknown");

    test.manager.kill();
    test.manager.flags.retain(|flag| !flag.starts_with("--remote-conditions"));
    test.manager.flags.push("--remediation-settle-time=1h".to_owned());
    test.manager.start();
    test.connect_workload("demo");
    test.wait_condition(&other, "HealthCheckSucceeded", "Undecided");
    test.settle();
    test.set_node_ready(&node(&test, &names[0]), true);
    test.add_node(&names[1]);
    test.wait_field(CHECK, "/status/currentHealthy", 2);
    assert_eq!(deletions(&test), 0);
    test.finish();
}

#[test]
fn a_first_control_plane_machine_that_never_boots_is_replaced() {
    let test = Test::start_without_webhooks(
        "cluster,machine,controlplane,machinehealthcheck",
        &["--remediation-min-backoff=1h"],
    );
    provide_template(&test);
    declare(&test, 1, json!({"apiGroup": GROUP, "kind": "BootstrapConfig", "spec": {"role": "server"}}));
    test.provision("InfraCluster/demo");
    test.apply(health_check(json!({"checks": {"nodeStartupTimeoutSeconds": 1}})));
    let first = next_machine(&test);
    test.wait(&format!("BootstrapConfig/{first}"), |_| true);
    test.provision(&format!("BootstrapConfig/{first}"));
    test.wait_gone(&format!("Machine/{first}"));
    assert_ne!(next_machine(&test), first);
    assert_eq!(events(&test, "Remediation"), 1);
    test.finish();
}

#[test]
fn a_pools_unhealthy_machine_is_deleted_with_its_host_unless_that_is_turned_off() {
    let mut test = Test::start_with(
        "cluster,machine,machinepool,machinehealthcheck",
        &["--remediate-pool-machines=false"],
    );
    hosted_cluster(&test);
    let [node, _] = pool_with_machines(&test);
    test.apply(health_check(json!({})));
    test.set_node_ready(&node, false);
    test.wait_condition("Machine/a", "HealthCheckSucceeded", "False");
    test.settle();
    assert_eq!(deletions(&test), 0);

    test.manager.flags.retain(|flag| !flag.starts_with("--remediate-pool"));
    test.manager.restart();
    test.wait_gone("Machine/a");
    assert_eq!((test.names("InfraMachine"), events(&test, "Remediation")), (vec!["b".to_owned()], 1));
    test.finish();
}

#[test]
fn an_external_request_is_withdrawn_on_recovery_and_its_provider_can_have_the_machine_replaced() {
    let test = Test::start(CONTROLLERS);
    let reference = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "RebootTemplate", "name": "hard"});
    let names = running(&test, 1, json!({"remediation": {"templateRef": reference}}));
    let (machine, request) = (format!("Machine/{}", names[0]), format!("Reboot/{}", names[0]));
    test.set_node_ready(&node(&test, &names[0]), false);
    test.wait_condition(&machine, "ExternallyRemediated", "RemediationTemplateNotFound");

    // Such CRDs need not follow a provider contract.
    for mut definition in ["Reboot", "RebootTemplate"].map(crd) {
        definition["metadata"]["labels"] = json!({});
        management().install(&[definition]);
    }
    test.provide("RebootTemplate/hard", json!({"template": {"spec": {"force": true}}}));
    test.wait_condition(&machine, "ExternallyRemediated", "WaitingForRemediation");
    let made = test.get(&request);
    assert_eq!(made["spec"], json!({"force": true}));
    assert_eq!(made["metadata"]["annotations"][annotation::CLONED_FROM_NAME], "hard");
    assert_eq!(made["metadata"]["ownerReferences"][0]["uid"], test.get(&machine)["metadata"]["uid"]);
    let mut owners = made["metadata"]["ownerReferences"].clone();
    owners[0]["apiVersion"] = "cluster.x-k8s.io/v1beta1".into();
    test.patch(&request, json!({"metadata": {"ownerReferences": owners}}));
    test.wait_field(&request, "/metadata/ownerReferences", made["metadata"]["ownerReferences"].clone());

    test.set_node_ready(&node(&test, &names[0]), true);
    test.wait_gone(&request);
    test.wait_condition(&machine, "Ready", "True");
    assert_eq!(deletions(&test), 0);

    test.set_node_ready(&node(&test, &names[0]), false);
    test.wait(&request, |_| true);
    let selecting = |role: &str| json!({"spec": {"selector": {"matchLabels": {"role": role}}}});
    test.patch(CHECK, selecting("other"));
    test.wait_gone(&request);
    test.patch(CHECK, selecting("worker"));

    // The provider gives up while the health check is paused, and says so only once.
    test.wait_condition(&machine, "ExternallyRemediated", "WaitingForRemediation");
    test.patch(CHECK, json!({"metadata": {"annotations": {annotation::PAUSED: ""}}}));
    test.wait_condition(CHECK, "Paused", "True");
    let mark = reported("OwnerRemediated", "False", "WaitingForRemediation", "The reboot has not helped");
    let patch = json!([{"op": "add", "path": "/status/conditions/-", "value": mark}]);
    let status = format!("{}/status", test.path(&machine));
    management().request("PATCH", &status, "application/json-patch+json", &patch).unwrap();
    test.settle();
    assert_eq!(deletions(&test), 0);
    test.patch(CHECK, json!({"metadata": {"annotations": {annotation::PAUSED: null}}}));
    test.wait_gone(&machine);
    test.finish();
}

#[test]
fn a_worker_that_waits_for_its_control_plane_is_not_timed_out_by_that_wait() {
    let test = Test::start_without_webhooks(CONTROLLERS, &[]);
    test.running_cluster("demo");
    let status = |is_up: bool, truth: &str| {
        json!({
            "initialization": {"controlPlaneInitialized": is_up},
            "conditions": [reported("ControlPlaneInitialized", truth, "Reason", "")],
        })
    };
    test.patch_status("Cluster/demo", status(false, "False"));
    test.apply(workers("MachineDeployment", 1, &test.worker_template("demo", "small")));
    test.apply(health_check(json!({"checks": {"nodeStartupTimeoutSeconds": 1}})));
    let name = test.wait_count("Machine", 1)[0]["metadata"]["name"].as_str().unwrap().to_owned();
    test.wait(&format!("BootstrapConfig/{name}"), |_| true);
    test.provision(&format!("BootstrapConfig/{name}"));
    test.wait_condition(&format!("Machine/{name}"), "BootstrapConfigReady", "True");
    std::thread::sleep(std::time::Duration::from_secs(2));

    // A time that is still ahead stands for a timeout that has not run out, however slow this test is.
    let mut up = status(true, "True");
    up["conditions"][0]["lastTransitionTime"] = json!(Time(Timestamp::now() + SignedDuration::from_hours(1)));
    test.patch_status("Cluster/demo", up);
    test.settle();
    heal(&test, 1);
    assert_eq!((test.names("Machine"), deletions(&test)), (vec![name], 0));
    test.finish();
}

/// A Machine that is marked, and that its set may not delete yet. Returns its name.
fn marked_and_waiting(test: &Test) -> String {
    let name = running(test, 1, json!({})).remove(0);
    test.patch(DEPLOYMENT, json!({"spec": {"remediation": {"maxInFlight": 0}}}));
    test.settle();
    test.set_node_ready(&node(test, &name), false);
    test.wait_condition(&format!("Machine/{name}"), "OwnerRemediated", "False");
    name
}

fn wait_for_no_verdict(test: &Test, machine: &str) {
    test.wait(machine, |found| {
        let status = found["status"].to_string();
        !status.contains("HealthCheckSucceeded") && !status.contains("OwnerRemediated")
    });
}

#[test]
fn pausing_or_deleting_a_health_check_ends_its_verdicts_and_marks() {
    let mut test = Test::start(CONTROLLERS);
    let name = marked_and_waiting(&test);
    let machine = format!("Machine/{name}");
    let pause = |value: Value| json!({"metadata": {"annotations": {annotation::PAUSED: value}}});
    test.patch(CHECK, pause(json!("")));
    wait_for_no_verdict(&test, &machine);
    test.patch(CHECK, pause(Value::Null));
    test.wait_condition(&machine, "OwnerRemediated", "False");

    // The set sees the mark before it is removed.
    test.manager.kill();
    test.delete(CHECK);
    test.patch(DEPLOYMENT, json!({"spec": {"remediation": null}}));
    test.manager.flags.push("--controllers=-machinehealthcheck".to_owned());
    test.manager.start();
    let set = format!("MachineSet/{}", test.names("MachineSet")[0]);
    test.wait(&set, |set| {
        condition(set, "Remediating")["message"].to_string().contains("MachineHealthCheck")
    });

    test.manager.flags.pop();
    test.manager.restart();
    test.set_node_ready(&node(&test, &name), true);
    wait_for_no_verdict(&test, &machine);
    test.wait_condition(&machine, "Ready", "True");
    assert_eq!(deletions(&test), 0);
    test.finish();
}

#[test]
fn a_machine_that_recovers_while_its_cluster_is_paused_is_kept() {
    let mut test = Test::start(CONTROLLERS);
    let name = marked_and_waiting(&test);
    test.patch("Cluster/demo", json!({"spec": {"paused": true}}));
    test.wait_condition(CHECK, "Paused", "True");
    test.set_node_ready(&node(&test, &name), true);

    // The set resumes ahead of the health check.
    test.manager.kill();
    test.patch(DEPLOYMENT, json!({"spec": {"remediation": null}}));
    test.patch("Cluster/demo", json!({"spec": {"paused": false}}));
    test.manager.flags.push("--controllers=-machinehealthcheck".to_owned());
    test.manager.start();
    test.wait_condition(&format!("Machine/{name}"), "NodeReady", "True");
    test.settle();
    assert_eq!(deletions(&test), 0);

    test.manager.flags.pop();
    test.manager.restart();
    test.wait_condition(&format!("Machine/{name}"), "HealthCheckSucceeded", "True");
    test.settle();
    assert_eq!(deletions(&test), 0);
    test.finish();
}
