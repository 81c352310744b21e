//! A MachineSet's counters and conditions. They describe what was observed, so they stay true even if a write fails.

use capstan_api::conditions::{ConditionState, ObservedAt, Reasons, Severity, name_some};
use capstan_api::names::condition::{
    DELETING, MACHINES_READY, MACHINES_UP_TO_DATE, READY, REMEDIATING, SCALING_DOWN, SCALING_UP, UP_TO_DATE,
};
use capstan_api::{LabelSelector, Machine, MachineDeployment, MachineSet, MetaExt, Resource};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::{Observed, scale};
use crate::shared::{external, machine_summary};

/// What the planner has found that the conditions should report.
#[derive(Default)]
pub(super) struct Findings {
    /// Why no Machine may be created, updated or deleted.
    pub all_changes_blocker: Option<String>,
    /// Why the next Machine cannot be created. This is set even if no Machine is needed now.
    pub creation_blocker: Option<Wait>,
    /// Why an unhealthy Machine is not deleted yet.
    pub remediation_blocker: Option<String>,
    /// The Deleting condition, if the set is being deleted.
    pub deleting: Option<ConditionState>,
}

pub(super) fn report(observed: &Observed, findings: &Findings, plan: &mut Plan<MachineSet>) {
    let set = &*observed.set;
    let observed_at = ObservedAt::new(&set.metadata, observed.now);
    let machines: Vec<&Machine> = observed.machines().collect();
    let remediating = machine_summary::remediating(&machines);
    let remediation_blocker = findings
        .all_changes_blocker
        .as_ref()
        .or(findings.remediation_blocker.as_ref())
        .filter(|_| remediating.is_true());
    let status = &mut plan.object.status;
    for (r#type, state) in [
        (MACHINES_READY, machine_summary::all(&machines, READY, Reasons::READY)),
        (MACHINES_UP_TO_DATE, up_to_date(set, &machines)),
        (SCALING_UP, scaling_up(observed, findings)),
        (SCALING_DOWN, scaling_down(observed, findings)),
        (REMEDIATING, with_cause(remediating, remediation_blocker)),
        (DELETING, findings.deleting.clone().unwrap_or_else(|| ConditionState::no("NotDeleting"))),
    ] {
        status.conditions.set(r#type, state, observed_at);
    }
    status.counts = machine_summary::worker_counts(&machines, &set.spec);
    status.observed_generation = observed_at.generation;
    report_legacy(observed, findings, &mut plan.object, observed_at);

    let desired = observed.desired_replicas();
    if machines.len() > desired {
        plan.wait(WaitingFor::Deletion, format!("Scaling down to {desired} replicas"));
    } else if machines.len() < desired || !plan.object.status.conditions.is_true(MACHINES_READY) {
        plan.wait(WaitingFor::Machines, format!("Waiting for {desired} replicas to be ready"));
    }
}

/// Appends `cause`, if there is one, to the condition's message.
fn with_cause(state: ConditionState, cause: Option<&String>) -> ConditionState {
    let Some(cause) = cause else { return state };
    let message = format!("{}. {cause}", state.message);
    state.with_message(message)
}

fn up_to_date(set: &MachineSet, machines: &[&Machine]) -> ConditionState {
    if set.metadata.owner_of_kind(&MachineDeployment::KIND).is_none() && !machines.is_empty() {
        return ConditionState::unknown(Reasons::UP_TO_DATE.unknown)
            .with_message("There is no MachineDeployment to compare with");
    }
    machine_summary::all(machines, UP_TO_DATE, Reasons::UP_TO_DATE)
}

/// Even when no Machine is needed, the message says what would block the next one, so that users can fix it in advance.
fn scaling_up(observed: &Observed, findings: &Findings) -> ConditionState {
    let cause = findings
        .all_changes_blocker
        .as_ref()
        .or(findings.creation_blocker.as_ref().map(|wait| &wait.message));
    match (scale::describe_scale_up(observed), cause) {
        (Some(progress), _) => with_cause(ConditionState::yes(SCALING_UP).with_message(progress), cause),
        (None, Some(cause)) => {
            ConditionState::no("NotScalingUp").with_message(format!("No Machine could be added. {cause}"))
        }
        (None, None) => ConditionState::no("NotScalingUp"),
    }
}

fn scaling_down(observed: &Observed, findings: &Findings) -> ConditionState {
    let (current, desired) = (observed.claimed.len(), observed.desired_replicas());
    if current <= desired {
        return ConditionState::no("NotScalingDown");
    }
    let deleting = observed.machines().filter(|machine| machine.metadata.is_deleting());
    let deleting: Vec<&str> = deleting.map(|machine| machine.metadata.name()).collect();
    let wait = (!deleting.is_empty())
        .then(|| format!("Waiting for {} to be deleted", name_some("Machine", &deleting)));
    let progress = ConditionState::yes(SCALING_DOWN)
        .with_message(format!("Scaling down from {current} to {desired} replicas"));
    with_cause(progress, findings.all_changes_blocker.as_ref().or(wait.as_ref()))
}

/// Fills in `status.deprecated.v1beta1` from the conditions and counters that have just been set.
fn report_legacy(observed: &Observed, findings: &Findings, set: &mut MachineSet, observed_at: ObservedAt) {
    let status = &mut set.status;
    let state_of = |r#type: &str| status.conditions.state(r#type);
    let failed = |reason: &str| {
        (ConditionState::no(reason).with_message(state_of(SCALING_UP).message), Severity::Error)
    };
    let created = if state_of(SCALING_UP).is_true() {
        match findings.creation_blocker.as_ref().map(|wait| wait.reason) {
            Some(WaitingFor::ControlPlane) => failed("PreflightCheckFailed"),
            Some(WaitingFor::Bootstrap) => failed("BootstrapTemplateCloningFailed"),
            Some(WaitingFor::Infrastructure) => failed("InfrastructureTemplateCloningFailed"),
            None if findings.all_changes_blocker.is_none() => {
                (state_of(SCALING_UP).negated(), Severity::Info)
            }
            _ => failed("MachineCreationFailed"),
        }
    } else {
        (ConditionState::yes(""), Severity::Info)
    };
    let resized = match [SCALING_UP, SCALING_DOWN].map(state_of).into_iter().find(ConditionState::is_true) {
        Some(scaling) => (scaling.negated(), Severity::Warning),
        None => (ConditionState::yes(""), Severity::Warning),
    };
    let summarized = [
        ("MachinesCreated", created),
        ("Resized", resized),
        (MACHINES_READY, (state_of(MACHINES_READY), Severity::Info)),
    ];
    let ready = external::legacy_summary(summarized.iter().map(|(_, state)| state.clone()));

    let legacy = &mut status.deprecated.v1beta1;
    for (r#type, (state, severity)) in [(READY, ready)].into_iter().chain(summarized) {
        legacy.common.conditions.set(r#type, state, severity, observed_at);
    }
    let template_labels =
        LabelSelector { match_labels: set.spec.template.metadata.labels.clone(), ..LabelSelector::default() };
    let labelled =
        observed.machines().filter(|machine| template_labels.matches(machine.metadata.labels.as_ref()));
    legacy.fully_labeled_replicas = labelled.count().try_into().ok();
    (legacy.ready_replicas, legacy.available_replicas) =
        (status.counts.ready_replicas, status.counts.available_replicas);
}
