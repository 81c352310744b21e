//! Decides what a drain does with each Pod.

use std::collections::HashMap;
use std::sync::Arc;

use capstan_api::names::label;
use capstan_api::{DrainBehavior, Key, LabelSelector, MachineDrainRule, MetaExt, ObjectMeta};
use capstan_runtime::Attempt;
use capstan_workload::{DaemonSet, Namespace, Pod, PodDisruptionBudget};

use crate::machine::Observed;

const MIRROR: &str = "kubernetes.io/config.mirror";

/// The Pods of a Node, and all that bears on draining them. Each list is in order of key.
#[derive(Default)]
pub(super) struct Occupants {
    pub pods: Vec<Arc<Pod>>,
    pub rules: Vec<Arc<MachineDrainRule>>,
    pub daemon_sets: Vec<Arc<DaemonSet>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub budgets: Vec<Arc<PodDisruptionBudget>>,
    /// The cluster serves no Eviction API.
    pub cannot_be_evicted: bool,
    /// By the Pod's UID.
    pub attempts: HashMap<String, Attempt>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Treatment {
    /// With its order.
    Evict(i32),
    AwaitCompletion,
    Leave,
    /// A rule may or may not be meant for it. This says why.
    Undecided(String),
}

/// Whether a selector picks an object, or else why that cannot be told.
type Match = Result<bool, String>;

pub(super) fn daemon_set_of(pod: &Pod) -> Option<Key> {
    let owner = pod.metadata.controller().filter(|owner| owner.kind == "DaemonSet" && !pod.is_finished())?;
    Some(pod.metadata.key().sibling(&owner.name))
}

impl Occupants {
    pub(super) fn treatment(&self, observed: &Observed, pod: &Pod) -> Treatment {
        // Either would be back at once, cordon or not.
        let is_daemon = daemon_set_of(pod)
            .is_some_and(|key| self.daemon_sets.iter().any(|set| set.metadata.key() == key));
        if is_daemon || pod.metadata.annotation(MIRROR).is_some() {
            return Treatment::Leave;
        }
        match pod.metadata.label(label::DRAIN).map(str::to_ascii_lowercase).as_deref() {
            Some("skip") => return Treatment::Leave,
            Some("wait-completed" | "waitcompleted") => return Treatment::AwaitCompletion,
            _ => {}
        }
        for rule in &self.rules {
            return match (self.applies(rule, observed, pod), &rule.spec.drain.behavior) {
                (Ok(false), _) => continue,
                (Ok(true), DrainBehavior::Drain) => {
                    Treatment::Evict(rule.spec.drain.order.unwrap_or_default())
                }
                (Ok(true), DrainBehavior::Skip) => Treatment::Leave,
                (Ok(true), DrainBehavior::WaitCompleted) => Treatment::AwaitCompletion,
                (Ok(true), DrainBehavior::Other(_)) => Treatment::Undecided(format!(
                    "MachineDrainRule {} has an unknown behavior",
                    rule.metadata.name()
                )),
                (Err(why), _) => {
                    Treatment::Undecided(format!("MachineDrainRule {} {why}", rule.metadata.name()))
                }
            };
        }
        Treatment::Evict(0)
    }

    fn applies(&self, rule: &MachineDrainRule, observed: &Observed, pod: &Pod) -> Match {
        let cluster = observed.cluster.as_ref().map(|cluster| &cluster.metadata);
        let mut namespaces = self.namespaces.iter().map(|namespace| &namespace.metadata);
        let namespace = namespaces.find(|namespace| namespace.name == pod.metadata.namespace);
        let machines = rule.spec.machines.iter().map(|entry| {
            both(
                picks(entry.selector.as_ref(), Some(&observed.machine.metadata)),
                picks(entry.cluster_selector.as_ref(), cluster),
            )
        });
        let pods = rule.spec.pods.iter().map(|entry| {
            both(
                picks(entry.selector.as_ref(), Some(&pod.metadata)),
                picks(entry.namespace_selector.as_ref(), namespace),
            )
        });
        both(any_entry(machines), any_entry(pods))
    }
}

fn picks(selector: Option<&LabelSelector>, object: Option<&ObjectMeta>) -> Match {
    let Some(selector) = selector else { return Ok(true) };
    if let Some(problem) = selector.problem() {
        return Err(format!("has an invalid selector: {problem}"));
    }
    let object = object.ok_or("needs the labels of a namespace that cannot be found")?;
    Ok(selector.matches(object.labels.as_ref()))
}

fn both(first: Match, second: Match) -> Match {
    if first == Ok(false) || second == Ok(false) { Ok(false) } else { first.and(second) }
}

/// A list with no entries picks everything.
fn any_entry(entries: impl Iterator<Item = Match>) -> Match {
    let either =
        |first: Match, second: Match| if second == Ok(true) || first == Ok(false) { second } else { first };
    entries.reduce(either).unwrap_or(Ok(true))
}
