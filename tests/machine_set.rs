//! MachineSets, with the scripted provider.

use std::collections::BTreeMap;

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use crate::fights::rival::Rival;
use crate::health_check::health_check;
use crate::support::fixtures::workers;
use crate::support::provider::reference;
use crate::support::{Test, eventually, management};

const SET: &str = "MachineSet/workers";
const KINDS: [&str; 3] = ["Machine", "InfraMachine", "BootstrapConfig"];

fn start(controllers: &str) -> (Test, Value) {
    let test = Test::start(controllers);
    test.running_cluster("demo");
    let template = test.worker_template("demo", "small");
    (test, template)
}

fn wait_message(test: &Test, r#type: &str, text: &str) {
    test.wait(SET, |set| {
        crate::support::condition(set, r#type)["message"].as_str().is_some_and(|said| said.contains(text))
    });
}

/// Each Machine has its two parts, and each part its Machine.
fn assert_whole(test: &Test, count: usize) {
    let machines = test.list("Machine");
    assert_eq!(machines.len(), count);
    for kind in &KINDS[1..] {
        let owners: Vec<Value> = test
            .list(kind)
            .iter()
            .map(|part| part["metadata"]["ownerReferences"][0]["uid"].clone())
            .collect();
        assert_eq!(
            owners,
            Vec::from_iter(machines.iter().map(|machine| machine["metadata"]["uid"].clone())),
            "{kind}"
        );
    }
}

/// Scales from 0, and kills the manager each time that it has made another quarter of the Machines.
fn scale_with_kills(test: &mut Test, kind: &str, count: usize) {
    let object = format!("{kind}/workers");
    test.running_cluster("demo");
    test.apply(workers(kind, 0, &test.worker_template("demo", "small")));
    test.wait_condition(&object, "ScalingUp", "False");
    test.patch(&format!("{object}/scale"), json!({"spec": {"replicas": count}}));
    for quarter in 1..=3 {
        eventually(|| (created(test) >= count * quarter / 4).then_some(()).ok_or("more Machines".to_owned()));
        test.manager.kill();
        assert!(quarter > 1 || created(test) < count, "the manager was not killed part-way");
        test.manager.start();
    }
    test.provision_until(&object, |found| found["status"]["readyReplicas"] == count);
    test.settle();
    assert_whole(test, count);
    assert_eq!(created(test), count);
    assert!(test.writes().iter().all(|write| !write.starts_with("delete")));
}

fn created(test: &Test) -> usize {
    test.writes()
        .iter()
        .filter(|write| write.starts_with("patch machines ") && write.ends_with(" 201"))
        .count()
}

/// The manager's requests for each Machine, refused ones included, by what they were sent to.
fn writes_per_machine(test: &Test, count: usize) -> BTreeMap<String, f64> {
    let mut counts: BTreeMap<String, f64> = BTreeMap::new();
    for write in test.writes() {
        let suffix = if write.ends_with(" 201") { " (create)" } else { "" };
        *counts.entry(format!("{}{suffix}", write.split(' ').nth(1).unwrap())).or_default() += 1.0;
    }
    counts.values_mut().for_each(|writes| *writes /= count as f64);
    counts
}

#[test]
fn a_manager_that_is_killed_while_scaling_up_leaves_no_orphan_and_no_duplicate() {
    // The low rate spreads the writes out, so that the kills fall between them.
    let mut test = Test::start_with("machine,machineset", &["--kube-api-qps=30", "--kube-api-burst=1"]);
    scale_with_kills(&mut test, "MachineSet", 8);
    let set = test.wait_condition(SET, "MachinesReady", "True");
    assert_eq!(set["reason"], "Ready");
    assert_eq!(test.get(SET)["status"]["versions"], json!([{"version": "v1.34.3", "replicas": 8}]));
    test.finish();
}

#[test]
fn a_machine_that_comes_up_before_its_first_status_is_due_costs_six_writes() {
    let test = Test::start_with("machine,machineset", &["--machine-first-status-delay=1h"]);
    test.running_cluster("demo");
    test.apply(workers("MachineSet", 4, &test.worker_template("demo", "small")));
    test.provision_until(SET, |set| set["status"]["availableReplicas"] == 4);
    test.settle();
    let writes = writes_per_machine(&test, 4);
    let own: Vec<(&str, f64)> = (writes.iter().map(|(target, count)| (target.as_str(), *count)))
        .filter(|(target, _)| !target.starts_with("machinesets") && !target.ends_with("templates"))
        .collect();
    let expected = [
        ("bootstrapconfigs (create)", 1.0),
        ("inframachines (create)", 1.0),
        ("machines", 2.0),
        ("machines (create)", 1.0),
        ("machines/status", 1.0),
        ("nodes", 1.0),
    ];
    assert_eq!(own, expected);
    test.finish();
}

#[test]
fn a_set_waits_for_its_template_and_control_plane_then_shrinks_without_them_and_is_deleted() {
    let (test, mut template) = start("machine,machineset");
    test.provide("HostedControlPlane/demo", json!({"version": "v1.34"}));
    test.patch("Cluster/demo", json!({"spec": {"controlPlaneRef": reference("HostedControlPlane/demo")}}));
    template["spec"]["infrastructureRef"]["name"] = "late".into();
    test.apply(workers("MachineSet", 3, &template));
    wait_message(&test, "ScalingUp", "InfraMachineTemplate late does not exist");
    test.worker_template("demo", "late");
    wait_message(&test, "ScalingUp", "HostedControlPlane demo is being provisioned");
    assert_whole(&test, 0);
    test.patch_status("HostedControlPlane/demo", json!({"version": "1.34"}));
    test.provision_until(SET, |set| set["status"]["readyReplicas"] == 3);
    for owned in [SET, "InfraMachineTemplate/late", "BootstrapConfigTemplate/small"] {
        test.wait_field(owned, "/metadata/ownerReferences/0/kind", "Cluster");
    }

    test.delete("InfraMachineTemplate/late");
    let mut names = test.names("Machine");
    let marked = format!("Machine/{}", names.remove(1));
    test.patch(&marked, json!({"metadata": {"annotations": {annotation::DELETE_MACHINE: "yes"}}}));
    test.settle();
    test.patch(&format!("{SET}/scale"), json!({"spec": {"replicas": 2}}));
    test.wait_gone(&marked);
    test.wait_condition(SET, "ScalingDown", "False");
    assert_eq!(test.names("Machine"), names);

    test.delete(SET);
    test.wait_gone(SET);
    assert_whole(&test, 0);
    test.settle();
    let events = test.list("Event");
    for reason in ["ScaleDown", "OwnerDeleted"] {
        assert!(events.iter().any(|event| event["reason"] == reason), "{reason}");
    }
    test.finish();
}

fn managers_of_label(object: &Value, key: &str) -> Vec<String> {
    let records = object["metadata"]["managedFields"].as_array().unwrap().iter();
    let owning =
        records.filter(|record| record["fieldsV1"]["f:metadata"]["f:labels"][format!("f:{key}")].is_object());
    owning.map(|record| record["manager"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn settings_reach_machines_and_their_parts_in_place_and_leave_again() {
    let (mut test, mut template) = start("machineset");
    test.provide(
        "InfraMachineTemplate/small",
        json!({"template": {"metadata": {"labels": {"own": "1"}}, "spec": {}}}),
    );
    template["metadata"] = json!({"labels": {"role": "worker", "born": "1"}, "annotations": {"born": "1"}});
    template["spec"]["deletion"] = json!({"nodeDrainTimeoutSeconds": 5});
    template["spec"]["failureDomain"] = "a".into();
    test.apply(workers("MachineSet", 1, &template));
    test.wait_condition(SET, "ScalingUp", "False");
    let name = test.names("Machine").remove(0);
    let [machine, host, config] = KINDS.map(|kind| format!("{kind}/{name}"));
    for object in [&machine, &host, &config] {
        test.patch(object, json!({"metadata": {"labels": {"theirs": "1"}}}));
    }
    test.patch(&machine, json!({"spec": {"readinessGates": [{"conditionType": "Theirs"}]}}));

    let taints = json!([{"key": "a", "effect": "NoSchedule", "propagation": "Always"}]);
    let edit = json!({
        "metadata": {"labels": {"born": null, "later": "1"}, "annotations": {"born": null, "later": "1"}},
        "spec": {"deletion": null, "failureDomain": null, "version": "v1.35.0", "minReadySeconds": 7, "taints": taints},
    });
    test.patch(SET, json!({"spec": {"template": edit}}));
    for (object, manager) in [
        (&machine, "capi-machineset"),
        (&host, "capi-machineset-metadata"),
        (&config, "capi-machineset-metadata"),
    ] {
        let found = test.wait_field(object, "/metadata/labels/later", "1");
        let Value::Object(metadata) = &found["metadata"] else { unreachable!() };
        assert_eq!([&metadata["labels"]["born"], &metadata["annotations"]["born"]], [&Value::Null; 2]);
        assert_eq!([&metadata["labels"]["theirs"], &metadata["annotations"]["later"]], ["1"; 2]);
        assert_eq!(managers_of_label(&found, "later"), [manager]);
    }
    let (spec, part) = (test.get(&machine)["spec"].take(), test.get(&host)["metadata"].take());
    assert_eq!(
        [&spec["version"], &spec["failureDomain"], &spec["readinessGates"][0]["conditionType"]],
        ["v1.34.3", "a", "Theirs"]
    );
    assert_eq!(
        [&spec["taints"], &spec["minReadySeconds"], &spec["deletion"]],
        [&taints, &json!(7), &json!({"nodeDeletionTimeoutSeconds": 10})]
    );
    assert_eq!([&part["labels"]["own"], &part["annotations"][annotation::CLONED_FROM_NAME]], ["1", "small"]);
    test.assert_quiet();

    test.patch(SET, json!({"spec": {"template": {"metadata": {"labels": {"later": null}}}}}));
    for object in [&machine, &host, &config] {
        test.wait_field(object, "/metadata/labels/later", Value::Null);
    }

    test.delete(&machine);
    let edit = json!({"metadata": {"annotations": {"later": "2"}}, "spec": {"deletion": {"nodeDrainTimeoutSeconds": 9}}});
    test.patch(SET, json!({"spec": {"template": edit}}));
    let leaving = test.wait_field(&machine, "/spec/deletion/nodeDrainTimeoutSeconds", 9);
    assert_eq!(leaving["metadata"]["annotations"]["later"], "1");
    test.settle();
    assert_eq!(test.names("Machine"), [name]);
    test.finish();
}

#[test]
fn machines_that_cluster_api_made_are_taken_over_without_a_write_and_adopted_after_a_restore() {
    let mut test = Test::prepare("machineset", &[]);
    test.running_cluster("demo");
    let mut template = test.worker_template("demo", "small");
    template["metadata"]["labels"]["old"] = "1".into();
    test.apply(workers("MachineSet", 1, &template));
    let labels =
        json!({"role": "worker", "old": "1", label::CLUSTER_NAME: "demo", label::SET_NAME: "workers"});
    let apply_as = |manager: &str, object: &str, api_version: &str, mut body: Value| {
        let (kind, name) = object.split_once('/').unwrap();
        (body["apiVersion"], body["kind"], body["metadata"]["name"]) =
            (api_version.into(), kind.into(), name.into());
        let path = format!("{}?fieldManager={manager}", test.path(object));
        management().request("PATCH", &path, "application/apply-patch+yaml", &body).unwrap();
    };
    let owner = |uid: &Value| {
        json!([{
            "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineSet", "name": "workers", "uid": uid,
            "controller": true, "blockOwnerDeletion": true,
        }])
    };
    let uid = test.get(SET)["metadata"]["uid"].take();
    let machine = json!({
        "metadata": {"labels": labels, "ownerReferences": owner(&uid), "finalizers": ["machine.cluster.x-k8s.io"]},
        "spec": {"clusterName": "demo", "bootstrap": {"dataSecretName": "data"}, "infrastructureRef": reference("InfraMachine/b")},
    });
    apply_as("capi-machineset", "Machine/a", "cluster.x-k8s.io/v1beta2", machine);
    apply_as(
        "capi-machineset",
        "InfraMachine/b",
        "test.cluster.x-k8s.io/v1",
        json!({"spec": {"size": "small"}}),
    );
    apply_as(
        "capi-machineset-metadata",
        "InfraMachine/b",
        "test.cluster.x-k8s.io/v1",
        json!({"metadata": {"labels": labels}}),
    );
    test.manager.start();
    test.wait_field(SET, "/status/replicas", 1);
    test.settle();
    assert!(test.writes().iter().all(|write| !write.contains("machines ")), "{:#?}", test.writes());

    // The garbage collector would delete a Machine whose every owner is gone.
    let cluster = test.get("Cluster/demo")["metadata"]["uid"].clone();
    let anchor =
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "demo", "uid": cluster});
    for owners in [json!([anchor, owner(&json!("before-the-restore"))[0]]), json!([])] {
        test.patch("Machine/a", json!({"metadata": {"ownerReferences": owners}}));
        let mut adopted = Vec::from_iter(owners.get(0).cloned());
        adopted.push(owner(&uid)[0].clone());
        test.wait_field("Machine/a", "/metadata/ownerReferences", adopted);
    }
    test.patch(SET, json!({"spec": {"template": {"metadata": {"labels": {"old": null}}}}}));
    test.wait_field("InfraMachine/b", "/metadata/labels/old", Value::Null);
    let machine = test.wait_field("Machine/a", "/metadata/labels/old", Value::Null);
    assert_eq!(machine["spec"]["bootstrap"], json!({"dataSecretName": "data"}));

    let options = json!({"propagationPolicy": "Orphan"});
    management().request("DELETE", &test.path(SET), "application/json", &options).unwrap();
    test.wait_gone(SET);
    let orphan = test.get("Machine/a")["metadata"].take();
    assert_eq!([&orphan["deletionTimestamp"], &orphan["ownerReferences"]], [&Value::Null; 2]);
    test.finish();
}

/// Has the API server refuse the label on the Machines of the test's namespace.
fn refuse_label(test: &Test, machine: &str, key: &str) {
    test.apply(format!(
        "
        apiVersion: admissionregistration.k8s.io/v1
        kind: ValidatingAdmissionPolicy
        metadata: {{name: $NAMESPACE-label}}
        spec:
          matchConstraints:
            namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: $NAMESPACE}}}}
            resourceRules:
              - {{apiGroups: [cluster.x-k8s.io], apiVersions: ['*'], operations: [UPDATE], resources: [machines]}}
          validations:
            - expression: \"!('{key}' in object.metadata.labels)\"
        ---
        apiVersion: admissionregistration.k8s.io/v1
        kind: ValidatingAdmissionPolicyBinding
        metadata: {{name: $NAMESPACE-label}}
        spec: {{policyName: $NAMESPACE-label, validationActions: [Deny]}}
        "
    ));
    let (path, patch) =
        (format!("{}?dryRun=All", test.path(machine)), json!({"metadata": {"labels": {key: ""}}}));
    eventually(|| match management().request("PATCH", &path, "application/merge-patch+json", &patch) {
        Err((422, _)) => Ok(()),
        reply => Err(format!("a refusal, not {reply:?}")),
    });
}

#[test]
fn a_label_that_is_contested_or_refused_does_not_block_a_scale_down() {
    let (test, mut template) = start("machine,machineset");
    template["metadata"]["labels"]["team"] = "red".into();
    test.apply(workers("MachineSet", 3, &template));
    test.wait_count("InfraMachine", 3);
    let revert = |name: &String| {
        Rival::rewriting(&test, &format!("Machine/{name}"), |machine| {
            machine["metadata"]["labels"]["team"] = "blue".into();
        })
    };
    let rivals: Vec<Rival> = test.names("Machine").iter().map(revert).collect();
    eventually(|| {
        let count = test.list("Event").iter().filter(|event| event["reason"] == "FieldConflict").count();
        (count > 0).then_some(()).ok_or("a conflict".to_owned())
    });
    test.patch(&format!("{SET}/scale"), json!({"spec": {"replicas": 1}}));
    test.wait_count("Machine", 1);
    drop(rivals);

    refuse_label(&test, &format!("Machine/{}", test.names("Machine")[0]), "refused");
    test.patch(SET, json!({"spec": {"replicas": 0, "template": {"metadata": {"labels": {"refused": ""}}}}}));
    test.wait_count("Machine", 0);
    test.finish();
}

#[test]
fn a_deployments_machine_is_remediated_and_later_marked_as_outdated() {
    let (test, template) = start("machine,machineset,machinehealthcheck");
    let revised = |kind: &str| {
        let mut object = workers(kind, 1, &template);
        object["metadata"]["annotations"] = json!({annotation::REVISION: "1"});
        object
    };
    test.apply(revised("MachineDeployment"));
    let (deployment, mut set) = ("MachineDeployment/workers", revised("MachineSet"));
    set["metadata"]["ownerReferences"] = json!([{
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineDeployment", "name": "workers",
        "uid": test.get(deployment)["metadata"]["uid"], "controller": true,
    }]);
    test.apply(set);
    test.provision_until(SET, |set| set["status"]["readyReplicas"] == 1);
    let first = format!("Machine/{}", test.names("Machine")[0]);
    test.apply(health_check(json!({})));
    test.patch(&first, json!({"metadata": {"annotations": {annotation::REMEDIATE_MACHINE: ""}}}));
    test.wait_gone(&first);
    test.wait_count("Machine", 1);
    test.wait_condition(SET, "Remediating", "False");
    let name = test.names("Machine").remove(0);
    let (machine, node) = (format!("Machine/{name}"), format!("Node/{}", test.node_name(&name)));
    assert_ne!(machine, first);
    test.provision_until(&machine, |machine| machine["status"]["phase"] == "Running");
    test.wait_condition(SET, "MachinesUpToDate", "True");
    assert!(test.list("Event").iter().any(|event| event["reason"] == "Remediation"));

    for (revision, version, up_to_date, taints) in [
        (
            "2",
            "v1.35.0",
            "False",
            json!([{"key": "node.cluster.x-k8s.io/outdated-revision", "effect": "PreferNoSchedule"}]),
        ),
        ("1", "v1.34.3", "True", Value::Null),
    ] {
        let metadata = json!({"annotations": {annotation::REVISION: revision}});
        test.patch(
            deployment,
            json!({"metadata": metadata, "spec": {"template": {"spec": {"version": version}}}}),
        );
        test.wait_condition(&machine, "UpToDate", up_to_date);
        test.wait_field(&node, "/spec/taints", taints);
    }
    test.finish();
}

mod long {
    use super::*;

    const COUNT: usize = 500;

    fn with_default_pace() -> Test {
        let mut test = Test::prepare("cluster,machine,machineset,machinedeployment", &[]);
        test.manager.flags.retain(|flag| !flag.starts_with("--machine-first-status-delay"));
        test.manager.start();
        test
    }

    fn report(test: &Test, title: &str) {
        let writes = writes_per_machine(test, COUNT);
        let total: f64 = writes.iter().filter(|(target, _)| *target != "nodes").map(|(_, count)| count).sum();
        println!("{title}: {total:.2} writes for each Machine, Nodes aside: {writes:#.3?}");
    }

    #[test]
    #[ignore = "takes minutes"]
    fn a_deployment_scales_to_500_with_its_manager_killed_part_way() {
        let mut test = with_default_pace();
        scale_with_kills(&mut test, "MachineDeployment", COUNT);
        report(&test, "With the provider held back until then");
        test.finish();
    }

    #[test]
    #[ignore = "takes minutes"]
    fn a_deployment_scales_to_500_with_its_provider_at_work_from_the_start() {
        let test = with_default_pace();
        test.running_cluster("demo");
        test.apply(workers("MachineDeployment", COUNT, &test.worker_template("demo", "small")));
        test.provision_until("MachineDeployment/workers", |found| found["status"]["readyReplicas"] == COUNT);
        test.settle();
        assert_whole(&test, COUNT);
        assert_eq!(created(&test), COUNT);
        report(&test, "With the provider at work from the start");
        test.finish();
    }
}
