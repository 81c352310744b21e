//! Single fields of an object: their addresses, their owners, and whether an apply would really change them. No I/O.

mod comparison;
mod path;
mod receipt;

pub(super) use comparison::{Difference, Leniency, differences, owners};
pub(super) use path::{Path, selects};
pub(super) use receipt::Receipt;
use serde_json::Value;

/// Leaves annotations that are not a map for the server to refuse.
pub(super) fn annotate(body: &mut Value, key: &str, value: &str) {
    let annotations: &mut Value = &mut body["metadata"]["annotations"];
    if annotations.is_null() || annotations.is_object() {
        annotations[key] = value.into();
    }
}
