//! Predicts whether PodDisruptionBudgets will allow an eviction, by the same rules as the Eviction API.

use std::collections::HashMap;

use capstan_api::conditions::name_some;
use capstan_api::{Key, MetaExt};
use capstan_workload::{Pod, PodDisruptionBudget};

use super::rules::NodePods;

/// The Eviction API's own words. Upstream's end-to-end suite looks for this phrase in the Deleting condition.
const BUDGET_EXHAUSTED: &str = "cannot evict pod as it would violate the pod's disruption budget";

pub(super) enum Prediction {
    /// `budget_version` is the resource version of the Pod's budget. It is empty if no budget applies.
    Allowed { budget_version: String },
    /// Says what blocks the eviction.
    Blocked(String),
}

pub(super) struct BudgetPredictor<'a> {
    node_pods: &'a NodePods,
    /// For each budget, the disruptions that earlier Pods of this reconcile would use up.
    spent: HashMap<Key, i32>,
}

impl<'a> BudgetPredictor<'a> {
    pub(super) fn new(node_pods: &'a NodePods) -> Self {
        Self { node_pods, spent: HashMap::new() }
    }

    /// An eviction that is predicted to succeed counts against its budget in later calls.
    pub(super) fn predict(&mut self, pod: &Pod) -> Prediction {
        if pod.is_finished() || pod.status.phase == "Pending" {
            return Prediction::Allowed { budget_version: String::new() };
        }
        let covering: Vec<&PodDisruptionBudget> =
            self.node_pods.budgets.iter().map(AsRef::as_ref).filter(|budget| covers(budget, pod)).collect();
        let names: Vec<&str> = covering.iter().map(|budget| budget.metadata.name()).collect();
        let names = name_some("PodDisruptionBudget", &names);
        let PodDisruptionBudget { metadata, spec, status } = match covering[..] {
            [] => return Prediction::Allowed { budget_version: String::new() },
            [only] => only,
            _ => {
                return Prediction::Blocked(format!(
                    "{names} overlap, and Kubernetes evicts no Pod that has several"
                ));
            }
        };
        let is_met = status.desired_healthy > 0 && status.current_healthy >= status.desired_healthy;
        let costs_nothing =
            !pod.is_ready() && (is_met || spec.unhealthy_pod_eviction_policy == "AlwaysAllow");
        if !costs_nothing {
            if Some(status.observed_generation) < metadata.generation {
                return Prediction::Blocked(format!("{names} has not been evaluated yet"));
            }
            let spent = self.spent.entry(metadata.key()).or_default();
            if *spent >= status.disruptions_allowed {
                return Prediction::Blocked(format!(
                    "{BUDGET_EXHAUSTED}. The disruption budget {} needs {} healthy pods and can spare none",
                    metadata.name(),
                    status.desired_healthy
                ));
            }
            *spent += 1;
        }
        Prediction::Allowed { budget_version: metadata.resource_version.clone().unwrap_or_default() }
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
