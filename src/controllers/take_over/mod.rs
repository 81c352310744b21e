//! The take-over check: finds what would go wrong if a Cluster moved from Cluster API to Capstan now, or back again.
//! The Cluster controller holds an inherited Cluster while there is any finding, and `capstan preflight` prints the
//! same findings.

mod finding;
mod hand_back;
mod hold;
mod machines;
mod nodes;
mod objects;
#[cfg(test)]
mod tests;
mod topology;
mod unsupported;

use std::collections::HashSet;
use std::sync::Arc;

use capstan_api::{Cluster, ClusterClass, Index, Key, MetaExt};
use capstan_extensions::Extensions;
use capstan_runtime::{View, Wait};
use capstan_workload::WorkloadClusters;

pub use self::finding::{Direction, Finding, Reason};
pub(super) use self::hold::report;
use self::objects::ClusterObjects;
use crate::machine::SyncPatterns;
use crate::shared::restrictions::Restrictions;

/// Returns the findings, with the most serious first. If part of the check cannot be done, that is a finding too.
pub async fn check(
    view: &View,
    workloads: &WorkloadClusters,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
    direction: Direction,
    sync_patterns: &SyncPatterns,
) -> Vec<Finding> {
    let mut found = Vec::new();
    if let Err(wait) =
        collect_findings(view, workloads, extensions, cluster, direction, sync_patterns, &mut found).await
    {
        found.push(Finding::new(Reason::NotChecked, wait.message));
    }
    found.sort();
    found.dedup();
    found
}

/// Checks the ClusterClasses that no Cluster uses, which [`check`] therefore does not cover. An empty `namespace` means
/// all namespaces.
pub async fn check_idle_classes(view: &View, namespace: &str) -> Result<Vec<Finding>, Wait> {
    let used: HashSet<Key> = view.all::<Cluster>().await?.iter().filter_map(|it| it.class_key()).collect();
    let mut classes = view.all::<ClusterClass>().await?;
    classes.retain(|class| {
        let key = class.metadata.key();
        !used.contains(&key) && (namespace.is_empty() || key.namespace == namespace)
    });
    Ok(classes.iter().flat_map(|class| unsupported::in_class(class)).collect())
}

async fn collect_findings(
    view: &View,
    workloads: &WorkloadClusters,
    extensions: &Extensions,
    cluster: &Arc<Cluster>,
    direction: Direction,
    sync_patterns: &SyncPatterns,
    found: &mut Vec<Finding>,
) -> Result<(), Wait> {
    let in_cluster = || Index::cluster(cluster.metadata.key());
    let objects = ClusterObjects {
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
    // Capstan cannot build the topology of an unsupported class. A take-over reports the class's own findings below. A
    // hand-back does not, so it tries to build the topology and reports the failure.
    if of_class.is_empty() || direction == Direction::HandBack {
        found.extend(topology::changes(view, extensions, cluster, direction).await?);
    }
    match direction {
        Direction::TakeOver { with_kubeadm_bootstrap } => {
            found.extend(of_class.into_iter().chain(unsupported::in_objects(&objects)));
            found.extend(nodes::lost_metadata(view, workloads, &objects, sync_patterns).await);
            found.extend(Restrictions::observe(view, Some(cluster)).await.lost_policies().map(|name| {
                let message = format!(
                    "FleetPolicy {name} no longer selects the Cluster: restore it, or the namespace's labels"
                );
                Finding::new(Reason::ObjectMissing, message)
            }));
            if with_kubeadm_bootstrap {
                found.extend(unsupported::in_bootstrap(view, &objects).await?);
            }
        }
        Direction::HandBack => {
            found.extend(hand_back::leftovers(&objects));
            found.extend(hand_back::lapsing_restrictions(&Restrictions::observe(view, Some(cluster)).await));
            found.extend(hand_back::lapsing_snapshots(view, cluster).await?);
            found.extend(hand_back::unfinished(view, &objects).await?);
            found.extend(hand_back::unfinished_requests(view, &cluster.metadata.key()).await?);
        }
    }
    found.extend(machines::updating(&objects, direction));
    found.extend(machines::of_workers(&objects));
    found.extend(machines::of_providers(view, &objects, direction).await?);
    found.extend(machines::unhealthy(view, workloads, &objects).await?);
    Ok(())
}
