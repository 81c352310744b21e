//! The hooks of Cluster API's Runtime SDK, and the annotation that records which of them have yet to pass.

mod patch;

use std::collections::BTreeSet;
use std::fmt;

use serde_json::{Value, json};

pub use self::patch::Patch;
use crate::names::annotation;
use crate::{MetaExt, ObjectMeta, Resource};

pub const GROUP: &str = "hooks.runtime.cluster.x-k8s.io";
pub const VERSION: &str = "v1alpha1";
pub const API_VERSION: &str = "hooks.runtime.cluster.x-k8s.io/v1alpha1";

/// The variants' names are sent to extensions and stored in annotations, so they must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Hook {
    Discovery,
    BeforeClusterCreate,
    AfterControlPlaneInitialized,
    BeforeClusterUpgrade,
    BeforeControlPlaneUpgrade,
    AfterControlPlaneUpgrade,
    BeforeWorkersUpgrade,
    AfterWorkersUpgrade,
    AfterClusterUpgrade,
    BeforeClusterDelete,
    DiscoverVariables,
    GeneratePatches,
    ValidateTopology,
    GenerateUpgradePlan,
    CanUpdateMachine,
    CanUpdateMachineSet,
    UpdateMachine,
}

impl Hook {
    pub const UPGRADE: [Self; 6] = [
        Self::BeforeClusterUpgrade,
        Self::BeforeControlPlaneUpgrade,
        Self::AfterControlPlaneUpgrade,
        Self::BeforeWorkersUpgrade,
        Self::AfterWorkersUpgrade,
        Self::AfterClusterUpgrade,
    ];
    const OTHER_LIFECYCLE: [Self; 3] =
        [Self::BeforeClusterCreate, Self::AfterControlPlaneInitialized, Self::BeforeClusterDelete];
    const TOPOLOGY: [Self; 4] =
        [Self::DiscoverVariables, Self::GeneratePatches, Self::ValidateTopology, Self::GenerateUpgradePlan];
    const IN_PLACE: [Self; 3] = [Self::CanUpdateMachine, Self::CanUpdateMachineSet, Self::UpdateMachine];

    /// Every hook for which an extension may have a handler. Discovery is not one of them.
    pub fn all() -> impl Iterator<Item = Self> {
        let groups = [&Self::UPGRADE[..], &Self::OTHER_LIFECYCLE, &Self::TOPOLOGY, &Self::IN_PLACE];
        groups.into_iter().flatten().copied()
    }

    pub fn parse(name: &str) -> Option<Self> {
        Self::all().find(|hook| hook.to_string() == name)
    }

    pub fn is_in_place(self) -> bool {
        Self::IN_PLACE.contains(&self)
    }

    /// Whether `failurePolicy: Ignore` applies. For the other hooks, a missing reply taken as an empty one would drop
    /// patches or variables, replace a Machine that could be updated, or declare an update done.
    pub fn may_be_ignored(self) -> bool {
        Self::UPGRADE.contains(&self)
            || Self::OTHER_LIFECYCLE.contains(&self)
            || self == Self::ValidateTopology
    }

    pub fn is_pending_on(self, object: &ObjectMeta) -> bool {
        listed(object, annotation::PENDING_HOOKS).contains(self.to_string().as_str())
    }

    /// Adds the hook to the object's pending hooks, or removes it. Other entries stay, known or not.
    pub fn set_pending_on(self, object: &mut ObjectMeta, is_pending: bool) {
        if self.is_pending_on(object) == is_pending {
            return;
        }
        let (before, name) = (object.clone(), self.to_string());
        let mut pending = listed(&before, annotation::PENDING_HOOKS);
        if is_pending {
            pending.insert(&name);
        } else {
            pending.remove(name.as_str());
        }
        set_listed(object, annotation::PENDING_HOOKS, &pending);
    }
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The entries of an annotation whose value is a comma-separated list.
pub fn listed<'a>(object: &'a ObjectMeta, key: &str) -> BTreeSet<&'a str> {
    let entries = object.annotation(key).unwrap_or_default().split(',').map(str::trim);
    entries.filter(|entry| !entry.is_empty()).collect()
}

/// Removes the annotation if there are no entries.
pub fn set_listed(object: &mut ObjectMeta, key: &str, entries: &BTreeSet<&str>) {
    if entries.is_empty() {
        object.remove_annotation(key);
    } else {
        object.set_annotation(key, &Vec::from_iter(entries.iter().copied()).join(","));
    }
}

/// An object as a request has it: with no status, and none of the metadata that only records earlier writes.
pub fn for_request(api_version: &str, kind: &str, mut object: Value) -> Value {
    const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
        fields.extend([("apiVersion".to_owned(), json!(api_version)), ("kind".to_owned(), json!(kind))]);
    }
    if let Some(Value::Object(metadata)) = object.get_mut("metadata") {
        metadata.remove("managedFields");
    }
    if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
        annotations.retain(|key, _| key != LAST_APPLIED && key != annotation::CONVERSION_DATA);
    }
    object
}

/// [`for_request`], for one of Cluster API's own kinds.
pub fn typed_for_request<K: Resource>(object: &K) -> Value {
    for_request(&K::KIND.api_version(), &K::KIND.name, json!(object))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pending_hooks_are_sorted_keep_unknown_entries_and_leave_no_empty_annotation() {
        let mut object = ObjectMeta::default();
        Hook::BeforeWorkersUpgrade.set_pending_on(&mut object, true);
        Hook::BeforeWorkersUpgrade.set_pending_on(&mut object, false);
        assert_eq!(object.annotation(annotation::PENDING_HOOKS), None);

        object.set_annotation(annotation::PENDING_HOOKS, "Later, UpdateMachine");
        Hook::AfterClusterUpgrade.set_pending_on(&mut object, true);
        Hook::UpdateMachine.set_pending_on(&mut object, false);
        assert_eq!(object.annotation(annotation::PENDING_HOOKS), Some("AfterClusterUpgrade,Later"));
    }
}
