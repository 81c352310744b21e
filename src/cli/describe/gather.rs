//! Reads a Cluster and the objects that belong to it. An object that cannot be read is recorded as such, and the rest
//! are still read.

use std::sync::Arc;

use capstan_api::contract::{
    BootstrapConfig, Contract, ContractFields, ControlPlane, ExternalLookup, InfraCluster, InfraMachine,
    InfraMachinePool, LookupError, ProviderKind, WholeObject,
};
use capstan_api::names::condition::READY;
use capstan_api::{
    Cluster, Index, Key, Machine, MachineDeployment, MachinePool, MachineSet, MachineSpec, MetaExt,
    ObjectMeta, ObjectRef, Resource,
};
use capstan_controllers::shared::ClusterApiView;
use capstan_runtime::{ApiClient, View, Wait};

use super::discovery::Discovery;

pub struct Snapshot {
    pub cluster: Arc<Cluster>,
    pub infrastructure: Option<External<InfraCluster>>,
    pub control_plane: Option<External<ControlPlane>>,
    pub deployments: Listing<MachineDeployment, ()>,
    pub sets: Listing<MachineSet, ()>,
    pub pools: Listing<MachinePool, MachineObjects<InfraMachinePool>>,
    /// To save requests, a Machine's bootstrap and infrastructure objects are read only if the Machine is unhealthy.
    pub machines: Listing<Machine, Option<MachineObjects<InfraMachine>>>,
}

/// A reference to an external object, and the result of looking it up.
pub struct External<R> {
    pub reference: ObjectRef,
    pub lookup: ExternalLookup<R>,
}

/// The bootstrap and infrastructure objects of a Machine or a MachinePool.
pub struct MachineObjects<Infrastructure> {
    pub bootstrap: Option<External<BootstrapConfig>>,
    pub infrastructure: External<Infrastructure>,
}

/// The Cluster's objects of one kind. `P` is the external objects that were read for each, or `()` if the kind has
/// none.
pub struct Listing<K, P> {
    pub objects: Vec<(Arc<K>, P)>,
    /// Objects that do not decode. An entry with empty metadata means that the kind could not be listed at all.
    pub unusable: Vec<(ObjectMeta, LookupError)>,
}

pub struct Gatherer {
    key: Key,
    discovery: Discovery,
}

impl Gatherer {
    pub fn new(client: ApiClient, key: Key) -> Self {
        Self { key, discovery: Discovery::new(client) }
    }

    /// `None` means that there is no such Cluster.
    pub async fn gather(&mut self, view: &View) -> anyhow::Result<Option<Snapshot>> {
        self.discovery.forget_failures();
        let cluster = match view.get::<Cluster>(&self.key).await {
            Ok(Some(cluster)) => cluster,
            Ok(None) => return Ok(None),
            Err(wait) => anyhow::bail!(self.explain::<Cluster>(wait).await.message),
        };
        let infrastructure = self.optional_external(view, cluster.spec.infrastructure_ref.as_ref()).await;
        let control_plane = self.optional_external(view, cluster.spec.control_plane_ref.as_ref()).await;

        let (found, mut pools) = self.list::<MachinePool, _>(view).await;
        for pool in found {
            let machine_objects = self.machine_objects(view, &pool.spec.template.spec).await;
            pools.objects.push((pool, machine_objects));
        }
        let (found, mut machines) = self.list::<Machine, _>(view).await;
        for machine in found {
            let legacy = &machine.status.deprecated.v1beta1;
            let has_failed = legacy.failure_reason.is_some() || legacy.failure_message.is_some();
            let is_healthy =
                machine.status.conditions.is_true(READY) && !machine.metadata.is_deleting() && !has_failed;
            let machine_objects =
                if is_healthy { None } else { Some(self.machine_objects(view, &machine.spec).await) };
            machines.objects.push((machine, machine_objects));
        }
        let (deployments, sets) =
            (self.list_without_externals(view).await, self.list_without_externals(view).await);
        Ok(Some(Snapshot { cluster, infrastructure, control_plane, deployments, sets, pools, machines }))
    }

    async fn list_without_externals<K: Resource>(&mut self, view: &View) -> Listing<K, ()> {
        let (found, listing) = self.list(view).await;
        Listing { objects: found.into_iter().map(|object| (object, ())).collect(), ..listing }
    }

    /// Returns the objects that decode, and a listing in which only `unusable` is filled in.
    async fn list<K: Resource, P>(&mut self, view: &View) -> (Vec<Arc<K>>, Listing<K, P>) {
        let (found, unusable) = match view.find_partial::<K>(Index::cluster(self.key.clone())).await {
            Ok(listed) => {
                let undecodable = listed.undecodable.iter().map(|broken| {
                    let message = format!("It does not decode: {}", broken.cause);
                    (broken.metadata.clone(), LookupError::unreadable(message))
                });
                (listed.objects, undecodable.collect())
            }
            Err(wait) => (Vec::new(), vec![(ObjectMeta::default(), self.explain::<K>(wait).await)]),
        };
        (found, Listing { objects: Vec::new(), unusable })
    }

    /// Says why a kind could not be read. Listing a kind that is not installed fails with a bare 404, so this checks
    /// discovery.
    async fn explain<K: Resource>(&mut self, wait: Wait) -> LookupError {
        let (group, name) = (K::KIND.group, K::KIND.name);
        match self.discovery.kind(&group, &name).await {
            Err(missing) if missing.reason != LookupError::UNREADABLE => LookupError {
                message: format!("No CRD defines {name}.{group}: is this a management cluster?"),
                ..missing
            },
            _ => LookupError::unreadable(wait.message),
        }
    }

    async fn machine_objects<R: ContractFields>(
        &mut self,
        view: &View,
        spec: &MachineSpec,
    ) -> MachineObjects<R> {
        MachineObjects {
            bootstrap: self.optional_external(view, spec.bootstrap.config_ref.as_ref()).await,
            infrastructure: self.external(view, &spec.infrastructure_ref).await,
        }
    }

    async fn optional_external<R: ContractFields>(
        &mut self,
        view: &View,
        reference: Option<&ObjectRef>,
    ) -> Option<External<R>> {
        Some(self.external(view, reference?).await)
    }

    async fn external<R: ContractFields>(&mut self, view: &View, reference: &ObjectRef) -> External<R> {
        let lookup = match view.external(&self.key.namespace, reference).await {
            Ok(lookup) => lookup,
            Err(_) => self.without_crds(view, reference).await.unwrap_or_else(ExternalLookup::Unusable),
        };
        External { reference: reference.clone(), lookup }
    }

    /// Looks up an external object through discovery, and guesses its contract version from its fields. This is for
    /// users with rights in one namespace only, who cannot read the contract from the cluster-scoped CRD.
    async fn without_crds<R: ContractFields>(
        &mut self,
        view: &View,
        reference: &ObjectRef,
    ) -> Result<ExternalLookup<R>, LookupError> {
        let kind = self.discovery.kind(&reference.api_group, &reference.kind).await?;
        let provider = ProviderKind { kind, contract: Contract::V1Beta2 };
        match view.external_of_kind::<WholeObject>(provider.clone(), self.key.sibling(&reference.name)).await
        {
            ExternalLookup::Found(found) => {
                let WholeObject(object) = &found.fields;
                let read = ProviderKind { contract: Contract::guess(object), ..provider }.read(object);
                Ok(ExternalLookup::Found(Box::new(read.map_err(LookupError::unreadable)?)))
            }
            ExternalLookup::Absent(kind, key) => Ok(ExternalLookup::Absent(kind, key)),
            ExternalLookup::Unusable(unusable) => Err(unusable),
        }
    }
}
