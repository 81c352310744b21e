//! Fixtures for the tests of both ClusterResourceSet controllers.

mod bindings;
mod payloads;
mod sets;

use capstan_api::names::{finalizer, secret};
use capstan_api::{PayloadKind, PayloadRef, Resource, SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use serde_json::{Value, json};

use super::payload::{Contents, Payload, PayloadError};
use super::progress::{Attempt, Attempts, ResourceId};
use super::*;
use crate::fixtures::{decode, patched};

const MANIFEST: &str = "apiVersion: v1\nkind: Namespace\nmetadata: {name: a}\n";
/// No message may contain it.
const SECRET: &str = "hunter2";

fn now() -> Timestamp {
    "2030-01-01T00:00:00Z".parse().unwrap()
}

fn metadata(name: &str) -> Value {
    json!({"namespace": "home", "name": name, "uid": format!("{name}-uid"), "resourceVersion": "7", "generation": 1})
}

fn config_map(name: &str, data: Value) -> Contents {
    Contents::in_config_map(&decode::<ConfigMap>(json!({"metadata": metadata(name), "data": data})))
}

fn in_secret(r#type: &str, text: impl AsRef<[u8]>) -> Contents {
    let data = json!({"a.yaml": data_encoding::BASE64.encode(text.as_ref())});
    Contents::in_secret(&decode::<Secret>(json!({"metadata": metadata("a"), "type": r#type, "data": data})))
}

fn hash() -> Option<String> {
    config_map("a", json!({"a": MANIFEST})).hash
}

/// A resource's name says what it holds: `missing`, `opaque`, `broken`, or else [`MANIFEST`].
fn set_with_payloads(name: &str, strategy: &str, resources: &[&str]) -> SetWithPayloads {
    let references: Vec<PayloadRef> = resources.iter().map(|name| resource(name)).collect();
    let spec = json!({"clusterSelector": {"matchLabels": {"cni": "a"}}, "strategy": strategy, "resources": references});
    let mut set: ClusterResourceSet = decode(json!({"metadata": metadata(name), "spec": spec}));
    set.metadata.add_finalizer(finalizer::RESOURCE_SET);
    let payloads = resources.iter().map(|name| {
        let contents = match *name {
            "missing" => return Payload::missing(),
            "opaque" => in_secret("Opaque", MANIFEST),
            "broken" => config_map(name, json!({"a": "a: b: c"})),
            _ => config_map(name, json!({"a": MANIFEST})),
        };
        Payload::new((ConfigMap::KIND, decode(metadata(name))), contents.hash.clone(), contents.size())
    });
    SetWithPayloads { set: Arc::new(set), payloads: payloads.map(Arc::new).collect() }
}

fn resource(name: &str) -> PayloadRef {
    let kind = if name == "opaque" { PayloadKind::Secret } else { PayloadKind::ConfigMap };
    PayloadRef { kind, name: name.to_owned() }
}

fn record(name: &str, applied: bool, hash: Option<String>) -> Value {
    json!({"kind": resource(name).kind, "name": name, "applied": applied, "hash": hash, "lastAppliedTime": "2020-01-01T00:00:00Z"})
}

fn owner(set: &str) -> Value {
    json!({"apiVersion": "addons.cluster.x-k8s.io/v1beta2", "kind": "ClusterResourceSet", "name": set, "uid": format!("{set}-uid")})
}

/// The Binding of Cluster `demo`, as Cluster API writes it.
fn bound(sets: &[(&str, Vec<Value>)]) -> Arc<ClusterResourceSetBinding> {
    let mut metadata = metadata("demo");
    metadata["ownerReferences"] = sets.iter().map(|(set, _)| owner(set)).collect();
    let entries =
        sets.iter().map(|(set, records)| json!({"clusterResourceSetName": set, "resources": records}));
    decode(
        json!({"metadata": metadata, "spec": {"clusterName": "demo", "bindings": entries.collect::<Value>()}}),
    )
}

/// The progress after a round of applying resource `a` has just ended.
fn tried(set: &SetWithPayloads, refusal: Option<&str>, rounds: u32) -> Attempts {
    let refusals = refusal.map(|refusal| (0, refusal.to_owned())).into_iter().collect();
    let attempt = Attempt { hash: hash(), refusals, rounds, last_tried_at: now(), ..Attempt::default() };
    Attempts { by_resource: [(ResourceId::new(&set.set, &resource("a")), attempt)].into(), crd_sent_at: None }
}

fn writes<K: Clone>(plan: &Plan<K>) -> Vec<String> {
    crate::fixtures::described(plan)
}
