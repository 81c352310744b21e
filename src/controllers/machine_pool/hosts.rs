//! Computes the state of each of a pool's hosts for its status: from the host's Machine if it has one, and otherwise
//! from its Node.

use std::collections::BTreeMap;

use capstan_api::conditions::{ConditionState, ConditionStatus};
use capstan_api::names::condition::{AVAILABLE, READY, UP_TO_DATE};
use capstan_api::{Machine, MachinePool, MetaExt, SignedDuration};
use capstan_runtime::Plan;
use capstan_workload::{Cause, Node};

use super::membership::Membership;
use super::{Observed, machines};
use crate::shared::machine_summary;

pub(super) struct Hosts<'a> {
    /// The word that condition messages use for a host: "Machine", "Node", or "Host" for a mix of both.
    pub noun: &'static str,
    pub all: Vec<Host<'a>>,
}

pub(super) struct Host<'a> {
    pub name: &'a str,
    pub ready: ConditionState,
    pub is_available: bool,
    pub up_to_date: ConditionState,
    pub is_deleting: bool,
    pub version: Option<&'a str>,
}

/// Returns `None` if Nodes are needed and the workload cluster is unreachable, until the grace period ends. A lost
/// connection does not mean that the hosts are down, so the caller keeps the last known status.
pub(super) fn assess<'a>(
    observed: &'a Observed,
    membership: &Membership<'a>,
    plan: &mut Plan<MachinePool>,
) -> Option<Hosts<'a>> {
    let pool = &*observed.pool;
    let machines = machines::of_pool(observed);
    let (ids_with_machine, machines_without_id) = machines::provider_ids(observed);
    let ids_without_machine: Vec<&str> =
        membership.ids.iter().copied().filter(|id| !ids_with_machine.contains(id)).collect();
    // Nodes are not needed if Machines that have no provider ID yet can account for all the remaining IDs.
    let has_only_machines = ids_without_machine.len() <= machines_without_id
        && (observed.machine_kind().is_some() || !machines.is_empty());
    let mut without_machine = if has_only_machines {
        Vec::new()
    } else {
        hosts_from_nodes(observed, membership, &ids_without_machine, plan)?
    };
    if machines_without_id > 0 {
        // Any of these may be the host of a Machine that has no provider ID yet, and must not be counted twice. The
        // healthiest are left out, so that the counts are never too high.
        without_machine.sort_by_key(|host| (host.is_available, host.ready.is_true()));
        without_machine.truncate(without_machine.len().saturating_sub(machines_without_id));
    }
    let noun = match (machines.is_empty(), without_machine.is_empty()) {
        (true, _) => "Node",
        (false, true) => "Machine",
        (false, false) => "Host",
    };
    let all = machines.into_iter().map(|machine| of_machine(pool, machine)).chain(without_machine).collect();
    Some(Hosts { noun, all })
}

/// The hosts that have no Machines. Returns `None` in the same case as [`assess`].
fn hosts_from_nodes<'a>(
    observed: &Observed,
    membership: &Membership<'a>,
    ids_without_machine: &[&'a str],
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
            ids_without_machine
                .iter()
                .map(|id| unknown_host(id, "ConnectionDown", "The cluster cannot be reached"))
                .collect(),
        );
    }
    // A host that has registered again under a new name has two Nodes for a while. A Ready one is sorted last, so that
    // it stays in the map.
    let mut nodes = membership.nodes.clone();
    nodes.sort_by_key(|node| node.is_ready());
    let nodes: BTreeMap<&str, &Node> =
        nodes.into_iter().map(|node| (node.spec.provider_id.as_str(), node)).collect();
    let host = |id: &&'a str| match nodes.get(id) {
        Some(node) => Some(of_node(observed, node, plan)),
        None if membership.reported_ids.contains(id) => {
            Some(unknown_host(id, "NodeDoesNotExist", "Waiting for the Node to join"))
        }
        None => None,
    };
    Some(ids_without_machine.iter().filter_map(host).collect())
}

fn unknown_host<'a>(name: &'a str, reason: &str, message: &str) -> Host<'a> {
    let state = ConditionState::unknown(reason).with_message(message);
    Host {
        name,
        ready: state.clone(),
        is_available: false,
        up_to_date: state,
        is_deleting: false,
        version: None,
    }
}

fn of_machine<'a>(pool: &MachinePool, machine: &'a Machine) -> Host<'a> {
    let info = machine.status.node_info.as_ref();
    let version = info.map(|info| info.kubelet_version.as_str()).filter(|version| !version.is_empty());
    let reported = machine_summary::condition_state(machine, UP_TO_DATE);
    Host {
        name: machine.metadata.name(),
        ready: machine_summary::condition_state(machine, READY),
        is_available: machine_summary::condition_state(machine, AVAILABLE).is_true(),
        up_to_date: if reported.is_true() { up_to_date(pool, version) } else { reported },
        is_deleting: machine.metadata.is_deleting(),
        version,
    }
}

fn of_node<'a>(observed: &Observed, node: &'a Node, plan: &mut Plan<MachinePool>) -> Host<'a> {
    let condition = node.condition(READY);
    let ready = match condition {
        _ if node.metadata.is_deleting() => {
            ConditionState::no("Deleting").with_message("The Node is being deleted")
        }
        Some(found) if found.status == ConditionStatus::True => ConditionState::yes(READY),
        Some(found) => ConditionState { status: found.status, ..ConditionState::no("NotReady") }
            .with_message(&found.message),
        None => ConditionState::unknown("NotYetReported").with_message("Its kubelet has not reported yet"),
    };
    let seconds = observed.pool.spec.template.spec.min_ready_seconds.filter(|seconds| *seconds > 0);
    let since = condition.and_then(|found| found.last_transition_time.as_ref());
    let available_at = (since.zip(seconds))
        .and_then(|(since, seconds)| since.0.checked_add(SignedDuration::from_secs(seconds.into())).ok())
        .filter(|available_at| ready.is_true() && observed.now < *available_at);
    if let Some(available_at) = available_at {
        plan.requeue_at(available_at);
    }
    let version = node.kubelet_version();
    Host {
        name: node.metadata.name(),
        is_available: ready.is_true() && available_at.is_none(),
        ready,
        up_to_date: up_to_date(&observed.pool, version),
        is_deleting: node.metadata.is_deleting(),
        version,
    }
}

/// Compares only the version, because the provider contract shows nothing else of a host's configuration. Managed
/// services choose the patch release and add a suffix, so a later patch of the same minor release counts as up to date.
fn up_to_date(pool: &MachinePool, running: Option<&str>) -> ConditionState {
    let Some((desired, running)) = pool.spec.template.spec.version.as_deref().zip(running) else {
        return ConditionState::yes(UP_TO_DATE);
    };
    match parse_version(desired).zip(parse_version(running)) {
        Some(((minor, patch), (running_minor, running_patch)))
            if minor != running_minor || running_patch < patch =>
        {
            ConditionState::no("NotUpToDate").with_message(format!("Version {running}, not {desired}"))
        }
        _ => ConditionState::yes(UP_TO_DATE),
    }
}

/// Parses `v1.34.3-eks-1` as `([1, 34], 3)`. A missing patch number counts as 0.
fn parse_version(version: &str) -> Option<([u32; 2], u32)> {
    let mut numbers =
        version.trim_start_matches('v').split(['-', '+']).next()?.split('.').map(|part| part.parse().ok());
    Some(([numbers.next()??, numbers.next()??], numbers.next().unwrap_or(Some(0))?))
}
