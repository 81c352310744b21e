//! What the planners' tests share.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::api::conditions::{LegacyCondition, LegacyConditions, Severity, Stamp, Truth, Verdict};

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

/// An old condition list as text, in order of type: `Type` if True, `Type?Reason` if Unknown, and
/// `Type:Reason/Severity` if False.
pub fn old_list(conditions: &LegacyConditions) -> String {
    let describe = |found: &LegacyCondition| match (found.status, &found.reason, &found.severity) {
        (Truth::True, None, None) => found.r#type.clone(),
        (Truth::Unknown, Some(reason), None) => format!("{}?{reason}", found.r#type),
        (Truth::False, Some(reason), Some(severity)) => format!("{}:{reason}/{severity}", found.r#type),
        _ => panic!("{found:?} is not in the old shape"),
    };
    let mut all: Vec<String> = conditions.0.iter().map(describe).collect();
    all.sort();
    all.join(" ")
}

/// Adds a False condition, as another manager may have left it.
pub fn inherit(conditions: &mut LegacyConditions, r#type: &str, reason: &str) {
    let stamp = Stamp { generation: None, now: Default::default() };
    conditions.set(r#type, Verdict::no(reason), Severity::Info, stamp);
}

/// The patch that makes a Cluster one that was inherited, has been checked, and is held.
pub fn held() -> Value {
    let time = "2026-01-01T00:00:00Z";
    let condition = json!({"type": "TakeOverHeld", "status": "True", "reason": "R", "message": "", "lastTransitionTime": time});
    json!({"status": {"phase": "Provisioned", "conditions": [condition]}})
}
