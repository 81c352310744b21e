//! Compares an object with what a dry run says that an apply would make of it.
//!
//! The dry run accounts for the schema's defaults and for webhooks. It does not account for what a provider's
//! controller does afterwards: that writes the object back from its own types, which drops empty lists and maps and
//! fills in defaults.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Path;

/// Which differences are attributed to a provider, and so are ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tolerance {
    /// Every difference counts. This is for an intent that has changed: an empty value may be new, and an extra key may
    /// be one that the intent has dropped.
    Exact,
    /// An empty list or map equals a missing one.
    EmptyValues,
    /// Extra keys inside an atomic value are ignored too.
    EmptyValuesAndDefaults,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Difference {
    pub path: Path,
    /// True if the value is right, and the apply would only gain or give up the field's ownership.
    pub is_ownership_only: bool,
}

/// The fields in which `live` differs from the dry run's `result`. Only fields that `manager` owns in either count, so
/// a webhook that stamps every request changes nothing.
pub fn differences(
    live: &Value,
    result: &Value,
    manager: &str,
    tolerance: Tolerance,
) -> BTreeSet<Difference> {
    let [before, after] = [live, result].map(|object| applied_by(manager, object));
    let paths: Vec<&Path> = before.union(&after).collect();
    // The paths are sorted, so a parent comes right before its children.
    let is_parent =
        |index: usize, path: &Path| paths.get(index + 1).is_some_and(|next| next.starts_with(path));
    let leaves = paths.iter().enumerate().filter(|(index, path)| !is_parent(*index, path));
    let differences = leaves.filter_map(|(_, &path)| {
        let (current, desired) = (path.get(live), path.get(result));
        if current == desired {
            let changes_owner = before.contains(path) != after.contains(path) && !is_empty(current);
            return changes_owner.then(|| Difference { path: path.clone(), is_ownership_only: true });
        }
        let was_edited_by_hand = || owners(live, path).any(|record| is_kubectl(&record["manager"]));
        let is_tolerated = match tolerance {
            Tolerance::Exact => false,
            Tolerance::EmptyValues => covers(current, desired, false),
            // A field that the intent has dropped is not a default of anything.
            Tolerance::EmptyValuesAndDefaults => {
                covers(current, desired, !desired.is_null() && !was_edited_by_hand())
            }
        };
        (!is_tolerated).then(|| Difference { path: path.up_to_first_missing(live), is_ownership_only: false })
    });
    differences.collect()
}

/// The records in `managedFields` that own the field as a whole.
pub fn owners<'a>(object: &'a Value, path: &'a Path) -> impl Iterator<Item = &'a Value> {
    records(object).filter(|record| Path::in_field_set(&record["fieldsV1"]).contains(path))
}

fn records(object: &Value) -> impl Iterator<Item = &Value> {
    object["metadata"]["managedFields"].as_array().into_iter().flatten()
}

fn applied_by(manager: &str, object: &Value) -> BTreeSet<Path> {
    let is_its = |record: &&Value| {
        record["manager"] == manager && record["operation"] == "Apply" && record["subresource"].is_null()
    };
    records(object).filter(is_its).flat_map(|record| Path::in_field_set(&record["fieldsV1"])).collect()
}

fn is_kubectl(manager: &Value) -> bool {
    manager.as_str().is_some_and(|name| name.starts_with("kubectl"))
}

/// Whether `current` has everything that `desired` has. An extra list item is never allowed, or a list could not be
/// cleared.
fn covers(current: &Value, desired: &Value, allows_extra_keys: bool) -> bool {
    match (current, desired) {
        (Value::Object(fields), Value::Object(desired_fields)) => {
            let mut extra = fields.iter().filter(|(name, _)| !desired_fields.contains_key(*name));
            desired_fields.iter().all(|(name, value)| covers(&current[name], value, allows_extra_keys))
                && (allows_extra_keys || extra.all(|(_, value)| is_empty(value)))
        }
        (Value::Array(items), Value::Array(desired)) => {
            items.len() == desired.len()
                && items.iter().zip(desired).all(|(item, desired)| covers(item, desired, allows_extra_keys))
        }
        _ => current == desired || (is_empty(current) && is_empty(desired)),
    }
}

pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.values().all(is_empty),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn object(owner: &str, field: &Value) -> Value {
        let record = json!({"manager": owner, "operation": "Apply", "fieldsV1": {"f:field": {}}});
        json!({"metadata": {"managedFields": [record]}, "field": field})
    }

    #[test]
    fn each_tolerance_ignores_more_and_none_ignores_a_changed_value_or_an_extra_item() {
        use Tolerance::*;
        for (owner, current, desired, tolerated_by) in [
            ("us", json!([1]), json!([1]), 3),
            ("provider", json!(null), json!([]), 2),
            ("provider", json!(null), json!({"inner": []}), 2),
            ("provider", json!([{"a": 1, "c": {}}]), json!([{"a": 1, "b": []}]), 2),
            ("provider", json!([{"a": 1, "b": 2}]), json!([{"a": 1}]), 1),
            ("kubectl-edit", json!([{"a": 1, "b": 2}]), json!([{"a": 1}]), 0),
            ("provider", json!([{"a": 2}]), json!([{"a": 1}]), 0),
            ("provider", json!(["default"]), json!([]), 0),
            ("provider", json!([1, 2]), json!([2, 1]), 0),
            ("provider", json!(null), json!(false), 0),
            ("provider", json!([1]), json!([1]), 0),
        ] {
            let (live, result) = (object(owner, &current), object("us", &desired));
            let tolerates = |tolerance: &Tolerance| differences(&live, &result, "us", *tolerance).is_empty();
            let all = [EmptyValuesAndDefaults, EmptyValues, Exact];
            let tolerant: Vec<Tolerance> = all.into_iter().filter(tolerates).collect();
            assert_eq!(tolerant, all[..tolerated_by], "{owner} has {current} for {desired}");
        }
    }
}
