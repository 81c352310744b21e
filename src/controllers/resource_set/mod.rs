//! ClusterResourceSet: installs the manifests in Secrets and ConfigMaps into the Clusters that a set selects.
//!
//! Two controllers share the work. The one in `binding` makes a pass for each Cluster, so that one cluster holds up no
//! other: it installs, and keeps the Cluster's Binding. The one here makes a pass for each set: it owns the set's
//! payloads, sums up the Bindings, and clears them when the set or their Cluster goes.

mod binding;
mod courier;
mod ledger;
mod payload;
mod plan;
mod record;
mod shelf;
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
    Timestamp,
};
use capstan_runtime::{Plan, ReconcileError, View, Wait};
use capstan_workload::WorkloadClusters;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};

use self::ledger::{Attempts, Ledger};
use self::payload::Payload;
use self::shelf::Shelf;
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
        let shared = Arc::new(Shared {
            workloads: workloads.clone(),
            shelf: Shelf::default(),
            ledger: Arc::default(),
        });
        controllers.add(Sets(shared.clone()), self.clusterresourceset_concurrency);
        controllers.add(binding::Bindings(shared), self.clusterresourceset_concurrency);
    }
}

struct Shared {
    workloads: WorkloadClusters,
    shelf: Shelf,
    ledger: Arc<Ledger>,
}

/// A set, with what each of its resources holds, in order.
#[derive(Clone)]
struct Stocked {
    set: Arc<ClusterResourceSet>,
    payloads: Vec<Arc<Payload>>,
}

struct Sets(Arc<Shared>);

struct Observed {
    /// A set that is being deleted has no payloads and no targets.
    stocked: Stocked,
    targets: Vec<Target>,
    /// Those that have an entry for the set, each with whether its Cluster exists.
    bindings: Vec<(Arc<ClusterResourceSetBinding>, bool)>,
    /// The Secrets and ConfigMaps that the set owns, whether or not it still lists them.
    owned: Vec<(Kind, ObjectMeta)>,
    now: Timestamp,
}

/// A Cluster that the set selects.
struct Target {
    name: String,
    access: Access,
    binding: Option<Arc<ClusterResourceSetBinding>>,
    attempts: Attempts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Access {
    Open,
    Paused,
    /// And it has no Binding.
    Held,
    Unreachable,
}

/// An empty selector picks nothing.
fn selects(set: &ClusterResourceSet, cluster: &ObjectMeta) -> bool {
    let selector = &set.spec.cluster_selector;
    !cluster.is_deleting() && !selector.is_empty() && selector.matches(cluster.labels.as_ref())
}

impl Controller for Sets {
    type Object = ClusterResourceSet;
    const NAME: &'static str = "clusterresourceset";

    async fn reconcile(
        &self,
        view: &View,
        set: &Arc<ClusterResourceSet>,
    ) -> Result<Plan<ClusterResourceSet>, ReconcileError> {
        let Shared { shelf, ledger, .. } = &*self.0;
        let (namespace, is_deleting) =
            (Index::namespace(set.metadata.key().namespace), set.metadata.is_deleting());
        let is_owned = |binding: &ObjectMeta| binding.owners().iter().any(|it| it.uid == set.metadata.uid());
        let bindings = view.find_partial::<ClusterResourceSetBinding>(namespace.clone()).await?;
        let bindings = bindings.requiring(|binding| is_deleting && is_owned(binding))?;
        let mut by_name: BTreeMap<&str, _> = bindings.iter().map(|it| (it.metadata.name(), it)).collect();

        view.subscribe(&ledger.readers);
        let (mut targets, mut existing) = (Vec::new(), HashSet::new());
        let visit = |cluster: &Cluster| {
            existing.insert(cluster.metadata.name().to_owned());
            if is_deleting || !selects(set, &cluster.metadata) {
                return;
            }
            let binding = by_name.remove(cluster.metadata.name()).cloned();
            targets.push(Target {
                name: cluster.metadata.name().to_owned(),
                access: self.access(view, cluster, binding.is_some()),
                attempts: binding.as_ref().map(|it| ledger.of(it.metadata.uid())).unwrap_or_default(),
                binding,
            });
        };
        let undecodable = view.visit(namespace, visit).await?;
        existing.extend(undecodable.iter().map(|broken| broken.metadata.name().to_owned()));

        let bound = bindings.iter().filter(|binding| record::entry(binding, set).is_some());
        let observed = Observed {
            bindings: bound.map(|it| (it.clone(), existing.contains(&*it.spec.cluster_name))).collect(),
            stocked: match is_deleting {
                true => Stocked { set: set.clone(), payloads: Vec::new() },
                false => shelf.stock(view, set).await?,
            },
            owned: owned_by(view, set).await?,
            targets,
            now: view.now(),
        };
        Ok(plan::plan(&observed))
    }

    fn conditions(set: &mut ClusterResourceSet) -> &mut Conditions {
        &mut set.status.conditions
    }

    /// A set belongs to no one Cluster, whatever its labels say.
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

impl Sets {
    fn access(&self, view: &View, cluster: &Cluster, has_binding: bool) -> Access {
        if cluster.spec.paused == Some(true) || cluster.metadata.annotation(annotation::PAUSED).is_some() {
            return Access::Paused;
        }
        if cluster.is_take_over_held() && !has_binding {
            return Access::Held;
        }
        self.0.workloads.connect(view, cluster).map_or(Access::Unreachable, |_| Access::Open)
    }
}
