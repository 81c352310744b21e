//! Deletes the Machines that a MachineHealthCheck has found unhealthy. Scaling up then replaces them.

use std::collections::BTreeSet;

use capstan_api::names::annotation;
use capstan_api::{IntOrPercent, Machine, MachineDeployment, MachineSet, MetaExt, Resource};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::{BATCH_SIZE, Observed};
use crate::shared::disruption::{self, Cause, Permit};
use crate::shared::machine_summary;

/// `creation_blocker` is what would keep a replacement from being created. `surplus` names the Machines that a
/// scale-down deletes anyway. Returns a message if some unhealthy Machines have to wait.
pub(super) fn plan(
    observed: &Observed,
    creation_blocker: Option<&Wait>,
    surplus: &BTreeSet<&str>,
    plan: &mut Plan<MachineSet>,
) -> Option<String> {
    let is_in_flight =
        |machine: &&Machine| machine.metadata.is_deleting() || surplus.contains(machine.metadata.name());
    let (in_flight, mut to_remediate): (Vec<&Machine>, Vec<&Machine>) = observed
        .machines()
        .filter(|machine| machine_summary::needs_remediation(machine))
        .partition(is_in_flight);
    if to_remediate.is_empty() {
        return None;
    }
    // The newest Machine goes first, because it is the least likely to be running workloads.
    to_remediate.sort_by(|a, b| b.metadata.creation_timestamp.cmp(&a.metadata.creation_timestamp));
    let mut permitted: Vec<(&Machine, Permit)> = Vec::new();
    for machine in to_remediate {
        match disruption::request(observed.cluster.as_deref(), Cause::remediation_of(machine)) {
            Ok(permit) => permitted.push((machine, permit)),
            Err(wait) => return Some(wait.message),
        }
    }
    let wait = delete(observed, creation_blocker, &permitted, in_flight.len(), plan).err()?;
    plan.wait(wait.reason, &wait);
    Some(wait.message)
}

/// Deletes as many Machines as `maxInFlight` allows. The error says what the remaining Machines wait for.
fn delete(
    observed: &Observed,
    creation_blocker: Option<&Wait>,
    permitted: &[(&Machine, Permit)],
    in_flight: usize,
    plan: &mut Plan<MachineSet>,
) -> Result<(), Wait> {
    if let Some(creation_blocker) = creation_blocker.filter(|_| observed.replacing_deployment().is_none()) {
        return Err(creation_blocker.clone());
    }
    observed.check_preflight()?;
    let limit = max_in_flight(observed)?;
    let free_slots = limit.saturating_sub(in_flight);
    if free_slots > 0 {
        observed.remediation_readiness.check(plan)?;
    }
    for (machine, permit) in permitted.iter().take(free_slots.min(BATCH_SIZE)) {
        plan.add_write_chain(permit.delete_machine(&machine.metadata));
    }
    if permitted.len() > free_slots {
        return Err(Wait::new(
            WaitingFor::Deletion,
            format!("spec.remediation.maxInFlight allows {limit} at a time"),
        ));
    }
    Ok(())
}

/// How many Machines may be remediated at a time. Fails if the set must not remediate at all.
fn max_in_flight(observed: &Observed) -> Result<usize, Wait> {
    let Some(owner) = observed.set.metadata.owner_of_kind(&MachineDeployment::KIND) else {
        return Ok(usize::MAX);
    };
    let Some(deployment) = &observed.deployment else {
        return Err(Wait::new(WaitingFor::Owner, format!("MachineDeployment {} does not exist", owner.name)));
    };
    if leaves_remediation_to_rollout(&observed.set, deployment) {
        return Err(Wait::new(
            WaitingFor::Owner,
            "The MachineSet is outdated, so the replacement is left to the rollout",
        ));
    }
    let Some(configured) = &deployment.spec.remediation.max_in_flight else { return Ok(usize::MAX) };
    let limit = IntOrPercent::parse(configured).map_err(|problem| {
        Wait::new(WaitingFor::ValidSpec, format!("spec.remediation.maxInFlight {problem}"))
    })?;
    Ok(limit.rounded_up(deployment.spec.set.desired_replicas()))
}

/// In a rolling update, an old set would create a replacement of the old revision, which would be replaced again. But a
/// rollout that is waiting replaces nothing, and neither does the OnDelete strategy.
pub(crate) fn leaves_remediation_to_rollout(set: &MachineSet, deployment: &MachineDeployment) -> bool {
    set.revision() < deployment.revision()
        && !deployment.spec.is_on_delete()
        && set.metadata.annotation(annotation::ROLLOUT_WAITING).is_none()
}
