//! Takes a control plane down. Its Machines go once no worker needs them, and its Secrets only with the Cluster.

use capstan_api::conditions::{ConditionState, name_some};
use capstan_api::names::label;
use capstan_api::{Cluster, ControlPlane, Machine, MachinePool, MetaExt, ObjectMeta, Resource};
use capstan_runtime::{Plan, Precondition, Wait, WaitingFor, Write};
use k8s_openapi::api::core::v1::Secret;

use super::certificates::secrets;
use super::etcd::member_removal::{self, Departures};
use super::etcd::membership::Roster;
use super::machine_writes;
use super::observed::{Observed, cluster_name, machines};
use crate::shared::disruption;

const WAITING_FOR_MACHINES: &str = "WaitingForMachineDeletion";

/// `judged` are its Machines, with fresh conditions. Returns the Deleting condition.
pub(super) fn plan(observed: &Observed, judged: &[Machine], plan: &mut Plan<ControlPlane>) -> ConditionState {
    match next_stage(observed, judged, plan) {
        Some((reason, message)) => {
            plan.wait(WaitingFor::Deletion, &message);
            ConditionState::yes(reason).with_message(message)
        }
        None => {
            plan.object.metadata.remove_finalizer(observed.face.finalizer);
            plan.status_depends_on_writes = true;
            ConditionState::yes("DeletionCompleted")
        }
    }
}

fn next_stage(
    observed: &Observed,
    judged: &[Machine],
    plan: &mut Plan<ControlPlane>,
) -> Option<(&'static str, String)> {
    let live_cluster = observed.cluster.as_deref().filter(|cluster| !cluster.metadata.is_deleting());
    if let Some(cluster) = live_cluster {
        plan.write_all(secrets::hand_over(observed, cluster));
    }
    let machines = observed.machines().map(|machine| &machine.metadata);
    let doomed: Vec<&ObjectMeta> = machines.filter(|machine| goes_too(observed, machine)).collect();

    if let Some(workers) = workers(observed).filter(|_| !doomed.is_empty()) {
        if let Some(cluster) = live_cluster {
            keep_serving(observed, cluster, judged, plan);
        }
        return Some(("WaitingForWorkersDeletion", format!("Waiting for {workers} to be deleted")));
    }
    // The Machines are orphaned and the cluster runs on, so no host may be released with its member still in etcd.
    if doomed.is_empty()
        && live_cluster.is_some()
        && let Some(wait) = finish_departures(observed, judged, plan)
    {
        return Some((WAITING_FOR_MACHINES, wait.message));
    }

    // etcd goes as a whole, or else has nobody left to look after it.
    let released =
        observed.machines().filter(|it| it.metadata.is_deleting() || !goes_too(observed, &it.metadata));
    let mut writes: Vec<Write> =
        released.filter_map(|machine| member_removal::release(observed, machine)).collect();
    writes.extend(doomed.iter().filter_map(|machine| disruption::delete_with_owner(machine)));
    let no_workers = if doomed.is_empty() { Vec::new() } else { confirm_no_workers(observed) };
    plan.write_all(Write::all_requiring(no_workers, writes));
    if !doomed.is_empty() {
        let names: Vec<&str> = doomed.into_iter().map(MetaExt::name).collect();
        return Some((
            WAITING_FOR_MACHINES,
            format!("Waiting for {} to be deleted", name_some("Machine", &names)),
        ));
    }

    let own = &observed.control_plane.metadata;
    if own.has_finalizer(observed.face.finalizer) {
        plan.require([machines::confirm_no_more(observed)]);
        if let Some(name) = cluster_name(own).filter(|_| observed.cluster.is_none()) {
            plan.require([Precondition::absent(&Cluster::KIND, own.key().sibling(name))]);
        }
        if live_cluster.is_none() && observed.members.is_empty() {
            // The garbage collector would get to them, but a new cluster of the same name could get there first.
            let doomed = secrets::generated(observed).filter(|secret| goes_too(observed, secret));
            plan.write_all(doomed.filter_map(|secret| Write::delete_unchanged(&Secret::KIND, secret)));
        }
    }
    None
}

/// With `--cascade=orphan`, the garbage collector strips the owner references and then drops its finalizer. The cache
/// may have seen only the second, so each delete is of the object as it was seen.
fn goes_too(observed: &Observed, dependent: &ObjectMeta) -> bool {
    let own = &observed.control_plane.metadata;
    let is_owned = dependent.owners().iter().any(|owner| owner.uid == own.uid());
    observed.cluster.as_ref().is_some_and(|cluster| cluster.metadata.is_deleting())
        || (is_owned && !own.has_finalizer("orphan"))
}

/// The wait for workers can last for good, as when the control plane was deleted by mistake. An owner that is being
/// deleted can have no new Machine, so none is remediated or rolled.
fn keep_serving(observed: &Observed, cluster: &Cluster, judged: &[Machine], plan: &mut Plan<ControlPlane>) {
    // Handing the kubeconfig over changes the version that would guard its renewal.
    if !plan.has_writes() {
        // CertificatesAvailable reports a CA that cannot sign.
        _ = secrets::keep_kubeconfig(observed, cluster, plan);
    }
    finish_departures(observed, judged, plan);
    machine_writes::report_on_machines(observed, judged, plan);
}

/// Takes Machines that someone else has deleted out of etcd, by the usual rules. Returns what that waits for.
fn finish_departures(observed: &Observed, judged: &[Machine], plan: &mut Plan<ControlPlane>) -> Option<Wait> {
    let roster = match Roster::new(observed, judged) {
        Ok(roster) => roster,
        Err(outage) => {
            let is_held =
                |machine: &Machine| machine.metadata.is_deleting() && machines::has_hook(observed, machine);
            return (observed.is_initialized() && judged.iter().any(is_held)).then_some(outage);
        }
    };
    if roster.leaving.is_empty() && !roster.has_placeholder() {
        return None;
    }
    match member_removal::plan(&roster, plan) {
        Departures::UnderWay(wait) | Departures::Parked(wait) => Some(wait),
        Departures::None => None,
    }
}

/// Workers need the API server, also to be drained. A group that wants Machines may have none for a moment, while it
/// replaces its last one.
fn workers(observed: &Observed) -> Option<String> {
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

/// These fail if the cluster has a worker that the cache has yet to show.
fn confirm_no_workers(observed: &Observed) -> Vec<Precondition> {
    let own = &observed.control_plane.metadata;
    let Some(cluster) = cluster_name(own) else { return Vec::new() };
    let (namespace, seen) = (own.key().namespace, machines::seen_uids(observed));
    vec![
        Precondition::none_labelled(&MachinePool::KIND, &namespace, label::CLUSTER_NAME, cluster),
        Precondition::none_labelled_besides(&Machine::KIND, &namespace, label::CLUSTER_NAME, cluster, seen),
    ]
}
