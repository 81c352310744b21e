//! Tables of edits to valid objects, sent through `review`.
//!
//! An edit is the inside of a YAML map, from dotted paths to values; null removes a field. An expected problem is
//! the start of `path: message`, and a warning's begins with `warning `.

mod add_ons;
mod cluster;
mod cluster_class;
mod control_plane;
mod fleet;
mod health_check;
mod kubeadm_config;
mod kubeadm_control_plane;
mod machine;
mod protocol;
mod topology;
mod workers;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::*;

/// No answer may contain it.
const SECRET: &str = "hunter2";
const REFERENCE: &str = "{apiGroup: example.com, kind: Thing, name: a}";
const HOSTS: &str = "{templateRef: {apiVersion: example.com/v1, kind: HostTemplate, name: a}}";
const WORKER: &str = "infrastructure: HOSTS, bootstrap: {templateRef: {apiVersion: example.com/v1, kind: BootTemplate, name: a}}";

fn valid(kind: &str) -> Value {
    let machine =
        "{clusterName: demo, version: v1.34.3, bootstrap: {configRef: REF}, infrastructureRef: REF}";
    let spec = match kind {
        "Cluster" => "{infrastructureRef: REF, controlPlaneRef: REF}",
        "ClusterClass" => cluster_class::CLASS,
        "Machine" => machine,
        "MachineHealthCheck" => "{clusterName: demo, selector: {matchLabels: {role: web}}}",
        "MachineDrainRule" => "{drain: {behavior: Drain}}",
        "MachineDeployment" | "MachineSet" | "MachinePool" => {
            &format!("{{clusterName: demo, replicas: 2, template: {{spec: {machine}}}}}")
        }
        "ControlPlane" => {
            "{replicas: 3, version: v1.34.3, machineTemplate: {spec: {infrastructureRef: REF}},
              bootstrap: {apiGroup: bootstrap.cluster.x-k8s.io, kind: KubeadmConfig}}"
        }
        "KubeadmControlPlane" => "{version: v1.34.3, machineTemplate: {spec: {infrastructureRef: REF}}}",
        "ClusterResourceSet" => {
            "{clusterSelector: {matchLabels: {cni: a}}, resources: [{kind: Secret, name: a}]}"
        }
        "ClusterResourceSetBinding" => "{clusterName: demo}",
        "IPAddress" => "{claimRef: {name: demo}, poolRef: REF, address: 192.0.2.1, prefix: 24}",
        "IPAddressClaim" => "{poolRef: REF}",
        "ExtensionConfig" => "{clientConfig: {service: {namespace: a, name: b}}}",
        "KubeadmConfig" => "{verbosity: 1}",
        _ => "{template: {spec: {}}}",
    };
    edited(&json!({"kind": kind, "metadata": {"name": "demo"}}), &format!("spec: {spec}"))
}

fn edited(object: &Value, edit: &str) -> Value {
    let text = edit.replace("WORKER", WORKER).replace("HOSTS", HOSTS);
    let text = format!("{{{}}}", text.replace("REF", REFERENCE).replace("SECRET", SECRET).replace('\n', " "));
    let edits: serde_json::Map<String, Value> = serde_saphyr::from_str(&text).expect(edit);
    let mut object = object.clone();
    for (path, value) in edits {
        let mut names: Vec<&str> = path.split('.').collect();
        let last = names.pop().unwrap();
        let parent = names.into_iter().fold(&mut object, |parent, name| &mut parent[name]);
        parent[last] = value;
        parent.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    }
    object
}

fn hook(kind: &str, is_mutating: bool) -> Option<&'static Hook> {
    HOOKS.iter().find(|hook| hook.kind.name == kind && hook.is_mutating() == is_mutating)
}

fn request(object: &Value, stored: &Value) -> Vec<u8> {
    let operation = match (object, stored) {
        (_, Value::Null) => "CREATE",
        (Value::Null, _) => "DELETE",
        _ => "UPDATE",
    };
    let body =
        json!({"request": {"uid": "7", "operation": operation, "object": object, "oldObject": stored}});
    body.to_string().into_bytes()
}

fn no_facts() -> Result<RelatedObjects, String> {
    Ok(RelatedObjects::default())
}

fn needed(kind: &str, object: &Value, stored: &Value) -> ObjectsToRead {
    objects_to_read(&hook(kind, false).unwrap().path(), &request(object, stored))
}

fn send(hook: &Hook, object: &Value, stored: &Value) -> Value {
    send_given(hook, object, stored, &no_facts())
}

fn send_given(
    hook: &Hook,
    object: &Value,
    stored: &Value,
    related: &Result<RelatedObjects, String>,
) -> Value {
    let response = review(&hook.path(), &request(object, stored), related).unwrap()["response"].take();
    assert_eq!(response["uid"], "7");
    response
}

fn defaulted(kind: &str, object: &Value, stored: &Value) -> Value {
    defaulted_given(kind, object, stored, &no_facts())
}

/// Applies the patch as strictly as the API server does: the parent of what is added must exist.
fn defaulted_given(
    kind: &str,
    object: &Value,
    stored: &Value,
    related: &Result<RelatedObjects, String>,
) -> Value {
    let mut object = object.clone();
    let Some(hook) = hook(kind, true) else { return object };
    let response = send_given(hook, &object, stored, related);
    assert_eq!(response["allowed"], true);
    let Some(patch) = response["patch"].as_str() else { return object };
    assert_eq!(response["patchType"], "JSONPatch");
    let before = object.clone();
    for operation in serde_json::from_slice::<Vec<Value>>(&BASE64_STANDARD.decode(patch).unwrap()).unwrap() {
        assert_eq!(operation["op"], "add");
        let (parent, name) = operation["path"].as_str().unwrap().rsplit_once('/').unwrap();
        let parent = object.pointer_mut(parent).unwrap().as_object_mut().unwrap();
        parent.insert(name.replace("~1", "/").replace("~0", "~"), operation["value"].clone());
    }
    assert_ne!(object, before, "the patch changes nothing");
    object
}

fn problems(kind: &str, object: &Value, stored: &Value) -> Vec<String> {
    problems_given(kind, object, stored, &no_facts())
}

/// Defaults, then validates.
fn problems_given(
    kind: &str,
    object: &Value,
    stored: &Value,
    related: &Result<RelatedObjects, String>,
) -> Vec<String> {
    let object = defaulted_given(kind, object, stored, related);
    let response = send_given(hook(kind, false).unwrap(), &object, stored, related);
    assert!(!response.to_string().contains(SECRET), "{response}");
    let list = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let text = |text: &Value| text.as_str().unwrap().to_owned();
    let causes = list(&response["status"]["details"]["causes"]);
    assert_eq!(response["allowed"], causes.is_empty());
    let faults = causes.iter().map(|cause| format!("{}: {}", text(&cause["field"]), text(&cause["message"])));
    faults.chain(list(&response["warnings"]).iter().map(|line| format!("warning {}", text(line)))).collect()
}

#[track_caller]
fn assert_problems(found: &[String], expected: &[&str], case: &str) {
    let agree = found.len() == expected.len()
        && found.iter().zip(expected).all(|(found, expected)| found.starts_with(expected));
    assert!(agree, "{case}\nexpected {expected:#?}\nfound {found:#?}");
}

/// An object that is stored with any of these faults must still be able to lose its finalizers.
#[track_caller]
fn assert_creations(kind: &str, rows: &[(&str, &[&str])]) {
    for (edit, expected) in rows {
        let object = edited(&valid(kind), edit);
        assert_problems(&problems(kind, &object, &Value::Null), expected, edit);
        let stored = edited(&object, "metadata.finalizers: [a]");
        assert_problems(&problems(kind, &object, &stored), &[], &format!("a finalizer of {edit}"));
    }
}

/// The first edit gives the stored object, and the second is made to that.
#[track_caller]
fn assert_updates(kind: &str, rows: &[(&str, &str, &[&str])]) {
    for (before, edit, expected) in rows {
        let stored = edited(&valid(kind), before);
        let found = problems(kind, &edited(&stored, edit), &stored);
        assert_problems(&found, expected, &format!("from {before} to {edit}"));
    }
}
