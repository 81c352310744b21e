//! Computes a MachineHealthCheck's counters and conditions.

use capstan_api::conditions::{ConditionState, ObservedAt, Severity, name_some};
use capstan_api::names::condition::{REMEDIATION_ALLOWED, REMEDIATION_HELD};
use capstan_api::{MachineHealthCheck, MetaExt};
use capstan_runtime::{Plan, WaitingFor};

use super::Observed;
use super::decision::{Blocker, CheckedMachine, Decision, OUTAGE, RemediationDecider};

const MAX_TARGETS: usize = 10_000;
const MAX_BLOCKERS: usize = 10;
const TEMPLATE_AVAILABLE: &str = "ExternalRemediationTemplateAvailable";

pub(super) fn report(
    decider: &RemediationDecider<'_>,
    targets: &[CheckedMachine<'_>],
    healthy: usize,
    plan: &mut Plan<MachineHealthCheck>,
) {
    let observed = decider.observed;
    let outage = decider.breaker.message().map(|message| Blocker { reason: OUTAGE, message });
    let (remediation_allowed, allowed_count) = match decider.threshold.breach.clone().or(outage) {
        Some(Blocker { reason, message }) => (ConditionState::no(reason).with_message(message), 0),
        None => (ConditionState::yes(REMEDIATION_ALLOWED), decider.threshold.remediations_allowed),
    };
    let remediation_held = remediation_held_condition(targets);
    if remediation_held.is_true() {
        plan.wait(WaitingFor::Machines, &remediation_held.message);
        let before = observed.check.status.conditions.state(REMEDIATION_HELD);
        if before.reason != remediation_held.reason {
            plan.condition_warning("RemediationRestricted", &remediation_held.message);
        }
    }
    let observed_at = set_conditions(observed, remediation_allowed, remediation_held, &mut plan.object);
    let status = &mut plan.object.status;
    status.expected_machines = targets.len().try_into().ok();
    status.current_healthy = healthy.try_into().ok();
    status.remediations_allowed = Some(allowed_count.try_into().unwrap_or(i32::MAX));
    status.targets =
        targets.iter().take(MAX_TARGETS).map(|target| target.machine.metadata.name().to_owned()).collect();
    let legacy = &mut status.deprecated.v1beta1.conditions;
    match observed.external.as_ref().map(|external| &external.template) {
        Some(Err(wait)) => {
            let missing =
                ConditionState::no("ExternalRemediationTemplateNotFound").with_message(&wait.message);
            legacy.set(TEMPLATE_AVAILABLE, missing, Severity::Error, observed_at);
            plan.wait(wait.reason, wait);
        }
        _ => legacy.remove(TEMPLATE_AVAILABLE),
    }
}

/// The RemediationHeld condition. Machines that wait for the same cause share a line of its message.
fn remediation_held_condition(targets: &[CheckedMachine<'_>]) -> ConditionState {
    let blockers = targets.iter().filter_map(|target| match &target.decision {
        Decision::Wait(blocker) => Some((target.machine.metadata.name(), blocker)),
        _ => None,
    });
    let mut groups: Vec<(&Blocker, Vec<&str>)> = Vec::new();
    for (name, blocker) in blockers {
        match groups.iter_mut().find(|(first, _)| *first == blocker) {
            Some((_, names)) => names.push(name),
            None => groups.push((blocker, vec![name])),
        }
    }
    groups.sort_by_key(|(blocker, _)| blocker.reason != OUTAGE);
    let Some((first, _)) = groups.first() else { return ConditionState::no("NotHeld") };
    let lines = groups
        .iter()
        .take(MAX_BLOCKERS)
        .map(|(blocker, names)| format!("* {}: {}", name_some("Machine", names), blocker.message));
    ConditionState::yes(first.reason).with_message(lines.collect::<Vec<String>>().join("\n"))
}

/// Sets the status for a reconcile that cannot evaluate any Machine. `cause` says why, and becomes the
/// RemediationAllowed condition.
pub(super) fn report_cannot_check(
    observed: &Observed,
    reason: WaitingFor,
    cause: ConditionState,
    plan: &mut Plan<MachineHealthCheck>,
) {
    plan.wait(reason, &cause.message);
    let remediation_held = ConditionState::unknown(&cause.reason);
    set_conditions(observed, cause, remediation_held, &mut plan.object);
    let status = &mut plan.object.status;
    (status.current_healthy, status.remediations_allowed) = (None, Some(0));
}

fn set_conditions(
    observed: &Observed,
    remediation_allowed: ConditionState,
    remediation_held: ConditionState,
    check: &mut MachineHealthCheck,
) -> ObservedAt {
    let (observed_at, status) = (ObservedAt::new(&check.metadata, observed.now), &mut check.status);
    status.conditions.set(REMEDIATION_ALLOWED, remediation_allowed.clone(), observed_at);
    status.conditions.set(REMEDIATION_HELD, remediation_held, observed_at);
    status.deprecated.v1beta1.conditions.set(
        REMEDIATION_ALLOWED,
        remediation_allowed,
        Severity::Warning,
        observed_at,
    );
    // Upstream's manager sets this condition when a request is refused, and never removes it.
    status.deprecated.v1beta1.conditions.remove("ExternalRemediationRequestAvailable");
    status.observed_generation = observed_at.generation;
    observed_at
}
