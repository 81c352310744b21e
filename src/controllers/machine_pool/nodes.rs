//! Which hosts are in the pool, and what follows for their Nodes.

use std::collections::BTreeSet;

use capstan_api::names::{annotation, taint};
use capstan_api::{MachinePool, MetaExt, Resource};
use capstan_runtime::{Plan, Write};
use capstan_workload::Node;
use k8s_openapi::api::core::v1::ObjectReference;

use super::{Observed, machines};
use crate::shared::taints;

/// The most IDs, and the most Nodes, that a pool's schema accepts.
const MAX_LISTED: usize = 10_000;

pub(super) struct Membership<'a> {
    /// Whether a host that the provider does not list has left. Otherwise its list only adds.
    pub is_complete: bool,
    pub reported_ids: BTreeSet<&'a str>,
    /// The reported IDs, and unless those are complete, the ones reported earlier.
    pub ids: BTreeSet<&'a str>,
    pub nodes: Vec<&'a Node>,
    /// Nodes that were the pool's, and whose IDs are no longer listed.
    pub former_nodes: Vec<&'a Node>,
}

impl<'a> Membership<'a> {
    pub(super) fn of(observed: &'a Observed) -> Self {
        let pool = &*observed.pool;
        let reported_ids: BTreeSet<&str> = observed.reported_ids().collect();
        let earlier_ids: BTreeSet<&str> = pool.spec.provider_id_list.iter().map(String::as_str).collect();
        // The list is in the provider's spec and readiness in its status, so the two can be a write apart.
        let is_complete = !pool.metadata.is_deleting()
            && observed.provider().is_some_and(|provider| {
                let is_meant_to_be_empty = provider.fields.replicas.or(pool.spec.replicas) == Some(0);
                provider.fields.is_ready
                    && !provider.is_status_behind
                    && (!reported_ids.is_empty() || is_meant_to_be_empty)
            });
        let ids = if is_complete { reported_ids.clone() } else { &reported_ids | &earlier_ids };

        // Names are reused, so a recorded Node is known by its UID.
        let recorded: BTreeSet<&str> =
            pool.status.node_refs.iter().filter_map(|node| node.uid.as_deref()).collect();
        let (nodes, former_nodes) = (observed.nodes.iter().flatten().map(AsRef::as_ref))
            .filter(|node: &&Node| {
                let id = node.spec.provider_id.as_str();
                let was_member = earlier_ids.contains(id) || recorded.contains(node.metadata.uid());
                reported_ids.contains(id) || (was_member && !is_anothers(node, pool))
            })
            .partition(|node| ids.contains(node.spec.provider_id.as_str()));
        Self { is_complete, reported_ids, ids, nodes, former_nodes }
    }

    /// A former Node stays on record until it is gone, so that neither an outage nor a restart strands it.
    pub(super) fn record(&self, observed: &Observed, pool: &mut MachinePool) {
        let ids: BTreeSet<&str> = self.ids.iter().copied().take(MAX_LISTED).collect();
        // Some providers list the same hosts in a new order each time.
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

/// Whether the Node's annotations give it to something else. A manifest copied from another pool brings that pool's
/// IDs with it, and must not cost it its Nodes.
pub(super) fn is_anothers(node: &Node, pool: &MachinePool) -> bool {
    let noted = |key| node.metadata.annotation(key);
    match (noted(annotation::OWNER_KIND), noted(annotation::OWNER_NAME)) {
        (Some(kind), Some(name)) => kind != MachinePool::KIND.name || name != pool.metadata.name(),
        _ => noted(annotation::MACHINE).is_some(),
    }
}

pub(super) fn plan(observed: &Observed, membership: &Membership<'_>, plan: &mut Plan<MachinePool>) {
    for node in &membership.nodes {
        plan.write_independently(open(&observed.pool, node));
    }
    // A provider whose look-up of its hosts has come to nothing reports no IDs and no replicas alike.
    let is_empty_unasked = membership.reported_ids.is_empty() && observed.pool.spec.replicas != Some(0);
    if !membership.is_complete || is_empty_unasked {
        return;
    }
    // A Machine on its way out removes its own Node, and only once it is safe to.
    let leaving = machines::of_pool(observed)
        .into_iter()
        .filter(|machine| machine.metadata.is_deleting() || machines::has_lost_its_host(observed, machine));
    let leaving: BTreeSet<&str> = leaving.filter_map(|machine| machine.spec.provider_id.as_deref()).collect();
    for node in
        membership.former_nodes.iter().filter(|node| !leaving.contains(node.spec.provider_id.as_str()))
    {
        plan.write_independently(Write::delete(&Node::KIND, &node.metadata).map(Write::in_workload));
    }
}

/// Marks the Node as the pool's, and opens it to Pods.
fn open(pool: &MachinePool, live: &Node) -> Option<Write> {
    let mut node = live.clone();
    node.spec.taints.retain(|present| present.key != taint::UNINITIALIZED);
    // Once a Machine has taken the Node up, the rest is its business.
    if live.metadata.annotation(annotation::MACHINE).is_none() && !is_anothers(live, pool) {
        let key = pool.metadata.key();
        node.metadata.set_annotation(annotation::CLUSTER_NAME, &pool.spec.cluster_name);
        node.metadata.set_annotation(annotation::CLUSTER_NAMESPACE, &key.namespace);
        node.metadata.set_annotation(annotation::OWNER_KIND, &MachinePool::KIND.name);
        node.metadata.set_annotation(annotation::OWNER_NAME, &key.name);
        taints::sync(&pool.spec.template.spec.taints, &mut node);
    }
    Write::edit(live, &node).map(Write::in_workload)
}
