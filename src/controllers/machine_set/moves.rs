//! A MachineSet's part in an in-place update. An old set shrinks by moving Machines to its deployment's current set,
//! which then starts their update. The MachineDeployment controller arranges that through the sets' annotations.

use capstan_api::hooks::{self, Hook};
use capstan_api::names::{annotation, label};
use capstan_api::{Machine, MachineSet, MetaExt, Owner, Resource};
use capstan_runtime::{Plan, Wait, WaitingFor, Write};

use super::{BATCH_SIZE, Observed, ownership};
use crate::shared::disruption::{self, Cause};
use crate::shared::in_place::{self, start};
use crate::shared::replica::MachineFactory;

/// Whether a surplus Machine is deleted even by a set that moves its Machines. One without a Node has nothing to update.
pub fn is_deleted_instead(machine: &Machine) -> bool {
    in_place::is_marked_for_removal(machine) || machine.status.node_ref.is_none()
}

/// Whether the Machine has been moved to the set, and the deployment has yet to raise the set's replicas for it. Such a
/// Machine is not surplus.
pub fn awaits_acknowledgement(set: &MachineSet, machine: &Machine) -> bool {
    machine.metadata.annotation(annotation::PENDING_ACKNOWLEDGE_MOVE).is_some()
        && set.metadata.annotation(annotation::RECEIVE_MACHINES_FROM).is_some()
        && !hooks::listed(&set.metadata, annotation::ACKNOWLEDGED_MOVE).contains(machine.metadata.name())
}

/// Moves a surplus Machine to the set `target`, in one write.
pub(super) fn move_out(
    observed: &Observed,
    target: &str,
    machine: &Machine,
    plan: &mut Plan<MachineSet>,
) -> Result<(), Wait> {
    let (set, name) = (&*observed.set, machine.metadata.name());
    let accepts = |receiver: &&MachineSet| {
        !receiver.metadata.is_deleting()
            && receiver.metadata.controller() == set.metadata.controller()
            && hooks::listed(&receiver.metadata, annotation::RECEIVE_MACHINES_FROM)
                .contains(set.metadata.name())
    };
    let Some(receiver) = observed.move_target.as_deref().filter(accepts) else {
        return Err(Wait::new(
            WaitingFor::Owner,
            format!("Waiting for MachineSet {target} to accept Machines"),
        ));
    };
    // Until the hook is pending the host is untouched, so a change that is stuck before that can be corrected.
    if Hook::UpdateMachine.is_pending_on(&machine.metadata) {
        return Err(Wait::new(
            WaitingFor::Machines,
            format!("Machine {name} must finish its present update first. If it cannot, delete the Machine"),
        ));
    }
    let permit = disruption::request(observed.cluster.as_deref(), Cause::InPlaceUpdate(observed.changes()))?;

    let mut moved = machine.metadata.clone();
    moved.owner_references.get_or_insert_default().retain(|owner| owner.uid != set.metadata.uid());
    Owner::of(receiver).controlling().add_to(&mut moved);
    moved.set_label(label::SET_NAME, &ownership::name_label(receiver));
    if let Some(hash) = receiver.spec.template.metadata.labels.get(label::TEMPLATE_HASH) {
        moved.set_label(label::TEMPLATE_HASH, hash);
    }
    moved.set_annotation(annotation::UPDATE_IN_PROGRESS, "");
    moved.set_annotation(annotation::PENDING_ACKNOWLEDGE_MOVE, "");
    plan.add_write_chain(
        Write::edit_metadata(&Machine::KIND, &machine.metadata, &moved).map(|write| permit.authorize(write)),
    );
    Ok(())
}

/// Whether the Machine has been moved here, and its update has yet to be started.
pub(super) fn has_arrived(machine: &Machine) -> bool {
    let metadata = &machine.metadata;
    metadata.annotation(annotation::UPDATE_IN_PROGRESS).is_some()
        && (!Hook::UpdateMachine.is_pending_on(metadata)
            || metadata.annotation(annotation::PENDING_ACKNOWLEDGE_MOVE).is_some())
        && !metadata.is_deleting()
}

/// Starts the update of the Machines that have arrived. The move has passed the disruption gate, so this does not ask it.
pub(super) fn start_updates(observed: &Observed, factory: &MachineFactory<'_>, plan: &mut Plan<MachineSet>) {
    let is_ready =
        |machine: &Machine| has_arrived(machine) && !awaits_acknowledgement(&observed.set, machine);
    for claimed in observed.claimed.iter().filter(|claimed| is_ready(&claimed.machine)).take(BATCH_SIZE) {
        if plan.writes_to(&Machine::KIND, claimed.machine.metadata.name()) {
            continue;
        }
        let (mut desired, template) = (Machine::clone(&claimed.machine), &factory.desired_machine.spec);
        desired.spec.version.clone_from(&template.version);
        desired.spec.failure_domain.clone_from(&template.failure_domain);
        match start::writes(factory, claimed, desired) {
            Ok(chain) => plan.add_write_chain(chain),
            Err(wait) => plan.wait(wait.reason, wait),
        }
    }
}
