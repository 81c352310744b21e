//! In-place updates.

use capstan_api::names::{annotation, label};

use super::*;
use crate::control_plane::{self, next_machine};
use crate::kubeadm_control_plane;
use crate::support::fixtures::{boot, workers};
use crate::support::provider::{GROUP, reference};

pub const CONTROLLERS: &str = "machine,machineset,machinedeployment";
pub const DEPLOYMENT: &str = "MachineDeployment/workers";

pub fn files() -> Value {
    json!([{"path": "/etc/motd", "content": "Hello"}])
}

/// Brings a deployment up, and returns the names of its Machines.
pub fn running(test: &Test, replicas: usize, max_unavailable: usize) -> Vec<String> {
    test.running_cluster("demo");
    let mut deployment = workers("MachineDeployment", replicas, &test.worker_template("demo", "small"));
    let bounds = json!({"maxSurge": 1, "maxUnavailable": max_unavailable});
    deployment["spec"]["rollout"] = json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": bounds}});
    test.apply(deployment);
    finish_rollout(test, replicas);
    test.names("Machine")
}

/// Changes the deployment's bootstrap template in a way that the extension can do in place.
pub fn add_files(test: &Test) {
    test.provide(
        "BootstrapConfigTemplate/files",
        json!({"template": {"spec": {"size": "small", "files": files()}}}),
    );
    let bootstrap = json!({"configRef": reference("BootstrapConfigTemplate/files")});
    test.patch(DEPLOYMENT, json!({"spec": {"template": {"spec": {"bootstrap": bootstrap}}}}));
}

pub fn is_rolled_out(owner: &Value, replicas: usize) -> bool {
    let status = &owner["status"];
    ["replicas", "availableReplicas", "upToDateReplicas"].iter().all(|count| status[count] == replicas)
        && status["observedGeneration"] == owner["metadata"]["generation"]
        && condition(owner, "RollingOut")["status"] == "False"
}

fn finish_rollout(test: &Test, replicas: usize) {
    test.provision_until(DEPLOYMENT, |found| is_rolled_out(found, replicas));
}

fn updating(test: &Test) -> Vec<String> {
    let machines = test.list("Machine").into_iter().filter(|it| it["status"]["phase"] == "Updating");
    machines.map(|it| format!("Machine/{}", it["metadata"]["name"].as_str().unwrap())).collect()
}

/// Waits until UpdateMachine has been asked often enough for a second update to have started, if one could.
#[track_caller]
fn the_one_updating(test: &Test, extension: &Extension) -> String {
    extension.wait_for_calls("UpdateMachine", extension.calls("UpdateMachine").len() + 3);
    let mut found = updating(test);
    assert_eq!(found.len(), 1, "{found:?}");
    found.remove(0)
}

/// Every object of the kind has the new files, and no mark of the update is left.
#[track_caller]
pub fn assert_updated(test: &Test, bootstrap_kind: &str) {
    for config in test.list(bootstrap_kind) {
        assert_eq!(config["spec"]["files"], files());
    }
    for object in ["Machine", "InfraMachine", bootstrap_kind].iter().flat_map(|kind| test.list(kind)) {
        let annotations = object["metadata"]["annotations"].to_string();
        assert!(
            !annotations.contains("in-place-updates") && !annotations.contains("pending-hooks"),
            "{annotations}"
        );
    }
}

#[test]
fn a_deployment_is_updated_within_its_bounds_and_an_outage_neither_replaces_nor_finishes() {
    let test = Test::start(CONTROLLERS);
    let extension = Extension::start_with(&test, json!({"failurePolicy": "Ignore"}));
    let machines = running(&test, 3, 1);
    extension.set("CanUpdateMachineSet", Reply::Raw(503, String::new()));
    extension.set("UpdateMachine", Reply::Raw(503, String::new()));
    add_files(&test);
    wait_for_message(&test, DEPLOYMENT, "RollingOut", &["CanUpdateMachineSet handler", "503"]);
    extension.wait_for_calls("CanUpdateMachineSet", 2);
    assert_eq!((test.names("Machine"), updating(&test).len()), (machines.clone(), 0));

    extension.reset("CanUpdateMachineSet");
    let first = the_one_updating(&test, &extension);
    assert_eq!(
        wait_for_message(&test, &first, "Updating", &["UpdateMachine handler", "503"])["reason"],
        "InPlaceUpdateFailed"
    );
    extension.set("UpdateMachine", Reply::blocking(1, "copying files"));
    assert_eq!(wait_for_message(&test, &first, "Updating", &["copying files"])["reason"], "InPlaceUpdating");
    for r#type in ["Ready", "Available", "UpToDate"] {
        assert_eq!(condition(&test.get(&first), r#type)["status"], "False", "{type}");
    }
    let desired = extension.calls("UpdateMachine")[0].request["desired"].take();
    assert_eq!(desired["bootstrapConfig"]["spec"]["files"], files());

    extension.reset("UpdateMachine");
    finish_rollout(&test, 3);
    assert_eq!(test.names("Machine"), machines);
    assert_updated(&test, "BootstrapConfig");
    for host in test.list("InfraMachine") {
        assert!(host["spec"]["providerID"].is_string());
    }
    test.finish();
}

#[test]
fn with_no_machine_to_spare_one_is_added_and_one_is_deleted() {
    let test = Test::start(CONTROLLERS);
    let _extension = Extension::start(&test);
    let machines = running(&test, 3, 0);
    add_files(&test);
    finish_rollout(&test, 3);
    assert_eq!(test.names("Machine").iter().filter(|name| machines.contains(name)).count(), 2);
    assert_eq!(test.writes().iter().filter(|it| it.starts_with("delete machines ")).count(), 1);
    test.wait_count("BootstrapConfig", 3);
    assert_updated(&test, "BootstrapConfig");
    test.finish();
}

#[test]
fn an_annotation_forbids_replacement_and_the_condition_names_the_fields() {
    let test = Test::start(CONTROLLERS);
    let extension = Extension::start(&test);
    let machines = running(&test, 2, 1);
    let template = test.worker_template("demo", "large");
    let annotate = |value: Value| json!({"annotations": {annotation::IN_PLACE_ONLY: value}});
    test.patch(DEPLOYMENT, json!({"metadata": annotate("true".into()), "spec": {"template": template}}));
    wait_for_message(
        &test,
        DEPLOYMENT,
        "RollingOut",
        &["forbids replacing", "InfraMachineTemplate spec.template.spec.size"],
    );
    test.settle();
    assert_eq!(test.names("Machine"), machines);

    test.patch(DEPLOYMENT, json!({"metadata": annotate(Value::Null)}));
    finish_rollout(&test, 2);
    assert!(test.names("Machine").iter().all(|name| !machines.contains(name)));
    assert_eq!(extension.calls("UpdateMachine").len(), 0);
    test.finish();
}

#[test]
fn a_health_check_spares_an_updating_machine_only_for_the_grace_period() {
    let mut test = Test::start(&format!("{CONTROLLERS},machinehealthcheck"));
    let extension = Extension::start(&test);
    running(&test, 1, 1);
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineHealthCheck", "metadata": {"name": "check"},
        "spec": {
            "clusterName": "demo",
            "selector": {"matchLabels": {label::CLUSTER_NAME: "demo"}},
            "checks": {"unhealthyNodeConditions": [{"type": "Ready", "status": "False", "timeoutSeconds": 0}]},
        },
    }));
    test.wait_field("MachineHealthCheck/check", "/status/currentHealthy", 1);
    extension.set("UpdateMachine", Reply::blocking(1, "rebooting"));
    add_files(&test);
    let machine = the_one_updating(&test, &extension);
    let node = format!("Node/{}", test.node_name(machine.trim_start_matches("Machine/")));
    test.set_node_ready(&node, false);
    test.wait_condition(&machine, "NodeReady", "False");
    assert_eq!(the_one_updating(&test, &extension), machine);

    test.manager.flags.push("--in-place-update-grace-period=1s".to_owned());
    test.manager.restart();
    test.wait_gone(&machine);
    finish_rollout(&test, 1);
    test.finish();
}

/// Another provider's control plane marks the Machine and its objects in any order, and leaves the rest to the manager.
#[test]
fn another_providers_machine_is_updated_once_all_its_objects_are_marked() {
    let test = Test::start("machine");
    let extension = Extension::start(&test);
    test.running_cluster("demo");
    let objects = ["BootstrapConfig/m", "InfraMachine/m"];
    objects.iter().for_each(|object| test.provide(object, json!({"files": files()})));
    let spec = json!({
        "clusterName": "demo",
        "bootstrap": {"configRef": reference(objects[0])},
        "infrastructureRef": reference(objects[1]),
    });
    test.apply(json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Machine", "metadata": {"name": "m"}, "spec": spec}));
    test.provision_until("Machine/m", |machine| machine["status"]["phase"] == "Running");

    let marks = json!({annotation::UPDATE_IN_PROGRESS: "", annotation::PENDING_HOOKS: "UpdateMachine"});
    test.patch("Machine/m", json!({"metadata": {"annotations": marks}}));
    for object in objects {
        test.wait_field("Machine/m", "/status/phase", "Updating");
        test.settle();
        assert_eq!(extension.calls("UpdateMachine").len(), 0);
        test.patch(object, json!({"metadata": {"annotations": {annotation::UPDATE_IN_PROGRESS: ""}}}));
    }
    test.wait_condition("Machine/m", "Updating", "False");
    assert_eq!(extension.calls("UpdateMachine").len(), 1);
    assert_updated(&test, "BootstrapConfig");
    test.finish();
}

/// Edits a control plane of three Machines, which has no host to spare, and checks that they are updated one at a time.
fn update_control_plane(test: &Test, object: &str, mut spec: Value, bootstrap_kind: &str) {
    let (extension, machines) = (Extension::start(test), test.names("Machine"));
    extension.set("UpdateMachine", Reply::blocking(1, "copying files"));
    spec["rollout"] = json!({"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 0}}});
    test.patch(object, json!({"spec": spec}));
    the_one_updating(test, &extension);
    wait_for_message(test, object, "RollingOut", &["updated in place", "copying files"]);
    extension.reset("UpdateMachine");
    test.wait(object, |found| is_rolled_out(found, 3));
    assert_eq!(test.names("Machine"), machines);
    assert_updated(test, bootstrap_kind);

    test.provide("InfraMachineTemplate/large", json!({"template": {"spec": {"cpus": 8}}}));
    let template = json!({"spec": {"infrastructureRef": reference("InfraMachineTemplate/large")}});
    let metadata = json!({"annotations": {annotation::IN_PLACE_ONLY: "true"}});
    test.patch(object, json!({"metadata": metadata, "spec": {"machineTemplate": template}}));
    wait_for_message(test, object, "RollingOut", &["forbids replacing", "InfraMachine spec.cpus"]);
    test.settle();
    assert_eq!(test.names("Machine"), machines);
}

pub fn running_control_plane(test: &Test) {
    control_plane::provide_template(test);
    control_plane::declare(
        test,
        3,
        json!({"apiGroup": GROUP, "kind": "BootstrapConfig", "spec": {"role": "server"}}),
    );
    test.provision("InfraCluster/demo");
    for _ in 0..3 {
        let name = next_machine(test);
        boot(test, &name);
        test.connect_workload("demo");
        test.add_node(&name);
    }
    test.wait("ControlPlane/demo", |found| is_rolled_out(found, 3));
}

#[test]
fn a_control_plane_is_updated_one_machine_at_a_time() {
    let test = Test::start("cluster,machine,controlplane");
    running_control_plane(&test);
    let spec = json!({"bootstrap": {"spec": {"files": files()}}});
    update_control_plane(&test, "ControlPlane/demo", spec, "BootstrapConfig");
    test.finish();
}

#[test]
fn a_kubeadm_control_plane_is_updated_one_machine_at_a_time() {
    let test = Test::start("cluster,machine,kubeadmconfig,kubeadmcontrolplane");
    let kubelets = kubeadm_control_plane::bring_up(&test, 3);
    let spec = json!({"kubeadmConfigSpec": {"files": files()}});
    update_control_plane(&test, "KubeadmControlPlane/demo", spec, "KubeadmConfig");
    assert_eq!(kubelets.members().len(), 3);
    test.delete(CLUSTER);
    test.wait_gone(CLUSTER);
    test.remove_nodes();
    test.finish();
}

#[test]
fn a_failing_preflight_check_delays_an_update_and_adds_no_machine() {
    let test = Test::start(CONTROLLERS);
    let extension = Extension::start(&test);
    let machines = running(&test, 2, 1);
    let control_plane = "HostedControlPlane/demo";
    test.provide(control_plane, json!({"version": "v1.34.4"}));
    test.provision(control_plane);
    test.patch_status(control_plane, json!({"version": "v1.34.3"}));
    test.patch(CLUSTER, json!({"spec": {"controlPlaneRef": reference(control_plane)}}));
    test.settle();
    add_files(&test);
    extension.wait_for_calls("CanUpdateMachineSet", 1);
    test.settle();
    assert_eq!(extension.calls("UpdateMachine").len(), 0);
    test.patch_status(control_plane, json!({"version": "v1.34.4"}));
    finish_rollout(&test, 2);
    assert_eq!(test.names("Machine"), machines);
    test.finish();
}
