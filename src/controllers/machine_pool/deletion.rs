//! Deletes what a MachinePool stands for, in order: its Machines, its infrastructure object, its Nodes, and its
//! bootstrap object.
//!
//! The function for each step returns the Deleting condition, or its message, while that step blocks the deletion.

use std::collections::HashSet;

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::names::{annotation, condition, finalizer};
use capstan_api::{Cluster, Machine, MachinePool, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, WaitingFor, Write};

use super::membership::{Membership, belongs_to_another_owner};
use super::{Observed, bootstrap, infrastructure, machines};
use crate::shared::foreground::release_from_collector;
use crate::shared::{disruption, external, node_removal};

/// The reasons of a Machine's Deleting condition once its drain and its hooks are over.
const PAST_HOOKS: [&str; 3] =
    ["WaitingForInfrastructureDeletion", "WaitingForBootstrapDeletion", "DeletingNode"];

/// Returns the Deleting condition.
pub(super) fn plan(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> ConditionState {
    release_from_collector(&mut plan.object.metadata);
    let blocker = remove_hosts(observed, membership, plan)
        .or_else(|| remove_nodes_and_bootstrap(observed, membership, plan));
    if let Some(state) = blocker {
        plan.wait(WaitingFor::Deletion, &state.message);
        return state;
    }
    plan.require(external::confirm_gone(observed.bootstrap.as_ref()));
    plan.object.metadata.remove_finalizer(finalizer::MACHINE_POOL);
    ConditionState::yes("Deleting")
}

/// Deletes the Machines, and then the infrastructure pool. A provider may destroy all hosts as soon as the
/// infrastructure pool is deleted, so that waits until every Machine is past its drain and hooks. It does not wait for
/// the Machines to be gone, because the provider may keep their hosts for as long as the infrastructure pool exists.
fn remove_hosts(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Option<ConditionState> {
    let machines = machines::of_pool(observed);
    for machine in &machines {
        plan.add_write_chain(disruption::delete_with_owner(&machine.metadata));
    }
    skip_drains(observed, &machines, plan);

    let undrained = machines.iter().filter(|machine| !is_past_hooks(machine));
    let undrained: Vec<&str> = undrained.map(|machine| machine.metadata.name()).collect();
    if !undrained.is_empty() && observed.infra_pool().is_some_and(|found| !found.metadata.is_deleting()) {
        cordon_replacements(observed, membership, &machines, plan);
        let message = format!("Waiting for the drain and the hooks of {}", name_some("Machine", &undrained));
        return Some(ConditionState::yes("DrainingMachines").with_message(message));
    }
    // A provider may ignore the deletion of an object that has no owner, as after a restore, so the object is adopted
    // first.
    plan.write(infrastructure::adopt(observed));
    if let Some(message) = external::remove(plan, Some(&observed.infrastructure)) {
        return Some(ConditionState::yes("WaitingForInfrastructureDeletion").with_message(message));
    }
    let names: Vec<&str> = machines.iter().map(|machine| machine.metadata.name()).collect();
    let message = format!("Waiting for {} to be deleted", name_some("Machine", &names));
    (!names.is_empty()).then(|| ConditionState::yes("WaitingForMachinesDeletion").with_message(message))
}

/// Cordons the pool's Nodes that have no Machine. The provider may replace hosts as they are deleted. A replacement
/// gets no Machine and is never drained, so evicted Pods must not land on it.
fn cordon_replacements(
    observed: &Observed,
    membership: &Membership<'_>,
    machines: &[&Machine],
    plan: &mut Plan<MachinePool>,
) {
    let known: HashSet<&str> =
        machines.iter().filter_map(|machine| machine.spec.provider_id.as_deref()).collect();
    for &live in &membership.nodes {
        if !known.contains(live.spec.provider_id.as_str()) && !belongs_to_another_owner(live, &observed.pool)
        {
            let mut cordoned = live.clone();
            cordoned.spec.unschedulable = true;
            plan.add_write_chain(Write::edit(live, &cordoned).map(Write::in_workload));
        }
    }
}

fn is_past_hooks(machine: &Machine) -> bool {
    let reason = machine.status.conditions.state(condition::DELETING).reason;
    // A Machine without the Machine controller's finalizer has finished all its stages. Only another controller's
    // finalizer keeps it.
    let is_finished = !machine.metadata.has_finalizer(finalizer::MACHINE);
    machine.metadata.is_deleting() && (is_finished || PAST_HOOKS.contains(&reason.as_str()))
}

/// Tells the Machines to skip the drain and the wait for volumes once the infrastructure pool is gone. No host is left
/// to protect then, and a drain might never end.
fn skip_drains(observed: &Observed, machines: &[&Machine], plan: &mut Plan<MachinePool>) {
    let Some(infrastructure_is_gone) = external::confirm_gone(Some(&observed.infrastructure)) else { return };
    let annotate = |machine: &&Machine| {
        let mut desired = machine.metadata.clone();
        desired.set_annotation(annotation::EXCLUDE_DRAIN, "");
        desired.set_annotation(annotation::EXCLUDE_VOLUME_WAIT, "");
        Write::edit_metadata(&Machine::KIND, &machine.metadata, &desired)
    };
    // The other Machines are deleted by this plan, which changes their resource versions, so they are annotated in the
    // next reconcile.
    let edits: Vec<Write> =
        machines.iter().filter(|machine| machine.metadata.is_deleting()).filter_map(annotate).collect();
    plan.add_write_chain(Write::all_requiring([infrastructure_is_gone], edits));
}

fn remove_nodes_and_bootstrap(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Option<ConditionState> {
    // Only the cache says that the infrastructure pool, and perhaps the Cluster, are gone, so the API server must
    // confirm it.
    plan.require(external::confirm_gone(Some(&observed.infrastructure)));
    if observed.cluster.is_none() {
        let cluster = observed.pool.metadata.key().sibling(&observed.pool.spec.cluster_name);
        plan.require([Precondition::absent(&Cluster::KIND, cluster)]);
    }
    if let Some(message) = remove_nodes(observed, membership, plan) {
        return Some(ConditionState::yes("DeletingNodes").with_message(message));
    }
    bootstrap::release(observed, plan)
        .map(|message| ConditionState::yes("WaitingForBootstrapDeletion").with_message(message))
}

fn remove_nodes(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Option<String> {
    if !observed.is_cluster_active() {
        return None;
    }
    let pool = &*observed.pool;
    let own = membership
        .nodes
        .iter()
        .chain(&membership.former_nodes)
        .filter(|node| !belongs_to_another_owner(node, pool));
    let nodes = observed.nodes.as_ref().map(|_| own.copied().collect());
    let settings = &pool.spec.template.spec.deletion;
    node_removal::remove(plan, |pool| &mut pool.status.conditions, nodes, settings, observed.now)
}
