//! Takes a pool down: its infrastructure and Machines, then its Nodes, then its bootstrap object.

use super::nodes::{Membership, is_anothers};
use super::{Observed, bootstrap, machines};
use crate::api::conditions::{Stamp, Verdict, name_some};
use crate::api::names::finalizer;
use crate::api::{Cluster, Machine, MachinePool, MetaExt, Resource};
use crate::controllers::provided;
use crate::runtime::{Plan, WaitingFor, Write};
use crate::workload::{Cause, Node};

/// True from when the hosts are gone. Its transition time starts the clock on deleting their Nodes.
const HOSTS_DELETED: &str = "HostsDeleted";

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
        plan.write(Write::delete(&Machine::KIND, &machine.metadata));
    }
    if let Some(message) = infrastructure {
        return Some(Verdict::yes("WaitingForInfrastructureDeletion").saying(message));
    }
    let names: Vec<&str> = machines.iter().map(|machine| machine.metadata.name()).collect();
    let message = format!("Waiting for {} to be deleted", name_some("Machine", &names));
    (!names.is_empty()).then(|| Verdict::yes("WaitingForMachinesDeletion").saying(message))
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

/// Nodes go after their hosts, or the kubelets would register them again. After the timeout each gets one last try.
fn remove_nodes(
    observed: &Observed,
    membership: &Membership<'_>,
    plan: &mut Plan<MachinePool>,
) -> Option<String> {
    if !observed.is_cluster_staying() {
        return None;
    }
    let pool = &*observed.pool;
    let conditions = &mut plan.object.status.conditions;
    conditions.set(HOSTS_DELETED, Verdict::yes(HOSTS_DELETED), Stamp::new(&pool.metadata, observed.now));
    let began = conditions.get(HOSTS_DELETED)?.last_transition_time.0;
    let deadline = pool.spec.template.spec.deletion.node_deletion_deadline(began);
    let is_overdue = deadline.is_some_and(|deadline| deadline <= observed.now);
    if let Some(deadline) = deadline.filter(|_| !is_overdue) {
        plan.wake_by(deadline);
    }
    match &observed.nodes {
        Ok(_) => {
            let nodes = membership.nodes.iter().chain(&membership.former_nodes);
            for node in nodes.filter(|node| !is_anothers(node, pool)) {
                let write = Write::delete(&Node::KIND, &node.metadata).map(Write::in_workload);
                plan.write(if is_overdue { write.map(Write::best_effort) } else { write });
            }
            None
        }
        Err(outage) if is_overdue && outage.cause != Cause::Connecting => {
            plan.warn("FailedDeleteNode", format!("Nodes may be left behind. {}", outage.message));
            None
        }
        Err(outage) => Some(format!("The Nodes cannot be deleted yet. {}", outage.message)),
    }
}
