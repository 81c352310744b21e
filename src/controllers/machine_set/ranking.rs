//! The order in which a MachineSet deletes its Machines when it scales down.
//!
//! A MachineDeployment uses the same order to predict which Machines its sets will delete.

use std::cmp::Reverse;

use capstan_api::names::{annotation, condition};
use capstan_api::topology::DeletionOrder;
use capstan_api::{Machine, MachineSet, MetaExt, Timestamp};

/// Machines are deleted in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DeletePriority {
    Deleting,
    /// The Machine has the `delete-machine` annotation.
    Annotated,
    /// The Machine is being updated in place.
    Updating,
    NotReady,
    NotAvailable,
    Available,
}

impl DeletePriority {
    pub fn of(machine: &Machine) -> Self {
        let conditions = &machine.status.conditions;
        if machine.metadata.is_deleting() {
            Self::Deleting
        } else if machine.metadata.annotation(annotation::DELETE_MACHINE).is_some() {
            Self::Annotated
        } else if machine.is_updating() {
            Self::Updating
        } else if conditions.is_true(condition::AVAILABLE) {
            Self::Available
        } else if conditions.is_true(condition::READY) {
            Self::NotAvailable
        } else {
            Self::NotReady
        }
    }
}

/// A set that has `n` Machines too many, counting those that are being deleted, deletes the first `n` of the result.
pub fn in_deletion_order<'a>(
    set: &MachineSet,
    machines: impl IntoIterator<Item = &'a Machine>,
) -> Vec<&'a Machine> {
    let mut machines: Vec<&Machine> = machines.into_iter().collect();
    machines.sort_by_cached_key(|&machine| {
        let created: Option<Timestamp> = machine.metadata.creation_timestamp.as_ref().map(|time| time.0);
        let (oldest, newest) = match set.spec.deletion.order {
            Some(DeletionOrder::Oldest) => (created, None),
            Some(DeletionOrder::Newest) => (None, created),
            _ => (None, None),
        };
        // Among Machines of one priority, unavailable ones go first. The UID breaks ties: it gives a random order that
        // is the same for every leader.
        (
            DeletePriority::of(machine),
            machine.status.conditions.is_true(condition::AVAILABLE),
            oldest,
            Reverse(newest),
            machine.metadata.uid(),
        )
    });
    machines
}
