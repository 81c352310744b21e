//! ClusterResourceSet: installs the manifests in Secrets and ConfigMaps into the Clusters that a set selects. Each such
//! Secret or ConfigMap is a *resource* of the set, and what it contains is its *payload*.
//!
//! Two controllers share the work. The controller in `binding` reconciles each Cluster, so that one slow cluster delays
//! no other. It installs the resources, and records them in the Cluster's ClusterResourceSetBinding (its Binding). The
//! controller in this file reconciles each set. It makes the set an owner of its resources, summarizes the Bindings in
//! the set's status, and cleans the Bindings up when the set or their Cluster is deleted.

mod applier;
mod binding;
mod observed;
mod payload;
mod payload_cache;
mod plan;
mod progress;
mod record;
mod selection;
mod shared_state;
mod status;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::num::NonZeroU16;
use std::sync::Arc;

use capstan_api::conditions::Conditions;
use capstan_api::names::annotation;
use capstan_api::{
    Cluster, ClusterResourceSet, ClusterResourceSetBinding, Index, Kind, MetaExt, ObjectMeta, Resource,
};
use capstan_runtime::{Plan, ReconcileError, View, Wait};
use capstan_workload::WorkloadClusters;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use self::observed::{ApplyState, BindingWithCluster, Observed, SelectedCluster};
use self::payload::SetWithPayloads;
use self::payload_cache::PayloadCache;
use self::selection::selects;
use self::shared_state::SharedState;
use crate::shared::{Controller, ControllerGroup};

#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The most ClusterResourceSets, and the most of their Bindings, that are reconciled at a time.
    #[arg(long, default_value = "10", value_name = "COUNT")]
    clusterresourceset_concurrency: NonZeroU16,
}

impl Options {
    pub fn register(&self, controllers: &mut ControllerGroup, workloads: &WorkloadClusters) {
        let shared = Arc::new(SharedState {
            workloads: workloads.clone(),
            payload_cache: PayloadCache::default(),
            progress: Arc::default(),
        });
        controllers.add(SetController(shared.clone()), self.clusterresourceset_concurrency);
        controllers.add(
            binding::BindingController { shared, extensions: controllers.extensions.clone() },
            self.clusterresourceset_concurrency,
        );
    }
}

struct SetController(Arc<SharedState>);

impl Controller for SetController {
    type Object = ClusterResourceSet;
    const NAME: &'static str = "clusterresourceset";

    async fn reconcile(
        &self,
        view: &View,
        set: &Arc<ClusterResourceSet>,
    ) -> Result<Plan<ClusterResourceSet>, ReconcileError> {
        let SharedState { payload_cache, progress, .. } = &*self.0;
        let (namespace, is_deleting) =
            (Index::namespace(set.metadata.key().namespace), set.metadata.is_deleting());
        let is_owned = |binding: &ObjectMeta| binding.owners().iter().any(|it| it.uid == set.metadata.uid());
        let bindings = view.find_partial::<ClusterResourceSetBinding>(namespace.clone()).await?;
        let bindings = bindings.requiring(|binding| is_deleting && is_owned(binding))?;
        let mut by_name: BTreeMap<&str, _> = bindings.iter().map(|it| (it.metadata.name(), it)).collect();

        view.subscribe(&progress.subscribers);
        let (mut clusters, mut existing) = (Vec::new(), HashSet::new());
        let observe_cluster = |cluster: &Cluster| {
            existing.insert(cluster.metadata.name().to_owned());
            if is_deleting || !selects(set, &cluster.metadata) {
                return;
            }
            let binding = by_name.remove(cluster.metadata.name()).cloned();
            clusters.push(SelectedCluster {
                name: cluster.metadata.name().to_owned(),
                apply_state: self.apply_state(view, cluster, binding.is_some()),
                attempts: binding.as_ref().map(|it| progress.of(it.metadata.uid())).unwrap_or_default(),
                binding,
            });
        };
        let undecodable = view.for_each(namespace, observe_cluster).await?;
        existing.extend(undecodable.iter().map(|broken| broken.metadata.name().to_owned()));

        let bound = bindings.iter().filter(|binding| record::entry(binding, set).is_some());
        let bound = bound.map(|binding| BindingWithCluster {
            binding: binding.clone(),
            has_cluster: existing.contains(&*binding.spec.cluster_name),
        });
        let observed = Observed {
            bindings: bound.collect(),
            resource_set: if is_deleting {
                SetWithPayloads { set: set.clone(), payloads: Vec::new() }
            } else {
                payload_cache.read_payloads(view, set).await?
            },
            owned: owned_by(view, set).await?,
            clusters,
            now: view.now(),
        };
        Ok(plan::plan(&observed))
    }

    fn conditions(set: &mut ClusterResourceSet) -> &mut Conditions {
        &mut set.status.conditions
    }

    /// A set does not belong to a single Cluster, whatever its labels say.
    fn cluster_name(_set: &ClusterResourceSet) -> Option<&str> {
        None
    }
}

async fn owned_by(view: &View, set: &ClusterResourceSet) -> Result<Vec<(Kind, ObjectMeta)>, Wait> {
    let index = Index::owner(set.metadata.uid().to_owned());
    let secrets = view.find_metadata::<Secret>(index.clone()).await?.into_iter().map(|it| (Secret::KIND, it));
    let maps = view.find_metadata::<ConfigMap>(index).await?.into_iter().map(|it| (ConfigMap::KIND, it));
    Ok(secrets.chain(maps).collect())
}

impl SetController {
    fn apply_state(&self, view: &View, cluster: &Cluster, has_binding: bool) -> ApplyState {
        if cluster.spec.paused == Some(true) || cluster.metadata.annotation(annotation::PAUSED).is_some() {
            return ApplyState::Paused;
        }
        if cluster.is_take_over_held() && !has_binding {
            return ApplyState::TakeOverHeld;
        }
        self.0.workloads.connect(view, cluster).map_or(ApplyState::Unreachable, |_| ApplyState::Ready)
    }
}
