//! Names Machines, creates them from templates and propagates changes to them, for MachineSets and control planes. This
//! module calls such an owner of Machines their parent.

mod factory;
pub(crate) mod naming;
pub(crate) mod propagation;

use std::sync::Arc;

use capstan_api::contract::{ContractFields, ExternalLookup, WholeObject};
use capstan_api::names::{annotation, finalizer};
use capstan_api::{Key, Kind, Machine, MachineSpec, MetaExt, ObjectMeta, Owner, Resource, TemplateMeta};
use capstan_runtime::{Declared, ReconcileError, View, Wait, WaitingFor};

pub(crate) use self::factory::{MachineFactory, ResolvedTemplate, TemplateLookup, adopt_template};
use super::external;

/// These annotations go on a Machine, but not on its infrastructure and bootstrap objects.
const MACHINE_ONLY_ANNOTATIONS: [&str; 3] =
    [annotation::ETCD_HOOK, annotation::KUBEADM_HOOK, annotation::REMEDIATION_FOR];

/// The names under which a parent uses server-side apply.
#[derive(Clone, Copy)]
pub(crate) struct FieldManagers {
    /// Applies Machines, and creates their infrastructure and bootstrap objects.
    pub main: &'static str,
    /// Applies later changes to the labels and annotations of infrastructure and bootstrap objects.
    pub metadata: &'static str,
}

/// The owner, metadata and spec that each of a parent's Machines should have.
pub(crate) struct DesiredMachine {
    pub managers: FieldManagers,
    pub owner: Owner,
    /// Whether the parent applies the Machine's finalizer. If not, the Machine controller adds the finalizer before the
    /// Machine can have a host.
    pub declares_finalizer: bool,
    /// Includes the labels that identify a Machine as this parent's.
    pub metadata: TemplateMeta,
    /// `infrastructureRef` and `bootstrap.configRef` are ignored, because each Machine refers to its own objects.
    pub spec: MachineSpec,
}

impl DesiredMachine {
    fn machine(&self, key: &Key, metadata: &TemplateMeta, spec: MachineSpec) -> Machine {
        let mut metadata = object_meta(key, metadata);
        if self.declares_finalizer {
            metadata.add_finalizer(finalizer::MACHINE);
        }
        self.owner.add_to(&mut metadata);
        Machine { metadata, spec: MachineSpec { provider_id: None, ..spec }, ..Machine::default() }
    }

    /// The labels and annotations for a Machine's infrastructure and bootstrap objects. The origin annotations decide
    /// whether a Machine is rolled out, so the parent's template must not overwrite them.
    fn external_object_metadata(&self) -> TemplateMeta {
        let mut metadata = self.metadata.clone();
        metadata.annotations.retain(|key, _| {
            !factory::ORIGIN_ANNOTATIONS
                .iter()
                .chain(&MACHINE_ONLY_ANNOTATIONS)
                .any(|excluded| excluded == key)
        });
        metadata
    }
}

fn object_meta(key: &Key, metadata: &TemplateMeta) -> ObjectMeta {
    ObjectMeta {
        name: Some(key.name.clone()),
        namespace: Some(key.namespace.clone()),
        labels: Some(metadata.labels.clone()).filter(|labels| !labels.is_empty()),
        annotations: Some(metadata.annotations.clone()).filter(|annotations| !annotations.is_empty()),
        ..ObjectMeta::default()
    }
}

/// Asks the API server whether a parent that is about to adopt children is being deleted. With `--cascade=orphan`, the
/// cache can show the children without their owner before it shows the parent's deletion. If the parent adopted them
/// again, they would be deleted with it. Call this after reading the children.
pub(crate) async fn confirm_not_deleted<K: Resource>(view: &View, parent: &K) -> Result<(), ReconcileError> {
    match view.live::<K>(&parent.meta().key()).await? {
        Some(live) if live.meta().uid() == parent.meta().uid() && !live.meta().is_deleting() => Ok(()),
        _ => {
            Err(Wait::new(WaitingFor::FreshCache, format!("The {} has just been deleted", K::KIND.name))
                .into())
        }
    }
}

/// One of a parent's Machines, with its infrastructure and bootstrap objects. `R` is how much of those is read.
pub(crate) struct ObservedMachine<R = WholeObject> {
    pub machine: Arc<Machine>,
    pub infrastructure: Option<ExternalLookup<R>>,
    pub bootstrap: Option<ExternalLookup<R>>,
    pub declared: Declarations,
}

/// What the parent last applied to a Machine and to its two objects, according to their managed fields.
#[derive(Clone, Default)]
pub(crate) struct Declarations {
    pub machine: Declared,
    pub infrastructure: Declared,
    pub bootstrap: Declared,
}

impl<R: ContractFields> ObservedMachine<R> {
    pub(crate) async fn observe(
        view: &View,
        machine: Arc<Machine>,
        managers: FieldManagers,
    ) -> Result<Self, Wait> {
        let spec = &machine.spec;
        let infrastructure = external::exclusive(view, &*machine, Some(&spec.infrastructure_ref)).await?;
        let bootstrap = external::exclusive(view, &*machine, spec.bootstrap.config_ref.as_ref()).await?;
        let declared_on = |lookup: &Option<ExternalLookup<R>>| {
            let found = lookup.as_ref().and_then(ExternalLookup::found);
            found
                .map(|found| view.declared(&found.kind, &found.metadata, managers.metadata))
                .unwrap_or_default()
        };
        let declared = Declarations {
            machine: view.declared(&Machine::KIND, &machine.metadata, managers.main),
            infrastructure: declared_on(&infrastructure),
            bootstrap: declared_on(&bootstrap),
        };
        Ok(Self { machine, infrastructure, bootstrap, declared })
    }
}

impl<R> ObservedMachine<R> {
    /// The infrastructure and bootstrap objects that have yet to be created, for example after a crash. An object that
    /// has already done its job is never created again, because that could give one Machine a second host.
    pub(crate) fn missing_objects(&self) -> Vec<(&Kind, &Key)> {
        let Machine { metadata, spec, status } = &*self.machine;
        let is_provisioned = spec.provider_id.is_some()
            || status.node_ref.is_some()
            || status.initialization.infrastructure_provisioned == Some(true);
        if is_provisioned || metadata.is_deleting() {
            return Vec::new();
        }
        let bootstrap = self.bootstrap.as_ref().filter(|_| spec.bootstrap.data_secret_name.is_none());
        let lookups = self.infrastructure.iter().chain(bootstrap);
        lookups
            .filter_map(|lookup| match lookup {
                ExternalLookup::Absent(kind, key) => Some((kind, key)),
                _ => None,
            })
            .collect()
    }
}
