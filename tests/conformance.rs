//! Capstan against other people's schemas. `make conformance` runs these, with `CORPUS` naming the corpus.

use std::collections::BTreeSet;
use std::path::PathBuf;

use serde_json::{Value, json};

pub fn corpus(path: &str) -> PathBuf {
    let root = std::env::var_os("CORPUS").expect("set CORPUS to the folder that holds upstream-crds/");
    let path = PathBuf::from(root).join(path);
    assert!(path.exists(), "the corpus has no {}", path.display());
    path
}

/// The parts of a definition that clients of `version` can tell apart.
fn served(crd: &Value, version: &Value) -> Value {
    let spec = &crd["spec"];
    let mut versions = spec["versions"].as_array().unwrap().iter();
    let mut served = versions.find(|candidate| candidate["name"] == *version).unwrap().clone();
    drop_descriptions(&mut served);
    let labels = &crd["metadata"]["labels"];
    json!({
        "provider": labels["cluster.x-k8s.io/provider"],
        "contract": labels["cluster.x-k8s.io/v1beta2"],
        "group": spec["group"],
        "names": spec["names"],
        "scope": spec["scope"],
        "version": served,
    })
}

fn drop_descriptions(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            // A field that is itself called `description` has a schema here, not a string.
            fields.retain(|key, value| !(key == "description" && value.is_string()));
            fields.values_mut().for_each(drop_descriptions);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_descriptions),
        _ => {}
    }
}

fn differences(path: &str, ours: &Value, theirs: &Value) -> Vec<String> {
    match (ours.as_object(), theirs.as_object()) {
        (Some(our_fields), Some(their_fields)) => {
            let keys: BTreeSet<&String> = our_fields.keys().chain(their_fields.keys()).collect();
            keys.iter()
                .flat_map(|&key| differences(&format!("{path}.{key}"), &ours[key], &theirs[key]))
                .collect()
        }
        _ if ours == theirs => Vec::new(),
        _ => vec![format!("{path}\n  ours:     {ours}\n  upstream: {theirs}")],
    }
}

#[test]
#[ignore = "needs the corpus"]
fn upstream_kinds_have_upstream_schemas() {
    let mut found = Vec::new();
    for ours in capstan::api::crds() {
        let version = &ours["spec"]["versions"][0]["name"];
        // Capstan's own kinds.
        if version == "v1alpha1" {
            continue;
        }
        let name = ours["metadata"]["name"].as_str().unwrap();
        let theirs = std::fs::read(corpus(&format!("upstream-crds/{name}.json"))).unwrap();
        let theirs: Value = serde_json::from_slice(&theirs).unwrap();
        found.extend(differences(name, &served(&ours, version), &served(&theirs, version)));
    }
    assert!(found.is_empty(), "{} differences:\n{}", found.len(), found.join("\n"));
}
