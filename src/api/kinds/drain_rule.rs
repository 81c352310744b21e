//! The MachineDrainRule kind.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::crd::Crd;
use crate::names::{group, provider};
use crate::{LabelSelector, ObjectMeta, resource, schema};

const UNIQUE: &str = "self.all(x, self.exists_one(y, x == y))";

/// Says how some Pods are treated when a Machine of this namespace is drained. Of the rules that match a Pod,
/// the first by name applies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineDrainRule {
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: MachineDrainRuleSpec,
}

/// The rule.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineDrainRuleSpec {
    pub drain: DrainTreatment,
    /// The Machines that the rule is for: those that match any entry, or all if there is none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32))]
    #[schemars(transform = schema::cel_rule(UNIQUE, "entries in machines must be unique"))]
    pub machines: Vec<DrainMachineSelector>,
    /// The Pods that the rule is for: those that match any entry, or all if there is none.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 32))]
    #[schemars(transform = schema::cel_rule(UNIQUE, "entries in pods must be unique"))]
    pub pods: Vec<DrainPodSelector>,
}

/// What is done with the Pods.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct DrainTreatment {
    pub behavior: DrainBehavior,
    /// For Drain only. Pods of a higher order are evicted once all of a lower one are gone. The default is 0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DrainMachineSelector {
    /// Must match the Machine's labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// Must match the labels of the Machine's Cluster.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cluster_selector: Option<LabelSelector>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct DrainPodSelector {
    /// Must match the Pod's labels.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// Must match the labels of the Pod's namespace.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
}

/// Drain evicts the Pods, Skip leaves them running, and WaitCompleted waits for them to finish.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum DrainBehavior {
    #[default]
    Drain,
    Skip,
    WaitCompleted,
    /// A value from a newer version of the schema, kept so that the object can still be read.
    #[serde(untagged)]
    #[schemars(skip)]
    Other(String),
}

impl DrainBehavior {
    pub fn as_str(&self) -> &str {
        match self {
            Self::Drain => "Drain",
            Self::Skip => "Skip",
            Self::WaitCompleted => "WaitCompleted",
            Self::Other(name) => name,
        }
    }
}

resource!(MachineDrainRule, group::CORE, "v1beta2", "machinedrainrules");

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachineDrainRule>(provider::CORE)
        .column("Behavior", "string", ".spec.drain.behavior")
        .column("Order", "string", ".spec.drain.order")
        .age_column()
        .build()
}
