//! Single cases. `tests/old_versions/round_trips.rs` has the properties.

use serde_json::{Value, json};

use super::convert;
use crate::names::annotation::CONVERSION_DATA;

fn object(version: &str, kind: &str, yaml: &str) -> Value {
    let group = match kind {
        "KubeadmConfig" => "bootstrap.cluster.x-k8s.io",
        "IPAddressClaim" => "ipam.cluster.x-k8s.io",
        _ => "cluster.x-k8s.io",
    };
    let mut object =
        json!({"apiVersion": format!("{group}/{version}"), "kind": kind, "metadata": {"namespace": "n"}});
    json_patch::merge(&mut object, &serde_saphyr::from_str(yaml).unwrap());
    object
}

fn to(version: &str, object: &Value) -> Value {
    let (group, _) = object["apiVersion"].as_str().unwrap().split_once('/').unwrap();
    convert(object.clone(), &format!("{group}/{version}"), &|_, kind| format!("v{}", kind.len())).unwrap()
}

#[track_caller]
fn assert_converts_to_current(kind: &str, old: &str, current: &str) {
    assert_eq!(to("v1beta2", &object("v1beta1", kind, old)), object("v1beta2", kind, current));
}

#[test]
fn an_old_provider_sees_the_old_status_and_references_with_versions() {
    let machine = "
        spec:
          infrastructureRef: {apiGroup: example.com, kind: Host, name: a}
          deletion: {nodeDrainTimeoutSeconds: 3600}
        status:
          phase: Updating
          nodeRef: {name: b}
          initialization: {infrastructureProvisioned: true}
          conditions: [{type: New}]
          deprecated: {v1beta1: {conditions: [{type: Old}], failureReason: Full}}";
    let seen = "
        spec:
          infrastructureRef: {apiVersion: example.com/v4, kind: Host, name: a, namespace: 'n'}
          nodeDrainTimeout: 1h0m0s
        status:
          phase: Running
          nodeRef: {apiVersion: v1, kind: Node, name: b}
          bootstrapReady: false
          infrastructureReady: true
          conditions: [{type: Old}]
          failureReason: Full
          v1beta2: {conditions: [{type: New}]}";
    let mut old = to("v1beta1", &object("v1beta2", "Machine", machine));
    assert!(old["metadata"].as_object_mut().unwrap().remove("annotations").is_some());
    assert_eq!(old, object("v1beta1", "Machine", seen));
}

#[test]
fn empty_values_that_the_current_schema_refuses_are_dropped_and_those_that_mean_something_are_kept() {
    assert_converts_to_current(
        "Cluster",
        "spec: {paused: false, controlPlaneEndpoint: {host: '', port: 0}, topology: {class: a, variables: [], workers: {}}}",
        "spec: {topology: {classRef: {name: a}}}",
    );
    assert_converts_to_current(
        "MachinePool",
        "spec: {replicas: 0, template: {metadata: {labels: {}}, spec: {bootstrap: {dataSecretName: ''}}}}",
        "spec: {replicas: 0, template: {spec: {bootstrap: {dataSecretName: ''}}}}",
    );
    assert_converts_to_current(
        "KubeadmConfig",
        "spec: {initConfiguration: {}, joinConfiguration: {controlPlane: {}, nodeRegistration: {taints: []}}}",
        "spec: {joinConfiguration: {controlPlane: {}, nodeRegistration: {taints: []}}}",
    );
    assert_converts_to_current(
        "MachineDeployment",
        "spec: {selector: {matchLabels: {}}}",
        "spec: {selector: {}}",
    );
    assert_converts_to_current("MachineSet", "{}", "{}");
}

#[test]
fn durations_become_whole_seconds() {
    for (text, seconds) in [
        ("0", 0),
        ("90s", 90),
        ("1.5h", 5400),
        ("1.5h30m", 7200),
        (".5m", 30),
        ("1s1m", 61),
        ("-1m", -60),
        ("1999ms", 1),
        ("999999h", i32::MAX),
    ] {
        let current = format!("spec: {{checks: {{nodeStartupTimeoutSeconds: {seconds}}}}}");
        assert_converts_to_current(
            "MachineHealthCheck",
            &format!("spec: {{nodeStartupTimeout: '{text}'}}"),
            &current,
        );
    }
    let check = object("v1beta1", "MachineHealthCheck", "spec: {unhealthyConditions: [{timeout: '300'}]}");
    let error = convert(check, "cluster.x-k8s.io/v1beta2", &|_, _| String::new()).unwrap_err();
    assert_eq!(error, r#"spec.unhealthyConditions[0].timeout: "300" is not a duration such as 1m30s"#);
}

#[test]
fn arguments_are_sorted_and_one_timeout_serves_init_and_join() {
    assert_converts_to_current(
        "KubeadmConfig",
        "spec: {clusterConfiguration: {apiServer: {timeoutForControlPlane: 1m, extraArgs: {b: '', a: x}}}}",
        "
        spec:
          clusterConfiguration: {apiServer: {extraArgs: [{name: a, value: x}, {name: b, value: ''}]}}
          initConfiguration: {timeouts: {controlPlaneComponentHealthCheckSeconds: 60}}
          joinConfiguration: {timeouts: {controlPlaneComponentHealthCheckSeconds: 60}}",
    );
}

#[test]
fn an_edit_keeps_what_the_old_client_could_not_see() {
    let machine = |version: &str| {
        format!("{{spec: {{version: {version}, minReadySeconds: 5}}, status: {{phase: Updating}}}}")
    };
    let mut old = to("v1beta1", &object("v1beta2", "Machine", &machine("v1.33.0")));
    old["spec"]["version"] = "v1.34.0".into();
    assert_eq!(to("v1beta2", &old), object("v1beta2", "Machine", &machine("v1.34.0")));
}

#[test]
fn damaged_conversion_data_is_ignored() {
    for conversion_data in ["{", "[]", r#"{"spec": {"minReadySeconds": "soon"}}"#, r#"{"spec": 3}"#] {
        let mut old = object("v1beta1", "Machine", "spec: {version: v1.34.0}");
        old["metadata"]["annotations"] = json!({CONVERSION_DATA: conversion_data});
        assert_eq!(to("v1beta2", &old), object("v1beta2", "Machine", "spec: {version: v1.34.0}"));
    }
}

#[test]
fn a_large_object_stays_within_the_limit_on_annotations_and_loses_nothing() {
    let mut config =
        object("v1beta2", "KubeadmConfig", "spec: {initConfiguration: {timeouts: {discoverySeconds: 9}}}");
    config["spec"]["files"] =
        vec![json!({"path": "/a", "append": false, "content": "x".repeat(10_000)}); 40].into();
    let old = to("v1beta1", &config);
    assert!(old["metadata"].to_string().len() < 256 << 10);
    assert_eq!(to("v1beta2", &old), config);
}

#[test]
fn the_oldest_claims_name_their_cluster_in_a_label() {
    let claim = object("v1beta1", "IPAddressClaim", "spec: {clusterName: a}");
    let oldest = to("v1alpha1", &claim);
    assert_eq!(oldest["metadata"]["labels"], json!({"cluster.x-k8s.io/cluster-name": "a"}));
    assert_eq!(to("v1beta1", &oldest), claim);
}

#[test]
fn an_annotation_over_the_size_limit_is_ignored() {
    let converted = |padding: usize| {
        let conversion_data = json!({"spec": {"minReadySeconds": 7, "version": "v".repeat(padding)}});
        let mut machine = object("v1beta1", "Machine", "spec: {clusterName: a}");
        machine["metadata"]["annotations"] = json!({CONVERSION_DATA: conversion_data.to_string()});
        to("v1beta2", &machine)["spec"]["minReadySeconds"].take()
    };
    assert_eq!([converted(1), converted(256 << 10)], [json!(7), Value::Null]);
}
