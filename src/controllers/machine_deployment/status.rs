//! A MachineDeployment's counters, conditions and phase. They are computed from its Machines, not from its sets'
//! counters.

use std::cmp::Ordering;

use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt, Reasons, Severity};
use capstan_api::names::condition::{
    AVAILABLE, BLOCKED, DELETING, MACHINES_READY, MACHINES_UP_TO_DATE, READY, REMEDIATING, ROLLING_OUT,
    SCALING_DOWN, SCALING_UP, UP_TO_DATE, UPDATING,
};
use capstan_api::{Machine, MachineDeployment, MachineDeploymentPhase, MetaExt};
use capstan_runtime::{Plan, WaitingFor};

use super::{Observed, SetWithMachines, waiting};
use crate::shared::machine_summary;

/// `deleting` and `blocked` are the Deleting and ReconcileBlocked conditions, if the planner has set them.
pub(super) fn report(
    observed: &Observed,
    deleting: Option<ConditionState>,
    blocked: Option<ConditionState>,
    plan: &mut Plan<MachineDeployment>,
) {
    let deployment = &*observed.deployment;
    let observed_at = ObservedAt::new(&deployment.metadata, observed.now);
    let machines: Vec<&Machine> =
        observed.sets.iter().flat_map(|owned| &owned.machines).map(AsRef::as_ref).collect();
    let desired = if deleting.is_some() { 0 } else { deployment.spec.set.desired_replicas() };
    let current = observed.current_index().map(|index| &observed.sets[index]);
    let up_to_date = up_to_date(observed);

    let status = &mut plan.object.status;
    status.counts = machine_summary::worker_counts(&machines, &deployment.spec.set);
    status.counts.up_to_date_replicas =
        up_to_date.iter().filter(|(_, state)| state.is_true()).count().try_into().ok();
    status.observed_generation = observed_at.generation;
    status.phase = Some(match machines.len().cmp(&desired) {
        Ordering::Less => MachineDeploymentPhase::ScalingUp,
        Ordering::Equal => MachineDeploymentPhase::Running,
        Ordering::Greater => MachineDeploymentPhase::ScalingDown,
    });

    let cause = |activity: &str| {
        blocked.as_ref().map(|found| found.message.clone()).or_else(|| message_from_sets(observed, activity))
    };
    let scaling = |activity: &str, direction: &str, applies: bool| {
        if applies {
            with_cause(activity, format!("Scaling {direction} to {desired} replicas"), cause(activity))
        } else {
            ConditionState::no(format!("Not{activity}"))
        }
    };
    let delay = waiting::delay(observed);
    let delayed = delay.as_ref().filter(|_| blocked.is_none()).map(|delay| delay.message.clone());
    let activities = [
        (
            ROLLING_OUT,
            rolling_out(
                observed,
                current,
                delayed.or_else(|| cause(SCALING_UP)).or_else(|| observed.preflight_failure()),
            ),
        ),
        (SCALING_UP, scaling(SCALING_UP, "up", machines.len() < desired)),
        (SCALING_DOWN, scaling(SCALING_DOWN, "down", machines.len() > desired)),
    ];
    let available = available(deployment, &machines);
    let machines_ready = machine_summary::all(&machines, READY, Reasons::READY);
    let machines_up_to_date = if machines.is_empty() {
        ConditionState::yes("NoReplicas")
    } else {
        ConditionState::all_objects(Reasons::UP_TO_DATE, "Machine", up_to_date)
    };
    for (r#type, state) in activities.iter().cloned().chain([
        (AVAILABLE, available.clone()),
        (MACHINES_READY, machines_ready.clone()),
        (MACHINES_UP_TO_DATE, machines_up_to_date),
        (REMEDIATING, remediating(observed, &machines)),
        (DELETING, deleting.unwrap_or_else(|| ConditionState::no("NotDeleting"))),
    ]) {
        status.conditions.set(r#type, state, observed_at);
    }
    match blocked {
        Some(blocked) => status.conditions.set(BLOCKED, blocked, observed_at),
        None => status.conditions.remove(BLOCKED),
    }
    waiting::report(observed, delay.as_ref(), &mut status.conditions, observed_at);
    report_legacy(current, available, &mut plan.object, observed_at);

    if let Some(delay) = delay {
        plan.wait(WaitingFor::Permission, delay.message);
    }
    if let Some((activity, _)) = activities.iter().find(|(_, state)| state.is_true()) {
        plan.wait(WaitingFor::Machines, activity);
    } else if !machines_ready.is_true() {
        plan.wait(WaitingFor::Machines, "Some Machines are not Ready");
    }
}

/// Each Machine's name and UpToDate state. Just after the deployment is edited, a Machine's own condition is still
/// True, so that condition is used only if its set's template is not outdated.
fn up_to_date(observed: &Observed) -> Vec<(&str, ConditionState)> {
    let mut states: Vec<(&str, ConditionState)> = Vec::new();
    for SetWithMachines { set, machines } in &observed.sets {
        let changed_fields = observed.deployment.update_for(set, observed.now).replaced_fields().to_vec();
        let outdated = ConditionState::no("NotUpToDate")
            .with_message(format!("Outdated by {}", changed_fields.join(", ")));
        states.extend(machines.iter().map(|machine| {
            let state = if changed_fields.is_empty() {
                machine_summary::condition_state(machine, UP_TO_DATE)
            } else {
                outdated.clone()
            };
            (machine.metadata.name(), state)
        }));
    }
    states
}

fn available(deployment: &MachineDeployment, machines: &[&Machine]) -> ConditionState {
    if deployment.metadata.is_deleting() {
        return ConditionState::no("NotAvailable").with_message("The deployment is being deleted");
    }
    let spec = &deployment.spec;
    let required = spec.set.desired_replicas() - spec.rolling_update_bounds().unwrap_or_default().unavailable;
    match usize::try_from(machine_summary::count(machines, AVAILABLE)).unwrap_or_default() {
        count if count >= required => ConditionState::yes(AVAILABLE),
        count => ConditionState::no("NotAvailable")
            .with_message(format!("{count} of the {required} Machines required are available")),
    }
}

/// The RollingOut condition, which is True until the last old Machine is gone. `cause` says what delays the rollout.
fn rolling_out(
    observed: &Observed,
    current: Option<&SetWithMachines>,
    cause: Option<String>,
) -> ConditionState {
    let deployment = &*observed.deployment;
    let is_current = |owned: &SetWithMachines| {
        current.is_some_and(|current| current.set.metadata.uid == owned.set.metadata.uid)
    };
    let old: Vec<&SetWithMachines> = observed.sets.iter().filter(|owned| !is_current(owned)).collect();
    let count: usize =
        old.iter().map(|owned| owned.machines.len().max(owned.set.spec.desired_replicas())).sum();
    let mut all_machines = observed.sets.iter().flat_map(|owned| &owned.machines);
    let updating = all_machines.find(|machine| machine.is_updating() && !machine.metadata.is_deleting()).map(
        |machine| {
            let progress = machine.status.conditions.state(UPDATING).message;
            format!("Machine {} is being updated in place. {progress}", machine.metadata.name())
                .trim_end()
                .to_owned()
        },
    );
    if (count == 0 && updating.is_none()) || deployment.metadata.is_deleting() {
        return ConditionState::no("NotRollingOut");
    }
    let mut machines = old.iter().flat_map(|owned| &owned.machines);
    let draining = machines.find(|machine| machine.status.conditions.is_true(DELETING)).map(|machine| {
        format!(
            "Machine {} is being deleted ({})",
            machine.metadata.name(),
            machine.status.conditions.state(DELETING).reason
        )
    });
    let cause = if deployment.spec.paused == Some(true) {
        Some("spec.paused is set".to_owned())
    } else if deployment.spec.is_on_delete() {
        cause.or_else(|| {
            Some("The strategy is OnDelete: each Machine is replaced when it is deleted".to_owned())
        })
    } else {
        cause.or(draining).or(updating)
    };
    let is_in_place = count == 0 || old.iter().any(|owned| observed.is_updated_in_place(&owned.set));
    let verb = if is_in_place { "update" } else { "replace" };
    with_cause(ROLLING_OUT, format!("Machines left to {verb}: {count}"), cause)
}

/// A set's message is preferred, because only the set knows why a remediation has to wait.
fn remediating(observed: &Observed, machines: &[&Machine]) -> ConditionState {
    let state = machine_summary::remediating(machines);
    match message_from_sets(observed, REMEDIATING) {
        Some(message) if state.is_true() => state.with_message(message),
        _ => state,
    }
}

/// A True condition whose message has `cause`, if there is one, as a second line.
fn with_cause(reason: &str, message: String, cause: Option<String>) -> ConditionState {
    ConditionState::yes(reason).with_message(match cause {
        Some(cause) => format!("{message}\n* {cause}"),
        None => message,
    })
}

/// The message of the newest set whose condition of type `activity` is True. It may name a failing preflight check, for
/// example.
fn message_from_sets(observed: &Observed, activity: &str) -> Option<String> {
    observed.sets.iter().rev().find_map(|SetWithMachines { set, .. }| {
        let state = set.status.conditions.state(activity);
        (state.is_true() && !state.message.is_empty())
            .then(|| format!("MachineSet {}: {}", set.metadata.name(), state.message.replace('\n', "\n  ")))
    })
}

/// Fills in `status.deprecated.v1beta1` from the counters that have just been set.
fn report_legacy(
    current: Option<&SetWithMachines>,
    available: ConditionState,
    deployment: &mut MachineDeployment,
    observed_at: ObservedAt,
) {
    let counts = &deployment.status.counts;
    let legacy = &mut deployment.status.deprecated.v1beta1;
    let desired = deployment.spec.set.replicas.max(counts.replicas).unwrap_or_default();
    legacy.updated_replicas = current.map_or(0, |owned| owned.machines.len()).try_into().ok();
    (legacy.ready_replicas, legacy.available_replicas) = (counts.ready_replicas, counts.available_replicas);
    legacy.unavailable_replicas = Some(desired - counts.available_replicas.unwrap_or_default());

    let available = ConditionState { reason: "WaitingForAvailableMachines".to_owned(), ..available };
    legacy.conditions.set(READY, available.clone(), Severity::Warning, observed_at);
    legacy.conditions.set(AVAILABLE, available, Severity::Warning, observed_at);
    let set_ready =
        current.and_then(|owned| owned.set.status.deprecated.v1beta1.common.conditions.get(READY));
    let set_ready = match set_ready {
        Some(ready) if ready.status == ConditionStatus::True => ConditionState::yes(READY),
        _ => ConditionState::no("WaitingForMachineSet"),
    };
    legacy.conditions.set("MachineSetReady", set_ready, Severity::Info, observed_at);
}
