//! Finds the Node that belongs to a Machine.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use capstan_api::names::annotation;
use capstan_api::names::condition::HEALTH_CHECK_SUCCEEDED;
use capstan_api::{Machine, MachinePool, MetaExt, Resource};
use capstan_workload::Node;

#[derive(Default)]
pub(super) struct NodeIndex {
    pub all: Vec<Arc<Node>>,
    by_name: HashMap<String, Arc<Node>>,
    by_provider_id: HashMap<String, Arc<Node>>,
    /// The provider IDs of the cluster's Machines.
    machine_provider_ids: HashSet<String>,
}

impl NodeIndex {
    /// `machines` must be all of the cluster's Machines, unless [`Self::are_all_reachable_and_known`].
    pub(super) fn new<'a>(mut all: Vec<Arc<Node>>, machines: impl Iterator<Item = &'a Machine>) -> Self {
        // A host that has registered again under a new name has two Nodes for a while. The healthier Node is sorted
        // last, so that it is the one that stays in the index.
        all.sort_by_key(|node| (node.is_ready(), !node.is_unreachable()));
        let index = |key: fn(&Node) -> &str| -> HashMap<String, Arc<Node>> {
            all.iter().map(|node| (key(node).to_owned(), node.clone())).collect()
        };
        Self {
            by_name: index(|node| node.metadata.name()),
            by_provider_id: index(|node| &node.spec.provider_id),
            machine_provider_ids: machines.filter_map(|machine| machine.spec.provider_id.clone()).collect(),
            all,
        }
    }

    pub(super) fn are_all_reachable_and_known(&self) -> bool {
        self.all
            .iter()
            .all(|node| !node.is_unreachable() && self.machine_provider_ids.contains(&node.spec.provider_id))
    }

    /// The Machine's Node. A Node that registers again may have no provider ID, or one that is spelled differently. So
    /// the Node that `status.nodeRef` names also counts, unless it is known to belong to another host.
    pub(super) fn of(&self, machine: &Machine) -> Option<&Node> {
        let by_id = machine.spec.provider_id.as_ref().and_then(|id| self.by_provider_id.get(id));
        let by_name =
            || self.named_in_node_ref(machine).filter(|node| !self.belongs_to_another_host(node, machine));
        by_id.map(AsRef::as_ref).or_else(by_name)
    }

    /// Whether a Node that lacks the Machine's provider ID is known to belong to another host. The Node's annotations
    /// are checked too, because a MachinePool's host may have no Machine.
    fn belongs_to_another_host(&self, node: &Node, machine: &Machine) -> bool {
        let belongs_to_pool = node.metadata.annotation(annotation::OWNER_KIND)
            == Some(&MachinePool::KIND.name)
            && node.metadata.annotation(annotation::MACHINE) != Some(machine.metadata.name());
        let id = &node.spec.provider_id;
        !id.is_empty() && (belongs_to_pool || self.machine_provider_ids.contains(id))
    }

    /// The Node that `status.nodeRef` names. It may belong to another host by now.
    pub(super) fn named_in_node_ref(&self, machine: &Machine) -> Option<&Node> {
        self.by_name.get(&machine.status.node_ref.as_ref()?.name).map(AsRef::as_ref)
    }

    /// Whether the Machine is working, which is what makes a remediation successful. A health check's rules may accept
    /// a Node that is not Ready, so the Machine must both pass the check and have a Ready Node.
    pub(super) fn is_in_service(&self, machine: &Machine) -> bool {
        !machine.metadata.is_deleting()
            && machine.status.conditions.is_true(HEALTH_CHECK_SUCCEEDED)
            && self.of(machine).is_some_and(Node::is_ready)
    }
}
