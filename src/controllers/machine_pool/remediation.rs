//! Deletes the Machines that a health check has marked, a few at a time. The provider then replaces the hosts.

use super::{Observed, machines, status};
use crate::api::{IntOrString, Machine, MachinePool, MetaExt, Share};
use crate::controllers::disruption::{Reason, delete_machine};
use crate::controllers::rollup;
use crate::runtime::{Hold, Plan, WaitingFor};

/// On a pool: how many of its Machines are remediated at a time. Upstream's schema has no field for it.
const MAX_IN_FLIGHT: &str = "capstan.cluster.x-k8s.io/remediation-max-in-flight";
/// So that a pass ends well within its time limit.
const BATCH: usize = 50;

/// Returns why some Machines have to wait.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<MachinePool>) -> Option<String> {
    let mut due = machines::of_pool(observed);
    due.retain(|it| {
        rollup::is_condemned(it) && !it.metadata.is_deleting() && !machines::has_lost_its_host(observed, it)
    });
    let clearance = observed.clearance?;
    if due.is_empty() || !machines::may_delete(observed) {
        return None;
    }
    let hold = match clearance.check(plan).and_then(|()| limit(observed)) {
        Ok(limit) => {
            let room = limit.saturating_sub(in_flight(observed));
            // The newest is the least likely to run anything.
            due.sort_by(|a, b| b.metadata.creation_timestamp.cmp(&a.metadata.creation_timestamp));
            for machine in due.iter().take(room.min(BATCH)) {
                plan.write_apart(delete_machine(&machine.metadata, Reason::Remediation));
            }
            if due.len() <= room {
                return None;
            }
            let message = format!(
                "The pool may be short of {limit} at a time, until a replacement has a Node. To allow more, set its \
                 annotation {MAX_IN_FLIGHT}"
            );
            Hold::new(WaitingFor::Machines, message)
        }
        Err(hold) => hold,
    };
    plan.wait(hold.reason, &hold);
    Some(hold.message)
}

fn limit(observed: &Observed) -> Result<usize, Hold> {
    let Some(text) = observed.pool.metadata.annotation(MAX_IN_FLIGHT) else { return Ok(1) };
    let given = text.parse().map_or_else(|_| IntOrString::String(text.to_owned()), IntOrString::Int);
    match Share::parse(&given) {
        Ok(share) => Ok(share.rounded_up(desired(observed))),
        Err(problem) => {
            Err(Hold::new(WaitingFor::ValidSpec, format!("Annotation {MAX_IN_FLIGHT} {problem}")))
        }
    }
}

/// A remediation lasts until its replacement has a Node. Deleting a dead host takes seconds, so a limit on deletions
/// alone would still empty a pool before its provider had replaced anything.
fn in_flight(observed: &Observed) -> usize {
    let (leaving, staying): (Vec<&Machine>, Vec<&Machine>) =
        machines::of_pool(observed).into_iter().partition(|machine| machine.metadata.is_deleting());
    // A replacement that never joins is marked in its turn, and must not wait for itself.
    let present =
        staying.iter().filter(|it| it.status.node_ref.is_some() || rollup::is_condemned(it)).count();
    let being_deleted = leaving.iter().filter(|machine| rollup::is_condemned(machine)).count();
    being_deleted.max(desired(observed).saturating_sub(present))
}

/// A provider's count falls with each host that it cannot replace, so it can raise the size but never lower it.
fn desired(observed: &Observed) -> usize {
    let reported = observed.provider().and_then(|provider| provider.fields.replicas);
    let reported = reported.filter(|_| status::is_scaled_externally(&observed.pool));
    let count = observed.pool.desired_replicas().max(reported.unwrap_or_default());
    count.try_into().unwrap_or_default()
}
