//! The fields in which two versions of an object differ, and the patch between two manifests.

use std::collections::BTreeSet;

use capstan_api::names::annotation;
use serde::Serialize;
use serde_json::{Value, json};

pub(super) const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(super) struct Field {
    pub path: String,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub before: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub after: Value,
}

/// The parts of an object that are compared: its spec, its labels, and its annotations except those that record an
/// apply.
pub(super) fn content(object: &Value) -> Value {
    let map = |name: &str| object["metadata"][name].as_object().cloned().unwrap_or_default();
    let mut annotations = map("annotations");
    annotations.retain(|key, _| key != LAST_APPLIED && key != annotation::APPLIED);
    json!({"metadata": {"labels": map("labels"), "annotations": annotations}, "spec": object["spec"]})
}

/// The fields in which the [`content`] of two objects differs.
pub(super) fn between(before: &Value, after: &Value) -> Vec<Field> {
    let mut fields = Vec::new();
    walk("", &content(before), &content(after), &mut fields);
    fields
}

fn walk(path: &str, before: &Value, after: &Value, fields: &mut Vec<Field>) {
    let is_unset = |value: &Value| value.is_null() || *value == json!([]);
    match (before, after) {
        _ if before == after || (is_unset(before) && is_unset(after)) => {}
        (Value::Object(old), Value::Object(new)) => {
            for name in old.keys().chain(new.keys()).collect::<BTreeSet<&String>>() {
                let path = if !name.chars().all(|letter| letter.is_ascii_alphanumeric()) {
                    format!("{path}[{name}]")
                } else if path.is_empty() {
                    name.clone()
                } else {
                    format!("{path}.{name}")
                };
                walk(&path, &before[name], &after[name], fields);
            }
        }
        (Value::Array(old), Value::Array(new)) => {
            // Skip the common prefix and suffix, so that an added or removed item does not show as a change to all
            // later items.
            let start = old.iter().zip(new).take_while(|(one, other)| one == other).count();
            let (old, new) = (&old[start..], &new[start..]);
            let end = old.iter().rev().zip(new.iter().rev()).take_while(|(one, other)| one == other).count();
            let (old, new) = (&old[..old.len() - end], &new[..new.len() - end]);
            for index in 0..old.len().max(new.len()) {
                let [one, other] = [old, new].map(|items| items.get(index).unwrap_or(&Value::Null));
                walk(&format!("{path}[{}]", start + index), one, other, fields);
            }
        }
        _ => fields.push(Field { path: path.to_owned(), before: before.clone(), after: after.clone() }),
    }
}

/// Turns a manifest into the merge patch that `kubectl apply` sends. A field that the `last` applied manifest had and
/// this one lacks is set to null, which removes it.
pub(super) fn mark_removals(last: &Value, manifest: &mut Value) {
    let (Value::Object(last), Value::Object(fields)) = (last, manifest) else { return };
    for (name, old) in last {
        mark_removals(old, fields.entry(name).or_insert(Value::Null));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_differs_is_listed_by_its_path() {
        let before =
            json!({"metadata": {"uid": "1"}, "spec": {"list": [1, 2, {"a": 1}], "empty": [], "gone": true}});
        let labels = json!({"a.b/c": "d"});
        let after =
            json!({"metadata": {"uid": "2", "labels": labels}, "spec": {"list": [1, 9, 2, {"a": 1}]}});
        assert_eq!(
            json!(between(&before, &after)),
            json!([
                {"path": "metadata.labels[a.b/c]", "after": "d"},
                {"path": "spec.gone", "before": true},
                {"path": "spec.list[1]", "after": 9},
            ])
        );
    }

    #[test]
    fn a_field_that_leaves_the_manifest_is_removed() {
        let mut manifest = json!({"spec": {"kept": {"a": 2}}});
        mark_removals(&json!({"spec": {"kept": {"a": 1, "b": 1}, "gone": {"c": 1}}}), &mut manifest);
        assert_eq!(manifest, json!({"spec": {"kept": {"a": 2, "b": null}, "gone": null}}));
    }
}
