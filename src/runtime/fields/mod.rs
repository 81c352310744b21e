//! Single fields of an object: their addresses, their owners, and whether an apply would really change them. No I/O.

mod applied;
mod comparison;
mod drift;
pub(crate) mod managers;
mod path;
mod receipt;

use capstan_meta::names::annotation;
use serde_json::Value;

pub use self::applied::Declared;
pub(crate) use self::applied::{Applied, LastApplied, intent_digest};
pub(crate) use self::comparison::{Difference, Leniency, differences, owners};
pub(crate) use self::drift::drift;
pub(crate) use self::path::{Path, selects};
pub(crate) use self::receipt::Receipt;

/// Leaves annotations that are not a map for the server to refuse.
pub(crate) fn annotate(body: &mut Value, key: &str, value: &str) {
    let annotations: &mut Value = &mut body["metadata"]["annotations"];
    if annotations.is_null() || annotations.is_object() {
        annotations[key] = value.into();
    }
}

/// The object without the annotations that come with a write and are no part of its intent.
pub(crate) fn without_notes(object: &Value) -> Value {
    let mut object = object.clone();
    for key in [annotation::APPLIED, annotation::DRY_RUN] {
        Path::of(&["metadata", "annotations", key]).put(&mut object, Value::Null);
    }
    object
}
