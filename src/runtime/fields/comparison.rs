//! Compares an object with what a dry run says that an apply would make of it.
//!
//! The dry run cancels out what the schema and webhooks do. What a provider's controller does afterwards is left: it
//! writes the object back from its own types, which drops empty lists and maps and fills in defaults.

use std::collections::BTreeSet;

use serde_json::Value;

use super::Path;

/// Which differences are put down to a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leniency {
    /// The intent has changed, so an empty value may be new, and a surplus key may be one that it has dropped.
    Nothing,
    Empties,
    /// Also surplus keys inside a value that is applied as a whole.
    EmptiesAndDefaults,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Difference {
    pub path: Path,
    /// The value is right, but the applier would take the field up or let it go.
    pub is_in_ownership: bool,
}

/// Only fields that `manager` owns before or after count, so a webhook that stamps every request changes nothing.
pub fn differences(live: &Value, result: &Value, manager: &str, leniency: Leniency) -> BTreeSet<Difference> {
    let [before, after] = [live, result].map(|object| applied_by(manager, object));
    let paths: Vec<&Path> = before.union(&after).collect();
    // They are sorted, so one that stands for its children comes right before them.
    let is_parent =
        |index: usize, path: &Path| paths.get(index + 1).is_some_and(|next| next.starts_with(path));
    let leaves = paths.iter().enumerate().filter(|(index, path)| !is_parent(*index, path));
    let differences = leaves.filter_map(|(_, &path)| {
        let (found, wanted) = (path.get(live), path.get(result));
        if found == wanted {
            let changes_hands = before.contains(path) != after.contains(path) && !is_empty(found);
            return changes_hands.then(|| Difference { path: path.clone(), is_in_ownership: true });
        }
        let is_by_hand = || owners(live, path).any(|record| is_kubectl(&record["manager"]));
        let is_tolerated = match leniency {
            Leniency::Nothing => false,
            Leniency::Empties => covers(found, wanted, false),
            // A field that the intent has dropped is not a default of anything.
            Leniency::EmptiesAndDefaults => covers(found, wanted, !wanted.is_null() && !is_by_hand()),
        };
        (!is_tolerated).then(|| Difference { path: path.up_to_gap(live), is_in_ownership: false })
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

/// Whether `found` says all that `wanted` does. A list never has a surplus item, or it could not be cleared.
fn covers(found: &Value, wanted: &Value, allows_surplus: bool) -> bool {
    match (found, wanted) {
        (Value::Object(fields), Value::Object(wanted_fields)) => {
            let mut surplus = fields.iter().filter(|(name, _)| !wanted_fields.contains_key(*name));
            wanted_fields.iter().all(|(name, value)| covers(&found[name], value, allows_surplus))
                && (allows_surplus || surplus.all(|(_, value)| is_empty(value)))
        }
        (Value::Array(items), Value::Array(wanted)) => {
            items.len() == wanted.len()
                && items.iter().zip(wanted).all(|(item, wanted)| covers(item, wanted, allows_surplus))
        }
        _ => found == wanted || (is_empty(found) && is_empty(wanted)),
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
    fn each_leniency_puts_up_with_more_and_none_with_a_changed_value_or_a_surplus_item() {
        use Leniency::*;
        for (owner, found, wanted, tolerated_by) in [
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
            let (live, result) = (object(owner, &found), object("us", &wanted));
            let tolerates = |leniency: &Leniency| differences(&live, &result, "us", *leniency).is_empty();
            let all = [EmptiesAndDefaults, Empties, Nothing];
            let tolerant: Vec<Leniency> = all.into_iter().filter(tolerates).collect();
            assert_eq!(tolerant, all[..tolerated_by], "{owner} has {found} for {wanted}");
        }
    }
}
