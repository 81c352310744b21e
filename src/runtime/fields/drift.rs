//! Finds drift: differences that a provider may have caused by writing the object back from its own types, but that
//! could also be someone's edit.

use std::collections::BTreeMap;

use serde_json::Value;

use super::Path;
use super::comparison::{Tolerance, differences, is_empty};

/// Limits what the applied annotation records, and so the number of writes that drift can cause.
pub const MAX_DRIFTED_FIELDS: usize = 32;
const MAX_FIELD_BYTES: usize = 200;

/// The keys that were added inside an atomic value, and the empty objects that were removed. The map's keys are their
/// paths as text, such as `spec.ports[*].protocol`, and its values are the applied fields that contain them. `result`
/// is what an apply would make of `live`.
pub fn drift(live: &Value, result: &Value, manager: &str) -> BTreeMap<String, Path> {
    let plain = differences(live, result, manager, Tolerance::EmptyValuesAndDefaults);
    let mut drift = BTreeMap::new();
    for tolerated in differences(live, result, manager, Tolerance::Exact).difference(&plain) {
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
fn compare(current: &Value, desired: &Value, field: &str, report: &mut impl FnMut(&str)) {
    match (current, desired) {
        (Value::Null, Value::Object(desired)) if desired.is_empty() => report(field),
        (_, Value::Object(desired)) => {
            for (name, value) in desired {
                compare(&current[name], value, &format!("{field}.{name}"), report);
            }
            for (name, value) in current.as_object().into_iter().flatten() {
                if !desired.contains_key(name) && !is_empty(value) {
                    report(&format!("{field}.{name}"));
                }
            }
        }
        (Value::Array(current), Value::Array(desired)) => {
            for (current, desired) in current.iter().zip(desired) {
                compare(current, desired, &format!("{field}[*]"), report);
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
        for (current, desired, expected) in [
            (json!([{"a": 1, "b": 2}, {"b": 3}]), json!([{"a": 1}, {}]), &["field[*].b"][..]),
            (json!(null), json!({"switch": {}, "list": []}), &["field.switch"]),
            (json!([{"a": 1, "c": {}}]), json!([{"a": 1, "b": []}]), &[]),
            (json!([{"a": 2, "b": 2}]), json!([{"a": 1}]), &[]),
        ] {
            let drift = drift(&object("provider", &current), &object("us", &desired), "us");
            assert_eq!(Vec::from_iter(drift.keys()), expected, "{current} for {desired}");
        }
    }
}
