//! Works with single fields of an object: their paths, their owners, and whether an apply would change them. No I/O.

mod applied;
mod applied_annotation;
mod comparison;
mod drift;
pub(crate) mod managers;
mod path;

use capstan_meta::names::annotation;
use serde_json::Value;

pub use self::applied::Declared;
pub(crate) use self::applied::{Applied, LastApplied, intent_digest};
pub(crate) use self::applied_annotation::AppliedAnnotation;
pub(crate) use self::comparison::{Difference, Tolerance, differences, owners};
pub(crate) use self::drift::drift;
pub(crate) use self::path::{Path, selects};

/// Sets an annotation. If `annotations` is not a map, it is left as it is, and the server will refuse the object.
pub(crate) fn annotate(body: &mut Value, key: &str, value: &str) {
    let annotations: &mut Value = &mut body["metadata"]["annotations"];
    if annotations.is_null() || annotations.is_object() {
        annotations[key] = value.into();
    }
}

/// The object without the annotations that the writer adds, which are not part of the intent.
pub(crate) fn without_writer_annotations(object: &Value) -> Value {
    let mut object = object.clone();
    for key in [annotation::APPLIED, annotation::DRY_RUN] {
        Path::of(&["metadata", "annotations", key]).put(&mut object, Value::Null);
    }
    object
}
