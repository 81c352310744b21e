//! Takes a pool down: its Machines, then its infrastructure, then its Nodes, then its bootstrap object.

use std::collections::HashSet;

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::names::{annotation, condition, finalizer};
use capstan_api::{Cluster, Machine, MachinePool, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, WaitingFor, Write};

use super::nodes::{Membership, is_anothers};
use super::plan::adopt_infrastructure;
use super::{Observed, bootstrap, machines};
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
    let blocker =
        remove_hosts(observed, membership, plan).or_else(|| remove_remains(observed, membership, plan));
    if let Some(verdict) = blocker {
        plan.wait(WaitingFor::Deletion, &verdict.message);
        return verdict;
    }
    plan.require(external::confirm_gone(observed.bootstrap.as_ref()));
    plan.object.metadata.remove_finalizer(finalizer::MACHINE_POOL);
    ConditionState::yes("Deleting")
}

/// A provider may destroy all hosts as soon as its pool is deleted, so that waits for the drains. It does not wait for
/// the Machines to be gone, since the provider may keep their hosts for as long as its pool stands.
fn remove_hosts(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Option<ConditionState> {
    let machines = machines::of_pool(observed);
    for machine in &machines {
        plan.write_independently(disruption::delete_with_owner(&machine.metadata));
    }
    waive_drains(observed, &machines, plan);

    let undrained = machines.iter().filter(|machine| !is_past_hooks(machine));
    let undrained: Vec<&str> = undrained.map(|machine| machine.metadata.name()).collect();
    if !undrained.is_empty() && observed.provider().is_some_and(|found| !found.metadata.is_deleting()) {
        cordon_replacements(observed, membership, &machines, plan);
        let message = format!("Waiting for the drain and the hooks of {}", name_some("Machine", &undrained));
        return Some(ConditionState::yes("DrainingMachines").with_message(message));
    }
    // A provider may do nothing about the deletion of an object that has no owner, as after a restore.
    plan.write(adopt_infrastructure(observed));
    if let Some(message) = external::remove(plan, Some(&observed.infrastructure)) {
        return Some(ConditionState::yes("WaitingForInfrastructureDeletion").with_message(message));
    }
    let names: Vec<&str> = machines.iter().map(|machine| machine.metadata.name()).collect();
    let message = format!("Waiting for {} to be deleted", name_some("Machine", &names));
    (!names.is_empty()).then(|| ConditionState::yes("WaitingForMachinesDeletion").with_message(message))
}

/// The provider may replace the hosts that have gone. Those get no Machine and so no drain, and must take no evicted Pod.
fn cordon_replacements(
    observed: &Observed,
    membership: &Membership<'_>,
    machines: &[&Machine],
    plan: &mut Plan<MachinePool>,
) {
    let known: HashSet<&str> =
        machines.iter().filter_map(|machine| machine.spec.provider_id.as_deref()).collect();
    for &live in &membership.nodes {
        if !known.contains(live.spec.provider_id.as_str()) && !is_anothers(live, &observed.pool) {
            let mut cordoned = live.clone();
            cordoned.spec.unschedulable = true;
            plan.write_independently(Write::edit(live, &cordoned).map(Write::in_workload));
        }
    }
}

fn is_past_hooks(machine: &Machine) -> bool {
    let reason = machine.status.conditions.state(condition::DELETING).reason;
    // Only the finalizer of another controller holds a Machine that has lost its own.
    let is_finished = !machine.metadata.has_finalizer(finalizer::MACHINE);
    machine.metadata.is_deleting() && (is_finished || PAST_HOOKS.contains(&reason.as_str()))
}

/// Once the provider's pool is gone, a drain has no host left to protect, and might never end.
fn waive_drains(observed: &Observed, machines: &[&Machine], plan: &mut Plan<MachinePool>) {
    let Some(proof) = external::confirm_gone(Some(&observed.infrastructure)) else { return };
    let waive = |machine: &&Machine| {
        let mut wanted = machine.metadata.clone();
        wanted.set_annotation(annotation::EXCLUDE_DRAIN, "");
        wanted.set_annotation(annotation::EXCLUDE_VOLUME_WAIT, "");
        Write::edit_metadata(&Machine::KIND, &machine.metadata, &wanted)
    };
    // The others are being deleted in this pass, which changes their versions.
    let waivers: Vec<Write> =
        machines.iter().filter(|machine| machine.metadata.is_deleting()).filter_map(waive).collect();
    plan.write_independently(Write::all_requiring([proof], waivers));
}

fn remove_remains(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Option<ConditionState> {
    // So far only the cache says that these are gone.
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
    if !observed.is_cluster_staying() {
        return None;
    }
    let pool = &*observed.pool;
    let own = membership.nodes.iter().chain(&membership.former_nodes).filter(|node| !is_anothers(node, pool));
    let nodes = observed.nodes.as_ref().map(|_| own.copied().collect());
    let settings = &pool.spec.template.spec.deletion;
    node_removal::remove(plan, |pool| &mut pool.status.conditions, nodes, settings, observed.now)
}
