//! Real providers' classes, with their CRDs. No provider runs, so nothing is provisioned and no address is dialled.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;

use super::{RECONCILED, named};
use crate::admission::{enforce, prepare};
use crate::conformance::corpus;
use crate::support::management;

const CONTROLLERS: &str = "clusterclass,topology,cluster,machinedeployment,machineset,machine,machinepool,machinehealthcheck,kubeadmconfig";

fn files_below(folder: &str) -> Vec<PathBuf> {
    let entries = |folder: PathBuf| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<PathBuf> = entries(corpus(folder)).flat_map(entries).collect();
    files.sort();
    files
}

fn is_self_contained(class: &Value) -> bool {
    let mut patches = class["spec"]["patches"].as_array().into_iter().flatten();
    class["apiVersion"] == "cluster.x-k8s.io/v1beta2"
        && class["spec"]["upgrade"].is_null()
        && patches.all(|patch| patch["external"].is_null())
}

/// The definition, if `objects` need it. The corpus has no conversion webhooks, so the version that the objects use
/// becomes the one that is stored and that the contract names.
fn needed(crd: &Value, objects: &[Value]) -> Option<Value> {
    let kind = crd["spec"]["names"]["kind"].as_str().unwrap();
    let user = objects.iter().find(|it| it["kind"] == kind || it["kind"] == format!("{kind}Template"))?;
    let (_, version) = user["apiVersion"].as_str().unwrap().split_once('/').unwrap();
    let mut crd = crd.clone();
    for served in crd["spec"]["versions"].as_array_mut().unwrap() {
        served["storage"] = (served["name"] == version).into();
    }
    let labels = crd["metadata"]["labels"].as_object_mut().unwrap();
    labels.retain(|name, versions| !name.contains("/v1") || versions.as_str().unwrap().ends_with(version));
    Some(crd)
}

#[test]
#[ignore = "needs the corpus"]
fn every_class_that_needs_no_extension_is_reconciled_and_then_left_alone() {
    let control_plane = ["", "template"].map(|it| {
        corpus(&format!("upstream-crds/kubeadmcontrolplane{it}s.controlplane.cluster.x-k8s.io.json"))
    });
    let crds = files_below("provider-crds").into_iter().chain(control_plane);
    let crds: Vec<Value> =
        crds.map(|file| serde_json::from_slice(&fs::read(file).unwrap()).unwrap()).collect();

    let mut reconciled = 0;
    for file in files_below("templates") {
        let mut objects: Vec<Value> =
            serde_saphyr::from_multiple(&fs::read_to_string(&file).unwrap()).unwrap();
        if !objects.iter().any(|it| it["kind"] == "ClusterClass" && is_self_contained(it)) {
            continue;
        }
        println!("{}", file.display());
        objects.retain(|it| it["kind"] != "ClusterResourceSet");
        management().install(&Vec::from_iter(crds.iter().filter_map(|crd| needed(crd, &objects))));
        let mut test = prepare(CONTROLLERS);
        enforce(&mut test);
        for mut object in objects {
            object["metadata"]["namespace"] = test.namespace.as_str().into();
            if let Some(namespace) = object.pointer_mut("/spec/topology/classRef/namespace") {
                *namespace = test.namespace.as_str().into();
            }
            test.apply(object);
        }

        let [name] = &test.names("Cluster")[..] else { panic!("the file must have one Cluster") };
        test.wait_condition(&format!("Cluster/{name}"), RECONCILED, "True");
        test.settle();
        let cluster = test.get(&format!("Cluster/{name}"));
        for (kind, groups) in [("MachineDeployment", "machineDeployments"), ("MachinePool", "machinePools")] {
            let wanted = cluster["spec"]["topology"]["workers"][groups].as_array().map_or(0, Vec::len);
            assert_eq!(test.list(kind).len(), wanted, "{kind}");
        }
        let control_plane = test.get(&named(&cluster["spec"]["controlPlaneRef"]));
        assert_eq!(control_plane["spec"]["version"], cluster["spec"]["topology"]["version"]);
        test.finish();
        reconciled += 1;
    }
    println!("{reconciled} classes");
    assert_ne!(reconciled, 0, "the corpus has no class");
}
