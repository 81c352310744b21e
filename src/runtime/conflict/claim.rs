//! One field that a write would change.

use capstan_meta::fingerprint::digest;
use capstan_meta::names::label;
use capstan_meta::{Key, Kind};
use serde_json::Value;

use super::record::Entry;
use crate::fields::{Difference, Path};

/// The fields of a Machine template that cannot change in place.
const HOST_FIELDS: [&str; 5] =
    ["version", "bootstrap", "infrastructureRef", "failureDomain", "failureDomains"];

/// An object, as one of our field managers writes to it.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
    pub manager: &'static str,
    pub is_in_workload: bool,
}

#[derive(Clone, Debug)]
pub struct Claim {
    pub path: Path,
    /// Tells this field of this target from all others.
    pub(crate) id: u64,
    /// A digest of the value. Values themselves are never kept.
    pub(crate) wanted: u64,
    /// Whether the field is known to have had this value, so that the write answers a revert.
    pub(crate) restores: bool,
    /// Whether each change to the field may delete Machines.
    pub replaces_machines: bool,
    /// How a conflict over such a field is stored.
    pub(crate) entry: Option<Entry>,
}

impl Claim {
    pub fn in_apply(target: &Target, difference: Difference, intent: &Value, restores: bool) -> Self {
        let replaces_machines = !difference.is_in_ownership && replaces_machines(&difference.path, intent);
        Self {
            id: digest(&(&target.uid, target.manager, &difference)),
            wanted: wanted(&difference.path, intent),
            restores,
            replaces_machines,
            entry: replaces_machines.then(|| Entry::new(target, &difference.path, intent)),
            path: difference.path,
        }
    }

    pub fn in_patch(target: &Target, path: Path, patch: &Value) -> Self {
        let id = digest(&(&target.uid, target.manager, &path));
        Self {
            id,
            wanted: wanted(&path, patch),
            restores: false,
            replaces_machines: false,
            entry: None,
            path,
        }
    }
}

/// A condition that is put back gets a new time, and is no new wish for that.
pub(crate) fn wanted(path: &Path, body: &Value) -> u64 {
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

/// Goes by the shape of the intent, since a control plane can be of any kind.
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
