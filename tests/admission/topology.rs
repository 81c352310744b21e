//! ClusterClasses and topologies, whose rules read other objects.

use super::*;
use crate::cluster_class::class;

fn cluster(class: Value) -> Value {
    let workers = json!({"machineDeployments": [{"class": "web", "name": "a"}]});
    object("Cluster", json!({"topology": {"classRef": class, "version": "1.34.3", "workers": workers}}))
}

fn try_delete(test: &Test, object: &str) -> Result<Value, (u16, String)> {
    management().request("DELETE", &test.path(object), "application/json", &json!({}))
}

#[test]
fn a_cluster_is_held_to_its_class_and_to_what_its_control_plane_runs() {
    let mut test = prepare("clusterclass");
    enforce(&mut test);
    let mut cluster = cluster(json!({"name": "a"}));
    assert_eq!(dry_run(&test, &cluster).unwrap()["spec"]["topology"]["variables"], Value::Null);
    test.apply(class("a"));
    cluster["spec"]["controlPlaneRef"] = reference("HostedControlPlane/demo");
    test.apply(&cluster);
    let stored = test.get("Cluster/demo");
    assert_eq!(stored["spec"]["topology"]["variables"], json!([{"name": "size", "value": 3}]));
    test.apply(&cluster);
    assert_eq!(test.get("Cluster/demo")["metadata"]["generation"], stored["metadata"]["generation"]);

    let edit = |topology: Value| try_patch(&test, "Cluster/demo", json!({"spec": {"topology": topology}}));
    let size = |value: Value| edit(json!({"variables": [{"name": "size", "value": value}]}));
    assert_refused(size("hunter2".into()), &["spec.topology.variables[size].value: must be a whole number"]);
    assert_refused(size(2.into()), &["must satisfy self >= oldSelf"]);
    size(4.into()).unwrap();

    let run = |version: &str| {
        let initialization = json!({"controlPlaneInitialized": true});
        test.patch_status(
            "HostedControlPlane/demo",
            json!({"versions": [{"version": version}], "initialization": initialization}),
        );
    };
    test.provide("HostedControlPlane/demo", json!({"version": "v1.34.3"}));
    run("v1.34.3");
    edit(json!({"version": "v1.35.99"})).unwrap();
    test.provide("HostedControlPlane/demo", json!({"version": "v1.35.99"}));
    assert_refused(edit(json!({"version": "v1.36.0"})), &["skips a minor version"]);
    edit(json!({"version": "v1.35.0"})).unwrap();
    run("v1.35.0");
    assert_refused(edit(json!({"version": "v1.34.3"})), &["the control plane has v1.35.0"]);

    let emptied = try_patch(&test, "ClusterClass/a", json!({"spec": {"workers": null}}));
    assert_refused(emptied, &["would break Cluster", "\"web\" is not among"]);
    assert_refused(try_delete(&test, "ClusterClass/a"), &["is used by Cluster", "/demo"]);
    test.apply(class("b"));
    edit(json!({"classRef": {"name": "b"}})).unwrap();
    try_delete(&test, "ClusterClass/a").unwrap();
    test.finish();
}

#[test]
fn a_class_is_kept_for_a_cluster_in_another_namespace() {
    let (mut test, tenant) = (prepare("clusterclass"), Test::prepare("*", &[]));
    // With the chart's rules everywhere, and a filter that keeps its controller from other tests' classes.
    test.apply(json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": "$NAMESPACE-everywhere"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "manager-fleet"},
        "subjects": [{"kind": "ServiceAccount", "name": "capi-manager", "namespace": "$NAMESPACE"}],
    }));
    test.manager.flags.retain(|flag| !flag.starts_with("--namespace"));
    test.manager.flags.push(format!("--watch-filter={}", test.namespace));
    enforce(&mut test);
    test.apply(class("shared"));
    tenant.apply(class("theirs"));

    let borrowing = dry_run(&test, &cluster(json!({"name": "theirs", "namespace": tenant.namespace})));
    assert_eq!(borrowing.unwrap()["spec"]["topology"]["variables"][0]["value"], 3);
    tenant.apply(cluster(json!({"name": "shared", "namespace": test.namespace})));
    assert_refused(
        try_delete(&test, "ClusterClass/shared"),
        &[&format!("Cluster {}/demo", tenant.namespace)],
    );
    tenant.delete("Cluster/demo");
    try_delete(&test, "ClusterClass/shared").unwrap();
    tenant.finish();
    test.finish();
}

#[test]
fn only_a_change_to_the_topology_needs_the_class_to_be_readable() {
    let mut test = prepare("clusterclass");
    enforce(&mut test);
    dry_run(&test, &cluster(json!({"name": "a", "namespace": "not-watched"}))).unwrap();
    test.apply(cluster(json!({"name": "a"})));
    test.assert_quiet();

    let binding = format!("RoleBinding/{}-capi-manager-manager-fleet", test.namespace);
    let subjects = test.get(&binding)["subjects"].take();
    test.patch(&binding, json!({"subjects": []}));
    let scale = |test: &Test| {
        let patch = json!({"spec": {"topology": {"controlPlane": {"replicas": 3}}}});
        try_patch(test, "Cluster/demo?dryRun=All", patch)
    };
    eventually(|| match scale(&test) {
        Err((500, message)) if message.contains("try again: reading ClusterClass") => Ok(()),
        other => Err(format!("a refusal, after {other:?}")),
    });
    let references = json!({"infrastructureRef": reference("InfraCluster/demo")});
    test.patch("Cluster/demo", json!({"metadata": {"annotations": {"a": "b"}}, "spec": references}));
    test.patch(&binding, json!({"subjects": subjects}));
    eventually(|| scale(&test).map_err(|(_, message)| message));
    test.finish();
}
