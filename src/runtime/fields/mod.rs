//! Single fields of an object: their addresses, their owners, and whether an apply would really change them. No I/O.

mod comparison;
mod drift;
mod path;
mod receipt;

pub(super) use comparison::{Difference, Leniency, differences, owners};
pub(super) use drift::drift;
pub(super) use path::{Path, selects};
pub(super) use receipt::Receipt;
use serde_json::Value;

use crate::api::names::annotation;

/// Leaves annotations that are not a map for the server to refuse.
pub(super) fn annotate(body: &mut Value, key: &str, value: &str) {
    let annotations: &mut Value = &mut body["metadata"]["annotations"];
    if annotations.is_null() || annotations.is_object() {
        annotations[key] = value.into();
    }
}

/// The object without the annotations that come with a write and are no part of its intent.
pub(super) fn without_notes(object: &Value) -> Value {
    let mut object = object.clone();
    for key in [annotation::APPLIED, annotation::DRY_RUN] {
        Path::of(&["metadata", "annotations", key]).put(&mut object, Value::Null);
    }
    object
}
