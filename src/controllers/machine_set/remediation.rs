//! Deletes the Machines that a health check has condemned. Scaling then replaces them.

use std::collections::BTreeSet;

use super::{BATCH, Observed};
use crate::api::{Machine, MachineDeployment, MachineSet, MetaExt, Resource, Share};
use crate::controllers::disruption::{Reason, delete_machine};
use crate::controllers::rollup;
use crate::runtime::{Hold, Plan, WaitingFor};

/// `obstacle` is what would keep a replacement from being made. Returns why some Machines have to wait.
pub(super) fn plan(
    observed: &Observed,
    obstacle: Option<&Hold>,
    surplus: &BTreeSet<&str>,
    plan: &mut Plan<MachineSet>,
) -> Option<String> {
    let is_leaving =
        |machine: &&Machine| machine.metadata.is_deleting() || surplus.contains(machine.metadata.name());
    let (in_flight, mut due): (Vec<&Machine>, Vec<&Machine>) =
        observed.machines().filter(|machine| rollup::is_condemned(machine)).partition(is_leaving);
    if due.is_empty() {
        return None;
    }
    let permitted = obstacle.cloned().map_or_else(|| observed.preflight(), Err);
    let room = permitted.and_then(|()| limit(observed)).and_then(|limit| {
        let full =
            Hold::new(WaitingFor::Deletion, format!("spec.remediation.maxInFlight allows {limit} at a time"));
        match limit.saturating_sub(in_flight.len()) {
            0 => Err(full),
            room => observed.clearance.check(plan).map(|()| (room, full)),
        }
    });
    let hold = match room {
        Ok((room, full)) => {
            // The newest is the least likely to run anything.
            due.sort_by(|a, b| b.metadata.creation_timestamp.cmp(&a.metadata.creation_timestamp));
            for machine in due.iter().take(room.min(BATCH)) {
                plan.write_apart(delete_machine(&machine.metadata, Reason::Remediation));
            }
            (due.len() > room).then_some(full)?
        }
        Err(hold) => hold,
    };
    plan.wait(hold.reason, &hold);
    Some(hold.message)
}

fn limit(observed: &Observed) -> Result<usize, Hold> {
    let Some(owner) = observed.set.metadata.owner_of_kind(&MachineDeployment::KIND) else {
        return Ok(usize::MAX);
    };
    let Some(deployment) = &observed.deployment else {
        return Err(Hold::new(WaitingFor::Owner, format!("MachineDeployment {} does not exist", owner.name)));
    };
    // The replacement would be of the old revision, and be replaced again. Under OnDelete it is of the new one.
    if observed.set.revision() < deployment.revision() && !deployment.spec.is_on_delete() {
        return Err(Hold::new(WaitingFor::Owner, "The set is outdated, so this is left to the rollout"));
    }
    let Some(given) = &deployment.spec.remediation.max_in_flight else { return Ok(usize::MAX) };
    let share = Share::parse(given).map_err(|problem| {
        Hold::new(WaitingFor::ValidSpec, format!("spec.remediation.maxInFlight {problem}"))
    })?;
    Ok(share.rounded_up(deployment.spec.set.desired_replicas()))
}
