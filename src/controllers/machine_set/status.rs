//! A MachineSet's counters and conditions. They describe what was observed, so they hold even if a write fails.

use capstan_api::conditions::{ConditionState, ObservedAt, Reasons, Severity, name_some};
use capstan_api::names::condition::{
    DELETING, MACHINES_READY, MACHINES_UP_TO_DATE, READY, REMEDIATING, SCALING_DOWN, SCALING_UP, UP_TO_DATE,
};
use capstan_api::{LabelSelector, Machine, MachineDeployment, MachineSet, MetaExt, Resource};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::{Observed, scale};
use crate::shared::{external, machine_summary};

/// What planning found out.
#[derive(Default)]
pub(super) struct Findings {
    /// Why no Machine may be touched.
    pub halt: Option<String>,
    /// What keeps the next Machine from being made.
    pub blocker: Option<Wait>,
    /// Why an unhealthy Machine is not deleted yet.
    pub deferral: Option<String>,
    pub deleting: Option<ConditionState>,
}

pub(super) fn report(observed: &Observed, findings: &Findings, plan: &mut Plan<MachineSet>) {
    let set = &*observed.set;
    let observed_at = ObservedAt::new(&set.metadata, observed.now);
    let machines: Vec<&Machine> = observed.machines().collect();
    let remediating = machine_summary::remediating(&machines);
    let deferral = findings.halt.as_ref().or(findings.deferral.as_ref()).filter(|_| remediating.is_true());
    let status = &mut plan.object.status;
    for (r#type, verdict) in [
        (MACHINES_READY, machine_summary::all(&machines, READY, Reasons::READY)),
        (MACHINES_UP_TO_DATE, up_to_date(set, &machines)),
        (SCALING_UP, scaling_up(observed, findings)),
        (SCALING_DOWN, scaling_down(observed, findings)),
        (REMEDIATING, because(remediating, deferral)),
        (DELETING, findings.deleting.clone().unwrap_or_else(|| ConditionState::no("NotDeleting"))),
    ] {
        status.conditions.set(r#type, verdict, observed_at);
    }
    status.counts = machine_summary::worker_counts(&machines, &set.spec);
    status.observed_generation = observed_at.generation;
    report_legacy(observed, findings, &mut plan.object, observed_at);

    let desired = scale::desired(observed);
    if machines.len() > desired {
        plan.wait(WaitingFor::Deletion, format!("Scaling down to {desired} replicas"));
    } else if machines.len() < desired || !plan.object.status.conditions.is_true(MACHINES_READY) {
        plan.wait(WaitingFor::Machines, format!("Waiting for {desired} replicas to be ready"));
    }
}

fn because(verdict: ConditionState, cause: Option<&String>) -> ConditionState {
    let Some(cause) = cause else { return verdict };
    let message = format!("{}. {cause}", verdict.message);
    verdict.with_message(message)
}

fn up_to_date(set: &MachineSet, machines: &[&Machine]) -> ConditionState {
    if set.metadata.owner_of_kind(&MachineDeployment::KIND).is_none() && !machines.is_empty() {
        return ConditionState::unknown(Reasons::UP_TO_DATE.unknown)
            .with_message("There is no MachineDeployment to compare with");
    }
    machine_summary::all(machines, UP_TO_DATE, Reasons::UP_TO_DATE)
}

/// Also says what would stop the next Machine when none is needed, so that it can be put right first.
fn scaling_up(observed: &Observed, findings: &Findings) -> ConditionState {
    let cause = findings.halt.as_ref().or(findings.blocker.as_ref().map(|wait| &wait.message));
    match (scale::growth(observed), cause) {
        (Some(work), _) => because(ConditionState::yes(SCALING_UP).with_message(work), cause),
        (None, Some(cause)) => {
            ConditionState::no("NotScalingUp").with_message(format!("No Machine could be added. {cause}"))
        }
        (None, None) => ConditionState::no("NotScalingUp"),
    }
}

fn scaling_down(observed: &Observed, findings: &Findings) -> ConditionState {
    let (current, desired) = (observed.members.len(), scale::desired(observed));
    if current <= desired {
        return ConditionState::no("NotScalingDown");
    }
    let leaving = observed.machines().filter(|machine| machine.metadata.is_deleting());
    let leaving: Vec<&str> = leaving.map(|machine| machine.metadata.name()).collect();
    let wait = (!leaving.is_empty())
        .then(|| format!("Waiting for {} to be deleted", name_some("Machine", &leaving)));
    let work = ConditionState::yes(SCALING_DOWN)
        .with_message(format!("Scaling down from {current} to {desired} replicas"));
    because(work, findings.halt.as_ref().or(wait.as_ref()))
}

fn report_legacy(observed: &Observed, findings: &Findings, set: &mut MachineSet, observed_at: ObservedAt) {
    let status = &mut set.status;
    let said = |r#type: &str| status.conditions.state(r#type);
    let failed =
        |reason: &str| (ConditionState::no(reason).with_message(said(SCALING_UP).message), Severity::Error);
    let created = match findings.blocker.as_ref().map(|wait| wait.reason) {
        _ if !said(SCALING_UP).is_true() => (ConditionState::yes(""), Severity::Info),
        Some(WaitingFor::ControlPlane) => failed("PreflightCheckFailed"),
        Some(WaitingFor::Bootstrap) => failed("BootstrapTemplateCloningFailed"),
        Some(WaitingFor::Infrastructure) => failed("InfrastructureTemplateCloningFailed"),
        None if findings.halt.is_none() => (said(SCALING_UP).negated(), Severity::Info),
        _ => failed("MachineCreationFailed"),
    };
    let scaling = [SCALING_UP, SCALING_DOWN].map(said).into_iter().find(ConditionState::is_true);
    let resized =
        (scaling.map_or_else(|| ConditionState::yes(""), ConditionState::negated), Severity::Warning);
    let parts = [
        ("MachinesCreated", created),
        ("Resized", resized),
        (MACHINES_READY, (said(MACHINES_READY), Severity::Info)),
    ];
    let ready = external::legacy_summary(parts.iter().map(|(_, part)| part.clone()));

    let legacy = &mut status.deprecated.v1beta1;
    for (r#type, (verdict, severity)) in [(READY, ready)].into_iter().chain(parts) {
        legacy.common.conditions.set(r#type, verdict, severity, observed_at);
    }
    let all =
        LabelSelector { match_labels: set.spec.template.metadata.labels.clone(), ..LabelSelector::default() };
    let labelled = observed.machines().filter(|machine| all.matches(machine.metadata.labels.as_ref()));
    legacy.fully_labeled_replicas = labelled.count().try_into().ok();
    (legacy.ready_replicas, legacy.available_replicas) =
        (status.counts.ready_replicas, status.counts.available_replicas);
}
