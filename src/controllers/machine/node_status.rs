//! What a Machine's conditions say about its Node.

use super::Observed;
use crate::api::conditions::{Reasons, Truth, Verdict};
use crate::api::names::condition::NODE_HEALTHY;
use crate::api::{Machine, MetaExt};
use crate::runtime::Plan;
use crate::workload::{Cause, Node, Outage};

pub(super) const NODE_READY: &str = "NodeReady";
pub(super) const READY: Reasons =
    Reasons { yes: "NodeReady", no: "NodeNotReady", unknown: "NodeReadyUnknown" };
const HEALTHY: Reasons = Reasons { yes: "NodeHealthy", no: "NodeNotHealthy", unknown: "NodeHealthyUnknown" };
const PRESSURES: [&str; 3] = ["MemoryPressure", "DiskPressure", "PIDPressure"];

/// NodeReady and NodeHealthy.
pub(super) fn verdicts(observed: &Observed, plan: &mut Plan<Machine>) -> [Verdict; 2] {
    if let Some(node) = observed.node() {
        let ready = || ("Node.Ready".to_owned(), reported(node, "Ready"));
        let pressures = PRESSURES.map(|name| (format!("Node.{name}"), reported(node, name).negated()));
        return [
            Verdict::all(READY, [ready()]),
            Verdict::all(HEALTHY, [ready()].into_iter().chain(pressures)),
        ];
    }
    let machine = &*observed.machine;
    let unknown = |message: String| Verdict::unknown("InspectionFailed").saying(message);
    let verdict = match (&observed.nodes, &machine.status.node_ref, &machine.spec.provider_id) {
        _ if observed.cluster.is_none() => {
            unknown(format!("Cluster {} does not exist", machine.spec.cluster_name))
        }
        (_, _, None) if machine.metadata.is_deleting() => {
            Verdict::unknown("NodeDoesNotExist").saying("No Node has joined")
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
                    Verdict::no("NodeDeleted").saying(format!("Node {} is gone", known.name))
                }
                (.., None) => unknown(format!("Waiting for a Node with provider ID {id}")),
            }
        }
    };
    [verdict.clone(), verdict]
}

fn reported(node: &Node, r#type: &str) -> Verdict {
    match node.condition(r#type) {
        Some(found) => Verdict { status: found.status, reason: found.reason.clone(), message: String::new() }
            .saying(&found.message),
        None => Verdict { status: Truth::Unknown, reason: "Not reported".to_owned(), message: String::new() },
    }
}

/// A lost connection is not lost capacity: what was last known stands through the grace period.
fn during_outage(observed: &Observed, outage: &Outage, plan: &mut Plan<Machine>) -> [Verdict; 2] {
    let status = &observed.machine.status;
    let is_worth_keeping = status.conditions.get(NODE_HEALTHY).is_some()
        && (status.node_ref.is_some() || outage.cause == Cause::Connecting);
    let grace_end = outage.grace_ends(observed.options.remote_conditions_grace_period, observed.now);
    if let Some(end) = grace_end.filter(|_| is_worth_keeping) {
        plan.wake_by(end);
        return [NODE_READY, NODE_HEALTHY].map(|r#type| status.conditions.verdict(r#type));
    }
    // The Cluster's RemoteConnectionProbe has the cause. Repeating it here would rewrite every Machine as it varies.
    let verdict = Verdict::unknown("ConnectionDown").saying("The cluster cannot be reached");
    [verdict.clone(), verdict]
}
