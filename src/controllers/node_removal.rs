//! Deletes the Nodes of hosts that are gone, for a bounded time.

use crate::api::conditions::{Conditions, Stamp, Verdict};
use crate::api::{MachineDeletion, Resource, Timestamp};
use crate::runtime::{Plan, Write};
use crate::workload::{Cause, Node, Outage};

/// True from when the hosts are gone. Its transition time starts the clock.
const HOSTS_DELETED: &str = "HostsDeleted";

/// Nodes go after their hosts, or the kubelets would register them again. After the timeout each gets one last try.
/// Until then, returns what the wait is for.
pub fn remove<K: Resource>(
    plan: &mut Plan<K>,
    conditions: fn(&mut K) -> &mut Conditions,
    nodes: Result<Vec<&Node>, &Outage>,
    settings: &MachineDeletion,
    now: Timestamp,
) -> Option<String> {
    let stamp = Stamp::new(plan.object.meta(), now);
    let conditions = conditions(&mut plan.object);
    conditions.set(HOSTS_DELETED, Verdict::yes(HOSTS_DELETED), stamp);
    let deadline = settings.node_deletion_deadline(conditions.get(HOSTS_DELETED)?.last_transition_time.0);
    let is_overdue = deadline.is_some_and(|deadline| deadline <= now);
    if let Some(deadline) = deadline.filter(|_| !is_overdue) {
        plan.wake_by(deadline);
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
            plan.warn("FailedDeleteNode", format!("Nodes may be left behind. {}", outage.message));
            None
        }
        Err(outage) => Some(format!("Nodes cannot be deleted yet. {}", outage.message)),
    }
}
