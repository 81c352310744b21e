//! Hashes of parts of an object. A reconcile that reads one part is not triggered by changes to the rest.
//!
//! These hashes may differ between builds, so none is ever stored.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;

pub fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Covers the spec, the labels, annotations and finalizers, and whether the object is being deleted.
pub fn of_spec(object: &Value) -> u64 {
    of_metadata(object, &["uid", "generation", "deletionTimestamp", "labels", "annotations", "finalizers"])
}

/// Covers everything that a server-side apply can declare.
pub fn of_applied_fields(object: &Value) -> u64 {
    of_metadata(object, &["uid", "generation", "labels", "annotations", "ownerReferences", "finalizers"])
}

pub fn of_metadata(object: &Value, fields: &[&str]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for field in fields {
        object["metadata"][field].hash(&mut hasher);
    }
    hasher.finish()
}
