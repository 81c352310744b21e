//! A health check's counters and conditions.

use capstan_api::conditions::{ConditionState, ObservedAt, Severity, name_some};
use capstan_api::names::condition::{REMEDIATION_ALLOWED, REMEDIATION_HELD};
use capstan_api::{MachineHealthCheck, MetaExt};
use capstan_runtime::{Plan, WaitingFor};

use super::Observed;
use super::gate::{Decision, Gate, OUTAGE, Obstacle};
use super::plan::Target;

const MAX_TARGETS: usize = 10_000;
const MAX_OBSTACLES: usize = 10;
const TEMPLATE_AVAILABLE: &str = "ExternalRemediationTemplateAvailable";

pub(super) fn report(
    gate: &Gate<'_>,
    targets: &[Target<'_>],
    healthy: usize,
    plan: &mut Plan<MachineHealthCheck>,
) {
    let observed = gate.observed;
    let outage = gate.outage.message().map(|message| Obstacle { reason: OUTAGE, message });
    let (allowed, room) = match gate.threshold.breach.clone().or(outage) {
        Some(Obstacle { reason, message }) => (ConditionState::no(reason).with_message(message), 0),
        None => (ConditionState::yes(REMEDIATION_ALLOWED), gate.threshold.room),
    };
    let held = held(targets);
    if held.is_true() {
        plan.wait(WaitingFor::Machines, &held.message);
        let before = observed.check.status.conditions.state(REMEDIATION_HELD);
        if before.reason != held.reason {
            plan.warning_event("RemediationRestricted", &held.message);
        }
    }
    let observed_at = set_conditions(observed, allowed, held, &mut plan.object);
    let status = &mut plan.object.status;
    status.expected_machines = targets.len().try_into().ok();
    status.current_healthy = healthy.try_into().ok();
    status.remediations_allowed = Some(room.try_into().unwrap_or(i32::MAX));
    status.targets =
        targets.iter().take(MAX_TARGETS).map(|it| it.machine.metadata.name().to_owned()).collect();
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

/// Machines that are held by one obstacle share a line.
fn held(targets: &[Target<'_>]) -> ConditionState {
    let obstacles = targets.iter().filter_map(|target| match &target.decision {
        Decision::Wait(obstacle) => Some((target.machine.metadata.name(), obstacle)),
        _ => None,
    });
    let mut groups: Vec<(&Obstacle, Vec<&str>)> = Vec::new();
    for (name, obstacle) in obstacles {
        match groups.iter_mut().find(|(first, _)| *first == obstacle) {
            Some((_, names)) => names.push(name),
            None => groups.push((obstacle, vec![name])),
        }
    }
    groups.sort_by_key(|(obstacle, _)| obstacle.reason != OUTAGE);
    let Some((first, _)) = groups.first() else { return ConditionState::no("NotHeld") };
    let lines = groups
        .iter()
        .take(MAX_OBSTACLES)
        .map(|(obstacle, names)| format!("* {}: {}", name_some("Machine", names), obstacle.message));
    ConditionState::yes(first.reason).with_message(lines.collect::<Vec<String>>().join("\n"))
}

/// For a pass that can judge no Machine. `verdict` says why.
pub(super) fn halt(
    observed: &Observed,
    reason: WaitingFor,
    verdict: ConditionState,
    plan: &mut Plan<MachineHealthCheck>,
) {
    plan.wait(reason, &verdict.message);
    let held = ConditionState::unknown(&verdict.reason);
    set_conditions(observed, verdict, held, &mut plan.object);
    let status = &mut plan.object.status;
    (status.current_healthy, status.remediations_allowed) = (None, Some(0));
}

fn set_conditions(
    observed: &Observed,
    allowed: ConditionState,
    held: ConditionState,
    check: &mut MachineHealthCheck,
) -> ObservedAt {
    let (observed_at, status) = (ObservedAt::new(&check.metadata, observed.now), &mut check.status);
    status.conditions.set(REMEDIATION_ALLOWED, allowed.clone(), observed_at);
    status.conditions.set(REMEDIATION_HELD, held, observed_at);
    status.deprecated.v1beta1.conditions.set(REMEDIATION_ALLOWED, allowed, Severity::Warning, observed_at);
    // Cluster API sets this when a request is refused, and never takes it back.
    status.deprecated.v1beta1.conditions.remove("ExternalRemediationRequestAvailable");
    status.observed_generation = observed_at.generation;
    observed_at
}
