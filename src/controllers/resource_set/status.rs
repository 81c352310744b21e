//! A set's ResourcesApplied condition, in both lists.

use std::collections::BTreeMap;

use capstan_api::conditions::{ConditionState, ObservedAt, Severity, name_some};
use capstan_api::names::condition::RESOURCES_APPLIED;
use capstan_api::{ClusterResourceSet, PayloadRef};
use capstan_runtime::{Plan, WaitingFor};

use super::ledger::Slot;
use super::payload::{Flaw, Payload};
use super::record::{self, MAX_ITEMS};
use super::{Access, Observed, Stocked, Target};

/// Clusters can refuse one resource in as many ways as there are clusters.
const MAX_REFUSALS_PER_RESOURCE: usize = 3;

/// The first that a set has gives the reason.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    WrongType,
    Missing,
    Invalid,
    Refused,
    Pending,
}

impl Trouble {
    /// The reason in each list, and what ends it.
    fn terms(self) -> (&'static str, &'static str, WaitingFor) {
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
    let mut troubles = troubles(observed);
    troubles.sort_by_key(|(trouble, _)| *trouble);
    let (verdict, legacy_reason, severity) = match troubles.first() {
        None if observed.targets.is_empty() => {
            let none = ConditionState::unknown("NoClusterSelected")
                .with_message("No Cluster matches spec.clusterSelector");
            (none, "NoClusterSelected", Severity::Info)
        }
        None => (ConditionState::yes("Applied"), "Applied", Severity::Info),
        Some((trouble, first)) => {
            let (reason, legacy_reason, awaited) = trouble.terms();
            plan.wait(awaited, first);
            let lines: Vec<String> = troubles.iter().map(|(_, line)| format!("* {line}")).collect();
            let severity = if *trouble == Trouble::Pending { Severity::Info } else { Severity::Warning };
            (ConditionState::no(reason).with_message(lines.join("\n")), legacy_reason, severity)
        }
    };
    let (status, observed_at) =
        (&mut plan.object.status, ObservedAt::new(&plan.object.metadata, observed.now));
    status.observed_generation = observed_at.generation;
    let legacy = ConditionState { reason: legacy_reason.to_owned(), ..verdict.clone() };
    status.deprecated.v1beta1.conditions.set(RESOURCES_APPLIED, legacy, severity, observed_at);
    status.conditions.set(RESOURCES_APPLIED, verdict, observed_at);
}

fn troubles(observed: &Observed) -> Vec<(Trouble, String)> {
    let Stocked { set, payloads } = &observed.stocked;
    let mut troubles = Vec::new();
    // Admission refuses this, but a set can be older than the webhooks.
    let selector = &set.spec.cluster_selector;
    if let Some(problem) =
        selector.problem().or_else(|| selector.is_empty().then(|| "it is empty".to_owned()))
    {
        troubles.push((Trouble::Invalid, format!("spec.clusterSelector picks nothing: {problem}")));
    }
    let mut pending: BTreeMap<&str, &Target> = BTreeMap::new();
    for (resource, payload) in set.spec.resources.iter().zip(payloads) {
        let lacking: Vec<&Target> =
            observed.targets.iter().filter(|it| it.lacks(set, resource, payload)).collect();
        if let Err(flaw) = &payload.size {
            let trouble = match flaw {
                Flaw::Missing => Trouble::Missing,
                Flaw::WrongType => Trouble::WrongType,
                Flaw::Unreadable(_) => Trouble::Invalid,
            };
            let matters = !lacking.is_empty() || observed.targets.is_empty();
            troubles.extend(matters.then(|| (trouble, format!("{resource} {flaw}"))));
            continue;
        }
        let mut refusals: BTreeMap<String, Vec<&str>> = BTreeMap::new();
        for target in lacking {
            let attempt = target.attempts.at_version(&Slot::new(set, resource), &payload.hash);
            match attempt.and_then(|attempt| attempt.refusal()) {
                Some(refusal) => refusals.entry(refusal).or_default().push(&target.name),
                None => _ = pending.insert(&target.name, target),
            }
        }
        troubles.extend(refusals.iter().take(MAX_REFUSALS_PER_RESOURCE).map(|(refusal, clusters)| {
            (Trouble::Refused, format!("{resource}, in {}: {refusal}", name_some("Cluster", clusters)))
        }));
    }
    let mut by_cause: BTreeMap<(Trouble, &str), Vec<&str>> = BTreeMap::new();
    for (name, target) in pending {
        by_cause.entry(target.why_pending(set)).or_default().push(name);
    }
    let line = |cause: &str, clusters: &[&str]| format!("{}: {cause}", name_some("Cluster", clusters));
    troubles.extend(by_cause.iter().map(|((trouble, cause), clusters)| (*trouble, line(cause, clusters))));
    troubles.dedup();
    troubles
}

impl Target {
    fn lacks(&self, set: &ClusterResourceSet, resource: &PayloadRef, payload: &Payload) -> bool {
        let entry = self.binding.as_ref().and_then(|binding| record::entry(binding, set));
        !record::is_settled(set, entry.and_then(|entry| record::of(entry, resource)), payload)
    }

    fn why_pending(&self, set: &ClusterResourceSet) -> (Trouble, &'static str) {
        let has_no_room = (self.binding.as_ref())
            .is_some_and(|it| it.spec.bindings.len() >= MAX_ITEMS && record::entry(it, set).is_none());
        match self.access {
            _ if has_no_room => (Trouble::Invalid, "the Binding has no room for another set"),
            Access::Paused => (Trouble::Pending, "paused"),
            Access::Held => (Trouble::Pending, "held, and without a ClusterResourceSetBinding"),
            Access::Unreachable => (Trouble::Pending, "waiting for a connection"),
            Access::Open => (Trouble::Pending, "resources are being applied"),
        }
    }
}
