//! Clusters that are built from a ClusterClass, with the scripted provider.

mod class_changes;
mod empty_lists;
mod removed_version;
mod rotation;
mod upgrades;

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use crate::support::provider::GROUP;
use crate::support::{Test, condition, eventually};

pub const CLUSTER: &str = "Cluster/demo";
pub const CLASS: &str = "ClusterClass/class";
pub const CONTROLLERS: &str = "cluster,topology,machine,machineset,machinedeployment";
const RECONCILED: &str = "TopologyReconciled";

pub fn template_ref(kind: &str) -> Value {
    json!({"templateRef": {"apiVersion": format!("{GROUP}/v1"), "kind": kind, "name": "base"}})
}

/// A patch of every template of this kind that workers of the class `worker` use.
pub fn worker_patch(kind: &str, steps: Value) -> Value {
    let uses = json!({"machineDeploymentClass": {"names": ["worker"]}});
    let selector = json!({"apiVersion": format!("{GROUP}/v1"), "kind": kind, "matchResources": uses});
    json!({"name": kind, "definitions": [{"selector": selector, "jsonPatches": steps}]})
}

/// Makes templates named `base`, and returns [`CLASS`], not yet applied. It has a hosted control plane, and the
/// deployment class `worker`, whose hosts get the variable `size`.
pub fn class(test: &Test) -> Value {
    for kind in ["InfraCluster", "HostedControlPlane", "InfraMachine", "InfraMachinePool", "BootstrapConfig"]
    {
        test.provide(&format!("{kind}Template/base"), json!({"template": {"spec": {"from": "base"}}}));
    }
    let worker = json!({
        "class": "worker",
        "bootstrap": template_ref("BootstrapConfigTemplate"),
        "infrastructure": template_ref("InfraMachineTemplate"),
    });
    let size = json!([{"op": "add", "path": "/spec/template/spec/size", "valueFrom": {"variable": "size"}}]);
    let schema = json!({"openAPIV3Schema": {"type": "string", "default": "small"}});
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "ClusterClass",
        "metadata": {"name": "class"},
        "spec": {
            "infrastructure": template_ref("InfraClusterTemplate"),
            "controlPlane": template_ref("HostedControlPlaneTemplate"),
            "workers": {"machineDeployments": [worker]},
            "variables": [{"name": "size", "required": false, "schema": schema}],
            "patches": [worker_patch("InfraMachineTemplate", size)],
        },
    })
}

/// [`CLUSTER`] at v1.33.0, with a deployment of one Machine for each of `groups`.
pub fn cluster(groups: &[&str]) -> Value {
    let mut topology = json!({"classRef": {"name": "class"}, "version": "v1.33.0"});
    if !groups.is_empty() {
        let groups = groups.iter().map(|name| json!({"class": "worker", "name": name, "replicas": 1}));
        topology["workers"] = json!({"machineDeployments": Vec::from_iter(groups)});
    }
    json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "metadata": {"name": "demo"}, "spec": {"topology": topology}})
}

/// `Kind/name` of what the Cluster's `infrastructureRef` or `controlPlaneRef` names, once that exists.
pub fn referent(test: &Test, field: &str) -> String {
    let cluster = test.wait(CLUSTER, |cluster| cluster["spec"][field].is_object());
    let object = named(&cluster["spec"][field]);
    test.wait(&object, |_| true);
    object
}

pub fn named(reference: &Value) -> String {
    format!("{}/{}", reference["kind"].as_str().unwrap(), reference["name"].as_str().unwrap())
}

/// `Kind/name` of the deployment that has this name in the topology, once it exists.
pub fn deployment(test: &Test, group: &str) -> String {
    eventually(|| {
        let mut all = test.list("MachineDeployment").into_iter();
        let found =
            all.find(|it| it["metadata"]["labels"][label::TOPOLOGY_DEPLOYMENT] == group).ok_or(group)?;
        Ok(format!("MachineDeployment/{}", found["metadata"]["name"].as_str().unwrap()))
    })
}

/// Plays the providers until the control plane runs its version and every Machine is up to date and ready.
pub fn bring_up(test: &Test, machines: usize) {
    test.connect_workload("demo");
    test.provision(&referent(test, "infrastructureRef"));
    let control_plane = referent(test, "controlPlaneRef");
    test.provision(&control_plane);
    test.patch_status(&control_plane, json!({"version": test.get(&control_plane)["spec"]["version"]}));
    settle_workers(test, machines);
}

pub fn settle_workers(test: &Test, machines: usize) {
    test.provision_until(CLUSTER, |cluster| {
        let (workers, reconciled) = (&cluster["status"]["workers"], condition(cluster, RECONCILED));
        ["replicas", "readyReplicas", "upToDateReplicas"]
            .iter()
            .all(|count| workers[count].as_u64().unwrap_or(0) == machines as u64)
            && reconciled["status"] == "True"
            && reconciled["observedGeneration"] == cluster["metadata"]["generation"]
            && condition(cluster, "RollingOut")["status"] == "False"
    });
}

fn edit_topology(test: &Test, patch: Value) {
    test.patch(CLUSTER, json!({"spec": {"topology": patch}}));
}

fn hosts_template(test: &Test, deployment: &str) -> String {
    named(&test.get(deployment)["spec"]["template"]["spec"]["infrastructureRef"])
}

fn wait_for_message(test: &Test, words: &str) {
    test.wait(CLUSTER, |cluster| condition(cluster, RECONCILED)["message"].to_string().contains(words));
}

fn created(test: &Test, resource: &str) -> usize {
    test.writes()
        .iter()
        .filter(|it| it.starts_with(&format!("patch {resource} ")) && it.ends_with("201"))
        .count()
}

#[test]
fn a_topology_is_built_follows_its_variables_and_class_and_cleans_up() {
    let test = Test::start(CONTROLLERS);
    test.apply(cluster(&["a", "b"]));
    test.wait_condition(CLUSTER, RECONCILED, "ClusterClassNotReconciled");
    test.apply(class(&test));
    bring_up(&test, 2);
    test.wait_condition(CLUSTER, "Available", "True");
    assert_eq!(
        test.get(CLUSTER)["spec"]["topology"]["variables"],
        json!([{"name": "size", "value": "small"}])
    );
    let (a, b) = (deployment(&test, "a"), deployment(&test, "b"));
    let (old, other) = (hosts_template(&test, &a), hosts_template(&test, &b));
    assert_eq!(test.get(&old)["spec"]["template"]["spec"], json!({"from": "base", "size": "small"}));

    let overrides = json!({"overrides": [{"name": "size", "value": "large"}]});
    let mut groups = cluster(&["a", "b"])["spec"]["topology"]["workers"].take();
    groups["machineDeployments"][0]["variables"] = overrides;
    edit_topology(&test, json!({"workers": groups}));
    test.provision_until(&a, |_| test.try_get(&old).is_none());
    settle_workers(&test, 2);
    assert_eq!(test.get(&hosts_template(&test, &a))["spec"]["template"]["spec"]["size"], "large");
    assert_eq!((hosts_template(&test, &b), created(&test, "machines")), (other.clone(), 3));

    // Neither labels nor an object that is no template take new Machines.
    test.patch("InfraMachineTemplate/base", json!({"metadata": {"labels": {"team": "red"}}}));
    test.wait_field(&other, "/metadata/labels/team", "red");
    test.patch(
        "InfraClusterTemplate/base",
        json!({"spec": {"template": {"spec": {"from": null, "region": "north"}}}}),
    );
    test.wait_field(&referent(&test, "infrastructureRef"), "/spec", json!({"region": "north"}));

    test.patch(&b, json!({"spec": {"replicas": 0}}));
    test.wait_field(&b, "/spec/replicas", 1);
    edit_topology(&test, json!({"workers": null}));
    [&a, &b].iter().for_each(|it| test.wait_gone(it));
    for kind in ["InfraMachineTemplate", "BootstrapConfigTemplate"] {
        assert_eq!(test.wait_count(kind, 1)[0]["metadata"]["name"], "base");
    }
    test.delete(CLUSTER);
    test.wait_gone(CLUSTER);
    assert_eq!([test.names("InfraCluster"), test.names("HostedControlPlane")], [[""; 0]; 2]);
    test.finish();
}

#[test]
fn an_upgrade_with_more_workers_a_new_group_and_a_new_domain_replaces_each_machine_once() {
    let test = Test::start(CONTROLLERS);
    test.apply(class(&test));
    test.apply(cluster(&["a"]));
    bring_up(&test, 1);
    let (a, control_plane) = (deployment(&test, "a"), referent(&test, "controlPlaneRef"));
    let (before, hook) = (test.get(&a)["spec"].take(), "before-upgrade.hook.cluster.cluster.x-k8s.io/backup");

    let mut groups = cluster(&["a", "new"])["spec"]["topology"]["workers"].take();
    groups["machineDeployments"][0]["replicas"] = 2.into();
    groups["machineDeployments"][0]["failureDomain"] = "north".into();
    let topology = json!({"version": "v1.34.3", "workers": groups});
    test.patch(CLUSTER, json!({"metadata": {"annotations": {hook: ""}}, "spec": {"topology": topology}}));
    test.wait_condition(CLUSTER, RECONCILED, "LifecycleHookBlocking");
    test.wait_field(CLUSTER, "/status/controlPlane/upgradePlan", json!([{"version": "v1.34.3"}]));
    assert_eq!(test.get(&control_plane)["spec"]["version"], "v1.33.0");

    test.patch(CLUSTER, json!({"metadata": {"annotations": {hook: null}}}));
    test.wait_field(&control_plane, "/spec/version", "v1.34.3");
    test.wait_condition(CLUSTER, RECONCILED, "ClusterUpgrading");
    test.settle();
    assert_eq!((test.get(&a)["spec"].take(), test.names("MachineDeployment").len()), (before, 1));

    test.patch_status(&control_plane, json!({"version": "v1.34.3"}));
    settle_workers(&test, 3);
    assert_eq!((created(&test, "machinesets"), created(&test, "machines")), (3, 4));
    assert!(test.list("Machine").iter().all(|machine| machine["spec"]["version"] == "v1.34.3"));
    assert!(test.get(CLUSTER)["metadata"]["annotations"][annotation::UPGRADE_STEP].is_null());
    test.finish();
}

#[test]
fn health_checks_have_a_live_owner_through_creation_change_and_restore() {
    let mut test = Test::start("topology,machinehealthcheck");
    let mut class = class(&test);
    let check = json!({"checks": {"nodeStartupTimeoutSeconds": 60}});
    class["spec"]["controlPlane"]["healthCheck"] = check.clone();
    class["spec"]["controlPlane"]["machineInfrastructure"] = template_ref("InfraMachineTemplate");
    class["spec"]["workers"]["machineDeployments"][0]["healthCheck"] = check;
    test.apply(&class);
    test.apply(cluster(&["a"]));
    let assert_owned = |test: &Test, seconds: i32| {
        let uid = test.get(CLUSTER)["metadata"]["uid"].take();
        for target in [referent(test, "controlPlaneRef"), deployment(test, "a")] {
            test.wait(&format!("MachineHealthCheck/{}", target.split_once('/').unwrap().1), |check| {
                let owners = check["metadata"]["ownerReferences"].as_array().unwrap();
                check["spec"]["checks"]["nodeStartupTimeoutSeconds"] == seconds
                    && owners.len() == 1
                    && owners[0]["uid"] == uid
            });
        }
    };
    assert_owned(&test, 60);
    test.assert_quiet();
    test.apply(class.to_string().replace(":60", ":90"));
    assert_owned(&test, 90);

    // A restore keeps specs and names, and loses UIDs and statuses.
    test.manager.kill();
    let restored = [CLUSTER.to_owned(), referent(&test, "controlPlaneRef"), deployment(&test, "a")];
    let copies = restored.each_ref().map(|object| test.get(object));
    let dependents = [
        "InfraCluster",
        "HostedControlPlane",
        "MachineDeployment",
        "MachineHealthCheck",
        "InfraMachineTemplate",
        "BootstrapConfigTemplate",
    ];
    for object in dependents
        .iter()
        .flat_map(|kind| test.names(kind).into_iter().map(move |name| format!("{kind}/{name}")))
    {
        test.patch(&object, json!({"metadata": {"ownerReferences": null}}));
    }
    let restore = |test: &Test, copy: &Value| {
        let metadata = json!({"name": copy["metadata"]["name"], "labels": copy["metadata"]["labels"]});
        test.apply(json!({"apiVersion": copy["apiVersion"], "kind": copy["kind"], "metadata": metadata, "spec": copy["spec"]}));
    };
    restored.iter().for_each(|object| test.delete(object));
    restore(&test, &copies[0]);
    test.manager.start();
    wait_for_message(&test, "does not exist: restore it");
    restore(&test, &copies[2]);
    restore(&test, &copies[1]);
    test.wait_condition(CLUSTER, RECONCILED, "True");
    assert_owned(&test, 90);
    assert_eq!(
        ["hostedcontrolplanes", "machinedeployments", "inframachinetemplates"].map(|it| created(&test, it)),
        [1, 1, 2]
    );

    edit_topology(&test, json!({"controlPlane": {"healthCheck": {"enabled": false}}}));
    test.wait_count("MachineHealthCheck", 1);
    test.finish();
}

#[test]
fn a_pool_has_objects_that_are_edited_in_place() {
    let test = Test::start("cluster,topology,machinepool");
    let mut class = class(&test);
    let pool = json!({"class": "spot", "bootstrap": template_ref("BootstrapConfigTemplate"), "infrastructure": template_ref("InfraMachinePoolTemplate")});
    class["spec"]["workers"]["machinePools"] = json!([pool]);
    test.apply(class);
    let mut cluster = cluster(&[]);
    cluster["spec"]["topology"]["workers"] =
        json!({"machinePools": [{"class": "spot", "name": "p", "replicas": 2}]});
    test.apply(cluster);
    let pool = test.wait_count("MachinePool", 1).remove(0);
    let hosts = named(&pool["spec"]["template"]["spec"]["infrastructureRef"]);
    test.wait(&hosts, |it| it["metadata"]["ownerReferences"].as_array().unwrap().len() == 2);

    test.patch("InfraMachinePoolTemplate/base", json!({"spec": {"template": {"spec": {"from": "new"}}}}));
    test.wait_field(&hosts, "/spec/from", "new");
    edit_topology(&test, json!({"workers": null}));
    for kind in ["MachinePool", "InfraMachinePool", "BootstrapConfig"] {
        test.wait_count(kind, 0);
    }
    test.finish();
}

#[test]
fn a_fault_in_one_cluster_is_said_there_and_changes_nothing() {
    let mut test = Test::start("topology");
    let mut class = class(&test);
    test.apply(&class);
    test.apply(cluster(&["a"]));
    test.wait_condition(CLUSTER, RECONCILED, "True");
    let templates = test.names("InfraMachineTemplate");

    let step = json!([{"op": "replace", "path": "/spec/template/spec/absent", "value": "hunter2"}]);
    class["spec"]["patches"] = json!([worker_patch("InfraMachineTemplate", step)]);
    test.apply(&class);
    let failed = test.wait_condition(CLUSTER, RECONCILED, "ReconcileFailed");
    let expected = r#"Patch "InfraMachineTemplate" fails on InfraMachineTemplate base, at /spec/template/spec/absent: the template has no such field"#;
    assert_eq!((&failed["message"], test.names("InfraMachineTemplate")), (&json!(expected), templates));

    class["spec"]["patches"] = json!([{"name": "outside", "external": {"generatePatchesExtension": "a.b"}}]);
    test.apply(&class);
    wait_for_message(&test, "GeneratePatches handler a.b is not registered");

    // The API server has the last word on what a patch gives.
    let step = json!([{"op": "add", "path": "/spec/template/metadata/labels/a b", "value": "c"}]);
    let selector = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "InfraClusterTemplate", "matchResources": {"infrastructureCluster": true}});
    class["spec"]["patches"] =
        json!([{"name": "label", "definitions": [{"selector": selector, "jsonPatches": step}]}]);
    test.apply(&class);
    wait_for_message(&test, "metadata.labels: Invalid value");
    test.expect_error("metadata.labels");
    test.patch(CLASS, json!({"spec": {"patches": null}}));
    test.wait_condition(CLUSTER, RECONCILED, "True");
    test.finish();
}

#[test]
fn a_class_serves_clusters_in_another_namespace() {
    let (home, mut test) = (Test::prepare("topology", &[]), Test::prepare("topology", &[]));
    home.apply(class(&home));
    let mut cluster = cluster(&["a"]);
    cluster["spec"]["topology"]["classRef"]["namespace"] = home.namespace.as_str().into();
    cluster["metadata"]["labels"] = json!({label::WATCH_FILTER: test.namespace});
    test.apply(cluster);
    test.manager.flags.retain(|flag| !flag.starts_with("--namespace"));
    test.manager.flags.push(format!("--watch-filter={}", test.namespace));
    std::fs::write(&test.manager.kubeconfig, test.kubeconfig("everywhere")).unwrap();
    test.manager.start();
    test.wait_condition(CLUSTER, RECONCILED, "True");
    assert_eq!(
        test.get(&hosts_template(&test, &deployment(&test, "a")))["spec"]["template"]["spec"]["size"],
        "small"
    );
    assert_eq!(home.names("InfraMachineTemplate"), ["base"]);
    // A manager that sees the other tests' objects never comes to rest.
    test.manager.flags.push(format!("--namespace={}", home.namespace));
    test.manager.restart();
    test.finish();
    home.finish();
}

#[test]
fn workers_upgrade_in_order_as_many_at_a_time_as_allowed_and_up_to_a_hold() {
    let test = Test::start(CONTROLLERS);
    test.apply(class(&test));
    let names = ["a", "b", "c", "held", "last"];
    let mut cluster = cluster(&names);
    cluster["metadata"]["annotations"] = json!({annotation::UPGRADE_CONCURRENCY: "2"});
    cluster["spec"]["topology"]["workers"]["machineDeployments"][3]["metadata"] =
        json!({"annotations": {annotation::HOLD_UPGRADE_SEQUENCE: ""}});
    test.apply(cluster);
    bring_up(&test, 5);
    let upgraded = || {
        let is_upgraded = |name: &&str| {
            test.get(&deployment(&test, name))["spec"]["template"]["spec"]["version"] == "v1.34.3"
        };
        Vec::from_iter(names.into_iter().filter(is_upgraded))
    };

    edit_topology(&test, json!({"version": "v1.34.3"}));
    let control_plane = referent(&test, "controlPlaneRef");
    test.wait_field(&control_plane, "/spec/version", "v1.34.3");
    test.patch_status(&control_plane, json!({"version": "v1.34.3"}));
    wait_for_message(&test, "MachineDeployment b is upgrading");
    test.settle();
    assert_eq!(upgraded(), ["a", "b"]);
    test.provision_until(CLUSTER, |it| {
        condition(it, RECONCILED)["reason"] == "MachineDeploymentsUpgradeDeferred"
    });
    assert_eq!(upgraded(), ["a", "b", "c"]);

    edit_topology(&test, json!({"workers": self::cluster(&names)["spec"]["topology"]["workers"]}));
    settle_workers(&test, 5);
    assert_eq!(upgraded(), names);
    test.finish();
}

#[test]
fn a_lost_control_plane_is_not_made_again_while_the_workers_cannot_be_made() {
    let mut test = Test::start_without_webhooks("topology", &[]);
    test.apply(class(&test));
    let mut cluster = cluster(&["a"]);
    cluster["spec"]["topology"]["workers"]["machineDeployments"][0]["metadata"] =
        json!({"labels": {"a b": "c"}});
    test.apply(cluster);
    test.wait_condition(CLUSTER, RECONCILED, "ReconcileFailed");
    test.expect_error("metadata.labels");
    test.delete(&referent(&test, "controlPlaneRef"));
    wait_for_message(&test, "does not exist: restore it");
    assert_eq!(created(&test, "hostedcontrolplanes"), 1);
    test.finish();
}

#[test]
fn a_control_plane_that_is_lost_in_the_middle_of_a_reconcile_is_not_made_again() {
    let test = Test::start("topology");
    let mut class = class(&test);
    // Rendering this takes a while, and comes after the reconcile has first seen the control plane.
    let slow = r#"{{ if eq .size "large" }}{{ range until 200000 }}{{ end }}{{ end }}true"#;
    let step = json!({"op": "add", "path": "/spec/template/spec/slow", "valueFrom": {"template": slow}});
    let mut patch = worker_patch("InfraClusterTemplate", json!([step, step, step, step]));
    patch["definitions"][0]["selector"]["matchResources"] = json!({"infrastructureCluster": true});
    class["spec"]["patches"] = json!([patch]);
    test.apply(class);
    test.apply(cluster(&[]));
    test.wait_condition(CLUSTER, RECONCILED, "ReconcileSucceeded");
    let control_plane = referent(&test, "controlPlaneRef");
    edit_topology(&test, json!({"variables": [{"name": "size", "value": "large"}]}));
    std::thread::sleep(std::time::Duration::from_millis(100));
    test.delete(&control_plane);
    wait_for_message(&test, "does not exist: restore it");
    assert_eq!(created(&test, "hostedcontrolplanes"), 1);
    test.finish();
}
