//! Other people's manifests and schemas, which are not in this repository.

use std::path::PathBuf;

use serde_json::{Value, json};

pub fn corpus(path: &str) -> PathBuf {
    let root = std::env::var_os("CORPUS").expect("set CORPUS to the folder that holds upstream-crds/");
    let path = PathBuf::from(root).join(path);
    assert!(path.exists(), "the corpus has no {}", path.display());
    path
}

/// Adds what a provider's own mutating webhook would, where the corpus's classes patch below it.
pub fn with_providers_defaults(object: Value) -> Value {
    if object["kind"] != "AWSClusterTemplate" {
        return object;
    }
    let identity = json!({"kind": "AWSClusterControllerIdentity", "name": "default"});
    let spec = json!({"bastion": {"enabled": false}, "network": {"vpc": {}}, "identityRef": identity});
    let mut defaulted = json!({"spec": {"template": {"spec": spec}}});
    json_patch::merge(&mut defaulted, &object);
    defaulted
}
