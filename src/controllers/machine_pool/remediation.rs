//! Deletes the Machines that a health check has marked, a few at a time. The provider then replaces the hosts.

use capstan_api::{IntOrPercent, IntOrString, Machine, MachinePool, MetaExt};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::{Observed, machines, status};
use crate::shared::disruption::{self, Cause, Permit};
use crate::shared::machine_summary;

/// On a pool: how many of its Machines are remediated at a time. Upstream's schema has no field for it.
const MAX_IN_FLIGHT: &str = "capstan.cluster.x-k8s.io/remediation-max-in-flight";
/// So that a pass ends well within its time limit.
const BATCH: usize = 50;

/// Returns why some Machines have to wait.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<MachinePool>) -> Option<String> {
    let mut due = machines::of_pool(observed);
    due.retain(|it| {
        machine_summary::needs_remediation(it)
            && !it.metadata.is_deleting()
            && !machines::has_lost_its_host(observed, it)
    });
    let remediation_readiness = observed.remediation_readiness?;
    if due.is_empty() || !machines::may_delete(observed) {
        return None;
    }
    // The newest is the least likely to run anything.
    due.sort_by(|a, b| b.metadata.creation_timestamp.cmp(&a.metadata.creation_timestamp));
    let request =
        |machine: &&Machine| disruption::request(observed.cluster.as_deref(), Cause::remediation_of(machine));
    // The Cluster's own conditions say why the gate is closed.
    let permits: Vec<Permit> = due.iter().map(request).collect::<Result<_, _>>().ok()?;
    let wait = match remediation_readiness.check(plan).and_then(|()| limit(observed)) {
        Ok(limit) => {
            let room = limit.saturating_sub(in_flight(observed));
            for (machine, permit) in due.iter().zip(permits).take(room.min(BATCH)) {
                plan.write_independently(permit.delete_machine(&machine.metadata));
            }
            if due.len() <= room {
                return None;
            }
            let message = format!(
                "The pool may be short of {limit} at a time, until a replacement has a Node. To allow more, set its \
                 annotation {MAX_IN_FLIGHT}"
            );
            Wait::new(WaitingFor::Machines, message)
        }
        Err(wait) => wait,
    };
    plan.wait(wait.reason, &wait);
    Some(wait.message)
}

fn limit(observed: &Observed) -> Result<usize, Wait> {
    let Some(text) = observed.pool.metadata.annotation(MAX_IN_FLIGHT) else { return Ok(1) };
    let given = text.parse().map_or_else(|_| IntOrString::String(text.to_owned()), IntOrString::Int);
    match IntOrPercent::parse(&given) {
        Ok(share) => Ok(share.rounded_up(desired(observed))),
        Err(problem) => {
            Err(Wait::new(WaitingFor::ValidSpec, format!("Annotation {MAX_IN_FLIGHT} {problem}")))
        }
    }
}

/// A remediation lasts until its replacement has a Node. Deleting a dead host takes seconds, so a limit on deletions
/// alone would still empty a pool before its provider had replaced anything.
fn in_flight(observed: &Observed) -> usize {
    let (leaving, staying): (Vec<&Machine>, Vec<&Machine>) =
        machines::of_pool(observed).into_iter().partition(|machine| machine.metadata.is_deleting());
    // A replacement that never joins is marked in its turn, and must not wait for itself.
    let present = staying
        .iter()
        .filter(|it| it.status.node_ref.is_some() || machine_summary::needs_remediation(it))
        .count();
    let being_deleted = leaving.iter().filter(|machine| machine_summary::needs_remediation(machine)).count();
    being_deleted.max(desired(observed).saturating_sub(present))
}

/// A provider's count falls with each host that it cannot replace, so it can raise the size but never lower it.
fn desired(observed: &Observed) -> usize {
    let reported = observed.provider().and_then(|provider| provider.fields.replicas);
    let reported = reported.filter(|_| status::is_scaled_externally(&observed.pool));
    let count = observed.pool.desired_replicas().max(reported.unwrap_or_default());
    count.try_into().unwrap_or_default()
}
