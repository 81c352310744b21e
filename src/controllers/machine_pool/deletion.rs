//! Takes a pool down: its infrastructure and Machines, then its Nodes, then its bootstrap object.

use super::nodes::{Membership, is_anothers};
use super::{Observed, bootstrap, machines};
use crate::api::conditions::{Verdict, name_some};
use crate::api::names::{annotation, finalizer};
use crate::api::{Cluster, Machine, MachinePool, MetaExt, Resource};
use crate::controllers::disruption::{Reason, delete_machine};
use crate::controllers::{node_removal, provided};
use crate::runtime::{Plan, WaitingFor, Write};
use crate::workload::Cause;

/// Returns the Deleting condition.
pub(super) fn plan(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Verdict {
    let blocker = remove_hosts(observed, plan).or_else(|| remove_remains(observed, membership, plan));
    if let Some(verdict) = blocker {
        plan.wait(WaitingFor::Deletion, &verdict.message);
        return verdict;
    }
    plan.write(provided::confirm_gone(observed.bootstrap.as_ref()));
    plan.object.metadata.remove_finalizer(finalizer::MACHINE_POOL);
    Verdict::yes("Deleting")
}

/// Both at once: while the provider's pool stands, it would replace the host of each Machine that went.
fn remove_hosts(observed: &Observed, plan: &mut Plan<MachinePool>) -> Option<Verdict> {
    let infrastructure = provided::remove(plan, Some(&observed.infrastructure));
    let machines = machines::of_pool(observed);
    for machine in &machines {
        plan.write(delete_machine(&machine.metadata, Reason::OwnerDeleted));
    }
    waive_drains(observed, &machines, plan);
    if let Some(message) = infrastructure {
        return Some(Verdict::yes("WaitingForInfrastructureDeletion").saying(message));
    }
    let names: Vec<&str> = machines.iter().map(|machine| machine.metadata.name()).collect();
    let message = format!("Waiting for {} to be deleted", name_some("Machine", &names));
    (!names.is_empty()).then(|| Verdict::yes("WaitingForMachinesDeletion").saying(message))
}

/// The pool waits for its Machines, and so may its provider. They must not wait for ever on a drain that cannot end,
/// or that has no host left to protect.
fn waive_drains(observed: &Observed, machines: &[&Machine], plan: &mut Plan<MachinePool>) {
    let waive = |machine: &&Machine| {
        let mut wanted = machine.metadata.clone();
        wanted.set_annotation(annotation::EXCLUDE_DRAIN, "");
        wanted.set_annotation(annotation::EXCLUDE_VOLUME_WAIT, "");
        Write::edit_metadata(&Machine::KIND, &machine.metadata, &wanted)
    };
    // The others are being deleted in this pass, which changes their versions.
    let waivers: Vec<Write> =
        machines.iter().filter(|machine| machine.metadata.is_deleting()).filter_map(waive).collect();
    if waivers.is_empty() {
        return;
    }
    if let Some(check) = provided::confirm_gone(Some(&observed.infrastructure)) {
        plan.write(Some(check));
    } else {
        let Some(outage) = observed.nodes.as_ref().err().filter(|outage| outage.cause != Cause::Connecting)
        else {
            return;
        };
        if let Some(end) = outage.grace_ends(observed.grace_period, observed.now) {
            return plan.wake_by(end);
        }
    }
    plan.writes.extend(waivers);
}

fn remove_remains(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Option<Verdict> {
    // So far only the cache says that these are gone.
    plan.write(provided::confirm_gone(Some(&observed.infrastructure)));
    if observed.cluster.is_none() {
        let cluster = observed.pool.metadata.key().sibling(&observed.pool.spec.cluster_name);
        plan.write(Write::confirm_absent(&Cluster::KIND, cluster));
    }
    if let Some(message) = remove_nodes(observed, membership, plan) {
        return Some(Verdict::yes("DeletingNodes").saying(message));
    }
    bootstrap::release(observed, plan)
        .map(|message| Verdict::yes("WaitingForBootstrapDeletion").saying(message))
}

fn remove_nodes(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Option<String> {
    if !observed.is_cluster_staying() {
        return None;
    }
    let pool = &*observed.pool;
    let own = membership.nodes.iter().chain(&membership.former_nodes).filter(|node| !is_anothers(node, pool));
    let nodes = observed.nodes.as_ref().map(|_| own.copied().collect());
    let settings = &pool.spec.template.spec.deletion;
    node_removal::remove(plan, |pool| &mut pool.status.conditions, nodes, settings, observed.now)
}
