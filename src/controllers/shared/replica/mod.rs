//! What every parent that makes Machines from a template does: naming them, making them, and editing them in place.

mod blueprint;
pub(crate) mod naming;
pub(crate) mod propagation;

use std::sync::Arc;

use capstan_api::contract::{ExternalLookup, Role, Whole};
use capstan_api::names::{annotation, finalizer};
use capstan_api::{Key, Kind, Machine, MachineSpec, MetaExt, ObjectMeta, Owner, Resource, TemplateMeta};
use capstan_runtime::{Declared, ReconcileError, View, Wait, WaitingFor};

pub(crate) use self::blueprint::{Blueprint, Part, Source, adopt_template};
use super::external;

const MACHINE_ONLY: [&str; 3] =
    [annotation::ETCD_HOOK, annotation::KUBEADM_HOOK, annotation::REMEDIATION_FOR];

#[derive(Clone, Copy)]
pub(crate) struct FieldManagers {
    /// Of Machines, and of their parts at birth.
    pub main: &'static str,
    /// Of later changes to the parts' labels and annotations.
    pub metadata: &'static str,
}

/// What a parent wants all its Machines to have.
pub(crate) struct Pattern {
    pub managers: FieldManagers,
    pub owner: Owner,
    /// If not, the Machine's own controller adds it, before the Machine can have a host.
    pub declares_finalizer: bool,
    /// With the labels that mark a Machine as this parent's.
    pub metadata: TemplateMeta,
    /// Its references are not used.
    pub spec: MachineSpec,
}

impl Pattern {
    fn machine(&self, key: &Key, metadata: &TemplateMeta, spec: MachineSpec) -> Machine {
        let mut metadata = named(key, metadata);
        if self.declares_finalizer {
            metadata.add_finalizer(finalizer::MACHINE);
        }
        self.owner.add_to(&mut metadata);
        Machine { metadata, spec: MachineSpec { provider_id: None, ..spec }, ..Machine::default() }
    }

    /// A part's record of its origin decides on rollouts, so no template overwrites it.
    fn part_metadata(&self) -> TemplateMeta {
        let mut metadata = self.metadata.clone();
        metadata
            .annotations
            .retain(|key, _| !blueprint::ORIGIN.iter().chain(&MACHINE_ONLY).any(|kept| kept == key));
        metadata
    }
}

fn named(key: &Key, metadata: &TemplateMeta) -> ObjectMeta {
    ObjectMeta {
        name: Some(key.name.clone()),
        namespace: Some(key.namespace.clone()),
        labels: Some(metadata.labels.clone()).filter(|labels| !labels.is_empty()),
        annotations: Some(metadata.annotations.clone()).filter(|annotations| !annotations.is_empty()),
        ..ObjectMeta::default()
    }
}

/// Asks the API server whether a parent that is about to adopt children is being deleted. With `--cascade=orphan` the
/// cache can show the children without their owner before it shows the deletion, and adopting them again would have
/// them deleted. Call this after reading the children.
pub(crate) async fn confirm_not_deleted<K: Resource>(view: &View, parent: &K) -> Result<(), ReconcileError> {
    match view.live::<K>(&parent.meta().key()).await? {
        Some(live) if live.meta().uid() == parent.meta().uid() && !live.meta().is_deleting() => Ok(()),
        _ => {
            Err(Wait::new(WaitingFor::FreshCache, format!("The {} has just been deleted", K::KIND.name))
                .into())
        }
    }
}

/// A parent's Machine, with its parts.
pub(crate) struct Member<R = Whole> {
    pub machine: Arc<Machine>,
    pub infrastructure: Option<ExternalLookup<R>>,
    pub bootstrap: Option<ExternalLookup<R>>,
    pub declared: Declarations,
}

/// What the parent last applied to each of the three.
#[derive(Clone, Default)]
pub(crate) struct Declarations {
    pub machine: Declared,
    pub infrastructure: Declared,
    pub bootstrap: Declared,
}

impl<R: Role> Member<R> {
    pub(crate) async fn observe(
        view: &View,
        machine: Arc<Machine>,
        managers: FieldManagers,
    ) -> Result<Self, Wait> {
        let spec = &machine.spec;
        let infrastructure = external::exclusive(view, &*machine, Some(&spec.infrastructure_ref)).await?;
        let bootstrap = external::exclusive(view, &*machine, spec.bootstrap.config_ref.as_ref()).await?;
        let of_part = |part: &Option<ExternalLookup<R>>| {
            let found = part.as_ref().and_then(ExternalLookup::found);
            found
                .map(|found| view.declared(&found.kind, &found.metadata, managers.metadata))
                .unwrap_or_default()
        };
        let declared = Declarations {
            machine: view.declared(&Machine::KIND, &machine.metadata, managers.main),
            infrastructure: of_part(&infrastructure),
            bootstrap: of_part(&bootstrap),
        };
        Ok(Self { machine, infrastructure, bootstrap, declared })
    }
}

impl<R> Member<R> {
    /// The parts that are still to be made. A part that has done its work is never made again: that would put a
    /// second host behind one Machine.
    pub(crate) fn unmade_parts(&self) -> Vec<(&Kind, &Key)> {
        let Machine { metadata, spec, status } = &*self.machine;
        let is_provisioned = spec.provider_id.is_some()
            || status.node_ref.is_some()
            || status.initialization.infrastructure_provisioned == Some(true);
        if is_provisioned || metadata.is_deleting() {
            return Vec::new();
        }
        let bootstrap = self.bootstrap.as_ref().filter(|_| spec.bootstrap.data_secret_name.is_none());
        let parts = self.infrastructure.iter().chain(bootstrap);
        parts
            .filter_map(|part| match part {
                ExternalLookup::Absent(kind, key) => Some((kind, key)),
                _ => None,
            })
            .collect()
    }
}
