//! Reduces an object to what the cache needs, in the cases where keeping all of it would let users fill the manager's
//! memory.

use capstan_meta::names::group;
use capstan_meta::raw_json;
use serde_json::{Value, json};

/// The most items that are kept of each map and list in the metadata of an undecodable object.
const MAX_ITEMS: usize = 32;
/// Longer items of those maps and lists are dropped.
const MAX_ITEM_BYTES: usize = 1024;

/// For Secrets and ConfigMaps, most of which have nothing to do with Cluster API.
pub(crate) fn drop_foreign_labels_and_annotations(object: &mut Value) {
    for pointer in ["/metadata/labels", "/metadata/annotations"] {
        if let Some(Value::Object(map)) = object.pointer_mut(pointer) {
            map.retain(|key, _| key.contains(group::CORE));
        }
    }
}

/// What is kept of an object that is too large or does not decode. It must still be found by its cluster and its owner,
/// or it would look deleted.
pub(crate) fn skeleton(json: &str, indexed_spec_fields: &[&str]) -> Value {
    let text = |path: &[&str]| -> Option<String> { serde_json::from_str(raw_json::field(json, path)?).ok() };
    let metadata = raw_json::field(json, &["metadata"])
        .and_then(|all| raw_json::with_field(all, &["managedFields"], None));
    let mut metadata: Value = metadata.and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
    for field in metadata.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()) {
        shorten(field);
    }
    let mut skeleton = json!({"metadata": metadata});
    for field in ["clusterName"].iter().chain(indexed_spec_fields) {
        skeleton["spec"][field] = text(&["spec", field]).into();
    }
    skeleton
}

/// Limits a map or list. Cluster API's own keys and the controlling owner are kept in preference to other items.
fn shorten(field: &mut Value) {
    let is_short = |item: &Value| item.to_string().len() <= MAX_ITEM_BYTES;
    match field {
        Value::Object(map) => {
            let mut entries: Vec<(String, Value)> = std::mem::take(map).into_iter().collect();
            entries.sort_by_key(|(key, _)| !key.contains(group::CORE));
            map.extend(entries.into_iter().filter(|(_, value)| is_short(value)).take(MAX_ITEMS));
        }
        Value::Array(items) => {
            items.sort_by_key(|item| item["controller"] != true);
            *items = std::mem::take(items).into_iter().filter(is_short).take(MAX_ITEMS).collect();
        }
        _ => {}
    }
}
