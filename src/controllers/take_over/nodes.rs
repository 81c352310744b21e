//! Finds the labels and annotations that the previous manager copied from Machines to Nodes, and that Capstan would
//! remove because its flags do not match them.

use std::collections::{BTreeMap, HashMap};

use capstan_api::{Machine, MetaExt};
use capstan_runtime::View;
use capstan_workload::WorkloadClusters;

use super::finding::{Finding, Reason};
use super::objects::ClusterObjects;
use crate::machine::SyncPatterns;

pub(super) async fn lost_metadata(
    view: &View,
    workloads: &WorkloadClusters,
    objects: &ClusterObjects,
    patterns: &SyncPatterns,
) -> Vec<Finding> {
    let by_provider_id: HashMap<&str, &Machine> = objects
        .active_machines()
        .filter_map(|machine| Some((machine.spec.provider_id.as_deref()?, machine)))
        .collect();
    if by_provider_id.is_empty() {
        return Vec::new();
    }
    let nodes = match async { workloads.connect(view, &objects.cluster)?.nodes().await }.await {
        Ok(nodes) => nodes,
        Err(outage) => return vec![Finding::unreachable(&outage)],
    };
    // The key is "label" or "annotation" with the key of that label or annotation. The value is the first Node that has
    // it.
    let mut first_nodes: BTreeMap<(&str, &str), &str> = BTreeMap::new();
    for node in &nodes {
        let Some(machine) = by_provider_id.get(node.spec.provider_id.as_str()) else { continue };
        for lost in patterns.no_longer_synced(machine, node) {
            first_nodes.entry(lost).or_insert(node.metadata.name());
        }
    }
    let finding = |((what, key), node): ((&str, &str), &str)| {
        let message = format!(
            "The {what} {key} would be removed from Nodes such as {node}, since --additional-sync-machine-{what}s \
             does not match it"
        );
        Finding::new(Reason::NodeMetadata, message)
    };
    first_nodes.into_iter().map(finding).collect()
}
