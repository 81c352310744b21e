//! What the planners' tests share.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

#[track_caller]
pub fn decode<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

#[track_caller]
pub fn patched<T: Serialize + DeserializeOwned>(object: &T, patch: &Value) -> T {
    let mut object = json!(object);
    merge(&mut object, patch);
    decode(object)
}

/// A JSON merge patch.
pub fn merge(target: &mut Value, patch: &Value) {
    let Value::Object(fields) = patch else { return *target = patch.clone() };
    if !target.is_object() {
        *target = json!({});
    }
    for (name, value) in fields {
        match value {
            Value::Null => _ = target.as_object_mut().unwrap().remove(name),
            _ => merge(&mut target[name], value),
        }
    }
}
