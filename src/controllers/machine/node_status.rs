//! Computes a Machine's NodeReady and NodeHealthy conditions.

use std::sync::Arc;

use capstan_api::conditions::{ConditionState, ConditionStatus, Reasons};
use capstan_api::names::condition::{NODE_HEALTHY, NODE_READY};
use capstan_api::{Machine, MetaExt, NODE_READY_UNKNOWN};
use capstan_runtime::Plan;
use capstan_workload::{Cause, Node, Outage};

use super::Observed;

pub(super) const READY: Reasons =
    Reasons { yes: "NodeReady", no: "NodeNotReady", unknown: NODE_READY_UNKNOWN };
const HEALTHY: Reasons = Reasons { yes: "NodeHealthy", no: "NodeNotHealthy", unknown: "NodeHealthyUnknown" };
const PRESSURES: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];

pub(super) struct NodeConditions {
    pub ready: ConditionState,
    pub healthy: ConditionState,
}

impl NodeConditions {
    fn both(state: ConditionState) -> Self {
        Self { ready: state.clone(), healthy: state }
    }
}

pub(super) fn conditions(observed: &Observed, plan: &mut Plan<Machine>) -> NodeConditions {
    if let Some(node) = observed.node() {
        let ready = || ("Node.Ready".to_owned(), node_condition(node, "Ready"));
        let pressures = PRESSURES.map(|name| (format!("Node.{name}"), node_condition(node, name).negated()));
        return NodeConditions {
            ready: ConditionState::all(READY, [ready()]),
            healthy: ConditionState::all(HEALTHY, [ready()].into_iter().chain(pressures)),
        };
    }
    let machine = &*observed.machine;
    let state = match (&machine.spec.provider_id, &observed.nodes) {
        _ if observed.cluster.is_none() => {
            inspection_failed(format!("Cluster {} does not exist", machine.spec.cluster_name))
        }
        (None, _) if machine.metadata.is_deleting() => {
            ConditionState::unknown("NodeDoesNotExist").with_message("No Node has joined")
        }
        (None, _) => inspection_failed(format!(
            "Waiting for {} to report a provider ID",
            machine.spec.infrastructure_ref.kind
        )),
        (Some(_), Err(outage)) => return during_outage(observed, outage, plan),
        (Some(id), Ok(nodes)) => node_not_found(observed, id, nodes),
    };
    NodeConditions::both(state)
}

/// Says why the Machine has no Node, although it has provider ID `id` and the workload cluster can be read.
fn node_not_found(observed: &Observed, id: &str, candidates: &[Arc<Node>]) -> ConditionState {
    if let Some(message) = observed.node_ambiguity() {
        inspection_failed(message)
    } else if let Some(other) = candidates.iter().find_map(|node| observed.other_owner_of(node)) {
        inspection_failed(format!("The Node with provider ID {id} belongs to Machine {other}"))
    } else if let Some(node_ref) = &observed.machine.status.node_ref {
        ConditionState::no("NodeDeleted").with_message(format!("Node {} is gone", node_ref.name))
    } else {
        inspection_failed(format!("Waiting for a Node with provider ID {id}"))
    }
}

fn inspection_failed(message: String) -> ConditionState {
    ConditionState::unknown("InspectionFailed").with_message(message)
}

fn node_condition(node: &Node, r#type: &str) -> ConditionState {
    match node.condition(r#type) {
        Some(found) => {
            ConditionState { status: found.status, reason: found.reason.clone(), message: String::new() }
                .with_message(&found.message)
        }
        None => ConditionState {
            status: ConditionStatus::Unknown,
            reason: "Not reported".to_owned(),
            message: String::new(),
        },
    }
}

/// Keeps the last known conditions during the grace period, because a lost connection does not mean that the Node is
/// down.
fn during_outage(observed: &Observed, outage: &Outage, plan: &mut Plan<Machine>) -> NodeConditions {
    let status = &observed.machine.status;
    let is_worth_keeping = status.conditions.get(NODE_HEALTHY).is_some()
        && (status.node_ref.is_some() || outage.cause == Cause::Connecting);
    let grace_end = outage.grace_ends(observed.options.remote_conditions_grace_period, observed.now);
    if let Some(end) = grace_end.filter(|_| is_worth_keeping) {
        plan.requeue_at(end);
        return NodeConditions {
            ready: status.conditions.state(NODE_READY),
            healthy: status.conditions.state(NODE_HEALTHY),
        };
    }
    // The Cluster's RemoteConnectionProbe condition gives the cause. Repeating it here would rewrite every Machine
    // whenever its wording changes.
    NodeConditions::both(
        ConditionState::unknown("ConnectionDown").with_message("The cluster cannot be reached"),
    )
}
