//! Objects that are within the API server's limits, and would cost the manager far more than their size.

use serde_json::{Value, json};

use crate::support::Test;
use crate::topology::{class, cluster, worker_patch};

/// Each of `templates` sets a field in the template for the workers' hosts.
fn class_with_templates(test: &Test, name: &str, templates: &[String]) -> Value {
    let step = |text: &String| json!({"op": "add", "path": "/spec/template/spec/a", "valueFrom": {"template": text}});
    let patch = |(number, texts): (usize, &[String])| {
        let mut patch = worker_patch("InfraMachineTemplate", texts.iter().map(step).collect());
        patch["name"] = format!("patch-{number}").into();
        patch
    };
    let mut class = class(test);
    class["metadata"]["name"] = name.into();
    class["spec"]["patches"] = templates.chunks(100).enumerate().map(patch).collect();
    class
}

pub fn expanding_class(test: &Test, name: &str, items: usize) -> Value {
    class_with_templates(test, name, &[format!(r#"[{{{{ repeat {items} "{{a: 1}}," }}}}]"#)])
}

pub fn looping_class(test: &Test, name: &str, templates: usize) -> Value {
    let loops =
        "{{ range until 400 }}{{ range until 400 }}{{ end }}{{ end }}{{ .builtin.machineDeployment.name }}";
    // Each has a text of its own, and an output for each group, so that none is rendered only once.
    class_with_templates(test, name, &Vec::from_iter((0..templates).map(|number| format!("{loops}{number}"))))
}

fn class_with_schema(test: &Test, name: &str, schema: Value) -> Value {
    let mut class = class(test);
    class["metadata"]["name"] = name.into();
    let variable = json!({"name": "v", "required": false, "schema": {"openAPIV3Schema": schema}});
    class["spec"]["variables"].as_array_mut().unwrap().push(variable);
    class
}

/// Its variable `v` takes any object.
pub fn open_class(test: &Test, name: &str) -> Value {
    class_with_schema(test, name, json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}))
}

/// With 2,000 large regular expressions in its rules.
pub fn class_with_patterns(test: &Test, name: &str) -> Value {
    let rule = |rule: usize| {
        let searches = (0..20).map(|search| format!(r"self.matches(r'\pL{{40}}{rule}-{search}')"));
        json!({"rule": searches.collect::<Vec<_>>().join(" || ")})
    };
    let rules: Value = (0..100).map(rule).collect();
    class_with_schema(test, name, json!({"type": "string", "x-kubernetes-validations": rules}))
}

pub fn cluster_of(name: &str, class: &str, groups: usize) -> Value {
    let groups: Vec<String> = (0..groups).map(|number| format!("group-{number}")).collect();
    let mut cluster = cluster(&groups.iter().map(String::as_str).collect::<Vec<_>>());
    cluster["metadata"]["name"] = name.into();
    cluster["spec"]["topology"]["classRef"]["name"] = class.into();
    cluster
}

pub fn cluster_with_variable(name: &str, class: &str, items: usize) -> Value {
    let mut cluster = cluster_of(name, class, 0);
    cluster["spec"]["topology"]["variables"] =
        json!([{"name": "v", "value": {"items": vec![json!({"a": 1}); items]}}]);
    cluster
}

const MANIFEST: &str = "apiVersion: v1\nkind: Namespace\nmetadata: {name: a}\n";

fn config_map(name: &str, text: String) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"all.yaml": text}})
}

/// A megabyte of small mappings.
pub fn dense_manifest(name: &str) -> Value {
    config_map(name, format!("{MANIFEST}a: [{}]", "{a: 1},".repeat(140_000)))
}

/// 30 KiB that give 7 MiB, which is within the limit for one resource.
pub fn aliased_manifest(name: &str) -> Value {
    config_map(
        name,
        format!("{MANIFEST}a: &a {}\nb: [{}]\n---\n", "x".repeat(1000), "*a,".repeat(900)).repeat(8),
    )
}

/// It selects no Cluster.
pub fn resource_set(name: &str, config_maps: &[String]) -> Value {
    let resources: Value =
        config_maps.iter().map(|name| json!({"kind": "ConfigMap", "name": name})).collect();
    json!({
        "apiVersion": "addons.cluster.x-k8s.io/v1beta2", "kind": "ClusterResourceSet", "metadata": {"name": name},
        "spec": {"clusterSelector": {"matchLabels": {"selected": "never"}}, "resources": resources},
    })
}
