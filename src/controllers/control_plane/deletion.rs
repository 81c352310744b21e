//! Deletes a control plane. Its Machines are deleted once no worker needs them, and its Secrets only together with the
//! Cluster.

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::names::label;
use capstan_api::{Cluster, ControlPlane, Machine, MachinePool, MetaExt, ObjectMeta, Resource};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};
use k8s_openapi::api::core::v1::Secret;

use super::certificates::secrets;
use super::etcd::member_removal::{self, RemovalProgress};
use super::etcd::membership::EtcdMembership;
use super::machine_writes;
use super::observed::{Observed, cluster_name, machines};
use crate::shared::disruption;

const WAITING_FOR_MACHINES: &str = "WaitingForMachineDeletion";

/// `evaluated` has the control plane's Machines, with up-to-date conditions. Returns the Deleting condition.
pub(super) fn plan(
    observed: &Observed,
    evaluated: &[Machine],
    plan: &mut Plan<ControlPlane>,
) -> ConditionState {
    match next_stage(observed, evaluated, plan) {
        Some((reason, message)) => {
            plan.wait(WaitingFor::Deletion, &message);
            ConditionState::yes(reason).with_message(message)
        }
        None => {
            plan.object.metadata.remove_finalizer(observed.kind.finalizer);
            plan.status_depends_on_writes = true;
            ConditionState::yes("DeletionCompleted")
        }
    }
}

/// Plans the next stage of the deletion. Returns the reason and message for the Deleting condition, or `None` if the
/// finalizer can be removed.
fn next_stage(
    observed: &Observed,
    evaluated: &[Machine],
    plan: &mut Plan<ControlPlane>,
) -> Option<(&'static str, String)> {
    let live_cluster = observed.cluster.as_deref().filter(|cluster| !cluster.metadata.is_deleting());
    if let Some(cluster) = live_cluster {
        plan.write_all(secrets::transfer_to_cluster(observed, cluster));
    }
    let machines = observed.machines().map(|machine| &machine.metadata);
    let to_delete: Vec<&ObjectMeta> = machines.filter(|machine| is_deleted_too(observed, machine)).collect();

    if let Some(remaining_workers) = remaining_workers(observed).filter(|_| !to_delete.is_empty()) {
        if let Some(cluster) = live_cluster {
            maintain_while_waiting(observed, cluster, evaluated, plan);
        }
        return Some(("WaitingForWorkersDeletion", format!("Waiting for {remaining_workers} to be deleted")));
    }
    // The Machines are orphaned and the cluster keeps running, so no hook may be removed while its Machine still has an
    // etcd member.
    if to_delete.is_empty()
        && live_cluster.is_some()
        && let Some(wait) = finish_member_removals(observed, evaluated, plan)
    {
        return Some((WAITING_FOR_MACHINES, wait.message));
    }

    // No member is removed here: either all of etcd is deleted, or no controller will be left to manage it.
    let released =
        observed.machines().filter(|it| it.metadata.is_deleting() || !is_deleted_too(observed, &it.metadata));
    let mut writes: Vec<Write> =
        released.filter_map(|machine| member_removal::remove_hook(observed, machine)).collect();
    writes.extend(to_delete.iter().filter_map(|machine| disruption::delete_with_owner(machine)));
    let no_workers = if to_delete.is_empty() { Vec::new() } else { confirm_no_workers(observed) };
    plan.write_all(Write::all_requiring(no_workers, writes));
    if !to_delete.is_empty() {
        let names: Vec<&str> = to_delete.into_iter().map(MetaExt::name).collect();
        return Some((
            WAITING_FOR_MACHINES,
            format!("Waiting for {} to be deleted", name_some("Machine", &names)),
        ));
    }

    let own = &observed.control_plane.metadata;
    if own.has_finalizer(observed.kind.finalizer) {
        // These writes protect the keys, so they must not wait for the preconditions below.
        if plan.has_writes() {
            return Some((WAITING_FOR_MACHINES, "Releasing the Secrets and Machines that stay".to_owned()));
        }
        plan.require([machines::confirm_no_unseen(observed)]);
        if let Some(name) = cluster_name(own).filter(|_| observed.cluster.is_none()) {
            plan.require([Precondition::absent(&Cluster::KIND, own.key().sibling(name))]);
        }
        if live_cluster.is_none() && observed.owned_machines.is_empty() {
            // The garbage collector would delete the Secrets too, but a new cluster of the same name could pick them up
            // first.
            let to_delete = secrets::managed(observed).filter(|secret| is_deleted_too(observed, secret));
            plan.write_all(to_delete.filter_map(|secret| Write::delete_unchanged(&Secret::KIND, secret)));
        }
    }
    None
}

/// Whether a Machine or a Secret is deleted with the control plane, and not orphaned.
///
/// With `--cascade=orphan`, the garbage collector removes the owner references and then its own finalizer. The cache
/// may have seen only the second change, so each delete must require that the object is unchanged since it was read.
fn is_deleted_too(observed: &Observed, dependent: &ObjectMeta) -> bool {
    let own = &observed.control_plane.metadata;
    let is_owned = dependent.owners().iter().any(|owner| owner.uid == own.uid());
    observed.cluster.as_ref().is_some_and(|cluster| cluster.metadata.is_deleting())
        || (is_owned && !own.has_finalizer("orphan"))
}

/// Keeps the kubeconfig, etcd's membership and the Machines' conditions current. The wait for workers can last forever,
/// for example if the control plane was deleted by mistake. An owner that is being deleted can have no new Machine, so
/// there is no remediation and no rollout.
fn maintain_while_waiting(
    observed: &Observed,
    cluster: &Cluster,
    evaluated: &[Machine],
    plan: &mut Plan<ControlPlane>,
) {
    // Transferring the kubeconfig to the Cluster changes the resource version that its renewal would need.
    if !plan.has_writes() {
        // The error can be ignored, because the CertificatesAvailable condition reports a CA that cannot sign.
        _ = secrets::ensure_kubeconfig(observed, cluster, plan);
    }
    finish_member_removals(observed, evaluated, plan);
    machine_writes::write_statuses(observed, evaluated, plan);
}

/// Removes the etcd members of Machines that someone else has deleted, with the usual safety checks. Returns what that
/// waits for.
fn finish_member_removals(
    observed: &Observed,
    evaluated: &[Machine],
    plan: &mut Plan<ControlPlane>,
) -> Option<Wait> {
    let membership = match EtcdMembership::new(observed, evaluated) {
        Ok(membership) => membership,
        Err(outage) => {
            let is_waiting_at_hook = |machine: &Machine| {
                machine.metadata.is_deleting() && machines::has_pre_terminate_hook(observed, machine)
            };
            return (observed.is_initialized() && evaluated.iter().any(is_waiting_at_hook)).then_some(outage);
        }
    };
    if membership.deleting.is_empty() && !membership.has_placeholder() {
        return None;
    }
    match member_removal::plan(&membership, plan) {
        RemovalProgress::InProgress(wait) | RemovalProgress::Blocked(wait) => Some(wait),
        RemovalProgress::None => None,
    }
}

/// Names some of the cluster's workers, if it has any. Workers need the API server, including to be drained. A
/// MachineDeployment or MachineSet counts unless it is scaled to zero, because it may have no Machine for a moment
/// while it replaces its last one.
fn remaining_workers(observed: &Observed) -> Option<String> {
    let pools: Vec<&str> = observed.pools.iter().map(|pool| pool.metadata.name()).collect();
    let machines = observed.other_machines.iter().map(|machine| &machine.metadata);
    let machines = machines.filter(|metadata| metadata.label(label::CONTROL_PLANE).is_none());
    let deployments =
        observed.deployments.iter().filter(|deployment| deployment.spec.set.replicas != Some(0));
    let sets = observed.sets.iter().filter(|set| set.spec.replicas != Some(0));
    let by_kind = [
        ("MachinePool", pools),
        ("Machine", machines.map(MetaExt::name).collect()),
        ("MachineDeployment", deployments.map(|deployment| deployment.metadata.name()).collect()),
        ("MachineSet", sets.map(|set| set.metadata.name()).collect()),
    ];
    let (kind, names) = by_kind.into_iter().find(|(_, names)| !names.is_empty())?;
    Some(name_some(kind, &names))
}

/// Preconditions that fail if the cluster has a worker that the cache does not show yet.
fn confirm_no_workers(observed: &Observed) -> Vec<Precondition> {
    let own = &observed.control_plane.metadata;
    let Some(cluster) = cluster_name(own) else { return Vec::new() };
    let (namespace, seen) = (own.key().namespace, machines::seen_uids(observed));
    vec![
        Precondition::none_labelled(&MachinePool::KIND, &namespace, label::CLUSTER_NAME, cluster),
        Precondition::none_labelled_besides(&Machine::KIND, &namespace, label::CLUSTER_NAME, cluster, seen),
    ]
}
