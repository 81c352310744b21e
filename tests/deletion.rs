//! Every way in which a deletion can arrive, against the real garbage collector and namespace controller.

mod long;

use std::process::Command;

use capstan_api::names::{annotation, label};
use serde_json::{Value, json};

use crate::drain::{budget, run_pod};
use crate::machine::running_machine;
use crate::support::fixtures::{apply_cluster, hosted_cluster};
use crate::support::provider::reference;
use crate::support::{Test, eventually, management};

const CONTROLLERS: &str = "cluster,machine,machineset,machinedeployment";
const PROVIDER_FINALIZER: &str = "test.cluster.x-k8s.io/teardown";

/// Starts the manager, with the guard's webhooks in force for `namespace`.
fn guard(test: &mut Test, namespace: &str) {
    let service = json!({"namespace": "$NAMESPACE", "name": "hooks", "port": 9443});
    let mut webhooks = capstan_sandbox::guard_webhooks(&service).unwrap();
    for webhook in &mut webhooks {
        webhook["namespaceSelector"] = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
    }
    for (kind, webhooks) in [("Mutating", Vec::new()), ("Validating", webhooks)] {
        test.apply(json!({
            "apiVersion": "admissionregistration.k8s.io/v1", "kind": format!("{kind}WebhookConfiguration"),
            "metadata": {"name": "$NAMESPACE"}, "webhooks": webhooks,
        }));
    }
    test.manager.start();
    let gone =
        json!({"apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster", "name": "gone", "uid": "1"});
    // The guard lets a dry run pass. A probe that is stored has no owner left, so the garbage collector deletes it.
    let probe = json!({"metadata": {"generateName": "probe-", "labels": {label::CLUSTER_NAME: "gone"}, "ownerReferences": [gone]}});
    let path = format!("/api/v1/namespaces/{namespace}/secrets");
    eventually(|| match management().request("POST", &path, "application/json", &probe) {
        Err((403, message)) if message.contains("there is no Cluster gone") => Ok(()),
        other => Err(format!("the API server to call the guard, after {other:?}")),
    });
}

fn start() -> Test {
    let mut test = crate::support::webhooks::prepare(CONTROLLERS);
    let namespace = test.namespace.clone();
    guard(&mut test, &namespace);
    test
}

fn delete_with(test: &Test, object: &str, policy: &str) -> Result<Value, (u16, String)> {
    management().request(
        "DELETE",
        &test.path(object),
        "application/json",
        &json!({"propagationPolicy": policy}),
    )
}

fn set_finalizers(test: &Test, object: &str, finalizers: &[&str]) {
    test.patch(object, json!({"metadata": {"finalizers": finalizers}}));
}

fn wait_deleting(test: &Test, object: &str) {
    test.wait(object, |found| found["metadata"]["deletionTimestamp"].is_string());
}

#[track_caller]
fn assert_untouched(test: &Test, objects: &[&str]) {
    for object in objects {
        assert_eq!(test.get(object)["metadata"]["deletionTimestamp"], Value::Null, "{object}");
    }
}

/// A reference to `object` as its controller would set it.
fn owned_by(test: &Test, object: &str) -> Value {
    let owner = test.get(object);
    json!([{
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "controller": true, "blockOwnerDeletion": true,
        "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"],
    }])
}

/// Cluster `demo` with Machine `a`. Its provider's objects have finalizers, and its control plane owns a CA.
fn whole_cluster(test: &Test) {
    test.provide("InfraCluster/demo", json!({}));
    test.provision("InfraCluster/demo");
    hosted_cluster(test);
    let references = json!({
        "infrastructureRef": reference("InfraCluster/demo"), "controlPlaneRef": reference("HostedControlPlane/demo"),
    });
    apply_cluster(test, "demo", references);
    running_machine(test, "a");
    for part in ["InfraMachine/a", "HostedControlPlane/demo", "InfraCluster/demo"] {
        test.wait(part, |found| found["metadata"]["ownerReferences"].is_array());
        set_finalizers(test, part, &[PROVIDER_FINALIZER]);
    }
    let owners = owned_by(test, "HostedControlPlane/demo");
    let metadata =
        json!({"name": "demo-ca", "labels": {label::CLUSTER_NAME: "demo"}, "ownerReferences": owners});
    test.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata}));
}

/// Plays the provider of [`whole_cluster`], and checks that nothing goes before its turn. `kept` go after them all.
fn assert_deleted_in_order(test: &Test, settle: impl Fn(), kept: &[&str]) {
    let order = ["InfraMachine/a", "HostedControlPlane/demo", "InfraCluster/demo"];
    for (position, part) in order.iter().enumerate() {
        wait_deleting(test, part);
        settle();
        assert_untouched(test, &order[position + 1..]);
        assert_untouched(test, kept);
        set_finalizers(test, part, &[]);
    }
    test.wait_gone("Cluster/demo");
    kept.iter().for_each(|object| test.wait_gone(object));
}

#[test]
fn a_foreground_deletion_of_a_machine_or_a_deployment_waits_for_the_drain() {
    let test = start();
    hosted_cluster(&test);
    running_machine(&test, "a");
    let template = test.worker_template("demo", "small");
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "MachineDeployment", "metadata": {"name": "web"},
        "spec": {"clusterName": "demo", "replicas": 3, "selector": {"matchLabels": {"role": "worker"}}, "template": template},
    }));
    test.provision_until("MachineDeployment/web", |found| found["status"]["availableReplicas"] == 3);
    test.wait("ServiceAccount/default", |_| true);
    let machines = test.names("Machine");
    for name in &machines {
        run_pod(&test, name, |pod| {
            pod["metadata"]["labels"]["app"] = "guarded".into();
            pod["spec"]["nodeName"] = test.node_name(name).into();
        });
    }
    budget(&test, "quorum", "guarded", 0);
    let parts: Vec<String> = ["InfraMachine", "BootstrapConfig"]
        .iter()
        .flat_map(|kind| test.names(kind).into_iter().map(move |name| format!("{kind}/{name}")))
        .collect();
    assert_eq!(parts.len(), 7);

    for object in ["Machine/a", "MachineDeployment/web"] {
        delete_with(&test, object, "Foreground").unwrap();
    }
    for name in &machines {
        test.wait_condition(&format!("Machine/{name}"), "Deleting", "DrainingNode");
    }
    test.settle();
    assert_untouched(&test, &Vec::from_iter(parts.iter().map(String::as_str)));

    budget(&test, "quorum", "guarded", 4);
    test.wait_gone("Machine/a");
    test.wait_gone("MachineDeployment/web");
    for kind in ["Machine", "InfraMachine", "BootstrapConfig", "Pod"] {
        assert_eq!(test.names(kind), [""; 0], "{kind}");
    }
    test.finish();
}

#[test]
fn a_foreground_deletion_of_a_cluster_takes_the_hosts_first_and_the_keys_last() {
    let test = start();
    whole_cluster(&test);
    // The pause leaves the collector to itself, as an outage of the controllers would.
    test.patch("Cluster/demo", json!({"spec": {"paused": true}}));
    test.wait_condition("Cluster/demo", "Paused", "True");
    delete_with(&test, "Cluster/demo", "Foreground").unwrap();
    test.settle();
    assert_untouched(&test, &["InfraMachine/a", "HostedControlPlane/demo", "InfraCluster/demo"]);
    test.patch("Cluster/demo", json!({"spec": {"paused": false}}));
    assert_deleted_in_order(&test, || test.settle(), &["Secret/demo-ca"]);
    test.finish();
}

#[test]
fn the_keys_of_another_providers_control_plane_outlive_it_until_the_cluster_goes() {
    let test = start();
    whole_cluster(&test);
    delete_with(&test, "HostedControlPlane/demo", "Foreground").unwrap();
    test.wait_field("HostedControlPlane/demo", "/metadata/finalizers", json!([PROVIDER_FINALIZER]));
    set_finalizers(&test, "HostedControlPlane/demo", &[]);
    test.wait("Secret/demo-ca", |key| {
        key["metadata"]["ownerReferences"].as_array().unwrap().iter().all(|owner| owner["kind"] == "Cluster")
    });

    set_finalizers(&test, "InfraMachine/a", &[]);
    set_finalizers(&test, "InfraCluster/demo", &[]);
    test.delete("Cluster/demo");
    test.wait_gone("Secret/demo-ca");
    test.finish();
}

/// Another namespace, in which the manager has its rights as a release with `watchNamespace` has.
fn tenant_of(home: &Test) -> Test {
    let tenant = Test::within(management(), &format!("{}-tenant", home.namespace));
    for role in ["manager-fleet", "manager-providers"] {
        tenant.apply(json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "RoleBinding", "metadata": {"name": role},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": "capi-manager", "namespace": home.namespace}],
        }));
    }
    tenant
}

#[test]
fn a_namespace_keeps_what_its_clusters_need_until_they_are_gone() {
    let mut home = crate::support::webhooks::prepare(CONTROLLERS);
    let tenant = tenant_of(&home);
    home.manager.flags[0] = format!("--namespace={}", tenant.namespace);
    guard(&mut home, &tenant.namespace);
    whole_cluster(&tenant);
    tenant.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "cloud-credentials"}}));

    let namespace = format!("Namespace/{}", tenant.namespace);
    tenant.delete(&namespace);
    // The namespace controller reports when it has been through every kind.
    tenant.wait(&namespace, |found| found["status"]["conditions"].is_array());
    let kept =
        ["Secret/demo-ca", "Secret/demo-kubeconfig", "Secret/cloud-credentials", "RoleBinding/manager-fleet"];
    assert_deleted_in_order(&tenant, || home.settle(), &kept);
    tenant.wait_gone(&namespace);
    // The restart at the end needs its rights back.
    tenant_of(&home);
    home.finish();
}

#[test]
fn deleting_a_whole_manifest_ends_and_one_of_a_single_machine_waits_for_its_drain() {
    let test = start();
    whole_cluster(&test);
    running_machine(&test, "b");
    test.wait("ServiceAccount/default", |_| true);
    run_pod(&test, "guarded", |pod| pod["spec"]["nodeName"] = test.node_name("b").into());
    budget(&test, "quorum", "guarded", 0);
    let delete_manifest = |objects: &[&str]| {
        let file = management().scratch.join(format!("{}-manifest.json", test.namespace));
        let items: Vec<Value> = objects.iter().map(|object| test.get(object)).collect();
        std::fs::write(&file, json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string())
            .unwrap();
        let mut kubectl = Command::new(management().bin_dir.join("kubectl"));
        kubectl.args(["delete", "--wait=false", "--kubeconfig"]).arg(&management().kubeconfig);
        let output = kubectl.arg("--filename").arg(file).env("HOME", &management().scratch).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };

    let errors = delete_manifest(&["InfraMachine/b", "Machine/b"]);
    assert!(errors.contains("would destroy the host of Machine b before its Node is drained"), "{errors}");
    test.wait_condition("Machine/b", "Deleting", "DrainingNode");
    assert_untouched(&test, &["InfraMachine/b"]);
    budget(&test, "quorum", "guarded", 1);
    test.wait_gone("InfraMachine/b");

    let hook = format!("{}/backup", annotation::PRE_TERMINATE_HOOK_PREFIX);
    test.patch("Machine/a", json!({"metadata": {"annotations": {annotation::EXCLUDE_DRAIN: "", &hook: ""}}}));
    let errors = delete_manifest(&["InfraMachine/a", "InfraCluster/demo"]);
    assert!(errors.contains(&format!("before its hook {hook}")), "{errors}");
    assert!(errors.contains("Cluster demo runs on it"), "{errors}");
    assert_untouched(&test, &["InfraMachine/a", "InfraCluster/demo"]);
    test.patch("Machine/a", json!({"metadata": {"annotations": {&hook: null}}}));

    let parts = ["HostedControlPlane/demo", "InfraCluster/demo", "InfraMachine/a"];
    assert_eq!(delete_manifest(&[parts[0], "Cluster/demo", parts[1], parts[2], "Machine/a"]), "");
    parts.iter().for_each(|part| set_finalizers(&test, part, &[]));
    test.wait_gone("Cluster/demo");
    test.wait_gone("Secret/demo-ca");
    test.finish();
}

#[test]
fn requests_that_would_destroy_hosts_against_their_senders_intent_are_refused() {
    let test = start();
    whole_cluster(&test);
    for object in ["Cluster/demo", "Machine/a"] {
        let (_, message) = delete_with(&test, object, "Orphan").unwrap_err();
        assert!(message.contains("destroys its hosts, even with --cascade=orphan"), "{message}");
    }

    let restore = |owners: &Value| {
        let metadata =
            json!({"name": "restored", "labels": {label::CLUSTER_NAME: "demo"}, "ownerReferences": owners});
        test.try_apply(
            json!({"apiVersion": "test.cluster.x-k8s.io/v1", "kind": "InfraMachine", "metadata": metadata}),
        )
    };
    let mut owners = owned_by(&test, "Machine/a");
    owners[0]["uid"] = "from-the-backup".into();
    assert!(restore(&owners).unwrap_err().1.contains("remove its metadata.ownerReferences"));
    restore(&owned_by(&test, "Machine/a")).unwrap();

    // The user has the last word.
    delete_with(&test, "InfraMachine/a", "Background").unwrap_err();
    test.patch("Machine/a", json!({"metadata": {"annotations": {annotation::EXCLUDE_DRAIN: ""}}}));
    delete_with(&test, "InfraMachine/a", "Background").unwrap();
    // Once a Machine is gone, by whatever means, the collector takes what is left of it.
    test.patch("Cluster/demo", json!({"spec": {"paused": true}}));
    test.wait_condition("Machine/a", "Paused", "True");
    set_finalizers(&test, "Machine/a", &[]);
    test.delete("Machine/a");
    test.wait_gone("InfraMachine/restored");
    test.finish();
}

#[test]
fn a_resource_set_leaves_the_users_secrets_and_config_maps_however_it_is_deleted() {
    use crate::resource_set::{apply_cluster, apply_payload, apply_set};

    let mut test = crate::support::webhooks::prepare("clusterresourceset");
    let namespace = test.namespace.clone();
    guard(&mut test, &namespace);
    apply_cluster(&test, "demo");
    let (set, resources) = ("ClusterResourceSet/add-ons", ["ConfigMap/listed", "Secret/no-longer-listed"]);
    resources.iter().for_each(|resource| apply_payload(&test, resource, &[]));
    for policy in ["Background", "Foreground"] {
        apply_set(&test, "ApplyOnce", &resources);
        for resource in resources {
            test.wait(resource, |found| found["metadata"]["ownerReferences"].is_array());
        }
        apply_set(&test, "ApplyOnce", &resources[..1]);
        delete_with(&test, set, policy).unwrap();
        test.wait_gone(set);
        for resource in resources {
            assert_eq!(test.get(resource)["metadata"]["ownerReferences"], Value::Null, "{policy}");
        }
    }
    test.finish();
}
