//! What would go wrong if a Cluster changed managers now. The Cluster controller holds an inherited Cluster on any
//! finding, and `capstan preflight` prints the same ones.

mod hand_back;
mod hold;
mod machines;
mod nodes;
#[cfg(test)]
mod tests;
mod topology;
mod unsupported;

use std::collections::HashSet;
use std::sync::Arc;

use capstan_api::{
    Cluster, ClusterClass, Index, Key, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt,
    Timestamp,
};
use capstan_runtime::{View, Wait};
use capstan_workload::{Cause, Outage, WorkloadClusters};
use serde::Serialize;

pub(super) use self::hold::report;
use crate::machine::SyncPatterns;

/// In order of weight. Users see these names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Reason {
    CapstanKind,
    SchemaMismatch,
    RuntimeExtension,
    InPlaceUpdate,
    UnsupportedTemplate,
    UnsupportedBootstrap,
    ObjectMissing,
    UnusableCertificate,
    Upgrade,
    TopologyChange,
    Rollout,
    ScaleDown,
    Remediation,
    NodeMetadata,
    /// Work or state that only Capstan would finish or heed.
    Leftover,
    NotChecked,
    /// The first attempt to reach the workload cluster is under way.
    Connecting,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Finding {
    pub reason: Reason,
    pub message: String,
}

impl Finding {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    fn unreachable(outage: &Outage) -> Self {
        let reason = if outage.cause == Cause::Connecting { Reason::Connecting } else { Reason::NotChecked };
        Self::new(reason, "The cluster cannot be reached, so its Nodes cannot be judged")
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    /// KubeadmConfigs may stay with upstream's provider, and are then none of Capstan's concern.
    TakeOver {
        with_kubeadm_bootstrap: bool,
    },
    HandBack,
}

/// A Cluster with its objects of Cluster API's own kinds.
struct Estate {
    cluster: Arc<Cluster>,
    deployments: Vec<Arc<MachineDeployment>>,
    sets: Vec<Arc<MachineSet>>,
    pools: Vec<Arc<MachinePool>>,
    machines: Vec<Arc<Machine>>,
    now: Timestamp,
}

impl Estate {
    fn staying(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter().map(AsRef::as_ref).filter(|machine: &&Machine| !machine.metadata.is_deleting())
    }
}

/// The weightiest comes first. Not knowing is a finding too.
pub async fn check(
    view: &View,
    workloads: &WorkloadClusters,
    cluster: &Arc<Cluster>,
    direction: Direction,
    sync_patterns: &SyncPatterns,
) -> Vec<Finding> {
    let mut found = Vec::new();
    if let Err(wait) = gather(view, workloads, cluster, direction, sync_patterns, &mut found).await {
        found.push(Finding::new(Reason::NotChecked, wait.message));
    }
    found.sort();
    found.dedup();
    found
}

/// Of the classes that no Cluster uses, and so no Cluster's check covers. An empty `namespace` is all.
pub async fn check_idle_classes(view: &View, namespace: &str) -> Result<Vec<Finding>, Wait> {
    let used: HashSet<Key> = view.all::<Cluster>().await?.iter().filter_map(|it| it.class_key()).collect();
    let mut classes = view.all::<ClusterClass>().await?;
    classes.retain(|class| {
        let key = class.metadata.key();
        !used.contains(&key) && (namespace.is_empty() || key.namespace == namespace)
    });
    Ok(classes.iter().flat_map(|class| unsupported::in_class(class)).collect())
}

async fn gather(
    view: &View,
    workloads: &WorkloadClusters,
    cluster: &Arc<Cluster>,
    direction: Direction,
    sync_patterns: &SyncPatterns,
    found: &mut Vec<Finding>,
) -> Result<(), Wait> {
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let estate = Estate {
        cluster: cluster.clone(),
        deployments: view.find(in_cluster()).await?,
        sets: view.find(in_cluster()).await?,
        pools: view.find(in_cluster()).await?,
        machines: view.find(in_cluster()).await?,
        now: view.now(),
    };
    let class = match cluster.class_key() {
        Some(key) => view.get(&key).await?,
        None => None,
    };
    let of_class = class.as_deref().map(unsupported::in_class).unwrap_or_default();
    // Capstan cannot say what such a class would make. For a hand-back, that is reported by the attempt.
    if of_class.is_empty() || direction == Direction::HandBack {
        found.extend(topology::changes(view, cluster, direction).await?);
    }
    match direction {
        Direction::TakeOver { with_kubeadm_bootstrap } => {
            found.extend(of_class.into_iter().chain(unsupported::in_objects(&estate)));
            found.extend(nodes::lost_metadata(view, workloads, &estate, sync_patterns).await);
            if with_kubeadm_bootstrap {
                found.extend(unsupported::in_bootstrap(view, &estate).await?);
            }
        }
        Direction::HandBack => {
            found.extend(hand_back::leftovers(&estate));
            found.extend(hand_back::unfinished(view, &estate).await?);
        }
    }
    found.extend(machines::of_workers(&estate));
    found.extend(machines::of_providers(view, &estate, direction).await?);
    found.extend(machines::unhealthy(view, workloads, &estate).await?);
    Ok(())
}
