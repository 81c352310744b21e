//! Deletes a MachineSet. Its Machines are deleted first, unless they are to be orphaned.

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::names::{condition, finalizer, label};
use capstan_api::{Machine, MachineSet, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, WaitingFor};

use super::{BATCH_SIZE, Observed, ownership};
use crate::shared::disruption;

/// Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<MachineSet>) -> ConditionState {
    let set = &observed.set.metadata;
    // With `--cascade=orphan`, the garbage collector removes the Machines' owner references and then the set's `orphan`
    // finalizer. The cache may have seen only the second change, so each delete fails if the Machine has changed.
    // A Machine may also have no owner because a restore dropped it. The two cases look the same, so neither is
    // deleted.
    let (to_delete, orphans): (Vec<&Machine>, Vec<&Machine>) = (observed.machines())
        .partition(|machine| machine.metadata.controller().is_some() && !set.has_finalizer("orphan"));
    if to_delete.is_empty() {
        if set.has_finalizer(finalizer::MACHINE_SET) {
            warn_about_orphans(&orphans, plan);
            plan.require([confirm_no_other_machine(observed, &orphans)]);
            plan.object.metadata.remove_finalizer(finalizer::MACHINE_SET);
            plan.status_depends_on_writes = true;
        }
        plan.object.metadata.remove_finalizer(finalizer::TOPOLOGY_SET);
        return ConditionState::yes("DeletionCompleted");
    }
    let deletes = to_delete.iter().filter_map(|machine| disruption::delete_with_owner(&machine.metadata));
    for delete in deletes.take(BATCH_SIZE) {
        plan.add_write_chain([delete]);
    }
    let names: Vec<&str> = to_delete.iter().map(|machine| machine.metadata.name()).collect();
    let message = format!("Waiting for {} to be deleted", name_some("Machine", &names));
    plan.wait(WaitingFor::Deletion, &message);
    ConditionState::yes(condition::DELETING).with_message(message)
}

fn warn_about_orphans(orphans: &[&Machine], plan: &mut Plan<MachineSet>) {
    let running = orphans.iter().filter(|machine| !machine.metadata.is_deleting());
    let names: Vec<&str> = running.map(|machine| machine.metadata.name()).collect();
    if !names.is_empty() {
        plan.warning_event(
            "Orphaned",
            format!("Left {} running with no owner", name_some("Machine", &names)),
        );
    }
}

/// Fails if the API server has a Machine with the set's label that the cache has not seen yet.
fn confirm_no_other_machine(observed: &Observed, orphans: &[&Machine]) -> Precondition {
    let known = orphans.iter().copied().chain(observed.foreign_machines.iter().map(AsRef::as_ref));
    Precondition::none_labelled_besides(
        &Machine::KIND,
        &observed.set.metadata.key().namespace,
        label::SET_NAME,
        &ownership::name_label(&observed.set),
        known.map(|machine| machine.metadata.uid().to_owned()).collect(),
    )
}
