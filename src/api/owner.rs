//! Owner references. One can be made only for an object that exists, or that the same plan creates first.

use crate::bootstrap::KubeadmConfig;
use crate::{
    Cluster, ClusterClass, ClusterResourceSet, ControlPlane, Kind, KubeadmControlPlane, Machine,
    MachineDeployment, MachineHealthCheck, MachinePool, MachineSet, MetaExt, ObjectMeta, OwnerReference,
    Resource,
};

/// Those of Capstan's kinds that own other objects.
static OWNING_KINDS: [Kind; 11] = [
    Cluster::KIND,
    ClusterClass::KIND,
    ClusterResourceSet::KIND,
    ControlPlane::KIND,
    KubeadmConfig::KIND,
    KubeadmControlPlane::KIND,
    Machine::KIND,
    MachineDeployment::KIND,
    MachineHealthCheck::KIND,
    MachinePool::KIND,
    MachineSet::KIND,
];

/// The owner reference to put on an object's dependents.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner(OwnerReference);

impl Owner {
    /// The owner is an object that was read through a `View`. The writer checks its UID again before it sends the
    /// write.
    pub fn of<K: Resource>(live: &K) -> Self {
        Self::new(&K::KIND, live.meta().name(), live.meta().uid())
    }

    /// The owner is an object that an earlier write of the same plan creates. The writer fills in the UID.
    pub fn created_earlier<K: Resource>(name: &str) -> Self {
        Self::new(&K::KIND, name, "")
    }

    fn new(kind: &Kind, name: &str, uid: &str) -> Self {
        Self(OwnerReference {
            api_version: kind.api_version(),
            kind: kind.name.to_string(),
            name: name.to_owned(),
            uid: uid.to_owned(),
            controller: None,
            block_owner_deletion: None,
        })
    }

    /// Makes this a controller reference, which also blocks the owner's foreground deletion.
    pub fn controlling(self) -> Self {
        Self(OwnerReference { controller: Some(true), block_owner_deletion: Some(true), ..self.0 })
    }

    /// Whether `reference` names this owner, at any API version and with any UID.
    pub fn is_named_by(&self, reference: &OwnerReference) -> bool {
        capstan_meta::is_same_owner(reference, &self.0)
    }

    /// Adds the reference to this owner, or corrects it. References to other owners are kept, and go through
    /// [`update_owner_versions`].
    pub fn add_to(&self, metadata: &mut ObjectMeta) {
        update_owner_versions(metadata);
        let owners = metadata.owner_references.get_or_insert_default();
        match owners.iter_mut().find(|reference| self.is_named_by(reference)) {
            // Another writer may have made this a controller reference. Keep that, or the two writers would keep
            // undoing each other's change.
            Some(existing) if existing.uid == self.0.uid && self.0.controller.is_none() => {
                existing.api_version.clone_from(&self.0.api_version);
            }
            Some(existing) => *existing = self.0.clone(),
            None => owners.push(self.0.clone()),
        }
    }
}

fn owning_kind(reference: &OwnerReference) -> Option<&'static Kind> {
    OWNING_KINDS.iter().find(|kind| kind.is_kind_of(reference))
}

/// Brings each reference to one of Capstan's kinds to that kind's present API version. The garbage collector cannot
/// resolve a reference whose version is no longer served, and then never deletes the object.
pub fn update_owner_versions(metadata: &mut ObjectMeta) {
    for reference in metadata.owner_references.iter_mut().flatten() {
        if let Some(kind) = owning_kind(reference) {
            reference.api_version = kind.api_version();
        }
    }
}

/// Whether the reference names one of Capstan's kinds that own objects, which [`update_owner_versions`] updates.
pub fn is_own_kind(reference: &OwnerReference) -> bool {
    owning_kind(reference).is_some()
}
