//! Repairs `managedFields`, which the API server erases when it cannot convert an object.
//!
//! The next apply then gives every field to a placeholder manager. While the placeholder shares a field, no apply can
//! remove it.

use capstan_meta::names::annotation;
use serde_json::{Map, Value};

const PLACEHOLDER_MANAGER: &str = "before-first-apply";

fn records(object: &Value) -> &[Value] {
    object["metadata"]["managedFields"].as_array().map_or(&[], Vec::as_slice)
}

/// Whether the object's `managedFields` have been erased, and not repaired since.
pub(crate) fn are_lost(live: &Value) -> bool {
    records(live).is_empty() || records(live).iter().any(|record| record["manager"] == PLACEHOLDER_MANAGER)
}

/// The repaired `managedFields`: without the placeholder's entry, and with an entry for `manager`. If that is missing,
/// it is taken from `dry_run_result`, the result of a dry run of the manager's apply.
pub(crate) fn repaired(live: &Value, dry_run_result: &Value, manager: &str) -> Vec<Value> {
    let is_ours = |record: &Value| {
        record["manager"] == manager && record["operation"] == "Apply" && record["subresource"].is_null()
    };
    let mut kept: Vec<Value> = records(live).to_vec();
    kept.retain(|record| record["manager"] != PLACEHOLDER_MANAGER);
    if !kept.iter().any(is_ours) {
        kept.extend(
            records(dry_run_result).iter().find(|record| is_ours(record)).cloned().map(without_dry_run_mark),
        );
    }
    kept
}

fn without_dry_run_mark(mut record: Value) -> Value {
    if let Some(Value::Object(metadata)) = record.pointer_mut("/fieldsV1/f:metadata") {
        if let Some(Value::Object(annotations)) = metadata.get_mut("f:annotations") {
            annotations.remove(&format!("f:{}", annotation::DRY_RUN));
        }
        metadata.retain(|_, owned| !owned.as_object().is_some_and(Map::is_empty));
    }
    record
}

/// The API versions that an object's records name, besides the one that it was read at.
pub(crate) fn other_versions(records: &Value, object: &Value) -> Box<[String]> {
    let Some(own) = object["apiVersion"].as_str() else { return Box::default() };
    let named = records.as_array().into_iter().flatten().filter_map(|record| record["apiVersion"].as_str());
    let mut others: Vec<&str> = named.filter(|version| *version != own).collect();
    others.sort_unstable();
    others.dedup();
    others.into_iter().map(str::to_owned).collect()
}
