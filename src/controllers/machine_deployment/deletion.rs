//! Deletes a MachineDeployment. Its MachineSets are deleted first, unless they are to be orphaned.

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::names::{condition, finalizer, label};
use capstan_api::{MachineDeployment, MachineSet, MetaExt, Resource};
use capstan_runtime::{Plan, WaitingFor, Write};

use super::Observed;

/// Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<MachineDeployment>) -> ConditionState {
    let deployment = &observed.deployment.metadata;
    // `kubectl delete --cascade=orphan` leaves the sets to the garbage collector, which only removes their owner
    // reference.
    if observed.sets.is_empty() || deployment.has_finalizer("orphan") {
        if deployment.has_finalizer(finalizer::MACHINE_DEPLOYMENT) {
            warn_about_orphans(observed, plan);
            plan.require([observed.confirm_no_other_set()]);
            plan.object.metadata.remove_finalizer(finalizer::MACHINE_DEPLOYMENT);
        }
        plan.object.metadata.remove_finalizer(finalizer::TOPOLOGY_DEPLOYMENT);
        return ConditionState::yes(condition::DELETING).with_message("Deletion completed");
    }
    for set in observed.own_sets() {
        plan.add_write_chain(Write::delete_unchanged(&MachineSet::KIND, &set.metadata));
    }
    let names: Vec<&str> = observed.own_sets().map(|set| set.metadata.name()).collect();
    let message = format!("Waiting for {} to be deleted", name_some("MachineSet", &names));
    plan.wait(WaitingFor::Deletion, &message);
    ConditionState::yes(condition::DELETING).with_message(message)
}

fn warn_about_orphans(observed: &Observed, plan: &mut Plan<MachineDeployment>) {
    let deployment = observed.deployment.metadata.name();
    let orphans = observed.all_sets().filter(|set| {
        set.metadata.label(label::DEPLOYMENT_NAME) == Some(deployment) && !set.metadata.is_deleting()
    });
    let names: Vec<&str> = orphans.map(|set| set.metadata.name()).collect();
    if !names.is_empty() {
        plan.warning_event(
            "Orphaned",
            format!("Left {} running with no owner", name_some("MachineSet", &names)),
        );
    }
}
