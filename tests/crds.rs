//! The generated CustomResourceDefinitions.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::provider::reference;
use crate::support::{Test, management};

/// The path and schema of every field below `schema`.
fn fields<'a>(path: &str, schema: &'a Value) -> Vec<(String, &'a Value)> {
    let mut found = schema.get("items").map(|item| fields(path, item)).unwrap_or_default();
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{path}.{name}");
        found.extend(fields(&path, field));
        found.push((path, field));
    }
    found
}

#[test]
fn every_field_has_a_description_that_helm_leaves_alone() {
    let mut undescribed = Vec::new();
    for crd in [capstan_api::crds(), capstan_api::local::crds()].concat() {
        let kind = crd["spec"]["names"]["kind"].as_str().unwrap();
        let root = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        for (path, field) in fields(kind, root).into_iter().chain([(kind.to_owned(), root)]) {
            match field["description"].as_str() {
                Some(text) => assert!(!text.contains("{{"), "{path} looks like a Helm template"),
                None if path == format!("{kind}.metadata") => {}
                None => undescribed.push(path),
            }
        }
    }
    assert!(undescribed.is_empty(), "no description: {undescribed:#?}");
}

#[test]
fn the_crds_folder_is_up_to_date() {
    let fresh = tempfile::tempdir().unwrap();
    crate::support::output(Command::new(crate::support::CAPSTAN).args(["crds", "--dir"]).arg(fresh.path()));
    let diff = Command::new("diff")
        .args(["-r", concat!(env!("CARGO_MANIFEST_DIR"), "/crds")])
        .arg(fresh.path())
        .output()
        .unwrap();
    assert!(diff.status.success(), "run `make crds`:\n{}", String::from_utf8_lossy(&diff.stdout));
}

#[test]
fn the_printed_yaml_reads_back_as_the_definitions() {
    let output = Command::new(env!("CARGO_BIN_EXE_capstan")).arg("crds").output().unwrap();
    assert!(output.status.success());
    let printed: Vec<Value> = serde_saphyr::from_multiple(str::from_utf8(&output.stdout).unwrap()).unwrap();
    assert!(printed == capstan_api::crds());
}

#[test]
fn kubectl_applies_the_folder_as_it_is() {
    let output = Command::new(management().bin_dir.join("kubectl"))
        .args(["apply", "--dry-run=server", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/crds")])
        .arg("--cache-dir")
        .arg(management().scratch.join("kubectl"))
        .env("KUBECONFIG", &management().kubeconfig)
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(String::from_utf8_lossy(&output.stdout).lines().count(), capstan_api::crds().len());
}

#[test]
fn the_api_server_defaults_and_checks_a_control_plane() {
    let test = Test::prepare_without_webhooks("*", &[]);
    let control_plane = |version: &str, replicas: Option<i32>| {
        let machine = json!({"spec": {"infrastructureRef": reference("InfraMachineTemplate/a")}});
        let mut spec = json!({"version": version, "machineTemplate": machine});
        if let Some(replicas) = replicas {
            spec["replicas"] = replicas.into();
        }
        let api_version = "controlplane.cluster.x-k8s.io/v1alpha1";
        json!({"apiVersion": api_version, "kind": "ControlPlane", "metadata": {"name": "a"}, "spec": spec})
    };
    test.apply(control_plane("v1.35.0-rc.1+vendor.2", None));
    let spec = &test.get("ControlPlane/a")["spec"];
    assert_eq!(spec["replicas"], 1);
    assert_eq!(spec["bootstrap"], json!({"apiGroup": "bootstrap.cluster.x-k8s.io", "kind": "KubeadmConfig"}));

    for (version, replicas, field) in
        [("1.34.3", 1, "spec.version"), ("v1.34", 1, "spec.version"), ("v1.34.3", 0, "spec.replicas")]
    {
        let (code, message) = test.try_apply(control_plane(version, Some(replicas))).unwrap_err();
        assert!(code == 422 && message.contains(field), "{message}");
    }
    test.patch("ControlPlane/a/scale", json!({"spec": {"replicas": 3}}));
    assert_eq!(test.get("ControlPlane/a")["spec"]["replicas"], 3);
    test.finish();
}
