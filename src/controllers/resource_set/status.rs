//! A ClusterResourceSet's ResourcesApplied condition, and its deprecated v1beta1 form.

use std::collections::BTreeMap;

use capstan_api::conditions::{ConditionState, ObservedAt, Severity, name_some};
use capstan_api::names::condition::RESOURCES_APPLIED;
use capstan_api::{ClusterResourceSet, PayloadRef};
use capstan_runtime::{Plan, WaitingFor};

use super::observed::{ApplyState, Observed, SelectedCluster};
use super::payload::{Payload, PayloadError, SetWithPayloads};
use super::progress::ResourceId;
use super::record::{self, MAX_ITEMS};

/// Each cluster can refuse a resource with a different message, so the number of messages is limited.
const MAX_REFUSALS_PER_RESOURCE: usize = 3;

/// Why a set is not fully applied. If a set has several problems, the first in this order gives the condition its
/// reason.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Problem {
    WrongType,
    Missing,
    Invalid,
    Refused,
    Pending,
}

impl Problem {
    /// The condition's reason, the v1beta1 condition's reason, and what the set waits for.
    fn reasons(self) -> (&'static str, &'static str, WaitingFor) {
        match self {
            Self::WrongType => ("WrongSecretType", "WrongSecretType", WaitingFor::ValidSpec),
            Self::Missing => ("NotApplied", "RetrievingResourceFailed", WaitingFor::Secret),
            Self::Invalid => ("NotApplied", "ApplyFailed", WaitingFor::ValidSpec),
            Self::Refused => ("NotApplied", "ApplyFailed", WaitingFor::WorkloadCluster),
            Self::Pending => ("WaitingForClusters", "WaitingForClusters", WaitingFor::Cluster),
        }
    }
}

pub(super) fn report(observed: &Observed, plan: &mut Plan<ClusterResourceSet>) {
    let mut problems = problems(observed);
    problems.sort_by_key(|(problem, _)| *problem);
    let (condition, legacy_reason, severity) = match problems.first() {
        None if observed.clusters.is_empty() => {
            let none = ConditionState::unknown("NoClusterSelected")
                .with_message("No Cluster matches spec.clusterSelector");
            (none, "NoClusterSelected", Severity::Info)
        }
        None => (ConditionState::yes("Applied"), "Applied", Severity::Info),
        Some((problem, first)) => {
            let (reason, legacy_reason, waiting_for) = problem.reasons();
            plan.wait(waiting_for, first);
            let lines: Vec<String> = problems.iter().map(|(_, line)| format!("* {line}")).collect();
            let severity = if *problem == Problem::Pending { Severity::Info } else { Severity::Warning };
            (ConditionState::no(reason).with_message(lines.join("\n")), legacy_reason, severity)
        }
    };
    let (status, observed_at) =
        (&mut plan.object.status, ObservedAt::new(&plan.object.metadata, observed.now));
    status.observed_generation = observed_at.generation;
    let legacy = ConditionState { reason: legacy_reason.to_owned(), ..condition.clone() };
    status.deprecated.v1beta1.conditions.set(RESOURCES_APPLIED, legacy, severity, observed_at);
    status.conditions.set(RESOURCES_APPLIED, condition, observed_at);
}

fn problems(observed: &Observed) -> Vec<(Problem, String)> {
    let SetWithPayloads { set, payloads } = &observed.resource_set;
    let mut problems = Vec::new();
    // The admission webhook refuses such a selector, but a set may have been created before the webhook was installed.
    let selector = &set.spec.cluster_selector;
    if let Some(cause) = selector.problem().or_else(|| selector.is_empty().then(|| "it is empty".to_owned()))
    {
        problems.push((Problem::Invalid, format!("spec.clusterSelector selects no Cluster: {cause}")));
    }
    let mut pending: BTreeMap<&str, &SelectedCluster> = BTreeMap::new();
    for (resource, payload) in set.spec.resources.iter().zip(payloads) {
        let lacking: Vec<&SelectedCluster> =
            observed.clusters.iter().filter(|it| it.lacks(set, resource, payload)).collect();
        if let Err(error) = &payload.size {
            let problem = match error {
                PayloadError::Missing => Problem::Missing,
                PayloadError::WrongType => Problem::WrongType,
                PayloadError::Unreadable(_) => Problem::Invalid,
            };
            let is_relevant = !lacking.is_empty() || observed.clusters.is_empty();
            problems.extend(is_relevant.then(|| (problem, format!("{resource} {error}"))));
            continue;
        }
        let mut refusals: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for cluster in lacking {
            let attempt = cluster.attempts.for_hash(&ResourceId::new(set, resource), &payload.hash);
            match attempt.and_then(|attempt| attempt.refusal()) {
                Some(refusal) => refusals.entry(refusal).or_default().push(&cluster.name),
                None => _ = pending.insert(&cluster.name, cluster),
            }
        }
        problems.extend(refusals.iter().take(MAX_REFUSALS_PER_RESOURCE).map(|(refusal, clusters)| {
            (Problem::Refused, format!("{resource}, in {}: {refusal}", name_some("Cluster", clusters)))
        }));
    }
    let mut by_cause: BTreeMap<(Problem, &str), Vec<&str>> = BTreeMap::new();
    for (name, cluster) in pending {
        by_cause.entry(cluster.why_pending(set)).or_default().push(name);
    }
    let line = |cause: &str, clusters: &[&str]| format!("{}: {cause}", name_some("Cluster", clusters));
    problems.extend(by_cause.iter().map(|((problem, cause), clusters)| (*problem, line(cause, clusters))));
    problems.dedup();
    problems
}

impl SelectedCluster {
    fn lacks(&self, set: &ClusterResourceSet, resource: &PayloadRef, payload: &Payload) -> bool {
        let entry = self.binding.as_ref().and_then(|binding| record::entry(binding, set));
        !record::is_up_to_date(set, entry.and_then(|entry| record::of(entry, resource)), payload)
    }

    fn why_pending(&self, set: &ClusterResourceSet) -> (Problem, &'static str) {
        let has_no_room = (self.binding.as_ref())
            .is_some_and(|it| it.spec.bindings.len() >= MAX_ITEMS && record::entry(it, set).is_none());
        if has_no_room {
            return (Problem::Invalid, "the Binding has no room for another set");
        }
        match self.apply_state {
            ApplyState::Paused => (Problem::Pending, "paused"),
            ApplyState::TakeOverHeld => (Problem::Pending, "held, and without a ClusterResourceSetBinding"),
            ApplyState::Unreachable => (Problem::Pending, "waiting for a connection"),
            ApplyState::Ready => (Problem::Pending, "resources are being applied"),
        }
    }
}
