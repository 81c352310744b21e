//! A health check's counters and conditions.

use super::Observed;
use super::gate::{Decision, Gate, OUTAGE, Obstacle};
use super::plan::Target;
use crate::api::conditions::{Severity, Stamp, Verdict, name_some};
use crate::api::names::condition::{REMEDIATION_ALLOWED, REMEDIATION_HELD};
use crate::api::{MachineHealthCheck, MetaExt};
use crate::runtime::{Plan, WaitingFor};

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
        Some(Obstacle { reason, message }) => (Verdict::no(reason).saying(message), 0),
        None => (Verdict::yes(REMEDIATION_ALLOWED), gate.threshold.room),
    };
    let held = held(targets);
    if held.is_true() {
        plan.wait(WaitingFor::Machines, &held.message);
        let before = observed.check.status.conditions.verdict(REMEDIATION_HELD);
        if before.reason != held.reason {
            plan.warn("RemediationRestricted", &held.message);
        }
    }
    let stamp = set_conditions(observed, allowed, held, &mut plan.object);
    let status = &mut plan.object.status;
    status.expected_machines = targets.len().try_into().ok();
    status.current_healthy = healthy.try_into().ok();
    status.remediations_allowed = Some(room.try_into().unwrap_or(i32::MAX));
    status.targets =
        targets.iter().take(MAX_TARGETS).map(|it| it.machine.metadata.name().to_owned()).collect();
    let legacy = &mut status.deprecated.v1beta1.conditions;
    match observed.external.as_ref().map(|external| &external.template) {
        Some(Err(hold)) => {
            let missing = Verdict::no("ExternalRemediationTemplateNotFound").saying(&hold.message);
            legacy.set(TEMPLATE_AVAILABLE, missing, Severity::Error, stamp);
            plan.wait(hold.reason, hold);
        }
        _ => legacy.remove(TEMPLATE_AVAILABLE),
    }
}

/// Machines that are held by one obstacle share a line.
fn held(targets: &[Target<'_>]) -> Verdict {
    let obstacles = targets.iter().filter_map(|target| match &target.decision {
        Decision::Hold(obstacle) => Some((target.machine.metadata.name(), obstacle)),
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
    let Some((first, _)) = groups.first() else { return Verdict::no("NotHeld") };
    let lines = groups
        .iter()
        .take(MAX_OBSTACLES)
        .map(|(obstacle, names)| format!("* {}: {}", name_some("Machine", names), obstacle.message));
    Verdict::yes(first.reason).saying(lines.collect::<Vec<String>>().join("\n"))
}

/// For a pass that can judge no Machine. `verdict` says why.
pub(super) fn halt(
    observed: &Observed,
    reason: WaitingFor,
    verdict: Verdict,
    plan: &mut Plan<MachineHealthCheck>,
) {
    plan.wait(reason, &verdict.message);
    let held = Verdict::unknown(&verdict.reason);
    set_conditions(observed, verdict, held, &mut plan.object);
    let status = &mut plan.object.status;
    (status.current_healthy, status.remediations_allowed) = (None, Some(0));
}

fn set_conditions(
    observed: &Observed,
    allowed: Verdict,
    held: Verdict,
    check: &mut MachineHealthCheck,
) -> Stamp {
    let (stamp, status) = (Stamp::new(&check.metadata, observed.now), &mut check.status);
    status.conditions.set(REMEDIATION_ALLOWED, allowed.clone(), stamp);
    status.conditions.set(REMEDIATION_HELD, held, stamp);
    status.deprecated.v1beta1.conditions.set(REMEDIATION_ALLOWED, allowed, Severity::Warning, stamp);
    // Cluster API sets this when a request is refused, and never takes it back.
    status.deprecated.v1beta1.conditions.remove("ExternalRemediationRequestAvailable");
    status.observed_generation = stamp.generation;
    stamp
}
