//! The annotation `capstan.cluster.x-k8s.io/applied`, which records what was last applied to a provider's object.
//!
//! A provider that fills in a default inside an atomic list becomes the list's only owner. `managedFields` can then
//! neither distinguish that default from a key that the intent has dropped, nor show that the list was ever declared.

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use capstan_meta::Kind;
use capstan_meta::names::{annotation, field_manager, group};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::drift::MAX_DRIFTED_FIELDS;
use super::{Path, owners};

/// Keeps the annotation far below the server's limit.
const MAX_LISTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AppliedAnnotation {
    /// A digest of the applied spec. Unlike the cache's digests, it is the same in every release.
    pub digest: String,
    /// The paths of the spec's lists of objects.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    lists: Vec<Vec<String>>,
    /// The fields that have drifted and were put back. None is put back twice, even by another process.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub restored: Vec<String>,
}

impl AppliedAnnotation {
    /// The annotation for an apply of `intent`, if it needs one. Only the topology controller applies a provider's spec
    /// more than once.
    pub fn for_applying(manager: &str, kind: &Kind, intent: &Value) -> Option<Self> {
        if manager != field_manager::TOPOLOGY || kind.group == group::CORE {
            return None;
        }
        let mut spec: Value = intent["spec"].clone();
        spec.sort_all_objects();
        let has_objects = |path: &Path| path.get(&spec).get(0).is_some_and(Value::is_object);
        let lists = Path::in_patch(&spec).into_iter().filter(has_objects).take(MAX_LISTS);
        let names = |path: Path| Some(path.names()?.into_iter().map(str::to_owned).collect());
        Some(Self {
            digest: BASE64_URL_SAFE_NO_PAD
                .encode(&digest(&SHA256, spec.to_string().as_bytes()).as_ref()[..12]),
            lists: lists.filter_map(names).collect(),
            restored: Vec::new(),
        })
    }

    /// The annotation that the object has, if it is valid.
    pub fn read_from(object: &Value) -> Option<Self> {
        serde_json::from_str(object["metadata"]["annotations"][annotation::APPLIED].as_str()?).ok()
    }

    /// Records that a field is put back. Returns false if it has been put back before, or if the list is full.
    pub fn restore(&mut self, field: &str) -> bool {
        let is_first = self.restored.len() < MAX_DRIFTED_FIELDS && self.restored.iter().all(|it| it != field);
        if is_first {
            self.restored.push(field.to_owned());
        }
        is_first
    }

    pub fn attach_to(&self, body: &mut Value) {
        super::annotate(body, annotation::APPLIED, &json!(self).to_string());
    }

    /// Whether `object` has a list that was declared and is not among the fields that its applier still owns.
    pub fn has_lost_list(&self, object: &Value, owned: &Value) -> bool {
        self.lists
            .iter()
            .map(|names| in_spec(names))
            .any(|path| path.get(owned).is_null() && path.get(object).is_array())
    }

    /// A merge patch for the lists that `intent` has dropped and that an apply cannot remove, because another manager
    /// has taken them over. A `contested` list is left to the other manager. The patch also removes the lists from this
    /// annotation, so that none is removed twice.
    pub fn removal_patch(
        &self,
        manager: &str,
        live: &Value,
        intent: &Value,
        contested: &[Path],
    ) -> Option<Value> {
        let is_unremovable = |names: &Vec<String>| {
            let path = in_spec(names);
            let managers: Vec<&Value> = owners(live, &path).map(|record| &record["manager"]).collect();
            path.get(intent).is_null()
                && path.get(live).is_array()
                && !managers.is_empty()
                && managers.iter().all(|owner| *owner != manager)
        };
        let (unremovable, lists): (Vec<Vec<String>>, Vec<Vec<String>>) =
            self.lists.iter().cloned().partition(is_unremovable);
        let mut patch = json!({});
        for names in unremovable.iter().filter(|names| !contested.contains(&in_spec(names))) {
            // Every parent is an object in `live`, so no path here leads through another.
            *names.iter().fold(&mut patch["spec"], |parent, name| &mut parent[name]) = Value::Null;
        }
        Self { lists, ..self.clone() }.attach_to(&mut patch);
        (!unremovable.is_empty()).then_some(patch)
    }
}

fn in_spec(names: &[String]) -> Path {
    Path::of(&[&["spec".to_owned()], names].concat())
}
