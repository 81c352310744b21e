//! Which Machines are the set's, and what it keeps on them.

use std::sync::Arc;

use capstan_api::names::label;
use capstan_api::{Machine, MachineSet, MachineSpec, MetaExt, ObjectMeta, Owner, Resource};
use capstan_runtime::{Precondition, Wait, Write};

use super::{MANAGERS, Observed};
use crate::shared::replica::Pattern;
use crate::shared::restore;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Claim {
    Ours,
    NotOurs,
    Disputed(String),
}

pub(super) fn name_label(set: &MachineSet) -> String {
    label::value_for(set.metadata.name())
}

/// A restore drops owners or leaves them with old UIDs, so names decide: the controller's, then the one in the label.
/// Only then does the selector. `siblings` are the cluster's sets.
pub(super) fn claim(set: &MachineSet, machine: &Machine, siblings: &[Arc<MachineSet>]) -> Claim {
    if !depends_on_siblings(set, machine) {
        let is_named = match machine.metadata.controller() {
            Some(controller) => Owner::of(set).is_named_by(controller),
            None => is_labelled(set, &machine.metadata),
        };
        let is_ours = is_named && machine.spec.cluster_name == set.spec.cluster_name;
        return if is_ours { Claim::Ours } else { Claim::NotOurs };
    }
    let name = machine.metadata.name();
    let siblings = || siblings.iter().filter(|other| other.metadata.name != set.metadata.name);
    if let Some(named) = siblings().find(|other| is_labelled(other, &machine.metadata)) {
        let other = named.metadata.name();
        return match named.metadata.is_deleting() {
            true => Claim::Disputed(format!(
                "Waiting for MachineSet {other} to be deleted, to adopt Machine {name}"
            )),
            false => Claim::NotOurs,
        };
    }
    match siblings().find(|other| !other.metadata.is_deleting() && selects(other, &machine.metadata)) {
        Some(other) => Claim::Disputed(format!(
            "Machine {name} has no owner, and MachineSet {} selects it too: give it the label {}",
            other.metadata.name(),
            label::SET_NAME,
        )),
        None => Claim::Ours,
    }
}

pub fn claims(set: &MachineSet, machine: &Machine, siblings: &[Arc<MachineSet>]) -> bool {
    claim(set, machine, siblings) == Claim::Ours
}

pub(super) fn names_another(set: &MachineSet, Machine { metadata, .. }: &Machine) -> bool {
    metadata.controller().is_none()
        && metadata.label(label::SET_NAME).is_some()
        && !is_labelled(set, metadata)
}

pub(super) fn awaited(observed: &Observed) -> Option<Wait> {
    let (count, desired) = (observed.members.len(), observed.set.spec.desired_replicas());
    (count < desired && observed.is_restored())
        .then(|| restore::wait_for(&format!("{} of its {desired} Machines", desired - count)))
}

/// Whether the selector is all that speaks for the Machine.
pub(super) fn depends_on_siblings(set: &MachineSet, machine: &Machine) -> bool {
    let metadata = &machine.metadata;
    machine.spec.cluster_name == set.spec.cluster_name
        && metadata.controller().is_none()
        && !(metadata.is_deleting() || set.metadata.is_deleting() || is_labelled(set, metadata))
        && selects(set, metadata)
}

/// However wide the selector is, it never takes a control plane's or a pool's Machine.
pub(super) fn selects(set: &MachineSet, machine: &ObjectMeta) -> bool {
    let foreign = [label::CONTROL_PLANE, label::CONTROL_PLANE_NAME, label::POOL_NAME];
    set.spec.problem().is_none()
        && foreign.iter().all(|key| machine.label(key).is_none())
        && set.spec.selector.matches(machine.labels.as_ref())
}

fn is_labelled(set: &MachineSet, machine: &ObjectMeta) -> bool {
    machine.label(label::SET_NAME) == Some(&name_label(set))
}

pub(super) fn is_controlled(set: &MachineSet, machine: &Machine) -> bool {
    machine.metadata.controller().is_some_and(|controller| controller.uid == set.metadata.uid())
}

pub(super) fn pattern(set: &MachineSet) -> Pattern {
    let mut metadata = set.spec.template.metadata.clone();
    metadata.labels.insert(label::CLUSTER_NAME.to_owned(), set.spec.cluster_name.clone());
    metadata.labels.insert(label::SET_NAME.to_owned(), name_label(set));
    if let Some(deployment) = set.metadata.label(label::DEPLOYMENT_NAME) {
        metadata.labels.insert(label::DEPLOYMENT_NAME.to_owned(), deployment.to_owned());
    }
    let spec = MachineSpec { cluster_name: set.spec.cluster_name.clone(), ..set.spec.template.spec.clone() };
    Pattern {
        managers: MANAGERS,
        owner: Owner::of(set).controlling(),
        declares_finalizer: true,
        metadata,
        spec,
    }
}

/// A chain of writes for each Machine.
pub(super) fn adoptions(observed: &Observed) -> Vec<Vec<Write>> {
    let set = &*observed.set;
    let strays =
        observed.machines().filter(|machine| !machine.metadata.is_deleting() && !is_controlled(set, machine));
    let mut chains = Vec::new();
    for machine in strays {
        let live = &machine.metadata;
        let former = live.label(label::SET_NAME).filter(|_| names_another(set, machine));
        let former_is_gone =
            former.map(|name| Precondition::absent(&MachineSet::KIND, live.key().sibling(name)));
        let mut wanted = live.clone();
        wanted.set_label(label::SET_NAME, &name_label(set));
        Owner::of(set).controlling().add_to(&mut wanted);
        chains
            .push(Write::all_requiring(former_is_gone, Write::edit_metadata(&Machine::KIND, live, &wanted)));
    }
    chains
}
