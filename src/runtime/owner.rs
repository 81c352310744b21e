//! Owner references, which can be made only from objects that exist.

use crate::api::{Kind, MetaExt, ObjectMeta, OwnerReference, Resource};

#[derive(Clone, Debug, PartialEq)]
pub struct Owner(OwnerReference);

impl Owner {
    /// An object read through a `View`. The writer checks the UID again before it is sent.
    pub fn of<K: Resource>(live: &K) -> Self {
        Self::new(&K::KIND, live.meta().name(), live.meta().uid())
    }

    /// An object that an earlier write of the same plan creates. The writer fills in the UID.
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

    pub fn controlling(self) -> Self {
        Self(OwnerReference { controller: Some(true), block_owner_deletion: Some(true), ..self.0 })
    }

    /// Whether `reference` names this owner, at any API version and with any UID, as it may after a restore.
    pub fn is_named_by(&self, reference: &OwnerReference) -> bool {
        let group = |reference: &OwnerReference| {
            reference.api_version.split_once('/').map(|(group, _)| group.to_owned())
        };
        reference.kind == self.0.kind && reference.name == self.0.name && group(reference) == group(&self.0)
    }

    /// Adds this owner, or corrects the reference to it. Other owners stay.
    pub fn add_to(&self, metadata: &mut ObjectMeta) {
        let owners = metadata.owner_references.get_or_insert_default();
        match owners.iter_mut().find(|reference| self.is_named_by(reference)) {
            // Someone else's stronger claim for the same owner stands, or the two writers would fight.
            Some(existing) if existing.uid == self.0.uid && self.0.controller.is_none() => {
                existing.api_version.clone_from(&self.0.api_version);
            }
            Some(existing) => *existing = self.0.clone(),
            None => owners.push(self.0.clone()),
        }
    }
}
