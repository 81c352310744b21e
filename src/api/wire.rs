//! Reads an object's JSON, and passes over what is not needed: `managedFields`, which are most of its bytes, and a
//! topology that is over the limit.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Result, Value, from_str, json};

use super::topology::Topology;
use crate::limits::weight::{self, MAX_SPEC_BYTES};

/// No class can define a variable whose name has a dot, so nothing is ever built from a topology that has this one.
const TOO_LARGE: &str = "capstan.cluster.x-k8s.io/too-large";

type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// A Cluster that was stored with a topology over the limit keeps only its class and version. So it still decodes, its
/// Machines are still repaired, and it can be deleted. Any other object is returned as it is.
pub fn without_large_topology(json: &str) -> Cow<'_, str> {
    let shorten = || {
        let topology = field(json, &["spec", "topology"])?;
        let weight = weight::of_json(topology);
        if weight <= MAX_SPEC_BYTES || field(json, &["kind"])? != r#""Cluster""# {
            return None;
        }
        let kept = |name| field(topology, &[name]).and_then(|json| from_str::<&RawValue>(json).ok());
        let marker = json!({"name": TOO_LARGE, "value": weight::excess(weight, MAX_SPEC_BYTES)});
        let rest = json!({"classRef": kept("classRef"), "version": kept("version"), "variables": [marker]});
        let shortened = with_field(json, &["spec", "topology"], Some(&rest.to_string()))?;
        with_field(&shortened, &["metadata", "managedFields"], None)
    };
    if weight::of_json(json) <= MAX_SPEC_BYTES {
        return json.into();
    }
    shorten().map_or(json.into(), Cow::Owned)
}

/// For a topology that [`without_large_topology`] has cut down. Completes a sentence about it.
pub fn excess_of(topology: &Topology) -> Option<&str> {
    topology.variables.iter().find(|variable| variable.name == TOO_LARGE)?.value.as_str()
}

/// The text of a nested field. Nothing but the keys on the way to it is parsed.
pub fn field<'a>(json: &'a str, path: &[&str]) -> Option<&'a str> {
    path.iter().try_fold(json, |json, name| Some(from_str::<Fields>(json).ok()?.remove(*name)?.get()))
}

/// The text with a nested field set or removed. `None` if the field's parent is not an object.
pub fn with_field(json: &str, path: &[&str], value: Option<&str>) -> Option<String> {
    let (name, rest) = path.split_first()?;
    let inner;
    let mut fields: Fields = from_str(json).ok()?;
    let value = if rest.is_empty() {
        value
    } else {
        inner = with_field(fields.get(*name)?.get(), rest, value)?;
        Some(inner.as_str())
    };
    match value {
        Some(value) => fields.insert((*name).to_owned(), from_str(value).ok()?),
        None => fields.remove(*name),
    };
    serde_json::to_string(&fields).ok()
}

pub fn without_managed_fields(json: &str) -> Result<Value> {
    read(json, |_| Ok(None))
}

/// Only the records of applies keep their `fieldsV1`.
pub fn with_applied_fields(json: &str) -> Result<Value> {
    #[derive(Deserialize)]
    struct Record {
        operation: Option<String>,
    }
    let record = |json: &RawValue| match from_str::<Record>(json.get())?.operation.as_deref() {
        Some("Apply") => from_str(json.get()),
        _ => map_fields(json.get(), |name, field| (name != "fieldsV1").then(|| from_str(field)).transpose()),
    };
    read(json, |records| {
        from_str::<Vec<&RawValue>>(records)?.into_iter().map(record).collect::<Result<_>>().map(Some)
    })
}

fn read(json: &str, managed_fields: impl Fn(&str) -> Result<Option<Value>>) -> Result<Value> {
    let of_metadata = |name: &str, field: &str| match name {
        "managedFields" if field.starts_with('[') => managed_fields(field),
        _ => from_str(field).map(Some),
    };
    map_fields(json, |name, field| match name {
        "metadata" => map_fields(field, of_metadata).map(Some),
        _ => from_str(field).map(Some),
    })
}

fn map_fields(json: &str, read: impl Fn(&str, &str) -> Result<Option<Value>>) -> Result<Value> {
    if !json.trim_start().starts_with('{') {
        return from_str(json);
    }
    let fields: Fields = from_str(json)?;
    let kept = |(name, field): (String, &RawValue)| {
        Some(read(&name, field.get()).transpose()?.map(|value| (name, value)))
    };
    fields.into_iter().filter_map(kept).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_loses_a_topology_that_is_over_the_limit_and_still_decodes() {
        let object = |kind: &str, items: usize| {
            let variables = json!([{"name": "a", "value": vec![json!({"a": 1}); items]}]);
            let topology = json!({"classRef": {"name": "c"}, "version": "v1.34.0", "variables": variables});
            json!({"kind": kind, "metadata": {"name": "a"}, "spec": {"paused": true, "topology": topology}})
                .to_string()
        };
        for json in [object("Cluster", 5000), object("InfraCluster", 10_000)] {
            assert_eq!(without_large_topology(&json), json);
        }
        let cluster: crate::api::Cluster =
            from_str(&without_large_topology(&object("Cluster", 10_000))).unwrap();
        let topology = cluster.spec.topology.unwrap();
        assert_eq!((cluster.spec.paused, topology.version.as_str()), (Some(true), "v1.34.0"));
        assert_eq!(excess_of(&topology), Some("takes 8 MiB in memory, and the limit is 4 MiB"));
    }

    #[test]
    fn nothing_but_managed_fields_is_left_out() {
        let records = ["Apply", "Update"]
            .map(|it| json!({"manager": "a", "operation": it, "fieldsV1": {"f:spec": {}}}));
        let object =
            |metadata| json!({"metadata": metadata, "spec": {"managedFields": [1], "metadata": null}});
        let json = format!("{:#}", object(json!({"name": "a", "managedFields": records})));
        assert_eq!(without_managed_fields(&json).unwrap(), object(json!({"name": "a"})));
        let kept = json!([records[0], {"manager": "a", "operation": "Update"}]);
        assert_eq!(with_applied_fields(&json).unwrap(), object(json!({"name": "a", "managedFields": kept})));
    }
}
