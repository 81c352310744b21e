//! Tests of the form of responses, and of malformed input.

use capstan_api::names::annotation::{AUTOSCALER_MAX_SIZE, AUTOSCALER_MIN_SIZE};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;

const PATH: &str = "/validate-cluster-x-k8s-io-v1beta2-cluster";

#[test]
fn hooks_have_cluster_apis_names_and_paths() {
    let hook = hook("MachinePool", true).unwrap();
    assert_eq!(hook.name(), "default.machinepool.cluster.x-k8s.io");
    assert_eq!(hook.path(), "/mutate-cluster-x-k8s-io-v1beta2-machinepool");
    assert_eq!(review("/mutate-cluster-x-k8s-io-v1beta2-widget", b"{}", &no_facts()), None);
}

#[test]
fn a_refusal_is_a_kubernetes_status_of_bounded_size() {
    let blocks = json!(vec!["é".repeat(5000); 100]);
    let cluster = edited(&valid("Cluster"), &format!("spec.clusterNetwork.pods.cidrBlocks: {blocks}"));
    let status = send(hook("Cluster", false).unwrap(), &cluster, &Value::Null)["status"].take();
    assert_eq!((&status["code"], &status["reason"]), (&json!(422), &json!("Invalid")));
    let details = &status["details"];
    assert_eq!(
        [&details["group"], &details["kind"], &details["name"]],
        ["cluster.x-k8s.io", "Cluster", "demo"]
    );
    assert_eq!(details["causes"][0]["reason"], "FieldValueInvalid");
    assert_eq!(details["causes"].as_array().unwrap().len(), 21);
    let message = status["message"].as_str().unwrap();
    assert!(message.starts_with(r#"Cluster.cluster.x-k8s.io "demo" is invalid: spec.clusterNetwork"#));
    assert!(message.ends_with("from here on: 80") && message.len() < 6000, "{message}");
}

#[test]
fn a_deletion_is_allowed_and_a_malformed_request_is_not() {
    let answer = |body: &str| review(PATH, body.as_bytes(), &no_facts()).unwrap()["response"].take();
    let deletion = r#"{"request": {"uid": "7", "operation": "DELETE", "object": null, "oldObject": {}}}"#;
    assert_eq!(answer(deletion), json!({"uid": "7", "allowed": true}));
    let nested = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    for (body, uid) in [
        ("", ""),
        ("{}", ""),
        (r#"{"request": "hunter2"}"#, ""),
        (&format!(r#"{{"request": {{"uid": "7", "operation": "CREATE", "object": {nested}}}}}"#), "7"),
    ] {
        let response = answer(body);
        assert!(response["allowed"] == false && response["status"]["code"] == 400 && response["uid"] == uid);
        assert!(!response.to_string().contains(SECRET));
    }
}

/// Follows the kind's schema most of the time, so that the rules are reached, and breaks it at any depth.
fn arbitrary(schema: &Value, random: &mut StdRng) -> Value {
    let scalars = json!([
        null,
        true,
        {},
        [],
        [null],
        0,
        1,
        2,
        -1,
        1.5,
        i64::MAX,
        i64::MIN,
        u64::MAX,
        "",
        "0",
        "3",
        "é\n~/",
        "demo",
        "1.34.3",
        "v1.36.0",
        "v1.18446744073709551615.0",
        "KubeadmConfig",
        "ignition",
        "10.0.0.0/8",
        "{{ .random",
    ]);
    let scalar = |random: &mut StdRng| scalars.as_array().unwrap().choose(random).unwrap().clone();
    if random.random_bool(0.05) {
        return scalar(random);
    }
    if let Some(properties) = schema["properties"].as_object() {
        let mut field = |schema| random.random_bool(0.7).then(|| arbitrary(schema, random));
        return properties.iter().filter_map(|(name, schema)| Some((name, field(schema)?))).collect();
    }
    match schema["type"].as_str() {
        Some("array") => {
            (0..random.random_range(0..3)).map(|_| arbitrary(&schema["items"], random)).collect()
        }
        Some("object") => [AUTOSCALER_MIN_SIZE, AUTOSCALER_MAX_SIZE, "a~b"]
            .into_iter()
            .map(|key| (key, scalar(random)))
            .collect(),
        _ => scalar(random),
    }
}

#[test]
fn any_json_gets_an_answer_and_defaulting_twice_changes_nothing() {
    let crds = capstan_api::current_crds();
    let schema_of = |kind: &str| {
        let crd = crds.iter().find(|crd| crd["spec"]["names"]["kind"] == kind).unwrap();
        crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"].clone()
    };
    for hook in HOOKS.iter().filter(|hook| !hook.is_mutating()) {
        let (kind, mut schema) = (&*hook.kind.name, schema_of(&hook.kind.name));
        let map = json!({"type": "object"});
        schema["properties"]["metadata"]["properties"] =
            json!({"name": {}, "labels": map, "annotations": map});
        if let Some(inline) = schema.pointer_mut("/properties/spec/properties/bootstrap/properties/spec") {
            *inline = schema_of("KubeadmConfig")["properties"]["spec"].take();
        }
        for seed in 0..100 {
            println!("{kind}, seed {seed}");
            let random = &mut StdRng::seed_from_u64(seed);
            let (object, other) = (arbitrary(&schema, random), arbitrary(&schema, random));
            for stored in [&Value::Null, &other] {
                let once = defaulted(kind, &object, stored);
                assert_eq!(defaulted(kind, &once, stored), once);
                problems(kind, &object, stored);
            }
            if !object.is_null() {
                assert_problems(&problems(kind, &object, &object), &[], "writing back what is stored");
            }
        }
    }
}
