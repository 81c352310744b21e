//! The control plane's part in an EtcdRestore: it destroys the old Machines, and creates the one that boots from the snapshot.
//! The request's stage says which is due, and no other change is made meanwhile.

use capstan_api::fleet::{EtcdRestore, RestoreStage};
use capstan_api::names::annotation;
use capstan_api::{Cluster, ControlPlane, Machine, MetaExt};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};

use super::member_removal;
use crate::control_plane::observed::{Observed, machines};
use crate::control_plane::rollout::next_machine::NextMachine;
use crate::control_plane::rollout::placement;
use crate::shared::disruption::{self, Cause};

/// Returns what the control plane waits for, or `None` if no restore stands in the way of its usual work.
pub(crate) fn plan(
    observed: &Observed,
    cluster: &Cluster,
    next_machine: Result<&NextMachine<'_>, Wait>,
    plan: &mut Plan<ControlPlane>,
) -> Option<Wait> {
    if observed.is_initialized() {
        plan.object.metadata.remove_annotation(annotation::ETCD_RESTORE);
    }
    let request = observed.restore.as_deref()?;
    let (name, stage) = (request.metadata.name(), request.status.stage);
    let result = match stage {
        RestoreStage::Verifying if observed.now < request.spec.start_before.0 => {
            plan.requeue_at(request.spec.start_before.0);
            Ok(())
        }
        // A first Machine would start an empty cluster in place of the lost one.
        RestoreStage::Verifying | RestoreStage::Failed if observed.owned_machines.is_empty() => {
            return Some(Wait::new(
                WaitingFor::Etcd,
                format!("EtcdRestore {name} has failed: make another, or delete it"),
            ));
        }
        RestoreStage::Verifying | RestoreStage::Growing | RestoreStage::Completed | RestoreStage::Failed => {
            return None;
        }
        // The request's controller is about to fail it.
        RestoreStage::Fencing if !is_confirmed(observed, request) => Ok(()),
        // No host is destroyed unless the one that takes its place can be created.
        RestoreStage::Fencing => {
            next_machine.and_then(|_| destroy_machines(observed, cluster, request, plan))
        }
        RestoreStage::Aborting => destroy_machines(observed, cluster, request, plan),
        RestoreStage::Booting if observed.owned_machines.is_empty() => next_machine.map(|next_machine| {
            let confirmations = [Precondition::unchanged(request), machines::confirm_no_unseen(observed)];
            next_machine.create(placement::failure_domain_for_next(cluster, &[]), confirmations, plan);
        }),
        RestoreStage::Booting => {
            release_deleted_machines(observed, request, plan);
            Ok(())
        }
        RestoreStage::CleaningUp => Ok(()),
    };
    if request.is_under_way() {
        if !observed.is_initialized() {
            plan.object.metadata.set_annotation(annotation::ETCD_RESTORE, name);
        }
        // The snapshot has kubeadm's settings and the add-ons as they were then.
        for key in [annotation::PREPARED_FOR, annotation::ADD_ONS_FOR] {
            plan.object.metadata.set_annotation(key, "");
        }
    }
    let progress = || Wait::new(WaitingFor::Etcd, format!("EtcdRestore {name} is at the stage {stage:?}"));
    Some(result.err().unwrap_or_else(progress))
}

/// Whether what the user agreed to still covers these Machines. Something may have held the restore up for days.
fn is_confirmed(observed: &Observed, request: &EtcdRestore) -> bool {
    let is_listed =
        |machine: &Machine| request.spec.machines.iter().any(|name| name == machine.metadata.name());
    observed.now < request.spec.start_before.0 && observed.machines().all(is_listed)
}

/// With no control-plane Machine left to serve, none of them is drained.
fn destroy_machines(
    observed: &Observed,
    cluster: &Cluster,
    request: &EtcdRestore,
    plan: &mut Plan<ControlPlane>,
) -> Result<(), Wait> {
    let cause = Cause::EtcdRestore(format!("snapshot {} replaces its data", request.spec.snapshot));
    let permit = disruption::request(Some(cluster), cause)?;
    let deletions = observed.machines().filter_map(|machine| permit.delete_machine(&machine.metadata));
    plan.add_write_chain(Write::all_requiring([Precondition::unchanged(request)], deletions));
    // While one of them may yet be kept, the others' hooks still protect quorum.
    if observed.machines().all(|machine| machine.metadata.is_deleting()) {
        release_deleted_machines(observed, request, plan);
    }
    Ok(())
}

fn release_deleted_machines(observed: &Observed, request: &EtcdRestore, plan: &mut Plan<ControlPlane>) {
    let deleted = observed.machines().filter(|machine| machine.metadata.is_deleting());
    let releases = deleted.filter_map(|machine| member_removal::remove_hook(observed, machine));
    plan.add_write_chain(Write::all_requiring([Precondition::unchanged(request)], releases));
}
