//! MachineDrainRule.

use super::names::{group, provider};
use super::schema::{Crd, choice, object};
use super::{LabelSelector, ObjectMeta};
use crate::resource;

const UNIQUE: &str = "self.all(x, self.exists_one(y, x == y))";

object! {
    /// Says how some Pods are treated when a Machine of this namespace is drained. Of the rules that match a Pod,
    /// the first by name applies.
    pub struct MachineDrainRule {
        required metadata: ObjectMeta,
        required spec: MachineDrainRuleSpec,
    }

    /// The rule.
    pub struct MachineDrainRuleSpec {
        required drain: DrainTreatment,
        /// The Machines that the rule is for: those that match any entry, or all if there is none.
        machines: Vec<DrainMachineSelector> [items(1, 32), rule(UNIQUE, "entries in machines must be unique")],
        /// The Pods that the rule is for: those that match any entry, or all if there is none.
        pods: Vec<DrainPodSelector> [items(1, 32), rule(UNIQUE, "entries in pods must be unique")],
    }

    /// What is done with the Pods.
    pub struct DrainTreatment {
        required behavior: DrainBehavior,
        /// For Drain only. Pods of a higher order are evicted once all of a lower one are gone. The default is 0.
        order: Option<i32>,
    }

    pub struct DrainMachineSelector [non_empty] {
        /// Must match the Machine's labels.
        selector: Option<LabelSelector>,
        /// Must match the labels of the Machine's Cluster.
        cluster_selector: Option<LabelSelector>,
    }

    pub struct DrainPodSelector [non_empty] {
        /// Must match the Pod's labels.
        selector: Option<LabelSelector>,
        /// Must match the labels of the Pod's namespace.
        namespace_selector: Option<LabelSelector>,
    }
}

choice! {
    /// Drain evicts the Pods, Skip leaves them running, and WaitCompleted waits for them to finish.
    pub enum DrainBehavior { Drain, Skip, WaitCompleted }
}

resource!(MachineDrainRule, group::CORE, "v1beta2", "machinedrainrules");

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachineDrainRule>(provider::CORE)
        .column("Behavior", "string", ".spec.drain.behavior")
        .column("Order", "string", ".spec.drain.order")
        .age_column()
        .build()
}
