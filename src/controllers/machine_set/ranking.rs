//! Which Machines a set gives up first. A MachineDeployment predicts its sets' choices with the same function.

use std::cmp::Reverse;

use capstan_api::names::{annotation, condition};
use capstan_api::topology::DeletionOrder;
use capstan_api::{Machine, MachineSet, MetaExt, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Deleting,
    /// By the `delete-machine` annotation.
    Marked,
    NotReady,
    NotAvailable,
    Available,
}

pub fn standing(machine: &Machine) -> Standing {
    let conditions = &machine.status.conditions;
    if machine.metadata.is_deleting() {
        Standing::Deleting
    } else if machine.metadata.annotation(annotation::DELETE_MACHINE).is_some() {
        Standing::Marked
    } else if conditions.is_true(condition::AVAILABLE) {
        Standing::Available
    } else if conditions.is_true(condition::READY) {
        Standing::NotAvailable
    } else {
        Standing::NotReady
    }
}

/// A set that has `n` Machines too many, counting those being deleted, gives up the first `n` of these.
pub fn ranked<'a>(set: &MachineSet, machines: impl IntoIterator<Item = &'a Machine>) -> Vec<&'a Machine> {
    let mut machines: Vec<&Machine> = machines.into_iter().collect();
    machines.sort_by_cached_key(|&machine| {
        let created: Option<Timestamp> = machine.metadata.creation_timestamp.as_ref().map(|time| time.0);
        let (oldest, newest) = match set.spec.deletion.order {
            Some(DeletionOrder::Oldest) => (created, None),
            Some(DeletionOrder::Newest) => (None, created),
            _ => (None, None),
        };
        // A UID is random, and yet two leaders make the same choice.
        (
            standing(machine),
            machine.status.conditions.is_true(condition::AVAILABLE),
            oldest,
            Reverse(newest),
            machine.metadata.uid(),
        )
    });
    machines
}
