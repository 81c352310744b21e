//! The MachineHealthCheck kind. A topology uses the same types for its checks and remediation.

use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::conditions::{ConditionStatus, Conditions, LegacyConditions};
use crate::crd::Crd;
use crate::names::{annotation, condition, group, provider};
use crate::schema::{self, is_default};
use crate::{
    IntOrPercent, IntOrString, LabelSelector, Machine, MetaExt, ObjectMeta, TemplateRef, caching, resource,
};

/// Checks some of a Cluster's Machines, and has the unhealthy ones remediated.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineHealthCheck {
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(with = "schema::ObjectMeta")]
    pub metadata: ObjectMeta,
    pub spec: MachineHealthCheckSpec,
    #[serde(skip_serializing_if = "is_default")]
    pub status: MachineHealthCheckStatus,
}

/// The health check as it should be.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct MachineHealthCheckSpec {
    /// The Cluster, in the same namespace, whose Machines are checked.
    #[schemars(length(min = 1, max = 63))]
    pub cluster_name: String,
    /// Picks the Machines. It must not be empty.
    pub selector: LabelSelector,
    #[serde(skip_serializing_if = "is_default")]
    pub checks: HealthChecks,
    #[serde(skip_serializing_if = "is_default")]
    pub remediation: HealthRemediation,
}

/// What the health check last found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct MachineHealthCheckStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: Conditions,
    /// How many Machines it checks.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub expected_machines: Option<i32>,
    /// How many of them have a Node and pass every check.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub current_healthy: Option<i32>,
    /// How many more may stop being healthy before the threshold halts remediation.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub remediations_allowed: Option<i32>,
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1))]
    pub observed_generation: Option<i64>,
    /// The names of the Machines.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 10_000), inner(length(min = 1, max = 253)))]
    pub targets: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub deprecated: ConditionsDeprecated,
}

/// Status that is kept for clients of older API versions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ConditionsDeprecated {
    #[serde(skip_serializing_if = "is_default")]
    pub v1beta1: ConditionsLegacyStatus,
}

/// Status that only v1beta1 has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ConditionsLegacyStatus {
    #[serde(skip_serializing_if = "is_default")]
    pub conditions: LegacyConditions,
}

/// What makes a Machine unhealthy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct HealthChecks {
    /// How long a Machine may go without a Node. The default is 600, the least is 30, and 0 means for ever.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub node_startup_timeout_seconds: Option<i32>,
    /// States of the Node, any one of which is unhealthy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100))]
    pub unhealthy_node_conditions: Vec<UnhealthyNodeCondition>,
    /// States of the Machine, any one of which is unhealthy.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 100))]
    pub unhealthy_machine_conditions: Vec<UnhealthyMachineCondition>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct UnhealthyNodeCondition {
    /// The type of the Node's condition.
    #[schemars(length(min = 1))]
    pub r#type: String,
    /// The status that is unhealthy.
    #[schemars(length(min = 1))]
    pub status: String,
    /// How long that status is tolerated.
    #[schemars(range(min = 0))]
    pub timeout_seconds: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct UnhealthyMachineCondition {
    /// The type of the Machine's condition. Those that a health check itself affects are refused.
    #[schemars(transform = schema::condition_type)]
    #[schemars(transform = schema::cel_rule(
            "!(self in ['Ready','Available','HealthCheckSucceeded','OwnerRemediated','ExternallyRemediated'])",
            "type must not be one of: Ready, Available, HealthCheckSucceeded, OwnerRemediated, ExternallyRemediated",
        ))]
    pub r#type: String,
    /// The status that is unhealthy.
    pub status: ConditionStatus,
    /// How long that status is tolerated.
    #[schemars(range(min = 0))]
    pub timeout_seconds: i32,
}

/// What is done about unhealthy Machines.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct HealthRemediation {
    #[serde(skip_serializing_if = "is_default")]
    pub trigger_if: RemediationTrigger,
    /// Hands each unhealthy Machine to another controller, through an object made from this template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_ref: Option<TemplateRef>,
}

/// Stops remediation while too many Machines are unhealthy at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
#[schemars(extend("minProperties" = 1))]
pub struct RemediationTrigger {
    /// Remediate only while at most this number or percentage is unhealthy.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "schema::IntOrString")]
    pub unhealthy_less_than_or_equal_to: Option<IntOrString>,
    /// Remediate only while the unhealthy count is in this range, such as `[3-5]`. It overrides the other limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 32), pattern(r"^\[[0-9]+-[0-9]+\]$"))]
    pub unhealthy_in_range: Option<String>,
}

resource!(MachineHealthCheck, group::CORE, "v1beta2", "machinehealthchecks", caching = caching::HEALTH_CHECK);

impl MachineHealthCheck {
    pub fn selects(&self, machine: &ObjectMeta) -> bool {
        self.spec.selector.matches(machine.labels.as_ref())
    }

    /// Whether it is neither being deleted, nor paused by its own annotation, nor invalid.
    pub fn is_active(&self) -> bool {
        !self.metadata.is_deleting()
            && self.metadata.annotation(annotation::PAUSED).is_none()
            && self.spec.problem().is_none()
    }

    /// Whether the check is keeping the Machine's HealthCheckSucceeded condition up to date. After the check is edited, or
    /// its Cluster is unpaused, this is false until the check's status shows that it has evaluated its Machines again.
    pub fn is_checking(&self, machine: &Machine) -> bool {
        self.is_active() && self.selects(&machine.metadata) && self.has_current_results()
    }

    /// Whether the status comes from an evaluation of the Machines under this spec, with no pause since.
    pub fn has_current_results(&self) -> bool {
        let status = &self.status;
        status.current_healthy.is_some()
            && status.observed_generation == self.metadata.generation
            && !status.conditions.is_true(condition::PAUSED)
            && !status.conditions.is_true(condition::BLOCKED)
    }
}

impl HealthChecks {
    pub const DEFAULT_NODE_STARTUP_SECONDS: i32 = 600;
}

impl RemediationTrigger {
    /// The range in which the number of Machines that are not healthy, out of `total`, must lie for remediation to go
    /// ahead. The error has the name of the invalid field, and what is wrong with it.
    pub fn bounds(&self, total: usize) -> Result<RangeInclusive<usize>, (&'static str, &'static str)> {
        let limit = self.unhealthy_less_than_or_equal_to.as_ref().map(IntOrPercent::parse).transpose();
        let limit = limit.map_err(|problem| ("unhealthyLessThanOrEqualTo", problem))?;
        let Some(text) = &self.unhealthy_in_range else {
            return Ok(0..=limit.map_or(total, |limit| limit.rounded_down(total)));
        };
        let ends = text.trim_matches(['[', ']']).split_once('-');
        let range = ends.and_then(|(low, high)| Some(low.parse().ok()?..=high.parse().ok()?));
        (range.filter(|range| !range.is_empty()))
            .ok_or(("unhealthyInRange", "must be a range such as [3-5], with the lower number first"))
    }
}

impl MachineHealthCheckSpec {
    /// What is invalid in the spec, if anything. The webhook refuses such a spec. If one is stored anyway, the
    /// controller checks no Machine.
    pub fn problem(&self) -> Option<String> {
        if self.selector.is_empty() {
            return Some("spec.selector must not be empty".to_owned());
        }
        if let Some(problem) = self.selector.problem() {
            return Some(format!("spec.selector is not valid: {problem}"));
        }
        let (field, problem) = self.remediation.trigger_if.bounds(0).err()?;
        Some(format!("spec.remediation.triggerIf.{field} {problem}"))
    }
}

pub(super) fn crd() -> serde_json::Value {
    Crd::of::<MachineHealthCheck>(provider::CORE)
        .short_name("mhc")
        .short_name("mhcs")
        .column("Cluster", "string", ".spec.clusterName")
        .column("Replicas", "integer", ".status.expectedMachines")
        .column("Healthy", "integer", ".status.currentHealthy")
        .paused_column()
        .age_column()
        .build()
}
