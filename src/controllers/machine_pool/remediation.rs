//! Deletes the Machines that a health check has marked, a few at a time. The provider then replaces the hosts.

use capstan_api::{IntOrPercent, IntOrString, Machine, MachinePool, MetaExt};
use capstan_runtime::{Plan, Wait, WaitingFor};

use super::{Observed, machines, status};
use crate::shared::disruption::{self, Cause, Permit};
use crate::shared::machine_summary;

/// A MachinePool annotation that says how many of its Machines are remediated at a time. Upstream's schema has no field
/// for that.
const MAX_IN_FLIGHT: &str = "capstan.cluster.x-k8s.io/remediation-max-in-flight";
/// The most Machines that one reconcile deletes, so that it ends well within its time limit.
const MAX_DELETIONS_PER_RECONCILE: usize = 50;

/// Returns a message if some Machines have to wait, for the Remediating condition.
pub(super) fn plan(observed: &Observed, plan: &mut Plan<MachinePool>) -> Option<String> {
    let mut unhealthy = machines::of_pool(observed);
    unhealthy.retain(|machine| {
        machine_summary::needs_remediation(machine)
            && !machine.metadata.is_deleting()
            && !machines::has_lost_its_host(observed, machine)
    });
    let remediation_readiness = observed.remediation_readiness?;
    if unhealthy.is_empty() || !machines::may_delete(observed) {
        return None;
    }
    // The newest Machine goes first, because it is the least likely to run anything.
    unhealthy.sort_by(|a, b| b.metadata.creation_timestamp.cmp(&a.metadata.creation_timestamp));
    let request =
        |machine: &&Machine| disruption::request(observed.cluster.as_deref(), Cause::remediation_of(machine));
    // If the disruption gate refuses, no message is needed here, because the Cluster's conditions give the reason.
    let permits: Vec<Permit> = unhealthy.iter().map(request).collect::<Result<_, _>>().ok()?;
    let wait = match remediation_readiness.check(plan).and_then(|()| max_in_flight(observed)) {
        Ok(limit) => {
            let allowed_now = limit.saturating_sub(in_flight(observed));
            for (machine, permit) in
                unhealthy.iter().zip(permits).take(allowed_now.min(MAX_DELETIONS_PER_RECONCILE))
            {
                plan.add_write_chain(permit.delete_machine(&machine.metadata));
            }
            if unhealthy.len() <= allowed_now {
                return None;
            }
            let message = format!(
                "The limit on remediations at a time is {limit}, and each lasts until its replacement has a Node. To \
                 allow more, set the pool's annotation {MAX_IN_FLIGHT}"
            );
            Wait::new(WaitingFor::Machines, message)
        }
        Err(wait) => wait,
    };
    plan.wait(wait.reason, &wait);
    Some(wait.message)
}

fn max_in_flight(observed: &Observed) -> Result<usize, Wait> {
    let Some(text) = observed.pool.metadata.annotation(MAX_IN_FLIGHT) else { return Ok(1) };
    let given = text.parse().map_or_else(|_| IntOrString::String(text.to_owned()), IntOrString::Int);
    match IntOrPercent::parse(&given) {
        Ok(limit) => Ok(limit.rounded_up(desired_size(observed))),
        Err(problem) => {
            Err(Wait::new(WaitingFor::ValidSpec, format!("Annotation {MAX_IN_FLIGHT} {problem}")))
        }
    }
}

/// The number of remediations that are under way. A remediation lasts until its replacement has a Node. Deleting a dead
/// host takes only seconds, so a limit on deletions alone would still empty a pool before its provider had replaced
/// anything.
fn in_flight(observed: &Observed) -> usize {
    let (deleting, others): (Vec<&Machine>, Vec<&Machine>) =
        machines::of_pool(observed).into_iter().partition(|machine| machine.metadata.is_deleting());
    // A marked Machine counts as present even with no Node. Otherwise a replacement that never joins would block its
    // own remediation.
    let present = others
        .iter()
        .filter(|machine| machine.status.node_ref.is_some() || machine_summary::needs_remediation(machine))
        .count();
    let being_deleted = deleting.iter().filter(|machine| machine_summary::needs_remediation(machine)).count();
    being_deleted.max(desired_size(observed).saturating_sub(present))
}

/// The size that the pool should have. In a pool that is scaled externally, the provider's count may raise that size
/// but never lower it, because the count also falls with each host that the provider cannot replace.
fn desired_size(observed: &Observed) -> usize {
    let reported = observed.infra_pool().and_then(|provider| provider.fields.replicas);
    let reported = reported.filter(|_| status::is_scaled_externally(&observed.pool));
    let count = observed.pool.desired_replicas().max(reported.unwrap_or_default());
    count.try_into().unwrap_or_default()
}
