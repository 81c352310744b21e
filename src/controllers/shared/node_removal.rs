//! Deletes the Nodes whose hosts are gone, and gives up after the Node deletion timeout.

use capstan_api::conditions::{ConditionState, Conditions, ObservedAt};
use capstan_api::{MachineDeletion, Resource, Timestamp};
use capstan_runtime::{Plan, Write};
use capstan_workload::{Cause, Node, Outage};

/// This condition is True once the hosts are gone. The timeout is counted from its transition time.
const HOSTS_DELETED: &str = "HostsDeleted";

/// Call this only after the hosts are deleted, or their kubelets would register the Nodes again. After the timeout,
/// each Node gets one last attempt, whose failure is ignored.
///
/// `nodes` is an error if the workload cluster cannot be read. The result is then a message that says why the caller
/// has to wait, until the timeout has passed and the attempt to connect has ended.
pub fn remove<K: Resource>(
    plan: &mut Plan<K>,
    conditions: fn(&mut K) -> &mut Conditions,
    nodes: Result<Vec<&Node>, &Outage>,
    settings: &MachineDeletion,
    now: Timestamp,
) -> Option<String> {
    let observed_at = ObservedAt::new(plan.object.meta(), now);
    let conditions = conditions(&mut plan.object);
    conditions.set(HOSTS_DELETED, ConditionState::yes(HOSTS_DELETED), observed_at);
    let deadline = settings.node_deletion_deadline(conditions.get(HOSTS_DELETED)?.last_transition_time.0);
    let is_overdue = deadline.is_some_and(|deadline| deadline <= now);
    if let Some(deadline) = deadline.filter(|_| !is_overdue) {
        plan.requeue_at(deadline);
    }
    match nodes {
        Ok(nodes) => {
            for node in nodes {
                let write = Write::delete(&Node::KIND, &node.metadata).map(Write::in_workload);
                plan.write(if is_overdue { write.map(Write::best_effort) } else { write });
            }
            None
        }
        Err(outage) if is_overdue && outage.cause != Cause::Connecting => {
            plan.warning_event("FailedDeleteNode", format!("Nodes may be left behind. {}", outage.message));
            None
        }
        Err(outage) => Some(format!("Nodes cannot be deleted yet. {}", outage.message)),
    }
}
