//! The `conversion-data` annotation, which preserves the fields that an old API version lacks.
//!
//! Converting an object to an old version saves a copy of the current object in the annotation. When a client writes
//! the old object back, whatever the client did not edit is restored from that copy.

use std::collections::BTreeSet;

use capstan_limits::weight;
use serde_json::{Map, Value};

use super::json_path;
use crate::names::annotation::CONVERSION_DATA;

/// What the API server allows for all of an object's annotations. It fails a conversion that gives more.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;
/// The length above which a string may be left out of the copy. Every longer string is in the old object too.
const LONG_STRING_BYTES: usize = 256;
/// The longest list that is searched for moved items, as the search takes quadratic time. Only a list in a variable can
/// be longer.
const MAX_SEARCHED_ITEMS: usize = 2000;

/// The copy to save: the object without its metadata.
pub(super) fn content(object: &Value) -> Value {
    let fields = object.as_object().into_iter().flatten().filter(|(name, _)| *name != "metadata");
    fields.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// Saves `content` in the object's annotation. If it does not fit, its long strings are emptied. If it still does not
/// fit, it is not saved.
pub(super) fn attach(mut content: Value, object: &mut Value) {
    let mut annotations = object["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    annotations.remove(CONVERSION_DATA);
    let used: usize =
        annotations.iter().map(|(key, text)| key.len() + text.as_str().map_or(0, str::len)).sum();
    let room = MAX_ANNOTATION_BYTES.saturating_sub(used + CONVERSION_DATA.len());
    let mut json = content.to_string();
    if json.len() > room {
        blank_long_strings(&mut content);
        json = content.to_string();
    }
    if json.len() <= room {
        annotations.insert(CONVERSION_DATA.to_owned(), json.into());
        json_path::insert(object, "metadata.annotations", annotations.into());
    }
}

fn blank_long_strings(value: &mut Value) {
    match value {
        Value::String(text) if text.len() > LONG_STRING_BYTES => text.clear(),
        Value::Array(items) => items.iter_mut().for_each(blank_long_strings),
        Value::Object(fields) => fields.values_mut().for_each(blank_long_strings),
        _ => {}
    }
}

/// Removes the annotation, and returns the saved copy. A copy that is too large or does not parse is ignored, because
/// an error would fail every list request that includes the object.
pub(super) fn detach(object: &mut Value) -> Option<Value> {
    /// The memory to reserve, in multiples of the saved copy: restoring sends a clone of it on a round trip.
    const COPIES: usize = 3;
    let json = remove(object)?;
    let json = json.as_str().filter(|json| json.len() <= MAX_ANNOTATION_BYTES)?;
    let weight = Some(weight::of_json(json)).filter(|weight| *weight <= weight::MAX_OBJECT_BYTES)?;
    capstan_limits::require(COPIES * weight).ok()?;
    serde_json::from_str::<Map<String, Value>>(json).ok().map(Value::from)
}

/// Removes the annotation, and returns its value unparsed.
pub(super) fn remove(object: &mut Value) -> Option<Value> {
    let annotations = json_path::get_mut(object, "metadata.annotations")?.as_object_mut()?;
    let json = annotations.remove(CONVERSION_DATA)?;
    if annotations.is_empty() {
        object["metadata"].as_object_mut()?.remove("annotations");
    }
    Some(json)
}

/// Restores from `saved` every part of the spec and status that the client did not edit. `unedited` is `saved` after a
/// round trip through the old version without the annotation, so a part that equals it was not edited.
pub(super) fn restore(object: &mut Value, unedited: &Value, saved: &Value) {
    for part in ["spec", "status"] {
        restore_field(object, part, unedited, saved);
    }
}

fn restore_field(object: &mut Value, name: &str, unedited: &Value, saved: &Value) {
    let Some(fields) = object.as_object_mut() else { return };
    let mut value = fields.remove(name).unwrap_or_default();
    restore_value(&mut value, &unedited[name], &saved[name]);
    if !value.is_null() {
        fields.insert(name.to_owned(), value);
    }
}

fn restore_value(value: &mut Value, unedited: &Value, saved: &Value) {
    if value == unedited {
        return value.clone_from(saved);
    }
    match (&mut *value, unedited, saved) {
        (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => {
            let was_absent = value.is_null();
            if was_absent {
                *value = Map::new().into();
            }
            let names: BTreeSet<&String> = saved.as_object().into_iter().flat_map(Map::keys).collect();
            for name in names {
                restore_field(value, name, unedited, saved);
            }
            // If the client removed this field, keep it only if it has values that the old version could not show.
            if was_absent && !has_non_zero_values(value) {
                *value = Value::Null;
            }
        }
        (Value::Array(items), Value::Array(unedited), Value::Array(saved)) => {
            let searched =
                if items.len().max(unedited.len()) <= MAX_SEARCHED_ITEMS { &unedited[..] } else { &[] };
            for (index, item) in items.iter_mut().enumerate() {
                let index = searched.iter().position(|before| before == item).unwrap_or(index);
                // A list that the old version has as a map comes back in another order.
                if let Some((before, saved)) = unedited.get(index).zip(saved.get(index))
                    && before["name"] == saved["name"]
                    && before["name"] == item["name"]
                {
                    restore_value(item, before, saved);
                }
            }
        }
        _ => {}
    }
}

/// Whether `value` contains anything but zero values, which mean the same as unset.
fn has_non_zero_values(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().any(has_non_zero_values),
        Value::Array(items) => !items.is_empty(),
        scalar => !(scalar.is_null() || *scalar == false || *scalar == 0 || *scalar == ""),
    }
}
