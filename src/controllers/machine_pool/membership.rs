//! Works out which hosts and Nodes belong to a pool, and records them in its spec and status.

use std::collections::BTreeSet;

use capstan_api::names::annotation;
use capstan_api::{MachinePool, MetaExt, Resource};
use capstan_workload::Node;
use k8s_openapi::api::core::v1::ObjectReference;

use super::Observed;

/// The most IDs, and the most Nodes, that a pool's schema accepts.
const MAX_LISTED: usize = 10_000;

pub(super) struct Membership<'a> {
    /// Whether the provider's list can be trusted to be complete, so that a host that it does not list has left the
    /// pool. If not, the list can only add hosts.
    pub is_complete: bool,
    /// The provider IDs that the provider lists now.
    pub reported_ids: BTreeSet<&'a str>,
    /// The provider IDs of the pool's hosts: `reported_ids` and, unless that list is complete, the IDs already in the
    /// pool's spec.
    pub ids: BTreeSet<&'a str>,
    /// The Nodes of those hosts.
    pub nodes: Vec<&'a Node>,
    /// The Nodes that used to belong to the pool, and whose provider IDs are no longer in `ids`.
    pub former_nodes: Vec<&'a Node>,
}

impl<'a> Membership<'a> {
    pub(super) fn of(observed: &'a Observed) -> Self {
        let pool = &*observed.pool;
        let reported_ids: BTreeSet<&str> = observed.reported_ids().collect();
        let previous_ids: BTreeSet<&str> = pool.spec.provider_id_list.iter().map(String::as_str).collect();
        // The list is in the infrastructure pool's spec and its readiness is in its status. They are written
        // separately, so the status must have caught up with the spec.
        let is_complete = !pool.metadata.is_deleting()
            && observed.infra_pool().is_some_and(|provider| {
                let is_meant_to_be_empty = provider.fields.replicas.or(pool.spec.replicas) == Some(0);
                provider.fields.is_ready
                    && !provider.is_status_behind
                    && (!reported_ids.is_empty() || is_meant_to_be_empty)
            });
        let ids = if is_complete { reported_ids.clone() } else { &reported_ids | &previous_ids };

        // Node names are reused, so a Node in `status.nodeRefs` is recognized by its UID.
        let recorded_uids: BTreeSet<&str> =
            pool.status.node_refs.iter().filter_map(|node| node.uid.as_deref()).collect();
        let (nodes, former_nodes) = (observed.nodes.iter().flatten().map(AsRef::as_ref))
            .filter(|node: &&Node| {
                let id = node.spec.provider_id.as_str();
                let was_member = previous_ids.contains(id) || recorded_uids.contains(node.metadata.uid());
                reported_ids.contains(id) || (was_member && !belongs_to_another_owner(node, pool))
            })
            .partition(|node| ids.contains(node.spec.provider_id.as_str()));
        Self { is_complete, reported_ids, ids, nodes, former_nodes }
    }

    /// Writes `spec.providerIDList` and `status.nodeRefs`. A former Node stays in `nodeRefs` until it is gone, so that
    /// it is still deleted after an outage or a restart.
    pub(super) fn record(&self, observed: &Observed, pool: &mut MachinePool) {
        let ids: BTreeSet<&str> = self.ids.iter().copied().take(MAX_LISTED).collect();
        // The IDs are compared as sets, because some providers list the same hosts in a different order each time.
        if ids != pool.spec.provider_id_list.iter().map(String::as_str).collect() {
            pool.spec.provider_id_list = ids.into_iter().map(str::to_owned).collect();
        }
        if observed.nodes.is_ok() && observed.cluster.is_some() {
            let reference = |node: &&Node| ObjectReference {
                api_version: Some(Node::KIND.api_version()),
                kind: Some(Node::KIND.name.into_owned()),
                name: node.metadata.name.clone(),
                uid: node.metadata.uid.clone(),
                ..ObjectReference::default()
            };
            pool.status.node_refs =
                self.nodes.iter().chain(&self.former_nodes).map(reference).take(MAX_LISTED).collect();
        }
    }
}

/// Whether the Node's annotations say that it belongs to another pool or Machine. A manifest that was copied from
/// another pool includes that pool's provider IDs, and that must not cause the other pool's Nodes to be deleted.
pub(super) fn belongs_to_another_owner(node: &Node, pool: &MachinePool) -> bool {
    let annotated = |key| node.metadata.annotation(key);
    match (annotated(annotation::OWNER_KIND), annotated(annotation::OWNER_NAME)) {
        (Some(kind), Some(name)) => kind != MachinePool::KIND.name || name != pool.metadata.name(),
        _ => annotated(annotation::MACHINE).is_some(),
    }
}
