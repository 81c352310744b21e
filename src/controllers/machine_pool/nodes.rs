//! Prepares the Nodes of a pool's hosts for Pods, and deletes the Nodes of hosts that have left the pool.

use std::collections::BTreeSet;

use capstan_api::names::{annotation, taint};
use capstan_api::{MachinePool, MetaExt, Resource};
use capstan_runtime::{Plan, Write};
use capstan_workload::Node;

use super::membership::{Membership, belongs_to_another_owner};
use super::{Observed, machines};
use crate::shared::taints;

pub(super) fn plan(observed: &Observed, membership: &Membership<'_>, plan: &mut Plan<MachinePool>) {
    for node in &membership.nodes {
        plan.add_write_chain(sync_node(&observed.pool, node));
    }
    // A provider that fails to look up its hosts may report no IDs and zero replicas. So an empty list deletes Nodes
    // only if the pool's spec asks for zero.
    let is_unexpectedly_empty = membership.reported_ids.is_empty() && observed.pool.spec.replicas != Some(0);
    if !membership.is_complete || is_unexpectedly_empty {
        return;
    }
    // A Machine that is being deleted, or is about to be, removes its own Node once that is safe.
    let deleted_by_machine = machines::of_pool(observed)
        .into_iter()
        .filter(|machine| machine.metadata.is_deleting() || machines::has_lost_its_host(observed, machine));
    let deleted_by_machine: BTreeSet<&str> =
        deleted_by_machine.filter_map(|machine| machine.spec.provider_id.as_deref()).collect();
    for node in membership
        .former_nodes
        .iter()
        .filter(|node| !deleted_by_machine.contains(node.spec.provider_id.as_str()))
    {
        plan.add_write_chain(Write::delete(&Node::KIND, &node.metadata).map(Write::in_workload));
    }
}

/// Removes the taint that keeps Pods off a new Node, and gives the Node the pool's annotations and taints.
fn sync_node(pool: &MachinePool, live: &Node) -> Option<Write> {
    let mut node = live.clone();
    node.spec.taints.retain(|present| present.key != taint::UNINITIALIZED);
    // Once a Machine has annotated the Node, the Machine controller manages its annotations and other taints.
    if live.metadata.annotation(annotation::MACHINE).is_none() && !belongs_to_another_owner(live, pool) {
        let key = pool.metadata.key();
        node.metadata.set_annotation(annotation::CLUSTER_NAME, &pool.spec.cluster_name);
        node.metadata.set_annotation(annotation::CLUSTER_NAMESPACE, &key.namespace);
        node.metadata.set_annotation(annotation::OWNER_KIND, &MachinePool::KIND.name);
        node.metadata.set_annotation(annotation::OWNER_NAME, &key.name);
        taints::sync(&pool.spec.template.spec.taints, &mut node);
    }
    Write::edit(live, &node).map(Write::in_workload)
}
