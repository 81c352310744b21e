//! What a Machine's conditions say about its Node.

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

/// NodeReady and NodeHealthy.
pub(super) fn verdicts(observed: &Observed, plan: &mut Plan<Machine>) -> [ConditionState; 2] {
    if let Some(node) = observed.node() {
        let ready = || ("Node.Ready".to_owned(), reported(node, "Ready"));
        let pressures = PRESSURES.map(|name| (format!("Node.{name}"), reported(node, name).negated()));
        return [
            ConditionState::all(READY, [ready()]),
            ConditionState::all(HEALTHY, [ready()].into_iter().chain(pressures)),
        ];
    }
    let machine = &*observed.machine;
    let unknown = |message: String| ConditionState::unknown("InspectionFailed").with_message(message);
    let verdict = match (&observed.nodes, &machine.status.node_ref, &machine.spec.provider_id) {
        _ if observed.cluster.is_none() => {
            unknown(format!("Cluster {} does not exist", machine.spec.cluster_name))
        }
        (_, _, None) if machine.metadata.is_deleting() => {
            ConditionState::unknown("NodeDoesNotExist").with_message("No Node has joined")
        }
        (_, _, None) => {
            unknown(format!("Waiting for {} to report a provider ID", machine.spec.infrastructure_ref.kind))
        }
        (Err(outage), ..) => return during_outage(observed, outage, plan),
        (Ok(nodes), known, Some(id)) => {
            match (observed.doubt(), nodes.iter().find_map(|node| observed.rival(node)), known) {
                (Some(doubt), ..) => unknown(doubt),
                (_, Some(rival), _) => {
                    unknown(format!("The Node with provider ID {id} belongs to Machine {rival}"))
                }
                (.., Some(known)) => {
                    ConditionState::no("NodeDeleted").with_message(format!("Node {} is gone", known.name))
                }
                (.., None) => unknown(format!("Waiting for a Node with provider ID {id}")),
            }
        }
    };
    [verdict.clone(), verdict]
}

fn reported(node: &Node, r#type: &str) -> ConditionState {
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

/// A lost connection is not lost capacity: what was last known stands through the grace period.
fn during_outage(observed: &Observed, outage: &Outage, plan: &mut Plan<Machine>) -> [ConditionState; 2] {
    let status = &observed.machine.status;
    let is_worth_keeping = status.conditions.get(NODE_HEALTHY).is_some()
        && (status.node_ref.is_some() || outage.cause == Cause::Connecting);
    let grace_end = outage.grace_ends(observed.options.remote_conditions_grace_period, observed.now);
    if let Some(end) = grace_end.filter(|_| is_worth_keeping) {
        plan.requeue_at(end);
        return [NODE_READY, NODE_HEALTHY].map(|r#type| status.conditions.state(r#type));
    }
    // The Cluster's RemoteConnectionProbe has the cause. Repeating it here would rewrite every Machine as it varies.
    let verdict = ConditionState::unknown("ConnectionDown").with_message("The cluster cannot be reached");
    [verdict.clone(), verdict]
}
