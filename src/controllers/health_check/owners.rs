//! Identifies the owner that replaces a Machine, and tells its replacements from its older Machines.

use capstan_api::names::{group, label};
use capstan_api::{Machine, MachineDeployment, MachineSet, MetaExt, ObjectRef, Resource, Timestamp};

use super::Observed;

/// The operation cannot be done until this time.
pub(super) struct RetryAt(pub Timestamp);

/// The owner under which the Machine's remediations are counted. All MachineSets of a MachineDeployment count as that
/// MachineDeployment. A Machine with no controller counts as its own owner.
pub(super) fn owner_of(machine: &Machine) -> ObjectRef {
    let metadata = &machine.metadata;
    let (api_group, kind, name) = match (metadata.controller(), metadata.label(label::DEPLOYMENT_NAME)) {
        (Some(set), Some(deployment)) if MachineSet::KIND.is_kind_of(set) => {
            (group::CORE, MachineDeployment::KIND.name.to_string(), deployment)
        }
        (Some(other), _) => {
            (other.api_version.split('/').next().unwrap_or_default(), other.kind.clone(), other.name.as_str())
        }
        (None, _) => (group::CORE, Machine::KIND.name.to_string(), metadata.name()),
    };
    ObjectRef { api_group: api_group.to_owned(), kind, name: name.to_owned() }
}

pub(super) fn created_at(machine: &Machine) -> Timestamp {
    machine.metadata.creation_timestamp.as_ref().map_or(Timestamp::UNIX_EPOCH, |time| time.0)
}

/// When the owner's newest Machine was created, so that any later one is known to be a replacement. Creation times have
/// whole seconds, so until that second is over a replacement could get the same time, and the caller must retry.
pub(super) fn newest_creation_time(observed: &Observed, owner: &ObjectRef) -> Result<Timestamp, RetryAt> {
    let owned = observed.machines.iter().filter(|machine| owner_of(machine) == *owner);
    let last = owned.map(|machine| created_at(machine)).max().unwrap_or(Timestamp::UNIX_EPOCH);
    match Timestamp::from_second(last.as_second() + 1) {
        Ok(end) if observed.now < end => Err(RetryAt(end)),
        _ => Ok(last),
    }
}
