//! The annotation `conversion-data`: a copy of the current object, which travels with the old one.

use std::collections::BTreeSet;

use capstan_limits::weight;
use serde_json::{Map, Value};

use super::tree;
use crate::names::annotation::CONVERSION_DATA;

/// What the API server allows for all of an object's annotations. It fails a conversion that gives more.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;
/// No string that an old version lacks is longer.
const LONG_STRING_BYTES: usize = 256;
/// Finding the items that have moved takes the square of this. Only a list in a variable can be longer.
const MAX_SEARCHED_ITEMS: usize = 2000;

pub(super) fn content(object: &Value) -> Value {
    let fields = object.as_object().into_iter().flatten().filter(|(name, _)| *name != "metadata");
    fields.map(|(name, value)| (name.clone(), value.clone())).collect()
}

/// A copy that is too large goes without its long strings, or not at all.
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
        tree::insert(object, "metadata.annotations", annotations.into());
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

/// A copy that is too large or does not parse is passed over: refusing it would fail every list that the object is in.
pub(super) fn detach(object: &mut Value) -> Option<Value> {
    /// Restoring from it takes a round trip.
    const COPIES: usize = 3;
    let json = remove(object)?;
    let json = json.as_str().filter(|json| json.len() <= MAX_ANNOTATION_BYTES)?;
    let weight = Some(weight::of_json(json)).filter(|weight| *weight <= weight::MAX_OBJECT_BYTES)?;
    capstan_limits::require(COPIES * weight).ok()?;
    serde_json::from_str::<Map<String, Value>>(json).ok().map(Value::from)
}

pub(super) fn remove(object: &mut Value) -> Option<Value> {
    let annotations = tree::get_mut(object, "metadata.annotations")?.as_object_mut()?;
    let json = annotations.remove(CONVERSION_DATA)?;
    if annotations.is_empty() {
        object["metadata"].as_object_mut()?.remove("annotations");
    }
    Some(json)
}

/// Takes from `stashed` every part that the old client has left as it was given. `unedited` is what a round trip with
/// no stash makes of `stashed`.
pub(super) fn restore(object: &mut Value, unedited: &Value, stashed: &Value) {
    for part in ["spec", "status"] {
        restore_field(object, part, unedited, stashed);
    }
}

fn restore_field(object: &mut Value, name: &str, unedited: &Value, stashed: &Value) {
    let Some(fields) = object.as_object_mut() else { return };
    let mut value = fields.remove(name).unwrap_or_default();
    restore_value(&mut value, &unedited[name], &stashed[name]);
    if !value.is_null() {
        fields.insert(name.to_owned(), value);
    }
}

fn restore_value(value: &mut Value, unedited: &Value, stashed: &Value) {
    if value == unedited {
        return value.clone_from(stashed);
    }
    match (&mut *value, unedited, stashed) {
        (Value::Object(_) | Value::Null, Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => {
            let was_absent = value.is_null();
            if was_absent {
                *value = Map::new().into();
            }
            let names: BTreeSet<&String> = stashed.as_object().into_iter().flat_map(Map::keys).collect();
            names.into_iter().for_each(|name| restore_field(value, name, unedited, stashed));
            // A part that the client has removed stays only for the sake of what the client could not see.
            if was_absent && !has_hidden_values(value) {
                *value = Value::Null;
            }
        }
        (Value::Array(items), Value::Array(unedited), Value::Array(stashed)) => {
            let searched =
                if items.len().max(unedited.len()) <= MAX_SEARCHED_ITEMS { &unedited[..] } else { &[] };
            for (index, item) in items.iter_mut().enumerate() {
                let index = searched.iter().position(|before| before == item).unwrap_or(index);
                // A list that the old version has as a map comes back in another order.
                if let Some((before, stashed)) = unedited.get(index).zip(stashed.get(index))
                    && before["name"] == stashed["name"]
                    && before["name"] == item["name"]
                {
                    restore_value(item, before, stashed);
                }
            }
        }
        _ => {}
    }
}

/// Whether there is more than zeros, which mean the same as no value.
fn has_hidden_values(value: &Value) -> bool {
    match value {
        Value::Object(fields) => fields.values().any(has_hidden_values),
        Value::Array(items) => !items.is_empty(),
        scalar => !(scalar.is_null() || *scalar == false || *scalar == 0 || *scalar == ""),
    }
}
