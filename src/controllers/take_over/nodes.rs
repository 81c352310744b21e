//! The labels and annotations that the previous manager copied to Nodes, and that this one's flags would take off.

use std::collections::{BTreeMap, HashMap};

use capstan_api::{Machine, MetaExt};
use capstan_runtime::View;
use capstan_workload::WorkloadClusters;

use super::{Estate, Finding, Reason};
use crate::machine::SyncPatterns;

pub(super) async fn lost_metadata(
    view: &View,
    workloads: &WorkloadClusters,
    estate: &Estate,
    patterns: &SyncPatterns,
) -> Vec<Finding> {
    let by_provider_id: HashMap<&str, &Machine> = estate
        .staying()
        .filter_map(|machine| Some((machine.spec.provider_id.as_deref()?, machine)))
        .collect();
    if by_provider_id.is_empty() {
        return Vec::new();
    }
    let nodes = match async { workloads.connect(view, &estate.cluster)?.nodes().await }.await {
        Ok(nodes) => nodes,
        Err(outage) => return vec![Finding::unreachable(&outage)],
    };
    let mut first_nodes: BTreeMap<(&str, &str), &str> = BTreeMap::new();
    for node in &nodes {
        let Some(machine) = by_provider_id.get(node.spec.provider_id.as_str()) else { continue };
        for lost in patterns.no_longer_synced(machine, node) {
            first_nodes.entry(lost).or_insert(node.metadata.name());
        }
    }
    let finding = |((what, key), node): ((&str, &str), &str)| {
        let message = format!(
            "The {what} {key} would be taken off Nodes such as {node}, since --additional-sync-machine-{what}s \
             does not match it"
        );
        Finding::new(Reason::NodeMetadata, message)
    };
    first_nodes.into_iter().map(finding).collect()
}
