//! ClusterResourceSets and ExtensionConfigs. The management cluster stands in for the workload clusters.

use capstan_api::names::{annotation, secret};
use serde_json::{Value, json};

use crate::support::{Test, condition, provider};

const SET: &str = "ClusterResourceSet/add-ons";
const BINDING: &str = "ClusterResourceSetBinding/demo";
const APPLIED: &str = "ResourcesApplied";
const SECRET: &str = "hunter2";

pub fn apply_cluster(test: &Test, name: &str) {
    test.apply(json!({
        "apiVersion": "cluster.x-k8s.io/v1beta2", "kind": "Cluster",
        "metadata": {"name": name, "labels": {"add-ons": "yes"}},
        "spec": {"infrastructureRef": provider::reference(&format!("InfraCluster/{name}"))},
    }));
}

pub fn apply_set(test: &Test, strategy: &str, resources: &[&str]) {
    let resources = resources.iter().filter_map(|resource| resource.split_once('/'));
    test.apply(json!({
        "apiVersion": "addons.cluster.x-k8s.io/v1beta2", "kind": "ClusterResourceSet", "metadata": {"name": "add-ons"},
        "spec": {
            "clusterSelector": {"matchLabels": {"add-ons": "yes"}},
            "strategy": strategy,
            "resources": resources.map(|(kind, name)| json!({"kind": kind, "name": name})).collect::<Value>(),
        },
    }));
}

pub fn apply_payload(test: &Test, resource: &str, objects: &[Value]) {
    let (kind, name) = resource.split_once('/').unwrap();
    let text: String = objects.iter().map(|object| format!("---\r\n{object}\r\n")).collect();
    let mut holder = json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}});
    holder[if kind == "Secret" { "stringData" } else { "data" }] = json!({"all.yaml": text});
    if kind == "Secret" {
        holder["type"] = secret::RESOURCE_SET_TYPE.into();
    }
    test.apply(holder);
}

fn settings(name: &str, data: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "$NAMESPACE", "name": name}, "data": data})
}

#[track_caller]
fn wait_message(test: &Test, lines: &[&str]) {
    test.wait(SET, |set| {
        let said: Vec<&str> =
            condition(set, APPLIED)["message"].as_str().unwrap_or_default().lines().collect();
        said.len() == lines.len() && said.iter().zip(lines).all(|(said, line)| said.starts_with(line))
    });
}

#[test]
fn resources_are_applied_once_in_order_and_past_a_bad_one_and_a_dead_cluster() {
    let mut test = Test::start_with("clusterresourceset", &["--clusterresourceset-concurrency=1"]);
    test.connect_workload("demo");
    apply_cluster(&test, "dead");
    apply_cluster(&test, "demo");
    test.apply(settings("present", json!({"from": "the user"})));
    let widget = json!({
        "apiVersion": format!("{}/v1", provider::GROUP), "kind": "AddOnWidget",
        "metadata": {"namespace": "$NAMESPACE", "name": "a"},
    });
    let mut refused = settings("private", json!({}));
    refused["metadata"]["labels"] = json!({"password": format!("{SECRET}!")});
    apply_payload(&test, "ConfigMap/first", &[widget, provider::crd("AddOnWidget")]);
    apply_payload(&test, "Secret/second", &[refused, settings("beside", json!({"password": SECRET}))]);
    apply_payload(
        &test,
        "ConfigMap/third",
        &["last", "present"].map(|name| settings(name, json!({"from": "a set"}))),
    );
    apply_set(
        &test,
        "ApplyOnce",
        &["ConfigMap/first", "ConfigMap/absent", "Secret/second", "ConfigMap/third"],
    );

    test.wait_field(BINDING, "/spec/bindings/0/resources/2/applied", true);
    wait_message(
        &test,
        &[
            "* ConfigMap absent does not exist",
            "* Secret second, in Cluster demo: object 1 of key all.yaml: the cluster answered 422",
            "* Cluster dead: waiting for a connection",
        ],
    );
    let writes = test.writes();
    let created: Vec<&str> = (writes.iter())
        .filter_map(|write| write.strip_prefix("create ")?.strip_suffix(" 201"))
        .filter(|write| !write.starts_with("clusterresourcesetbindings"))
        .collect();
    let definition = format!("customresourcedefinitions addonwidgets.{}", provider::GROUP);
    assert_eq!(created, [&definition, "addonwidgets a", "configmaps beside", "configmaps last"]);
    assert_eq!(test.get("ConfigMap/present")["data"]["from"], "the user");
    let told = json!([test.manager.log(), test.list("Event"), test.get(SET), test.get(BINDING)]);
    assert!(!told.to_string().contains(SECRET) && !test.manager.get("/metrics").unwrap().contains(SECRET));

    test.delete("ConfigMap/last");
    test.delete("Cluster/dead");
    apply_payload(&test, "ConfigMap/absent", &[]);
    apply_payload(&test, "Secret/second", &[settings("private", json!({}))]);
    apply_payload(&test, "ConfigMap/third", &[settings("last", json!({"from": "an edit"}))]);
    test.wait_condition(SET, APPLIED, "True");
    test.wait_gone("ClusterResourceSetBinding/dead");
    test.assert_quiet();
    assert!(test.try_get("ConfigMap/private").is_some() && test.try_get("ConfigMap/last").is_none());
    let uid = &test.get(SET)["metadata"]["uid"];
    for owned in [BINDING, "ConfigMap/first", "Secret/second"] {
        assert_eq!(test.get(owned)["metadata"]["ownerReferences"][0]["uid"], *uid, "{owned}");
    }

    // That is how users ask for everything to be applied again.
    test.delete(BINDING);
    test.wait_field("ConfigMap/last", "/data/from", "an edit");
    test.delete(SET);
    test.wait_gone(SET);
    test.wait_gone(BINDING);
    assert!(test.try_get("ConfigMap/last").is_some());
    test.finish();
}

#[test]
fn a_changed_resource_replaces_its_objects_except_while_paused() {
    let test = Test::start("clusterresourceset");
    test.connect_workload("demo");
    apply_cluster(&test, "demo");
    let publish = |data| apply_payload(&test, "ConfigMap/source", &[settings("target", data)]);
    publish(json!({"version": "0", "dropped": "soon"}));
    apply_set(&test, "Reconcile", &["ConfigMap/source"]);
    test.wait_condition(SET, APPLIED, "True");
    test.patch("ConfigMap/target", json!({"metadata": {"finalizers": ["example.com/kept"]}}));

    for (version, paused) in [("1", SET), ("2", "Cluster/demo")] {
        test.patch(paused, json!({"metadata": {"annotations": {annotation::PAUSED: ""}}}));
        test.settle();
        publish(json!({"version": version}));
        test.settle();
        assert_ne!(test.get("ConfigMap/target")["data"]["version"], version);
        test.patch(paused, json!({"metadata": {"annotations": null}}));
        let target = test.wait_field("ConfigMap/target", "/data", json!({"version": version}));
        assert_eq!(target["metadata"]["finalizers"], json!(["example.com/kept"]));
        test.wait_condition(SET, APPLIED, "True");
    }
    test.finish();
}
