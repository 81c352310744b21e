//! Proves, without sending it, that a server-side apply would change nothing. The body of an apply is called its
//! intent.
//!
//! `managedFields` say which fields a manager last applied. Extracting those fields from the object gives back what it
//! applied, unless someone has changed one since. The cache keeps a digest of the extracted fields, and a digest of
//! each label and annotation key among them.

use std::collections::BTreeMap;

use capstan_meta::ObjectMeta;
use capstan_meta::fingerprint::digest;
use capstan_meta::names::{annotation, field_manager};
use serde_json::{Map, Value};

use super::{AppliedAnnotation, selects};

/// What the cache knows of one field manager's applies to one object.
#[derive(Clone, Debug)]
pub(crate) struct Applied {
    /// A digest of the field manager's name.
    pub manager: u64,
    /// A digest of the fields that the manager owns, with their values.
    pub owned: u64,
    pub last: Option<LastApplied>,
    /// Whether another manager has taken over a list that was declared. `owned` then proves nothing: an intent that
    /// equals it has dropped the list, which is still there.
    has_lost_list: bool,
    /// Digests of the label and annotation keys that the manager owns.
    keys: Box<[u64]>,
}

/// The latest intent that this process has applied to an object, or has found to be applied already.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LastApplied {
    /// See [`intent_digest`].
    pub intent: u64,
    /// Whether applying it again would change nothing, even if defaults or ordering make it differ from what is owned.
    pub is_still_applied: bool,
}

/// What one field manager last applied to an object, and still owns.
#[derive(Clone, Debug, Default)]
pub struct Declared {
    pub(crate) applied: Option<Applied>,
    /// True if the API server has erased the manager's entry in `managedFields`. Any apply restores it.
    pub is_lost: bool,
}

impl Declared {
    /// The record that an apply of `intent` leaves, for planners' tests.
    pub fn by_applying(intent: &Value) -> Self {
        Self { applied: Some(Applied::of("", intent)), is_lost: false }
    }

    /// Whether applying `intent` is known to change nothing.
    pub fn equals(&self, intent: &Value) -> bool {
        self.applied.as_ref().is_some_and(|applied| applied.is_applied(intent_digest(intent)))
    }

    /// The object's labels whose keys were declared.
    pub fn labels(&self, metadata: &ObjectMeta) -> BTreeMap<String, String> {
        self.select("labels", metadata.labels.as_ref())
    }

    /// The object's annotations whose keys were declared.
    pub fn annotations(&self, metadata: &ObjectMeta) -> BTreeMap<String, String> {
        self.select("annotations", metadata.annotations.as_ref())
    }

    fn select(&self, map: &str, all: Option<&BTreeMap<String, String>>) -> BTreeMap<String, String> {
        let Some(Applied { keys, .. }) = &self.applied else { return BTreeMap::new() };
        let declared = all.into_iter().flatten().filter(|(key, _)| keys.contains(&digest(&(map, key))));
        declared.map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

impl Applied {
    pub(crate) fn all(managed_fields: &Value, object: &Value) -> Vec<Self> {
        let records = managed_fields.as_array().into_iter().flatten();
        let applied_annotation = AppliedAnnotation::read_from(object);
        records
            .filter(|record| record["operation"] == "Apply" && record["subresource"].is_null())
            .map(|record| {
                let owned = owned_part(object, &record["fieldsV1"]);
                let has_lost_list = record["manager"] == field_manager::TOPOLOGY
                    && applied_annotation
                        .as_ref()
                        .is_some_and(|applied_annotation| applied_annotation.has_lost_list(object, &owned));
                Self { has_lost_list, ..Self::of(record["manager"].as_str().unwrap_or_default(), &owned) }
            })
            .collect()
    }

    fn of(manager: &str, owned: &Value) -> Self {
        let keys = ["labels", "annotations"].into_iter().flat_map(|map| {
            owned["metadata"][map].as_object().into_iter().flatten().map(move |(key, _)| digest(&(map, key)))
        });
        Self {
            manager: digest(&manager),
            owned: intent_digest(owned),
            last: None,
            has_lost_list: false,
            keys: keys.collect(),
        }
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.keys)
    }

    /// Carries `last` over from an earlier version of the object. A field that a provider has dropped or taken over is
    /// not part of `owned`, so any change to the content may have changed such a field.
    pub(crate) fn inherit(&mut self, earlier: &Self, has_same_content: bool) {
        let is_same = has_same_content && self.owned == earlier.owned;
        self.last = earlier
            .last
            .map(|last| LastApplied { is_still_applied: last.is_still_applied && is_same, ..last });
    }

    /// Whether the intent with this digest is known to be applied.
    pub(crate) fn is_applied(&self, intent: u64) -> bool {
        self.owns(intent) || self.last.is_some_and(|last| last.is_still_applied && last.intent == intent)
    }

    /// Whether the latest intent is known to be still applied.
    pub(crate) fn is_last_still_applied(&self) -> bool {
        self.last.is_some_and(|last| self.is_applied(last.intent))
    }

    /// Whether the manager owns every field of the latest intent.
    pub(crate) fn owns_all(&self) -> bool {
        self.last.is_some_and(|last| self.owns(last.intent))
    }

    fn owns(&self, intent: u64) -> bool {
        self.owned == intent && !self.has_lost_list
    }
}

/// A digest of what an apply declares, without the [`AppliedAnnotation`] and the fields that only identify the object.
pub(crate) fn intent_digest(intent: &Value) -> u64 {
    let mut fields = intent.as_object().cloned().unwrap_or_default();
    fields.retain(|name, _| !matches!(name.as_str(), "apiVersion" | "kind"));
    if let Some(Value::Object(mut metadata)) = fields.remove("metadata") {
        if let Some(Value::Object(annotations)) = metadata.get_mut("annotations") {
            annotations.remove(annotation::APPLIED);
        }
        metadata.retain(|name, value| {
            !matches!(name.as_str(), "name" | "namespace" | "uid") && *value != Value::Object(Map::new())
        });
        if !metadata.is_empty() {
            fields.insert("metadata".to_owned(), metadata.into());
        }
    }
    digest(&fields)
}

/// The part of `object` that a manager's `fieldsV1` covers.
fn owned_part(object: &Value, fields: &Value) -> Value {
    let mut owned = extract(object, fields);
    // An empty set usually stands for a whole value. But labels and annotations are owned key by key, so there it means
    // that the manager applied an empty map, as Cluster API does. The keys belong to others.
    for map in ["labels", "annotations"] {
        if fields["f:metadata"][format!("f:{map}")].as_object().is_some_and(|keys| keys.is_empty())
            && let Some(Value::Object(metadata)) = owned.get_mut("metadata")
        {
            metadata.remove(map);
        }
    }
    owned
}

/// The parts of `value` that a `fieldsV1` set selects.
fn extract(value: &Value, fields: &Value) -> Value {
    let Some(fields) = fields.as_object().filter(|fields| !fields.is_empty()) else {
        return value.clone();
    };
    match value {
        Value::Array(items) => {
            let owned =
                |item| fields.iter().find(|(path, _)| selects(path, item)).map(|(_, sub)| extract(item, sub));
            items.iter().filter_map(owned).collect()
        }
        _ => fields
            .iter()
            .filter_map(|(path, sub)| {
                let name = path.strip_prefix("f:")?;
                Some((name, extract(value.get(name)?, sub)))
            })
            .collect(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_manager_that_applied_an_empty_map_has_declared_none_of_its_keys() {
        let metadata = json!({"labels": {"ours": "1", "theirs": "2"}, "annotations": {"theirs": "3"}});
        let fields = json!({"f:metadata": {"f:labels": {"f:ours": {}}, "f:annotations": {}}});
        let records = json!([{"manager": "a", "operation": "Apply", "fieldsV1": fields}]);
        let applied = Applied::all(&records, &json!({"metadata": metadata})).pop();
        let (declared, metadata) =
            (Declared { applied, is_lost: false }, serde_json::from_value(metadata).unwrap());
        assert_eq!(
            json!([declared.labels(&metadata), declared.annotations(&metadata)]),
            json!([{"ours": "1"}, {}])
        );
    }
}
