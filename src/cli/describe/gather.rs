//! Reads a Cluster and what belongs to it. Whatever cannot be read is recorded, and stops nothing else.

use std::sync::Arc;

use capstan_api::contract::{
    BootstrapConfig, Contract, ControlPlane, ExternalLookup, InfraCluster, InfraMachine, InfraMachinePool,
    ProviderKind, Role, Unusable, Whole,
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
    pub infrastructure: Option<Part<InfraCluster>>,
    pub control_plane: Option<Part<ControlPlane>>,
    pub deployments: Listing<MachineDeployment, ()>,
    pub sets: Listing<MachineSet, ()>,
    pub pools: Listing<MachinePool, Parts<InfraMachinePool>>,
    /// Only a troubled Machine has its parts read.
    pub machines: Listing<Machine, Option<Parts<InfraMachine>>>,
}

/// A provider's object.
pub struct Part<R> {
    pub reference: ObjectRef,
    pub referent: ExternalLookup<R>,
}

pub struct Parts<Infrastructure> {
    pub bootstrap: Option<Part<BootstrapConfig>>,
    pub infrastructure: Part<Infrastructure>,
}

/// The cluster's objects of one kind, each with its parts.
pub struct Listing<K, P> {
    pub objects: Vec<(Arc<K>, P)>,
    /// Objects that do not decode. Empty metadata stands for the whole kind.
    pub unusable: Vec<(ObjectMeta, Unusable)>,
}

pub struct Gatherer {
    key: Key,
    discovery: Discovery,
}

impl Gatherer {
    pub fn new(server: ApiClient, key: Key) -> Self {
        Self { key, discovery: Discovery::new(server) }
    }

    /// `None` means that there is no such Cluster.
    pub async fn gather(&mut self, view: &View) -> anyhow::Result<Option<Snapshot>> {
        self.discovery.forget_failures();
        let cluster = match view.get::<Cluster>(&self.key).await {
            Ok(Some(cluster)) => cluster,
            Ok(None) => return Ok(None),
            Err(wait) => anyhow::bail!(self.explain::<Cluster>(wait).await.message),
        };
        let infrastructure = self.optional_part(view, cluster.spec.infrastructure_ref.as_ref()).await;
        let control_plane = self.optional_part(view, cluster.spec.control_plane_ref.as_ref()).await;

        let (found, mut pools) = self.list::<MachinePool, _>(view).await;
        for pool in found {
            let parts = self.parts(view, &pool.spec.template.spec).await;
            pools.objects.push((pool, parts));
        }
        let (found, mut machines) = self.list::<Machine, _>(view).await;
        for machine in found {
            let legacy = &machine.status.deprecated.v1beta1;
            let has_failed = legacy.failure_reason.is_some() || legacy.failure_message.is_some();
            let is_well =
                machine.status.conditions.is_true(READY) && !machine.metadata.is_deleting() && !has_failed;
            let parts = if is_well { None } else { Some(self.parts(view, &machine.spec).await) };
            machines.objects.push((machine, parts));
        }
        let (deployments, sets) = (self.list_alone(view).await, self.list_alone(view).await);
        Ok(Some(Snapshot { cluster, infrastructure, control_plane, deployments, sets, pools, machines }))
    }

    async fn list_alone<K: Resource>(&mut self, view: &View) -> Listing<K, ()> {
        let (found, listing) = self.list(view).await;
        Listing { objects: found.into_iter().map(|object| (object, ())).collect(), ..listing }
    }

    /// The objects that decode, and a listing of the rest.
    async fn list<K: Resource, P>(&mut self, view: &View) -> (Vec<Arc<K>>, Listing<K, P>) {
        let (found, unusable) = match view.find_partial::<K>(Index::cluster(self.key.clone())).await {
            Ok(survey) => {
                let undecodable = survey.undecodable.iter().map(|broken| {
                    let message = format!("It does not decode: {}", broken.cause);
                    (broken.metadata.clone(), Unusable::unreadable(message))
                });
                (survey.objects, undecodable.collect())
            }
            Err(wait) => (Vec::new(), vec![(ObjectMeta::default(), self.explain::<K>(wait).await)]),
        };
        (found, Listing { objects: Vec::new(), unusable })
    }

    /// A list of a kind that is not installed fails with a bare 404.
    async fn explain<K: Resource>(&mut self, wait: Wait) -> Unusable {
        let (group, name) = (K::KIND.group, K::KIND.name);
        match self.discovery.kind(&group, &name).await {
            Err(missing) if missing.reason != Unusable::UNREADABLE => Unusable {
                message: format!("No CRD defines {name}.{group}: is this a management cluster?"),
                ..missing
            },
            _ => Unusable::unreadable(wait.message),
        }
    }

    async fn parts<R: Role>(&mut self, view: &View, spec: &MachineSpec) -> Parts<R> {
        Parts {
            bootstrap: self.optional_part(view, spec.bootstrap.config_ref.as_ref()).await,
            infrastructure: self.part(view, &spec.infrastructure_ref).await,
        }
    }

    async fn optional_part<R: Role>(
        &mut self,
        view: &View,
        reference: Option<&ObjectRef>,
    ) -> Option<Part<R>> {
        Some(self.part(view, reference?).await)
    }

    async fn part<R: Role>(&mut self, view: &View, reference: &ObjectRef) -> Part<R> {
        let referent = match view.external(&self.key.namespace, reference).await {
            Ok(referent) => referent,
            Err(_) => self.without_crds(view, reference).await.unwrap_or_else(ExternalLookup::Unusable),
        };
        Part { reference: reference.clone(), referent }
    }

    /// CRDs are cluster-scoped, so a user with rights in one namespace cannot learn a kind's contract from them.
    async fn without_crds<R: Role>(
        &mut self,
        view: &View,
        reference: &ObjectRef,
    ) -> Result<ExternalLookup<R>, Unusable> {
        let kind = self.discovery.kind(&reference.api_group, &reference.kind).await?;
        let provider = ProviderKind { kind, contract: Contract::V1Beta2 };
        match view.external_of_kind::<Whole>(provider.clone(), self.key.sibling(&reference.name)).await {
            ExternalLookup::Found(found) => {
                let Whole(object) = &found.fields;
                let read = ProviderKind { contract: Contract::guess(object), ..provider }.read(object);
                Ok(ExternalLookup::Found(Box::new(read.map_err(Unusable::unreadable)?)))
            }
            ExternalLookup::Absent(kind, key) => Ok(ExternalLookup::Absent(kind, key)),
            ExternalLookup::Unusable(unusable) => Err(unusable),
        }
    }
}
