//! Asks CanUpdateMachine or CanUpdateMachineSet.
//!
//! The extension is sent the current and the desired objects, and replies with a patch for each current one that shows
//! what it can change. An update in place is possible only if nothing then differs.

use std::collections::{BTreeSet, HashMap};

use capstan_api::hooks::Patch;
use capstan_api::{Kind, MetaExt, ObjectMeta};
use capstan_extensions::{Answered, Extensions, Handler, QueryError};
use capstan_runtime::View;
use serde::Deserialize;
use serde_json::{Value, json};

/// One of the objects that the question is about.
pub(crate) struct Subject {
    /// The object's field in the request, such as `infrastructureMachine`.
    pub field: &'static str,
    pub current: Value,
    pub desired: Value,
    /// JSON pointers to what must be equal once `current` is patched.
    pub compared: &'static [&'static str],
}

/// An object as the in-place hooks get it.
pub(crate) fn object(kind: &Kind, metadata: &ObjectMeta, spec: &Value) -> Value {
    let kept = json!({
        "name": metadata.name(),
        "namespace": metadata.namespace,
        "labels": metadata.labels.clone().unwrap_or_default(),
        "annotations": metadata.annotations.clone().unwrap_or_default(),
    });
    let spec = if spec.is_null() { &json!({}) } else { spec };
    capstan_api::hooks::for_request(&kind.api_version(), &kind.name, json!({"metadata": kept, "spec": spec}))
}

/// The fields that the extension cannot change in place, each with its object's kind.
pub(crate) async fn refused_fields(
    view: &View,
    extensions: &Extensions,
    handler: &Handler,
    subjects: &[Subject],
) -> Result<Vec<String>, QueryError> {
    // A set's replicas and annotations change throughout a rollout, and do not change the answer.
    let identity: Vec<(&Value, Vec<[Option<&Value>; 2]>)> = (subjects.iter())
        .map(|it| {
            (
                &it.current["metadata"]["name"],
                it.compared.iter().map(|path| [it.current.pointer(path), it.desired.pointer(path)]).collect(),
            )
        })
        .collect();
    let request = || {
        let side = |pick: fn(&Subject) -> &Value| -> Value {
            subjects.iter().map(|it| (it.field, pick(it).clone())).collect()
        };
        json!({"current": side(|it| &it.current), "desired": side(|it| &it.desired)})
    };
    let answered: Answered<HashMap<String, Value>> =
        extensions.ask_about(view, handler, &identity, request).await?;
    let mut refused = Vec::new();
    for subject in subjects {
        let field = format!("{}Patch", subject.field);
        let patch =
            answered.reply.get(&field).filter(|patch| !patch.is_null()).map(Patch::deserialize).transpose();
        let patch = patch.map_err(|_| answered.reject(&format!("{field} has the wrong type")))?;
        let remaining = subject.remaining(&patch.unwrap_or_default());
        refused.extend(remaining.map_err(|problem| answered.reject(&format!("{field} fails: {problem}")))?);
    }
    Ok(refused)
}

impl Subject {
    /// The fields that still differ after the patch.
    fn remaining(&self, patch: &Patch) -> Result<Vec<String>, String> {
        let mut patched = self.current.clone();
        patch.apply_to(&mut patched)?;
        let mut paths = Vec::new();
        for pointer in self.compared {
            let [patched, desired] =
                [&patched, &self.desired].map(|object| object.pointer(pointer).unwrap_or(&Value::Null));
            differences(patched, desired, pointer[1..].replace('/', "."), &mut paths);
        }
        let kind = self.desired["kind"].as_str().unwrap_or_default();
        Ok(paths.into_iter().map(|path| format!("{kind} {path}")).collect())
    }
}

/// A missing list equals an empty one, because an extension's types do not keep the two apart. An empty object is not
/// the same as none, because its mere presence can turn a feature on.
fn differences(a: &Value, b: &Value, path: String, paths: &mut Vec<String>) {
    let is_empty = |value: &Value| value.is_null() || value.as_array().is_some_and(Vec::is_empty);
    match (a, b) {
        (Value::Object(left), Value::Object(right)) => {
            for name in left.keys().chain(right.keys()).collect::<BTreeSet<&String>>() {
                differences(&a[name], &b[name], format!("{path}.{name}"), paths);
            }
        }
        _ if a == b || (is_empty(a) && is_empty(b)) => {}
        _ => paths.push(path),
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::{BASE64_STANDARD, Engine};

    use super::*;

    #[test]
    fn only_what_still_differs_after_the_patch_is_refused() {
        let subject = Subject {
            field: "host",
            current: json!({"kind": "Host", "metadata": {"name": "a"}, "spec": {"image": "1", "disk": {"size": 1}, "keys": []}}),
            desired: json!({"kind": "Host", "metadata": {"name": "b"}, "spec": {"image": "2", "disk": {"size": 2}}}),
            compared: &["/spec"],
        };
        for (spec, refused) in [
            (json!({}), vec!["Host spec.disk.size", "Host spec.image"]),
            (json!({"image": "2"}), vec!["Host spec.disk.size"]),
            (json!({"image": "2", "disk": {"size": 2}}), vec![]),
            (json!({"image": "3", "disk": {"size": 2}, "gpu": {}}), vec!["Host spec.gpu", "Host spec.image"]),
        ] {
            let encoded = BASE64_STANDARD.encode(json!({"spec": spec}).to_string());
            let patch = Patch { patch_type: Some("JSONMergePatch".into()), patch: Some(encoded) };
            assert_eq!(subject.remaining(&patch).unwrap(), refused);
        }
    }
}
