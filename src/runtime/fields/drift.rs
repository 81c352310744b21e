//! The differences that may be a provider's round trip through its own types, and may as well be someone's edit.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Path;
use super::comparison::{Leniency, differences, is_empty};

/// Bounds what a receipt records, and so the writes that drift can cause.
pub const MAX_DRIFTED_FIELDS: usize = 32;
const MAX_FIELD_BYTES: usize = 200;

/// The keys that were added inside an atomic value, and the empty objects that were removed. Each is given as text, such
/// as `spec.ports[*].protocol`, with the declared field that it is in. `result` is what an apply would make of `live`.
pub fn drift(live: &Value, result: &Value, manager: &str) -> BTreeMap<String, Path> {
    let plain = differences(live, result, manager, Leniency::EmptiesAndDefaults);
    let mut drift = BTreeMap::new();
    for tolerated in differences(live, result, manager, Leniency::Nothing).difference(&plain) {
        let path = &tolerated.path;
        compare(path.get(live), path.get(result), &path.to_string(), &mut |field| {
            if drift.len() < MAX_DRIFTED_FIELDS {
                drift.insert(field[..field.floor_char_boundary(MAX_FIELD_BYTES)].to_owned(), path.clone());
            }
        });
    }
    drift
}

/// An empty list means the same as none. An empty object can be a switch, as Kamaji's add-ons are.
fn compare(found: &Value, wanted: &Value, field: &str, report: &mut impl FnMut(&str)) {
    match (found, wanted) {
        (Value::Null, Value::Object(wanted)) if wanted.is_empty() => report(field),
        (_, Value::Object(wanted)) => {
            for (name, value) in wanted {
                compare(&found[name], value, &format!("{field}.{name}"), report);
            }
            for (name, value) in found.as_object().into_iter().flatten() {
                if !wanted.contains_key(name) && !is_empty(value) {
                    report(&format!("{field}.{name}"));
                }
            }
        }
        (Value::Array(found), Value::Array(wanted)) => {
            for (found, wanted) in found.iter().zip(wanted) {
                compare(found, wanted, &format!("{field}[*]"), report);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_added_key_and_a_removed_empty_object_are_drift_and_a_changed_value_is_not() {
        let object = |owner: &str, field: &Value| {
            let record = json!({"manager": owner, "operation": "Apply", "fieldsV1": {"f:field": {}}});
            json!({"metadata": {"managedFields": [record]}, "field": field})
        };
        for (found, wanted, expected) in [
            (json!([{"a": 1, "b": 2}, {"b": 3}]), json!([{"a": 1}, {}]), &["field[*].b"][..]),
            (json!(null), json!({"switch": {}, "list": []}), &["field.switch"]),
            (json!([{"a": 1, "c": {}}]), json!([{"a": 1, "b": []}]), &[]),
            (json!([{"a": 2, "b": 2}]), json!([{"a": 1}]), &[]),
        ] {
            let drift = drift(&object("provider", &found), &object("us", &wanted), "us");
            assert_eq!(Vec::from_iter(drift.keys()), expected, "{found} for {wanted}");
        }
    }
}
