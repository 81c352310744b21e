//! Cordons a Node and evicts its Pods, a few in each reconcile.
//!
//! Only the API server enforces PodDisruptionBudgets. They are read here to name the one that blocks a Pod, and to
//! retry as soon as it allows a disruption. A Pod that a budget blocks is tried anyway, because some operators move a
//! workload when they see that its eviction was refused.

use capstan_api::conditions::{ConditionState, Reasons};
use capstan_api::{Machine, MetaExt, Resource, SignedDuration, Timestamp};
use capstan_runtime::{EvictionAttempt, Plan, Precondition, Write};
use capstan_workload::{DaemonSet, Node, Pod};

use super::budgets::{BudgetPredictor, Prediction};
use super::rules::{self, DrainAction, NodePods};
use crate::machine::Observed;

/// This keeps a reconcile short, even when a hundred drains share the cluster's rate limit or its webhooks are slow.
/// Each answer to an eviction triggers the next reconcile.
const EVICTIONS_PER_RECONCILE: usize = 5;
/// The delay before an eviction is retried: after the first attempt, after the second, and after each later one.
const RETRY_SECONDS: [i64; 3] = [5, 10, 20];
const UNREACHABLE_GRACE_SECONDS: i64 = 1;
/// How long the drain waits for a deleted Pod on an unreachable Node, before it ignores the Pod.
const UNREACHABLE_POD_TIMEOUT: SignedDuration = SignedDuration::from_secs(2);

// Infrastructure providers test with Cluster API's end-to-end suite, which looks for these phrases in the condition.
const TERMINATING: &str = "deletionTimestamp set, but still not removed from the Node";
const COMPLETING: &str = "waiting for completion";
const EVICTED_LATER: &str =
    "After above Pods have been removed from the Node, the following Pods will be evicted";
const MAX_NAMED_PODS: usize = 3;

/// Returns a message that says what the drain is waiting for, or `None` once the Node is drained.
pub(super) fn plan(observed: &Observed, node: &Node, plan: &mut Plan<Machine>) -> Option<String> {
    let name = node.metadata.name();
    if !node.spec.unschedulable {
        let mut cordoned = node.clone();
        cordoned.spec.unschedulable = true;
        plan.write(Write::edit(node, &cordoned).map(Write::in_workload));
        return Some(format!("Cordoning Node {name}"));
    }
    let Some(node_pods) = &observed.node_contents.node_pods else {
        return Some(observed.node_contents.wait_for_reading(observed.now, plan));
    };
    let progress = assess(observed, node, node_pods);
    if progress.is_over() {
        if node_pods.has_no_eviction_api {
            plan.normal_event(
                "DrainSkipped",
                format!("Node {name} is not drained, as its cluster serves no Eviction API"),
            );
        }
        return None;
    }
    plan.write_all(progress.writes.into_iter().map(Write::in_workload));
    for deadline in progress.deadlines {
        plan.requeue_at(deadline);
    }
    let pods = progress.remaining.iter().map(|(pod, state)| (pod.as_str(), state.clone()));
    let mut message = format!(
        "Draining Node {name}:\n{}",
        ConditionState::all_objects(Reasons::READY, "Pod", pods).message
    );
    if !progress.later.is_empty() {
        let mut later = progress.later;
        later.sort();
        let named: Vec<&str> = later.iter().take(MAX_NAMED_PODS).map(|(_, pod)| pod.as_str()).collect();
        let rest = if later.len() > named.len() { " and more" } else { "" };
        message.push_str(&format!("\n{EVICTED_LATER}: {}{rest}", named.join(", ")));
    }
    Some(message)
}

/// How far a drain has come, and the evictions to send next.
#[derive(Default)]
pub(super) struct DrainProgress {
    pub writes: Vec<Write>,
    deadlines: Vec<Timestamp>,
    /// The Pods that the drain is waiting for, by key. A stuck Pod has the status False, so that the message lists it
    /// first.
    remaining: Vec<(String, ConditionState)>,
    /// The Pods that are evicted only after the remaining ones are gone, each with its drain order.
    later: Vec<(Option<i32>, String)>,
}

impl DrainProgress {
    pub(super) fn is_over(&self) -> bool {
        self.remaining.is_empty()
    }

    fn stuck(&mut self, pod: &Pod, why: impl Into<String>) {
        self.remaining.push((pod.metadata.key().to_string(), ConditionState::no("Stuck").with_message(why)));
    }

    fn pending(&mut self, pod: &Pod, what: &str) {
        self.remaining
            .push((pod.metadata.key().to_string(), ConditionState::unknown("Pending").with_message(what)));
    }
}

pub(super) fn assess(observed: &Observed, node: &Node, node_pods: &NodePods) -> DrainProgress {
    let mut progress = DrainProgress::default();
    if node_pods.has_no_eviction_api {
        return progress;
    }
    let mut awaited: Vec<(&Pod, DrainAction)> = Vec::new();
    for pod in &node_pods.pods {
        let drain_action = node_pods.drain_action(observed, pod);
        let ignored_from = ignore_time(pod).filter(|_| node.is_unreachable());
        let is_done = drain_action == DrainAction::Skip
            || (drain_action == DrainAction::WaitCompleted && pod.is_finished());
        if !is_done && ignored_from.is_none_or(|time| observed.now < time) {
            progress.deadlines.extend(ignored_from);
            awaited.push((pod, drain_action));
        }
    }

    // A Pod whose drain order is unknown may have to go before all the others, so it gets `None`, which sorts first.
    let order = |drain_action: &DrainAction| match drain_action {
        DrainAction::Undecided(_) => None,
        DrainAction::Evict(order) => Some(*order),
        _ => Some(0),
    };
    let current_order = awaited.iter().map(|(_, drain_action)| order(drain_action)).min();
    let mut evictable = Vec::new();
    for (pod, drain_action) in awaited {
        match drain_action {
            DrainAction::Undecided(why) => progress.stuck(pod, why),
            _ if pod.metadata.is_deleting() => progress.pending(pod, TERMINATING),
            DrainAction::WaitCompleted => progress.pending(pod, COMPLETING),
            _ if Some(order(&drain_action)) == current_order => evictable.push(pod),
            _ => progress.later.push((order(&drain_action), pod.metadata.key().to_string())),
        }
    }
    evict(observed.now, node, node_pods, evictable, &mut progress);
    progress
}

/// Records the state of each of `pods`, and plans the evictions that are due.
fn evict(now: Timestamp, node: &Node, node_pods: &NodePods, pods: Vec<&Pod>, progress: &mut DrainProgress) {
    let mut budgets = BudgetPredictor::new(node_pods);
    let mut due = Vec::new();
    for pod in pods {
        let attempt = node_pods.attempts.get(pod.metadata.uid());
        let prediction = budgets.predict(pod);
        // An attempt with no refusal was accepted. A refusal is shown only while the budget is as it was then.
        match (&prediction, attempt.map(|attempt| &attempt.refusal)) {
            (_, Some(None)) => progress.pending(pod, "being evicted"),
            (Prediction::Blocked(why), _) => progress.stuck(pod, why),
            (Prediction::Allowed { budget_version }, Some(Some(refusal)))
                if attempt.is_some_and(|attempt| attempt.budget_version.as_ref() == Some(budget_version)) =>
            {
                progress.stuck(pod, format!("eviction refused: {refusal}"));
            }
            _ => progress.pending(pod, "being evicted"),
        }
        let budget_version = match prediction {
            Prediction::Allowed { budget_version } => Some(budget_version),
            Prediction::Blocked(_) => None,
        };
        match attempt.and_then(|attempt| retry_time(attempt, budget_version.as_ref())) {
            Some(time) if now < time => progress.deadlines.push(time),
            _ => due.push((pod, budget_version, attempt.map(|attempt| attempt.at))),
        }
    }

    // Evictions that should succeed go first, and among them the one that was tried longest ago, so that refused Pods
    // cannot starve the others.
    due.sort_by_key(|(_, budget_version, tried)| (budget_version.is_none(), *tried));
    let grace = node.is_unreachable().then_some(UNREACHABLE_GRACE_SECONDS);
    for (pod, budget_version, _) in due.into_iter().take(EVICTIONS_PER_RECONCILE) {
        // A DaemonSet's Pod is evicted only if the DaemonSet is gone, which the API server must confirm.
        let daemon_set_is_gone =
            rules::daemon_set_of(pod).map(|key| Precondition::absent_in_workload(&DaemonSet::KIND, key));
        progress.writes.push(Write::evict(pod, grace, budget_version).requiring(daemon_set_is_gone));
    }
}

/// When to try the eviction again. Returns `None` for at once, which is the case if the eviction was refused, and the
/// budget has changed since and now allows it.
fn retry_time(attempt: &EvictionAttempt, budget_version: Option<&String>) -> Option<Timestamp> {
    if attempt.refusal.is_some()
        && budget_version.is_some()
        && budget_version != attempt.budget_version.as_ref()
    {
        return None;
    }
    let seconds = RETRY_SECONDS.iter().take(attempt.count as usize).next_back()?;
    attempt.at.checked_add(SignedDuration::from_secs(*seconds)).ok()
}

/// When the drain stops waiting for a deleted Pod on an unreachable Node. The deletion timestamp is the end of the
/// Pod's grace period, which a dead kubelet will not use, so this counts from the start of that period.
fn ignore_time(pod: &Pod) -> Option<Timestamp> {
    let grace = SignedDuration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or_default());
    let end = pod.metadata.deletion_timestamp.as_ref()?.0;
    end.checked_sub(grace).unwrap_or(end).checked_add(UNREACHABLE_POD_TIMEOUT).ok()
}
