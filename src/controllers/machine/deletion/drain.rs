//! Cordons a Node and evicts its Pods, a few in each pass.
//!
//! Only the API server enforces budgets. They are read here to name the one in the way, and to try again the moment
//! it gives way. A Pod that a budget holds is tried all the same, because some operators move a workload when they
//! see its eviction refused.

use std::collections::HashMap;

use capstan_api::conditions::{ConditionState, Reasons, name_some};
use capstan_api::{Key, Machine, MetaExt, Resource, SignedDuration, Timestamp};
use capstan_runtime::{Attempt, Plan, Precondition, Write};
use capstan_workload::{DaemonSet, Node, Pod, PodDisruptionBudget};

use super::rules::{self, Occupants, Treatment};
use crate::machine::Observed;

/// Keeps a pass short, also when a hundred drains share the cluster's rate limit or its webhooks are slow. Each
/// answer starts the next pass.
const EVICTIONS_PER_PASS: usize = 5;
/// After the first try, the second, and all later ones.
const RETRY_SECONDS: [i64; 3] = [5, 10, 20];
const UNREACHABLE_GRACE_SECONDS: i64 = 1;
/// How long a Pod of an unreachable Node is given to go.
const UNREACHABLE_PATIENCE: SignedDuration = SignedDuration::from_secs(2);

// Infrastructure providers test with Cluster API's end-to-end suite, which looks for these phrases in the condition.
const TERMINATING: &str = "deletionTimestamp set, but still not removed from the Node";
const COMPLETING: &str = "waiting for completion";
const EVICTED_LATER: &str =
    "After above Pods have been removed from the Node, the following Pods will be evicted";
/// The Eviction API's own words.
const BUDGET_EXHAUSTED: &str = "cannot evict pod as it would violate the pod's disruption budget";
const MAX_NAMED_PODS: usize = 3;

/// Until the Node is drained, returns what is in the way.
pub(super) fn plan(observed: &Observed, node: &Node, plan: &mut Plan<Machine>) -> Option<String> {
    let name = node.metadata.name();
    if !node.spec.unschedulable {
        let mut cordoned = node.clone();
        cordoned.spec.unschedulable = true;
        plan.write(Write::edit(node, &cordoned).map(Write::in_workload));
        return Some(format!("Cordoning Node {name}"));
    }
    let Some(occupants) = &observed.evacuation.occupants else {
        return Some(observed.evacuation.wait_for_reading(observed.now, plan));
    };
    let progress = assess(observed, node, occupants);
    if progress.is_over() {
        if occupants.cannot_be_evicted {
            plan.normal_event(
                "DrainSkipped",
                format!("Node {name} is not drained, as its cluster serves no Eviction API"),
            );
        }
        return None;
    }
    plan.write_all(progress.writes.into_iter().map(Write::in_workload));
    progress.deadlines.into_iter().for_each(|deadline| plan.requeue_at(deadline));
    let pods = progress.remaining.iter().map(|(pod, standing)| (pod.as_str(), standing.clone()));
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

#[derive(Default)]
pub(super) struct Progress {
    pub writes: Vec<Write>,
    deadlines: Vec<Timestamp>,
    /// The Pods that the drain waits for. Those that are stuck are False, which lists them first.
    remaining: Vec<(String, ConditionState)>,
    /// Those that wait for the remaining ones to go, each with its order.
    later: Vec<(Option<i32>, String)>,
}

impl Progress {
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

pub(super) fn assess(observed: &Observed, node: &Node, occupants: &Occupants) -> Progress {
    let mut progress = Progress::default();
    if occupants.cannot_be_evicted {
        return progress;
    }
    let mut awaited: Vec<(&Pod, Treatment)> = Vec::new();
    for pod in &occupants.pods {
        let treatment = occupants.treatment(observed, pod);
        let written_off = write_off_time(pod).filter(|_| node.is_unreachable());
        let is_done =
            treatment == Treatment::Leave || (treatment == Treatment::AwaitCompletion && pod.is_finished());
        if !is_done && written_off.is_none_or(|time| observed.now < time) {
            progress.deadlines.extend(written_off);
            awaited.push((pod, treatment));
        }
    }

    // A Pod whose order is unknown may be meant to go before all the others, so it sorts first.
    let order = |treatment: &Treatment| match treatment {
        Treatment::Undecided(_) => None,
        Treatment::Evict(order) => Some(*order),
        _ => Some(0),
    };
    let current = awaited.iter().map(|(_, treatment)| order(treatment)).min();
    let mut evictable = Vec::new();
    for (pod, treatment) in awaited {
        match treatment {
            Treatment::Undecided(why) => progress.stuck(pod, why),
            _ if pod.metadata.is_deleting() => progress.pending(pod, TERMINATING),
            Treatment::AwaitCompletion => progress.pending(pod, COMPLETING),
            _ if Some(order(&treatment)) == current => evictable.push(pod),
            _ => progress.later.push((order(&treatment), pod.metadata.key().to_string())),
        }
    }
    evict(observed.now, node, occupants, evictable, &mut progress);
    progress
}

fn evict(now: Timestamp, node: &Node, occupants: &Occupants, pods: Vec<&Pod>, progress: &mut Progress) {
    let mut budgets = Budgets { occupants, spent: HashMap::new() };
    let mut due = Vec::new();
    for pod in pods {
        let attempt = occupants.attempts.get(pod.metadata.uid());
        let leave = budgets.ask(pod);
        match (&leave, attempt.map(|attempt| &attempt.refusal)) {
            (_, Some(None)) => progress.pending(pod, "being evicted"),
            (Err(why), _) => progress.stuck(pod, why),
            (Ok(basis), Some(Some(refusal)))
                if attempt.is_some_and(|attempt| attempt.basis.as_ref() == Some(basis)) =>
            {
                progress.stuck(pod, format!("eviction refused: {refusal}"));
            }
            _ => progress.pending(pod, "being evicted"),
        }
        let basis = leave.ok();
        match attempt.and_then(|attempt| retry_time(attempt, basis.as_ref())) {
            Some(time) if now < time => progress.deadlines.push(time),
            _ => due.push((pod, basis, attempt.map(|attempt| attempt.at))),
        }
    }

    // First those that should succeed, and of them the longest untried, so that refusals crowd out nobody.
    due.sort_by_key(|(_, basis, tried)| (basis.is_none(), *tried));
    let grace = node.is_unreachable().then_some(UNREACHABLE_GRACE_SECONDS);
    for (pod, basis, _) in due.into_iter().take(EVICTIONS_PER_PASS) {
        let orphaned_by =
            rules::daemon_set_of(pod).map(|key| Precondition::absent_in_workload(&DaemonSet::KIND, key));
        progress.writes.push(Write::evict(pod, grace, basis).requiring(orphaned_by));
    }
}

/// `None` if the budget has given way since the Pod was refused.
fn retry_time(attempt: &Attempt, basis: Option<&String>) -> Option<Timestamp> {
    if attempt.refusal.is_some() && basis.is_some() && basis != attempt.basis.as_ref() {
        return None;
    }
    let seconds = RETRY_SECONDS.iter().take(attempt.count as usize).next_back()?;
    attempt.at.checked_add(SignedDuration::from_secs(*seconds)).ok()
}

/// A Pod's deletion timestamp is the end of its grace period, which a dead kubelet will not use.
fn write_off_time(pod: &Pod) -> Option<Timestamp> {
    let grace = SignedDuration::from_secs(pod.metadata.deletion_grace_period_seconds.unwrap_or_default());
    let end = pod.metadata.deletion_timestamp.as_ref()?.0;
    end.checked_sub(grace).unwrap_or(end).checked_add(UNREACHABLE_PATIENCE).ok()
}

/// Foretells the Eviction API's answers.
struct Budgets<'a> {
    occupants: &'a Occupants,
    /// The disruptions that earlier Pods of this pass would use up.
    spent: HashMap<Key, i32>,
}

impl Budgets<'_> {
    /// Gives the version of the budget that lets the Pod go, which is empty if it needs none. Or else what holds it.
    fn ask(&mut self, pod: &Pod) -> Result<String, String> {
        if pod.is_finished() || pod.status.phase == "Pending" {
            return Ok(String::new());
        }
        let covering: Vec<&PodDisruptionBudget> =
            self.occupants.budgets.iter().map(AsRef::as_ref).filter(|budget| covers(budget, pod)).collect();
        let names: Vec<&str> = covering.iter().map(|budget| budget.metadata.name()).collect();
        let names = name_some("PodDisruptionBudget", &names);
        let PodDisruptionBudget { metadata, spec, status } = match covering[..] {
            [] => return Ok(String::new()),
            [only] => only,
            _ => return Err(format!("{names} overlap, and Kubernetes evicts no Pod that has several")),
        };
        let is_met = status.desired_healthy > 0 && status.current_healthy >= status.desired_healthy;
        let costs_nothing =
            !pod.is_ready() && (is_met || spec.unhealthy_pod_eviction_policy == "AlwaysAllow");
        if !costs_nothing {
            if Some(status.observed_generation) < metadata.generation {
                return Err(format!("{names} has not been evaluated yet"));
            }
            let spent = self.spent.entry(metadata.key()).or_default();
            if *spent >= status.disruptions_allowed {
                return Err(format!(
                    "{BUDGET_EXHAUSTED}. The disruption budget {} needs {} healthy pods and can spare none",
                    metadata.name(),
                    status.desired_healthy
                ));
            }
            *spent += 1;
        }
        Ok(metadata.resource_version.clone().unwrap_or_default())
    }
}

fn covers(budget: &PodDisruptionBudget, pod: &Pod) -> bool {
    budget.metadata.namespace == pod.metadata.namespace
        && budget
            .spec
            .selector
            .as_ref()
            .is_some_and(|selector| selector.matches(pod.metadata.labels.as_ref()))
}
