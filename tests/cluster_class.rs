//! The ClusterClass controller.

use capstan_api::names::label;
use serde_json::{Value, json};

use crate::support::provider::{GROUP, crd};
use crate::support::{Test, management};

pub fn template(object: &str) -> Value {
    let (kind, name) = object.split_once('/').unwrap();
    json!({"templateRef": {"apiVersion": format!("{GROUP}/v1"), "kind": kind, "name": name}})
}

pub fn class(name: &str) -> Value {
    let hosts = template("InfraMachineTemplate/small");
    let size =
        json!({"type": "integer", "default": 3, "x-kubernetes-validations": [{"rule": "self >= oldSelf"}]});
    json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2",
        "kind": "ClusterClass",
        "metadata": {"name": name},
        "spec": {
            "infrastructure": hosts,
            "controlPlane": hosts,
            "workers": {"machineDeployments": [
                {"class": "web", "bootstrap": template("BootstrapConfigTemplate/join"), "infrastructure": hosts},
            ]},
            "variables": [{"name": "size", "required": false, "schema": {"openAPIV3Schema": size}}],
        },
    })
}

fn wait_for_owners(test: &Test, object: &str, classes: &[&str]) {
    let uid = |name: &&str| test.get(&format!("ClusterClass/{name}"))["metadata"]["uid"].take();
    let wanted: Vec<Value> = classes.iter().map(uid).collect();
    test.wait(object, |found| {
        let owners = found["metadata"]["ownerReferences"].as_array().cloned().unwrap_or_default();
        owners.len() == wanted.len()
            && owners.iter().all(|it| wanted.contains(&it["uid"]) && it["controller"] != true)
    });
}

#[test]
fn a_class_waits_for_its_templates_owns_them_and_reports_its_variables() {
    const VERSIONS: &str = "RefVersionsUpToDate";
    let test = Test::start("clusterclass");
    test.provide("InfraMachineTemplate/small", json!({}));
    let mut first = class("a");
    first["spec"]["workers"]["machineDeployments"][0]["healthCheck"]["remediation"] =
        template("RebootTemplate/a");
    test.apply(&first);
    test.apply(class("b"));
    let waiting = test.wait_condition("ClusterClass/a", VERSIONS, "WaitingForTemplates");
    let message = waiting["message"].as_str().unwrap();
    assert!(
        message.contains("join does not exist") && message.contains("No CRD defines RebootTemplate"),
        "{message}"
    );
    wait_for_owners(&test, "InfraMachineTemplate/small", &["a", "b"]);

    let mut definition = crd("RebootTemplate");
    management().install(std::slice::from_ref(&definition));
    for object in ["RebootTemplate/a", "BootstrapConfigTemplate/join"] {
        test.provide(object, json!({}));
    }
    test.wait_condition("ClusterClass/a", VERSIONS, "True");
    test.wait_condition("ClusterClass/a", "VariablesReady", "True");
    wait_for_owners(&test, "RebootTemplate/a", &["a"]);
    let stored = test.get("ClusterClass/a");
    let (status, schema) = (&stored["status"], &stored["spec"]["variables"][0]["schema"]);
    let inline = json!({"from": "inline", "required": false, "schema": schema});
    assert_eq!(
        status["variables"],
        json!([{"name": "size", "definitionsConflict": false, "definitions": [inline]}])
    );
    assert_eq!(status["observedGeneration"], 1);
    let legacy = status["deprecated"]["v1beta1"]["conditions"].as_array().unwrap();
    let true_ones = legacy.iter().filter(|it| it["status"] == "True").map(|it| &it["type"]);
    assert_eq!(true_ones.collect::<Vec<_>>(), ["VariablesReconciled", VERSIONS]);

    let mut newer = definition["spec"]["versions"][0].clone();
    (newer["name"], newer["storage"]) = ("v2".into(), false.into());
    definition["spec"]["versions"].as_array_mut().unwrap().push(newer);
    definition["metadata"]["labels"][label::CONTRACT_V1BETA2] = "v1_v2".into();
    management().install(&[definition]);
    test.wait_condition("ClusterClass/a", VERSIONS, "RefVersionsNotUpToDate");

    let external = json!([{"name": "a", "external": {"generatePatchesExtension": "a.b", "discoverVariablesExtension": "c.b"}}]);
    test.patch("ClusterClass/b", json!({"spec": {"patches": external}}));
    let refused = test.wait_condition("ClusterClass/b", "VariablesReady", "False");
    assert!(refused["message"].as_str().unwrap().contains("handler c.b is not registered"));
    test.finish();
}
