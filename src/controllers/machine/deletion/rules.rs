//! Decides what a drain does with each Pod.

use std::collections::HashMap;
use std::sync::Arc;

use capstan_api::names::label;
use capstan_api::{DrainBehavior, Key, LabelSelector, MachineDrainRule, MetaExt, ObjectMeta};
use capstan_runtime::EvictionAttempt;
use capstan_workload::{DaemonSet, Namespace, Pod, PodDisruptionBudget};

use crate::machine::Observed;

const MIRROR: &str = "kubernetes.io/config.mirror";

/// The Pods on a Node, and everything that affects how they are drained. Each list is sorted by key.
#[derive(Default)]
pub(super) struct NodePods {
    pub pods: Vec<Arc<Pod>>,
    pub rules: Vec<Arc<MachineDrainRule>>,
    pub daemon_sets: Vec<Arc<DaemonSet>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub budgets: Vec<Arc<PodDisruptionBudget>>,
    /// The cluster serves no Eviction API.
    pub has_no_eviction_api: bool,
    /// The latest eviction attempt of each Pod, by its UID.
    pub attempts: HashMap<String, EvictionAttempt>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum DrainAction {
    /// Contains the drain order. Lower numbers are evicted first.
    Evict(i32),
    WaitCompleted,
    Skip,
    /// A MachineDrainRule that may apply to the Pod cannot be evaluated, for this reason.
    Undecided(String),
}

/// Whether a selector matches an object. The error says why that cannot be determined.
type Match = Result<bool, String>;

/// The key of the DaemonSet that controls the Pod, unless the Pod has finished.
pub(super) fn daemon_set_of(pod: &Pod) -> Option<Key> {
    let owner = pod.metadata.controller().filter(|owner| owner.kind == "DaemonSet" && !pod.is_finished())?;
    Some(pod.metadata.key().sibling(&owner.name))
}

impl NodePods {
    pub(super) fn drain_action(&self, observed: &Observed, pod: &Pod) -> DrainAction {
        // A DaemonSet Pod or a mirror Pod would be recreated at once, even on a cordoned Node.
        let is_daemon = daemon_set_of(pod)
            .is_some_and(|key| self.daemon_sets.iter().any(|set| set.metadata.key() == key));
        if is_daemon || pod.metadata.annotation(MIRROR).is_some() {
            return DrainAction::Skip;
        }
        match pod.metadata.label(label::DRAIN).map(str::to_ascii_lowercase).as_deref() {
            Some("skip") => return DrainAction::Skip,
            Some("wait-completed" | "waitcompleted") => return DrainAction::WaitCompleted,
            _ => {}
        }
        // The first rule that applies decides.
        for rule in &self.rules {
            return match (self.applies(rule, observed, pod), &rule.spec.drain.behavior) {
                (Ok(false), _) => continue,
                (Ok(true), DrainBehavior::Drain) => {
                    DrainAction::Evict(rule.spec.drain.order.unwrap_or_default())
                }
                (Ok(true), DrainBehavior::Skip) => DrainAction::Skip,
                (Ok(true), DrainBehavior::WaitCompleted) => DrainAction::WaitCompleted,
                (Ok(true), DrainBehavior::Other(_)) => DrainAction::Undecided(format!(
                    "MachineDrainRule {} has an unknown behavior",
                    rule.metadata.name()
                )),
                (Err(why), _) => {
                    DrainAction::Undecided(format!("MachineDrainRule {} {why}", rule.metadata.name()))
                }
            };
        }
        DrainAction::Evict(0)
    }

    fn applies(&self, rule: &MachineDrainRule, observed: &Observed, pod: &Pod) -> Match {
        let cluster = observed.cluster.as_ref().map(|cluster| &cluster.metadata);
        let mut namespaces = self.namespaces.iter().map(|namespace| &namespace.metadata);
        let namespace = namespaces.find(|namespace| namespace.name == pod.metadata.namespace);
        let machines = rule.spec.machines.iter().map(|entry| {
            both(
                selector_matches(entry.selector.as_ref(), Some(&observed.machine.metadata)),
                selector_matches(entry.cluster_selector.as_ref(), cluster),
            )
        });
        let pods = rule.spec.pods.iter().map(|entry| {
            both(
                selector_matches(entry.selector.as_ref(), Some(&pod.metadata)),
                selector_matches(entry.namespace_selector.as_ref(), namespace),
            )
        });
        both(any_entry(machines), any_entry(pods))
    }
}

fn selector_matches(selector: Option<&LabelSelector>, object: Option<&ObjectMeta>) -> Match {
    let Some(selector) = selector else { return Ok(true) };
    if let Some(problem) = selector.problem() {
        return Err(format!("has an invalid selector: {problem}"));
    }
    let object = object.ok_or("needs the labels of a namespace that cannot be found")?;
    Ok(selector.matches(object.labels.as_ref()))
}

/// A logical AND in which a definite "no" wins over an error.
fn both(first: Match, second: Match) -> Match {
    if first == Ok(false) || second == Ok(false) { Ok(false) } else { first.and(second) }
}

/// A logical OR in which a definite "yes" wins over an error. A list with no entries matches everything.
fn any_entry(entries: impl Iterator<Item = Match>) -> Match {
    let either =
        |first: Match, second: Match| if second == Ok(true) || first == Ok(false) { second } else { first };
    entries.reduce(either).unwrap_or(Ok(true))
}
