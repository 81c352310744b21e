//! The state of each host, from its Machine if it has one, and otherwise from its Node.

use std::collections::BTreeMap;

use capstan_api::conditions::{ConditionState, ConditionStatus};
use capstan_api::names::condition::{AVAILABLE, READY, UP_TO_DATE};
use capstan_api::{Machine, MachinePool, MetaExt, SignedDuration};
use capstan_runtime::Plan;
use capstan_workload::{Cause, Node};

use super::nodes::Membership;
use super::{Observed, machines};
use crate::shared::machine_summary;

pub(super) struct Hosts<'a> {
    /// What messages call one.
    pub noun: &'static str,
    pub all: Vec<Host<'a>>,
}

pub(super) struct Host<'a> {
    pub name: &'a str,
    pub ready: ConditionState,
    pub is_available: bool,
    pub up_to_date: ConditionState,
    pub is_leaving: bool,
    pub version: Option<&'a str>,
}

/// `None` while an outage is too short to count: a lost connection is not lost capacity.
pub(super) fn survey<'a>(
    observed: &'a Observed,
    membership: &Membership<'a>,
    plan: &mut Plan<MachinePool>,
) -> Option<Hosts<'a>> {
    let pool = &*observed.pool;
    let machines = machines::of_pool(observed);
    let (taken, unidentified) = machines::provider_ids(observed);
    let ids: Vec<&str> = membership.ids.iter().copied().filter(|id| !taken.contains(id)).collect();
    let has_only_machines =
        ids.len() <= unidentified && (observed.machine_kind().is_some() || !machines.is_empty());
    let mut others = if has_only_machines { Vec::new() } else { by_nodes(observed, membership, &ids, plan)? };
    if unidentified > 0 {
        // Any of these may be the host of a Machine that has no ID yet. Leaving out the best claims the least.
        others.sort_by_key(|host| (host.is_available, host.ready.is_true()));
        others.truncate(others.len().saturating_sub(unidentified));
    }
    let noun = match (machines.is_empty(), others.is_empty()) {
        (true, _) => "Node",
        (false, true) => "Machine",
        (false, false) => "Host",
    };
    let all = machines.into_iter().map(|machine| of_machine(pool, machine)).chain(others).collect();
    Some(Hosts { noun, all })
}

fn by_nodes<'a>(
    observed: &Observed,
    membership: &Membership<'a>,
    ids: &[&'a str],
    plan: &mut Plan<MachinePool>,
) -> Option<Vec<Host<'a>>> {
    if let Err(outage) = &observed.nodes {
        let is_worth_keeping =
            !observed.pool.status.node_refs.is_empty() || outage.cause == Cause::Connecting;
        if let Some(end) = outage.grace_ends(observed.grace_period, observed.now).filter(|_| is_worth_keeping)
        {
            plan.requeue_at(end);
            return None;
        }
        return Some(
            ids.iter().map(|id| unseen(id, "ConnectionDown", "The cluster cannot be reached")).collect(),
        );
    }
    // A host that has registered again under a new name has two Nodes for a while.
    let mut nodes = membership.nodes.clone();
    nodes.sort_by_key(|node| node.is_ready());
    let nodes: BTreeMap<&str, &Node> =
        nodes.into_iter().map(|node| (node.spec.provider_id.as_str(), node)).collect();
    let host = |id: &&'a str| match nodes.get(id) {
        Some(node) => Some(of_node(observed, node, plan)),
        None if membership.reported_ids.contains(id) => {
            Some(unseen(id, "NodeDoesNotExist", "Waiting for it to join"))
        }
        None => None,
    };
    Some(ids.iter().filter_map(host).collect())
}

fn unseen<'a>(name: &'a str, reason: &str, message: &str) -> Host<'a> {
    let verdict = ConditionState::unknown(reason).with_message(message);
    Host {
        name,
        ready: verdict.clone(),
        is_available: false,
        up_to_date: verdict,
        is_leaving: false,
        version: None,
    }
}

fn of_machine<'a>(pool: &MachinePool, machine: &'a Machine) -> Host<'a> {
    let info = machine.status.node_info.as_ref();
    let version = info.map(|info| info.kubelet_version.as_str()).filter(|version| !version.is_empty());
    let reported = machine_summary::verdict(machine, UP_TO_DATE);
    Host {
        name: machine.metadata.name(),
        ready: machine_summary::verdict(machine, READY),
        is_available: machine_summary::verdict(machine, AVAILABLE).is_true(),
        up_to_date: if reported.is_true() { up_to_date(pool, version) } else { reported },
        is_leaving: machine.metadata.is_deleting(),
        version,
    }
}

fn of_node<'a>(observed: &Observed, node: &'a Node, plan: &mut Plan<MachinePool>) -> Host<'a> {
    let condition = node.condition(READY);
    let ready = match condition {
        _ if node.metadata.is_deleting() => {
            ConditionState::no("Deleting").with_message("It is being deleted")
        }
        Some(found) if found.status == ConditionStatus::True => ConditionState::yes(READY),
        Some(found) => ConditionState { status: found.status, ..ConditionState::no("NotReady") }
            .with_message(&found.message),
        None => ConditionState::unknown("NotYetReported").with_message("Its kubelet has not reported yet"),
    };
    let seconds = observed.pool.spec.template.spec.min_ready_seconds.filter(|seconds| *seconds > 0);
    let since = condition.and_then(|found| found.last_transition_time.as_ref());
    let due = (since.zip(seconds))
        .and_then(|(since, seconds)| since.0.checked_add(SignedDuration::from_secs(seconds.into())).ok())
        .filter(|due| ready.is_true() && observed.now < *due);
    if let Some(due) = due {
        plan.requeue_at(due);
    }
    let version = node.kubelet_version();
    Host {
        name: node.metadata.name(),
        is_available: ready.is_true() && due.is_none(),
        ready,
        up_to_date: up_to_date(&observed.pool, version),
        is_leaving: node.metadata.is_deleting(),
        version,
    }
}

/// The version is all that the contract shows of a host's make-up. Managed services choose the patch release and add
/// a suffix, so a later patch of the same minor release counts.
fn up_to_date(pool: &MachinePool, running: Option<&str>) -> ConditionState {
    let Some((wanted, running)) = pool.spec.template.spec.version.as_deref().zip(running) else {
        return ConditionState::yes(UP_TO_DATE);
    };
    match release(wanted).zip(release(running)) {
        Some(((minor, patch), (running_minor, running_patch)))
            if minor != running_minor || running_patch < patch =>
        {
            ConditionState::no("NotUpToDate").with_message(format!("Version {running}, not {wanted}"))
        }
        _ => ConditionState::yes(UP_TO_DATE),
    }
}

/// `v1.34.3-eks-1` gives `([1, 34], 3)`. The patch may be left out.
fn release(version: &str) -> Option<([u32; 2], u32)> {
    let mut numbers =
        version.trim_start_matches('v').split(['-', '+']).next()?.split('.').map(|part| part.parse().ok());
    Some(([numbers.next()??, numbers.next()??], numbers.next().unwrap_or(Some(0))?))
}
