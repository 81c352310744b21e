//! Deletes the Machines that a health check has condemned. Scaling then replaces them.

use std::collections::BTreeSet;

use capstan_api::{IntOrPercent, Machine, MachineDeployment, MachineSet, MetaExt, Resource};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::{BATCH, Observed};
use crate::shared::disruption::{self, Cause, Permit};
use crate::shared::machine_summary;

/// `obstacle` is what would keep a replacement from being made. Returns why some Machines have to wait.
pub(super) fn plan(
    observed: &Observed,
    obstacle: Option<&Wait>,
    surplus: &BTreeSet<&str>,
    plan: &mut Plan<MachineSet>,
) -> Option<String> {
    let is_leaving =
        |machine: &&Machine| machine.metadata.is_deleting() || surplus.contains(machine.metadata.name());
    let (in_flight, mut due): (Vec<&Machine>, Vec<&Machine>) = observed
        .machines()
        .filter(|machine| machine_summary::needs_remediation(machine))
        .partition(is_leaving);
    if due.is_empty() {
        return None;
    }
    // The newest is the least likely to run anything.
    due.sort_by(|a, b| b.metadata.creation_timestamp.cmp(&a.metadata.creation_timestamp));
    let mut permitted: Vec<(&Machine, Permit)> = Vec::new();
    for machine in due {
        match disruption::request(observed.cluster.as_deref(), Cause::remediation_of(machine)) {
            Ok(permit) => permitted.push((machine, permit)),
            Err(wait) => return Some(wait.message),
        }
    }
    let wait = delete(observed, obstacle, &permitted, in_flight.len(), plan).err()?;
    plan.wait(wait.reason, &wait);
    Some(wait.message)
}

/// Deletes as many as `maxInFlight` allows. The error says what the rest wait for.
fn delete(
    observed: &Observed,
    obstacle: Option<&Wait>,
    permitted: &[(&Machine, Permit)],
    in_flight: usize,
    plan: &mut Plan<MachineSet>,
) -> Result<(), Wait> {
    if let Some(obstacle) = obstacle {
        return Err(obstacle.clone());
    }
    observed.preflight()?;
    let limit = limit(observed)?;
    let room = limit.saturating_sub(in_flight);
    if room > 0 {
        observed.remediation_readiness.check(plan)?;
    }
    for (machine, permit) in permitted.iter().take(room.min(BATCH)) {
        plan.write_independently(permit.delete_machine(&machine.metadata));
    }
    if permitted.len() > room {
        return Err(Wait::new(
            WaitingFor::Deletion,
            format!("spec.remediation.maxInFlight allows {limit} at a time"),
        ));
    }
    Ok(())
}

fn limit(observed: &Observed) -> Result<usize, Wait> {
    let Some(owner) = observed.set.metadata.owner_of_kind(&MachineDeployment::KIND) else {
        return Ok(usize::MAX);
    };
    let Some(deployment) = &observed.deployment else {
        return Err(Wait::new(WaitingFor::Owner, format!("MachineDeployment {} does not exist", owner.name)));
    };
    // The replacement would be of the old revision, and be replaced again. Under OnDelete it is of the new one.
    if observed.set.revision() < deployment.revision() && !deployment.spec.is_on_delete() {
        return Err(Wait::new(WaitingFor::Owner, "The set is outdated, so this is left to the rollout"));
    }
    let Some(given) = &deployment.spec.remediation.max_in_flight else { return Ok(usize::MAX) };
    let share = IntOrPercent::parse(given).map_err(|problem| {
        Wait::new(WaitingFor::ValidSpec, format!("spec.remediation.maxInFlight {problem}"))
    })?;
    Ok(share.rounded_up(deployment.spec.set.desired_replicas()))
}
