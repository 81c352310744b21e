//! One field that a write would change.

use capstan_meta::fingerprint::digest;
use capstan_meta::names::label;
use capstan_meta::{Key, Kind};
use serde_json::Value;

use super::stored::StoredConflict;
use crate::fields::{Difference, Path};

/// The fields of a Machine template that cannot change in place.
const HOST_FIELDS: [&str; 5] =
    ["version", "bootstrap", "infrastructureRef", "failureDomain", "failureDomains"];

/// An object, as one of our field managers writes to it.
#[derive(Clone, Debug, PartialEq)]
pub struct WriteTarget {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
    pub manager: &'static str,
    pub is_in_workload: bool,
}

/// A change that a write would make to one field.
#[derive(Clone, Debug)]
pub struct FieldChange {
    pub path: Path,
    /// Identifies the field, together with its object and our field manager.
    pub(crate) id: u64,
    /// A digest of the desired value. Values themselves are never kept.
    pub(crate) desired: u64,
    /// Whether the field is known to have had the desired value before, which means that someone has reverted it.
    pub(crate) was_reverted: bool,
    /// Whether each change to the field may delete Machines.
    pub replaces_machines: bool,
    /// Set if `replaces_machines` is true, because a conflict over such a field is stored in an annotation.
    pub(crate) stored_form: Option<StoredConflict>,
}

impl FieldChange {
    pub fn in_apply(
        target: &WriteTarget,
        difference: Difference,
        intent: &Value,
        was_reverted: bool,
    ) -> Self {
        let replaces_machines = !difference.is_ownership_only && replaces_machines(&difference.path, intent);
        Self {
            id: digest(&(&target.uid, target.manager, &difference)),
            desired: value_digest(&difference.path, intent),
            was_reverted,
            replaces_machines,
            stored_form: replaces_machines.then(|| StoredConflict::new(target, &difference.path, intent)),
            path: difference.path,
        }
    }

    pub fn in_patch(target: &WriteTarget, path: Path, patch: &Value) -> Self {
        let id = digest(&(&target.uid, target.manager, &path));
        Self {
            id,
            desired: value_digest(&path, patch),
            was_reverted: false,
            replaces_machines: false,
            stored_form: None,
            path,
        }
    }
}

/// A digest of the value at `path`, without timestamps. A condition that is restored gets a new time, but it is still
/// the same desired value.
pub(crate) fn value_digest(path: &Path, body: &Value) -> u64 {
    fn timeless(value: &Value) -> u64 {
        let is_time = |name: &str| matches!(name, "lastTransitionTime" | "lastUpdated" | "timeAdded");
        match value {
            Value::Array(items) => digest(&items.iter().map(timeless).collect::<Vec<u64>>()),
            Value::Object(fields) => {
                let fields = fields.iter().filter(|(name, _)| !is_time(name));
                digest(&fields.map(|(name, value)| (name, timeless(value))).collect::<Vec<(&String, u64)>>())
            }
            scalar => digest(scalar),
        }
    }
    timeless(path.get(body))
}

/// Whether a change to the field may replace Machines. This looks at the intent's fields and not at its kind, since a
/// control plane can be of any kind.
fn replaces_machines(path: &Path, intent: &Value) -> bool {
    let spec = &intent["spec"];
    let touches = |names: &[&str]| path.is_within(names) || Path::of(names).starts_with(path);
    if spec["template"]["spec"]["infrastructureRef"].is_object() {
        return touches(&["spec", "replicas"])
            || touches(&["spec", "failureDomains"])
            || touches(&["spec", "rollout", "after"])
            || HOST_FIELDS.iter().any(|name| touches(&["spec", "template", "spec", name]));
    }
    // Only the provider knows which fields of a control plane or a pool need new hosts.
    let has_hosts =
        spec["machineTemplate"].is_object() || intent["metadata"]["labels"][label::TOPOLOGY_POOL].is_string();
    has_hosts && path.is_within(&["spec"]) && !path.is_within(&["spec", "machineTemplate", "metadata"])
}
