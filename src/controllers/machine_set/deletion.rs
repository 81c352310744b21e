//! Takes a set down: its Machines first, unless they are to be orphaned.

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::names::{condition, finalizer, label};
use capstan_api::{Machine, MachineSet, MetaExt, Resource};
use capstan_runtime::{Plan, Precondition, WaitingFor};

use super::{BATCH, Observed, members};
use crate::shared::disruption;

/// Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<MachineSet>) -> ConditionState {
    let own = &observed.set.metadata;
    // With `--cascade=orphan`, the garbage collector strips the owner references and then drops its finalizer.
    // The cache may have seen only the second, which is why each delete is of the Machine as it was seen.
    // A Machine that has no owner may also be one that a restore left so. Nothing tells the two apart, so it stays.
    let (doomed, spared): (Vec<&Machine>, Vec<&Machine>) = (observed.machines())
        .partition(|machine| machine.metadata.controller().is_some() && !own.has_finalizer("orphan"));
    if doomed.is_empty() {
        if own.has_finalizer(finalizer::MACHINE_SET) {
            let running = spared.iter().filter(|machine| !machine.metadata.is_deleting());
            let running: Vec<&str> = running.map(|machine| machine.metadata.name()).collect();
            if !running.is_empty() {
                plan.warning_event(
                    "Orphaned",
                    format!("Left {} running with no owner", name_some("Machine", &running)),
                );
            }
            let seen = spared.into_iter().chain(observed.others.iter().map(AsRef::as_ref));
            let seen = seen.map(|machine| machine.metadata.uid().to_owned()).collect();
            let (namespace, name) = (own.key().namespace, members::name_label(&observed.set));
            plan.require([Precondition::none_labelled_besides(
                &Machine::KIND,
                &namespace,
                label::SET_NAME,
                &name,
                seen,
            )]);
            plan.object.metadata.remove_finalizer(finalizer::MACHINE_SET);
            plan.status_depends_on_writes = true;
        }
        plan.object.metadata.remove_finalizer(finalizer::TOPOLOGY_SET);
        return ConditionState::yes("DeletionCompleted");
    }
    let deletes = doomed.iter().filter_map(|machine| disruption::delete_with_owner(&machine.metadata));
    deletes.take(BATCH).for_each(|delete| plan.write_independently([delete]));
    let names: Vec<&str> = doomed.iter().map(|machine| machine.metadata.name()).collect();
    let message = format!("Waiting for {} to be deleted", name_some("Machine", &names));
    plan.wait(WaitingFor::Deletion, &message);
    ConditionState::yes(condition::DELETING).with_message(message)
}
