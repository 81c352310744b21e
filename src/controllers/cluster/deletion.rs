//! Deletes a Cluster's objects in stages: the workers, then the control plane, then the infrastructure that both run
//! on.

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::hooks::{self, Hook};
use capstan_api::names::{annotation, condition, finalizer, label};
use capstan_api::{Cluster, Kind, Machine, MachineDeployment, MachinePool, MachineSet, MetaExt, Resource};
use capstan_extensions::{Extensions, HookState};
use capstan_runtime::{Plan, Precondition, View, WaitingFor, Write};
use serde_json::json;

use super::observed::Observed;
use crate::shared::{deletion_hook, disruption, external};

/// The state of BeforeClusterDelete. `None` if the Cluster does not have to pass it.
pub(super) async fn observe_hook(
    view: &View,
    extensions: &Extensions,
    cluster: &Cluster,
) -> Option<HookState> {
    if !deletion_hook::is_awaited(view, extensions, cluster).await {
        return None;
    }
    Some(
        extensions
            .calls(view)
            .state(view, Hook::BeforeClusterDelete, &cluster.metadata.key().namespace, &())
            .await,
    )
}

/// Returns the Deleting condition. The consent is stored before anything is deleted, so that the hook is never called
/// for a cluster that is half gone.
fn plan_hook(cluster: &Cluster, state: &HookState, plan: &mut Plan<Cluster>) -> ConditionState {
    let waiting = ConditionState::yes("WaitingForBeforeDeleteHook");
    let Some(wait) = state.wait() else {
        plan.object.metadata.set_annotation(annotation::OK_TO_DELETE, "");
        return waiting.with_message("BeforeClusterDelete has passed");
    };
    plan.write(state.call(|| json!({"cluster": hooks::typed_for_request(cluster)})));
    plan.wait(wait.reason, &wait);
    let stored = cluster.status.conditions.state(condition::DELETING);
    if state.is_reported_in(&stored.message) {
        return stored;
    }
    waiting.with_message(format!(
        "{wait}. To delete the Cluster without it, set the annotation {}",
        annotation::OK_TO_DELETE
    ))
}

/// Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<Cluster>) -> ConditionState {
    if let Some(state) = &observed.deletion_hook {
        return plan_hook(&observed.cluster, state, plan);
    }
    let mut finished_stages: Vec<Precondition> = Vec::new();
    let blocker = plan_next_stage(observed, plan, &mut finished_stages);
    if blocker.is_none() {
        plan.object.metadata.remove_finalizer(finalizer::CLUSTER);
    }
    // The cache says that the earlier stages are finished. The API server has to confirm that before anything is
    // written.
    if plan.has_writes() || plan.object.metadata != observed.cluster.metadata {
        plan.require(finished_stages);
    }
    match blocker {
        Some((reason, message)) => {
            plan.wait(WaitingFor::Deletion, &message);
            ConditionState::yes(reason).with_message(message)
        }
        None => ConditionState::yes("DeletionCompleted"),
    }
}

/// Plans the deletions of the first stage that is not finished, and returns the Deleting condition's reason and
/// message. Returns `None` if nothing is left. Adds to `finished_stages` the preconditions that confirm the earlier
/// stages.
fn plan_next_stage(
    observed: &Observed,
    plan: &mut Plan<Cluster>,
    finished_stages: &mut Vec<Precondition>,
) -> Option<(&'static str, String)> {
    let key = observed.cluster.metadata.key();
    let none_left =
        |kind: &Kind| Precondition::none_labelled(kind, &key.namespace, label::CLUSTER_NAME, &key.name);
    let (control_plane_machines, workers) = (observed.control_plane_machines(), observed.worker_machines());

    let groups = [
        delete_all(plan, finalizer::MACHINE_DEPLOYMENT, observed.deployments.iter().map(AsRef::as_ref)),
        delete_all(plan, finalizer::MACHINE_SET, observed.standalone_sets()),
        delete_all(plan, finalizer::MACHINE_POOL, observed.pools.iter().map(AsRef::as_ref)),
    ];
    let group_wait = groups.into_iter().flatten().next();
    // While any group remains, a Machine that has a controlling owner is left for that owner to delete.
    let to_delete =
        workers.into_iter().filter(|machine| group_wait.is_none() || machine.metadata.controller().is_none());
    let machine_wait = delete_all(plan, finalizer::MACHINE, to_delete);
    if let Some(message) = group_wait.or(machine_wait) {
        return Some(("WaitingForWorkersDeletion", message));
    }
    finished_stages
        .extend([MachineDeployment::KIND, MachineSet::KIND, MachinePool::KIND].iter().map(none_left));

    if let Some(message) = external::remove(plan, observed.control_plane.as_ref()) {
        return Some(("WaitingForControlPlaneDeletion", message));
    }
    finished_stages.extend(external::confirm_gone(observed.control_plane.as_ref()));
    if let Some(message) = delete_all(plan, finalizer::MACHINE, control_plane_machines.into_iter()) {
        return Some(("WaitingForControlPlaneDeletion", message));
    }
    finished_stages.push(none_left(&Machine::KIND));

    if let Some(message) = external::remove(plan, observed.infrastructure.as_ref()) {
        return Some(("WaitingForInfrastructureDeletion", message));
    }
    finished_stages.extend(external::confirm_gone(observed.infrastructure.as_ref()));
    None
}

/// Deletes the objects, and returns a message that names them. Returns `None` if there are no objects.
fn delete_all<'a, K: Resource>(
    plan: &mut Plan<Cluster>,
    finalizer: &str,
    objects: impl Iterator<Item = &'a K>,
) -> Option<String> {
    let mut names: Vec<&str> = Vec::new();
    for object in objects {
        // An object that lacks its finalizer gets it now, and is deleted in a later reconcile. Its controller has not
        // seen it yet, so it would otherwise vanish at once, and leave its provider's objects behind.
        let mut with_finalizer = object.meta().clone();
        if !with_finalizer.is_deleting() {
            with_finalizer.add_finalizer(finalizer);
        }
        let write = match Write::edit_metadata(&K::KIND, object.meta(), &with_finalizer) {
            Some(add_finalizer) => Some(add_finalizer),
            None if K::KIND == Machine::KIND => disruption::delete_with_owner(object.meta()),
            None => Write::delete(&K::KIND, object.meta()),
        };
        plan.write(write);
        names.push(object.meta().name());
    }
    (!names.is_empty()).then(|| format!("Waiting for {} to be deleted", name_some(&K::KIND.name, &names)))
}
