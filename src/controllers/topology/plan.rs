//! Turns a topology's desired state into writes, and decides the Cluster's TopologyReconciled condition.

use capstan_api::conditions::{ConditionState, ObservedAt};
use capstan_api::hooks::Hook;
use capstan_api::names::condition::{TAKE_OVER_HELD, TOPOLOGY_RECONCILED};
use capstan_api::names::field_manager;
use capstan_api::{
    Cluster, Kind, MachineDeployment, MachinePool, MachinePoolSpec, MetaExt, ObjectMeta, ObjectRef, Resource,
    Timestamp, Update,
};
use capstan_extensions::{HookOutcome, HookState};
use capstan_runtime::{FieldConflict, Outcome, Plan, Wait, WaitingFor, Write};
use serde::Deserialize;

use super::conflicts::Conflicts;
use super::error::TopologyError;
use super::hooks::Lifecycle;
use super::ownership::label_cluster;
use super::scaling;
use super::state::{Admitted, Change, DesiredState, Observed};
use super::status::{
    AWAITING_EXTENSION, AWAITING_PLAN, CREATED, CREATING, FAILED, TEMPLATE_MISSING, UNREADABLE, is_creating,
    is_deferral, report, report_failure, report_upgrade,
};
use crate::shared::disruption::{self, Cause, Changes};

const MAX_NOTES: usize = 10;

/// Something that is not finished: a reason for the TopologyReconciled condition, and a line for its message.
type Note = (&'static str, String);

pub(super) fn plan(observed: &Observed, conflicts: &Conflicts) -> Plan<Cluster> {
    let cluster = &*observed.cluster;
    let (mut plan, observed_at) = (Plan::new(cluster), ObservedAt::new(&cluster.metadata, observed.now));
    let lifecycle = &observed.lifecycle;
    // A failure of any other write would keep the annotations from being stored, so they get a reconcile of their own.
    if lifecycle.metadata != cluster.metadata && !lifecycle.follows_writes {
        plan.object.metadata.clone_from(&lifecycle.metadata);
        return plan;
    }
    match &observed.desired_state {
        None => {
            if let Err(wait) = disruption::check_take_over_hold(Some(cluster)) {
                plan.wait(wait.reason, &wait);
                // Most take-over checks pass at once, so the hold is reported only if the check has found something.
                if cluster.status.conditions.is_true(TAKE_OVER_HELD) {
                    report_failure(&mut plan.object, TAKE_OVER_HELD, &wait.message, observed_at);
                }
            }
        }
        Some(Ok(state)) => plan_desired_state(cluster, state, lifecycle, conflicts, observed_at, &mut plan),
        Some(Err(error)) if error.is_pending && has_current_condition(cluster) => {
            plan.wait(error.wait.reason, &error.wait)
        }
        // A failed request is retried with back-off, because no watch event says when it would succeed.
        Some(Err(error)) if error.wait.reason == WaitingFor::FreshCache => {
            report_failure(&mut plan.object, error.reason, &error.wait.message, observed_at);
            plan.outcome = Outcome::Failed(error.wait.message.clone());
        }
        Some(Err(error)) => {
            warn_of_missing_template(cluster, error, &mut plan);
            report_failure(&mut plan.object, error.reason, &error.wait.message, observed_at);
            plan.wait(error.wait.reason, &error.wait);
        }
    }
    scaling::plan(cluster, &observed.resizes, &mut plan);
    call_hooks(observed, &mut plan);
    if let Some(time) = observed.window_changes_at {
        plan.requeue_at(time);
    }
    plan.debounce_for(observed.current.sets.iter().map(|set| set.spec.desired_replicas()).sum());
    plan
}

fn has_current_condition(cluster: &Cluster) -> bool {
    let condition = cluster.status.conditions.get(TOPOLOGY_RECONCILED);
    condition.is_some_and(|it| it.observed_generation == cluster.metadata.generation)
}

fn call_hooks(observed: &Observed, plan: &mut Plan<Cluster>) {
    let cluster = &*observed.cluster;
    let is_built = matches!(observed.desired_state, Some(Ok(_)));
    for (state, call) in &observed.lifecycle.unpassed {
        // A handler must not prepare for an upgrade that cannot be made.
        if !is_built && Hook::UPGRADE.contains(&state.hook) {
            continue;
        }
        plan.add_write_chain(call.clone());
        if state.is_reported_in(&cluster.status.conditions.state(TOPOLOGY_RECONCILED).message) {
            plan.object.status.conditions.clone_from(&cluster.status.conditions);
            plan.object.status.deprecated.clone_from(&cluster.status.deprecated);
        }
    }
}

/// The plan for a Cluster that has a MachineDeployment, MachineSet, MachinePool or MachineHealthCheck that cannot be
/// read.
pub(super) fn while_unreadable(cluster: &Cluster, wait: Wait, now: Timestamp) -> Plan<Cluster> {
    let mut plan = Plan::new(cluster);
    report_failure(&mut plan.object, UNREADABLE, &wait.message, ObservedAt::new(&cluster.metadata, now));
    plan.wait(wait.reason, wait);
    plan
}

/// A new Cluster gets no warning, because its templates may simply come later in the same manifest.
fn warn_of_missing_template(cluster: &Cluster, error: &TopologyError, plan: &mut Plan<Cluster>) {
    let is_built = cluster.spec.infrastructure_ref.is_some() && !is_creating(cluster);
    let is_reported = cluster.status.conditions.state(TOPOLOGY_RECONCILED).message == error.wait.message;
    if error.reason == TEMPLATE_MISSING && is_built && !is_reported {
        plan.condition_warning(TEMPLATE_MISSING, &error.wait.message);
    }
}

/// A new Cluster takes several reconciles: it is marked as being created, then gets its references, and only then are
/// the infrastructure and the control plane created. So the Cluster refers to both objects before they exist, and no
/// crash can orphan them.
fn plan_desired_state(
    cluster: &Cluster,
    state: &DesiredState,
    lifecycle: &Lifecycle,
    conflicts: &Conflicts,
    observed_at: ObservedAt,
    plan: &mut Plan<Cluster>,
) {
    let has_references =
        cluster.spec.infrastructure_ref.is_some() && cluster.spec.control_plane_ref.is_some();
    if !has_references && !is_creating(cluster) {
        let creating = ConditionState::no(CREATING).with_message("Making the cluster's objects");
        return report(&mut plan.object, creating, observed_at);
    }
    // The end of the creation is recorded by a reconcile that writes nothing else. Otherwise it would never be recorded
    // while some other write keeps failing.
    let exists = |reference: &ObjectRef| {
        let mut changes = state.chains.iter().flatten();
        changes.any(|change| change.live.is_some() && change.desired.reference() == *reference)
    };
    if is_creating(cluster)
        && has_references
        && exists(&state.infrastructure_ref)
        && exists(&state.control_plane_ref)
    {
        return report(&mut plan.object, ConditionState::no(CREATED), observed_at);
    }
    label_cluster(&mut plan.object.metadata);
    let spec = &mut plan.object.spec;
    spec.infrastructure_ref = Some(state.infrastructure_ref.clone());
    spec.control_plane_ref = Some(state.control_plane_ref.clone());
    spec.topology = Some(state.topology.clone());
    // The variables' defaults are stored in the Cluster before they are used, so that editing a default in the
    // ClusterClass does not by itself change an existing Cluster.
    if *spec != cluster.spec {
        return;
    }
    if let Some(update) = state.admitted.as_ref().and_then(|it| it.record_update.clone()) {
        return plan.write(update);
    }

    plan.status_depends_on_writes = true;
    let mut notes = state.upgrade_plan.notes.clone();
    let initialized =
        lifecycle.unpassed.iter().find(|(state, _)| state.hook == Hook::AfterControlPlaneInitialized);
    if let Some((HookState { outcome: HookOutcome::Failed(message), .. }, _)) = initialized {
        notes.push((FAILED, message.clone()));
    } else if let Some((state, _)) = initialized {
        notes.extend(state.wait().map(|wait| (AWAITING_EXTENSION, wait.message)));
    }
    if lifecycle.follows_writes {
        plan.object.metadata.annotations.clone_from(&lifecycle.metadata.annotations);
    }
    for chain in &state.chains {
        notes.extend(write_chain(cluster, chain, plan));
        announce_replaced_templates(chain, plan);
    }
    for (kind, metadata) in &state.surplus {
        notes.extend(delete_surplus(cluster, kind, metadata, plan));
    }
    let is_version_waiting = state.admitted.as_ref().is_some_and(|it| it.is_version_waiting);
    report_upgrade(&state.upgrade_plan, is_version_waiting, &mut plan.object);
    let mut condition = reconciled_condition(&notes, conflicts, observed_at.now, plan);
    let is_built = condition.is_true() || (!notes.is_empty() && notes.iter().all(|(it, _)| is_deferral(it)));
    if let Some(time) = state.admitted.as_ref().and_then(|it| it.settles_at) {
        plan.requeue_at(time);
    }
    match state.admitted.as_ref().filter(|_| is_built) {
        // A group whose upgrade the user defers must not keep the whole wave waiting.
        Some(Admitted { built_from, .. }) if !condition.is_true() => {
            condition.message = format!("{}\n{built_from}", condition.message);
        }
        Some(Admitted { built_from, is_waiting: true, .. }) => {
            let waits = "A newer change waits for the RolloutPlan";
            plan.wait(WaitingFor::Permission, waits);
            condition = ConditionState::no(AWAITING_PLAN).with_message(format!("{built_from}\n{waits}"));
        }
        Some(Admitted { built_from, .. }) => condition = condition.with_message(built_from),
        None => {}
    }
    report(&mut plan.object, condition, observed_at);
}

/// Adds all of the chain's writes to the plan, or adds none and returns the reason.
fn write_chain(cluster: &Cluster, chain: &[Change], plan: &mut Plan<Cluster>) -> Option<Note> {
    let mut live_objects = chain.iter().filter_map(|change| change.live.as_ref());
    if let Some(deleting) = live_objects.find(|live| live.metadata.is_deleting()) {
        return Some(("WaitingForDeletion", format!("{} is being deleted", deleting.title())));
    }
    let writes: Result<Vec<Write>, Wait> =
        chain.iter().map(|change| permitted_write(cluster, change)).collect();
    match writes {
        Ok(writes) => {
            plan.add_write_chain(writes);
            None
        }
        Err(wait) => Some((TAKE_OVER_HELD, wait.message)),
    }
}

fn announce_replaced_templates(chain: &[Change], plan: &mut Plan<Cluster>) {
    for Change { desired, replaces, .. } in chain.iter().filter(|change| change.live.is_none()) {
        if let Some(old) = replaces {
            let message = format!("{} {} takes the place of {old}", desired.kind.name, desired.name());
            plan.normal_event("TopologyUpdate", message);
        }
    }
}

/// Adds the object's deletion to the plan, or returns the reason why it has to wait. Deleting a group of workers
/// removes Machines, so it needs a permit from the disruption gate.
fn delete_surplus(
    cluster: &Cluster,
    kind: &Kind,
    metadata: &ObjectMeta,
    plan: &mut Plan<Cluster>,
) -> Option<Note> {
    let mut delete = Write::delete_unchanged(kind, metadata);
    if [MachineDeployment::KIND, MachinePool::KIND].contains(kind) {
        match disruption::request(Some(cluster), Cause::GroupRemoved) {
            Ok(permit) => delete = delete.map(|delete| permit.authorize(delete)),
            Err(wait) => return Some((TAKE_OVER_HELD, wait.message)),
        }
    }
    plan.add_write_chain(delete);
    None
}

/// The first note gives the condition its reason, and is what the plan waits for.
fn reconciled_condition(
    notes: &[Note],
    conflicts: &Conflicts,
    now: Timestamp,
    plan: &mut Plan<Cluster>,
) -> ConditionState {
    let Some((reason, first_line)) = notes.first() else { return conflicts.state(now, plan) };
    plan.wait(WaitingFor::Machines, first_line);
    let mut lines: Vec<String> = notes.iter().take(MAX_NOTES).map(|(_, line)| format!("* {line}")).collect();
    if !conflicts.contested.is_empty() {
        lines.push(FieldConflict::summary(&conflicts.contested));
    }
    ConditionState::no(*reason).with_message(lines.join("\n"))
}

/// A MachinePool's provider starts a rollout or a scale-down as soon as the pool changes, so the disruption gate is
/// asked here. For the other kinds, Capstan's own controllers ask it.
fn permitted_write(cluster: &Cluster, change: &Change) -> Result<Write, Wait> {
    match pool_disruption(change) {
        Some(cause) => Ok(disruption::request(Some(cluster), cause)?.authorize(write(change))),
        None => Ok(write(change)),
    }
}

/// Why the change would remove some of a MachinePool's Machines. `None` if it would not, or is of another kind.
fn pool_disruption(Change { desired, live, .. }: &Change) -> Option<Cause> {
    let live = live.as_ref().filter(|_| desired.kind == MachinePool::KIND)?;
    let current = MachinePoolSpec::deserialize(&live.fields.0["spec"]).ok()?;
    let mut desired = MachinePoolSpec::deserialize(&desired.intent["spec"]).ok()?;
    // The MachinePool controller fills in the Secret's name, so it does not count as a difference.
    desired
        .template
        .spec
        .bootstrap
        .data_secret_name
        .clone_from(&current.template.spec.bootstrap.data_secret_name);
    match Update::between(&current.template, &desired.template) {
        Update::Replace(fields) => {
            Some(Cause::Rollout(Changes::between(&fields, &current.template.spec, &desired.template.spec)))
        }
        _ => desired.replicas.is_some_and(|count| Some(count) < current.replicas).then_some(Cause::ScaleDown),
    }
}

fn write(Change { desired, live, .. }: &Change) -> Write {
    let (manager, intent) = (field_manager::TOPOLOGY, desired.intent.clone());
    match live {
        Some(live) => Write::apply_to(manager, &desired.kind, &live.metadata, intent),
        None => Write::apply_new(manager, &desired.kind, intent),
    }
}
