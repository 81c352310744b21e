//! Decides which Machines belong to a MachineSet, and adopts those that it does not control yet.

use std::sync::Arc;

use capstan_api::names::label;
use capstan_api::{Machine, MachineSet, MetaExt, ObjectMeta, Owner, Resource};
use capstan_runtime::{Precondition, Write};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum MachineOwnership {
    /// The set controls the Machine, or may adopt it.
    Ours,
    NotOurs,
    /// The Machine may also be another set's. This has the message for the user.
    Ambiguous(String),
}

/// The value of the set-name label on the set's Machines.
pub(super) fn name_label(set: &MachineSet) -> String {
    label::value_for(set.metadata.name())
}

/// A restore drops owner references or leaves old UIDs in them, so ownership goes by name: first the name in the
/// controller reference, then the name in the set-name label. The selector comes last. `siblings` are all the
/// cluster's MachineSets, and are needed only if [`matches_by_selector_only`].
pub(super) fn of_machine(
    set: &MachineSet,
    machine: &Machine,
    siblings: &[Arc<MachineSet>],
) -> MachineOwnership {
    if !matches_by_selector_only(set, machine) {
        let names_set = match machine.metadata.controller() {
            Some(controller) => Owner::of(set).is_named_by(controller),
            None => has_name_label(set, &machine.metadata),
        };
        let is_ours = names_set && machine.spec.cluster_name == set.spec.cluster_name;
        return if is_ours { MachineOwnership::Ours } else { MachineOwnership::NotOurs };
    }
    let name = machine.metadata.name();
    let siblings = || siblings.iter().filter(|other| other.metadata.name != set.metadata.name);
    if let Some(named) = siblings().find(|other| has_name_label(other, &machine.metadata)) {
        if !named.metadata.is_deleting() {
            return MachineOwnership::NotOurs;
        }
        let other = named.metadata.name();
        return MachineOwnership::Ambiguous(format!(
            "Waiting for MachineSet {other} to be deleted, to adopt Machine {name}"
        ));
    }
    match siblings().find(|other| !other.metadata.is_deleting() && selects(other, &machine.metadata)) {
        Some(other) => MachineOwnership::Ambiguous(format!(
            "Machine {name} has no owner, and MachineSet {} selects it too: give it the label {}",
            other.metadata.name(),
            label::SET_NAME,
        )),
        None => MachineOwnership::Ours,
    }
}

/// Whether the set controls the Machine or may adopt it. `siblings` are all the cluster's MachineSets.
pub fn claims(set: &MachineSet, machine: &Machine, siblings: &[Arc<MachineSet>]) -> bool {
    of_machine(set, machine, siblings) == MachineOwnership::Ours
}

/// Whether the Machine has no controller, and its set-name label names another set.
pub(super) fn is_orphan_of_another_set(set: &MachineSet, Machine { metadata, .. }: &Machine) -> bool {
    metadata.controller().is_none()
        && metadata.label(label::SET_NAME).is_some()
        && !has_name_label(set, metadata)
}

/// Whether the set could adopt the Machine only because its selector matches. Another set may then have a better claim.
pub(super) fn matches_by_selector_only(set: &MachineSet, machine: &Machine) -> bool {
    let metadata = &machine.metadata;
    machine.spec.cluster_name == set.spec.cluster_name
        && metadata.controller().is_none()
        && !(metadata.is_deleting() || set.metadata.is_deleting() || has_name_label(set, metadata))
        && selects(set, metadata)
}

/// However wide the selector is, it never matches a Machine of a control plane or of a MachinePool.
pub(super) fn selects(set: &MachineSet, machine: &ObjectMeta) -> bool {
    let labels_of_other_owners = [label::CONTROL_PLANE, label::CONTROL_PLANE_NAME, label::POOL_NAME];
    set.spec.problem().is_none()
        && labels_of_other_owners.iter().all(|key| machine.label(key).is_none())
        && set.spec.selector.matches(machine.labels.as_ref())
}

fn has_name_label(set: &MachineSet, machine: &ObjectMeta) -> bool {
    machine.label(label::SET_NAME) == Some(&name_label(set))
}

/// Whether the Machine's controller reference has the set's present UID.
pub(super) fn controls(set: &MachineSet, machine: &Machine) -> bool {
    machine.metadata.controller().is_some_and(|controller| controller.uid == set.metadata.uid())
}

/// Returns a chain of writes for each of the `claimed` Machines that the set has yet to adopt.
pub(super) fn adoptions<'a>(set: &MachineSet, claimed: impl Iterator<Item = &'a Machine>) -> Vec<Vec<Write>> {
    let mut chains = Vec::new();
    for machine in claimed.filter(|machine| !machine.metadata.is_deleting() && !controls(set, machine)) {
        let live = &machine.metadata;
        let former_set = live.label(label::SET_NAME).filter(|_| is_orphan_of_another_set(set, machine));
        let former_set_is_gone =
            former_set.map(|name| Precondition::absent(&MachineSet::KIND, live.key().sibling(name)));
        let mut desired = live.clone();
        desired.set_label(label::SET_NAME, &name_label(set));
        Owner::of(set).controlling().add_to(&mut desired);
        let adoption = Write::edit_metadata(&Machine::KIND, live, &desired);
        chains.push(Write::all_requiring(former_set_is_gone, adoption));
    }
    chains
}
