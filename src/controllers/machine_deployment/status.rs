//! A deployment's counters, conditions and phase. They are worked out from its Machines, not from its sets' counters.

use std::cmp::Ordering;

use capstan_api::conditions::{ConditionState, ConditionStatus, ObservedAt, Reasons, Severity};
use capstan_api::names::condition::{
    AVAILABLE, BLOCKED, DELETING, MACHINES_READY, MACHINES_UP_TO_DATE, READY, REMEDIATING, ROLLING_OUT,
    SCALING_DOWN, SCALING_UP, UP_TO_DATE,
};
use capstan_api::{Machine, MachineDeployment, MachineDeploymentPhase, MetaExt};
use capstan_runtime::{Plan, WaitingFor};

use super::{Held, Observed, plan};
use crate::shared::machine_summary;

pub(super) fn report(
    observed: &Observed,
    deleting: Option<ConditionState>,
    obstacle: Option<ConditionState>,
    plan: &mut Plan<MachineDeployment>,
) {
    let deployment = &*observed.deployment;
    let observed_at = ObservedAt::new(&deployment.metadata, observed.now);
    let machines: Vec<&Machine> =
        observed.sets.iter().flat_map(|held| &held.machines).map(AsRef::as_ref).collect();
    let desired = if deleting.is_some() { 0 } else { deployment.spec.set.desired_replicas() };
    let current = plan::current(observed).map(|index| &observed.sets[index]);
    let up_to_date = up_to_date(observed);

    let status = &mut plan.object.status;
    status.counts = machine_summary::worker_counts(&machines, &deployment.spec.set);
    status.counts.up_to_date_replicas =
        up_to_date.iter().filter(|(_, verdict)| verdict.is_true()).count().try_into().ok();
    status.observed_generation = observed_at.generation;
    status.phase = Some(match machines.len().cmp(&desired) {
        Ordering::Less => MachineDeploymentPhase::ScalingUp,
        Ordering::Equal => MachineDeploymentPhase::Running,
        Ordering::Greater => MachineDeploymentPhase::ScalingDown,
    });

    let cause = |activity: &str| {
        obstacle.as_ref().map(|found| found.message.clone()).or_else(|| sets_say(observed, activity))
    };
    let scaling = |activity: &str, direction: &str, applies: bool| match applies {
        true => with_cause(activity, format!("Scaling {direction} to {desired} replicas"), cause(activity)),
        false => ConditionState::no(format!("Not{activity}")),
    };
    let activities = [
        (
            ROLLING_OUT,
            rolling_out(observed, current, cause(SCALING_UP).or_else(|| plan::failing_preflight(observed))),
        ),
        (SCALING_UP, scaling(SCALING_UP, "up", machines.len() < desired)),
        (SCALING_DOWN, scaling(SCALING_DOWN, "down", machines.len() > desired)),
    ];
    let available = available(deployment, &machines);
    let machines_ready = machine_summary::all(&machines, READY, Reasons::READY);
    let machines_up_to_date = match machines.is_empty() {
        true => ConditionState::yes("NoReplicas"),
        false => ConditionState::all_objects(Reasons::UP_TO_DATE, "Machine", up_to_date),
    };
    for (r#type, verdict) in activities.iter().cloned().chain([
        (AVAILABLE, available.clone()),
        (MACHINES_READY, machines_ready.clone()),
        (MACHINES_UP_TO_DATE, machines_up_to_date),
        (REMEDIATING, remediating(observed, &machines)),
        (DELETING, deleting.unwrap_or_else(|| ConditionState::no("NotDeleting"))),
    ]) {
        status.conditions.set(r#type, verdict, observed_at);
    }
    match obstacle {
        Some(obstacle) => status.conditions.set(BLOCKED, obstacle, observed_at),
        None => status.conditions.remove(BLOCKED),
    }
    report_legacy(current, available, &mut plan.object, observed_at);

    if let Some((activity, _)) = activities.iter().find(|(_, verdict)| verdict.is_true()) {
        plan.wait(WaitingFor::Machines, activity);
    } else if !machines_ready.is_true() {
        plan.wait(WaitingFor::Machines, "Some Machines are not Ready");
    }
}

/// Just after an edit a Machine still says that it is up to date, so its set's template has the first word.
fn up_to_date(observed: &Observed) -> Vec<(&str, ConditionState)> {
    let mut verdicts: Vec<(&str, ConditionState)> = Vec::new();
    for Held { set, machines } in &observed.sets {
        let causes = observed.deployment.update_for(set, observed.now).replaced_fields().to_vec();
        let outdated =
            ConditionState::no("NotUpToDate").with_message(format!("Outdated by {}", causes.join(", ")));
        verdicts.extend(machines.iter().map(|machine| {
            let verdict = if causes.is_empty() {
                machine_summary::verdict(machine, UP_TO_DATE)
            } else {
                outdated.clone()
            };
            (machine.metadata.name(), verdict)
        }));
    }
    verdicts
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

/// True until the last old Machine is gone.
fn rolling_out(observed: &Observed, current: Option<&Held>, cause: Option<String>) -> ConditionState {
    let deployment = &*observed.deployment;
    let is_current =
        |held: &Held| current.is_some_and(|current| current.set.metadata.uid == held.set.metadata.uid);
    let old: Vec<&Held> = observed.sets.iter().filter(|held| !is_current(held)).collect();
    let count: usize = old.iter().map(|held| held.machines.len().max(held.set.spec.desired_replicas())).sum();
    if count == 0 || deployment.metadata.is_deleting() {
        return ConditionState::no("NotRollingOut");
    }
    let mut machines = old.iter().flat_map(|held| &held.machines);
    let draining = machines.find(|machine| machine.status.conditions.is_true(DELETING)).map(|machine| {
        format!(
            "Machine {} is being deleted ({})",
            machine.metadata.name(),
            machine.status.conditions.state(DELETING).reason
        )
    });
    let cause = match (deployment.spec.paused == Some(true), deployment.spec.is_on_delete()) {
        (true, _) => Some("spec.paused is set".to_owned()),
        (_, true) => {
            cause.or_else(|| Some("The strategy is OnDelete: each is replaced when it is deleted".to_owned()))
        }
        _ => cause.or(draining),
    };
    with_cause(ROLLING_OUT, format!("{count} to replace"), cause)
}

/// The set knows whether it has to wait.
fn remediating(observed: &Observed, machines: &[&Machine]) -> ConditionState {
    match (machine_summary::remediating(machines), sets_say(observed, REMEDIATING)) {
        (verdict, Some(account)) if verdict.is_true() => verdict.with_message(account),
        (verdict, _) => verdict,
    }
}

fn with_cause(reason: &str, message: String, cause: Option<String>) -> ConditionState {
    ConditionState::yes(reason)
        .with_message(cause.map_or_else(|| message.clone(), |cause| format!("{message}\n* {cause}")))
}

/// What the newest set that is at it has to say, such as a preflight check that fails.
fn sets_say(observed: &Observed, activity: &str) -> Option<String> {
    observed.sets.iter().rev().find_map(|Held { set, .. }| {
        let verdict = set.status.conditions.state(activity);
        (verdict.is_true() && !verdict.message.is_empty())
            .then(|| format!("MachineSet {}: {}", set.metadata.name(), verdict.message.replace('\n', "\n  ")))
    })
}

fn report_legacy(
    current: Option<&Held>,
    available: ConditionState,
    deployment: &mut MachineDeployment,
    observed_at: ObservedAt,
) {
    let counts = &deployment.status.counts;
    let legacy = &mut deployment.status.deprecated.v1beta1;
    let desired = deployment.spec.set.replicas.max(counts.replicas).unwrap_or_default();
    legacy.updated_replicas = current.map_or(0, |held| held.machines.len()).try_into().ok();
    (legacy.ready_replicas, legacy.available_replicas) = (counts.ready_replicas, counts.available_replicas);
    legacy.unavailable_replicas = Some(desired - counts.available_replicas.unwrap_or_default());

    let available = ConditionState { reason: "WaitingForAvailableMachines".to_owned(), ..available };
    legacy.conditions.set(READY, available.clone(), Severity::Warning, observed_at);
    legacy.conditions.set(AVAILABLE, available, Severity::Warning, observed_at);
    let set_ready = current.and_then(|held| held.set.status.deprecated.v1beta1.common.conditions.get(READY));
    let set_ready = match set_ready {
        Some(ready) if ready.status == ConditionStatus::True => ConditionState::yes(READY),
        _ => ConditionState::no("WaitingForMachineSet"),
    };
    legacy.conditions.set("MachineSetReady", set_ready, Severity::Info, observed_at);
}
