//! The admission rules, behind the real API server and beside the controllers.

mod topology;
mod variables;
mod workers;

use capstan_api::names::label;
use capstan_webhooks::admission::HOOKS;
use serde_json::{Value, json};

use crate::machine_pool::{apply_pool, list};
use crate::support::provider::reference;
use crate::support::webhooks::{enforce, prepare};
use crate::support::{Test, eventually, management};

fn dry_run(test: &Test, object: &Value) -> Result<Value, (u16, String)> {
    let collection = test.path(&format!("{}/", object["kind"].as_str().unwrap()));
    let path = format!("{}?dryRun=All&fieldValidation=Strict", collection.trim_end_matches('/'));
    management().request("POST", &path, "application/json", object)
}

fn try_patch(test: &Test, object: &str, patch: Value) -> Result<Value, (u16, String)> {
    management().request("PATCH", &test.path(object), "application/merge-patch+json", &patch)
}

#[track_caller]
fn assert_refused(reply: Result<Value, (u16, String)>, phrases: &[&str]) {
    let (code, message) = reply.unwrap_err();
    assert!(code == 422 && phrases.iter().all(|phrase| message.contains(phrase)), "{code} {message}");
    assert!(!message.contains("hunter2"), "{message}");
}

fn object(kind: &str, spec: Value) -> Value {
    let api_version = HOOKS.iter().find(|hook| hook.kind.name == kind).unwrap().kind.api_version();
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "demo"}, "spec": spec})
}

fn control_plane(mut spec: Value) -> Value {
    spec["machineTemplate"]["spec"]["infrastructureRef"] = reference("InfraMachineTemplate/small");
    object("ControlPlane", spec)
}

fn inline(spec: &Value) -> Value {
    control_plane(json!({"version": "v1.34.3", "bootstrap": {"spec": spec}}))
}

#[test]
fn the_hooks_default_and_refuse_and_let_the_controllers_work() {
    let mut test = prepare("cluster,machine,machinepool,controlplane");
    let mut cluster = object(
        "Cluster",
        json!({
            "infrastructureRef": reference("InfraCluster/demo"),
            "controlPlaneRef": {"apiGroup": "controlplane.cluster.x-k8s.io", "kind": "ControlPlane", "name": "demo"},
            "clusterNetwork": {"pods": {"cidrBlocks": ["stored before the hooks"]}},
        }),
    );
    test.apply(&cluster);
    enforce(&mut test);
    cluster["metadata"]["name"] = "other".into();
    cluster["spec"]["topology"] = json!({"classRef": {"name": "a"}, "version": "new"});
    assert_refused(
        dry_run(&test, &cluster),
        &["spec.clusterNetwork.pods.cidrBlocks[0]: ", "spec.topology.version: "],
    );
    assert_refused(dry_run(&test, &object("Machine", Value::Null)), &["spec: Required"]);

    // The API server is the judge of what a KubeadmConfig may hold.
    let flag = json!({"name": "a", "value": "hunter2"});
    for (spec, field) in [
        (json!({"users": [{"name": "a", "password": "hunter2"}]}), "users[0].password"),
        (json!({"users": [{"passwd": "hunter2"}]}), "users[0].name"),
        (json!({"ntp": {"enabled": null}}), "ntp"),
        (json!({"clusterConfiguration": {"apiServer": {"extraArgs": [flag, flag]}}}), "extraArgs"),
        (json!({"files": [{"path": "/a", "content": "hunter2"}, {"path": "/a"}]}), "files[1].path"),
    ] {
        let (_, message) = dry_run(&test, &object("KubeadmConfig", spec.clone())).unwrap_err();
        assert!(message.contains(field), "{message}");
        assert_refused(dry_run(&test, &inline(&spec)), &["spec.bootstrap.spec.", field]);
    }

    // Nothing listens on this port.
    test.provide("InfraCluster/demo", json!({"controlPlaneEndpoint": {"host": "127.0.0.1", "port": 1}}));
    test.provision("InfraCluster/demo");
    test.provide("InfraMachineTemplate/small", json!({"template": {"spec": {}}}));
    let keys = json!({"clusterConfiguration": {"encryptionAlgorithm": "ECDSA-P256"}});
    test.apply(control_plane(json!({"version": "1.34.3", "bootstrap": {"spec": keys}})));
    let member = test.wait_count("Machine", 1).remove(0);
    assert_eq!(member["spec"]["version"], "v1.34.3");
    assert_eq!(member["spec"]["deletion"], json!({"nodeDeletionTimeoutSeconds": 10}));
    assert_eq!(test.wait_count("KubeadmConfig", 1)[0]["spec"], keys);
    test.wait_field("ControlPlane/demo", "/status/upToDateReplicas", 1);
    let moved = json!({"spec": {"bootstrap": {"spec": {"clusterConfiguration": {"certificatesDir": "/a"}}}}});
    assert_refused(try_patch(&test, "ControlPlane/demo", moved), &["certificatesDir: cannot be changed"]);

    let (pool, config, group) = ("MachinePool/pool", "BootstrapConfig/config", "InfraMachinePool/group");
    test.connect_workload("demo");
    test.provide(config, json!({}));
    test.provision(config);
    test.provide(group, json!({}));
    test.patch_status(group, json!({"infrastructureMachineKind": "InfraMachine"}));
    test.provide("InfraMachine/a", json!({"providerID": test.provider_id("a")}));
    let labels = json!({label::CLUSTER_NAME: "demo", label::POOL_NAME: "pool"});
    test.patch("InfraMachine/a", json!({"metadata": {"labels": labels}}));
    test.provision("InfraMachine/a");
    test.patch_status(&test.add_node("a"), json!({"nodeInfo": {"kubeletVersion": "1.34.3"}}));
    list(&test, group, true, &["a"]);
    apply_pool(&test, "pool", 4, reference(config), reference(group));
    test.wait_field("Machine/a", "/spec/version", "v1.34.3");
    let unset = json!({"spec": {"replicas": null, "template": {"spec": {"deletion": null}}}});
    assert_eq!(test.patch(pool, unset)["spec"]["replicas"], 4);
    test.wait_field("Machine/a", "/spec/deletion/nodeDeletionTimeoutSeconds", 10);
    let moved = json!({"spec": {"clusterName": "other"}});
    assert_refused(try_patch(&test, "Machine/a", moved), &["spec.clusterName: cannot be changed"]);

    test.assert_quiet();
    test.delete("Cluster/demo");
    test.wait_gone("Cluster/demo");
    test.finish();
}

#[test]
fn scaling_a_control_plane_is_checked_without_a_webhook() {
    let test = Test::prepare_without_webhooks("*", &[]);
    let scale =
        |count: u32| try_patch(&test, "ControlPlane/demo/scale", json!({"spec": {"replicas": count}}));
    let edit = |spec: Value| test.patch("ControlPlane/demo", json!({"spec": spec}));
    let users = json!({"users": [{"name": "a", "passwd": "hunter2"}]});
    test.apply(control_plane(json!({"version": "v1.34.3", "replicas": 2, "bootstrap": {"spec": users}})));
    assert_refused(scale(4), &["spec.replicas", "choose an odd number"]);
    assert_refused(scale(0), &["spec.replicas"]);
    for surge in [json!(0), json!("0")] {
        edit(
            json!({"rollout": {"strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge}}}}),
        );
        assert_refused(scale(1), &["spec.replicas", "a maxSurge of 0"]);
    }
    scale(3).unwrap();

    let etcd = json!({"local": null, "external": {"endpoints": ["a"]}});
    let stored = edit(json!({"bootstrap": {"spec": {"clusterConfiguration": {"etcd": etcd, "other": 1}}}}));
    let kept = json!({"etcd": {"external": {"endpoints": ["a"]}}, "other": 1});
    assert_eq!(stored["spec"]["bootstrap"]["spec"]["clusterConfiguration"], kept);
    scale(4).unwrap();
    edit(json!({"rollout": null, "bootstrap": {"kind": "OtherConfig", "spec": null}}));
    scale(2).unwrap();
    test.finish();
}

mod conformance {
    use std::collections::BTreeMap;
    use std::fs;

    use capstan_api::ClusterClass;

    use super::*;
    use crate::support::corpus::corpus;

    fn corpus_objects() -> Vec<(String, Value)> {
        let entries = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let folders = entries(corpus("templates")).chain([corpus("needs-defaulting")]);
        let objects = folders.flat_map(entries).flat_map(|file| {
            let objects: Vec<Value> =
                serde_saphyr::from_multiple(&fs::read_to_string(&file).unwrap()).unwrap();
            objects.into_iter().map(move |object| (file.display().to_string(), object))
        });
        objects.filter(|(_, object)| object["apiVersion"].as_str().unwrap().ends_with("/v1beta2")).collect()
    }

    /// A KubeadmControlPlane or its template, as Capstan's kind.
    fn translated(kind: &str, mut spec: Value) -> Value {
        let settings = if kind.ends_with("Template") { &mut spec["template"]["spec"] } else { &mut spec };
        let kubeadm = settings.as_object_mut().and_then(|fields| fields.remove("kubeadmConfigSpec"));
        settings["bootstrap"] = json!({"spec": kubeadm});
        object(kind, spec)
    }

    /// The interop suite covers these classes, with the extension that defines their variables.
    fn needs_extension(class: &Value) -> bool {
        let class: ClusterClass = serde_json::from_value(class.clone()).unwrap();
        class.spec.external_patches().any(|(_, patch)| patch.discover_variables_extension.is_some())
    }

    /// Each Cluster is judged against the class in its own file.
    #[test]
    #[ignore = "needs the corpus"]
    fn real_topologies_are_admitted_with_their_classes() {
        let mut test = prepare("clusterclass");
        enforce(&mut test);
        let objects = corpus_objects();
        let of_kind = |kind: &'static str| objects.iter().filter(move |(_, object)| object["kind"] == kind);
        let here = |object: &Value| {
            let mut object = object.clone();
            object["metadata"]["namespace"] = test.namespace.clone().into();
            object
        };
        let (mut admitted, mut wrong) = (0, Vec::new());
        for (file, cluster) in of_kind("Cluster").filter(|(_, it)| it["spec"]["topology"].is_object()) {
            let name = &cluster["spec"]["topology"]["classRef"]["name"];
            let mut namesakes =
                of_kind("ClusterClass").filter(|(_, class)| class["metadata"]["name"] == *name);
            let (_, class) = namesakes.find(|(other, _)| other == file).expect(file);
            if needs_extension(class) {
                continue;
            }
            let mut cluster = here(cluster);
            cluster["spec"]["topology"]["classRef"] = json!({"name": name});
            test.apply(here(class));
            match dry_run(&test, &cluster) {
                Ok(_) => admitted += 1,
                Err((_, why)) => wrong.push(format!("{file}: {why}")),
            }
            test.delete(&format!("ClusterClass/{}", name.as_str().unwrap()));
        }
        println!("{admitted} Clusters");
        assert!(wrong.is_empty() && admitted > 0, "{wrong:#?}");
        test.finish();
    }

    /// Nothing is stored, so no address in the corpus is dialled.
    #[test]
    #[ignore = "needs the corpus"]
    fn real_objects_are_admitted() {
        let mut test = prepare("cluster");
        enforce(&mut test);
        let (mut accepted, mut wrong) = (BTreeMap::<String, u32>::new(), Vec::new());
        for (file, mut given) in corpus_objects() {
            given["metadata"]["namespace"] = test.namespace.clone().into();
            let kind = given["kind"].as_str().unwrap().to_owned();
            let object = match kind.strip_prefix("Kubeadm") {
                Some(ours) if ours.starts_with("ControlPlane") => translated(ours, given["spec"].take()),
                _ if HOOKS.iter().any(|hook| hook.kind.name == kind) => given,
                _ => continue,
            };
            match dry_run(&test, &object) {
                Ok(_) => *accepted.entry(kind).or_default() += 1,
                Err(refusal) => wrong.push(format!("{file}: {kind}: {refusal:?}")),
            }
        }
        assert!(wrong.is_empty(), "{wrong:#?}");
        println!("{accepted:?}");
        for kind in [
            "Cluster",
            "ClusterClass",
            "MachineDeployment",
            "MachinePool",
            "KubeadmConfig",
            "KubeadmConfigTemplate",
            "KubeadmControlPlane",
        ] {
            assert!(accepted.contains_key(kind), "the corpus has no {kind}");
        }
        test.finish();
    }
}
