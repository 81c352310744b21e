//! Takes a Cluster down: workers, then the control plane, then the infrastructure that both stand on.

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::names::{finalizer, label};
use capstan_api::{Cluster, Kind, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, WaitingFor, Write};

use super::Observed;
use crate::shared::{disruption, external};

/// Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<Cluster>) -> ConditionState {
    if let Some(message) = &observed.deletion_hook {
        plan.wait(WaitingFor::Hook, message);
        return ConditionState::yes("WaitingForBeforeDeleteHook").with_message(message);
    }
    let mut cleared: Vec<Precondition> = Vec::new();
    let blocker = next_stage(observed, plan, &mut cleared);
    if blocker.is_none() {
        plan.object.metadata.remove_finalizer(finalizer::CLUSTER);
    }
    // The cache says that the earlier stages are over. Before acting on that, ask the server.
    if plan.has_writes() || plan.object.metadata != observed.cluster.metadata {
        plan.require(cleared);
    }
    match blocker {
        Some((reason, message)) => {
            plan.wait(WaitingFor::Deletion, &message);
            ConditionState::yes(reason).with_message(message)
        }
        None => ConditionState::yes("DeletionCompleted"),
    }
}

fn next_stage(
    observed: &Observed,
    plan: &mut Plan<Cluster>,
    cleared: &mut Vec<Precondition>,
) -> Option<(&'static str, String)> {
    let key = observed.cluster.metadata.key();
    let none_left =
        |kind: &Kind| Precondition::none_labelled(kind, &key.namespace, label::CLUSTER_NAME, &key.name);
    let (control_plane_machines, workers) = observed.machines_by_role();

    let groups = [
        delete_all(plan, finalizer::MACHINE_DEPLOYMENT, observed.deployments.iter().map(AsRef::as_ref)),
        delete_all(plan, finalizer::MACHINE_SET, observed.lone_sets()),
        delete_all(plan, finalizer::MACHINE_POOL, observed.pools.iter().map(AsRef::as_ref)),
    ];
    let group = groups.into_iter().flatten().next();
    // Machines that have a controller go with it.
    let due =
        workers.into_iter().filter(|machine| group.is_none() || machine.metadata.controller().is_none());
    let machines = delete_all(plan, finalizer::MACHINE, due);
    if let Some(message) = group.or(machines) {
        return Some(("WaitingForWorkersDeletion", message));
    }
    cleared.extend([MachineDeployment::KIND, MachineSet::KIND, MachinePool::KIND].iter().map(none_left));

    if let Some(message) = external::remove(plan, observed.control_plane.as_ref()) {
        return Some(("WaitingForControlPlaneDeletion", message));
    }
    cleared.extend(external::confirm_gone(observed.control_plane.as_ref()));
    if let Some(message) = delete_all(plan, finalizer::MACHINE, control_plane_machines.into_iter()) {
        return Some(("WaitingForControlPlaneDeletion", message));
    }
    cleared.push(none_left(&Machine::KIND));

    if let Some(message) = external::remove(plan, observed.infrastructure.as_ref()) {
        return Some(("WaitingForInfrastructureDeletion", message));
    }
    cleared.extend(external::confirm_gone(observed.infrastructure.as_ref()));
    None
}

/// Until there are none, returns what the wait is for.
fn delete_all<'a, K: Resource>(
    plan: &mut Plan<Cluster>,
    finalizer: &str,
    objects: impl Iterator<Item = &'a K>,
) -> Option<String> {
    let mut names: Vec<&str> = Vec::new();
    for object in objects {
        // One that its controller has not seen yet would vanish at once, and leave its provider's objects behind.
        let mut guarded = object.meta().clone();
        if !guarded.is_deleting() {
            guarded.add_finalizer(finalizer);
        }
        plan.write(Write::edit_metadata(&K::KIND, object.meta(), &guarded).or_else(|| {
            match K::KIND == Machine::KIND {
                true => disruption::delete_with_owner(object.meta()),
                false => Write::delete(&K::KIND, object.meta()),
            }
        }));
        names.push(object.meta().name());
    }
    (!names.is_empty()).then(|| format!("Waiting for {} to be deleted", name_some(&K::KIND.name, &names)))
}
