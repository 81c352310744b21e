//! The handshake by which Machines move between a deployment's sets, to be updated in place.
//!
//! 1. In one write, an old set is lowered and told where to move its surplus. The target is told to accept it.
//! 2. The old set moves its Machines.
//! 3. In one write, the target is raised, and told which Machines that is for. It then starts their update.
//!
//! The sets' replicas do not add up in between, so nothing else is resized until every move has been acknowledged.

use std::collections::BTreeSet;

use capstan_api::names::annotation;
use capstan_api::{Machine, MachineDeployment, MachineSet, MetaExt, ObjectMeta, Resource, hooks};
use capstan_runtime::{Plan, WaitingFor, Write, intent};

use super::{Observed, SetWithMachines, sets};
use crate::machine_set::moves::awaits_acknowledgement;

/// The annotations that [`annotate`] sets.
pub(super) const ANNOTATIONS: [&str; 3] =
    [annotation::MOVE_MACHINES_TO, annotation::RECEIVE_MACHINES_FROM, annotation::ACKNOWLEDGED_MOVE];

/// The names of a set that gives Machines up, and of the set that takes them.
pub(super) type Move<'a> = (&'a str, &'a str);

/// Sets the annotations of the handshake on the set that is about to be applied. `machines` are that set's.
pub(super) fn annotate(set: &mut ObjectMeta, machines: &[&Machine], moves: &[Move<'_>]) {
    let name = set.name().to_owned();
    if let Some((_, target)) = moves.iter().find(|(source, _)| *source == name) {
        set.set_annotation(annotation::MOVE_MACHINES_TO, target);
    }
    let sources: BTreeSet<&str> =
        moves.iter().filter(|(_, target)| *target == name).map(|(source, _)| *source).collect();
    hooks::set_listed(set, annotation::RECEIVE_MACHINES_FROM, &sources);
    let arrived = machines
        .iter()
        .filter(|machine| machine.metadata.annotation(annotation::PENDING_ACKNOWLEDGE_MOVE).is_some());
    hooks::set_listed(
        set,
        annotation::ACKNOWLEDGED_MOVE,
        &arrived.map(|machine| machine.metadata.name()).collect(),
    );
}

fn active(owned: &SetWithMachines) -> Vec<&Machine> {
    owned
        .machines
        .iter()
        .map(AsRef::as_ref)
        .filter(|machine: &&Machine| !machine.metadata.is_deleting())
        .collect()
}

/// The set to which this one has yet to move a Machine.
fn outstanding_target(owned: &SetWithMachines) -> Option<&str> {
    let target = owned.set.metadata.annotation(annotation::MOVE_MACHINES_TO)?;
    // A set counts the Machines that are being deleted, and takes them as its surplus first.
    (active(owned).len() > owned.set.spec.desired_replicas()).then_some(target)
}

fn unacknowledged(owned: &SetWithMachines) -> usize {
    active(owned).into_iter().filter(|machine| awaits_acknowledgement(&owned.set, machine)).count()
}

/// Plans the next step of the moves that are under way. Returns false if there are none. A move has passed the
/// disruption gate, so it is finished even if the deployment has been paused or edited since.
pub(super) fn finish(observed: &Observed, plan: &mut Plan<MachineDeployment>) -> bool {
    let sets: Vec<&SetWithMachines> =
        observed.sets.iter().filter(|owned| !owned.set.metadata.is_deleting()).collect();
    if sets.iter().all(|owned| outstanding_target(owned).is_none() && unacknowledged(owned) == 0) {
        return false;
    }
    let exists = |name: &str| sets.iter().any(|owned| owned.set.metadata.name() == name);
    let moves: Vec<Move<'_>> = (sets.iter())
        .filter_map(|owned| {
            Some((owned.set.metadata.name(), outstanding_target(owned).filter(|target| exists(target))?))
        })
        .collect();
    let mut chain = Vec::new();
    for owned in &sets {
        let (set, machines) = (&*owned.set, active(owned));
        let replicas = set.spec.desired_replicas();
        // A moved Machine may fill a replica that had no Machine yet. A set whose target is gone takes its replicas back,
        // because it would otherwise delete the Machines.
        let size = match outstanding_target(owned) {
            Some(target) if !exists(target) => machines.len(),
            _ => machines.len().clamp(replicas, replicas + unacknowledged(owned)),
        };
        let mut desired = sets::desired_set(&observed.deployment, set, size);
        for key in sets::ROLLOUT_ANNOTATIONS {
            if let Some(value) = set.metadata.annotation(key) {
                desired.metadata.set_annotation(key, value);
            }
        }
        annotate(&mut desired.metadata, &machines, &moves);
        chain.push(Write::apply_to(sets::FIELD_MANAGER, &MachineSet::KIND, &set.metadata, intent(&desired)));
    }
    plan.add_write_chain(chain);
    plan.wait(WaitingFor::Machines, "Moving Machines between MachineSets, to update them in place");
    true
}
