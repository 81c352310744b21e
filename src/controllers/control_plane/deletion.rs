//! Takes a control plane down: its Machines once no worker needs them, then the Secrets that it generated.

use k8s_openapi::api::core::v1::Secret;

use super::{Observed, departure, members, secrets};
use crate::api::conditions::{Verdict, name_some};
use crate::api::names::label;
use crate::api::{ControlPlane, MachinePool, MetaExt, ObjectMeta, Resource};
use crate::controllers::disruption::{Reason, delete_machine};
use crate::runtime::{Plan, WaitingFor, Write};

/// Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Verdict {
    match next_stage(observed, plan) {
        Some((reason, remaining)) => {
            let message = format!("Waiting for {remaining} to be deleted");
            plan.wait(WaitingFor::Deletion, &message);
            Verdict::yes(reason).saying(message)
        }
        None => {
            plan.object.metadata.remove_finalizer(observed.face.finalizer);
            plan.status_presumes_writes = true;
            Verdict::yes("DeletionCompleted")
        }
    }
}

fn next_stage(observed: &Observed, plan: &mut Plan<ControlPlane>) -> Option<(&'static str, String)> {
    let own = &observed.control_plane.metadata;
    let namespace = own.key().namespace;
    let leaving_cluster = observed.cluster.as_ref().filter(|cluster| cluster.metadata.is_deleting());
    if let Some(workers) = leaving_cluster.and_then(|_| workers(observed)) {
        return Some(("WaitingForWorkersDeletion", workers));
    }
    // With `--cascade=orphan`, the garbage collector strips the owner references and then drops its finalizer.
    // The cache may have seen only the second, so each delete is of the object as it was seen.
    let is_doomed = |metadata: &&ObjectMeta| {
        let is_owned = metadata.owners().iter().any(|owner| owner.uid == own.uid());
        leaving_cluster.is_some() || (is_owned && !own.has_finalizer("orphan"))
    };

    // etcd goes as a whole, or else has nobody left to look after it.
    let is_beyond_us = |metadata: &ObjectMeta| metadata.is_deleting() || !is_doomed(&metadata);
    let released = observed.machines().filter(|machine| is_beyond_us(&machine.metadata));
    plan.writes.extend(released.filter_map(|machine| departure::release(observed, machine)));

    let machines = observed.members.iter().map(|member| &member.machine.metadata);
    let doomed: Vec<&ObjectMeta> = machines.filter(is_doomed).collect();
    if !doomed.is_empty() {
        let deletes: Vec<Write> =
            doomed.iter().filter_map(|machine| delete_machine(machine, Reason::OwnerDeleted)).collect();
        if let Some(cluster) = leaving_cluster.filter(|_| !deletes.is_empty()) {
            let name = cluster.metadata.name();
            plan.write(Write::confirm_none(&MachinePool::KIND, &namespace, label::CLUSTER_NAME, name));
        }
        plan.writes.extend(deletes);
        let names: Vec<&str> = doomed.into_iter().map(MetaExt::name).collect();
        return Some(("WaitingForMachineDeletion", name_some("Machine", &names)));
    }
    if observed.members.is_empty() && own.has_finalizer(observed.face.finalizer) {
        plan.write(members::confirm_no_more(observed));
        // The garbage collector would get to them, but a new cluster of the same name could get there first.
        let doomed = secrets::generated(observed).filter(is_doomed);
        plan.writes.extend(doomed.filter_map(|secret| Write::delete_unchanged(&Secret::KIND, secret)));
    }
    None
}

/// Workers are drained and removed through the API server, so it has to outlast them.
fn workers(observed: &Observed) -> Option<String> {
    let pools: Vec<&str> = observed.pools.iter().map(|pool| pool.metadata.name()).collect();
    let machines = observed.other_machines.iter().map(|machine| &machine.metadata);
    let machines: Vec<&str> = machines
        .filter(|metadata| metadata.label(label::CONTROL_PLANE).is_none())
        .map(MetaExt::name)
        .collect();
    let first =
        [("MachinePool", pools), ("Machine", machines)].into_iter().find(|(_, names)| !names.is_empty());
    first.map(|(kind, names)| name_some(kind, &names))
}
